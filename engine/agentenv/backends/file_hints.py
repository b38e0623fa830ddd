"""Explains an env's file error when its cause is the guest's view of the host's files."""

import errno
import os

from agentenv.utils.text import escape_controls

_MAX_PATH_BYTES = 4096


def format_file_hint(error_number: int, guest_path: bytes, guest_has_directory: bool) -> str:
    """Return a line about a path that a guest could not access, or "" if it is simply missing.

    The result reveals which host paths exist, so it must never be sent to a guest.
    """
    path = os.fsdecode(guest_path[:_MAX_PATH_BYTES])
    if not os.path.isabs(path):
        return ""
    if error_number == errno.EROFS:
        hint = f"{path} is read-only in guests, as `mounts` and installed packages are."
    elif os.path.exists(path):
        hint = (
            f"{path} exists on the host, but guests cannot access it. To read it, add its "
            "directory to `mounts`, which needs the sandbox or firecracker backend. Saves and run "
            "directories are always hidden."
        )
    elif not guest_has_directory and os.path.isdir(directory := os.path.dirname(path)):
        hint = (
            f"{directory} exists on the host, but not in guests. To read from it, add it to "
            "`mounts`. To write to it, have the env create it; its files are copied to run_dir."
        )
    elif error_number == errno.EACCES:
        hint = (
            f"{path} is not accessible to guests. On the process backend, they can create files "
            "only by paths relative to their working or home directory, in new directories."
        )
    else:
        return ""
    return f"\n{escape_controls(hint)}"
