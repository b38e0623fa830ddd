"""Implements `snapshot`, `restore` and `fork` as operations: see `agentenv.vector.controller`."""

import pickle
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

from agentenv.errors import AgentEnvError, EnvError, UsageError
from agentenv.recovery.log import RestorePoint
from agentenv.recovery.messages import LifecycleOperation
from agentenv.scheduler import admission
from agentenv.scheduler.manager import GuestHandle, GuestManager, GuestSet
from agentenv.utils.interrupts import atomic_between_yields
from agentenv.vector import arguments
from agentenv.vector.controller import Operation, VectorController
from agentenv.vector.operations import RemoteCall

# None means that the guest died during the operation, which can then be retried.
_LifecycleResult = RestorePoint | AgentEnvError | None
_MAX_ATTEMPTS = 3


class GuestSnapshot(NamedTuple):
    guest_handle: GuestHandle
    restore_point: RestorePoint
    env_entries: list[dict[str, Any]]  # The host-side state of each env of the guest.


class Snapshot:
    """The state of one or more envs at one point in time, as returned by `snapshot()`.

    It can be passed to `restore()` any number of times, on the env that took it or on that env's
    forks. It is a context manager that calls `close()` on exit. To store state in a file, use
    `AgentVectorEnv.save`.
    """

    def __init__(self, manager: GuestManager, guest_snapshots: list[GuestSnapshot]) -> None:
        self._manager = manager
        self._guest_snapshots = guest_snapshots

    def _get_guest_snapshots(self, controller: VectorController) -> list[GuestSnapshot]:
        """Return the contents, after checking that `controller` can restore them."""
        if not self._guest_snapshots:
            raise UsageError("the snapshot is closed")
        if controller.manager is not self._manager:
            raise UsageError("a snapshot belongs to the env that took it, and to that env's forks")
        return self._guest_snapshots

    def close(self) -> None:
        """Release the snapshot. Idempotent.

        Its storage is freed as soon as no env's recovery depends on it.
        """
        self._guest_snapshots = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _get_guest_handles(controller: VectorController, env_ids: Sequence[int]) -> list[GuestHandle]:
    """Return the guests of `env_ids` in order. `env_ids` must include every env of each guest."""
    controller.check_no_pending_results(env_ids)
    handle_per_env = (controller.router.guest_handle_by_env[env_id] for env_id in env_ids)
    handles = list({id(handle): handle for handle in handle_per_env}.values())
    if [env_id for handle in handles for env_id in handle.connection.env_ids] != list(env_ids):
        raise UsageError(
            "envs that share a guest (envs_per_sandbox) are copied only together, "
            "so env_ids must list all of them in order"
        )
    return handles


def run_lifecycle_operations(
    controller: VectorController,
    requests: list[tuple[GuestHandle, LifecycleOperation]],
    on_result: Callable[[int, _LifecycleResult], None] = lambda index, result: None,
) -> Operation[list[RestorePoint]]:
    """Run each operation on its guest, and return the restore points in the order of `requests`.

    An operation is retried if its guest dies. `on_result` is called after each attempt, with the
    index of the request.
    """
    results: dict[int, _LifecycleResult] = {}
    connections = [handle.connection for handle, _ in requests]

    def store_result(index: int, result: _LifecycleResult) -> None:
        results[index] = result
        on_result(index, result)

    def wake_and_check_idle() -> bool:
        for connection in connections:
            controller.multiplexer.wake(connection)
        return all(connection.is_idle() for connection in connections)

    for _ in range(_MAX_ATTEMPTS):
        yield wake_and_check_idle
        for index, connection in enumerate(connections):
            if connection.failure:
                results[index] = EnvError(f"env {connection.env_ids.start}: {connection.failure}")
            elif results.get(index) is None:
                results.pop(index, None)
                _, operation = requests[index]
                on_done = partial(store_result, index)
                controller.multiplexer.run_operation(connection, operation, on_done)
        yield lambda: len(results) == len(requests)
        if None not in results.values():
            break
    restore_points = []
    for _, result in sorted(results.items()):
        if not isinstance(result, RestorePoint):
            raise result or EnvError(
                f"a guest died {_MAX_ATTEMPTS} times during a snapshot or a restore"
            )
        restore_points.append(result)
    return restore_points


@atomic_between_yields
def take_snapshot(
    controller: VectorController,
    env_ids: Sequence[int],
    include_processes: bool,
    must_verify: bool = True,
) -> Operation[Snapshot]:
    """With `must_verify`, a task env that only a replay can restore is replayed once now."""
    handles = _get_guest_handles(controller, env_ids)
    if not isinstance(include_processes, bool):
        raise UsageError(f"include_processes must be True or False, got {include_processes!r:.100}")
    if not (include_processes or all(handle.group.profile.runs_containers for handle in handles)):
        raise UsageError("include_processes=False applies only to task envs")
    operation = LifecycleOperation(
        is_snapshot=True, include_processes=include_processes, must_verify=must_verify
    )
    requests = [(handle, operation) for handle in handles]
    restore_points = yield from run_lifecycle_operations(controller, requests)
    guest_snapshots = []
    for handle, restore_point in zip(handles, restore_points, strict=True):
        env_entries = [controller.export_entry(env_id) for env_id in handle.connection.env_ids]
        guest_snapshots.append(GuestSnapshot(handle, restore_point, env_entries))
    return Snapshot(controller.manager, guest_snapshots)


