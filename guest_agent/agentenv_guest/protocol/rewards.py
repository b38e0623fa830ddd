"""Converts a reward that is not a scalar. A row has space for only one float.

A vector reward travels in the step's info, under `VECTOR_REWARD_KEY`, from where the host removes
it. The row then holds the sum of its components, which metrics and records use.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Space

VECTOR_REWARD_KEY = "agentenv.vector_reward"


def get_reward_space(env: gymnasium.Env[Any, Any]) -> Space[Any] | None:
    """Return the space of a multi-objective env's rewards, as MO-Gymnasium declares it."""
    space = env.get_wrapper_attr("reward_space") if env.has_wrapper_attr("reward_space") else None
    return space if isinstance(space, Space) else None


def convert_reward(env: gymnasium.Env[Any, Any], reward: Any, info: Any) -> tuple[float, Any]:
    """Return the float for the row, and the info to send."""
    array = np.asarray(reward)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"the reward must be a number, got {reward!r:.80}")
    space = get_reward_space(env)
    if space is not None and space.shape == array.shape:
        vector = array.astype(np.float64)
        return float(vector.sum()), info | {VECTOR_REWARD_KEY: vector}
    if array.size == 1:
        return float(array.item()), info
    requirement = "the env has no reward_space" if space is None else f"reward_space is {space}"
    raise ValueError(f"the reward has shape {array.shape}, but {requirement}")
