"""The host files that are visible to an env's code. Every backend exposes the same view.

The sandbox factory imports this module at each engine's start, so it has few imports.
"""

import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import agentenv_guest
from agentenv.utils.private_files import PrivateFileDetector

SYSTEM_DIRECTORIES = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
SYSTEM_CONFIG_PATHS = (
    "/etc/alternatives",
    "/etc/fonts",
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/etc/mime.types",
    "/etc/os-release",
)
_TASK_GUEST_PACKAGES = ("agentenv_guest", "httptools", "msgpack", "PIL", "xxhash")


class FileView(NamedTuple):
    """The host paths that a guest can read.

    Attributes:
        working_directory: The guest's working directory.
        python_path: The guest's `sys.path`.
        libraries: Python and its installed packages, which are fully visible.
        sources: The user's source directories, which are visible without their dotfiles.
        shared_directories: General-purpose directories, such as the home directory, in which only
            Python modules and packages are visible.
        symlinks: The symlinks through which the paths above are reached, and their targets.
        private_paths: Where this engine stores files. These, and every save and run directory, are
            hidden in sources and in mounts.
    """

    working_directory: str
    python_path: list[str]
    libraries: list[str]
    sources: list[str]
    shared_directories: list[str]
    symlinks: dict[str, str]
    private_paths: list[str]

    def is_library(self, path: str) -> bool:
        return any(is_within(os.path.realpath(path), library) for library in self.libraries)

    def list_writable_sources(self) -> list[str]:
        """Return the sources under which env code may write: all but an editable AgentENV's."""
        package_directories = (os.path.dirname(os.path.dirname(__file__)), *agentenv_guest.__path__)
        import_roots = {os.path.dirname(os.path.realpath(path)) for path in package_directories}
        return [
            source
            for source in self.sources
            if source not in import_roots or source == self.working_directory
        ]

    def restrict_for_tasks(self) -> FileView:
        """Return a view without the user's code, which the guest of a task env never runs."""
        specs = filter(None, map(importlib.util.find_spec, _TASK_GUEST_PACKAGES))
        import_roots = {os.path.realpath(Path(spec.origin or "").parents[1]) for spec in specs}
        sources = [root for root in sorted(import_roots) if not self.is_library(root)]
        return FileView(
            working_directory="/tmp",
            python_path=[*sources, *filter(self.is_library, self.python_path)],
            libraries=self.libraries,
            sources=remove_nested_paths(sources),
            shared_directories=[],
            symlinks=self.symlinks,
            private_paths=self.private_paths,
        )

    def walk_source(self, source: str) -> Iterator[tuple[os.DirEntry[str], bool]]:
        """Yield each entry under `source`, parents first, and whether it is visible to a guest."""
        separate_roots = {*self.libraries, *self.sources, *self.shared_directories}
        detector = PrivateFileDetector(self.private_paths)

        def is_hidden(entry: os.DirEntry[str]) -> bool:
            is_in_shared_directory = os.path.dirname(entry.path) in self.shared_directories
            return (
                entry.name.startswith(".")
                or entry.path in separate_roots
                or not (entry.is_symlink() or entry.is_file() or entry.is_dir())
                or (is_in_shared_directory and not _is_python_code(entry))
                or detector.is_private(entry)
            )

        return _walk_visible_tree(source, is_hidden)

    def walk_mount(self, source: str) -> Iterator[tuple[os.DirEntry[str], bool]]:
        """Like `walk_source`, for a directory in `mounts`, where only private files are hidden."""
        return _walk_visible_tree(source, PrivateFileDetector(self.private_paths).is_private)


def _walk_visible_tree(
    root: str, is_hidden: Callable[[os.DirEntry[str]], bool]
) -> Iterator[tuple[os.DirEntry[str], bool]]:
    pending_directories = [root]
    while pending_directories:
        try:
            entries = list(os.scandir(pending_directories.pop()))
        except OSError:
            continue  # An env cannot list a directory that the user cannot list.
        for entry in entries:
            is_visible = not is_hidden(entry)
            yield entry, is_visible
            if is_visible and entry.is_dir(follow_symlinks=False):
                pending_directories.append(entry.path)


def _is_python_code(entry: os.DirEntry[str]) -> bool:
    return entry.name.endswith(".py") or os.path.exists(f"{entry.path}/__init__.py")


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or, lexically, one of its descendants."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def collect_symlinks(paths: Iterable[str]) -> dict[str, str]:
    """Return every symlink that the kernel follows to resolve `paths`, mapped to its target."""
    targets: dict[str, str] = {}
    pending_paths = list(paths)
    while pending_paths:
        path = Path(pending_paths.pop())
        for prefix in (path, *path.parents):
            if prefix.is_symlink():
                symlink = prefix.parent.resolve() / prefix.name
                if str(symlink) not in targets:
                    target = targets[str(symlink)] = os.readlink(symlink)
                    pending_paths.append(str(symlink.parent / target))
    return targets


def remove_nested_paths(paths: Iterable[str]) -> list[str]:
    """Return the sorted paths that are not inside another one of `paths`."""
    roots: list[str] = []
    for path in sorted(set(paths)):
        if not any(is_within(path, root) for root in roots):
            roots.append(path)
    return roots
