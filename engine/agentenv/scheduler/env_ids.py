"""Resolves env ids without running env code, and pickles the trainer's Gymnasium registry."""

import contextlib
import copy
import importlib.machinery
import importlib.util
import inspect
import os
import pkgutil
import sys
from collections.abc import Mapping
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from agentenv.errors import ScenarioError
from agentenv.utils.text import escape_controls, format_suggestion
from agentenv_guest.envs import ENTRY_POINTS
from agentenv_guest.tasks import ENTRY_POINTS as TASK_ENVS

ISOLATING_ENTRY_POINT = "agentenv.registration:create"
_MAKE_ARGUMENTS = ("max_episode_steps", "disable_env_checker")


def _make_portable_spec(spec: EnvSpec) -> EnvSpec:
    """Return a copy of `spec` that a guest can unpickle.

    A guest cannot import the trainer's `__main__`, so an entry point there is pickled by value.
    """
    portable_spec = copy.copy(spec)
    portable_spec.vector_entry_point = None
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        portable_spec.entry_point = pkgutil.resolve_name(spec.entry_point)
    return portable_spec


def pickle_registry() -> dict[str, bytes]:
    """Return the pickled `EnvSpec` of every id registered in this process, by id."""
    pickled_specs = {}
    for env_id, spec in list(gymnasium.registry.items()):
        if spec.entry_point == ISOLATING_ENTRY_POINT:
            continue  # No guest can use it, and its options may contain another env's secrets.
        # An unpicklable spec matters only if a guest requests its id, and that error names it.
        with contextlib.suppress(Exception):
            pickled_specs[env_id] = cloudpickle.dumps(_make_portable_spec(spec))
    return pickled_specs


def _can_import(module: str, directories: list[str]) -> bool:
    package = module.partition(".")[0]
    if not package.isidentifier():
        return False
    return package in sys.modules or bool(
        importlib.util.find_spec(package)
        or importlib.machinery.PathFinder.find_spec(package, directories)
    )


def get_source_directories(name: str, directories: list[str]) -> list[str]:
    """Return the directories that a guest needs on `sys.path` to import `name`, a `module:Id`.

    These are `directories`, plus the working directory if the module is not found otherwise.
    """
    if not (module := name.rpartition(":")[0]):
        return []
    return directories if _can_import(module, directories) else [*directories, os.getcwd()]


def _check_config(env_id: str, config: Mapping[str, Any], error_prefix: str) -> None:
    """Raise ScenarioError if `config` has a key that the bundled env `env_id` does not accept."""
    parameter_names = [*inspect.signature(load_env_creator(ENTRY_POINTS[env_id])).parameters]
    for key in config:
        if key not in (*parameter_names, *_MAKE_ARGUMENTS):
            hint = (
                format_suggestion(key, parameter_names)
                or f" It takes {', '.join(parameter_names)}."
            )
            raise ScenarioError(
                escape_controls(f"{error_prefix}config.{key}: unknown to {env_id}.{hint}")
            )


def resolve_env_id(
    name: str, config: Mapping[str, Any], directories: list[str], error_prefix: str
) -> str | EnvSpec:
    """Return the id or spec from which a guest constructs the env `name`.

    Args:
        name: A registered id, with or without its version, or `module:Id`.
        config: The env's keyword arguments. They are validated for bundled envs.
        directories: Directories to search for the module, in addition to `sys.path`.
        error_prefix: The scenario location that starts each error message.

    Raises:
        ScenarioError: The id, the module or a key of `config` is unknown.
    """
    module, _, env_id = name.rpartition(":")
    if module == "__main__":
        main_module = sys.modules[module]
        if hasattr(main_module, env_id):
            entry_point: str | EnvSpec = getattr(main_module, env_id)
            return entry_point
        return resolve_env_id(env_id, {}, [], error_prefix)
    if module:
        if not _can_import(module, directories):
            raise ScenarioError(
                escape_controls(f"{error_prefix}env: there is no module {module!r}.")
            )
        return name
    if name in TASK_ENVS:
        return name
    if name in gymnasium.registry:
        return _make_portable_spec(gymnasium.registry[name])
    if name in ENTRY_POINTS:
        _check_config(name, config, error_prefix)
        return name
    known_ids = [*gymnasium.registry, *ENTRY_POINTS, *TASK_ENVS]
    if versioned_ids := [
        known_id for known_id in known_ids if known_id.rpartition("-v")[0] == name
    ]:
        latest_id = max(versioned_ids, key=lambda known_id: int(known_id.rpartition("-v")[2]))
        return resolve_env_id(latest_id, config, directories, error_prefix)
    hint = format_suggestion(name, known_ids)
    raise ScenarioError(
        escape_controls(
            f"{error_prefix}env: unknown id {name!r}.{hint} Write an id that a package "
            "registers as `module:Id`, as in `ale_py:ALE/Pong-v5`."
        )
    )
