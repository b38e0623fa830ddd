"""The current user's content-addressed store of container images, which share their layers.

See `store_layout` for its directories, and `eviction` for its size limit.
"""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, unquote

from agentenv.errors import ImageError
from agentenv.images import layers, store_layout
from agentenv.images.layers import StoredLayer
from agentenv.images.store_layout import ensure_directory
from agentenv.images.store_layout import get_trees_directory as get_trees_directory
from agentenv.images.store_layout import open_workspace as open_workspace
from agentenv.utils import settings
from agentenv.utils.atomic_write import write_atomically
from agentenv.utils.text import escape_controls, format_suggestion

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
_ID_PATTERN = re.compile(r"[0-9a-f]{24}")
_NAME_PATTERN = re.compile(r"\w[\w./:@+-]{0,159}", re.ASCII)
_GENERATED_NAME_PREFIXES = ("built/", "imported/")
_STORED_CONFIG_KEYS = ("Env", "WorkingDir", "User", "Entrypoint", "Cmd", "Healthcheck")
_HEALTH_CHECK_NAME = "health-check.json"
_LOCK_NAME = "version"  # Its mtime is the image's last use.
_MAX_LOCKED_LAYERS = 128  # Each lock takes a file descriptor.


def normalize_name(name: str) -> str:
    """Qualify `name` as Docker does, so that `debian` becomes `docker.io/library/debian:latest`."""
    if not _NAME_PATTERN.fullmatch(name):
        raise ImageError(
            f"{name!r:.200} is not a valid image name: expected one such as `tools` or `debian:12`"
        )
    registry, _, repository = name.partition("/")
    if not (repository and (registry == "localhost" or "." in registry or ":" in registry)):
        name = f"docker.io/{name}"
    name = re.sub(r"^docker\.io/(?!.*/)", "docker.io/library/", name)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


