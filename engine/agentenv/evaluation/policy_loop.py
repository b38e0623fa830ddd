"""Runs the calls of an async policy on an event loop, so that a slow call blocks no other env."""

from collections.abc import Awaitable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal

from agentenv.vector.drivers import BlockingDriver


class PolicyLoop(ExitStack):
    """One asyncio loop for a whole evaluation, in a thread that starts on first use."""

    @cached_property
    def _blocking_portal(self) -> BlockingPortal:
        return self.enter_context(start_blocking_portal())

    def submit_awaitable(self, awaitable: Awaitable[Any], driver: BlockingDriver) -> Awaitable[Any]:
        """Start `awaitable` in the loop, for a coroutine of `driver.run_concurrently` to await."""

        async def await_result() -> Any:
            return await awaitable

        return driver.wait_for_future(self._blocking_portal.start_task_soon(await_result))
