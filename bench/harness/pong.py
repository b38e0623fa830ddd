"""Pong with the usual preprocessing: 4 frames per step, 84 x 84 gray pixels and a stack of 4."""

from typing import Any

import gymnasium
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

PREPROCESSED_PONG_ID = f"{__name__}:PreprocessedPong-v0"


def create_preprocessed_pong() -> gymnasium.Env[Any, Any]:
    env = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)
    return FrameStackObservation(AtariPreprocessing(env), 4)


gymnasium.register("PreprocessedPong-v0", f"{__name__}:create_preprocessed_pong")