@dataclass(frozen=True)
class StoredImage:
    """A reference to an image in the store."""

    id: str

    @property
    def directory(self) -> Path:
        if not (directory := ensure_directory("by-id") / self.id).is_dir():
            raise self._create_removed_error()
        return directory

    def _create_removed_error(self) -> ImageError:
        return ImageError(
            f"image {self.id} is not in the store {settings.get_images_directory()}: it was "
            "removed, or evicted while no run and no save at its original path used it. Import "
            "or pull it again"
        )

    def _find_flattened_tar(self) -> Path | None:
        """Return the tar file of an image that release 0.1.0 stored in the `dir:` format."""
        if not (manifest_path := self.directory / "manifest.json").exists():
            return None
        [descriptor] = json.loads(manifest_path.read_bytes())["layers"]
        return manifest_path.with_name(descriptor["digest"].removeprefix("sha256:"))

    def read_oci_config(self) -> dict[str, Any]:
        for path in self.directory.glob(f"{self.id}*"):  # The file's name is its digest.
            oci_config: dict[str, Any] = json.loads(path.read_bytes())
            return oci_config
        raise self._create_removed_error()

    @property
    def config(self) -> dict[str, Any]:
        config = dict(self.read_oci_config()["config"])
        with contextlib.suppress(FileNotFoundError):
            config["Healthcheck"] = json.loads((self.directory / _HEALTH_CHECK_NAME).read_bytes())
        if "WorkingDir" in config:  # Some builders leave a trailing slash.
            config["WorkingDir"] = os.path.normpath(config["WorkingDir"])
        return config

    def attach_health_check(self, health_check: dict[str, Any]) -> None:
        """Add a HEALTHCHECK to `config`, without changing the image's id."""
        with write_atomically(self.directory / _HEALTH_CHECK_NAME) as file:
            file.write(json.dumps(health_check).encode())

    @property
    def diff_ids(self) -> list[str]:
        return list(self.read_oci_config()["rootfs"]["diff_ids"])

    def list_layers(self) -> list[StoredLayer]:
        """Return the image's layers, lowest first."""
        diff_ids = self.diff_ids
        if tar_path := self._find_flattened_tar():
            with contextlib.ExitStack() as locks:
                layers.add_layers(diff_ids, lambda _, path: path.hardlink_to(tar_path), locks)
        return layers.get_layers(diff_ids)

    def list_referenced_layers(self) -> set[StoredLayer]:
        """Return the layers that the image keeps: its own, and those of its build's stages."""
        layer_ids = []
        with contextlib.suppress(FileNotFoundError):
            layer_ids = (self.directory / "stage-layers").read_text().split()
        return {*layers.get_layers(self.diff_ids), *map(StoredLayer, layer_ids)}

    def get_layer_sizes(
        self, get_size: Callable[[StoredLayer], int] = StoredLayer.get_size
    ) -> dict[StoredLayer, int]:
        """Return the size in bytes of each of `list_referenced_layers`."""
        if tar_path := self._find_flattened_tar():
            return dict.fromkeys(self.list_referenced_layers(), tar_path.stat().st_size)
        return {layer: get_size(layer) for layer in self.list_referenced_layers()}

    def list_names(self) -> list[str]:
        return get_names_by_id().get(self.id, [])

    def add_name(self, name: str, is_generated: bool = False) -> None:
        """Name the image. Unless the name `is_generated`, the image is then never evicted."""
        if not is_generated:
            self.keep()
        with write_atomically(_get_name_path(name), 0o600) as file:
            file.write(self.id.encode())

    def keep(self) -> None:
        """Exempt the image from eviction."""
        with self.acquire_lock():
            (self.directory / "kept").touch()

    def is_kept(self) -> bool:
        # Release 0.1.0 did not record which saves use its images.
        return (self.directory / "kept").exists() or self._find_flattened_tar() is not None

    def get_last_use_time(self) -> float:
        return (self.directory / _LOCK_NAME).stat().st_mtime

    def acquire_lock(self, flock_operation: int = fcntl.LOCK_SH) -> IO[bytes]:
        """Return a locked file. The image and its layers stay in the store while it is open."""
        try:
            file = store_layout.lock_file(self.directory / _LOCK_NAME, flock_operation)
        except BlockingIOError:
            raise ImageError(f"image {self.id} is in use by a run") from None
        except FileNotFoundError:
            raise self._create_removed_error() from None
        if flock_operation == fcntl.LOCK_SH:
            os.utime(file.fileno())
        return file

    def unpack_tree(self) -> None:
        """Unpack the image's layers into `get_trees_directory()`, and list them in `ID.layers`.

        The directory `ID` is used instead if release 0.1.0 unpacked the image, or if the store's
        file system cannot represent its layers. It has the flattened image.
        """
        directory = get_trees_directory()
        list_path = directory / f"{self.id}.layers"
        if list_path.exists() or (directory / self.id).exists():
            return
        with self.acquire_lock():
            image_layers = self.list_layers()
            if not store_layout.supports_whiteouts() and any(
                layer.has_whiteouts() for layer in image_layers
            ):
                layers.create_tree(directory / self.id, layers.read_merged_members(image_layers))
                return
            tree_names = [layer.unpack_tree().name for layer in image_layers]
            with write_atomically(list_path) as file:
                os.fchmod(file.fileno(), 0o644)  # Guests read it, whatever the umask.
                file.write("".join(f"{name}\n" for name in tree_names).encode())

    @contextlib.contextmanager
    def lock_exclusively(self) -> Iterator[None]:
        """Keep others from using or adding the image. Raise ImageError if it is in use."""
        mutex = store_layout.hold_mutex(f"image {self.id}")
        with mutex, self.acquire_lock(fcntl.LOCK_EX | fcntl.LOCK_NB):
            yield

    def delete(self) -> None:
        """Delete the image and its names, but no layer. Call this inside `lock_exclusively`."""
        with open_workspace() as workspace:
            for name in self.list_names():
                _get_name_path(name).unlink(missing_ok=True)
            for list_path in ensure_directory("trees").glob(f"*/{self.id}.layers"):
                list_path.unlink()
            self.directory.rename(workspace / "image")
            store_layout.remove_trees(self.id)
        (settings.get_cache_directory() / "images-disk" / self.id).unlink(missing_ok=True)


def _get_name_path(name: str) -> Path:
    return ensure_directory("names") / quote(normalize_name(name), safe=":@")


def add_layered_image(
    diff_ids: Sequence[str],
    config: dict[str, Any],
    write_tar: Callable[[int, Path], object],
    is_upper: bool = False,
) -> StoredImage:
    """Add an image with the runtime `config`. See `layers.add_layers` for the other arguments."""
    if not diff_ids:
        raise ImageError("the image has no layers, so it contains no files")
    # Saves hold the digest of these bytes, so their format must not change.
    config_blob = json.dumps(
        {
            "architecture": ARCHITECTURE,
            "os": "linux",
            "config": {key: config[key] for key in _STORED_CONFIG_KEYS if config.get(key)},
            "rootfs": {"type": "layers", "diff_ids": list(diff_ids)},
        }
    ).encode()
    config_digest = hashlib.sha256(config_blob).hexdigest()
    image = StoredImage(config_digest[: store_layout.ID_LENGTH])
    with contextlib.ExitStack() as locks:
        layers.add_layers(diff_ids, write_tar, locks, is_upper)
        with store_layout.hold_mutex(f"image {image.id}"), open_workspace() as workspace:
            if (destination := ensure_directory("by-id") / image.id).exists():
                os.utime(destination / _LOCK_NAME)
            else:
                (directory := workspace / "image").mkdir()
                (directory / config_digest).write_bytes(config_blob)
                (directory / _LOCK_NAME).touch()
                store_layout.publish_directory(directory, destination)
    return image


