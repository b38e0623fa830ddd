"""Aggregates a run's episode records by environment and by task."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from agentenv.metrics.episode_stats import (
    FAULT,
    TERMINATED,
    Episode,
    EpisodeStats,
    classify_episode,
)
from agentenv.metrics.records import Record
from agentenv.report.bounded import BinnedSeries, BoundedCounter
from agentenv.report.clock import TimedRecord
from agentenv.report.fields import format_line, parse_number

_MAX_ENVIRONMENTS = 100
_MAX_TASKS = 20_000
_OVERFLOW_NAME = "(all others)"  # for the environments beyond `_MAX_ENVIRONMENTS`
_format_line_cached = lru_cache(4096)(format_line)
TaskKey = tuple[str, str]  # an environment name and a task name


def _format_name(value: Any) -> str:
    # A string is truncated first, to bound the size of the cache's keys.
    return _format_line_cached(value[:200]) if isinstance(value, str) else format_line(value)


def _classify_record(record: Record) -> Episode:
    total_reward = parse_number(record.get("return"))
    outcome = record.get("outcome")
    return classify_episode(
        math.nan if total_reward is None else total_reward,
        int(parse_number(record.get("length")) or 0),
        record,
        terminated=outcome == TERMINATED,
        fault=_format_name(record.get("fault") or "(no cause given)") if outcome == FAULT else None,
    )


class ResultRow:
    """One row of a results table."""

    def __init__(self) -> None:
        self.stats = EpisodeStats()
        self.last_failure_reason: str | None = None

    def add_episode(self, episode: Episode) -> None:
        self.stats.add_episode(episode)


class EnvironmentResultRow(ResultRow):
    """An environment's row, with the series for its charts."""

    def __init__(self) -> None:
        super().__init__()
        self.series = {name: BinnedSeries(bin_width=1) for name in ("reward", "length", "success")}
        # Episodes with no verdict have failed only if another has one, which may come later.
        self.unjudged_reasons: BoundedCounter[tuple[str, str]] = BoundedCounter()

    def add_episode(self, episode: Episode) -> None:
        super().add_episode(episode)
        if episode.outcome == FAULT:
            return
        episode_number = self.stats.total_count
        if not math.isnan(episode.total_reward):
            self.series["reward"].add_point(episode_number, episode.total_reward)
        self.series["length"].add_point(episode_number, episode.steps)
        self.series["success"].add_point(episode_number, bool(episode.success))


class EpisodeSummary:
    """The results of all episodes. One that ended in a fault is in no mean or rate."""

    def __init__(self, timed_records: Iterable[TimedRecord]) -> None:
        self.environments: dict[str, EnvironmentResultRow] = {}
        self.tasks: dict[TaskKey, ResultRow] = {}
        # The keys of both are an environment name and a text.
        self.failure_reasons: BoundedCounter[tuple[str, str]] = BoundedCounter()
        self.fault_causes: BoundedCounter[tuple[str, str]] = BoundedCounter()
        self.untracked_episode_count = 0  # of the tasks beyond `_MAX_TASKS`
        for _, record in timed_records:
            self._add_record(record)
        self._resolve_missing_verdicts()
        all_stats = [environment.stats for environment in self.environments.values()]
        self.total_count = sum(stats.total_count for stats in all_stats)
        self.non_finite_count = sum(stats.non_finite_count for stats in all_stats)

    def _resolve_missing_verdicts(self) -> None:
        """Count episodes with no verdict as failures, in each environment that has a verdict."""
        for environment in self.environments.values():
            if environment.stats.is_judged:
                self.failure_reasons.merge_counts(environment.unjudged_reasons)
            else:
                environment.series["success"] = BinnedSeries()
        for (environment_name, _), row in self.tasks.items():
            row.stats.is_known_judged = self.environments[environment_name].stats.is_judged
            if not row.stats.is_judged:
                row.last_failure_reason = None

    def _get_or_create_rows(self, record: Record) -> tuple[str, list[ResultRow]]:
        """Return the environment's name, and its row followed by the task's row if there is one."""
        name = _format_name(record.get("environment"))
        if name not in self.environments:
            name = name if len(self.environments) < _MAX_ENVIRONMENTS else _OVERFLOW_NAME
            if name not in self.environments:
                self.environments[name] = EnvironmentResultRow()
        rows: list[ResultRow] = [self.environments[name]]
        if record.get("task") is not None:
            key = name, _format_name(record["task"])
            if key not in self.tasks and len(self.tasks) < _MAX_TASKS:
                self.tasks[key] = ResultRow()
            if key in self.tasks:
                rows.append(self.tasks[key])
            else:
                self.untracked_episode_count += 1
        return name, rows

    def _add_record(self, record: Record) -> None:
        environment_name, rows = self._get_or_create_rows(record)
        episode = _classify_record(record)
        for row in rows:
            row.add_episode(episode)
        if episode.outcome == FAULT:
            self.fault_causes.count_key((environment_name, episode.faults[0]))
        elif not episode.success:
            reason = _format_name(episode.failure_reason or "(no reason given)")
            rows[-1].last_failure_reason = reason
            if episode.success is None:
                reasons = self.environments[environment_name].unjudged_reasons
            else:
                reasons = self.failure_reasons
            reasons.count_key((environment_name, reason))

    def list_tasks_worst_first(self) -> list[tuple[TaskKey, ResultRow]]:
        def get_sort_key(item: tuple[TaskKey, ResultRow]) -> tuple[Any, ...]:
            key, row = item
            return (
                row.stats.success_rate or 0,
                -row.stats.faulted_count,
                -row.stats.total_count,
                key,
            )

        return sorted(self.tasks.items(), key=get_sort_key)
