"""The state of a bash process that the kernel holds: rlimits, open files and working directory."""

import contextlib
import os
import resource
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from agentenv_guest.tasks.bash_state.model import (
    COMMAND_FD,
    OUTPUT_FD,
    SCRIPT_FD,
    STATUS_FD,
    OpenFile,
)
from agentenv_guest.tasks.container.container import Container

_DELETED_SUFFIX = b" (deleted)"
_SESSION_FDS = frozenset(map(str, (0, 1, 2, SCRIPT_FD, COMMAND_FD, OUTPUT_FD, STATUS_FD, 255)))
_RESTORED_FLAGS = os.O_ACCMODE | os.O_APPEND
_RLIMIT_NAME_WIDTH = 26


def _read_proc_file(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 4096)
    finally:
        os.close(fd)


def get_container_pid(pid: int) -> str:
    """Return the pid that process `pid` has in the container's PID namespace."""
    after_label = Path(f"/proc/{pid}/status").read_bytes().partition(b"\nNSpid:")[2]
    return after_label.partition(b"\n")[0].split()[-1].decode()


def read_rlimits(pid: int) -> bytes:
    return _read_proc_file(f"/proc/{pid}/limits")


def list_changed_rlimits(pid: int, initial_rlimits: bytes) -> list[tuple[int, int, int]]:
    """Return the resource, soft and hard limit of each difference from `initial_rlimits`."""
    if (rlimits := read_rlimits(pid)) == initial_rlimits:
        return []
    changed_rlimits = []
    rows = zip(rlimits.splitlines()[1:], initial_rlimits.splitlines()[1:], strict=True)
    for resource_number, (row, initial_row) in enumerate(rows):
        if row != initial_row:
            soft, hard = (
                int(word) if word.isdigit() else resource.RLIM_INFINITY
                for word in row[_RLIMIT_NAME_WIDTH:].split()[:2]
            )
            changed_rlimits.append((resource_number, soft, hard))
    return changed_rlimits


def list_open_files(pid: int, output_fd: int, problems: list[str]) -> list[OpenFile]:
    """Return the files that commands have left open, and add the others to `problems`."""
    fds_by_description: dict[tuple[bytes, int, int], list[int]] = {}
    for fd in sorted(map(int, set(os.listdir(f"/proc/{pid}/fd")) - _SESSION_FDS)):
        link = b"/proc/%d/fd/%d" % (pid, fd)
        # Bash may still hold the copy of its stdout that it made to report the exit code.
        try:
            path, status = os.readlink(link), os.stat(link)
            fdinfo = _read_proc_file(f"/proc/{pid}/fdinfo/{fd}")
        except FileNotFoundError:
            continue
        _, offset, _, flags, *_ = fdinfo.split()
        if int(flags, 8) & os.O_CLOEXEC and path == b"/dev/null":
            continue
        is_reopenable = (
            stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFCHR)
            and not path.endswith(_DELETED_SUFFIX)
            and not path.startswith((b"/proc/", b"/dev/pt"))
        )
        if os.path.samestat(status, os.fstat(output_fd)):
            path = b""
        elif not is_reopenable or b"\nlock:" in fdinfo:
            kind = "a lock on " * is_reopenable + repr(path.decode(errors="replace"))
            problems.append(f"the shell's file descriptor {fd} holds {kind}")
            continue
        description = path, int(flags, 8) & _RESTORED_FLAGS, int(offset)
        fds_by_description.setdefault(description, []).append(fd)
    return [OpenFile(fds, *description) for description, fds in fds_by_description.items()]


def reopen_files(open_files: Sequence[OpenFile], output_fd: int) -> dict[int, int]:
    """Open `open_files` in a child that is about to become bash, as for `ProcessSpec.fds`."""
    source_fds: dict[int, int] = {}
    for fds, path, flags, offset in open_files:
        source_fd = os.open(path, flags) if path else output_fd
        if offset:
            os.lseek(source_fd, offset, os.SEEK_SET)
        source_fds |= dict.fromkeys(fds, source_fd)
    return source_fds


def _create_stand_in(logical_path: bytes, physical_path: bytes) -> list[bytes | int] | None:
    is_deleted = physical_path.endswith(_DELETED_SUFFIX) and not os.path.isdir(physical_path)
    with contextlib.suppress(OSError):
        if not is_deleted and os.path.samefile(logical_path, physical_path):
            return None
    top_path = logical_path
    while not os.path.isdir(parent_path := os.path.dirname(top_path)):
        top_path = parent_path
    parent_status = os.stat(parent_path)
    displaced_path = b""
    if os.path.lexists(top_path):
        displaced_path = os.path.join(parent_path, b".displaced-" + os.urandom(8).hex().encode())
        real_top_path = os.path.join(os.path.realpath(parent_path), os.path.basename(top_path))
        if (physical_path + b"/").startswith(real_top_path + b"/"):
            physical_path = displaced_path + physical_path[len(real_top_path) :]
        os.rename(top_path, displaced_path)
    os.makedirs(os.path.dirname(logical_path), exist_ok=True)
    if is_deleted:
        os.mkdir(logical_path)
    else:
        os.symlink(physical_path, logical_path)
    return [top_path, displaced_path, parent_status.st_atime_ns, parent_status.st_mtime_ns]


def _remove_stand_in(
    path: bytes, top_path: bytes, displaced_path: bytes, atime_ns: int, mtime_ns: int
) -> None:
    (os.unlink if os.path.islink(path) else os.rmdir)(path)
    while path != top_path:
        os.rmdir(path := os.path.dirname(path))
    if displaced_path:
        os.rename(displaced_path, top_path)
    os.utime(os.path.dirname(top_path), ns=(atime_ns, mtime_ns))


@contextlib.contextmanager
def provide_directory(
    container: Container, logical_path: bytes, physical_path: bytes
) -> Iterator[None]:
    """Make `logical_path` lead to `physical_path` for the duration of the block.

    After its working directory is renamed or deleted, bash goes on using the old path for `pwd`
    and `cd ..`. The only way to give that path to a new bash is a `cd` that succeeds.
    """
    stand_in = None
    # Outside the container's PID namespace, /proc/self leads nowhere.
    if logical_path != physical_path and not physical_path.startswith(b"/proc/"):
        stand_in = container.call_as_root(_create_stand_in, logical_path, physical_path)
    try:
        yield
    finally:
        if stand_in:
            container.call_as_root(_remove_stand_in, logical_path, *stand_in)
