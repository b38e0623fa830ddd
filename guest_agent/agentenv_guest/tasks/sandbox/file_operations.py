"""The file operations, which run in a helper process inside the container, as the caller's user.

Each reads data from descriptor 0, writes data or records to descriptor 1, and returns a value.
"""

import contextlib
import errno
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from agentenv_guest.protocol.sandbox_jobs import pack_record
from agentenv_guest.system import file_tree, tree_stream
from agentenv_guest.system.blocking_io import write_all
from agentenv_guest.system.pipes import MAX_PIPE_BYTES, resize_pipe
from agentenv_guest.tasks.container import process_setup
from agentenv_guest.tasks.sandbox.watcher import watch_directory

_INPUT_FD, _OUTPUT_FD = 0, 1
_CHUNK_BYTES = 1 << 18
_MIN_SPLICE_BYTES = 1 << 16

_read_names = cache(process_setup.read_names)


def _create_parents(path: str) -> None:
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path) from None


@cache
def _get_relay_pipe() -> tuple[int, int]:
    read_fd, write_fd = os.pipe()
    resize_pipe(read_fd, MAX_PIPE_BYTES)
    return read_fd, write_fd


def _splice_data(source_fd: int, target_fd: int, size: int) -> int:
    """Move `size` bytes, or fewer at the end of `source_fd`. Return how many are missing.

    The kernel locks a pipe while `splice` waits for a disk. The data therefore passes through a
    pipe of this process, so that the guest's event loop never waits for that lock.
    """
    read_fd, write_fd = _get_relay_pipe()
    while size and (relayed_bytes := os.splice(source_fd, write_fd, min(size, MAX_PIPE_BYTES))):
        size -= relayed_bytes
        while relayed_bytes:
            relayed_bytes -= os.splice(read_fd, target_fd, relayed_bytes)
    return size


def read_file(path: str) -> None:
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        write_all(_OUTPUT_FD, pack_record([size]))
        if size >= _MIN_SPLICE_BYTES:
            _splice_data(file.fileno(), _OUTPUT_FD, size)
        while data := file.read(_CHUNK_BYTES):  # A file in /proc has no size, and a log may grow.
            write_all(_OUTPUT_FD, data)


def write_file(path: str, mode: int | None) -> None:
    _create_parents(path)
    with open(path, "wb", buffering=0) as file:
        if mode is not None:
            os.fchmod(file.fileno(), mode)
        while data := os.read(_INPUT_FD, _CHUNK_BYTES):
            write_all(file.fileno(), data)
            # A device or a file in /proc has no size, and may not support `splice`.
            if os.fstat(file.fileno()).st_size >= _MIN_SPLICE_BYTES:
                _splice_data(_INPUT_FD, file.fileno(), sys.maxsize)


def send_tree(path: str) -> None:
    with open(_OUTPUT_FD, "wb", _CHUNK_BYTES, closefd=False) as output:
        for part in tree_stream.iter_tree_parts(path):
            if isinstance(part, bytes):
                output.write(part)
                continue
            file, size = part
            if size < _MIN_SPLICE_BYTES:
                missing_bytes = size - output.write(file.read(size))
            else:
                output.flush()
                missing_bytes = _splice_data(file.fileno(), _OUTPUT_FD, size)
            if missing_bytes:
                raise tree_stream.create_truncation_error(path)


def receive_tree(path: str) -> None:
    _create_parents(os.path.abspath(path))
    os.umask(0)  # The entries have their own modes.
    writer = tree_stream.TreeWriter(partial(file_tree.create_entry, path))
    with contextlib.closing(writer):
        while data := os.read(_INPUT_FD, _CHUNK_BYTES):
            writer.feed(data)
            if writer.remaining_bytes >= _MIN_SPLICE_BYTES:
                writer.fill_file(partial(_splice_data, _INPUT_FD))


def describe_file(path: str) -> list[Any]:
    """Return the fields of the host's `FileInfo`."""
    file_stat, link_target, target_mode = os.lstat(path), None, None
    if stat.S_ISLNK(file_stat.st_mode):
        link_target = os.path.realpath(path)
        with contextlib.suppress(OSError):
            target_mode = os.stat(path).st_mode
    uid, gid = file_stat.st_uid, file_stat.st_gid
    return [
        *(os.path.abspath(path), file_stat.st_mode, file_stat.st_size, file_stat.st_mtime_ns),
        *(uid, gid, _read_names("/etc/passwd").get(uid, str(uid))),
        *(_read_names("/etc/group").get(gid, str(gid)), link_target, target_mode),
    ]


def _iter_descriptions(directory: str, depth: int) -> Iterator[list[Any]]:
    for name in sorted(os.listdir(directory)):
        with contextlib.suppress(FileNotFoundError):  # A running program has removed it.
            yield (fields := describe_file(path := os.path.join(directory, name)))
            if depth > 1 and stat.S_ISDIR(fields[1]):
                yield from _iter_descriptions(path, depth - 1)


def list_directory(path: str, depth: int) -> None:
    with open(_OUTPUT_FD, "wb", closefd=False) as output:
        output.writelines(map(pack_record, _iter_descriptions(path, depth)))


def make_directory(path: str) -> bool:
    if os.path.isdir(path):
        return False
    os.makedirs(path, exist_ok=True)
    return True


def move_file(source: str, target: str) -> None:
    os.lstat(source)  # A missing source must not leave new directories.
    _create_parents(target)
    try:
        os.rename(source, target)
    except OSError as error:
        # An overlay that a user namespace has mounted cannot rename a directory of the image.
        if error.errno != errno.EXDEV:
            raise
        if os.path.isdir(target):
            os.rmdir(target)
        shutil.move(source, target)


def remove_file(path: str) -> None:
    if stat.S_ISDIR(os.lstat(path).st_mode):
        shutil.rmtree(path)
    else:
        os.unlink(path)


class FileOperation(NamedTuple):
    function: Callable[..., Any]  # Its first argument is a path.
    changes_files: bool = False
    bulk_fd: int | None = None  # The descriptor that carries files' data.


OPERATIONS = {
    "read": FileOperation(read_file, bulk_fd=_OUTPUT_FD),
    "write": FileOperation(write_file, changes_files=True, bulk_fd=_INPUT_FD),
    "send_tree": FileOperation(send_tree, bulk_fd=_OUTPUT_FD),
    "receive_tree": FileOperation(receive_tree, changes_files=True, bulk_fd=_INPUT_FD),
    "stat": FileOperation(describe_file),
    "list": FileOperation(list_directory),
    "make_directory": FileOperation(make_directory, changes_files=True),
    "move": FileOperation(move_file, changes_files=True),
    "remove": FileOperation(remove_file, changes_files=True),
    "watch": FileOperation(partial(watch_directory, _OUTPUT_FD)),
}
