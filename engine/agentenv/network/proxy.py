"""The proxy that enforces one guest's network policy.

A connection starts with a role byte, which selects an HTTP proxy policy, plain TCP, a DNS query,
the service broker or the task catalog. With a policy, it then carries one CONNECT tunnel or one
HTTP request. Task observations show the text of error responses, so that text must not change.
"""

import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus

import anyio
import h11
from anyio.abc import ByteStream, UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from agentenv.backends.egress import EgressListener
from agentenv.network.http_requests import ProxyRequest
from agentenv.network.routes import (
    RefusedHostError,
    Route,
    UnreachableHostError,
    connect_route,
    find_routes,
)
from agentenv.network.streams import (
    STREAM_ERRORS,
    TrafficMeter,
    copy_chunked_connection,
    copy_stream,
)
from agentenv.network.upstream_proxy import ProxyScheme, UpstreamProxy, UpstreamProxyError
from agentenv.scenario.policy import NetworkPolicy, canonicalize_host
from agentenv_guest.network import transparent_forwarder
from agentenv_guest.network.dns import ROLE_DNS, ResponseCode
from agentenv_guest.network.host_ports import ROLE_TCP
from agentenv_guest.network.proxy_forwarder import (
    MAX_CONNECTIONS,
    REFUSAL_REASON_PREFIX,
    ROLE_AGENT,
    ROLE_GRADER,
    ROLE_TASK_CATALOG,
    ProxyStatus,
    pack_status,
)
from agentenv_guest.network.services import HANDSHAKE, ROLE_SERVICE_CLIENT, ROLE_SERVICE_PROVIDER

logger = logging.getLogger("agentenv")
_POLICY_OPTION_NAMES = {ROLE_AGENT: "allowed_domains", ROLE_GRADER: "grader_allowed_domains"}
_REQUEST_HEAD_TIMEOUT = 30.0
_MAX_LOGGED_HOSTS = 100
_MAX_TARGET_BYTES = 320
# This covers the agent's and the grader's forwarders, a team's services, plain TCP and DNS.
_MAX_GUEST_CONNECTIONS = (
    4 * MAX_CONNECTIONS + transparent_forwarder.MAX_CONNECTIONS + transparent_forwarder.MAX_QUERIES
)
# Constant, because h11 would add `Connection: close` for an HTTP/1.0 client.
_TUNNEL_RESPONSE = b"HTTP/1.1 200 Connected\r\n\r\n"
ServiceHandler = Callable[[bytes, ByteStream, TrafficMeter], Awaitable[None]]


def _format_error_response(status: HTTPStatus, text: str, refused_host: str = "") -> bytes:
    body = f"{text}\n".encode()
    headers = [
        ("Content-Type", "text/plain"),
        ("Connection", "close"),
        ("Content-Length", str(len(body))),
    ]
    reason = REFUSAL_REASON_PREFIX + refused_host if refused_host else status.phrase
    head = h11.Response(status_code=status, reason=reason, headers=headers)
    return h11.Connection(h11.SERVER).send(head) + body


class _ProxyError(Exception):
    """A request failed or was refused. `response` is the reply to send to the guest."""

    def __init__(self, status: HTTPStatus, text: str, refused_host: str = "") -> None:
        proxy_status = ProxyStatus.REFUSED if refused_host else ProxyStatus.FAILED
        self.response = pack_status(proxy_status, refused_host) + _format_error_response(
            status, text, refused_host
        )


@dataclass(eq=False)
class _Connection:
    """A connection from the guest. It has a `route` from the moment that it connects outward."""

    guest: ByteStream
    policy_role: bytes = ROLE_AGENT
    route: Route | None = None
    cancel_scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    is_closed: anyio.Event = field(default_factory=anyio.Event)


async def _receive_line(guest: ByteStream) -> str:
    with anyio.fail_after(_REQUEST_HEAD_TIMEOUT):
        line = await BufferedByteReceiveStream(guest).receive_until(b"\n", _MAX_TARGET_BYTES)
    return line.decode()


