"""Converts `evaluation.json` and each engine's `run.json` to tables of bounded size."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from agentenv.metrics.records import EVALUATION_FILE, Record
from agentenv.report.fields import MISSING_VALUE, format_line, format_number, format_percent

_MAX_EVALUATION_ROWS = 60
_MAX_FAILURE_MODES = 3
_MAX_SCENARIO_TABLES = 12
_MAX_OPTION_ROWS = 60
_LEADING_OPTIONS = ("env", "count", "guests", "backend", "seed", "config")


class ReportTable(NamedTuple):
    title: str
    headings: list[str]  # empty for a table of key-value pairs
    rows: list[list[str]]
    omitted_row_count: int = 0


def _create_table(
    title: str, headings: list[str], rows: list[list[str]], max_rows: int
) -> ReportTable:
    return ReportTable(title, headings, rows[:max_rows], max(0, len(rows) - max_rows))


def _format_evaluation_row(name: str, statistics: Record) -> list[str]:
    interval = statistics["success_interval"]
    returns = statistics["return"] or {}
    failure_modes = Counter[str](statistics["failure_modes"]).most_common(_MAX_FAILURE_MODES + 1)
    failure_labels = [
        f"{format_line(mode, 60)} ({format_number(count)})"
        for mode, count in failure_modes[:_MAX_FAILURE_MODES]
    ]
    if len(failure_modes) > _MAX_FAILURE_MODES:
        failure_labels.append("…")
    return [
        name,
        format_number(statistics["episodes"]),
        format_percent(statistics["success_rate"]),
        " to ".join(map(format_percent, interval)) if interval else MISSING_VALUE,
        f"{format_number(returns.get('mean'))} ± {format_number(returns.get('std'))}",
        format_number((statistics["steps"] or {}).get("mean")),
        format_number(statistics["faults"]),
        format_number(statistics["incomplete"]),
        ", ".join(failure_labels),
    ]


def _iter_evaluation_rows(environments: list[Record]) -> Iterator[list[str]]:
    """Yield all environments before any task, so that truncating the table drops tasks first."""
    for environment in environments:
        yield _format_evaluation_row(format_line(environment["id"]), environment)
    for environment in environments:
        tasks = environment["tasks"]
        if len(tasks) > 1:
            for task in sorted(tasks, key=lambda task: tasks[task]["success_rate"] or 0):
                name = f"{format_line(environment['id'])} / {format_line(task)}"
                yield _format_evaluation_row(name, tasks[task])


def _iter_evaluation_warnings(result: Record) -> Iterator[str]:
    if result["interrupted"]:
        yield "The evaluation was interrupted, and covers fewer episodes than requested."
    for environment in result["environments"][:_MAX_EVALUATION_ROWS]:
        # Older results have neither key.
        excluded_tasks = environment.get("set_aside", {})
        overall_rate = environment.get("overall_success_rate")
        name = format_line(environment["id"])
        if excluded_tasks:
            yield f"Tasks of {name} that were set aside: {format_line(', '.join(excluded_tasks))}."
        if overall_rate is not None and (excluded_tasks or environment["incomplete"]):
            percentage = format_percent(overall_rate)
            yield f"Over all requested episodes, the success rate of {name} is {percentage}."


def read_evaluation_table(run_directory: Path) -> ReportTable | None:
    """Return the latest evaluation, if there is one. The table's title holds any warnings."""
    try:
        result = json.loads((run_directory / EVALUATION_FILE).read_bytes())
        rows = list(_iter_evaluation_rows(result["environments"]))
        headings = [
            *("Environment", "Episodes", "Success", f"{result['confidence']:.0%} interval"),
            *("Reward ± SD", "Mean length", "Faults", "Incomplete", "Most common failures"),
        ]
        title = " ".join(_iter_evaluation_warnings(result))
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        return ReportTable(f"{EVALUATION_FILE} cannot be read: {format_line(repr(error))}", [], [])
    return _create_table(title, headings, rows, _MAX_EVALUATION_ROWS)


def _format_option(key: str, value: Any) -> str:
    # Only the keys of `config` are shown. Older runs recorded its values too, which may be secret.
    if key == "config" and isinstance(value, dict | list):
        return format_line(", ".join(map(str, value)), 1000)
    return format_line(value, 120)


def _create_options_table(environment: Record) -> ReportTable:
    keys = sorted(environment, key=lambda key: (*_LEADING_OPTIONS, key).index(key))
    unset_keys = [key for key in keys if environment[key] in (None, [], {})]
    rows = [
        [format_line(key, 30), _format_option(key, environment[key])]
        for key in keys
        if key not in ("id", *unset_keys)
    ]
    if unset_keys:
        rows.append(["not set", format_line(", ".join(unset_keys), 600)])
    return _create_table(format_line(environment.get("id")), [], rows, _MAX_OPTION_ROWS)


def create_scenario_tables(descriptions: dict[Path, Record]) -> tuple[list[ReportTable], int]:
    """Return the options of each distinct environment, latest first, and the number omitted."""
    distinct_environments = {
        json.dumps(environment, sort_keys=True): environment
        for description in reversed(descriptions.values())
        for environment in description.get("environments", ())
    }
    shown_environments = islice(distinct_environments.values(), _MAX_SCENARIO_TABLES)
    tables = [*map(_create_options_table, shown_environments)]
    return tables, len(distinct_environments) - len(tables)
