"""The setup between fork and exec of a container process: user lookup and dropping privileges."""

import contextlib
import os
import re
import resource
import signal
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from agentenv_guest.system import linux

# Docker's default capabilities: chown, dac_override, fowner, fsetid, kill, setgid, setuid, setpcap,
# net_bind_service, net_raw, sys_chroot, mknod, audit_write and setfcap.
_CAPABILITY_MASK = 0xA80425FB
_ALL_CAPABILITIES = range(41)
_MAX_ETC_FILE_BYTES = 1 << 20
_MAX_LOCAL_HOSTS = 100
_HOST_PATTERN = re.compile(r"[\w.-]{1,253}", re.ASCII)


class ProcessSpec(NamedTuple):
    """A process to start in a container.

    Attributes:
        fds: The guest server's descriptors to pass, by their number in the new process.
        user: Defaults to the container's user.
        working_directory: Defaults to the container's working directory.
        env_vars: Added to the container's environment.
        is_grader: Whether to use the graders' user namespace instead of the agent's.
        open_fds: Called in the new process, as its user. Returns more entries for `fds`.
        before_exec: Called last in the new process, which is then a session leader.
    """

    argv: list[str]
    fds: Mapping[int, int]
    user: str | None = None
    working_directory: str | None = None
    env_vars: Mapping[str, str] | None = None
    is_grader: bool = False
    open_fds: Callable[[], Mapping[int, int]] = dict
    before_exec: Callable[[], object] = tuple


def describe_entrypoint(entrypoint: list[str], user: str | None) -> ProcessSpec:
    """Return the process that runs an image's ENTRYPOINT, with the command that Harbor gives it."""
    return ProcessSpec([*entrypoint, "sh", "-c", "sleep infinity"], {}, user)


class UserAccount(NamedTuple):
    uid: int
    gid: int
    supplementary_gids: list[int]
    home: str


def _read_lines(path: str) -> list[str]:
    """Read a file of /etc directly, because libc would load the container's NSS modules."""
    with contextlib.suppress(OSError), open(os.open(path, os.O_NONBLOCK), "rb") as file:
        return os.fsdecode(file.read(_MAX_ETC_FILE_BYTES) or b"").splitlines()
    return []


def _read_records(path: str) -> Iterator[list[str]]:
    """Return the well-formed records of /etc/passwd or /etc/group."""
    records = (line.split(":") for line in _read_lines(path))
    return (record for record in records if len(record) > 3 and record[2].isdigit())


def read_names(path: str) -> dict[int, str]:
    """Return the first name of each id in /etc/passwd or /etc/group."""
    return {int(record[2]): record[0] for record in reversed(list(_read_records(path)))}


def read_local_hosts() -> list[str]:
    """Return the names and addresses in /etc/hosts."""
    words = (word for line in _read_lines("/etc/hosts") for word in line.partition("#")[0].split())
    return [word for word in words if _HOST_PATTERN.fullmatch(word)][:_MAX_LOCAL_HOSTS]


def find_account(user_spec: str) -> UserAccount:
    """Resolve `user[:group]`, by name or id as in a Dockerfile's USER, or raise OSError."""
    name, _, group_name = ("0" if user_spec in ("", "root") else user_spec).partition(":")
    users = _read_records("/etc/passwd")
    user_record = next((record for record in users if name in (record[0], record[2])), None)
    if user_record is None:
        if not name.isdigit():
            raise OSError(f"there is no user {name!r} in /etc/passwd")
        user_record = [name, "", name, "0"]
    # The padding supplies the GECOS and home fields of a short record.
    name, _, uid, gid, _, home, *_ = (*user_record, "", "/")
    groups = list(_read_records("/etc/group"))
    if group_name:
        gid = next((record[2] for record in groups if record[0] == group_name), group_name)
    if not gid.isdigit():
        raise OSError(f"there is no group {gid!r} in /etc/group")
    supplementary_gids = [
        int(record[2]) for record in groups if name in record[3].split(",") and not group_name
    ]
    return UserAccount(int(uid), int(gid), supplementary_gids, home or "/")


def drop_privileges(user_namespace_fd: int, user_spec: str) -> UserAccount:
    """Enter the user namespace as the given user, with at most Docker's default capabilities."""
    linux.become_root_of(user_namespace_fd)
    for capability in _ALL_CAPABILITIES:
        if not _CAPABILITY_MASK >> capability & 1:
            with contextlib.suppress(OSError):  # This kernel may not define the capability.
                linux.prctl(linux.PR_CAPBSET_DROP, capability)
    account = find_account(user_spec)
    linux.become_user(account.uid, account.gid, account.supplementary_gids)
    if account.uid == 0:
        linux.set_capabilities(_CAPABILITY_MASK)
    return account


def reset_process_attributes(max_processes: int) -> None:
    """Reset the session, umask, scheduling policy and signal handlers, and lower RLIMIT_NPROC."""
    os.setsid()
    os.umask(0o022)
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    # Python ignores or handles these signals.
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
        signal.signal(signal_number, signal.SIG_DFL)
    linux.lower_rlimit(resource.RLIMIT_NPROC, max_processes)


def write_last_pid(pid: int) -> None:
    """Make this process's PID namespace allocate the pids after `pid` next."""
    with contextlib.suppress(OSError):  # The kernel may lack CONFIG_CHECKPOINT_RESTORE.
        linux.write_kernel_file("/proc/sys/kernel/ns_last_pid", str(pid))
