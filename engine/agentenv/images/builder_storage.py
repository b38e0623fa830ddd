"""A temporary containers/storage directory whose layers are the store's own trees.

buildah needs its bases and cached steps in its storage. Importing them would copy and unpack each
layer for every build. Instead, this module writes the storage's records, in the on-disk format that
containers/storage keeps compatible across versions, and links each layer to its tree.
"""

import base64
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from agentenv.images import id_mapping, layers

_MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
_CONFIG_TYPE = "application/vnd.docker.container.image.v1+json"
_LAYER_TYPE = "application/vnd.docker.image.rootfs.diff.tar"
_LAYER_BYTES = 1  # buildah requires a size, but uses it only in manifests that nothing reads.


class BuilderImage(NamedTuple):
    """An image in buildah's storage, which is a base or the result of one instruction."""

    config_text: str

    @property
    def id(self) -> str:
        return hashlib.sha256(self.config_text.encode()).hexdigest()

    @property
    def diff_ids(self) -> list[str]:
        return list(json.loads(self.config_text)["rootfs"].get("diff_ids") or ())


def _get_item_name(key: str) -> str:
    """Return the file name that containers/storage uses for an image's data item `key`."""
    return "=" + base64.b64encode(key.encode()).decode()


class BuilderStorage(ABC):
    """Writes the records that all drivers of containers/storage share."""

    driver: ClassVar[str]

    def __init__(self, root: Path) -> None:
        self.root = root
        self._layer_records: dict[str, dict[str, Any]] = {}
        self._image_records: dict[str, dict[str, Any]] = {}
        for kind in ("layers", "images"):
            (root / f"{self.driver}-{kind}").mkdir(parents=True)

    @abstractmethod
    def get_directory(self, diff_ids: list[str]) -> Path:
        """Return the directory that has the files of the top layer of `diff_ids`."""

    @abstractmethod
    def _add_files(self, diff_ids: list[str]) -> None:
        """Provide the files of an image that consists of the stored layers `diff_ids`."""

    def _add_layers(self, diff_ids: list[str]) -> str:
        """Add the stored layers `diff_ids`, and return the id of the top one."""
        self._add_files(diff_ids)
        parent_id = ""
        for diff_id, chain_id in zip(diff_ids, layers.compute_chain_ids(diff_ids), strict=True):
            self._layer_records[chain_id] = {
                "id": chain_id,
                "parent": parent_id,
                "diff-digest": diff_id,
                "diff-size": _LAYER_BYTES,
            }
            parent_id = chain_id
        return parent_id

    def _add_image(self, image: BuilderImage) -> None:
        config_digest, config_blob = f"sha256:{image.id}", image.config_text.encode()
        manifest = {
            "schemaVersion": 2,
            "mediaType": _MANIFEST_TYPE,
            "config": {
                "mediaType": _CONFIG_TYPE,
                "size": len(config_blob),
                "digest": config_digest,
            },
            "layers": [
                {"mediaType": _LAYER_TYPE, "size": _LAYER_BYTES, "digest": diff_id}
                for diff_id in image.diff_ids
            ],
        }
        items = {"manifest": json.dumps(manifest).encode(), config_digest: config_blob}
        (directory := self.root / f"{self.driver}-images" / image.id).mkdir()
        (directory / "manifest").write_bytes(items["manifest"])
        (directory / _get_item_name(config_digest)).write_bytes(config_blob)
        self._image_records[image.id] = {
            "id": image.id,
            "layer": self._add_layers(image.diff_ids),
            "metadata": "{}",
            "big-data-names": list(items),
            "big-data-sizes": {key: len(data) for key, data in items.items()},
            "big-data-digests": {
                key: f"sha256:{hashlib.sha256(data).hexdigest()}" for key, data in items.items()
            },
        }

    def add_images(self, images: Iterable[BuilderImage]) -> None:
        for image in dict.fromkeys(images):
            self._add_image(image)
        for kind, records in (("layers", self._layer_records), ("images", self._image_records)):
            (self.root / f"{self.driver}-{kind}/{kind}.json").write_text(
                json.dumps([*records.values()])
            )

    def read_images(self) -> list[BuilderImage]:
        """Return every image in the storage, after a build."""
        directory = self.root / f"{self.driver}-images"
        image_ids = [
            record["id"] for record in json.loads((directory / "images.json").read_bytes())
        ]
        paths = (directory / id_ / _get_item_name(f"sha256:{id_}") for id_ in image_ids)
        return [BuilderImage(path.read_bytes().decode()) for path in paths]


class OverlayStorage(BuilderStorage):
    """Links each layer to its tree, and so copies nothing."""

    driver = "overlay"

    def get_directory(self, diff_ids: list[str]) -> Path:
        return self.root / "overlay" / layers.compute_chain_ids(diff_ids)[-1] / "diff"

    def _add_files(self, diff_ids: list[str]) -> None:
        (self.root / "overlay/l").mkdir(parents=True, exist_ok=True)
        lower_links: list[str] = []
        for count, layer in enumerate(layers.get_layers(diff_ids), 1):
            if not (directory := self.get_directory(diff_ids[:count]).parent).exists():
                directory.mkdir()
                id_mapping.give_to_container_root(directory)  # The build's `/` gets this owner.
                (directory / "diff").symlink_to(layer.unpack_tree())
                (directory / "link").write_text(layer.id)
                (self.root / "overlay/l" / layer.id).symlink_to(f"../{directory.name}/diff")
                if lower_links:
                    (directory / "lower").write_text(":".join(reversed(lower_links)))
            lower_links.append(f"l/{layer.id}")


class CopyingStorage(BuilderStorage):
    """Copies each image whole, for a file system that an overlay cannot write to."""

    driver = "vfs"

    def get_directory(self, diff_ids: list[str]) -> Path:
        return self.root / "vfs/dir" / layers.compute_chain_ids(diff_ids)[-1]

    def _add_files(self, diff_ids: list[str]) -> None:
        (directory := self.get_directory(diff_ids)).parent.mkdir(parents=True, exist_ok=True)
        layers.create_tree(directory, layers.read_merged_members(layers.get_layers(diff_ids)))
