"""Reads and updates a guest's copy of a team's shared directory. The host merges the copies."""

import os
import shutil
import stat
from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

from agentenv_guest.protocol import frames
from agentenv_guest.system import file_tree
from agentenv_guest.system.file_tree import TreeEntry

ROOT_ENTRY: TreeEntry = (".", stat.S_IFDIR | 0o777, b"")


def normalize_mode(mode: int) -> int:
    """Keep only the file type and whether it is executable, as agents may be different users."""
    is_non_executable_file = stat.S_ISREG(mode) and not mode & stat.S_IXUSR
    return stat.S_IFMT(mode) | (0o666 if is_non_executable_file else 0o777)


def compute_digest(entries: Iterable[TreeEntry]) -> int:
    return xxh3_64_intdigest(frames.pack_message(sorted(entries)))


def read_if_changed(
    directory: str, known_digest: int, max_bytes: int
) -> list[TreeEntry] | str | None:
    """Return the entries, None if they match `known_digest`, or a message if reading fails."""
    try:
        is_directory = os.path.isdir(directory) and not os.path.islink(directory)
        tree = file_tree.read_tree(directory, max_bytes) if is_directory else []
    except (OSError, RecursionError) as error:
        return str(error)
    entries = [(name, normalize_mode(mode), data) for name, mode, data in tree]
    return None if compute_digest(entries) == known_digest else entries


def apply_changes(directory: str, removed_paths: list[str], entries: list[TreeEntry]) -> None:
    """Delete `removed_paths` under `directory`, and then write `entries`."""
    for path in (os.path.normpath(os.path.join(directory, name)) for name in removed_paths):
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path, ignore_errors=True)
        elif os.path.lexists(path):
            os.unlink(path)
    previous_umask = os.umask(0)
    try:
        file_tree.write_tree(directory, entries)
    finally:
        os.umask(previous_umask)
