"""Builds the `FileView` in which a guest can import what the trainer can."""

import json
import os
import site
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

import agentenv_guest
from agentenv.images.file_view import (
    SYSTEM_DIRECTORIES,
    FileView,
    collect_symlinks,
    is_within,
    remove_nested_paths,
)
from agentenv.utils import settings
from agentenv.utils.private_files import RUN_DIRECTORY_NAMES, RUN_FILE_NAMES

_SHARED_DIRECTORIES = (
    "/tmp", "/var/tmp", "/var", "/etc", "/run", "/dev", "/dev/shm", "/proc", "/sys",
)  # fmt: skip


def _list_private_paths(run_directories: Iterable[Path]) -> list[str]:
    """Return the real paths at which this engine stores files. They need not exist yet."""
    paths = [
        settings.get_cache_directory(),
        settings.get_images_directory(),
        settings.get_default_runs_directory(),
        settings.get_default_e2b_directory(),
    ]
    for run_directory in run_directories:
        paths += [run_directory / name for name in (*RUN_DIRECTORY_NAMES, *RUN_FILE_NAMES)]
    return [os.path.realpath(path) for path in paths]


def _find_editable_projects(python_path: list[str]) -> Iterator[str]:
    """Yield the editable installs that are imported through a hook and not through sys.path."""
    for directory in python_path:
        for metadata_path in Path(directory).glob("*.dist-info/direct_url.json"):
            direct_url = json.loads(metadata_path.read_bytes())
            if direct_url.get("dir_info", {}).get("editable"):
                project = unquote(urlsplit(direct_url["url"]).path)
                if not any(is_within(entry, project) for entry in python_path):
                    yield project


def _is_shared_directory(directory: str) -> bool:
    shared_directories = (*_SHARED_DIRECTORIES, os.path.realpath(tempfile.gettempdir()))
    return directory in shared_directories or is_within(os.path.realpath(Path.home()), directory)


def _is_visible_through(path: str, source: str) -> bool:
    """Return whether exposing `source` already exposes its descendant `path`."""
    return path != source and is_within(path, source) and "/." not in path[len(source) :]


def build_file_view(
    extra_source_directories: Iterable[str] = (), run_directories: Iterable[Path] = ()
) -> FileView:
    """Return the view in which a guest can import what this process can."""
    cwd = os.getcwd()
    python_path = [os.path.abspath(entry) for entry in (*sys.path, *extra_source_directories)]
    import_paths = [
        *python_path,
        *_find_editable_projects(python_path),
        os.path.dirname(agentenv_guest.__path__[0]),
    ]
    prefixes = [sys.prefix, sys.base_prefix, sys.exec_prefix, sys.base_exec_prefix]
    user_site = os.path.realpath(site.getusersitepackages())
    real_paths = {os.path.realpath(path) for path in import_paths if os.path.exists(path)} | {cwd}

    libraries = {os.path.realpath(prefix) for prefix in prefixes}
    for prefix in [path for path in libraries if path == cwd or _is_shared_directory(path)]:
        # A venv created in the project's root must not expose the project's dotfiles.
        libraries.remove(prefix)
        venv_paths = (os.path.join(prefix, name) for name in ("bin", "lib", "pyvenv.cfg"))
        libraries.update(os.path.realpath(path) for path in venv_paths if os.path.exists(path))
    libraries.update(
        path
        for path in real_paths - {cwd}
        if path == user_site or path.endswith("-packages") or os.path.isfile(path)
    )
    user_paths = {
        path
        for path in real_paths
        if path == cwd or not any(is_within(path, library) for library in libraries)
    }
    shared_directories = {path for path in user_paths if _is_shared_directory(path)}
    source_paths = user_paths - shared_directories
    sources = [
        path
        for path in source_paths
        if path == cwd or not any(_is_visible_through(path, other) for other in source_paths)
    ]
    return FileView(
        working_directory=cwd,
        python_path=python_path,
        libraries=remove_nested_paths(libraries),
        sources=sorted(sources),
        shared_directories=sorted(shared_directories),
        symlinks=collect_symlinks([sys.executable, *prefixes, *import_paths, *SYSTEM_DIRECTORIES]),
        private_paths=_list_private_paths(run_directories),
    )
