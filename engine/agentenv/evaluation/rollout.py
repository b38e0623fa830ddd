"""Implements `agentenv run`: steps each environment of a scenario, and counts the results."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Space
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from agentenv.errors import EnvError, UsageError
from agentenv.evaluation.rounds import RoundScheduler
from agentenv.evaluation.run_stats import RunStats
from agentenv.metrics.episode_stats import CLASSIFIED_INFO_KEYS, classify_episode, is_action_fault
from agentenv.scheduler.plan import EnvGroup
from agentenv.vector import operations, saves
from agentenv.vector.controller import VectorController
from agentenv.vector.drivers import BlockingDriver
from agentenv.vector.episode_recorder import get_declared_fault
from agentenv.vector.results import StepBatch

Policy = Callable[[Any], Any]  # from one observation to one action
# After this many consecutive episodes end in a fault, the env is considered broken.
MAX_FAULTED_EPISODES = 20


def batch_actions(space: Space[Any], actions: list[Any]) -> Any:
    """Concatenate a policy's actions into a batch. Raise UsageError if they do not fit `space`."""
    batch: Any = create_empty_array(space, len(actions))
    try:
        return concatenate(space, actions, batch)
    except (TypeError, ValueError, KeyError, IndexError) as error:
        raise UsageError(
            f"the policy returned actions that do not fit the action space {space} "
            f"(the first is {actions[0]!r:.100}): {error}"
        ) from None


def get_scenario_identity(groups: Sequence[EnvGroup]) -> list[list[Any]]:
    """Return the values that must not change between saving a run and resuming it."""
    return [
        [group.id, group.code, group.count, group.options.seed, group.options.episodes]
        for group in groups
    ]


def _get_final_info(final_infos: dict[str, Any], row: int) -> dict[str, Any]:
    """Return the keys that classify an episode, from one row of the batched final infos."""
    return {
        key: final_infos[key][row]
        for key in (*CLASSIFIED_INFO_KEYS, "fault")
        if isinstance(final_infos.get(key), np.ndarray) and final_infos[f"_{key}"][row]
    }


