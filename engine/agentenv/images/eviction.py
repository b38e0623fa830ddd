"""Limits the size of the image store, by evicting the least recently used images.

An image is never evicted if a user imported or named it, or if a run or an existing save uses it.
"""

import collections
import contextlib
import functools
import logging
import math
import shutil
import time
from typing import NamedTuple

from agentenv.errors import ImageError
from agentenv.images import layers, store, store_layout
from agentenv.images.store import StoredImage
from agentenv.utils import settings
from agentenv.utils.text import format_mib

logger = logging.getLogger("agentenv")
_DEFAULT_DISK_FRACTION = 0.25
# Covers the interval between `resolve_image` returning an image and its caller locking it.
_GRACE_SECONDS = 60.0


class ImageSize(NamedTuple):
    total_bytes: int
    unique_bytes: int  # Of the layers that no other image has.


class StoreUsage:
    """The sizes of the store's images, in which a shared layer counts once."""

    def __init__(self) -> None:
        get_size = functools.cache(layers.StoredLayer.get_size)
        self._layer_sizes = store.read_from_images(lambda image: image.get_layer_sizes(get_size))
        self.images = list(self._layer_sizes)
        self._reference_counts = collections.Counter(
            layer for sizes in self._layer_sizes.values() for layer in sizes
        )
        sizes = {layer: size for item in self._layer_sizes.values() for layer, size in item.items()}
        self.unreferenced_bytes = 0  # Of the layers that interrupted pulls and builds have left.
        for layer in layers.list_stored_layers() - sizes.keys():
            with contextlib.suppress(FileNotFoundError):
                self.unreferenced_bytes += get_size(layer)
        self.total_bytes = sum(sizes.values()) + self.unreferenced_bytes

    def get_image_size(self, image: StoredImage) -> ImageSize:
        sizes = self._layer_sizes[image]
        unique_sizes = (size for layer, size in sizes.items() if self._reference_counts[layer] == 1)
        return ImageSize(sum(sizes.values()), sum(unique_sizes))

    def release_image(self, image: StoredImage) -> int:
        """Drop the image's references to its layers, and return the bytes that this frees."""
        freed_bytes = self.get_image_size(image).unique_bytes
        self._reference_counts.subtract(self._layer_sizes[image].keys())
        return freed_bytes


def get_size_limit() -> int:
    """Return the size in bytes above which images are evicted."""
    if not (text := settings.get_images_limit()):
        disk_bytes = shutil.disk_usage(store_layout.ensure_directory()).total
        return int(disk_bytes * _DEFAULT_DISK_FRACTION)
    with contextlib.suppress(ValueError):
        if 0 <= (gibibytes := float(text)) < math.inf:
            return int(gibibytes * 2**30)
    raise ImageError(
        f"AGENTENV_IMAGES_MAX_GB is {text!r:.100}: expected a number of GiB, such as 200"
    )


def _try_evict(image: StoredImage, used_before: float) -> bool:
    # An ImageError means that a run has locked the image, or that it is already removed.
    with contextlib.suppress(ImageError), image.lock_exclusively():
        is_idle = image.get_last_use_time() < used_before and not image.is_kept()
        # Pins are read under the lock, because a run may have saved just before it exited.
        if is_idle and image.id not in store.list_pinned_ids():
            image.delete()
            return True
    return False


def evict_images(max_bytes: int, grace_seconds: float = 0) -> tuple[list[StoredImage], int]:
    """Evict images until the store has at most `max_bytes`, or none is evictable.

    Returns:
        The evicted images, and the number of bytes that this freed.
    """
    usage = StoreUsage()
    if usage.total_bytes <= max_bytes:
        return [], 0
    use_times = store.read_from_images(StoredImage.get_last_use_time)
    evicted_images = []
    remaining_bytes = usage.total_bytes - usage.unreferenced_bytes
    for image in sorted(usage.images, key=lambda image: use_times.get(image, 0)):
        if remaining_bytes > max_bytes and _try_evict(image, time.time() - grace_seconds):
            remaining_bytes -= usage.release_image(image)
            evicted_images.append(image)
    store.remove_unreferenced_layers()
    return evicted_images, usage.total_bytes - remaining_bytes


def enforce_size_limit() -> None:
    max_bytes = get_size_limit()
    with store_layout.hold_mutex("eviction"):
        evicted_images, freed_bytes = evict_images(max_bytes, _GRACE_SECONDS)
    if evicted_images:
        logger.info(
            "evicted %d unused images (%s), because the image store exceeded its limit of %s",
            len(evicted_images),
            format_mib(freed_bytes),
            format_mib(max_bytes),
        )
