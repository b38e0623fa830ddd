"""Steps mixed envs for hours, with chaos, records and metrics on, and checks for drift."""

import contextlib
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import click
import gymnasium
import psutil

import agentenv
from agentenv.cli.tables import print_table
from agentenv.vector.vector_env import AgentVectorEnv
from bench import chaos

_SCENARIO_DIRECTORY = Path(__file__).parent.parent / "scenarios"
_SAMPLE_SECONDS, _CONTROL_SECONDS = 15.0, 0.5
_TOLERANCE = 0.05
_MIN_SAMPLE_COUNT = 8  # A variance requires two samples per quarter.
CONTROL_METRIC = "control's steps/s"
_SHELL_ACTIONS = ["echo $((++n)) >>count; tail -1 count", "mkdir -p d; ls", "wc -l <count"]
_API_ACTIONS = ["GET /items", "GET /orders", "GET /nothing"]


class SoakWorkload(NamedTuple):
    env: str | Path
    envs_per_256: int
    steps_per_round: int
    chaos_rate: float
    config: dict[str, Any]
    text_actions: list[str] | None = None  # If None, actions are sampled from the action space.


_WORKLOADS = [
    SoakWorkload("CartPole-v1", 96, 30, 5e-5, {}),
    SoakWorkload("GridWorld-v0", 80, 30, 5e-5, {}),
    SoakWorkload("minigrid:MiniGrid-Empty-8x8-v0", 24, 10, 2e-4, {}),
    SoakWorkload("ale_py:ALE/Pong-v5", 8, 20, 2e-4, {}),
    SoakWorkload("Hopper-v5", 8, 20, 2e-4, {}),
    SoakWorkload("Shell-v0", 36, 2, 1e-3, {"max_steps": 20}, _SHELL_ACTIONS),
    SoakWorkload(
        _SCENARIO_DIRECTORY / "rest_api.toml", 3, 5, 1e-3, {"max_steps": 50}, _API_ACTIONS
    ),
    SoakWorkload(
        _SCENARIO_DIRECTORY / "login.toml", 1, 1, 2e-3, {"max_steps": 10}, ["click 5 5", "noop"]
    ),
]


def _start_envs(
    workload: SoakWorkload, env_count: int, backend: str, run_dir: Path
) -> AgentVectorEnv:
    # A freeze lasts until the step timeout, which is minutes for a task env.
    faults = [
        fault
        for fault in chaos.WEIGHTED_FAULTS
        if fault not in ("freeze", "out-of-memory", "full-disk")
    ]
    return agentenv.make_vec(
        workload.env,
        max(1, workload.envs_per_256 * env_count // 256),
        config=workload.config,
        backend=backend,
        chaos={"rate": workload.chaos_rate, "faults": faults, "delay": 0.01},
        run_dir=run_dir,
        max_records_mb=16,
        monitoring={"port": 0},
        log_level="error",
    )


def _run_round(workload_envs: list[tuple[SoakWorkload, AgentVectorEnv]], round_index: int) -> int:
    for workload, envs in workload_envs:
        actions, first_index = workload.text_actions, round_index * workload.steps_per_round
        for step_index in range(first_index, first_index + workload.steps_per_round):
            if actions:
                envs.step([actions[step_index % len(actions)]] * envs.num_envs)
            else:
                envs.step(envs.action_space.sample())
    return sum(workload.steps_per_round * envs.num_envs for workload, envs in workload_envs)


def _measure_rate(run_steps: Callable[[], int], seconds: float) -> float:
    start_time, step_count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start_time) < seconds:
        step_count += run_steps()
    return step_count / elapsed


def _measure_resource_usage(directory: Path) -> dict[str, float]:
    trainer, pss_bytes, descriptor_count, disk_bytes = psutil.Process(), 0, 0, 0
    processes = [trainer, *trainer.children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.Error):
            pss_bytes += process.memory_full_info().pss
            descriptor_count += process.num_fds()
    for path in directory.rglob("*"):
        with contextlib.suppress(OSError):
            disk_bytes += path.lstat().st_blocks * 512
    return {
        "MiB of PSS": pss_bytes / 2**20,
        "trainer MiB": trainer.memory_info().rss / 2**20,
        "descriptors": descriptor_count,
        "processes": len(processes),
        "MiB of disk": disk_bytes / 2**20,
    }