def add_image(layer_path: Path, config: dict[str, Any]) -> StoredImage:
    """Move `layer_path`, an uncompressed tar file in a workspace, into the store as an image."""
    with layer_path.open("rb") as file:
        diff_id = "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()
    return add_layered_image([diff_id], config, lambda _, path: layer_path.rename(path))


def is_image_id(name: str) -> bool:
    return _ID_PATTERN.fullmatch(name) is not None


def find_image(name: str) -> StoredImage | None:
    """Return the image that has this name or id, if the store has one."""
    with contextlib.suppress(FileNotFoundError):
        image_id = name if is_image_id(name) else _get_name_path(name).read_text()
        return StoredImage(image_id) if (ensure_directory("by-id") / image_id).is_dir() else None
    return None


def get_names_by_id() -> dict[str, list[str]]:
    """Return the sorted names of each image, in the short form that Docker displays."""
    names_by_id: dict[str, list[str]] = {}
    for name_path in ensure_directory("names").glob("[!.]*"):
        with contextlib.suppress(FileNotFoundError):  # Another process removed the name.
            name = re.sub(r"^docker\.io/(library/)?", "", unquote(name_path.name))
            names_by_id.setdefault(name_path.read_text(), []).append(name)
    return {image_id: sorted(names) for image_id, names in names_by_id.items()}


def list_images() -> list[StoredImage]:
    """Return every image, newest first."""
    creation_times = {}
    for path in ensure_directory("by-id").iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process removed the image.
            creation_times[StoredImage(path.name)] = path.stat().st_mtime
    return sorted(creation_times, key=creation_times.__getitem__, reverse=True)


def read_from_images[T](read: Callable[[StoredImage], T]) -> dict[StoredImage, T]:
    """Call `read` on every image, newest first, except for those that are removed meanwhile."""
    results = {}
    for image in list_images():
        try:
            results[image] = read(image)
        except ImageError, FileNotFoundError:
            if find_image(image.id):
                raise
    return results


def _list_unreferenced_layers() -> set[StoredLayer]:
    stored_layers = layers.list_stored_layers()
    return stored_layers.difference(*read_from_images(StoredImage.list_referenced_layers).values())


def remove_unreferenced_layers() -> None:
    """Delete the layers that no image has, and that no pull or build is about to use."""
    for batch in itertools.batched(_list_unreferenced_layers(), _MAX_LOCKED_LAYERS, strict=False):
        with contextlib.ExitStack() as locks:
            locked_layers = set()
            for layer in batch:
                with contextlib.suppress(BlockingIOError, FileNotFoundError):
                    locks.enter_context(layer.acquire_lock(fcntl.LOCK_EX | fcntl.LOCK_NB))
                    locked_layers.add(layer)
            # An image may have been added before the locks were acquired.
            for layer in locked_layers & _list_unreferenced_layers():
                layer.remove()


def remove_image(name: str) -> StoredImage | None:
    """Remove `name`. If it is an id or an image's last name, also delete and return the image."""
    if (image := find_image(name)) is None:
        known_names = [known for names in get_names_by_id().values() for known in names]
        hint = format_suggestion(name, known_names)
        raise ImageError(escape_controls(f"there is no image {name!r}.{hint}"))
    if name != image.id and len(image.list_names()) > 1:
        _get_name_path(name).unlink()
        if all(other.startswith(_GENERATED_NAME_PREFIXES) for other in image.list_names()):
            (image.directory / "kept").unlink(missing_ok=True)
        return None
    with image.lock_exclusively():
        image.delete()
    remove_unreferenced_layers()
    return image


def pin_for_save(save_path: str | Path, image_ids: Iterable[str]) -> None:
    """Exempt the images from eviction while a file exists at `save_path`."""
    if not (sorted_ids := sorted(set(image_ids))):
        return
    save_path = os.path.realpath(save_path)
    pin_path = ensure_directory("saves") / hashlib.sha256(os.fsencode(save_path)).hexdigest()
    with write_atomically(pin_path, durable=True) as file:
        file.write(json.dumps({"path": save_path, "image_ids": sorted_ids}).encode())


def list_pinned_ids() -> set[str]:
    """Return the ids of the images that existing saves use."""
    # A pin outlives its save, which may be on a file system that is not mounted now.
    pins = (json.loads(path.read_bytes()) for path in ensure_directory("saves").glob("[!.]*"))
    return {
        image_id for pin in pins if os.path.exists(pin["path"]) for image_id in pin["image_ids"]
    }
