"""Pins guests evenly across the CPUs while lockstep batches are submitted at a high rate.

The kernel wakes a guest on a CPU other than the multiplexer's busy one, and a short batch ends
before the load balancer runs. Without pinning, the guests queue on one CPU while the multiplexer's
CPU is idle.
"""

import contextlib
import os
from collections.abc import Sequence

from agentenv.scheduler.connection import GuestConnection

_QUICK_BATCHES_PER_SECOND = 300  # Guests are pinned above this batch rate.


class AffinityBalancer:
    def __init__(self, cpus: Sequence[int]) -> None:
        self.batch_count = 0  # Lockstep batches since the last `rebalance`.
        self._cpus = cpus
        self._pinned_pids: set[int] = set()

    def disable(self) -> None:
        """Leave every guest's CPU affinity unchanged. Must precede the first `rebalance`."""
        self._cpus = []

    def rebalance(self, connections: Sequence[GuestConnection], elapsed_seconds: float) -> None:
        """Pin or unpin all guests, according to the batch rate over `elapsed_seconds`."""
        is_rate_high = self.batch_count > _QUICK_BATCHES_PER_SECOND * elapsed_seconds
        self.batch_count = 0
        cpus = self._cpus
        should_pin = is_rate_high and len(connections) >= len(cpus) > 0
        if not (should_pin or self._pinned_pids):
            return
        for index, connection in enumerate(connections):
            if connection.pid and (connection.pid in self._pinned_pids) != should_pin:
                affinity = [cpus[index % len(cpus)]] if should_pin else cpus
                with contextlib.suppress(OSError):  # The guest may have just exited.
                    os.sched_setaffinity(connection.pid, affinity)
        self._pinned_pids = {
            connection.pid for connection in connections if connection.pid and should_pin
        }

    def unpin_guest(self, connection: GuestConnection) -> None:
        """Unpin a guest before a memory checkpoint, whose clones would inherit its affinity."""
        if connection.pid in self._pinned_pids:
            self._pinned_pids.remove(connection.pid)
            with contextlib.suppress(OSError):
                os.sched_setaffinity(connection.pid, self._cpus)
