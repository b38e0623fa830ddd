"""Streams an archive of a container's changed files, of any size, out of it or into it.

A child process does the file operations, as the container's root and with the container's overlay
as its root directory. So symlinks cannot escape, and owners and ACLs have the container's ids.
The archives of a container's Compose services follow its own.
"""

import contextlib
import fcntl
import os
import select
import signal
import time
from collections.abc import Callable, Iterable
from typing import IO, Any

from agentenv_guest.protocol import frames
from agentenv_guest.system import fork_server, import_guard, linux, overlay_archive
from agentenv_guest.system.blocking_io import write_all
from agentenv_guest.system.overlay_archive import CheckpointError
from agentenv_guest.tasks.container import process_setup
from agentenv_guest.tasks.container.children import ContainerProcess
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.git_indexes import refresh_git_indexes
from agentenv_guest.tasks.container.writable_layer import GIT_INDEX_PATTERN, GitIndexes

_CHUNK_BYTES = 1 << 20
_MAX_SMALL_ARCHIVE_BYTES = 16 << 20  # The guest's next request waits until the host has read it.


def _enter_overlay(container: Container) -> None:
    os.fchdir(container.root.view_fd)
    os.chroot(".")


class _ArchiveProcess:
    """A child that calls a function for each container, with one end of a pipe.

    `fd` is the other end.
    """

    def __init__(
        self,
        container: Container,
        function: Callable[[Container, IO[bytes]], Any],
        is_child_writer: bool,
    ) -> None:
        self.containers = [container, *container.service_containers.values()]
        read_fd, write_fd = os.pipe()
        with contextlib.suppress(PermissionError):  # The user's quota for pipes is exhausted.
            fcntl.fcntl(read_fd, fcntl.F_SETPIPE_SZ, _CHUNK_BYTES)
        self.fd, child_fd = (read_fd, write_fd) if is_child_writer else (write_fd, read_fd)
        self._result_fd = linux.create_memfd("result")

        def run_child() -> None:
            import_guard.disable_imports()
            linux.write_kernel_file("/proc/self/oom_score_adj", "1000")
            _enter_overlay(container)
            process_setup.drop_privileges(container.agent_userns_fd, "root")
            linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
            # The host must see end of file on the channel as soon as the guest server dies.
            kept_fds = [2, child_fd, self._result_fd]
            for member in self.containers:
                kept_fds += (member.root.view_fd, *member.changes.list_fds())
            linux.keep_only_fds({fd: fd for fd in kept_fds})
            try:
                with open(child_fd, "wb" if is_child_writer else "rb") as pipe:
                    values = []
                    for member in self.containers:
                        _enter_overlay(member)
                        values.append(function(member, pipe))
                result = ["done", values]
            except Exception as error:
                result = ["failed", str(error)]
            write_all(self._result_fd, frames.pack_message(result))

        try:
            self._process = ContainerProcess(fork_server.fork_child(run_child))
        finally:
            os.close(child_fd)

    def wait_for_result(self) -> Any:
        """Return the function's result for each container, or raise CheckpointError."""
        os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
        packed_result = os.pread(self._result_fd, os.fstat(self._result_fd).st_size, 0)
        match (
            frames.unpack_message(packed_result) if packed_result else ["failed", "it was killed"]
        ):
            case ["done", value]:
                return value
            case failure:
                raise CheckpointError(f"files that could not be copied ({failure[1]})")

    def close(self) -> None:
        self._process.kill_and_reap()
        os.close(self.fd)
        os.close(self._result_fd)


class ArchiveReader(_ArchiveProcess):
    """Produces the archive of a container. The caller must close it."""

    def __init__(self, container: Container) -> None:
        def write_archive(member: Container, pipe: IO[bytes]) -> None:
            overlay_archive.write_changes(pipe, member.changes.iter_changes())

        super().__init__(container, write_archive, is_child_writer=True)

    def read_chunk(self) -> bytes:
        """Return the next bytes, or b"" at the end. Raise CheckpointError if it is incomplete."""
        if not (chunk := os.read(self.fd, _CHUNK_BYTES)):
            self.wait_for_result()
        return chunk


def apply_archive(container: Container, chunks: Iterable[bytes]) -> None:
    """Apply an archive to a container created with `NO_FILES`, or raise CheckpointError."""

    def extract_archive(member: Container, pipe: IO[bytes]) -> GitIndexes:
        paths = overlay_archive.extract_changes(pipe)
        return [
            (path, os.lstat(path).st_uid) for path in filter(GIT_INDEX_PATTERN.fullmatch, paths)
        ]

    with contextlib.closing(_ArchiveProcess(container, extract_archive, False)) as process:
        with contextlib.suppress(BrokenPipeError):  # The result has the child's error.
            for chunk in chunks:
                write_all(process.fd, chunk)
        fork_server.replace_with_null([process.fd])  # The child must not wait for more.
        all_git_indexes = process.wait_for_result()
    if container.env_spec.revision > 1:
        for member, git_indexes in zip(process.containers, all_git_indexes, strict=True):
            refresh_git_indexes(member, git_indexes)


def read_small_archive(container: Container, should_stop: Callable[[float], bool]) -> bytes:
    """Return the archive of `container` in memory, or raise CheckpointError.

    `should_stop` receives the elapsed seconds, and returns whether to abandon the archive.
    """
    max_bytes = min(container.max_transfer_bytes, _MAX_SMALL_ARCHIVE_BYTES)
    start_time, archive = time.monotonic(), bytearray()
    size_error = CheckpointError(f"more than {max_bytes >> 20} MiB of written files")
    if container.disk_limit.is_usage_above(max_bytes):
        raise size_error
    with contextlib.closing(ArchiveReader(container)) as reader:
        while not should_stop(time.monotonic() - start_time):
            if not select.select([reader.fd], [], [], 0.002)[0]:
                continue
            if not (chunk := reader.read_chunk()):
                return bytes(archive)
            archive += chunk
            if len(archive) > max_bytes:
                raise size_error
    raise CheckpointError("a request that arrived while its files were copied")
