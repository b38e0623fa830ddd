"""The base classes of jobs, and the jobs for sockets and file operations."""

import contextlib
import errno
import os
import signal
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple

from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import RawBytes
from agentenv_guest.protocol.sandbox_jobs import STDOUT, UNKNOWN_USER_ERRNO
from agentenv_guest.system import linux
from agentenv_guest.system.blocking_io import write_all
from agentenv_guest.system.pipes import MAX_PIPE_BYTES, resize_pipe
from agentenv_guest.tasks.container import process_setup
from agentenv_guest.tasks.container.children import ContainerProcess
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.sandbox import file_operations
from agentenv_guest.tasks.sandbox.event_loop import EventLoop
from agentenv_guest.tasks.sandbox.state import GuestSandbox
from agentenv_guest.tasks.sandbox.streams import HelperInput, JobInput, JobOutput

_MAX_ERROR_LENGTH = 4096
_INPUT_BYTES_PER_DISK_CHECK = 1 << 20
_HELPER_RESULT_FD = 3


def describe_error(error: Exception) -> list[Any]:
    """Return the "error" message for `error`."""
    if not isinstance(error, OSError):
        return ["error", 0, f"{type(error).__name__}: {error}"[:_MAX_ERROR_LENGTH], None]
    is_path = isinstance(error.filename, str | bytes)
    filename = os.fsdecode(error.filename)[:_MAX_ERROR_LENGTH] if is_path else None
    return ["error", error.errno or 0, (error.strerror or str(error))[:_MAX_ERROR_LENGTH], filename]


@contextlib.contextmanager
def detect_unknown_user(container: Container, user: str) -> Iterator[None]:
    """Give the block's error `UNKNOWN_USER_ERRNO`, if the container has no account for `user`."""

    def describe_missing_account() -> str | None:
        try:
            process_setup.find_account(user)
        except OSError as error:
            return str(error)
        return None

    try:
        yield
    except OSError as error:
        if error.errno is None and (reason := container.call_as_root(describe_missing_account)):
            raise OSError(UNKNOWN_USER_ERRNO, reason) from None
        if error.errno == errno.EINVAL:  # The account's ids are outside the user namespace.
            reason = (
                f"the user {user!r} has an id that this host does not map: see `agentenv doctor`"
            )
            raise OSError(UNKNOWN_USER_ERRNO, reason) from None
        raise


class JobContext(NamedTuple):
    """What every job is started with. A job is in `jobs` until it is finished."""

    job_id: int
    window_bytes: int
    loop: EventLoop
    sandbox: GuestSandbox
    jobs: dict[int, Job]


class Job:
    """Work that has an input and an output. A constructor raises OSError if it cannot start."""

    def __init__(self, context: JobContext) -> None:
        self.id, self.window_bytes, self.loop, self.sandbox, self._jobs = context
        self.input: JobInput | None = None
        self.output: JobOutput
        self._pending_messages = {"exit", "end_output"}

    def send_final_message(self, message: list[Any]) -> None:
        """Send "exit", "end_output" or "error", and forget the job if that finishes it."""
        self.loop.send(self.id, message)
        self._pending_messages.discard(message[0])
        if message[0] == "error" or not self._pending_messages:
            self.close()

    def reset_streams(self) -> None:
        """Bring the streams in line with those of a host that has just learned of this job."""
        self.output.reset_credit()
        if self.input:
            self.input.reset_credit()
        if not (self.input and self.input.is_open):
            self.loop.send(self.id, ["input_closed"])
        if "end_output" not in self._pending_messages:
            self.loop.send(self.id, ["end_output"])

    def end_output(self) -> None:
        self.send_final_message(["end_output"])

    def handle_message(self, message: list[Any], raw: RawBytes) -> None:
        match message:
            case ["input"] if self.input:
                self.input.write(raw)
            case ["end_input"] if self.input:
                self.input.end()
            case ["credit", byte_count]:
                self.output.add_credit(byte_count)
            case ["close"]:
                self.close()

    def close(self) -> None:
        """Stop the work, and send nothing more. Idempotent."""
        self._jobs.pop(self.id, None)


def _shut_down_writing(fd: int) -> None:
    with socket.socket(fileno=os.dup(fd)) as connection:
        connection.shutdown(socket.SHUT_WR)


class SocketJob(Job):
    """Connects the host to a socket. Only the host finishes it."""

    def __init__(self, context: JobContext, connection: socket.socket) -> None:
        super().__init__(context)
        fd, loop = connection.detach(), self.loop
        self.input = JobInput(loop, self.id, os.dup(fd), self.window_bytes, _shut_down_writing)
        self.output = JobOutput(loop, self.id, {STDOUT: fd}, self.window_bytes, self.end_output)
        loop.send(self.id, ["started", 0])

    def close(self) -> None:
        super().close()
        assert self.input is not None
        self.input.end()  # As after close(2), the data that has been sent still arrives.
        self.output.close()


