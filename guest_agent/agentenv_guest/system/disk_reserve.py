"""The space that tasks must leave free on the host's disk."""

import os

_MAX_RESERVED_BYTES = 2 << 30
_MAX_RESERVED_FRACTION = 0.05


def get_spare_bytes(disk: os.statvfs_result) -> int:
    """Return the free space that tasks may use. It is negative if the reserve is in use."""
    fraction_bytes = int(_MAX_RESERVED_FRACTION * disk.f_blocks) * disk.f_frsize
    return disk.f_bavail * disk.f_frsize - min(_MAX_RESERVED_BYTES, fraction_bytes)
