"""Shows live metrics for `run` and `eval`: a table on a terminal, and log lines otherwise."""

import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from agentenv.cli.run_summary import COLUMNS, format_cells
from agentenv.evaluation.rounds import RoundScheduler
from agentenv.evaluation.run_stats import RunStats
from agentenv.utils.text import escape_controls, format_mib

_REFRESH_INTERVAL_SECONDS = 0.25
_LOG_INTERVAL_SECONDS = 10.0
_RATE_SAMPLE_COUNT = 20  # The step rate is averaged over this many refreshes.
_MAX_ROWS = 16
_LIVE_COLUMNS = {
    key: COLUMNS[key] for key in ("mean_return", "success_rate", "mean_length", "faults")
}
_HEADERS = ["episodes", *(header for header, _ in _LIVE_COLUMNS.values())]


def _format_row(stats: RunStats) -> list[str]:
    progress = f"{stats.episode_stats.completed_count:,}"
    if stats.requested_episode_count:
        progress += f"/{stats.requested_episode_count:,}"
    return [progress, *(cell or "-" for cell in format_cells(stats.get_summary(), _LIVE_COLUMNS))]


def _build_table(run_stats: list[RunStats], totals: str) -> Table:
    table = Table(
        "environment", "", *_HEADERS, box=None, pad_edge=False, caption=totals,
        caption_justify="left", caption_style="none",
    )  # fmt: skip
    for stats in run_stats:
        progress_bar = ProgressBar(
            stats.requested_episode_count, stats.episode_stats.completed_count, width=10
        )
        table.add_row(Text(escape_controls(stats.id)), progress_bar, *_format_row(stats))
    return table


def _log_metrics(run_stats: list[RunStats], totals: str) -> None:
    for stats in run_stats:
        cells = zip(_HEADERS, _format_row(stats), strict=True)
        metrics = ", ".join(f"{header} {cell}" for header, cell in cells)
        print(f"{escape_controls(stats.id)}: {metrics}", file=sys.stderr)
    print(totals, file=sys.stderr)


@contextmanager
def show_live_metrics(run_stats: list[RunStats], round_scheduler: RoundScheduler) -> Iterator[None]:
    """Show `run_stats` on stderr until the block exits.

    A background thread refreshes them, so that a slow env or policy does not freeze the display.
    """
    console = Console(stderr=True)
    display = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    stop_event = threading.Event()

    def refresh_until_stopped() -> None:
        start_time = last_log_time = time.monotonic()
        samples: deque[tuple[float, int]] = deque(maxlen=_RATE_SAMPLE_COUNT)
        while not stop_event.wait(_REFRESH_INTERVAL_SECONDS):
            if not run_stats:
                continue
            now = time.monotonic()
            step_count = sum(stats.step_count for stats in run_stats)
            samples.append((now, step_count))
            oldest_time, oldest_step_count = samples[0]
            rate = "-"
            if now > oldest_time:
                rate = f"{(step_count - oldest_step_count) / (now - oldest_time):,.0f}"
            memory_bytes = round_scheduler.get_memory_bytes()
            memory = format_mib(memory_bytes) if memory_bytes else "-"
            totals = (
                f"{step_count:,} steps, {rate} steps/s, memory {memory}, {now - start_time:,.0f} s"
            )
            if console.is_terminal:
                display.update(_build_table(run_stats[-_MAX_ROWS:], totals), refresh=True)
            elif now - last_log_time >= _LOG_INTERVAL_SECONDS:
                last_log_time = now
                _log_metrics(run_stats[-_MAX_ROWS:], totals)

    thread = threading.Thread(target=refresh_until_stopped, name="live metrics", daemon=True)
    with display if console.is_terminal else nullcontext():
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()
