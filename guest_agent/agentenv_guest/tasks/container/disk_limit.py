"""Holds a container to `disk_mb` on a file system that it shares, and that has no quota for it.

Measuring takes time in proportion to the number of written files, so it is rare. The growth of the
whole file system is an upper bound on the container's, and costs one system call. Files are
measured when that bound reaches the limit, and otherwise in 0.2% of the time that programs run,
because others may free space while this container takes it.
"""

import contextlib
import errno
import math
import os
import signal
import stat
import time
from collections.abc import Iterator
from itertools import accumulate, repeat

from agentenv_guest.system import disk_reserve, linux
from agentenv_guest.tasks.container.changes import ContainerChanges
from agentenv_guest.tasks.container.root_filesystem import RootFds
from agentenv_guest.tasks.container.usage import ContainerUsage
from agentenv_guest.tasks.container.writable_layer import DiskUsage

_INODE_BYTES = 4096  # The least that a file counts as, so that empty files are limited too.
_BLOCK_BYTES = 512
_NEW_CONTAINER_BYTES = 1 << 20  # Up to this much does not count as growth.
_MIN_SCAN_INTERVAL = 1.0
_RUN_TIME_PER_SCAN_TIME = 500
_RUN_TIME_PER_URGENT_SCAN_TIME = 4
_MAX_EXCESS_FRACTION = 0.1  # Beyond this much over the limit, new data is discarded.
_LARGE_FILE_BYTES = 1 << 20  # No smaller file is truncated.
_MAX_TIMESTAMP_LAG_NS = 20_000_000
_RECENT_WRITE_NS = 1_000_000_000
_MIN_FREE_BYTES = 1 << 20
_MIN_CHECK_INTERVAL, _MAX_CHECK_INTERVAL = 0.1, 2.0
_MAX_WRITTEN_BYTES_PER_SECOND = 1 << 30


def get_check_interval(headroom_bytes: int) -> float:
    """Return the seconds until the next check. Hundreds of waiting guests must wake up rarely."""
    interval = headroom_bytes / _MAX_WRITTEN_BYTES_PER_SECOND
    return min(max(interval, _MIN_CHECK_INTERVAL), _MAX_CHECK_INTERVAL)


type _OpenFiles = list[tuple[str, os.stat_result]]


def _get_used_bytes(file_stat: os.stat_result) -> int:
    return max(file_stat.st_blocks * _BLOCK_BYTES, _INODE_BYTES)


def _list_open_files(usage: ContainerUsage) -> _OpenFiles:
    """Return each pid with each regular file on disk that it has open."""
    memory_device = linux.get_memfd_device()
    return [
        (pid, file_stat)
        for pid, file_stat in usage.iter_open_files()
        if stat.S_ISREG(file_stat.st_mode)
        and file_stat.st_blocks
        and file_stat.st_dev != memory_device
    ]


