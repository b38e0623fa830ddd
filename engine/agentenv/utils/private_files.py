"""Recognizes the files that an engine stores, which guests must not read."""

import contextlib
import glob
import os
import re
import stat
from collections.abc import Iterable

SAVE_SIGNATURE = b"AgentENV save\n"
RUN_DIRECTORY_NAMES = ("records", "files", "trajectories", ".file-owners")
RUN_FILE_NAMES = ("evaluation.json", "report.html")
_TEMPORARY_NAME_PATTERN = re.compile(r"agentenv-[0-9a-f]{12}|\..+\.[0-9a-f]{16}")
# Reading the start of every file in a data set would take minutes. After this many, only files with
# the owner-only mode of a new save are read.
_MAX_SHARED_FILES_READ = 20_000


def create_run_subdirectory(path: str) -> None:
    """Create `path` if it is a subdirectory of a run directory, so that it can be hidden."""
    if os.path.basename(path) in RUN_DIRECTORY_NAMES:
        with contextlib.suppress(OSError):  # The engine then cannot store anything there either.
            os.makedirs(path, exist_ok=True)


class PrivateFileDetector:
    """Tests directory entries, by `private_paths` and by the formats of every release."""

    def __init__(self, private_paths: Iterable[str]) -> None:
        self._private_paths = set(private_paths)
        self._read_count = 0

    def _is_save(self, entry: os.DirEntry[str]) -> bool:
        if not entry.is_file(follow_symlinks=False) or entry.name.endswith((".py", ".pyc")):
            return False
        with contextlib.suppress(OSError):
            if self._read_count >= _MAX_SHARED_FILES_READ and entry.stat().st_mode & stat.S_IROTH:
                return False
            self._read_count += 1
            with open(entry.path, "rb", buffering=0) as file:
                return file.read(len(SAVE_SIGNATURE)) == SAVE_SIGNATURE
        return False

    def is_private(self, entry: os.DirEntry[str]) -> bool:
        if entry.path in self._private_paths or _TEMPORARY_NAME_PATTERN.fullmatch(entry.name):
            return True
        if entry.name in (*RUN_DIRECTORY_NAMES, *RUN_FILE_NAMES):
            parent = os.path.dirname(entry.path)
            if any(glob.iglob("records/*/run.json", root_dir=parent)):
                return True
        return self._is_save(entry)
