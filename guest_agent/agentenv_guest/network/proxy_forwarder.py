"""Forwards HTTP proxy connections from the guest's loopback interface to the host.

A guest has no other network interface. The forwarder enforces nothing: the host's proxy applies the
policy that the connection's first byte, its role, selects. The proxy replies with a
`STATUS_HEADER`, the refused host if there is one, and then the HTTP response.
"""

import base64
import contextlib
import gc
import os
import select
import signal
import socket
import struct
from collections.abc import Callable, Collection
from enum import IntEnum
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

from agentenv_guest.network.connections import (
    CHUNK_BYTES,
    ConnectionPool,
    HostConnector,
    disable_nagle,
    format_http_head,
    start_thread,
)
from agentenv_guest.system import fork_server, linux

if TYPE_CHECKING:
    from agentenv_guest.network.transparent_forwarder import TransparentForwarder

PORT = 13128
URL = f"http://127.0.0.1:{PORT}"
ROLE_AGENT, ROLE_GRADER = b"a", b"g"
ROLE_TASK_CATALOG = b"t"  # The guest server's own request, which is not network traffic.
STATUS_HEADER = struct.Struct("<BB")  # a ProxyStatus, and the length of the host name that follows
# The reason phrase of a refusal, before the host. Task observations show it, so it cannot change.
REFUSAL_REASON_PREFIX = "AgentENV refuses "
MAX_CONNECTIONS = 48
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "agentenv")
_AUTHENTICATION_REQUIRED_RESPONSE = format_http_head(
    b"HTTP/1.1 407 Proxy Authentication Required",
    [
        (b"Proxy-Authenticate", b"Basic realm=grader"),
        (b"Content-Length", b"0"),
        (b"Connection", b"close"),
    ],
)


class ProxyStatus(IntEnum):
    CONNECTED = 0
    FAILED = 1  # a malformed request, or an unreachable host
    REFUSED = 2  # by the network policy


def pack_status(status: ProxyStatus, refused_host: str = "") -> bytes:
    host = refused_host.encode()[:255]
    return STATUS_HEADER.pack(status, len(host)) + host


def get_proxy_env_vars(
    url: str, allowed_hosts: Collection[str], extra_local_hosts: Collection[str] = ()
) -> dict[str, str]:
    """Return the environment variables that send HTTP clients to the proxy at `url`.

    Loopback names and `extra_local_hosts` bypass the proxy and reach the guest itself, unless they
    are in `allowed_hosts`, where they refer to the host.
    """
    local_hosts = dict.fromkeys((*_LOOPBACK_HOSTS, *extra_local_hosts))
    no_proxy = ",".join(name for name in local_hosts if name not in allowed_hosts)
    lowercase_vars = {"http_proxy": url, "https_proxy": url, "no_proxy": no_proxy}
    return lowercase_vars | {name.upper(): value for name, value in lowercase_vars.items()}


def _receive_refused_host(proxy: socket.socket) -> bytes:
    """Read the proxy's status, and return the refused host, or b"" if it is not REFUSED."""
    header = proxy.recv(STATUS_HEADER.size, socket.MSG_WAITALL)
    if len(header) < STATUS_HEADER.size:
        return b""
    status, host_length = STATUS_HEADER.unpack(header)
    return proxy.recv(host_length, socket.MSG_WAITALL) if status == ProxyStatus.REFUSED else b""


def _write_report(report_fd: int, refused_host: bytes) -> None:
    with contextlib.suppress(BlockingIOError):
        os.write(report_fd, refused_host + b"\n")


def _copy_bidirectionally(client: socket.socket, proxy: socket.socket, report_fd: int) -> None:
    """Copy between `client` and `proxy` until either closes.

    The proxy's status is not copied. It becomes one line on `report_fd`: the refused host, or an
    empty line if the request was not refused.
    """
    peers = {client: proxy, proxy: client}
    has_status = False
    while True:
        for source in select.select(list(peers), [], [])[0]:
            if source is proxy and not has_status:
                has_status = True
                _write_report(report_fd, _receive_refused_host(proxy))
            elif data := source.recv(CHUNK_BYTES):
                peers[source].sendall(data)
            else:  # vsock does not support half-close.
                return


def _forward_connections(
    listener: socket.socket,
    connect_to_host: HostConnector,
    report_fd: int,
    credentials: bytes,
    try_local_request: Callable[[socket.socket, bytes], bool],
) -> None:
    """Forward each connection whose request head contains `credentials`, which may be empty."""

    def forward_connection(client: socket.socket) -> None:
        disable_nagle(client)
        head = b""
        while b"\r\n\r\n" not in head and len(head) < CHUNK_BYTES:
            if not (chunk := client.recv(CHUNK_BYTES)):
                break
            head += chunk
        if credentials not in head:
            client.sendall(_AUTHENTICATION_REQUIRED_RESPONSE)
        elif head and not try_local_request(client, head):
            with connect_to_host() as proxy:
                proxy.sendall((ROLE_GRADER if credentials else ROLE_AGENT) + head)
                _copy_bidirectionally(client, proxy, report_fd)

    ConnectionPool(MAX_CONNECTIONS).serve(forward_connection, listener)


