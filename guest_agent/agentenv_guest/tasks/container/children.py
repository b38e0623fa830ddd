"""Forks the guest server's children for a container, and reads their results."""

import contextlib
import os
import select
import signal
from collections.abc import Callable
from typing import Any, NoReturn

from agentenv_guest.protocol import frames
from agentenv_guest.system import import_guard, linux
from agentenv_guest.system.blocking_io import write_all

RESULT_FD = 99  # In a forked child, the pipe for its result. It closes on exec.
_EXEC_TIMEOUT = 20
_CALL_TIMEOUT = 50


class ContainerProcess:
    """A child process of the guest server. `pidfd` becomes readable when it exits."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.pidfd = linux.open_pidfd(pid)
        self._exit_code: int | None = None

    def send_signal(self, signal_number: int) -> None:
        if self._exit_code is None:
            os.kill(self.pid, signal_number)

    def kill_and_reap(self) -> int:
        """Return the exit code, which is 128 + N for signal N as in a shell. Idempotent."""
        if self._exit_code is None:
            self.send_signal(signal.SIGKILL)
            code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self._exit_code = code if code >= 0 else 128 - code
            os.close(self.pidfd)
        return self._exit_code


def _run_child(target: Callable[[], Any], write_fd: int) -> NoReturn:
    try:
        import_guard.disable_imports()
        os.dup2(write_fd, RESULT_FD, inheritable=False)
        result = ["done", target()]
    except OSError as error:
        filename_suffix = f": {error.filename!r}" if error.filename else ""
        result = ["failed", error.errno, f"{error.strerror or error}{filename_suffix}"]
    except BaseException as error:
        result = ["failed", 0, str(error)]
    try:
        write_all(RESULT_FD, frames.pack_message(result))
    finally:
        os._exit(0)


def fork_child(
    target: Callable[[], Any], init_pidfd: int | None, own_pid_namespace_fd: int
) -> tuple[ContainerProcess, Any]:
    """Run `target` in a child, which is in the PID namespace of `init_pidfd` unless that is None.

    Returns:
        The child once it has exited or called exec, and the return value of `target` or None.

    Raises:
        OSError: `target` raised an exception, or timed out.
    """
    in_pid_namespace = init_pidfd is not None
    read_fd, write_fd = os.pipe()
    pid_namespace = linux.use_pid_namespace(init_pidfd, own_pid_namespace_fd)
    with open(read_fd, "rb") as result_pipe:
        try:
            with pid_namespace if in_pid_namespace else contextlib.nullcontext():
                if (pid := os.fork()) == 0:
                    _run_child(target, write_fd)
        finally:
            os.close(write_fd)
        process = ContainerProcess(pid)
        # In the PID namespace, the agent's processes can stop the child before it calls exec.
        timeout = _EXEC_TIMEOUT if in_pid_namespace else _CALL_TIMEOUT
        poller = select.poll()  # `select` rejects descriptors above 1023.
        poller.register(read_fd, select.POLLIN)
        if not poller.poll(1000 * timeout):
            process.kill_and_reap()
            raise TimeoutError(f"a container process did not exec or exit within {timeout} s")
        if in_pid_namespace:
            os.set_blocking(read_fd, False)
        packed_result = result_pipe.read()
    match frames.unpack_message(packed_result) if packed_result else None:
        case ["failed", error_number, message]:
            process.kill_and_reap()
            raise OSError(error_number, message) if error_number else OSError(message)
        case ["done", value]:
            return process, value
    return process, None
