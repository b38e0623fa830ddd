"""Isolates the uses of the undocumented behaviour of Stable-Baselines3's algorithms.

A `VecEnv` cannot tell an algorithm to skip a transition, and its buffers have no mask. So a
declared fault's transition is overwritten in the buffer with a valid one. Each use has a test in
tests/integrations/test_sb3_faults.py. This module does not import Stable-Baselines3.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from agentenv.utils.call_stack import iter_caller_frames

# The buffers whose rows are sampled independently. In others, a row depends on its neighbours.
_ROLLOUT_BUFFERS = (
    "RolloutBuffer",
    "DictRolloutBuffer",
    "MaskableRolloutBuffer",
    "MaskableDictRolloutBuffer",
)
_REPLAY_BUFFERS = ("ReplayBuffer", "DictReplayBuffer")


def mask_transitions(env_ids: Sequence[int]) -> None:
    """If an algorithm is collecting this step, keep it from training on the rows of `env_ids`."""
    for frame in iter_caller_frames():
        if frame.f_code.co_name == "collect_rollouts":
            if (buffer := frame.f_locals.get("rollout_buffer")) is not None:
                _mask_rollout_rows(buffer, env_ids)
            elif (buffer := frame.f_locals.get("replay_buffer")) is not None:
                _mask_replay_rows(buffer, env_ids)
            return
        if frame.f_code.co_name in ("on_step", "on_rollout_start", "on_rollout_end"):
            return  # A callback, such as an evaluation, is stepping the env.


def _overwrite_rows(buffer: Any, is_fault: np.ndarray) -> None:
    """Overwrite each `[step, env]` row that `is_fault` selects with a random other row."""
    valid_rows = np.argwhere(~is_fault)
    if not len(valid_rows):
        return
    # Seeded, and separate from the global generator that the algorithm draws from.
    generator = np.random.default_rng(np.flatnonzero(is_fault))
    sources = tuple(generator.choice(valid_rows, np.count_nonzero(is_fault)).T)
    for value in vars(buffer).values():
        for array in value.values() if isinstance(value, dict) else [value]:
            if isinstance(array, np.ndarray) and array.shape[:2] == (
                buffer.buffer_size,
                buffer.n_envs,
            ):
                array[is_fault.nonzero()] = array[sources]


class _MaskedAdvantages:
    """Replaces a rollout buffer's `compute_returns_and_advantage` until its next call."""

    def __init__(self, buffer: Any) -> None:
        self.is_fault = np.zeros((buffer.buffer_size, buffer.n_envs), np.bool_)
        self._buffer = buffer

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        buffer, is_fault = self._buffer, self.is_fault
        del buffer.compute_returns_and_advantage, buffer.reset
        # With a TD error of 0, the earlier steps bootstrap from the last valid observation.
        buffer.rewards[is_fault] = buffer.values[is_fault]
        buffer.compute_returns_and_advantage(*args, **kwargs)
        if type(buffer).__name__ in _ROLLOUT_BUFFERS:
            _overwrite_rows(buffer, is_fault)

    def discard_rollout(self) -> None:
        """Replace the buffer's `reset`, which comes first if a callback stopped the rollout."""
        del self._buffer.compute_returns_and_advantage, self._buffer.reset
        self._buffer.reset()


def _mask_rollout_rows(buffer: Any, env_ids: Sequence[int]) -> None:
    if not isinstance(mask := buffer.compute_returns_and_advantage, _MaskedAdvantages):
        buffer.compute_returns_and_advantage = mask = _MaskedAdvantages(buffer)
        buffer.reset = mask.discard_rollout
    mask.is_fault[buffer.pos, env_ids] = True


def _mask_replay_rows(buffer: Any, env_ids: Sequence[int]) -> None:
    if type(buffer).__name__ not in _REPLAY_BUFFERS or buffer.optimize_memory_usage:
        return
    # A partial, because a callback may pickle the buffer before the algorithm calls `add`.
    buffer.add = partial(_add_and_overwrite, buffer, env_ids)


def _add_and_overwrite(buffer: Any, env_ids: Sequence[int], *args: Any, **kwargs: Any) -> None:
    del buffer.add
    position = buffer.pos
    buffer.add(*args, **kwargs)
    is_fault = np.zeros((buffer.size(), buffer.n_envs), np.bool_)
    is_fault[position, env_ids] = True
    _overwrite_rows(buffer, is_fault)
