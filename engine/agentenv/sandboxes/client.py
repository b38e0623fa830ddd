"""The process and file methods of a sandbox."""

import contextlib
import errno
import os
from collections.abc import AsyncIterable, AsyncIterator, Buffer, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import anyio.lowlevel
import anyio.to_thread
from anyio.abc import ByteStream

from agentenv.errors import ArgumentTypeError
from agentenv.sandboxes import arguments, files
from agentenv.sandboxes.arguments import Command, SandboxPath
from agentenv.sandboxes.engine import MachineHandle
from agentenv.sandboxes.files import AsyncFileReader, AsyncWatcher, FileInfo
from agentenv.sandboxes.job import (
    FILE_WINDOW_BYTES,
    PROCESS_WINDOW_BYTES,
    Job,
    create_reply_error,
)
from agentenv.sandboxes.port_forward import AsyncPortForward
from agentenv.sandboxes.process import AsyncProcess, ExecResult, run_to_completion
from agentenv_guest.protocol.sandbox_jobs import describe_command
from agentenv_guest.system import tree_stream

type User = str | int | None
type FileData = bytes | str | Iterable[bytes] | AsyncIterable[bytes]
_MAX_PORT = 65535
_MAX_LISTING_BYTES = 256 << 20
_BYTES_PER_LISTED_FILE = 400


