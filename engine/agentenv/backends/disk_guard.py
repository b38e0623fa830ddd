"""Keeps microVMs that are each within their own `disk_mb` from together filling a host disk."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import anyio

from agentenv.errors import BackendError
from agentenv_guest.system.disk_reserve import get_spare_bytes

_MIN_GROWTH_BYTES = 16 << 20  # Ordinary steps write less, and must not get a guest killed.
MAX_CONCURRENT_SNAPSHOTS = 4
_VOLUMES_SETTING = "AGENTENV_VOLUMES"
_FIX = "free some space, or set {} to a directory on a larger disk"


def check_free_space(
    directory: Path, needed_bytes: int, setting_name: str = _VOLUMES_SETTING
) -> None:
    """Raise BackendError unless guests may write `needed_bytes` more in `directory`.

    `setting_name` is the environment variable that selects the directory.
    """
    if needed_bytes > get_spare_bytes(os.statvfs(directory)):
        raise BackendError(
            f"the disk of {directory} has no room for {-(-needed_bytes >> 20)} MiB more: "
            + _FIX.format(setting_name)
        )


@dataclass
class GuardedFile:
    """The state of a file that a guest writes."""

    kill_guest: Callable[[str], None]  # Takes the reason.
    shortage_start_bytes: int | None = None  # Its size when the disk became nearly full.


class DiskGuard:
    """Kills the guests that keep writing to a disk that is nearly full."""

    def __init__(self) -> None:
        self.files: dict[Path, GuardedFile] = {}  # All of them are in one directory.
        self.snapshot_semaphore = anyio.Semaphore(MAX_CONCURRENT_SNAPSHOTS)

    def enforce_reserve(self) -> None:
        """Kill the largest guest that has grown since the shortage began. Thread-safe."""
        if not (files := self.files.copy()):
            return
        directory = next(iter(files)).parent
        has_shortage = get_spare_bytes(os.statvfs(directory)) < 0
        grown_sizes = {}
        for path, file in files.items():
            if not has_shortage:
                file.shortage_start_bytes = None
                continue
            with contextlib.suppress(FileNotFoundError):  # Its guest has just stopped.
                size = path.stat().st_blocks * 512
                if file.shortage_start_bytes is None:
                    file.shortage_start_bytes = size
                elif size - file.shortage_start_bytes > _MIN_GROWTH_BYTES:
                    grown_sizes[path] = size
        if grown_sizes:
            largest_path = max(grown_sizes, key=grown_sizes.__getitem__)
            fix = _FIX.format(_VOLUMES_SETTING)
            files[largest_path].kill_guest(f"was filling the host's disk at {directory}: {fix}")
