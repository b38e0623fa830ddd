"""The host's table of a shell's Harbor tasks, from which guests get one task at a time."""

import logging
import os
import pickle
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from xxhash import xxh3_64_intdigest

from agentenv.images.sources import ImageSource
from agentenv.images.store import StoredImage
from agentenv.scenario.files import make_file_error
from agentenv.task_envs import container_specs, gpu_requests, harbor_tasks, plan, task_files
from agentenv.task_envs.container_specs import ContainerDefaults
from agentenv.task_envs.harbor_tasks import HarborTask
from agentenv_guest.tasks.catalog_client import TASK_DIRECTORY

logger = logging.getLogger("agentenv")


class ResolvedTask(NamedTuple):
    """A task whose images exist. It never changes, so that a replay gets the same task.

    Attributes:
        pickled_spec: The `TaskSpec`. The host never loads it, because it may come from a save.
        file_paths: The result of `task_files.locate_files`.
        step_timeout: The step timeout that the task's own timeouts require, or 0.
    """

    pickled_spec: bytes
    image_ids: list[str]
    file_paths: dict[str, str]
    needs_multiple_users: bool
    step_timeout: float


@dataclass(eq=False)
class TaskCatalog:
    """The tasks of one env group and its forks. Saves store the fields, except `expected_order`.

    The trainer's thread and the manager's thread only add entries, so no lock is needed.

    Attributes:
        task_names: The initial set, from which seeds select.
        directories: The directory of each Harbor task, including those given by path.
        set_directories: The directories of tasks in `config.task`.
        resource_limits: The most that a task may request, by the name of the option.
        command_timeout: The env's timeout for a command, or None if `step_timeout` is set and
            must not be extended for a task.
        unavailable_tasks: The reason why each selected task could not be read or built.
        expected_order: The order in which resets will name tasks, if the caller knows it.
        gpu_models: The model name of each GPU that the `gpus` option allows.
    """

    task_names: list[str]
    directories: dict[str, str]
    set_directories: list[str]
    defaults: ContainerDefaults
    resource_limits: dict[str, int]
    command_timeout: float | None
    resolved_tasks: dict[str, ResolvedTask] = field(default_factory=dict)
    unavailable_tasks: dict[str, str] = field(default_factory=dict)
    expected_order: list[str] = field(default_factory=list)
    gpu_models: list[str] = field(default_factory=list)
    gpus_per_guest: int = 1

    def to_record(self) -> dict[str, Any]:
        return {
            "task_names": self.task_names,
            "directories": self.directories.copy(),
            "set_directories": self.set_directories,
            "defaults": self.defaults._asdict(),
            "resource_limits": self.resource_limits,
            "command_timeout": self.command_timeout,
            "resolved_tasks": {
                name: task._asdict() for name, task in self.resolved_tasks.copy().items()
            },
            "unavailable_tasks": self.unavailable_tasks.copy(),
            "gpu_models": self.gpu_models,
            "gpus_per_guest": self.gpus_per_guest,
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        tasks = {name: ResolvedTask(**task) for name, task in record["resolved_tasks"].items()}
        defaults = ContainerDefaults(**record["defaults"])
        return replace(cls(**record), defaults=defaults, resolved_tasks=tasks)

    def list_image_ids(self) -> list[str]:
        """Return the images of the tasks that have been started."""
        tasks = self.resolved_tasks.copy().values()
        return sorted({image_id for task in tasks for image_id in task.image_ids})

    def read_task(self, name: str, directory: str) -> HarborTask:
        """Load the task in `directory`, which may be the target of a symlink called `name`.

        Raises:
            ScenarioError: The task is invalid, or needs something that the guests do not have.
        """
        variables = self.defaults.env_vars | (self.defaults.task_variables or {})
        task = harbor_tasks.read_task(Path(directory), variables)._replace(name=name)
        plan.check_resources(task, self.resource_limits)
        gpu_requests.check_gpu_request(task, self.gpu_models, self.gpus_per_guest)
        if not self.defaults.host_programs_image_id and container_specs.needs_host_programs(
            plan.plan_harbor_task(task), bool(self.defaults.image_id)
        ):
            raise make_file_error(
                task.directory,
                "the task has no image, and the guests were started without the host's programs. "
                "Give it an image, or list it in config.task.",
            )
        return task

    def add_task(self, path: str | os.PathLike[str]) -> str:
        """Let resets select the task at `path`, without changing what seeds select.

        Returns:
            The task's name.

        Raises:
            ScenarioError: `read_task` fails, or another task has the same name.
        """
        if not (path := Path(os.path.expanduser(path))).joinpath("task.toml").is_file():
            raise make_file_error(path, "there is no task.toml in this directory.")
        name, directory = harbor_tasks.get_task_name(path), os.path.realpath(path)
        if name in self.directories:
            if self.directories[name] != directory:
                raise harbor_tasks.make_duplicate_error(name, self.directories[name], directory)
        elif name in self.task_names:
            raise harbor_tasks.make_duplicate_error(name, "the shell without a task", directory)
        else:
            task_files.locate_files(self.read_task(name, directory), self.set_directories)
            self.directories[name] = directory
        return name

    def list_image_sources(self, task: HarborTask) -> list[ImageSource]:
        has_image_option = bool(self.defaults.image_id)
        return container_specs.list_image_sources(plan.plan_harbor_task(task), has_image_option)

    def resolve_task(
        self, task: HarborTask, images: Mapping[ImageSource, StoredImage]
    ) -> ResolvedTask:
        """Return what a guest needs to run `task`. `images` is for `list_image_sources`."""
        hidden_directories = container_specs.find_hidden_directories(
            [*self.defaults.hidden_directories, str(task.directory)]
        )
        task_plan = plan.plan_harbor_task(task)
        spec = container_specs.build_task_spec(
            task_plan,
            self.defaults._replace(hidden_directories=hidden_directories),
            images,
            lambda path: str(TASK_DIRECTORY / path.relative_to(task.directory)),
        )
        return ResolvedTask(
            pickle.dumps(spec),
            container_specs.list_image_ids(spec),
            task_files.locate_files(task, self.set_directories),
            task_plan.needs_multiple_users or container_specs.uses_non_root_user(spec),
            plan.get_step_timeout(task, self.command_timeout) if self.command_timeout else 0.0,
        )

    def mark_unavailable(self, name: str, reason: str) -> None:
        if name not in self.unavailable_tasks:
            self.unavailable_tasks[name] = reason
            logger.error("task %r is set aside: %s", name, reason)

    def iter_candidates(self, seed: int, excluded_names: Collection[str]) -> Iterator[str]:
        """Yield each task that is not excluded, in the order in which `seed` prefers them.

        The order does not depend on which tasks are known to be unavailable, and so not on timing.
        Substitutes are drawn uniformly, so no task inherits all episodes of an unavailable one.
        """
        names = self.task_names
        if excluded_names:
            names = [name for name in names if name not in excluded_names]
        seen_indices: set[int] = set()
        while len(seen_indices) < len(names):
            if (index := seed % len(names)) not in seen_indices:
                seen_indices.add(index)
                yield names[index]
            seed = xxh3_64_intdigest(b"substitute %x" % seed)
