"""Creates a Gymnasium env from a pickled factory.

A pickled factory is a `(source, config)` pair. The source is an env id, an `EnvSpec` or a callable,
and the config holds its keyword arguments.
"""

import contextlib
import importlib
import os
import pickle
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from agentenv_guest.envs import ENTRY_POINTS
from agentenv_guest.gym import trainer_settings
from agentenv_guest.protocol import library_internals


def register_specs(pickled_specs: dict[str, bytes]) -> None:
    """Register the built-in envs, and the specs from the trainer's Gymnasium registry."""
    for env_id, entry_point in ENTRY_POINTS.items():
        gymnasium.registry[env_id] = EnvSpec(env_id, entry_point)
    for env_id, pickled_spec in pickled_specs.items():
        # An unrelated spec that fails to load must not block the requested env, whose spec is
        # in its pickled factory.
        with contextlib.suppress(Exception):
            gymnasium.registry[env_id] = pickle.loads(pickled_spec)


@cache
def resolve_env_source(name: str) -> Any:
    """Return the spec or callable that `Id`, `module:Id` or `module:callable` refers to."""
    module_name, _, env_id = name.rpartition(":")
    module = importlib.import_module(module_name) if module_name else None
    if env_id in gymnasium.registry:
        return gymnasium.registry[env_id]
    # `gymnasium.make` resolves an unversioned id, and raises a clear error for an unknown id.
    return getattr(module, env_id, env_id)


def create_env(pickled_factory: bytes) -> gymnasium.Env[Any, Any]:
    trainer_settings.apply_settings()
    source, config = pickle.loads(pickled_factory)
    if isinstance(source, str):
        source = resolve_env_source(source)
    is_registered = isinstance(source, str | EnvSpec)
    env = gymnasium.make(source, **config) if is_registered else source(**config)
    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"the factory must return a gymnasium.Env, got {type(env).__name__}")
    library_internals.install_checker_bypass(env)
    return env


def create_env_with_overrides(factory: Callable[[], Any], /, **overrides: Any) -> Any:
    """Return the env of `factory`, made again from its spec if any arguments are overridden."""
    env = factory()
    if not overrides:
        return env
    env.close()
    return gymnasium.make(env.spec, **overrides)


def _get_file_sizes() -> Counter[str]:
    return Counter({entry.name: entry.stat().st_size for entry in os.scandir() if entry.is_file()})


def warm_up_imports(pickled_factory: bytes) -> int:
    """Construct an env to trigger its imports, and return the number of log files that it wrote.

    A log file, such as MuJoCo's, is one that grows by the same amount with each construction.
    Clones do not need it, unlike any other file that the template has written.
    """
    sizes_before = _get_file_sizes()
    create_env(pickled_factory).close()
    sizes_after = _get_file_sizes()
    if not (growth := sizes_after - sizes_before):
        return 0
    with contextlib.suppress(Exception):  # The env may refuse to overwrite its own file.
        create_env(pickled_factory).close()
    return len(growth.items() & (_get_file_sizes() - sizes_after).items())
