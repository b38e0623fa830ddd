"""Caches build outputs on disk, keyed by a fingerprint of their inputs."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Iterable
from pathlib import Path

from agentenv.utils import lock_files, settings


def compute_fingerprint(paths: Iterable[str | Path]) -> str:
    """Return a hash of each file's path, mode, size and mtime.

    A directory contributes only its path and mode, because normal use changes its mtime.
    """
    digest = hashlib.sha256()
    for path in sorted(map(str, paths)):
        file_stat = os.lstat(path)
        is_directory = stat.S_ISDIR(file_stat.st_mode)
        version = () if is_directory else (file_stat.st_size, file_stat.st_mtime_ns)
        digest.update(ascii((path, file_stat.st_mode, version)).encode())
    return digest.hexdigest()[:24]


class BuildCache:
    """A handle on the cache. It locks each entry that it returns, so no other run can evict it."""

    def __init__(self) -> None:
        self._locks = contextlib.ExitStack()

    def has_entry(self, kind: str, key: str) -> bool:
        return (settings.get_cache_directory() / kind / key).exists()

    def get_or_build(
        self, kind: str, key: str, build: Callable[[Path], object], max_entries: int = 4
    ) -> Path:
        """Return the path of an entry, calling `build(output_path)` if it does not exist.

        Unlocked entries of this `kind` are evicted, except for the newest `max_entries`.
        """
        directory = settings.get_cache_directory() / kind
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = directory / key
        if not path.exists():
            with (
                lock_files.lock_unique_path(directory) as staging_directory,
                contextlib.ExitStack() as cleanups,
            ):
                staging_directory.mkdir(0o700)
                cleanups.callback(shutil.rmtree, staging_directory)
                output_path = staging_directory / key
                build(output_path)
                output_path.chmod(0o444)  # A jailed VMM reads it as another user.
                # A rename could replace an image that a VM is using. A hard link cannot.
                with contextlib.suppress(FileExistsError):
                    os.link(output_path, path)
        fcntl.flock(self._locks.enter_context(path.open("rb")), fcntl.LOCK_SH)
        _evict_old_entries(directory, max_entries)
        return path

    def close(self) -> None:
        self._locks.close()


def _evict_old_entries(directory: Path, max_entries: int) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another run is evicting concurrently.
        oldest_first = sorted(directory.glob("[!.]*"), key=lambda path: path.stat().st_mtime)
        for path in oldest_first[:-max_entries]:
            with path.open("rb") as file, contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
