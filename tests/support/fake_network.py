"""Replaces the host's resolver and routes, so that a test's names and addresses are on loopback."""

import contextlib
import ipaddress
import socket
import socketserver
import threading

import anyio

PUBLIC_ADDRESS = "93.184.216.34"
OTHER_PUBLIC_ADDRESS = "93.184.216.35"
ADDRESSES_BY_NAME = {
    "db.example.test": PUBLIC_ADDRESS,
    "other.example.test": OTHER_PUBLIC_ADDRESS,
    "private.example.test": "10.0.0.5",
    "metadata.example.test": "169.254.169.254",
    "loopback.example.test": "127.0.0.1",
}
PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


class FakeNetwork:
    """Records the host's `lookups` and `connections`. Every connection goes to 127.0.0.1."""

    def __init__(self, monkeypatch):
        self.lookups, self.connections = [], []
        self._connect_tcp = anyio.connect_tcp
        monkeypatch.setattr(anyio, "getaddrinfo", self._resolve_host)
        monkeypatch.setattr(anyio, "connect_tcp", self._connect_to_loopback)
        for name in PROXY_VARIABLES:
            monkeypatch.delenv(name, raising=False)

    async def _resolve_host(self, host, port, **options):
        self.lookups.append(host)
        try:
            address = str(ipaddress.ip_address(ADDRESSES_BY_NAME.get(host, host)))
        except ValueError:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known") from None
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port))]

    async def _connect_to_loopback(self, host, port, **options):
        self.connections.append((host, port))
        return await self._connect_tcp("127.0.0.1", port, **options)


@contextlib.contextmanager
def run_tcp_server(handle_connection):
    """Yield the loopback port of a server that calls `handle_connection` with each socket."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                handle_connection(self.request)

    class Server(socketserver.ThreadingTCPServer):
        request_queue_size = socket.SOMAXCONN

    with Server(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
            thread.join()


def echo_data(connection):
    """Echo until end of file, and then send a period."""
    while data := connection.recv(1 << 16):
        connection.sendall(data)
    connection.sendall(b".")
