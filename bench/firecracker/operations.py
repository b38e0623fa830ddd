"""Times the public API on microVMs and measures their memory. Every timed result is checked."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
import psutil

import agentenv
from agentenv.cli.tables import print_table
from agentenv.scheduler import admission
from agentenv.vector.vector_env import AgentVectorEnv
from bench.firecracker.env import WritingCartPole
from bench.harness.runner import format_number


class Samples:
    """The measurements of each quantity, in the order in which they were first taken."""

    def __init__(self) -> None:
        self.values_by_label: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def record_duration(self, label: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.values_by_label[f"ms, {label}"].append(1e3 * (time.perf_counter() - start_time))

    def print_summary(self) -> None:
        rows = []
        for label, values in self.values_by_label.items():
            summary = statistics.median(values), min(values), max(values)
            rows.append([label, *map(format_number, summary), len(values)])
        print_table(["measurement", "median", "min", "max", "samples"], rows)


def _time_steps(samples: Samples, envs: AgentVectorEnv, step_count: int) -> None:
    reference = gymnasium.vector.SyncVectorEnv([WritingCartPole] * envs.num_envs)
    np.testing.assert_equal(envs.reset(seed=0), reference.reset(seed=0))
    action_batches = [reference.action_space.sample() for _ in range(step_count)]
    results = []
    for actions in action_batches:
        with samples.record_duration(f"step, batch of {envs.num_envs}"):
            results.append(envs.step(actions))
    np.testing.assert_equal(results, [*map(reference.step, action_batches)])


def _measure_memory(samples: Samples, envs: AgentVectorEnv, label: str) -> None:
    for status in envs.status():
        assert status.pid is not None
        byte_counts = {
            "private": admission.get_private_bytes(status.pid),
            "PSS": psutil.Process(status.pid).memory_full_info().pss,
        }
        for name, byte_count in byte_counts.items():
            samples.values_by_label[f"MiB per {label}, {name}"].append(byte_count / 2**20)


def _time_copies(samples: Samples, env: AgentVectorEnv, vm_count: int, dirty_mib: int) -> None:
    """Time one snapshot and one restore of the single env in `env`, and forks of it."""
    env.reset(seed=0)
    env.call("write_memory", dirty_mib << 20)
    with samples.record_duration(f"snapshot after writing {dirty_mib} MiB"):
        snapshot = env.snapshot()
    with snapshot:
        expected_observations, *_ = env.step([0])
        with samples.record_duration("restore of that snapshot and a step"):
            env.restore(snapshot)
            observations, *_ = env.step([0])
    np.testing.assert_equal(observations, expected_observations)
    for copy_count in (1, vm_count):
        env.call("write_memory", dirty_mib << 20)
        with samples.record_duration(f"fork({copy_count}) and a step"):
            copies = env.fork(copy_count)
            observations, *_ = copies.step([0] * copy_count)
        with copies:
            np.testing.assert_equal(observations, env.step([0])[0].repeat(copy_count, axis=0))
            if copy_count == vm_count:
                _measure_memory(samples, copies, "fork")


def measure_operations(
    vm_count: int, rounds: int, step_count: int, dirty_mib: int, options: dict[str, Any]
) -> Samples:
    samples = Samples()
    with samples.record_duration(f"template boot and start of {vm_count} VMs"):
        envs = agentenv.make_vec(WritingCartPole, vm_count, **options)
    with envs:
        _time_steps(samples, envs, step_count)
        _measure_memory(samples, envs, "VM")
        env = envs.fork(1, env_ids=0)
    with env:
        _time_steps(samples, env, step_count)
        for _ in range(rounds):
            _time_copies(samples, env, vm_count, dirty_mib)
    return samples
