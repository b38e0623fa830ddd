"""Stores guests' files in the run directory, so that nothing is lost and nothing is stored twice.

A restored guest starts with files that an earlier guest wrote, or that its replay wrote again. Only
what it changes afterwards is stored:

- Lines that it appends to a text file are appended to the stored file.
- Any other change is a new version, unless an identical one is stored. The first version of each
  file is in `files/NAME`, and later ones are in `NAME.2` and so on. A guest overwrites only a
  version that it, or the guest that it exactly replaces, has written.
"""

import contextlib
import logging
import mmap
import os
from collections import Counter
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from xxhash import xxh3_128_intdigest

logger = logging.getLogger("agentenv")
_OWNERS_DIRECTORY = ".file-owners"
_TEXT_SAMPLE_BYTES = 8192
_Content = bytes | mmap.mmap


class FileOrigin(Enum):
    """Where the files come from that a restored guest starts with."""

    FULL_RECOVERY = auto()  # They equal the files of the guest that it replaces.
    PARTIAL_RECOVERY = auto()  # A replay wrote again some of what that guest had written.
    SNAPSHOT = auto()  # A guest of this engine wrote them.
    SAVE = auto()  # An earlier engine wrote them, possibly to another run directory.


class _StoredPrefix(NamedTuple):
    """The leading bytes of a guest's file that need not be stored again."""

    size: int
    digest: int
    is_appendable: bool = False  # Whether bytes after it may be stored without it.
    is_mirrored: bool = False  # Whether the newest stored version is a copy of the guest's file.
    # Whether that version predates the guest. If it were overwritten, each restore would store it.
    is_inherited: bool = False
    stored_excess: bytes = b""  # Lines of an unanswered request, which the guest will write again.

    def matches(self, content: _Content) -> bool:
        return self.size <= len(content) and _hash_prefix(content, self.size) == self.digest


def _hash_prefix(content: _Content, size: int | None = None) -> int:
    with memoryview(content) as view:
        return xxh3_128_intdigest(view[:size])


@contextlib.contextmanager
def _map_file(path: Path) -> Iterator[_Content]:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            yield b""
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            yield content


def _has_text_lines(content: _Content) -> bool:
    """Return whether `content` is complete lines of text. Splicing would corrupt other formats."""
    return content[-1:] == b"\n" and b"\0" not in content[:_TEXT_SAMPLE_BYTES]


def _iter_line_ends(content: _Content) -> Iterator[int]:
    offset = 0
    while offset := content.find(b"\n", offset) + 1:
        yield offset


def _find_last_line_end(content: _Content, source: _Content) -> int | None:
    """Return the end of the last occurrence in `content` of the last line of `source`."""
    line = source[source.rfind(b"\n", 0, len(source) - 1) + 1 :]
    if (offset := content.rfind(b"\n" + line)) >= 0:
        return offset + 1 + len(line)
    return len(line) if content[: len(line)] == line else None


def _align_with_stored_lines(content: _Content, stored: _Content) -> tuple[int, bytes]:
    """Return how many bytes of a replayed log are in `stored`, and the stored bytes after them.

    The guest that died may have been ahead of its journal, or have had lines in a buffer.
    """
    if (stored_end := _find_last_line_end(stored, content)) is not None:
        return len(content), stored[stored_end:]
    return (stored and _find_last_line_end(content, stored)) or len(content), b""


class ArtifactDirectory:
    """The root of a run's artifacts. It is created, and its path logged, on first use.

    Attributes:
        version_counts: The number of stored files with each guest path and digest.
        rewritten_paths: The guest paths whose content has changed other than by appending.
    """

    def __init__(self, path: Path, is_announced: bool = False) -> None:
        self.path = path
        self.version_counts: Counter[tuple[PurePosixPath, int]] = Counter()
        self.rewritten_paths: set[PurePosixPath] = set()
        self._is_announced = is_announced

    def ensure_files_directory(self) -> Path:
        """Create the `files` subdirectory if it does not exist, and return its path."""
        files_directory = self.path / "files"
        if not self._is_announced:
            self._is_announced = True
            logger.info("files that envs write are copied to %s", files_directory)
        files_directory.mkdir(parents=True, exist_ok=True)
        return files_directory


