"""Sends reset and step requests, and converts each reply or fault into a result.

The dispatcher never blocks. The code that polls the multiplexer finds the ids of finished envs in
`states.ready`, and their data in `results`. docs/recovery.md specifies the result of each fault.
"""

import logging
import pickle
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from gymnasium.vector import AutoresetMode

from agentenv.backends.channel import GuestException
from agentenv.errors import EnvError
from agentenv.faults import DeclaredFault, Fault, FaultKind
from agentenv.scheduler.connection import RequestBatch
from agentenv.vector.arguments import EncodedActions, ObjectActions, RawActions
from agentenv.vector.env_state import EnvStateTable, ResetSeed
from agentenv.vector.fault_streaks import FaultStreaks, ResetFaultStreaks, is_caused_by_env
from agentenv.vector.replies import ReplyFastPath, ReplyFields, parse_reply_fields
from agentenv.vector.results import ResultTable
from agentenv.vector.routing import RequestRouter
from agentenv_guest.protocol.frames import OUTCOME, ProtocolError, RawBytes, ReplyField
from agentenv_guest.protocol.packed_info import PackedInfo

logger = logging.getLogger("agentenv")

# A global lookup is faster than an enum attribute lookup.
_ERROR, _INFO, _FINAL = ReplyField.ERROR, ReplyField.INFO, ReplyField.FINAL
_NO_OPTIONS = pickle.dumps(None)
_TRUNCATED_OUTCOME = OUTCOME.pack(0.0, False, True)
_MAX_TRACKED_TASKS = 1 << 16


def _ignore_result(*arguments: object) -> None:
    """Ignore the result of a preparatory request. If it failed, the next request fails too."""


class TaskFaultCounter:
    """Counts each task's consecutive faults, so that a broken task is disabled or raises."""

    def __init__(self) -> None:
        self.consecutive_faults: Counter[tuple[str, str]] = Counter()  # By group id and task name.
        self.disabled_tasks: dict[str, list[str]] = {}  # By group id.

    def count_fault(self, group_id: str, fault: Fault) -> tuple[str, int] | None:
        """Return the task's name, and its number of faults since it last completed an episode.

        Return None if the fault is not attributed to a task, or too many tasks are tracked.
        """
        if fault.task is None or len(self.consecutive_faults) >= _MAX_TRACKED_TASKS:
            return None
        self.consecutive_faults[group_id, fault.task] += 1
        return fault.task, self.consecutive_faults[group_id, fault.task]

    def record_result(self, group_id: str, info: Any) -> None:
        """Clear a task's fault count if `info` is that of a graded episode."""
        if isinstance(info, dict):
            info = info.get("final_info", info)
        if isinstance(info, dict) and "success" in info and isinstance(info.get("task"), str):
            self.consecutive_faults.pop((group_id, info["task"]), None)

    def disable_task(self, group_id: str, task_name: str, reason: str) -> None:
        task_names = self.disabled_tasks.setdefault(group_id, [])
        if task_name not in task_names:
            task_names.append(task_name)
            logger.error("task %r is set aside after repeated faults: %s", task_name, reason)


