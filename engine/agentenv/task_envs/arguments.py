"""Validates a task env's reset options and actions, which in the guest would cause a fault."""

import io
import os
import pickle
from collections.abc import Mapping
from itertools import islice
from typing import Any

from agentenv.errors import ScenarioError, UsageError
from agentenv.task_envs.catalog import TaskCatalog
from agentenv.utils.text import format_suggestion
from agentenv_guest.tasks.shell_actions import parse_shell_action

_MAX_LISTED_TASKS = 20


class _Fields(tuple[Any, ...]):
    __slots__ = ()

    def __new__(cls, *values: Any) -> _Fields:
        return super().__new__(cls, values)


class _FieldsUnpickler(pickle.Unpickler):
    """Loads each named tuple as a plain one. A spec may come from a save, so it runs no code."""

    def find_class(self, module_name: str, name: str) -> type[_Fields]:
        return _Fields


def parse_task_option(options: Any) -> Any:
    """Return the value of `task` in a reset's `options`, or None if there is none."""
    if not isinstance(options, Mapping):
        raise UsageError(f"options must be a dict, got {options!r:.100}")
    for key in options.keys() - {"task"}:
        raise UsageError(f"the only reset option is 'task', got {key!r:.100}")
    return options.get("task")


class TaskArgumentRules:
    """The arguments that the envs of one pickled `TaskEnvSpec` accept."""

    def __init__(self, pickled_spec: bytes, catalog: TaskCatalog | None) -> None:
        env_id, tasks, *_ = _FieldsUnpickler(io.BytesIO(pickled_spec)).load()
        self._is_shell = env_id == "Shell-v0"
        self._catalog = catalog
        names = catalog.task_names if catalog else (name for name, *_ in tasks)
        self._task_names = dict.fromkeys(names)
        self._action_types = (str, dict) if env_id == "RestAPI-v0" else (str,)

    def resolve_task(self, task: Any) -> str:
        """Return the name by which a guest selects `task`, which is a name or a path."""
        names = self._task_names
        added_names = self._catalog.directories if self._catalog else ()
        if isinstance(task, str) and (task in names or task in added_names):
            return str(task)
        if isinstance(task, os.PathLike) or (isinstance(task, str) and "/" in task):
            return self._add_task(task)
        hint = format_suggestion(str(task), names) or (
            f" The tasks are: {', '.join(islice(names, _MAX_LISTED_TASKS))}"
        )
        raise UsageError(f"there is no task {task!r:.100}.{hint}")

    def _add_task(self, path: str | os.PathLike[str]) -> str:
        if self._catalog is None:
            raise UsageError(
                f"the task {os.fspath(path)!r:.200} is a path, which only a Shell-v0 accepts, and "
                "neither on a cluster nor from a save of an earlier release"
            )
        try:
            return self._catalog.add_task(path)
        except (ScenarioError, OSError) as error:
            raise UsageError(str(error)) from None

    def parse_action(self, env_id: int, action: Any) -> Any:
        """Return a valid `action`: a shell's as a `ShellAction`, and any other unchanged."""
        if self._is_shell:
            try:
                return parse_shell_action(action)
            except TypeError as error:
                raise UsageError(f"the action of env {env_id} {error}") from None
        if not isinstance(action, self._action_types):
            expected = " or a ".join(action_type.__name__ for action_type in self._action_types)
            raise UsageError(
                f"the action of env {env_id} must be a {expected}, got {action!r:.100}"
            )
        return action
