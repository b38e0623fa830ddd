"""Builds a SWE-style Harbor task set from a git repository, and runs group rollouts on it.

    python examples/swe_rollouts.py REPOSITORY OUTPUT_DIRECTORY --base-image IMAGE

A commit becomes a task if it changes both pytest files and other files, and if those tests fail
before it and pass after it. IMAGE needs bash, python3, pytest and the repository's dependencies.
Each task's image adds one layer to it. Without IMAGE, the tasks use the host's programs.
"""

import argparse
import io
import random
import shlex
import shutil
import subprocess
import tarfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import agentenv

# From the instruction and the earlier outputs to a command.
Policy = Callable[[list[str]], str]
TEST_PATHSPECS = (":(glob)**/test_*.py", ":(glob)**/*_test.py")
TEST_SCRIPT = """\
#!/bin/bash
cd /repo && tar -xf /tests/tests.tar --no-same-owner && python3 -m pytest -q {paths}
echo $(($? == 0)) >/logs/verifier/reward.txt
"""


def run_git(repository: Path, *arguments: str) -> bytes:
    return subprocess.check_output(["git", "-C", repository, *arguments])


def list_changed_paths(repository: Path, commit: str, change_types: str, *specs: str) -> list[str]:
    options = "--name-only", "--no-renames", "-z", f"--diff-filter={change_types}"
    output = run_git(repository, "diff", *options, f"{commit}^", commit, "--", *specs)
    return output.decode().split("\0")[:-1]


def archive_files(repository: Path, commit: str, paths: list[str]) -> bytes:
    return run_git(repository, "--literal-pathspecs", "archive", commit, "--", *paths)


def write_task(repository: Path, commit: str, directory: Path, base_image: str | None) -> bool:
    """Write the task of `commit`, and return False if it does not change both tests and code."""
    test_paths = list_changed_paths(repository, commit, "AM", *TEST_PATHSPECS)
    changed_paths = list_changed_paths(repository, commit, "AMT")
    if not test_paths or set(changed_paths) <= set(test_paths):
        return False
    for name in ("environment", "tests", "solution"):
        (directory / name).mkdir(parents=True)
    # The agent gets no history, which would contain the fix.
    source_directory = directory / ("environment/repo" if base_image else "environment")
    with tarfile.open(fileobj=io.BytesIO(archive_files(repository, f"{commit}^", []))) as archive:
        archive.extractall(source_directory, filter="tar")
    if base_image:
        (directory / "environment/Dockerfile").write_text(f"FROM {base_image}\nCOPY repo /repo\n")
    else:  # Harbor would take the repository's own Dockerfile for the task's.
        (source_directory / "Dockerfile").unlink(missing_ok=True)
    (directory / "task.toml").write_text('[environment]\nworkdir = "/repo"\n')
    message = run_git(repository, "log", "-1", "--format=%B", commit).decode(errors="replace")
    (directory / "instruction.md").write_text(f"Make this change in /repo:\n\n{message}", "utf-8")
    (directory / "tests/tests.tar").write_bytes(archive_files(repository, commit, test_paths))
    (directory / "tests/test.sh").write_text(TEST_SCRIPT.format(paths=shlex.join(test_paths)))
    (directory / "solution/fix.tar").write_bytes(archive_files(repository, commit, changed_paths))
    deleted_paths = shlex.join(list_changed_paths(repository, commit, "D"))
    (directory / "solution/solve.sh").write_text(
        f"#!/bin/bash\ncd /repo && rm -f -- {deleted_paths} && tar -xf /solution/fix.tar\n"
    )
    return True


def verify_task(env: agentenv.AgentENV, directory: Path) -> bool:
    """Return whether the task's tests fail without its solution, and pass with it."""
    rewards = []
    for is_solved in (False, True):
        env.reset(options={"task": directory})
        if is_solved:
            agentenv.upload(env, directory / "solution", "/solution")
            env.step("bash /solution/solve.sh")
        _, reward, _, _, info = env.step("submit")
        rewards.append(None if "fault" in info else reward)
    return rewards == [0, 1]


