"""Builds the read-only disks that hold a microVM's assets."""

import hashlib
import logging
import os
import tarfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from agentenv.errors import BackendError
from agentenv.images import host_programs, store_layout
from agentenv.images.assets import GuestAssets
from agentenv.images.cache import BuildCache, compute_fingerprint
from agentenv.images.file_view import FileView
from agentenv.images.host_programs import set_owner
from agentenv.images.layers import StoredLayer
from agentenv.images.rootfs import MAX_CODE_BYTES, build_from_existing_paths, open_squashfs_writer
from agentenv.utils.exposed_directories import log_hidden_paths
from agentenv_guest.tasks import FIRST_UID, UID_COUNT

logger = logging.getLogger("agentenv")
DISK_NAMES = ("folders", "system")
_MAX_SQUASHFS_TIME = 2**32 - 1
_OVERFLOW_ID = 65534
_ACL_HEADER_PREFIX = "SCHILY.xattr.system."  # squashfs cannot store access control lists.


class AssetDisk(NamedTuple):
    path: Path
    mounts: dict[str, str]  # Maps a guest mount point to a directory on the disk.


def _write_layer_disk(layer: StoredLayer, disk_path: Path) -> None:
    """Write the layer's files, with their owners shifted by FIRST_UID."""
    with open_squashfs_writer(disk_path) as writer, layer.read_members() as members:
        for member, contents in members:
            headers = member.pax_headers.items()
            uid, gid = map(_shift_owner_id, (member.uid, member.gid))
            set_owner(uid, gid, member).pax_headers = {
                name: value for name, value in headers if not name.startswith(_ACL_HEADER_PREFIX)
            }
            member.mtime = min(max(int(member.mtime), 0), _MAX_SQUASHFS_TIME)
            # Only PAX has extended attributes, but in it mksquashfs 4.5.1 strips a link's "../".
            needs_pax = member.pax_headers and not member.linkname
            writer.format = tarfile.PAX_FORMAT if needs_pax else tarfile.GNU_FORMAT
            writer.addfile(member, contents)


def _shift_owner_id(owner_id: int) -> int:
    return FIRST_UID + (owner_id if 0 <= owner_id < UID_COUNT else _OVERFLOW_ID)


def get_layer_disk(layer: StoredLayer) -> Path:
    """Return the squashfs image of a locked layer. It is built once, and removed with the layer."""
    disk_path = layer.directory / "layer.squashfs"
    with store_layout.hold_mutex(f"disk {layer.id}"):
        if not disk_path.exists():
            with store_layout.open_workspace() as workspace:
                _write_layer_disk(layer, workspace / disk_path.name)
                with (workspace / disk_path.name).open("rb") as disk:
                    os.fsync(disk.fileno())
                (workspace / disk_path.name).rename(disk_path)
    return disk_path


def _write_mounts_disk(
    paths_by_directory: list[tuple[str, list[str]]], owner_id: int, disk_path: Path
) -> None:
    with open_squashfs_writer(disk_path) as writer:
        for index, (directory, paths) in enumerate(paths_by_directory):
            for path in paths:
                name = os.path.normpath(f"{index}/{os.path.relpath(path, directory)}")
                writer.add(path, name, False, filter=partial(set_owner, owner_id, owner_id))


def _list_visible_paths(directory: str, file_view: FileView) -> list[str]:
    entries = list(file_view.walk_mount(directory))
    log_hidden_paths(directory, [entry.path for entry, is_visible in entries if not is_visible])
    return sorted(entry.path for entry, is_visible in entries if is_visible)


def _write_system_disk(disk_path: Path) -> None:
    logger.info("building a guest disk of this host's system programs; later runs reuse it")
    with open_squashfs_writer(disk_path) as writer:
        for path in host_programs.list_program_files():
            writer.add(path, recursive=False, filter=partial(set_owner, 0, 0))


def _get_mounts_disk(assets: GuestAssets, file_view: FileView, cache: BuildCache) -> AssetDisk:
    directories = [directory for _, directory in assets.mounts]
    listings = [_list_visible_paths(directory, file_view) for directory in directories]
    owner_id = FIRST_UID if assets.profile.runs_containers else 0

    def get_disk(existing_paths: set[str]) -> Path:
        paths_by_directory = [
            (directory, [directory, *(path for path in listing if path in existing_paths)])
            for directory, listing in zip(directories, listings, strict=True)
        ]
        all_paths = [path for _, paths in paths_by_directory for path in paths]
        if sum(os.lstat(path).st_size for path in all_paths) > MAX_CODE_BYTES:
            raise BackendError(
                f"the mounted directories ({', '.join(directories)}) exceed the "
                f"{MAX_CODE_BYTES >> 30} GiB limit of a guest disk. Mount less data, or use "
                'backend="sandbox", which copies nothing.'
            )
        inputs = ascii((directories, owner_id, compute_fingerprint(all_paths)))
        key = hashlib.sha256(inputs.encode()).hexdigest()[:24]
        write_disk = partial(_write_mounts_disk, paths_by_directory, owner_id)
        return cache.get_or_build("folders-disk", key, write_disk)

    disk_path = build_from_existing_paths(set().union(*listings), get_disk)
    mounts = {mount_point: str(index) for index, (mount_point, _) in enumerate(assets.mounts)}
    return AssetDisk(disk_path, mounts)


def build_disks(
    assets: GuestAssets, file_view: FileView, cache: BuildCache
) -> dict[str, AssetDisk]:
    """Return the disks that `assets` needs, by name and in the order of DISK_NAMES."""
    disks = {}
    if assets.mounts:
        disks["folders"] = _get_mounts_disk(assets, file_view, cache)
    if assets.needs_host_programs:
        key = host_programs.get_system_version()
        path = cache.get_or_build("system-disk", key, _write_system_disk, max_entries=1)
        disks["system"] = AssetDisk(path, {host_programs.GUEST_MOUNT_POINT: "."})
    return disks
