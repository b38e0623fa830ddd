"""Helpers for AnyIO task groups and periodic background tasks."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup


@asynccontextmanager
async def open_task_group(wait: bool = False) -> AsyncIterator[TaskGroup]:
    """Yield a task group that raises its first error directly, not in an ExceptionGroup.

    When the block exits, the group waits for its tasks if `wait` is true, or else cancels them.
    """
    try:
        async with anyio.create_task_group() as task_group:
            yield task_group
            if not wait:
                task_group.cancel_scope.cancel()
    except BaseExceptionGroup as exception_group:
        first_error = exception_group.exceptions[0]
    else:
        return
    raise first_error


async def sleep_after_work(work_seconds: float, min_seconds: float) -> None:
    """Sleep for 100 times `work_seconds`, so a periodic task uses at most 1% of a CPU."""
    await anyio.sleep(max(min_seconds, 100 * work_seconds))
