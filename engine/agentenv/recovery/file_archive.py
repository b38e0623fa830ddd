"""Holds the archive of a task container's files that belongs to a checkpoint. It has any size."""

import os
import tempfile
import threading
from collections.abc import Iterator
from typing import IO

from agentenv.utils.disk_directory import find_disk_directory

_CHUNK_BYTES = 1 << 20


class FileArchive:
    """Opaque bytes from a guest, in a file that disappears with this object."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        """Take ownership of `file`, which holds a complete archive, or else start an empty one."""
        directory = find_disk_directory()
        self._file = file or tempfile.SpooledTemporaryFile(  # noqa: SIM115
            _CHUNK_BYTES, dir=str(directory) if directory else None
        )
        self._lock = threading.Lock()  # A save and a recovery read from different threads.
        self.size = self._file.seek(0, os.SEEK_END)

    def __del__(self) -> None:
        self._file.close()

    def append(self, chunk: bytes | memoryview) -> None:
        """Add `chunk` at the end, or raise OSError. Reading must not have begun."""
        self.size += self._file.write(chunk)
        self._file.flush()

    def iter_chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, _CHUNK_BYTES):
            with self._lock:
                self._file.seek(offset)
                chunk = self._file.read(_CHUNK_BYTES)
            yield chunk
