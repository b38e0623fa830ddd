"""The epoll loop of a sandbox's guest, and its end of the channel."""

import os
import select
import time
from collections.abc import Callable
from typing import Any

from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import Frame, RawBytes
from agentenv_guest.protocol.job_frames import JobFrameReader
from agentenv_guest.system.blocking_io import write_all
from agentenv_guest.system.pipes import MAX_PIPE_BYTES, MIN_PIPE_BYTES, resize_pipe

_READ_BYTES = 1 << 16
_SHRINK_DELAY = 1.0
_MAX_WAIT_SECONDS = 3600.0  # `epoll` rejects a very large timeout.
Callback = Callable[[], object]
# Takes a job's id, the channel's descriptor, and how many of its next bytes are that job's input.
# Returns how many of them it has consumed. The rest arrive as frames.
SpliceInput = Callable[[int, int, int], int]


class EventLoop:
    """Calls a function for each ready descriptor and each expired timer, in one thread.

    Writes to the channel block, because the host always reads it.
    """

    def __init__(self, get_channel_fds: Callable[[], tuple[int, int]]) -> None:
        self._get_channel_fds = get_channel_fds  # A microVM gets a new channel after a snapshot.
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callback] = {}
        self._deadlines: dict[Callback, float] = {}
        self._outbox: list[RawBytes] = []
        self._reader = JobFrameReader()
        self._suspended_seconds = 0.0
        self._suspension_start = time.monotonic()

    def watch(self, fd: int, callback: Callback, event_mask: int = select.EPOLLIN) -> None:
        if fd not in self._callbacks:
            self._epoll.register(fd, event_mask)
            self._callbacks[fd] = callback

    def unwatch(self, fd: int) -> None:
        if self._callbacks.pop(fd, None):
            self._epoll.unregister(fd)

    def _get_time(self) -> float:
        """Return a clock that stops between runs, so that no pause or snapshot causes a timeout."""
        return time.monotonic() - self._suspended_seconds

    def set_timer(self, callback: Callback, delay: float) -> None:
        self._deadlines[callback] = self._get_time() + delay

    def has_timer(self, callback: Callback) -> bool:
        return callback in self._deadlines

    def cancel_timer(self, callback: Callback) -> None:
        self._deadlines.pop(callback, None)

    def send(self, job_id: int, message: list[Any], raw: bytes = b"") -> None:
        """Queue a frame. The frames of one iteration are written together."""
        self._outbox.append(self._pack_head(job_id, message, len(raw)))
        if len(raw) < MIN_PIPE_BYTES:
            self._outbox.append(raw)
            return
        self.enlarge_channel()
        self._flush()
        write_all(self._get_channel_fds()[1], raw)

    def splice(self, job_id: int, message: list[Any], pipe_fd: int, byte_count: int) -> None:
        """Send a frame whose data is in a blocking pipe, without copying it to this process."""
        self._outbox.append(self._pack_head(job_id, message, byte_count))
        self.enlarge_channel()
        self._flush()
        while byte_count:
            byte_count -= os.splice(pipe_fd, self._get_channel_fds()[1], byte_count)

    @staticmethod
    def _pack_head(job_id: int, message: list[Any], raw_size: int) -> bytes:
        packed_message = frames.pack_message(message)
        return frames.pack_header(job_id, len(packed_message), raw_size) + packed_message

    def _flush(self) -> None:
        if self._outbox:
            data, self._outbox = b"".join(self._outbox), []
            write_all(self._get_channel_fds()[1], data)

    def enlarge_channel(self) -> None:
        """Use large pipes only during a transfer: a user's pipes have 64 MiB in total."""
        if not self.has_timer(self._shrink_channel):
            for fd in self._get_channel_fds():
                resize_pipe(fd, MAX_PIPE_BYTES)
        self.set_timer(self._shrink_channel, _SHRINK_DELAY)

    def _shrink_channel(self) -> None:
        for fd in self._get_channel_fds():
            resize_pipe(fd, MIN_PIPE_BYTES)

    def _read_frames(self, read_fd: int, splice_input: SpliceInput) -> list[Frame]:
        reader = self._reader
        if reader.missing_bytes > MIN_PIPE_BYTES:
            self.enlarge_channel()
        job_id = reader.get_pending_job_id()
        if job_id and (spliced_bytes := splice_input(job_id, read_fd, reader.missing_bytes)):
            reader.skip_data(spliced_bytes)
            return []
        read_size = reader.get_read_size() or max(reader.missing_bytes, _READ_BYTES)
        if not (data := os.read(read_fd, read_size)):
            os._exit(0)
        return reader.feed(data)

    def _run_timers(self) -> float:
        """Call the expired timers, and return the timeout of the next wait."""
        if self._deadlines:
            now = self._get_time()
            for callback in [key for key, deadline in self._deadlines.items() if deadline <= now]:
                if self._deadlines.pop(callback, None) is not None:
                    callback()
        if not self._deadlines:
            return -1
        return min(max(min(self._deadlines.values()) - self._get_time(), 0), _MAX_WAIT_SECONDS)

    def run(
        self, handle_frame: Callable[[int, list[Any], RawBytes], bool], splice_input: SpliceInput
    ) -> None:
        """Run until `handle_frame` returns False. The host sends nothing after such a frame."""
        read_fd = self._get_channel_fds()[0]
        self._suspended_seconds += time.monotonic() - self._suspension_start
        self._epoll.register(read_fd, select.EPOLLIN)
        is_running = True
        while is_running:
            timeout = self._run_timers()
            self._flush()
            ready_fds = dict(self._epoll.poll(timeout))
            for fd in ready_fds:
                if callback := self._callbacks.get(fd):
                    callback()
            # Frames come last, because they open descriptors, whose numbers may have old events.
            if read_fd in ready_fds:
                for job_id, message, raw in self._read_frames(read_fd, splice_input):
                    is_running = handle_frame(job_id, frames.unpack_message(message), raw)
        self._flush()
        self._epoll.unregister(read_fd)
        self._suspension_start = time.monotonic()
