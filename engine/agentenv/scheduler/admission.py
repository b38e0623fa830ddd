"""Admission control: rejects env groups that exceed the host's memory, file or process limits."""

import itertools
import os
import resource
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil

from agentenv.backends import cgroups, processes
from agentenv.backends.base import Guest
from agentenv.errors import CapacityError, ScenarioError
from agentenv.images.profiles import GuestProfile
from agentenv.scheduler.plan import EnvGroup
from agentenv.utils.text import format_mib
from agentenv_guest.protocol.frames import MAX_RAW_BYTES

# Lower bounds on the memory of one guest, and of each env in it.
_MIN_GUEST_BYTES = 1 << 20
_MIN_ENV_BYTES = 1 << 10
# Per-guest memory that /proc does not report: kernel stacks, namespaces, mounts, the init process.
_KERNEL_OVERHEAD_BYTES = 512 << 10
_MEMORY_GROWTH_FACTOR = 1.25  # A guest is measured before its first step.
_MAX_ENVS_PER_GUEST = 1 << 16
_FDS_PER_GUEST = 4
_FDS_PER_CHECKPOINT = 5  # Includes the guest's shared reply buffer.
_RESERVED_FDS = 256
# Besides its vCPUs: the VMM's main and API threads, and KVM's timer and page recovery threads.
_VMM_THREAD_COUNT = 4
MIN_MEMORY_RESERVE_BYTES = 256 << 20
_MAX_MEMORY_RESERVE_BYTES = 4 << 30
_MEMORY_RESERVE_FRACTION = 0.05
_MAX_MEASURED_GUESTS = 64


class HostCapacity(NamedTuple):
    """The resources available for new guests."""

    available_bytes: int
    open_fd_count: int
    file_limit: int  # The hard RLIMIT_NOFILE.
    process_limit: int


def get_available_memory() -> int:
    """Return the available bytes: the minimum over the host and this process's cgroups."""
    return min([psutil.virtual_memory().available, *cgroups.iter_memory_headrooms()])


def get_total_memory() -> int:
    return min([psutil.virtual_memory().total, *cgroups.iter_memory_limits()])


def get_microvm_memory_reserve() -> int:
    """Return the bytes that stay available for running microVMs to grow into."""
    reserve_bytes = int(get_total_memory() * _MEMORY_RESERVE_FRACTION)
    return min(max(reserve_bytes, MIN_MEMORY_RESERVE_BYTES), _MAX_MEMORY_RESERVE_BYTES)


def get_mean_releasable_bytes(guests: Iterable[Guest]) -> int:
    """Return the mean memory of a sample of the running microVMs among `guests`, or 0."""
    sizes = filter(None, (guest.get_releasable_bytes() for guest in guests))
    sample = list(itertools.islice(sizes, _MAX_MEASURED_GUESTS))
    return sum(sample) // max(len(sample), 1)


def count_host_processes(profile: GuestProfile, backend: str, vcpu_count: int) -> int:
    """Return the number of the host's processes and threads that one guest needs."""
    is_microvm = backend == "firecracker"
    return _VMM_THREAD_COUNT + vcpu_count if is_microvm else profile.host_process_count


def count_task_guest_slots(capacity: HostCapacity, processes_per_guest: int) -> int:
    """Return how many task guests fit in the limits on open files and processes."""
    spare_fd_count = capacity.file_limit - capacity.open_fd_count - _RESERVED_FDS
    return min(
        spare_fd_count // (_FDS_PER_GUEST + 1), capacity.process_limit // processes_per_guest
    )


def get_host_capacity() -> HostCapacity:
    process_limits = [
        int(Path("/proc/sys/kernel/pid_max").read_text()),
        resource.getrlimit(resource.RLIMIT_NPROC)[1],
        *cgroups.get_process_limits().values(),
    ]
    return HostCapacity(
        available_bytes=get_available_memory(),
        open_fd_count=len(os.listdir("/proc/self/fd")),
        file_limit=resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        process_limit=min(limit for limit in process_limits if limit != resource.RLIM_INFINITY),
    )


def _raise_memory_error(
    groups: Sequence[EnvGroup], required_bytes: float, qualifier: str, limit_text: str
) -> NoReturn:
    env_count = sum(group.count for group in groups)
    guest_count = sum(group.guest_count for group in groups)
    raise CapacityError(
        f"{env_count:,} envs need {qualifier} {format_mib(required_bytes)} of memory in "
        f"{guest_count:,} guests, but {limit_text}. Run fewer envs, or raise envs_per_sandbox."
    )


def _check_available_memory(
    groups: Sequence[EnvGroup], required_bytes: float, capacity: HostCapacity, qualifier: str
) -> None:
    if required_bytes > capacity.available_bytes:
        limit_text = f"{format_mib(capacity.available_bytes)} is available"
        _raise_memory_error(groups, required_bytes, qualifier, limit_text)


def _check_memory_budget(groups: Sequence[EnvGroup], required_bytes: float, qualifier: str) -> None:
    for budget_mb in {group.options.memory_budget_mb for group in groups}:
        if budget_mb is not None and required_bytes > budget_mb << 20:
            limit_text = f"memory_budget_mb is {budget_mb:,}"
            _raise_memory_error(groups, required_bytes, qualifier, limit_text)


def _count_required_fds(groups: Sequence[EnvGroup]) -> int:
    return _RESERVED_FDS + sum(
        group.guest_count * (_FDS_PER_GUEST + group.needs_egress) for group in groups
    )


