"""A sandbox's container, and the state that snapshots and restarts carry over."""

import signal
from typing import TYPE_CHECKING, Any

from agentenv_guest.system import linux
from agentenv_guest.system.overlay_archive import CheckpointError
from agentenv_guest.tasks.base import CaptureFiles
from agentenv_guest.tasks.compose import create_services
from agentenv_guest.tasks.container import archive_stream
from agentenv_guest.tasks.container.children import ContainerProcess
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.git_indexes import refresh_git_indexes
from agentenv_guest.tasks.container.runtime import ContainerRuntime
from agentenv_guest.tasks.container.usage import has_ipc_objects
from agentenv_guest.tasks.container.writable_layer import NO_FILES, ContainerFiles
from agentenv_guest.tasks.sandbox import process_tree
from agentenv_guest.tasks.sandbox.spec import SandboxSpec

if TYPE_CHECKING:
    from agentenv_guest.tasks.compose.group import ServiceGroup


class GuestSandbox:
    """Implements `StatefulEnv`. Its state is only its files.

    Attributes:
        processes: The children that jobs have started, and not yet reaped.
        helpers: Those of `processes` that run file operations, outside the PID namespace.
    """

    container: Container
    services: ServiceGroup | None = None  # None without a Compose file.

    def __init__(self, runtime: ContainerRuntime, spec: SandboxSpec) -> None:
        self.runtime, self.spec = runtime, spec
        self.processes: set[ContainerProcess] = set()
        self.helpers: set[ContainerProcess] = set()
        self._has_container = False
        self._stopped_pids: list[tuple[Container, list[str]]] | None = None

    def create_container(self, files: ContainerFiles) -> None:
        """Replace the container with one that has `files`, or else the image's."""
        if self._has_container:
            self.container.close()
        spec = self.spec
        self.container = Container(self.runtime, spec.task.container, spec.env_spec, files)
        self._has_container = True
        self.services = create_services(self.container, spec.task, files)
        if self.services and files is None:
            self.services.mount_volumes()

    def apply_spec(self, spec: SandboxSpec) -> None:
        """Give a copy of a running guest its own defaults for new processes."""
        self.spec = spec
        self.container.replace_spec(spec.task.container, spec.env_spec)

    def get_container(self, service_name: str | None) -> Container:
        """Return the container in which a job runs."""
        if service_name is None or self.services is None:
            return self.container
        return self.services.services[service_name].container

    def list_containers(self) -> list[Container]:
        return [self.container, *self.container.service_containers.values()]

    def list_process_names(self) -> list[str]:
        """Describe what a copy of the files would lack."""
        names = [
            f"{name} (pid {pid})"
            for usage in (container.usage for container in self.list_containers())
            for pid, name in usage.list_live_processes(usage.list_running_pids())
        ]
        return [*names, "System V IPC objects"] if has_ipc_objects() else names

    def stop_programs(self) -> None:
        """Stop every process that can write files, until `continue_programs`. Idempotent."""
        if self._stopped_pids is None:
            for helper in self.helpers:
                helper.send_signal(signal.SIGSTOP)
            self._stopped_pids = [
                (container, process_tree.stop_processes(container.usage))
                for container in self.list_containers()
            ]

    def continue_programs(self) -> None:
        if self._stopped_pids is not None:
            for container, pids in self._stopped_pids:
                container.usage.send_signal(reversed(pids), signal.SIGCONT)
            for helper in self.helpers:
                helper.send_signal(signal.SIGCONT)
            self._stopped_pids = None

    def sync_files(self) -> None:
        """Make finished work survive the guest. A microVM's page cache is lost with it."""
        if self.runtime.is_microvm and self.runtime.volume:
            linux.sync_filesystem(self.container.root.directory_fd)

    def has_cheap_state(self) -> bool:
        return False

    def has_background_processes(self) -> bool:
        containers = self.list_containers()
        return bool(self.processes) or any(item.usage.list_running_pids() for item in containers)

    def has_running_services(self) -> bool:
        return False  # Only a replay would need to know.

    def check_restorable(self) -> None:
        """Raise CheckpointError if moving to a new container would end a process."""
        if self.processes or self.list_process_names():
            raise CheckpointError("running processes")

    def get_state(self, capture_files: CaptureFiles, include_processes: bool = True) -> Any:
        return capture_files(self.container)

    def set_state(self, state: ContainerFiles) -> None:
        """Continue with the files of `state`, or with the spooled archive if it is None."""
        self.create_container(state or NO_FILES)
        if state:
            refresh_git_indexes(self.container, self.container.list_stale_git_indexes(state))
        else:
            archive_stream.apply_archive(self.container, self.runtime.archive_spool.take_chunks())
        if self.services:
            self.services.mount_volumes()
