"""Counters and latency histograms for each environment and each guest."""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from agentenv.backends.base import Guest
from agentenv.backends.processes import ResourceUsage
from agentenv.metrics.episode_stats import EpisodeStats
from agentenv.metrics.records import Record, truncate_middle

BUCKET_SECONDS = (
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
    5.0, 10.0, 30.0, 60.0, 300.0,
)  # fmt: skip
_MAX_BUFFERED_OUTPUT_BYTES = 64 << 10
# A cause includes the guest's traceback, which only the untrusted guest has truncated so far.
_MAX_CAUSE_LENGTH = 64 << 10


class Histogram:
    """A latency histogram with the upper bounds `BUCKET_SECONDS`, and one overflow bucket."""

    def __init__(self) -> None:
        self.bucket_counts = [0] * (len(BUCKET_SECONDS) + 1)
        self.total_seconds = 0.0

    def add_sample(self, seconds: float, count: int = 1) -> None:
        self.bucket_counts[bisect_left(BUCKET_SECONDS, seconds)] += count
        self.total_seconds += seconds * count

    def add_samples(self, seconds: np.ndarray) -> None:
        # Requests are sent in batches, so there are few distinct latencies.
        for value, count in zip(*np.unique(seconds, return_counts=True), strict=True):
            self.add_sample(float(value), int(count))

    @property
    def sample_count(self) -> int:
        return sum(self.bucket_counts)


@dataclass
class EnvironmentMetrics:
    """The totals of one environment, including its forks, since the engine started."""

    step_latency: Histogram = field(default_factory=Histogram)
    reset_latency: Histogram = field(default_factory=Histogram)
    checkpoint_latency: Histogram = field(default_factory=Histogram)
    episode_stats: EpisodeStats = field(default_factory=EpisodeStats)
    abandoned_count: int = 0  # episodes that the caller reset after a step and before their end
    restart_count: int = 0
    fault_count: int = 0
    usage: ResourceUsage = field(default_factory=ResourceUsage)
    sent_bytes: int = 0
    received_bytes: int = 0

    @property
    def latency_histograms(self) -> dict[str, Histogram]:
        """The histograms by operation, as the metric names have it."""
        return {
            "step": self.step_latency,
            "reset": self.reset_latency,
            "checkpoint": self.checkpoint_latency,
        }


class GuestMetrics:
    """The counters and the log of one guest, across its restarts.

    `event_queue` and `log_records` buffer records until the recorder writes them. If there is no
    run directory, `event_queue` is None and log records are discarded.
    """

    # Set by the guest manager. Returns the supervisor's state, and its current guest if any.
    get_state_and_guest: Callable[[], tuple[str, Guest | None]]

    def __init__(
        self,
        name: str,
        environment: str,
        environment_metrics: EnvironmentMetrics,
        event_queue: deque[Record] | None,
    ) -> None:
        self.name = name
        self.environment = environment
        self.environment_metrics = environment_metrics
        self.restart_count = self.sent_bytes = self.received_bytes = 0
        self.usage = ResourceUsage()
        self.log_records: deque[Record] = deque(maxlen=0 if event_queue is None else None)
        self._event_queue = event_queue
        self._output_buffer = bytearray()
        self._skipped_output_bytes = 0
        self._last_pid = 0
        self._last_process_usage = ResourceUsage()

    def log_event(self, event: str, text: str = "", **fields: Any) -> None:
        self.log_records.append({"time": time.time(), "event": event, "text": text, **fields})

    def record_restart(self, cause: str, lost_env_count: int) -> None:
        """Count and log a restart. It is logged as a fault if any env lost its episode."""
        cause = truncate_middle(cause, _MAX_CAUSE_LENGTH)
        self.restart_count += 1
        self.environment_metrics.restart_count += 1
        self.environment_metrics.fault_count += lost_env_count
        kind = "fault" if lost_env_count else "restart"
        self.log_event(kind, cause)
        if self._event_queue is not None:
            event = {"time": time.time(), "kind": kind, "env": self.name, "message": cause}
            self._event_queue.append(event)

    def record_output(self, data: bytes) -> None:
        """Buffer the guest's output. If the buffer overflows, the oldest bytes are skipped."""
        self._output_buffer += data[-_MAX_BUFFERED_OUTPUT_BYTES:]
        self._skipped_output_bytes += max(0, len(data) - _MAX_BUFFERED_OUTPUT_BYTES)
        if (excess_bytes := len(self._output_buffer) - _MAX_BUFFERED_OUTPUT_BYTES) > 0:
            del self._output_buffer[:excess_bytes]
            self._skipped_output_bytes += excess_bytes

    def flush_output(self) -> None:
        """Move the buffered output into one log record."""
        if self._output_buffer:
            skipped_bytes = self._skipped_output_bytes
            fields = {"skipped_bytes": skipped_bytes} if skipped_bytes else {}
            self.log_event("output", self._output_buffer.decode(errors="replace"), **fields)
            self._output_buffer = bytearray()
            self._skipped_output_bytes = 0

    def record_network_bytes(self, sent_bytes: int, received_bytes: int) -> None:
        for metrics in (self, self.environment_metrics):
            metrics.sent_bytes += sent_bytes
            metrics.received_bytes += received_bytes

    def record_usage(self, pid: int, process_usage: ResourceUsage) -> None:
        """Add a measurement of process `pid`. Counters accumulate across the guest's processes."""
        baseline = self._last_process_usage if pid == self._last_pid else ResourceUsage()
        delta = process_usage.subtract_usage(baseline)
        # Memory is a gauge, so the new value replaces that of any earlier process.
        delta = delta._replace(memory_bytes=process_usage.memory_bytes - self.usage.memory_bytes)
        self._last_pid, self._last_process_usage = pid, process_usage
        self.usage = self.usage.add_usage(delta)
        self.environment_metrics.usage = self.environment_metrics.usage.add_usage(delta)
