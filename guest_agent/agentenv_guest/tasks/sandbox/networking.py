"""Opens a running sandbox's network, and connects the host to its ports."""

import contextlib
import errno
import os
import socket

from agentenv_guest.tasks.sandbox.state import GuestSandbox

_LOOPBACK_ADDRESSES = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}
# Loopback refuses at once. A longer wait means a full backlog, which must not block the guest.
_REFUSAL_TIMEOUT = 0.01


def open_network(sandbox: GuestSandbox, configures_resolver: bool = False) -> None:
    """Apply the spec's network to every container. A forwarder that has started keeps running."""
    if (allowed_hosts := sandbox.spec.env_spec.allowed_hosts) is not None:
        for container in sandbox.list_containers():
            with container.enter_namespaces():
                container.network.allow_hosts(
                    allowed_hosts, configures_resolver or not container.network.is_open
                )


def connect_port(sandbox: GuestSandbox, service_name: str | None, port: int) -> socket.socket:
    with sandbox.get_container(service_name).enter_namespaces():
        for family, address in _LOOPBACK_ADDRESSES.items():
            with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
                connection = on_failure.enter_context(socket.socket(family))
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.settimeout(_REFUSAL_TIMEOUT)
                with contextlib.suppress(TimeoutError):  # The kernel continues the handshake.
                    connection.connect((address, port))
                on_failure.pop_all()
                return connection
    message = f"{os.strerror(errno.ECONNREFUSED)}: nothing listens on the sandbox's port {port}"
    raise ConnectionRefusedError(errno.ECONNREFUSED, message)
