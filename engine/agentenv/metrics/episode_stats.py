"""Classifies and counts finished episodes, for the commands, records, reports and metrics."""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from agentenv.faults import Fault, FaultKind

# An episode's outcomes, as records and results store them.
TERMINATED, TRUNCATED, MAX_STEPS, FAULT = "terminated", "truncated", "max_steps", "fault"
_VERDICT_KEYS = ("success", "is_success")  # in order of precedence
CLASSIFIED_INFO_KEYS = (*_VERDICT_KEYS, "task", "failure_reason")
_MAX_LABEL_LENGTH = 500
_ENGINE_FAULT_KINDS = (FaultKind.RESTART_FAILED, FaultKind.RESTORE_FAILED, FaultKind.FROM_SAVE)


class Episode(NamedTuple):
    outcome: str
    total_reward: float = math.nan
    steps: int = 0
    success: bool | None = None  # None if it has no verdict
    task: str | None = None
    failure_reason: str | None = None
    faults: tuple[str, ...] = ()  # the cause for each attempt that ended in a declared fault


def format_label(value: Any) -> str | None:
    """Truncate and intern a value from a guest, since results keep one for each episode."""
    return None if value is None else sys.intern(str(value)[:_MAX_LABEL_LENGTH])


def sum_reward(reward: float | np.ndarray) -> float:
    """Return a step's reward as one number. A vector reward counts as the sum of its elements."""
    return float(reward.sum(dtype=float)) if isinstance(reward, np.ndarray) else reward


def is_action_fault(fault: Fault) -> bool:
    """Return whether a step's action may have caused `fault`, so that a policy could choose it.

    A guest names a task only if the task fails regardless of the agent's actions.
    """
    return not (fault.may_be_external or fault.task or fault.kind in _ENGINE_FAULT_KINDS)


def _read_verdict(info: Mapping[str, Any]) -> bool | None:
    """Return the success flag in `info`, or None if it has none.

    Only a boolean or a number is a verdict, since `bool("false")` and `bool(nan)` are True.
    """
    for key in _VERDICT_KEYS:
        value = info.get(key)
        if isinstance(value, np.generic | np.ndarray) and value.size == 1:
            value = value.item()
        if isinstance(value, int) or (isinstance(value, float) and not math.isnan(value)):
            return bool(value)
    return None


def classify_episode(
    total_reward: float,
    steps: int,
    info: Mapping[str, Any],
    *,
    terminated: bool,
    is_at_max_steps: bool = False,
    fault: Fault | str | None = None,
    success_return: float | None = None,
    requires_verdict: bool = False,
) -> Episode:
    """Return the outcome and the verdict of a finished episode.

    Args:
        total_reward: The episode's return.
        steps: The episode's length.
        info: The info of its last step, of which only `CLASSIFIED_INFO_KEYS` are read.
        terminated: Whether the env terminated it.
        is_at_max_steps: Whether the caller ended it at a step limit, and the env did not.
        fault: The fault that the engine declared, or its text from a record. An env can set
            `info["fault"]` too, so that key is not evidence of one.
        success_return: If given, success is a return of at least this, regardless of `info`.
        requires_verdict: Whether an episode with no verdict is a failure, as in a task env.
    """
    if fault is not None:
        task = format_label(info.get("task", fault.task if isinstance(fault, Fault) else None))
        cause = str(fault)[:_MAX_LABEL_LENGTH]
        return Episode(FAULT, total_reward, steps, task=task, faults=(cause,))
    outcome = TERMINATED if terminated else MAX_STEPS if is_at_max_steps else TRUNCATED
    if not (info or is_at_max_steps or requires_verdict) and success_return is None:
        return Episode(outcome, total_reward, steps)  # the usual case while training
    success = _read_verdict(info) if success_return is None else total_reward >= success_return
    if success is None and requires_verdict:
        success = False
    reason = MAX_STEPS if outcome == MAX_STEPS else format_label(info.get("failure_reason"))
    task = format_label(info.get("task"))
    return Episode(outcome, total_reward, steps, success, task, None if success else reason)


@dataclass(slots=True)
class EpisodeStats:
    """Running totals of episodes, in constant memory.

    An episode that ended in a fault is in `faulted_count`, and in no other total. If any episode
    has a verdict, those with none have failed: many envs set `info["success"]` only on success.
    """

    completed_count: int = 0
    faulted_count: int = 0
    verdict_count: int = 0
    success_count: int = 0
    non_finite_count: int = 0  # completed episodes whose return is NaN or infinite
    total_length: float = 0
    total_return: float = 0.0  # of the finite returns
    min_return: float = math.inf
    max_return: float = -math.inf
    is_known_judged: bool = False  # set for a subset, such as one task, of judged episodes

    @classmethod
    def from_episodes(cls, episodes: Iterable[Episode], is_known_judged: bool = False) -> Self:
        stats = cls(is_known_judged=is_known_judged)
        for episode in episodes:
            stats.add_episode(episode)
        return stats

    def add_episode(self, episode: Episode) -> None:
        outcome, total_reward, steps, success, _, _, _ = episode
        if outcome == FAULT:
            self.faulted_count += 1
            return
        # Incremented first, so that another thread never reads more successes than episodes.
        self.completed_count += 1
        self.total_length += steps
        if math.isfinite(total_reward):
            self.total_return += total_reward
        else:
            self.non_finite_count += 1
        if total_reward < self.min_return:
            self.min_return = total_reward
        if total_reward > self.max_return:
            self.max_return = total_reward
        if success is not None:
            self.verdict_count += 1
            self.success_count += success

    @property
    def total_count(self) -> int:
        return self.completed_count + self.faulted_count

    @property
    def finite_count(self) -> int:
        return self.completed_count - self.non_finite_count

    @property
    def is_judged(self) -> bool:
        return self.is_known_judged or self.verdict_count > 0

    @property
    def judged_count(self) -> int:
        """The denominator of the success rate."""
        return self.completed_count if self.is_judged else 0

    @property
    def failure_count(self) -> int:
        return self.judged_count - self.success_count

    @property
    def success_rate(self) -> float | None:
        return _divide_or_none(self.success_count, self.judged_count)

    @property
    def mean_length(self) -> float | None:
        return _divide_or_none(self.total_length, self.completed_count)

    @property
    def mean_finite_return(self) -> float | None:
        """The mean of the finite returns, for output that also shows `non_finite_count`."""
        return _divide_or_none(self.total_return, self.finite_count)

    @property
    def mean_return(self) -> float | None:
        """The mean return, or None if any return is not finite."""
        return None if self.non_finite_count else self.mean_finite_return


def _divide_or_none(total: float, count: int) -> float | None:
    return total / count if count else None
