"""Moves data between a job's descriptors and the channel, within the credit of each side."""

import fcntl
import os
import select
import sys
import termios
import time
from collections import deque
from collections.abc import Callable

from agentenv_guest.protocol.frames import RawBytes
from agentenv_guest.protocol.sandbox_jobs import MAX_CHUNK_BYTES, MIN_CREDIT_COST
from agentenv_guest.tasks.sandbox.event_loop import EventLoop

_READ_BYTES = 1 << 16  # The capacity of a default pipe.
_MAX_HELPER_WAIT_SECONDS = 0.004  # In total, between two credit messages.


def _count_unread_bytes(fd: int) -> int:
    return int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)


class JobInput:
    """Writes the host's data to a descriptor that it owns, and returns credit for it.

    Args:
        signal_end: Called with the descriptor at the end of the input, before it is closed.
    """

    def __init__(
        self,
        loop: EventLoop,
        job_id: int,
        fd: int,
        window_bytes: int,
        signal_end: Callable[[int], object] | None = None,
    ) -> None:
        os.set_blocking(fd, False)
        self._loop, self._job_id, self._fd = loop, job_id, fd
        self._min_credit_bytes, self._signal_end = window_bytes // 4, signal_end
        self._chunks: deque[memoryview] = deque()
        self._written_bytes = 0  # Since the latest credit.
        self._is_ending = False

    def write(self, data: RawBytes) -> None:
        if self._fd >= 0:
            self._chunks.append(memoryview(data))
            self._write_chunks()

    @property
    def is_open(self) -> bool:
        return self._fd >= 0 and not self._is_ending

    def reset_credit(self) -> None:
        """Return no credit for the data that has been received so far."""
        self._written_bytes = -sum(map(len, self._chunks))

    def end(self) -> None:
        """Close the descriptor once the queued data has been written."""
        self._is_ending = True
        self.write(b"")

    def _write_chunks(self) -> None:
        try:
            while self._chunks:
                written_bytes = os.write(self._fd, self._chunks[0]) if self._chunks[0] else 0
                self._written_bytes += written_bytes
                if rest := self._chunks.popleft()[written_bytes:]:
                    self._chunks.appendleft(rest)
                    raise BlockingIOError
            self._loop.unwatch(self._fd)
            if self._is_ending:
                if self._signal_end:
                    self._signal_end(self._fd)
                self.close()
        except BlockingIOError:
            self._loop.watch(self._fd, self._write_chunks, select.EPOLLOUT)
        except OSError:
            self._loop.send(self._job_id, ["input_closed"])
            self.close()
        self._return_credit()

    def _return_credit(self) -> None:
        if self._written_bytes >= self._min_credit_bytes:
            self._loop.send(self._job_id, ["credit", self._written_bytes])
            self._written_bytes = 0

    def close(self) -> None:
        if self._fd >= 0:
            self._loop.unwatch(self._fd)
            os.close(self._fd)
            self._fd = -1
            self._chunks.clear()


class HelperInput(JobInput):
    """The input of a pipe that only a file operation's helper reads, which can be spliced."""

    def __init__(self, loop: EventLoop, job_id: int, fd: int, window_bytes: int) -> None:
        super().__init__(loop, job_id, fd, window_bytes)
        # The host wakes for each credit, and the helper's pipes hold enough data for that delay.
        self._min_credit_bytes = window_bytes // 2
        self._waited_seconds = 0.0  # Since the latest credit.

    def splice_from(self, channel_fd: int, max_bytes: int) -> int:
        """Move up to `max_bytes` from a readable channel to the pipe, and return the byte count.

        While the pipe is full, this waits for up to `_MAX_HELPER_WAIT_SECONDS`. It then
        returns 0, and the caller must `write` the data, so that the channel serves other jobs.
        """
        if self._chunks or not self.is_open:
            return 0
        poller, start_time = select.poll(), time.monotonic()
        poller.register(self._fd, select.POLLOUT)
        poller.poll(1000 * max(_MAX_HELPER_WAIT_SECONDS - self._waited_seconds, 0))
        self._waited_seconds += time.monotonic() - start_time
        try:
            spliced_bytes = os.splice(channel_fd, self._fd, max_bytes)
        except BlockingIOError, ConnectionError:  # The caller's read or write reports the latter.
            return 0
        self._written_bytes += spliced_bytes
        self._return_credit()
        return spliced_bytes

    def _return_credit(self) -> None:
        # Earlier credit would keep the queue from emptying, and all later data would be copied.
        if not self._chunks:
            super()._return_credit()
            if not self._written_bytes:
                self._waited_seconds = 0.0


