"""Applies the images' defaults to a project's services, and returns what a guest runs."""

import os
from collections.abc import Mapping
from typing import Any

from agentenv.images.sources import ImageSource
from agentenv.images.store import StoredImage
from agentenv.task_envs.compose.project import ComposeProject, ComposeService
from agentenv_guest.tasks.compose.spec import (
    COMPLETION_TIMEOUT,
    MAX_CONTROL_SECONDS,
    SUBNET_PREFIX,
    ComposeSpec,
    HealthProbe,
    ServiceSpec,
    list_jobs,
)
from agentenv_guest.tasks.container.idle_detector import MAX_WAIT_SECONDS
from agentenv_guest.tasks.spec import ContainerSpec

# Harbor's command for `main`. Without an entrypoint it need not run, as init keeps a container up.
IDLE_COMMAND = ["sh", "-c", "sleep infinity"]
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_FIRST_HOST_NUMBER = 2  # The router has 1.


def build_health_probe(
    service: ComposeService, image_config: Mapping[str, Any]
) -> HealthProbe | None:
    """As in Docker, each key that is unset or 0 has the image's value, or else the default."""
    check, image_check = service.health_check, image_config.get("Healthcheck", {})

    def get_seconds(key: str, image_key: str, default: float) -> float:
        return float(check.get(key) or image_check.get(image_key, 0) / 1e9 or default)

    kind, *argv = check.get("test") or image_check.get("Test") or ["NONE"]
    if kind == "NONE" or check.get("disable"):
        return None
    return HealthProbe(
        argv=["/bin/sh", "-c", *argv] if kind == "CMD-SHELL" else argv,
        interval=get_seconds("interval", "Interval", 30),
        timeout=get_seconds("timeout", "Timeout", 30),
        start_period=get_seconds("start_period", "StartPeriod", 0),
        retries=check.get("retries") or image_check.get("Retries") or 3,
    )


def get_max_start_seconds(project: ComposeProject) -> float:
    """Return how long a guest may wait for the services. An image's HEALTHCHECK is estimated."""
    jobs = list_jobs(service.dependencies for service in project.services.values())
    default_config = {"Healthcheck": {"Test": ["CMD", "unknown"]}}
    probes = (build_health_probe(service, default_config) for service in project.services.values())
    probe_seconds = sum(probe.get_max_seconds() if probe else MAX_WAIT_SECONDS for probe in probes)
    return probe_seconds + COMPLETION_TIMEOUT * len(jobs) + MAX_CONTROL_SECONDS


def get_env_vars(image_config: Mapping[str, Any]) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in image_config.get("Env", ()))


def apply_service(service: ComposeService, image_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `image_config` with the values that `service` overrides."""
    env_vars = get_env_vars(image_config) | service.env_vars
    overrides = {
        "Env": [f"{name}={value}" for name, value in env_vars.items() if value is not None],
        "User": service.user,
        "WorkingDir": service.working_directory,
        "Entrypoint": service.entrypoint,
        # An entrypoint also discards the image's CMD.
        "Cmd": service.command if service.entrypoint is None else service.command or [],
    }
    return {**image_config, **{key: item for key, item in overrides.items() if item is not None}}


def _build_sidecar_container(
    name: str, image_id: str, config: Mapping[str, Any], addresses: dict[str, str]
) -> ContainerSpec:
    return ContainerSpec(
        image=image_id,
        mounts={},
        hidden_directories=[],
        env_vars={"PATH": DEFAULT_PATH, "HOSTNAME": name} | get_env_vars(config),
        user=config.get("User", ""),
        working_directory=os.path.join("/", config.get("WorkingDir", "")),
        files=None,
        hostname=name,
        peer_addresses=addresses,
        max_gpus=0,
    )


def assign_addresses(project: ComposeProject) -> dict[str, str]:
    """Return the `peer_addresses` of every container. A lone service's is on the loopback."""
    if len(project.services) == 1:
        return {project.main_service: "127.0.0.1"}
    numbered_names = enumerate(project.services, _FIRST_HOST_NUMBER)
    return {name: f"{SUBNET_PREFIX}{number}" for number, name in numbered_names}


def build_compose_spec(
    project: ComposeProject,
    main_container: ContainerSpec,
    main_image: StoredImage,
    images: Mapping[ImageSource, StoredImage],
) -> ComposeSpec:
    """Return the spec of `project`.

    Args:
        project: The services.
        main_container: The main container, whose `peer_addresses` are from `assign_addresses`.
        main_image: Its image.
        images: The image for each result of `project.list_sidecar_images`.
    """
    addresses, services = assign_addresses(project), {}
    jobs = list_jobs(service.dependencies for service in project.services.values())
    for name, service in project.services.items():
        if name == project.main_service:
            config = apply_service(service, main_image.config)
            container = main_container._replace(user=config.get("User", ""))
        else:
            assert service.image_source is not None
            config = apply_service(service, (image := images[service.image_source]).config)
            container = _build_sidecar_container(name, image.id, config, addresses)
        argv = [*config.get("Entrypoint", ()), *config.get("Cmd", ())]
        services[name] = ServiceSpec(
            container=container,
            argv=[] if name == project.main_service and argv == IDLE_COMMAND else argv,
            dependencies=service.dependencies,
            health_probe=None if name in jobs else build_health_probe(service, config),
            volume_mounts=service.volume_mounts,
        )
    return ComposeSpec(project.main_service, services)
