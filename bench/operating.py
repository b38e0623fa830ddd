"""The overhead of run records and monitoring, and resource usage by env count."""

from collections.abc import Iterator

from agentenv.cli.tables import print_table
from bench.harness.runner import STEP_RATE, BenchmarkRunner, Comparison

_ALERTS = [{"metric": "faults_per_minute", "threshold": 1}]
_MONITORING_OPTIONS = {"run_dir": "run", "monitoring": {"port": 0, "alerts": _ALERTS}}


def compare_monitoring_overhead(runner: BenchmarkRunner) -> Iterator[Comparison]:
    for env_id, env_count in (("CartPole-v1", 8), ("CartPole-v1", 64), ("GridWorld-v0", 512)):
        monitored = runner.configure_agentenv(env_count, **_MONITORING_OPTIONS)
        rate, baseline_rate = runner.run_paired(
            env_id, monitored, runner.configure_agentenv(env_count)
        )
        yield Comparison(
            f"{env_id}, {env_count} guests, monitored", rate, "unmonitored", baseline_rate, 0.95
        )


def print_resource_usage(runner: BenchmarkRunner) -> None:
    env_counts = (1, 10, 50, 500, 4096)
    results = runner.run("CartPole-v1", *map(runner.configure_agentenv, env_counts))
    rows = (
        [
            env_count,
            round(metrics["cores"], 2),
            round(metrics["mib_per_env"] * env_count),
            round(metrics["start_seconds"], 2),
            round(metrics[STEP_RATE]),
        ]
        for env_count, metrics in zip(env_counts, results, strict=True)
    )
    print_table(["envs", "busy cores", "MiB of PSS", "seconds to start", "steps/s"], rows)
