"""An HTTP client for the container's loopback, with a deadline and a size limit per response."""

import contextlib
import select
import socket
import time
from functools import partial
from typing import NamedTuple

import httptools

from agentenv_guest.network.connections import format_http_head
from agentenv_guest.runtime import cancellation
from agentenv_guest.tasks.container.capture import HeadTailBuffer

_CHUNK_BYTES = 1 << 16
_MAX_HEAD_BYTES = 1 << 17
_FRAMING_HEADERS = ("content-length", "transfer-encoding")


class HttpRequestError(Exception):
    """A request got no response. The message is part of the observation, so it cannot change."""


class HttpRequest(NamedTuple):
    method: str
    target: str
    headers: dict[str, str]
    body: bytes

    def encode(self, port: int) -> bytes:
        headers = {"host": f"localhost:{port}"} | self.headers
        fields = [(name, value) for name, value in headers.items() if name not in _FRAMING_HEADERS]
        if self.body or self.method not in ("GET", "HEAD"):
            fields.append(("content-length", str(len(self.body))))
        encode = partial(str.encode, errors="replace")
        start_line = encode(f"{self.method} {self.target} HTTP/1.1")
        encoded_fields = [(encode(name), encode(value)) for name, value in fields]
        return format_http_head(start_line, encoded_fields) + self.body


class HttpResponse(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    body: str


class _ResponseReader:
    """Collects one response from the httptools parser's `on_*` callbacks."""

    def __init__(self, max_body_bytes: int, has_no_body: bool) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.status = 0  # Set once the headers of the final (not 1xx) response are complete.
        self.is_complete = False
        self.keep_alive = False
        self.headers: list[tuple[str, str]] = []
        self._body = HeadTailBuffer(max_body_bytes)
        self._has_no_body = has_no_body

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Otherwise this is a trailer.
            self.headers.append((name.decode().lower(), value.decode(errors="replace")))

    def on_headers_complete(self) -> None:
        if (status := self.parser.get_status_code()) < 200:
            self.headers.clear()
        else:
            self.status = status
            self.is_complete = self._has_no_body

    def on_body(self, data: bytes) -> None:
        self._body.write(data)

    def on_message_complete(self) -> None:
        if self.status:
            self.is_complete = True
            self.keep_alive = self.parser.should_keep_alive()

    def is_close_delimited(self) -> bool:
        """Return whether the body ends when the connection closes."""
        return bool(self.status) and not any(name in _FRAMING_HEADERS for name, _ in self.headers)

    def take_response(self) -> HttpResponse:
        del self.parser  # Break the reference cycle.
        return HttpResponse(self.status, self.headers, self._body.take_text())


def _wait_for_socket(connection: socket.socket, event_mask: int, deadline: float) -> None:
    if not cancellation.wait_for_fd(connection.fileno(), event_mask, deadline):
        raise TimeoutError


class LoopbackHttpClient:
    def __init__(self, port: int, max_body_bytes: int) -> None:
        self._port = port
        self._max_body_bytes = max_body_bytes
        self._connection: socket.socket | None = None

    def _get_connection(self) -> socket.socket:
        # A connection that is readable between requests has been closed by the service.
        if self._connection and select.select([self._connection], [], [], 0)[0]:
            self.close()
        if self._connection is None:
            self._connection = connection = socket.socket()
            connection.setblocking(False)
            with contextlib.suppress(BlockingIOError):  # The first `send` reports a failure.
                connection.connect(("127.0.0.1", self._port))
        return self._connection

    def send(self, request: HttpRequest, timeout: float) -> HttpResponse:
        """Send `request` and return the response, or raise HttpRequestError."""
        reader = _ResponseReader(self._max_body_bytes, has_no_body=request.method == "HEAD")
        try:
            self._send_and_receive(request, reader, timeout)
        except TimeoutError:
            message = f"no whole response within {timeout:g} s (request_timeout)"
            raise HttpRequestError(message) from None
        except OSError as error:
            message = f"the service did not answer: {error.strerror or error}"
            raise HttpRequestError(message) from None
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            raise HttpRequestError("the service's answer is not an HTTP response") from None
        finally:
            if not reader.keep_alive:
                self.close()
        return reader.take_response()

    def _send_and_receive(
        self, request: HttpRequest, reader: _ResponseReader, timeout: float
    ) -> None:
        deadline = time.monotonic() + timeout
        head_bytes = 0
        connection, unsent = self._get_connection(), memoryview(request.encode(self._port))
        while unsent:
            _wait_for_socket(connection, select.POLLOUT, deadline)
            unsent = unsent[connection.send(unsent) :]
        _wait_for_socket(connection, select.POLLIN, deadline)
        while data := connection.recv(_CHUNK_BYTES):
            reader.parser.feed_data(data)
            if reader.is_complete:
                return
            if not reader.status and (head_bytes := head_bytes + len(data)) > _MAX_HEAD_BYTES:
                raise OSError("its headers are too long")
            # Otherwise a service that writes head and body separately waits 40 ms for the ACK.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            _wait_for_socket(connection, select.POLLIN, deadline)
        if not reader.is_close_delimited():
            raise OSError("it closed the connection")

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()
