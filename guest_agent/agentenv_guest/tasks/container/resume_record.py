"""Keeps the env's state in the guest's volume, beside the files that it belongs to.

The record is valid only between requests. If the guest dies then, a new guest that gets the volume
continues from it, with no copy of the files and no replay.
"""

import os
import struct

from agentenv_guest.system import linux
from agentenv_guest.system.overlay_archive import CheckpointError
from agentenv_guest.tasks import VOLUME_DIRECTORY

_SIZE_FIELD = struct.Struct("<Q")  # The size of the state that follows, or 0 if there is none.


class ResumeRecord:
    def __init__(self, is_microvm: bool) -> None:
        self._fd = os.open(f"{VOLUME_DIRECTORY}/resume", os.O_RDWR | os.O_CREAT, 0o600)
        self._needs_sync = is_microvm  # A VM's page cache is lost with it.
        self._may_be_valid = True

    def _write_size(self, size: int) -> None:
        os.pwrite(self._fd, _SIZE_FIELD.pack(size), 0)
        if self._needs_sync:
            os.fdatasync(self._fd)
        self._may_be_valid = bool(size)

    def invalidate(self) -> None:
        """Call this before the files or the state can change."""
        if self._may_be_valid:
            self._write_size(0)

    def write_state(self, state: bytes) -> None:
        """Replace an invalidated record. It stays invalid if the disk is full."""
        if os.pwrite(self._fd, state, _SIZE_FIELD.size) == len(state):
            if self._needs_sync:
                linux.sync_filesystem(self._fd)
            self._write_size(len(state))

    def read_state(self) -> bytes:
        size = int.from_bytes(os.pread(self._fd, _SIZE_FIELD.size, 0), "little")
        if not size:
            raise CheckpointError("the guest died during a request, or had running processes")
        return os.pread(self._fd, size, _SIZE_FIELD.size)
