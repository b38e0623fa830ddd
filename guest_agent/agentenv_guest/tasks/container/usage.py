"""Lists a container's processes, and detects which resource limits it has reached.

Pids here are the entry names of the container's own /proc, so they are strings.
"""

import contextlib
import os
import re
import signal
from collections.abc import Collection, Iterable, Iterator
from functools import partial

from agentenv_guest.system import linux
from agentenv_guest.tasks.container.root_filesystem import RootFds
from agentenv_guest.tasks.container.runtime import ContainerRuntime
from agentenv_guest.tasks.spec import TaskEnvSpec

SIGKILL_EXIT_CODE = 128 + signal.SIGKILL
_INIT_PID = "1"
_THREAD_COUNT_INDEX = 17  # Among the fields of /proc/PID/stat that follow the name.
_PROCESS_LIMIT_THRESHOLD = 0.9  # The fraction of max_processes that counts as reaching it.
# Only for replaying the saves of revision 1, which took these messages for a reached limit.
_FORK_ERROR = re.compile(r"fork: (retry|Resource temp)|[Cc]an(not|'t) (fork|start new thread)")
_MEMORY_ERROR = re.compile(r"annot allocate|MemoryError|memory exhausted|ut of memory|bad_alloc")


def _read_oom_kill_count() -> bytes:
    with open("/proc/vmstat", "rb") as file:
        return file.read().partition(b"\noom_kill ")[2].partition(b"\n")[0]


def has_ipc_objects() -> bool:
    """Return whether the current container has shared memory, semaphores or message queues."""
    for name in ("shm", "sem", "msg"):
        with (
            contextlib.suppress(FileNotFoundError),
            open(f"/proc/sysvipc/{name}", "rb", buffering=0) as file,
        ):
            if file.read(1024).count(b"\n") > 1:  # The first line is a header.
                return True
    return False


