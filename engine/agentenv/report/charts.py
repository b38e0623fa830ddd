"""Renders the report's charts, each as a self-contained PNG."""

import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from PIL import Image

from agentenv.report.bounded import BinnedSeries, FloatArray
from agentenv.report.clock import RunClock
from agentenv.report.episodes import EpisodeSummary
from agentenv.report.fields import format_line
from agentenv.report.timeline import (
    EVENT_KINDS,
    EventTimeline,
    LoadTimeline,
    LoggedValues,
    ValueSeries,
)

MAX_ENVIRONMENT_LINES = 8
MAX_VALUE_CHARTS = 12
# The Okabe-Ito palette, which is safe for color-blind readers.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#888888")
_BLUE, _RED, _GREEN, _, _ORANGE = _COLORS[:5]
_STYLE = {
    "text.parse_math": False,  # a `$` in a user-supplied name must not start math mode
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 9,
}
_EPISODE_CHART_TITLES = {
    "reward": "Reward per episode",
    "success": "Success rate",
    "length": "Episode length, in steps",
}
# The minimum running time that uses the unit, the unit's length in seconds, and its name.
_TIME_UNITS = (
    (2 * 86400, 86400, "days"),
    (7200, 3600, "hours"),
    (300, 60, "minutes"),
    (0, 1, "seconds"),
)
_MIN_DENSE_POINT_COUNT = 40  # a line with fewer points has markers, and is not smoothed
# The window of a moving average is the larger of these two.
_WINDOW_FRACTION = 0.05
_MIN_WINDOW_EPISODES = 25
CHART_NAMES = (
    *_EPISODE_CHART_TITLES,
    *(f"value-{index + 1}" for index in range(MAX_VALUE_CHARTS)),
    *("throughput", "memory", "faults"),
)


class Chart(NamedTuple):
    title: str
    png: bytes


def _render_chart(title: str, plot: Callable[[Axes], None]) -> Chart:
    rendered_png, quantized_png = io.BytesIO(), io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure(figsize=(5.2, 3.1), dpi=160, layout="constrained")
        plot(figure.add_subplot(title=format_line(title, 40)))
        figure.savefig(rendered_png, format="png", pil_kwargs={"compress_level": 0})
    # Quantizing to a palette bounds the file size, even for a noisy chart.
    image = Image.open(rendered_png).convert("RGB")
    image.quantize(128, Image.Quantize.MAXCOVERAGE).save(quantized_png, "PNG")
    return Chart(title, quantized_png.getvalue())


def _plot_line(axes: Axes, x_values: FloatArray, y_values: FloatArray, color: str) -> Line2D:
    marker = "o" if len(x_values) < _MIN_DENSE_POINT_COUNT else ""
    return axes.plot(x_values, y_values, color=color, linewidth=1.4, marker=marker, markersize=3)[0]


def _compute_moving_average(means: FloatArray, counts: FloatArray) -> FloatArray:
    """Smooth the bin `means` with a centered window, weighting each bin by its count."""
    bin_count = max(len(means) * _WINDOW_FRACTION, _MIN_WINDOW_EPISODES / counts.mean())
    window = np.ones(int(bin_count) | 1)
    return np.convolve(means * counts, window, "same") / np.convolve(counts, window, "same")


