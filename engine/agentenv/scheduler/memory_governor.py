"""Reclaims the memory of idle microVMs, and pauses them when the host is short of memory."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

import anyio
from anyio.abc import TaskGroup

from agentenv.backends.base import Guest
from agentenv.scheduler import admission
from agentenv.utils.task_groups import open_task_group
from agentenv.utils.text import format_mib

logger = logging.getLogger("agentenv")
SWEEP_INTERVAL = 1.0
RECLAIM_IDLE_SECONDS = 10.0
PAUSE_IDLE_SECONDS = 1.0
_MAX_RECLAIM_INTERVAL = 120.0
_MIN_PAUSE_INTERVAL = 10.0  # A guest that cannot be paused must not keep the others from it.
_MIN_PAUSE_BYTES = 8 << 20


class GuestOwner(Protocol):
    """Sends a guest its work, and so knows when the guest has none."""

    def get_idle_guest(self) -> tuple[Guest, float] | None:
        """Return the running guest and the seconds since its last work, or None if it has work."""

    async def pause_until_next_call(self) -> None:
        """Pause the guest if it is still idle. Return once it is paused, or has refused."""


@dataclass
class _Schedule:
    last_reclaim_time: float = -math.inf
    next_pause_time: float = -math.inf


def get_memory_shortfall() -> int:
    """Return the bytes by which the available memory is below twice the admission reserve."""
    return 2 * admission.get_microvm_memory_reserve() - admission.get_available_memory()


class MemoryGovernor:
    """Governs the guests of `list_owners()`. It sends nothing to a guest that has work."""

    def __init__(self, list_owners: Callable[[], Iterable[GuestOwner]], cpu_count: int) -> None:
        self._list_owners = list_owners
        self._schedules = WeakKeyDictionary[GuestOwner, _Schedule]()
        # The guests that have a task, and the bytes that each task is expected to release.
        self._pending_bytes: dict[GuestOwner, int] = {}
        self._reclaim_slots = anyio.Semaphore(math.ceil(cpu_count / 2))
        self._has_warned = False

    async def run(self) -> None:
        """Run until cancelled."""
        async with open_task_group() as task_group:
            while True:
                await anyio.sleep(SWEEP_INTERVAL)
                self._sweep_guests(task_group)

    def _sweep_guests(self, task_group: TaskGroup) -> None:
        idle_guests = {
            owner: idle_guest
            for owner in self._list_owners()
            if owner not in self._pending_bytes and (idle_guest := owner.get_idle_guest())
        }
        if not idle_guests:
            return
        now, shortfall_bytes = anyio.current_time(), get_memory_shortfall()
        pause_candidates = {}
        for owner, (guest, idle_seconds) in idle_guests.items():
            schedule = self._schedules.setdefault(owner, _Schedule())
            if shortfall_bytes > 0:
                if idle_seconds >= PAUSE_IDLE_SECONDS and now >= schedule.next_pause_time:
                    pause_candidates[owner] = guest.get_releasable_bytes()
                continue
            # A background process can free memory later, so this repeats at doubling intervals.
            interval = min(max(idle_seconds / 2, RECLAIM_IDLE_SECONDS), _MAX_RECLAIM_INTERVAL)
            if min(idle_seconds, now - schedule.last_reclaim_time) >= interval:
                schedule.last_reclaim_time = now
                self._pending_bytes[owner] = 0
                task_group.start_soon(self._release_memory, owner, guest, RECLAIM_IDLE_SECONDS)
        shortfall_bytes -= sum(self._pending_bytes.values())
        for owner in sorted(pause_candidates, key=pause_candidates.__getitem__, reverse=True):
            if shortfall_bytes <= 0 or pause_candidates[owner] < _MIN_PAUSE_BYTES:
                break
            shortfall_bytes -= pause_candidates[owner]
            self._pending_bytes[owner] = pause_candidates[owner]
            guest, _ = idle_guests[owner]
            task_group.start_soon(self._release_memory, owner, guest, PAUSE_IDLE_SECONDS)

    async def _release_memory(self, owner: GuestOwner, guest: Guest, idle_seconds: float) -> None:
        """Reclaim a guest's free memory. In a shortage include its cache, and then pause it."""

        def is_idle() -> bool:
            idle_guest = owner.get_idle_guest()
            return bool(idle_guest and idle_guest[0] is guest and idle_guest[1] >= idle_seconds)

        has_shortage = self._pending_bytes[owner] > 0
        try:
            async with self._reclaim_slots:
                await guest.reclaim_memory(is_idle, drops_cache=has_shortage)
            if has_shortage and is_idle() and get_memory_shortfall() > 0:
                if guest.pause_releases_memory():
                    self._warn_of_pauses()
                    await owner.pause_until_next_call()
                self._schedules[owner].next_pause_time = anyio.current_time() + _MIN_PAUSE_INTERVAL
        finally:
            del self._pending_bytes[owner]

    def _warn_of_pauses(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "the host has only %s of memory available, so idle microVMs are paused until "
                "their next call",
                format_mib(admission.get_available_memory()),
            )
