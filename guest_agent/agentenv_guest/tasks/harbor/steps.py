"""The steps of a Harbor task, as the host stores them in `TaskSpec.details`.

Saves contain these tuples as pickles, so a new field must come last and have a default.
"""

import os
from typing import Any, NamedTuple

SOLUTION_COMMAND = "(/solution/solve.sh)"
SETUP_TIMEOUT = 600.0  # For a step's setup.sh, which has no timeout in task.toml.


class HealthCheck(NamedTuple):
    command: str
    interval: float
    timeout: float
    start_period: float
    start_interval: float
    retries: int


class Artifact(NamedTuple):
    source: str
    excluded_patterns: tuple[str, ...] = ()
    service: str | None = None  # None is the agent's container.


class CollectCommand(NamedTuple):
    command: str
    user: str | None
    timeout: float
    service: str | None = None


class Solution(NamedTuple):
    directory: str  # Relative to the task's directory.
    env_vars: dict[str, str]
    timeout: float


class HarborStep(NamedTuple):
    """One instruction and its tests. A task without `[[steps]]` has one, with an empty name.

    Attributes:
        directory: Contains instruction.md. Like `tests_directories`, it is relative to the task's.
        tests_directories: Merged into /tests in order. Empty if the verifier's image has the tests.
        grader_user: None means the user of the image that the tests run in.
        min_rewards: The task ends after this step if any of these rewards is lower.
    """

    name: str
    directory: str
    tests_directories: tuple[str, ...]
    grader_user: str | None
    grader_env_vars: dict[str, str]
    grader_timeout: float
    solution: Solution | None
    agent_user: str | None = None
    health_check: HealthCheck | None = None
    collect_commands: tuple[CollectCommand, ...] = ()
    artifacts: tuple[Artifact, ...] = ()
    min_rewards: tuple[tuple[str, float], ...] = ()
    agent_timeout: float | None = None


def is_from_release_1(details: dict[str, Any]) -> bool:
    """Return whether `details` is from a save of release 1, whose results must not change."""
    return "steps" not in details


def get_steps(details: dict[str, Any]) -> list[HarborStep]:
    if not is_from_release_1(details):
        return list(details["steps"])
    has_solution = os.path.isfile(f"{details['folder']}/solution/solve.sh")
    grader_settings = details["grader_user"], details["grader_variables"], details["grader_timeout"]
    solution = Solution("solution", {}, details["grader_timeout"]) if has_solution else None
    return [HarborStep("", ".", ("tests",), *grader_settings, solution)]
