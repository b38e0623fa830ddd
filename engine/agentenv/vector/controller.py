"""Implements a vector env's reset and step once, for both the blocking and the async interface.

An operation is a generator. Whenever it must wait, it yields a condition, and its driver polls the
multiplexer until the condition is true.

If the caller is cancelled or interrupted, the driver closes the generator, and the operation
releases its resources in `finally`, without waiting. A task env's guest is told to stop a reset or
step. Other requests that were already sent still run:

    cancelled operation    state afterwards
    reset, step            only a reset can follow, and it discards the results
    recv                   unchanged: the next `recv` returns the results
    call, snapshot, save   unchanged: the result is discarded, and no file is written
    set_attr, restore      each guest that was sent the request applies it, as does the host
    fork                   the new guests are stopped

An exception from a signal handler can also arrive between two waits. The operations in
`agentenv.vector.snapshots` are atomic there. After any other, only a reset may be able to follow.
"""

import os
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from agentenv.errors import ScenarioError, UsageError
from agentenv.scheduler import admission
from agentenv.scheduler.connection import GuestConnection
from agentenv.scheduler.fault_injection import FaultInjector
from agentenv.scheduler.manager import GuestHandle, GuestManager, GuestSet
from agentenv.vector import arguments
from agentenv.vector.arguments import EncodedActions, ObjectActions, encode_action_batch
from agentenv.vector.dispatcher import Dispatcher
from agentenv.vector.env_metadata import EnvMetadata, get_common_metadata
from agentenv.vector.env_state import EnvStatus, get_guest_state
from agentenv.vector.episode_recorder import EpisodeRecorder
from agentenv.vector.results import ResultTable, StepBatch
from agentenv.vector.routing import RequestRouter
from agentenv.vector.task_actions import encode_task_actions
from agentenv.vector.task_arguments import ResetRequest, TaskArgumentChecker
from agentenv_guest.protocol.rows import ObservationLayout

T = TypeVar("T")
Operation = Generator[Callable[[], bool], None, T]

_AUTORESET_MODES = {
    "next-step": AutoresetMode.NEXT_STEP,
    "same-step": AutoresetMode.SAME_STEP,
    "disabled": AutoresetMode.DISABLED,
}


class ResetNeededError(UsageError, ResetNeeded):
    """An env was used in a state that only allows `reset`."""


class EnvClosedError(UsageError, ClosedEnvironmentError):
    """An env was used after `close`."""


