"""Keeps the tail of each guest's output. One task drains every pipe, so that no guest blocks."""

import contextlib
import logging
import os
import select
from collections.abc import Callable

import anyio

from agentenv.backends.channel import create_small_pipe
from agentenv.utils.text import indent_output
from agentenv_guest.system.pipes import MIN_PIPE_BYTES, resize_pipe

TAIL_BYTES = 16 << 10
_GROWN_PIPE_BYTES = 1 << 18
_MAX_LINE_LENGTH = 500
logger = logging.getLogger("agentenv")


class GuestOutput:
    """The last TAIL_BYTES of a guest's stdout and stderr. `listener` receives all new data."""

    def __init__(self, name: str, fd: int) -> None:
        self.name, self.fd = name, fd
        self.tail = b""
        self.listener: Callable[[bytes], None] | None = None

    def append(self, data: bytes) -> None:
        self.tail = (self.tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
        if self.listener:
            self.listener(data)
        if data and logger.isEnabledFor(logging.DEBUG):
            text = data[-TAIL_BYTES:].decode(errors="replace")
            logger.debug("%s printed:%s", self.name, indent_output(text))

    def format_last_lines(self, line_count: int = 30) -> str:
        """Return the last lines as a suffix for an error message, or "" if there is no output."""
        lines = self.tail.decode(errors="replace").rstrip().splitlines()[-line_count:]
        text = "\n".join(line[-_MAX_LINE_LENGTH:] for line in lines)
        return f" Its last output:{indent_output(text)}" if text else ""


class OutputDrain:
    """Reads the output pipes of all guests and helper processes, through one epoll instance."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._outputs: dict[int, GuestOutput] = {}

    def open_output(self, name: str) -> tuple[GuestOutput, int]:
        """Return a new output and its pipe's write end, which the caller passes on and closes."""
        read_fd, write_fd = create_small_pipe()
        os.set_blocking(read_fd, False)
        self._outputs[read_fd] = output = GuestOutput(name, read_fd)
        self._epoll.register(read_fd, select.EPOLLIN)
        return output, write_fd

    def read_pending(self, output: GuestOutput) -> None:
        """Append the data in `output`'s pipe, without blocking. Does nothing once it is closed."""
        if self._outputs.get(output.fd) is not output:
            return
        with contextlib.suppress(BlockingIOError):
            data = os.read(output.fd, _GROWN_PIPE_BYTES)
            output.append(data)
            if not data:
                self._close_pipe(output)
            elif len(data) == MIN_PIPE_BYTES:  # The writer filled the pipe.
                resize_pipe(output.fd, _GROWN_PIPE_BYTES)

    def close_output(self, output: GuestOutput) -> None:
        """Read the pending data of `output`, and close its pipe."""
        self.read_pending(output)
        if self._outputs.get(output.fd) is output:
            self._close_pipe(output)

    def _close_pipe(self, output: GuestOutput) -> None:
        del self._outputs[output.fd]
        self._epoll.unregister(output.fd)
        os.close(output.fd)

    async def run(self) -> None:
        while True:
            await anyio.wait_readable(self._epoll.fileno())
            for fd, _ in self._epoll.poll(0):
                self.read_pending(self._outputs[fd])

    def close(self) -> None:
        for output in list(self._outputs.values()):
            self._close_pipe(output)
        self._epoll.close()