async def _iter_in_thread(chunks: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Yield from an iterable that may block, such as a generator that reads files."""
    iterator, end = iter(chunks), object()
    while (chunk := await anyio.to_thread.run_sync(next, iterator, end)) is not end:
        yield arguments.convert_data(chunk, "a chunk of data")


class ContainerClient:
    """Runs processes and file operations in one container. Any number of calls may run at once.

    A relative path starts at the container's working directory, and `user=None` is its user. The
    kernel checks that user's permissions, and file errors are the subclasses of `OSError`. Any call
    can raise `UnknownUserError`, `ProcessLostError` or `SandboxClosedError`. Cancelling a call
    stops its work.
    """

    def __init__(self, handle: MachineHandle, service_name: str | None = None) -> None:
        self._handle, self._machine, self._service_name = handle, handle.machine, service_name

    async def _start_job(
        self, kind: str, window_bytes: int, user: User, *job_arguments: Any
    ) -> Job:
        await anyio.lowlevel.checkpoint_if_cancelled()
        return await self._machine.session.start_job(
            kind, window_bytes, self._service_name, arguments.check_user(user), *job_arguments
        )

    async def _start_process(
        self,
        command: Command,
        cwd: SandboxPath | None,
        env: Mapping[str, str] | None,
        user: User,
        timeout: float | None,
        *,
        has_stdin: bool,
        terminal_size: list[int] | None = None,
        ends_at_exit: bool = False,
    ) -> Job:
        return await self._start_job(
            *("process", PROCESS_WINDOW_BYTES, user, arguments.check_command(command)),
            None if cwd is None else arguments.check_text("cwd", cwd),
            *(arguments.check_env(env), has_stdin, terminal_size),
            *(arguments.check_timeout(timeout), ends_at_exit),
        )

    async def exec(
        self,
        command: Command,
        *,
        cwd: SandboxPath | None = None,
        env: Mapping[str, str] | None = None,
        user: User = None,
        stdin: bytes | str = b"",
        timeout: float | None = None,
        max_output_bytes: int = 64 << 20,
    ) -> ExecResult:
        """Run a command, and return when it exits. Its background processes keep running.

        Args:
            command: A string for bash, or for sh if the image has no bash. A list is an argv.
            cwd: The working directory.
            env: Variables to add to the sandbox's.
            user: A name or an id, optionally with `:group`.
            stdin: The whole standard input.
            timeout: After this many seconds, every process that the command has started is killed.
            max_output_bytes: How much of the end of each stream to keep.

        Returns:
            The exit status and the output. A failure or a timeout of the command raises nothing.

        Raises:
            OSError: The program or `cwd` is missing or inaccessible.
        """
        stdin = arguments.convert_data(stdin, "stdin")
        max_output_bytes = arguments.check_integer("max_output_bytes", max_output_bytes, 0)
        job = await self._start_process(
            command, cwd, env, user, timeout, has_stdin=bool(stdin), ends_at_exit=True
        )
        with contextlib.closing(job):
            return await run_to_completion(job, stdin, max_output_bytes)

    async def spawn(
        self,
        command: Command,
        *,
        cwd: SandboxPath | None = None,
        env: Mapping[str, str] | None = None,
        user: User = None,
        stdin: bool = True,
        pty: bool = False,
        rows: int = 24,
        columns: int = 80,
        timeout: float | None = None,
    ) -> AsyncProcess:
        """Start a command, and return while it runs.

        Args:
            command: As for `exec`, and so are `cwd`, `env`, `user` and `timeout`.
            cwd: The working directory.
            env: Variables to add to the sandbox's.
            user: A name or an id.
            stdin: Whether the standard input is a pipe, instead of /dev/null.
            pty: Whether all three streams are a terminal.
            rows: The terminal's height.
            columns: The terminal's width.
            timeout: The seconds until it is killed.

        Raises:
            OSError: The program or `cwd` is missing or inaccessible.
        """
        if not isinstance(stdin, bool):
            raise ArgumentTypeError("stdin: expected a bool. Send data with the process's `write`.")
        terminal_size = arguments.check_terminal_size(rows, columns) if pty else None
        job = await self._start_process(
            command, cwd, env, user, timeout, has_stdin=stdin, terminal_size=terminal_size
        )
        argv = describe_command(arguments.check_command(command))
        job.is_input_closed = not (stdin or pty)
        self._machine.session.processes[job.id] = job, argv, bool(pty)
        with job.close_on_error():
            await job.wait_for_start()
        return AsyncProcess(self._handle, job, argv, bool(pty))

    async def _start_file_job(
        self, name: str, user: User, path: SandboxPath, *operation_arguments: Any
    ) -> Job:
        path = arguments.check_text("path", path)
        files.raise_malloc_thresholds()
        return await self._start_job(
            "file", FILE_WINDOW_BYTES, user, name, path, *operation_arguments
        )

    async def _run_file_job(
        self, name: str, user: User, path: SandboxPath, *operation_arguments: Any
    ) -> Any:
        job = await self._start_file_job(name, user, path, *operation_arguments)
        with contextlib.closing(job):
            return await job.wait_for_result()

    async def open_file(self, path: SandboxPath, *, user: User = None) -> AsyncFileReader:
        """Open a file of any size, to read it in chunks."""
        job = await self._start_file_job("read", user, path)
        with job.close_on_error():
            match await job.read_record():
                case [int(size)]:
                    reader = AsyncFileReader(self._handle, job)
                    reader.size = size
                    return reader
            raise create_reply_error("no size for a file")

    async def read_file(
        self, path: SandboxPath, *, user: User = None, max_bytes: int = 1 << 30
    ) -> bytes:
        """Return a file's contents. One of over `max_bytes` raises OSError with errno EFBIG."""
        remaining_bytes = arguments.check_integer("max_bytes", max_bytes, 0)
        chunks: list[bytes] = []
        async with await self.open_file(path, user=user) as reader:
            while reader.size <= max_bytes and remaining_bytes >= 0:
                if not (chunk := await reader.read()):
                    return b"".join(chunks)
                chunks.append(chunk)
                remaining_bytes -= len(chunk)
        raise OSError(errno.EFBIG, f"the file is over max_bytes = {max_bytes}", os.fspath(path))

    async def write_file(
        self, path: SandboxPath, data: FileData, *, user: User = None, mode: int | None = None
    ) -> None:
        """Create or overwrite a file, and create its missing parent directories.

        Args:
            path: The file.
            data: Its contents, or an iterable of chunks. A str is encoded as UTF-8.
            user: The writer, who owns what is created.
            mode: The permission bits. By default a new file gets 0o644.
        """

        async def iter_chunks() -> AsyncIterator[bytes]:
            if isinstance(data, AsyncIterable):
                async for chunk in data:
                    yield arguments.convert_data(chunk, "a chunk of data")
            else:
                yield arguments.convert_data(data)

        if isinstance(data, Iterable) and not isinstance(data, Buffer | str):
            chunks = _iter_in_thread(data)
        else:
            data = data if isinstance(data, AsyncIterable) else arguments.convert_data(data)
            chunks = iter_chunks()
        mode = None if mode is None else arguments.check_integer("mode", mode, 0, 0o7777)
        with contextlib.closing(await self._start_file_job("write", user, path, mode)) as job:
            await files.send_chunks(job, chunks)

    async def stat(self, path: SandboxPath, *, user: User = None) -> FileInfo:
        """Return the metadata of `path`, which is not followed if it is a symlink."""
        return files.parse_file_info(await self._run_file_job("stat", user, path))

    async def list_directory(
        self, path: SandboxPath, *, depth: int = 1, user: User = None
    ) -> list[FileInfo]:
        """Return the entries down to `depth` levels, by name, each directory before its own."""
        depth = arguments.check_integer("depth", depth, 1)
        entries, listed_bytes = [], 0
        with contextlib.closing(await self._start_file_job("list", user, path, depth)) as job:
            while (record := await job.read_record()) is not None:
                entries.append(files.parse_file_info(record))
                text_bytes = sum(len(field) for field in record if isinstance(field, str))
                listed_bytes += _BYTES_PER_LISTED_FILE + text_bytes
                if listed_bytes > _MAX_LISTING_BYTES:
                    message = f"the listing has over {len(entries):,} entries"
                    raise OSError(errno.EFBIG, message, os.fspath(path))
        return entries

    async def make_directory(self, path: SandboxPath, *, user: User = None) -> bool:
        """Create a directory and its missing parents. Return False if it already existed."""
        return await self._run_file_job("make_directory", user, path) is True

    async def move(self, source: SandboxPath, target: SandboxPath, *, user: User = None) -> None:
        """Rename `source` to `target`, and create the missing parents of `target`."""
        await self._run_file_job("move", user, source, arguments.check_text("target", target))

    async def remove(self, path: SandboxPath, *, user: User = None) -> None:
        """Remove a file, or a directory and everything in it."""
        await self._run_file_job("remove", user, path)

    async def watch(
        self, path: SandboxPath, *, recursive: bool = False, user: User = None
    ) -> AsyncWatcher:
        """Report each change in a directory after this call returns."""
        job = await self._start_file_job("watch", user, path, bool(recursive))
        with job.close_on_error():
            await job.read_record()
        return AsyncWatcher(self._handle, job)

    async def upload(
        self, source: SandboxPath, target: SandboxPath, *, user: User = "root"
    ) -> None:
        """Copy a file or directory of any size from the host, with its modes and symlinks.

        Args:
            source: The path on the host.
            target: The path of the copy. If `source` is a directory, its contents are added to
                this directory.
            user: The writer, who owns what is created.
        """
        source = os.path.realpath(arguments.check_text("source", source), strict=True)
        with contextlib.closing(await self._start_file_job("receive_tree", user, target)) as job:
            await files.send_chunks(job, _iter_in_thread(tree_stream.iter_tree_chunks(source)))

    async def download(
        self,
        source: SandboxPath,
        target: SandboxPath,
        *,
        user: User = "root",
        max_bytes: int | None = None,
    ) -> None:
        """Copy a file or directory of any size to the host.

        Only regular files and directories are copied, without the setuid, setgid and sticky bits
        or write permission for group and others. No symlink below `target` is followed.

        Args:
            source: The path in the sandbox.
            target: The path of the copy. Missing parents are created, and files are replaced.
            user: The reader.
            max_bytes: The most data and names to accept. More raises OSError with errno EFBIG.
        """
        target_path = Path(arguments.check_text("target", target))
        if max_bytes is not None:
            max_bytes = arguments.check_integer("max_bytes", max_bytes, 0)
        with contextlib.closing(await self._start_file_job("send_tree", user, source)) as job:
            await files.receive_tree(job, target_path, max_bytes)

    async def connect_port(self, port: int) -> ByteStream:
        """Open a TCP connection to `port` of the container's loopback, under any network policy.

        Raises:
            ConnectionRefusedError: Nothing listens on `port`.
        """
        port = arguments.check_integer("port", port, 1, _MAX_PORT)
        return await self._machine.open_stream("connect_port", self._service_name, port)

    async def forward_port(self, port: int, local_port: int = 0) -> AsyncPortForward:
        """Listen on the trainer's 127.0.0.1, and pass each connection to the container's `port`.

        Args:
            port: A port of the container's loopback. A connection is closed if nothing listens.
            local_port: The port to listen on, or 0 for a free one.
        """
        port = arguments.check_integer("port", port, 1, _MAX_PORT)
        local_port = arguments.check_integer("local_port", local_port, 0, _MAX_PORT)
        if self._machine.is_closed:
            raise self._machine.create_closed_error()
        connect = partial(self._machine.open_stream, "connect_port", self._service_name, port)
        return AsyncPortForward(self._handle, local_port, connect)
