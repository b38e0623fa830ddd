"""Forwards an HTTP request to a port in a sandbox, and streams the response back."""

import contextlib
from collections.abc import Iterable

import anyio
import h11
from anyio.abc import ByteStream
from starlette.requests import Request
from starlette.types import Send

from agentenv.sandboxes import AsyncSandbox
from agentenv.serving.e2b.errors import ApiError

_UNFORWARDED_HEADERS = {b"connection", b"expect", b"keep-alive", b"upgrade", b"date"}
_CREDENTIAL_HEADERS = {b"x-access-token", b"x-api-key"}


def _filter_headers(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers if name not in _UNFORWARDED_HEADERS]


async def _send_request(parser: h11.Connection, stream: ByteStream, request: Request) -> None:
    query = request.scope["query_string"]
    target = request.scope["raw_path"] + (b"?" + query if query else b"")
    headers = [
        header
        for header in _filter_headers(request.headers.raw)
        if header[0] not in _CREDENTIAL_HEADERS
    ]
    headers.append((b"connection", b"close"))
    await stream.send(
        parser.send(h11.Request(method=request.method, target=target, headers=headers))
    )
    # The service may respond and close without reading the body.
    with contextlib.suppress(anyio.BrokenResourceError):
        async for chunk in request.stream():
            if chunk:
                await stream.send(parser.send(h11.Data(chunk)))
        if ending := parser.send(h11.EndOfMessage()):
            await stream.send(ending)


async def _send_response(parser: h11.Connection, stream: ByteStream, send: Send) -> None:
    while not isinstance(event := parser.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            parser.receive_data(await anext(stream, b""))
        elif isinstance(event, h11.Response):
            headers = _filter_headers(event.headers)
            await send(
                {"type": "http.response.start", "status": event.status_code, "headers": headers}
            )
        elif isinstance(event, h11.Data):
            await send({"type": "http.response.body", "body": bytes(event.data), "more_body": True})
    await send({"type": "http.response.body"})


async def forward_request(sandbox: AsyncSandbox, port: str, request: Request, send: Send) -> None:
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 2**16):
        raise ApiError(400, f"E2b-Sandbox-Port: expected a port number, got {port!r:.50}")
    parser = h11.Connection(h11.CLIENT)
    try:
        async with await sandbox.connect_port(int(port)) as stream:
            await _send_request(parser, stream, request)
            await _send_response(parser, stream, send)
    except ConnectionRefusedError:  # The SDK recognizes the words "port is not open".
        raise ApiError(502, f"The sandbox is running, but the port is not open: {port}") from None
    except (h11.ProtocolError, anyio.BrokenResourceError) as error:
        raise ApiError(502, f"the HTTP exchange with port {port} failed: {error!s:.200}") from None
