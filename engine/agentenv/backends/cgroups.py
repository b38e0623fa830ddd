"""Reads this process's cgroup limits, and creates guest cgroups under a delegated cgroup v2."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from agentenv.errors import BackendError
from agentenv.utils import settings

ROOT = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the limit's file, and the keys of memory.stat that count against the limit.
_MEMORY_STAT_KEYS = {
    "memory.max": ("anon", "shmem"),
    "memory.limit_in_bytes": ("total_rss", "total_shmem"),
}


def get_own_cgroups() -> dict[str, str]:
    """Return this process's cgroup paths by controller list. The key for cgroup v2 is ""."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {controllers: path.lstrip("/") for _, controllers, path in rows}


def _is_delegated(directory: Path) -> bool:
    """Return whether this process can create child cgroups with memory and pids limits."""
    with contextlib.suppress(OSError):
        controllers = set((directory / "cgroup.subtree_control").read_text().split())
        return controllers >= {"memory", "pids"} and os.access(directory, os.W_OK)
    return False


def find_delegated_cgroup() -> Path | None:
    """Return the cgroup v2 directory in which to create guest cgroups, or None if there is none.

    Raises:
        BackendError: AGENTENV_CGROUP is set to a directory that is not delegated.
    """
    if configured_path := settings.get_cgroup_path():
        if not _is_delegated(Path(configured_path)):
            raise BackendError(
                f"AGENTENV_CGROUP is {configured_path}, which is not a writable cgroup v2 "
                "directory with memory and pids in its cgroup.subtree_control"
            )
        return Path(configured_path)
    # In any cgroup but this process's own, guests would escape the trainer's limits.
    own_cgroup = ROOT / get_own_cgroups().get("", "")
    return own_cgroup if _is_delegated(own_cgroup) else None


def _iter_hierarchy(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors, in cgroup v1 and v2."""
    for controllers, path in get_own_cgroups().items():
        if not controllers or controller in controllers.split(","):
            mount_point = ROOT / controller if controllers else ROOT
            yield from (mount_point / level for level in (Path(path), *Path(path).parents))


def _read_integers(directory: Path, *file_names: str) -> list[int]:
    """Return the integers in the files, or [] if a file is missing or its limit is "max"."""
    with contextlib.suppress(OSError, ValueError):
        return [int(word) for name in file_names for word in (directory / name).read_text().split()]
    return []


def get_cpu_quota() -> float:
    """Return the lowest CPU quota of this process's cgroups, in CPUs, or infinity."""
    cpu_count = math.inf
    for directory in _iter_hierarchy("cpu"):
        v1_quota = _read_integers(directory, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match _read_integers(directory, "cpu.max") or v1_quota:
            case [quota, period] if quota > 0:
                cpu_count = min(cpu_count, quota / period)
    return cpu_count


def get_process_limits() -> dict[Path, int]:
    """Return each pids.max limit by file path. systemd's TasksMax and `--pids-limit` set them."""
    return {
        directory / "pids.max": limit
        for directory in _iter_hierarchy("pids")
        for limit in _read_integers(directory, "pids.max")
    }


def iter_memory_limits() -> Iterator[int]:
    for directory in _iter_hierarchy("memory"):
        for limit_file in _MEMORY_STAT_KEYS:
            yield from _read_integers(directory, limit_file)


def iter_memory_headrooms() -> Iterator[int]:
    """Yield the bytes that are available under each memory limit of this process's cgroups.

    The page cache counts as available, because the kernel can reclaim it. tmpfs files do not.
    """
    for directory in _iter_hierarchy("memory"):
        for limit_file, stat_keys in _MEMORY_STAT_KEYS.items():
            for limit in _read_integers(directory, limit_file):
                with contextlib.suppress(OSError):
                    rows = map(str.split, (directory / "memory.stat").read_text().splitlines())
                    yield limit - sum(int(size) for key, size in rows if key in stat_keys)


class Cgroup:
    """A new cgroup v2 that contains the process `pid`. `values` maps file names to contents."""

    def __init__(self, directory: Path, pid: int, values: dict[str, object]) -> None:
        self._directory = directory
        directory.mkdir()
        for name, value in values.items():
            # memory.swap.max exists only if the kernel has swap accounting.
            if name != "memory.swap.max" or (directory / name).exists():
                (directory / name).write_text(str(value))
        with contextlib.suppress(ProcessLookupError):
            (directory / "cgroup.procs").write_text(str(pid))

    def has_oom_event(self) -> bool:
        return "oom 0" not in (self._directory / "memory.events").read_text().splitlines()

    def remove(self) -> None:
        # This fails while an orphan process is in the cgroup. The reaper then removes it on exit.
        with contextlib.suppress(OSError):
            self._directory.rmdir()
