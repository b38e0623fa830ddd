"""Computes the statistics of an evaluation from its episodes."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from agentenv.metrics.episode_stats import FAULT, MAX_STEPS, Episode, EpisodeStats
from agentenv.metrics.records import finite_or_none

CONFIDENCE = 0.95


def compute_wilson_interval(success_count: int, trial_count: int) -> list[float]:
    """Return the bounds of the Wilson score interval, at the confidence level `CONFIDENCE`."""
    z_score = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    rate = success_count / trial_count
    weight = z_score * z_score / trial_count
    center = rate + weight / 2
    half_width = math.sqrt(weight * rate * (1 - rate) + weight * weight / 4)
    return [
        (center - half_width) / (1 + weight) if success_count else 0.0,
        (center + half_width) / (1 + weight) if success_count < trial_count else 1.0,
    ]


def _describe_distribution(values: list[Any]) -> dict[str, float | None]:
    array = np.array(values or [math.nan], float)
    with np.errstate(invalid="ignore", over="ignore"):
        statistics = {
            "mean": array.mean(),
            "std": array.std(ddof=1) if len(array) > 1 else math.nan,
            "min": array.min(),
            "median": np.median(array),
            "max": array.max(),
        }
    return {name: finite_or_none(float(value)) for name, value in statistics.items()}


def _compute_statistics(
    episodes: Sequence[Episode], is_judged: bool, usable_task_fraction: float = 1.0
) -> dict[str, Any]:
    stats = EpisodeStats.from_episodes(episodes, is_judged)
    completed_episodes = [episode for episode in episodes if episode.outcome != FAULT]
    failure_counts = Counter(
        episode.failure_reason or episode.outcome
        for episode in completed_episodes
        if is_judged and not episode.success
    )
    fault_counts = Counter(cause for episode in episodes for cause in episode.faults)
    # Each excluded task would have had as many episodes as a usable one.
    requested_count = stats.total_count / usable_task_fraction
    return {
        "episodes": stats.completed_count,
        "successes": stats.success_count if is_judged else None,
        "success_rate": stats.success_rate,
        "success_interval": (
            compute_wilson_interval(stats.success_count, stats.judged_count)
            if stats.judged_count
            else None
        ),
        "overall_success_rate": stats.success_count / requested_count if is_judged else None,
        "return": _describe_distribution([episode.total_reward for episode in completed_episodes]),
        "steps": _describe_distribution([episode.steps for episode in completed_episodes]),
        "failure_modes": dict(failure_counts.most_common()),
        "cut_at_max_steps": sum(episode.outcome == MAX_STEPS for episode in completed_episodes),
        "faults": fault_counts.total(),
        "fault_causes": dict(fault_counts.most_common()),
        "incomplete": stats.faulted_count,
    }


def summarize_episodes(episodes: Sequence[Episode], usable_task_fraction: float) -> dict[str, Any]:
    """Return one environment's statistics: in total, by task and by episode.

    Args:
        episodes: The environment's episodes, in seed order.
        usable_task_fraction: The fraction of its tasks that could be read and built.
    """
    is_judged = EpisodeStats.from_episodes(episodes).is_judged
    episodes_by_task = defaultdict(list)
    for episode in episodes:
        if episode.task is not None:
            episodes_by_task[episode.task].append(episode)
    return _compute_statistics(episodes, is_judged, usable_task_fraction) | {
        "tasks": {
            task: _compute_statistics(episodes_by_task[task], is_judged)
            for task in sorted(episodes_by_task)
        },
        # Columns use a fraction of the memory of one dict per episode.
        "by_episode": {
            "return": [finite_or_none(episode.total_reward) for episode in episodes],
            "steps": [None if episode.outcome == FAULT else episode.steps for episode in episodes],
            "outcome": [episode.outcome for episode in episodes],
            "success": [episode.success for episode in episodes],
            "failure_reason": [episode.failure_reason for episode in episodes],
            "task": [episode.task for episode in episodes],
        },
    }