class JobOutput:
    """Sends the data of the descriptors that it owns, and calls `on_end` after the last.

    Args:
        fds: The descriptor of each stream.
        is_private_pipe: Whether no other process can read `fds`, so their data can be spliced.
    """

    def __init__(
        self,
        loop: EventLoop,
        job_id: int,
        fds: dict[int, int],
        window_bytes: int,
        on_end: Callable[[], None],
        is_private_pipe: bool = False,
    ) -> None:
        self._loop, self._job_id, self._fds, self._on_end = loop, job_id, fds, on_end
        self._is_private_pipe = is_private_pipe
        self._window_bytes, self._credit_bytes = window_bytes, 0
        self._remaining_bytes = dict.fromkeys(fds, sys.maxsize)  # Of each stream that is sent.
        for fd in fds.values():
            os.set_blocking(fd, is_private_pipe)
        self.reset_credit()

    def reset_credit(self) -> None:
        self.add_credit(self._window_bytes - self._credit_bytes)

    def add_credit(self, byte_count: int) -> None:
        self._credit_bytes += byte_count
        self._update_watches()

    def _update_watches(self) -> None:
        for stream, fd in self._fds.items():
            if self._credit_bytes > 0 or stream not in self._remaining_bytes:
                self._loop.watch(fd, lambda stream=stream: self._read_stream(stream))  # type: ignore[misc]
            else:
                self._loop.unwatch(fd)

    def _read_stream(self, stream: int) -> None:
        fd, message = self._fds[stream], ["output", stream]
        is_sent = stream in self._remaining_bytes
        max_bytes = min(self._credit_bytes, self._remaining_bytes[stream]) if is_sent else 1 << 30
        if self._is_private_pipe and (size := _count_unread_bytes(fd)) > _READ_BYTES:
            size = min(size, max_bytes, MAX_CHUNK_BYTES)
            self._loop.splice(self._job_id, message, fd, size)
        else:
            try:
                data = os.read(fd, min(max_bytes, _READ_BYTES))
            except BlockingIOError:
                return
            except OSError:  # A terminal without processes, or a connection that was reset.
                data = b""
            if not (size := len(data)):
                self._loop.unwatch(fd)
                os.close(self._fds.pop(stream))
                self._stop_sending(stream)
                return
            if not is_sent:
                return
            self._loop.send(self._job_id, message, data)
        self._credit_bytes -= max(size, MIN_CREDIT_COST)
        self._remaining_bytes[stream] -= size
        if not self._remaining_bytes[stream]:
            self._stop_sending(stream)
        self._update_watches()

    def _stop_sending(self, stream: int) -> None:
        if self._remaining_bytes.pop(stream, None) is not None and not self._remaining_bytes:
            self._on_end()

    def end_after_unread_data(self) -> None:
        """Send only what the pipes hold now, and discard what background processes write later."""
        for stream in list(self._remaining_bytes):
            self._remaining_bytes[stream] = _count_unread_bytes(self._fds[stream])
            if not self._remaining_bytes[stream]:
                self._stop_sending(stream)
        self._update_watches()

    def discard(self) -> None:
        """Read the descriptors until their end without sending, so that no writer gets SIGPIPE."""
        self._remaining_bytes.clear()
        self._update_watches()

    def close(self) -> None:
        self._remaining_bytes.clear()
        while self._fds:
            _, fd = self._fds.popitem()
            self._loop.unwatch(fd)
            os.close(fd)
