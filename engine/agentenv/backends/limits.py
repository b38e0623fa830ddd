"""Enforces a guest's memory, process and CPU limits, with cgroup v2 or else a polling watchdog."""

import contextlib
import itertools
import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from agentenv.backends import processes
from agentenv.backends.cgroups import Cgroup
from agentenv.backends.disk_guard import DiskGuard
from agentenv.backends.processes import Process, ProcessStat
from agentenv.errors import BackendError

_CPU_PERIOD_MICROSECONDS = 100_000


@dataclass(frozen=True)
class GuestLimits:
    memory_bytes: int
    disk_bytes: int
    max_processes: int
    vcpu_count: int
    # When memory runs out, kill the task's programs that use it, and not the guest agent.
    protects_agent: bool = False
    cpu_limit: float | None = None
    cpus: tuple[int, ...] = ()

    @property
    def disk_bytes_within_memory(self) -> int:
        """The disk limit where files count as memory: a full disk must leave some for programs."""
        return min(self.disk_bytes, self.memory_bytes // 2)

    def format_oom_message(self) -> str:
        return f"ran out of memory (memory_mb = {self.memory_bytes >> 20})"


@dataclass(eq=False)
class AppliedLimits:
    """The limits of one running guest, and the state of their enforcement."""

    process: Process
    limits: GuestLimits
    init_processes: tuple[Process, ...]  # These adopt the guest's orphans.
    cgroup: Cgroup | None = None
    violation: str | None = None

    def get_violation(self) -> str | None:
        """Return a message about the limit for which the guest was killed, or None."""
        if self.cgroup and not self.limits.protects_agent and self.cgroup.has_oom_event():
            return self.limits.format_oom_message()
        return self.violation

    def _kill(self, violation: str) -> None:
        self.violation = violation
        self.process.kill()

    def enforce_limits(self, process_tree: list[ProcessStat]) -> None:
        """Kill the guest, or some of its processes, if `process_tree` exceeds a limit."""
        limits = self.limits
        thread_count = sum(stat.thread_count for stat in process_tree)
        if thread_count > limits.max_processes + len(self.init_processes):
            self._kill(f"ran too many processes (max_processes = {limits.max_processes})")
        # RSS is cheap to read, and is an upper bound, because it counts shared pages in full.
        elif sum(stat.resident_bytes for stat in process_tree) > limits.memory_bytes:
            self._enforce_memory_limit(process_tree)

    def _enforce_memory_limit(self, process_tree: list[ProcessStat]) -> None:
        limits, agent_pid = self.limits, self.process.pid
        pss_bytes = {stat: processes.read_pss_bytes(stat.pid) for stat in process_tree}
        excess_bytes = sum(pss_bytes.values()) - limits.memory_bytes
        if excess_bytes <= 0:
            return
        agent_bytes = sum(size for stat, size in pss_bytes.items() if stat.pid == agent_pid)
        if not limits.protects_agent or agent_bytes > limits.memory_bytes:
            self._kill(limits.format_oom_message())
            return
        self.process.send_signal(signal.SIGUSR1)  # This lets the guest agent report the limit.
        for stat in sorted(pss_bytes, key=pss_bytes.__getitem__, reverse=True):
            if excess_bytes > 0 and stat.pid != agent_pid:
                Process(stat.pid, stat.start_time).kill()
                excess_bytes -= pss_bytes[stat]


class LimitEnforcer:
    """Applies limits to an engine's guests. Without a `cgroup`, the watchdog enforces them."""

    def __init__(self, cgroup: Path | None) -> None:
        self._cgroup = cgroup
        self._cgroup_counter = itertools.count()
        self._watched: set[AppliedLimits] = set()
        self._limited_pids: set[int] = set()
        self.disk_guard = DiskGuard()

    def validate_limits(self, limits: GuestLimits) -> None:
        """Raise BackendError if `limits.cpus` or `limits.cpu_limit` cannot be applied."""
        allowed_cpus = os.sched_getaffinity(0)
        if forbidden_cpus := set(limits.cpus) - allowed_cpus:
            raise BackendError(
                f"cpus: this process may use {sorted(allowed_cpus)}, not {min(forbidden_cpus)}"
            )
        if limits.cpu_limit and not self._enable_cpu_controller():
            raise BackendError(
                "cpu_limit needs a cgroup v2 directory with cpu, memory and pids in its "
                "cgroup.subtree_control. Set AGENTENV_CGROUP to one, or use `cpus` instead."
            )

    def _enable_cpu_controller(self) -> bool:
        if self._cgroup is None:
            return False
        try:
            (self._cgroup / "cgroup.subtree_control").write_text("+cpu")
        except OSError:
            return False
        return True

    def _register_process(
        self,
        process: Process,
        limits: GuestLimits,
        cgroup_values: dict[str, object],
        init_processes: tuple[Process, ...] = (),
    ) -> AppliedLimits:
        """Apply the CPU limits, and create a cgroup if one is both needed and available."""
        applied = AppliedLimits(process, limits, init_processes)
        self._limited_pids.add(process.pid)
        if limits.cpus:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(process.pid, limits.cpus)
        if limits.cpu_limit:
            quota = round(limits.cpu_limit * _CPU_PERIOD_MICROSECONDS)
            cgroup_values["cpu.max"] = f"{quota} {_CPU_PERIOD_MICROSECONDS}"
        if self._cgroup and cgroup_values:
            directory = self._cgroup / f"g{next(self._cgroup_counter)}"
            applied.cgroup = Cgroup(directory, process.pid, cgroup_values)
        return applied

    def apply_vmm_limits(self, process: Process, limits: GuestLimits) -> AppliedLimits:
        """Apply only the CPU limits: a microVM's kernel enforces its memory and process limits."""
        return self._register_process(process, limits, {})

    def apply_limits(
        self, process: Process, limits: GuestLimits, init_processes: tuple[Process, ...] = ()
    ) -> AppliedLimits:
        cgroup_values: dict[str, object] = {
            "memory.max": limits.memory_bytes,
            "memory.oom.group": int(not limits.protects_agent),
            "memory.swap.max": 0,
            "pids.max": limits.max_processes,
        }
        applied = self._register_process(process, limits, cgroup_values, init_processes)
        if not applied.cgroup:
            self._watched.add(applied)
        return applied

    @contextlib.contextmanager
    def watch_limits(self, process: Process, limits: GuestLimits) -> Iterator[None]:
        """Have the watchdog limit `process` during the block. Its forks would inherit a cgroup."""
        self._watched.add(applied := AppliedLimits(process, limits, ()))
        try:
            yield
        finally:
            self._watched.discard(applied)

    def list_pids(self, applied: AppliedLimits) -> list[int]:
        """Return a guest's pids, excluding checkpoints and clones, which have their own limits."""
        roots = (applied.process, *applied.init_processes)
        root_pids = [root.pid for root in roots if root.exists()]
        return processes.list_process_tree(root_pids, self._limited_pids)

    def remove_limits(self, applied: AppliedLimits) -> None:
        self._watched.discard(applied)
        self._limited_pids.discard(applied.process.pid)
        if applied.cgroup:
            applied.violation = applied.get_violation()
            applied.cgroup.remove()
            applied.cgroup = None

    def enforce_watched_limits(self) -> None:
        """Run one watchdog pass over the disk and the guests that have no cgroup. Thread-safe."""
        self.disk_guard.enforce_reserve()
        if not (watched := self._watched.copy()):
            return
        process_table = processes.ProcessTable()
        limited_pids = self._limited_pids.copy()
        for applied in watched:
            roots = (applied.process, *applied.init_processes)
            applied.enforce_limits(process_table.list_tree(roots, limited_pids))
