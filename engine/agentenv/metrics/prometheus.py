"""Serves the engine's metrics over HTTP, in the Prometheus exposition format."""

import contextlib
import itertools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from operator import attrgetter

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from agentenv.errors import BackendError
from agentenv.metrics.counters import BUCKET_SECONDS, EnvironmentMetrics, GuestMetrics
from agentenv.metrics.records import FORK_PREFIX
from agentenv.scenario.model import MonitoringConfig

logger = logging.getLogger("agentenv")
_MAX_ENVIRONMENT_SERIES = 100
_OVERFLOW_LABEL = "(the rest)"  # the sum of the environments beyond `_MAX_ENVIRONMENT_SERIES`
_BUCKET_BOUNDS = [*map(str, BUCKET_SECONDS), "+Inf"]

# From a metric's name to the attribute that holds its value, and its help text. A name that ends
# in `_total` is a counter, and any other is a gauge.
MetricDefinitions = dict[str, tuple[str, str]]

# Both `EnvironmentMetrics` and `GuestMetrics` have these attributes.
_RESOURCE_METRICS: MetricDefinitions = {
    "cpu_seconds_total": ("usage.cpu_seconds", "CPU time."),
    "memory_bytes": ("usage.memory_bytes", "Proportional set size (PSS)."),
    "read_bytes_total": ("usage.read_bytes", "Bytes read by system calls."),
    "written_bytes_total": ("usage.written_bytes", "Bytes written by system calls."),
    "disk_read_bytes_total": ("usage.disk_read_bytes", "Bytes read from storage."),
    "disk_written_bytes_total": ("usage.disk_written_bytes", "Bytes written to storage."),
    "network_sent_bytes_total": ("sent_bytes", "Bytes sent through the host."),
    "network_received_bytes_total": ("received_bytes", "Bytes received through the host."),
    "restarts_total": ("restart_count", "Restarts, with or without an exact recovery."),
}
_EPISODE_METRICS: MetricDefinitions = {
    "episodes_total": ("episode_stats.completed_count", "Episodes that ended without a fault."),
    "faulted_episodes_total": ("episode_stats.faulted_count", "Episodes that ended in a fault."),
    "abandoned_episodes_total": ("abandoned_count", "Episodes that were reset before their end."),
    "reward": ("episode_stats.total_return", "Sum of finite episode returns. It can decrease."),
    "judged_episodes_total": (
        "episode_stats.judged_count",
        "Completed episodes, or 0 until one of them has a verdict.",
    ),
    "successes_total": ("episode_stats.success_count", "Episodes that succeeded."),
    "faults_total": ("fault_count", "Declared faults."),
}
_LATENCY_HELP_TEXTS = {
    "step": "Time from a step call until its result is returned.",
    "reset": "Time from a reset call until its result is returned.",
    "checkpoint": "Time that a guest takes to create one checkpoint.",
}


def _create_metric_families(
    name_prefix: str,
    definitions: MetricDefinitions,
    label_name: str,
    sources_by_label: Mapping[str, Sequence[EnvironmentMetrics | GuestMetrics]],
) -> Iterator[Metric]:
    """Yield a family for each definition. A series is the sum of the sources for its label."""
    for name, (attribute, help_text) in definitions.items():
        family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = family_type(name_prefix + name, help_text, labels=[label_name])
        for label, sources in sources_by_label.items():
            family.add_metric([label], sum(map(attrgetter(attribute), sources)))
        yield family


def _create_latency_families(
    sources_by_label: Mapping[str, Sequence[EnvironmentMetrics]],
) -> Iterator[Metric]:
    for operation, help_text in _LATENCY_HELP_TEXTS.items():
        name = f"agentenv_{operation}_seconds"
        family = HistogramMetricFamily(name, help_text, labels=["environment"])
        for label, sources in sources_by_label.items():
            histograms = [metrics.latency_histograms[operation] for metrics in sources]
            count_lists = [histogram.bucket_counts for histogram in histograms]
            bucket_counts = map(sum, zip(*count_lists, strict=True))
            buckets = list(zip(_BUCKET_BOUNDS, itertools.accumulate(bucket_counts), strict=True))
            total_seconds = sum(histogram.total_seconds for histogram in histograms)
            family.add_metric([label], buckets, total_seconds)
        yield family


class _EngineCollector(Collector):
    def __init__(
        self,
        environment_metrics: Mapping[str, EnvironmentMetrics],
        guest_metrics: Collection[GuestMetrics],
        max_guest_series: int,
    ) -> None:
        self._environment_metrics = environment_metrics
        self._guest_metrics = guest_metrics
        self._max_guest_series = max_guest_series

    def _group_environments_by_label(self) -> dict[str, list[EnvironmentMetrics]]:
        items = list(self._environment_metrics.items())
        by_label = {name: [metrics] for name, metrics in items[:_MAX_ENVIRONMENT_SERIES]}
        if overflow := [metrics for _, metrics in items[_MAX_ENVIRONMENT_SERIES:]]:
            by_label[_OVERFLOW_LABEL] = overflow
        return by_label

    def collect(self) -> Iterator[Metric]:
        environments_by_label = self._group_environments_by_label()
        guests = list(self._guest_metrics)
        yield GaugeMetricFamily("agentenv_guests", "Guests, including forks.", len(guests))
        yield from _create_metric_families(
            "agentenv_", _RESOURCE_METRICS | _EPISODE_METRICS, "environment", environments_by_label
        )
        # Forks are short-lived, so a series for each would make the cardinality unbounded.
        non_forks = [guest for guest in guests if not guest.name.startswith(FORK_PREFIX)]
        guests_by_label = {guest.name: [guest] for guest in non_forks[: self._max_guest_series]}
        yield from _create_metric_families(
            "agentenv_guest_", _RESOURCE_METRICS, "guest", guests_by_label
        )
        yield from _create_latency_families(environments_by_label)


@contextlib.contextmanager
def serve_metrics(
    settings: MonitoringConfig,
    environment_metrics: Mapping[str, EnvironmentMetrics],
    guest_metrics: Collection[GuestMetrics],
) -> Iterator[str]:
    """Run the HTTP server in a thread until the context exits, and yield the endpoint's URL."""
    host = settings.host
    registry = CollectorRegistry()
    registry.register(_EngineCollector(environment_metrics, guest_metrics, settings.guest_series))
    try:
        server, thread = start_http_server(settings.port or 0, host, registry)
    except (OSError, UnicodeError) as error:  # UnicodeError: `host` is not a valid host name
        reason = error.strerror if isinstance(error, OSError) else error
        raise BackendError(
            f"monitoring: cannot listen on {host}, port {settings.port}: {reason}. "
            "Set port to 0 to select a free port."
        ) from None
    try:
        url_host = f"[{host}]" if ":" in host else host
        url = f"http://{url_host}:{server.server_port}/metrics"
        logger.info("metrics are at %s", url)
        yield url
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
