"""Runs work that outlives the request that started it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from anyio.abc import TaskGroup

logger = logging.getLogger("agentenv")
Job = Callable[[], Awaitable[object]]


class BackgroundTasks:
    """Starts tasks that end with the server. One that fails is logged, and stops no other."""

    def __init__(self, task_group: TaskGroup) -> None:
        self._task_group = task_group

    def start(self, job: Job) -> None:
        if not self._task_group.cancel_scope.cancel_called:
            self._task_group.start_soon(self._run_job, job)

    def start_later(self, delay_seconds: float, job: Job) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(delay_seconds, self.start, job)

    async def _run_job(self, job: Job) -> None:
        try:
            await job()
        except Exception:
            logger.exception("a background task of the E2B server failed")
