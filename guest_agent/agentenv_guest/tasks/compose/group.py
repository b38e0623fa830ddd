"""Creates the containers of a Compose project, and starts its services in dependency order."""

import fcntl
import os
import time

from agentenv_guest.tasks.compose import named_volumes, network
from agentenv_guest.tasks.compose.service import Service, ServiceError
from agentenv_guest.tasks.compose.service_container import ServiceContainer
from agentenv_guest.tasks.compose.spec import HEALTHY, MAX_CONTROL_SECONDS, ComposeSpec, list_jobs
from agentenv_guest.tasks.container.capture import wait_readable
from agentenv_guest.tasks.container.children import RESULT_FD
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.writable_layer import ContainerFiles


def _reserve_result_fd() -> None:
    """Keep the services' many descriptors from taking the number that each child replaces."""
    with open(os.devnull, "rb") as null_file:
        if (fd := fcntl.fcntl(null_file, fcntl.F_DUPFD_CLOEXEC, RESULT_FD)) != RESULT_FD:
            os.close(fd)  # It is already reserved.


class ServiceGroup:
    """The services of one project. Their containers close with the main one.

    Attributes:
        services: By name, including the main service.
    """

    def __init__(self, main: Container, spec: ComposeSpec, files: ContainerFiles = None) -> None:
        """Create the other containers and the network. `main` was created with `files`."""
        self._main, self._spec, self._is_new = main, spec, files is None
        _reserve_result_fd()
        others = {}
        for name, service in spec.services.items():
            if name != spec.main_name:
                container = ServiceContainer(main, service.container, files)
                main.service_containers[name] = others[name] = container
        if others:
            main.can_freeze = False  # A copy needs the files of all containers.
            network.connect_containers(main, others)
        jobs = list_jobs(service.dependencies for service in spec.services.values())
        self.services = {
            name: Service(name, spec.services[name], container, name in jobs)
            for name, container in {spec.main_name: main, **others}.items()
        }
        for name in () if self._is_new else jobs:  # Their results are in the earlier files.
            self.services[name].skip()

    def mount_volumes(self) -> None:
        """Call this once the containers have their files, and before a process can write any."""
        users = [
            (service.container, mount)
            for service in self.services.values()
            for mount in service.spec.volume_mounts
        ]
        named_volumes.mount_volumes(users, self._is_new)

    def advance_start(self) -> bool:
        """Start what can start now, without waiting. Return whether all services are ready.

        A service is ready once it is healthy, has completed, or is idle without a health check.

        Raises:
            ServiceError: A service failed.
        """
        for service in map(self.services.__getitem__, self._spec.services):
            if not service.is_started and self._are_dependencies_met(service):
                if not (service.spec.argv or service.container is self._main):
                    raise ServiceError(service.name, "has no command, nor has its image")
                service.start()
            service.update()
        if is_ready := all(service.is_ready() for service in self.services.values()):
            # Otherwise a service would be killed for these files when the agent fills the disk.
            for service in self._list_sidecars():
                service.container.disk_limit.update_measurement()
        return is_ready

    def start(self) -> None:
        """Return once all services are ready, or raise ServiceError."""
        services = self.services.values()
        while not self.advance_start():
            pidfds = [pidfd for service in services for pidfd in service.list_pidfds()]
            deadline = min(service.get_deadline() for service in services)
            wait_readable(pidfds, self._main.captures, deadline)

    def _are_dependencies_met(self, service: Service) -> bool:
        for name, condition in service.spec.dependencies.items():
            dependency = self.services[name]
            if dependency.meets_condition(condition):
                continue
            if condition == HEALTHY and not dependency.spec.health_probe:
                raise dependency.create_error(f"has no health check, which `{service.name}` needs")
            return False
        return True

    def _list_sidecars(self) -> list[Service]:
        return [
            service for service in self.services.values() if service.container is not self._main
        ]

    def list_failed_services(self) -> list[Service]:
        """Return the services, except the main one, whose command has exited with an error."""
        return [service for service in self._list_sidecars() if service.poll_exit_code()]

    def monitor(self, names: list[str], seconds: float) -> None:
        """Raise ServiceError if one of the services `names` fails within `seconds`, or a limit."""
        deadline = time.monotonic() + min(seconds, MAX_CONTROL_SECONDS)
        services = [self.services[name] for name in names]
        while True:
            for service in services:
                service.update()
            pidfds = [pidfd for service in services for pidfd in service.list_pidfds()]
            if not pidfds or wait_readable(pidfds, self._main.captures, deadline) is None:
                return

    def close_sidecars(self) -> None:
        """Remove all services except the main one, with their processes and their files."""
        for service in self._list_sidecars():
            del self.services[service.name]
            self._main.service_containers.pop(service.name).close()
