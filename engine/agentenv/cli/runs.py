"""Implements `agentenv ps` and `agentenv logs`."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import click

from agentenv.cli.options import EXIT_INTERRUPTED, json_option
from agentenv.utils.text import escape_controls, format_mib, indent_output

_RUN_HEADERS = ("pid", "environments", "age", "guests", "steps", "restarts", "memory", "run_dir")
_GUEST_COLUMNS = ("name", "environment", "state", "pid", "restarts")
_MAX_GUESTS_BY_DEFAULT = 40
_POLL_INTERVAL_SECONDS = 0.25


def _format_run_row(run: dict[str, Any]) -> list[Any]:
    if "guests" not in run:
        return [run["pid"], "not responding", *[None] * (len(_RUN_HEADERS) - 2)]
    guests = run["guests"]
    age_seconds = int(time.time() - run["started"])
    names = list(dict.fromkeys(guest["environment"] for guest in guests))
    return [
        run["pid"],
        ", ".join(names[:3]) + (", ..." if names[3:] else ""),
        f"{age_seconds // 3600}:{age_seconds // 60 % 60:02}:{age_seconds % 60:02}",
        len(guests),
        run["steps"],
        sum(guest["restarts"] for guest in guests),
        format_mib(sum(guest["memory_bytes"] for guest in guests)),
        run["run_dir"],
    ]


def _print_runs(runs: list[dict[str, Any]], show_guests: bool) -> None:
    from agentenv.cli.tables import print_table

    print_table(_RUN_HEADERS, map(_format_run_row, runs))
    print()
    if not show_guests:
        print("Pass --guests or a PID to list the guests.")
        return
    guest_rows = (
        [
            run["pid"],
            *map(guest.get, _GUEST_COLUMNS),
            guest["cpu_seconds"],
            format_mib(guest["memory_bytes"]),
        ]
        for run in runs
        for guest in run.get("guests", ())
    )
    print_table(("run", *_GUEST_COLUMNS, "cpu seconds", "memory"), guest_rows)


@click.command("ps")
@click.argument("pid", type=int, required=False)
@click.option(
    "--guests",
    "show_guests",
    is_flag=True,
    help=f"List the guests even if there are more than {_MAX_GUESTS_BY_DEFAULT}.",
)
@json_option
def list_runs(pid: int | None, show_guests: bool, as_json: bool) -> None:
    """List your live runs and their guests, or only those of the trainer process PID."""
    from agentenv.metrics import live_runs

    runs = [run for run in live_runs.query_engines() if pid in (None, run["pid"])]
    if as_json:
        click.echo(json.dumps({"runs": runs}))
    elif not runs:
        click.echo("There are no live runs." if pid is None else f"Process {pid} has no live run.")
    else:
        guest_count = sum(len(run.get("guests", ())) for run in runs)
        _print_runs(runs, show_guests or guest_count <= _MAX_GUESTS_BY_DEFAULT or pid is not None)


def _format_log_record(record: dict[str, Any]) -> str:
    timestamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record["time"]))
    if record["event"] != "output":
        first_line, _, other_lines = escape_controls(record["text"]).partition("\n")
        separator = ": " if first_line else ""
        return f"{timestamp} {record['event']}{separator}{first_line}\n{other_lines}".rstrip()
    skipped = f", after {record['skipped_bytes']:,} bytes" if "skipped_bytes" in record else ""
    return f"{timestamp} output{skipped}:{indent_output(record['text'])}"


@click.command("logs")
@click.argument("run_directory", metavar="RUN", type=click.Path(path_type=Path))
@click.argument("env_name", metavar="ENV")
@click.option("--follow", "-f", is_flag=True, help="Keep printing new records until Ctrl-C.")
@json_option
def show_logs(run_directory: Path, env_name: str, follow: bool, as_json: bool) -> None:
    """Show one env's output and faults from the run directory RUN. ENV is like 3 or small-3."""
    from agentenv.metrics.guest_logs import EnvLogReader

    reader = EnvLogReader(run_directory, env_name)
    try:
        while True:
            for record in reader.read_new_records():
                click.echo(json.dumps(record) if as_json else _format_log_record(record))
            if not follow:
                return
            time.sleep(_POLL_INTERVAL_SECONDS)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
