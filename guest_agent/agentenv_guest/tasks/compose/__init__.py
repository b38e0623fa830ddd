"""Runs the services of a Compose project as containers beside the main one."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agentenv_guest.tasks.compose.group import ServiceGroup
    from agentenv_guest.tasks.container.container import Container
    from agentenv_guest.tasks.container.writable_layer import ContainerFiles
    from agentenv_guest.tasks.spec import TaskSpec


def create_services(
    container: Container, task: TaskSpec, files: ContainerFiles = None
) -> ServiceGroup | None:
    """Add the task's Compose services, if any, to `container`, which was created with `files`."""
    if "compose" not in task.details:
        return None
    # Imported here, because a guest without services does not need it.
    from agentenv_guest.tasks.compose.group import ServiceGroup

    return ServiceGroup(container, task.details["compose"], files)
