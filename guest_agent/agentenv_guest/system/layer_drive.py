"""The format of a microVM's read-only drive of image layers, and the mounting of its layers.

The host appends to the drive while VMs run. It starts with an index that has one line per image,
`IMAGE_ID LAYER_ID:OFFSET:SIZE ...`, and ends at the first zero byte. Each layer is a squashfs image
after the index.
"""

import contextlib
import fcntl
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from agentenv_guest.system import linux

DEVICE = "/dev/layers"
INDEX_BYTES = 1 << 30
_INDEX_CHUNK_BYTES = 64 << 10
_LOOP_CTL_GET_FREE, _LOOP_CONFIGURE = 0x4C82, 0x4C0A
_LO_FLAGS_READ_ONLY, _LO_FLAGS_AUTOCLEAR, _LO_FLAGS_DIRECT_IO = 1, 4, 16
# The fields of `struct loop_config` that are set: fd, lo_offset, lo_sizelimit and lo_flags.
_LOOP_CONFIG = struct.Struct("=I28xQQ12xI240x")


class LayerExtent(NamedTuple):
    layer_id: str
    offset: int
    size: int


def format_index_line(image_id: str, extents: Sequence[LayerExtent]) -> bytes:
    fields = (f"{layer_id}:{offset}:{size}" for layer_id, offset, size in extents)
    return f"{' '.join((image_id, *fields))}\n".encode()


@contextlib.contextmanager
def open_drive(path: str) -> Iterator[int]:
    """Yield a descriptor that bypasses the page cache, which misses what the host appends."""
    drive_fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        yield drive_fd
    finally:
        os.close(drive_fd)


def find_layers(drive_fd: int, image_id: str) -> list[LayerExtent]:
    """Return the image's layers, lowest first, or raise FileNotFoundError."""
    partial_line = b""
    with mmap.mmap(-1, _INDEX_CHUNK_BYTES) as buffer:  # O_DIRECT needs an aligned buffer.
        for chunk_offset in range(0, INDEX_BYTES, _INDEX_CHUNK_BYTES):
            os.preadv(drive_fd, [buffer], chunk_offset)
            text, terminator, _ = buffer[:].partition(b"\0")
            *lines, partial_line = (partial_line + text).split(b"\n")
            for line in lines:
                if line.partition(b" ")[0] == image_id.encode():
                    fields = (field.split(":") for field in line.decode().split()[1:])
                    return [
                        LayerExtent(name, int(start), int(size)) for name, start, size in fields
                    ]
            if terminator:
                break
    raise FileNotFoundError(f"the host has not added image {image_id} to the microVM's layer drive")


def mount_layer(drive_fd: int, extent: LayerExtent, directory: str) -> None:
    """Mount a layer on `directory` through a loop device, which its last unmount releases."""
    flags = _LO_FLAGS_READ_ONLY | _LO_FLAGS_AUTOCLEAR | _LO_FLAGS_DIRECT_IO
    with open("/dev/loop-control", "rb", buffering=0) as control:
        loop_path = f"/dev/loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}"
    with open(loop_path, "rb", buffering=0) as loop_device:
        config = _LOOP_CONFIG.pack(drive_fd, extent.offset, extent.size, flags)
        fcntl.ioctl(loop_device, _LOOP_CONFIGURE, config)
        linux.mount(loop_path, directory, "squashfs", linux.MS_RDONLY)
