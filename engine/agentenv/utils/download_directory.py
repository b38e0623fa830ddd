"""Creates the files of a download on the host. The guest that names them is untrusted."""

import contextlib
import errno
import os
import stat
from pathlib import Path
from typing import BinaryIO

from agentenv.utils.guest_paths import is_canonical_tree_path
from agentenv_guest.protocol.frames import ProtocolError

# Clears setuid, setgid, sticky, and write permission for group and others.
_MODE_MASK = 0o755
_DIRECTORY_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


def create_download_entry(target: Path, relative_path: str, mode: int) -> BinaryIO | None:
    """Create a directory or a regular file at or below `target`, and return a file open to write.

    Any other type is skipped. No symlink below `target` is followed, and an existing file is
    replaced instead of overwritten, so its other hard links keep their data.

    Args:
        target: A path without symlinks.
        relative_path: `.` for `target` itself, or else `./a/b`.
        mode: The entry's `st_mode`.

    Raises:
        ProtocolError: `relative_path` or `mode` is invalid.
        OSError: The entry cannot be created, as when a parent is a symlink.
    """
    if not (is_canonical_tree_path(relative_path) and 0 <= mode <= 0o177777):
        raise ProtocolError(f"a file that is not within {target}: {relative_path!r:.100}")
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        return None
    *parent_names, name = target.name or ".", *relative_path.split("/")[1:]
    if not parent_names:
        target.parent.mkdir(parents=True, exist_ok=True)
    directory_fd = os.open(target.parent, _DIRECTORY_FLAGS)
    try:
        for parent_name in parent_names:
            parent_fd, directory_fd = (
                directory_fd,
                os.open(parent_name, _DIRECTORY_FLAGS, dir_fd=directory_fd),
            )
            os.close(parent_fd)
        return _create_in_directory(directory_fd, name, mode)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target / relative_path)) from None
    except UnicodeError:
        raise ProtocolError(f"a name that is not a path: {relative_path!r:.100}") from None
    finally:
        os.close(directory_fd)


def _create_in_directory(directory_fd: int, name: str, mode: int) -> BinaryIO | None:
    if stat.S_ISDIR(mode):
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, mode & _MODE_MASK | 0o700, dir_fd=directory_fd)
        if not stat.S_ISDIR(os.lstat(name, dir_fd=directory_fd).st_mode):
            raise NotADirectoryError(errno.ENOTDIR, "a file or a symlink has this name")
        return None
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=directory_fd)
    fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory_fd)
    os.fchmod(fd, mode & _MODE_MASK)
    return open(fd, "wb")
