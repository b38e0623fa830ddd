"""The job for a command, which has pipes or a terminal."""

import contextlib
import fcntl
import os
import resource
import struct
import termios
from collections.abc import Callable
from typing import Any, NamedTuple

from agentenv_guest.protocol.frames import RawBytes
from agentenv_guest.protocol.sandbox_jobs import STDERR, STDOUT, UNKNOWN_USER_ERRNO
from agentenv_guest.system import linux
from agentenv_guest.tasks.container import process_setup
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.process_setup import ProcessSpec
from agentenv_guest.tasks.sandbox import process_tree
from agentenv_guest.tasks.sandbox.jobs import (
    ChildJob,
    JobContext,
    describe_error,
    detect_unknown_user,
)
from agentenv_guest.tasks.sandbox.streams import JobInput, JobOutput

_SHELLS = ("/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash")
_FALLBACK_SHELL = "/bin/sh"
_TIOCSPTLCK, _TIOCGPTPEER = 0x40045431, 0x5441
_END_OF_FILE_CHARACTER = b"\x04"
# The server raises its own limit, because each job takes several descriptors.
_INITIAL_FILE_LIMITS = resource.getrlimit(resource.RLIMIT_NOFILE)


class ProcessRequest(NamedTuple):
    """The arguments of a "process" job.

    Attributes:
        command: A string for the shell, or an argv.
        terminal_size: The rows and columns of the terminal, or None for pipes.
        ends_at_exit: Whether the output ends when the process exits, and not when its pipes close.
    """

    service_name: str | None
    user: str | None
    command: str | list[str]
    working_directory: str | None
    env_vars: dict[str, str]
    has_stdin: bool
    terminal_size: list[int] | None
    timeout: float | None
    ends_at_exit: bool


def _set_terminal_size(fd: int, rows: int, columns: int) -> None:
    fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def _open_terminal_master(container: Container) -> int:
    with container.runtime.leave_mount_namespace():
        linux.setns(container.root.mount_namespace_fd, os.CLONE_NEWNS)
        return os.open("/dev/pts/ptmx", os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)


def _read_container_pid(pidfd: int) -> int:
    with open(f"/proc/self/fdinfo/{pidfd}", "rb", buffering=0) as file:
        return int(file.read(4096).partition(b"NSpid:")[2].partition(b"\n")[0].split()[-1])


