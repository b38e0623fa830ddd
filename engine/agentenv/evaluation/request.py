"""Converts the arguments of `evaluate` to groups whose episodes are independent of `num_envs`."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from agentenv.scenario import files
from agentenv.scenario.model import PositiveInteger
from agentenv.scheduler import plan
from agentenv.scheduler.plan import EnvGroup
from agentenv.utils import settings

_DEFAULT_EPISODE_COUNT = 100


class EvaluationSettings(pydantic.BaseModel, frozen=True, defer_build=True):
    """The arguments of `evaluate` that control how an episode is run and graded."""

    policy: Callable[[Any], Any] | None
    policy_factory: Callable[[int], Any] | None
    max_steps: PositiveInteger
    attempts: PositiveInteger
    success_return: pydantic.FiniteFloat | None
    fresh_env: bool
    record: bool


class EnvironmentRequest(NamedTuple):
    group: EnvGroup
    excluded_tasks: dict[str, str]  # the reason for each task that cannot be read or built
    usable_task_fraction: float  # the fraction of its tasks that are not excluded


def _read_scenario_seeds(path: Path) -> dict[str, int]:
    """Return each environment's seed, exactly as the scenario file gives it.

    The loader offsets a global seed by each environment's `count`, which would make the episodes
    depend on the parallelism.
    """
    environments = files.load_environments(path)
    document = files.read_document(path)
    global_seed = (document.get("global") or {}).get("seed") or 0
    return {
        environment.id: int(global_seed if entry.get("seed") is None else entry["seed"])
        for environment, entry in zip(environments, document["environments"], strict=True)
    }


def _split_by_factory(group: EnvGroup) -> Iterator[EnvGroup]:
    """Yield a group for each distinct factory, so that any env of a group can run any episode."""
    factory_counts = Counter(group.pickled_factories)
    if len(factory_counts) <= 1:
        yield group
        return
    for pickled_factory, count in factory_counts.items():
        group_id = f"{group.id}-{group.pickled_factories.index(pickled_factory)}"
        yield replace(group, id=group_id, count=count, pickled_factories=[pickled_factory])


def get_excluded_tasks(unbuilt_groups: Sequence[EnvGroup]) -> dict[str, dict[str, str]]:
    """Return the reason for each task that cannot be read or built, by group id.

    Call it after `build_images`, which adds to the plan that only an unbuilt group has.
    """
    return {
        group.id: group.task_env_plan.set_aside for group in unbuilt_groups if group.task_env_plan
    }


def plan_environments(
    env: Any, num_envs: int | None, options: dict[str, Any]
) -> list[EnvironmentRequest]:
    """Return a request for each environment, with images built and `seed` and `episodes` set."""
    # Envs in one guest would share the global random generators, and wait for each other's steps.
    options = options | {"autoreset_mode": "disabled", "envs_per_sandbox": 1}
    env_mapping = env if isinstance(env, Mapping) else {}
    target = env_mapping.get("config_file", env)
    is_scenario_file = plan.is_scenario_file(target)
    if num_envs is None and not (is_scenario_file or isinstance(env, list | tuple)):
        num_envs = settings.count_usable_cpus()
    unbuilt_groups = plan.plan_unbuilt_groups(env, num_envs, options)
    groups = [part for group in unbuilt_groups for part in _split_by_factory(group.build_images())]
    excluded_tasks_by_id = get_excluded_tasks(unbuilt_groups)
    seed = options.get("seed", env_mapping.get("seed"))
    if seed is None and is_scenario_file:
        seeds = _read_scenario_seeds(Path(target).expanduser())
    else:
        seeds = {group.id: int(seed or 0) for group in groups}

    def get_default_episode_count(group: EnvGroup) -> int:
        if plan.is_task_directory(env):
            return group.task_count
        return max(_DEFAULT_EPISODE_COUNT, group.count if is_scenario_file else 0)

    def configure_group(group: EnvGroup) -> EnvGroup:
        episode_count = group.options.episodes or get_default_episode_count(group)
        overrides = {"seed": seeds[group.id], "episodes": episode_count}
        if catalog := group.task_catalog:
            names, first_seed = catalog.task_names, seeds[group.id]
            episode_seeds = range(first_seed, first_seed + min(episode_count, len(names)))
            catalog.expected_order = [names[seed % len(names)] for seed in episode_seeds]
        return replace(
            group,
            count=min(group.count, episode_count),
            options=group.options.model_copy(update=overrides),
            can_disable_tasks=False,  # each episode selects its task by name, even a failing one
        )

    def create_request(group: EnvGroup) -> EnvironmentRequest:
        excluded_tasks = excluded_tasks_by_id.get(group.id, {})
        total_task_count = group.task_count + len(excluded_tasks)
        usable_task_fraction = group.task_count / total_task_count if excluded_tasks else 1.0
        return EnvironmentRequest(configure_group(group), excluded_tasks, usable_task_fraction)

    return [create_request(group) for group in groups]
