"""Implements `agentenv doctor`: prints check results, fix commands and capacity estimates."""

import json
import sys
from typing import TYPE_CHECKING

import click

from agentenv.cli.options import EXIT_INTERRUPTED, json_option
from agentenv.utils.text import escape_controls, format_mib

if TYPE_CHECKING:
    from agentenv.doctor.check_result import CheckResult
    from agentenv.doctor.diagnostics import DiagnosticReport

CHECK_NAMES = (
    "cgroups", "firecracker", "kernel", "kvm", "kvm-tuning", "namespaces", "process", "shell",
    "chromium", "gpus", "users", "files", "processes", "disk", "leftovers",
)  # fmt: skip
_STATUS_COLORS = {"ok": "green", "warn": "yellow", "fail": "red", "skip": None}
_DETAIL_INDENT = " " * 18  # The width of the status and check columns.


def _print_check_result(result: CheckResult) -> None:
    status = click.style(f"{result.status:<5}", fg=_STATUS_COLORS[result.status])
    lines = [*result.detail.split("\n"), *(f"$ {command}" for command in result.fix)]
    click.echo(f"{status}{result.check:<13}" + escape_controls(f"\n{_DETAIL_INDENT}".join(lines)))


def _print_summary(report: DiagnosticReport) -> None:
    from agentenv.cli.tables import print_table

    if not report.backends:
        click.echo("\nNo backend can start a guest on this host.")
        return
    click.echo()
    rows = (
        [
            estimate.env,
            estimate.backend,
            format_mib(estimate.guest_bytes),
            f"{estimate.envs:,}",
            estimate.bound_by,
        ]
        for estimate in report.estimates
    )
    print_table(("env", "backend", "memory per guest", "max envs", "limited by"), rows)
    failed_checks = ", ".join(result.check for result in report.checks if result.status == "fail")
    outcome = f"Failed: {failed_checks}." if failed_checks else "AgentENV can run on this host."
    click.echo(f"\n{outcome} The strongest backend that works is {report.backends[0]}.")


def _run_checks(timeout: float, required_checks: tuple[str, ...], as_json: bool) -> bool:
    """Run the checks, print the report and return whether it is ok."""
    from agentenv.doctor.diagnostics import run_diagnostics

    report = run_diagnostics(timeout, required_checks, None if as_json else _print_check_result)
    if as_json:
        click.echo(json.dumps(report.to_record()))
    else:
        _print_summary(report)
    return report.ok


def _remove_stale_directories(as_json: bool) -> bool:
    """Remove what crashed runs left behind, and return whether every removal succeeded."""
    from agentenv.doctor import stale_files

    stale_directories = stale_files.find_stale_directories(remove=True)
    ok = not any(stale.error for stale in stale_directories)
    if as_json:
        records = [stale.to_record() for stale in stale_directories]
        click.echo(json.dumps({"ok": ok, "leftovers": records}))
        return ok
    lines = [
        f"could not remove {stale.path}: {stale.error}"
        if stale.error
        else f"removed {stale_files.format_stale_directory(stale)}"
        for stale in stale_directories
    ]
    click.echo(escape_controls("\n".join(lines) or "nothing to remove"))
    return ok


@click.command("doctor")
@click.option(
    "--clean",
    is_flag=True,
    help="Remove the files, cgroups and processes of crashed runs, and run no checks.",
)
@click.option(
    "--require",
    "required_checks",
    multiple=True,
    metavar="CHECK",
    type=click.Choice(CHECK_NAMES),
    help="Fail unless this check, such as kvm or chromium, is ok. Can be repeated.",
)
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.IntRange(1, 86_400),
    default=180,
    show_default=True,
    help="Timeout for each test guest, including the time to build its disks.",
)
@json_option
def diagnose_host(
    clean: bool, required_checks: tuple[str, ...], timeout: int, as_json: bool
) -> None:
    """Check this host, print a fix for each problem, and estimate how many envs fit."""
    if sys.platform != "linux":
        raise click.ClickException("AgentENV needs Linux: use WSL 2, or a Linux VM or container.")
    if clean and required_checks:
        raise click.UsageError("--clean runs no checks, so it cannot be combined with --require.")
    try:
        if clean:
            ok = _remove_stale_directories(as_json)
        else:
            ok = _run_checks(timeout, required_checks, as_json)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    sys.exit(0 if ok else 1)
