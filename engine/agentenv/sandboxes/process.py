"""A process in a sandbox, and the results of commands."""

import signal
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from agentenv.errors import UsageError
from agentenv.sandboxes import arguments
from agentenv.sandboxes.job import Job, create_reply_error
from agentenv.utils.text import escape_controls
from agentenv_guest.protocol.sandbox_jobs import STDERR, STDOUT


@dataclass(frozen=True, kw_only=True)
class ExitStatus:
    """How a process has ended.

    Attributes:
        exit_code: The exit status, or 128 + N after signal N.
        signal: The signal that killed it, or None.
        timed_out: Whether it was killed for its `timeout`.
        reached_limits: A description of each of the sandbox's limits that had been reached.
    """

    exit_code: int
    signal: int | None = None
    timed_out: bool = False
    reached_limits: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ExecResult(ExitStatus):
    """The exit status and the output of a command.

    Attributes:
        is_truncated: Whether a stream exceeded `max_output_bytes`, so only its end was kept.
    """

    stdout: bytes
    stderr: bytes
    is_truncated: bool = False


class OutputChunk(NamedTuple):
    stream: Literal["stdout", "stderr"]
    data: bytes


def _parse_exit_status(result: Any) -> ExitStatus:
    match result:
        case [int(exit_code), int() | None as signal_number, bool(timed_out), list(notes)]:
            return ExitStatus(
                exit_code=exit_code,
                signal=signal_number,
                timed_out=timed_out,
                reached_limits=tuple(escape_controls(str(note)) for note in notes),
            )
    raise create_reply_error("an invalid exit status")


async def run_to_completion(job: Job, stdin: bytes, max_output_bytes: int) -> ExecResult:
    """Write `stdin` while reading the output, and keep the end of each stream."""
    unsent, is_truncated = memoryview(stdin), False
    outputs = {STDOUT: bytearray(), STDERR: bytearray()}
    while True:
        if unsent and not job.is_input_closed and not (unsent := job.write_nowait(unsent)):
            job.end_input()
        while chunk := job.read_nowait():
            output = outputs[chunk[0]]
            output += chunk[1]
            if (excess_bytes := len(output) - max_output_bytes) > 0:
                del output[:excess_bytes]
                is_truncated = True
        if job.has_exited and job.has_output_ended:
            break
        await job.wait_for_change()
    return ExecResult(
        **vars(_parse_exit_status(job.result)),
        stdout=bytes(outputs[STDOUT]),
        stderr=bytes(outputs[STDERR]),
        is_truncated=is_truncated,
    )


class AsyncProcess:
    """A process from `spawn`. Iterating over it yields each `OutputChunk`, to one reader at a time.

    It blocks once about 256 KiB of its output is unread. Dropping this object does not kill it.

    Attributes:
        pid: Its id inside the sandbox.
        command: Its argv.
        has_pty: Whether it has a terminal, whose output is all "stdout".
    """

    def __init__(self, owner: object, job: Job, command: list[str], has_pty: bool) -> None:
        assert job.pid is not None
        self._owner, self._job = owner, job  # The owner keeps the sandbox open.
        self.pid, self.command, self.has_pty = job.pid, command, has_pty

    def __repr__(self) -> str:
        return f"<process {self.pid}: {self.command!r:.200}>"

    @property
    def exit_status(self) -> ExitStatus | None:
        """The result of `wait`, or None while the process runs."""
        return _parse_exit_status(self._job.result) if self._job.has_exited else None

    async def read(self) -> OutputChunk | None:
        """Return the next output, or None once every process has closed the pipes or terminal.

        Raises:
            ProcessLostError: The sandbox's guest has died.
        """
        if (chunk := await self._job.read()) is None:
            return None
        return OutputChunk("stdout" if chunk[0] == STDOUT else "stderr", bytes(chunk[1]))

    async def write(self, data: bytes | str) -> None:
        """Write to the standard input, waiting while the process does not read it.

        Raises:
            BrokenPipeError: The standard input is closed.
        """
        await self._job.write(arguments.convert_data(data))

    async def close_stdin(self) -> None:
        """Close the standard input after the written data. A terminal gets Ctrl-D instead."""
        if self.has_pty:
            self._job.send(["end_input"])
        else:
            self._job.end_input()

    async def resize(self, rows: int, columns: int) -> None:
        """Set the size of the terminal, which sends SIGWINCH to its foreground processes."""
        if not self.has_pty:
            raise UsageError("resize needs a process that was spawned with pty=True")
        self._job.send(["resize", *arguments.check_terminal_size(rows, columns)])

    async def send_signal(self, signal_number: int) -> None:
        """Signal this process alone. Nothing happens if it has exited."""
        self._job.send(
            ["signal", arguments.check_integer("signal_number", signal_number, 0, signal.NSIG - 1)]
        )

    async def kill(self) -> None:
        """Send SIGKILL to this process and to every process that it has started."""
        self._job.send(["kill"])

    async def wait(self) -> ExitStatus:
        """Wait until the process exits. This does not read its output.

        Raises:
            ProcessLostError: The sandbox's guest has died.
        """
        return _parse_exit_status(await self._job.wait_for_result())

    async def close(self) -> None:
        """Kill the process as `kill` does if it is running, and drop its unread output."""
        self._job.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> OutputChunk:
        if (chunk := await self.read()) is None:
            raise StopAsyncIteration
        return chunk

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self.close()
