"""Presents the guest of a vector env to the memory governor."""

from dataclasses import dataclass
from functools import partial

import anyio

from agentenv.backends.base import Guest
from agentenv.recovery.supervisor import Supervisor, SupervisorState
from agentenv.scheduler.connection import ConnectionState, GuestConnection
from agentenv.scheduler.memory_governor import PAUSE_IDLE_SECONDS
from agentenv.scheduler.multiplexer import Multiplexer

_POLL_INTERVAL = 0.05


@dataclass(eq=False)
class EnvGuestOwner:
    """A `GuestOwner`. Its methods run in the manager's thread."""

    multiplexer: Multiplexer
    connection: GuestConnection
    supervisor: Supervisor
    may_pause: bool

    def get_idle_guest(self) -> tuple[Guest, float] | None:
        if self.supervisor.state is not SupervisorState.RUNNING:
            return None
        guest, idle_seconds = self.supervisor.guest, self.connection.get_idle_seconds()
        return None if guest is None or idle_seconds is None else (guest, idle_seconds)

    async def pause_until_next_call(self) -> None:
        if not self.may_pause:
            return
        self.multiplexer.callback_queue.post(
            partial(self.multiplexer.pause_if_idle, self.connection, PAUSE_IDLE_SECONDS)
        )
        while self._is_pausing():
            await anyio.sleep(_POLL_INTERVAL)

    def _is_pausing(self) -> bool:
        if (guest := self.supervisor.guest) is None:
            return False
        if self.connection.state is ConnectionState.PAUSED:
            return guest.get_releasable_bytes() > 0
        # A request restarts the idle time, and so does a refusal.
        return (self.connection.get_idle_seconds() or 0.0) >= PAUSE_IDLE_SECONDS
