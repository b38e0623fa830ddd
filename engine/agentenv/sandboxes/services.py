"""The Compose services of a sandbox: their images, and the wait until they are ready."""

import os
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import anyio.to_thread

from agentenv.errors import ArgumentTypeError, ServiceError
from agentenv.images.sources import ImageSource
from agentenv.sandboxes.job import create_reply_error
from agentenv.sandboxes.machine import Machine
from agentenv.task_envs.compose.project import ComposeProject, load_compose
from agentenv.utils.task_groups import open_task_group
from agentenv.utils.text import escape_controls, indent_output

_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 0.005, 0.2
_POLL_INTERVAL_FRACTION = 0.1  # Of the time waited so far.
_MAX_MESSAGE_LENGTH = 8000


async def load_project(compose: Any) -> ComposeProject:
    """Return the project for a value of the `compose` option."""
    if isinstance(compose, ComposeProject):
        return compose
    if not isinstance(compose, str | os.PathLike):
        raise ArgumentTypeError(
            f"compose: expected a path or a result of load_compose, got {compose!r:.100}"
        )
    return await anyio.to_thread.run_sync(load_compose, compose)


async def resolve_images(
    project: ComposeProject, get_image_id: Callable[[ImageSource], Awaitable[str]]
) -> ComposeProject:
    """Return `project` with a store id as each image source, so that it can be stored."""
    services = dict(project.services)

    async def resolve_image(name: str, source: ImageSource) -> None:
        services[name] = services[name]._replace(image_source=await get_image_id(source))

    async with open_task_group(wait=True) as task_group:
        for name, service in project.services.items():
            if service.image_source:
                task_group.start_soon(resolve_image, name, service.image_source)
    return project._replace(services=services)


async def start_services(machine: Machine) -> None:
    """Return once all services are ready, or raise ServiceError.

    The host polls, because a guest that waited could not serve other calls meanwhile.
    """
    start_time = anyio.current_time()
    project = machine.options.compose
    assert project is not None
    while True:
        match await machine.call("advance_services"):
            case True:
                return
            case [str(name), str(message)] if name in project.services:
                summary, _, log = message[:_MAX_MESSAGE_LENGTH].partition("\n")
                raise ServiceError(escape_controls(summary) + indent_output(log), name)
            case False:
                interval = _POLL_INTERVAL_FRACTION * (anyio.current_time() - start_time)
                await anyio.sleep(min(max(interval, _MIN_POLL_INTERVAL), _MAX_POLL_INTERVAL))
            case _:
                raise create_reply_error("an invalid state of its services")
