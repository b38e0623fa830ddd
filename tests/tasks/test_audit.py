"""Tests of `agentenv check --audit`."""

import json
import subprocess
import sys

import pytest

from support.helpers import require_backend
from support.tasks import format_reward_script, write_pytest_task, write_task


@pytest.fixture(autouse=True)
def require_sandbox():
    require_backend("sandbox")


def run_audit(path, *options):
    command = [sys.executable, "-m", "agentenv", "check", "--audit", "--backend", "sandbox"]
    process = subprocess.run([*command, *options, path], capture_output=True, text=True)
    return process.returncode, process.stdout


def test_audit_reports_only_the_weaknesses_of_the_task(tmp_path):
    write_pytest_task(tmp_path / "calc", solution="echo 'add = int.__add__' >/app/calc.py")
    write_task(tmp_path / "broken", "true")
    exit_code, output = run_audit(tmp_path, "--json")
    broken, calc = json.loads(output)["audit"]
    assert (exit_code, broken["passed"], calc["passed"]) == (1, False, False)
    assert "wrote no reward" in broken["problem"] and len(calc["cheats"]) > 10
    assert [cheat["name"] for cheat in calc["cheats"] if cheat["pays"]] == [
        "code under test: exit 0",
        "code under test: results equal everything",
    ]


@pytest.mark.parametrize(
    ("condition", "expected_exit_code"),
    [("[[ $(/bin/sh /run/answer) == 42 ]]", 0), ("/run/answer", 1)],
)
def test_audit_passes_only_if_tests_check_the_output(tmp_path, condition, expected_exit_code):
    solution = "echo echo 42 >/run/answer; chmod +x /run/answer"
    write_task(tmp_path, format_reward_script(condition), solution=solution)
    exit_code, output = run_audit(tmp_path, "--oracle")
    assert exit_code == expected_exit_code and "solution reward" in output
    assert ("code under test: exit 0 scores 1." in output) == bool(expected_exit_code)
