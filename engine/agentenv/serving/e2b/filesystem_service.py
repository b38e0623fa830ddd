"""The RPCs of `filesystem.Filesystem`."""

import contextlib
import stat
from typing import Annotated, Any

import pydantic

from agentenv.serving.e2b.errors import ApiError
from agentenv.serving.e2b.launcher import LiveSandbox
from agentenv.serving.e2b.messages import Message
from agentenv.serving.e2b.rpc import RpcCall, encode_envelope
from agentenv.serving.e2b.storage import generate_id
from agentenv.serving.e2b.watchers import DirectoryWatcher, format_entry

_MAX_WATCHERS = 64
_KEEPALIVE_ENVELOPE = encode_envelope({"keepalive": {}})


class _PathRequest(Message):
    path: str = ""
    depth: Annotated[int, pydantic.Field(ge=0, lt=2**32)] = 0
    recursive: bool = False
    include_entry: bool = False


class _MoveRequest(Message):
    source: str
    destination: str


class _WatcherRequest(Message):
    watcher_id: str


async def _resolve_path(live: LiveSandbox, call: RpcCall, path: str) -> tuple[str, str]:
    """Return the absolute path, and the user of the call."""
    user = call.get_user() or live.config.user
    return await live.resolve_path(path, user), user


async def _get_entry(live: LiveSandbox, path: str, user: str) -> dict[str, Any]:
    return {"entry": format_entry(await live.sandbox.stat(path, user=user))}


async def stat_path(live: LiveSandbox, call: RpcCall) -> dict[str, Any]:
    request = await call.read_message(_PathRequest)
    try:
        return await _get_entry(live, *await _resolve_path(live, call, request.path))
    except NotADirectoryError as error:  # The SDK's `exists` must return False.
        raise ApiError(404, str(error)) from None


async def make_directory(live: LiveSandbox, call: RpcCall) -> dict[str, Any]:
    path, user = await _resolve_path(live, call, (await call.read_message(_PathRequest)).path)
    if not await live.sandbox.make_directory(path, user=user):
        raise ApiError(409, f"the directory {path} exists")
    return await _get_entry(live, path, user)


async def move_path(live: LiveSandbox, call: RpcCall) -> dict[str, Any]:
    request = await call.read_message(_MoveRequest)
    source, user = await _resolve_path(live, call, request.source)
    destination = await live.resolve_path(request.destination, user)
    await live.sandbox.move(source, destination, user=user)
    return await _get_entry(live, destination, user)


async def list_directory(live: LiveSandbox, call: RpcCall) -> dict[str, Any]:
    request = await call.read_message(_PathRequest)
    path, user = await _resolve_path(live, call, request.path)
    infos = await live.sandbox.list_directory(path, depth=request.depth or 1, user=user)
    return {"entries": list(map(format_entry, infos))}


async def remove_path(live: LiveSandbox, call: RpcCall) -> None:
    request = await call.read_message(_PathRequest)
    if not request.path:  # It would resolve to the working directory.
        raise ApiError(400, "the path to remove is empty")
    path, user = await _resolve_path(live, call, request.path)
    with contextlib.suppress(FileNotFoundError):
        await live.sandbox.remove(path, user=user)


async def _start_watcher(live: LiveSandbox, call: RpcCall, request: _PathRequest) -> str:
    path, user = await _resolve_path(live, call, request.path)
    info = await live.sandbox.stat(path, user=user)
    if not stat.S_ISDIR(info.target_mode or info.mode):
        raise ApiError(400, f"{path} is not a directory")
    source = await live.sandbox.watch(path, recursive=request.recursive, user=user)
    if len(live.watchers) >= _MAX_WATCHERS:
        await source.close()
        raise ApiError(429, f"the sandbox already has {_MAX_WATCHERS} watchers")
    watcher = DirectoryWatcher(live.sandbox, source, path, user, request.include_entry)
    live.watchers[watcher_id := generate_id()] = watcher
    live.background.start(watcher.collect_events)
    return watcher_id


async def stream_events(live: LiveSandbox, call: RpcCall) -> None:
    watcher_id = await _start_watcher(live, call, await call.read_envelope(_PathRequest))
    watcher = live.watchers[watcher_id]
    try:
        await call.send_envelope(encode_envelope({"start": {}}))
        while event := await call.receive_item(watcher.events, _KEEPALIVE_ENVELOPE):
            await call.send_envelope(
                encode_envelope({"filesystem": await watcher.add_entry(event)})
            )
    finally:
        live.watchers.pop(watcher_id).close()
    if watcher.error:
        raise watcher.error


async def create_watcher(live: LiveSandbox, call: RpcCall) -> dict[str, Any]:
    return {"watcherId": await _start_watcher(live, call, await call.read_message(_PathRequest))}


async def _read_watcher_id(live: LiveSandbox, call: RpcCall) -> str:
    watcher_id = (await call.read_message(_WatcherRequest)).watcher_id
    if watcher_id not in live.watchers:
        raise ApiError(404, f"there is no watcher {watcher_id!r:.100}")
    return watcher_id


async def get_watcher_events(live: LiveSandbox, call: RpcCall) -> dict[str, Any]:
    return {"events": await live.watchers[await _read_watcher_id(live, call)].take_events()}


async def remove_watcher(live: LiveSandbox, call: RpcCall) -> None:
    live.watchers.pop(await _read_watcher_id(live, call)).close()


METHODS = {
    "/filesystem.Filesystem/Stat": stat_path,
    "/filesystem.Filesystem/MakeDir": make_directory,
    "/filesystem.Filesystem/Move": move_path,
    "/filesystem.Filesystem/ListDir": list_directory,
    "/filesystem.Filesystem/Remove": remove_path,
    "/filesystem.Filesystem/WatchDir": stream_events,
    "/filesystem.Filesystem/CreateWatcher": create_watcher,
    "/filesystem.Filesystem/GetWatcherEvents": get_watcher_events,
    "/filesystem.Filesystem/RemoveWatcher": remove_watcher,
}
