"""Runs blocking image operations in threads, and stops their tools on cancellation."""

import threading
from collections.abc import Callable

import anyio
import anyio.lowlevel
import anyio.to_thread

from agentenv.images import tools
from agentenv.utils.task_groups import open_task_group


async def run_image_operation[T](operation: Callable[[], T]) -> T:
    """Return `operation()`. If this is cancelled, it returns once the thread has cleaned up."""
    cancel_event = threading.Event()

    def run_operation() -> T:
        with tools.cancel_on(cancel_event):
            return operation()

    async def forward_cancellation() -> None:
        try:
            await anyio.sleep_forever()
        finally:
            cancel_event.set()

    async with open_task_group() as task_group:
        task_group.start_soon(forward_cancellation)
        try:
            # A build may take hours, so it must not occupy one of the default limiter's threads.
            return await anyio.to_thread.run_sync(run_operation, limiter=anyio.CapacityLimiter(1))
        finally:
            # This replaces the error of a cancelled operation, which says nothing about the image.
            await anyio.lowlevel.checkpoint_if_cancelled()
