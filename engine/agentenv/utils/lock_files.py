"""Marks a temporary directory as in use, with a lock file next to it.

The file's owner identifies the directory's user, and its lock shows that the directory is in use.
It is created before the directory and removed after it. The kernel releases the lock however its
holder exits, and the lock is visible in every PID namespace.

The reaper imports this module, so it must have no heavy imports.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

SUFFIX = ".agentenv-claim"


def get_lock_path(directory: Path) -> Path:
    return directory.with_name(directory.name + SUFFIX)


@contextlib.contextmanager
def lock_directory(directory: Path, cgroup_path: str = "") -> Iterator[Path]:
    """Create and hold the lock file of `directory`, with `cgroup_path` as its contents.

    The caller creates and removes the directory. If it still exists when the block exits, the
    lock file is kept, so that `agentenv doctor --clean` can find it.
    """
    lock_path = get_lock_path(directory)
    temporary_path = lock_path.with_suffix(".new")
    fd = os.open(temporary_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    with open(fd, "wb", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH)
            file.write(os.fsencode(cgroup_path))
            temporary_path.rename(lock_path)  # Rename last, so it is never visible while unlocked.
        except OSError:  # The file system has no locks, so the directory is never reported stale.
            temporary_path.unlink()
        try:
            yield directory
        finally:
            if not os.path.lexists(directory):
                lock_path.unlink(missing_ok=True)


def lock_unique_path(parent: Path, prefix: str = ".") -> contextlib.AbstractContextManager[Path]:
    """Like `lock_directory`, for a new random name in `parent`."""
    return lock_directory(parent / f"{prefix}{os.urandom(6).hex()}")


@contextlib.contextmanager
def share_lock(directory: Path) -> Iterator[None]:
    """Also hold another process's lock on `directory`, so that it stays held if that one exits."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError):
            fcntl.flock(stack.enter_context(get_lock_path(directory).open("rb")), fcntl.LOCK_SH)
        yield