class EgressProxy:
    """Serves the connections of the guest `name`, with one policy for each role byte."""

    def __init__(
        self,
        name: str,
        policies: Mapping[bytes, NetworkPolicy],
        meter: TrafficMeter,
        service_handler: ServiceHandler | None = None,
        task_handler: Callable[[ByteStream], Awaitable[None]] | None = None,
    ) -> None:
        self.name = name
        self.policies = policies
        self.meter = meter
        self._service_handler = service_handler
        self._task_handler = task_handler
        self._connections: set[_Connection] = set()
        self._logged_refusals: set[tuple[bytes, str]] = set()
        self._has_logged_upstream_error = False

    async def serve(self, listener: EgressListener) -> None:
        """Accept and proxy connections until `listener` is closed."""
        connection_slots = anyio.Semaphore(_MAX_GUEST_CONNECTIONS)

        async def serve_connection(guest_socket: socket.socket) -> None:
            with guest_socket, contextlib.suppress(*STREAM_ERRORS, ValueError):
                async with await UNIXSocketStream.from_socket(guest_socket) as guest:
                    with self._track_connection(guest) as connection:
                        try:
                            await self._dispatch_connection(connection, listener)
                        except _ProxyError as error:
                            await guest.send(error.response)
            connection_slots.release()

        with listener.cancel_scope:
            async with anyio.create_task_group() as task_group:
                while (guest_socket := await listener.accept()) is not None:
                    task_group.start_soon(serve_connection, guest_socket)
                    await connection_slots.acquire()

    async def set_policies(self, policies: Mapping[bytes, NetworkPolicy]) -> None:
        """Replace the policies, and close the open connections that they do not allow."""
        self.policies = policies
        self._logged_refusals.clear()
        revoked_connections = [
            connection
            for connection in self._connections
            if connection.route
            and not connection.route.is_allowed(policies[connection.policy_role])
        ]
        for connection in revoked_connections:
            connection.cancel_scope.cancel()
        for connection in revoked_connections:
            await connection.is_closed.wait()

    def list_refused_hosts(self) -> list[str]:
        """Return the first `_MAX_LOGGED_HOSTS` hosts that the current policies refused."""
        return sorted({host for _, host in self._logged_refusals})

    @contextlib.contextmanager
    def _track_connection(self, guest: ByteStream) -> Iterator[_Connection]:
        self._connections.add(connection := _Connection(guest))
        try:
            with connection.cancel_scope:
                yield connection
        finally:
            self._connections.remove(connection)
            connection.is_closed.set()

    def _record_refusal(self, role: bytes, host: str, subject: str) -> str:
        """Log the first refusal of `host` for `role`, and return its description."""
        text = f"{host} is refused, as {subject} not in {_POLICY_OPTION_NAMES[role]}"
        if (role, host) not in self._logged_refusals and len(
            self._logged_refusals
        ) < _MAX_LOGGED_HOSTS:
            self._logged_refusals.add((role, host))
            logger.warning("%s: %s", self.name, text)
        return text

    def _record_upstream_error(self, error: UpstreamProxyError) -> None:
        if not self._has_logged_upstream_error:
            self._has_logged_upstream_error = True
            logger.warning("%s: %s", self.name, error)

    @contextlib.contextmanager
    def _convert_errors(self, role: bytes, host: str) -> Iterator[None]:
        """Record the reason why `host` was not reached, and raise it as a `_ProxyError`."""
        try:
            yield
        except RefusedHostError as error:
            text = self._record_refusal(role, host, str(error))
            raise _ProxyError(HTTPStatus.FORBIDDEN, text, refused_host=host) from error
        except (UnreachableHostError, UpstreamProxyError) as error:
            if isinstance(error, UpstreamProxyError):
                self._record_upstream_error(error)
            raise _ProxyError(HTTPStatus.BAD_GATEWAY, str(error)) from error

    async def _connect_to_server(
        self, connection: _Connection, host: str, port: int, scheme: ProxyScheme
    ) -> ByteStream:
        """Connect to `host` if the policy allows it, and set `connection.route`.

        If `scheme` is "http" and the route has a proxy, return a connection to that proxy.
        """
        role = connection.policy_role
        with self._convert_errors(role, host):
            for route in await find_routes(self.policies[role], host, port, scheme):
                if not route.is_allowed(self.policies[role]):  # It changed during a wait.
                    raise RefusedHostError("it is")
                connection.route = route
                self.meter.on_traffic()
                if route.proxy and scheme == "http":
                    return await route.proxy.connect()
                if server := await connect_route(route, port):
                    return server
            raise UnreachableHostError(f"{host} takes no connection on port {port}")

    async def _answer_dns_query(self, guest: ByteStream) -> None:
        """Say whether a name is allowed and exists. The guest never learns its addresses."""
        response_code = ResponseCode.NO_ERROR
        try:
            host = canonicalize_host(await _receive_line(guest))
            with self._convert_errors(ROLE_AGENT, host):
                await find_routes(self.policies[ROLE_AGENT], host, None, "https")
        except ValueError:
            response_code = ResponseCode.NAME_ERROR
        except _ProxyError as error:
            match error.__cause__:
                case RefusedHostError():
                    response_code = ResponseCode.REFUSED
                case UnreachableHostError(is_unknown_name=True):
                    response_code = ResponseCode.NAME_ERROR
                case _:
                    response_code = ResponseCode.SERVER_FAILURE
        await guest.send(bytes([response_code]))

    async def _forward_tcp_connection(self, connection: _Connection) -> None:
        host, _, port = (await _receive_line(connection.guest)).rpartition(":")
        if not 0 < int(port) < 1 << 16:
            return
        with contextlib.suppress(_ProxyError):  # Without a handshake, the forwarder resets.
            host = canonicalize_host(host)
            async with await self._connect_to_server(
                connection, host, int(port), "https"
            ) as server:
                await connection.guest.send(HANDSHAKE)
                await copy_chunked_connection(connection.guest, server, self.meter)

    async def _dispatch_connection(self, connection: _Connection, listener: EgressListener) -> None:
        guest = connection.guest
        with anyio.fail_after(_REQUEST_HEAD_TIMEOUT):
            role = await guest.receive(1)
        if role == ROLE_TCP:
            listener.forwarded_connection_count += 1
            try:
                await self._forward_tcp_connection(connection)
            finally:
                listener.forwarded_connection_count -= 1
        elif role == ROLE_DNS:
            await self._answer_dns_query(guest)
        elif self._task_handler and role == ROLE_TASK_CATALOG:
            await self._task_handler(guest)
        elif self._service_handler and role in (ROLE_SERVICE_CLIENT, ROLE_SERVICE_PROVIDER):
            await self._service_handler(role, guest, self.meter)
        else:
            connection.policy_role = role if role == ROLE_GRADER else ROLE_AGENT
            await self._forward_http_request(connection)

    async def _forward_http_request(self, connection: _Connection) -> None:
        guest = connection.guest
        try:
            with anyio.fail_after(_REQUEST_HEAD_TIMEOUT):
                request = await ProxyRequest.receive(guest)
        except (h11.ProtocolError, ValueError) as error:
            raise _ProxyError(HTTPStatus.BAD_REQUEST, str(error)[:200]) from None
        # A proxy would answer TRACE with the request's headers, which include its credentials.
        needs_tunnel = request.is_tunnel or request.is_upgrade or request.method.upper() == b"TRACE"
        async with await self._connect_to_server(
            connection, request.host, request.port, "https" if needs_tunnel else "http"
        ) as server:
            with contextlib.suppress(*STREAM_ERRORS):
                status = pack_status(ProxyStatus.CONNECTED)
                await guest.send(status + _TUNNEL_RESPONSE if request.is_tunnel else status)
            if not needs_tunnel and connection.route and (proxy := connection.route.proxy):
                await self._exchange_with_proxy(guest, request, proxy, server)
            else:
                await self._exchange_with_server(guest, request.format_for_server(), server)

    async def _exchange_with_server(
        self, guest: ByteStream, initial_data: bytes, server: ByteStream
    ) -> None:
        async def copy_to_server() -> None:
            with contextlib.suppress(*STREAM_ERRORS):
                self.meter.record_sent(len(initial_data))
                if initial_data:
                    await server.send(initial_data)
            await copy_stream(guest, server, self.meter.record_sent)
            task_group.cancel_scope.cancel()

        async with anyio.create_task_group() as task_group:
            task_group.start_soon(copy_to_server)
            await copy_stream(server, guest, self.meter.record_received)
            task_group.cancel_scope.cancel()

    async def _exchange_with_proxy(
        self, guest: ByteStream, request: ProxyRequest, proxy: UpstreamProxy, stream: ByteStream
    ) -> None:
        async def send_request() -> None:
            with contextlib.suppress(*STREAM_ERRORS, h11.ProtocolError):
                async with contextlib.aclosing(
                    request.iter_for_proxy(proxy.list_headers())
                ) as chunks:
                    async for data in chunks:
                        self.meter.record_sent(len(data))
                        await stream.send(data)
                async for _ in guest:  # Anything after the request is discarded.
                    pass
            task_group.cancel_scope.cancel()

        async with anyio.create_task_group() as task_group:
            task_group.start_soon(send_request)
            with contextlib.suppress(*STREAM_ERRORS):
                try:
                    async with contextlib.aclosing(proxy.iter_response(stream)) as chunks:
                        async for data in chunks:
                            self.meter.record_received(len(data))
                            await guest.send(data)
                except UpstreamProxyError as error:
                    self._record_upstream_error(error)
                    await guest.send(_format_error_response(HTTPStatus.BAD_GATEWAY, str(error)))
            task_group.cancel_scope.cancel()
