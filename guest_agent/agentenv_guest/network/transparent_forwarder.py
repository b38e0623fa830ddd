"""Forwards a container's plain TCP connections and DNS queries to the host's proxy.

The forwarder enforces nothing. One thread serves every connection, because threads count toward the
guest's process limit. Each connection and query is a generator that yields the events it waits for.
"""

import contextlib
import select
import socket
from collections.abc import Callable, Generator
from typing import NoReturn

from agentenv_guest.network import dns, redirection
from agentenv_guest.network.connections import (
    CHUNK_BYTES,
    HostConnector,
    disable_nagle,
    reset_on_close,
)
from agentenv_guest.network.host_ports import ROLE_TCP
from agentenv_guest.network.services import CHUNK_HEADER, HANDSHAKE
from agentenv_guest.system import deferred_modules, linux

PORT = 13129
MAX_CONNECTIONS = 256
MAX_QUERIES = 32
_MAX_QUERY_BYTES = 512
_KEEPALIVE_SECONDS = 30  # A probe tells a client that has closed from one that has half-closed.
type _Operation = Generator[list[tuple[socket.socket, int]]]


def _send_until_done(sink: socket.socket, data: bytes) -> _Operation:
    remaining = memoryview(data)
    while remaining:
        try:
            remaining = remaining[sink.send(remaining) :]
        except BlockingIOError:
            yield [(sink, select.POLLOUT)]


def _receive_data(
    source: socket.socket, max_bytes: int
) -> Generator[list[tuple[socket.socket, int]], None, bytes]:
    while True:
        yield [(source, select.POLLIN)]  # Always yield, so that no connection starves the others.
        with contextlib.suppress(BlockingIOError):
            return source.recv(max_bytes)


def _copy_to_host(client: socket.socket, proxy: socket.socket) -> _Operation:
    while data := (yield from _receive_data(client, CHUNK_BYTES)):
        yield from _send_until_done(proxy, CHUNK_HEADER.pack(len(data)) + data)
    yield from _send_until_done(proxy, CHUNK_HEADER.pack(0))


def _copy_to_client(proxy: socket.socket, client: socket.socket) -> _Operation:
    buffer = b""
    while True:
        has_header = len(buffer) >= CHUNK_HEADER.size
        end = CHUNK_HEADER.size + (CHUNK_HEADER.unpack_from(buffer)[0] if has_header else 0)
        if len(buffer) < end:
            yield [(proxy, select.POLLIN), (client, select.POLLERR)]
            try:
                data = proxy.recv(2 * CHUNK_BYTES)
            except BlockingIOError:
                # After the client's end of file, nothing else would notice that it has gone.
                if client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    raise ConnectionResetError("the client reset the connection") from None
                continue
            if not data:
                raise ConnectionResetError("the host closed the connection before its last chunk")
            buffer += data
        elif end == CHUNK_HEADER.size:
            client.shutdown(socket.SHUT_WR)
            return
        else:
            yield from _send_until_done(client, buffer[CHUNK_HEADER.size : end])
            buffer = buffer[end:]


def _run_concurrently(*operations: _Operation) -> _Operation:
    """Resume all of `operations` whenever one can continue, until all have finished."""
    while waits := [wait for operation in operations for wait in next(operation, [])]:
        yield waits


