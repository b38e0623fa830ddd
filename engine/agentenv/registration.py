"""Registers Gymnasium ids whose envs run in isolated guests."""

import os
from pathlib import Path
from typing import Any

import gymnasium

from agentenv.errors import UsageError
from agentenv.scenario.model import Options, merge_options
from agentenv.scheduler.env_ids import ISOLATING_ENTRY_POINT
from agentenv.vector.single_env import make
from agentenv.vector.vector_env import make_vec
from agentenv_guest import envs as builtin_envs
from agentenv_guest import tasks as task_envs


def create(
    registered: tuple[Any, dict[str, Any]], num_envs: int | None = None, **kwargs: Any
) -> Any:
    """Create the env of an id from `register`. `EnvSpec`s store this function's name.

    It is both the entry point and the vector entry point. Gymnasium passes `num_envs` only to the
    latter.

    Args:
        registered: The `env` and the `options` that were passed to `register`.
        num_envs: The size of the vector env, or None for a single env.
        **kwargs: Options that override the registered ones. Any other keyword is added to `config`.

    Returns:
        The result of `make` or `make_vec`.
    """
    env, registered_options = registered
    overrides = {name: kwargs.pop(name) for name in Options.model_fields.keys() & kwargs}
    overrides["config"] = kwargs | overrides.get("config", {})
    # An id is instantiated many times, and a scenario's seed would give each the same episodes.
    options = {"seed": None} | merge_options(registered_options, overrides)
    return make(env, **options) if num_envs is None else make_vec(env, num_envs, **options)


def register(env_id: str, env: Any, /, **options: Any) -> None:
    """Register a Gymnasium id whose envs are isolated.

    `gymnasium.make(env_id)` then returns an `AgentENV`, and `gymnasium.make_vec(env_id, n)` returns
    an `AgentVectorEnv`. A keyword of those calls that names an option overrides the registered
    value. Any other keyword is passed to the env's constructor.

    Args:
        env_id: The id to register.
        env: As for `make_vec`. The `seed` of a scenario file is ignored.
        **options: As for `make_vec`, except `seed`.

    Raises:
        UsageError: `env_id` equals `env`, is a built-in id, or was registered other than by this
            function. Or `options` contains a seed; pass it to `reset` instead.
    """
    existing_spec = gymnasium.registry.get(env_id)
    is_regular_id = existing_spec and existing_spec.entry_point != ISOLATING_ENTRY_POINT
    if is_regular_id or env_id in (env, *builtin_envs.ENTRY_POINTS, *task_envs.ENTRY_POINTS):
        raise UsageError(
            f"{env_id!r} is the id of an env that guests construct, so choose a new one"
        )
    if options.get("seed") is not None:
        raise UsageError(
            f"seed={options['seed']!r} would give all envs of {env_id!r} the same episodes, "
            "so pass the seed to reset() instead"
        )
    if isinstance(env, str | os.PathLike) and os.path.isfile(env):
        # The env may be created in a process that has a different working directory.
        env = Path(env).absolute()
    gymnasium.register(
        env_id,
        ISOLATING_ENTRY_POINT,
        vector_entry_point=ISOLATING_ENTRY_POINT,
        kwargs={"registered": (env, options)},
        # The guest applies these two wrappers, so `gymnasium.make` returns the `AgentENV` itself.
        order_enforce=False,
        disable_env_checker=True,
    )