def _count_fds_with_checkpoints(groups: Sequence[EnvGroup]) -> int:
    guest_count = sum(group.guest_count for group in groups)
    return _count_required_fds(groups) + guest_count * _FDS_PER_CHECKPOINT


def raise_open_file_limit(groups: Sequence[EnvGroup]) -> None:
    """Raise this process's soft RLIMIT_NOFILE to the hard limit, if `groups` need more.

    `check_before_start` compares with the hard limit, so call this before starting the guests.
    """
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    image_lock_count = sum(group.task_count for group in groups)
    required_count = _count_fds_with_checkpoints(groups) + image_lock_count
    if psutil.Process().num_fds() + required_count > soft_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def check_process_count(groups: Sequence[EnvGroup], capacity: HostCapacity) -> None:
    """Raise CapacityError if the guests of `groups` need too many processes and threads."""
    guest_count = sum(group.guest_count for group in groups)
    process_count = sum(
        group.guest_count
        * count_host_processes(group.profile, group.options.backend, group.options.vcpu_count)
        for group in groups
    )
    if process_count > capacity.process_limit:
        raise CapacityError(
            f"{guest_count:,} guests need {process_count:,} processes, but the minimum of "
            f"`ulimit -u`, kernel.pid_max and the cgroup's pids.max is {capacity.process_limit:,}. "
            "Raise that limit, or raise envs_per_sandbox."
        )


def check_before_start(groups: Sequence[EnvGroup], capacity: HostCapacity) -> bool:
    """Check `groups` against every limit that can be evaluated without starting a guest.

    Returns:
        Whether there are also enough file descriptors for a memory checkpoint of each guest.

    Raises:
        ScenarioError: The groups exceed `max_parallel_envs`, or the limit on envs per guest.
        CapacityError: The groups need too much memory, or too many open files or processes.
    """
    env_count = sum(group.count for group in groups)
    guest_count = sum(group.guest_count for group in groups)
    for limit in {group.options.max_parallel_envs for group in groups}:
        if limit is not None and env_count > limit:
            raise ScenarioError(
                f"{env_count:,} envs are requested, but max_parallel_envs is {limit:,}."
            )
    envs_per_guest = max(group.envs_per_guest for group in groups)
    if envs_per_guest > _MAX_ENVS_PER_GUEST:
        raise ScenarioError(
            f"envs_per_sandbox: a guest holds at most {_MAX_ENVS_PER_GUEST:,} envs, "
            f"got {envs_per_guest:,}."
        )
    min_bytes = guest_count * _MIN_GUEST_BYTES + env_count * _MIN_ENV_BYTES
    _check_memory_budget(groups, min_bytes, "at least")
    _check_available_memory(groups, min_bytes, capacity, "at least")

    fd_count = capacity.open_fd_count + _count_required_fds(groups)
    if fd_count > capacity.file_limit:
        raise CapacityError(
            f"{guest_count:,} guests need {fd_count:,} open files, but the hard limit is "
            f"{capacity.file_limit:,}. Raise it (`ulimit -n {fd_count}`), or raise "
            "envs_per_sandbox."
        )

    check_process_count(groups, capacity)
    return capacity.open_fd_count + _count_fds_with_checkpoints(groups) <= capacity.file_limit


def check_observation_memory(row_bytes: int, env_count: int, max_envs_per_guest: int) -> None:
    """Raise CapacityError if the observations exceed a reply's size or the trainer's memory."""
    reply_bytes = row_bytes * max_envs_per_guest
    if reply_bytes > MAX_RAW_BYTES:
        raise CapacityError(
            f"a guest's observations take {format_mib(reply_bytes)}, but a reply holds at most "
            f"{format_mib(MAX_RAW_BYTES)}. Reduce the observation size, or lower envs_per_sandbox."
        )
    # The trainer stores each env's latest observation, and returns a copy of it.
    required_bytes = 2 * row_bytes * env_count
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        raise CapacityError(
            f"the observations of {env_count:,} envs need {format_mib(required_bytes)} of memory "
            f"in the trainer, but {format_mib(available_bytes)} is available. Run fewer envs."
        )


def get_private_bytes(pid: int) -> int:
    """Return the private dirty and page table memory of process `pid` and its descendants."""
    proc_fields = (("smaps_rollup", "Private_Dirty"), ("status", "VmPTE"))
    total_kib = sum(
        processes.read_proc_field(tree_pid, *proc_field)
        for tree_pid in processes.list_process_tree([pid])
        for proc_field in proc_fields
    )
    return total_kib << 10


def check_measured_memory(
    groups: Sequence[EnvGroup], first_guest_bytes: Sequence[int], capacity: HostCapacity
) -> None:
    """Raise CapacityError if the groups' estimated memory exceeds the budget or `capacity`.

    The estimate uses the measured memory of each group's first guest, not its `memory_mb` limit.
    """
    total_bytes = unstarted_bytes = 0.0
    for group, measured_bytes in zip(groups, first_guest_bytes, strict=True):
        guest_bytes = (
            measured_bytes * _MEMORY_GROWTH_FACTOR
            + _KERNEL_OVERHEAD_BYTES
            + group.profile.first_reset_bytes
        )
        total_bytes += guest_bytes * group.guest_count
        unstarted_bytes += guest_bytes * (group.guest_count - 1)
    qualifier = "(as measured on the first guest)"
    _check_memory_budget(groups, total_bytes, qualifier)
    _check_available_memory(groups, unstarted_bytes, capacity, f"{qualifier} a further")
