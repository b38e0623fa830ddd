"""Forwards a port of the trainer's loopback interface to a port in a sandbox."""

import contextlib
import socket
from collections.abc import Awaitable, Callable
from typing import Self

import anyio
from anyio.abc import ByteStream, SocketStream

from agentenv.errors import AgentEnvError
from agentenv.network.streams import STREAM_ERRORS
from agentenv.sandboxes.engine import MachineHandle

_HOST = "127.0.0.1"
_ACCEPT_RETRY_INTERVAL = 0.1
type _Connector = Callable[[], Awaitable[ByteStream]]


async def _copy_bidirectionally(client: ByteStream, server: ByteStream) -> None:
    """Copy until both directions have ended, or either has failed."""

    async def copy_direction(source: ByteStream, sink: ByteStream) -> None:
        try:
            async for data in source:
                await sink.send(data)
            await sink.send_eof()
        except STREAM_ERRORS:
            task_group.cancel_scope.cancel()

    async with anyio.create_task_group() as task_group:
        task_group.start_soon(copy_direction, client, server)
        await copy_direction(server, client)


async def _forward_connection(connection: socket.socket, connect: _Connector) -> None:
    with connection, contextlib.suppress(*STREAM_ERRORS, AgentEnvError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with await SocketStream.from_socket(connection) as client, await connect() as server:
            await _copy_bidirectionally(client, server)


async def _accept_connections(listener: socket.socket, connect: _Connector) -> None:
    async with anyio.create_task_group() as task_group:
        while True:
            await anyio.wait_readable(listener)
            try:
                task_group.start_soon(_forward_connection, listener.accept()[0], connect)
            except OSError:  # For example, this process is out of file descriptors.
                await anyio.sleep(_ACCEPT_RETRY_INTERVAL)


class AsyncPortForward:
    """A listener from `forward_port`. It stays open until it or its sandbox is closed.

    Attributes:
        host: The address that it listens on, which only this machine can reach.
        port: The port that it listens on.
    """

    def __init__(self, handle: MachineHandle, local_port: int, connect: _Connector) -> None:
        self._handle = handle  # The sandbox stays open while this object is referenced.
        machine = handle.machine
        self._cancel_scope = cancel_scope = anyio.CancelScope()
        self._closed = closed = anyio.Event()
        listener = socket.create_server((_HOST, local_port), backlog=socket.SOMAXCONN)
        listener.setblocking(False)
        self.host: str = _HOST
        self.port: int = listener.getsockname()[1]

        async def serve_until_closed() -> None:
            try:
                with listener, cancel_scope:
                    async with anyio.create_task_group() as task_group:
                        task_group.start_soon(_accept_connections, listener, connect)
                        await machine.stopped.wait()
                        task_group.cancel_scope.cancel()
            finally:
                closed.set()

        handle.engine.start_task(serve_until_closed)

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.port}"

    async def close(self) -> None:
        """Stop listening, and close its connections. Idempotent."""
        self._cancel_scope.cancel()
        await self._closed.wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self.close()