class ArtifactStore:
    """The stored files of the successive guests called `name`."""

    def __init__(self, root: ArtifactDirectory, name: str) -> None:
        self._root = root
        self._name = name
        self._directories: list[Path] = []
        self._directory_number = 0
        self._owner_path: Path | None = None
        # The digest of each stored version, oldest first. It is None after an append.
        self._versions: dict[PurePosixPath, list[int | None]] = {}
        self._prefixes: dict[PurePosixPath, _StoredPrefix] = {}
        self._predecessor_prefixes: dict[PurePosixPath, _StoredPrefix] = {}
        self._origin: FileOrigin | None = None

    def set_seed(self, seed: int, is_loaded: bool) -> None:
        """Record the directories under the guest's `seed`, by which a loaded save finds them."""
        self._owner_path = self._root.path / _OWNERS_DIRECTORY / f"{self._name}.{seed}"
        if is_loaded and self._owner_path.exists():
            names = self._owner_path.read_text().splitlines()
            self._directories = [self._root.path / "files" / name for name in names]

    def forget_guest_files(self) -> None:
        """Prepare for a new guest, whose files do not continue those of the previous one."""
        self._prefixes = {}

    @contextlib.contextmanager
    def inherit_files(self, origin: FileOrigin) -> Iterator[None]:
        """Treat the files that are added in the block as a restored guest's initial files."""
        self._predecessor_prefixes = self._prefixes
        self._prefixes = {
            path: prefix
            for path, prefix in self._prefixes.items()
            if prefix.is_mirrored and origin is FileOrigin.FULL_RECOVERY
        }
        self._origin = origin
        try:
            yield
        finally:
            self._origin, self._predecessor_prefixes = None, {}

    def _claim_directory(self) -> None:
        """Create the first unused one of `name`, `name.2` and so on."""
        while True:
            self._directory_number += 1
            directory_name = f"{self._name}.{self._directory_number}".removesuffix(".1")
            directory = self._root.ensure_files_directory() / directory_name
            with contextlib.suppress(FileExistsError):
                directory.mkdir()
                break
        self._directories.append(directory)
        if self._owner_path:
            self._owner_path.parent.mkdir(exist_ok=True)
            with self._owner_path.open("a" if len(self._directories) > 1 else "w") as owner_file:
                owner_file.write(f"{directory_name}\n")

    def _list_versions(self, path: PurePosixPath) -> list[int | None]:
        if path not in self._versions:
            digests: list[int | None] = []
            for directory in self._directories:  # They may be those of a save's earlier run.
                if not (directory / path).is_file():
                    break
                with _map_file(directory / path) as stored:
                    digests.append(_hash_prefix(stored))
            self._versions[path] = digests
        return self._versions[path]

    def _prepare_destination(self, path: PurePosixPath, version_index: int) -> Path:
        if version_index == len(self._directories):
            self._claim_directory()
        destination = self._directories[version_index] / path
        destination.parent.mkdir(parents=True, exist_ok=True)
        return destination

    def _set_digest(self, path: PurePosixPath, version_index: int, digest: int | None) -> None:
        versions, counts = self._versions[path], self._root.version_counts
        for old_digest in filter(None, versions[version_index:]):
            if (count := counts.pop((path, old_digest), 0)) > 1:
                counts[path, old_digest] = count - 1
        versions[version_index:] = [digest]
        if digest is not None:
            counts[path, digest] += 1

    @contextlib.contextmanager
    def _map_newest_version(self, path: PurePosixPath) -> Iterator[_Content]:
        version_count = len(self._list_versions(path))
        stored_path = version_count and self._directories[version_count - 1] / path
        if stored_path and stored_path.is_file():
            with _map_file(stored_path) as stored:
                yield stored
        else:
            yield b""

    def _find_inherited_prefix(
        self, path: PurePosixPath, content: _Content, digest: int
    ) -> _StoredPrefix | None:
        """Return the part of a restored guest's initial file that is already stored."""
        is_log = _has_text_lines(content) and path not in self._root.rewritten_paths
        predecessor = self._predecessor_prefixes.get(path)
        size, stored_excess = 0, b""
        if self._origin is FileOrigin.SNAPSHOT:
            size = len(content) if is_log or (path, digest) in self._root.version_counts else 0
        elif self._origin is FileOrigin.SAVE and is_log:
            # Count lines, and do not compare them: they may contain the time.
            with self._map_newest_version(path) as stored:
                line_ends = zip(_iter_line_ends(content), _iter_line_ends(stored), strict=False)
                size = max((end for end, _ in line_ends), default=0)
        elif predecessor and predecessor.matches(content):
            return predecessor._replace(is_mirrored=False, is_appendable=is_log)
        elif predecessor and is_log:
            with self._map_newest_version(path) as stored:
                size, stored_excess = _align_with_stored_lines(content, stored)
        if not size:
            return None
        return _StoredPrefix(size, _hash_prefix(content, size), is_log, stored_excess=stored_excess)

    def add_file(self, path: PurePosixPath, source: Path) -> None:
        """Store what is new in the guest's file `path`. Its copy `source` may be moved."""
        with _map_file(source) as content:
            size, digest = len(content), _hash_prefix(content)
            prefix = self._prefixes.get(path)
            if prefix is None and self._origin:
                prefix = self._find_inherited_prefix(path, content, digest)
            versions = self._list_versions(path)
            is_extension = prefix is not None and prefix.matches(content)
            if prefix and not is_extension and not self._origin:
                self._root.rewritten_paths.add(path)

            if prefix and is_extension and prefix.size == size:
                self._prefixes[path] = prefix
            elif prefix and is_extension and prefix.is_appendable:
                newest_index = max(len(versions) - 1, 0)
                with self._prepare_destination(path, newest_index).open("ab") as stored_file:
                    stored_file.write(content[prefix.size :].removeprefix(prefix.stored_excess))
                self._set_digest(path, newest_index, None)
                self._prefixes[path] = _StoredPrefix(size, digest, is_appendable=True)
            else:
                is_replacement = bool(
                    prefix and prefix.is_mirrored and (is_extension or not prefix.is_inherited)
                )
                is_mirrored = self._add_version(path, source, digest, is_replacement)
                is_inherited = self._origin is not None and not is_replacement
                self._prefixes[path] = _StoredPrefix(size, digest, False, is_mirrored, is_inherited)

    def _add_version(
        self, path: PurePosixPath, source: Path, digest: int, is_replacement: bool
    ) -> bool:
        """Store `source` as the newest version. Return False if an older one is identical."""
        versions = self._list_versions(path)
        version_index = len(versions) - is_replacement
        if digest in versions[:version_index]:
            if is_replacement:
                (self._directories[version_index] / path).unlink(missing_ok=True)
                self._set_digest(path, version_index, None)
                versions.pop()
            return False
        source.replace(self._prepare_destination(path, version_index))
        self._set_digest(path, version_index, digest)
        return True
