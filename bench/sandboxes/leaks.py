"""Creates many sandboxes with dropped clients and killed guests, and looks for leaks.

The check runs while the pool or the server is still up, because its exit would hide a leak.
"""

import contextlib
import gc
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import anyio
import psutil

from agentenv.utils.disk_directory import find_disk_directory
from bench.harness.runner import Comparison
from bench.sandboxes.clients import AgentEnvClient, open_api_client, open_e2b_client
from bench.sandboxes.workload import Workload, run_concurrently

_FAULT_PERIOD = 20  # Each of the three faults hits one in this many creates.
_MAX_CANCEL_DELAY = 0.05
_SETTLE_TIMEOUT = 30
_MAX_GROWTH_MB = 32


def _count_descriptors(process: psutil.Process) -> int:
    """Count open files, except connections that a live client keeps for reuse."""
    connections = process.net_connections("tcp")
    return process.num_fds() - sum(item.status == psutil.CONN_ESTABLISHED for item in connections)


def _count_entries(directory: Path) -> int:
    return sum(len(directories) + len(files) for _, directories, files in directory.walk())


def _count_resources(root: psutil.Process) -> Counter[str]:
    gc.collect()
    counts: Counter[str] = Counter()
    for process in (root, *root.children(recursive=True)):
        counts["processes"] += 1
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            counts["descriptors"] += _count_descriptors(process)
            counts["mounts"] += Path(f"/proc/{process.pid}/mountinfo").read_text().count("\n")
    directories = [*Path(tempfile.gettempdir()).glob("agentenv-*"), find_disk_directory()]
    counts["files"] = sum(map(_count_entries, filter(None, directories)))
    cgroup_root = Path("/sys/fs/cgroup")
    cgroups = [*cgroup_root.glob("agentenv-*"), *cgroup_root.glob("*/agentenv-*")]
    counts["cgroups"] = sum(len(list(cgroup.walk())) for cgroup in cgroups)
    return counts


async def _use_sandbox(client: AgentEnvClient, index: int) -> None:
    fault_index = index % _FAULT_PERIOD
    if fault_index == 0:  # The client leaves during the create.
        with anyio.move_on_after(random.Random(index).uniform(0, _MAX_CANCEL_DELAY)):
            await client.create(is_abandoned=True)
        return
    sandbox = await client.create()
    await client.run_true(sandbox)
    if fault_index in (1, 2):
        async with anyio.create_task_group() as task_group:
            started = anyio.Event()
            task_group.start_soon(client.run_sleep, sandbox, started)
            await started.wait()
            task_group.cancel_scope.cancel()
    if fault_index == 1:  # The client leaves during a command.
        await client.abandon(sandbox)
        return
    if fault_index == 2:
        os.kill(await client.get_guest_pid(sandbox), signal.SIGKILL)
    await client.close(sandbox)


async def count_leaks(client: AgentEnvClient, create_count: int) -> list[Comparison]:
    # A warm-up starts what the engine keeps for reuse. It has no faults, which could leak.
    await run_concurrently(partial(_use_sandbox, client), range(3, _FAULT_PERIOD))
    await anyio.sleep(1)
    initial_counts, initial_rss = _count_resources(client.process), client.process.memory_info().rss
    await run_concurrently(partial(_use_sandbox, client), range(create_count))
    deadline = time.monotonic() + _SETTLE_TIMEOUT
    while (leaked := _count_resources(client.process) - initial_counts) and (
        time.monotonic() < deadline
    ):
        await anyio.sleep(0.5)
    if leaked:
        print(f"Leaked through {client.name}: {dict(leaked)}", file=sys.stderr)
    growth_mb = max(client.process.memory_info().rss - initial_rss, 0) / 2**20
    context = f"after {create_count:,} creates through {client.name}"
    label = f"of {', '.join(initial_counts)}: not leaked {context}"
    return [
        Comparison(label, len(initial_counts) - len(leaked), "checked", len(initial_counts), 1),
        Comparison(f"MiB of RSS gained {context}", growth_mb, "allowed", _MAX_GROWTH_MB, 1, False),
    ]


async def find_leaks(workload: Workload) -> list[Comparison]:
    comparisons = []
    for open_client in (open_api_client, open_e2b_client):
        async with open_client(workload) as client:
            comparisons += await count_leaks(client, workload.sizes.leak_create_count // 2)
    return comparisons
