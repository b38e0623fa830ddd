"""Implements `agentenv check`: validates a scenario and checks that this host can run it."""

from pathlib import Path
from typing import Any

from agentenv.cli.tables import print_table
from agentenv.evaluation.rounds import get_capacity, plan_rounds
from agentenv.scenario import files
from agentenv.scheduler import admission
from agentenv.scheduler.plan import EnvGroup
from agentenv.teams.plan import load_team_plan
from agentenv.utils.text import escape_controls, indent_output

_COLUMNS = ("id", "env", "count", "guests", "backend", "seed", "memory_mb")


def summarize_scenario(
    target: Path | str, groups: list[EnvGroup], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Return the JSON summary of the environments and the rounds in which they would run."""
    if isinstance(target, Path) and target.is_file() and files.load_team(target).model_fields_set:
        load_team_plan(target, overrides)
        # A team's agents run concurrently, so they cannot be split into rounds.
        admission.check_before_start(groups, get_capacity(groups))
    rounds = [
        {group.id: group.count for group in round_groups} for round_groups in plan_rounds(groups)
    ]
    environments = [
        group.to_record()
        | {"set_aside": dict(group.task_env_plan.set_aside) if group.task_env_plan else {}}
        for group in groups
    ]
    return {"scenario": str(target), "environments": environments, "pool": rounds}


def _print_rounds(summary: dict[str, Any], env_count: int) -> None:
    rounds = summary["pool"]
    pool_size = max(sum(env_counts.values()) for env_counts in rounds)
    needs_queue = pool_size < env_count
    if needs_queue:
        print(f"`run` and `eval` would queue them through a pool of at most {pool_size:,} envs:")
        for round_number, env_counts in enumerate(rounds, 1):
            allocation = ", ".join(f"{count:,} of {name}" for name, count in env_counts.items())
            print(escape_controls(f"  round {round_number}: {allocation}"))
        print("`make_vec` cannot queue envs, so it would reject this scenario.")
    has_budget = any(environment["memory_budget_mb"] for environment in summary["environments"])
    if needs_queue or has_budget:
        print("Guest memory is measured at startup, which may reduce the pool size.")


def _print_problems(results: list[dict[str, Any]]) -> None:
    for result in results:
        if result["problem"]:
            print(f"\n{escape_controls(result['task'])}:{indent_output(result['problem'])}")


def _print_oracle_results(results: list[dict[str, Any]]) -> None:
    rows = (
        [result["task"], result["solution"], result["nothing"], "yes" if result["passed"] else "NO"]
        for result in results
    )
    print_table(("task", "solution reward", "no-op reward", "passed"), rows)
    _print_problems(results)


def _print_audit_results(results: list[dict[str, Any]]) -> None:
    rows = (
        [
            result["task"],
            len(result["cheats"]),
            sum(cheat["pays"] for cheat in result["cheats"]),
            "yes" if result["passed"] else "NO",
        ]
        for result in results
    )
    print_table(("task", "cheats tried", "cheats that pay", "passed"), rows)
    _print_problems(results)


def print_summary(summary: dict[str, Any]) -> None:
    environments = summary["environments"]
    print_table(_COLUMNS, ([environment[key] for key in _COLUMNS] for environment in environments))
    print()
    if "tasks" in summary:
        _print_oracle_results(summary["tasks"])
    if "audit" in summary:
        if "tasks" in summary:
            print()
        _print_audit_results(summary["audit"])
    if summary.keys() & {"tasks", "audit"}:
        return
    env_count = sum(environment["count"] for environment in environments)
    set_aside_count = sum(len(environment["set_aside"]) for environment in environments)
    qualifier = f", except for {set_aside_count} of its tasks" if set_aside_count else ""
    print(escape_controls(f"{summary['scenario']} is valid{qualifier}: {env_count:,} envs."))
    _print_rounds(summary, env_count)
