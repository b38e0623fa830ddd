"""Represents a file or directory tree as plain data, for transfer to and from a container."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from typing import BinaryIO

MAX_BYTES = 48 << 20  # A tree of this size fits in one message.
_BYTES_PER_ENTRY = 256
# The relative path, st_mode, and the file's contents or the symlink's target.
TreeEntry = tuple[str, int, bytes]


def iter_tree(path: str, relative_path: str = ".") -> Iterator[tuple[str, int, bytes | BinaryIO]]:
    """Yield a `TreeEntry` for each path, with a regular file open instead of read.

    Sockets, pipes and devices are skipped.
    """
    mode = os.lstat(path).st_mode
    if stat.S_ISDIR(mode):
        yield relative_path, mode, b""
        for name in sorted(os.listdir(path)):
            yield from iter_tree(f"{path}/{name}", f"{relative_path}/{name}")
    elif stat.S_ISLNK(mode):
        yield relative_path, mode, os.readlink(os.fsencode(path))
    elif stat.S_ISREG(mode):
        # A running program may have replaced the file since `lstat`.
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                yield relative_path, mode, file


def _iter_entries(path: str, max_bytes: int) -> Iterator[TreeEntry]:
    for relative_path, mode, source in iter_tree(path):
        if not isinstance(source, bytes):
            source = source.read(min(os.fstat(source.fileno()).st_size, max_bytes) + 1)
        yield relative_path, mode, source


def get_tree_size(entries: Iterable[TreeEntry]) -> int:
    return sum(len(data) + _BYTES_PER_ENTRY for *_, data in entries)


def read_tree(path: str, max_bytes: int = 10 * MAX_BYTES) -> list[TreeEntry]:
    """Read the tree at `path`, whose own entry is named `.`. Skip sockets, pipes and devices."""
    entries = []
    remaining_bytes = max_bytes
    for entry in _iter_entries(os.path.realpath(path, strict=True), max_bytes):
        remaining_bytes -= get_tree_size([entry])
        if remaining_bytes < 0:
            raise OSError(f"{path} holds more than {max_bytes >> 20} MiB")
        entries.append(entry)
    return entries


def create_entry(root_path: str, relative_path: str, mode: int, data: bytes) -> BinaryIO | None:
    """Create one entry, and return it open if it is a regular file, which `data` does not fill.

    This follows symlinks, so either the entry must be trusted or the caller must be confined.
    """
    path = os.path.normpath(os.path.join(root_path, relative_path))
    if stat.S_ISDIR(mode):
        os.makedirs(path, stat.S_IMODE(mode) | 0o700, exist_ok=True)
        return None
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    if stat.S_ISLNK(mode):
        os.symlink(data, path)
        return None
    file = open(path, "xb")  # noqa: SIM115
    os.fchmod(file.fileno(), mode & 0o777)
    return file


def write_tree(path: str, entries: Iterable[TreeEntry]) -> None:
    """Create `entries` under `path`, with `create_entry`."""
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    for relative_path, mode, data in entries:
        if file := create_entry(path, relative_path, mode, data):
            with file:
                file.write(data)
