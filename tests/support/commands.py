"""Runs commands in the test's process, and reads their output."""

import json
import re

import pytest
from click.testing import CliRunner

from agentenv.cli.commands import main
from support.helpers import get_local_backend


def run_command(*arguments):
    """Return the exit status and the JSON output."""
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def write_scenario(directory, env, extra_lines=""):
    path = directory / "scenario.toml"
    backend = get_local_backend()
    path.write_text(
        f'[[environments]]\nid = "e"\nenv = "{env}"\nbackend = "{backend}"\n{extra_lines}'
    )
    return path


def read_report_rows(run_directory, table_id):
    pytest.importorskip("matplotlib")
    run_command("report", run_directory)
    page = (run_directory / "report.html").read_text()
    table = re.search(f'<table id="{table_id}">(.*?)</table>', page, re.DOTALL)[1]
    return [re.findall("<td.*?>(.*?)</td>", row) for row in re.findall("<tr><td.*", table)]
