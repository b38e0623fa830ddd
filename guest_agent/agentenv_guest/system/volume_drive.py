"""The ext4 file system on a microVM's writable drive: its mount, its quotas and its free space.

Constants are from the kernel's uapi headers, and offsets from Documentation/filesystems/ext4.
"""

import contextlib
import fcntl
import os
import re
import struct
from collections.abc import Iterator

from agentenv_guest.system import linux

DEVICE = "/dev/volume"
BLOCK_BYTES = 4096
MIN_FREE_EXTENT_BYTES = 1 << 20
_FS_IOC_FSGETXATTR, _FS_IOC_FSSETXATTR = 0x801C581F, 0x401C5820
_FS_XFLAG_PROJINHERIT = 0x200
_FSXATTR = struct.Struct("=IIIII8x")  # The flags, two extent fields, the project id and a hint.
_QUOTA_BLOCK_BYTES = 1024
_QIF_LIMITS = 5
_FIFREEZE, _FITHAW = 0xC0045877, 0xC0045878
_BLOCK_COUNT_OFFSET = 1024 + 4
_BLOCKS_PER_GROUP = 8 * BLOCK_BYTES
_GROUP_DESCRIPTOR = struct.Struct("<I14xH12x")  # Its block bitmap and flags, without `64bit`.
_BLOCK_UNINIT = 2
_FREE_BLOCKS_PATTERN = re.compile(rb"\0{%d,}" % (MIN_FREE_EXTENT_BYTES // BLOCK_BYTES // 8))


def mount_volume(directory: str) -> None:
    """Mount the drive on `directory`, unless this VM has none or has already mounted it."""
    if os.path.exists(DEVICE) and not os.path.ismount(directory):
        os.makedirs(directory, exist_ok=True)
        # Zeroing the inode tables would allocate them in the host's sparse file.
        linux.mount(DEVICE, directory, "ext4", options="prjquota,noinit_itable")


def limit_directory(path: str, max_bytes: int, project_id: int) -> None:
    """Limit the size and the inode count of the empty directory `path`, with a project quota.

    The directories with one `project_id` share the limit, which `statvfs` then reports. Only the
    initial user namespace can move a file out of a project.
    """
    directory_fd = os.open(path, os.O_DIRECTORY)
    try:
        attributes = fcntl.ioctl(directory_fd, _FS_IOC_FSGETXATTR, bytes(_FSXATTR.size))
        flags = _FSXATTR.unpack(attributes)[0] | _FS_XFLAG_PROJINHERIT
        fcntl.ioctl(directory_fd, _FS_IOC_FSSETXATTR, _FSXATTR.pack(flags, 0, 0, project_id, 0))
    finally:
        os.close(directory_fd)
    block_limit, inode_limit = max_bytes // _QUOTA_BLOCK_BYTES, max_bytes // BLOCK_BYTES
    if_dqblk = struct.pack("=Q16xQ32xI4x", block_limit, inode_limit, _QIF_LIMITS)
    linux.set_project_quota(DEVICE, project_id, if_dqblk)


def get_used_bytes(directory: str) -> int:
    usage = os.statvfs(directory)
    return (usage.f_blocks - usage.f_bfree) * usage.f_frsize


@contextlib.contextmanager
def freeze_filesystem(directory: str) -> Iterator[None]:
    """Flush the file system of `directory`, and block its writers during the block."""
    with contextlib.ExitStack() as stack:
        directory_fd = os.open(directory, os.O_DIRECTORY)
        stack.callback(os.close, directory_fd)
        fcntl.ioctl(directory_fd, _FIFREEZE)
        stack.callback(fcntl.ioctl, directory_fd, _FITHAW)
        yield


def list_free_extents(device: str) -> list[tuple[int, int]]:
    """Return the offset and size in bytes of each large free extent that may have been written.

    The file system must be frozen or unmounted.
    """
    extents = []
    with open(device, "rb", buffering=0) as file:
        fd = file.fileno()
        block_count = int.from_bytes(os.pread(fd, 4, _BLOCK_COUNT_OFFSET), "little")
        group_count = -(-block_count // _BLOCKS_PER_GROUP)
        descriptors = os.pread(fd, group_count * _GROUP_DESCRIPTOR.size, BLOCK_BYTES)
        for group, (bitmap_block, flags) in enumerate(_GROUP_DESCRIPTOR.iter_unpack(descriptors)):
            if flags & _BLOCK_UNINIT:  # The group has never been used, and has no bitmap yet.
                continue
            bitmap = os.pread(fd, BLOCK_BYTES, bitmap_block * BLOCK_BYTES)
            for match in _FREE_BLOCKS_PATTERN.finditer(bitmap):
                first_block = group * _BLOCKS_PER_GROUP + 8 * match.start()
                extents.append((first_block * BLOCK_BYTES, 8 * len(match[0]) * BLOCK_BYTES))
    return extents
