"""Runs scripted episodes of each Harbor task, for `agentenv check --oracle` and `--audit`."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import anyio.from_thread

from agentenv.errors import EnvError, ImageError, ScenarioError
from agentenv.scenario.model import Options
from agentenv.scheduler.plan import EnvGroup
from agentenv.task_envs import harbor_tasks
from agentenv.task_envs.container_specs import list_image_sources
from agentenv.task_envs.harbor_tasks import HarborTask
from agentenv.task_envs.image_builder import (
    MAX_CONCURRENT_PREFETCHES,
    ImageBuilder,
    open_image_builder,
)
from agentenv.task_envs.plan import TaskEnvPlan, TaskPlan
from agentenv.utils import log_setup
from agentenv.vector.drivers import BlockingDriver
from agentenv.vector.vector_env import AgentVectorEnv
from agentenv_guest.system import file_tree
from agentenv_guest.tasks.harbor.steps import SOLUTION_COMMAND, HarborStep


class EpisodeOutcome(NamedTuple):
    reward: float
    agent_output: str
    grader_output: str


class TaskSession:
    """One env that runs one task."""

    def __init__(self, envs: AgentVectorEnv, task: HarborTask) -> None:
        self.envs = envs
        self.task = task

    def _step(self, action: str) -> tuple[str, float, bool, dict[str, Any]]:
        observations, rewards, terminated, _, info = self.envs.step([action])
        if "fault" in info:
            raise EnvError(self.envs.status()[0].last_fault)
        return observations["output"][0], float(rewards[0]), bool(terminated[0]), info

    def run_command(self, command: str) -> str:
        return self._step(command)[0]

    def require_solution(self) -> None:
        for step in self.task.steps:
            if step.solution is None:
                subject = f"the step {step.name!r}" if step.name else "the task"
                raise ScenarioError(
                    self.task.solution_error or f"{subject} has no solution/solve.sh"
                )

    def run_solution(self, step: HarborStep) -> str:
        assert step.solution is not None
        entries = file_tree.read_tree(str(self.task.directory / step.solution.directory))
        executable_entries = [(name, mode | 0o755, data) for name, mode, data in entries]
        self.envs.call("put_tree", "/solution", executable_entries)
        assignments = [f"{name}={value}" for name, value in step.solution.env_vars.items()]
        return self.run_command(shlex.join(["env", *assignments, "bash", "-c", SOLUTION_COMMAND]))

    def run_episode(self, act: Callable[[HarborStep], str] = lambda step: "") -> EpisodeOutcome:
        """Call `act`, which returns its output, and submit, for each step. Raise on a fault."""
        self.envs.reset(seed=0)
        agent_output = ""
        for step in self.task.steps:
            agent_output += act(step)
            _, reward, terminated, info = self._step("submit")
            if terminated:
                break
        return EpisodeOutcome(reward, agent_output, info["grader_output"][0])


TaskCheck = Callable[[TaskSession, dict[str, Any]], None]


def _run_check(
    group: EnvGroup,
    plan: TaskEnvPlan,
    task_plan: TaskPlan,
    check: TaskCheck,
    result: dict[str, Any],
) -> None:
    variables = group.options.env_vars | plan.task_variables
    task = harbor_tasks.read_task(task_plan.details["folder"], variables)
    timeouts = [step.solution.timeout for step in task.steps if step.solution]
    timeout = max(timeouts, default=plan.settings["command_timeout"])
    settings = plan.settings | {"command_timeout": timeout, "episode_timeout": None}
    plan = replace(plan, tasks=[task_plan], directories=[], settings=settings, max_steps=None)
    options = group.options.model_copy(
        update={
            "step_timeout": group.options.step_timeout + timeout,
            "chaos": None,
            "autoreset_mode": "disabled",
        }
    )
    task_group = replace(group, count=1, options=options, task_env_plan=plan).build_images()
    with AgentVectorEnv(BlockingDriver.start([task_group])) as envs:
        check(TaskSession(envs, task), result)


async def _build_first_images(
    builder: ImageBuilder, tasks: list[TaskPlan], options: Options
) -> None:
    """Wait for the images of the first of `tasks`, and start to build those of the others."""
    first_sources, *other_sources = (
        list_image_sources(task, bool(options.image)) for task in tasks
    )
    for source in chain.from_iterable(other_sources):
        builder.start_prefetch(partial(builder.get_image, source, is_prefetch=True))
    for source in first_sources:
        await builder.get_image(source)


def check_each_task(
    groups: list[EnvGroup], option_name: str, check: TaskCheck, default_fields: dict[str, Any]
) -> list[dict[str, Any]]:
    """Return a JSON record for each Harbor task in `groups`.

    `check` writes its findings to the record as they arrive, so that an error keeps the earlier
    ones. A task passes unless the record's `problem` is set.
    """
    results: list[dict[str, Any]] = []
    for group in groups:
        if not ((plan := group.task_env_plan) and "folder" in plan.tasks[0].details):
            continue
        defaults = {"environment": group.id, **default_fields, "problem": ""}
        for name, reason in plan.set_aside.items():
            results.append(defaults | {"task": name, "problem": reason})
        log_setup.configure_logging(group.options.log_level)
        with (
            anyio.from_thread.start_blocking_portal("trio") as portal,
            portal.wrap_async_context_manager(open_image_builder()) as image_builder,
        ):
            for index, task_plan in enumerate(plan.tasks):
                results.append(result := defaults | {"task": task_plan.name})
                tasks = plan.tasks[index : index + 1 + MAX_CONCURRENT_PREFETCHES]
                try:
                    portal.call(_build_first_images, image_builder, tasks, group.options)
                    _run_check(group, plan, task_plan, check, result)
                except (EnvError, ImageError, ScenarioError) as error:
                    result["problem"] = str(error)
    if not results:
        raise ScenarioError(
            f"{option_name} needs a Harbor task, or a scenario whose Shell-v0 has one."
        )
    return [result | {"passed": not result["problem"]} for result in results]
