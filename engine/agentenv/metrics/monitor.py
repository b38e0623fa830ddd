"""Collects an engine's metrics, and exports them to the run directory, alerts and Prometheus."""

import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio
import anyio.to_thread

from agentenv.backends.base import Guest
from agentenv.backends.processes import ResourceUsage
from agentenv.metrics import live_runs
from agentenv.metrics.alerts import AlertEvaluator
from agentenv.metrics.counters import EnvironmentMetrics, GuestMetrics
from agentenv.metrics.recorder import RunRecorder
from agentenv.metrics.records import Record
from agentenv.scenario.model import MonitoringConfig, Options
from agentenv.utils.task_groups import open_task_group, sleep_after_work

_WRITE_INTERVAL = 0.5
_STATUS_TIMEOUT = 5.0
# The CPU time to measure one guest. Any further wall-clock time is spent waiting for a CPU.
_MAX_MEASURE_SECONDS_PER_GUEST = 0.001
MeasureGuests = Callable[[Sequence[Guest]], Awaitable[list[ResourceUsage]]]


class Monitor:
    def __init__(self, group_options: Sequence[Options], measure_guests: MeasureGuests) -> None:
        """The first `run_dir` and the first `monitoring` in `group_options` apply to all groups."""
        self.environment_metrics: dict[str, EnvironmentMetrics] = defaultdict(EnvironmentMetrics)
        self.guest_metrics: dict[GuestMetrics, None] = {}  # an ordered set
        self.recorder = next(
            (RunRecorder(options) for options in group_options if options.run_dir), None
        )
        settings = next(
            (options.monitoring for options in group_options if options.monitoring), None
        )
        # Counting episodes and latencies slows each step, so it is off unless they have an output.
        self.is_counting = bool(self.recorder or settings)
        self.settings = settings or MonitoringConfig()
        self.metrics_url: str | None = None
        self.start_time = time.time()
        self.step_count = 0
        self._measure_guests = measure_guests
        self._is_memory_requested = False
        self._measure_lock = anyio.Lock()
        self._removed_guests: list[GuestMetrics] = []  # whose last log records are not yet written

    def add_guest(self, name: str, environment: str) -> GuestMetrics:
        event_queue = self.recorder.events if self.recorder else None
        metrics = GuestMetrics(
            name, environment, self.environment_metrics[environment], event_queue
        )
        self.guest_metrics[metrics] = None
        return metrics

    def remove_guest(self, metrics: GuestMetrics) -> None:
        metrics.record_usage(0, ResourceUsage())  # subtracts its memory from its environment's
        del self.guest_metrics[metrics]
        if self.recorder:
            self._removed_guests.append(metrics)

    def get_memory_bytes(self) -> int:
        """Return the last measured memory of all guests, and enable measurement. Thread-safe."""
        self._is_memory_requested = True
        all_metrics = list(self.environment_metrics.values())
        return sum(metrics.usage.memory_bytes for metrics in all_metrics)

    async def measure_usage(self) -> float:
        """Update each guest's resource usage, and return the estimated CPU time of doing so."""
        async with self._measure_lock:
            guests = {
                metrics: guest
                for metrics in self.guest_metrics
                if (guest := metrics.get_state_and_guest()[1])
            }
            start_time = time.monotonic()
            usages = await self._measure_guests(list(guests.values()))
            for (metrics, guest), usage in zip(guests.items(), usages, strict=True):
                if metrics in self.guest_metrics:
                    metrics.record_usage(guest.process.pid, usage)
            return min(time.monotonic() - start_time, len(guests) * _MAX_MEASURE_SECONDS_PER_GUEST)

    async def _measure_periodically(self) -> None:
        while True:
            while not (self.is_counting or self._is_memory_requested):
                await anyio.sleep(_WRITE_INTERVAL)
            await sleep_after_work(await self.measure_usage(), self.settings.interval)

    def _create_sample(self) -> Record:
        all_metrics = list(self.environment_metrics.values())
        return {
            "time": time.time(),
            "steps": self.step_count,
            "episodes": sum(metrics.episode_stats.completed_count for metrics in all_metrics),
            "abandoned": sum(metrics.abandoned_count for metrics in all_metrics),
            "restarts": sum(metrics.restart_count for metrics in all_metrics),
            "faults": sum(metrics.fault_count for metrics in all_metrics),
            "cpu_seconds": round(sum(metrics.usage.cpu_seconds for metrics in all_metrics), 2),
            "guests": len(self.guest_metrics),
            "memory_bytes": self.get_memory_bytes(),
        }

    async def _write_records(self, recorder: RunRecorder) -> None:
        removed_guests, self._removed_guests = self._removed_guests, []
        all_metrics = [*removed_guests, *self.guest_metrics]
        for metrics in all_metrics:
            metrics.flush_output()
        logs = [
            (metrics.name, metrics.log_records) for metrics in all_metrics if metrics.log_records
        ]
        await anyio.to_thread.run_sync(recorder.write_records, logs)
        for metrics in removed_guests:
            recorder.discard_log_writer(metrics.name)

    async def _write_periodically(self, recorder: RunRecorder) -> None:
        while True:
            await anyio.sleep(_WRITE_INTERVAL)
            await self._write_records(recorder)

    async def _sample_periodically(self) -> None:
        """Record a sample and evaluate the alerts, once in each interval."""
        evaluator = AlertEvaluator(self.settings, self.environment_metrics, self.guest_metrics)
        while True:
            if self.recorder:
                self.recorder.samples.append(self._create_sample())
            for event in evaluator.evaluate_alerts(self.step_count, time.monotonic()):
                if self.recorder:
                    record = {"kind": "alert", "env": None, "message": event.message}
                    self.recorder.events.append({"time": time.time(), **record})
                await anyio.to_thread.run_sync(
                    evaluator.notify_listeners, event, abandon_on_cancel=True
                )
            await anyio.sleep(self.settings.interval)

    async def get_status(self) -> dict[str, Any]:
        """Return this engine's entry in `agentenv ps --json`."""
        with anyio.move_on_after(_STATUS_TIMEOUT):  # on timeout, the last measurement is reported
            await self.measure_usage()
        return {
            "started": self.start_time,
            "run_dir": self.recorder and str(self.recorder.run_directory),
            "metrics_url": self.metrics_url,
            "steps": self.step_count,
            "guests": [_get_guest_status(metrics) for metrics in self.guest_metrics],
        }

    async def run(self) -> None:
        """Measure and sample until cancelled. Call this after the guests have started."""
        async with open_task_group(wait=True) as task_group:
            task_group.start_soon(self._measure_periodically)
            if self.is_counting:
                task_group.start_soon(self._sample_periodically)

    @asynccontextmanager
    async def open_outputs(self) -> AsyncIterator[None]:
        """Serve Prometheus and `agentenv ps`, and write records, until the context exits.

        The context must enclose the lifetime of all guests, so that a failed start and a guest's
        final output are recorded too.
        """
        with contextlib.ExitStack() as exit_stack:
            if self.settings.port is not None:
                from agentenv.metrics import prometheus

                endpoint = prometheus.serve_metrics(
                    self.settings, self.environment_metrics, self.guest_metrics
                )
                self.metrics_url = exit_stack.enter_context(endpoint)
            try:
                async with open_task_group() as task_group:
                    task_group.start_soon(live_runs.serve_status, self.get_status)
                    if self.recorder:
                        task_group.start_soon(self._write_periodically, self.recorder)
                    yield
            finally:
                if self.recorder:
                    self.recorder.samples.append(self._create_sample())
                    with anyio.CancelScope(shield=True):
                        await self._write_records(self.recorder)


def _get_guest_status(metrics: GuestMetrics) -> dict[str, Any]:
    state, guest = metrics.get_state_and_guest()
    return {
        "name": metrics.name,
        "environment": metrics.environment,
        "state": state,
        "pid": guest and guest.process.pid,
        "node": guest and guest.node_id,
        "cpu_seconds": metrics.usage.cpu_seconds,
        "memory_bytes": metrics.usage.memory_bytes,
        "restarts": metrics.restart_count,
    }
