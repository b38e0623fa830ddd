"""Writes the drive from which a backend's microVMs mount image layers.

Firecracker has too few devices for a drive per layer, and cannot add one to a running VM. All VMs
therefore share one sparse file, which holds only the layers that their own run has needed.
"""

import shutil
import threading
from pathlib import Path

from agentenv.backends import disk_guard
from agentenv.errors import BackendError
from agentenv.images import disks
from agentenv.images.store import StoredImage
from agentenv_guest.system.layer_drive import INDEX_BYTES, LayerExtent, format_index_line

_DRIVE_BYTES = 8 << 40  # A file on ext4 must be smaller than 16 TiB.
_COPY_BUFFER_BYTES = 1 << 20


class LayerDrive:
    """A new drive at `path`. Its format is described in `agentenv_guest.system.layer_drive`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._image_ids: set[str] = set()
        self._extents: dict[str, LayerExtent] = {}
        self._index_end, self._layers_end = 0, INDEX_BYTES
        with path.open("xb") as drive:
            drive.truncate(_DRIVE_BYTES)
        path.chmod(0o644)  # A jailed VMM reads it as another user.

    def add_image(self, image_id: str) -> None:
        """Make a locked image of the store available to all VMs. Thread-safe and idempotent."""
        if image_id in self._image_ids:
            return
        layers = StoredImage(image_id).list_layers()
        layer_disks = {layer.id: disks.get_layer_disk(layer) for layer in layers}
        with self._lock:
            if image_id in self._image_ids:
                return
            try:
                extents = [self._append_layer(*item) for item in layer_disks.items()]
                self._append_index_line(format_index_line(image_id, extents))
            except OSError as error:
                raise BackendError(f"cannot add image {image_id} to {self.path}: {error}") from None
            self._image_ids.add(image_id)

    def _append_layer(self, layer_id: str, disk_path: Path) -> LayerExtent:
        if layer_id not in self._extents:
            disk_guard.check_free_space(self.path.parent, disk_path.stat().st_size)
            with disk_path.open("rb") as disk, self.path.open("r+b") as drive:
                drive.seek(self._layers_end)
                shutil.copyfileobj(disk, drive, _COPY_BUFFER_BYTES)
                size = disk.tell()  # mksquashfs pads it to 4 KiB, so each layer is aligned.
            self._extents[layer_id] = LayerExtent(layer_id, self._layers_end, size)
            self._layers_end += size
        return self._extents[layer_id]

    def _append_index_line(self, line: bytes) -> None:
        with self.path.open("r+b") as drive:
            drive.seek(self._index_end)
            drive.write(line)
        self._index_end += len(line)
