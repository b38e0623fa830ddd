"""Implements `agentenv check --oracle`: a task's solution must score 1, and a no-op 0."""

from typing import Any

from agentenv.cli.task_session import TaskSession, check_each_task
from agentenv.scheduler.plan import EnvGroup

_MAX_OUTPUT_LENGTH = 2000


def _score_task(session: TaskSession, result: dict[str, Any]) -> None:
    session.require_solution()
    result["nothing"] = session.run_episode().reward
    outcome = session.run_episode(session.run_solution)
    result["solution"] = outcome.reward
    if outcome.reward != 1:
        result["problem"] = (
            f"The solution printed:\n{outcome.agent_output[-_MAX_OUTPUT_LENGTH:]}\n"
            f"The tests printed:\n{outcome.grader_output[-_MAX_OUTPUT_LENGTH:]}"
        )
    elif result["nothing"]:
        result["problem"] = "The tests give a nonzero reward to an episode with no actions."


def check_tasks(groups: list[EnvGroup]) -> list[dict[str, Any]]:
    """Return a JSON record for each Harbor task in `groups`."""
    return check_each_task(groups, "--oracle", _score_task, {"solution": None, "nothing": None})
