"""Finds the guest processes that outlived their run's reaper.

A process is identified by its cgroup or its inherited attributes. An open file or a working
directory inside the run's scratch directory does not make a process an orphan.
"""

import contextlib
import os
from pathlib import Path

import psutil

from agentenv.backends import processes
from agentenv.backends.processes import Process


def _has_guest_attributes(process: psutil.Process, scratch_directory: Path) -> bool:
    """Return whether `process` inherited the attributes of a guest of the process backend.

    Guests of the other backends exit with the reaper, so they need no such test.
    """
    if process.uids().real != os.geteuid():
        return False
    if not processes.read_proc_field(process.pid, "status", "NoNewPrivs"):
        return False
    env_vars = process.environ()
    prefix = f"{scratch_directory}/"
    return any(env_vars.get(name, "").startswith(prefix) for name in ("HOME", "TMPDIR"))


def _is_in_cgroup(pid: int, cgroup: Path) -> bool:
    lines = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
    return any(line.startswith("0::") and cgroup.name in line.split("/") for line in lines)


def find_orphans(scratch_directory: Path, cgroup: Path | None) -> list[Process]:
    """Return the run's surviving processes and their descendants."""
    # Read the start times first, so that a reused pid cannot identify an unrelated process.
    stats_by_pid = {stat.pid: stat for stat in processes.iter_processes() if stat.state != b"Z"}
    guest_pids = []
    for pid in stats_by_pid:
        with contextlib.suppress(OSError, psutil.Error):
            is_in_cgroup = cgroup is not None and _is_in_cgroup(pid, cgroup)
            if is_in_cgroup or _has_guest_attributes(psutil.Process(pid), scratch_directory):
                guest_pids.append(pid)
    orphan_pids = stats_by_pid.keys() & processes.list_process_tree(guest_pids)
    return [Process(pid, stats_by_pid[pid].start_time) for pid in sorted(orphan_pids)]
