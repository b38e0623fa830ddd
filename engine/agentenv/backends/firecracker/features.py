"""What each Firecracker version offers, and which bugs it has, from upstream's changelog.

Firecracker rejects a request that has an unknown field, so a field that Firecracker 1.12 lacks is
sent only if this module allows it.
"""

from dataclasses import dataclass

Version = tuple[int, ...]
# An x86-64 VM has a second memory slot for the memory above this.
_SINGLE_SLOT_BYTES = 3 << 30


@dataclass(frozen=True)
class Features:
    version: Version

    @property
    def dirty_tracking_fields(self) -> dict[str, bool]:
        """The fields of `PUT /snapshot/load` that enable dirty page tracking."""
        return {"track_dirty_pages" if self.version >= (1, 13) else "enable_diff_snapshots": True}

    @property
    def skip_sync_fields(self) -> dict[str, bool]:
        """The fields of `PUT /snapshot/create` that skip the fsync of its two files."""
        return {"sync_snapshot_files": False} if self.version >= (1, 17) else {}

    def has_diff_snapshots(self, memory_bytes: int) -> bool:
        """Return whether a diff snapshot of a VM with `memory_bytes` is correct.

        1.14.0 and 1.14.1 write a second memory slot's pages at the wrong offset.
        """
        return memory_bytes <= _SINGLE_SLOT_BYTES or not (1, 14, 0) <= self.version < (1, 14, 2)
