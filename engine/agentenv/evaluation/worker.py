"""Runs episodes from an `EpisodeQueue` on one env, and retries those that end in a fault.

A retry repeats the episode's actions, including the one that faulted, and the same policy then
continues. A new draw from the policy would let it replace a losing episode by causing a fault.
"""

import inspect
from collections.abc import Awaitable, Callable
from copy import deepcopy
from functools import partial
from typing import Any

from gymnasium.spaces import Discrete
from xxhash import xxh3_64_intdigest

from agentenv.errors import EnvError, UsageError
from agentenv.evaluation.episode_history import EpisodeHistory, ReplayMismatchError
from agentenv.evaluation.episode_queue import EpisodeQueue
from agentenv.evaluation.request import EvaluationSettings
from agentenv.evaluation.rollout import Policy, batch_actions
from agentenv.evaluation.run_stats import RunStats
from agentenv.evaluation.trajectories import TrajectoryBuffer
from agentenv.faults import Fault, FaultKind
from agentenv.metrics.episode_stats import (
    FAULT,
    MAX_STEPS,
    Episode,
    classify_episode,
    format_label,
    is_action_fault,
    sum_reward,
)
from agentenv.vector import operations, snapshots
from agentenv.vector.controller import VectorController
from agentenv.vector.env_handle import EnvHandle
from agentenv.vector.episode_recorder import get_declared_fault

_MAX_CAUSE_LENGTH = 200


class _AttemptFailed(Exception):
    """An attempt at an episode ended in a fault, and may be retried."""

    def __init__(self, fault: Fault | None, error: EnvError | None = None) -> None:
        self.cause = str(fault or error).partition("\n")[0][:_MAX_CAUSE_LENGTH]
        self.fault = fault
        self.is_env_error = error is not None


