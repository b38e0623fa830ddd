"""Lets the host cancel the request that a task guest is running.

The host cancels by sending a `cancel` request, which applies to every request before it. Inside
`open_scope`, each wait also reads the channel, and raises `RequestCancelled` once one has arrived.
"""

import os
import select
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import Frame

_READ_BYTES = 1 << 16
_MAX_POLL_SECONDS = 3600  # `poll` rejects a very large timeout.
_CANCELLING_REQUESTS = (frames.CANCEL_REQUEST, frames.pack_message(["close"]))


class RequestCancelled(BaseException):
    """The host has cancelled the request. No `except Exception` may turn this into a result."""


class RequestQueue:
    """Replaces the server's `FrameReader`, so that a running request can read the later ones."""

    def __init__(self, read_fd: int) -> None:
        self.read_fd = read_fd
        self._reader = frames.FrameReader()
        self._requests: deque[Frame] = deque()
        self._is_at_eof = False

    @property
    def missing_bytes(self) -> int:
        """The size of the next read. It is never 0, which would let the server bypass `feed`."""
        return self._reader.missing_bytes or _READ_BYTES

    def feed(self, data: bytes) -> Iterator[Frame]:
        """Yield the requests that `data` completes, and those that `read_ahead` adds meanwhile."""
        self._requests += self._reader.feed(data)
        while self._requests:
            yield self._requests.popleft()

    def read_ahead(self) -> None:
        """Queue the requests on the channel, which must be readable."""
        try:
            data = os.read(self.read_fd, self.missing_bytes)
        except ConnectionError:
            data = b""
        self._is_at_eof = not data
        self._requests += self._reader.feed(data)

    def is_cancelled(self) -> bool:
        return self._is_at_eof or any(
            message in _CANCELLING_REQUESTS for _, message, _ in self._requests
        )

    def has_pending_request(self) -> bool:
        return bool(self._requests or select.select([self.read_fd], [], [], 0)[0])


_queue: RequestQueue | None = None
_is_cancellable = False


def create_request_queue(read_fd: int) -> RequestQueue:
    """Return the queue for the channel that the server is about to serve."""
    global _queue
    _queue = RequestQueue(read_fd)
    return _queue


def has_pending_request() -> bool:
    """Return whether the host has sent a request, or part of one, that has not started to run."""
    return _queue is not None and _queue.has_pending_request()


@contextmanager
def open_scope(*, is_cancellable: bool) -> Iterator[None]:
    """Set whether waits can raise `RequestCancelled`. A scope raises once, so cleanup can wait."""
    global _is_cancellable
    was_cancellable, _is_cancellable = _is_cancellable, is_cancellable
    try:
        yield
    finally:
        _is_cancellable = was_cancellable


def poll_until(poller: select.poll, deadline: float) -> list[int]:
    """Return the ready descriptors of `poller`, or none at the `time.monotonic()` of `deadline`.

    Raises:
        RequestCancelled: The scope is cancellable, and the host has cancelled the request.
    """
    global _is_cancellable
    queue = _queue if _is_cancellable else None
    if queue:
        poller.register(queue.read_fd, select.POLLIN)
    while True:
        if queue and queue.is_cancelled():
            _is_cancellable = False
            raise RequestCancelled
        if (timeout := deadline - time.monotonic()) <= 0:
            return []
        ready_fds = [fd for fd, _ in poller.poll(1000 * min(timeout, _MAX_POLL_SECONDS))]
        if queue and queue.read_fd in ready_fds:
            queue.read_ahead()
        elif ready_fds:
            return ready_fds


def wait_for_fd(fd: int, event_mask: int, deadline: float) -> bool:
    """Return whether `fd` has an event of `event_mask` before `deadline`. See `poll_until`."""
    poller = select.poll()
    poller.register(fd, event_mask)
    return bool(poll_until(poller, deadline))
