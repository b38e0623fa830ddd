"""Stores versions of a VM's memory or volume as layers, so that they share unchanged blocks.

A layer is a sparse file that has blocks at their own offsets, and is never modified. An image has
its own directory, with a hard link to each of its layers, so a layer is freed with its last user.
A map gives the layer of each block, which keeps a zeroed block distinct from an absent one.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import re
import tempfile
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import anyio.to_thread

from agentenv.backends import disk_guard
from agentenv.backends.reaper import remove_tree
from agentenv_guest.system import linux

MAX_LAYER_COUNT = 8
BASE_NAME = "memory"  # The first layer's file. Firecracker maps it, if the image is memory.
# The values of a block map, besides the indices of other layers.
_BASE, _NEW, _ZERO = 0, 254, 255
_CHUNK_BYTES = 1 << 20

type Extent = tuple[int, int]  # The start and end offsets.


def list_data_extents(fd: int, block_bytes: int) -> list[Extent]:
    """Return the extents of a file that are not holes, widened to whole blocks."""
    extents: list[Extent] = []
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return extents
        end = -(-os.lseek(fd, start, os.SEEK_HOLE) // block_bytes) * block_bytes
        extents.append((start - start % block_bytes, end))


def has_exact_holes(directory: Path) -> bool:
    """Return whether the holes of a file in `directory` are exactly its unwritten pages.

    A diff snapshot has no other record of its pages. ZFS, for example, has larger blocks, and
    turns written zeros into holes.
    """
    page_bytes = mmap.PAGESIZE
    extents = [(page_bytes, 2 * page_bytes), (3 * page_bytes, 4 * page_bytes), (1 << 20, 2 << 20)]
    with tempfile.TemporaryFile(dir=directory) as file:
        fd = file.fileno()
        os.ftruncate(fd, 4 << 20)
        for start, end in extents:
            os.pwrite(fd, bytes(end - start), start)
        extents_before_sync = list_data_extents(fd, 1)
        os.fsync(fd)
        return extents_before_sync == list_data_extents(fd, 1) == extents


async def remove_directory(directory: Path) -> None:
    with anyio.CancelScope(shield=True):
        await anyio.to_thread.run_sync(remove_tree, str(directory))


def _iter_chunks(start: int, end: int) -> Iterator[Extent]:
    for offset in range(start, end, _CHUNK_BYTES):
        yield offset, min(offset + _CHUNK_BYTES, end)


def _read_extent(fd: int, start: int, end: int) -> bytes:
    return os.pread(fd, end - start, start).ljust(end - start, b"\0")


def _copy_extent(source_fd: int, target_fd: int, start: int, end: int) -> None:
    """Copy an extent to the same offset. A file system with reflinks shares the blocks instead."""
    while start < end and (
        copied_bytes := linux.copy_file_range(source_fd, target_fd, start, end - start)
    ):
        start += copied_bytes


@dataclass(frozen=True)
class BlockImage:
    """The immutable contents of a file. `create_empty` starts a sequence of versions.

    Attributes:
        directory: Holds the layers.
        size: The size of the file in bytes.
        block_bytes: The unit in which changes are stored.
        layer_block_counts: The number of blocks that each layer stores, including obsolete ones.
        compressed_map: One byte per block: the index of its layer, or `_ZERO`.
    """

    directory: Path
    size: int
    block_bytes: int
    layer_block_counts: tuple[int, ...]
    compressed_map: bytes

    @classmethod
    def create_empty(cls, directory: Path, size: int, block_bytes: int) -> BlockImage:
        """Return an image of zeros, which has no layer."""
        directory.mkdir()
        block_map = bytes([_ZERO]) * -(-size // block_bytes)
        return cls(directory, size, block_bytes, (), zlib.compress(block_map, 1))

    @property
    def has_patches(self) -> bool:
        """Whether the image may differ from its base layer."""
        return len(self.layer_block_counts) > 1

    def get_layer_path(self, index: int) -> Path:
        return self.directory / (str(index) if index else BASE_NAME)

    def create_link(self, directory: Path) -> BlockImage:
        """Return the same image in a new `directory`, where it outlives this one."""
        with self._create_successor(directory) as image:
            for index in range(len(self.layer_block_counts)):
                image.get_layer_path(index).hardlink_to(self.get_layer_path(index))
        return image

    @contextlib.contextmanager
    def _create_successor(self, directory: Path) -> Iterator[BlockImage]:
        """Yield a copy of this object for a new, empty `directory`, which an error removes."""
        directory.mkdir()
        image = replace(self, directory=directory)
        try:
            yield image
        except BaseException:
            remove_tree(str(directory))
            raise

    def _replace_layers(self, block_counts: list[int], block_map: bytes | bytearray) -> BlockImage:
        compressed_map = zlib.compress(block_map, 1)
        return replace(self, layer_block_counts=tuple(block_counts), compressed_map=compressed_map)

    def _read_map(self) -> bytes:
        return zlib.decompress(self.compressed_map)

    @contextlib.contextmanager
    def _open_layers(self) -> Iterator[list[int]]:
        with contextlib.ExitStack() as stack:
            paths = map(self.get_layer_path, range(len(self.layer_block_counts)))
            yield [stack.enter_context(path.open("rb", buffering=0)).fileno() for path in paths]

    def _find_extents(
        self, block_map: bytes | bytearray, value: int, within: list[Extent] | None = None
    ) -> list[Extent]:
        """Return the extents of the blocks that have `value`, by default in the whole file."""
        # `re` finds a literal prefix much faster than the start of a repetition.
        pattern, block_bytes = re.compile(rb"\x%02x\x%02x*" % (value, value)), self.block_bytes
        return [
            (match.start() * block_bytes, match.end() * block_bytes)
            for start, end in ([(0, len(block_map) * block_bytes)] if within is None else within)
            for match in pattern.finditer(block_map, start // block_bytes, end // block_bytes)
        ]

    def _list_extents(self, layer_fds: list[int]) -> dict[int, list[Extent]]:
        """Return the extents of each value of the map, without those that are holes in the base."""
        block_map = self._read_map()
        base_extents = list_data_extents(layer_fds[_BASE], self.block_bytes)
        return {
            value: self._find_extents(
                block_map, value, base_extents if value in (_BASE, _ZERO) else None
            )
            for value in (*range(len(layer_fds)), _ZERO)
        }

    @cached_property
    def patch_bytes(self) -> int:
        """The total size of what `iter_patches` yields."""
        with self._open_layers() as layer_fds:
            extents = self._list_extents(layer_fds)
        del extents[_BASE]
        return sum(end - start for value in extents for start, end in extents[value])

    def iter_patches(self) -> Generator[tuple[int, bytes]]:
        """Yield the offset and data of each write that turns the base layer into this image."""
        with self._open_layers() as layer_fds:
            extents = self._list_extents(layer_fds)
            del extents[_BASE]
            for value in extents:
                for extent in extents[value]:
                    for start, end in _iter_chunks(*extent):
                        if value == _ZERO:
                            yield start, bytes(end - start)
                        else:
                            yield start, _read_extent(layer_fds[value], start, end)

    def write_file(self, path: Path) -> None:
        """Write the image to a new sparse file. Raise BackendError if the disk has no room."""
        with self._open_layers() as layer_fds, path.open("xb", buffering=0) as file:
            extents = self._list_extents(layer_fds)
            del extents[_ZERO]
            data_bytes = sum(end - start for value in extents for start, end in extents[value])
            disk_guard.check_free_space(path.parent, data_bytes)
            file.truncate(self.size)
            for index, layer_fd in enumerate(layer_fds):
                for extent in extents[index]:
                    _copy_extent(layer_fd, file.fileno(), *extent)

    def merge_layers(self, directory: Path) -> BlockImage:
        """Return the same contents as a single layer, in a new `directory`."""
        with self._create_successor(directory) as image:
            self.write_file(image.get_layer_path(_BASE))
            return image._finish_single_layer()

    def _finish_single_layer(self) -> BlockImage:
        path = self.get_layer_path(_BASE)
        path.chmod(0o444)
        block_count = path.stat().st_blocks * 512 // self.block_bytes
        return self._replace_layers([block_count], bytes(-(-self.size // self.block_bytes)))

    def copy_changes(self, directory: Path, source_path: Path) -> BlockImage:
        """Return an image of the file at `source_path`, which stores only what differs from this.

        Raises:
            BackendError: The disk has no room for the changes.
        """
        with self._create_successor(directory) as image, source_path.open("rb") as source:
            layer_path = directory / "new"
            with layer_path.open("xb", buffering=0) as layer:
                with contextlib.suppress(OSError):  # A reflink shares blocks without reading them.
                    fcntl.ioctl(layer, fcntl.FICLONE, source.fileno())
                    layer_path.rename(image.get_layer_path(_BASE))
                    return image._finish_single_layer()
                extents = list_data_extents(source.fileno(), self.block_bytes)
                block_map = self._map_changes(source.fileno(), extents, is_diff=False)
                disk_guard.check_free_space(directory, block_map.count(_NEW) * self.block_bytes)
                layer.truncate(self.size)
                for extent in self._find_extents(block_map, _NEW):
                    _copy_extent(source.fileno(), layer.fileno(), *extent)
            return self._add_layer(image, layer_path, block_map)

    def move_changes(self, directory: Path, source_path: Path, is_diff: bool) -> BlockImage:
        """Like `copy_changes`, but the file itself becomes the new layer.

        If `is_diff`, a hole in the file is an unchanged block, instead of zeros.
        """
        with self._create_successor(directory) as image:
            layer_path = source_path.rename(directory / "new")
            with layer_path.open("r+b", buffering=0) as layer:
                extents = list_data_extents(layer.fileno(), self.block_bytes)
                block_map = self._map_changes(layer.fileno(), extents, is_diff)
                is_new = block_map.translate(bytes(value == _NEW for value in range(256)))
                with contextlib.suppress(OSError):  # The holes only save space.
                    for start, end in self._find_extents(is_new, False, extents):
                        linux.punch_hole(layer.fileno(), start, end - start)
            return self._add_layer(image, layer_path, block_map)

    def _map_changes(self, source_fd: int, extents: list[Extent], is_diff: bool) -> bytearray:
        """Return the map of the next version, with `_NEW` for each block that it must store."""
        old_map, block_bytes = self._read_map(), self.block_bytes
        block_map = bytearray(old_map if is_diff else bytes([_ZERO]) * len(old_map))
        zero_block = bytes(block_bytes)
        with self._open_layers() as layer_fds:
            for extent in extents:
                for start in range(*extent, block_bytes):
                    block_index, end = start // block_bytes, start + block_bytes
                    data, value = _read_extent(source_fd, start, end), old_map[block_index]
                    if data == zero_block:
                        value = _ZERO
                    elif value == _ZERO or data != _read_extent(layer_fds[value], start, end):
                        value = _NEW
                    block_map[block_index] = value
        return block_map

    def _select_kept_layers(self, block_map: bytearray) -> list[int]:
        """Return the layers that the next version links. Its new layer absorbs the others.

        This bounds the number of layers, and above the base their obsolete blocks to one half.
        """
        stored_counts = self.layer_block_counts
        used_counts = {index: block_map.count(index) for index in range(1, len(stored_counts))}
        indices = [index for index in used_counts if 2 * used_counts[index] > stored_counts[index]]
        indices.sort(key=used_counts.__getitem__, reverse=True)
        return [_BASE, *sorted(indices[: MAX_LAYER_COUNT - 2])]

    def _add_layer(self, image: BlockImage, layer_path: Path, block_map: bytearray) -> BlockImage:
        """Complete `image` with this image's layers, and the `_NEW` blocks at `layer_path`."""
        if not self.layer_block_counts:
            layer_path.rename(image.get_layer_path(_BASE))
            return image._finish_single_layer()
        kept_indices = self._select_kept_layers(block_map)
        new_index = len(kept_indices)
        index_table = bytearray([new_index] * 256)
        index_table[_ZERO] = _ZERO
        with self._open_layers() as layer_fds, layer_path.open("r+b", buffering=0) as layer:
            for index, layer_fd in enumerate(layer_fds):
                if index in kept_indices:
                    index_table[index] = kept_indices.index(index)
                    image.get_layer_path(index_table[index]).hardlink_to(self.get_layer_path(index))
                else:
                    for extent in self._find_extents(block_map, index):
                        _copy_extent(layer_fd, layer.fileno(), *extent)
        layer_path.rename(image.get_layer_path(new_index)).chmod(0o444)
        block_map = block_map.translate(index_table)
        block_counts = [self.layer_block_counts[index] for index in kept_indices]
        return image._replace_layers([*block_counts, block_map.count(new_index)], block_map)
