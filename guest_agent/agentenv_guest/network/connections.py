"""Socket handling that the proxy forwarder and the service forwarder share."""

import contextlib
import socket
import struct
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from threading import Thread

HostConnector = Callable[[], socket.socket]  # Opens a connection to the host's proxy.
CHUNK_BYTES = 1 << 16
_THREAD_STACK_BYTES = 256 << 10


def format_http_head(start_line: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Serialize an HTTP start line and headers.

    h11 cannot replace this: it sends only HTTP/1.1, and a task guest does not have it.
    """
    return b"\r\n".join([start_line, *map(b": ".join, headers), b"", b""])


def disable_nagle(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def reset_on_close(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def start_thread(target: Callable[[], object]) -> Thread:
    # Imported here, because its fork handler would slow every fork of the guest server.
    import threading

    (thread := threading.Thread(target=target)).start()
    return thread


class ConnectionPool:
    """Handles each connection in its own thread, up to `max_connections` at a time.

    It sets the stack size of the process's threads, so create it only in a forwarder process.
    """

    def __init__(self, max_connections: int) -> None:
        import threading

        threading.stack_size(_THREAD_STACK_BYTES)
        self._free_slots = threading.Semaphore(max_connections)

    def submit(self, handler: Callable[[socket.socket], None], connection: socket.socket) -> None:
        """Run `handler` in a new thread once a slot is free, and then close `connection`."""
        self._free_slots.acquire()
        start_thread(partial(self._run_handler, handler, connection))

    def serve(self, handler: Callable[[socket.socket], None], listener: socket.socket) -> NoReturn:
        while True:
            self.submit(handler, listener.accept()[0])

    def _run_handler(
        self, handler: Callable[[socket.socket], None], connection: socket.socket
    ) -> None:
        try:
            with connection, contextlib.suppress(OSError):
                handler(connection)
        finally:
            self._free_slots.release()
