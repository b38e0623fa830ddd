"""Runs implementations in alternating trials, and prints each metric next to its baseline."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from agentenv.cli.tables import print_table

TrialMetrics = dict[str, float]
STEP_RATE = "steps_per_second"
# BLAS thread pools would cost the peers time and memory.
SINGLE_THREAD_ENV_VARS = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_TIME_SLICE_SECONDS = 0.25
_PROJECT_ROOT = str(Path(__file__).parents[2])  # Trials import `bench.harness.envs` from here.


class Implementation(NamedTuple):
    """A library under test. Every entry of `settings` is measured, and the best result counts."""

    name: str  # A key of `trial.ENV_FACTORIES`, or "open_vec".
    env_count: int
    settings: Sequence[dict[str, Any]] = ({},)
    python: str = sys.executable


class Comparison(NamedTuple):
    """One row of a results table. `target_ratio` applies to `value / baseline_value`."""

    label: str
    value: float
    baseline_name: str
    baseline_value: float
    target_ratio: float | None
    higher_is_better: bool = True

    @property
    def is_met(self) -> bool:
        if self.target_ratio is None:
            return True
        ratio = self.value / self.baseline_value
        return ratio >= self.target_ratio if self.higher_is_better else ratio <= self.target_ratio


def configure_async_vector_env(env_count: int) -> Implementation:
    """Return `AsyncVectorEnv` with its fastest start method, with and without shared memory."""
    settings = [{"context": "fork", "shared_memory": is_shared} for is_shared in (True, False)]
    return Implementation("AsyncVectorEnv", env_count, settings)


def get_trial_env_vars(state_directory: str) -> dict[str, str]:
    python_path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), _PROJECT_ROOT]))
    overrides = {"XDG_STATE_HOME": state_directory, "PYTHONPATH": python_path}
    return os.environ | SINGLE_THREAD_ENV_VARS | overrides


@contextmanager
def _start_trial(
    env_id: str,
    implementation: Implementation,
    settings: dict[str, Any],
    seconds: float | None,
    stderr: IO[str],
) -> Iterator[subprocess.Popen[str]]:
    arguments = {
        "implementation_name": implementation.name,
        "env_id": env_id,
        "env_count": implementation.env_count,
        "seconds": seconds,
        "settings": settings,
    }
    argv = [
        implementation.python,
        "-P",
        str(Path(__file__).with_name("trial.py")),
        json.dumps(arguments),
    ]
    with tempfile.TemporaryDirectory() as directory:  # Receives the envs' log files.
        env_vars = get_trial_env_vars(directory)
        with subprocess.Popen(
            argv, stdout=subprocess.PIPE, stderr=stderr, text=True, env=env_vars, cwd=directory
        ) as trial:
            try:
                yield trial
            finally:
                trial.terminate()
                trial.send_signal(signal.SIGCONT)


def _run_time_slice(trial: subprocess.Popen[str]) -> float:
    """Resume `trial` for one time slice, stop it again, and return its steps per second."""
    assert trial.stdout
    trial.send_signal(signal.SIGCONT)
    samples = []
    for duration in (_TIME_SLICE_SECONDS / 5, _TIME_SLICE_SECONDS):  # The first warms the caches.
        time.sleep(duration)
        trial.send_signal(signal.SIGUSR1)
        samples.append((int(trial.stdout.readline()), time.perf_counter()))
    trial.send_signal(signal.SIGSTOP)
    (start_step_count, start_time), (end_step_count, end_time) = samples
    return (end_step_count - start_step_count) / (end_time - start_time)


@dataclass(frozen=True)
class BenchmarkRunner:
    """Runs each trial in a new process, for `rounds` rounds of `seconds` seconds."""

    backend: str
    rounds: int
    seconds: float

    def configure_agentenv(self, env_count: int, **settings: Any) -> Implementation:
        return Implementation("AgentENV", env_count, [{"backend": self.backend, **settings}])

    def run(self, env_id: str, *implementations: Implementation) -> list[TrialMetrics]:
        """Return each implementation's metrics: the median over rounds, at the best settings."""
        results: list[list[list[TrialMetrics]]] = [
            [[] for _ in implementation.settings] for implementation in implementations
        ]
        for _ in range(self.rounds):
            for implementation, rounds_by_settings in zip(implementations, results, strict=True):
                for settings, rounds in zip(
                    implementation.settings, rounds_by_settings, strict=True
                ):
                    rounds.append(self._run_trial(env_id, implementation, settings))
        return [_select_best_medians(rounds_by_settings) for rounds_by_settings in results]

    def run_paired(self, env_id: str, *implementations: Implementation) -> list[float]:
        """Return each implementation's mean steps per second, at its best settings.

        The trials alternate in short time slices, so drift in the host's speed affects all equally.
        """
        with ExitStack() as stack:
            trials = []
            for implementation in implementations:
                for settings in implementation.settings:
                    trial = stack.enter_context(
                        _start_trial(env_id, implementation, settings, None, sys.stderr)
                    )
                    trials.append(trial)
                    if not (trial.stdout and trial.stdout.readline()):
                        with suppress(subprocess.TimeoutExpired):
                            trial.wait(5)  # Lets it print its traceback before it is terminated.
                        sys.exit(f"{implementation.name} failed on {env_id}")
                    _run_time_slice(trial)
            slice_count = round(self.rounds * self.seconds / _TIME_SLICE_SECONDS)
            rates = [[*map(_run_time_slice, trials)] for _ in range(slice_count)]
        mean_rates = map(statistics.fmean, zip(*rates, strict=True))
        return [
            max(islice(mean_rates, len(implementation.settings)))
            for implementation in implementations
        ]

    def _run_trial(
        self, env_id: str, implementation: Implementation, settings: dict[str, Any]
    ) -> TrialMetrics:
        with tempfile.TemporaryFile("w+") as stderr:
            with _start_trial(env_id, implementation, settings, self.seconds, stderr) as trial:
                output, _ = trial.communicate()
            if trial.returncode:
                stderr.seek(0)
                sys.exit(f"{implementation.name} failed on {env_id}:\n{stderr.read()}")
        metrics: TrialMetrics = json.loads(output)
        rounded_metrics = {name: round(value, 2) for name, value in metrics.items()}
        label = f"{env_id} x {implementation.env_count}, {implementation.name} {settings}"
        print(f"{label}: {rounded_metrics}", file=sys.stderr)
        return metrics


def _select_best_medians(rounds_by_settings: list[list[TrialMetrics]]) -> TrialMetrics:
    """Select the best settings separately for each metric."""
    return {
        name: (max if name == STEP_RATE else min)(
            statistics.median(metrics[name] for metrics in rounds) for rounds in rounds_by_settings
        )
        for name in rounds_by_settings[0][0]
    }


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"


def _format_row(comparison: Comparison) -> list[str]:
    label, value, baseline_name, baseline_value, target_ratio, higher_is_better = comparison
    ratio = value / baseline_value
    row = [
        label,
        format_number(value),
        baseline_name,
        format_number(baseline_value),
        f"{ratio:.2f}",
    ]
    if target_ratio is None:
        return [*row, "", ""]
    target = f"{'at least' if higher_is_better else 'at most'} {target_ratio:g}"
    return [*row, target, "yes" if comparison.is_met else "NO"]


def print_comparisons(comparisons: Sequence[Comparison]) -> None:
    headers = ["workload", "AgentENV", "baseline", "", "ratio", "target", "met"]
    print_table(headers, map(_format_row, comparisons))
