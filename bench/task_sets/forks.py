"""The time of forks and snapshots, by the amount of written data."""

import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import agentenv
from bench.harness.runner import BenchmarkRunner, Comparison
from bench.task_sets.disks import format_write_command, start_large_shell
from bench.task_sets.podman import open_podman
from bench.task_sets.workload import BASE_IMAGE, Sizes, open_workspace
from bench.tasks import run_command, start_env

_COPY_COUNT = 8
_WRITE_FILES = "head -c 60M /dev/urandom | split -d -a 4 -b 41944 - file-"
_CHECK_FILES = "test -s file-1499"


def _time_fork(env: agentenv.AgentENV, copy_count: int, command: str) -> float:
    """Return the seconds until `command` has succeeded in all the copies."""
    start_time = time.perf_counter()
    with env.fork(copy_count) as forks:
        observations, *_, info = forks.step([command] * copy_count)
        duration = time.perf_counter() - start_time
    if observations["exit_code"].any() or "fault" in info:
        sys.exit(f"{command} failed in a fork: {observations} {info}")
    return duration


def _time_snapshot(env: agentenv.AgentENV) -> float:
    start_time = time.perf_counter()
    with env.snapshot():
        return time.perf_counter() - start_time


def _get_median_ms(durations: list[float]) -> float:
    return 1000 * statistics.median(durations)


def compare_forks(runner: BenchmarkRunner, root_tar: Path | None) -> Iterator[Comparison]:
    durations, empty_durations, podman_durations = [], [], []
    with (
        open_workspace(root_tar) as workspace,
        open_podman(workspace.directory / "podman", workspace.base_tar) as podman,
        start_env(runner, "Shell-v0", image=BASE_IMAGE) as env,
    ):
        for _ in range(runner.rounds):
            env.reset()
            run_command(env, f"cd /root; {_WRITE_FILES}")
            durations.append(_time_fork(env, _COPY_COUNT, _CHECK_FILES))
            env.reset()
            run_command(env, "cd /root")
            empty_durations.append(_time_fork(env, _COPY_COUNT, "test -d ."))
            podman_durations.append(podman.time_fork(_WRITE_FILES, _CHECK_FILES, _COPY_COUNT))
    for baseline_name, baseline_durations, target_ratio in (
        ("Podman's commit and run", podman_durations, 0.1),
        ("an empty fork", empty_durations, 2),
    ):
        yield Comparison(
            f"ms from fork({_COPY_COUNT}) to a step, 60 MiB in 1,500 files",
            _get_median_ms(durations),
            baseline_name,
            _get_median_ms(baseline_durations),
            target_ratio,
            higher_is_better=False,
        )


def compare_further_copies(runner: BenchmarkRunner, sizes: Sizes) -> Iterator[Comparison]:
    with start_large_shell(runner, sizes) as large, start_large_shell(runner, sizes) as small:
        for env, size_mb in ((large, sizes.workspace_mb), (small, 1)):
            run_command(env, format_write_command(size_mb))
            _time_fork(env, 1, ":")
        for name, time_copy in (
            ("snapshot", _time_snapshot),
            ("fork", lambda env: _time_fork(env, 1, "test -s large -a -s changed")),
        ):
            durations: tuple[list[float], list[float]] = [], []
            for _ in range(3 * runner.rounds):
                for env, env_durations in zip((large, small), durations, strict=True):
                    run_command(env, "date +%N >changed")
                    env_durations.append(time_copy(env))
            yield Comparison(
                f"ms for a further {name}, {sizes.workspace_mb:,} MiB written",
                _get_median_ms(durations[0]),
                "1 MiB written",
                _get_median_ms(durations[1]),
                2,
                higher_is_better=False,
            )
