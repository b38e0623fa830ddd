"""The rates of creates and commands, beside Podman's and beside many waiting commands."""

import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from bench.harness.runner import Comparison
from bench.sandboxes.clients import AgentEnvClient, open_api_client, open_e2b_client
from bench.sandboxes.floor import BubblewrapClient
from bench.sandboxes.podman_api import open_podman_client
from bench.sandboxes.workload import (
    CONCURRENCY,
    Client,
    Workload,
    create_sandboxes,
    run_concurrently,
)

# Takes a client, a number of concurrent callers and a duration. Returns calls per second.
type _RateTrial = Callable[[Client, int, float], Awaitable[float]]


async def _measure_rate(
    call: Callable[[Any], Awaitable[None]], caller_arguments: list[Any], seconds: float
) -> float:
    """Repeat `call` concurrently for each argument, and return the total calls per second."""
    call_count, start_time = 0, time.perf_counter()

    async def repeat_call(argument: Any) -> None:
        nonlocal call_count
        while time.perf_counter() - start_time < seconds:
            await call(argument)
            call_count += 1

    await run_concurrently(repeat_call, caller_arguments, len(caller_arguments))
    return call_count / (time.perf_counter() - start_time)


async def _measure_create_rate(client: Client, caller_count: int, seconds: float) -> float:
    sandboxes = []

    async def create_sandbox(_: None) -> None:
        sandboxes.append(sandbox := await client.create())
        await client.run_true(sandbox)

    rate = await _measure_rate(create_sandbox, [None] * caller_count, seconds)
    await run_concurrently(client.close, sandboxes)
    return rate


async def _measure_exec_rate(client: Client, caller_count: int, seconds: float) -> float:
    sandboxes = await create_sandboxes(client, caller_count)
    rate = await _measure_rate(client.run_true, sandboxes, seconds)
    await run_concurrently(client.close, sandboxes)
    return rate


async def _compare_with_podman(
    workload: Workload,
    client: Client,
    trial: _RateTrial,
    label: str,
    target_ratio: float | None = None,
) -> list[Comparison]:
    """Alternate the two clients, with one caller and with several. The target is for both rows."""
    runner, comparisons = workload.runner, []
    with open_podman_client(workload.workspace) as podman:
        clients = client, podman
        for trial_client in clients:  # Warms up caches and connections.
            await trial_client.close(*await create_sandboxes(trial_client, 1))
        for caller_count in (1, CONCURRENCY):
            rounds = [
                [
                    await trial(trial_client, caller_count, runner.seconds)
                    for trial_client in clients
                ]
                for _ in range(runner.rounds)
            ]
            rate, podman_rate = map(statistics.median, zip(*rounds, strict=True))
            row_label = f"{label} per second, {caller_count} at once, through {client.name}"
            comparisons.append(Comparison(row_label, rate, podman.name, podman_rate, target_ratio))
    return comparisons


async def compare_api_creates(workload: Workload) -> list[Comparison]:
    async with open_api_client(workload) as client:
        label = "creates with a first command"
        comparisons = await _compare_with_podman(workload, client, _measure_create_rate, label, 10)
    floor = BubblewrapClient()
    return comparisons + await _compare_with_podman(workload, floor, _measure_create_rate, label)


async def compare_e2b_creates(workload: Workload) -> list[Comparison]:
    async with open_e2b_client(workload) as client:
        label = "creates with a first command"
        return await _compare_with_podman(workload, client, _measure_create_rate, label, 4)


async def compare_e2b_execs(workload: Workload) -> list[Comparison]:
    async with open_e2b_client(workload) as client:
        return await _compare_with_podman(workload, client, _measure_exec_rate, "execs", 4)


async def _compare_with_waiting_commands(workload: Workload, client: AgentEnvClient) -> Comparison:
    runner, busy_count = workload.runner, workload.sizes.busy_count
    [sandbox] = await create_sandboxes(client, 1)

    async def time_exec_ms() -> float:
        seconds = runner.seconds / 2
        rates = [
            await _measure_rate(client.run_true, [sandbox], seconds) for _ in range(runner.rounds)
        ]
        return 1000 / statistics.median(rates)

    idle_ms = await time_exec_ms()
    async with anyio.create_task_group() as task_group:

        async def start_command(busy_sandbox: Any) -> None:
            started = anyio.Event()
            task_group.start_soon(client.run_sleep, busy_sandbox, started)
            await started.wait()

        await run_concurrently(start_command, await create_sandboxes(client, busy_count))
        busy_ms = await time_exec_ms()
        task_group.cancel_scope.cancel()
    label = f"ms for an exec beside {busy_count} waiting commands, through {client.name}"
    return Comparison(label, busy_ms, "alone", idle_ms, 1.5, higher_is_better=False)


async def compare_busy_execs(workload: Workload) -> list[Comparison]:
    comparisons = []
    for open_client in (open_api_client, open_e2b_client):
        async with open_client(workload) as client:
            comparisons.append(await _compare_with_waiting_commands(workload, client))
    return comparisons
