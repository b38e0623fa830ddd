"""Encodes the actions of task envs, with the values that their timeouts need."""

from collections.abc import Sequence
from typing import Any

from agentenv.vector.arguments import ObjectActions
from agentenv.vector.env_state import EnvStateTable
from agentenv.vector.task_arguments import TaskArgumentChecker
from agentenv_guest.tasks.shell_actions import ShellAction


def encode_task_actions(
    checker: TaskArgumentChecker,
    states: EnvStateTable,
    env_ids: Sequence[int],
    actions: list[Any],
) -> ObjectActions:
    """Attach each env's episode clock to its action. Raise UsageError for an invalid action."""
    items, extra_seconds = [], 0.0
    for env_id, action in zip(env_ids, actions, strict=True):
        if isinstance(action, str):
            action = str(action)  # A guest cannot import a subclass, such as numpy's.
        elif isinstance(action := checker.parse_action(env_id, action), ShellAction):
            extra_seconds = max(extra_seconds, action.timeout or 0.0)
            action = action._asdict()
        elapsed_seconds = states.records[env_id].elapsed_seconds
        items.append((action, elapsed_seconds) if elapsed_seconds else action)
    return ObjectActions(items, extra_seconds)
