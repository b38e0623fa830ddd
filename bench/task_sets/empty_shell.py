"""The reset, step and memory of an empty shell, compared with another checkout of the project."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.harness.runner import BenchmarkRunner, Comparison, TrialMetrics, get_trial_env_vars

_NOISE_RATIO = 1.1  # Two runs of one checkout differ by up to this much.
# It uses only the API that every release has.
_TRIAL_SCRIPT = """
import contextlib, json, sys, time
import agentenv, psutil
backend, seconds, shell_count = sys.argv[1], float(sys.argv[2]), 64
def time_call_ms(call):
    call()
    start_time, call_count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start_time) < seconds:
        call()
        call_count += 1
    return 1000 * elapsed / call_count
def run_command(command):
    observation, *_, info = env.step(command)
    assert not (observation["exit_code"] or info), (observation, info)
metrics = {}
with agentenv.make("Shell-v0", backend=backend, log_level="warning") as env:
    metrics["ms for a reset and `:`"] = time_call_ms(lambda: (env.reset(), run_command(":")))
    for command in ("echo hi", "ls /", "cd /tmp"):
        metrics[f"ms for `{command}`"] = time_call_ms(lambda: run_command(command))
with agentenv.make_vec("Shell-v0", shell_count, backend=backend, log_level="warning") as envs:
    envs.reset(seed=0)
    envs.step(["ls /"] * shell_count)
    pss = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            pss += child.memory_full_info().pss
    metrics[f"MiB of PSS per shell, {shell_count} shells"] = pss / shell_count / 2**20
print(json.dumps(metrics))
"""


def _run_trial(runner: BenchmarkRunner, checkout: Path) -> TrialMetrics:
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/var/tmp") as directory:
        env_vars = get_trial_env_vars(directory) | {
            "PYTHONPATH": os.pathsep.join(
                str(checkout / name) for name in ("engine", "guest_agent")
            ),
            "AGENTENV_IMAGES": f"{directory}/images",
        }
        argv = [sys.executable, "-c", _TRIAL_SCRIPT, runner.backend, str(runner.seconds)]
        metrics: TrialMetrics = json.loads(
            subprocess.check_output(argv, env=env_vars, cwd=directory)
        )
    return metrics


def compare_with_checkout(runner: BenchmarkRunner, checkout: Path | None) -> Iterator[Comparison]:
    if checkout is None or not (checkout / "engine/agentenv").is_dir():
        sys.exit("this section needs --baseline-checkout, a directory that has engine/agentenv")
    paths = Path(__file__).parents[2], checkout.resolve()
    rounds = [[_run_trial(runner, path) for path in paths] for _ in range(runner.rounds)]
    for label in rounds[0][0]:
        value, baseline_value = (
            statistics.median(metrics[label] for metrics in trials)
            for trials in zip(*rounds, strict=True)
        )
        yield Comparison(
            label, value, checkout.name, baseline_value, _NOISE_RATIO, higher_is_better=False
        )
