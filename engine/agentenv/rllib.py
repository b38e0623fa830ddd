"""Makes an id from `agentenv.register` available to RLlib's env runners."""

from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from ray.tune.registry import register_env

from agentenv.errors import UsageError
from agentenv.vector import rllib_internals


def _create_env(spec: EnvSpec, context: Any) -> Any:
    rllib_internals.unregister_runner_env_id()
    # RLlib supports only next-step autoreset, and retains the observation arrays that it receives.
    kwargs = context | {"seed": None, "autoreset_mode": "next-step", "copy_observations": True}
    if "num_envs" in context:  # A vector entry point call, whose context has no runner index.
        envs = gymnasium.make_vec(spec, **kwargs)
        rllib_internals.decorrelate_reset_seeds(envs)
        return envs
    env = gymnasium.make(spec, **kwargs)
    rllib_internals.decorrelate_reset_seeds(env, context.worker_index)
    return env


def share(env_id: str) -> None:
    """Add an env id to Ray's registry, which all env runners read.

    Each runner is a process with its own Gymnasium registry, so `agentenv.register` alone does not
    reach it.

    Args:
        env_id: An id that was registered with `agentenv.register`.

    Raises:
        UsageError: `env_id` was not registered with `agentenv.register`.
    """
    spec = gymnasium.registry.get(env_id)
    if spec is None or "registered" not in spec.kwargs:
        raise UsageError(f"env_id {env_id!r} is not from agentenv.register: call that first")
    register_env(env_id, partial(_create_env, spec))
