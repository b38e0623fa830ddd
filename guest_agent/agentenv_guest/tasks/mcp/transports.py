"""MCP's three transports. Each method raises OSError or ValueError if the exchange fails."""

import contextlib
import json
import os
import select
import socket
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Protocol
from urllib.parse import urljoin, urlsplit

import httptools

from agentenv_guest.runtime import cancellation
from agentenv_guest.tasks.container.capture import read_log_tail
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.process_setup import ProcessSpec
from agentenv_guest.tasks.http_client import HttpRequest

_CHUNK_BYTES = 1 << 16
_MAX_EXCHANGE_BYTES = 16 << 20
_LOOPBACK_ADDRESSES = dict.fromkeys(("localhost", "127.0.0.1", "0.0.0.0"), "127.0.0.1")


class Budget:
    """The time and the bytes that remain for one call of the client."""

    deadline = 0.0
    remaining_bytes = 0

    def reset(self, deadline: float) -> None:
        self.deadline, self.remaining_bytes = deadline, _MAX_EXCHANGE_BYTES

    def _wait_for_fd(self, fd: int, event_mask: int) -> None:
        if not cancellation.wait_for_fd(fd, event_mask, self.deadline):
            raise TimeoutError("it did not answer within command_timeout")

    def write(self, fd: int, data: bytes) -> None:
        unsent = memoryview(data)
        while unsent:
            self._wait_for_fd(fd, select.POLLOUT)
            unsent = unsent[os.write(fd, unsent) :]

    def iter_chunks(self, fd: int) -> Iterator[bytes]:
        while True:
            self._wait_for_fd(fd, select.POLLIN)
            if not (chunk := os.read(fd, _CHUNK_BYTES)):
                return
            self.remaining_bytes -= len(chunk)
            if self.remaining_bytes < 0:
                raise OSError(f"its answer has more than {_MAX_EXCHANGE_BYTES >> 20} MiB")
            yield chunk


class Transport(Protocol):
    def send(self, message: dict[str, Any]) -> Iterator[Any]:
        """Send `message` now, and return an iterator of the messages that the server sends."""


def _iter_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    parts: list[bytes] = []
    for chunk in chunks:
        *line_ends, rest = chunk.split(b"\n")
        for line_end in line_ends:
            yield b"".join([*parts, line_end]).removesuffix(b"\r")
            parts = []
        parts.append(rest)


