"""Admits sandboxes in the order of their requests, as the pool's and the host's limits allow.

As for envs, `memory_mb` is a limit and not a reservation, unless `memory_budget_mb` is set. A
microVM's memory grows after its start, so for some seconds each is expected to need as much as the
running ones use.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable

import anyio

from agentenv.backends.base import Guest
from agentenv.backends.limits import GuestLimits
from agentenv.errors import CapacityError
from agentenv.images.profiles import SANDBOX_PROFILE
from agentenv.scenario.model import Options
from agentenv.scheduler import admission
from agentenv.scheduler.provider import GuestProvider
from agentenv.utils.text import format_mib

_GROWTH_SECONDS = 10.0
_MIN_MICROVM_BYTES = 32 << 20
_MEMORY_CHECK_INTERVAL = 0.1


class Capacity:
    """The limits of a pool on `backend`, whose running guests are `list_guests()`."""

    def __init__(
        self,
        provider: GuestProvider,
        options: Options,
        backend: str,
        list_guests: Callable[[], Iterable[Guest]],
    ) -> None:
        self._backend, self._list_guests = backend, list_guests
        capacity = provider.get_capacity()
        self._process_limit = capacity.process_limit
        min_process_count = admission.count_host_processes(SANDBOX_PROFILE, backend, vcpu_count=1)
        slot_count = admission.count_task_guest_slots(capacity, min_process_count)
        self._max_count = min(slot_count, options.max_parallel_envs or slot_count)
        self._count_limit_text = (
            "max_parallel_envs"
            if self._max_count == options.max_parallel_envs
            else "what `ulimit -n` and `ulimit -u` allow"
        )
        self._budget_bytes = (options.memory_budget_mb or math.inf) * (1 << 20)
        self._max_memory_bytes, self._max_cpu_count = provider.get_guest_ceiling()
        self._is_local = options.cluster is None  # A node checks its own memory.
        self._sandbox_count = self._reserved_bytes = self._process_count = 0
        self._waiters: deque[anyio.Event] = deque()  # Only the first is set.
        self._next_memory_check_time = 0.0
        self._available_bytes = self._reserve_bytes = self._mean_microvm_bytes = 0
        self._microvm_start_times: deque[float] = deque()  # Of those that may still be growing.

    def _count_processes(self, limits: GuestLimits) -> int:
        return admission.count_host_processes(SANDBOX_PROFILE, self._backend, limits.vcpu_count)

    def check_request(self, limits: GuestLimits, count: int) -> None:
        """Raise CapacityError if `count` sandboxes with `limits` could never be open together."""
        memory_mb = limits.memory_bytes >> 20
        if limits.memory_bytes > self._max_memory_bytes:
            raise CapacityError(
                f"memory_mb = {memory_mb}, but the host has {format_mib(self._max_memory_bytes)}."
            )
        if limits.vcpu_count > self._max_cpu_count:
            raise CapacityError(
                f"vcpu_count = {limits.vcpu_count}, but the host has {self._max_cpu_count} CPUs."
            )
        if count * limits.memory_bytes > self._budget_bytes:
            raise CapacityError(
                f"{count} x memory_mb = {memory_mb} is over the pool's memory_budget_mb of "
                f"{int(self._budget_bytes) >> 20}."
            )
        if count > self._max_count:
            raise CapacityError(
                f"{count} sandboxes are needed at once, but {self._count_limit_text} is "
                f"{self._max_count}."
            )
        if (process_count := count * self._count_processes(limits)) > self._process_limit:
            raise CapacityError(
                f"{count} x vcpu_count = {limits.vcpu_count} needs {process_count} threads on the "
                f"host, but `ulimit -u` and the cgroup's pids.max allow {self._process_limit}."
            )

    def _has_free_slots(self, limits: GuestLimits, count: int) -> bool:
        return (
            self._sandbox_count + count <= self._max_count
            and self._reserved_bytes + count * limits.memory_bytes <= self._budget_bytes
            and self._process_count + count * self._count_processes(limits) <= self._process_limit
        )

    def _has_free_memory(self) -> bool:
        if not self._is_local:
            return True
        if (now := anyio.current_time()) >= self._next_memory_check_time:
            self._measure_memory()
        start_times = self._microvm_start_times
        while start_times and start_times[0] < now - _GROWTH_SECONDS:
            start_times.popleft()
        growth_bytes = len(start_times) * self._mean_microvm_bytes
        if self._sandbox_count:
            return self._available_bytes >= self._reserve_bytes + growth_bytes
        if self._available_bytes < admission.MIN_MEMORY_RESERVE_BYTES:
            raise CapacityError(f"the host has only {format_mib(self._available_bytes)} available.")
        return True

    def _measure_memory(self) -> None:
        self._available_bytes = admission.get_available_memory()
        self._reserve_bytes = admission.MIN_MEMORY_RESERVE_BYTES
        if self._backend == "firecracker":
            self._reserve_bytes = admission.get_microvm_memory_reserve()
            mean_bytes = admission.get_mean_releasable_bytes(self._list_guests())
            self._mean_microvm_bytes = max(mean_bytes, _MIN_MICROVM_BYTES)
        if self._available_bytes >= self._reserve_bytes:
            self._next_memory_check_time = anyio.current_time() + _MEMORY_CHECK_INTERVAL

    async def acquire(self, limits: GuestLimits, count: int) -> None:
        """Wait until `count` sandboxes fit. The caller must call `release` for each of them."""
        self._waiters.append(turn := anyio.Event())
        try:
            if self._waiters[0] is not turn:
                await turn.wait()
            while not (self._has_free_slots(limits, count) and self._has_free_memory()):
                self._waiters[0] = turn = anyio.Event()
                is_low_on_memory = self._has_free_slots(limits, count)
                with anyio.move_on_after(_MEMORY_CHECK_INTERVAL if is_low_on_memory else None):
                    await turn.wait()
            self._sandbox_count += count
            self._reserved_bytes += count * limits.memory_bytes
            self._process_count += count * self._count_processes(limits)
            if self._backend == "firecracker" and self._is_local:
                self._microvm_start_times.extend([anyio.current_time()] * count)
        finally:
            self._waiters.remove(turn)
            self._wake_first_waiter()

    def release(self, limits: GuestLimits) -> None:
        self._sandbox_count -= 1
        self._reserved_bytes -= limits.memory_bytes
        self._process_count -= self._count_processes(limits)
        if len(self._microvm_start_times) > self._sandbox_count:
            self._microvm_start_times.popleft()
        self._wake_first_waiter()

    def _wake_first_waiter(self) -> None:
        if self._waiters:
            self._waiters[0].set()
