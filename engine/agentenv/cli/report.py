"""Implements `agentenv report`."""

import json
from pathlib import Path

import click

from agentenv.cli.options import json_option
from agentenv.errors import require_extra
from agentenv.utils.text import escape_controls


@click.command("report")
@click.argument("run_directory", metavar="RUN", type=click.Path(path_type=Path))
@json_option
def generate_report(run_directory: Path, as_json: bool) -> None:
    """Write a single-page HTML report and PNG charts into the run directory RUN."""
    with require_extra("report", "`agentenv report`"):
        from agentenv.report import page

    summary = page.write_report(run_directory)
    if as_json:
        click.echo(json.dumps(summary))
        return
    for warning in summary["warnings"]:
        click.echo(warning, err=True)
    click.echo(
        f"Episodes: {summary['episodes']:,}. Ended by a fault: {summary['faults']:,}. "
        f"In the viewer: {summary['trajectories_shown']:,}."
    )
    for path in (*summary["charts"], summary["page"]):
        click.echo(escape_controls(f"wrote {path}"))
