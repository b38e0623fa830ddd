"""The reaper: a fork server that is the ancestor of every process that one engine starts.

When its owner (the process that runs the engine) exits or sends "quit", the reaper kills all of its
descendants, and removes the engine's directories and cgroup.
"""

import contextlib
import fcntl
import os
import resource
import select
import shutil
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from agentenv.backends import processes
from agentenv.utils import lock_files
from agentenv_guest.system import fork_server, import_guard, linux
from agentenv_guest.system.fork_server import CONTROL_FD, HandlerResult

MAX_CPU_SECONDS = 60.0  # The CPU time that startup, one request or cleanup may take.
LAUNCH_FAILED_STATUS = 126  # The exit status of a child that failed unexpectedly before exec.
WRITABLE_JAIL_FILES = ("volume", "snapshot")
_OWNER_PIDFD = CONTROL_FD + 1
_REAP_INTERVAL = 5.0
_CHILD_EXIT_TIMEOUT = 10.0
_REMOVE_TIMEOUT = 600.0


def _restart_cpu_timer() -> None:
    """Have the kernel terminate this process if it spins: nothing else would once the owner exits.

    Unlike a wall-clock timer, this one does not advance while the job is suspended.
    """
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)


def _raise_timeout(signal_number: int, frame: object) -> NoReturn:
    raise TimeoutError


def _increase_oom_score() -> None:
    """Make the OOM killer prefer this process to the trainer, which cannot be restarted.

    The change is relative, because Kubernetes sets a score that may only be increased.
    """
    score_path = Path("/proc/self/oom_score_adj")
    inherited_score = max(int(score_path.read_text()), 0)
    score_path.write_text(str(min(inherited_score + 500, 1000)))


def _attach_parent_death_pipe(pipe_fd: int) -> None:
    """Have the kernel kill this process when the reaper exits.

    Unlike PR_SET_PDEATHSIG, this survives the jailer's change of user. Standard input, which the
    jailer preserves, becomes a pipe whose only writer is the reaper. When the write end closes, the
    kernel sends the signal that F_SETSIG selected for I/O events: see fcntl(2).
    """
    # Reopened, because F_SETOWN applies to the open file description, which a dup would share.
    os.dup2(os.open(f"/proc/self/fd/{pipe_fd}", os.O_RDONLY), 0)
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def _mount_jail_files(directory: str, files: dict[str, str]) -> None:
    """Bind-mount `files` (source paths by name) in `directory`, in a new mount namespace."""
    linux.make_mounts_private()
    # The jailer creates device nodes and an executable here, even on a nodev or noexec mount.
    linux.bind_mount(
        directory, directory, clear_attributes=linux.MOUNT_ATTR_NODEV | linux.MOUNT_ATTR_NOEXEC
    )
    for name, source in files.items():
        mount_point = os.path.join(directory, name)
        attributes = 0 if name in WRITABLE_JAIL_FILES else linux.MOUNT_ATTR_RDONLY
        linux.bind_mount(source, mount_point, set_attributes=attributes)


class ProcessReaper:
    """The reaper's request handlers, and the exit codes of the processes that it started."""

    def __init__(self) -> None:
        self._exit_codes: dict[int, int | None] = {}  # None until the process is reaped.
        self._parent_death_pipe, _ = os.pipe()  # Both ends stay open until this process exits.
        self.should_quit = False
        self.directories = contextlib.ExitStack()  # Closing it removes them.

    def handle_run(
        self,
        fds: list[int],
        argv: list[str],
        env_vars: dict[str, str],
        working_directory: str,
        jail_files: dict[str, str],
    ) -> HandlerResult:
        """Start a program, and return its pid and a pidfd. See `Host.start_process`."""

        def exec_program() -> None:
            os.dup2(fds[0], 2)  # A failure before exec belongs in the program's output.
            linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
            _increase_oom_score()
            if jail_files:
                _attach_parent_death_pipe(self._parent_death_pipe)
                _mount_jail_files(working_directory, jail_files)
            os.chdir(working_directory)
            fork_server.exec_program(fds, argv, env_vars)

        def run_child() -> None:
            try:
                exec_program()
            except linux.RefusedError:
                raise
            except Exception as error:
                import_guard.print_traceback(error)
                os._exit(LAUNCH_FAILED_STATUS)

        pid, pidfds = fork_server.fork_with_pidfd(run_child)
        self._exit_codes[pid] = None
        return pid, pidfds

    def handle_reap(self, fds: list[int], pid: int) -> HandlerResult:
        """Return the exit code of a process from `handle_run`, or None if it has not exited."""
        exit_code = self._exit_codes.pop(pid)
        return fork_server.reap_child(fds, pid) if exit_code is None else (exit_code, [])

    def handle_create_directory(self, fds: list[int], path: str) -> HandlerResult:
        """Create a private directory, unless it exists, and remove it when this process exits."""
        if not os.path.exists(path):
            self.directories.enter_context(lock_files.lock_directory(Path(path)))
            os.mkdir(path, 0o700)
            self.directories.callback(remove_guest_tree, path)
        return None, []

    def handle_quit(self, fds: list[int]) -> HandlerResult:
        self.should_quit = True
        return None, []

    def reap_zombies(self) -> bool:
        """Reap exited children, including adopted orphans. Return whether any child remains."""
        try:
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return True
                if pid in self._exit_codes:
                    self._exit_codes[pid] = os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            return False

    def kill_descendants(self) -> None:
        signal.signal(signal.SIGALRM, _raise_timeout)
        own_pid = os.getpid()
        # Each pass orphans the next generation, which this process then adopts.
        while self.reap_zombies():
            pids = [stat.pid for stat in processes.iter_processes() if stat.parent_pid == own_pid]
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            if not _wait_for_children(len(pids)):
                print("agentenv: a guest process did not exit after SIGKILL", file=sys.stderr)
                return


