"""Converts timestamps to running time: wall-clock time, minus the gaps in which no engine ran."""

import heapq
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

from agentenv.metrics import records
from agentenv.metrics.records import Record
from agentenv.report.fields import parse_timestamp

STREAM_NAMES = ("episodes", "samples", "values", "events")
_TAIL_BYTES = 2**18
RecordFilter = Callable[[Path, Record], bool]  # takes an engine directory and one of its records
TimedRecord = tuple[float, Record]  # a running time, and the record at that time


def _read_last_timestamp(engine_directory: Path, stream_name: str) -> float:
    """Return the latest timestamp at the end of the stream, or 0 if the stream is empty."""
    for path in reversed(records.list_segments(engine_directory, stream_name)):
        try:
            with path.open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                timestamps = [
                    parse_timestamp(record.get("time")) or 0
                    for record in records.parse_records(file)
                ]
        except FileNotFoundError:  # a running engine has just pruned the segment
            continue
        if timestamps:
            return max(timestamps)
    return 0


@dataclass
class ActivePeriod:
    """A period covered by engines whose lifetimes overlap, such as the ranks of one job."""

    start_time: float
    end_time: float
    offset_seconds: float  # the running time of all earlier periods
    engine_start_times: dict[Path, float]  # by engine directory

    def to_running_time(self, timestamp: float) -> float:
        return self.offset_seconds + max(0.0, timestamp - self.start_time)

    def read_engine_stream(
        self, engine_directory: Path, stream_name: str, record_filter: RecordFilter | None = None
    ) -> Iterator[TimedRecord]:
        """Yield one engine's records. One with no valid timestamp gets that of the previous one."""
        timestamp = self.engine_start_times[engine_directory]
        for record in records.read_stream(engine_directory, stream_name):
            timestamp = parse_timestamp(record.get("time")) or timestamp
            if record_filter is None or record_filter(engine_directory, record):
                yield self.to_running_time(timestamp), record


class RunClock:
    def __init__(self, descriptions: dict[Path, Record]) -> None:
        self.periods: list[ActivePeriod] = []
        lifetimes = []
        for directory, description in descriptions.items():
            end_time = max(_read_last_timestamp(directory, name) for name in STREAM_NAMES)
            start_time = parse_timestamp(description.get("started")) or end_time
            lifetimes.append((start_time, max(start_time, end_time), directory))
        for start_time, end_time, directory in sorted(lifetimes):
            if not self.periods or start_time > self.periods[-1].end_time:
                self.periods.append(ActivePeriod(start_time, end_time, self.total_seconds, {}))
            period = self.periods[-1]
            period.end_time = max(period.end_time, end_time)
            period.engine_start_times[directory] = start_time

    @property
    def total_seconds(self) -> float:
        if not self.periods:
            return 0.0
        return self.periods[-1].to_running_time(self.periods[-1].end_time)

    def read_stream(
        self, stream_name: str, record_filter: RecordFilter | None = None
    ) -> Iterator[TimedRecord]:
        """Yield the records of all engines, merged in order of running time."""
        for period in self.periods:
            streams = [
                period.read_engine_stream(directory, stream_name, record_filter)
                for directory in period.engine_start_times
            ]
            yield from heapq.merge(*streams, key=itemgetter(0))
