"""Parses a guest's HTTP proxy request, and rewrites it for the server or the upstream proxy."""

from collections.abc import AsyncGenerator
from urllib.parse import urlsplit

import h11
from anyio.abc import ByteStream

from agentenv.scenario.policy import HostRule, canonicalize_host
from agentenv_guest.network.connections import format_http_head

_HOP_BY_HOP_HEADERS = {
    b"host",
    b"proxy-authorization",
    b"proxy-connection",
    b"connection",
    b"keep-alive",
}
_HTTP_PORT = 80


class ProxyRequest:
    """A CONNECT request, or a request for an http URL. Its body has not been read."""

    def __init__(self, guest: ByteStream, parser: h11.Connection, request: h11.Request) -> None:
        self._guest, self._parser, self._request = guest, parser, request
        target = request.target.decode()
        self.method = request.method
        self.is_tunnel = request.method == b"CONNECT"
        url = urlsplit(f"//{target}" if self.is_tunnel else target)
        if not (url.port if self.is_tunnel else url.scheme in ("http", "ws")):
            raise ValueError("expected CONNECT host:port, or a request for an http URL")
        self.host = canonicalize_host(url.hostname or "")
        self.port = url.port or _HTTP_PORT
        self.is_upgrade = b"upgrade" in dict(request.headers)
        self._is_chunked = b"transfer-encoding" in dict(request.headers)
        self._authority = url.netloc.rpartition("@")[2].encode()
        self._path = target.partition("//")[2].removeprefix(url.netloc).removeprefix("/").encode()
        self._headers = [
            (name, value)
            for name, value in request.headers.raw_items()
            if name.lower() not in _HOP_BY_HOP_HEADERS
        ]

    @classmethod
    async def receive(cls, guest: ByteStream) -> ProxyRequest:
        """Read a request head, or raise ValueError or `h11.ProtocolError`."""
        parser = h11.Connection(h11.SERVER)
        while not isinstance(request := parser.next_event(), h11.Request):
            parser.receive_data(await guest.receive())
        return cls(guest, parser, request)

    def format_for_server(self) -> bytes:
        """Return the head to send, none for a tunnel, and the bytes that were received after it."""
        trailing_data = self._parser.trailing_data[0]
        if self.is_tunnel:
            return trailing_data
        # The next request may be for another host, so the connection must not be reused.
        connection = b"upgrade" if self.is_upgrade else b"close"
        start_line = b"%b /%b HTTP/%b" % (self.method, self._path, self._request.http_version)
        headers = [(b"Host", self._authority), (b"Connection", connection), *self._headers]
        return format_http_head(start_line, headers) + trailing_data

    async def iter_for_proxy(
        self, proxy_headers: list[tuple[bytes, bytes]]
    ) -> AsyncGenerator[bytes]:
        """Yield this one request for the upstream proxy, which does not know the policy.

        The URL and the body's framing are rebuilt, so that the proxy cannot find another host or a
        second request in them.
        """
        authority = str(HostRule(self.host, self.port)).removesuffix(f":{_HTTP_PORT}").encode()
        version = b"1.1" if self._is_chunked else self._request.http_version
        headers = [
            (name, value)
            for name, value in self._headers
            if not (self._is_chunked and name.lower() == b"content-length")
        ]
        yield format_http_head(
            b"%b http://%b/%b HTTP/%b" % (self.method, authority, self._path, version),
            [(b"Host", authority), (b"Connection", b"close"), *proxy_headers, *headers],
        )
        while not isinstance(event := self._parser.next_event(), h11.EndOfMessage):
            if not isinstance(event, h11.Data):
                self._parser.receive_data(await self._guest.receive())
            elif data := bytes(event.data):
                yield b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data
        if self._is_chunked:
            yield b"0\r\n\r\n"
