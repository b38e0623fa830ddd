"""Takes a bash that has just started to a captured state."""

import resource
from typing import NamedTuple

from agentenv_guest.tasks.bash_state.model import (
    STATE_TIMEOUT,
    Dump,
    ExecuteCode,
    ShellState,
    parse_dump,
)
from agentenv_guest.tasks.bash_state.process_attributes import provide_directory
from agentenv_guest.tasks.bash_state.restore_script import build_restore_code, quote_word
from agentenv_guest.tasks.container.capture import OutputCapture
from agentenv_guest.tasks.container.container import Container


class Restorer(NamedTuple):
    """Its methods raise OSError, with bash's message, if any part of a state is not restored."""

    container: Container
    output: OutputCapture
    execute_line: ExecuteCode
    source_script: ExecuteCode

    def restore_release_1_state(self, state: ShellState) -> None:
        """Run the state's script. It always has errors, such as redefining a readonly function."""
        names = " ".join(filter(str.isidentifier, self.container.env_vars))
        self._run_script(f"unset -v {names}\n".encode() + state.script + b"\n\\builtin :")
        self.container.set_last_pid(state.last_pid)
        self._finish(state, rb"\builtin :")

    def restore_state(self, state: ShellState, initial_dump: Dump, pid: int) -> None:
        """Restore `state` in the bash with `pid`, whose own state is `initial_dump`."""
        dump = parse_dump(state.dump)
        if state.finished_jobs or dump.last_job_pid:  # Nothing else here starts a process.
            self._restore_jobs(dict(state.finished_jobs), int(dump.last_job_pid or 0))
            self.container.set_last_pid(state.last_pid)
        logical_path = (dump.directory_stack or [state.working_directory])[0]
        with provide_directory(self.container, logical_path, state.working_directory):
            self._run_script(rb"\builtin cd -- " + quote_word(logical_path))
        script, final_commands = build_restore_code(state, dump, initial_dump)
        self._run_script(script)
        self._finish(state, final_commands)
        for resource_number, soft_limit, hard_limit in state.rlimits:
            resource.prlimit(pid, resource_number, (soft_limit, hard_limit))

    def _run_script(self, script: bytes) -> None:
        exit_code = self.source_script(script, STATE_TIMEOUT, b"$?")
        output = self.output.take_text().strip()
        if exit_code != 0:
            reason = "it exited or timed out" if exit_code is None else output[-500:]
            raise OSError(f"the shell could not restore its state: {reason}")

    def _finish(self, state: ShellState, final_commands: bytes) -> None:
        line = final_commands + rb"||\builtin exit;"
        if self.execute_line(line, STATE_TIMEOUT, b"%d" % state.exit_code) is None:
            raise OSError("the shell could not restore its traps or options")

    def _restore_jobs(self, exit_codes: dict[int, int], last_job_pid: int) -> None:
        """Run a job with each pid and exit code, so that `wait` and `$!` know them."""
        previous_pid = -1
        for pid in [*sorted(exit_codes.keys() - {last_job_pid}), *filter(None, [last_job_pid])]:
            if pid != previous_pid + 1:
                self.container.set_last_pid(pid - 1)
            previous_pid = pid
            ending = b"wait $!" if pid in exit_codes else b"disown"
            self._run_script(
                rb"\builtin exit %d & \builtin %b; (($! == %d))||"
                rb"! \builtin echo pid %d is not available"
                % (exit_codes.get(pid, 0), ending, pid, pid)
            )
