"""The mounts that a sandbox's root and a task's container have in common."""

import contextlib
import os
from collections.abc import Mapping, Sequence

from agentenv_guest.system import linux

_BYTES_PER_INODE = 4096
_STREAM_SYMLINKS = {"fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}


def mount_limited_tmpfs(directory: str, max_bytes: int) -> None:
    """Mount a tmpfs. Its inodes are limited too, as empty files use memory outside `max_bytes`."""
    options = f"size={max_bytes},nr_inodes={max_bytes // _BYTES_PER_INODE}"
    linux.mount("layer", directory, "tmpfs", options=options)


def mount_overlay(lower: str, upper: str, target: str, flags: int) -> None:
    """Mount an overlay on `target`. `upper` must exist; its work directory is created beside it."""
    os.mkdir(work_directory := f"{upper}-work")
    options = f"lowerdir={lower},upperdir={upper},workdir={work_directory},userxattr"
    linux.mount("overlay", target, "overlay", flags | linux.MS_NODEV, options)


def mount_layers(
    target: str, lower_paths: Sequence[str], directory: str | None, is_privileged: bool
) -> None:
    """Mount a container's overlay of `lower_paths`, lowest first, on `target`.

    Args:
        target: The mount point.
        lower_paths: The read-only layers.
        directory: Contains the directory `upper`, or is None for a read-only overlay.
        is_privileged: Whether this is the kernel's root, who can let lower directories be renamed.
    """
    with contextlib.ExitStack() as stack:

        def open_short_path(path: str) -> str:
            """Options have a size limit, and the container can read them."""
            stack.callback(os.close, fd := os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW))
            return f"/proc/self/fd/{fd}"

        options = ["redirect_dir=on,metacopy=off,index=off" if is_privileged else "userxattr"]
        options += ["xino=off", f"lowerdir={':'.join(map(open_short_path, lower_paths[::-1]))}"]
        if directory:
            # `volatile` skips every sync, and so cannot use a work directory a second time.
            os.mkdir(work_directory := f"{directory}/work-{os.urandom(4).hex()}")
            options += ["volatile", f"upperdir={open_short_path(f'{directory}/upper')}"]
            options += [f"workdir={open_short_path(work_directory)}"]
        linux.mount("overlay", target, "overlay", linux.MS_NODEV, ",".join(options))


def format_loopback_hosts(ipv6_name: str) -> str:
    """Return the /etc/hosts lines for loopback. A task's are part of its replay digest."""
    return f"127.0.0.1 localhost agentenv\n::1 {ipv6_name}\n"


def mount_devices(
    directory: str, extra_symlinks: Mapping[str, str], extra_devices: Sequence[str] = ()
) -> None:
    """Mount a /dev with `linux.DEVICES`, bind-mounted because a user namespace cannot mknod."""
    linux.mount("dev", directory, "tmpfs", options="mode=755")
    for name, target in {**_STREAM_SYMLINKS, **extra_symlinks}.items():
        os.symlink(target, f"{directory}/{name}")
    for device in (*linux.DEVICES, *extra_devices):
        mount_point = f"{directory}/{os.path.basename(device)}"
        os.mknod(mount_point)
        linux.bind_mount(device, mount_point)
