"""Finds a directory on a local disk, for data that is too large for memory or a tmpfs."""

import contextlib
import os
from pathlib import Path

from agentenv.utils import settings
from agentenv_guest.system import linux

# The magic numbers of ext4, XFS, Btrfs and F2FS. An overlay cannot write to NFS or to an overlay.
LOCAL_DISK_TYPES = {0xEF53, 0x58465342, 0x9123683E, 0xF2F52010}


def find_disk_directory() -> Path | None:
    """Return the first of the volume locations that is writable and on a local disk, if any."""
    for path in settings.list_volume_locations():
        with contextlib.suppress(OSError):
            # The parent may be the image store, which is private.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.mkdir(mode=0o700, exist_ok=True)
            if (
                os.access(path, os.W_OK)
                and linux.get_filesystem_type(str(path)) in LOCAL_DISK_TYPES
            ):
                return path.resolve()
    return None
