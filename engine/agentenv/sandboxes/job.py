"""The host's state of one job. `agentenv_guest.protocol.sandbox_jobs` describes the protocol."""

import contextlib
import errno
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import anyio
import anyio.lowlevel

from agentenv.errors import SandboxError, UnknownUserError, UsageError
from agentenv.utils.text import escape_controls
from agentenv_guest.protocol.frames import ProtocolError, RawBytes
from agentenv_guest.protocol.sandbox_jobs import (
    MAX_CHUNK_BYTES,
    MIN_CREDIT_COST,
    STDERR,
    STDOUT,
    UNKNOWN_USER_ERRNO,
    RecordParser,
)

PROCESS_WINDOW_BYTES = 1 << 18
FILE_WINDOW_BYTES = 1 << 22
_MAX_TEXT_LENGTH = 4096
SendFrame = Callable[[int, list[Any], RawBytes], None]


def create_reply_error(description: object) -> SandboxError:
    return SandboxError(f"the sandbox's guest sent {description}")


def _convert_error(error_number: int, message: str, filename: str | None) -> Exception:
    message = escape_controls(message[:_MAX_TEXT_LENGTH])
    if error_number == UNKNOWN_USER_ERRNO:
        return UnknownUserError(message)
    if error_number not in errno.errorcode:
        return SandboxError(message)
    if filename is None:
        return OSError(error_number, message)
    return OSError(error_number, message, filename[:_MAX_TEXT_LENGTH])


class Job:
    """Buffers a job's output, up to its window, and wakes the tasks that wait for it.

    Attributes:
        pid: The value of the "started" message, or None until it arrives.
        result: The value of the "exit" message, once `has_exited` is true.
    """

    def __init__(self, job_id: int, window_bytes: int, send_frame: SendFrame) -> None:
        self.id, self._window_bytes, self._send_frame = job_id, window_bytes, send_frame
        self.pid: int | None = None
        self.result: Any = None
        self.has_exited = self.has_output_ended = self.is_input_closed = self.is_closed = False
        self._error: Exception | None = None
        self._chunks: deque[tuple[int, RawBytes]] = deque()
        self._input_credit = self._output_credit = window_bytes
        self._consumed_bytes = 0  # Output for which the guest has not yet received credit.
        self._records = RecordParser()
        self._changed: anyio.Event | None = None

    @property
    def is_finished(self) -> bool:
        """Whether the guest sends nothing more."""
        return self._error is not None or (self.has_exited and self.has_output_ended)

    def handle_message(self, message: Any, raw: RawBytes) -> None:
        """Apply a frame from the guest, or raise ProtocolError."""
        match message:
            case ["output", int(stream)] if stream in (STDOUT, STDERR):
                if not 0 < len(raw) <= self._output_credit:
                    raise ProtocolError("output beyond its credit")
                self._output_credit -= max(len(raw), MIN_CREDIT_COST)
                # A small view would keep the whole buffer of its read.
                self._chunks.append((stream, raw if len(raw) > 1 << 16 else bytes(raw)))
            case ["credit", int(size)] if 0 < size <= self._window_bytes - self._input_credit:
                self._input_credit += size
            case ["started", int(pid)]:
                self.pid = pid
            case ["exit", result]:
                self.result, self.has_exited, self.is_input_closed = result, True, True
            case ["end_output"]:
                self.has_output_ended = True
            case ["input_closed"]:
                self.is_input_closed = True
            case ["error", int(error_number), str(text), str() | None as filename]:
                self._error = _convert_error(error_number, text, filename)
            case _:
                raise ProtocolError(f"an invalid message for a job: {message!r:.100}")
        self._notify_waiters()

    def fail(self, error: Exception) -> None:
        """Make each wait raise `error`, once the output that has arrived is read."""
        if not self.is_finished:
            self._error = error
            self._notify_waiters()

    def _notify_waiters(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None

    async def wait_for_change(self) -> None:
        """Wait for the next message, or raise the job's error."""
        if self._error:
            raise self._error.with_traceback(None)
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    def send(self, message: list[Any], raw: RawBytes = b"") -> None:
        if not self.is_finished:
            self._send_frame(self.id, message, raw)

    def close(self) -> None:
        """Stop the job's work, and drop its output. Idempotent."""
        self.send(["close"])
        self.fail(UsageError("the process or stream has been closed"))
        self.is_closed = True
        self._chunks.clear()

    @contextlib.contextmanager
    def close_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    async def wait_for_start(self) -> int:
        while self.pid is None:
            if self.has_exited:
                raise create_reply_error("an exit before the start")
            await self.wait_for_change()
        return self.pid

    async def wait_for_result(self) -> Any:
        while not self.has_exited:
            await self.wait_for_change()
        return self.result

    def write_nowait(self, data: memoryview) -> memoryview:
        """Send as much of `data` as the credit allows, and return the rest.

        `data` must be immutable, because the session may queue it without a copy.
        """
        while data and self._input_credit:
            size = min(len(data), self._input_credit, MAX_CHUNK_BYTES)
            self.send(["input"], data[:size])
            self._input_credit -= size
            data = data[size:]
        return data

    async def write(self, data: bytes) -> None:
        """Send `data`, or raise BrokenPipeError if the job reads no more."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        unsent = memoryview(data)
        while not self.is_input_closed:
            if self._error is None and not (unsent := self.write_nowait(unsent)):
                return
            await self.wait_for_change()
        raise BrokenPipeError(errno.EPIPE, "the standard input is closed")

    def end_input(self) -> None:
        if not self.is_input_closed:
            self.is_input_closed = True
            self.send(["end_input"])
            self._notify_waiters()

    def read_nowait(self) -> tuple[int, RawBytes] | None:
        if not self._chunks:
            return None
        stream, data = self._chunks.popleft()
        self._consumed_bytes += max(len(data), MIN_CREDIT_COST)
        if self._consumed_bytes >= self._window_bytes // 4:
            self.send(["credit", self._consumed_bytes])
            self._output_credit += self._consumed_bytes
            self._consumed_bytes = 0
        return stream, data

    async def read(self) -> tuple[int, RawBytes] | None:
        """Return the next stream number and its data, or None at the end of the output."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        while (chunk := self.read_nowait()) is None and not self.has_output_ended:
            await self.wait_for_change()
        return chunk

    async def wait_for_batch(self) -> None:
        """Wait until half of the window is unread output, or until no more output will arrive."""
        while not (self.has_output_ended or self._error):
            if self._output_credit + self._consumed_bytes <= self._window_bytes // 2:
                return
            await self.wait_for_change()

    async def read_data(self) -> RawBytes:
        """Return a file operation's next output, which is empty only once it has succeeded."""
        if self._records:
            return self._records.take_bytes(len(self._records))
        if chunk := await self.read():
            return chunk[1]
        await self.wait_for_result()
        return b""

    async def read_record(self) -> list[Any] | None:
        """Return a file operation's next record, or None once it has succeeded."""
        try:
            while (record := self._records.take_record()) is None:
                if (chunk := await self.read()) is None:
                    await self.wait_for_result()
                    break
                self._records.feed(chunk[1])
        except ProtocolError as error:
            raise create_reply_error(error) from None
        return record
