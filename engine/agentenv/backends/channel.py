"""The host's end of the byte stream to one guest, and the errors that a request can raise."""

import contextlib
import mmap
import os
import select
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import anyio

from agentenv.backends.file_hints import format_file_hint
from agentenv.backends.gpu_hints import format_gpu_hint
from agentenv.faults import Fault, FaultKind
from agentenv.utils.text import escape_controls, indent_output
from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import (
    CONTROL_ID,
    PROGRESS_ID,
    Frame,
    FrameReader,
    RawBytes,
    ReplyField,
)
from agentenv_guest.system import linux
from agentenv_guest.system.pipes import MAX_PIPE_BYTES, MIN_PIPE_BYTES, resize_pipe

LAST_REPLY_TIMEOUT = 0.005
_MAX_TASK_NAME_LENGTH = 500
_MAX_SUMMARY_LENGTH = 500
_READ_BYTES = 1 << 16


class GuestLost(Exception):
    """The guest disconnected or timed out.

    Without a `reason` it only disconnected. `fault` is then None, and the guest's exit status gives
    the cause.
    """

    def __init__(self, *reason: str) -> None:
        super().__init__(*reason)
        self.fault = Fault(FaultKind.UNRESPONSIVE, reason[0]) if reason else None


class GuestException(Exception):
    """Code in the guest raised an exception. The message is its traceback.

    `payload` is the value of a reply's ERROR field: the type name, traceback and task name, and
    for a failed file access the arguments of `format_file_hint`. Only the message has hints.
    """

    def __init__(self, payload: Any) -> None:
        match payload:
            case [str(type_name), str(traceback), str() | None as task, *details]:
                self.type_name = type_name
                self._payload = payload
                exception_line = _find_exception_line(type_name, traceback)
                self.summary = escape_controls(exception_line[:_MAX_SUMMARY_LENGTH])
                task = task and task[:_MAX_TASK_NAME_LENGTH]
                self.fault = Fault(FaultKind.ENV_EXCEPTION, self.summary, task)
                message = indent_output(traceback)
                match details:
                    case [[int(error_number), bytes(path), bool(has_directory)], *_]:
                        message += format_file_hint(error_number, path, has_directory)
                if task is None and frames.HAS_GPUS_DETAIL not in details:
                    message += format_gpu_hint(traceback)
                super().__init__(message)
            case _:
                raise frames.ProtocolError("a malformed error field")

    def __reduce__(self) -> Any:
        return GuestException, (self._payload,)


def get_fault(error: Exception) -> Fault | None:
    """Return the fault behind a failed request, or None if the guest only disconnected."""
    if isinstance(error, GuestLost | GuestException):
        return error.fault
    if isinstance(error, frames.ProtocolError):
        return Fault.from_protocol_error(error)
    return Fault(FaultKind.UNRESPONSIVE, str(error))


def _find_exception_line(type_name: str, traceback: str) -> str:
    """Return the last `TypeName: message` line of `traceback`, or `type_name` if there is none."""
    lines = [line for line in traceback.split("\n") if line.split(":")[0].endswith(type_name)]
    return lines[-1] if lines else type_name


def create_small_pipe() -> tuple[int, int]:
    """Return a pipe of the minimum size: 1,024 of the default size exhaust the per-user quota."""
    pipe_fds = os.pipe()
    resize_pipe(pipe_fds[0], MIN_PIPE_BYTES)
    return pipe_fds


def wait_for_last_reply(fd: int) -> bool:
    """Block for up to LAST_REPLY_TIMEOUT until `fd` is readable, and return whether it is.

    `fd` belongs to the guest that received the last request of a batch. Waking for every reply
    would preempt a guest, and double the cost of a step.
    """
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(1000 * LAST_REPLY_TIMEOUT))


async def wait_with_timeout[T](
    timeout: float,
    wait: Callable[..., Awaitable[T]],
    *arguments: Any,
    is_paused: Callable[[], bool] = lambda: False,
) -> T:
    """Return `await wait(*arguments)`, or raise GuestLost after `timeout` seconds.

    `wait` is cancelled and called again every second, so it must be safe to retry. A suspension of
    this process therefore counts as at most one second. A second that ends while `is_paused()` is
    true does not count.
    """
    remaining_seconds = timeout
    while remaining_seconds > 0:
        with anyio.move_on_after(min(remaining_seconds, 1.0)):
            return await wait(*arguments)
        if not is_paused():
            remaining_seconds -= 1.0
    raise GuestLost(Fault.from_timeout(timeout).message)


