"""Forwards the TCP connections of a team's services between the guest and the host's broker.

The forwarder enforces nothing: the broker knows which agent may provide or use each service. vsock
does not support half-close, so both ends send length-prefixed chunks, and an empty chunk means end
of file.
"""

import contextlib
import socket
import struct
import time
from collections.abc import Mapping
from functools import partial

from agentenv_guest.network.connections import (
    CHUNK_BYTES,
    ConnectionPool,
    HostConnector,
    disable_nagle,
    start_thread,
)
from agentenv_guest.system import fork_server

# Environment variables, each with a list such as `vault:8000 db:5432`.
USED_SERVICES_VAR = "AGENTENV_SERVICES"
OFFERED_SERVICES_VAR = "AGENTENV_OFFERED_SERVICES"
# A connection starts with one of these bytes, and then a line with the service name.
ROLE_SERVICE_CLIENT, ROLE_SERVICE_PROVIDER = b"c", b"o"
# The broker sends it to an idle provider, which echoes it, and then to the client.
HANDSHAKE = b"!"
MAX_CONNECTIONS = 32
CHUNK_HEADER = struct.Struct("<I")
_RECONNECT_INTERVAL = 0.1


def parse_service_ports(env_vars: Mapping[str, str], var_name: str) -> dict[str, int]:
    """Return the port of each service that the environment variable `var_name` lists."""
    pairs = (entry.split(":") for entry in env_vars.get(var_name, "").split())
    return {service: int(port) for service, port in pairs}


def _assign_addresses(env_vars: Mapping[str, str]) -> dict[str, str]:
    """Give each used service its own loopback address, so that two can have the same port."""
    names = parse_service_ports(env_vars, USED_SERVICES_VAR)
    return {name: f"127.0.1.{number}" for number, name in enumerate(names, 1)}


def format_hosts_entries(env_vars: Mapping[str, str]) -> str:
    return "".join(f"{address} {name}\n" for name, address in _assign_addresses(env_vars).items())


def _send_chunks(local: socket.socket, broker: socket.socket) -> None:
    try:
        while data := local.recv(CHUNK_BYTES):
            broker.sendall(CHUNK_HEADER.pack(len(data)) + data)
        broker.sendall(CHUNK_HEADER.pack(0))
    except OSError:
        with contextlib.suppress(OSError):
            broker.shutdown(socket.SHUT_RDWR)


def copy_bidirectionally(local: socket.socket, broker: socket.socket) -> None:
    disable_nagle(local)
    sender_thread = start_thread(partial(_send_chunks, local, broker))
    shutdown_mode = socket.SHUT_RDWR
    with contextlib.suppress(OSError, struct.error), broker.makefile("rb") as reader:
        while size := CHUNK_HEADER.unpack(reader.read(CHUNK_HEADER.size))[0]:
            local.sendall(reader.read(min(size, CHUNK_BYTES)))
        shutdown_mode = socket.SHUT_WR
    with contextlib.suppress(OSError):
        local.shutdown(shutdown_mode)
    sender_thread.join()


class _ServiceForwarder:
    def __init__(self, connect_to_host: HostConnector) -> None:
        self._connect_to_host = connect_to_host
        self._pool = ConnectionPool(MAX_CONNECTIONS)

    def _forward_client(self, name: str, local: socket.socket) -> None:
        with self._connect_to_host() as broker:
            broker.sendall(b"%b%b\n" % (ROLE_SERVICE_CLIENT, name.encode()))
            if broker.recv(1) == HANDSHAKE:
                copy_bidirectionally(local, broker)

    def serve_clients(self, name: str, listener: socket.socket) -> None:
        self._pool.serve(partial(self._forward_client, name), listener)

    def _forward_to_service(self, port: int, broker: socket.socket) -> None:
        broker.sendall(HANDSHAKE)
        with socket.create_connection(("127.0.0.1", port)) as local:
            copy_bidirectionally(local, broker)

    def offer_service(self, name: str, port: int) -> None:
        """Keep one idle connection open to the broker, which cannot connect to a guest."""
        while True:
            with contextlib.suppress(OSError), self._connect_to_host() as broker:
                broker.sendall(b"%b%b\n" % (ROLE_SERVICE_PROVIDER, name.encode()))
                if broker.recv(1) == HANDSHAKE:
                    self._pool.submit(partial(self._forward_to_service, port), broker.dup())
                    continue
            time.sleep(_RECONNECT_INTERVAL)


def has_services(env_vars: Mapping[str, str]) -> bool:
    return USED_SERVICES_VAR in env_vars or OFFERED_SERVICES_VAR in env_vars


def start_forwarder(connect_to_host: HostConnector, env_vars: Mapping[str, str]) -> int:
    """Bind the address of each used service, fork the forwarder, and return its pid."""
    used_ports = parse_service_ports(env_vars, USED_SERVICES_VAR)
    with contextlib.ExitStack() as exit_stack:
        listeners = {
            name: exit_stack.enter_context(socket.create_server((address, used_ports[name])))
            for name, address in _assign_addresses(env_vars).items()
        }

        def run_forwarder() -> None:
            forwarder = _ServiceForwarder(connect_to_host)
            offered_ports = parse_service_ports(env_vars, OFFERED_SERVICES_VAR)
            provider_loops = [
                partial(forwarder.offer_service, name, port) for name, port in offered_ports.items()
            ]
            client_loops = [
                partial(forwarder.serve_clients, name, listener)
                for name, listener in listeners.items()
            ]
            threads = [start_thread(loop) for loop in provider_loops + client_loops]
            for thread in threads:
                thread.join()

        return fork_server.fork_child(run_forwarder)
