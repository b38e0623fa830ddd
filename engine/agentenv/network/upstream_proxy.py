"""Sends guest connections through the HTTP proxy that the host's environment configures.

The proxy's URL can contain credentials, so no error, log line or response includes it.
"""

import base64
import contextlib
import urllib.request
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Literal
from urllib.parse import unquote_to_bytes, urlsplit

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream

from agentenv.network.streams import STREAM_ERRORS
from agentenv.scenario.policy import HostRule
from agentenv_guest.network.connections import format_http_head

ProxyScheme = Literal["http", "https"]  # Selects HTTP_PROXY or HTTPS_PROXY.
_DEFAULT_PORTS = {"http": 80, "https": 443}
_CONNECT_TIMEOUT = 30.0
_ERROR_PAGE_TIMEOUT = 5.0
_MAX_HEAD_BYTES = 1 << 16
_MAX_ERROR_PAGE_BYTES = 1 << 18


class UpstreamProxyError(Exception):
    """The upstream proxy is misconfigured, unreachable or refused a request."""


def _is_bypassed(no_proxy: str, host: str, port: int | None) -> bool:
    """Match `no_proxy` as curl does. urllib's own matching has no CIDR ranges."""
    for entry in no_proxy.replace(",", " ").split():
        if entry == "*":
            return True
        with contextlib.suppress(ValueError):
            rule = HostRule.parse(entry.lstrip("*."))
            subdomain_rule = HostRule(f"*.{rule.host}", rule.port)
            if rule.matches_host(host, port) or subdomain_rule.matches_host(host, port):
                return True
    return False


async def _receive_response_head(stream: BufferedByteStream) -> tuple[int, bytes]:
    """Return the status and the bytes of the next response head."""
    try:
        head = await stream.receive_until(b"\r\n\r\n", _MAX_HEAD_BYTES)
        status = int(head.split(maxsplit=2)[1])
    except (*STREAM_ERRORS, ValueError, IndexError):
        raise UpstreamProxyError("the host's proxy sent no valid HTTP response") from None
    if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        raise UpstreamProxyError(
            "the host's proxy answered 407: check the credentials in HTTP_PROXY and HTTPS_PROXY"
        )
    return status, head + b"\r\n\r\n"


@dataclass(frozen=True)
class UpstreamProxy:
    host: str = field(repr=False)
    port: int = field(repr=False)
    uses_tls: bool
    token: bytes = field(repr=False)  # The Basic credentials, or empty.

    @classmethod
    def from_environment(
        cls, scheme: ProxyScheme, host: str, port: int | None
    ) -> UpstreamProxy | None:
        """Return the proxy for connections to `host`, or None if they are direct."""
        urls = urllib.request.getproxies_environment()
        if scheme not in urls or _is_bypassed(urls.get("no", ""), host, port):
            return None
        try:
            url = urlsplit(urls[scheme] if "://" in urls[scheme] else f"http://{urls[scheme]}")
            if not url.hostname or url.path not in ("", "/") or url.query or url.fragment:
                raise ValueError
            default_port = _DEFAULT_PORTS[url.scheme]
            proxy_port = url.port or default_port
        except ValueError, KeyError:
            raise UpstreamProxyError(
                f"the host's {scheme.upper()}_PROXY must have the form "
                "http[s]://[user:password@]host[:port], with the credentials percent-encoded"
            ) from None
        credentials = f"{url.username}:{url.password or ''}" if url.username else ""
        token = base64.b64encode(unquote_to_bytes(credentials))
        return cls(url.hostname, proxy_port, url.scheme == "https", token)

    def list_headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"Proxy-Authorization", b"Basic " + self.token)] if self.token else []

    async def connect(self) -> ByteStream:
        try:
            with anyio.fail_after(_CONNECT_TIMEOUT):
                if not self.uses_tls:
                    return await anyio.connect_tcp(self.host, self.port)
                return await anyio.connect_tcp(
                    self.host, self.port, tls=True, tls_standard_compatible=False
                )
        except (*STREAM_ERRORS, UnicodeError) as error:
            raise UpstreamProxyError(
                f"the connection to the host's proxy failed ({type(error).__name__})"
            ) from None

    async def open_tunnel(self, host: str, port: int) -> ByteStream:
        authority = str(HostRule(host, port)).encode()
        request = format_http_head(
            b"CONNECT %b HTTP/1.1" % authority, [(b"Host", authority), *self.list_headers()]
        )
        stream = BufferedByteStream(await self.connect())
        try:
            with anyio.move_on_after(_CONNECT_TIMEOUT):
                with contextlib.suppress(*STREAM_ERRORS):  # The read reports it.
                    await stream.send(request)
                status, _ = await _receive_response_head(stream)
                if status // 100 == 2:
                    return stream
                raise UpstreamProxyError(f"the host's proxy answered {status} for {host}:{port}")
            raise UpstreamProxyError(f"the host's proxy did not answer in {_CONNECT_TIMEOUT:g} s")
        except BaseException:
            await anyio.aclose_forcefully(stream)
            raise

    async def iter_response(self, connection: ByteStream) -> AsyncGenerator[bytes]:
        """Yield the response to a forwarded request, unless it quotes the credentials.

        A proxy's error page can include the headers of the request, as Squid's does.
        """
        stream = BufferedByteStream(connection)
        status, response = await _receive_response_head(stream)
        while status < HTTPStatus.OK:
            yield response
            status, response = await _receive_response_head(stream)
        if self.token and status >= HTTPStatus.BAD_REQUEST:
            with contextlib.suppress(anyio.EndOfStream), anyio.move_on_after(_ERROR_PAGE_TIMEOUT):
                while len(response) < _MAX_ERROR_PAGE_BYTES:
                    response += await stream.receive()
            if self.token.rstrip(b"=") in unquote_to_bytes(response):
                raise UpstreamProxyError(f"the host's proxy answered {status}")
        yield response
        async for data in stream:
            yield data
