"""Prints the final summary of `agentenv eval`."""

from typing import Any

from agentenv.cli.run_summary import print_counts, print_metrics
from agentenv.utils.text import escape_controls

_COLUMNS = {
    "name": ("environment", ""),
    "episodes": ("episodes", ","),
    "success_rate": ("success", ".1%"),
    "interval": ("95% interval", ""),
    "mean": ("return", ".4g"),
    "std": ("std", ".3g"),
    "mean_steps": ("steps", ",.1f"),
    "faults": ("faults", ","),
}


def _build_row(name: str, metrics: dict[str, Any]) -> dict[str, Any]:
    interval = metrics["success_interval"]
    return metrics | {
        "name": name,
        "interval": "{:.1%}-{:.1%}".format(*interval) if interval else None,
        "mean_steps": metrics["steps"]["mean"],
        **metrics["return"],
    }


def _print_notes(environment: dict[str, Any], interrupted: bool) -> None:
    """Print the failure modes and faults, and anything that qualifies the success rate."""
    name = environment["id"]
    task_metrics = {f"{name}/{task}": metrics for task, metrics in environment["tasks"].items()}
    for label, metrics in (task_metrics or {name: environment}).items():
        print_counts(f"{label} failed", metrics["failure_modes"])
    print_counts(f"{name} had faults, which are not failures", environment["fault_causes"])
    notes = []
    if incomplete_count := environment["incomplete"]:
        notes.append(
            f"{incomplete_count:,} episodes ended in a fault on every attempt and are not scored."
        )
    for task, reason in environment["set_aside"].items():
        notes.append(f"task {task!r} is set aside and is not scored: {reason}")
    overall_rate = environment["overall_success_rate"]
    if (incomplete_count or environment["set_aside"]) and overall_rate is not None:
        notes.append(f"the success rate over all requested episodes is {overall_rate:.1%}.")
    if truncated_count := environment["cut_at_max_steps"]:
        notes.append(f"{truncated_count:,} episodes were truncated at --max-steps.")
    if environment["episodes"] and environment["successes"] is None:
        notes.append('the env sets no info["success"]. For a success rate, pass --success-return.')
    if interrupted:
        notes.append(
            f"interrupted. The results cover the first "
            f"{environment['episodes'] + incomplete_count:,} of {environment['wanted_episodes']:,} "
            "episodes. Later episodes that had already ended are excluded, because they would bias "
            "the results toward short episodes."
        )
    for note in notes:
        print(escape_controls(f"{name}: {note}"))


def print_summary(result: dict[str, Any]) -> None:
    rows = []
    for environment in result["environments"]:
        rows.append(_build_row(environment["id"], environment))
        rows += [_build_row(f"- {task}", metrics) for task, metrics in environment["tasks"].items()]
    print_metrics(rows, _COLUMNS)
    for environment in result["environments"]:
        _print_notes(environment, result["interrupted"])
    if result["backends"]:
        print(f"Backend: {', '.join(result['backends'])}, in {result['seconds']:.1f} s.")
    if result["trajectories"]:
        print(escape_controls(f"Trajectories: {result['trajectories']}"))
