"""Trains examples/ppo.py to each target, while guests are killed and every kill is declared."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click
import gymnasium

import agentenv
from agentenv.cli.tables import print_table
from agentenv.wrappers import Pixels

_TRAINER_SCRIPT = Path(__file__).parent.parent / "examples/ppo.py"
_CLICK_GRID = (5, 7)
_BASELINE_EPISODE_COUNT = 200


class TrainingGoal(NamedTuple):
    env: str
    config: dict[str, Any]
    metric: str  # "return" or "success"
    target: float
    max_steps: int
    chaos_rate: float
    is_browser: bool = False


GOALS = {
    "cartpole": TrainingGoal("CartPole-v1", {}, "return", 475, 400_000, 0.0005),
    # Larger and shorter than the default, in which a random walk usually succeeds.
    "gridworld": TrainingGoal(
        "GridWorld-v0", {"size": 8, "max_steps": 20}, "success", 0.95, 100_000, 0.002
    ),
    "miniwob": TrainingGoal(
        "MiniWoB-v0", {"task": "click-test", "max_steps": 2}, "success", 0.95, 5000, 0.005, True
    ),
}


def build_trainer_command(goal: TrainingGoal, seed: int, **options: Any) -> list[str]:
    """Return the argv that trains to `goal`, with `options` passed to `make_vec`."""
    options = {"chaos": {"rate": goal.chaos_rate, "seed": seed}} | options
    arguments = [
        sys.executable,
        _TRAINER_SCRIPT,
        goal.env,
        "--seed",
        seed,
        "--steps",
        goal.max_steps,
    ]
    arguments += [f"--target-{goal.metric}", goal.target]
    arguments += ["--config", json.dumps(goal.config), "--options", json.dumps(options)]
    if goal.is_browser:
        arguments += ["--grid", *_CLICK_GRID, "--envs", 4, "--rollout", 192]
    return list(map(str, arguments))


def _evaluate_baseline(goal: TrainingGoal, backend: str, policy: Callable[[Any], object]) -> float:
    """Return the mean of `goal.metric` for a `policy` that receives only the action space."""
    env: gymnasium.Env[Any, Any] = agentenv.make(goal.env, config=goal.config, backend=backend)
    total = 0.0
    with Pixels(env, grid=_CLICK_GRID) if goal.is_browser else env as env:
        env.action_space.seed(0)
        for episode in range(_BASELINE_EPISODE_COUNT):
            env.reset(seed=episode)
            is_done = False
            while not is_done:
                _, reward, terminated, truncated, info = env.step(policy(env.action_space))
                total += float(reward) if goal.metric == "return" else info.get("success", 0)
                is_done = terminated or truncated
    return total / _BASELINE_EPISODE_COUNT


@click.command("learning", help=__doc__)
@click.option("--backend", type=click.Choice(["sandbox", "firecracker"]), default="sandbox")
@click.option("--only", type=click.Choice(list(GOALS)), multiple=True)
@click.option("--seeds", "seed_count", type=click.IntRange(1), default=3)
def run_benchmark(backend: str, only: list[str], seed_count: int) -> None:
    rows = []
    for goal in (GOALS[name] for name in only or GOALS):
        random_score = _evaluate_baseline(goal, backend, lambda action_space: action_space.sample())
        if goal.is_browser:  # A policy can reach this score without using the screenshot.
            center_score = _evaluate_baseline(
                goal, backend, lambda action_space: action_space.n // 2
            )
            print(f"Success rate of center clicks in {goal.env}: {center_score:.2f}")
        for seed in range(seed_count):
            argv = build_trainer_command(
                goal, seed, backend=backend, journal_mb=0, log_level="error"
            )
            last_record = json.loads(subprocess.check_output(argv).splitlines()[-1])
            final_score = last_record["mean_return" if goal.metric == "return" else "success"]
            scores = [f"{score:.2f}" for score in (random_score, goal.target, final_score)]
            counts = [f"{last_record[name]:,}" for name in ("steps", "faults")]
            verdict = "yes" if last_record["solved"] and last_record["faults"] else "NO"
            rows.append([f"{goal.env} {goal.metric}", str(seed), *scores, *counts, verdict])
    print_table(["mean", "seed", "random", "target", "reached", "steps", "faults", "met"], rows)
    sys.exit(any(row[-1] == "NO" for row in rows))
