"""Finds the files that env code has written. The guest controls them, so no symlink is followed."""

import contextlib
import os
import stat
from collections.abc import Iterator, Mapping
from typing import BinaryIO

MAX_DEPTH = 64  # The most path components that an exported file may have.
# The exported path of a file outside the working directory is this prefix and its absolute path.
OUTSIDE_PREFIX = "_root"
# The guests' TMPDIR. It is not /tmp, where a user may choose to write results.
TEMP_DIRECTORY = "/run/agentenv-tmp"
_UNEXPORTED_PATHS = {TEMP_DIRECTORY, "/run/shm", "/etc/hosts", "/etc/passwd"}
_CACHE_DIRECTORY_NAMES = {".cache", "__pycache__"}
_CHUNK_BYTES = 1 << 20


class ChangedFiles:
    """The files in a guest's writable layers, except for temporary files and caches.

    Args:
        root_fd: The directory that contains the layers.
        layers: The mount point of each layer in the guest, by its path under `root_fd`.
        working_directory: The guest's working directory, to which exported paths are relative.
    """

    def __init__(self, root_fd: int, layers: Mapping[str, str], working_directory: str) -> None:
        self._root_fd = root_fd
        self._layers = layers
        self._working_prefix = os.path.join(working_directory, "")
        self._file_versions: dict[str, tuple[int, int]] = {}

    def _iter_layers(self) -> Iterator[tuple[int, str]]:
        """Yield a descriptor and the mount point of each layer that exists."""
        flags = os.O_DIRECTORY | os.O_NOFOLLOW
        for name, mount_point in self._layers.items():
            try:
                layer_fd = os.open(name, flags, dir_fd=self._root_fd)
            except FileNotFoundError, NotADirectoryError:
                continue
            try:
                yield layer_fd, mount_point
            finally:
                os.close(layer_fd)

    def has_entries(self) -> bool:
        return any(os.listdir(layer_fd) for layer_fd, _ in self._iter_layers())

    def mark_all_changed(self) -> None:
        self._file_versions.clear()

    def _get_exported_path(self, guest_path: str) -> str | None:
        """Return the relative path under which `guest_path` is copied, or None if it is not."""
        if self._working_prefix.startswith(f"{guest_path}/"):
            return ""  # The working directory or one of its ancestors.
        if guest_path in _UNEXPORTED_PATHS:
            return None
        if guest_path.startswith(self._working_prefix):
            return guest_path.removeprefix(self._working_prefix)
        if os.path.basename(guest_path) in _CACHE_DIRECTORY_NAMES:
            return None
        return OUTSIDE_PREFIX + guest_path

    def _walk_layer(self, layer_fd: int, mount_point: str) -> Iterator[tuple[str, str, int]]:
        """Yield the exported path, name and directory descriptor of each non-directory entry."""
        for directory, subdirectories, names, directory_fd in os.fwalk(".", dir_fd=layer_fd):
            prefix = os.path.join(os.path.normpath(os.path.join(mount_point, directory)), "")
            # Include one level beyond the limit, so that the host can warn about it.
            subdirectories[:] = [
                name
                for name in subdirectories
                if (path := self._get_exported_path(prefix + name)) is not None
                and path.count("/") < MAX_DEPTH
            ]
            for name in names:
                if path := self._get_exported_path(prefix + name):
                    yield path, name, directory_fd

    def __iter__(self) -> Iterator[tuple[str, BinaryIO, int]]:
        """Yield the exported path, open file and size of each file changed since the last pass."""
        for layer in self._iter_layers():
            for path, name, directory_fd in self._walk_layer(*layer):
                file = open_regular_file(name, directory_fd)
                if file is None:
                    continue
                with file:
                    file_stat = os.fstat(file.fileno())
                    version = (file_stat.st_size, file_stat.st_mtime_ns)
                    if self._file_versions.get(path) != version:
                        yield path, file, file_stat.st_size
                        self._file_versions[path] = version


def read_chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    """Yield at most `size` bytes of `file`, even if it grows meanwhile."""
    for offset in range(0, size, _CHUNK_BYTES):
        yield file.read(min(_CHUNK_BYTES, size - offset))


def open_regular_file(name: str, directory_fd: int | None) -> BinaryIO | None:
    """Open a regular file. Return None for a symlink, socket, overlay whiteout or missing file."""
    with contextlib.suppress(OSError):
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory_fd)
        if stat.S_ISREG(os.fstat(fd).st_mode):
            return open(fd, "rb")
        os.close(fd)
    return None
