"""Converts the plan of one task, and its resolved images, to the `TaskSpec` that a guest runs."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from agentenv.images import host_programs
from agentenv.images.file_view import is_within, remove_nested_paths
from agentenv.images.sources import ImageSource
from agentenv.images.store import StoredImage
from agentenv.task_envs.compose import specs as compose_specs
from agentenv.task_envs.plan import TaskPlan
from agentenv_guest.tasks.spec import ContainerSpec, TaskSpec

_DEFAULT_ENV_VARS = {"PATH": compose_specs.DEFAULT_PATH, "LANG": "C.UTF-8"}


class ContainerDefaults(NamedTuple):
    """What the containers of all of an env's tasks have in common. Saves store the fields.

    Attributes:
        image_id: The image of the `image` option, if it is set.
        host_programs_image_id: The image of a task that names none, if the guests have it.
        mounts: Guest directories, by mount point in the container.
        hidden_directories: The result of `find_hidden_directories`.
        task_variables: Further values for the tasks' `${NAME}`, which no container gets by default.
    """

    image_id: str | None
    host_programs_image_id: str | None
    mounts: dict[str, str]
    env_vars: dict[str, str]
    hidden_directories: list[str]
    task_variables: dict[str, str] | None = None


def find_hidden_directories(private_paths: Iterable[str]) -> list[str]:
    """Return those of `private_paths` that mounting the host's programs would expose.

    The user's project and the tasks may be under /usr, as they are in many containers.
    """
    system_directories = host_programs.list_system_directories()
    return remove_nested_paths(
        path
        for path in private_paths
        if path not in system_directories
        and any(is_within(path, directory) for directory in system_directories)
    )


def _list_containers_with_own_image(task: TaskPlan, has_image_option: bool) -> list[TaskPlan]:
    containers = (task, *(task.separate_verifiers or {}).values())
    return [plan for plan in containers if plan.keeps_image or not has_image_option]


def list_image_sources(task: TaskPlan, has_image_option: bool) -> list[ImageSource]:
    """Return the images that must be pulled or built for `task` alone."""
    containers = _list_containers_with_own_image(task, has_image_option)
    sources = [plan.image for plan in containers if plan.image]
    for plan in (task, *(task.separate_verifiers or {}).values()):
        sources += plan.compose.list_sidecar_images() if plan.compose else ()
    return list(dict.fromkeys(sources))


def needs_host_programs(task: TaskPlan, has_image_option: bool) -> bool:
    return any(not plan.image for plan in _list_containers_with_own_image(task, has_image_option))


def _list_task_specs(task: TaskSpec) -> list[TaskSpec]:
    return [task, *task.details.get("separate_verifiers", {}).values()]


def _list_container_specs(task: TaskSpec) -> list[ContainerSpec]:
    containers: list[ContainerSpec] = []
    for spec in _list_task_specs(task):
        services = spec.details["compose"].services if "compose" in spec.details else {}
        containers += (spec.container, *(service.container for service in services.values()))
    return containers


def list_image_ids(task: TaskSpec) -> list[str]:
    return sorted({container.image for container in _list_container_specs(task)})


def uses_non_root_user(task: TaskSpec) -> bool:
    users = [container.user for container in _list_container_specs(task)]
    users += (spec.details.get("image_user", "") for spec in _list_task_specs(task))
    return any(user.partition(":")[0] not in ("", "0", "root") for user in users)


def translate_paths(
    mapping: Mapping[str, Any], translate_path: Callable[[Path], str]
) -> dict[str, Any]:
    return {
        key: translate_path(value) if isinstance(value, Path) else value
        for key, value in mapping.items()
    }


def build_task_spec(
    task: TaskPlan,
    defaults: ContainerDefaults,
    images: Mapping[ImageSource, StoredImage],
    translate_path: Callable[[Path], str],
) -> TaskSpec:
    """Return the spec of `task`.

    Args:
        task: The task's plan.
        defaults: The settings of the env.
        images: The image for each result of `list_image_sources`.
        translate_path: Returns the guest's path for a host directory of the task.
    """
    mounts, hidden_directories = dict(defaults.mounts), []
    if defaults.image_id and not task.keeps_image:
        image = StoredImage(defaults.image_id)
    elif task.image:
        image = images[task.image]
    else:
        assert defaults.host_programs_image_id is not None
        image = StoredImage(defaults.host_programs_image_id)
    if image.id == defaults.host_programs_image_id:
        hidden_directories = defaults.hidden_directories
        for directory in host_programs.list_system_directories():
            mounts[directory] = host_programs.GUEST_MOUNT_POINT + directory
    details = translate_paths(task.details, translate_path)
    image_config = image.config
    if task.compose:
        image_config = compose_specs.apply_service(task.compose.get_main(), image_config)
    container = ContainerSpec(
        image=image.id,
        mounts=mounts,
        hidden_directories=hidden_directories,
        env_vars=_DEFAULT_ENV_VARS
        | compose_specs.get_env_vars(image_config)
        | (task.env_vars or {})
        | defaults.env_vars,
        user=task.user or image_config.get("User", ""),
        working_directory=os.path.join(
            "/", image_config.get("WorkingDir", ""), task.working_directory or ""
        ),
        files=translate_path(task.files) if task.files else None,
        max_gpus=task.max_gpus,
        peer_addresses=task.compose and compose_specs.assign_addresses(task.compose),
    )
    if task.compose:
        details["compose"] = compose_specs.build_compose_spec(
            task.compose, container, image, images
        )
    if "folder" in details:  # A Harbor task.
        details["entrypoint"] = image_config.get("Entrypoint")
        details["image_user"] = image_config.get("User", "")
        details["separate_verifiers"] = {
            index: build_task_spec(verifier, defaults, images, translate_path)
            for index, verifier in (task.separate_verifiers or {}).items()
        }
    return TaskSpec(task.name, container, details)
