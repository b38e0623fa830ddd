"""Starts and tracks the machines and snapshots of one pool."""

import contextlib
import os
import resource
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from agentenv.backends.base import Guest
from agentenv.backends.limits import GuestLimits
from agentenv.cluster.selection import open_provider
from agentenv.errors import SandboxClosedError, SnapshotError, UsageError
from agentenv.images.file_view_builder import build_file_view
from agentenv.recovery.file_archive import FileArchive
from agentenv.sandboxes import snapshot_state
from agentenv.sandboxes.capacity import Capacity
from agentenv.sandboxes.configuration import configure_machine
from agentenv.sandboxes.machine import Machine, Origin
from agentenv.sandboxes.options import SandboxOptions
from agentenv.sandboxes.planner import Planner, SandboxPlan, get_limits
from agentenv.sandboxes.session import HEALTH_CHECKS_PER_TIMEOUT
from agentenv.sandboxes.snapshot_state import SnapshotState
from agentenv.sandboxes.spares import SpareKey, SpareMachines, create_spare_key
from agentenv.scheduler.memory_governor import MemoryGovernor
from agentenv.scheduler.provider import GuestProvider
from agentenv.task_envs.image_builder import open_image_builder
from agentenv.utils import log_setup
from agentenv.utils.callback_queue import CallbackQueue
from agentenv.utils.task_groups import open_task_group
from agentenv_guest.system.overlay_archive import CheckpointError
from agentenv_guest.tasks.sandbox.spec import ARCHIVE_STATE, CLONED_STATE, NEW_STATE

_CONCURRENT_STARTS_PER_CPU = 8


class MachineHandle:
    """What a sandbox and the objects that it returns refer to. With the last, it is closed."""

    def __init__(self, engine: Engine, machine: Machine) -> None:
        self.engine, self.machine = engine, machine
        weakref.finalize(self, engine.post, machine.request_close).atexit = False


class SnapshotHandle:
    """Owns one reference to `state`, until it is released or dropped."""

    def __init__(self, engine: Engine, state: SnapshotState) -> None:
        self.engine, self.state = engine, state
        engine.snapshots.add(state)
        self._finalizer = weakref.finalize(self, engine.post, partial(engine.release_soon, state))
        self._finalizer.atexit = False

    @contextlib.contextmanager
    def use_state(self) -> Iterator[SnapshotState]:
        if not self._finalizer.alive:
            raise UsageError("the snapshot is closed")
        self.state.reference_count += 1
        try:
            yield self.state
        finally:
            self.engine.release_soon(self.state)

    async def release(self) -> None:
        if self._finalizer.detach() and (finished := self.engine.release_soon(self.state)):
            await finished.wait()


