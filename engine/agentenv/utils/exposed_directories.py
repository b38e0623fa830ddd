"""Hides new files, such as saves, in the directories that running guests can read."""

import contextlib
import errno
import logging
import os
from collections.abc import Collection, Iterator
from pathlib import Path

logger = logging.getLogger("agentenv")
# An overlay that is mounted with `userxattr`, and so without `metacopy`, refuses to look up a file
# with this attribute. See `ovl_lookup` in Linux's fs/overlayfs/namei.c.
_OVERLAY_REFUSAL_XATTR = "user.overlay.metacopy"
# Each directory in which running guests would see a new file, and the hidden paths in it.
_exposed_directories: list[tuple[str, Collection[str]]] = []
# The directories that running guests see through an overlay.
_overlay_directories: list[str] = []


@contextlib.contextmanager
def register_exposed_directory(directory: str, hidden_paths: Collection[str]) -> Iterator[None]:
    """Make `hide_new_file` reject paths in `directory`, except under `hidden_paths`."""
    _exposed_directories.append(registration := (directory, hidden_paths))
    try:
        yield
    finally:
        _exposed_directories.remove(registration)


@contextlib.contextmanager
def register_overlay_directory(directory: str) -> Iterator[None]:
    """Make `hide_new_file` log a warning if it cannot hide a file in `directory`."""
    _overlay_directories.append(directory)
    try:
        yield
    finally:
        _overlay_directories.remove(directory)


def hide_new_file(fd: int, path: Path) -> None:
    """Hide the empty file `fd`, which will be renamed to `path`, from guests that are running.

    Raises:
        PermissionError: `path` is in a mount through which they would read it.
    """
    parents = {str(parent) for parent in path.resolve().parents}
    for directory, hidden_paths in _exposed_directories.copy():
        if directory in parents and parents.isdisjoint(hidden_paths):
            raise PermissionError(
                errno.EACCES,
                f"running guests could read it, because {directory} is in `mounts`. Use a path "
                "outside that directory",
            )
    try:
        os.setxattr(fd, _OVERLAY_REFUSAL_XATTR, b"")
    except OSError as error:
        if not parents.isdisjoint(_overlay_directories):
            logger.warning(
                "running sandbox guests can read %s, because its file system has no extended "
                "attributes (%s). Write it outside their source directories.",
                path,
                error.strerror,
            )


def log_hidden_paths(mount_source: str, hidden_paths: list[str]) -> None:
    if hidden_paths:
        logger.warning(
            "mounts: guests cannot read what AgentENV stores, so these entries of %s are hidden: "
            "%.500s",
            mount_source,
            ", ".join(sorted(os.path.relpath(path, mount_source) for path in hidden_paths)),
        )
