"""The template: a fork server that does the imports once, and forks guests on request."""

import contextlib
import gc
import os
import resource
import socket
import sys
import time
from collections.abc import Callable
from functools import partial

from agentenv_guest.adapter_factory import create_adapter
from agentenv_guest.runtime.adapter import EnvAdapter
from agentenv_guest.runtime.server import GuestServer
from agentenv_guest.system import fork_server, heap_sharing, landlock, linux
from agentenv_guest.system.fork_server import CONTROL_FD, GUEST_FDS, HandlerResult

GUEST_USER_ID = 1000
# Libraries reserve far more memory than they use, so the watchdog enforces the limit and the rlimit
# is only a fallback.
_RESERVATION_FACTOR = 2
_RESERVATION_SLACK = 512 << 20
_INIT_EXEC_TIMEOUT, _INIT_POLL_INTERVAL = 5.0, 0.001


def _list_warm_up_obstacles(fds_before: set[str]) -> list[str]:
    """Return the resources from the warm-up that a clone would lose, or share with other clones."""
    obstacles = fork_server.list_fork_obstacles()
    if set(os.listdir("/proc/self/fd")) - fds_before:
        obstacles.append("open files")
    return obstacles


def connect_to_host() -> socket.socket:
    """Open a connection to the host's proxy, by sending it one end of a socket pair."""
    guest_socket, host_socket = socket.socketpair()
    with host_socket, socket.socket(fileno=os.dup(GUEST_FDS[2])) as fd_socket:
        socket.send_fds(fd_socket, [b"."], [host_socket.fileno()])
    return guest_socket


def _create_fork_checkpoint(has_sandbox: bool) -> None:
    # A task guest has no fork checkpoints, and is smaller and forks faster without this import.
    from agentenv_guest.runtime.fork_checkpoint import create_fork_checkpoint

    create_fork_checkpoint(has_sandbox)


def _wait_for_init_exec(init_pidfd: int) -> None:
    """Wait until `setns` accepts a sandbox's init process, or else until a timeout.

    `posix_spawn` returns before exec has replaced the factory's memory, which is not dumpable.
    """
    deadline = time.monotonic() + _INIT_EXEC_TIMEOUT
    while time.monotonic() < deadline:
        with contextlib.suppress(linux.RefusedError):
            linux.setns(init_pidfd, os.CLONE_NEWPID)  # This affects only later children.
            return
        time.sleep(_INIT_POLL_INTERVAL)


def _enter_sandbox(init_pidfd: int, max_processes: int, seccomp_filter: bytes | None) -> None:
    working_directory = os.getcwd()
    linux.setns(init_pidfd, linux.SANDBOX_NAMESPACES)
    linux.mount_proc()
    os.chdir(working_directory)
    if seccomp_filter is None:
        # A task guest runs only the engine's code, which confines the task's programs itself.
        return
    linux.allow_privileged_ports()  # For the forwarders of host ports and services.
    # In its own user namespace, RLIMIT_NPROC counts only this guest's processes.
    linux.enter_user_namespace(GUEST_USER_ID)
    linux.write_kernel_file("/proc/sys/user/max_user_namespaces", "0")
    # A checkpoint's clone needs these to enter its sandbox. The filter blocks their other uses.
    linux.set_capabilities(1 << linux.CAP_SYS_ADMIN | 1 << linux.CAP_SYS_CHROOT)
    linux.load_seccomp_filter(seccomp_filter)
    linux.lower_rlimit(resource.RLIMIT_NPROC, max_processes)


def _enter_private_directory(
    directory: str, max_file_bytes: int, rules: list[tuple[str, int]]
) -> None:
    from agentenv_guest.runtime.fork_checkpoint import use_private_directory

    use_private_directory(directory)
    # The template's rules still apply. These exclude the directories of its other guests.
    # The directories of this guest's clones will be siblings of its own.
    rules += [(path, landlock.ALL_RIGHTS) for path in (os.path.dirname(directory), *linux.DEVICES)]
    landlock.restrict_self(rules, landlock.ALL_RIGHTS)
    linux.lower_rlimit(resource.RLIMIT_FSIZE, max_file_bytes)


