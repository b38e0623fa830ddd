"""Limits the unauthenticated connections, which anyone who can reach the port can open."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

SPARE_CONNECTIONS = 256
_MAX_HEAD_BYTES = 16 << 10
_MAX_PIPELINED_REQUESTS = 16


class ClientConnection(Protocol):
    """The connection on which a request arrived."""

    on_disconnect: Callable[[], object] | None

    def exempt_from_eviction(self) -> None: ...

    def is_closed(self) -> bool: ...

    def abort(self) -> None: ...


def get_connection(scope: Scope) -> ClientConnection:
    connection: ClientConnection = scope["state"]["connection"]
    return connection


def create_http_protocol(max_clients: int) -> type[asyncio.Protocol]:
    """Return a uvicorn protocol class that limits connections until they are authenticated.

    Uvicorn's own limit counts a connection only after it has sent a complete request. This one
    evicts the oldest connection, so that idle connections cannot lock out a new client. It also
    limits headers and pipelining, which uvicorn's httptools protocol does not.
    """
    evictable_connections: dict[HttpToolsProtocol, None] = {}  # An ordered set, oldest first.

    class LimitedProtocol(HttpToolsProtocol):
        on_disconnect: Callable[[], object] | None = None
        _buffered_head_bytes = 0

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self.app_state = {"connection": self}
            evictable_connections[self] = None
            if len(evictable_connections) > max_clients + SPARE_CONNECTIONS:
                oldest = next(iter(evictable_connections))
                del evictable_connections[oldest]
                oldest.transport.abort()

        def exempt_from_eviction(self) -> None:
            evictable_connections.pop(self, None)

        def is_closed(self) -> bool:
            return self.transport.is_closing()

        def abort(self) -> None:
            self.transport.abort()

        def data_received(self, data: bytes | memoryview) -> None:
            self._buffered_head_bytes += len(data)
            super().data_received(data)
            if self._buffered_head_bytes > _MAX_HEAD_BYTES:
                self.send_400_response(f"The headers exceed {_MAX_HEAD_BYTES} bytes.")
            elif len(self.pipeline) > _MAX_PIPELINED_REQUESTS:
                self.abort()

        def on_headers_complete(self) -> None:
            self._buffered_head_bytes = 0
            super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._buffered_head_bytes = 0
            super().on_body(body)

        def handle_websocket_upgrade(self) -> None:
            # The connection now becomes a session, or is rejected and closed.
            self.exempt_from_eviction()
            super().handle_websocket_upgrade()

        def connection_lost(self, exc: Exception | None) -> None:
            self.exempt_from_eviction()
            super().connection_lost(exc)
            self.app_state = {}
            if self.on_disconnect:
                self.on_disconnect()

    return LimitedProtocol
