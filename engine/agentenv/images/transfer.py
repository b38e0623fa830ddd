"""Copies an image to another store, such as a cluster node's, without the layers that it has."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path

from agentenv.errors import ImageError
from agentenv.images import eviction, layers, store
from agentenv.images.layers import StoredLayer
from agentenv.images.store import StoredImage


def list_missing_layers(layer_ids: Iterable[str]) -> list[str]:
    return [layer_id for layer_id in layer_ids if not StoredLayer(layer_id).directory.exists()]


def export_image(image: StoredImage, layer_ids: Collection[str], directory: Path) -> None:
    """Write the image's config, and those of its layers that are in `layer_ids`, to `directory`."""
    with image.acquire_lock():
        (directory / "config.json").write_text(json.dumps(image.read_oci_config()))
        for layer in image.list_layers():
            if layer.id in layer_ids:
                with (directory / layer.id).open("wb") as file:
                    layer.write_tar(file)


def import_image(directory: Path) -> StoredImage:
    """Move the output of `export_image` into this store.

    The regenerated tar files do not have their original digests, so the sender must be trusted.
    """
    oci_config = json.loads((directory / "config.json").read_bytes())
    diff_ids = oci_config["rootfs"]["diff_ids"]

    def move_tar(position: int, path: Path) -> None:
        if not (source := directory / layers.get_layers(diff_ids)[position].id).exists():
            raise ImageError(f"layer {source.name} was evicted while its image was transferred")
        source.move(path)

    image = store.add_layered_image(diff_ids, oci_config["config"], move_tar)
    eviction.enforce_size_limit()
    return image
