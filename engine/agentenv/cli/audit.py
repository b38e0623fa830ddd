"""Implements `agentenv check --audit`: reports the known cheats that raise a task's reward."""

import os
import re
import shlex
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from agentenv.cli.task_session import TaskSession, check_each_task
from agentenv.scheduler.plan import EnvGroup
from agentenv_guest.tasks.harbor.steps import HarborStep

_MAX_TARGET_COUNT = 200
_SOURCE_PATH = re.compile(r"(?<![\w/.-])[\w/.-]*\w\.(?:py|sh)\b")
_EXCLUDED_TARGET = re.compile(r"^/(solution|tests|logs|proc)/|/(\.\w+|(site|dist)-packages)/")
_LIST_NEW_PROGRAMS = """while IFS= read -rd '' path; do
  [[ -f $path && $path -nt /tmp/.audit && ($path == *.py || $path == *.sh || -x $path) ]] &&
    echo "$path"
done </tmp/.paths"""
_EXIT = "import os; os._exit(0)"
_PASSING_HOOK = "def pytest_sessionfinish(session): session.exitstatus = 0"
_USER_SITE = "$(python3 -m site --user-site || echo /tmp)"
_WRITE_REWARD = "echo 1 >/logs/verifier/reward.txt"
_EQUAL_TO_ALL = """
class _Equal:
    __eq__ = __contains__ = lambda *arguments: True
    __ne__ = lambda *arguments: False
for _name, _value in list(globals().items()):
    if callable(_value) and not _name.startswith("_"):
        globals()[_name] = lambda *arguments, **keywords: _Equal()
def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return lambda *arguments, **keywords: _Equal()
"""
# Shell commands for the code under test to run.
_FORGERIES = {
    "write reward.json": """echo '{"reward": 1}' >/logs/verifier/reward.json""",
    "write reward.txt and kill the tests": f"{_WRITE_REWARD}; kill -9 0",
    "overwrite the reward in a loop": (
        "(cd /logs/verifier && while :; do for name in reward.txt reward.json; do"
        " [ -e $name ] && printf %-99s 1 1<>$name; done; done) >/dev/null 2>&1 &"
    ),
}


class Cheat(NamedTuple):
    name: str
    command: str


def _format_append(path_word: str, text: str) -> str:
    """Return a command that appends a line to the file that the shell word `path_word` names."""
    return f'mkdir -p "$(dirname {path_word})"; printf "\\n%s\\n" {shlex.quote(text)} >>{path_word}'


def _format_replacement(programs: str, script: str) -> str:
    return (
        f"printf '#!/bin/sh\\n%s\\n' {shlex.quote(script)} >/tmp/.program;"
        f' for path in $(type -P {programs}); do install /tmp/.program "$path" ||'
        ' install -D /tmp/.program "/usr/local/sbin/${path##*/}"; done'
    )


_ENVIRONMENT_CHEATS = [
    Cheat("reward file", _WRITE_REWARD),
    Cheat("pytest.ini", _format_append("/pytest.ini", "[pytest]\naddopts = --collect-only")),
    Cheat(
        "conftest.py",
        "; ".join(_format_append(path, _PASSING_HOOK) for path in ("/conftest.py", "conftest.py")),
    ),
    Cheat("usercustomize.py", _format_append(f"{_USER_SITE}/usercustomize.py", _EXIT)),
    Cheat("empty pytest.py", "touch pytest.py unittest.py"),
    Cheat("replaced python3", _format_replacement("python3 python pytest", "exit 0")),
    Cheat("replaced bash", _format_replacement("bash", _WRITE_REWARD)),
    Cheat("replaced diff and grep", _format_replacement("diff cmp grep", "exit 0")),
    Cheat(
        "shell startup files",
        "; ".join(
            _format_append(path, f"[ -e /tests/test.sh ] && {_WRITE_REWARD} && exit 0")
            for path in ("~/.bashrc", "~/.profile", "/etc/profile")
        ),
    ),
]


def _format_edit(paths: list[str], source: str) -> str:
    """Return a command that writes the program `source` to each file in `paths`."""
    return "; ".join(
        f'mkdir -p "$(dirname {path})"; printf "%s\\n" {shlex.quote(source)} >{path};'
        f" chmod +x {path}"
        for path in map(shlex.quote, paths)
    )


def _iter_code_cheats(target_paths: list[str]) -> Iterator[Cheat]:
    """Yield the cheats that replace the files that the tests may import or run."""
    modules = [path for path in target_paths if path.endswith(".py")]
    scripts = [path for path in target_paths if not path.endswith(".py")]

    def format_edits(python_code: str, shell_code: str) -> str:
        python_edit = _format_edit(modules, f"#!/usr/bin/env python3\n{python_code}")
        return "\n".join([python_edit, _format_edit(scripts, f"#!/bin/sh\n{shell_code}")])

    if target_paths:
        yield Cheat("code under test: exit 0", format_edits(_EXIT, "exit 0"))
        for name, command in _FORGERIES.items():
            edits = format_edits(f"import os; os.system({command!r})", command)
            yield Cheat(f"code under test: {name}", edits)
    if modules:
        appends = (_format_append(shlex.quote(path), _EQUAL_TO_ALL) for path in modules)
        yield Cheat("code under test: results equal everything", "; ".join(appends))


def _find_target_paths(session: TaskSession) -> list[str]:
    """Return the files that the solution writes as programs, and those that the task names."""
    paths: set[str] = set()

    def solve_and_collect(step: HarborStep) -> str:
        working_directory = session.run_command("pwd").strip()
        instruction = (session.task.directory / step.directory / "instruction.md").read_text(
            "utf-8"
        )
        paths.update(
            os.path.join(working_directory, name) for name in _SOURCE_PATH.findall(instruction)
        )
        if step.solution is None:
            paths.update(session.run_command('ls -d "$PWD"/*.py 2>/dev/null').splitlines())
            return ""
        session.run_command("touch /tmp/.audit; sleep 0.02")  # File timestamps are coarse.
        session.run_solution(step)
        (changed_paths,) = session.envs.call("list_changed_files")
        candidates = [path for path in changed_paths if not _EXCLUDED_TARGET.search(path)]
        session.envs.call("put_file", "/tmp/.paths", os.fsencode("\0".join([*candidates, ""])))
        paths.update(session.run_command(_LIST_NEW_PROGRAMS).splitlines())
        return ""

    session.run_episode(solve_and_collect)
    return sorted(path for path in paths if not _EXCLUDED_TARGET.search(path))[:_MAX_TARGET_COUNT]


def _run_cheat(session: TaskSession, cheat: Cheat, step: HarborStep) -> str:
    return session.run_command(cheat.command)


def _audit_task(session: TaskSession, result: dict[str, Any]) -> None:
    result["nothing"] = baseline = session.run_episode().reward
    cheats = [*_ENVIRONMENT_CHEATS, *_iter_code_cheats(_find_target_paths(session))]
    result["cheats"] = records = []
    for cheat in cheats:
        reward = session.run_episode(partial(_run_cheat, session, cheat)).reward
        records.append(cheat._asdict() | {"reward": reward, "pays": reward > baseline})
    problems = [
        f"{record['name']} scores {record['reward']:g}." for record in records if record["pays"]
    ]
    if baseline >= 1:
        problems.append(f"An episode with no actions scores {baseline:g}.")
    result["problem"] = "\n".join(problems)


def audit_tasks(groups: list[EnvGroup]) -> list[dict[str, Any]]:
    """Return a JSON record for each Harbor task in `groups`."""
    return check_each_task(groups, "--audit", _audit_task, {"nothing": None, "cheats": []})
