"""Runs examples/swe_rollouts.py on a small repository."""

import re
import subprocess
import sys

import pytest

from support.helpers import PROJECT_ROOT
from support.tasks import require_programs, require_system_pytest

pytestmark = pytest.mark.sandbox


def commit_files(repository, message, files):
    """Commit `files`, which has the text of each path, and return the name of the commit's task."""
    for path, text in files.items():
        (repository / path).write_text(text)
    git = ["git", "-C", repository, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "add", "."], check=True)
    subprocess.run([*git, "commit", "-qm", message], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:12]


def test_example_keeps_only_commits_that_fix_a_test_and_scores_their_forks(tmp_path):
    require_programs("git")
    require_system_pytest()
    repository, tasks = tmp_path / "repository", tmp_path / "tasks"
    subprocess.run(["git", "init", "-q", repository], check=True)
    test = "from calc import add\ndef test_add(): assert add(2, 3) == 5\n"
    commit_files(repository, "Start", {"calc.py": "def add(a, b): return a - b\n"})
    fix = commit_files(
        repository, "Fix add", {"calc.py": "def add(a, b): return a + b\n", "test_calc.py": test}
    )
    commit_files(repository, "Add a README", {"README": "A calculator.\n"})
    refactoring = commit_files(
        repository,
        "Swap",
        {"calc.py": "def add(a, b): return b + a\n", "test_calc.py": f"{test}\n"},
    )
    command = [sys.executable, PROJECT_ROOT / "examples/swe_rollouts.py", repository, tasks]
    output = subprocess.check_output([*command, "--group-size=3", "--turns=1"], text=True)
    assert [path.name for path in tasks.iterdir()] == [fix]
    assert "Fix add" in (tasks / fix / "instruction.md").read_text()
    assert f"{refactoring}: dropped" in output
    rewards = re.search(rf"{fix}: rewards \[(.*?)\]", output)[1].split()
    assert sorted(map(float, rewards)) == [0, 0, 1]
