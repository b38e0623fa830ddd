"""`agentenv serve` compared with the `openenv` package's server, which has no isolation."""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bench.harness.envs import TextEnv, get_env_id
from bench.harness.runner import (
    STEP_RATE,
    BenchmarkRunner,
    Comparison,
    TrialMetrics,
    get_trial_env_vars,
)


class _ServerWorkload(NamedTuple):
    env_id: str
    session_count: int
    actions: list[Any]


_WORKLOADS = [
    _ServerWorkload("CartPole-v1", 256, [0, 1]),
    _ServerWorkload("CartPole-v1", 1, [0, 1]),
    _ServerWorkload(get_env_id(TextEnv), 16, ["yes", "no"]),
]
_SUBPROCESS_ARGV = [
    sys.executable,
    "-P",
    str(Path(__file__).parent / "harness/openenv_processes.py"),
]
# The peer runs a sync `step` in a thread, and an async one in its event loop. The best rate counts.
_PEER_SETTINGS = [
    {"is_async": True, "use_deflate": False},
    {"is_async": True, "use_deflate": True},
    {"is_async": False, "use_deflate": False},
]


def _run_trial(
    name: str, argv: list[str], directory: str, workload: _ServerWorkload, seconds: float
) -> TrialMetrics:
    """Measure the server `argv`, which prints its URL and token as JSON and exits on SIGTERM."""
    env_vars = get_trial_env_vars(directory)
    env_vars.pop("AGENTENV_TOKEN", None)
    options: dict[str, Any] = {"env": env_vars, "cwd": directory, "text": True}
    with subprocess.Popen(argv, stdout=subprocess.PIPE, **options) as server:
        try:
            if not (server.stdout and (ready_line := server.stdout.readline())):
                sys.exit(f"{name} did not start")
            config = json.loads(ready_line) | {"pid": server.pid, "seconds": seconds}
            config_json = json.dumps(config | workload._asdict())
            output = subprocess.check_output(
                [*_SUBPROCESS_ARGV, "load"], input=config_json, **options
            )
        finally:
            server.terminate()
    metrics: TrialMetrics = json.loads(output)
    rounded_metrics = {key: round(value, 1) for key, value in metrics.items()}
    print(
        f"{workload.env_id} x {workload.session_count}, {name}: {rounded_metrics}", file=sys.stderr
    )
    return metrics


def _compare_on_workload(runner: BenchmarkRunner, workload: _ServerWorkload) -> Comparison:
    env_id, session_count, _ = workload
    with tempfile.TemporaryDirectory() as directory:
        scenario_path = Path(directory, "served.toml")
        scenario_path.write_text(
            f'[[environments]]\nid = "a"\nenv = "{env_id}"\ncount = {session_count}\n'
        )
        serve_arguments = [
            "serve",
            str(scenario_path),
            "--port=0",
            f"--backend={runner.backend}",
            "--json",
        ]
        servers = {"AgentENV": [sys.executable, "-m", "agentenv", *serve_arguments]}
        for settings in _PEER_SETTINGS:
            config = json.dumps(settings | {"env_id": env_id, "session_count": session_count})
            servers[f"openenv {settings}"] = [*_SUBPROCESS_ARGV, "peer", config]
        rates: dict[str, list[float]] = {name: [] for name in servers}
        for _ in range(runner.rounds):
            for name, argv in servers.items():
                rates[name].append(
                    _run_trial(name, argv, directory, workload, runner.seconds)[STEP_RATE]
                )
    rate, *peer_rates = map(statistics.median, rates.values())
    label = f"OpenEnv, {env_id.rpartition(':')[2]} x {session_count}"
    return Comparison(label, rate, "openenv's server", max(peer_rates), 1)


def compare_servers(runner: BenchmarkRunner) -> Iterator[Comparison]:
    return (_compare_on_workload(runner, workload) for workload in _WORKLOADS)
