"""Implements `evaluate`: runs a fixed list of seeded episodes, and summarizes the results."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from agentenv.errors import ScenarioError, UsageError
from agentenv.evaluation import request, summary
from agentenv.evaluation.episode_queue import EpisodeQueue
from agentenv.evaluation.policy_loop import PolicyLoop
from agentenv.evaluation.rollout import Policy
from agentenv.evaluation.rounds import RoundScheduler
from agentenv.evaluation.run_stats import RunStats
from agentenv.evaluation.trajectories import TrajectoryWriter
from agentenv.evaluation.worker import EvaluationWorker
from agentenv.metrics.records import EVALUATION_FILE, replace_file
from agentenv.scenario.model import validate_model

logger = logging.getLogger("agentenv")


def _write_result(result: dict[str, Any], path: Path) -> None:
    try:
        replace_file(path, json.dumps(result).encode())
    except OSError as error:  # not fatal, since the result is also returned
        logger.warning("cannot write %s: %s", path, error.strerror)


class Evaluator:
    """One evaluation, with the arguments of `evaluate`.

    While `run` executes, another thread may read the progress from `run_stats` and
    `round_scheduler`.
    """

    def __init__(
        self,
        env: Any,
        policy: Policy | None = None,
        *,
        num_envs: int | None = None,
        policy_factory: Callable[[int], Policy] | None = None,
        max_steps: int = 100_000,
        attempts: int = 3,
        success_return: float | None = None,
        fresh_env: bool = False,
        record: bool = False,
        **options: Any,
    ) -> None:
        if policy is not None and policy_factory is not None:
            raise ScenarioError("pass either policy or policy_factory, not both.")
        settings = {
            "policy": policy,
            "policy_factory": policy_factory,
            "max_steps": max_steps,
            "attempts": attempts,
            "success_return": success_return,
            "fresh_env": fresh_env,
            "record": record,
        }
        self._settings = validate_model(request.EvaluationSettings, settings)
        self._requests = request.plan_environments(env, num_envs, options)
        self._groups = [environment_request.group for environment_request in self._requests]
        self._run_directory = next(
            (group.options.run_dir for group in self._groups if group.options.run_dir), None
        )
        if record and not self._run_directory:
            raise ScenarioError("record needs a run directory: pass run_dir or --run-dir.")
        self.round_scheduler = RoundScheduler(self._groups, use_group_seed=True)
        self.run_stats: list[RunStats] = []  # these include episodes that finished out of order

    def run(self) -> dict[str, Any]:
        """Run all episodes, and return the result of `evaluate`."""
        start_time = time.monotonic()
        is_interrupted = False
        with ExitStack() as exit_stack:
            trajectory_writer = (
                self._prepare_run_directory(self._run_directory) if self._run_directory else None
            )
            if trajectory_writer:
                exit_stack.enter_context(closing(trajectory_writer))
            queues = {group.id: EpisodeQueue(group, trajectory_writer) for group in self._groups}
            try:
                with PolicyLoop() as policy_loop:
                    while self.round_scheduler.pending_groups:
                        self._run_round(queues, policy_loop)
            except KeyboardInterrupt:
                is_interrupted = True
                logger.warning(
                    "interrupted: the result covers only episodes before the first unfinished one"
                )
        result = {
            "interrupted": is_interrupted,
            "confidence": summary.CONFIDENCE,
            "seconds": time.monotonic() - start_time,
            "backends": sorted({stats.backend for stats in self.run_stats}),
            "pool": {stats.id: stats.env_count for stats in self.run_stats},
            "trajectories": str(trajectory_writer.path) if trajectory_writer else None,
            "environments": [
                _summarize_environment(queue, environment_request)
                for queue, environment_request in zip(queues.values(), self._requests, strict=True)
            ],
        }
        if self._run_directory:
            _write_result(result, self._run_directory / EVALUATION_FILE)
        return result

    def _prepare_run_directory(self, run_directory: Path) -> TrajectoryWriter | None:
        """Create `run_directory`, and return a trajectory writer if `record` is set."""
        try:
            run_directory.mkdir(parents=True, exist_ok=True)
            return TrajectoryWriter(run_directory) if self._settings.record else None
        except OSError as error:
            raise UsageError(f"cannot write to run_dir {run_directory}: {error.strerror}") from None

    def _run_round(self, queues: dict[str, EpisodeQueue], policy_loop: PolicyLoop) -> None:
        with self.round_scheduler.start_next_round() as (driver, controllers):
            await_action = partial(policy_loop.submit_awaitable, driver=driver)
            workers: list[EvaluationWorker] = []
            for controller in controllers:
                queue = queues[controller.guest_handles[0].group.id]
                stats = RunStats.from_controller(controller, queue.requested_count)
                self.run_stats.append(stats)
                workers += [
                    EvaluationWorker(controller, env_id, queue, stats, self._settings, await_action)
                    for env_id in controller.all_env_ids
                ]
            driver.run_concurrently({worker: worker.run() for worker in workers})


def _summarize_environment(
    queue: EpisodeQueue, environment_request: request.EnvironmentRequest
) -> dict[str, Any]:
    # The episodes of a task that turned out to be unavailable are counted, as incomplete.
    catalog = environment_request.group.task_catalog
    unavailable_tasks = dict(sorted(catalog.unavailable_tasks.items())) if catalog else {}
    return {
        "id": queue.id,
        "seed": queue.seed,
        "wanted_episodes": queue.requested_count,
        "set_aside": environment_request.excluded_tasks | unavailable_tasks,
        **summary.summarize_episodes(queue.episodes, environment_request.usable_task_fraction),
    }


def evaluate(
    env: Any, policy: Policy | None = None, episodes: int | None = None, **options: Any
) -> dict[str, Any]:
    """Run a policy for a fixed number of seeded episodes in each environment.

    Episode `k` has the seed `seed + k`, so the results do not depend on `num_envs`.

    Args:
        env: The first argument of `make_vec`, or the `Path` of a Harbor task or task directory.
        policy: A function from one observation to one action, which may be async. By default,
            actions are random.
        episodes: The number of episodes in each environment. The default is the scenario file's
            `episodes`, or else the larger of its `count` and 100. For a task directory it is the
            number of tasks.
        **options: The keyword arguments below, and the options of `make_vec`. `autoreset_mode`
            and `envs_per_sandbox` are ignored.

    Keyword Args:
        num_envs (int): The maximum number of envs that run concurrently. The default is the
            scenario file's `count`, or else the number of CPUs.
        policy_factory (Callable): A function from an episode's seed to a new policy. It is
            called again if an episode restarts. It cannot be combined with `policy`.
        max_steps (int): The step limit of an episode, 100,000 by default. An episode that reaches
            it counts as completed, with the outcome `max_steps`.
        attempts (int): The maximum number of attempts at an episode that ends in a declared
            fault, 3 by default. A retry repeats the episode's actions. After the last attempt
            the episode counts as `incomplete`.
        success_return (float): If given, an episode succeeds if its return is at least this,
            regardless of `info["success"]` and `info["is_success"]`.
        fresh_env (bool): Whether to restore the env to its state after construction before each
            episode.
        record (bool): Whether to write each episode's trajectory. It requires `run_dir`.

    Returns:
        A JSON-serializable dict, whose `environments` has the statistics of each environment.
            With `run_dir`, it is also written to `evaluation.json` there. After Ctrl-C it has
            `interrupted` set, and covers the episodes before the first unfinished one.

    Raises:
        ScenarioError: If `env` or an option is invalid.
        UsageError: If `run_dir` is not writable, `policy_factory` returns a non-callable, or the
            env raises an exception for an action that does not fit its action space.
        CapacityError: If not even one guest fits within the limits.
        EnvError: If none of an environment's first 20 episodes completes, or a guest cannot be
            restarted.
    """
    if episodes is not None:
        options["episodes"] = episodes
    return Evaluator(env, policy, **options).run()
