"""Gets tasks from the host one at a time, so that a guest holds only the task that it runs.

Each request uses a new connection, which starts with `ROLE_TASK_CATALOG`. Every message is msgpack
that follows a `MESSAGE_HEADER`, and a reply is `[error, value]`. The reply that selects a new task
is followed by its files, as `[path, mode, data]` messages, and then by a final reply. Consecutive
messages with the same path are parts of one file.
"""

import contextlib
import math
import os
import select
import stat
import struct
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from agentenv_guest.network.connections import HostConnector
from agentenv_guest.network.proxy_forwarder import ROLE_TASK_CATALOG
from agentenv_guest.protocol import frames
from agentenv_guest.protocol.stored_names import unpickle
from agentenv_guest.runtime import cancellation
from agentenv_guest.tasks.spec import TaskSpec

TASK_DIRECTORY = "/agentenv/task"
MESSAGE_HEADER = struct.Struct("<I")  # The size of the message.


class TaskUnavailableError(Exception):
    """The host cannot provide a task. It identifies this error by the name of the class."""


class TaskSelection(NamedTuple):
    task: TaskSpec
    skipped_names: list[str]  # The tasks that the seed selected first, but that are unavailable.


def pack_catalog_message(message: Any) -> bytes:
    data = frames.pack_message(message)
    return MESSAGE_HEADER.pack(len(data)) + data


def _unwrap_reply(reply: list[Any]) -> Any:
    error, value = reply
    if error:
        raise TaskUnavailableError(error)
    return value


def _remove_task_files() -> None:
    for parent, directory_names, file_names in os.walk(TASK_DIRECTORY, topdown=False):
        for path in (f"{parent}/{name}" for name in (*directory_names, *file_names)):
            (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)


def _write_entry(relative_path: str, mode: int, data: bytes) -> None:
    path = f"{TASK_DIRECTORY}/{relative_path}"
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if stat.S_ISLNK(mode):
        os.symlink(data, path)
        return
    if stat.S_ISDIR(mode):
        os.makedirs(path, exist_ok=True)
    else:
        with open(path, "ab") as file:
            file.write(data)
    os.chmod(path, stat.S_IMODE(mode))


class CatalogClient:
    def __init__(self, connect_to_host: HostConnector) -> None:
        self._connect_to_host = connect_to_host
        self._current_task: TaskSpec | None = None  # The task whose files are in TASK_DIRECTORY.

    @contextlib.contextmanager
    def _send_request(self, *request: Any) -> Iterator[Callable[[], Any]]:
        """Send `request`, and yield a function that returns the host's next message."""
        with self._connect_to_host() as connection, connection.makefile("rb") as reader:

            def receive_message() -> Any:
                if len(header := reader.read(MESSAGE_HEADER.size)) < MESSAGE_HEADER.size:
                    raise ConnectionResetError("the host closed the connection to its tasks")
                return frames.unpack_message(reader.read(*MESSAGE_HEADER.unpack(header)))

            connection.sendall(ROLE_TASK_CATALOG + pack_catalog_message(request))
            # The host stops a build that no connection is waiting for.
            cancellation.wait_for_fd(connection.fileno(), select.POLLIN, math.inf)
            yield receive_message

    def get_attribute(self, name: str) -> Any:
        with self._send_request("get", name) as receive_message:
            return _unwrap_reply(receive_message())

    def select_task(
        self, name: str | None, seed: int, excluded_names: Collection[str], next_seed: int | None
    ) -> TaskSelection:
        """Return the task `name`, or else the one for `seed`, once its image is ready.

        The host starts to build the image for `next_seed`.

        Raises:
            TaskUnavailableError: The task cannot be read or built, or its files cannot be stored.
            RequestCancelled: The host cancelled the request before the task was ready.
        """
        current_name = self._current_task and self._current_task.name
        # A seed may be too large for a msgpack integer.
        request = "select", name, f"{seed:x}", list(excluded_names), next_seed, current_name
        with self._send_request(*request) as receive_message:
            pickled_task, skipped_names = _unwrap_reply(receive_message())
            if pickled_task:
                self._current_task, task = None, unpickle(pickled_task)
                self._receive_files(task, receive_message)
                self._current_task = task
        assert self._current_task is not None
        return TaskSelection(self._current_task, skipped_names)

    def _receive_files(self, task: TaskSpec, receive_message: Callable[[], Any]) -> None:
        _remove_task_files()
        while len(message := receive_message()) == 3:
            try:
                _write_entry(*message)
            except OSError as error:
                raise TaskUnavailableError(
                    f"the files of the task {task.name!r} cannot be stored in its guest, whose "
                    f"disk_mb and memory_mb must exceed their size: {error}"
                ) from None
        _unwrap_reply(message)
