"""Engine discovery for `agentenv ps`.

Each engine serves its status on an abstract Unix socket, to processes of the same user only. An
abstract socket has no file, so a killed engine needs no cleanup.
"""

import contextlib
import json
import os
import re
import secrets
import socket
import struct
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import UNIXSocketStream

from agentenv.network.streams import STREAM_ERRORS

# Matches a line of /proc/net/unix. The groups are the socket's name, and the uid in that name.
_SOCKET_NAME_PATTERN = re.compile(rb" @(agentenv-(\d+)-[0-9a-f]{8})$", re.MULTILINE)
_PEER_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_RESPONSE_TIMEOUT = 10.0


def _get_peer_credentials(connection: socket.socket) -> tuple[int, int]:
    """Return the peer's pid and uid."""
    data = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    pid, uid, _ = _PEER_CREDENTIALS.unpack(data)
    return pid, uid


async def serve_status(get_status: Callable[[], Awaitable[dict[str, Any]]]) -> None:
    """Send the result of `get_status` as JSON to each client of this user, until cancelled."""
    with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as exit_stack:
        listener.bind(f"\0agentenv-{os.geteuid()}-{secrets.token_hex(4)}")
        listener.listen()
        listener.setblocking(False)
        # close() is not enough: a child that the trainer has forked would keep the socket open.
        exit_stack.callback(listener.shutdown, socket.SHUT_RDWR)
        while True:
            await anyio.wait_readable(listener)
            try:
                connection, _ = listener.accept()
            except OSError:  # such as EMFILE
                await anyio.sleep(1)
                continue
            with (
                connection,
                contextlib.suppress(*STREAM_ERRORS),
                anyio.move_on_after(_RESPONSE_TIMEOUT),
            ):
                _, peer_uid = _get_peer_credentials(connection)
                if peer_uid == os.geteuid():
                    async with await UNIXSocketStream.from_socket(connection) as stream:
                        await stream.send(json.dumps(await get_status()).encode())


def query_engines() -> Iterator[dict[str, Any]]:
    """Yield the status of each of this user's engines. A suspended engine has only its `pid`."""
    uid_by_socket_name = dict(_SOCKET_NAME_PATTERN.findall(Path("/proc/net/unix").read_bytes()))
    for socket_name, uid in uid_by_socket_name.items():
        if int(uid) != os.geteuid():
            continue
        with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(OSError, ValueError):
            connection.settimeout(_RESPONSE_TIMEOUT)
            connection.connect(b"\0" + socket_name)
            pid, peer_uid = _get_peer_credentials(connection)
            if peer_uid == os.geteuid():  # any user can bind a name that contains this uid
                try:
                    with connection.makefile("rb") as response:
                        yield {"pid": pid, **json.load(response)}
                except TimeoutError:
                    yield {"pid": pid}
