"""The trainer adapters, compared with each trainer's own parallel env implementation."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import agentenv
from bench.harness.network_namespace import open_offline_namespace
from bench.harness.runner import STEP_RATE, BenchmarkRunner, Comparison, Implementation

if TYPE_CHECKING:
    from agentenv.teams.team_env import AgentParallelEnv

_AGENT_COUNT = 8
_STEP_COUNT = 100


def compare_sb3(runner: BenchmarkRunner, env_count: int = 64) -> Iterator[Comparison]:
    engine = runner.configure_agentenv(env_count)._replace(name="AgentENV for SB3")
    rate, peer_rate = runner.run_paired(
        "CartPole-v1", engine, Implementation("SubprocVecEnv", env_count)
    )
    yield Comparison(f"SB3, {env_count} CartPoles", rate, "SubprocVecEnv", peer_rate, 2.5)


def compare_open_vec(runner: BenchmarkRunner, env_count: int = 256) -> Iterator[Comparison]:
    libraries = ("asyncio", "trio")
    implementations = [
        runner.configure_agentenv(env_count, library=library)._replace(name="open_vec")
        for library in libraries
    ]
    sync_rate, *rates = runner.run_paired(
        "CartPole-v1", runner.configure_agentenv(env_count), *implementations
    )
    for library, rate in zip(libraries, rates, strict=True):
        yield Comparison(
            f"open_vec under {library}, {env_count} envs", rate, "make_vec", sync_rate, 0.9
        )


def compare_ray(runner: BenchmarkRunner) -> Iterator[Comparison]:
    with open_offline_namespace() as (prefix, env_vars):
        argv = [
            *prefix,
            sys.executable,
            "-m",
            "bench.harness.ray_nodes",
            json.dumps(asdict(runner)),
        ]
        results = json.loads(subprocess.check_output(argv, env=env_vars).splitlines()[-1])
    cluster_rate, local_rate, small_cluster_rate, actor_rate = results["rates"]
    yield Comparison(
        f"two Ray nodes, {results['env_count']} envs", cluster_rate, "one machine", local_rate, 0.7
    )
    yield Comparison(
        f"two Ray nodes, {results['actor_count']} envs",
        small_cluster_rate,
        "one actor per env",
        actor_rate,
        5,
    )
    for label, (remote_rate, local_rate) in results["payload_rates"].items():
        yield Comparison(f"two Ray nodes, {label}", remote_rate, "one machine", local_rate, None)
    small_metrics, large_metrics = results["scaling_metrics"]
    env_count, rate = results["env_count"], large_metrics[STEP_RATE]
    additional_mib = large_metrics["trainer_mib"] - small_metrics["trainer_mib"]
    kib_per_env = 1024 * additional_mib / (3 * env_count)
    trainer_us = 1e6 * large_metrics["trainer_cores"] / rate
    print(
        f"With {4 * env_count} envs on two nodes, at {rate:,.0f} steps/s, the trainer uses "
        f"{trainer_us:.1f} µs per step and {kib_per_env:.0f} KiB per additional env. "
        f"Startup took {large_metrics['start_seconds']:.1f} s."
    )


def _measure_step_seconds(env: AgentParallelEnv, get_action: Callable[[str], object]) -> float:
    env.reset(seed=0)
    actions, start_time = {agent: get_action(agent) for agent in env.agents}, time.perf_counter()
    for _ in range(_STEP_COUNT):
        env.step(actions)
    return (time.perf_counter() - start_time) / _STEP_COUNT


def compare_messaging(runner: BenchmarkRunner) -> Iterator[Comparison]:
    """Compare steps in which every agent messages every other with steps without messages."""
    scenario = f'[[environments]]\nid = "car"\nenv = "MountainCar-v0"\ncount = {_AGENT_COUNT}\n'
    with tempfile.TemporaryDirectory() as directory:
        (baseline_path := Path(directory, "baseline.toml")).write_text(scenario)
        (messaging_path := Path(directory, "messaging.toml")).write_text(
            f"{scenario}[team.messages]\ncar = ['car']"
        )
        create_env = agentenv.pettingzoo.parallel_env
        with (
            create_env(baseline_path, backend=runner.backend) as baseline_env,
            create_env(messaging_path, backend=runner.backend) as messaging_env,
        ):

            def create_message_action(agent: str) -> dict[str, Any]:
                recipients = [other for other in messaging_env.possible_agents if other != agent]
                return {"action": 1, "messages": dict.fromkeys(recipients, "x" * 200)}

            durations = [
                (
                    _measure_step_seconds(messaging_env, create_message_action),
                    _measure_step_seconds(baseline_env, lambda agent: 1),
                )
                for _ in range(20 * runner.rounds)
            ]
    step_us, baseline_us = (
        1e6 * statistics.median(values) for values in zip(*durations, strict=True)
    )
    message_count = _AGENT_COUNT * (_AGENT_COUNT - 1)
    label = f"µs for a step of {_AGENT_COUNT} agents, with {message_count} messages"
    yield Comparison(label, step_us, "no messages", baseline_us, 2, higher_is_better=False)
