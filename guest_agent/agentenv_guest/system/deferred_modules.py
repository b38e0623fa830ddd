"""Loads the kernel modules that a microVM needs only once a container has network access."""

import contextlib
import os

from agentenv_guest.system import linux

# The initramfs leaves them here, with names that sort in load order.
DIRECTORY = "/run/agentenv/modules"
MODULE_NAMES = ("nf_tables", "nft_tproxy")


def load_modules() -> None:
    """Load and remove each module, so that a later call does nothing."""
    for name in sorted(os.listdir(DIRECTORY)):
        path = f"{DIRECTORY}/{name}"
        with open(path, "rb") as file, contextlib.suppress(FileExistsError):
            linux.load_kernel_module(file.read())
        os.unlink(path)
