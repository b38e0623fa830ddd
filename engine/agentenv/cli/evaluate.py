"""Implements `agentenv eval`: scores a policy over seeded episodes."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from agentenv.cli.options import EXIT_INTERRUPTED, gpus_option, json_option, scenario_argument


@click.command("eval")
@scenario_argument
@click.option("--episodes", type=click.IntRange(1), help="Episodes per environment.")
@click.option(
    "--policy", metavar="MODULE:CALLABLE", help="Function that maps an observation to an action."
)
@click.option(
    "--policy-factory",
    metavar="MODULE:CALLABLE",
    help="Function that creates a policy from an episode's seed.",
)
@click.option("--seed", type=int, help="Base seed. Episode k uses this seed plus k.")
@click.option("--id", metavar="ID", help="Evaluate only the environment with this id.")
@click.option(
    "--envs", "num_envs", type=click.IntRange(1), help="Override each environment's count."
)
@click.option(
    "--max-parallel-envs",
    type=click.IntRange(1),
    help="Maximum number of concurrent envs across all environments.",
)
@click.option(
    "--max-steps",
    type=click.IntRange(1),
    help="Truncate an episode after this many steps (default: 100,000).",
)
@click.option(
    "--attempts",
    type=click.IntRange(1),
    help="Maximum attempts at an episode that ends in a fault (default: 3).",
)
@click.option("--success-return", type=float, help="Minimum return that counts as a success.")
@click.option("--fresh-env", is_flag=True, help="Restore each env before each episode.")
@click.option("--backend", help="Backend: auto, firecracker, sandbox or process.")
@gpus_option
@click.option(
    "--run-dir", type=click.Path(), help="Directory for evaluation.json and the run's records."
)
@click.option("--record", is_flag=True, help="Write trajectories to the run directory.")
@json_option
def evaluate_policy(scenario: Path | str, as_json: bool, **options: Any) -> None:
    """Score a policy, or random actions, on a scenario file, an env id or Harbor tasks."""
    from agentenv.cli import evaluation_summary, live
    from agentenv.cli.run import load_policy
    from agentenv.evaluation.evaluator import Evaluator

    arguments = {name: value for name, value in options.items() if value is not None}
    for name in arguments.keys() & {"policy", "policy_factory"}:
        arguments[name] = load_policy(arguments[name], f"--{name.replace('_', '-')}")
    evaluator = Evaluator(scenario, **arguments)
    with live.show_live_metrics(evaluator.run_stats, evaluator.round_scheduler):
        result = evaluator.run()
    if as_json:
        click.echo(json.dumps(result))
    else:
        evaluation_summary.print_summary(result)
    if result["interrupted"]:
        sys.exit(EXIT_INTERRUPTED)
    # Fail if the success rate covers only some of the requested episodes.
    if any(entry["incomplete"] or entry["set_aside"] for entry in result["environments"]):
        sys.exit(1)