class VectorController:
    """Owns the host-side state of one vector env, and provides the operations on it.

    It controls the guests in `guest_handles`, which default to all guests of `guest_set`.
    """

    def __init__(
        self,
        manager: GuestManager,
        guest_set: GuestSet,
        guest_handles: Sequence[GuestHandle] = (),
        env_metadata: EnvMetadata | None = None,
    ) -> None:
        self.manager = manager
        self.guest_set = guest_set
        self.guest_handles = guest_handles = guest_handles or guest_set.guest_handles
        self.multiplexer = guest_set.multiplexer
        self._monitor = manager.monitor

        guest_options = [handle.group.options for handle in guest_handles]
        mode_names = {options.autoreset_mode for options in guest_options}
        if len(mode_names) > 1:
            raise ScenarioError(
                "the envs of a vector env must have the same autoreset_mode, "
                f"got {sorted(mode_names)}."
            )
        self.autoreset_mode = _AUTORESET_MODES[mode_names.pop()]
        self._is_autoreset_disabled = self.autoreset_mode is AutoresetMode.DISABLED
        self._copy_observations = any(options.copy_observations for options in guest_options)

        self.env_metadata = env_metadata or get_common_metadata(guest_handles)
        self.router = RequestRouter(self.multiplexer, guest_handles)
        self.all_env_ids = self.router.all_env_ids
        self.env_count = len(self.all_env_ids)

        row_size = ObservationLayout(self.env_metadata.observation_space).row_size
        max_envs_per_guest = max(len(handle.env_indices) for handle in guest_handles)
        admission.check_observation_memory(row_size, self.env_count, max_envs_per_guest)
        self.results = ResultTable(self.env_metadata.observation_space, self.env_count)
        self.dispatcher = Dispatcher(self.router, self.results)
        self.states = self.dispatcher.states
        has_task_envs = any(handle.group.profile.has_named_tasks for handle in guest_handles)
        self.task_arguments = TaskArgumentChecker(self.router) if has_task_envs else None
        self.episode_recorder = (
            EpisodeRecorder(self._monitor, guest_handles, self.results, self.states)
            if self._monitor.is_counting
            else None
        )
        self._batched_action_space = batch_space(self.env_metadata.action_space, 1)

        # Non-empty only while the current operation needs a reply from every guest.
        self.awaited_connections: list[GuestConnection] = []
        # The futures that operations are waiting for. An idle multiplexer is then not a deadlock.
        self.pending_future_count = 0
        self._cancelled_env_ids: set[int] = set()  # Not reset since `cancel_requests`.

        for index, (connection, env_ids) in enumerate(self.router.guests):
            chaos = guest_options[index].chaos
            fault_injector = FaultInjector(chaos, guest_handles[index]) if chaos else None
            connection.bind(env_ids, self.dispatcher, fault_injector)

    @property
    def ready_count(self) -> int:
        return len(self.states.ready)

    def check_owner_process(self) -> None:
        if (owner_pid := self.manager.owner_pid) != os.getpid():
            raise UsageError(
                f"the env belongs to process {owner_pid}, so its forked child {os.getpid()} "
                "cannot use it. Create a new env in the child."
            )

    def get_status(self, env_id: int) -> EnvStatus:
        self.check_owner_process()
        handle = self.router.guest_handle_by_env[env_id]
        return EnvStatus.from_guest(handle, get_guest_state(handle), self.states.records[env_id])

    def get_statuses(self) -> list[EnvStatus]:
        self.check_owner_process()
        statuses: list[EnvStatus] = []
        for handle in self.guest_handles:
            state = get_guest_state(handle)
            records = (self.states.records[env_id] for env_id in handle.connection.env_ids)
            statuses += (EnvStatus.from_guest(handle, state, record) for record in records)
        return statuses

    def log_values(self, values: dict[str, Any]) -> None:
        self.check_owner_process()
        if (recorder := self._monitor.recorder) is None:
            raise UsageError("log() writes to the run directory, so give the env a run_dir")
        record = {"time": time.time(), "steps": self._monitor.step_count}
        recorder.values.append(record | {"values": arguments.convert_logged_values(values)})

    def is_idle(self) -> bool:
        return all(handle.connection.is_idle() for handle in self.guest_handles)

    def wait_for_future(self, future: Future[T]) -> Operation[T]:
        """Wait for a result from another thread or task. `self` must be the driver's controller."""
        # `future.done` takes a lock, which an interrupt could leave locked.
        completions: list[None] = []

        def wake_driver(_: Future[T]) -> None:
            completions.append(None)
            self.multiplexer.callback_queue.notify()

        future.add_done_callback(wake_driver)
        self.pending_future_count += 1
        try:
            yield lambda: bool(completions)
        finally:
            self.pending_future_count -= 1
        return future.result()

    # Snapshots and saves.

    def check_no_pending_results(self, env_ids: Sequence[int]) -> None:
        if self.states.is_interrupted:
            raise ResetNeededError("the previous call was interrupted, so call reset()")
        if (in_flight := self.states.in_flight) and not in_flight.isdisjoint(env_ids):
            env_id = min(in_flight & set(env_ids))
            raise UsageError(f"env {env_id} has a result that recv() has not yet returned")

    def check_can_save(self) -> None:
        """Raise if an independent call is in flight. A save can store results pending `recv`."""
        self.check_no_pending_results(list(self.states.independent))

    def export_entry(self, env_id: int) -> dict[str, Any]:
        """Return all host-side state of one env as plain data."""
        entry = self.states.export_entry(env_id) | self.results.export_entry(env_id)
        if self.episode_recorder:
            entry["episode"] = self.episode_recorder.export_entry(env_id)
        return entry

    def restore_entry(self, env_id: int, entry: dict[str, Any]) -> None:
        self.states.restore_entry(env_id, entry)
        self.dispatcher.fault_streaks.pop(env_id, None)
        self._cancelled_env_ids.discard(env_id)
        self.results.restore_entry(env_id, entry)
        if self.episode_recorder:
            self.episode_recorder.restore_entry(env_id, entry.get("episode"))

    def list_unread_env_ids(self) -> list[int]:
        """Return the envs that have a result which `recv` has not returned."""
        return [env_id for env_id in self.states.ready if env_id not in self.states.errors]

    def restore_unread(self, env_ids: list[int]) -> None:
        self.states.restore_unread(env_ids)

    # Resets and steps.

    def _are_all_ready(self) -> bool:
        return len(self.states.ready) == self.env_count

    def cancel_requests(self, env_ids: Iterable[int]) -> None:
        """Stop the resets and steps of the task envs in `env_ids`, whose results are discarded."""
        # The garbage collector may close an operation after `close`, or in a forked child.
        if self.guest_set.is_closing or self.manager.owner_pid != os.getpid():
            return
        with self.multiplexer.lock:
            for env_id in env_ids:
                handle = self.router.guest_handle_by_env[env_id]
                if handle.group.profile.runs_containers:
                    self._cancelled_env_ids.add(env_id)
                    self.router.cancel_requests(handle.connection)

    def discard_unread_results(self) -> Operation[None]:
        """Cancel the requests that are in flight, wait for them, and discard their results."""
        if self.states.in_flight or self.states.is_interrupted:
            # After an interrupt, the envs that were sent a request are not known.
            self.cancel_requests(
                self.all_env_ids if self.states.is_interrupted else self.states.in_flight
            )
            yield self.is_idle
            self.states.require_reset(self._cancelled_env_ids)
            self.results.infos.clear()
            self.multiplexer.is_lockstep = False
            self.states.discard_results()

    def _end_lockstep_call(self) -> None:
        self.multiplexer.is_lockstep = False
        if error := self.states.end_lockstep_call():
            self.results.infos.clear()
            if self.episode_recorder:
                self.episode_recorder.discard_open_episodes()
            raise error

    def send_reset(self, env_ids: Sequence[int], seeds: Sequence[int | None], options: Any) -> None:
        """Send a reset. The envs count as interrupted until the caller records it as in flight."""
        if self.task_arguments:
            requests = self.task_arguments.split_reset(env_ids, seeds, options)
        else:
            requests = [ResetRequest(env_ids, seeds, options)]
        payloads = [arguments.pickle_argument(request.options, "options") for request in requests]
        self.states.mark_interrupted()
        for env_id in self.results.infos.keys() & env_ids:  # Left by an interrupted call.
            del self.results.infos[env_id]
        self._cancelled_env_ids.difference_update(env_ids)
        for request, pickled_options in zip(requests, payloads, strict=True):
            self.dispatcher.reset(request.env_ids, request.seeds, pickled_options)
        if self.episode_recorder:
            self.episode_recorder.record_reset(env_ids)

    def _check_can_step(self, env_ids: Sequence[int]) -> None:
        if self.states.is_interrupted or self.states.in_flight:
            self.check_no_pending_results(env_ids)
        if self.states.needs_reset and (blocked_ids := self.states.needs_reset & set(env_ids)):
            raise ResetNeededError(f"env {min(blocked_ids)} must be reset before it can step")
        if self._is_autoreset_disabled:
            done_ids = set(np.flatnonzero(self.results.done_flags).tolist())
            for env_id in done_ids.intersection(env_ids):
                raise ResetNeededError(
                    f"env {env_id} has ended its episode and autoreset_mode is 'disabled', "
                    "so call reset()"
                )

    def _encode_task_actions(
        self, env_ids: Sequence[int], actions: EncodedActions
    ) -> ObjectActions:
        assert self.task_arguments and isinstance(actions, ObjectActions)  # Their space is text.
        items = actions.items
        if self.autoreset_mode is AutoresetMode.NEXT_STEP:  # An autoreset ignores its action.
            is_done = self.results.done_flags.item
            items = [
                "" if is_done(env_id) else item for env_id, item in zip(env_ids, items, strict=True)
            ]
        return encode_task_actions(self.task_arguments, self.states, env_ids, items)

    def _parse_reset_arguments(self, seed: Any, options: Any) -> tuple[Sequence[int], Any, Any]:
        """Return the ids of the envs to reset, their seeds, and the options to send."""
        seeds = arguments.expand_seeds(seed, self.env_count)
        env_ids, options = arguments.split_reset_options(options, self.env_count)
        if len(env_ids) == self.env_count:
            return self.all_env_ids, seeds, options
        return env_ids, [seeds[env_id] for env_id in env_ids], options

    def reset(self, seed: Any, options: Any) -> Operation[tuple[Any, dict[str, Any]]]:
        env_ids, seeds, options = self._parse_reset_arguments(seed, options)
        if env_ids is self.all_env_ids:
            yield from self.discard_unread_results()
        elif (
            self.states.in_flight
            or self.states.is_interrupted
            or self.states.needs_reset - set(env_ids)
        ):
            raise UsageError(
                "reset() with a reset_mask returns every env's observation, so the envs outside "
                "the mask must have been reset, and no result may be pending"
            )
        self.multiplexer.is_lockstep = True
        self.send_reset(env_ids, seeds, options)
        try:
            yield lambda: len(self.states.ready) == len(env_ids)
        except GeneratorExit:
            self.cancel_requests(env_ids)
            raise
        self._end_lockstep_call()
        if self.episode_recorder:
            self.episode_recorder.record_results(np.asarray(env_ids))
        observations, *_, infos = self.results.take_all(self._copy_observations)
        return observations, infos

    def step(self, actions: Any) -> Operation[StepBatch]:
        self._check_can_step(self.all_env_ids)
        encoded_actions = encode_action_batch(
            actions, self.env_count, self.env_metadata.action_space, self._batched_action_space
        )
        if self.task_arguments:
            encoded_actions = self._encode_task_actions(self.all_env_ids, encoded_actions)
        self.states.begin_lockstep_call()
        self.multiplexer.is_lockstep = True
        start_time = time.perf_counter()
        self.dispatcher.step(self.all_env_ids, encoded_actions, self.autoreset_mode)
        self.awaited_connections = self.router.send_order.copy()
        try:
            yield self._are_all_ready
        except GeneratorExit:
            self.cancel_requests(self.all_env_ids)
            raise
        finally:
            self.awaited_connections.clear()
        self._end_lockstep_call()
        try:
            self._monitor.step_count += self.env_count
            if self.episode_recorder:
                self.episode_recorder.record_lockstep_batch(time.perf_counter() - start_time)
            return self.results.take_all(self._copy_observations)
        except BaseException:  # The results are lost, so the trainer must not step on.
            self.states.mark_interrupted()
            raise

    def async_reset(self, seed: Any, options: Any) -> Operation[None]:
        env_ids, seeds, options = self._parse_reset_arguments(seed, options)
        if env_ids is self.all_env_ids or self.states.is_interrupted:
            yield from self.discard_unread_results()
        self.check_no_pending_results(env_ids)
        self.send_reset(env_ids, seeds, options)
        self.states.mark_in_flight(env_ids)

    def send(self, actions: Any, env_ids: Any) -> None:
        if env_ids is None:
            env_ids = self.all_env_ids
        else:
            env_ids = arguments.validate_env_ids(env_ids, self.env_count)
        self._check_can_step(env_ids)
        if env_ids:
            encoded_actions = encode_action_batch(
                actions, len(env_ids), self.env_metadata.action_space, self._batched_action_space
            )
            if self.task_arguments:
                encoded_actions = self._encode_task_actions(env_ids, encoded_actions)
            self.states.mark_interrupted()  # `mark_in_flight` clears this once all are sent.
            with self.multiplexer.lock:
                self.dispatcher.step(env_ids, encoded_actions, self.autoreset_mode)
            self._monitor.step_count += len(env_ids)
            if self.episode_recorder:
                self.episode_recorder.record_send(
                    slice(None) if env_ids is self.all_env_ids else env_ids
                )
            self.states.mark_in_flight(env_ids)

    def recv(self, batch_size: int | None) -> Operation[StepBatch]:
        if batch_size is not None and not (hasattr(batch_size, "__index__") and batch_size >= 1):
            raise UsageError(f"batch_size must be an integer of at least 1, got {batch_size!r}")
        if self.states.is_interrupted or self.states.independent:
            raise ResetNeededError("an earlier call was interrupted, so call reset()")
        if not self.states.in_flight:
            raise UsageError(
                f"none of envs 0 to {self.env_count - 1} has a result pending: "
                "call async_reset() or send() first"
            )
        result_count = min(batch_size or self.env_count, len(self.states.in_flight))
        self.awaited_connections = (
            self.router.send_order.copy() if result_count == self.env_count else []
        )
        ready, errors = self.states.ready, self.states.errors
        try:
            yield lambda: len(ready) >= result_count or bool(errors)
        finally:
            self.awaited_connections.clear()
        if errors:
            raise self.states.take_failed()
        try:
            env_ids = self.states.take_ready(result_count)
            id_array = np.array(env_ids, np.int64)
            if self.episode_recorder:
                self.episode_recorder.record_results(id_array)
            batch = self.results.take_batch(env_ids, id_array)
            batch[-1].update(env_id=id_array, _env_id=np.ones(result_count, np.bool_))
            return batch
        except BaseException:  # The results are lost, so `recv` must not continue without them.
            self.states.mark_interrupted()
            raise
