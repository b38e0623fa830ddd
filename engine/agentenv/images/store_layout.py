"""The directories of the current user's image store, and the locks that its users share.

by-id/ID            An image's config. A flattened image of release 0.1.0 also has its tar.
layers/ID           A layer's index, and its tar file until the layer is unpacked.
trees/KEY/ID        A layer unpacked for overlayfs, with owners shifted by the id mapping KEY.
trees/KEY/ID.layers The names of an image's trees, lowest first.
names/NAME          A file that contains an image's id.
saves/              The images that each save uses.
locks/, work/       Mutexes and temporary workspaces.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from agentenv.images import id_mapping, tools
from agentenv.utils import disk_directory, lock_files, settings
from agentenv_guest.system import linux

ID_LENGTH = 24
_OVERLAY_TYPE = 0x794C7630
_MUTEX_POLL_SECONDS = 0.05


def ensure_directory(*components: str) -> Path:
    """Return a subdirectory of the store, creating it if necessary."""
    root = settings.get_images_directory()
    if not (directory := root.joinpath(*components)).is_dir():
        # The store is private: images may hold secrets, and setuid programs that others could run.
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(parents=True, exist_ok=True)
    return directory


def get_trees_directory() -> Path:
    """Return the directory of the layers that are unpacked for the current id mapping."""
    directory = ensure_directory("trees", id_mapping.get_mapping_key())
    directory.chmod(0o755)
    return directory


def _get_filesystem_type() -> int:
    return linux.get_filesystem_type(str(ensure_directory()))


def supports_whiteouts() -> bool:
    """Return whether the store can hold a layer's deletions. An overlay reserves whiteouts."""
    return _get_filesystem_type() != _OVERLAY_TYPE


def supports_upper_directories() -> bool:
    return _get_filesystem_type() in disk_directory.LOCAL_DISK_TYPES


def remove_id_mapped_tree(directory: Path) -> None:
    """Remove a tree that may contain files of a container's non-root users.

    An unprivileged host user can remove those only from inside the container's user namespace.
    """
    shutil.rmtree(directory, ignore_errors=True)
    if os.geteuid() and directory.exists():
        with tools.cancel_on(None):
            tools.run_as_container_root("rm", "-rf", "--", directory.name, cwd=directory.parent)


def remove_trees(name: str) -> None:
    """Remove the tree `name` of every id mapping, so that no reader sees a part of it."""
    for tree in ensure_directory("trees").glob(f"*/{name}"):
        with lock_files.lock_unique_path(tree.parent) as temporary_path:
            remove_id_mapped_tree(tree.rename(temporary_path))


@contextlib.contextmanager
def open_staging_directory(parent: Path, prefix: str = ".") -> Iterator[Path]:
    with lock_files.lock_unique_path(parent, prefix) as directory:
        directory.mkdir(0o700)
        try:
            yield directory
        finally:
            remove_id_mapped_tree(directory)


def open_workspace() -> contextlib.AbstractContextManager[Path]:
    """Return a context manager for a temporary directory on the store's file system."""
    return open_staging_directory(ensure_directory("work"), prefix="")


def publish_directory(directory: Path, destination: Path) -> None:
    """Flush the files in `directory` to disk, and then rename it."""
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    directory.rename(destination)


def lock_file(path: Path, flock_operation: int, mode: str = "rb") -> IO[bytes]:
    """Open and lock `path`.

    Raises:
        BlockingIOError: `flock_operation` has LOCK_NB, and the lock is held.
        FileNotFoundError: The file is missing, or the lock's last holder removed it.
    """
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open(mode))
        fcntl.flock(file, flock_operation)
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise FileNotFoundError(path)
        stack.pop_all()
    return file


@contextlib.contextmanager
def hold_mutex(key: str) -> Iterator[None]:
    """Exclude other threads and processes that use the same `key`. The wait can be cancelled."""
    path = ensure_directory("locks") / hashlib.sha256(os.fsencode(key)).hexdigest()[:ID_LENGTH]
    while True:
        tools.raise_if_cancelled()
        try:
            file = lock_file(path, fcntl.LOCK_EX | fcntl.LOCK_NB, "ab")
            break
        except BlockingIOError, FileNotFoundError:
            time.sleep(_MUTEX_POLL_SECONDS)
    with file:
        try:
            yield
        finally:
            path.unlink()


def try_claim(key: str, is_done: Callable[[], bool], locks: contextlib.ExitStack) -> bool:
    """Wait for the mutex `key`. Unless its work `is_done` by then, hold it until `locks` closes."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(hold_mutex(key))
        if is_done():
            return False
        locks.enter_context(stack.pop_all())
    return True
