"""The client of a fork server. `agentenv_guest.system.fork_server` describes the protocol."""

import contextlib
import os
import socket
from collections.abc import Iterator, Sequence
from typing import Any

import anyio

from agentenv.backends.channel import GuestLost, wait_with_timeout
from agentenv.backends.processes import Process
from agentenv.errors import BackendError
from agentenv.utils.text import escape_controls
from agentenv_guest.protocol import frames
from agentenv_guest.system.fork_server import MAX_FDS, MAX_PACKET_BYTES

# A process in uninterruptible sleep does not exit on SIGKILL.
_KILL_TIMEOUT = 10.0


class ForkServerLost(Exception):
    """The fork server has died."""


class ForkServerTimeout(ForkServerLost):
    """The fork server did not reply in time. The caller must kill it."""


class RequestRefused(BackendError):
    """The fork server's handler raised `linux.RefusedError`."""

    errno: int | None = None


@contextlib.contextmanager
def closing_fds(*fds: int) -> Iterator[list[int]]:
    """Yield `fds` as a list, and close them on exit."""
    try:
        yield list(fds)
    finally:
        for fd in fds:
            os.close(fd)


async def wait_for_exit(process: Process, timeout: float) -> bool:
    """Return whether `process` exited within `timeout` seconds."""
    if (pidfd := process.open_pidfd()) is not None:
        with closing_fds(pidfd):
            try:
                await wait_with_timeout(timeout, anyio.wait_readable, pidfd)
            except GuestLost:
                return False
    return True


async def kill_and_wait(process: Process) -> None:
    process.kill()
    await wait_for_exit(process, _KILL_TIMEOUT)


class ForkServerClient:
    """Sends requests to a fork server. The creator passes `server_socket` to that server."""

    def __init__(self) -> None:
        self._socket, self.server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        self._wait_lock = anyio.Lock()  # Only one task at a time may wait on a socket.

    async def send_request(
        self, *request: Any, timeout: float, fds: Sequence[int] = ()
    ) -> tuple[Any, list[int]]:
        """Return the reply's value and its file descriptors, which the caller must close.

        `timeout` applies to both the send and the wait for the reply, and excludes time during
        which this process is suspended.

        Raises:
            ForkServerLost: The server died, or timed out (`ForkServerTimeout`).
            BackendError: The request is too large, or its handler failed.
        """
        packet = frames.pack_message(request)
        if len(packet) > MAX_PACKET_BYTES:  # The server would receive it truncated.
            raise BackendError(
                "cannot start a guest: its environment variables and sys.path take "
                f"{len(packet):,} bytes, but the limit is {MAX_PACKET_BYTES:,}"
            )
        reply_socket, server_reply_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with reply_socket:
            try:
                with server_reply_socket:
                    request_fds = [server_reply_socket.fileno(), *fds]
                    await wait_with_timeout(timeout, self._send_packet, packet, request_fds)
                await wait_with_timeout(timeout, anyio.wait_readable, reply_socket)
            except GuestLost:
                raise ForkServerTimeout(
                    f"did not answer the request {request[0]!r} within {timeout:g} s"
                ) from None
            reply, reply_fds, _, _ = socket.recv_fds(reply_socket, MAX_PACKET_BYTES, MAX_FDS)
        for fd in reply_fds:
            os.set_inheritable(fd, False)
        match frames.unpack_message(reply) if reply else None:
            case ["ok", value]:
                return value, reply_fds
            case ["refused", int() | None as error_number, str(reason)]:
                error = RequestRefused(f"cannot start a guest: {escape_controls(reason)}")
                error.errno = error_number
                raise error
            case ["error", str(reason)]:
                raise BackendError(f"cannot start a guest: {escape_controls(reason)}")
        raise ForkServerLost

    async def _send_packet(self, packet: bytes, fds: list[int]) -> None:
        while True:
            try:
                socket.send_fds(self._socket, [packet], fds)
                return
            except BlockingIOError:
                async with self._wait_lock:
                    await anyio.wait_writable(self._socket)
            except OSError as error:
                if isinstance(error, ConnectionError) or self._socket.fileno() < 0:
                    raise ForkServerLost from error
                raise

    def close(self) -> None:
        self._socket.close()
        self.server_socket.close()