class EvaluationWorker:
    def __init__(
        self,
        controller: VectorController,
        env_id: int,
        queue: EpisodeQueue,
        stats: RunStats,
        settings: EvaluationSettings,
        await_action: Callable[[Awaitable[Any]], Awaitable[Any]],
    ) -> None:
        """`await_action` runs the awaitable that an async policy returns on the policy's loop."""
        self._controller = controller
        self._env_id = env_id
        self._queue = queue
        self._stats = stats
        self._settings = settings
        self._await_action = await_action
        self._env_handle = EnvHandle(controller, env_id)
        self._guest_handle = controller.router.guest_handle_by_env[env_id]
        self._action_space = deepcopy(controller.env_metadata.action_space)
        self._task_names: list[str] = []
        self._current_task: str | None = None
        self._initial_snapshot: snapshots.Snapshot | None = None

    async def run(self) -> None:
        """Run episodes until the queue is empty."""
        if catalog := self._guest_handle.group.task_catalog:
            self._task_names = catalog.task_names
        elif self._guest_handle.group.profile.has_named_tasks:
            self._task_names = await self._env_handle.call("task_names")
        elif self._settings.fresh_env:  # a task env already has a new container for each episode
            self._initial_snapshot = await self._env_handle.snapshot()
        for index in self._queue.pending_indices:
            episode, trajectory = await self._run_episode(self._queue.seed + index)
            self._stats.episode_stats.add_episode(episode)
            self._queue.add_result(index, episode, trajectory)

    async def _run_episode(self, seed: int) -> tuple[Episode, TrajectoryBuffer | None]:
        fault_causes: list[str] = []
        task_names = self._task_names
        self._current_task = task_names[seed % len(task_names)] if task_names else None
        history = EpisodeHistory(self._create_policy(seed))
        while len(fault_causes) < self._settings.attempts:
            try:
                episode, trajectory = await self._attempt_episode(seed, history)
            except ReplayMismatchError:
                if history.has_action_fault:
                    break
                history = EpisodeHistory(self._create_policy(seed))
            except _AttemptFailed as failure:
                fault_causes.append(failure.cause)
                self._stats.fault_counts[failure.cause] += 1
            else:
                return episode._replace(faults=tuple(fault_causes)), trajectory
        return Episode(FAULT, task=self._current_task, faults=tuple(fault_causes)), None

    async def _convert_env_error[T](self, request: Awaitable[T]) -> T:
        """Await `request`, and convert a recoverable EnvError to `_AttemptFailed`."""
        try:
            return await request
        except EnvError as error:
            # After a permanent failure of the guest, every remaining episode would fail here.
            if self._guest_handle.connection.failure:
                raise
            raise _AttemptFailed(error.fault, error) from None

    async def _reset(self, seed: int) -> tuple[Any, dict[str, Any]]:
        if self._initial_snapshot:
            await self._env_handle.restore(self._initial_snapshot)
        options = {"task": self._current_task} if self._task_names else None
        return await self._env_handle.reset(seed, options)

    def _create_policy(self, seed: int) -> Policy:
        if self._settings.policy_factory:
            if not callable(policy := self._settings.policy_factory(seed)):
                raise UsageError(f"policy_factory returned {policy!r:.100}, not a callable")
            return policy  # type: ignore[no-any-return]
        if self._settings.policy:
            return self._settings.policy
        # With the episode's seed itself, the policy would draw the same numbers as the env.
        self._action_space.seed(xxh3_64_intdigest(b"policy %d" % seed))
        return lambda observation: self._action_space.sample()

    async def _attempt_episode(
        self, seed: int, history: EpisodeHistory
    ) -> tuple[Episode, TrajectoryBuffer | None]:
        settings = self._settings
        observation, info = await self._convert_env_error(self._reset(seed))
        self._current_task = format_label(info.get("task", self._current_task))
        history.check_result(0, observation)
        total_reward, length = 0.0, 0
        terminated = truncated = False
        trajectory = TrajectoryBuffer(observation) if settings.record else None
        while not (terminated or truncated) and length < settings.max_steps:
            action = await self._choose_action(history, length, observation)
            observation, reward, terminated, truncated, info = await self._step(action, history)
            total_reward += sum_reward(reward)
            length += 1
            history.check_result(length, [observation, reward, terminated, truncated])
            if trajectory:
                trajectory.add_step(action, observation, reward)
        classify = partial(
            classify_episode,
            total_reward,
            length,
            {"task": self._current_task} | info,
            terminated=terminated,
            is_at_max_steps=not (terminated or truncated),
            requires_verdict=bool(self._task_names),
        )
        episode = classify(success_return=settings.success_return)
        if episode.outcome == MAX_STEPS:
            # Records hold the env's own verdict, as they do for episodes that the env ended.
            final_info = {
                "task": episode.task,
                "success": classify().success,
                "failure_reason": MAX_STEPS,
            }
            operations.record_truncation(self._controller, self._env_id, final_info)
        return episode, trajectory

    async def _choose_action(self, history: EpisodeHistory, index: int, observation: Any) -> Any:
        if index < history.action_count:
            return history.get_action(index)
        if inspect.isawaitable(action := history.policy(observation)):
            action = await self._await_action(action)
        history.add_action(action)
        return action

    async def _step(self, action: Any, history: EpisodeHistory) -> operations.StepResult:
        try:
            result = await self._convert_env_error(self._env_handle.step(action))
            if fault := get_declared_fault(self._controller.states, self._env_id, result[4]):
                raise _AttemptFailed(fault)
        except _AttemptFailed as failure:
            if fault := failure.fault:
                history.has_action_fault |= is_action_fault(fault)
                if failure.is_env_error and (recorder := self._controller.episode_recorder):
                    recorder.record_failed_step(self._env_id, fault)
                if fault.kind is FaultKind.ENV_EXCEPTION:
                    self._check_action(action)
            raise
        self._stats.step_count += 1
        return result

    def _check_action(self, action: Any) -> None:
        """Raise UsageError for an invalid action, which is the policy's bug and not the env's."""
        space = self._action_space
        batch = batch_actions(space, [action])
        if isinstance(space, Discrete) and batch[0] not in space:
            raise UsageError(f"the policy returned {action!r:.100}, which is not in {space}")
