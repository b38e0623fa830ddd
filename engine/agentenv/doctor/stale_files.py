"""Finds and removes the directories, cgroups and processes that crashed runs left behind.

A directory is stale only if it has a lock file (see `utils.lock_files`) that no process holds.
"""

import contextlib
import fcntl
import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from agentenv.backends.reaper import remove_cgroup, remove_tree
from agentenv.doctor import orphan_processes
from agentenv.errors import BackendError
from agentenv.images.store_layout import remove_id_mapped_tree
from agentenv.utils import lock_files, settings

_SCRATCH_NAME_PATTERN = re.compile(r"agentenv-[0-9a-f]{12}")
_STAGING_NAME_PATTERN = re.compile(r"\.?[0-9a-f]{12}")
_KILL_TIMEOUT = 10.0
_POLL_INTERVAL_SECONDS = 0.02
_MAX_LOCK_FILE_BYTES = 4096


class StaleDirectory(NamedTuple):
    """A crashed run's directory, with the run's cgroup and orphan processes."""

    path: str
    cgroup: str | None
    pids: list[int]
    error: str | None = None  # Why the removal failed.

    def to_record(self) -> dict[str, Any]:
        """Return an entry of the `leftovers` list in `doctor --json`."""
        return {
            "folder": self.path,
            "cgroup": self.cgroup,
            "pids": self.pids,
            "problem": self.error,
        }


def _find_directories_with_lock_files() -> Iterator[Path]:
    locations = (
        (Path(tempfile.gettempdir()), ["*"], _SCRATCH_NAME_PATTERN),
        *((path, ["*"], _SCRATCH_NAME_PATTERN) for path in settings.list_volume_locations()),
        (settings.get_cache_directory(), ["*/.*"], _STAGING_NAME_PATTERN),
        (settings.get_images_directory(), ["work/*", "trees/*/.*"], _STAGING_NAME_PATTERN),
    )
    for root, globs, name_pattern in locations:
        for glob in globs:
            for lock_path in sorted(Path(os.path.realpath(root)).glob(glob + lock_files.SUFFIX)):
                parent = lock_path.parent
                if name_pattern.fullmatch(lock_path.stem) and parent.resolve() == parent:
                    yield lock_path.with_suffix("")


def _is_owned_by_user(directory: Path) -> bool:
    """Return whether `directory` belongs to the current user or no longer exists.

    An unpacked image is owned by the container's root. It qualifies if only the current user can
    write to its parent.
    """
    if not os.path.lexists(directory):
        return True
    directory_stat = directory.lstat()
    parent_stat = directory.parent.lstat()
    is_parent_private = parent_stat.st_uid == os.geteuid() and not parent_stat.st_mode & 0o022
    is_unpacked_image = is_parent_private and directory.parent.parent.name == "trees"
    is_owned = directory_stat.st_uid == os.geteuid() or is_unpacked_image
    return stat.S_ISDIR(directory_stat.st_mode) and is_owned


def _acquire_abandoned_lock(directory: Path, exit_stack: contextlib.ExitStack) -> str | None:
    """Hold the directory's lock file until `exit_stack` closes, and return the file's contents.

    Return None if another process holds the lock or another user owns the file.
    """
    lock_path = lock_files.get_lock_path(directory)
    with contextlib.suppress(OSError):
        path_stat = lock_path.lstat()
        if stat.S_ISREG(path_stat.st_mode) and path_stat.st_uid == os.geteuid():
            fd = os.open(lock_path, os.O_RDWR | os.O_NOFOLLOW)
            exit_stack.callback(os.close, fd)
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A link count of 0 means that the holder has just finished and removed the file. A
            # count of 2 means that this path may be a hard link that someone else created.
            fd_stat = os.fstat(fd)
            is_same_file = os.path.samestat(path_stat, fd_stat)
            if is_same_file and fd_stat.st_nlink == 1 and _is_owned_by_user(directory):
                return os.fsdecode(os.read(fd, _MAX_LOCK_FILE_BYTES))
    return None


def _get_run_cgroup(directory: Path, lock_contents: str) -> Path | None:
    """Return the cgroup that the lock file names, if it belongs to the run in `directory`."""
    cgroup = Path(lock_contents)
    is_run_cgroup = cgroup.name == directory.name and os.path.isfile(cgroup / "cgroup.procs")
    return cgroup if is_run_cgroup and _is_owned_by_user(cgroup) else None


def _remove_stale_directory(directory: Path, cgroup: Path | None) -> None:
    """Kill the run's orphan processes, then remove its cgroup, directory and lock file."""
    for mount in psutil.disk_partitions(all=True):
        if Path(mount.mountpoint).is_relative_to(directory):
            raise BackendError(f"{mount.mountpoint} is a mount point: unmount it first")
    deadline = time.monotonic() + _KILL_TIMEOUT
    while orphans := orphan_processes.find_orphans(directory, cgroup):
        for process in orphans:
            process.kill()
        # Wait by pid, because `find_orphans` stops matching a process before it has fully exited.
        while running_pids := [process.pid for process in orphans if process.is_running()]:
            if time.monotonic() > deadline:
                raise BackendError(
                    f"process {running_pids[0]} did not exit within {_KILL_TIMEOUT:g} s of SIGKILL"
                )
            time.sleep(_POLL_INTERVAL_SECONDS)
    if cgroup:
        remove_cgroup(str(cgroup))
    remove_tree(str(directory))
    remove_id_mapped_tree(directory)
    if os.path.lexists(directory):
        raise BackendError("some files in the directory cannot be removed")
    lock_files.get_lock_path(directory).unlink()


def find_stale_directories(remove: bool) -> list[StaleDirectory]:
    """Return the current user's stale directories. With `remove`, also try to remove them."""
    stale_directories = []
    for directory in dict.fromkeys(_find_directories_with_lock_files()):
        with contextlib.ExitStack() as exit_stack:
            if (lock_contents := _acquire_abandoned_lock(directory, exit_stack)) is None:
                continue
            cgroup = _get_run_cgroup(directory, lock_contents)
            pids = [process.pid for process in orphan_processes.find_orphans(directory, cgroup)]
            stale = StaleDirectory(str(directory), str(cgroup) if cgroup else None, pids)
            if remove:
                try:
                    _remove_stale_directory(directory, cgroup)
                except (OSError, BackendError) as error:
                    stale = stale._replace(error=str(error))
            stale_directories.append(stale)
    return stale_directories


def format_stale_directory(stale: StaleDirectory) -> str:
    cgroup = f", cgroup {stale.cgroup}" if stale.cgroup else ""
    pids = f", processes {' '.join(map(str, stale.pids))}" if stale.pids else ""
    return stale.path + cgroup + pids