class DiskLimit:
    """Kills the programs that write beyond a limit.

    Attributes:
        measured_bytes: The usage at the latest measurement.
        max_used_bytes: An upper bound on the usage at the latest `check`.
        start_ns: The earliest ctime of a written file.
    """

    def __init__(
        self,
        root: RootFds,
        changes: ContainerChanges,
        usage: ContainerUsage,
        limit_bytes: int,
        earlier_usage: DiskUsage | None,
        is_host_disk: bool,
    ) -> None:
        self._root, self._changes, self._usage = root, changes, usage
        self._shared_limit_bytes, self._is_host_disk = limit_bytes, is_host_disk
        self._peers: list[DiskLimit] = []
        self._writers = [usage]  # The containers that can write these files.
        used_bytes, self.start_ns = earlier_usage or (0, time.time_ns() - _MAX_TIMESTAMP_LAG_NS)
        self.measured_bytes, self.max_used_bytes = 0, used_bytes
        self._large_files: dict[str, os.stat_result] = {}  # By path, at the latest measurement.
        self._initial_bytes = min(max(used_bytes, _NEW_CONTAINER_BYTES), limit_bytes)
        self._scan_seconds = self._run_seconds = 0.0  # The latter is since the latest measurement.
        self._excess_count = 0  # The consecutive measurements with growth beyond the limit.
        self._has_filled_host = self._is_checking = False
        self._is_large = False  # The result of `is_usage_above` since the latest measurement.
        self.resume_counting()

    def share_limit(self, other: DiskLimit) -> None:
        """Count the files of `other`, which is new, toward the same limit as these."""
        for limit in (self, *self._peers):
            limit._peers.append(other)
            other._peers.append(limit)

    def add_writer(self, usage: ContainerUsage) -> None:
        """Enforce the limit on another container too, which has mounted some of these files."""
        if usage not in self._writers:
            self._writers.append(usage)

    @property
    def _limit_bytes(self) -> int:
        if not self._peers:
            return self._shared_limit_bytes
        peer_bytes = sum(peer.measured_bytes for peer in self._peers)
        return max(self._shared_limit_bytes - peer_bytes, _NEW_CONTAINER_BYTES)

    def resume_counting(self) -> None:
        """Ignore the time and the growth since the latest `check`: no program has run since."""
        self._disk, self._check_time = os.fstatvfs(self._root.directory_fd), time.monotonic()

    def _is_filesystem_full(self) -> bool:
        disk = self._disk
        is_out_of_inodes = disk.f_files > 0 and not disk.f_favail  # Btrfs has no inode count.
        # On a disk, writes fail a little before the last block is taken.
        min_free_bytes = _MIN_FREE_BYTES if self._is_host_disk else 1
        return disk.f_bavail * disk.f_frsize < min_free_bytes or is_out_of_inodes

    def is_full(self) -> bool:
        if self._is_host_disk:
            return self.measured_bytes >= self._limit_bytes
        return self._is_filesystem_full()

    def get_headroom_bytes(self) -> int | None:
        """Return a lower bound on what may still be written, or None if the kernel limits it."""
        if not self._is_host_disk:
            return None
        host_bytes = disk_reserve.get_spare_bytes(self._disk)
        return min(self._limit_bytes - self.max_used_bytes, host_bytes)

    def update_measurement(self) -> None:
        """Measure the files now, and enforce the limit."""
        self._run_seconds = math.inf
        self.check(is_command_running=False)

    def measure_used_bytes(self) -> int:
        """Return the current usage, without enforcing the limit."""
        if self._is_host_disk:
            return self._measure_files()
        self.check(is_command_running=False)
        return self.measured_bytes

    def is_usage_above(self, byte_count: int) -> bool:
        """Return whether the files use more than `byte_count`, measuring only as far as needed."""
        if self.measured_bytes <= byte_count < self.max_used_bytes and not self._is_large:
            sizes = (_get_used_bytes(file) for _, file in self._iter_written_files())
            self._is_large = any(total > byte_count for total in accumulate(sizes))
        return self._is_large or self.measured_bytes > byte_count

    def raise_if_host_is_full(self) -> None:
        """Raise if programs were killed for the host's sake, which is not the agent's failure."""
        if self._has_filled_host:
            raise OSError(
                errno.ENOSPC,
                "the host's disk is nearly full, so the container was stopped. Free some space, "
                "or set AGENTENV_VOLUMES to a directory on a larger disk",
            )

    def check(self, is_command_running: bool) -> None:
        """Measure the files if that is due, and enforce the limit. A signal handler may call it."""
        if not self._is_checking:
            self._is_checking = True
            try:
                self._check_usage(is_command_running)
            finally:
                self._is_checking = False

    def _check_usage(self, is_command_running: bool) -> None:
        previous, previous_time = self._disk, self._check_time
        self.resume_counting()
        disk = self._disk
        if not self._is_host_disk:  # The kernel counts and limits a quota or a tmpfs.
            self.measured_bytes = (disk.f_blocks - disk.f_bfree) * disk.f_frsize
            self.max_used_bytes = self.measured_bytes
            return
        self._run_seconds += self._check_time - previous_time
        self.max_used_bytes += max(
            (previous.f_bfree - disk.f_bfree) * disk.f_frsize,
            (previous.f_ffree - disk.f_ffree) * _INODE_BYTES,
            0,
        )
        is_host_low = disk_reserve.get_spare_bytes(disk) < 0
        may_have_grown = self.max_used_bytes > self.measured_bytes
        is_host_threatened = is_host_low and (may_have_grown or self._is_filesystem_full())
        if self.max_used_bytes >= self._limit_bytes or is_host_threatened:
            interval = _RUN_TIME_PER_URGENT_SCAN_TIME * self._scan_seconds * is_command_running
        else:
            interval = max(_RUN_TIME_PER_SCAN_TIME * self._scan_seconds, _MIN_SCAN_INTERVAL)
        if self._run_seconds >= interval:
            self._enforce_limit(is_command_running, is_host_low)
            self._scan_seconds, self._run_seconds = time.monotonic() - self._check_time, 0.0
            self.resume_counting()

    def _enforce_limit(self, is_command_running: bool, is_host_low: bool) -> None:
        previous_bytes, start_ns = self.measured_bytes or self._initial_bytes, time.time_ns()
        open_files, earlier_files = _list_open_files(self._usage), self._large_files
        deleted_files = {file.st_ino: file for _, file in open_files if not file.st_nlink}
        used_bytes = self._measure_files() + sum(map(_get_used_bytes, deleted_files.values()))
        self.measured_bytes = self.max_used_bytes = used_bytes
        has_grown = used_bytes > previous_bytes
        is_in_excess = has_grown and used_bytes > self._limit_bytes
        self._excess_count = self._excess_count + 1 if is_in_excess and is_command_running else 0
        if is_in_excess:
            for usage in self._writers:
                files = open_files if usage is self._usage else _list_open_files(usage)
                self._kill_writers(usage, files, start_ns - _RECENT_WRITE_NS)
            if used_bytes > self._limit_bytes * (1 + _MAX_EXCESS_FRACTION):
                self._truncate_new_data(earlier_files)
        elif is_host_low and (has_grown or self._is_filesystem_full()):
            self._has_filled_host = True
            for usage in self._writers:
                usage.send_signal(usage.list_running_pids(), signal.SIGKILL)

    def _kill_writers(self, usage: ContainerUsage, open_files: _OpenFiles, recent_ns: int) -> None:
        pids = {pid for pid, file in open_files if file.st_ctime_ns > recent_ns}
        # A loop of short writers is stopped only with the process that starts them.
        if self._excess_count > 2:
            pids = set(usage.list_running_pids())
        usage.send_signal(pids, signal.SIGKILL)

    def _iter_written_files(self) -> Iterator[tuple[str, os.stat_result]]:
        for path, _, _, file in self._changes.iter_changes():
            # An older file is the image's, in a directory that has been renamed.
            if file and file.st_ctime_ns >= self.start_ns:
                yield path, file

    def _measure_files(self) -> int:
        """Return the usage of the written files, and update `_large_files`."""
        sizes_by_inode, large_files = {}, {}
        try:
            for path, file in self._iter_written_files():
                sizes_by_inode[file.st_ino] = size = _get_used_bytes(file)
                if size >= _LARGE_FILE_BYTES:
                    large_files[path] = file
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:  # Any amount could be hidden at that depth.
                return max(self.max_used_bytes, self._limit_bytes + 1)
            return self.measured_bytes  # A program has replaced a directory during the scan.
        self._large_files, self._is_large = large_files, False
        return sum(sizes_by_inode.values())

    def _truncate_new_data(self, earlier_files: dict[str, os.stat_result]) -> None:
        """Shorten the large files that have grown since `earlier_files`, the newest first.

        On a full disk those writes would have failed. No file loses data that it had before.
        """
        earlier_sizes = {file.st_ino: file.st_size for file in earlier_files.values()}
        used_bytes = self._measure_files()  # Deleted files are freed with their killed processes.
        for path, file in sorted(self._large_files.items(), key=lambda item: -item[1].st_mtime_ns):
            if (excess_bytes := used_bytes - self._limit_bytes) <= 0:
                break
            image_file = self._changes.stat_image_file(path)
            earlier_size = earlier_sizes.get(file.st_ino, image_file.size if image_file else 0)
            kept_bytes = max(earlier_size, min(_get_used_bytes(file) - excess_bytes, file.st_size))
            if stat.S_ISREG(file.st_mode) and kept_bytes <= file.st_size:
                with contextlib.suppress(OSError):
                    used_bytes -= _get_used_bytes(file) - self._truncate_file(path, kept_bytes)
        self.measured_bytes = self.max_used_bytes = max(used_bytes, self._limit_bytes)

    def _truncate_file(self, path: str, size: int) -> int:
        """Return the file's new usage."""
        *parent_names, name = path.split("/")[1:]
        with contextlib.ExitStack() as stack:
            fd = self._root.view_fd
            for component, flags in (
                *zip(parent_names, repeat(os.O_DIRECTORY)),
                (name, os.O_WRONLY),
            ):
                # A surviving program could replace any component with a symlink.
                fd = os.open(component, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=fd)
                stack.callback(os.close, fd)
            os.ftruncate(fd, size)
            return _get_used_bytes(os.fstat(fd))
