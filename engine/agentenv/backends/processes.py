"""Inspects host processes through /proc, and signals them through pidfds.

The reaper imports this module, so it must not import anything that is slow to load.
"""

import contextlib
import fcntl
import operator
import os
import resource
import signal
import struct
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from agentenv_guest.system import linux

# From the kernel's uapi/linux/pidfd.h. The struct begins with a mask and ends with the exit status.
_PIDFD_INFO = struct.Struct("=Q52xi")
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8
# The keys of /proc/PID/io, in the order of the fields of `ResourceUsage`.
_IO_KEYS = (b"rchar", b"wchar", b"read_bytes", b"write_bytes")


class ProcessStat(NamedTuple):
    """Selected fields of /proc/PID/stat."""

    pid: int
    state: bytes
    parent_pid: int
    group_id: int
    thread_count: int
    start_time: int  # In clock ticks since boot.
    resident_bytes: int


class ResourceUsage(NamedTuple):
    """The usage of a set of processes. `memory_bytes` is a gauge; the others are counters."""

    memory_bytes: int = 0
    cpu_seconds: float = 0.0
    read_bytes: int = 0
    written_bytes: int = 0
    disk_read_bytes: int = 0
    disk_written_bytes: int = 0

    def add_usage(self, other: ResourceUsage) -> ResourceUsage:
        return ResourceUsage(*map(operator.add, self, other, strict=True))

    def subtract_usage(self, earlier: ResourceUsage) -> ResourceUsage:
        """Return the increase in each field since `earlier`, or 0 for a field that decreased."""
        differences = map(operator.sub, self, earlier, strict=True)
        return ResourceUsage(*(max(0, difference) for difference in differences))


def _read_proc_file(path: str) -> bytes:
    """Return the first 4 KiB of a file, or b"" if its process has exited or is inaccessible."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096)
    except FileNotFoundError, ProcessLookupError, PermissionError:
        return b""


def _read_stat_fields(pid: int) -> list[bytes]:
    """Return the fields after the command name: field N of proc_pid_stat(5) has index N - 3."""
    # The command name may contain any character, including ")".
    return _read_proc_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def read_stat(pid: int) -> ProcessStat | None:
    """Return the status of a process, or None if it does not exist."""
    if not (fields := _read_stat_fields(pid)):
        return None
    parent_pid, group_id, thread_count, start_time, resident_pages = (
        int(fields[number - 3]) for number in (4, 5, 20, 22, 24)
    )
    resident_bytes = resident_pages * resource.getpagesize()
    return ProcessStat(
        pid, fields[0], parent_pid, group_id, thread_count, start_time, resident_bytes
    )


def iter_processes() -> Iterator[ProcessStat]:
    for name in os.listdir("/proc"):
        if name.isdigit() and (stat := read_stat(int(name))):
            yield stat


def read_proc_field(pid: int | str, file_name: str, key: str) -> int:
    """Return the integer after `key:` in /proc/`pid`/`file_name`, or 0 if there is none."""
    suffix = _read_proc_file(f"/proc/{pid}/{file_name}").partition(f"\n{key}:".encode())[2]
    return int(suffix.split()[0]) if suffix else 0


def read_pss_bytes(pid: int) -> int:
    """Return the proportional set size of a process, or 0 if it has exited."""
    return read_proc_field(pid, "smaps_rollup", "Pss") << 10


def _iter_children(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for thread_id in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread_id}/children", "rb") as file:
                yield from map(int, file.read().split())


def list_process_tree(
    root_pids: Iterable[int],
    excluded_pids: Container[int] = (),
    get_children: Callable[[int], Iterable[int]] = _iter_children,
) -> list[int]:
    """Return `root_pids` and their descendants, parents first.

    A descendant that is in `excluded_pids` is omitted, together with its subtree.
    """
    pids = list(dict.fromkeys(root_pids))
    visited_pids = set(pids)
    for pid in pids:
        for child_pid in get_children(pid):
            if child_pid not in visited_pids and child_pid not in excluded_pids:
                visited_pids.add(child_pid)
                pids.append(child_pid)
    return pids


class ProcessTable:
    """A snapshot of all processes.

    A process counts as a child of both its parent and its process group's leader, because an orphan
    loses its parent but keeps its group.
    """

    def __init__(self) -> None:
        self._stats = {stat.pid: stat for stat in iter_processes()}
        self._children: dict[int, list[int]] = {}
        for stat in self._stats.values():
            for owner_pid in (stat.parent_pid, stat.group_id):
                self._children.setdefault(owner_pid, []).append(stat.pid)

    def list_tree(
        self, roots: Iterable[Process], excluded_pids: Container[int] = ()
    ) -> list[ProcessStat]:
        """Return `roots`, their descendants and the members of any group that one of them leads."""
        stats = self._stats
        root_pids = [
            pid for pid, start_time in roots if pid in stats and stats[pid].start_time == start_time
        ]
        pids = list_process_tree(root_pids, excluded_pids, lambda pid: self._children.get(pid, ()))
        return [stats[pid] for pid in pids]


def measure_usage(pids: Iterable[int]) -> ResourceUsage:
    """Return the total usage of `pids`, including that of the children that they have reaped."""
    total = ResourceUsage()
    for pid in pids:
        cpu_ticks = _read_stat_fields(pid)[11:15]  # utime, stime, cutime and cstime
        cpu_seconds = sum(map(int, cpu_ticks)) / os.sysconf("SC_CLK_TCK")
        io_lines = _read_proc_file(f"/proc/{pid}/io").splitlines()
        io_counters = dict(line.split(b": ") for line in io_lines)
        io_bytes = (int(io_counters.get(key, 0)) for key in _IO_KEYS)
        total = total.add_usage(ResourceUsage(read_pss_bytes(pid), cpu_seconds, *io_bytes))
    return total


def get_run_queue_seconds(pid: int) -> float:
    """Return the total time spent runnable but not running, for the thread with the most."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        schedstats = [
            _read_proc_file(f"/proc/{pid}/task/{thread_id}/schedstat").split()
            for thread_id in os.listdir(f"/proc/{pid}/task")
        ]
        return max((int(fields[1]) for fields in schedstats if fields), default=0) / 1e9
    return 0.0


