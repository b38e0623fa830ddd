"""The duration of each operation other than `step`, for each kind of env."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium

import agentenv
from agentenv.cli.tables import print_table
from bench.harness.envs import ImageEnv, NestedSpaceEnv, get_env_id
from bench.harness.runner import SINGLE_THREAD_ENV_VARS, BenchmarkRunner

_SCENARIO_DIRECTORY = Path(__file__).parent.parent / "scenarios"
_GYMNASIUM_WORKLOADS = [
    ("CartPole-v1", 1),
    ("CartPole-v1", 1024),
    (get_env_id(ImageEnv), 8),
    (get_env_id(NestedSpaceEnv), 64),
    ("ale_py:ALE/Pong-v5", 16),
]
_TASK_WORKLOADS: list[tuple[str | Path, int]] = [
    ("Shell-v0", 1),
    ("Shell-v0", 256),
    (_SCENARIO_DIRECTORY / "rest_api.toml", 8),
    (_SCENARIO_DIRECTORY / "login.toml", 2),
]
_OPERATIONS = ("start", "reset", "snapshot", "restore", "fork", "save", "load", "close")
DurationsMs = dict[str, float]


@contextmanager
def _record_duration(durations: DurationsMs, operation: str) -> Iterator[None]:
    start_time = time.perf_counter()
    yield
    durations[operation] = 1e3 * (time.perf_counter() - start_time)


def _time_agentenv(env: str | Path, env_count: int, backend: str, directory: Path) -> DurationsMs:
    durations: DurationsMs = {}
    record_duration = partial(_record_duration, durations)
    make_vec = agentenv.make_vec  # Triggers the lazy imports, which `bench survey` times.
    with record_duration("start"):
        envs = make_vec(env, env_count, backend=backend, log_level="error")
        envs.reset(seed=0)
    with record_duration("reset"):
        envs.reset(seed=1)
    with record_duration("snapshot"):
        snapshot = envs.snapshot()
    with snapshot, record_duration("restore"):
        envs.restore(snapshot)
    with record_duration("fork"):
        forked_envs = envs.fork(1)
    forked_envs.close()
    with record_duration("save"):
        envs.save(save_path := directory / "envs.save")
    with record_duration("close"):
        envs.close()
    with record_duration("load"):
        envs = agentenv.load_vec(save_path)
    envs.close()
    save_bytes = save_path.read_bytes()
    with record_duration("raw write"), (directory / "baseline").open("wb") as file:
        file.write(save_bytes)
        file.flush()
        os.fsync(file.fileno())
    return durations


def _time_async_vector_env(env_id: str, env_count: int) -> DurationsMs:
    durations: DurationsMs = {}
    factories = [partial(gymnasium.make, env_id)] * env_count
    with _record_duration(durations, "start"):
        envs = gymnasium.vector.AsyncVectorEnv(factories, context="fork", copy=False)
        envs.reset(seed=0)
    with _record_duration(durations, "reset"):
        envs.reset(seed=1)
    with _record_duration(durations, "close"):
        envs.close()
    return durations


def _run_in_subprocess(trial: Callable[..., DurationsMs], *arguments: Any) -> DurationsMs:
    """Run `trial` in a new process, because memory from earlier trials slows the peer's forks."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(trial, *arguments).result()


def _format_medians(operation: str, *results: list[DurationsMs]) -> str:
    samples = (
        [durations[operation] for durations in rounds if operation in durations]
        for rounds in results
    )
    medians = [statistics.median(values) for values in samples if values]
    return " / ".join(f"{median:,.0f}" if median >= 10 else f"{median:.2g}" for median in medians)


def print_durations(runner: BenchmarkRunner) -> None:
    os.environ.update(SINGLE_THREAD_ENV_VARS)
    rows = []
    for env, env_count in (*_GYMNASIUM_WORKLOADS, *_TASK_WORKLOADS):
        agentenv_rounds, baseline_rounds = [], []
        for _ in range(runner.rounds):
            with tempfile.TemporaryDirectory() as directory:
                agentenv_rounds.append(
                    _run_in_subprocess(
                        _time_agentenv, env, env_count, runner.backend, Path(directory)
                    )
                )
            baseline_rounds.append({"save": agentenv_rounds[-1]["raw write"]})
            if (env, env_count) in _GYMNASIUM_WORKLOADS:
                baseline_rounds.append(_run_in_subprocess(_time_async_vector_env, env, env_count))
        name = Path(str(env).rpartition(":")[2]).name
        cells = [
            _format_medians(operation, agentenv_rounds, baseline_rounds)
            for operation in _OPERATIONS
        ]
        rows.append([f"{name} x {env_count}", *cells])
    print_table(["ms", *_OPERATIONS], rows)
    print("After a slash: AsyncVectorEnv's time or, for save, a write and fsync of the same bytes.")
