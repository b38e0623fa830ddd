"""Serializes a file or directory tree of any size as a stream, in constant memory.

Each entry is the record `[relative_path, st_mode, symlink_target, size]`, followed by `size` bytes.
The empty record ends the stream. The host and the guest use this module in both directions.
"""

import errno
import os
from collections.abc import Callable, Iterator
from typing import BinaryIO

from agentenv_guest.protocol.frames import ProtocolError, RawBytes
from agentenv_guest.protocol.sandbox_jobs import RecordParser, pack_record
from agentenv_guest.system import file_tree

_BATCH_BYTES = 1 << 22
# Takes an entry's relative path, mode and symlink target. Returns a regular file, open to write.
CreateEntry = Callable[[str, int, bytes], BinaryIO | None]


def iter_tree_parts(path: str) -> Iterator[bytes | tuple[BinaryIO, int]]:
    """Yield the stream of `path`, with a file and its size in place of that file's data."""
    for relative_path, mode, source in file_tree.iter_tree(os.path.realpath(path, strict=True)):
        if isinstance(source, bytes):
            yield pack_record([relative_path, mode, source, 0])
        else:
            size = os.fstat(source.fileno()).st_size
            yield pack_record([relative_path, mode, b"", size])
            yield source, size
    yield pack_record([])


def create_truncation_error(path: str) -> OSError:
    return OSError(errno.EIO, "a file became shorter while it was copied", path)


def iter_tree_chunks(path: str) -> Iterator[bytes]:
    """Yield the stream of `path` in chunks of about 4 MiB, so that small files share one."""
    pieces, byte_count = [], 0
    for part in iter_tree_parts(path):
        if isinstance(part, bytes):
            pieces.append(part)
            byte_count += len(part)
            remaining_bytes = 0
        else:
            file, remaining_bytes = part
        while remaining_bytes or byte_count >= _BATCH_BYTES:
            if byte_count >= _BATCH_BYTES:
                yield b"".join(pieces)
                pieces, byte_count = [], 0
            elif data := os.read(file.fileno(), min(remaining_bytes, _BATCH_BYTES)):
                pieces.append(data)
                byte_count += len(data)
                remaining_bytes -= len(data)
            else:
                raise create_truncation_error(path)
    yield b"".join(pieces)


class TreeWriter:
    """Creates the entries of a stream as its chunks arrive. The caller must close it.

    Attributes:
        is_complete: Whether the stream's last record has arrived.
        remaining_bytes: The data of the current file that has not arrived.
    """

    def __init__(self, create_entry: CreateEntry) -> None:
        self._create_entry = create_entry
        self._parser = RecordParser()
        self._file: BinaryIO | None = None
        self.remaining_bytes = 0
        self.is_complete = False

    def feed(self, chunk: RawBytes) -> None:
        """Write `chunk`. Raise ProtocolError if the stream is malformed."""
        self._parser.feed(chunk)
        while self._parser:
            if self.remaining_bytes and self._file:
                data = self._parser.take_bytes(self.remaining_bytes)
                self.remaining_bytes -= self._file.write(data)
                continue
            self.close()
            match self._parser.take_record():
                case None:
                    return
                case [str(relative_path), int(mode), bytes(link_target), int(size)] if size >= 0:
                    self._file = self._create_entry(relative_path, mode, link_target)
                    self.remaining_bytes = size
                    if size and self._file is None:
                        raise ProtocolError("data for an entry that is not a regular file")
                case []:
                    self.is_complete = True
                case _:
                    raise ProtocolError("a malformed entry of a file tree")

    def fill_file(self, copy_data: Callable[[int, int], int]) -> None:
        """Have `copy_data` write the current file's `remaining_bytes`, in place of `feed`.

        Args:
            copy_data: Takes the file's descriptor and a size. Returns how many bytes are missing.
        """
        assert self._file is not None
        self._file.flush()
        self.remaining_bytes = copy_data(self._file.fileno(), self.remaining_bytes)

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()
