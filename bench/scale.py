"""Startup time, memory and step time with thousands of guests."""

from collections.abc import Iterator

from bench.harness.runner import STEP_RATE, BenchmarkRunner, Comparison, configure_async_vector_env


def compare_startup_and_memory(runner: BenchmarkRunner) -> Iterator[Comparison]:
    metrics, peer_metrics = runner.run(
        "CartPole-v1", runner.configure_agentenv(1024), configure_async_vector_env(1024)
    )
    for label, metric_name, target_ratio in [
        ("1,024 envs: seconds to the first observation", "start_seconds", 0.5),
        ("1,024 envs: MiB of PSS per env", "mib_per_env", 0.5),
    ]:
        value, peer_value = metrics[metric_name], peer_metrics[metric_name]
        yield Comparison(
            label, value, "AsyncVectorEnv", peer_value, target_ratio, higher_is_better=False
        )


def compare_step_time(runner: BenchmarkRunner) -> Iterator[Comparison]:
    results = runner.run("CartPole-v1", *map(runner.configure_agentenv, (4096, 512)))
    step_us, baseline_us = (1e6 / metrics[STEP_RATE] for metrics in results)
    label = "4,096 envs: microseconds per step"
    yield Comparison(label, step_us, "512 envs", baseline_us, 1.5, higher_is_better=False)
