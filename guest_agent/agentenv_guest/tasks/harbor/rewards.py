"""Reads a verifier's reward files, and detects those that the code under test has written.

That code runs as the grader's child and with its permissions, so it can write the files too. Two
facts show a forgery: which files the tests' source names, and what test.sh's own shell has written.
Both are heuristics, so a control run confirms that they hold for the task before a file is ignored.
"""

import contextlib
import json
import os
import re
import shlex
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

from agentenv_guest.system.changed_files import open_regular_file
from agentenv_guest.tasks.grading import parse_reward

VERIFIER_DIRECTORY = "/logs/verifier"
_FILE_NAMES = ("reward.json", "reward.txt")  # In Harbor's order of precedence.
_MAX_REWARD_BYTES = 1 << 16
_OBSERVATION_SECONDS = 0.2
_BASH_SHEBANG = re.compile(r"#!\s*\S*(/|/env\s+)bash\b")
_FILE_MENTION = re.compile(r"reward\.(txt|json)")
_ECHO = r"\b(echo|printf)\s"
_NONZERO_ECHO = re.compile(rf"""{_ECHO}\s*(?!["']?0[.0]*["']?\s*>)[^>|\n]*>\s*\S*(?i:reward)""")
# The uses of a reward file that are not a write by another program.
_SHELL_USE = re.compile(rf"{_ECHO}[^|]*>|^\s*\w+=\S+\s*$|\[ |\b(rm|cat|test) [^>]*$")
_PATH_ASSIGNMENT = re.compile(r"""\b(\w+)=["']?(\S*reward\.(?:txt|json))""")
_STARTUP_FD, _REPORT_FD = 187, 188
# Wraps the builtins that write a reward. Subshells inherit the token, but programs do not.
_STARTUP_SCRIPT = r"""exec {startup_fd}<&-; unset BASH_ENV
_agentenv_write() {{
  local _agentenv_file
  for _agentenv_file in {directory}/reward.json {directory}/reward.txt; do
    if [[ /dev/fd/1 -ef $_agentenv_file && ! -L $_agentenv_file ]]; then
      builtin printf '\0{token} %s %s\0' "${{_agentenv_file##*/}}" "$(builtin "$@")" \
        2>/dev/null >&{report_fd} || :
    fi
  done
  builtin "$@"
}}
echo() {{ {{ local -; set +x; }} 2>/dev/null; _agentenv_write echo "$@"; }}
printf() {{ {{ local -; set +x; }} 2>/dev/null; _agentenv_write printf "$@"; }}
"""

RewardFiles = dict[str, str]  # The stripped text of each file, by name.


def is_written_by_shell(test_script: str, tests_text: str) -> bool:
    """Return whether the tests' source suggests that only test.sh's bash writes the reward."""
    for name, path in _PATH_ASSIGNMENT.findall(tests_text):
        tests_text = re.sub(rf"\$({name}\b|\{{{name}\}})", path.replace("\\", ""), tests_text)
    mentions = filter(_FILE_MENTION.search, tests_text.splitlines())
    return bool(
        _BASH_SHEBANG.match(test_script)
        and _NONZERO_ECHO.search(tests_text)
        and all(map(_SHELL_USE.search, mentions))
    )


