"""Serves proxy requests for a container's own hosts, which `no_proxy` does not always cover.

BusyBox's wget ignores that variable, and a name can be added to /etc/hosts after it was set.
"""

import contextlib
import os
import re
import select
import socket
from collections.abc import Collection

from agentenv_guest.network.connections import CHUNK_BYTES, format_http_head

_REQUEST_LINE_PATTERN = re.compile(
    rb"(?P<method>\S+) (?:http://)?\[?(?P<host>(?<=\[)[0-9a-f:]+|[\w.-]+)\]?(?::(?P<port>\d{1,5}))?"
    rb"(?:/|(?=[? ]))(?P<path_and_version>\S* HTTP/1\.\d)",
    re.IGNORECASE,
)
_LOOPBACK_ENTRIES = "127.0.0.1 localhost 0.0.0.0\n::1 localhost\n"
_MAX_HOSTS_BYTES = 1 << 20
_TUNNEL_RESPONSE = format_http_head(b"HTTP/1.1 200 Connected", [])
_FAILURE_RESPONSE = format_http_head(
    b"HTTP/1.1 502 Connection refused", [(b"Content-Length", b"0"), (b"Connection", b"close")]
)


def _read_hosts_file(root_fd: int) -> str:
    """Read the container's /etc/hosts, following no symlink, since one could leave its root."""
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, etc_fd := os.open("etc", flags | os.O_DIRECTORY, dir_fd=root_fd))
        stack.callback(os.close, hosts_fd := os.open("hosts", flags, dir_fd=etc_fd))
        return os.pread(hosts_fd, _MAX_HOSTS_BYTES, 0).decode(errors="replace").lower()
    return ""


def _get_family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _has_local_route(address: str) -> bool:
    """Only TCP is redirected to the host, so UDP can connect only to loopback and to peers."""
    with contextlib.suppress(OSError, ValueError):
        socket.inet_pton(family := _get_family(address), address)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))
            return True
    return False


def _list_local_addresses(root_fd: int, host: str) -> list[str]:
    lines = (_LOOPBACK_ENTRIES + _read_hosts_file(root_fd)).splitlines()
    entries = (line.partition("#")[0].split() for line in lines if host in line)
    addresses = dict.fromkeys(entry[0] for entry in entries if host in entry)
    return list(filter(_has_local_route, addresses))


def _connect_locally(addresses: list[str], port: int) -> socket.socket | None:
    for address in addresses:
        server = socket.socket(_get_family(address))
        with contextlib.suppress(OSError, OverflowError):
            server.connect((address, port))
            return server
        server.close()
    return None


def _copy_until_server_closes(client: socket.socket, server: socket.socket) -> None:
    peers = {client: server, server: client}
    while server in peers:
        for source in select.select(list(peers), [], [])[0]:
            if data := source.recv(CHUNK_BYTES):
                peers[source].sendall(data)
            else:
                peers.pop(source).shutdown(socket.SHUT_WR)


def _rewrite_head(match: re.Match[bytes], header_lines: list[bytes]) -> bytes:
    """Return the head for the server, without the grader's proxy password."""
    is_upgrade = any(line.lower().startswith(b"upgrade:") for line in header_lines)
    lines = [
        b"%b /%b" % (match["method"], match["path_and_version"]),
        *(
            line
            for line in header_lines
            if not line.lower().startswith((b"proxy-", b"connection:"))
        ),
        b"Connection: upgrade" if is_upgrade else b"Connection: close",
    ]
    return b"\r\n".join([*lines, b"", b""])


def try_serve_request(
    client: socket.socket, data: bytes, root_fd: int, allowed_hosts: Collection[str]
) -> bool:
    """Serve the request that starts with `data` if its host is local, and return whether it is.

    `root_fd` is the container's root directory. `allowed_hosts` always go to the host's proxy.
    """
    head, separator, body = data.partition(b"\r\n\r\n")
    request_line, *header_lines = head.split(b"\r\n")
    match = _REQUEST_LINE_PATTERN.fullmatch(request_line)
    if not (separator and match) or (host := match["host"].decode().lower()) in allowed_hosts:
        return False
    if not (addresses := _list_local_addresses(root_fd, host)):
        return False
    if (server := _connect_locally(addresses, int(match["port"] or 80))) is None:
        client.sendall(_FAILURE_RESPONSE)
        return True
    with server:
        if match["method"] == b"CONNECT":
            client.sendall(_TUNNEL_RESPONSE)
            server.sendall(body)
        else:
            server.sendall(_rewrite_head(match, header_lines) + body)
        _copy_until_server_closes(client, server)
    return True
