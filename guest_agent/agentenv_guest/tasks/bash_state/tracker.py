"""Keeps the state of a session's bash up to date, with as little work as each command requires."""

import os
import re
import resource
import signal
import time
from collections.abc import Sequence

from agentenv_guest.system.overlay_archive import CheckpointError
from agentenv_guest.tasks.bash_state import model, process_attributes, random_generator
from agentenv_guest.tasks.bash_state.command_effects import Effect, classify_command, has_hooks
from agentenv_guest.tasks.bash_state.model import (
    COMMAND_FD,
    OUTPUT_FD,
    STATE_TIMEOUT,
    Dump,
    ExecuteCode,
    ShellState,
)
from agentenv_guest.tasks.bash_state.restorer import Restorer
from agentenv_guest.tasks.container.capture import HeadTailBuffer, OutputCapture
from agentenv_guest.tasks.container.children import ContainerProcess
from agentenv_guest.tasks.container.container import Container

_MAX_DUMP_BYTES = 64 << 20
_MAX_FINISHED_JOBS = 1024
_MAX_PROBED_PIDS = 2048
_MAX_NAMED_PROCESSES = 8
_RANDOM_DECLARATION = re.compile(rb"\ndeclare -i(?P<flags>\w*) RANDOM(?:\n|(?P<value>=))")
_KILLED_EXIT_CODE = 128 + signal.SIGKILL


