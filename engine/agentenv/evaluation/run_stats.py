"""Tracks the progress of one environment in `run` or `eval`, in constant memory."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Self

from agentenv.metrics.episode_stats import TERMINATED, Episode, EpisodeStats
from agentenv.metrics.records import finite_or_none
from agentenv.vector.controller import VectorController

# From a key in `run.save`, which is part of the file format, to the attribute that it stores.
_SAVED_RUN_FIELDS = {
    "id": "id",
    "envs": "env_count",
    "backend": "backend",
    "wanted_episodes": "requested_episode_count",
    "steps": "step_count",
    "restarts": "restart_count",
    "action_faults": "action_fault_count",
    "unfinished": "unfinished_count",
    "set_aside": "excluded_tasks",
}
_SAVED_EPISODE_FIELDS = {
    "episodes": "completed_count",
    "judged": "verdict_count",
    "succeeded": "success_count",
    "non_finite_returns": "non_finite_count",
    "total_length": "total_length",
    "total_return": "total_return",
    "min_return": "min_return",
    "max_return": "max_return",
}


@dataclass
class RunStats:
    """One environment's totals. An episode that ends in a fault counts as a fault, and is rerun."""

    id: str
    env_count: int
    backend: str
    requested_episode_count: int | None
    step_count: int = 0
    restart_count: int = 0  # includes exact recoveries
    action_fault_count: int = 0  # faults that the policy may have caused
    unfinished_count: int = 0  # episodes in progress when the run stopped
    excluded_tasks: dict[str, str] = field(default_factory=dict)  # the reason for each task
    episode_stats: EpisodeStats = field(default_factory=EpisodeStats)
    fault_counts: Counter[str] = field(default_factory=Counter)  # by cause

    @classmethod
    def from_controller(cls, controller: VectorController, episode_count: int | None) -> Self:
        guest_handle = controller.guest_handles[0]
        return cls(guest_handle.group.id, controller.env_count, guest_handle.backend, episode_count)

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        """Load the result of `to_saved`. Older saves list every episode instead of the totals."""
        stats = EpisodeStats(
            **{name: saved[key] for key, name in _SAVED_EPISODE_FIELDS.items() if key in saved}
        )
        columns = (saved.get(key, ()) for key in ("returns", "lengths", "successes"))
        for total_reward, steps, success in zip_longest(*columns):
            stats.add_episode(Episode(TERMINATED, total_reward, steps, success))
        fields = {name: saved[key] for key, name in _SAVED_RUN_FIELDS.items() if key in saved}
        return cls(**fields, episode_stats=stats, fault_counts=Counter(saved["faults"]))

    def to_saved(self) -> dict[str, Any]:
        stats = self.episode_stats
        return {
            **{key: getattr(self, name) for key, name in _SAVED_RUN_FIELDS.items()},
            **{key: getattr(stats, name) for key, name in _SAVED_EPISODE_FIELDS.items()},
            "faults": dict(self.fault_counts),
        }

    def get_summary(self) -> dict[str, Any]:
        """Return this environment's entry in the result of `agentenv run`. Thread-safe."""
        stats = self.episode_stats
        fault_counts = Counter(dict(self.fault_counts))  # `dict` copies atomically
        mean_return = stats.mean_return
        started_count = stats.completed_count + fault_counts.total() + self.unfinished_count
        return {
            "id": self.id,
            "backend": self.backend,
            "envs": self.env_count,
            "episodes": stats.completed_count,
            "steps": self.step_count,
            "mean_return": None if mean_return is None else finite_or_none(mean_return),
            "min_return": finite_or_none(stats.min_return),
            "max_return": finite_or_none(stats.max_return),
            "mean_length": stats.mean_length,
            "success_rate": stats.success_rate,
            "overall_success_rate": stats.success_count / started_count
            if stats.is_judged
            else None,
            "unfinished": self.unfinished_count,
            "set_aside": self.excluded_tasks,
            "faults": fault_counts.total(),
            "action_faults": self.action_fault_count,
            "restarts": self.restart_count,
            "fault_causes": dict(fault_counts.most_common()),
        }