def _wait_for_children(child_count: int) -> bool:
    """Reap `child_count` children. Return False if none exits in time (uninterruptible sleep)."""
    reaped_count = 0
    with contextlib.suppress(TimeoutError):
        while reaped_count < child_count:
            signal.setitimer(signal.ITIMER_REAL, _CHILD_EXIT_TIMEOUT)
            os.wait()
            reaped_count += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
    return reaped_count > 0 or child_count == 0


def remove_tree(directory: str) -> None:
    """Remove a directory tree that a guest wrote, regardless of its depth and permissions."""
    with contextlib.suppress(RecursionError):
        shutil.rmtree(directory, ignore_errors=True)
    if os.path.isdir(directory) and not os.path.islink(directory):
        import subprocess  # Rarely needed, and the reaper's imports delay every engine's start.

        script = 'chmod -R u+rwX -- "$0"; exec rm -rf -- "$0"'
        argv = ["/bin/sh", "-c", script, directory]
        with contextlib.suppress(subprocess.TimeoutExpired):  # `agentenv doctor` lists the rest.
            subprocess.run(argv, stderr=subprocess.DEVNULL, timeout=_REMOVE_TIMEOUT)


def remove_guest_tree(directory: str) -> None:
    """Like `remove_tree`, for a tree that may have files of a container's non-root users.

    An unprivileged user can remove those only from inside the container's user namespace.
    """
    remove_tree(directory)
    if os.geteuid() and os.path.isdir(directory):
        from agentenv.images import tools  # Imported late for the same reason as `subprocess`.

        with contextlib.suppress(Exception):  # `agentenv doctor` lists the rest.
            tools.run_as_container_root("rm", "-rf", "--", directory, cwd=Path("/"))


def remove_cgroup(cgroup: str) -> None:
    """Remove a cgroup and its descendants. Does nothing if `cgroup` is "" or does not exist."""
    for directory, _, _ in os.walk(cgroup, topdown=False):
        os.rmdir(directory)


def main() -> None:
    """Run with the arguments CONTROL_FD, OWNER_PIDFD, SCRATCH_DIRECTORY and CGROUP (or "")."""
    # A trainer that runs under a profiler can pass on an ignored or blocked SIGPROF.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    _restart_cpu_timer()
    # Resume this process if it is stopped when the owner dies, so that it cleans up and exits.
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGCONT)
    control_fd, owner_pidfd = int(sys.argv[1]), int(sys.argv[2])
    scratch_directory, cgroup = sys.argv[3:5]
    fork_server.redirect_fds(2, [control_fd, owner_pidfd])
    # If this process is killed too, the lock file lets `agentenv doctor` finish the cleanup.
    with lock_files.lock_directory(Path(scratch_directory), cgroup_path=cgroup):
        _serve_requests(scratch_directory, cgroup)


def _serve_requests(scratch_directory: str, cgroup: str) -> None:
    control_socket = socket.socket(fileno=CONTROL_FD)
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    # A job scheduler signals all of a job's processes, and this one must survive to clean up.
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, lambda signal_number, frame: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Guests must not inherit Ray's blocked SIGINT.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, max_processes = resource.getrlimit(resource.RLIMIT_NPROC)
    resource.setrlimit(resource.RLIMIT_NPROC, (max_processes, max_processes))

    reaper = ProcessReaper()
    handlers: fork_server.Handlers = {
        "run": reaper.handle_run,
        "reap": reaper.handle_reap,
        "create_directory": reaper.handle_create_directory,
        "quit": reaper.handle_quit,
        "ping": lambda fds: (None, []),
    }
    os.mkdir(scratch_directory, 0o700)
    try:
        if cgroup:
            os.mkdir(cgroup)
            linux.write_kernel_file(f"{cgroup}/cgroup.subtree_control", "+memory +pids")
        while not reaper.should_quit:
            _restart_cpu_timer()
            readable, _, _ = select.select([CONTROL_FD, _OWNER_PIDFD], [], [], _REAP_INTERVAL)
            if _OWNER_PIDFD in readable:
                break
            if readable and not fork_server.handle_request(control_socket, handlers):
                break
            reaper.reap_zombies()
    finally:
        reaper.kill_descendants()
        signal.setitimer(signal.ITIMER_PROF, 0)  # The time grows with the number of files.
        reaper.directories.close()
        remove_tree(scratch_directory)
        remove_cgroup(cgroup)
