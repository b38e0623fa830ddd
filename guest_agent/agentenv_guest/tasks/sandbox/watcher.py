"""Reports the changes in a directory with inotify, as records of a kind and a relative path."""

import contextlib
import errno
import os
import struct
from collections.abc import Iterator

from agentenv_guest.protocol.sandbox_jobs import pack_record
from agentenv_guest.system import linux
from agentenv_guest.system.blocking_io import write_all

_EVENT_HEADER = struct.Struct("iIII")  # watch descriptor, mask, cookie, name size
_IN_MOVED_FROM, _IN_MOVED_TO, _IN_CREATE = 0x40, 0x80, 0x100
_IN_Q_OVERFLOW, _IN_IGNORED, _IN_ONLYDIR, _IN_ISDIR = 0x4000, 0x8000, 0x1000000, 0x40000000
_KINDS = {
    0x2: "write",
    0x4: "chmod",
    _IN_MOVED_FROM: "rename",
    _IN_MOVED_TO: "create",
    _IN_CREATE: "create",
    0x200: "remove",
}
_WATCH_MASK = sum(_KINDS) | _IN_ONLYDIR


class _DirectoryWatcher:
    def __init__(self, root_path: str, is_recursive: bool) -> None:
        self._root_path, self._is_recursive = root_path, is_recursive
        self._fd = linux.create_inotify_fd()
        self.directories: dict[int, str] = {}  # Relative paths, by watch descriptor.

    def add_directory(self, relative_path: str) -> list[str]:
        """Watch a directory. If recursive, also watch those below it, and return all entries."""
        path = os.path.join(self._root_path, relative_path)
        try:
            self.directories[linux.add_inotify_watch(self._fd, path, _WATCH_MASK)] = relative_path
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        entry_paths = []
        for entry in list(os.scandir(path)) if self._is_recursive else ():
            entry_paths.append(os.path.join(relative_path, entry.name))
            if entry.is_dir(follow_symlinks=False):
                entry_paths += self._add_subdirectory(entry_paths[-1])
        return entry_paths

    def _add_subdirectory(self, relative_path: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            return self.add_directory(relative_path)
        return []

    def _remove_subtree(self, relative_path: str) -> None:
        for descriptor, directory in list(self.directories.items()):
            if f"{directory}/".startswith(f"{relative_path}/"):
                del self.directories[descriptor]

    def read_events(self) -> Iterator[list[str]]:
        """Wait for the next events, and yield them."""
        data, offset = os.read(self._fd, 1 << 16), 0
        while offset < len(data):
            descriptor, mask, _, name_size = _EVENT_HEADER.unpack_from(data, offset)
            offset += _EVENT_HEADER.size + name_size
            name = os.fsdecode(data[offset - name_size : offset].rstrip(b"\0"))
            if mask & _IN_Q_OVERFLOW:
                raise OSError(errno.ENOBUFS, "events were lost: they were read too slowly")
            if mask & _IN_IGNORED:
                self.directories.pop(descriptor, None)
            if not name or descriptor not in self.directories:
                continue
            path = os.path.join(self.directories[descriptor], name)
            yield from ([kind, path] for bit, kind in _KINDS.items() if mask & bit)
            if self._is_recursive and mask & _IN_ISDIR:
                if mask & _IN_MOVED_FROM:
                    self._remove_subtree(path)
                elif mask & (_IN_CREATE | _IN_MOVED_TO):  # It may have entries already.
                    yield from (["create", entry] for entry in self._add_subdirectory(path))


def watch_directory(output_fd: int, path: str, is_recursive: bool) -> None:
    """Write an empty record once the watch has begun, then events until `path` is removed."""
    watcher = _DirectoryWatcher(path, is_recursive)
    watcher.add_directory("")
    write_all(output_fd, pack_record([]))
    while watcher.directories:
        write_all(output_fd, b"".join(map(pack_record, watcher.read_events())))
