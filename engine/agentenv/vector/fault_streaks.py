"""Counts the consecutive episodes of each env that a bug in its code has ended.

A successful step does not show that an env works, because its bug may come late in every episode.
A streak therefore lasts until an episode ends without a fault. Only an env that has a streak adds
any cost to a step.
"""

import signal
from collections.abc import Container, Iterable
from dataclasses import dataclass

import numpy as np

from agentenv.faults import Fault, FaultKind

# In an env whose episodes never end, faults that are this many steps apart are unrelated.
_ISOLATED_FAULT_STEPS = 10_000
_CRASH_KINDS = (FaultKind.EXITED, FaultKind.UNRESPONSIVE, FaultKind.LIMIT_EXCEEDED)


@dataclass(slots=True)
class FaultStreak:
    episode_count: int = 0
    step_count: int = 0  # In the current episode.
    previous_step_count: int = 0


def is_caused_by_env(fault: Fault, has_chaos: bool) -> bool:
    """Return whether env code raised or, unless `chaos` may have, crashed, hung or hit a limit."""
    if fault.kind is FaultKind.ENV_EXCEPTION:
        return True
    is_external = has_chaos or fault.exit_signal in (signal.SIGKILL, signal.SIGTERM)
    return fault.kind in _CRASH_KINDS and not is_external


class FaultStreaks(dict[int, FaultStreak]):
    """The streak of each env that has one, by env id."""

    def count_episode(self, env_id: int) -> int:
        """Add the env's current episode to its streak, and return the streak's length."""
        streak = self.setdefault(env_id, FaultStreak())
        step_count = streak.step_count
        # Faults at the same step of each episode are related, however late that step is.
        if step_count >= _ISOLATED_FAULT_STEPS and streak.previous_step_count not in (
            0,  # The steps of a streak's first episode are not counted.
            step_count,
        ):
            streak.episode_count = 0
        streak.episode_count += 1
        streak.previous_step_count = step_count
        return streak.episode_count

    def record_fault(self, env_id: int) -> None:
        """Record that any fault has ended the env's episode, which is then not a clean one."""
        if streak := self.get(env_id):
            streak.step_count = 0

    def record_steps(
        self, env_ids: Iterable[int], done_flags: np.ndarray, rebuilt_ids: Container[int]
    ) -> None:
        """Count a step that is about to be sent, or end the streak if an episode has finished."""
        for env_id in env_ids:
            streak = self[env_id]
            if streak.step_count and done_flags[env_id]:
                del self[env_id]
            elif env_id not in rebuilt_ids:
                streak.step_count += 1

    def record_resets(self, env_ids: Iterable[int]) -> None:
        """End the streak of each env whose episode the trainer ends after a successful step."""
        for env_id in self.keys() & env_ids:
            if self[env_id].step_count:
                del self[env_id]


class ResetFaultStreaks(dict[int, tuple[int, int]]):
    """For each env whose latest resets raised, their number and the episode ends since the last.

    A new instance completes such a reset, so no episode is truncated and `FaultStreaks` sees none.
    """

    def count_reset(self, env_id: int) -> int:
        """Add a reset that raised to the env's streak, and return the streak's length."""
        reset_count = self.get(env_id, (0, 0))[0] + 1
        self[env_id] = reset_count, 0
        return reset_count

    def record_episode_ends(self, env_ids: Iterable[int]) -> None:
        """End a streak at the second episode end, which shows that a reset has succeeded."""
        for env_id in self.keys() & env_ids:
            reset_count, end_count = self.pop(env_id)
            if not end_count:
                self[env_id] = reset_count, 1
