"""Receives the files that guests write (artifacts), and checks their paths and total size."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

from agentenv.backends.artifact_store import ArtifactDirectory, ArtifactStore
from agentenv.utils.guest_paths import is_contained_path
from agentenv_guest.system.changed_files import MAX_DEPTH

__all__ = ["ArtifactDirectory", "ArtifactWriter"]
logger = logging.getLogger("agentenv")
_BLOCK_BYTES = 4096


def _check_path(path: PurePosixPath) -> str | None:
    """Return the reason to reject a path that a guest sent, or None if it is valid."""
    if not (path.parts and is_contained_path(str(path))):
        return "sent a path that leads out of its directory"
    return f"nested files more than {MAX_DEPTH} deep" if len(path.parts) > MAX_DEPTH else None


class ArtifactWriter:
    """Passes the files of the successive guests called `name` to their `store`.

    Each of those guests may write `max_bytes` in total.
    """

    def __init__(self, root: ArtifactDirectory, name: str, max_bytes: int) -> None:
        self.store = ArtifactStore(root, name)
        self._root = root
        self._name = name
        self._max_bytes = max_bytes
        self.reset_quota()

    def reset_quota(self) -> None:
        self._remaining_bytes = self._max_bytes
        self._charged_bytes: dict[PurePosixPath, int] = {}

    def _charge_quota(self, path: PurePosixPath, size: int) -> str | None:
        """Deduct a file and its new parents from the quota, or return the reason to reject it.

        Without this, sparse files, hard links and directories could fill the host's disk.
        """
        charged = self._charged_bytes
        charges = {parent: _BLOCK_BYTES for parent in path.parents[:-1] if parent not in charged}
        charges[path] = max(size, _BLOCK_BYTES)
        added_bytes = sum(charge - charged.get(entry, 0) for entry, charge in charges.items())
        if added_bytes > self._remaining_bytes:
            return "has written more than disk_mb"
        self._remaining_bytes -= added_bytes
        self._charged_bytes |= charges
        return None

    @contextlib.contextmanager
    def receive(self, path: str, size: int) -> Iterator[IO[bytes] | None]:
        """Yield the file to write `size` bytes to, or None if `path` or `size` is rejected.

        The file is stored when the block exits, unless it raises.
        """
        relative_path = PurePosixPath(path)
        if reason := _check_path(relative_path) or self._charge_quota(relative_path, size):
            logger.warning("%s %s; not copied: %.200r", self._name, reason, path)
            yield None
            return
        temporary_path = self._root.ensure_files_directory() / f".{os.urandom(8).hex()}"
        try:
            with temporary_path.open("xb") as output_file:
                yield output_file
            with self._log_os_error():
                self.store.add_file(relative_path, temporary_path)
        finally:
            temporary_path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _log_os_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # For example, the guest replaced a directory with a file.
            logger.warning("%s: a file was not copied: %s", self._name, error)
