"""Isolates the host's uses of the undocumented behaviour of RLlib's env runners.

Each use has a test in tests/integrations/test_rllib_internals.py or test_rllib.py. This module
imports Ray only inside an env runner.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from agentenv.faults import DeclaredFault
from agentenv.utils.call_stack import find_calling_instance

RUNNER_ENV_ID = "rllib-single-agent-env-v0"


def get_runner_index(argument: object) -> int | None:
    """Return the runner's index if `argument` is RLlib's `EnvContext`, and otherwise None."""
    return getattr(argument, "worker_index", None)


def is_vector_request(argument: object) -> bool:
    """Return whether `argument` is what RLlib passes to a vector entry point."""
    return isinstance(argument, dict) and "num_envs" in argument


def unregister_runner_env_id() -> None:
    """Remove RLlib's own id from Gymnasium's registry.

    Registered ids are sent to guests, and this one would make each guest import Ray and torch.
    RLlib has copied the spec before it constructs an env, and registers the id again at each use.
    """
    gymnasium.registry.pop(RUNNER_ENV_ID, None)


def decorrelate_reset_seeds(env: Any, runner_index: int | None = None) -> None:
    """Wrap `env.reset` so that it hashes its seed. A non-vector env requires `runner_index`.

    RLlib gives env `i` of runner `r` the seed `seed + r + i`, so consecutive runners would share
    all but one of their seeds.
    """
    original_reset = env.reset

    def reset(*, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            sequence = np.random.SeedSequence(seed, spawn_key=[runner_index or 0])
            # The shift leaves 31 bits, which every random number generator accepts.
            if isinstance(env, VectorEnv):
                seed = sequence.generate_state(env.num_envs) >> 1
            else:
                seed = int(sequence.generate_state(1)[0]) >> 1
        return original_reset(seed=seed, options=options)

    env.reset = reset


def mask_declared_faults() -> None:
    """If an env runner is constructing an env, make it omit each declared fault's transition."""
    runner = find_calling_instance("ray.rllib.env.single_agent_env_runner", "SingleAgentEnvRunner")
    if runner is None:
        return
    unregister_runner_env_id()  # A creator that calls `make` itself passes no `EnvContext`.
    if all(callback.on_sample_end is not _remove_fault_steps for callback in runner._callbacks):
        from ray.rllib.callbacks.callbacks import RLlibCallback

        callback = RLlibCallback()
        callback.on_sample_end = _remove_fault_steps
        runner._callbacks.insert(0, callback)  # The user's callbacks get the masked samples.


def _ends_in_fault(episode: Any) -> bool:
    return episode.is_truncated and isinstance(episode.get_infos(-1).get("fault"), DeclaredFault)


def _remove_fault_steps(*, env_runner: Any, samples: list[Any], **arguments: Any) -> None:
    """Truncate each faulted episode of `samples` at its last valid step, in place.

    The learner then bootstraps from the last valid observation. The episode counts in the metric
    `num_faulted_episodes`, and not in the means of return and length.
    """
    kept_samples, faulted_ids = [], set()
    for episode in samples:
        if not _ends_in_fault(episode):
            kept_samples.append(episode)
            continue
        faulted_ids.add(episode.id_)
        env_runner._ongoing_episodes_for_metrics.pop(episode.id_, None)
        if len(episode) > 1:  # Otherwise any valid steps were in an earlier sample.
            valid_steps = episode[: len(episode) - 1]
            valid_steps.is_truncated = True
            kept_samples.append(valid_steps)
    samples[:] = kept_samples
    done_episodes = env_runner._done_episodes_for_metrics
    done_episodes[:] = [episode for episode in done_episodes if episode.id_ not in faulted_ids]
    env_runner.metrics.log_value("num_faulted_episodes", len(faulted_ids), reduce="sum")