class TransparentForwarder:
    """The sockets that receive the current network namespace's TCP connections and DNS queries.

    Args:
        connect_to_host: Opens a connection to the host's proxy.
        report: Called with each name that the host refuses, and with b"" for each connection.

    Raises:
        OSError: The kernel cannot redirect connections, or a port is in use.
    """

    def __init__(self, connect_to_host: HostConnector, report: Callable[[bytes], None]) -> None:
        self._connect_to_host, self._report = connect_to_host, report
        self._addresses = dns.AddressTable()
        with contextlib.ExitStack() as stack:
            self._listener = stack.enter_context(
                socket.create_server(("127.0.0.1", PORT), backlog=socket.SOMAXCONN)
            )
            self._resolver = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            # A DNS server of the task can then still bind the wildcard address.
            self._resolver.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._resolver.bind((dns.RESOLVER_ADDRESS, dns.PORT))
            if linux.is_initial_user_namespace():  # This is a microVM.
                deferred_modules.load_modules()
            redirection.redirect_connections(self._listener)
            stack.pop_all()
        self.sockets = (self._listener, self._resolver)

    def _ask_host(
        self, proxy: socket.socket, role: bytes, target: str
    ) -> Generator[list[tuple[socket.socket, int]], None, bytes]:
        """Send a request line, and return the first byte of the reply."""
        proxy.setblocking(False)
        yield from _send_until_done(proxy, b"%b%b\n" % (role, target.encode()))
        return (yield from _receive_data(proxy, 1))

    def _forward_connection(self) -> _Operation:
        with self._listener.accept()[0] as client:
            client.setblocking(False)
            disable_nagle(client)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
            address, port = client.getsockname()
            target = f"{self._addresses.get_host(address)}:{port}"
            with contextlib.suppress(OSError), self._connect_to_host() as proxy:
                if (yield from self._ask_host(proxy, ROLE_TCP, target)) == HANDSHAKE:
                    self._report(b"")
                    yield from _run_concurrently(
                        _copy_to_host(client, proxy), _copy_to_client(proxy, client)
                    )
                    return
            # With an orderly close, the client would take a truncated stream for a complete one.
            reset_on_close(client)

    def _answer_query(self) -> _Operation:
        datagram, client_address = self._resolver.recvfrom(_MAX_QUERY_BYTES)
        if (query := dns.Query.parse(datagram)) is None:
            return
        response_code: int = dns.ResponseCode.NO_ERROR
        address = None
        if not query.hostname:
            response_code = dns.ResponseCode.NAME_ERROR
        elif query.is_address_query:
            with self._connect_to_host() as proxy:
                reply = yield from self._ask_host(proxy, dns.ROLE_DNS, query.hostname)
            response_code = reply[0] if reply else dns.ResponseCode.SERVER_FAILURE
            if response_code == dns.ResponseCode.NO_ERROR:
                address = self._addresses.assign_address(query.hostname)
            elif response_code == dns.ResponseCode.REFUSED:
                self._report(query.hostname.encode())
                # A resolver would retry after REFUSED, and report a temporary failure.
                response_code = dns.ResponseCode.NAME_ERROR
        self._resolver.sendto(query.format_response(response_code, address), client_address)

    def serve(self) -> NoReturn:
        sources = [
            (self._listener, self._forward_connection, MAX_CONNECTIONS, set[_Operation]()),
            (self._resolver, self._answer_query, MAX_QUERIES, set[_Operation]()),
        ]
        for source in self.sockets:
            source.setblocking(False)
        poller = select.poll()
        waiters: dict[int, _Operation] = {}  # By file descriptor.
        waited_fds: dict[_Operation, list[int]] = {}

        def resume_operation(operation: _Operation) -> None:
            for fd in waited_fds.pop(operation, []):
                poller.unregister(fd)
                del waiters[fd]
            events: dict[int, int] = {}
            with contextlib.suppress(OSError):
                for waited_socket, event in next(operation, []):
                    events[waited_socket.fileno()] = events.get(waited_socket.fileno(), 0) | event
            for fd, event_mask in events.items():
                poller.register(fd, event_mask)
                waiters[fd] = operation
            if events:
                waited_fds[operation] = list(events)
            else:
                for *_, operations in sources:
                    operations.discard(operation)

        while True:
            for source, _, limit, operations in sources:
                poller.register(source, select.POLLIN if len(operations) < limit else 0)
            ready_fds = [fd for fd, _ in poller.poll()]
            for operation in {waiters[fd] for fd in ready_fds if fd in waiters}:
                resume_operation(operation)
            for source, start_operation, _, operations in sources:
                if source.fileno() in ready_fds:
                    operations.add(operation := start_operation())
                    resume_operation(operation)
