"""Kills guests between the steps of git and pytest episodes, and counts the exact recoveries."""

import os
import signal
import sys
from collections.abc import Iterator

import agentenv
from bench.harness.runner import BenchmarkRunner, Comparison
from bench.task_sets.workload import Sizes
from bench.tasks import run_command, start_env

# Commit ids, temporary names and pytest's durations make these steps impossible to replay.
_EPISODE = (
    "cd $(mktemp -d) && git init -q && git config user.name a && git config user.email a@b",
    "echo 'def add(a, b): return a - b' >calc.py; export TOKEN=$(date +%N)",
    "printf 'from calc import add\\ndef test_add(): assert add(2, 3) == 5\\n' >test_calc.py",
    "git add . && git commit -m $TOKEN",
    "! python3 -m pytest -q",
    "sed -i 's/a - b/b + a  # fixed/' calc.py; git diff >../fix.patch; git checkout calc.py",
    "git apply --index ../fix.patch",
    "python3 -m pytest -q",
    "mkdir src && git mv calc.py src && git commit -m fix && git gc -q",
    "git status --short && git fsck",
)
_INSPECT = (
    "echo $PWD $OLDPWD $TOKEN; git log --format=%H; git diff-files;"
    " find . -printf '%p %y %m %n %T@\\n' | sort; find . -type f -exec md5sum {} + | sort"
)


def _is_recovery_exact(env: agentenv.AgentENV, next_command: str) -> bool:
    """Kill the guest, and return whether it comes back unchanged and can run `next_command`."""
    expected = env.step(_INSPECT)[0]
    status = env.status()
    if status.pid is None:
        sys.exit("the env has no guest process to kill")
    os.kill(status.pid, signal.SIGKILL)
    observation, *_, info = env.step(_INSPECT)
    if info or observation != expected or env.status().restarts == status.restarts:
        return False
    return not env.step(next_command)[0]["exit_code"]


def count_exact_recoveries(runner: BenchmarkRunner, sizes: Sizes) -> Iterator[Comparison]:
    exact_count = 0
    with start_env(runner, "Shell-v0", env_vars={"PATH": "/usr/bin"}) as env:
        commands: Iterator[str] = iter(())
        for _ in range(sizes.kill_count):
            if (command := next(commands, None)) is None:
                env.reset()
                run_command(env, _EPISODE[0])
                command, commands = _EPISODE[1], iter(_EPISODE[2:])
            if _is_recovery_exact(env, command):
                exact_count += 1
            else:
                commands = iter(())
    yield Comparison("exact recoveries", exact_count, "kills", sizes.kill_count, 1)
