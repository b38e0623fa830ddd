"""Applies each task env's argument rules before a request changes any state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from agentenv.errors import UsageError
from agentenv.task_envs.arguments import TaskArgumentRules, parse_task_option
from agentenv.vector.routing import RequestRouter


class ResetRequest(NamedTuple):
    env_ids: Sequence[int]
    seeds: Sequence[int | None]
    options: Any


class TaskArgumentChecker:
    """Raises UsageError for the arguments that a task env would turn into a fault."""

    def __init__(self, router: RequestRouter) -> None:
        self._guest_handle_by_env = router.guest_handle_by_env
        self._rules_by_group: dict[int, TaskArgumentRules] = {}

    def _get_rules(self, env_id: int) -> TaskArgumentRules | None:
        group = self._guest_handle_by_env[env_id].group
        if not group.profile.has_named_tasks:
            return None
        if id(group) not in self._rules_by_group:
            rules = TaskArgumentRules(group.pickled_factories[0], group.task_catalog)
            self._rules_by_group[id(group)] = rules
        return self._rules_by_group[id(group)]

    def split_reset(
        self, env_ids: Sequence[int], seeds: Sequence[int | None], options: Any
    ) -> list[ResetRequest]:
        """Validate `options`, and return one request for the envs of each task that it names."""
        if options is None:
            return [ResetRequest(env_ids, seeds, None)]
        tasks = self._expand_tasks(env_ids, parse_task_option(options))
        rows_by_task: dict[str | None, list[int]] = {}
        for row, (env_id, task) in enumerate(zip(env_ids, tasks, strict=True)):
            rules = self._get_rules(env_id)
            name = rules.resolve_task(task) if rules and task is not None else task
            rows_by_task.setdefault(name, []).append(row)
        return [
            ResetRequest(
                [env_ids[row] for row in rows], [seeds[row] for row in rows], {"task": name}
            )
            for name, rows in rows_by_task.items()
        ]

    def _expand_tasks(self, env_ids: Sequence[int], value: Any) -> Sequence[Any]:
        """Return the task of each env in `env_ids`."""
        if not isinstance(value, list | tuple | np.ndarray):
            return [value] * len(env_ids)
        if len(value) == len(env_ids):
            return list(value)
        if len(value) != (env_count := len(self._guest_handle_by_env)):
            raise UsageError(
                f"options['task']: expected {env_count} tasks, one for each env, got {len(value)}"
            )
        return [value[env_id] for env_id in env_ids]

    def parse_action(self, env_id: int, action: Any) -> Any:
        rules = self._get_rules(env_id)
        return rules.parse_action(env_id, action) if rules else action