def _share_heap(fds: list[int]) -> HandlerResult:
    gc.unfreeze()
    heap_sharing.make_definitions_immortal()
    gc.freeze()
    return None, []


class TemplateServer:
    def __init__(self, adapter: EnvAdapter) -> None:
        self._adapter = adapter
        self._pid_namespace = os.open("/proc/self/ns/pid", os.O_RDONLY)
        with open("/proc/self/statm") as statm:
            self._data_bytes = int(statm.read().split()[5]) * resource.getpagesize()

    def clone_into_sandbox(
        self, fds: list[int], memory_bytes: int, max_processes: int, seccomp_filter: bytes | None
    ) -> HandlerResult:
        *stream_fds, init_pidfd = fds
        confine = partial(_enter_sandbox, init_pidfd, max_processes, seccomp_filter)
        _wait_for_init_exec(init_pidfd)
        with linux.use_pid_namespace(init_pidfd, self._pid_namespace):
            return self._fork_guest(stream_fds, memory_bytes, confine, has_sandbox=True)

    def clone_into_directory(
        self,
        fds: list[int],
        memory_bytes: int,
        directory: str,
        max_file_bytes: int,
        rules: list[tuple[str, int]],
    ) -> HandlerResult:
        confine = partial(_enter_private_directory, directory, max_file_bytes, rules)
        return self._fork_guest(fds, memory_bytes, confine, has_sandbox=False)

    def _fork_guest(
        self,
        stream_fds: list[int],
        memory_bytes: int,
        confine: Callable[[], None],
        has_sandbox: bool,
    ) -> HandlerResult:
        data_limit = self._data_bytes + _RESERVATION_FACTOR * memory_bytes + _RESERVATION_SLACK
        data_limit -= data_limit % (1 << 20)  # Chromium crashes if the limit is not aligned.

        def run_guest() -> None:
            os.dup2(stream_fds[0], 2)  # A failure in `confine` then appears in this guest's output.
            os.setpgid(0, 0)
            confine()
            linux.lower_rlimit(resource.RLIMIT_DATA, data_limit)
            fork_server.redirect_fds(stream_fds[0], stream_fds[1:])
            for fd in GUEST_FDS:
                os.set_inheritable(fd, False)
            GuestServer(self._adapter, partial(_create_fork_checkpoint, has_sandbox)).serve(
                *GUEST_FDS[:2]
            )

        return fork_server.fork_with_pidfd(run_guest)


def main() -> None:
    """Run the template. The one argument is the adapter name.

    The process starts with the control socket, and then a channel for one "prepare" request.
    """
    control = socket.socket(fileno=CONTROL_FD)
    channel_fds = (CONTROL_FD + 1, CONTROL_FD + 2)
    for fd in (CONTROL_FD, *channel_fds):
        os.set_inheritable(fd, False)
    # A woken guest must not preempt the multiplexer, which still has requests to write.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    adapter = create_adapter(sys.argv[1], connect_to_host)
    fds_before = set(os.listdir("/proc/self/fd"))
    with linux.suspend_capabilities():  # Like a guest, the env's constructor cannot mount.
        GuestServer(adapter).serve(*channel_fds, once=True)
    gc.collect()
    obstacles = _list_warm_up_obstacles(fds_before)
    for fd in channel_fds:
        os.close(fd)

    template = TemplateServer(adapter)
    handlers: fork_server.Handlers = {
        "list_fork_obstacles": lambda fds: (obstacles, []),
        "clone_into_sandbox": template.clone_into_sandbox,
        "clone_into_directory": template.clone_into_directory,
        "share_heap": _share_heap,
        "reap": fork_server.reap_child,
    }
    # Garbage collection in a clone would otherwise write to every shared page, and so copy it.
    gc.freeze()
    while fork_server.handle_request(control, handlers):
        pass