class Dispatcher:
    def __init__(self, router: RequestRouter, results: ResultTable) -> None:
        self.router = router
        self.results = results
        self.states = EnvStateTable(router)
        self.fault_streaks = FaultStreaks()
        self._reset_streaks = ResetFaultStreaks()
        self._unreported_faults: dict[int, Fault] = {}  # Losses that no result has shown yet.
        self._task_faults = TaskFaultCounter()
        self._fast_path = ReplyFastPath(results, self.states.mark_ready)
        self._step_callbacks = {
            mode: (
                partial(self._on_step_reply, mode),
                partial(self._on_step_lost, mode),
                mode.value,
            )
            for mode in AutoresetMode
        }

    # Requests.

    def reset(self, env_ids: Sequence[int], seeds: Sequence[int | None], options: bytes) -> None:
        self.fault_streaks.record_resets(env_ids)
        self._reset_streaks.record_episode_ends(env_ids)
        self._start_reset(env_ids, seeds, options, attempt=1)

    def step(self, env_ids: Sequence[int], actions: EncodedActions, mode: AutoresetMode) -> None:
        on_reply, on_loss, mode_name = self._step_callbacks[mode]
        batch = RequestBatch(on_reply, on_loss)
        batch.is_step = True
        if not (self.states.consecutive_faults or self.results.layout.variable_leaves):
            batch.fast_path = self._fast_path.create_handler(batch.id)
        if streaks := self.fault_streaks:
            is_full_batch = env_ids is self.router.all_env_ids
            streak_ids = list(streaks) if is_full_batch else streaks.keys() & env_ids
            streaks.record_steps(streak_ids, self.results.done_flags, self.states.rebuilt)
        if reset_streaks := self._reset_streaks:
            done_ids = filter(self.results.done_flags.item, reset_streaks.keys() & env_ids)
            reset_streaks.record_episode_ends(done_ids)
        request: tuple[Any, ...] = ("step", mode_name, actions.format)
        if type(actions) is ObjectActions and actions.extra_seconds:
            request += (actions.extra_seconds,)  # For the timeout of a replay.
            batch.timeout = self.router.max_step_timeout + actions.extra_seconds
        if self.states.rebuilt:
            self._step_with_rebuilt_envs(batch, env_ids, request, actions, mode)
        elif env_ids is self.router.all_env_ids and type(actions) is RawActions:
            self.router.send_rows(batch, request, actions.data, actions.row_size)
        else:
            self.router.send(batch, env_ids, request, actions.build_payload)

    def _step_with_rebuilt_envs(
        self,
        batch: RequestBatch,
        env_ids: Sequence[int],
        request: Any,
        actions: EncodedActions,
        mode: AutoresetMode,
    ) -> None:
        """Step the intact envs. A rebuilt env reports its fault, or resets if it already has."""
        rows = [row for row, env_id in enumerate(env_ids) if env_id not in self.states.rebuilt]
        rebuilt_ids = [env_id for env_id in env_ids if env_id in self.states.rebuilt]
        self.router.send(
            batch,
            [env_ids[row] for row in rows],
            request,
            lambda indices: actions.build_payload([rows[index] for index in indices]),
        )
        for env_id in rebuilt_ids:
            if env_id in self.states.undeclared_faults:
                self._handle_step_fault(env_id, mode, self.states.undeclared_faults[env_id])
            else:
                self._start_reset([env_id], [None], _NO_OPTIONS, attempt=1)

    def awaits_reset_after_fault(self, env_id: int) -> bool:
        return env_id in self.states.rebuilt and env_id not in self.states.undeclared_faults

    def construct_rebuilt_envs(self, env_ids: Sequence[int], start_episode: bool = False) -> None:
        """Construct a new instance of each rebuilt env, and reapply its values from `set_attr`.

        With `start_episode`, also reset the new instance if the env has been reset before.
        """
        rebuilt_ids = [env_id for env_id in env_ids if env_id in self.states.rebuilt]
        if not rebuilt_ids:
            return
        timeout = self.router.guest_handle_by_env[rebuilt_ids[0]].group.options.start_timeout
        attributes = [self.states.records[env_id].attributes for env_id in rebuilt_ids]
        self._send_attributes(rebuilt_ids, attributes, timeout)
        if start_episode:
            reset_ids = [env_id for env_id in rebuilt_ids if env_id not in self.states.never_reset]
            batch = RequestBatch(_ignore_result, _ignore_result)
            seeds = [self.states.assign_reset_seed(env_id, None) for env_id in reset_ids]
            self._send_reset(batch, reset_ids, seeds, _NO_OPTIONS)

    def send_disabled_tasks(self, env_ids: Sequence[int]) -> None:
        """Send each env the names of its group's disabled tasks, as its `set_aside` attribute."""
        handles = self.router.guest_handle_by_env
        for group_id, task_names in self._task_faults.disabled_tasks.items():
            attributes = {"set_aside": pickle.dumps(task_names)}
            group_env_ids = [env_id for env_id in env_ids if handles[env_id].group.id == group_id]
            for env_id in group_env_ids:
                self.states.record_attributes(env_id, attributes)
            self._send_attributes(group_env_ids, [attributes] * len(group_env_ids))

    def _send_attributes(
        self, env_ids: list[int], attributes: list[dict[str, bytes]], timeout: float = 0.0
    ) -> None:
        def build_payload(indices: Sequence[int]) -> bytes:
            return pickle.dumps([attributes[index] for index in indices])

        batch = RequestBatch(_ignore_result, _ignore_result, timeout)
        self.router.send(batch, env_ids, ("set",), build_payload)

    def _send_reset(
        self, batch: RequestBatch, env_ids: Sequence[int], seeds: list[ResetSeed], options: bytes
    ) -> None:
        def build_payload(indices: Sequence[int]) -> bytes:
            arguments, entropies = zip(*(seeds[index] for index in indices), strict=True)
            return pickle.dumps((arguments, options, entropies if any(entropies) else ()))

        self.router.send(batch, env_ids, ("reset",), build_payload)

    def _start_reset(
        self,
        env_ids: Sequence[int],
        requested_seeds: Sequence[int | None],
        options: bytes,
        attempt: int,
    ) -> None:
        """Send a reset that is retried after a fault, for up to `max_restarts` attempts."""
        self.construct_rebuilt_envs(env_ids)
        seed_by_env = dict(zip(env_ids, requested_seeds, strict=True))
        retry = partial(self._retry_reset, seed_by_env, options, attempt)
        batch = RequestBatch(partial(self._on_reset_reply, retry), retry)
        seeds = [
            self.states.assign_reset_seed(env_id, seed) for env_id, seed in seed_by_env.items()
        ]
        self._send_reset(batch, env_ids, seeds, options)

    def _retry_reset(
        self,
        seed_by_env: dict[int, int | None],
        options: bytes,
        attempt: int,
        env_ids: Sequence[int],
        fault: Fault,
        traceback: str = "",
        task_was_disabled: bool = False,
    ) -> None:
        attempt = 0 if task_was_disabled else attempt
        if attempt < self.router.guest_handle_by_env[env_ids[0]].group.options.max_restarts:
            seeds = [seed_by_env[env_id] for env_id in env_ids]
            self._start_reset(env_ids, seeds, options, attempt + 1)
            return
        reason = f"failed to reset {attempt} times in a row: {fault}{traceback}"
        for env_id in env_ids:
            self._fail_request(env_id, reason, fault)

    # Replies.

    def _store_reply(self, env_ids: Sequence[int], message: bytes, raw: RawBytes) -> ReplyFields:
        """Validate the entire reply, then store the results of the envs that did not raise."""
        results, row_size = self.results, self.results.row_size
        fields = parse_reply_fields(message, env_ids)
        errors, infos, final_infos = fields[_ERROR], fields[_INFO], fields[_FINAL]
        # A reply may omit the rows only if every env raised, and none has a final step.
        if len(raw) != len(env_ids) * row_size and (
            raw or final_infos or len(errors) < len(env_ids)
        ):
            raise ProtocolError(
                f"expected {len(env_ids) * row_size} bytes of results, got {len(raw)}"
            )
        if results.layout.variable_leaves:
            for env_id in env_ids:
                if env_id not in errors:
                    results.check_variable_leaves(fields[ReplyField.VARIABLE_LEAVES].get(env_id))

        if errors or results.layout.variable_leaves or type(env_ids) is not range:
            for index, env_id in enumerate(env_ids):
                row = raw[index * row_size : (index + 1) * row_size]
                if env_id not in errors:
                    results.write_row(env_id, row)
                    if results.layout.variable_leaves:
                        results.variable_leaves[env_id] = fields[ReplyField.VARIABLE_LEAVES][env_id]
                        seconds = fields[ReplyField.ELAPSED_SECONDS].get(env_id, 0.0)
                        self.states.record_elapsed_seconds(env_id, seconds)
                    continue
                infos.pop(env_id, None)
                if env_id in final_infos:  # The step ended the episode, and the autoreset raised.
                    outcome = bytes(row[: OUTCOME.size])
                    self.states.defer_final_step(env_id, outcome, final_infos[env_id])
        else:
            results.write_row(env_ids[0], raw)  # The rows are contiguous, so one copy suffices.
        results.infos.update(infos)
        for env_id, final_info in final_infos.items():
            if env_id not in errors:
                results.add_to_info(env_id, final_info)
        return fields

    def _on_step_reply(
        self, mode: AutoresetMode, env_ids: Sequence[int], message: bytes, raw: RawBytes
    ) -> None:
        fields = self._store_reply(env_ids, message, raw)
        errors = fields[_ERROR]
        if len(env_ids) == 1 and isinstance(info := fields[_INFO].get(env_ids[0]), PackedInfo):
            self._fast_path.learn_layout(info)
        if not (errors or self.states.consecutive_faults or self._task_faults.consecutive_faults):
            self.states.mark_all_ready(env_ids)
            return
        for env_id in env_ids:
            if env_id in errors and env_id in self.states.undeclared_faults:
                # The instance was lost before this step, and that loss is the real cause.
                self._handle_step_fault(env_id, mode, self.states.undeclared_faults[env_id])
            elif env_id in errors:
                fault = self._record_exception(env_id, errors[env_id])
                self._count_task_fault(env_id, fault)
                self._handle_step_fault(env_id, mode, fault, str(errors[env_id]))
            else:
                group = self.router.guest_handle_by_env[env_id].group
                self._task_faults.record_result(group.id, self.results.infos.get(env_id))
                self.states.clear_fault_count(env_id)
                self.states.mark_ready(env_id)

    def _on_reset_reply(
        self, retry: Any, env_ids: Sequence[int], message: bytes, raw: RawBytes
    ) -> None:
        errors = self._store_reply(env_ids, message, raw)[_ERROR]
        for env_id in env_ids:
            if env_id in errors and env_id in self.states.never_reset:
                self.states.discard_initial_instance(env_id)
                error = errors[env_id]
                reason = f"raised in its first reset: {error.summary}{error}"
                self._fail_request(env_id, reason, error.fault)
            elif env_id in errors and errors[env_id].type_name == "TaskUnavailableError":
                # The host has already tried to build the task's image, so a retry cannot succeed.
                fault = self._record_exception(env_id, errors[env_id])
                self._fail_request(env_id, f"cannot be reset: {fault}{errors[env_id]}", fault)
            elif env_id in errors:
                is_retry = env_id in self.states.rebuilt
                fault = self._record_exception(env_id, errors[env_id])
                task_was_disabled = self._count_task_fault(env_id, fault)
                if is_retry or self._admit_reset_fault(env_id, fault, str(errors[env_id])):
                    retry([env_id], fault, str(errors[env_id]), task_was_disabled)
            else:
                self.states.complete_reset(env_id)
                if cause := self._unreported_faults.pop(env_id, None):
                    self.results.add_to_info(env_id, {"reset_fault": DeclaredFault(cause)})
                if env_id in self.states.final_steps:
                    outcome, info = self.states.take_final_step(env_id)
                    self.results.write_row(env_id, outcome)
                    self.results.add_to_info(env_id, info)
                self.states.mark_ready(env_id)

    # Faults.

    def get_digests(self, env_ids: range) -> list[int | None]:
        """Return the digest of each env's latest result, or None if its instance was lost."""
        digests = self.results.digests[env_ids.start : env_ids.stop].tolist()
        return [
            None if env_id in self.states.rebuilt else digests[env_id - env_ids.start]
            for env_id in env_ids
        ]

    def on_interrupt(self) -> None:
        self.states.mark_interrupted()

    def on_restart(self, env_ids: range, fault: Fault, output: str, lost_env_ids: set[int]) -> None:
        """Record the restart of a guest. `lost_env_ids` could not be recovered exactly."""
        states, cause = self.states, f"{fault}.{output}"
        metrics = self.router.guest_handle_by_env[env_ids.start].metrics
        metrics.record_restart(cause, len(lost_env_ids - states.rebuilt))
        for env_id in env_ids:
            states.record_restart(env_id, cause)
            if env_id in lost_env_ids and env_id not in states.rebuilt:
                states.record_instance_loss(env_id, undeclared_fault=fault)
                self._record_unreported_fault(env_id, fault)

    def _record_unreported_fault(self, env_id: int, fault: Fault) -> None:
        # A task env keeps no state from one episode to the next.
        if self.router.guest_handle_by_env[env_id].group.profile.runs_user_code:
            self._unreported_faults[env_id] = fault

    def _record_exception(self, env_id: int, error: GuestException) -> Fault:
        """Record that env code raised. The guest keeps running, but has discarded the instance."""
        logger.warning("env %d raised an exception, so its instance is replaced:%s", env_id, error)
        cause = f"{error.fault}{error}"
        self.states.record_restart(env_id, cause)
        self.states.record_instance_loss(env_id)
        self._record_unreported_fault(env_id, error.fault)
        self.router.guest_handle_by_env[env_id].metrics.record_restart(cause, lost_env_count=1)
        return error.fault

    def _count_task_fault(self, env_id: int, fault: Fault) -> bool:
        """Count `fault` against the task that caused it. Return whether the task was disabled."""
        group = self.router.guest_handle_by_env[env_id].group
        if not group.profile.has_named_tasks:
            return False
        if not (task_and_count := self._task_faults.count_fault(group.id, fault)):
            return False
        task_name, fault_count = task_and_count
        # A task's faults count towards the env's `max_restarts` only if it cannot be disabled.
        can_disable = group.task_count != 1 and group.can_disable_tasks
        self.states.set_next_fault_count(env_id, 0 if can_disable else fault_count)
        if not can_disable or fault_count < max(group.options.max_restarts, 1):
            return False
        self._task_faults.disable_task(group.id, task_name, fault.message)
        self.send_disabled_tasks(self.router.all_env_ids)
        return True

    def _on_step_lost(self, mode: AutoresetMode, env_ids: Sequence[int], fault: Fault) -> None:
        for env_id in env_ids:
            self._handle_step_fault(env_id, mode, fault)

    def _handle_step_fault(
        self, env_id: int, mode: AutoresetMode, fault: Fault, traceback: str = ""
    ) -> None:
        """Complete a failed step as a truncation, or as an error after `max_restarts` faults."""
        results = self.results
        self.states.declare_fault(env_id, fault)
        if env_id in self.states.final_steps or (
            mode is AutoresetMode.NEXT_STEP and results.done_flags[env_id]
        ):
            # The failed request was an autoreset, so there is no episode to truncate.
            if self._admit_reset_fault(env_id, fault, traceback):
                self._start_reset([env_id], [None], _NO_OPTIONS, attempt=1)
            return
        self._unreported_faults.pop(env_id, None)
        if reason := self._count_step_fault(env_id, fault):
            self._fail_request(env_id, f"{reason} (max_restarts): {fault}{traceback}", fault)
        elif mode is AutoresetMode.SAME_STEP:
            info = {
                "final_obs": results.get_observation(env_id),
                "final_info": {"fault": DeclaredFault(fault)},
                "fault": DeclaredFault(fault),
            }
            self.states.defer_final_step(env_id, _TRUNCATED_OUTCOME, info)
            self._start_reset([env_id], [None], _NO_OPTIONS, attempt=1)
        else:
            results.write_row(env_id, _TRUNCATED_OUTCOME)
            results.infos[env_id] = {"fault": DeclaredFault(fault)}
            self.states.mark_ready(env_id)

    def _admit_reset_fault(self, env_id: int, fault: Fault, traceback: str) -> bool:
        """Return whether to retry a reset in a new instance. Otherwise fail the request."""
        group = self.router.guest_handle_by_env[env_id].group
        if not (group.profile.runs_user_code and fault.kind is FaultKind.ENV_EXCEPTION):
            return True
        reset_count = self._reset_streaks.count_reset(env_id)
        if reset_count < max(group.options.max_restarts, 2):
            return True
        reason = f"raised in {reset_count} resets in a row (max_restarts): {fault}{traceback}"
        self._fail_request(env_id, reason, fault)
        return False

    def _count_step_fault(self, env_id: int, fault: Fault) -> str | None:
        """Count a fault that ends an episode. If it reaches `max_restarts`, return the reason."""
        group = self.router.guest_handle_by_env[env_id].group
        if (fault_count := self.states.count_fault(env_id)) >= group.options.max_restarts:
            return f"had {fault_count} faults in a row"
        # A task env's faults are counted by task, and its agent may have caused them.
        if group.profile.runs_user_code and is_caused_by_env(fault, bool(group.options.chaos)):
            episode_count = self.fault_streaks.count_episode(env_id)
            if episode_count >= group.options.max_restarts:
                return f"had a fault in {episode_count} episodes in a row"
        self.fault_streaks.record_fault(env_id)
        return None

    def _fail_request(self, env_id: int, reason: str, fault: Fault) -> None:
        for records in (self.fault_streaks, self._reset_streaks, self._unreported_faults):
            records.pop(env_id, None)
        self.states.fail_request(env_id, EnvError(f"env {env_id} {reason}", fault=fault))
