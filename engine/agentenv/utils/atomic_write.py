"""Replaces a file so that readers see either its old or its new contents."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from agentenv.utils.exposed_directories import hide_new_file

_MAX_PREFIX_LENGTH = 50  # At 4 bytes per character, the temporary name stays under NAME_MAX.


@contextlib.contextmanager
def write_atomically(path: Path, mode: int = 0o666, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block does not raise.

    The umask applies to `mode`. A symlink at `path` is replaced, not followed. With `durable`, the
    file and its directory entry are flushed to disk. If only its owner may read the file, running
    guests cannot read it either, although they have that owner's access.
    """
    temporary_path = path.with_name(f".{path.name[:_MAX_PREFIX_LENGTH]}.{os.urandom(8).hex()}")
    fd = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(fd, "wb") as file:
            if not mode & (stat.S_IRGRP | stat.S_IROTH):
                hide_new_file(fd, path)
            yield file
            if durable:
                file.flush()
                os.fsync(fd)
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)
    if durable:
        directory_fd = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory_fd)
        finally:
            os.close(directory_fd)
