"""The sizes, the image and the client interface that the sandbox benchmarks share."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, Protocol

import anyio

from bench.harness.runner import BenchmarkRunner
from bench.task_sets.workload import Workspace

MEMORY_MB = 512
# Enough to keep every core busy while some calls wait.
CONCURRENCY = 8


class Sizes(NamedTuple):
    busy_count: int = 500
    idle_count: int = 2000
    transfer_mb: int = 2048
    leak_create_count: int = 10_000


QUICK_SIZES = Sizes(20, 40, 64, 120)


class Workload(NamedTuple):
    runner: BenchmarkRunner
    sizes: Sizes
    workspace: Workspace


class Client(Protocol):
    """One way to drive sandboxes of the base image. A sandbox is the client's own handle."""

    name: str

    async def create(self) -> Any: ...

    async def run_true(self, sandbox: Any) -> None:
        """Run `true`, and raise unless its exit code is 0."""

    async def close(self, sandbox: Any) -> None: ...


async def run_concurrently[T](
    function: Callable[[T], Awaitable[object]], items: Iterable[T], concurrency: int = CONCURRENCY
) -> None:
    iterator = iter(items)

    async def run_worker() -> None:
        for item in iterator:
            await function(item)

    async with anyio.create_task_group() as task_group:
        for _ in range(concurrency):
            task_group.start_soon(run_worker)


async def create_sandboxes(client: Client, count: int) -> list[Any]:
    """Return `count` new sandboxes, each of which has run a command."""
    sandboxes = []

    async def create_sandbox(_: int) -> None:
        sandboxes.append(sandbox := await client.create())
        await client.run_true(sandbox)

    await run_concurrently(create_sandbox, range(count))
    return sandboxes
