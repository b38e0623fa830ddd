"""Extracts the path that env code could not access from an exception."""

import errno
import os

_ACCESS_ERRNOS = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS)
_MAX_CHAIN_LENGTH = 16


def _resolve_host_path(filename: str | bytes | os.PathLike[str]) -> bytes:
    """Return the absolute path that `filename` would have in the trainer."""
    path = os.path.realpath(os.fsencode(filename))
    # On the process backend, the working and home directories are under a sibling of TMPDIR.
    mirror_root = os.path.dirname(os.environb.get(b"TMPDIR", b"")) + b"/root"
    is_mirrored = mirror_root != b"/root" and path.startswith(mirror_root + b"/")
    return path.removeprefix(mirror_root) if is_mirrored else path


def describe_file_error(error: BaseException | None) -> tuple[int, bytes, bool] | None:
    """Describe the failed file access that is, or that caused, `error`.

    Returns:
        The errno, the path, and whether the guest has the path's directory.
    """
    for _ in range(_MAX_CHAIN_LENGTH):
        if error is None:
            break
        if isinstance(error, OSError) and error.errno in _ACCESS_ERRNOS:
            try:
                has_directory = os.path.isdir(os.path.dirname(os.path.realpath(error.filename)))
                return int(error.errno or 0), _resolve_host_path(error.filename), has_directory
            except TypeError, ValueError, OSError:
                pass  # `filename` is not a path.
        error = error.__cause__ or error.__context__
    return None
