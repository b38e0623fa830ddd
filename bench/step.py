"""Steps per second, compared with Gymnasium's vector envs, PufferLib, EnvPool and bare forks."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

from agentenv.utils.settings import count_usable_cpus
from bench.harness.pong import PREPROCESSED_PONG_ID
from bench.harness.runner import (
    STEP_RATE,
    BenchmarkRunner,
    Comparison,
    Implementation,
    configure_async_vector_env,
)

_PACKED_ENV_COUNT = 512


class _Workload(NamedTuple):
    name: str
    env_id: str
    env_count: int
    target_ratio: float
    envpool_id: str


_ISOLATED_WORKLOADS = [
    _Workload("CartPole", "CartPole-v1", 8, 3, "CartPole-v1"),
    _Workload("CartPole", "CartPole-v1", 64, 4, "CartPole-v1"),
    _Workload("CartPole", "CartPole-v1", 512, 4, "CartPole-v1"),
    _Workload("HalfCheetah", "HalfCheetah-v5", 64, 3.5, "HalfCheetah-v5"),
]
_PONG_WORKLOAD = _Workload("Pong with preprocessing", PREPROCESSED_PONG_ID, 32, 0.9, "Pong-v5")


def _compare_with_limits(
    runner: BenchmarkRunner,
    workload: _Workload,
    peer: Implementation,
    peer_copy_count: int,
    envpool_python: str | None,
) -> Iterator[Comparison]:
    """Compare with `peer_copy_count` times the peer's rate, with the floor and with EnvPool."""
    name, env_id, env_count, target_ratio, envpool_id = workload
    limits = [Implementation("bare forks", env_count)]
    if envpool_python:
        settings = [{"task_id": envpool_id}]
        limits.append(Implementation("EnvPool", env_count, settings, envpool_python))
    engine = runner.configure_agentenv(env_count)
    rate, peer_rate, *limit_rates = runner.run_paired(env_id, engine, peer, *limits)
    label = f"{name}, {env_count} guests"
    peer_name = f"{peer_copy_count} x {peer.name}" if peer_copy_count > 1 else peer.name
    yield Comparison(label, rate, peer_name, peer_copy_count * peer_rate, target_ratio)
    for limit, limit_rate in zip(limits, limit_rates, strict=True):
        yield Comparison(label, rate, limit.name, limit_rate, None)


def compare_isolated_envs(
    runner: BenchmarkRunner, envpool_python: str | None
) -> Iterator[Comparison]:
    for workload in _ISOLATED_WORKLOADS:
        peer = configure_async_vector_env(workload.env_count)
        yield from _compare_with_limits(runner, workload, peer, 1, envpool_python)


def _configure_pufferlib(python: str) -> Implementation:
    """Return PufferLib with one or two batches in flight, and one or two workers per CPU."""
    settings = [
        {"num_workers": worker_count, "batch_size": batch_size}
        for worker_count in (count_usable_cpus(), 2 * count_usable_cpus())
        for batch_size in (_PACKED_ENV_COUNT, _PACKED_ENV_COUNT // 2)
        if _PACKED_ENV_COUNT % worker_count == 0 and batch_size >= _PACKED_ENV_COUNT // worker_count
    ]
    return Implementation("PufferLib", _PACKED_ENV_COUNT, settings, python)


def compare_packed_envs(
    runner: BenchmarkRunner, pufferlib_python: str | None
) -> Iterator[Comparison]:
    label = f"CartPole, {_PACKED_ENV_COUNT} packed"
    envs_per_sandbox = -(-_PACKED_ENV_COUNT // count_usable_cpus())
    engine = runner.configure_agentenv(_PACKED_ENV_COUNT, envs_per_sandbox=envs_per_sandbox)
    peer = Implementation("SyncVectorEnv", _PACKED_ENV_COUNT)
    rate, peer_rate = runner.run_paired("CartPole-v1", engine, peer)
    yield Comparison(label, rate, "SyncVectorEnv", peer_rate, 1.5)
    if not pufferlib_python:
        print("Skipping PufferLib: pass --pufferlib-python to include it", file=sys.stderr)
        return
    # This is not paired, because PufferLib's workers would busy-wait in AgentENV's time slices.
    metrics, peer_metrics = runner.run(
        "CartPole-v1", engine, _configure_pufferlib(pufferlib_python)
    )
    yield Comparison(label, metrics[STEP_RATE], "PufferLib", peer_metrics[STEP_RATE], 1.5)


def compare_heavy_envs(runner: BenchmarkRunner, envpool_python: str | None) -> Iterator[Comparison]:
    """Compare with every core running its share of the envs, with no communication at all."""
    cpu_count = min(count_usable_cpus(), _PONG_WORKLOAD.env_count)
    peer = Implementation("SyncVectorEnv", _PONG_WORKLOAD.env_count // cpu_count)
    yield from _compare_with_limits(runner, _PONG_WORKLOAD, peer, cpu_count, envpool_python)