class _RolloutWorker:
    """Steps the envs of one environment in lockstep, so that a seed determines the episodes."""

    def __init__(
        self,
        controller: VectorController,
        stats: RunStats,
        policy: Policy | None,
        driver: BlockingDriver,
    ) -> None:
        group = controller.guest_handles[0].group
        self.controller = controller
        self.stats = stats
        self.pending_count = group.count  # envs whose reset or step has not been received
        self._policy = policy
        self._driver = driver
        self._action_space = controller.env_metadata.action_space
        # Only used to iterate over a batch, which does not depend on the batch size.
        self._batched_observation_space = batch_space(controller.env_metadata.observation_space, 1)
        self._random_action_space = batch_space(self._action_space, group.count)
        self._random_action_space.seed(group.options.seed)
        self._returns = np.zeros(group.count)
        self._lengths = np.zeros(group.count, np.int64)
        # Each env has a fixed quota: counting the first episodes to end would favour short ones.
        self._remaining_episodes = np.full(group.count, np.inf)
        if stats.requested_episode_count is not None:
            quota, remainder = divmod(stats.requested_episode_count, group.count)
            self._remaining_episodes = quota + (np.arange(group.count) < remainder).astype(float)
        self._faulted_episode_counts = [0] * group.count  # since each env last completed one
        # Each task of a set may have `max_restarts` faults before the engine disables it.
        task_fault_limit = group.options.max_restarts * max(group.task_count, 1)
        self._max_faulted_episodes = max(MAX_FAULTED_EPISODES, task_fault_limit + 1)
        self._has_stepped = False

    def start(self) -> None:
        self._driver.async_reset(self.controller)

    def get_state(self) -> dict[str, Any]:
        """Return the state that `run.save` stores. Its keys are part of the file format."""
        return {
            "tally": self.stats.to_saved() | {"restarts": self.count_restarts()},
            "returns": self._returns,
            "lengths": self._lengths,
            "left": self._remaining_episodes,
            "has_stepped": self._has_stepped,
            "random_actions": self._random_action_space,
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        self._returns = state["returns"]
        self._lengths = state["lengths"]
        self._remaining_episodes = state["left"]
        self._has_stepped = state["has_stepped"]
        self._random_action_space = state["random_actions"]
        self.pending_count = self.controller.ready_count

    @property
    def pending_step_count(self) -> int:
        return self.pending_count if self._has_stepped else 0

    def count_restarts(self) -> int:
        """Return the restarts of this engine, plus those before the save that it resumed."""
        statuses = self.controller.get_statuses()
        return self.stats.restart_count + sum(status.restarts for status in statuses)

    def count_unfinished_episodes(self) -> int:
        return int(np.count_nonzero(self._lengths))

    def record_disabled_tasks(self) -> None:
        """Add the tasks that the engine has disabled to the statistics. All envs must be idle."""
        if self.controller.guest_handles[0].group.task_count > 1:
            operation = operations.call_method(self.controller, [0], "set_aside", (), {})
            for task_name in self._driver.run_operation(operation)[0]:
                self.stats.excluded_tasks[task_name] = "it had repeated faults"

    def record_unavailable_tasks(self) -> None:
        if catalog := self.controller.guest_handles[0].group.task_catalog:
            self.stats.excluded_tasks |= catalog.unavailable_tasks

    def is_ready(self) -> bool:
        return self.controller.ready_count >= self.pending_count

    def step(self, max_step_count: float) -> None:
        """Receive the pending results, and send actions to at most `max_step_count` envs."""
        batch = self._driver.recv(self.controller)
        env_ids = batch[-1]["env_id"]
        if self._has_stepped:
            self._count_steps(env_ids, batch)
        self._has_stepped = True
        rows = np.argsort(env_ids)
        max_row_count = int(min(max_step_count, len(rows)))
        rows = rows[self._remaining_episodes[env_ids[rows]] > 0][:max_row_count]
        self.pending_count = len(rows)
        if self.pending_count:
            active_ids = env_ids[rows]
            actions = self._choose_actions(active_ids, rows, batch[0])
            is_full_batch = self.pending_count == self.controller.env_count
            self.controller.send(actions, None if is_full_batch else active_ids)

    def _count_steps(self, env_ids: np.ndarray, batch: StepBatch) -> None:
        _, rewards, terminated, truncated, infos = batch
        final_infos = infos.get("final_info", {})
        self.stats.step_count += len(env_ids)
        self._returns[env_ids] += (
            rewards if rewards.ndim == 1 else rewards.reshape(len(env_ids), -1).sum(axis=1)
        )
        self._lengths[env_ids] += 1
        ended_rows = np.flatnonzero(terminated | truncated)
        for row in ended_rows[np.argsort(env_ids[ended_rows])].tolist():
            info = _get_final_info(final_infos, row)
            self._finish_episode(env_ids.item(row), terminated.item(row), info)

    def _finish_episode(self, env_id: int, terminated: bool, info: dict[str, Any]) -> None:
        fault = get_declared_fault(self.controller.states, env_id, info)
        total_reward, length = self._returns.item(env_id), self._lengths.item(env_id)
        self._returns[env_id] = self._lengths[env_id] = 0
        episode = classify_episode(total_reward, length, info, terminated=terminated, fault=fault)
        self.stats.episode_stats.add_episode(episode)
        if fault is None:
            self._remaining_episodes[env_id] -= 1
            self._faulted_episode_counts[env_id] = 0
            return
        self.stats.fault_counts[str(fault)] += 1
        self.stats.action_fault_count += is_action_fault(fault)
        self._faulted_episode_counts[env_id] += 1
        # With only a step limit the run ends anyway, and its envs may have no terminal state.
        is_episode_required = self.stats.requested_episode_count is not None
        is_at_limit = self._faulted_episode_counts[env_id] >= self._max_faulted_episodes
        if is_episode_required and is_at_limit:
            raise EnvError(
                f"env {env_id} of {self.stats.id!r} had a fault in each of its last "
                f"{self._max_faulted_episodes} episodes: {fault}"
            )

    def _choose_actions(self, env_ids: np.ndarray, rows: np.ndarray, observations: Any) -> Any:
        """Return a batch of actions for `env_ids`, whose observations are at `rows`."""
        if self._policy:
            observation_list = list(iterate(self._batched_observation_space, observations))
            actions = [self._policy(observation_list[row]) for row in rows]
        else:
            action_batch = self._random_action_space.sample()
            if len(env_ids) == self.controller.env_count:
                return action_batch
            action_list = list(iterate(self._random_action_space, action_batch))
            actions = [action_list[env_id] for env_id in env_ids]
        return batch_actions(self._action_space, actions)


class Rollout:
    """Runs groups until they reach their episode or step limit, and can save and resume."""

    def __init__(
        self,
        groups: Sequence[EnvGroup],
        policy: Policy | None,
        step_limit: int | None,
        loaded_save: saves.LoadedSave | None = None,
        save_path: Path | None = None,
        save_interval: float = 0.0,
        excluded_tasks: Mapping[str, dict[str, str]] | None = None,
    ) -> None:
        """Prepare a rollout.

        Args:
            groups: The environments, which must be in same-step autoreset mode.
            policy: The policy, or None for random actions.
            step_limit: The total for all groups. If it is None, a group with no `episodes` option
                runs `count` episodes.
            loaded_save: A save to resume.
            save_path: The file to save to, periodically and at the end of each round.
            save_interval: The minimum number of seconds between periodic saves.
            excluded_tasks: By group id, the reason for each task that cannot be read or built.
        """
        self._requested_groups = {group.id: group for group in groups}
        self._policy = policy
        self._step_limit = step_limit
        self._loaded_save = loaded_save
        self._save_path = save_path
        self._save_interval = save_interval
        self._excluded_tasks = excluded_tasks or {}
        self._finished_stats: list[RunStats] = []  # of the groups in earlier rounds
        self.run_seconds = 0.0
        if loaded_save:
            extra = loaded_save.extra
            self._step_limit = step_limit or extra["steps"]
            self.run_seconds = extra["seconds"]
            self._finished_stats = [*map(RunStats.from_saved, extra.get("finished", ()))]
        self.run_stats = self._finished_stats.copy()
        finished_ids = {stats.id for stats in self._finished_stats}
        unfinished_groups = [group for group in groups if group.id not in finished_ids]
        self.round_scheduler = RoundScheduler(unfinished_groups)

    def run(self) -> None:
        while self.round_scheduler.pending_groups:
            loaded_save, self._loaded_save = self._loaded_save, None  # only the first round resumes
            with self.round_scheduler.start_next_round(loaded_save) as (driver, controllers):
                if recorder := driver.controller.manager.monitor.recorder:
                    save_time = loaded_save and loaded_save.extra.get("time")
                    recorder.update_description({"resumed_from": save_time})
                states = loaded_save.extra["players"] if loaded_save else [None] * len(controllers)
                workers = [
                    self._start_worker(controller, driver, state)
                    for controller, state in zip(controllers, states, strict=True)
                ]
                try:
                    self._run_round(workers, driver)
                finally:
                    for worker in workers:
                        worker.stats.restart_count = worker.count_restarts()
                        worker.stats.unfinished_count = worker.count_unfinished_episodes()
                        worker.record_unavailable_tasks()
            self._finished_stats += [worker.stats for worker in workers]

    def _get_step_budget(self, workers: list[_RolloutWorker]) -> float:
        """Return the steps left for this round. The groups of later rounds keep an equal share."""
        if not self._step_limit:
            return np.inf
        remaining_steps = self._step_limit - sum(stats.step_count for stats in self._finished_stats)
        unfinished_group_count = len(workers) + len(self.round_scheduler.pending_groups)
        round_steps = remaining_steps * len(workers) // unfinished_group_count
        used_steps = sum(worker.stats.step_count + worker.pending_step_count for worker in workers)
        return max(0, round_steps - used_steps)

    def _run_round(self, workers: list[_RolloutWorker], driver: BlockingDriver) -> None:
        last_save_time = time.monotonic()
        start_time = last_save_time - self.run_seconds
        step_budget = self._get_step_budget(workers)
        while active_workers := [worker for worker in workers if worker.pending_count]:
            if len(active_workers) > 1:
                driver.wait_until(partial(_is_any_ready, active_workers))
                active_workers = [worker for worker in active_workers if worker.is_ready()]
            for worker in active_workers:
                worker.step(step_budget)
                step_budget -= worker.pending_count
            self.run_seconds = time.monotonic() - start_time
            if self._save_path and time.monotonic() - last_save_time >= self._save_interval:
                self._save(self._save_path, workers, driver)
                last_save_time = time.monotonic()
        for worker in workers:
            worker.record_disabled_tasks()
        if self._save_path:
            self._save(self._save_path, workers, driver)

    def _save(self, path: Path, workers: list[_RolloutWorker], driver: BlockingDriver) -> None:
        # These keys are part of the format of `run.save`.
        extra = {
            "players": [worker.get_state() for worker in workers],
            "finished": [stats.to_saved() for stats in self._finished_stats],
            "waiting": len(self.round_scheduler.pending_groups),
            "scenario": get_scenario_identity([*self._requested_groups.values()]),
            "steps": self._step_limit,
            "seconds": self.run_seconds,
            "time": round(time.time(), 3),  # the precision of episode records
        }
        driver.save([worker.controller for worker in workers], path, extra)

    def _start_worker(
        self, controller: VectorController, driver: BlockingDriver, state: dict[str, Any] | None
    ) -> _RolloutWorker:
        """Start the controller's episodes, or resume them from `state`."""
        if state:
            stats = RunStats.from_saved(state["tally"])
            stats.backend = controller.guest_handles[0].backend
        else:
            group = self._requested_groups[controller.guest_handles[0].group.id]
            episode_count = group.options.episodes or (None if self._step_limit else group.count)
            stats = RunStats.from_controller(controller, episode_count)
            stats.excluded_tasks = dict(self._excluded_tasks.get(group.id, {}))
        self.run_stats.append(stats)
        worker = _RolloutWorker(controller, stats, self._policy, driver)
        if state:
            worker.restore_state(state)
        else:
            worker.start()
        return worker


def _is_any_ready(workers: list[_RolloutWorker]) -> bool:
    return any(worker.is_ready() for worker in workers)
