"""The memory of idle sandboxes behind the server."""

import contextlib

import psutil

from bench.harness.runner import Comparison
from bench.sandboxes.clients import open_e2b_client
from bench.sandboxes.workload import Workload, create_sandboxes, run_concurrently

_TARGET_MB = 6


def measure_tree_pss(root: psutil.Process) -> int:
    pss_bytes = 0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            pss_bytes += process.memory_full_info().pss
    return pss_bytes


async def measure_idle_memory(workload: Workload) -> list[Comparison]:
    count = workload.sizes.idle_count
    async with open_e2b_client(workload) as client:
        initial_pss, available = measure_tree_pss(client.process), psutil.virtual_memory().available
        sandboxes = await create_sandboxes(client, count)
        used_bytes = {
            "PSS": measure_tree_pss(client.process) - initial_pss,
            "all memory": available - psutil.virtual_memory().available,
        }
        await run_concurrently(client.run_true, sandboxes)  # None was evicted to save memory.
    return [
        Comparison(
            f"MiB of {name} per idle sandbox, {count:,} sandboxes",
            size / count / 2**20,
            "the target",
            _TARGET_MB,
            1,
            higher_is_better=False,
        )
        for name, size in used_bytes.items()
    ]
