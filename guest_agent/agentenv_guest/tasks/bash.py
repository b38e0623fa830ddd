"""A bash process that persists across commands.

It runs interactively, without a terminal, because only an interactive bash survives a syntax error
and aborts the whole command line on an interrupt. Each command is sourced from a file, so that it
cannot consume the input line that reports its completion.

The agent can see the shell code below, and the notes that `run` returns, so their text is fixed.
"""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Sequence
from functools import partial

from agentenv_guest.system import linux
from agentenv_guest.system.overlay_archive import CheckpointError
from agentenv_guest.tasks import login_profile
from agentenv_guest.tasks.bash_state import (
    COMMAND_FD,
    OUTPUT_FD,
    SCRIPT_FD,
    SCRIPT_PATH,
    STATUS_FD,
    ShellState,
    StateTracker,
)
from agentenv_guest.tasks.bash_state.model import OpenFile
from agentenv_guest.tasks.bash_state.process_attributes import get_container_pid, reopen_files
from agentenv_guest.tasks.container.capture import OutputCapture, wait_readable
from agentenv_guest.tasks.container.children import ContainerProcess
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.process_setup import ProcessSpec, write_last_pid

TIMEOUT_EXIT_CODE = 124  # As in timeout(1).
_ARGV = ["bash", "--norc", "--noprofile", "--noediting", "+H", "+m", "+o", "history", "-i"]
_INTERRUPT_SIGNAL = signal.SIGRTMAX  # Works even if a command has trapped or ignored SIGINT.
_INIT_SCRIPT = (
    f"_done() {{ builtin echo $1 $2 >&{STATUS_FD}; builtin return $2; }}; readonly -f _done;"
    "unset HISTFILE MAILCHECK; PS1= PS2=;"
    "trap 'builtin trap - INT; builtin kill -INT $$' RTMAX\n"
).encode()
# The redirections close the control descriptors, so bash restores them whatever the command does.
_SOURCE_LINE = (
    f"\\builtin . {SCRIPT_PATH} </dev/null >&{OUTPUT_FD} 2>&1 {SCRIPT_FD}<&{COMMAND_FD}"
    f" {COMMAND_FD}<&- {OUTPUT_FD}>&- {STATUS_FD}>&-\n"
).encode()
_TRIAL_OUTPUT_BYTES = 2000
_INTERRUPT_TIMEOUT = 0.25
_MAX_INTERRUPT_ATTEMPTS = 8


