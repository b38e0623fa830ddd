"""The request loop of a fork server: a process that starts other processes for the host.

A request is one packet: a msgpack `[name, *arguments]`, and descriptors. The first descriptor is a
socket for that request's reply. So requests need no ids, and the host sees end of file if the
server exits.
"""

import contextlib
import os
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from agentenv_guest.protocol import frames
from agentenv_guest.system import GPU_DEVICES_VAR, import_guard, linux

CONTROL_FD = 3
# A guest's request channel, reply channel, and socket for passing descriptors.
GUEST_FDS = (CONTROL_FD, CONTROL_FD + 1, CONTROL_FD + 2)
MAX_PACKET_BYTES = 1 << 17
MAX_FDS = 8

# A value, and descriptors that are sent to the host and then closed.
HandlerResult = tuple[Any, list[int]]
Handlers = Mapping[str, Callable[..., HandlerResult]]


def handle_request(control: socket.socket, handlers: Handlers) -> bool:
    """Reply with `handlers[name](fds, *arguments)`. Return False if the host closed `control`."""
    packet, fds, _, _ = socket.recv_fds(control, MAX_PACKET_BYTES, MAX_FDS)
    if not packet:
        return False
    for fd in fds:
        os.set_inheritable(fd, False)
    name, *arguments = frames.unpack_message(packet)
    reply_fds: list[int] = []
    try:
        value, reply_fds = handlers[name](fds[1:], *arguments)
        reply = ["ok", value]
    except linux.RefusedError as error:
        reply = ["refused", error.errno, str(error)]
    except OSError as error:
        reply = ["error", str(error)]
    except BaseException:
        os.close(fds[0])
        raise
    with socket.socket(fileno=fds[0]) as reply_socket, contextlib.suppress(ConnectionError):
        socket.send_fds(reply_socket, [frames.pack_message(reply)], reply_fds)
    for fd in (*fds[1:], *reply_fds):
        os.close(fd)
    return True


def receive_fd() -> int:
    """Return the descriptor that the host sent to this guest before the current request."""
    with socket.socket(fileno=os.dup(GUEST_FDS[2])) as fd_socket:
        # Raise instead of blocking if there is none. `recv_fds` ignores MSG_DONTWAIT.
        fd_socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        _, (fd,), _, _ = socket.recv_fds(fd_socket, 1, 1)
    return fd


def fork_child(child_main: Callable[[], None]) -> int:
    """Run `child_main` in a child process, which exits with 1 if it raises. Return the pid."""
    pid = os.fork()
    if pid == 0:
        try:
            child_main()
            os._exit(0)
        except BaseException as error:
            import_guard.print_traceback(error)
        finally:
            os._exit(1)
    return pid


def fork_with_pidfd(child_main: Callable[[], None]) -> HandlerResult:
    """Like `fork_child`. Return the pid in this PID namespace, and a pidfd for the host."""
    pid = fork_child(child_main)
    return pid, [linux.open_pidfd(pid)]


def reap_child(fds: list[int], pid: int) -> HandlerResult:
    """Return the exit code, negative for a signal, or None if the child has not exited."""
    exited_pid, wait_status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(wait_status) if exited_pid else None, []


def list_fork_obstacles() -> list[str]:
    """Return the resources of this process that a fork would lose, or would share with it."""
    obstacles = ["threads"] if len(os.listdir("/proc/self/task")) > 1 else []
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        obstacles.append("child processes")
    with open("/proc/self/maps", "rb") as mappings:
        if b" rw-s " in mappings.read():
            obstacles.append("shared memory")
    if GPU_DEVICES_VAR in os.environ:
        from agentenv_guest.system import gpus

        if gpus.has_driver_state():
            return [gpus.FORK_OBSTACLE]  # The driver causes the other obstacles too.
    return obstacles


def redirect_fds(output_fd: int, other_fds: Sequence[int]) -> None:
    """Make `output_fd` stdout and stderr, number `other_fds` from CONTROL_FD, close the rest."""
    linux.keep_only_fds(
        {0: 0, 1: output_fd, 2: output_fd, **dict(enumerate(other_fds, CONTROL_FD))}
    )


def replace_with_null(fds: Iterable[int]) -> None:
    """Close `fds`, but keep their numbers reserved by pointing them at /dev/null."""
    null_fd = os.open(os.devnull, os.O_RDONLY)
    for fd in fds:
        os.dup2(null_fd, fd, inheritable=False)
    os.close(null_fd)


def exec_program(fds: list[int], argv: list[str], env_vars: dict[str, str]) -> NoReturn:
    redirect_fds(fds[0], fds[1:])
    os.execve(argv[0], argv, env_vars)
