"""The server's side of Connect RPC, in uncompressed JSON."""

import base64
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import anyio
from anyio.abc import ObjectReceiveStream
from starlette.requests import Request
from starlette.types import Send

from agentenv.serving.e2b.errors import ApiError, create_unsupported_error, translate_error
from agentenv.serving.e2b.messages import (
    Message,
    create_json_response,
    encode_json,
    parse_message,
    read_message,
)

_ENVELOPE_HEADER = struct.Struct(">BI")  # Flags, and the size of the message.
_END_OF_STREAM_FLAG = 2
_MAX_MESSAGE_BYTES = 16 << 20
_STREAM_CONTENT_TYPE = "application/connect+json"
_DEFAULT_KEEPALIVE_SECONDS = 50


def encode_envelope(message: object, flags: int = 0) -> bytes:
    data = encode_json(message)
    return _ENVELOPE_HEADER.pack(flags, len(data)) + data


def _parse_positive_header(request: Request, name: str) -> int | None:
    text = request.headers.get(name, "0")
    if not (text.isascii() and text.isdigit() and len(text) <= 10):
        raise ApiError(400, f"{name}: expected an integer of at most 10 digits, got {text!r:.50}")
    return int(text) or None


@dataclass
class RpcCall:
    """One call. A unary handler returns its reply, and a streaming handler sends envelopes."""

    request: Request
    _send: Send
    _has_started_stream: bool = False

    def get_timeout(self) -> float | None:
        milliseconds = _parse_positive_header(self.request, "connect-timeout-ms")
        return milliseconds and milliseconds / 1000

    def get_user(self) -> str | None:
        scheme, _, credentials = self.request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "basic":
            return None
        try:
            return base64.b64decode(credentials).decode().removesuffix(":") or None
        except ValueError:
            raise ApiError(400, "Authorization: expected `USER:` in base64") from None

    async def read_message[T: Message](self, message_type: type[T]) -> T:
        return await read_message(message_type, self.request, _MAX_MESSAGE_BYTES)

    async def read_envelopes[T: Message](self, message_type: type[T]) -> AsyncIterator[T]:
        buffer = bytearray()
        async for chunk in self.request.stream():
            buffer += chunk
            while len(buffer) >= _ENVELOPE_HEADER.size:
                flags, size = _ENVELOPE_HEADER.unpack_from(buffer)
                if flags:
                    raise create_unsupported_error("compressed RPC messages")
                if size > _MAX_MESSAGE_BYTES:
                    raise ApiError(413, f"a message exceeds {_MAX_MESSAGE_BYTES:,} bytes")
                if len(buffer) < (end := _ENVELOPE_HEADER.size + size):
                    break
                data = bytes(buffer[_ENVELOPE_HEADER.size : end])
                del buffer[:end]
                yield parse_message(message_type, data)
        if buffer:
            raise ApiError(400, "the request ends in the middle of a message")

    async def read_envelope[T: Message](self, message_type: type[T]) -> T:
        """Return the only message of a call that streams its response."""
        messages = self.read_envelopes(message_type)
        message = await anext(messages, None)
        if message is None or await anext(messages, None) is not None:
            raise ApiError(400, "expected exactly one message in the request")
        return message

    async def send_envelope(self, envelope: bytes, is_last: bool = False) -> None:
        if not self._has_started_stream:
            headers = [(b"content-type", _STREAM_CONTENT_TYPE.encode())]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            self._has_started_stream = True
        await self._send({"type": "http.response.body", "body": envelope, "more_body": not is_last})

    async def receive_item[T](
        self, items: ObjectReceiveStream[T], keepalive_envelope: bytes
    ) -> T | None:
        """Return the next item, or None at the end. Send keep-alives while waiting for it."""
        interval = _parse_positive_header(self.request, "keepalive-ping-interval")
        while True:
            try:
                with anyio.move_on_after(interval or _DEFAULT_KEEPALIVE_SECONDS):
                    return await items.receive()
            except anyio.EndOfStream:
                return None
            await self.send_envelope(keepalive_envelope)


async def handle_rpc(
    request: Request, send: Send, handler: Callable[[RpcCall], Awaitable[dict[str, Any] | None]]
) -> None:
    """Run `handler` within the call's timeout, and send its reply or its error."""
    call = RpcCall(request, send)
    content_type = request.headers.get("content-type", "").partition(";")[0]
    if content_type not in ("application/json", _STREAM_CONTENT_TYPE):
        raise create_unsupported_error(
            f"RPCs in {content_type!r:.100}: use Connect's JSON encoding"
        )
    reply = error = None
    try:
        with anyio.move_on_after(timeout := call.get_timeout()) as scope:
            reply = await handler(call)
        if scope.cancelled_caught:
            raise ApiError(504, f"the call exceeded its timeout of {timeout:g} s")
    except Exception as handler_error:
        error = translate_error(handler_error)
    if content_type == _STREAM_CONTENT_TYPE:
        trailer = {"error": error.format_for_rpc()} if error else {}
        envelopes = b"" if reply is None else encode_envelope(reply)
        await call.send_envelope(envelopes + encode_envelope(trailer, _END_OF_STREAM_FLAG), True)
    elif error:
        response = create_json_response(error.format_for_rpc(), error.status)
        await response(request.scope, request.receive, send)
    else:
        await create_json_response(reply or {})(request.scope, request.receive, send)