def build_task_set(
    repository: Path, output_directory: Path, base_image: str | None, max_commit_count: int
) -> list[Path]:
    """Write a task for each recent commit that fixes a test, and return the tasks' directories."""
    limit = f"--max-count={max_commit_count}"
    commits = run_git(repository, "rev-list", "--no-merges", "--min-parents=1", limit, "HEAD")
    candidates = [
        output_directory / commit[:12]
        for commit in commits.decode().split()
        if write_task(repository, commit, output_directory / commit[:12], base_image)
    ]
    if not candidates:
        return []
    with agentenv.make("Shell-v0", config={"task": candidates}) as env:
        tasks = [directory for directory in candidates if verify_task(env, directory)]
    for directory in sorted(set(candidates) - set(tasks)):
        print(
            f"{directory.name}: dropped, because it does not turn failing tests into passing ones"
        )
        shutil.rmtree(directory)
    return tasks


def run_group(
    env: agentenv.AgentENV, task: Path, policy: Policy, group_size: int, turn_count: int
) -> np.ma.MaskedArray:
    """Return the rewards of forks of one episode of `task`. Those with a fault are masked."""
    instruction = env.reset(options={"task": task})[0]["output"]
    listing = env.step("ls")[0]["output"]  # Steps before the fork run once for the whole group.
    histories = [[instruction, listing] for _ in range(group_size)]
    rewards, faulted = np.zeros(group_size), np.zeros(group_size, bool)
    is_active = np.ones(group_size, bool)
    with env.fork(group_size) as group:
        for turn in range(turn_count + 1):
            commands = [*map(policy, histories)] if turn < turn_count else ["submit"] * group_size
            observations, step_rewards, terminated, truncated, info = group.step(commands)
            rewards += step_rewards * is_active
            faulted |= is_active & info.get("_fault", False)
            is_active &= ~(terminated | truncated)
            for history, output in zip(histories, observations["output"], strict=True):
                history.append(output)
    return np.ma.masked_array(rewards, faulted)


def create_demo_policy(task: Path, rng: random.Random) -> Policy:
    """Return a policy that sometimes writes the reference fix. Replace it with your model."""
    with tarfile.open(task / "solution/fix.tar") as archive:
        edits = [
            f"mkdir -p {shlex.quote(str(Path(member.name).parent))} && printf %s "
            f"{shlex.quote(file.read().decode(errors='replace'))} >{shlex.quote(member.name)}"
            for member in archive
            if member.isfile() and (file := archive.extractfile(member))
        ]
    commands = ["\n".join(edits), "python3 -m pytest -q", "find . -name '*.py'"]
    return lambda history: rng.choice(commands)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("repository", type=Path)
    parser.add_argument("output_directory", type=Path, help="a new directory for the tasks")
    parser.add_argument("--base-image", help="the image that every task's image starts from")
    parser.add_argument("--commits", type=int, default=20, help="how many recent commits to try")
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--turns", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.output_directory.exists():
        parser.error(f"output_directory {arguments.output_directory} already exists")
    tasks = build_task_set(
        arguments.repository, arguments.output_directory, arguments.base_image, arguments.commits
    )
    if not tasks:
        raise SystemExit(f"none of the last {arguments.commits} commits fixes a test")
    rng = random.Random(0)
    with agentenv.make("Shell-v0", config={"task": tasks}) as env:
        for task in tasks:
            policy = create_demo_policy(task, rng)
            rewards = run_group(env, task, policy, arguments.group_size, arguments.turns)
            # A fault is not the policy's failure, so its advantage is 0 and the mean excludes it.
            advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).filled(0)
            print(f"{task.name}: rewards {rewards}, advantages {advantages.round(2)}")


if __name__ == "__main__":
    main()