class Channel:
    """A stream to a guest, over two pipes (which are faster than a socket) or over one socket."""

    fd_socket: socket.socket | None = None  # Passes file descriptors to a forked guest.
    # While this is positive, the guest waits for the host, and no timeout runs.
    host_wait_count = 0
    _read_size = _READ_BYTES  # A large buffer is slow to allocate, so only bulk data gets one.

    def __init__(self, read_fd: int, write_fd: int) -> None:
        self.read_fd, self.write_fd = read_fd, write_fd
        self.reader = FrameReader()
        self._frames: deque[Frame] = deque()
        for fd in {read_fd, write_fd}:
            os.set_blocking(fd, False)

    @classmethod
    def create_with_pipes(cls) -> tuple[Channel, list[int]]:
        """Return a new channel, and the guest's ends of its pipes as `[read_fd, write_fd]`."""
        guest_read_fd, write_fd = create_small_pipe()
        read_fd, guest_write_fd = create_small_pipe()
        return cls(read_fd, write_fd), [guest_read_fd, guest_write_fd]

    @contextlib.contextmanager
    def suspend_timeouts(self) -> Iterator[None]:
        """Exclude the block, in which the guest waits for the host, from its timeouts."""
        self.host_wait_count += 1
        try:
            yield
        finally:
            self.host_wait_count -= 1

    def send_shared_buffer(self, size: int) -> bool:
        """Pass a shared reply buffer of `size` bytes to an idle guest. Return whether it was sent.

        If it was, the next request must tell the guest to map it.
        """
        if self.fd_socket is None:
            return False
        try:
            with open(linux.create_memfd("reply-buffer"), "r+b") as file:
                file.truncate(size)
                # Otherwise the guest could truncate the file, and kill the host with SIGBUS.
                linux.seal_size(file.fileno())
                shared_buffer = memoryview(mmap.mmap(file.fileno(), size))
                socket.send_fds(self.fd_socket, [b"."], [file.fileno()])
        except OSError:  # Replies still work over the pipe.
            return False
        self.reader.set_shared_buffer(shared_buffer)
        return True

    def write_nowait(self, buffers: Sequence[RawBytes]) -> int:
        """Write as much as is possible without waiting, and return the byte count."""
        try:
            return os.writev(self.write_fd, buffers)
        except OSError:  # `write_prefix` reports a lost guest.
            return 0

    async def write_prefix(self, buffers: Sequence[RawBytes], timeout: float) -> int:
        """Write at least one byte of `buffers`, in order, and return the byte count."""
        while True:
            try:
                return os.writev(self.write_fd, buffers)
            except BlockingIOError:
                await wait_with_timeout(timeout, anyio.wait_writable, self.write_fd)
            except ConnectionError as error:
                raise GuestLost from error

    async def write(self, data: RawBytes, timeout: float) -> None:
        unsent = memoryview(data)
        while unsent:
            unsent = unsent[await self.write_prefix([unsent], timeout) :]

    async def read(self, size_hint: int | None = None) -> bytes:
        """Return the next data. A remote channel may return more than `size_hint` bytes."""
        await anyio.wait_readable(self.read_fd)
        with contextlib.suppress(ConnectionError):
            if data := os.read(self.read_fd, size_hint or self._read_size):
                self._read_size = MAX_PIPE_BYTES if len(data) >= _READ_BYTES else _READ_BYTES
                return data
        raise GuestLost

    async def send(self, message: list[Any], raw: bytes, timeout: float) -> None:
        await self.write(frames.pack_frame(CONTROL_ID, frames.pack_message(message), raw), timeout)

    async def receive(self, timeout: float) -> Frame:
        return await wait_with_timeout(
            timeout, self._read_frame, is_paused=lambda: self.host_wait_count > 0
        )

    async def _read_frame(self) -> Frame:
        while not self._frames:
            self._frames.extend(self.reader.feed(await self.read()))
        return self._frames.popleft()

    async def receive_reply(self, timeout: float, max_renewals: int = 0) -> tuple[bytes, RawBytes]:
        """Return the packed message and the raw bytes of the reply to a control request.

        The guest may restart `timeout` up to `max_renewals` times, by sending progress frames.
        """
        for _ in range(max_renewals + 1):
            request_id, message, raw = await self.receive(timeout)
            if request_id == CONTROL_ID:
                return message, raw
            if request_id != PROGRESS_ID:
                break
        raise frames.ProtocolError("expected the reply to a control request")

    async def receive_fields(self, timeout: float, max_renewals: int = 0) -> list[Any]:
        """Return the fields of a control reply, or raise GuestException if it holds an error."""
        message, _ = await self.receive_reply(timeout, max_renewals)
        match frames.unpack_message(message):
            case [[_, ReplyField.ERROR, error]]:
                raise GuestException(error)
            case list(fields):
                return fields
        raise frames.ProtocolError("a reply that is not a list of fields")

    async def request(
        self, message: list[Any], raw: bytes, timeout: float, max_renewals: int = 0
    ) -> list[Any]:
        """Send a control request, and return the fields of its reply."""
        await self.send(message, raw, timeout)
        return await self.receive_fields(timeout, max_renewals)

    def close(self) -> None:
        for fd in {self.read_fd, self.write_fd} - {-1}:
            os.close(fd)
        self.read_fd = self.write_fd = -1
        self.reader = FrameReader()  # Dropping the old reader frees the shared buffer.