class Engine:
    def __init__(
        self,
        provider: GuestProvider,
        options: SandboxOptions,
        planner: Planner,
        task_group: TaskGroup,
        post: Callable[[Callable[[], object]], None],
    ) -> None:
        self.provider, self.options, self.planner, self.post = provider, options, planner, post
        self._task_group = task_group
        self._capacity = Capacity(provider, options, planner.backend, self._iter_guests)
        self._start_slots = anyio.Semaphore(
            _CONCURRENT_STARTS_PER_CPU * provider.cpu_count, fast_acquire=True
        )
        self._spares = SpareMachines(options.spare_sandboxes, self._start_spare, self.start_task)
        self.machines: set[Machine] = set()
        self.snapshots: set[SnapshotState] = set()
        self._call_scopes: set[anyio.CancelScope] = set()
        self._is_closed = False

    def _iter_guests(self) -> Iterator[Guest]:
        return (machine.guest for machine in self.machines if machine.has_guest)

    @contextlib.contextmanager
    def track_call(self) -> Iterator[None]:
        """Make the block raise SandboxClosedError when the pool closes."""
        if not self._is_closed:
            with anyio.CancelScope() as scope:
                self._call_scopes.add(scope)
                try:
                    yield
                    return
                finally:
                    self._call_scopes.remove(scope)
        raise SandboxClosedError("the pool is closed")

    def start_task(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if self._is_closed:
            raise SandboxClosedError("the pool is closed")
        self._task_group.start_soon(function)

    def release_soon(self, state: SnapshotState) -> anyio.Event | None:
        """Release a reference. If it was the last, return an event for the end of the cleanup."""
        state.reference_count -= 1
        if state.reference_count or self._is_closed:
            return None
        self.snapshots.remove(state)
        self._spares.forget_snapshot(state)
        finished = anyio.Event()

        async def close_state() -> None:
            await state.close()
            finished.set()

        self.start_task(close_state)
        return finished

    async def _start_machine(
        self,
        plan: SandboxPlan,
        origin: Origin,
        snapshot: SnapshotState | None,
        on_stop: Callable[[], object] = tuple,
    ) -> Machine:
        """Return a running machine, which the caller must close. `on_stop` is always called."""
        is_microvm = self.planner.backend == "firecracker"
        machine = Machine(os.urandom(8).hex(), plan, self.provider, is_microvm, self.post)
        on_start_finished = contextlib.ExitStack()

        async def run_machine(origin: Origin) -> None:
            try:
                await machine.run(origin, on_start_finished.close)
            finally:
                self.machines.remove(machine)
                on_stop()
                machine.stopped.set()

        try:
            await self._start_slots.acquire()
            on_start_finished.callback(self._start_slots.release)
            self.start_task(partial(run_machine, origin))
        except BaseException:
            on_start_finished.close()
            on_stop()
            raise
        self.machines.add(machine)
        if snapshot:
            snapshot.reference_count += 1
            on_start_finished.callback(self.release_soon, snapshot)
        try:
            await machine.wait_until_started()
        except BaseException:
            machine.request_close()
            raise
        return machine

    async def ensure_archive(self, snapshot: SnapshotState) -> FileArchive:
        """Return the snapshot's archive. If it has none, a temporary clone exports one."""
        async with snapshot.conversion_lock:
            if snapshot.archive is None:
                plan = await self.planner.create_plan(snapshot.options, snapshot.image)
                origin = _get_checkpoint_origin(snapshot, plan)
                assert origin is not None
                machine = await self._start_machine(plan, origin, snapshot)
                try:
                    export_archive = partial(snapshot_state.export_archive, machine)
                    snapshot.archive = await machine.run_operation(export_archive)
                finally:
                    machine.request_close()
                await machine.stopped.wait()
            return snapshot.archive

    async def _clone_snapshot(
        self, plan: SandboxPlan, snapshot: SnapshotState, on_stop: contextlib.ExitStack
    ) -> Machine:
        async def start_machine(origin: Origin) -> Machine:
            return await self._start_machine(plan, origin, snapshot, on_stop.pop_all().close)

        if origin := _get_checkpoint_origin(snapshot, plan):
            return await start_machine(origin)
        archive_origin = Origin(plan.template, ARCHIVE_STATE, await self.ensure_archive(snapshot))
        snapshot.clone_count += 1
        if snapshot.clone_count > 1:  # A checkpoint would be wasted on a single use.
            async with snapshot.conversion_lock:
                if plan.limits not in snapshot.checkpoints:
                    machine = await start_machine(archive_origin)
                    await self._add_checkpoint(snapshot, machine)
                    return machine
        return await start_machine(_get_checkpoint_origin(snapshot, plan) or archive_origin)

    async def _add_checkpoint(self, snapshot: SnapshotState, machine: Machine) -> None:
        """Checkpoint a machine that has just extracted the archive, so that later ones need not."""

        async def add_checkpoint() -> None:
            # It finishes even if the caller is cancelled, so it needs a reference of its own.
            snapshot.reference_count += 1
            try:
                checkpoint = await snapshot_state.create_checkpoint(machine)
                if snapshot.checkpoints.setdefault(machine.limits, checkpoint) is not checkpoint:
                    with anyio.CancelScope(shield=True):
                        await checkpoint.close()
            except CheckpointError:
                snapshot.checkpoints.setdefault(machine.limits, None)
            finally:
                self.release_soon(snapshot)

        try:
            await machine.run_operation(add_checkpoint)
        except BaseException:
            machine.request_close()
            raise

    async def _start_new_machine(
        self, plan: SandboxPlan, snapshot: SnapshotState | None, on_stop: contextlib.ExitStack
    ) -> Machine:
        if snapshot:
            return await self._clone_snapshot(plan, snapshot, on_stop)
        origin = Origin(plan.template, NEW_STATE)
        return await self._start_machine(plan, origin, None, on_stop.pop_all().close)

    async def _start_spare(self, key: SpareKey) -> Machine | None:
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as reservation:
            if key.snapshot:
                key.snapshot.reference_count += 1
                stack.callback(self.release_soon, key.snapshot)
            plan = await self.planner.create_plan(key.options, key.image)
            if not await self._try_acquire(plan.limits, 1):
                return None
            reservation.callback(self._capacity.release, plan.limits)
            plan = plan._replace(is_spare=True)
            return await self._start_new_machine(plan, key.snapshot, reservation)

    async def _try_acquire(self, limits: GuestLimits, count: int) -> bool:
        """Acquire capacity, unless that would wait."""
        with anyio.move_on_after(0):
            await self._capacity.acquire(limits, count)
            return True
        return False

    async def _set_up_machine(
        self, machine: Machine, options: SandboxOptions, snapshot: SnapshotState | None
    ) -> MachineHandle:
        """Finish the start of `machine`, or close it."""
        try:
            await configure_machine(machine, self.planner, options, snapshot)
        except BaseException:
            machine.request_close()
            raise
        return MachineHandle(self, machine)

    async def create_machines(
        self, options: SandboxOptions, snapshot: SnapshotState | None, count: int = 1
    ) -> list[MachineHandle]:
        """Wait for capacity, and start all `count` machines or none."""
        with self.track_call():
            limits = get_limits(options)
            self._capacity.check_request(limits, count)
            image = snapshot.image if snapshot else await self.planner.resolve_image(options.image)
            if snapshot and snapshot.has_processes and limits not in snapshot.checkpoints:
                raise SnapshotError("a snapshot that has processes cannot get other limits")
            key = create_spare_key(options, self.options, image, snapshot) if count == 1 else None
            if key and (machine := await self._spares.take_machine(key)):
                handles = [await self._set_up_machine(machine, options, snapshot)]
            else:
                plan = await self.planner.create_plan(options, image)
                handles = await self._start_machines(plan, snapshot, count)
            if key:
                self._spares.record_create(key)
            return handles

    async def _start_machines(
        self, plan: SandboxPlan, snapshot: SnapshotState | None, count: int
    ) -> list[MachineHandle]:
        if not await self._try_acquire(plan.limits, count):
            self._spares.close_all()  # No other starts while this request waits.
            await self._capacity.acquire(plan.limits, count)
        reservations = [contextlib.ExitStack() for _ in range(count)]
        for reservation in reservations:
            reservation.callback(self._capacity.release, plan.limits)
        handles: list[MachineHandle] = []

        async def add_machine(reservation: contextlib.ExitStack) -> None:
            machine = await self._start_new_machine(plan, snapshot, reservation)
            handles.append(await self._set_up_machine(machine, plan.options, snapshot))

        try:
            async with open_task_group(wait=True) as task_group:
                for reservation in reservations[1:]:
                    task_group.start_soon(add_machine, reservation)
                await add_machine(reservations[0])
        except BaseException:
            for handle in handles:
                handle.machine.request_close()
            raise
        finally:
            for reservation in reservations:  # A machine has taken over its own.
                reservation.close()
        return handles

    def check_fork_count(self, machine: Machine, count: int) -> None:
        self._capacity.check_request(machine.limits, count + 1)

    async def check_health_periodically(self) -> None:
        while True:
            await anyio.sleep(self.options.start_timeout / HEALTH_CHECKS_PER_TIMEOUT)
            for machine in self.machines:
                machine.session.check_health()

    def request_close(self) -> None:
        self._is_closed = True
        for scope in self._call_scopes:
            scope.cancel()
        for machine in self.machines:
            machine.request_close("has been closed with its pool")


def _get_checkpoint_origin(snapshot: SnapshotState, plan: SandboxPlan) -> Origin | None:
    checkpoint = snapshot.checkpoints.get(plan.limits)
    return Origin(checkpoint, checkpoint.state or CLONED_STATE) if checkpoint else None


@contextlib.asynccontextmanager
async def open_engine(options: SandboxOptions) -> AsyncIterator[Engine]:
    """Yield an engine whose backend has started. On exit, stop its machines and free everything."""
    log_setup.configure_logging(options.log_level)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with contextlib.closing(CallbackQueue()) as callback_queue:
        async with (
            open_provider(options.cluster, build_file_view(), options.log_level) as provider,
            open_image_builder() as image_builder,
            open_task_group() as background_tasks,
        ):
            planner = await Planner(provider, options, image_builder, background_tasks).start()
            snapshots: set[SnapshotState] = set()
            try:
                async with open_task_group() as machine_tasks:
                    engine = Engine(provider, options, planner, machine_tasks, callback_queue.post)
                    snapshots = engine.snapshots
                    machine_tasks.start_soon(callback_queue.run_forever)
                    machine_tasks.start_soon(engine.check_health_periodically)
                    if planner.backend == "firecracker" and options.cluster is None:
                        governor = MemoryGovernor(lambda: engine.machines, provider.cpu_count)
                        machine_tasks.start_soon(governor.run)
                    try:
                        yield engine
                    finally:
                        engine.request_close()
            finally:
                with anyio.CancelScope(shield=True):
                    while snapshots:
                        await snapshots.pop().close()
                    await planner.close()
