"""Translates a `FileView` into Landlock rules, which can only allow access."""

import contextlib
import os
from collections.abc import Iterator

from agentenv.images.file_view import SYSTEM_CONFIG_PATHS, SYSTEM_DIRECTORIES, FileView, is_within
from agentenv_guest.system import landlock

_SYSTEM_PATHS = (
    *SYSTEM_DIRECTORIES,
    *SYSTEM_CONFIG_PATHS,
    "/proc",
    "/sys/devices/system/cpu",
    "/etc/passwd",
    "/etc/group",
    "/etc/nsswitch.conf",
)


def list_readable_roots(file_view: FileView) -> list[str]:
    """Return the paths that contain everything that `iter_read_rules` makes readable."""
    return [*_SYSTEM_PATHS, *file_view.libraries, *file_view.sources, *file_view.shared_directories]


def _iter_rules_excluding(path: str, excluded_paths: list[str]) -> Iterator[tuple[str, int]]:
    """Yield the rules that make `path` readable, except for files under `excluded_paths`."""
    if not any(is_within(excluded_path, path) for excluded_path in excluded_paths):
        yield path, landlock.READ
    elif path not in excluded_paths:
        yield path, landlock.READ_DIR
        with contextlib.suppress(PermissionError):
            for entry in list(os.scandir(path)):
                if not entry.is_symlink():  # A rule would apply to its target.
                    yield from _iter_rules_excluding(entry.path, excluded_paths)


def iter_read_rules(file_view: FileView) -> Iterator[tuple[str, int]]:
    """Yield the `(path, rights)` rules that make the visible files readable.

    Each source file has its own rule, because a rule for its directory would also apply to a save
    that is written there later.
    """
    sources = [*file_view.sources, *file_view.shared_directories]
    for path in (*_SYSTEM_PATHS, *file_view.libraries):
        yield from _iter_rules_excluding(path, sources)  # A project may be in /usr/src.
    for source in sources:
        yield source, landlock.READ_DIR
        for entry, is_visible in file_view.walk_source(source):
            if is_visible and entry.is_file(follow_symlinks=False):
                yield entry.path, landlock.READ
