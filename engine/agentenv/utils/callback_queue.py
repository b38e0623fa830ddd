"""Passes callbacks from any thread to a thread that polls a file descriptor."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable

import anyio


class CallbackQueue:
    """A thread-safe queue of callbacks. The eventfd `fd` is readable while any are pending."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._callbacks: deque[Callable[[], object]] = deque()
        # The lock is reentrant, because the garbage collector may call `post` during a `post`.
        self._lock = threading.RLock()

    def post(self, callback: Callable[[], object]) -> None:
        """Enqueue `callback` from any thread. Do nothing if the queue is closed."""
        try:
            with self._lock:
                if self.fd >= 0:
                    self._callbacks.append(callback)
                    os.eventfd_write(self.fd, 1)
        except BaseException:
            # Finalizers post in the main thread, where an interrupt can skip the lock's release.
            with contextlib.suppress(RuntimeError):
                self._lock.release()
            raise

    def notify(self) -> None:
        """Make `fd` readable, like `post` but without a callback."""
        with self._lock:
            if self.fd >= 0:
                os.eventfd_write(self.fd, 1)

    def run_pending(self) -> None:
        """Run the pending callbacks in order, in the calling thread."""
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.fd)
        while self._callbacks:
            self._callbacks.popleft()()

    async def run_forever(self) -> None:
        while True:
            await anyio.wait_readable(self.fd)
            self.run_pending()

    def close(self) -> None:
        """Close `fd` and discard the pending callbacks."""
        with self._lock:
            os.close(self.fd)
            self.fd = -1
            self._callbacks.clear()
