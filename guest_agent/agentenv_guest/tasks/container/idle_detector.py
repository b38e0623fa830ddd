"""Detects that a program without a health check has finished starting.

Under Docker, seconds pass before the next command, and tasks rely on that. Here it could run before
a server listens. A program has started once none of its container's threads is runnable.
"""

import time

from agentenv_guest.tasks.container.capture import wait_readable
from agentenv_guest.tasks.container.container import Container

POLL_INTERVAL = 0.005
MAX_WAIT_SECONDS = 3.0  # For a program that is never idle.
_MIN_IDLE_POLLS = 3  # One poll can miss a process that starts or wakes meanwhile.


class IdleDetector:
    def __init__(self, container: Container) -> None:
        self._usage = container.usage
        self._deadline = time.monotonic() + MAX_WAIT_SECONDS
        self._idle_count = 0

    def poll(self) -> bool:
        """Return whether the wait is over. Call this every `POLL_INTERVAL`."""
        self._idle_count = 0 if self._usage.has_runnable_thread() else self._idle_count + 1
        return self._idle_count >= _MIN_IDLE_POLLS or time.monotonic() > self._deadline


def wait_until_idle(container: Container) -> None:
    detector = IdleDetector(container)
    while not detector.poll():
        wait_readable([], container.captures, time.monotonic() + POLL_INTERVAL)
