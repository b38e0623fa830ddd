"""What written files cost in the host's memory, and in the time of later steps."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import agentenv
from bench.harness.runner import BenchmarkRunner, Comparison
from bench.task_sets.workload import Sizes
from bench.tasks import run_command, start_env, time_calls_ms

_UNRECLAIMABLE_FIELDS = ("AnonPages:", "Shmem:", "SUnreclaim:", "Unevictable:")
_SAMPLE_INTERVAL = 0.1


def start_large_shell(runner: BenchmarkRunner, sizes: Sizes, **options: str) -> agentenv.AgentENV:
    """Start a shell with the disk and the time to write any of `sizes`."""
    return start_env(
        runner,
        "Shell-v0",
        config={"command_timeout": 1200},
        memory_mb=sizes.memory_mb,
        disk_mb=sizes.written_mb + 1024,
        **options,
    )


def format_write_command(size_mb: int) -> str:
    return f"yes | head -c {size_mb}M >large; test $(stat -c %s large) = {size_mb << 20}"


def _read_unreclaimable_mb() -> float:
    rows = map(str.split, Path("/proc/meminfo").read_text().splitlines())
    return sum(int(row[1]) for row in rows if row[0] in _UNRECLAIMABLE_FIELDS) / 1024


def _sample_growth_mb(initial_mb: float, stop_event: threading.Event) -> float:
    peak_mb = initial_mb
    while not stop_event.wait(_SAMPLE_INTERVAL):
        peak_mb = max(peak_mb, _read_unreclaimable_mb())
    return max(peak_mb, _read_unreclaimable_mb()) - initial_mb


@contextlib.contextmanager
def track_memory_growth() -> Iterator[Future[float]]:
    """Yield a future of the peak growth of the host's unreclaimable memory, in MiB."""
    stop_event = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        try:
            yield executor.submit(_sample_growth_mb, _read_unreclaimable_mb(), stop_event)
        finally:
            stop_event.set()


def measure_memory_growth(runner: BenchmarkRunner, sizes: Sizes) -> Iterator[Comparison]:
    with start_large_shell(runner, sizes) as env:
        run_command(env, ":")
        with track_memory_growth() as growth_mb:
            run_command(env, format_write_command(sizes.written_mb))
            run_command(env, ":")
    yield Comparison(
        f"MiB of unreclaimable memory gained, with memory_mb = {sizes.memory_mb:,}",
        growth_mb.result(),
        "MiB written",
        sizes.written_mb,
        0.05,
        higher_is_better=False,
    )


def compare_trivial_steps(runner: BenchmarkRunner, sizes: Sizes) -> Iterator[Comparison]:
    commands = {
        f"{sizes.workspace_mb:,} MiB": format_write_command(sizes.workspace_mb),
        f"{sizes.file_count:,} files": (
            f"for ((n = 0; n < {sizes.file_count}; n++)); do echo $n >$n || break; done;"
            f" test $n = {sizes.file_count}"
        ),
    }
    for label, command in commands.items():
        with start_large_shell(runner, sizes) as env, start_large_shell(runner, sizes) as empty_env:
            run_command(env, command)
            duration_ms, baseline_ms = time_calls_ms(
                runner, partial(run_command, env, "true"), partial(run_command, empty_env, "true")
            )
        yield Comparison(
            f"ms for `true`, {label} written",
            duration_ms,
            "nothing written",
            baseline_ms,
            2,
            higher_is_better=False,
        )
