"""Captures the output of container processes in bounded memory."""

import os
import select
from collections.abc import Iterable

from agentenv_guest.runtime import cancellation
from agentenv_guest.system.pipes import MAX_PIPE_BYTES

_CHUNK_BYTES = 1 << 16


class HeadTailBuffer:
    """Keeps the first and the last `max_bytes / 2` bytes of a stream."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._data = bytearray()
        self._dropped_bytes = 0

    def write(self, data: bytes) -> None:
        self._data += data
        if (excess := len(self._data) - self._max_bytes) > 0:
            middle = self._max_bytes // 2
            del self._data[middle : middle + excess]
            self._dropped_bytes += excess

    def __bool__(self) -> bool:
        return bool(self._data)

    def get_state(self) -> tuple[bytes, int]:
        return bytes(self._data), self._dropped_bytes

    def set_state(self, data: bytes, dropped_bytes: int) -> None:
        self._data, self._dropped_bytes = bytearray(data), dropped_bytes

    def take_text(self) -> str:
        """Empty the buffer and return its text, with a marker where bytes were dropped."""
        data, middle = self._data, self._max_bytes // 2
        if self._dropped_bytes:
            data[middle:middle] = b"\n[... %d bytes cut ...]\n" % self._dropped_bytes
        self._data, self._dropped_bytes = bytearray(), 0
        return data.decode(errors="replace")


class OutputCapture:
    """A pipe whose contents are read into a `HeadTailBuffer`."""

    def __init__(self, max_bytes: int) -> None:
        self.read_fd, self.write_fd = os.pipe()
        os.set_blocking(self.read_fd, False)
        os.fchmod(self.write_fd, 0o666)  # Any user may reopen it, as /dev/stdout.
        self.buffer = HeadTailBuffer(max_bytes)
        self.is_at_eof = False

    def read(self) -> int:
        """Read one chunk into the buffer without blocking, and return its size."""
        if self.read_fd < 0:
            return 0
        try:
            data = os.read(self.read_fd, _CHUNK_BYTES)
        except BlockingIOError:
            return 0
        self.buffer.write(data)
        self.is_at_eof = not data
        return len(data)

    def drain(self) -> None:
        """Read at most one pipe's capacity, because a running process may never stop writing."""
        remaining_bytes = MAX_PIPE_BYTES
        while remaining_bytes and self.read() == _CHUNK_BYTES:
            remaining_bytes -= _CHUNK_BYTES

    def take_text(self) -> str:
        """Drain the pipe, then empty the buffer and return its text."""
        self.drain()
        return self.buffer.take_text()

    def close_writer(self) -> None:
        if self.write_fd >= 0:
            os.close(self.write_fd)
        self.write_fd = -1

    def close(self) -> None:
        os.close(self.read_fd)
        self.read_fd = -1
        self.close_writer()


def wait_readable(fds: Iterable[int], captures: set[OutputCapture], deadline: float) -> int | None:
    """Read `captures` until one of `fds` is readable. Return that fd, or None at `deadline`.

    A capture that reaches EOF is closed and removed from `captures`.

    Raises:
        RequestCancelled: See `cancellation.poll_until`.
    """
    poller = select.poll()
    captures_by_fd = {capture.read_fd: capture for capture in captures}
    for fd in (*captures_by_fd, *fds):
        poller.register(fd, select.POLLIN)
    while ready_fds := cancellation.poll_until(poller, deadline):
        for fd in ready_fds:
            if fd not in captures_by_fd:
                return fd
            if not (capture := captures_by_fd[fd]).read() and capture.is_at_eof:
                poller.unregister(fd)
                captures.remove(capture)
                capture.close()
    return None


def read_log_tail(log_fd: int, max_bytes: int = 2000) -> str:
    offset = max(os.fstat(log_fd).st_size - max_bytes, 0)
    return os.pread(log_fd, max_bytes, offset).decode(errors="replace")