def _measure_drift(baseline: list[float], final: list[float]) -> tuple[float, float]:
    """Return the relative change of the mean, and its margin of error (two standard errors)."""
    baseline_mean = statistics.fmean(baseline)
    variance = sum(statistics.variance(values) / len(values) for values in (baseline, final))
    return statistics.fmean(final) / baseline_mean - 1, 2 * math.sqrt(variance) / baseline_mean


def _classify_drift(change: float, margin: float) -> str:
    """The margin counts against the run, so noise can never turn a failure into a pass."""
    if abs(change) > _TOLERANCE:
        return "NO"
    return "yes" if abs(change) + margin <= _TOLERANCE else "TOO NOISY"


def check_drift(samples: list[dict[str, float]]) -> bool:
    """Print each metric's drift, and return whether all are shown to be within the tolerance.

    The control does not affect the verdict: it shares the trainer's process and CPUs, so a
    degraded engine can slow it too.
    """
    if len(samples) < _MIN_SAMPLE_COUNT:
        print(f"{len(samples)} samples are fewer than {_MIN_SAMPLE_COUNT}: increase --hours.")
        return False
    quarter_size, rows, has_passed = len(samples) // 4, [], True
    for name in samples[0]:
        values = [sample[name] for sample in samples]
        quarters = values[quarter_size : 2 * quarter_size], values[-quarter_size:]
        change, margin = _measure_drift(*quarters)
        limit = verdict = ""
        if name != CONTROL_METRIC:
            limit, verdict = f"{_TOLERANCE:.1%}", _classify_drift(change, margin)
            has_passed &= verdict == "yes"
        means = (f"{statistics.fmean(quarter_values):,.1f}" for quarter_values in quarters)
        rows.append([name, *means, f"{change:+.1%}", f"{margin:.1%}", limit, verdict])
    print_table(["", "second quarter", "last quarter", "change", "margin", "allowed", "met"], rows)
    return has_passed


@click.command("soak", help=__doc__)
@click.option("--hours", type=click.FloatRange(0.04), default=24.0)
@click.option("--envs", "env_count", type=click.IntRange(1), default=512)
@click.option("--backend", type=click.Choice(["sandbox", "firecracker"]), default="sandbox")
def run_benchmark(hours: float, env_count: int, backend: str) -> None:
    # The control is a constant workload, which shows the drift of the host itself.
    control = gymnasium.make_vec("CartPole-v1", 64, "sync")
    control.reset(seed=0)
    samples: list[dict[str, float]] = []
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        tempfile.tempdir = directory  # Includes the engines' temporary files in the disk usage.
        run_dir, round_indices = Path(directory, "run"), count()
        workload_envs = [
            (workload, stack.enter_context(_start_envs(workload, env_count, backend, run_dir)))
            for workload in _WORKLOADS
        ]
        for _, envs in workload_envs:
            envs.reset(seed=0)
        start_time, first_envs = time.monotonic(), workload_envs[0][1]
        while (elapsed := time.monotonic() - start_time) < hours * 3600:
            rate = _measure_rate(
                lambda: _run_round(workload_envs, next(round_indices)), _SAMPLE_SECONDS
            )
            with first_envs.fork(2, env_ids=0) as forked_envs:
                forked_envs.step(forked_envs.action_space.sample())
            first_envs.save(run_dir / "envs.save")
            step_control = partial(control.step, control.action_space.sample())
            control_rate = _measure_rate(lambda: len(step_control()[1]), _CONTROL_SECONDS)  # noqa: B023
            rates = {"steps/s": rate, CONTROL_METRIC: control_rate}
            samples.append(_measure_resource_usage(Path(directory)) | rates)
            summary = ", ".join(f"{name} {value:,.0f}" for name, value in samples[-1].items())
            print(f"{elapsed / 60:.1f} min: {summary}", file=sys.stderr)
        statuses = [status for _, envs in workload_envs for status in envs.status()]
        declared_count = sum(
            metrics.fault_count
            for _, envs in workload_envs
            for metrics in envs._controller.manager.monitor.environment_metrics.values()
        )
    restart_count = sum(status.restarts for status in statuses)
    print(
        f"{len(statuses)} envs for {elapsed / 60:.0f} minutes: "
        f"{restart_count:,} restarts, {declared_count:,} declared faults"
    )
    sys.exit(not check_drift(samples))
