"""Digests a container's upper layer, so that a replay can be shown to write the same files."""

import math
import os
import stat
import time

from xxhash import xxh3_64

from agentenv_guest.system.overlay_archive import (
    CheckpointError,
    is_opaque_directory,
    open_file,
    read_data_chunks,
    walk_tree,
)
from agentenv_guest.tasks.container.changes import ContainerChanges

# File timestamps are coarse, so a file that changed this recently can change again with the same
# ctime.
_TIMESTAMP_RESOLUTION_NS = 20_000_000
# This much is always digested: 200 files, or 4 MiB of new data. A file counts as _ENTRY_BYTES.
_FREE_BYTES = 4 << 20
_ENTRY_BYTES = _FREE_BYTES // 200
# Where a replay is the only way to recover, digests may take _BURST_SECONDS at once, and then
# _MAX_TIME_FRACTION of the elapsed time.
_BURST_SECONDS = 1.0
_MAX_TIME_FRACTION = 0.02


class FilesystemDigest:
    """A digest of an upper layer's names, modes, owners and contents, but not its timestamps.

    A file is read again only if it has changed. Saves contain digests, so they cannot change.
    """

    def __init__(
        self, layer_fd: int, image_fd: int, first_id: int, layered_changes: ContainerChanges | None
    ) -> None:
        """With frozen layers, `layered_changes` gives what one upper layer would contain."""
        self._layered_changes = layered_changes
        self._layer_fd = layer_fd
        self._image_fd = image_fd
        self._first_id = first_id
        self._entry_digests: dict[tuple[str, int, int], int] = {}
        self._budget_recovery_time = 0.0  # when the whole burst is available again
        self._last_cost_seconds = 0.0  # 0 unless the latest attempt exceeded _FREE_BYTES.
        self._free_bytes, self._deadline = 0, 0.0

    def _is_in_image(self, path: str) -> bool:
        return os.access(f".{path}", os.F_OK, dir_fd=self._image_fd, follow_symlinks=False)

    def _spend_budget(self, byte_count: int) -> None:
        self._free_bytes -= byte_count
        if self._free_bytes < 0 and time.monotonic() > self._deadline:
            raise TimeoutError

    def _compute_entry_digest(
        self, path: str, name: str, directory_fd: int, file_stat: os.stat_result
    ) -> int:
        mode, first_id = file_stat.st_mode, self._first_id
        owner = max(file_stat.st_uid - first_id, 0), max(file_stat.st_gid - first_id, 0)
        digest = xxh3_64(b"%b\0%d %d %d " % (os.fsencode(path.rstrip("/")), mode, *owner))
        if stat.S_ISDIR(mode):
            if is_opaque_directory(directory_fd) and self._is_in_image(path):
                digest.update(b"replaced")
        elif stat.S_ISLNK(mode):
            digest.update(os.readlink(os.fsencode(name), dir_fd=directory_fd))
        elif stat.S_ISREG(mode):
            digest.update(b"%d" % file_stat.st_size)
            with open_file(name, directory_fd) as file:
                for offset, data in read_data_chunks(file, file_stat.st_size):
                    self._spend_budget(len(data))
                    digest.update(b" %d " % offset)
                    digest.update(data)
        return digest.intdigest()

    def _sum_entry_digests(self) -> int:
        total = 0
        previous_digests, self._entry_digests = self._entry_digests, {}
        stable_before_ns = time.time_ns() - _TIMESTAMP_RESOLUTION_NS
        changes = self._layered_changes
        entries = changes.iter_changes() if changes else walk_tree(self._layer_fd, "")
        for path, name, directory_fd, file_stat in entries:
            self._spend_budget(_ENTRY_BYTES)
            if file_stat is None or stat.S_ISCHR(file_stat.st_mode):  # a deletion, or its whiteout
                total += xxh3_64(os.fsencode(path)).intdigest()
                continue
            key = path, file_stat.st_ino, file_stat.st_ctime_ns
            entry_digest = previous_digests.get(key) or self._compute_entry_digest(
                path, name, directory_fd, file_stat
            )
            total += entry_digest
            if file_stat.st_ctime_ns < stable_before_ns:
                self._entry_digests[key] = entry_digest
        return total % 2**64

    def compute_digest(self, max_seconds: float = math.inf, may_burst: bool = False) -> int:
        """Return the digest, or a random value, which matches no other, if it is unavailable.

        It is unavailable if files change while they are read, or if a large layer would take more
        than `max_seconds`. With `may_burst`, it may take longer as long as the mean cost is small.
        """
        start_time = time.monotonic()
        burst_start_time = self._budget_recovery_time - _BURST_SECONDS / _MAX_TIME_FRACTION
        if may_burst and start_time > burst_start_time:
            max_seconds += _BURST_SECONDS
        if max_seconds < self._last_cost_seconds:
            return int.from_bytes(os.urandom(8))
        self._free_bytes, self._deadline = _FREE_BYTES, start_time + max_seconds
        try:
            return self._sum_entry_digests()
        except OSError, CheckpointError, RecursionError:
            return int.from_bytes(os.urandom(8))
        finally:
            cost_seconds = time.monotonic() - start_time if self._free_bytes < 0 else 0.0
            self._last_cost_seconds = cost_seconds
            recovery_time = max(self._budget_recovery_time, start_time)
            self._budget_recovery_time = recovery_time + cost_seconds / _MAX_TIME_FRACTION