def _iter_events(chunks: Iterator[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and the data of each server-sent event that has data."""
    event_type, data_lines = b"message", list[bytes]()
    for line in _iter_lines(chunks):
        field, _, value = line.partition(b":")
        if field == b"event":
            event_type = value.strip()
        elif field == b"data":
            data_lines.append(value.removeprefix(b" "))
        elif not line:
            if data := b"\n".join(data_lines):
                yield event_type, data
            event_type, data_lines = b"message", []


def _iter_messages(events: Iterator[tuple[bytes, bytes]]) -> Iterator[Any]:
    return (json.loads(data) for event_type, data in events if event_type == b"message")


class _StreamedResponse:
    """An HTTP response whose body is read on demand. The `on_*` methods are for httptools."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self._chunks, self._parser = chunks, httptools.HttpResponseParser(self)
        self._body_chunks: deque[bytes] = deque()
        self._is_complete = False
        while not self.status:
            if not self._feed_parser():
                raise OSError("it closed the connection")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        self._body_chunks.append(data)

    def on_message_complete(self) -> None:
        self._is_complete = True

    def _feed_parser(self) -> bool:
        if self._is_complete or not (chunk := next(self._chunks, b"")):
            return False
        try:
            self._parser.feed_data(chunk)
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            raise OSError("its answer is not an HTTP response") from None
        return True

    def iter_body(self) -> Iterator[bytes]:
        while self._body_chunks or self._feed_parser():
            if self._body_chunks:
                yield self._body_chunks.popleft()


class _HttpTransport:
    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        container: Container,
        budget: Budget,
        exit_stack: contextlib.ExitStack,
    ) -> None:
        self._url, self._budget, self._session_stack = url, budget, exit_stack
        self._addresses = _LOOPBACK_ADDRESSES | (container.spec.peer_addresses or {})
        self.headers = {"accept": "application/json, text/event-stream", "connection": "close"}
        self.headers |= {name.lower(): value for name, value in headers.items()}

    def _open_response(
        self, url: str, message: Any, exit_stack: contextlib.ExitStack, may_redirect: bool = True
    ) -> _StreamedResponse:
        """POST `message`, or GET if that is None. `exit_stack` closes the connection."""
        parts = urlsplit(url)
        host = parts.netloc.rpartition(":")[0] if parts.port else parts.netloc
        if parts.scheme != "http" or host not in self._addresses:
            raise OSError(f"{url} is not an http URL of the task's containers, so connect directly")
        port, connection = parts.port or 80, exit_stack.enter_context(socket.socket())
        connection.setblocking(False)
        with contextlib.suppress(BlockingIOError):  # The first write reports a failure.
            connection.connect((self._addresses[host], port))
        request = HttpRequest(
            "GET" if message is None else "POST",
            (parts.path or "/") + (parts.query and f"?{parts.query}"),
            {"host": parts.netloc, "content-type": "application/json"} | self.headers,
            b"" if message is None else json.dumps(message).encode(),
        )
        self._budget.write(connection.fileno(), request.encode(port))
        response = _StreamedResponse(self._budget.iter_chunks(connection.fileno()))
        if may_redirect and response.status in (307, 308):  # As from /mcp to /mcp/.
            location = urljoin(url, response.headers.get("location", ""))
            return self._open_response(location, message, exit_stack, may_redirect=False)
        if response.status // 100 != 2:
            body = next(response.iter_body(), b"")[:500].decode(errors="replace")
            raise OSError(f"it answered with the status {response.status}: {body}")
        return response


class StreamableHttpTransport(_HttpTransport):
    def send(self, message: dict[str, Any]) -> Iterator[Any]:
        messages = self._exchange_messages(message)
        next(messages)
        return messages

    def _exchange_messages(self, message: dict[str, Any]) -> Iterator[Any]:
        """Yield once the request is accepted. Closing the generator closes the connection."""
        with contextlib.ExitStack() as exit_stack:
            response = self._open_response(self._url, message, exit_stack)
            if session_id := response.headers.get("mcp-session-id"):
                self.headers["mcp-session-id"] = session_id
            yield None
            if response.headers.get("content-type", "").startswith("text/event-stream"):
                yield from _iter_messages(_iter_events(response.iter_body()))
            else:
                yield json.loads(b"".join(response.iter_body()))


class SseTransport(_HttpTransport):
    """The server answers on one long response, whose first event has the URL for requests."""

    _messages: Iterator[Any] | None = None

    def send(self, message: dict[str, Any]) -> Iterator[Any]:
        if self._messages is None:
            response = self._open_response(self._url, None, self._session_stack)
            events = _iter_events(response.iter_body())
            endpoint = next((data for event_type, data in events if event_type == b"endpoint"), b"")
            self._url, self._messages = (
                urljoin(self._url, endpoint.decode()),
                _iter_messages(events),
            )
        with contextlib.ExitStack() as exit_stack:
            self._open_response(self._url, message, exit_stack)
        return self._messages


class StdioTransport:
    """The server is a process in the agent's container."""

    def __init__(
        self,
        process_spec: ProcessSpec,
        container: Container,
        budget: Budget,
        exit_stack: contextlib.ExitStack,
    ) -> None:
        self._budget, self._log_fd = budget, container.create_log_file()
        own_end, child_end = socket.socketpair()
        self._fd = exit_stack.enter_context(own_end).fileno()
        own_end.setblocking(False)
        with child_end:
            fds = {0: child_end.fileno(), 1: child_end.fileno(), 2: self._log_fd}
            process = container.start_process(process_spec._replace(fds=fds))
        exit_stack.callback(container.remove_process, process)
        self._messages = self._iter_messages()

    def _iter_messages(self) -> Iterator[Any]:
        with contextlib.suppress(ConnectionResetError):
            for line in _iter_lines(self._budget.iter_chunks(self._fd)):
                if line.startswith(b"{"):  # Servers often print other text by mistake.
                    yield json.loads(line)
        raise OSError(f"it exited: {read_log_tail(self._log_fd)}")

    def send(self, message: dict[str, Any]) -> Iterator[Any]:
        with contextlib.suppress(BrokenPipeError):  # The iterator reports the exit, with the log.
            self._budget.write(self._fd, json.dumps(message).encode() + b"\n")
        return self._messages