def _open_transparent_forwarder(
    connect_to_host: HostConnector, report_fd: int
) -> TransparentForwarder | None:
    """Return None on a kernel that cannot redirect connections, where the HTTP proxy remains."""
    # Imported here, because a guest without network access does not need it.
    from agentenv_guest.network.transparent_forwarder import TransparentForwarder

    try:
        return TransparentForwarder(connect_to_host, partial(_write_report, report_fd))
    except OSError as error:
        message = f"agentenv: plain TCP and DNS need the kernel module nft_tproxy ({error})\n"
        os.write(2, message.encode())
        return None


def _close_other_fds(kept_fds: Collection[int]) -> None:
    """Unlike `linux.keep_only_fds`, this accepts numbers that are not open."""
    gc.freeze()  # A collected file object would close a number that has been reused.
    for previous_fd, fd in pairwise(sorted(kept_fds)):
        if previous_fd + 1 < fd:
            linux.close_fd_range(previous_fd + 1, fd - 1)
    linux.close_fd_range(max(kept_fds) + 1)


def kill_child(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


class ProxyForwarder:
    """A child process that forwards proxy connections, and its reports on their status.

    A grader's forwarder requires a password, because the agent's processes may still be running.
    One that `is_transparent` also forwards plain TCP and DNS, under the agent's policy. Given a
    container's `root_fd`, it serves requests for that container's own hosts itself.
    """

    def __init__(
        self,
        connect_to_host: HostConnector,
        for_grader: bool = False,
        is_transparent: bool = False,
        root_fd: int | None = None,
    ) -> None:
        self._report_read_fd, report_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._reports = b""
        self._root_fd = root_fd
        self._allowed_hosts_fd = linux.create_memfd("hosts")  # The child reads it per request.
        userinfo = f"grader:{os.urandom(16).hex()}" if for_grader else ""
        credentials = base64.b64encode(userinfo.encode())
        with socket.create_server(("127.0.0.1", 0 if for_grader else PORT)) as listener:
            port = listener.getsockname()[1]
            self.url = f"http://{userinfo}@127.0.0.1:{port}" if for_grader else URL
            transparent = (
                _open_transparent_forwarder(connect_to_host, report_fd) if is_transparent else None
            )
            self.is_transparent = transparent is not None
            transparent_sockets = transparent.sockets if transparent else ()

            def run_forwarder() -> None:
                if is_transparent:
                    # It can start while processes run, and must not hold their pipes open.
                    socket_fds = [item.fileno() for item in (listener, *transparent_sockets)]
                    own_fds = (report_fd, self._allowed_hosts_fd, root_fd or 0, *socket_fds)
                    _close_other_fds({0, 1, 2, fork_server.GUEST_FDS[2], *own_fds})
                if transparent:
                    start_thread(transparent.serve)
                _forward_connections(
                    listener, connect_to_host, report_fd, credentials, self._try_local_request
                )

            self._pid = fork_server.fork_child(run_forwarder)
        for transparent_socket in transparent_sockets:
            transparent_socket.close()
        os.close(report_fd)

    def set_allowed_hosts(self, allowed_hosts: Collection[str]) -> None:
        """Send requests for these hosts to the host's proxy, even if they are local."""
        os.pwrite(self._allowed_hosts_fd, f"{' '.join(allowed_hosts)}\n".encode(), 0)

    def _try_local_request(self, client: socket.socket, head: bytes) -> bool:
        if self._root_fd is None:
            return False
        from agentenv_guest.network.local_requests import try_serve_request

        data = os.pread(self._allowed_hosts_fd, os.fstat(self._allowed_hosts_fd).st_size, 0)
        allowed_hosts = data.decode().partition("\n")[0].split()
        return try_serve_request(client, head, self._root_fd, allowed_hosts)

    def _read_reports(self) -> list[bytes]:
        with contextlib.suppress(BlockingIOError):
            self._reports += os.read(self._report_read_fd, CHUNK_BYTES)
        return self._reports.splitlines()

    def clear_reports(self) -> None:
        self._read_reports()
        self._reports = b""

    def has_network_traffic(self) -> bool:
        return b"" in self._read_reports()

    def get_refused_hosts(self) -> list[str]:
        return sorted({name.decode(errors="replace") for name in self._read_reports() if name})

    def close(self) -> None:
        kill_child(self._pid)
        os.close(self._report_read_fd)
        os.close(self._allowed_hosts_fd)


def start_detached(start_forwarder: Callable[[], object]) -> None:
    """Call `start_forwarder` in a temporary child, so that the forwarder is orphaned.

    A guest with a child process cannot create a fork checkpoint. OSError is ignored, because
    binding the port fails if the forwarder is already running.
    """

    def try_start() -> None:
        with contextlib.suppress(OSError):
            start_forwarder()

    os.waitpid(fork_server.fork_child(try_start), 0)
