"""Finds, stops and kills a container's processes. Pids are names in the container's /proc.

A daemon leaves both its session and its parent, so each job's processes also carry a tag that they
inherit: the soft value of RLIMIT_LOCKS, which Linux has ignored since 2.4.25.
"""

import contextlib
import itertools
import resource
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from agentenv_guest.tasks.container.usage import ContainerUsage

_RLIMIT_LOCKS = 10
# Not job ids: a copy of a guest inherits tagged processes, and its host numbers jobs anew.
_tags = itertools.count(1 << 32)
_SIGNAL_TIMEOUT = 1.0
_POLL_INTERVAL = 0.0005
_INACTIVE_STATES = b"TtZX"


class _ProcessStatus(NamedTuple):
    state: bytes
    parent_pid: str
    session_id: str


def _read_status(usage: ContainerUsage, pid: str) -> _ProcessStatus:
    fields = usage.read_proc_file(pid, "stat").rpartition(b")")[2].split() or [b"X"] * 4
    return _ProcessStatus(fields[0], fields[1].decode(), fields[3].decode())


def _read_statuses(usage: ContainerUsage) -> dict[str, _ProcessStatus]:
    return {pid: _read_status(usage, pid) for pid in usage.list_running_pids()}


def _wait_until(condition: Callable[[], bool]) -> None:
    """A process in an uninterruptible wait handles its signal later, so a timeout is no error."""
    deadline = time.monotonic() + _SIGNAL_TIMEOUT
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)


def create_tag() -> int:
    return next(_tags)


def tag_current_process(tag: int) -> None:
    with contextlib.suppress(ValueError):  # The hard limit is finite.
        resource.setrlimit(_RLIMIT_LOCKS, (tag, resource.RLIM_INFINITY))


def _find_job_processes(usage: ContainerUsage, tag: int, leader_pid: str | None) -> set[str]:
    statuses = _read_statuses(usage)
    tag_line = f"Max file locks{'':12}{tag} ".encode()
    pids = {
        pid
        for pid, status in statuses.items()
        if status.session_id == leader_pid or tag_line in usage.read_proc_file(pid, "limits")
    }
    while children := {pid for pid in statuses.keys() - pids if statuses[pid].parent_pid in pids}:
        pids |= children
    return pids


def kill_job_processes(usage: ContainerUsage, tag: int, leader_pid: str | None) -> None:
    """Kill every process that a job has started. `leader_pid` is None once it has been reaped."""
    pids: set[str] = set()
    killed_count = 0

    def have_exited() -> bool:
        return not usage.list_live_processes(pids)

    while True:
        # Stopping them first keeps a script from running its next command when its child dies.
        while new_pids := _find_job_processes(usage, tag, leader_pid) - pids:
            usage.send_signal(sorted(new_pids, key=int), signal.SIGSTOP)
            pids |= new_pids
        # SIGSTOP does not abort a fork in progress, so only a scan after SIGKILL is final.
        if len(pids) == killed_count:
            return
        killed_count = len(pids)
        usage.send_signal(pids, signal.SIGKILL)
        _wait_until(have_exited)


def stop_processes(usage: ContainerUsage) -> list[str]:
    """Stop every running process, and return their pids in that order.

    A parent stops before its children and must continue after them. Otherwise a shell with job
    control would see its job stop, and move it to the background.
    """
    stopped_pids: list[str] = []
    while True:
        statuses = _read_statuses(usage)
        active_pids = {pid for pid in statuses if statuses[pid].state not in _INACTIVE_STATES}
        active_pids.difference_update(stopped_pids)
        pids = [pid for pid in active_pids if statuses[pid].parent_pid not in active_pids]
        if not pids:
            return stopped_pids
        usage.send_signal(pids, signal.SIGSTOP)
        stopped_pids += pids
        _wait_until(
            lambda: all(_read_status(usage, pid).state in _INACTIVE_STATES for pid in pids)  # noqa: B023
        )
