"""The functions that the host calls by name. Each takes the sandbox first, and must not block."""

import os
import pickle
import socket
from collections.abc import Callable
from typing import Any

from agentenv_guest.tasks.container.idle_detector import wait_until_idle
from agentenv_guest.tasks.container.process_setup import describe_entrypoint
from agentenv_guest.tasks.sandbox import networking
from agentenv_guest.tasks.sandbox.state import GuestSandbox


def start_entrypoint(sandbox: GuestSandbox) -> None:
    if sandbox.spec.entrypoint:
        spec = describe_entrypoint(sandbox.spec.entrypoint, sandbox.spec.image_user)
        sandbox.container.start_process(spec)
        wait_until_idle(sandbox.container)  # No other call can be waiting yet.


def apply_spec(sandbox: GuestSandbox, pickled_spec: bytes) -> None:
    sandbox.apply_spec(pickle.loads(pickled_spec))


def create_working_directory(sandbox: GuestSandbox) -> None:
    directory = sandbox.container.spec.working_directory
    sandbox.container.call_as_root(os.makedirs, directory, 0o755, True)


def measure_disk_usage(sandbox: GuestSandbox) -> int:
    sizes = [container.disk_limit.measure_used_bytes() for container in sandbox.list_containers()]
    return sizes[0] if sandbox.runtime.is_microvm else sum(sizes)  # A quota covers all of them.


def advance_services(sandbox: GuestSandbox) -> bool | list[str]:
    """Return whether all services are ready, or the name and the error of one that has failed."""
    from agentenv_guest.tasks.compose.service import ServiceError

    assert sandbox.services is not None
    try:
        return sandbox.services.advance_start()
    except ServiceError as error:
        return [error.service_name, str(error)]


def read_service_log(sandbox: GuestSandbox, name: str) -> str:
    assert sandbox.services is not None
    return sandbox.services.services[name].read_log()


def stop_service(sandbox: GuestSandbox, name: str) -> None:
    assert sandbox.services is not None
    sandbox.services.services[name].stop()


CALLS: dict[str, Callable[..., Any]] = {
    "start_entrypoint": start_entrypoint,
    "apply_spec": apply_spec,
    "create_working_directory": create_working_directory,
    "configure_resolver": lambda sandbox: networking.open_network(sandbox, True),
    "measure_disk_usage": measure_disk_usage,
    "advance_services": advance_services,
    "read_service_log": read_service_log,
    "stop_service": stop_service,
}
# Each returns a connected socket, which the host then reads and writes.
STREAMS: dict[str, Callable[..., socket.socket]] = {"connect_port": networking.connect_port}