class BashSession:
    def __init__(
        self, container: Container, max_output_bytes: int, user: str | None = None
    ) -> None:
        self._user = user
        self._container = container
        self.output = OutputCapture(max_output_bytes)
        container.captures.add(self.output)
        self._command_fd = container.own_fd(linux.create_memfd("command"))
        self._process: ContainerProcess | None = None
        self._sequence_number = self._exit_code = 0
        self._state_tracker = StateTracker(
            container, self.output, self._command_fd, self._execute_line, self._source_script
        )
        self._needs_profile = False
        container.exit_stack.callback(self._kill_shell)

    def start(
        self, reads_profile: bool = True, open_files: Sequence[OpenFile] = (), last_pid: int = 0
    ) -> None:
        """Start the bash process, or raise OSError. Its children get the pids after `last_pid`."""
        pre_exec = partial(write_last_pid, last_pid) if last_pid else None
        self._control_socket, child_socket = socket.socketpair()
        with child_socket:
            fds = {0: child_socket.fileno(), STATUS_FD: child_socket.fileno()}
            fds |= {COMMAND_FD: self._command_fd, OUTPUT_FD: self.output.write_fd}
            # Holding our end too, bash never sees EOF, at which it would run an EXIT trap.
            fds[SCRIPT_FD] = self._control_socket.fileno()
            open_fds = partial(reopen_files, open_files, self.output.write_fd)
            spec = ProcessSpec(_ARGV, fds, self._user, open_fds=open_fds)
            try:
                try:
                    self._process = self._container.start_process(spec, pre_exec)
                except FileNotFoundError:  # The agent may have removed the working directory.
                    spec = spec._replace(working_directory="/")
                    self._process = self._container.start_process(spec, pre_exec)
            except OSError:
                self._control_socket.close()
                raise
        self._control_socket.send(_INIT_SCRIPT)
        self._status_buffer = b""
        self._state_tracker.attach(self._process)
        self._needs_profile = reads_profile and self._container.env_spec.revision > 1

    def has_process(self) -> bool:
        return self._process is not None

    def switch_user(self, user: str | None) -> None:
        """If `user` is not the current one, give the next command a new shell as that user."""
        if user != self._user:
            self._user = user
            self._kill_shell()

    def _kill_shell(self) -> int:
        """Kill and reap the bash process, if there is one, and return its exit code."""
        process, self._process = self._process, None
        if process is None:
            return 0
        self._control_socket.close()
        return self._container.remove_process(process)

    def _execute_line(self, line: bytes, timeout: float, status_word: bytes = b"$?") -> int | None:
        """Send `line` and return the exit code after it, or None if bash times out or exits.

        `status_word` is the shell word to report as the exit code, which also becomes `$?`.
        """
        assert self._process is not None
        self._sequence_number += 1
        with contextlib.suppress(OSError):
            # `&&` prevents a nonzero status from terminating the shell under `set -e`.
            line += b"\\_done %d %b&&:\n" % (self._sequence_number, status_word)
            self._control_socket.send(line, socket.MSG_DONTWAIT)
        deadline = time.monotonic() + timeout
        control_fd, pidfd = self._control_socket.fileno(), self._process.pidfd
        while wait_readable([control_fd, pidfd], self._container.captures, deadline) == control_fd:
            try:
                data = os.read(control_fd, 256)
            except ConnectionError:
                data = b""
            if not data:
                wait_readable([pidfd], self._container.captures, deadline)
                break
            self._status_buffer = (self._status_buffer + data)[-256:]
            match self._status_buffer[:-1].rpartition(b"\n")[2].split():
                case [number, code] if number == b"%d" % self._sequence_number and code.isdigit():
                    self._status_buffer = b""
                    return int(code) % 256
        return None

    def _source_script(
        self, script: bytes, timeout: float, status_word: bytes = b"$?"
    ) -> int | None:
        os.pwrite(self._command_fd, script, 0)
        os.ftruncate(self._command_fd, len(script))
        return self._execute_line(_SOURCE_LINE, timeout, status_word)

    def _has_exited(self) -> bool:
        assert self._process is not None
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return os.waitid(os.P_PID, self._process.pid, flags) is not None

    def _interrupt_command(self, earlier_pids: set[str]) -> bool:
        """Send SIGINT and then SIGKILL to the command's processes. Return whether bash responds.

        `earlier_pids` existed before the command, so they and their descendants are not signaled.
        """
        assert self._process is not None
        usage, shell_pid = self._container.usage, get_container_pid(self._process.pid)
        for attempt in range(_MAX_INTERRUPT_ATTEMPTS):
            self._process.send_signal(_INTERRUPT_SIGNAL)
            self._process.send_signal(signal.SIGCONT)
            command_pids = usage.find_descendants(shell_pid, earlier_pids - {shell_pid})
            usage.send_signal(command_pids, signal.SIGKILL if attempt else signal.SIGINT)
            if self._execute_line(b"", _INTERRUPT_TIMEOUT, b"%d" % TIMEOUT_EXIT_CODE) is not None:
                return True
        return False

    def _read_profile(self, timeout: float) -> list[str]:
        """Read the startup files if that is pending, and return notes for the observation."""
        if not self._needs_profile:
            return []
        self._needs_profile = False
        container = self._container
        user = container.spec.user if self._user is None else self._user
        has_root_home = user in ("", "root") and container.env_vars.get("HOME", "/root") == "/root"
        if has_root_home and not login_profile.is_customized_for_root(container.root_fd):
            return []
        self._state_tracker.invalidate()
        if self._source_script(login_profile.SCRIPT, timeout, b"0") is not None:
            container.usage.list_pids()  # A timeout must not kill what the files have started.
            return []
        self._kill_shell()
        self.start(reads_profile=False)
        return ["the shell's startup files exited or timed out, so they were skipped"]

    def run(self, command: str, timeout: float, timeout_note: str) -> tuple[str, int, list[str]]:
        """Run `command`, and return its output, its exit code and notes for the observation."""
        if self._process and self._has_exited():
            self._kill_shell()
        try:
            if self._process is None:
                self.start()
            notes = self._read_profile(self._container.env_spec.settings["command_timeout"])
        except OSError as error:
            return self.output.take_text(), 127, [f"no shell can be started: {error}"]
        earlier_pids = set(self._container.usage.last_listed_pids)
        self._state_tracker.record_command(command)
        exit_code = self._source_script(command.encode(errors="replace"), timeout)
        if exit_code is None and not self._has_exited():
            notes.append(timeout_note)
            exit_code = TIMEOUT_EXIT_CODE
            if not self._interrupt_command(earlier_pids):
                self._kill_shell()
                notes.append("the shell did not answer, so the next command gets a new one")
        elif exit_code is None:
            exit_code = self._kill_shell()
            notes.append(
                f"the shell exited with status {exit_code}, so the next command gets a new one"
            )
        self._exit_code = exit_code
        return self.output.take_text().replace(f"{SCRIPT_PATH}: ", ""), exit_code, notes

    def get_state(self, include_processes: bool = True) -> ShellState | None:
        """Return the shell's state, or None if there is nothing to restore.

        With `include_processes=False`, other processes are ignored and whatever cannot be
        restored is left out, so the call succeeds. An unchanged state is the same object.

        Raises:
            CheckpointError: `restore` could not reproduce the state. The message names the cause.
        """
        if self._process and self._has_exited():
            self._kill_shell()
        return self._state_tracker.get_state(
            self._process is not None, self._exit_code, self._needs_profile, include_processes
        )

    def check_restorable(self) -> None:
        """Restore the state in a second bash, and raise CheckpointError if that fails.

        For example, the working directory may have lost its permissions, or bash a library.
        """
        if (state := self.get_state()) is None:
            return
        trial = BashSession(self._container, _TRIAL_OUTPUT_BYTES, self._user)
        try:
            trial.restore(state, keeps_pid=False)
        except OSError as error:
            self._container.set_last_pid(state.last_pid)
            raise CheckpointError(f"a shell that cannot be started again ({error})") from None
        finally:
            trial._kill_shell()

    def restore(self, state: ShellState, keeps_pid: bool = True) -> None:
        """Replace the bash process with one that has `state`, or raise OSError."""
        self._kill_shell()
        self._exit_code = state.exit_code
        if state.script or state.dump:
            open_files = [OpenFile(*fields) for fields in state.open_files]
            self.start(state.needs_profile, open_files, state.last_pid)
            assert self._process is not None
            pid = state.get_shell_pid()  # The value of `$$`.
            if keeps_pid and pid and pid != get_container_pid(self._process.pid):
                self._kill_shell()
                self._container.set_last_pid(int(pid) - 1)
                self.start(state.needs_profile, open_files, state.last_pid)
            self._state_tracker.restore(state)
        self.output.buffer.set_state(*state.pending_output)
