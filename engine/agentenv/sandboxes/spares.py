"""Starts sandboxes ahead of demand, so that a create does not wait for a fork or a restore."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple

import anyio

from agentenv.errors import AgentEnvError
from agentenv.sandboxes.machine import Machine
from agentenv.sandboxes.options import SandboxOptions
from agentenv.sandboxes.planner import SandboxImage
from agentenv.sandboxes.snapshot_state import SnapshotState

logger = logging.getLogger("agentenv")


class SpareKey(NamedTuple):
    """What a spare and a create must have in common. A create may add to `options.env`."""

    options: SandboxOptions
    image: SandboxImage
    snapshot: SnapshotState | None


def create_spare_key(
    options: SandboxOptions,
    pool_options: SandboxOptions,
    image: SandboxImage,
    snapshot: SnapshotState | None,
) -> SpareKey | None:
    """Return None if a spare would run programs ahead of time, or affect the choice of GPUs."""
    if options.compose or options.gpus or (snapshot and snapshot.has_processes):
        return None
    inherited_env = (snapshot.options if snapshot else pool_options).env
    return SpareKey(options.model_copy(update={"env": inherited_env}), image, snapshot)


class _Spare:
    def __init__(self) -> None:
        self.machine: Machine | None = None
        self.cancel_scope = anyio.CancelScope()
        self.start_finished = anyio.Event()

    def close(self) -> None:
        self.cancel_scope.cancel()
        if self.machine:
            self.machine.request_close()


class SpareMachines:
    """Unused machines for the latest key that two consecutive creates had.

    Args:
        count: How many to keep.
        start_machine: Returns a new machine, or None if there is no capacity for it.
        start_task: Runs a function in the background.
    """

    def __init__(
        self,
        count: int,
        start_machine: Callable[[SpareKey], Awaitable[Machine | None]],
        start_task: Callable[[Callable[[], Coroutine[Any, Any, None]]], None],
    ) -> None:
        self._count, self._start_machine, self._start_task = count, start_machine, start_task
        self._spares: deque[_Spare] = deque()
        self._key: SpareKey | None = None
        self._previous_key: SpareKey | None = None

    async def take_machine(self, key: SpareKey) -> Machine | None:
        """Return a spare, which the caller must close, or None if there is none for `key`."""
        while self._spares and key == self._key:
            spare = self._spares.popleft()
            try:
                await spare.start_finished.wait()
            except BaseException:
                spare.close()
                raise
            if (machine := spare.machine) and not (machine.is_closed or machine.restart_count):
                return machine
            spare.close()
        return None

    def record_create(self, key: SpareKey) -> None:
        """Start the missing spares, if creates with `key` are likely to follow."""
        previous_key, self._previous_key = self._previous_key, key
        if key != self._key:
            if key != previous_key:
                return
            self.close_all()
            self._key = key
        while len(self._spares) < self._count:
            self._start_task(partial(self._start_spare, spare := _Spare(), key))
            self._spares.append(spare)

    async def _start_spare(self, spare: _Spare, key: SpareKey) -> None:
        try:
            with spare.cancel_scope:
                if not spare.cancel_scope.cancel_called:
                    spare.machine = await self._start_machine(key)
        except (AgentEnvError, OSError) as error:  # A create then meets it, and reports it.
            logger.debug("a spare sandbox did not start: %s", error)
        finally:
            if spare.cancel_scope.cancel_called:
                spare.close()
            spare.start_finished.set()

    def forget_snapshot(self, snapshot: SnapshotState) -> None:
        """Close the spares of a snapshot that has been closed."""
        if self._previous_key and self._previous_key.snapshot is snapshot:
            self._previous_key = None
        if self._key and self._key.snapshot is snapshot:
            self._key = None
            self.close_all()

    def close_all(self) -> None:
        while self._spares:
            self._spares.pop().close()