class ContainerUsage:
    def __init__(self, runtime: ContainerRuntime, env_spec: TaskEnvSpec, root: RootFds) -> None:
        self._runtime = runtime
        self._limits = env_spec.limits
        self._trusts_output = env_spec.revision == 1
        self._root = root
        self._proc_fd = -1
        self._watchdog_kill_count = runtime.watchdog_kill_count
        self._oom_kill_count = _read_oom_kill_count()
        self.last_listed_pids: Collection[str] = ()

    def open_proc(self) -> bool:
        """Reopen the container's /proc directory, and return whether procfs is mounted on it."""
        self.close()
        self._proc_fd = os.open("proc", os.O_DIRECTORY, dir_fd=self._root.root_fd)
        return _INIT_PID in os.listdir(self._proc_fd)

    def list_pids(self) -> Collection[str]:
        """Return the pids of all processes except init, and store them in `last_listed_pids`."""
        self.last_listed_pids = self.list_running_pids()
        return self.last_listed_pids

    def list_running_pids(self) -> Collection[str]:
        names = os.listdir(self._proc_fd) if self._proc_fd >= 0 else ()
        return set(filter(str.isdigit, names)) - {_INIT_PID}

    def iter_open_files(self) -> Iterator[tuple[str, os.stat_result]]:
        """Yield a pid and a file's metadata for each descriptor of each process."""
        for pid in self.list_running_pids():
            with contextlib.suppress(OSError):  # The process has exited.
                directory_fd = os.open(f"{pid}/fd", os.O_DIRECTORY, dir_fd=self._proc_fd)
                try:
                    for name in os.listdir(directory_fd):
                        with contextlib.suppress(FileNotFoundError):
                            yield pid, os.stat(name, dir_fd=directory_fd)
                finally:
                    os.close(directory_fd)

    def read_proc_file(self, pid: str, name: str) -> bytes:
        opener = partial(os.open, dir_fd=self._proc_fd)
        with contextlib.suppress(OSError), open(f"{pid}/{name}", "rb", opener=opener) as file:
            return file.read()
        return b""

    def list_live_processes(self, pids: Iterable[str]) -> list[tuple[str, str]]:
        """Return the pid and the command name of each of `pids` that has not exited."""
        processes = []
        for pid in sorted(pids, key=int):
            before_state, _, after_name = self.read_proc_file(pid, "stat").rpartition(b")")
            fields = after_name.split()
            # A process whose main thread has exited is a zombie while its other threads run.
            if fields and (fields[0] not in b"ZX" or int(fields[_THREAD_COUNT_INDEX]) > 1):
                processes.append((pid, before_state.partition(b"(")[2].decode(errors="replace")))
        return processes

    def has_runnable_thread(self) -> bool:
        """Return whether a thread is running, or waiting for a CPU or for the disk."""
        for pid in self.list_running_pids():
            try:
                directory_fd = os.open(f"{pid}/task", os.O_DIRECTORY, dir_fd=self._proc_fd)
                try:
                    thread_ids = os.listdir(directory_fd)
                finally:
                    os.close(directory_fd)
            except OSError:  # The process has just exited.
                return True
            for thread_id in thread_ids:
                stat_line = self.read_proc_file(pid, f"task/{thread_id}/stat")
                if stat_line.rpartition(b") ")[2].startswith((b"R", b"D")):
                    return True
        return False

    def find_descendants(self, ancestor_pid: str, excluded_pids: Collection[str]) -> set[str]:
        """Return the descendants of `ancestor_pid`, without the subtrees of `excluded_pids`."""
        children_by_parent: dict[str, list[str]] = {}
        for pid in self.list_pids():
            if pid in excluded_pids:
                continue
            if fields_after_name := self.read_proc_file(pid, "stat").rpartition(b")")[2]:
                parent_pid = fields_after_name.split()[1].decode()
                children_by_parent.setdefault(parent_pid, []).append(pid)
        descendants, pending = set(), [ancestor_pid]
        while pending:
            children = children_by_parent.pop(pending.pop(), [])
            descendants.update(children)
            pending += children
        return descendants

    def send_signal(self, pids: Iterable[str], signal_number: int) -> None:
        for pid in pids:
            with contextlib.suppress(OSError):
                pidfd = os.open(pid, os.O_DIRECTORY, dir_fd=self._proc_fd)
                try:
                    linux.send_signal(pidfd, signal_number)
                finally:
                    os.close(pidfd)

    def _detect_out_of_memory(self, may_be_killed: bool) -> bool:
        previous_watchdog_count = self._watchdog_kill_count
        self._watchdog_kill_count = self._runtime.watchdog_kill_count
        if previous_watchdog_count != self._watchdog_kill_count:
            return True
        if not may_be_killed:  # In a sandbox, the kernel's counter includes the host's processes.
            return False
        previous_oom_count, self._oom_kill_count = self._oom_kill_count, _read_oom_kill_count()
        return previous_oom_count != self._oom_kill_count

    def describe_reached_limits(self, exit_code: int, output: str, is_disk_full: bool) -> list[str]:
        """Return an observation note for each limit that a just-finished program has reached.

        The kernel's counters decide. `exit_code` and `output` only tell when to read one of them.
        """
        limits, output_tail, notes = self._limits, output[-2000:], []
        process_count = len(self.list_pids())  # The shell and its background processes.
        has_max_processes = process_count >= _PROCESS_LIMIT_THRESHOLD * limits.max_processes
        may_be_killed = exit_code == SIGKILL_EXIT_CODE or "Killed" in output_tail
        is_out_of_memory = self._detect_out_of_memory(may_be_killed)
        if self._trusts_output and (exit_code or process_count > 1):
            has_max_processes |= bool(_FORK_ERROR.search(output_tail))
            is_disk_full |= bool(exit_code) and "No space left" in output_tail
            is_out_of_memory |= bool(exit_code and _MEMORY_ERROR.search(output_tail))
        if is_disk_full:
            notes.append(f"the disk is full (disk_mb = {limits.disk_mb})")
        if has_max_processes:
            notes.append(f"too many processes (max_processes = {limits.max_processes})")
        if is_out_of_memory:
            notes.append(f"out of memory (memory_mb = {limits.memory_mb})")
        return notes

    def close(self) -> None:
        if self._proc_fd >= 0:
            os.close(self._proc_fd)
        self._proc_fd = -1
