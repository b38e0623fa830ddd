"""The rate and the memory of a large upload and download, beside `cp` on the same disk."""

import os
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import anyio

from bench.harness.runner import Comparison
from bench.sandboxes import null_server
from bench.sandboxes.clients import AgentEnvClient, E2bClient, open_api_client, open_e2b_client
from bench.sandboxes.workload import Workload, create_sandboxes
from bench.task_sets.disks import track_memory_growth

_MAX_MEMORY_FRACTION = 0.05
_GUEST_PATH = "/tmp/large"


async def _time_call(function: Callable[..., Awaitable[object]], *arguments: Any) -> float:
    os.sync()  # Otherwise this call would wait for the previous one's dirty pages.
    start_time = time.perf_counter()
    await function(*arguments)
    return time.perf_counter() - start_time


async def _measure_rates(client: AgentEnvClient, sandbox: Any, source: Path) -> dict[str, float]:
    """Return the MiB/s of an upload of `source`, and of its download."""
    copy, size_mb = source.with_name("copy"), source.stat().st_size / (1 << 20)
    rates = {
        "upload": size_mb / await _time_call(client.upload, sandbox, source, _GUEST_PATH),
        "download": size_mb / await _time_call(client.download, sandbox, _GUEST_PATH, copy),
    }
    if subprocess.run(["cmp", source, copy]).returncode:
        sys.exit(f"{client.name} did not return the uploaded file")
    copy.unlink()
    return rates


async def _measure_sdk_floor(client: E2bClient, sandbox: Any, source: Path) -> dict[str, float]:
    """Return the rates of the same SDK calls when they go to `null_server`."""
    argv = [sys.executable, "-P", null_server.__file__, str(source)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            url = f"http://127.0.0.1:{int(server.stdout.readline())}"
            redirected_sandbox = await type(sandbox).connect(sandbox.sandbox_id, sandbox_url=url)
            return await _measure_rates(client, redirected_sandbox, source)
        finally:
            server.terminate()


async def _time_copy(source: Path) -> float:
    copy = source.with_name("copy")
    seconds = await _time_call(anyio.run_process, ["cp", "--reflink=never", source, copy])
    copy.unlink()
    return seconds


async def _compare_client(client: AgentEnvClient, source: Path, size_mb: int) -> list[Comparison]:
    # On a virtual machine, a copy into memory that has not been used lately is much slower.
    copy_rate = size_mb / min([await _time_copy(source) for _ in range(3)])
    [sandbox] = await create_sandboxes(client, 1)
    with track_memory_growth() as growth_mb:
        rates = await _measure_rates(client, sandbox, source)
    comparisons = [
        Comparison(f"MiB/s of {name} through {client.name}", rate, "cp", copy_rate, 0.5)
        for name, rate in rates.items()
    ]
    if isinstance(client, E2bClient):
        for name, floor_rate in (await _measure_sdk_floor(client, sandbox, source)).items():
            label = f"MiB/s of {name} through {client.name}"
            comparisons += [
                Comparison(label, rates[name], "a null server", floor_rate, None),
                Comparison(f"{label}, with a null server", floor_rate, "cp", copy_rate, None),
            ]
    label = f"MiB of unreclaimable memory gained through {client.name}"
    memory = Comparison(label, growth_mb.result(), "MiB sent", size_mb, _MAX_MEMORY_FRACTION, False)
    return [*comparisons, memory]


async def compare_transfers(workload: Workload) -> list[Comparison]:
    size_mb, comparisons = workload.sizes.transfer_mb, []
    with workload.workspace.create_temporary_directory() as directory:
        source, block = Path(directory, "source"), os.urandom(1 << 20)
        with source.open("wb") as file:
            # The index makes each block unique, so that the comparison detects a reordering.
            file.writelines(index.to_bytes(8) + block[8:] for index in range(size_mb))
        for open_client in (open_api_client, open_e2b_client):
            async with open_client(workload) as client:
                comparisons += await _compare_client(client, source, size_mb)
    return comparisons
