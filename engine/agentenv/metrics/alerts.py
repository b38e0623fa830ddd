"""Evaluates the alerts of the `[monitoring]` table against the engine's metrics.

An alert is inactive, pending or firing. It becomes pending when its metric crosses the threshold,
and firing when the metric has stayed past the threshold for the alert's `duration`. A value within
the threshold makes it inactive again. An interval in which the metric has no value changes nothing.
An `AlertEvent` is emitted on entering and on leaving the firing state.
"""

import logging
from collections import Counter, deque
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from agentenv.metrics.counters import EnvironmentMetrics, GuestMetrics
from agentenv.scenario.model import AlertConfig, MonitoringConfig

logger = logging.getLogger("agentenv")
# An alert on one of these fires below its threshold by default. Any other fires above it.
_HIGHER_IS_BETTER_METRICS = ("steps_per_second", "reward", "success_rate")
_RATE_WINDOW_SECONDS = 60.0
# For each metric that is a mean: the totals that are its numerator and its denominator.
_MEAN_METRICS = {
    "reward": ("total_return", "finite_return_count"),
    "success_rate": ("success_count", "judged_count"),
    "step_seconds": ("step_seconds", "step_count"),
    "reset_seconds": ("reset_seconds", "reset_count"),
    "checkpoint_seconds": ("checkpoint_seconds", "checkpoint_count"),
}


class AlertEvent(NamedTuple):
    """The argument of `on_alert`: an alert has started or stopped firing.

    Attributes:
        metric: The name of the alert's metric.
        severity: The alert's configured severity.
        is_firing: True if the alert has started firing, and False if it has stopped.
        value: The value of the metric in the latest interval.
        threshold: The alert's configured threshold.
        message: The text that is written to the log and to the run directory.
    """

    metric: str
    severity: str
    is_firing: bool
    value: float
    threshold: float
    message: str


class AlertEvaluator:
    def __init__(
        self,
        settings: MonitoringConfig,
        environment_metrics: Mapping[str, EnvironmentMetrics],
        guest_metrics: Collection[GuestMetrics],
    ) -> None:
        self._settings = settings
        self._environment_metrics = environment_metrics
        self._guest_metrics = guest_metrics
        # The time and the cumulative totals of each evaluation in the rate window.
        self._totals_history: deque[tuple[float, dict[str, float]]] = deque()
        self._threshold_crossing_times: dict[int, float] = {}  # by alert index
        self._firing_indices: set[int] = set()

    def _append_totals(self, step_count: int, now: float) -> None:
        totals: Counter[str] = Counter(engine_step_count=step_count)
        for metrics in self._environment_metrics.values():
            environment_totals: dict[str, Any] = {
                "total_return": metrics.episode_stats.total_return,
                "finite_return_count": metrics.episode_stats.finite_count,
                "judged_count": metrics.episode_stats.judged_count,
                "success_count": metrics.episode_stats.success_count,
                "restart_count": metrics.restart_count,
                "fault_count": metrics.fault_count,
            }
            for operation, histogram in metrics.latency_histograms.items():
                environment_totals[f"{operation}_count"] = histogram.sample_count
                environment_totals[f"{operation}_seconds"] = histogram.total_seconds
            totals.update(environment_totals)
        history = self._totals_history
        history.append((now, dict(totals)))
        while len(history) > 2 and history[1][0] <= now - _RATE_WINDOW_SECONDS:
            history.popleft()

    def _compute_metric_values(self) -> dict[str, float]:
        """Return each metric's value since the last evaluation. A mean of no samples is omitted."""
        _, oldest = self._totals_history[0]
        previous_time, previous = self._totals_history[-2]
        current_time, current = self._totals_history[-1]
        deltas = {name: current[name] - previous.get(name, 0) for name in current}
        guest_memory_mb = [metrics.usage.memory_bytes / 2**20 for metrics in self._guest_metrics]
        values = {
            "steps_per_second": deltas["engine_step_count"] / (current_time - previous_time),
            "memory_mb": sum(guest_memory_mb),
            "guest_memory_mb": max(guest_memory_mb, default=0),
            "restarts_per_minute": current["restart_count"] - oldest["restart_count"],
            "faults_per_minute": current["fault_count"] - oldest["fault_count"],
        }
        for name, (numerator, denominator) in _MEAN_METRICS.items():
            if deltas[denominator]:
                values[name] = deltas[numerator] / deltas[denominator]
        return values

    def evaluate_alerts(self, step_count: int, now: float) -> list[AlertEvent]:
        """Sample the metrics, and return an event for each alert that starts or stops firing."""
        self._append_totals(step_count, now)
        values = self._compute_metric_values() if len(self._totals_history) > 1 else {}
        events = (
            self._update_alert_state(index, alert, values[alert.metric], now)
            for index, alert in enumerate(self._settings.alerts)
            if alert.metric in values
        )
        return [event for event in events if event]

    def _update_alert_state(
        self, index: int, alert: AlertConfig, value: float, now: float
    ) -> AlertEvent | None:
        default_direction = "below" if alert.metric in _HIGHER_IS_BETTER_METRICS else "above"
        direction = alert.when or default_direction
        is_breached = value < alert.threshold if direction == "below" else value > alert.threshold
        if is_breached:
            breach_seconds = now - self._threshold_crossing_times.setdefault(index, now)
            if index in self._firing_indices or breach_seconds < alert.duration:
                return None
            self._firing_indices.add(index)
        else:
            self._threshold_crossing_times.pop(index, None)
            if index not in self._firing_indices:
                return None
            self._firing_indices.remove(index)
        is_firing = index in self._firing_indices
        state = direction if is_firing else f"no longer {direction}"
        message = f"{alert.severity}: {alert.metric} is {value:,.4g}, {state} {alert.threshold:g}"
        return AlertEvent(alert.metric, alert.severity, is_firing, value, alert.threshold, message)

    def notify_listeners(self, event: AlertEvent) -> None:
        """Log `event` and pass it to `on_alert`. An exception in that callback is only logged."""
        level = logging.getLevelNamesMapping()[event.severity.upper()]
        logger.log(level if event.is_firing else logging.INFO, "alert, %s", event.message)
        try:
            if self._settings.on_alert:
                self._settings.on_alert(event)
        except Exception:
            logger.exception("the on_alert callback raised an exception")
