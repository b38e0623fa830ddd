"""Implements `agentenv run`: runs or resumes a scenario and shows its progress."""

import os
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from agentenv.cli import live
from agentenv.errors import ScenarioError
from agentenv.evaluation.request import get_excluded_tasks
from agentenv.evaluation.rollout import Policy, Rollout, get_scenario_identity
from agentenv.scheduler import plan
from agentenv.scheduler.plan import EnvGroup
from agentenv.vector import saves

_SAVE_FILE_NAME = "run.save"
_OVERRIDABLE_ON_RESUME = {"backend", "run_dir"}


def load_policy(name: str, option: str = "--policy") -> Policy:
    """Import the callable `name`, in `module:callable` form. Errors name `option`."""
    if ":" not in name:
        raise ScenarioError(f"{option}: expected module:callable, got {name!r}.")
    sys.path.insert(0, os.getcwd())  # Match the import path of `python -m`.
    try:
        policy: Policy = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ScenarioError(f"{option}: cannot load {name!r}: {error}.") from None
    if not callable(policy):
        raise ScenarioError(f"{option}: {name!r} is a {type(policy).__name__}, not a callable.")
    return policy


def _load_resumable_save(
    target: Path | str,
    groups: Sequence[EnvGroup],
    overrides: dict[str, Any],
    save_path: Path,
    resume: bool,
) -> saves.LoadedSave | None:
    """Return the save to resume from, or None if a new run may overwrite it."""
    resume_overrides = {key: overrides[key] for key in overrides.keys() & _OVERRIDABLE_ON_RESUME}
    save = saves.load_save(save_path, resume_overrides)
    if not (isinstance(save.extra, dict) and "players" in save.extra):
        raise ScenarioError(f"{save_path} was not written by `agentenv run`.")
    if not resume:
        if save.unread_env_ids or save.extra.get("waiting"):
            raise ScenarioError(
                f"{save_path} is from an unfinished run: pass --resume, or remove the file."
            )
        return None
    # A save without a "scenario" key contains every group of its scenario.
    saved_identity = save.extra.get("scenario", get_scenario_identity(save.groups))
    if saved_identity != get_scenario_identity(groups):
        raise ScenarioError(f"the environments in {save_path} differ from those in {target}.")
    return save


def run_scenario(
    target: Path | str,
    overrides: dict[str, Any],
    group_id: str | None,
    env_count: int | None,
    policy_name: str | None,
    max_steps: int | None,
    resume: bool,
    save_interval: float,
) -> dict[str, Any]:
    """Run `target` until it finishes or is interrupted, and return the JSON summary."""
    groups = plan.plan_unbuilt_groups(target, None, overrides | {"autoreset_mode": "same-step"})
    run_directory = groups[0].options.run_dir
    if resume and not run_directory:
        raise ScenarioError("--resume needs --run-dir, the directory that holds the run's save.")
    if group_id is not None:
        groups = [plan.select_group(groups, group_id, Path(target))]
    groups = [replace(group, count=env_count or group.count) for group in groups]

    save_path = run_directory / _SAVE_FILE_NAME if run_directory else None
    save = None
    if save_path and save_path.exists():
        save = _load_resumable_save(target, groups, overrides, save_path, resume)
    saved_group_ids = {group.id for group in save.groups} if save else ()
    built_groups = [
        group if group.id in saved_group_ids else group.build_images() for group in groups
    ]

    policy = load_policy(policy_name) if policy_name else None
    rollout = Rollout(
        built_groups, policy, max_steps, save, save_path, save_interval, get_excluded_tasks(groups)
    )
    interrupted = False
    try:
        with live.show_live_metrics(rollout.run_stats, rollout.round_scheduler):
            rollout.run()
    except KeyboardInterrupt:
        interrupted = True

    environments = [stats.get_summary() for stats in rollout.run_stats]
    totals = {
        key: sum(environment[key] for environment in environments)
        for key in ("episodes", "steps", "faults")
    }
    return {
        "scenario": str(target),
        "interrupted": interrupted,
        **totals,
        "start_seconds": rollout.round_scheduler.start_seconds,
        "seconds": rollout.run_seconds,
        "steps_per_second": totals["steps"] / (rollout.run_seconds or 1),
        "backends": sorted({environment["backend"] for environment in environments}),
        "environments": environments,
    }
