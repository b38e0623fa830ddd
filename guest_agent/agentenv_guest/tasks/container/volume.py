"""The guest's volume: a directory on disk that outlives the guest, and holds what containers write.

VOLUME/NAME/upper     the upper layer of one container
VOLUME/resume         the `ResumeRecord`
VOLUME/mount-server   the socket of the host's mount server, if the host runs as root
VOLUME/id             a symlink whose target identifies the volume to that server
"""

import contextlib
import os
import signal
import socket
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentenv_guest.protocol import frames
from agentenv_guest.system import fork_server, linux, volume_drive
from agentenv_guest.tasks import VOLUME_DIRECTORY

MOUNT_SERVER_SOCKET = "mount-server"
ID_LINK = "id"
_DIRECTORY_PREFIX = "container-"
_SERVICE_INFIX = "-service-"
_MAX_ENTRIES_REMOVED_INLINE = 64


def format_service_directory(main_directory_name: str, service_index: int) -> str:
    """Return the directory name of a Compose service, which is kept with its main container's."""
    return f"{main_directory_name}{_SERVICE_INFIX}{service_index}"


def _get_main_directory(name: str) -> str:
    return name.partition(_SERVICE_INFIX)[0]


def _remove_small_tree(path: str) -> bool:
    """Remove a tree, or a part of it if it has many entries. Return whether it is gone."""
    directories, entry_count = [path], 0
    for directory in directories:
        with os.scandir(directory) as entries:
            for entry in entries:
                if (entry_count := entry_count + 1) > _MAX_ENTRIES_REMOVED_INLINE:
                    return False
                if entry.is_dir(follow_symlinks=False):
                    directories.append(entry.path)
                else:
                    os.unlink(entry.path)
    for directory in reversed(directories):
        os.rmdir(directory)
    return True


class Volume:
    """Creates and removes the containers' directories, and is the client of the mount server."""

    def __init__(self, is_microvm: bool) -> None:
        self.has_mount_server = os.path.exists(f"{VOLUME_DIRECTORY}/{MOUNT_SERVER_SOCKET}")
        self._is_microvm = is_microvm

    def create_directory(self, max_bytes: int, name: str | None = None) -> str:
        """Create a container's directory, and return its name. Only a microVM enforces its size.

        A `name` from `format_service_directory` shares `max_bytes` with its main container.
        """
        name = name or _DIRECTORY_PREFIX + os.urandom(4).hex()
        os.mkdir(path := f"{VOLUME_DIRECTORY}/{name}")
        if self._is_microvm:
            project_path = f"{VOLUME_DIRECTORY}/{_get_main_directory(name)}"
            volume_drive.limit_directory(path, max_bytes, os.stat(project_path).st_ino)
        return name

    def remove_directory(self, name: str) -> None:
        """Remove a container's directory. A large one is removed while the next episode runs."""
        path = f"{VOLUME_DIRECTORY}/{name}"
        with contextlib.suppress(OSError):
            if _remove_small_tree(path):
                return
        # The guest's init adopts a background job. A microVM's next container needs the space.
        script = 'rm -rf "$0"' if self._is_microvm else 'rm -rf "$0" &'
        os.waitpid(
            os.posix_spawnp("sh", ["sh", "-c", script, path], {"PATH": os.environ["PATH"]}), 0
        )

    def remove_other_directories(self, kept_name: str) -> None:
        """Remove what the volume's previous guest had not finished removing."""
        for name in os.listdir(VOLUME_DIRECTORY):
            is_kept = _get_main_directory(name) == _get_main_directory(kept_name)
            if name.startswith(_DIRECTORY_PREFIX) and not is_kept:
                self.remove_directory(name)

    def call_mount_server(self, operation: str, *arguments: Any) -> fork_server.HandlerResult:
        """Send a request to `agentenv.backends.sandbox.mount_server`, or raise OSError.

        The server's queue has 10 entries. Blocking senders are woken one at a time and in order,
        whereas all that poll are woken for each entry. The host times out the whole request.
        """
        volume_id = os.readlink(f"{VOLUME_DIRECTORY}/{ID_LINK}")
        request = frames.pack_message([operation, volume_id, *arguments])
        reply_socket, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with reply_socket, linux.block_signals([signal.SIGALRM]):
            with server_end, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as request_socket:
                request_socket.connect(f"{VOLUME_DIRECTORY}/{MOUNT_SERVER_SOCKET}")
                socket.send_fds(request_socket, [request], [server_end.fileno()])
            packet, fds, *_ = socket.recv_fds(reply_socket, fork_server.MAX_PACKET_BYTES, 1)
        match frames.unpack_message(packet) if packet else ["error", "it exited"]:
            case ["ok", value]:
                return value, fds
            case reply:
                raise OSError(f"the mount server could not {operation} a layer: {reply[-1]}")


class ArchiveSpool:
    """Holds the chunks of an archive until a container exists to apply them to.

    In a volume each is a file, which is removed once read, so the data is never stored twice.
    """

    def __init__(self, has_volume: bool) -> None:
        self._has_volume = has_volume
        self._chunks: deque[bytes | Path] = deque()

    def append(self, chunk: bytes) -> None:
        if self._has_volume:
            (path := Path(VOLUME_DIRECTORY, f"chunk-{len(self._chunks)}")).write_bytes(chunk)
        self._chunks.append(path if self._has_volume else chunk)

    def clear(self) -> None:
        deque(self.take_chunks(), maxlen=0)

    def take_chunks(self) -> Iterator[bytes]:
        while self._chunks:
            if isinstance(chunk := self._chunks.popleft(), Path):
                yield chunk.read_bytes()
                chunk.unlink()
            else:
                yield chunk
