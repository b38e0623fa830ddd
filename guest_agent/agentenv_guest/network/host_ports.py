"""Forwards the allowed ports of the host's loopback interface from the same ports in the guest.

The forwarder enforces nothing: the host's proxy checks each connection against the policy. A
connection starts with `ROLE_TCP` and a `HOST:PORT` line, and continues as a service's does.
"""

import contextlib
import socket
from collections.abc import Mapping
from functools import partial

from agentenv_guest.network import services
from agentenv_guest.network.connections import (
    ConnectionPool,
    HostConnector,
    reset_on_close,
    start_thread,
)
from agentenv_guest.system import fork_server

HOST_PORTS_VAR = "AGENTENV_HOST_PORTS"  # A list such as `127.0.0.1:9000 localhost:9001`.
ROLE_TCP = b"l"


def _forward_connection(connect_to_host: HostConnector, target: str, local: socket.socket) -> None:
    with connect_to_host() as proxy:
        proxy.sendall(b"%b%b\n" % (ROLE_TCP, target.encode()))
        if proxy.recv(1) == services.HANDSHAKE:
            services.copy_bidirectionally(local, proxy)
        else:  # The client has already connected, so a reset is the closest thing to a refusal.
            reset_on_close(local)


def start_forwarder(connect_to_host: HostConnector, env_vars: Mapping[str, str]) -> int:
    """Bind each port that `HOST_PORTS_VAR` lists, fork the forwarder, and return its pid."""
    targets: dict[tuple[str, int], str] = {}
    for target in env_vars[HOST_PORTS_VAR].split():
        host, _, port = target.rpartition(":")
        targets["127.0.0.1" if host == "localhost" else host, int(port)] = target
    with contextlib.ExitStack() as exit_stack:
        listeners = {}
        for address, target in targets.items():
            family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
            listeners[target] = exit_stack.enter_context(
                socket.create_server(address, family=family)
            )

        def run_forwarder() -> None:
            pool = ConnectionPool(services.MAX_CONNECTIONS)
            handlers = {
                listener: partial(_forward_connection, connect_to_host, target)
                for target, listener in listeners.items()
            }
            threads = [
                start_thread(partial(pool.serve, handler, listener))
                for listener, handler in handlers.items()
            ]
            for thread in threads:
                thread.join()

        return fork_server.fork_child(run_forwarder)