class ChildJob(Job):
    """A job that has a child process. `process` is None once that has been reaped."""

    container: Container
    process: ContainerProcess | None = None

    def watch_process(self, process: ContainerProcess) -> None:
        self.process = process
        self.sandbox.processes.add(process)
        self.loop.watch(process.pidfd, self.handle_exit)

    def handle_exit(self) -> None:
        raise NotImplementedError

    def reap_process(self) -> int | None:
        """Kill and reap the child, close its input, and return its exit code. Idempotent."""
        process, self.process = self.process, None
        if process is None:
            return None
        self.loop.unwatch(process.pidfd)
        self.sandbox.processes.discard(process)
        self.sandbox.helpers.discard(process)
        if self.input:
            self.input.close()
        return self.container.remove_process(process)


class FileJob(ChildJob):
    """Runs a file operation in a helper process, which may block without delaying other jobs."""

    input: HelperInput

    def __init__(
        self,
        context: JobContext,
        service_name: str | None,
        user: str | None,
        operation_name: str,
        path: str,
        *arguments: Any,
    ) -> None:
        super().__init__(context)
        self.container = container = self.sandbox.get_container(service_name)
        self._operation = file_operations.OPERATIONS[operation_name]
        self._path, self._unchecked_bytes = path, 0
        user = container.spec.user if user is None else user
        if path.startswith("/proc"):
            container.mount_proc()

        def run_operation() -> None:
            try:
                os.umask(0o022)
                with contextlib.suppress(OSError):  # An absolute path does not need it.
                    os.chdir(container.spec.working_directory)
                message = ["exit", self._operation.function(path, *arguments)]
            except Exception as error:
                message = describe_error(error)
            write_all(_HELPER_RESULT_FD, frames.pack_message(message))

        with contextlib.ExitStack() as on_exit, contextlib.ExitStack() as on_failure:
            self._result_fd = linux.create_memfd("result")
            on_failure.callback(os.close, self._result_fd)
            child_input_fd, input_fd = os.pipe()
            on_exit.callback(os.close, child_input_fd)
            on_failure.callback(os.close, input_fd)
            output_fd, child_output_fd = os.pipe()
            on_exit.callback(os.close, child_output_fd)
            on_failure.callback(os.close, output_fd)
            if self._operation.bulk_fd is not None:
                resize_pipe((input_fd, output_fd)[self._operation.bulk_fd], MAX_PIPE_BYTES)
            fds = {0: child_input_fd, 1: child_output_fd, 2: 2, _HELPER_RESULT_FD: self._result_fd}
            with detect_unknown_user(container, user):
                process = container.start_helper(run_operation, user, fds)
            on_failure.pop_all()
        self.input = HelperInput(self.loop, self.id, input_fd, self.window_bytes)
        self.output = JobOutput(
            self.loop, self.id, {STDOUT: output_fd}, self.window_bytes, self.end_output, True
        )
        self.watch_process(process)
        self.sandbox.helpers.add(process)

    def _check_disk(self) -> None:
        """Raise OSError if the disk is full. `DiskLimit` kills only programs, not helpers."""
        disk_limit, self._unchecked_bytes = self.container.disk_limit, 0
        if disk_limit.get_headroom_bytes() is not None:
            disk_limit.check(is_command_running=False)
            disk_limit.raise_if_host_is_full()
            if disk_limit.is_full():
                disk_mb = self.container.env_spec.limits.disk_mb
                raise OSError(errno.ENOSPC, f"the disk is full (disk_mb = {disk_mb})", self._path)

    def handle_message(self, message: list[Any], raw: RawBytes) -> None:
        self._unchecked_bytes += len(raw)
        if self._unchecked_bytes >= _INPUT_BYTES_PER_DISK_CHECK:
            self._check_disk()
        super().handle_message(message, raw)

    def splice_input(self, channel_fd: int, max_bytes: int) -> int:
        """Like `HelperInput.splice_from`. An error of the disk finishes the job."""
        self._unchecked_bytes += (spliced_bytes := self.input.splice_from(channel_fd, max_bytes))
        if self._unchecked_bytes >= _INPUT_BYTES_PER_DISK_CHECK:
            try:
                self._check_disk()
            except OSError as error:
                self.send_final_message(describe_error(error))
        return spliced_bytes

    def handle_exit(self) -> None:
        exit_code = self.reap_process()
        try:
            if exit_code:
                is_killed = exit_code == 128 + signal.SIGKILL
                reason = "was killed, probably for memory" if is_killed else "crashed"
                raise OSError(errno.EIO, f"the file operation's process {reason}", self._path)
            message = frames.unpack_message(os.pread(self._result_fd, 1 << 16, 0))
            if self._operation.bulk_fd == 0:
                self._check_disk()
            if self._operation.changes_files:
                self.sandbox.sync_files()
        except (OSError, frames.ProtocolError) as error:
            message = describe_error(error)
        self.send_final_message(message)

    def close(self) -> None:
        super().close()
        self.reap_process()
        self.output.close()
        if self._result_fd >= 0:
            os.close(self._result_fd)
            self._result_fd = -1