class ProcessJob(ChildJob):
    def __init__(self, context: JobContext, on_exit: Callable[[], None], *arguments: Any) -> None:
        """Start the command. `on_exit` is called when it has exited and the disk is checked."""
        super().__init__(context)
        self._on_exit = on_exit
        self.request = request = ProcessRequest(*arguments)
        self.container = self.sandbox.get_container(request.service_name)
        self._has_timed_out, self._tag = False, process_tree.create_tag()
        self._terminal_fd = -1  # It stays open while the process runs, which would get SIGHUP.
        input_fd, output_fds, child_fds = -1, {}, {}
        with contextlib.ExitStack() as after_start, contextlib.ExitStack() as on_failure:

            def own_fd(stack: contextlib.ExitStack, fd: int) -> int:
                stack.callback(os.close, fd)
                return fd

            if request.terminal_size:
                self._terminal_fd = fd = own_fd(on_failure, _open_terminal_master(self.container))
                fcntl.ioctl(fd, _TIOCSPTLCK, bytes(4))
                _set_terminal_size(fd, *request.terminal_size)
                peer_fd = fcntl.ioctl(fd, _TIOCGPTPEER, os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC)
                child_fds = dict.fromkeys(range(3), own_fd(after_start, peer_fd))
                input_fd = own_fd(on_failure, os.dup(fd))
                output_fds[STDOUT] = own_fd(on_failure, os.dup(fd))
            else:
                for stream in range(not request.has_stdin, 3):
                    read_fd, write_fd = os.pipe()
                    child_fds[stream] = own_fd(after_start, write_fd if stream else read_fd)
                    fd = own_fd(on_failure, read_fd if stream else write_fd)
                    os.fchmod(fd, 0o666)  # Any user may open /dev/stdout.
                    if stream in (STDOUT, STDERR):
                        output_fds[stream] = fd
                    else:
                        input_fd = fd
            self._start_process(child_fds)
            on_failure.pop_all()
        if input_fd >= 0:
            self.input = JobInput(self.loop, self.id, input_fd, self.window_bytes)
        self.output = JobOutput(self.loop, self.id, output_fds, self.window_bytes, self.end_output)
        if request.timeout is not None:
            self.loop.set_timer(self._handle_timeout, request.timeout)
        if not request.ends_at_exit:
            self.loop.send(self.id, ["started", self.pid])

    def _start_process(self, fds: dict[int, int]) -> None:
        request, container = self.request, self.container
        command, has_terminal = request.command, request.terminal_size is not None
        argv = [_FALLBACK_SHELL, "-c", command] if isinstance(command, str) else command
        user = container.spec.user if request.user is None else request.user
        directory = os.path.join(container.spec.working_directory, request.working_directory or "")

        def give_terminal_to_user() -> None:
            account, root_uid = process_setup.find_account(user), container.runtime.root_uid
            os.fchown(fds[0], root_uid + account.uid, root_uid + account.gid)

        def prepare_exec() -> None:
            process_tree.tag_current_process(self._tag)
            resource.setrlimit(resource.RLIMIT_NOFILE, _INITIAL_FILE_LIMITS)
            if has_terminal:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            if isinstance(command, str):
                argv[0] = next((path for path in _SHELLS if os.access(path, os.X_OK)), argv[0])

        pre_exec: Callable[[], None] | None = give_terminal_to_user if has_terminal else None
        spec = ProcessSpec(argv, fds, user, directory, request.env_vars, before_exec=prepare_exec)
        try:
            with detect_unknown_user(container, user):
                process = container.start_process(spec, pre_exec)
        except OSError as error:
            if error.errno in (None, UNKNOWN_USER_ERRNO):
                raise
            program = "the shell" if isinstance(command, str) else repr(argv[0])
            context = f"cannot start {program} in {os.path.normpath(directory)!r}"
            raise OSError(error.errno, f"{context}: {os.strerror(error.errno or 0)}") from None
        self.pid = _read_container_pid(process.pidfd)
        self.watch_process(process)

    def handle_message(self, message: list[Any], raw: RawBytes) -> None:
        match message:
            case ["signal", signal_number] if self.process:
                self.process.send_signal(signal_number)
            case ["resize", rows, columns] if self._terminal_fd >= 0:
                _set_terminal_size(self._terminal_fd, rows, columns)
            case ["end_input"] if self.request.terminal_size:
                super().handle_message(["input"], _END_OF_FILE_CHARACTER)
            case ["kill"]:
                self._kill_tree()
            case _:
                super().handle_message(message, raw)

    def _kill_tree(self) -> None:
        leader_pid = str(self.pid) if self.process else None
        process_tree.kill_job_processes(self.container.usage, self._tag, leader_pid)

    def _handle_timeout(self) -> None:
        if self.process and self._read_exit_status(os.WNOHANG) is None:
            self._has_timed_out = True
        if self._has_timed_out or not self.request.ends_at_exit:
            self._kill_tree()

    def _read_exit_status(self, flags: int = 0) -> os.waitid_result | None:
        assert self.process is not None
        return os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT | flags)

    def handle_exit(self) -> None:
        status = self._read_exit_status()
        signal_number = status.si_status if status and status.si_code != os.CLD_EXITED else None
        exit_code = self.reap_process() or 0
        try:
            reached_limits = self.container.describe_reached_limits(
                0 if self._has_timed_out else exit_code, ""
            )
            self.sandbox.sync_files()
        except OSError as error:
            self.send_final_message(describe_error(error))
            return
        if self.request.ends_at_exit:
            self.loop.cancel_timer(self._handle_timeout)
            self.output.end_after_unread_data()
        result = [exit_code, signal_number, self._has_timed_out, reached_limits]
        self.send_final_message(["exit", result])
        self._on_exit()

    def close(self) -> None:
        super().close()
        self.loop.cancel_timer(self._handle_timeout)
        if self.process:
            self._kill_tree()
            self.reap_process()
        self.output.discard()
        if self._terminal_fd >= 0:
            os.close(self._terminal_fd)
            self._terminal_fd = -1
