"""Prints the final summary of `agentenv run`."""

from collections.abc import Mapping
from typing import Any

from agentenv.cli.tables import print_table
from agentenv.utils.text import escape_controls

Columns = Mapping[str, tuple[str, str]]  # Maps a metric key to its header and format spec.
COLUMNS = {
    "id": ("environment", ""),
    "envs": ("envs", ","),
    "episodes": ("episodes", ","),
    "mean_return": ("mean return", ".4g"),
    "min_return": ("min", ".4g"),
    "max_return": ("max", ".4g"),
    "mean_length": ("length", ".1f"),
    "success_rate": ("success", ".0%"),
    "faults": ("faults", ","),
    "restarts": ("restarts", ","),
}


def format_cells(row: dict[str, Any], columns: Columns) -> list[str | None]:
    return [
        None if row[key] is None else format(row[key], format_spec)
        for key, (_, format_spec) in columns.items()
    ]


def print_metrics(rows: list[dict[str, Any]], columns: Columns) -> None:
    headers = [header for header, _ in columns.values()]
    print_table(headers, (format_cells(row, columns) for row in rows))
    print()


def print_counts(label: str, counts: dict[str, int]) -> None:
    for cause, count in counts.items():
        print(escape_controls(f"{label}: {count:,} x {cause}"))


def has_biased_score(environment: dict[str, Any]) -> bool:
    """Return whether the score omits a task, or an episode that the policy may have ended."""
    is_judged = environment["success_rate"] is not None
    return bool(environment["set_aside"] or (is_judged and environment["action_faults"]))


def _print_omissions(environment: dict[str, Any]) -> None:
    notes = [
        f"task {task!r} is set aside and is not scored: {reason}"
        for task, reason in environment["set_aside"].items()
    ]
    if environment["action_faults"]:
        notes.append(
            f"{environment['action_faults']:,} episodes ended in a fault that the policy may have "
            "caused, and are not scored."
        )
    if environment["unfinished"]:
        notes.append(
            f"{environment['unfinished']:,} episodes are unfinished, which favours short episodes."
        )
    if (overall_rate := environment["overall_success_rate"]) != environment["success_rate"]:
        notes.append(f"the success rate over all started episodes is {overall_rate:.1%}.")
    for note in notes:
        print(escape_controls(f"{environment['id']}: {note}"))


def print_summary(summary: dict[str, Any]) -> None:
    environments = summary["environments"]
    if not environments:
        print("Interrupted before the envs started.")
        return
    print_metrics(environments, COLUMNS)
    for environment in environments:
        print_counts(environment["id"], environment["fault_causes"])
        _print_omissions(environment)
    prefix = "Interrupted after " if summary["interrupted"] else ""
    print(
        f"{prefix}{summary['episodes']:,} episodes "
        f"and {summary['steps']:,} steps in {summary['seconds']:.1f} s "
        f"({summary['steps_per_second']:,.0f} steps/s), with {summary['faults']:,} faults.\n"
        f"Backend: {', '.join(summary['backends'])}, started in {summary['start_seconds']:.1f} s."
    )