@atomic_between_yields
def restore_snapshot(
    controller: VectorController, snapshot: Snapshot, env_ids: Sequence[int]
) -> Operation[None]:
    """Restore `snapshot` into `env_ids`. A snapshot of fewer envs is repeated, as in a fork."""
    sources = snapshot._get_guest_snapshots(controller)
    handles = _get_guest_handles(controller, env_ids)
    if len(handles) % len(sources):
        raise UsageError(
            f"cannot restore a snapshot of {len(sources)} guests into {len(handles)} guests: "
            f"env_ids must select a multiple of {len(sources)}"
        )
    pairs = list(zip(handles, sources * (len(handles) // len(sources)), strict=True))
    for handle, source in pairs:
        spec, source_spec = handle.supervisor.spec, source.guest_handle.supervisor.spec
        if (
            spec.pickled_factories != source_spec.pickled_factories
            or spec.template != source_spec.template
        ):
            raise UsageError(
                f"env {handle.connection.env_ids.start} has a different factory or template than "
                "the env in the snapshot"
            )

    # This is a callback so that the host's state follows the guest's, even after a cancellation.
    def restore_host_state(index: int, result: _LifecycleResult) -> None:
        if isinstance(result, RestorePoint):
            handle, source = pairs[index]
            for env_id, entry in zip(handle.connection.env_ids, source.env_entries, strict=True):
                controller.restore_entry(env_id, entry)
            # A task may have been disabled after the snapshot was taken.
            controller.dispatcher.send_disabled_tasks(handle.connection.env_ids)

    requests = [
        (handle, LifecycleOperation(restore_point=source.restore_point)) for handle, source in pairs
    ]
    yield from run_lifecycle_operations(controller, requests, restore_host_state)


class _PendingFork:
    """Starts and stops the guests of a fork. Its methods run in the manager's thread."""

    def __init__(self, manager: GuestManager, sources: list[GuestSnapshot]) -> None:
        self.guest_set_future: Future[GuestSet] = Future()
        self._manager = manager
        self._parents = [(source.guest_handle, source.restore_point) for source in sources]
        self._guest_set: GuestSet | None = None

    async def start_guests(self) -> None:
        parents, self._parents = self._parents, []
        if not parents:
            return  # `stop_guests` ran first.
        self._guest_set = self._manager.create_fork(parents)
        try:
            await self._manager.start_fork(self._guest_set)
        except AgentEnvError as error:
            self.guest_set_future.set_exception(error)
        else:
            self.guest_set_future.set_result(self._guest_set)

    async def stop_guests(self) -> None:
        self._parents = []
        if self._guest_set:
            await self._manager.close_guest_set(self._guest_set)


@atomic_between_yields
def fork_guests(
    controller: VectorController, env_ids: Sequence[int], copy_count: int, include_processes: bool
) -> Operation[VectorController]:
    """Start copies of `env_ids`, and return a controller whose envs are `env_ids * copy_count`."""
    if isinstance(copy_count, bool) or not hasattr(copy_count, "__index__") or copy_count < 1:
        raise UsageError(f"count must be an integer of at least 1, got {copy_count!r}")
    manager = controller.manager
    groups = [
        replace(handle.group, count=len(handle.env_indices) * copy_count)
        for handle in _get_guest_handles(controller, env_ids)
    ]
    admission.check_before_start(groups, manager.provider.get_capacity())
    admission.raise_open_file_limit(groups)
    with (
        yield from take_snapshot(controller, env_ids, include_processes, must_verify=False)
    ) as snapshot:
        sources = snapshot._get_guest_snapshots(controller) * copy_count
    fork = _PendingFork(manager, sources)
    try:
        manager.run_soon(fork.start_guests)
        guest_set = yield from controller.wait_for_future(fork.guest_set_future)
        new_controller = VectorController(manager, guest_set, env_metadata=controller.env_metadata)
        env_entries = (entry for source in sources for entry in source.env_entries)
        for env_id, entry in enumerate(env_entries):
            new_controller.restore_entry(env_id, entry)
    except BaseException:
        manager.run_soon(fork.stop_guests)
        raise
    # An interrupt may drop the controller before a driver owns it.
    weakref.finalize(new_controller, manager.run_soon, fork.stop_guests).atexit = False
    return new_controller


def reseed_envs(controller: VectorController, seed: Any) -> Operation[None]:
    """Reseed the random number generators of each env whose seed is not None, without a reset."""
    seeds = arguments.expand_seeds(seed, controller.env_count)
    env_ids = [env_id for env_id in controller.all_env_ids if seeds[env_id] is not None]

    def build_payload(guest_env_ids: list[int]) -> bytes:
        return pickle.dumps([seeds[env_id] for env_id in guest_env_ids])

    call = RemoteCall(controller.dispatcher, env_ids, ("reseed",), build_payload, "seed")
    yield from call.wait_for_values()
    for env_id in env_ids:
        controller.states.record_seed(env_id, seeds[env_id])
