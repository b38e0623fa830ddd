"""Converts a `TaskEnvPlan` to a `TaskEnvSpec`, `GuestAssets` and, for a shell, a `TaskCatalog`.

A shell with several tasks leaves them to its catalog, which builds each image when it is needed.
Any other env, and every env on a cluster, has its tasks in the spec, and their images built first.
"""

import os
import pickle
from pathlib import Path
from typing import NamedTuple

from agentenv.backends.limits import GuestLimits
from agentenv.errors import ImageError
from agentenv.images import host_programs, sources
from agentenv.images.assets import GuestAssets
from agentenv.images.profiles import TASK_PROFILE
from agentenv.images.sources import ImageSource
from agentenv.images.store import StoredImage
from agentenv.scenario.model import Options
from agentenv.task_envs import container_specs
from agentenv.task_envs.catalog import TaskCatalog
from agentenv.task_envs.container_specs import ContainerDefaults
from agentenv.task_envs.plan import TaskEnvPlan
from agentenv_guest.tasks import RESERVED_PROCESSES
from agentenv_guest.tasks.spec import CURRENT_REVISION, ContainerLimits, TaskEnvSpec, TaskSpec


class BuiltTaskEnv(NamedTuple):
    pickled_spec: bytes
    assets: GuestAssets
    task_count: int
    catalog: TaskCatalog | None


class GuestMountTable:
    """Assigns a numbered mount point in the guest to each host directory that it needs."""

    def __init__(self, initial_directories: list[Path]) -> None:
        self.mount_points: dict[Path, str] = {}
        for directory in initial_directories:
            self.translate_path(directory)

    def list_mounts(self) -> tuple[tuple[str, str], ...]:
        """Return the value for `GuestAssets.mounts`."""
        return tuple((point, str(directory)) for directory, point in self.mount_points.items())

    def translate_path(self, host_path: Path) -> str:
        """Return the guest path of `host_path`, adding a mount if needed."""
        path = Path(os.path.realpath(host_path))
        for directory in (path, *path.parents):
            if directory in self.mount_points:
                return str(self.mount_points[directory] / path.relative_to(directory))
        return self.mount_points.setdefault(path, f"/agentenv/folders/{len(self.mount_points)}")


def _get_task_directories(plan: TaskEnvPlan) -> dict[str, str]:
    return {
        task.name: str(task.details["folder"]) for task in plan.tasks if "folder" in task.details
    }


def _build_defaults(
    plan: TaskEnvPlan, options: Options, mount_table: GuestMountTable
) -> ContainerDefaults:
    image_id = sources.resolve_image(options.image).id if options.image else None
    needs_host_programs = any(
        container_specs.needs_host_programs(task, bool(image_id)) for task in plan.tasks
    )
    mounts = container_specs.translate_paths(options.mounts, mount_table.translate_path)
    private_paths: list[str | Path] = [
        *(os.getcwd(), os.path.expanduser("~")),
        *(*mount_table.mount_points, *plan.directories),
        *(task.files for task in plan.tasks if task.files),
        *_get_task_directories(plan).values(),
    ]
    return ContainerDefaults(
        image_id,
        host_programs.get_minimal_image().id if needs_host_programs else None,
        mounts,
        options.env_vars,
        container_specs.find_hidden_directories(map(os.path.realpath, private_paths)),
        plan.task_variables,
    )


def _build_tasks(
    plan: TaskEnvPlan, defaults: ContainerDefaults, mount_table: GuestMountTable
) -> list[TaskSpec]:
    """Build the image of every task, and add a task for which that fails to `plan.set_aside`."""
    images: dict[ImageSource, StoredImage] = {}
    tasks: list[TaskSpec] = []
    for task in plan.tasks:
        try:
            for source in container_specs.list_image_sources(task, bool(defaults.image_id)):
                images[source] = images.get(source) or sources.resolve_image(source)
        except ImageError as error:
            if not tasks and task is plan.tasks[-1]:
                raise
            plan.set_task_aside(task.name, str(error))
            continue
        tasks.append(
            container_specs.build_task_spec(task, defaults, images, mount_table.translate_path)
        )
    return tasks


def _create_catalog(
    plan: TaskEnvPlan, defaults: ContainerDefaults, limits: ContainerLimits, options: Options
) -> TaskCatalog:
    resource_limits = {"memory_mb": limits.memory_mb, "disk_mb": limits.disk_mb}
    return TaskCatalog(
        task_names=[task.name for task in plan.tasks],
        directories=_get_task_directories(plan),
        set_directories=[os.path.realpath(directory) for directory in plan.directories],
        defaults=defaults,
        resource_limits={} if plan.overrides_resources else resource_limits,
        command_timeout=plan.settings["command_timeout"] if plan.has_default_step_timeout else None,
        gpu_models=plan.gpu_models,
        gpus_per_guest=options.gpus_per_sandbox,
    )


def create_env_spec(
    env_id: str, tasks: list[TaskSpec], options: Options, limits: GuestLimits
) -> TaskEnvSpec:
    """Return a spec that has no step limit and no settings."""
    agent_policy, grader_policy = options.get_network_policies()
    return TaskEnvSpec(
        env_id=env_id,
        tasks=tasks,
        limits=ContainerLimits(
            memory_mb=limits.memory_bytes >> 20,
            disk_mb=limits.disk_bytes >> 20,
            max_processes=limits.max_processes - RESERVED_PROCESSES,
        ),
        max_steps=None,
        allowed_hosts=agent_policy.list_hosts() if agent_policy else None,
        grader_allowed_hosts=grader_policy.list_hosts(),
        settings={},
        revision=CURRENT_REVISION,
    )


def build_spec(plan: TaskEnvPlan, options: Options, limits: GuestLimits) -> BuiltTaskEnv:
    """Build the images that the env's guests need in order to start.

    Raises:
        ImageError: `options.image` cannot be resolved, or the image of no task in the spec can.
    """
    has_catalog = plan.env_id == "Shell-v0" and options.cluster is None
    is_lazy = has_catalog and len(plan.tasks) > 1
    mount_table = GuestMountTable([] if is_lazy else plan.directories)
    settings = container_specs.translate_paths(plan.settings, mount_table.translate_path)
    defaults = _build_defaults(plan, options, mount_table)
    tasks = [] if is_lazy else _build_tasks(plan, defaults, mount_table)
    spec = create_env_spec(plan.env_id, tasks, options, limits)
    spec = spec._replace(max_steps=plan.max_steps, settings=settings)
    image_ids = {image_id for task in tasks for image_id in container_specs.list_image_ids(task)}
    image_ids.update(filter(None, (defaults.image_id, defaults.host_programs_image_id)))
    multi_user_tasks = [
        *(task.name for task in plan.tasks if task.needs_multiple_users),
        *(task.name for task in tasks if container_specs.uses_non_root_user(task)),
    ]
    assets = GuestAssets(
        mounts=mount_table.list_mounts(),
        image_ids=tuple(sorted(image_ids)),
        needs_host_programs=defaults.host_programs_image_id is not None,
        profile=TASK_PROFILE,
        multi_user_tasks=tuple(name for name in multi_user_tasks if name not in plan.set_aside),
    )
    catalog = _create_catalog(plan, defaults, spec.limits, options) if has_catalog else None
    return BuiltTaskEnv(pickle.dumps(spec), assets, len(tasks or plan.tasks), catalog)
