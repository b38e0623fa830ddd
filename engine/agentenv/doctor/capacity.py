"""Estimates how many envs fit on this host.

The estimate queries admission control, so it cannot diverge from what the engine admits.
"""

import bisect
import resource
import shlex
from dataclasses import replace
from typing import NamedTuple

from agentenv.backends import cgroups
from agentenv.doctor.check_result import CheckResult
from agentenv.doctor.probes import SMALL_ENV, GuestUsage
from agentenv.errors import CapacityError
from agentenv.scheduler import admission, plan
from agentenv.scheduler.admission import HostCapacity
from agentenv.scheduler.plan import EnvGroup

# Maps the name of a limit to its field in HostCapacity.
_CAPACITY_FIELDS = {
    "memory": "available_bytes",
    "files": "file_limit",
    "processes": "process_limit",
}
_UNLIMITED = 2**60
_DEFAULT_SUGGESTED_LIMIT = 2**16
# The default of fs.nr_open, and the maximum of kernel.pid_max.
_MAX_LIMITS = {"files": 2**20, "processes": 2**22}


class CapacityEstimate(NamedTuple):
    """How many envs of one kind fit. The field names are keys of `doctor --json`."""

    env: str
    backend: str
    guest_bytes: int
    guest_threads: int
    envs: int
    bound_by: str  # The name of the limit that allows the fewest envs.
    allowed_by: dict[str, int]  # Maps the name of each limit to the env count that it allows.


def _find_max_env_count(
    group: EnvGroup, guest_bytes: int, capacity: HostCapacity, limit_name: str
) -> int:
    """Return the largest count that admission accepts if `limit_name` is the only limit."""
    other_limits = {
        field: _UNLIMITED for name, field in _CAPACITY_FIELDS.items() if name != limit_name
    }
    capacity = capacity._replace(**other_limits)

    def is_rejected(env_count: int) -> bool:
        groups = [replace(group, count=env_count)]
        try:
            admission.check_before_start(groups, capacity)
            admission.check_measured_memory(groups, [guest_bytes], capacity)
        except CapacityError:
            return True
        return False

    return bisect.bisect(range(1, 2**32), False, key=is_rejected)


def estimate_capacity(
    env_name: str, backend: str, usage: GuestUsage, capacity: HostCapacity
) -> CapacityEstimate:
    (group,) = plan.plan_unbuilt_groups(env_name, 1, {"backend": backend})
    env_counts = {
        limit_name: _find_max_env_count(group, usage.memory_bytes, capacity, limit_name)
        for limit_name in _CAPACITY_FIELDS
    }
    count_by_threads = capacity.process_limit // max(usage.thread_count, 1)
    env_counts["processes"] = min(env_counts["processes"], count_by_threads)
    binding_limit = min(env_counts, key=env_counts.__getitem__)
    return CapacityEstimate(
        env=env_name,
        backend=backend,
        guest_bytes=usage.memory_bytes,
        guest_threads=usage.thread_count,
        envs=env_counts[binding_limit],
        bound_by=binding_limit,
        allowed_by=env_counts,
    )


def _get_limit_fix(limit_name: str, new_limit: int) -> list[str]:
    """Return the shell commands that raise the limit to `new_limit`."""
    if limit_name == "files":
        return [f"sudo prlimit --pid $$ --nofile={new_limit}:{new_limit}"]
    commands = []
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NPROC)
    if 0 <= hard_limit < new_limit:
        commands.append(f"sudo prlimit --pid $$ --nproc={new_limit}:{new_limit}")
    with open("/proc/sys/kernel/pid_max") as file:
        if int(file.read()) < new_limit:
            commands.append(f"sudo sysctl kernel.pid_max={_MAX_LIMITS[limit_name]}")
    return commands + [
        f"echo {new_limit} | sudo tee {shlex.quote(str(path))}"
        for path, cgroup_limit in cgroups.get_process_limits().items()
        if cgroup_limit < new_limit
    ]


def check_limit(
    limit_name: str, estimates: list[CapacityEstimate], capacity: HostCapacity
) -> CheckResult:
    """Warn if the limit allows fewer envs than memory does, and fail if it allows none."""
    limit = getattr(capacity, _CAPACITY_FIELDS[limit_name])
    (group,) = plan.plan_unbuilt_groups(SMALL_ENV, 1, {})
    if not _find_max_env_count(group, 0, capacity, limit_name):
        detail = f"the limit of {limit:,} is too low for one guest"
        fix = _get_limit_fix(limit_name, _DEFAULT_SUGGESTED_LIMIT)
        return CheckResult(limit_name, "fail", detail, fix)
    constrained = [
        estimate
        for estimate in estimates
        if estimate.allowed_by[limit_name] < estimate.allowed_by["memory"]
    ]
    if not constrained:
        return CheckResult(limit_name, "ok", f"the limit is {limit:,}")
    worst = min(
        constrained,
        key=lambda estimate: estimate.allowed_by[limit_name] / estimate.allowed_by["memory"],
    )
    count_by_limit = worst.allowed_by[limit_name]
    count_by_memory = worst.allowed_by["memory"]
    detail = (
        f"the limit of {limit:,} allows {count_by_limit:,} envs of {worst.env}, "
        f"while memory allows {count_by_memory:,}"
    )
    # Round up to a power of two, because free memory varies.
    new_limit = 1 << (limit * count_by_memory // max(count_by_limit, 1)).bit_length()
    fix = _get_limit_fix(limit_name, min(new_limit, _MAX_LIMITS[limit_name]))
    return CheckResult(limit_name, "warn", detail, fix)
