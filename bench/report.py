"""The size of `agentenv report`'s output, and how its CPU time and memory grow with episodes."""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import click

from agentenv.cli.tables import print_table
from agentenv.metrics import records as streams
from agentenv.metrics.records import Record

_START_TIME = 1_800_000_000
_EPISODES_PER_SECOND = 100
_SEGMENT_BYTES = 2**24


class _ReportCost(NamedTuple):
    page_bytes: int
    png_bytes: int
    cpu_seconds: float
    peak_bytes: int


def _generate_records(episode_count: int) -> Iterator[tuple[str, Record]]:
    """Yield (stream, record) for 2 environments, 500 tasks, 5,000 reasons and 0.1% faults."""
    rng = random.Random(0)
    for index in range(episode_count):
        timestamp, progress = (
            _START_TIME + (index + 1) / _EPISODES_PER_SECOND,
            index / episode_count,
        )
        episode: Record = {
            "time": timestamp,
            "environment": "ab"[index % 2],
            "env": f"env-{index % 64}",
        }
        episode |= {"seed": None, "return": rng.gauss(progress, 1), "length": rng.randint(1, 39)}
        episode |= {"outcome": "terminated", "task": f"task-{rng.randrange(500)}"}
        if rng.random() < 0.001:
            episode |= {"outcome": "fault", "fault": "crashed"}
            yield (
                "events",
                {"time": timestamp, "kind": "fault", "env": "env-0", "message": "crashed"},
            )
        elif rng.random() < progress:
            episode |= {"success": True}
        else:
            episode |= {"success": False, "failure_reason": f"reason {rng.randrange(5000)}"}
        yield "episodes", episode
        common_fields = {"time": timestamp, "steps": 20 * index}
        if index % _EPISODES_PER_SECOND == 0:
            yield "values", common_fields | {"values": {"loss": rng.expovariate(1 + 9 * progress)}}
        if index % (5 * _EPISODES_PER_SECOND) == 0:
            yield (
                "samples",
                common_fields | {"episodes": index, "memory_bytes": rng.gauss(2e8, 1e6)},
            )


def _write_run(run_directory: Path, episode_count: int) -> None:
    directory = run_directory / streams.RECORDS_DIRECTORY / "start"
    directory.mkdir(parents=True)
    description = {"format": streams.FORMAT_VERSION, "started": _START_TIME, "environments": []}
    (directory / streams.DESCRIPTION_FILE).write_text(json.dumps(description))
    stream_names = ("episodes", "events", "values", "samples")
    writers = {name: streams.StreamWriter(directory, name, _SEGMENT_BYTES) for name in stream_names}
    records = _generate_records(episode_count)
    while batch := list(islice(records, 1000)):
        for name, writer in writers.items():
            writer.write(
                streams.encode_records(record for stream, record in batch if stream == name)
            )


def _measure_report(episode_count: int) -> _ReportCost:
    with tempfile.TemporaryDirectory() as run_directory:
        _write_run(Path(run_directory), episode_count)
        argv = [sys.executable, "-m", "agentenv", "report", run_directory, "--json"]
        env_vars = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        with subprocess.Popen(argv, stdout=subprocess.PIPE, env=env_vars) as process:
            assert process.stdout
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status or (summary := json.loads(output))["episodes"] != episode_count:
            sys.exit(f"the report of {episode_count:,} episodes failed: {output.decode()}")
        png_bytes = sum(map(os.path.getsize, summary["charts"]))
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return _ReportCost(summary["page_bytes"], png_bytes, cpu_seconds, usage.ru_maxrss * 1024)


@click.command("report", help=__doc__)
@click.option(
    "--episodes",
    "episode_count",
    type=click.IntRange(10_000),
    default=1_000_000,
    help="The episode count of the largest run.",
)
def run_benchmark(episode_count: int) -> None:
    # The smallest run measures the fixed cost of imports and plotting, which lowers the ratio.
    costs = {
        count: _measure_report(count)
        for count in (episode_count // 1000, episode_count // 10, episode_count)
    }
    rows = [
        [
            f"{count:,}",
            f"{page_bytes / 1e6:.2f}",
            f"{png_bytes / 1e6:.2f}",
            f"{cpu_seconds:.1f}",
            f"{peak_bytes / 1e6:.0f}",
        ]
        for count, (page_bytes, png_bytes, cpu_seconds, peak_bytes) in costs.items()
    ]
    print_table(["episodes", "page, MB", "PNGs, MB", "CPU seconds", "peak memory, MB"], rows)
    small_cpu, medium_cpu, large_cpu = (cost.cpu_seconds for cost in costs.values())
    marginal_ratio = (large_cpu - small_cpu) / (medium_cpu - small_cpu)
    print(
        f"Ten times the episodes took {large_cpu / medium_cpu:.1f} times the CPU time, or "
        f"{marginal_ratio:.1f} times excluding the fixed cost (linear: 10.1)."
    )
