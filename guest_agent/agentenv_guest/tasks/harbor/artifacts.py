"""Reads the files that leave a container: its artifacts, and the verifier's own output."""

import fnmatch
import os
import shutil
import stat
from collections.abc import Collection

from agentenv_guest.system import file_tree
from agentenv_guest.system.changed_files import MAX_DEPTH, open_regular_file
from agentenv_guest.system.file_tree import TreeEntry


def _is_excluded(relative_path: str, patterns: Collection[str]) -> bool:
    """Match as `tar --exclude` does: against the whole path, and the part after each slash."""
    return any(
        fnmatch.fnmatchcase(relative_path, prefix + pattern.rstrip("/"))
        for pattern in patterns
        for prefix in ("", "*/")
    )


def _read_entry(name: str, directory_fd: int | None, max_bytes: int) -> tuple[int, bytes] | None:
    """Return the mode and data, or None for a special file. Raise OSError if it is too large."""
    file_stat = os.lstat(name, dir_fd=directory_fd)
    if stat.S_ISDIR(file_stat.st_mode):
        return file_stat.st_mode, b""
    if stat.S_ISLNK(file_stat.st_mode):
        return file_stat.st_mode, os.readlink(os.fsencode(name), dir_fd=directory_fd)
    if file_stat.st_size > max_bytes:
        raise OSError(f"{name} has more than {max_bytes} bytes")
    if (file := open_regular_file(name, directory_fd)) is None:
        return None
    with file:
        return file_stat.st_mode, file.read(file_stat.st_size)


def read_tree(
    path: str, max_bytes: int, excluded_patterns: Collection[str] = ()
) -> tuple[list[TreeEntry], list[str]]:
    """Return the entries at `path`, and the paths that were left out to stay within `max_bytes`.

    Below `path`, no symlink is followed, and those that lead out of it are dropped.
    """
    path = os.path.realpath(path)
    entries: list[TreeEntry] = []
    omitted_paths = []
    remaining_bytes = max_bytes

    def add_entry(relative_path: str, name: str, directory_fd: int | None) -> bool:
        nonlocal remaining_bytes
        if relative_path != "." and _is_excluded(relative_path, excluded_patterns):
            return False
        full_path = os.path.normpath(f"{path}/{relative_path}")
        try:
            if remaining_bytes < 0 or relative_path.count("/") > MAX_DEPTH:
                raise OSError("the tree is too large")
            if (entry := _read_entry(name, directory_fd, remaining_bytes)) is None:
                return False
        except FileNotFoundError:
            return False
        except OSError:
            omitted_paths.append(full_path)
            return False
        if stat.S_ISLNK(entry[0]) and not f"{os.path.realpath(full_path)}/".startswith(f"{path}/"):
            return False
        entries.append((relative_path, *entry))
        remaining_bytes -= file_tree.get_tree_size(entries[-1:])
        return stat.S_ISDIR(entry[0])

    if add_entry(".", path, None):
        for directory, subdirectories, names, directory_fd in os.fwalk(path):
            prefix = "." + directory.removeprefix(path.rstrip("/")).rstrip("/")
            subdirectories[:] = [
                name
                for name in sorted(subdirectories + names)
                if add_entry(f"{prefix}/{name}", name, directory_fd)
            ]
    return entries, omitted_paths


def replace_tree(path: str, entries: list[TreeEntry]) -> None:
    """Replace the contents of `path`, and let any user write to it, as Harbor does."""
    if os.path.isdir(path):
        shutil.rmtree(os.path.realpath(path), ignore_errors=True)
    file_tree.write_tree(path, entries)
    if os.path.isdir(path):
        os.chmod(path, 0o777)


def select_subtree(entries: list[TreeEntry], relative_path: str) -> list[TreeEntry]:
    """Return the entries at and below `relative_path`, named relative to it."""
    prefix = "." if relative_path == "." else f"./{relative_path}"
    return [
        ("." + name.removeprefix(prefix), mode, data)
        for name, mode, data in entries
        if f"{name}/".startswith(f"{prefix}/")
    ]
