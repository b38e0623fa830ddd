"""Tracks a sandbox's commands, and copies their output to every client that is attached."""

import base64
import signal
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from agentenv.sandboxes import AsyncProcess, ExitStatus
from agentenv.serving.e2b.background import BackgroundTasks
from agentenv.serving.e2b.errors import ApiError, create_stopped_error, translate_error
from agentenv.serving.e2b.rpc import encode_envelope

_MAX_QUEUED_CHUNKS = 2  # Beyond this, a client that does not read blocks the command's output.
_MAX_ATTACHED_CLIENTS = 32


def _format_end_event(status: ExitStatus) -> dict[str, Any]:
    if status.signal:
        text = f"signal: {(signal.strsignal(status.signal) or '').lower()}"
        event = {"exitCode": -1, "status": text}
    else:
        text = f"exit status {status.exit_code}"
        event = {"exitCode": status.exit_code, "exited": True, "status": text}
    if status.exit_code:
        event["error"] = text + "".join(f" (reached {name})" for name in status.reached_limits)
    return {"event": {"end": event}}


@dataclass
class Command:
    """A process, until its output has ended. Output is discarded while no client is attached."""

    process: AsyncProcess
    tag: str | None
    env_vars: dict[str, str] = field(default_factory=dict)  # As the client gave them.
    cwd: str | None = None
    _result: dict[str, Any] | ApiError | None = None
    _senders: list[MemoryObjectSendStream[bytes]] = field(default_factory=list)

    def attach(self) -> MemoryObjectReceiveStream[bytes]:
        """Return a stream of the envelopes of all later output. The caller closes it."""
        self._remove_detached_clients()
        if len(self._senders) >= _MAX_ATTACHED_CLIENTS:
            raise ApiError(429, f"{_MAX_ATTACHED_CLIENTS} clients are attached to this process")
        sender, receiver = anyio.create_memory_object_stream[bytes](_MAX_QUEUED_CHUNKS)
        self._senders.append(sender)
        return receiver

    def format_info(self) -> dict[str, Any]:
        program, *arguments = self.process.command
        config = {"cmd": program, "args": arguments, "envs": self.env_vars, "cwd": self.cwd}
        return {"pid": self.process.pid, "config": config, "tag": self.tag}

    def get_end_event(self) -> dict[str, Any]:
        """Return the last event, or raise the error that ended the output."""
        if isinstance(self._result, dict):
            return self._result
        raise self._result or create_stopped_error("the server is shutting down")

    def _remove_detached_clients(self) -> None:
        for sender in self._senders.copy():
            if not sender.statistics().open_receive_streams:
                self._senders.remove(sender)
                sender.close()

    async def _broadcast(self, stream_name: str, data: bytes) -> None:
        event = {"event": {"data": {stream_name: base64.b64encode(data).decode()}}}
        envelope = encode_envelope(event)
        for sender in self._senders.copy():
            try:
                await sender.send(envelope)
            except anyio.BrokenResourceError, anyio.ClosedResourceError:
                self._remove_detached_clients()

    async def forward_output(self) -> None:
        try:
            async for chunk in self.process:
                if self._senders:
                    stream_name = "pty" if self.process.has_pty else chunk.stream
                    await self._broadcast(stream_name, chunk.data)
            status = await self.process.wait()
            if status.timed_out:
                raise ApiError(504, "the process exceeded its timeout, and was killed")
            self._result = _format_end_event(status)
        except Exception as error:
            self._result = translate_error(error)
        finally:
            for sender in self._senders:
                sender.close()


class CommandTable:
    def __init__(self, background: BackgroundTasks) -> None:
        self._background = background
        self.commands_by_pid: dict[int, Command] = {}

    def add(self, command: Command) -> None:
        self.commands_by_pid[command.process.pid] = command
        self._background.start(partial(self._run_command, command))

    async def _run_command(self, command: Command) -> None:
        try:
            await command.forward_output()
        finally:
            # After a restart of the guest, another command may have the same pid.
            if self.commands_by_pid.get(command.process.pid) is command:
                del self.commands_by_pid[command.process.pid]
