"""Maps the uids and gids of a task's container to host ids. Its root is never the host's root.

This module has few imports, because it also runs as a helper process: `main` executes a command
as the container's root.
"""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import sys

from agentenv_guest.system import linux
from agentenv_guest.tasks import FIRST_UID, UID_COUNT

# The host uid and gid of guests when the trainer is root. No distribution assigns this id.
HOST_ID_UNDER_ROOT = 65533
MULTI_USER_FIX = (
    "run `sudo apt install uidmap` and `sudo usermod --add-subuids 100000-165535 "
    '--add-subgids 100000-165535 $USER`, or use backend="firecracker"'
)
# Lets the command use every file that the trainer can, which a build needs and no guest may.
KEEP_ACCESS_OPTION = "--keep-access"
# As in /proc/PID/uid_map: the first container id, the first host id, and the count.
IdRanges = list[tuple[int, int, int]]


def _find_subordinate_range(path: str) -> int | None:
    """Return the start of the current user's first range in `path` that is large enough."""
    user_names = {str(os.geteuid())}
    with contextlib.suppress(KeyError):
        user_names.add(pwd.getpwuid(os.geteuid()).pw_name)
    with contextlib.suppress(OSError, ValueError), open(path) as file:
        for name, first_id, count in (line.split(":") for line in file if line.count(":") == 2):
            if name in user_names and int(count) >= UID_COUNT - 1:
                return int(first_id)
    return None


def get_id_ranges() -> tuple[IdRanges, IdRanges]:
    """Return the uid ranges and the gid ranges of a container."""
    if os.geteuid() == 0:
        # Root in a rootless container has too few ids to map a full range.
        has_full_range = any(
            first_id <= FIRST_UID <= first_id + count - UID_COUNT
            for first_id, count in linux.get_id_ranges()
        )
        ranges = [(0, FIRST_UID, UID_COUNT) if has_full_range else (0, HOST_ID_UNDER_ROOT, 1)]
        return ranges, ranges
    uid_ranges = [(0, os.geteuid(), 1)]
    gid_ranges = [(0, os.getegid(), 1)]
    first_subuid = _find_subordinate_range("/etc/subuid")
    first_subgid = _find_subordinate_range("/etc/subgid")
    if first_subuid is not None and first_subgid is not None and shutil.which("newuidmap"):
        uid_ranges.append((1, first_subuid, UID_COUNT - 1))
        gid_ranges.append((1, first_subgid, UID_COUNT - 1))
    return uid_ranges, gid_ranges


def get_root_host_uid() -> int:
    """Return the host uid of the container's root."""
    uid_ranges, _ = get_id_ranges()
    _, host_uid, _ = uid_ranges[0]
    return host_uid


def give_to_container_root(path: os.PathLike[str]) -> None:
    if os.geteuid() == 0:  # Any other user is the container's root.
        root_id = get_root_host_uid()
        os.chown(path, root_id, root_id)


def supports_multiple_users() -> bool:
    uid_ranges, _ = get_id_ranges()
    return sum(count for *_, count in uid_ranges) > 1


def get_mapping_key() -> str:
    """Return a file name that identifies the current mapping."""
    return "-".join(str(host_id) for ranges in get_id_ranges() for _, host_id, _ in ranges)


def _write_id_maps(pid: int) -> None:
    uid_lines, gid_lines = (
        [" ".join(map(str, id_range)) for id_range in ranges] for ranges in get_id_ranges()
    )
    if len(uid_lines) == 1:
        if os.geteuid():
            linux.deny_setgroups(pid)
        linux.write_id_maps(uid_lines[0], gid_lines[0], pid)
        return
    for program, lines in (("newuidmap", uid_lines), ("newgidmap", gid_lines)):
        result = subprocess.run([program, str(pid), *" ".join(lines).split()], capture_output=True)
        if result.returncode:
            raise OSError(result.stderr.decode(errors="replace").strip())


def become_root() -> None:
    """Enter a new user namespace that has the container's mapping, as its root."""
    linux.become_root_of(linux.create_user_namespace(_write_id_maps))


def _write_swapped_id_maps(pid: int) -> None:
    """As root, swap the container's ids with their host ids, and map all others to themselves."""
    [(_, host_id, count)], _ = get_id_ranges()
    lines = [f"0 {host_id} {count}", f"{host_id} 0 {count}"]
    for first_id, size in linux.get_id_ranges():
        for gap_start, gap_end in ((count, host_id), (host_id + count, 2**32)):
            start, end = max(first_id, gap_start), min(first_id + size, gap_end)
            if start < end:
                lines.append(f"{start} {start} {end - start}")
    linux.write_id_maps("\n".join(lines), "\n".join(lines), pid)


def main() -> None:
    """Run `PARENT_PID [KEEP_ACCESS_OPTION] PROGRAM ARGUMENTS...`."""
    _, parent_pid, *argv = sys.argv
    write_maps = _write_id_maps
    if argv[0] == KEEP_ACCESS_OPTION:
        del argv[0]
        if os.geteuid() == 0:
            write_maps = _write_swapped_id_maps
    try:
        linux.become_root_of(linux.create_user_namespace(write_maps))
    except OSError as error:
        sys.exit(str(error))
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)  # Changing the uid would have cleared it.
    if os.getppid() == int(parent_pid):
        os.execv(argv[0], argv)