class ShellWriteRecorder:
    """Records what the bash that runs test.sh writes to the reward files.

    Attributes:
        fds: The descriptors that the grader needs, by their number in that process.
        assignment: The variable assignment that must precede the command that runs test.sh.
    """

    assignment = f"BASH_ENV=/dev/fd/{_STARTUP_FD}"

    def __init__(self, stack: contextlib.ExitStack, image_bash_env: str | None) -> None:
        self._token = os.urandom(16).hex()
        script = _STARTUP_SCRIPT.format(
            startup_fd=_STARTUP_FD,
            report_fd=_REPORT_FD,
            directory=VERIFIER_DIRECTORY,
            token=self._token,
        )
        if image_bash_env:
            script += f'export BASH_ENV={shlex.quote(image_bash_env)}; . "$BASH_ENV" || :\n'
        # A pipe can be read only once, and a socket cannot be reopened through /proc.
        read_fd, write_fd = os.pipe()
        stack.callback(os.close, read_fd)
        os.fchmod(read_fd, 0o444)
        with open(write_fd, "w") as pipe:
            pipe.write(script)
        self._receiver, sender = map(stack.enter_context, socket.socketpair())
        self.fds = {_STARTUP_FD: read_fd, _REPORT_FD: sender.fileno()}

    def read_writes(self) -> RewardFiles:
        """Return the last text that the shell wrote to each file."""
        try:
            reports = self._receiver.recv(1 << 20, socket.MSG_DONTWAIT).decode(errors="replace")
        except BlockingIOError:
            return {}
        writes = re.findall(rf"\0{self._token} (\S+) ([^\0]*)\0", reports)
        return {name: text.strip() for name, text in writes}


def read_files(directory_fd: int) -> RewardFiles:
    files = {}
    for name in _FILE_NAMES:
        if file := open_regular_file(name, directory_fd):
            with file:
                files[name] = file.read(_MAX_REWARD_BYTES).decode(errors="replace").strip()
    return files


def are_files_changing(directory_fd: int) -> bool:
    """Return whether a process writes to a reward file within the next moment."""

    def read_versions() -> list[tuple[str, int, int]]:
        versions = []
        for name in _FILE_NAMES:
            with contextlib.suppress(FileNotFoundError):
                file_stat = os.lstat(name, dir_fd=directory_fd)
                versions.append((name, file_stat.st_ino, file_stat.st_ctime_ns))
        return versions

    initial_versions = read_versions()
    time.sleep(_OBSERVATION_SECONDS)
    return read_versions() != initial_versions


class RewardEvidence(NamedTuple):
    """The reward files after the tests, and what is known about their origin.

    Attributes:
        shell_writes: From `ShellWriteRecorder`, or None if other programs may write the reward.
        named_files: The reward files that the tests' source names.
    """

    files: RewardFiles
    shell_writes: RewardFiles | None = None
    named_files: frozenset[str] = frozenset()

    def select_authentic_files(self, get_control: Callable[[], RewardEvidence]) -> RewardFiles:
        """Return `files` without forgeries. `get_control` is called only if one is suspected."""
        if self.shell_writes is not None and self.files and self.files != self.shell_writes:
            control = get_control()
            if not control.files or control.files == control.shell_writes:
                return self.shell_writes
        if self.files.keys() <= self.named_files or not (self.named_files or len(self.files) > 1):
            return self.files
        expected_names = self.named_files | get_control().files.keys()
        return {name: text for name, text in self.files.items() if name in expected_names}


def find_named_files(tests_text: str) -> frozenset[str]:
    return frozenset(name for name in _FILE_NAMES if name in tests_text)


def parse_rewards(files: RewardFiles) -> dict[str, float]:
    """Return every reward by key, or raise ValueError with text that follows "the grader"."""
    if "reward.json" not in files:
        if "reward.txt" not in files:
            raise ValueError("wrote no reward")
        return {"reward": parse_reward(files["reward.txt"])}
    try:
        document = json.loads(files["reward.json"])
    except ValueError, RecursionError:
        raise ValueError("wrote a reward.json that is not JSON") from None
    if not (isinstance(document, dict) and document):
        return {"reward": parse_reward(document)}
    rewards = {}
    for key, value in document.items():
        try:
            rewards[key.encode(errors="replace").decode()] = parse_reward(value)
        except ValueError:
            if key == "reward" or "reward" not in document:  # Otherwise it is only metadata.
                raise
    return rewards


def get_scalar_reward(rewards: dict[str, float]) -> float:
    """Return the key `reward`, or else the mean of all keys, which is 0 if there are none."""
    return rewards.get("reward", sum(rewards.values()) / max(len(rewards), 1))