def _plot_by_episode(series_by_name: dict[str, BinnedSeries], is_rate: bool, axes: Axes) -> None:
    lines = {}
    for (name, series), color in zip(series_by_name.items(), _COLORS, strict=False):
        if not series:
            continue
        bins = series.get_bins()
        y_values = bins.y_mean
        if len(y_values) >= _MIN_DENSE_POINT_COUNT:
            axes.plot(bins.x_mean, y_values, color=color, linewidth=0.7, alpha=0.25)
            y_values = _compute_moving_average(y_values, bins.sample_count)
        lines[name] = _plot_line(axes, bins.x_mean, y_values, color)
    axes.set_xlabel("episode")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5], min_n_ticks=1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if is_rate:
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    # The labels are set afterwards, because `legend` may skip one that begins with `_`.
    column_count = min(len(lines), 3)
    placeholders = ["-"] * len(lines)
    legend = axes.figure.legend(
        list(lines.values()), placeholders, loc="outside lower left", ncols=column_count
    )
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set_text(format_line(name, 48 // column_count))


def _configure_time_axis(axes: Axes, clock: RunClock) -> float:
    """Label the x axis, mark each resume on it, and return the length of its unit in seconds."""
    unit_seconds, unit_name = next(
        (unit_seconds, unit_name)
        for min_seconds, unit_seconds, unit_name in _TIME_UNITS
        if clock.total_seconds >= min_seconds
    )
    axes.set_xlabel(f"running time, in {unit_name}")
    end = (clock.total_seconds or 1) / unit_seconds
    axes.set_xlim(-0.02 * end, 1.02 * end)
    resume_times = [period.offset_seconds / unit_seconds for period in clock.periods[1:]]
    transform = axes.get_xaxis_transform()
    axes.vlines(resume_times, 0, 1, "#888888", ":", linewidth=1, transform=transform)
    return unit_seconds


def _plot_logged_value(series: ValueSeries, clock: RunClock, axes: Axes) -> None:
    unit_seconds = _configure_time_axis(axes, clock)
    bins = series.finite_points.get_bins()
    times = bins.x_mean / unit_seconds
    axes.fill_between(times, bins.y_min, bins.y_max, color=_BLUE, alpha=0.18, linewidth=0)
    _plot_line(axes, times, bins.y_mean, _BLUE)
    if series.non_finite_points:
        times = series.non_finite_points.get_bins().x_mean / unit_seconds
        heights = [0.97] * len(times)  # in axes coordinates, so along the top edge
        transform = axes.get_xaxis_transform()
        axes.plot(times, heights, "x", color=_RED, transform=transform, label="not finite")
        axes.figure.legend(loc="outside lower left")


def _plot_load(bin_edges: FloatArray, values: FloatArray, clock: RunClock, axes: Axes) -> None:
    unit_seconds = _configure_time_axis(axes, clock)
    # A step function: each value is drawn at both edges of its bin.
    x_values = np.repeat(bin_edges / unit_seconds, 2)[1:-1]
    y_values = np.repeat(values, 2)
    axes.fill_between(x_values, y_values, color=_BLUE, alpha=0.12, linewidth=0)
    _plot_line(axes, x_values, y_values, _BLUE)
    y_limit = 1.1 * np.nanmax(values) or 1
    axes.set_ylim(-0.02 * y_limit, y_limit)


def _plot_events(events: EventTimeline, clock: RunClock, axes: Axes) -> None:
    unit_seconds = _configure_time_axis(axes, clock)
    for row, (kind, color) in enumerate(zip(EVENT_KINDS, (_RED, _GREEN, _ORANGE), strict=True)):
        bins = events.times[kind].get_bins()
        half_heights = 0.12 + 0.3 * bins.sample_count / bins.sample_count.max(initial=1)
        times = bins.x_mean / unit_seconds
        axes.vlines(times, row - half_heights, row + half_heights, color, linewidth=1.5)
    labels = [f"{kind}s\n{events.counts[kind]:,}" for kind in EVENT_KINDS]
    axes.set_yticks(range(len(EVENT_KINDS)), labels)
    axes.set_ylim(len(EVENT_KINDS) - 0.5, -0.5)


def render_charts(
    clock: RunClock,
    episodes: EpisodeSummary,
    values: LoggedValues,
    load: LoadTimeline,
    events: EventTimeline,
) -> dict[str, Chart]:
    """Return each chart that has data, by name. `faults` is always included, to show a zero."""
    charts = {}
    environments_by_size = sorted(
        episodes.environments.items(), key=lambda item: -item[1].stats.total_count
    )
    for name, title in _EPISODE_CHART_TITLES.items():
        series_by_name = {
            environment_name: environment.series[name]
            for environment_name, environment in environments_by_size[:MAX_ENVIRONMENT_LINES]
        }
        if any(series_by_name.values()):
            plot = partial(_plot_by_episode, series_by_name, name == "success")
            charts[name] = _render_chart(title, plot)
    for index, (name, series) in enumerate(values.list_losses_first()[:MAX_VALUE_CHARTS]):
        plot = partial(_plot_logged_value, series, clock)
        charts[f"value-{index + 1}"] = _render_chart(name, plot)
    for name, title, load_values in (
        ("throughput", "Throughput, in steps per second", load.throughput),
        ("memory", "Memory, in MiB", load.memory / 2**20),
    ):
        if not np.isnan(load_values).all():
            plot = partial(_plot_load, load.bin_edges, load_values, clock)
            charts[name] = _render_chart(title, plot)
    plot = partial(_plot_events, events, clock)
    charts["faults"] = _render_chart("Faults, restarts and alerts", plot)
    return charts
