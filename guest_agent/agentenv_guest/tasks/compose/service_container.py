"""A container that runs beside the main one, whose namespaces the guest server stays in."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from agentenv_guest.system import linux
from agentenv_guest.tasks.container import volume
from agentenv_guest.tasks.container.children import ContainerProcess
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.writable_layer import NO_FILES, ContainerFiles, KeptFiles
from agentenv_guest.tasks.spec import ContainerSpec


class ServiceContainer(Container):
    def __init__(self, main: Container, spec: ContainerSpec, main_files: ContainerFiles) -> None:
        """Add a container to `main`, which was created with `main_files`."""
        index = len(main.service_containers)
        files: ContainerFiles = NO_FILES if main_files else None
        name = main.directory_name and volume.format_service_directory(main.directory_name, index)
        if name and isinstance(main_files, KeptFiles):
            files = KeptFiles(name, [], main_files.disk_usage)
        self._namespace_fds: list[int] = []
        with main.runtime.preserve_namespaces():
            super().__init__(main.runtime, spec, main.env_spec, files, name)
            main.exit_stack.callback(self.close)
            self._namespace_fds = [
                self.own_fd(os.open(f"/proc/self/ns/{namespace}", os.O_RDONLY))
                for namespace in ("net", "ipc", "uts")
            ]
        main.disk_limit.share_limit(self.disk_limit)

    @contextlib.contextmanager
    def enter_namespaces(self) -> Iterator[None]:
        """Run the block in this container's network, IPC and UTS namespaces."""
        with self.runtime.preserve_namespaces():
            for namespace_fd in self._namespace_fds:
                linux.setns(namespace_fd, 0)
            yield

    def _fork_child(
        self, target: Callable[[], Any], in_pid_namespace: bool
    ) -> tuple[ContainerProcess, Any]:
        with self.enter_namespaces():
            return super()._fork_child(target, in_pid_namespace)
