"""Blocking writes for the guest's side of a channel."""

import contextlib
import gc
import io
import os
import stat


def write_all(fd: int, data: bytes) -> None:
    written = os.write(fd, data)
    while written < len(data):
        written += os.write(fd, memoryview(data)[written:])


def flush_open_files() -> None:
    """Write out the buffers of the files that env code has open."""
    for candidate in gc.get_objects():
        # Not isinstance, which would read `__class__` of every proxy object on the heap.
        if issubclass(type(candidate), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                # Flushing a compressed stream would change its bytes, and a pipe could block.
                raw_file = getattr(candidate, "buffer", candidate).raw
                if stat.S_ISREG(os.fstat(raw_file.fileno()).st_mode):
                    candidate.flush()
