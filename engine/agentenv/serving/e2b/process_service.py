"""The RPCs of `process.Process`."""

import signal
from typing import Annotated, Any, Literal

import pydantic

from agentenv.serving.e2b.commands import Command
from agentenv.serving.e2b.errors import ApiError
from agentenv.serving.e2b.launcher import LiveSandbox
from agentenv.serving.e2b.messages import Message
from agentenv.serving.e2b.rpc import RpcCall, encode_envelope

_KEEPALIVE_ENVELOPE = encode_envelope({"event": {"keepalive": {}}})
_TerminalLength = Annotated[int, pydantic.Field(ge=0, lt=2**16)]


class _TerminalSize(Message):
    cols: _TerminalLength = 0
    rows: _TerminalLength = 0


class _Terminal(Message):
    size: _TerminalSize = _TerminalSize(cols=80, rows=24)


class _ProcessConfig(Message):
    cmd: str
    args: list[str] = pydantic.Field(default_factory=list)
    envs: dict[str, str] = pydantic.Field(default_factory=dict)
    cwd: str | None = None


class _StartRequest(Message):
    process: _ProcessConfig
    pty: _Terminal | None = None
    tag: str | None = None
    stdin: bool = True


class _Selector(Message):
    pid: int | None = None
    tag: str | None = None


class _ProcessRequest(Message):
    process: _Selector


class _UpdateRequest(_ProcessRequest):
    pty: _Terminal | None = None


class _SignalRequest(_ProcessRequest):
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL", 15, 9]


class _Input(Message):
    stdin: bytes = b""
    pty: bytes = b""


class _InputEvent(Message):
    input: _Input


class _InputRequest(_ProcessRequest, _InputEvent):
    pass


class _StreamInputRequest(Message):
    start: _ProcessRequest | None = None
    data: _InputEvent | None = None


def _find_command(live: LiveSandbox, request: _ProcessRequest) -> Command:
    pid, tag = request.process.pid, request.process.tag
    commands = live.commands.commands_by_pid
    if pid is not None:
        command = commands.get(pid)
    else:
        command = next(
            (command for command in commands.values() if tag and command.tag == tag), None
        )
    if command is None:
        selector = f"tag {tag!r:.100}" if pid is None else f"pid {pid}"
        raise ApiError(404, f"no running command has the {selector}")
    return command


async def _stream_events(call: RpcCall, command: Command) -> dict[str, Any]:
    with command.attach() as envelopes:
        await call.send_envelope(
            encode_envelope({"event": {"start": {"pid": command.process.pid}}})
        )
        while envelope := await call.receive_item(envelopes, _KEEPALIVE_ENVELOPE):
            await call.send_envelope(envelope)
    return command.get_end_event()


async def start_process(live: LiveSandbox, call: RpcCall) -> dict[str, Any]:
    request = await call.read_envelope(_StartRequest)
    config = request.process
    options = await live.get_process_options(call.get_user(), config.cwd, config.envs)
    if request.pty:
        options |= {"pty": True, "rows": request.pty.size.rows, "columns": request.pty.size.cols}
    try:
        process = await live.sandbox.spawn(
            [config.cmd, *config.args],
            stdin=request.stdin or request.pty is not None,
            timeout=call.get_timeout(),
            **options,
        )
    except (FileNotFoundError, PermissionError) as error:  # To the SDK, 404 is a missing process.
        raise ApiError(400, f"cannot start the process: {error}") from None
    # No task switch comes between these lines, so the client misses no output.
    live.commands.add(command := Command(process, request.tag, config.envs, config.cwd))
    return await _stream_events(call, command)


async def attach_to_process(live: LiveSandbox, call: RpcCall) -> dict[str, Any]:
    request = await call.read_envelope(_ProcessRequest)
    return await _stream_events(call, _find_command(live, request))


async def list_processes(live: LiveSandbox, call: RpcCall) -> dict[str, Any]:
    commands = live.commands.commands_by_pid.values()
    return {"processes": [command.format_info() for command in commands]}


async def resize_terminal(live: LiveSandbox, call: RpcCall) -> None:
    request = await call.read_message(_UpdateRequest)
    process = _find_command(live, request).process
    if request.pty:
        await process.resize(request.pty.size.rows, request.pty.size.cols)


async def _write_input(command: Command, data: _Input) -> None:
    if data.stdin if command.process.has_pty else data.pty:
        expected = "pty" if command.process.has_pty else "stdin"
        raise ApiError(400, f"process {command.process.pid} takes only {expected} input")
    try:
        await command.process.write(data.stdin or data.pty)
    except BrokenPipeError:
        raise ApiError(
            400, "the process's stdin is closed, or it was started without one"
        ) from None


async def send_input(live: LiveSandbox, call: RpcCall) -> None:
    request = await call.read_message(_InputRequest)
    await _write_input(_find_command(live, request), request.input)


async def stream_input(live: LiveSandbox, call: RpcCall) -> dict[str, Any]:
    command = None
    async for request in call.read_envelopes(_StreamInputRequest):
        if request.start:
            command = _find_command(live, request.start)
        elif request.data:
            if command is None:
                raise ApiError(400, "expected a start event before the first data event")
            await _write_input(command, request.data.input)
    return {}


async def close_stdin(live: LiveSandbox, call: RpcCall) -> None:
    await _find_command(live, await call.read_message(_ProcessRequest)).process.close_stdin()


async def send_signal(live: LiveSandbox, call: RpcCall) -> None:
    request = await call.read_message(_SignalRequest)
    process = _find_command(live, request).process
    if request.signal in ("SIGNAL_SIGTERM", 15):
        await process.send_signal(signal.SIGTERM)
    else:
        await process.kill()
        await process.wait()


METHODS = {
    "/process.Process/Start": start_process,
    "/process.Process/Connect": attach_to_process,
    "/process.Process/List": list_processes,
    "/process.Process/Update": resize_terminal,
    "/process.Process/SendInput": send_input,
    "/process.Process/StreamInput": stream_input,
    "/process.Process/CloseStdin": close_stdin,
    "/process.Process/SendSignal": send_signal,
}
