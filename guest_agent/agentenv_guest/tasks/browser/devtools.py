"""A client for Chromium's DevTools protocol over pipes, which carry NUL-terminated JSON."""

import json
import os
import select
from collections.abc import Callable
from typing import Any

from agentenv_guest.runtime import cancellation

_CHUNK_BYTES = 1 << 18
_MAX_MESSAGE_BYTES = 128 << 20
Message = dict[str, Any]


class DevToolsTimeout(Exception):
    """No reply arrived before the deadline."""


class PageClosedError(Exception):
    """The page has crashed or closed."""


class BrowserExitedError(PageClosedError):
    """The browser process has exited."""


class BrowserCommandError(Exception):
    """An action is invalid, or the browser replied with an error."""


class DevToolsClient:
    """Queues commands, and does all I/O and event dispatch in `wait_until`.

    Attributes:
        deadline: The `time.monotonic()` value at which `wait_for_reply` times out.
    """

    def __init__(self, read_fd: int, write_fd: int, on_event: Callable[[Message], None]) -> None:
        self._read_fd = read_fd
        self._write_fd = write_fd
        self._on_event = on_event
        os.set_blocking(write_fd, False)
        self._send_buffer = bytearray()
        self._receive_buffer = bytearray()
        self._last_command_id = 0
        self._replies: dict[int, Message | None] = {}  # By command id. None until it arrives.
        self.deadline = 0.0

    def post_command(self, session_id: str | None, method: str, **params: Any) -> None:
        """Queue a command whose reply is ignored. The next wait sends it."""
        self._last_command_id += 1
        message = {"id": self._last_command_id, "method": method, "params": params}
        if session_id:
            message["sessionId"] = session_id
        self._send_buffer += json.dumps(message).encode()
        self._send_buffer.append(0)

    def submit_command(self, session_id: str | None, method: str, **params: Any) -> int:
        """Queue a command, and return its id for `wait_for_reply`."""
        self.post_command(session_id, method, **params)
        self._replies[self._last_command_id] = None
        return self._last_command_id

    def wait_for_reply(
        self, command_id: int, is_aborted: Callable[[], bool] = lambda: False
    ) -> Message:
        """Return the command's result.

        Raises:
            BrowserCommandError: The reply is an error, or `is_aborted` became true first.
            DevToolsTimeout: `deadline` has passed.
            PageClosedError: The page or the browser no longer exists.
        """
        try:
            if not self.wait_until(
                lambda: self._replies[command_id] or is_aborted(), self.deadline
            ):
                raise DevToolsTimeout
        finally:
            reply = self._replies.pop(command_id) or {"error": {"message": "the tab has gone"}}
        if "error" in reply:
            raise BrowserCommandError(reply["error"].get("message", ""))
        result: Message = reply["result"]
        return result

    def call(self, session_id: str | None, method: str, **params: Any) -> Message:
        return self.wait_for_reply(self.submit_command(session_id, method, **params))

    def wait_until(self, predicate: Callable[[], object], deadline: float) -> bool:
        """Send commands and handle events until `predicate` is true. Return False at `deadline`."""
        while not predicate():
            try:
                if self._send_buffer:
                    del self._send_buffer[: os.write(self._write_fd, self._send_buffer)]
            except BlockingIOError:
                pass
            except BrokenPipeError:
                raise BrowserExitedError from None
            poller = select.poll()
            poller.register(self._read_fd, select.POLLIN)
            if self._send_buffer:
                poller.register(self._write_fd, select.POLLOUT)
            if not (ready_fds := cancellation.poll_until(poller, deadline)):
                return False
            if self._read_fd in ready_fds:
                self._read_messages()
        return True

    def _read_messages(self) -> None:
        data = os.read(self._read_fd, _CHUNK_BYTES)
        if not data:
            raise BrowserExitedError
        if len(self._receive_buffer) > _MAX_MESSAGE_BYTES:
            raise PageClosedError
        self._receive_buffer += data
        if b"\0" in data:
            *encoded_messages, self._receive_buffer = self._receive_buffer.split(b"\0")
            for encoded_message in encoded_messages:
                message = json.loads(encoded_message.decode(errors="replace"))
                if "id" not in message:
                    self._on_event(message)
                elif message["id"] in self._replies:
                    self._replies[message["id"]] = message
