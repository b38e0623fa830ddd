"""Finds the directories of an image's layers, which the backend has made available."""

import os
from pathlib import Path

from agentenv_guest.system import layer_drive, linux
from agentenv_guest.tasks import IMAGES_DIRECTORY

# More than the containers that run at once. A mounted layer holds buffers in the VM's memory.
_MAX_MOUNTED_IMAGES = 4
_layers_by_recent_image: dict[str, list[layer_drive.LayerExtent]] = {}  # The newest is last.


def list_layer_directories(image_id: str) -> list[str]:
    """Return the image's layers, lowest first. In a microVM, this first mounts them."""
    names = _mount_layers(image_id) if os.path.exists(layer_drive.DEVICE) else _read_names(image_id)
    return [f"{IMAGES_DIRECTORY}/{name}" for name in names]


def _read_names(image_id: str) -> list[str]:
    try:
        return Path(f"{IMAGES_DIRECTORY}/{image_id}.layers").read_text().split()
    except FileNotFoundError:  # A flattened image, as release 0.1.0 stored them.
        return [image_id]


def _mount_layers(image_id: str) -> list[str]:
    """Mount the image's layers from the layer drive, and return the names of their directories."""
    with layer_drive.open_drive(layer_drive.DEVICE) as drive_fd:
        layers = _layers_by_recent_image.pop(image_id, None)
        layers = _layers_by_recent_image[image_id] = layers or layer_drive.find_layers(
            drive_fd, image_id
        )
        for layer in layers:
            if not os.path.ismount(directory := f"{IMAGES_DIRECTORY}/{layer.layer_id}"):
                os.makedirs(directory, exist_ok=True)
                layer_drive.mount_layer(drive_fd, layer, directory)
    if len(_layers_by_recent_image) > _MAX_MOUNTED_IMAGES:
        _unmount_oldest_image()
    return [layer.layer_id for layer in layers]


def _unmount_oldest_image() -> None:
    """Detach the layers that no newer image has. An overlay that uses one keeps working."""
    oldest_layers = _layers_by_recent_image.pop(next(iter(_layers_by_recent_image)))
    for layer in set(oldest_layers).difference(*_layers_by_recent_image.values()):
        if os.path.ismount(directory := f"{IMAGES_DIRECTORY}/{layer.layer_id}"):
            linux.unmount(directory)
