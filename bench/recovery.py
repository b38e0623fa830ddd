"""The cost of recovery: throughput, latency after a kill, fork time and recovery log growth."""

import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import agentenv
from agentenv.vector.vector_env import AgentVectorEnv
from bench.harness.runner import STEP_RATE, BenchmarkRunner, Comparison

_CARTPOLE, _ATARI = "CartPole-v1", "ale_py:ALE/Pong-v5"


def _measure_cold_start_ms(env_id: str) -> float:
    def measure_once() -> float:
        start_time = time.perf_counter()
        source = f"import gymnasium, os; gymnasium.make({env_id!r}).reset(seed=0); os._exit(0)"
        subprocess.run([sys.executable, "-c", source], check=True, capture_output=True)
        return 1e3 * (time.perf_counter() - start_time)

    return statistics.median(measure_once() for _ in range(7))


def _run_random_steps(envs: AgentVectorEnv | agentenv.AgentENV, step_count: int) -> None:
    actions = [envs.action_space.sample() for _ in range(64)]
    for index in range(step_count):
        envs.step(actions[index % len(actions)])


def _measure_recovery_ms(
    envs: AgentVectorEnv, kill_count: int, max_steps_between_kills: int
) -> list[float]:
    """Kill env 0's guest `kill_count` times. Return the time from each kill to the next result."""
    durations_ms, rng = [], random.Random(0)
    for _ in range(kill_count):
        _run_random_steps(envs, rng.randrange(1, max_steps_between_kills))
        pid, actions = envs.status()[0].pid, envs.action_space.sample()
        assert pid is not None
        start_time = time.perf_counter()
        os.kill(pid, signal.SIGKILL)
        *_, info = envs.step(actions)
        durations_ms.append(1e3 * (time.perf_counter() - start_time))
        if "fault" in info:
            sys.exit(f"a recovery was not exact: {info['fault'][0]}")
    return durations_ms


def print_recovery_times(env_id: str, **options: Any) -> None:
    with agentenv.make_vec(env_id, 1, log_level="error", **options) as envs:
        envs.reset(seed=0)
        durations_ms = _measure_recovery_ms(envs, 15, 2000)
    summary = f"median {statistics.median(durations_ms):.0f} ms, max {max(durations_ms):.0f} ms"
    print(f"From a kill to the next step of {env_id}: {summary}")


def compare_throughput(runner: BenchmarkRunner) -> Iterator[Comparison]:
    for env_id, env_count in ((_CARTPOLE, 8), (_CARTPOLE, 64), (_CARTPOLE, 512), (_ATARI, 32)):
        metrics, baseline_metrics = runner.run(
            env_id,
            runner.configure_agentenv(env_count),
            runner.configure_agentenv(env_count, journal_mb=0),
        )
        label = f"steps/s, {env_id.rpartition(':')[2]}, {env_count} guests"
        yield Comparison(
            label, metrics[STEP_RATE], "recovery off", baseline_metrics[STEP_RATE], 0.9
        )


def _get_recovery_log_kib(envs: AgentVectorEnv) -> float:
    recovery_log = envs._controller.guest_handles[0].connection.recovery_log
    assert recovery_log is not None
    segments = recovery_log.get_segments()
    sizes = (len(segment.frames) + len(segment.checkpoint.state or b"") for segment in segments)
    return sum(sizes) / 1024


def compare_recovery_cost(backend: str) -> Iterator[Comparison]:
    with agentenv.make_vec(_CARTPOLE, 1, backend=backend, log_level="error") as envs:
        envs.reset(seed=0)
        results = []
        for step_count in (10_000, 990_000):
            _run_random_steps(envs, step_count)
            durations_ms, log_sizes_kib = [], []
            for _ in range(25):
                durations_ms += _measure_recovery_ms(envs, 1, 2000)
                _run_random_steps(envs, 700)
                log_sizes_kib.append(_get_recovery_log_kib(envs))
            results.append((statistics.median(durations_ms), max(log_sizes_kib)))
    (early_ms, early_kib), (late_ms, late_kib) = results
    cold_start_ms = _measure_cold_start_ms(_CARTPOLE)
    yield Comparison(
        "ms from a kill to the next step",
        early_ms,
        "a cold start",
        cold_start_ms,
        0.05,
        higher_is_better=False,
    )
    yield Comparison(
        "the same from step 1,000,000",
        late_ms,
        "from step 10,000",
        early_ms,
        1.5,
        higher_is_better=False,
    )
    yield Comparison(
        "peak recovery log KiB from step 1,000,000",
        late_kib,
        "from step 10,000",
        early_kib,
        1.5,
        higher_is_better=False,
    )


def compare_fork_time(backend: str) -> Iterator[Comparison]:
    durations_ms = []
    with agentenv.make(_ATARI, backend=backend) as env:
        env.reset(seed=0)
        for _ in range(5):
            _run_random_steps(env, 100)
            start_time = time.perf_counter()
            with env.fork(64):
                durations_ms.append(1e3 * (time.perf_counter() - start_time) / 64)
    label, cold_start_ms = "ms per copy of fork(64), Pong", _measure_cold_start_ms(_ATARI)
    yield Comparison(
        label,
        statistics.median(durations_ms),
        "a cold start",
        cold_start_ms,
        0.05,
        higher_is_better=False,
    )


def _measure_send_recv_rate(envs: AgentVectorEnv, seconds: float) -> float:
    start_time, step_count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start_time) < seconds:
        env_ids = envs.recv(batch_size=32)[-1]["env_id"]
        envs.send(np.zeros(len(env_ids), np.int64), env_ids)
        step_count += len(env_ids)
    return step_count / elapsed


def compare_with_frozen_guests(backend: str) -> Iterator[Comparison]:
    rates: dict[int, list[float]] = {signal.SIGSTOP: [], signal.SIGCONT: []}
    with agentenv.make_vec(_CARTPOLE, 200, backend=backend) as envs:
        envs.async_reset(seed=0)
        _measure_send_recv_rate(envs, 1)
        for signal_number in [*rates] * 7:
            for status in envs.status()[:2]:
                assert status.pid is not None
                os.kill(status.pid, signal_number)
            rates[signal_number].append(_measure_send_recv_rate(envs, 0.5))
    frozen_rate, baseline_rate = map(statistics.median, rates.values())
    yield Comparison(
        "steps/s by send and recv, 2 of 200 frozen", frozen_rate, "none frozen", baseline_rate, 0.9
    )
