"""Pools shared by callers that have no common `async with` block, such as a harness's trials."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import anyio
import trio
from anyio.lowlevel import RunVar

from agentenv.sandboxes.pool import AsyncSandboxPool, open_sandbox_pool

_shared_pools = RunVar[dict[frozenset[tuple[str, Any]], "_SharedPool"]]("shared_pools")


class _SharedPool:
    """A pool that a task of its own holds open, because a pool must close in its opening task."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.lease_count = 0
        self._pool: AsyncSandboxPool
        self._error: Exception | None = None
        self._is_ready = anyio.Event()
        self._is_released = anyio.Event()
        self._is_closed = anyio.Event()
        self._task: object  # asyncio keeps only a weak reference to a task.
        if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
            self._task = asyncio.create_task(self._hold_open(options))
        else:
            self._task = trio.lowlevel.spawn_system_task(self._hold_open, options)

    async def _hold_open(self, options: dict[str, Any]) -> None:
        try:
            async with open_sandbox_pool(**options) as self._pool:
                self._is_ready.set()
                await self._is_released.wait()
        except Exception as error:
            self._error = error
        finally:
            self._is_ready.set()
            self._is_closed.set()

    async def wait_until_open(self) -> AsyncSandboxPool:
        await self._is_ready.wait()
        if self._error:
            raise self._error
        return self._pool

    async def close(self) -> None:
        self._is_released.set()
        with anyio.CancelScope(shield=True):
            await self._is_closed.wait()
        if self._error:
            raise self._error


@contextlib.asynccontextmanager
async def lease_shared_pool(options: dict[str, Any]) -> AsyncIterator[AsyncSandboxPool]:
    """Yield this event loop's pool for `options`, which closes when its last lease ends.

    A lease may end in another task than the one that took it.
    """
    key = frozenset(options.items())
    pools = _shared_pools.get({})
    _shared_pools.set(pools)
    if key not in pools:
        pools[key] = _SharedPool(options)
    shared_pool = pools[key]
    shared_pool.lease_count += 1
    try:
        yield await shared_pool.wait_until_open()
    finally:
        shared_pool.lease_count -= 1
        if not shared_pool.lease_count:
            await pools.pop(key).close()
