"""Transfers the trainer's files, as a tar stream, to a node that does not have them."""

import io
import os
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agentenv.errors import BackendError
from agentenv.images.cache import compute_fingerprint
from agentenv.images.file_view import FileView
from agentenv.utils.text import format_mib

MAX_CODE_BYTES = 2 << 30
_CHUNK_BYTES = 16 << 20


def list_code_paths(file_view: FileView) -> list[str]:
    """Return the paths in the user's own directories that are visible to env code."""
    directories = [*file_view.sources, *file_view.shared_directories]
    visible_paths = (
        entry.path
        for directory in directories
        for entry, is_visible in file_view.walk_source(directory)
        if is_visible
    )
    return [*directories, *(path for path in visible_paths if "/__pycache__" not in path)]


def check_code_size(paths: list[str]) -> None:
    """Raise BackendError if the files in `paths` total more than `MAX_CODE_BYTES`."""
    sizes = {path: os.lstat(path).st_size for path in paths}
    if (total_bytes := sum(sizes.values())) > MAX_CODE_BYTES:
        raise BackendError(
            "the working directory and the directories on sys.path must be sent to the cluster, "
            f"but they contain {format_mib(total_bytes)}, over the limit of "
            f"{format_mib(MAX_CODE_BYTES)}. The largest file is "
            f"{max(sizes, key=sizes.__getitem__)}. Move large files elsewhere, or into a directory "
            "whose name starts with a dot, which is not sent."
        )


def list_tree_paths(path: str | Path) -> list[str]:
    """Return `path` and, if it is a directory, every path under it."""
    return [str(path), *map(str, Path(path).rglob("*"))]


def has_matching_files(paths: list[str], expected_fingerprint: str) -> bool:
    """Return whether this node has the files: it is the trainer's, or shares its file system."""
    return all(map(os.path.lexists, paths)) and compute_fingerprint(paths) == expected_fingerprint


class _ChunkWriter(io.RawIOBase):
    """A writable stream that passes each write to a callback."""

    def __init__(self, send_chunk: Callable[[bytes], object]) -> None:
        self._send_chunk = send_chunk

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._send_chunk(bytes(data))
        return len(data)


def send_archive(paths: list[str], send_chunk: Callable[[bytes], object]) -> None:
    """Archive the existing `paths`, and pass the tar stream to `send_chunk` in chunks."""
    with (
        io.BufferedWriter(_ChunkWriter(send_chunk), _CHUNK_BYTES) as stream,
        tarfile.open(fileobj=stream, mode="w|") as archive,
    ):
        for path in filter(os.path.lexists, sorted(set(paths))):
            archive.add(path, recursive=False)


def extract_archive(path: Path, directory: Path) -> None:
    """Extract the archive at `path` into `directory`, and delete the archive."""
    with tarfile.open(path) as archive:
        archive.extraction_filter = lambda member, directory: member  # The trainer is trusted.
        archive.extractall(directory)
    path.unlink()
