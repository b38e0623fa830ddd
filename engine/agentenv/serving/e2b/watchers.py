"""Buffers a directory's events for a client that streams them or polls for them."""

import contextlib
import posixpath
import stat
from typing import Any

import anyio

from agentenv.sandboxes import AsyncSandbox, AsyncWatcher, FileInfo
from agentenv.serving.e2b.errors import ApiError, translate_error
from agentenv.serving.e2b.messages import format_time

_MAX_BUFFERED_EVENTS = 10_000


def format_entry(info: FileInfo) -> dict[str, Any]:
    """Return an `EntryInfo`, whose type and mode are those of a symlink's target."""
    is_symlink = stat.S_ISLNK(info.mode)
    mode = info.target_mode or info.mode
    type_name = "SYMLINK" if stat.S_ISLNK(mode) else "DIRECTORY" if stat.S_ISDIR(mode) else "FILE"
    # A protobuf timestamp, like `datetime`, ends with the year 9999.
    modified_time = min(max(info.modified_ns / 1e9, -6e10), 2.5e11)
    entry = {
        "name": info.name,
        "type": f"FILE_TYPE_{type_name}",
        "path": info.path,
        "size": str(info.size),
        "mode": stat.S_IMODE(mode) & 0o777,
        "permissions": stat.filemode(info.mode),
        "owner": info.owner,
        "group": info.group,
        "modifiedTime": format_time(modified_time),
    }
    if is_symlink:
        entry |= {"isSymlink": True, "symlinkTarget": info.symlink_target}
    return entry


class DirectoryWatcher:
    """Converts the events of `watcher`, from `collect_events` until `close`."""

    def __init__(
        self, sandbox: AsyncSandbox, watcher: AsyncWatcher, path: str, user: str, has_entries: bool
    ) -> None:
        self._sandbox = sandbox
        self._watcher = watcher
        self._path = path
        self._user = user
        self._has_entries = has_entries
        self._sender, self.events = anyio.create_memory_object_stream[dict[str, Any]](
            _MAX_BUFFERED_EVENTS
        )
        self._cancel_scope = anyio.CancelScope()
        self.error: ApiError | None = None

    async def collect_events(self) -> None:
        with self._cancel_scope, self._sender:
            try:
                async with self._watcher:
                    async for event in self._watcher:
                        kind = f"EVENT_TYPE_{event.kind.upper()}"
                        self._sender.send_nowait({"name": event.path, "type": kind})
            except anyio.BrokenResourceError:
                pass  # `close` came after the last event had been read.
            except anyio.WouldBlock:
                message = f"the watcher stopped with {_MAX_BUFFERED_EVENTS:,} unread events"
                self.error = ApiError(500, message)
            except Exception as error:
                self.error = translate_error(error)

    async def add_entry(self, event: dict[str, Any]) -> dict[str, Any]:
        """Return `event`, with its file's entry if the client asked for that."""
        if self._has_entries and event["type"] not in ("EVENT_TYPE_REMOVE", "EVENT_TYPE_RENAME"):
            with contextlib.suppress(OSError):
                path = posixpath.join(self._path, event["name"])
                event["entry"] = format_entry(await self._sandbox.stat(path, user=self._user))
        return event

    async def take_events(self) -> list[dict[str, Any]]:
        # The guest sends the events of earlier writes before it answers this call.
        with contextlib.suppress(OSError):
            await self._sandbox.stat(self._path, user=self._user)
        event_count = self.events.statistics().current_buffer_used
        if self.error and not event_count:
            raise self.error
        events = [self.events.receive_nowait() for _ in range(event_count)]
        return [await self.add_entry(event) for event in events]

    def close(self) -> None:
        self._cancel_scope.cancel()
        self.events.close()