class StateTracker:
    """Captures and restores the state of the bash processes of one session."""

    def __init__(
        self,
        container: Container,
        output: OutputCapture,
        command_fd: int,
        execute_line: ExecuteCode,
        source_script: ExecuteCode,
    ) -> None:
        self._container = container
        self._output = output
        self._command_fd = command_fd
        self._execute_line = execute_line
        self._source_script = source_script
        self._process_start_count = -1  # The container's, when bash was last its only process.

    def attach(self, process: ContainerProcess) -> None:
        """Track `process`, a bash that has just started."""
        self._pid = process.pid
        self._cwd_link = b"/proc/%d/cwd" % process.pid
        self._initial_rlimits = process_attributes.read_rlimits(process.pid)
        self._state = ShellState()
        self._dump: Dump | None = None
        self._effect = Effect.ANY  # Of the commands since `_state` was updated.
        self._is_reusable = False  # Whether `classify_command` applies to `_dump`.
        self._problems: list[str] = []  # What `_state` lacks.
        self._has_seeded_random = False
        self._random_state = 0
        self._status_word = b"0"  # The exit code that queries preserve.
        self._has_processes = False
        self._probed_pid = 0  # No process up to it can be a job that is not in `_state`.

    def record_command(self, command: str) -> None:
        """Note that bash is about to run `command`."""
        self._has_seeded_random |= "RANDOM=" in command
        if self._dump and self._is_reusable and self._effect < Effect.ANY:
            self._effect = max(self._effect, classify_command(command, self._dump))
        else:
            self._effect = Effect.ANY

    def invalidate(self) -> None:
        """Note that bash runs code that `record_command` has not seen."""
        self._effect = Effect.ANY

    def get_state(
        self, is_running: bool, exit_code: int, needs_profile: bool, include_processes: bool
    ) -> ShellState | None:
        """See `BashSession.get_state`. `is_running` tells whether the attached bash still runs."""
        container, processes = self._container, []
        effect = self._effect if is_running else Effect.ANY
        if effect or self._process_start_count != container.process_start_count:
            if len(pids := {*container.usage.list_pids()}) > is_running:
                if is_running:
                    pids.discard(process_attributes.get_container_pid(self._pid))
                processes = container.usage.list_live_processes(pids)
            self._process_start_count = -1 if processes else container.process_start_count
            if processes and include_processes:
                raise CheckpointError(_describe_processes(processes))
            self._output.drain()
        pending_output = self._output.buffer.get_state()
        if not is_running:
            return ShellState(pending_output=pending_output) if pending_output[0] else None
        if effect:
            self._update_state(effect, exit_code, bool(processes))
        if self._problems and include_processes:
            raise CheckpointError("; ".join(self._problems))
        state = self._state
        try:  # Another process of the container can rename the directory between commands.
            working_directory = os.readlink(self._cwd_link)
        except OSError:  # Bash has just exited.
            return self.get_state(False, exit_code, needs_profile, include_processes)
        values = exit_code, needs_profile, working_directory, pending_output
        if values != (
            state.exit_code,
            state.needs_profile,
            state.working_directory,
            state.pending_output,
        ):
            state = self._state = state._replace(
                exit_code=exit_code,
                needs_profile=needs_profile,
                working_directory=working_directory,
                pending_output=pending_output,
            )
        return state

    def _update_state(self, effect: Effect, exit_code: int, has_processes: bool) -> None:
        self._status_word, self._has_processes = b"%d" % exit_code, has_processes
        self._problems = []
        try:
            rlimits = process_attributes.list_changed_rlimits(self._pid, self._initial_rlimits)
            self._state = self._state._replace(rlimits=rlimits)
            self._read_dump(model.FULL_DUMP_COMMANDS if effect == Effect.ANY else ())
            if effect == Effect.ANY:
                self._probe_hidden_state()
        except (CheckpointError, OSError, ValueError) as error:
            self._problems.append(f"the shell did not report its state: {error}")
            self._is_reusable = False
            return
        # What is left out because of a process can be read once that process has exited.
        self._effect = Effect.ANY if self._problems and has_processes else Effect.NONE

    def _query(self, commands: Sequence[bytes], is_noisy: bool = False) -> bytes:
        """Run `commands`, leaving `$?` unchanged, and return their output.

        If `is_noisy`, a trap or xtrace may write to stdout between the commands.
        """
        # A write to the memfd beyond RLIMIT_FSIZE would terminate bash.
        uses_pipe = any(rlimit[0] == resource.RLIMIT_FSIZE for rlimit in self._state.rlimits)
        if uses_pipe and self._has_processes:
            raise CheckpointError("it has a file size limit and background processes")
        redirection = b" >&%d" % (OUTPUT_FD if uses_pipe else COMMAND_FD)
        if is_noisy:
            line = b"".join(command + redirection + b"&&:;" for command in commands)
        else:
            line = b"{ %b;}%b&&:;" % (b";".join(commands), redirection)
        pending_buffer = self._output.buffer
        if uses_pipe:
            self._output.buffer = HeadTailBuffer(_MAX_DUMP_BYTES)
        else:
            os.lseek(self._command_fd, 0, os.SEEK_SET)
        try:
            if self._execute_line(line, STATE_TIMEOUT, self._status_word) is None:
                raise CheckpointError(f"it exited or did not reply within {STATE_TIMEOUT:g} s")
            if uses_pipe:
                self._output.drain()
                data, excess_bytes = self._output.buffer.get_state()
            else:
                size = os.lseek(self._command_fd, 0, os.SEEK_CUR)
                data = os.pread(self._command_fd, min(size, _MAX_DUMP_BYTES), 0)
                excess_bytes = size - len(data)
        finally:
            if uses_pipe:
                self._output.buffer = pending_buffer
        if excess_bytes:
            raise CheckpointError(f"it is larger than {_MAX_DUMP_BYTES >> 20} MiB")
        return data

    def _read_dump(self, full_commands: Sequence[bytes]) -> None:
        commands = full_commands or model.VOLATILE_DUMP_COMMANDS
        data = self._query(commands)
        if not data.startswith(model.DUMP_PREFIX) or b"' DEBUG\n" in data:
            data = self._query(commands, is_noisy=True)
        volatile_data, _, dump_data = data.partition(model.SECTION_SEPARATOR)
        _, last_pid, hash_table = volatile_data.split(b"\0", 2)
        state = self._state._replace(last_pid=int(last_pid), hash_table=hash_table)
        if full_commands:
            self._dump = dump = model.parse_dump(dump_data)
            seconds = int(dump.seconds) if dump.seconds.removeprefix(b"-").isdigit() else 0
            state = state._replace(dump=dump_data, seconds_origin=int(time.time()) - seconds)
        self._state = state

    def _probe_hidden_state(self) -> None:
        """Add what a dump does not show to the state."""
        assert self._dump is not None
        dump, problems = self._dump, self._problems
        open_files = process_attributes.list_open_files(self._pid, self._output.write_fd, problems)
        self._state = self._state._replace(
            open_files=[*map(tuple, open_files)],  # type: ignore[list-item]
            random_statement=self._probe_random(dump),
            finished_jobs=self._probe_finished_jobs(dump),
        )
        # A child process can move the offset of an open file.
        self._is_reusable = not (problems or open_files or has_hooks(dump))

    def _probe_random(self, dump: Dump) -> bytes:
        """Return the statement that restores RANDOM, if a command may have seeded it."""
        declaration = _RANDOM_DECLARATION.search(dump.variables)
        # Bash shows a value once the variable has been read.
        if not (declaration and (declaration["value"] or self._has_seeded_random)):
            return b""
        if dump.version.startswith((b"4.", b"5.0.")) or b"r" in declaration["flags"]:
            if self._has_seeded_random:
                self._problems.append("RANDOM is seeded, and is readonly or bash is older than 5.1")
            return b""
        command = rb"\builtin printf '%d '" + b" $RANDOM" * random_generator.SAMPLE_COUNT
        values = [*map(int, self._query([command], is_noisy=True).split())]
        if len(values) != random_generator.SAMPLE_COUNT:
            raise ValueError("RANDOM is unreadable")
        statement, self._random_state = random_generator.find_rewind_statement(
            values, self._random_state
        )
        if statement:
            self._query([statement], is_noisy=True)
        return statement

    def _probe_finished_jobs(self, dump: Dump) -> Sequence[tuple[int, int]]:
        """Return the pid and exit code of each job that `wait` accepts.

        Bash cannot list them, so each pid that was allocated while `$!` changed is tried.
        """
        if not dump.last_job_pid:
            self._probed_pid = self._state.last_pid
            return ()
        known_jobs, last_job_pid = self._state.finished_jobs, int(dump.last_job_pid)
        if self._has_processes or b"posix" in dump.set_options:
            # `wait` would block in the first case, and make bash forget the job in the second.
            self._problems.append("the shell has started background jobs, and is in POSIX mode")
            return [*({last_job_pid: _KILLED_EXIT_CODE} | dict(known_jobs)).items()]
        first_pid = max(self._probed_pid, last_job_pid - _MAX_PROBED_PIDS) + 1
        pids = sorted({*dict(known_jobs), *range(first_pid, last_job_pid + 1), last_job_pid})
        self._probed_pid = self._state.last_pid
        template = rb"\builtin wait %d 2>&1&&:;\builtin printf '\0%%d\0' $?"
        commands = [b"{ %b;}" % (template % pid) for pid in pids]
        fields = self._query(commands).split(b"\0")
        jobs = [
            (pid, int(exit_code))
            for pid, message, exit_code in zip(pids, fields[::2], fields[1::2], strict=False)
            if exit_code != b"127" or b"wait: " not in message
        ]
        return jobs[-_MAX_FINISHED_JOBS:]

    def restore(self, state: ShellState) -> None:
        """Give `state` to the attached bash, which has run no command, or raise OSError."""
        restorer = Restorer(self._container, self._output, self._execute_line, self._source_script)
        if state.script:
            restorer.restore_release_1_state(state)
            return
        self._update_state(Effect.ANY, 0, has_processes=False)
        if self._dump is None:
            raise OSError(self._problems[0])
        restorer.restore_state(state, self._dump, self._pid)
        self._state, self._dump = state, model.parse_dump(state.dump)
        self._has_seeded_random = bool(state.random_statement)
        self._probed_pid = state.last_pid
        self._is_reusable = not (state.open_files or has_hooks(self._dump))


def _describe_processes(processes: Sequence[tuple[str, str]]) -> str:
    names = ", ".join(f"{name} (pid {pid})" for pid, name in processes[:_MAX_NAMED_PROCESSES])
    if (other_count := len(processes) - _MAX_NAMED_PROCESSES) > 0:
        names += f" and {other_count} more"
    return f"the container has running processes: {names}"