def read_exit_code(pidfd: int) -> int | None:
    """Return the exit code of a process that another process reaped. None before Linux 6.15."""
    info = bytearray(_PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
    with contextlib.suppress(OSError):
        fcntl.ioctl(pidfd, _PIDFD_GET_INFO, info)
        mask, status = _PIDFD_INFO.unpack(info)
        if mask & _PIDFD_INFO_EXIT:
            return os.waitstatus_to_exitcode(status)
    return None


class Process(NamedTuple):
    """Identifies a process without holding a pidfd. `start_time` detects the reuse of its pid."""

    pid: int
    start_time: int

    @classmethod
    def from_pidfd(cls, pidfd: int) -> Process:
        """Return the process that `pidfd` refers to, and close `pidfd`."""
        pid = read_proc_field("self", f"fdinfo/{pidfd}", "Pid")
        os.close(pidfd)
        stat = read_stat(pid) if pid > 0 else None
        return cls(pid, stat.start_time if stat else -1)

    def exists(self) -> bool:
        """Return whether the process exists, possibly as a zombie."""
        stat = read_stat(self.pid)
        return stat is not None and stat.start_time == self.start_time

    def is_running(self) -> bool:
        stat = read_stat(self.pid)
        return stat is not None and stat.start_time == self.start_time and stat.state != b"Z"

    def descends_from(self, ancestor_pid: int) -> bool:
        stat = read_stat(self.pid)
        while stat and stat.parent_pid != ancestor_pid:
            stat = read_stat(stat.parent_pid)
        return stat is not None

    def open_pidfd(self) -> int | None:
        """Return a pidfd, which becomes readable on exit, or None if the process was reaped."""
        try:
            pidfd = linux.open_pidfd(self.pid)
        except OSError:
            return None
        if not self.exists():
            os.close(pidfd)
            return None
        return pidfd

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def send_signal(self, signal_number: int) -> None:
        if (pidfd := self.open_pidfd()) is not None:
            with contextlib.suppress(ProcessLookupError):
                linux.send_signal(pidfd, signal_number)
            os.close(pidfd)
