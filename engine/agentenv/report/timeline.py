"""Aggregates a run's time series: throughput and memory, logged values, and events."""

from collections import Counter, deque
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path

import numpy as np

from agentenv.metrics import records
from agentenv.report.bounded import BinnedSeries, FloatArray
from agentenv.report.clock import STREAM_NAMES, ActivePeriod, RunClock, TimedRecord
from agentenv.report.fields import format_line, parse_number

_TIME_BIN_COUNT = 600
_MAX_VALUE_NAMES = 100
_LISTED_EVENTS_PER_END = 25  # of each kind, at both the start and the end of the run
_COUNTER_NAMES = ("steps", "episodes", "abandoned", "restarts", "faults", "cpu_seconds")
EVENT_KINDS = ("fault", "restart", "alert")


def _has_pruned_segments(engine_directory: Path, stream_name: str) -> bool:
    paths = records.list_segments(engine_directory, stream_name)
    if not paths:
        return False
    last_segment_number = int(paths[-1].suffixes[-2][1:])
    return last_segment_number > len(paths)


def list_pruned_streams(engine_directories: list[Path]) -> list[str]:
    return [
        name
        for name in STREAM_NAMES
        if any(_has_pruned_segments(directory, name) for directory in engine_directories)
    ]


class LoadTimeline:
    """Throughput and memory in equal bins of running time, summed over concurrent engines."""

    def __init__(self, clock: RunClock) -> None:
        self.bin_edges = np.linspace(0, clock.total_seconds, _TIME_BIN_COUNT + 1)
        self.throughput = np.full(_TIME_BIN_COUNT, np.nan)
        self.memory = np.full(_TIME_BIN_COUNT, np.nan)
        self.totals = dict.fromkeys(_COUNTER_NAMES, 0.0)
        self.peak_memory = 0.0
        for period in clock.periods:
            for directory in period.engine_start_times:
                self._add_engine(period, directory)
        self.peak_memory = float(np.nanmax([self.peak_memory, *self.memory]))

    def _add_engine(self, period: ActivePeriod, directory: Path) -> None:
        throughput_series, memory_series = BinnedSeries(), BinnedSeries()
        totals = dict.fromkeys(_COUNTER_NAMES, 0.0)
        # If the first samples were pruned, the steps before the oldest one have no known time.
        start_time = None
        if not _has_pruned_segments(directory, "samples"):
            start_time = period.to_running_time(period.engine_start_times[directory])
        last_time, last_step_count = start_time, 0.0
        for time, sample in period.read_engine_stream(directory, "samples"):
            totals = {name: parse_number(sample.get(name)) or totals[name] for name in totals}
            if memory_bytes := parse_number(sample.get("memory_bytes")):
                memory_series.add_point(time, memory_bytes)
                self.peak_memory = max(self.peak_memory, memory_bytes)
            if last_time is None:
                start_time = time
            elif time > last_time:
                steps_per_second = (totals["steps"] - last_step_count) / (time - last_time)
                throughput_series.add_point(time, steps_per_second)
            else:
                continue
            last_time, last_step_count = time, totals["steps"]
        for name, total in totals.items():
            self.totals[name] += total
        if start_time is not None and last_time is not None:
            time_range = start_time, last_time
            throughput, memory = throughput_series.get_bins(), memory_series.get_bins()
            self._add_resampled(self.throughput, time_range, throughput.x_mean, throughput.y_mean)
            self._add_resampled(self.memory, time_range, memory.x_mean, memory.y_max)

    def _add_resampled(
        self,
        target: FloatArray,
        time_range: tuple[float, float],
        times: FloatArray,
        values: FloatArray,
    ) -> None:
        """Add `values` to the bins of `target` within `time_range`.

        A sample covers the interval since the previous one, so each bin takes the next sample.
        """
        if len(times):
            start_time, end_time = time_range
            bin_centers = (self.bin_edges[:-1] + self.bin_edges[1:]) / 2
            is_in_range = (bin_centers > start_time) & (bin_centers <= end_time)
            indices = np.minimum(np.searchsorted(times, bin_centers[is_in_range]), len(times) - 1)
            target[is_in_range] = np.nan_to_num(target[is_in_range]) + values[indices]


@dataclass
class ValueSeries:
    """The values that the trainer logged under one name."""

    finite_points: BinnedSeries = field(default_factory=BinnedSeries)
    non_finite_points: BinnedSeries = field(default_factory=BinnedSeries)  # only x is meaningful
    last_value: float | None = None


class LoggedValues:
    """The values that the trainer passed to `envs.log`."""

    def __init__(self, clock: RunClock) -> None:
        self.series_by_name: dict[str, ValueSeries] = {}
        self.untracked_count = 0  # values whose names are beyond `_MAX_VALUE_NAMES`
        for time, record in clock.read_stream("values"):
            if isinstance(record.get("values"), dict):
                for name, value in record["values"].items():
                    self._add_value(time, format_line(name), parse_number(value))

    def _add_value(self, time: float, name: str, value: float | None) -> None:
        if name not in self.series_by_name:
            # Losses have a higher limit, so that a large number of other names cannot exclude them.
            if len(self.series_by_name) >= _MAX_VALUE_NAMES * (2 if _is_loss(name) else 1):
                self.untracked_count += 1
                return
            self.series_by_name[name] = ValueSeries()
        series = self.series_by_name[name]
        series.last_value = value
        points = series.non_finite_points if value is None else series.finite_points
        points.add_point(time, value or 0)

    def list_losses_first(self) -> list[tuple[str, ValueSeries]]:
        return sorted(self.series_by_name.items(), key=lambda item: not _is_loss(item[0]))


def _is_loss(name: str) -> bool:
    return "loss" in name.lower()


class EventTimeline:
    """The times of all faults, restarts and alerts, and the records of the first and last ones."""

    def __init__(self, clock: RunClock) -> None:
        self.times = {kind: BinnedSeries() for kind in EVENT_KINDS}
        self.counts: Counter[str] = Counter()
        # The limits apply to each kind, so that many restarts cannot displace a single alert.
        first_events: dict[str, list[TimedRecord]] = {kind: [] for kind in EVENT_KINDS}
        last_events = {
            kind: deque[TimedRecord](maxlen=_LISTED_EVENTS_PER_END) for kind in EVENT_KINDS
        }
        for time, event in clock.read_stream("events"):
            if (kind := event.get("kind")) in EVENT_KINDS:
                self.counts[kind] += 1
                self.times[kind].add_point(time, 0)
                if len(first_events[kind]) < _LISTED_EVENTS_PER_END:
                    first_events[kind].append((time, event))
                else:
                    last_events[kind].append((time, event))
        self.listed_events: list[TimedRecord] = []
        for kind in EVENT_KINDS:
            self.listed_events += [*first_events[kind], *last_events[kind]]
        self.listed_events.sort(key=itemgetter(0))
