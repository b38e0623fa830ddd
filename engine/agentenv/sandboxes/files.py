"""The results of a sandbox's file methods, and the host's side of uploads and downloads."""

import contextlib
import errno
import functools
import os
import threading
import weakref
from collections.abc import AsyncIterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, Self, get_args

import anyio.to_thread

from agentenv.sandboxes.engine import MachineHandle
from agentenv.sandboxes.job import FILE_WINDOW_BYTES, Job, create_reply_error
from agentenv.utils.download_directory import create_download_entry
from agentenv.utils.guest_paths import is_contained_path
from agentenv_guest.protocol.frames import ProtocolError, RawBytes
from agentenv_guest.system import disk_reserve
from agentenv_guest.system.tree_stream import TreeWriter

EventKind = Literal["create", "write", "remove", "rename", "chmod"]
_BYTES_PER_DISK_CHECK = 64 << 20


@dataclass(frozen=True)
class FileInfo:
    """The metadata of a path in a sandbox. For a symlink it is the link's own.

    Attributes:
        path: The absolute path.
        mode: `st_mode`, for the functions of the `stat` module.
        owner: The user's name in the sandbox, or else `uid` as text. `group` is similar.
        symlink_target: For a symlink, the absolute path that it resolves to.
        target_mode: For a symlink whose target exists, that target's `st_mode`.
    """

    path: str
    mode: int
    size: int
    modified_ns: int
    uid: int
    gid: int
    owner: str
    group: str
    symlink_target: str | None
    target_mode: int | None

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


class FileEvent(NamedTuple):
    """A change at `path`, which is relative. A move is a "rename", then a "create"."""

    kind: EventKind
    path: str


def parse_file_info(fields: Any) -> FileInfo:
    match fields:
        case [str(), int(), int(), int(), int(), int(), str(), str(), str() | None, int() | None]:
            return FileInfo(*fields)
    raise create_reply_error("an invalid description of a file")


@functools.cache
def raise_malloc_thresholds() -> None:
    """Have glibc reuse the memory of a transfer's chunks, instead of faulting in new pages.

    By mallopt(3), freeing a block raises the mmap threshold to its size, and the trim threshold to
    twice that, unless the program has set them.
    """
    bytes(FILE_WINDOW_BYTES)


class _JobReader:
    """Owns a file job, and closes it when it is itself closed or dropped."""

    def __init__(self, handle: MachineHandle, job: Job) -> None:
        self._handle, self._job = handle, job
        weakref.finalize(self, handle.engine.post, job.close).atexit = False

    async def close(self) -> None:
        """Stop the work in the sandbox. Idempotent."""
        self._job.close()

    def __aiter__(self) -> Self:
        return self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self.close()


class AsyncFileReader(_JobReader):
    """An open file. Iterating over it yields its data, in chunks.

    Attributes:
        size: The file's size when it was opened.
    """

    size: int

    async def read(self) -> bytes:
        """Return the next chunk, which is empty at the end of the file."""
        return bytes(await self._job.read_data())

    async def __anext__(self) -> bytes:
        if not (data := await self.read()):
            raise StopAsyncIteration
        return data


class AsyncWatcher(_JobReader):
    """Iterating over it yields a `FileEvent` for each change, until the directory is removed."""

    async def read(self) -> FileEvent | None:
        """Return the next event, or None if the directory has been removed.

        Raises:
            OSError: Events were lost, because they were read too slowly.
        """
        match await self._job.read_record():
            case None:
                return None
            case [kind, str(path)] if kind in get_args(EventKind) and is_contained_path(path):
                return FileEvent(kind, path)
        raise create_reply_error("an invalid file event")

    async def __anext__(self) -> FileEvent:
        if (event := await self.read()) is None:
            raise StopAsyncIteration
        return event


async def send_chunks(job: Job, chunks: AsyncIterable[bytes]) -> None:
    """Write `chunks` to a file job, and wait for its result."""
    async for chunk in chunks:
        try:
            await job.write(chunk)
        except BrokenPipeError:  # The result has the cause.
            break
    job.end_input()
    await job.wait_for_result()


class _Download:
    """Writes a tree in worker threads. A cancelled caller may close it while one still runs."""

    def __init__(self, target: Path, max_bytes: int | None) -> None:
        self._target, self._max_bytes = target, max_bytes
        self._writer = TreeWriter(self._create_entry)
        self._lock = threading.Lock()
        self._received_bytes = self._next_check_bytes = 0
        self._is_closed = False

    @property
    def is_complete(self) -> bool:
        return self._writer.is_complete

    def _create_entry(self, relative_path: str, mode: int, link_target: bytes) -> BinaryIO | None:
        return create_download_entry(self._target, relative_path, mode)

    def write_chunks(self, chunks: list[RawBytes]) -> None:
        with self._lock:
            for chunk in () if self._is_closed else chunks:
                self._writer.feed(chunk)
                self._received_bytes += len(chunk)
                self._check_size(self._writer.remaining_bytes)

    def _check_size(self, pending_bytes: int) -> None:
        """Refuse a file as soon as its size is known: a sparse one costs the guest nothing."""
        expected_bytes = self._received_bytes + pending_bytes
        if self._max_bytes is not None and expected_bytes > self._max_bytes:
            message = f"the download is over max_bytes = {self._max_bytes}"
            raise OSError(errno.EFBIG, message, str(self._target))
        if expected_bytes >= self._next_check_bytes + _BYTES_PER_DISK_CHECK:
            self._next_check_bytes = expected_bytes
            if pending_bytes > disk_reserve.get_spare_bytes(os.statvfs(self._target)):
                message = "the download would fill the host's disk"
                raise OSError(errno.ENOSPC, message, str(self._target))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._writer.close()


async def receive_tree(job: Job, target: Path, max_bytes: int | None) -> None:
    """Write the tree that `job` sends at `target`."""
    with contextlib.closing(_Download(target.resolve(), max_bytes)) as download:
        try:
            while data := await job.read_data():
                await job.wait_for_batch()  # A thread switch costs as much as writing 512 KiB.
                chunks = [data, *(chunk[1] for chunk in iter(job.read_nowait, None))]
                await anyio.to_thread.run_sync(download.write_chunks, chunks)
        except ProtocolError as error:
            raise create_reply_error(error) from None
        if not download.is_complete:
            raise create_reply_error("an incomplete file tree")
