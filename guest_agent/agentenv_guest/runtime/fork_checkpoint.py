"""Creates a fork checkpoint: an idle fork of the guest's process, which forks clones on request.

`create_fork_checkpoint` continues in three kinds of process. The guest returns from it at once.
The checkpoint stays in it, as a fork server, until the host closes the control socket. Each clone
takes over new descriptors and files, and then returns from it as a new guest.
"""

import contextlib
import ctypes
import gc
import os
import socket
import stat
import tempfile
from typing import NamedTuple

from agentenv_guest.system import fork_server, linux, overlay_archive
from agentenv_guest.system.fork_server import GUEST_FDS, HandlerResult, list_fork_obstacles
from agentenv_guest.system.overlay_archive import CheckpointError

_libc = ctypes.PyDLL(None, use_errno=True)  # Unlike CDLL, it holds the GIL during a call.
_private_directory = ""


class _OpenFile(NamedTuple):
    fd: int
    path: str
    flags: int
    offset: int


class _CloneStarted(Exception):
    """Unwinds the fork server's loop in a clone, so that repeated cloning keeps the stack flat."""


def use_private_directory(directory: str) -> None:
    """Use subdirectories of `directory` as the working, home and temporary directories."""
    global _private_directory
    _private_directory = directory
    os.chdir(f"{directory}/work")
    os.environ["HOME"] = f"{directory}/home"
    os.environ["TMPDIR"] = tempfile.tempdir = f"{directory}/tmp"


def get_private_directory() -> str:
    """Return the guest's directory on the process backend, and otherwise an empty string."""
    return _private_directory


def _fork_without_handlers() -> int:
    """Like `os.fork`, but run none of the handlers that Python and C libraries have registered.

    `random` and numba reseed their generators in such handlers, so the child would not be a copy.
    The others reset locks, which no other thread can hold in a process that has only one.
    """
    if (pid := int(_libc._Fork())) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return pid


def _list_open_files(ignored_fd: int) -> list[_OpenFile]:
    """Return the open regular files. A clone reopens them, because forks share file offsets."""
    open_files = []
    for fd in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, ignored_fd, *GUEST_FDS}:
        with contextlib.suppress(FileNotFoundError):  # The listing's descriptor is already closed.
            path = os.readlink(f"/proc/self/fd/{fd}")
            file_stat = os.fstat(fd)
            if stat.S_ISREG(file_stat.st_mode) and file_stat.st_nlink and os.path.exists(path):
                flags = linux.get_file_flags(fd)
                open_files.append(_OpenFile(fd, path, flags, os.lseek(fd, 0, os.SEEK_CUR)))
            elif not stat.S_ISCHR(file_stat.st_mode):
                raise CheckpointError("an open socket, pipe, directory or deleted file")
    return open_files


def _heap_has_path_in(directory: str) -> bool:
    """Return whether an object created since the template's fork holds a path in `directory`."""
    referents = gc.get_referents(*gc.get_objects())
    # The garbage collector does not track containers that hold only atomic values.
    referents += gc.get_referents(*(value for value in referents if not gc.is_tracked(value)))
    # Match its unique name, because pathlib stores components. The server holds `directory` itself.
    name = os.path.basename(directory)
    return any(type(value) is str and name in value and value != directory for value in referents)


def _check_can_fork(has_sandbox: bool) -> None:
    if not hasattr(_libc, "_Fork"):
        raise CheckpointError("a C library older than glibc 2.34")
    if obstacles := list_fork_obstacles():
        raise CheckpointError(" and ".join(obstacles))
    if not has_sandbox and _heap_has_path_in(_private_directory):
        raise CheckpointError("a path in its private directory, which differs in a clone")


def create_fork_checkpoint(has_sandbox: bool) -> None:
    """Fork a checkpoint process. This returns in the guest, and later once in each clone.

    Args:
        has_sandbox: Whether the guest has its own namespaces, instead of a private directory.

    Raises:
        CheckpointError: The guest has state that a fork would lose, or the fork failed.
    """
    control_fd = fork_server.receive_fd()
    with socket.socket(fileno=control_fd) as control:
        _check_can_fork(has_sandbox)
        open_files = _list_open_files(control_fd)
        working_directory = os.getcwd()  # A clone may start after the directory is removed.
        try:
            child_pid = _fork_without_handlers()
        except OSError as error:
            raise CheckpointError(f"no capacity for another process ({error})") from None
        if child_pid:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child_pid, 0)
            return
        fds, directory = _serve_clone_requests(control)
    _set_up_clone(fds, directory, working_directory, open_files, has_sandbox)


def _serve_clone_requests(control: socket.socket) -> tuple[list[int], str]:
    """Run the checkpoint's fork server. Return only in a clone, with its request's arguments."""

    def fork_clone(fds: list[int], directory: str) -> HandlerResult:
        if pid := _fork_without_handlers():
            return pid, [linux.open_pidfd(pid)]
        raise _CloneStarted(fds, directory)

    handlers: fork_server.Handlers = {
        "hello": lambda fds: (None, [linux.open_pidfd(os.getpid())]),
        "clone": fork_clone,
        "reap": fork_server.reap_child,
    }
    try:
        # Fork twice, so that the checkpoint is not a child of the guest.
        if _fork_without_handlers() == 0:
            fork_server.replace_with_null(GUEST_FDS[:2])  # The host must see the guest's exit.
            os.setpgid(0, 0)
            while fork_server.handle_request(control, handlers):
                pass
    except _CloneStarted as clone_request:
        return clone_request.args
    except BaseException:
        os._exit(1)
    os._exit(0)


def _set_up_clone(
    fds: list[int],
    directory: str,
    working_directory: str,
    open_files: list[_OpenFile],
    has_sandbox: bool,
) -> None:
    """Give a clone its own descriptors, its sandbox or `directory`, and the checkpoint's files.

    `fds` holds the output, the three of `GUEST_FDS`, the archive of written files and, with a
    sandbox, a socket on which the sandbox's namespaces arrive.
    """
    os.setpgid(0, 0)
    for source, target in zip((fds[0], *fds[:4]), (1, 2, *GUEST_FDS), strict=True):
        os.dup2(source, target, inheritable=target <= 2)
    archive_fd = fds[4]
    old_directory = ""
    if has_sandbox:
        with socket.socket(fileno=os.dup(fds[5])) as fd_socket:
            namespace_fds = socket.recv_fds(fd_socket, 1, fork_server.MAX_FDS)[1]
        if not namespace_fds:
            raise OSError("the clone received no namespaces, because its sandbox was not created")
        for namespace_fd in namespace_fds:
            linux.setns(namespace_fd, 0)
            os.close(namespace_fd)
        overlay_archive.extract_archive(archive_fd)
    else:
        old_directory = _private_directory
        os.chdir(directory)
        overlay_archive.extract_archive(archive_fd)
        use_private_directory(directory)
    os.chdir(working_directory.replace(old_directory, directory, 1))
    for fd in fds:
        os.close(fd)
    for fd, path, flags, offset in open_files:
        reopened_fd = os.open(path.replace(old_directory, directory, 1), flags)
        os.lseek(reopened_fd, offset, os.SEEK_SET)
        os.dup2(reopened_fd, fd, os.get_inheritable(fd))
        os.close(reopened_fd)
