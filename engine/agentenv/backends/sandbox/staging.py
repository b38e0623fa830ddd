"""Prepares, once, the read-only mounts from which every guest's root file system is assembled.

The staging root is a tmpfs that becomes the sandbox factory's root directory:

    /skeleton   the mount points and the few regular files of a guest's root
    /parts/N    the source of each mount in a guest's root, and the layers of those sources
    /layer      the mount point of a new sandbox's writable tmpfs
    /assembly   the mount point of a new sandbox's root
    /volumes    the task guests' volumes, which are writable
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from agentenv.images.assets import GpuAssets
from agentenv.images.file_view import (
    SYSTEM_CONFIG_PATHS,
    SYSTEM_DIRECTORIES,
    FileView,
    is_within,
    remove_nested_paths,
)
from agentenv_guest.system import linux, namespaces
from agentenv_guest.system.changed_files import TEMP_DIRECTORY
from agentenv_guest.tasks import VOLUME_DIRECTORY

MAX_COPIED_BYTES = 2 << 30
_SKELETON_DIRECTORIES = ("/proc", "/dev", "/etc", "/tmp", "/var/tmp", "/run/shm", TEMP_DIRECTORY)


class CopyLimitExceeded(Exception):
    """Staging would copy more than MAX_COPIED_BYTES.

    This is not an OSError, because `StagingRoot` handles those by trying another staging method.
    """


class StagedMount(NamedTuple):
    mount_point: str  # A path in the guest.
    source: str  # A path in the staging root.


class MountSpec(NamedTuple):
    """A host directory to mount read-only in every guest."""

    mount_point: str
    source: str
    maps_owner: bool  # Whether the files appear to belong to the guest, or keep their owners.
    hidden_paths: Sequence[str] = ()
    contains_project: bool = False  # If so, saves may be written to it while guests run.


def _has_private_files(directory: str) -> bool:
    """Return whether anything under `directory` is not world-readable."""
    paths = (
        f"{parent}/{name}" for parent, _, files in os.walk(directory) for name in (".", *files)
    )
    return any(not os.lstat(path).st_mode & stat.S_IROTH for path in paths)


def _create_whiteout(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    os.mknod(path, stat.S_IFCHR, os.makedev(0, 0))


class StagingRoot:
    """Builds the staging root, and lists in `mounts` what to mount in each sandbox.

    Args:
        directory: The empty directory on which to mount the tmpfs.
        file_view: The host files that guests may read.
        owner_id: The guests' user and group id on the host if this process is root, or else None.
        gpus: The guests' GPUs, if they have any.
    """

    def __init__(
        self, directory: str, file_view: FileView, owner_id: int | None, gpus: GpuAssets | None
    ) -> None:
        self._gpus = gpus
        self._root = Path(directory)
        self._file_view = file_view
        self._owner_id = owner_id
        self._skeleton = self._root / "skeleton"
        self._copied_bytes = 0
        self._part_count = 0
        self.mounts: list[StagedMount] = []

    def build_tree(
        self, home_directory: str, asset_mounts: list[MountSpec], writable_sources: Collection[str]
    ) -> None:
        file_view = self._file_view
        linux.mount("stage", str(self._root), "tmpfs", options="mode=755")
        for name in ("skeleton", "layer", "assembly", "proc"):
            (self._root / name).mkdir()
        if self._owner_id is not None:
            # EINVAL: this process is root of a user namespace in which `owner_id` is not mapped.
            with linux.detect_refusal(f"chown to user id {self._owner_id}", errno.EINVAL):
                os.chown(self._skeleton, self._owner_id, self._owner_id)
        system_paths = [
            path
            for path in (*SYSTEM_DIRECTORIES, "/sys/devices/system/cpu")
            if os.path.isdir(path) and not os.path.islink(path)
        ]
        library_paths = [
            path
            for path in file_view.libraries
            if path in remove_nested_paths([path, *system_paths])
        ]
        mount_points = [
            *system_paths,
            *library_paths,
            *file_view.sources,
            *file_view.shared_directories,
            *(mount.mount_point for mount in asset_mounts),
        ]
        self._write_skeleton(home_directory, mount_points)
        for path in system_paths:
            linux.bind_mount(path, self._add_mount(path), linux.READ_ONLY)
        for path in set(library_paths) - set(system_paths):
            self._stage_user_files(path, self._add_mount(path))
        for mount in asset_mounts:
            if mount.maps_owner:
                self._stage_user_mount(mount)
            else:
                linux.bind_mount(mount.source, self._add_mount(mount.mount_point), linux.READ_ONLY)
        for path in file_view.sources:
            self._stage_source(path, path in writable_sources)
        self._stage_devices()
        if self._gpus:
            self._stage_gpu_driver(self._gpus)
        # A mount must come after the mount that contains its mount point.
        self.mounts.sort(key=lambda mount: mount.mount_point)

    def stage_volumes(self, directory: str) -> None:
        """Make the volumes in `directory` available, for each sandbox to mount its own."""
        self._get_skeleton_path(VOLUME_DIRECTORY).mkdir(parents=True)
        (target := self._root / "volumes").mkdir()
        linux.bind_mount(directory, str(target), linux.MOUNT_ATTR_NOSUID | linux.MOUNT_ATTR_NODEV)

    def _get_skeleton_path(self, guest_path: str) -> Path:
        return self._skeleton / guest_path.lstrip("/")

    def _create_part_directory(self) -> Path:
        self._part_count += 1
        directory = self._root / "parts" / str(self._part_count)
        directory.mkdir(parents=True)
        return directory

    def _add_mount(self, mount_point: str) -> str:
        """Register a mount at `mount_point`, and return the path at which to stage its source."""
        staged_path = self._create_part_directory()
        if os.path.isfile(mount_point):
            staged_path /= "file"
            staged_path.touch()
        self.mounts.append(StagedMount(mount_point, f"/{staged_path.relative_to(self._root)}"))
        return str(staged_path)

    def _write_skeleton(self, home_directory: str, mount_points: list[str]) -> None:
        for path in (*_SKELETON_DIRECTORIES, home_directory, *mount_points):
            skeleton_path = self._get_skeleton_path(path)
            skeleton_path.parent.mkdir(parents=True, exist_ok=True)
            if os.path.isfile(path):
                skeleton_path.touch()
            else:
                skeleton_path.mkdir(exist_ok=True)
        for path in SYSTEM_CONFIG_PATHS:
            skeleton_path = self._get_skeleton_path(path)
            if os.path.isdir(path):
                shutil.copytree(path, skeleton_path, symlinks=True, dirs_exist_ok=True)
            elif os.path.exists(path):
                shutil.copyfile(path, skeleton_path)
        etc_directory = self._get_skeleton_path("/etc")
        (etc_directory / "passwd").write_text(
            f"root:x:0:0::{home_directory}:/bin/sh\nguest:x:1000:1000::{home_directory}:/bin/sh\n"
        )
        (etc_directory / "group").write_text("root:x:0:\nguest:x:1000:\n")
        (etc_directory / "hosts").write_text(namespaces.format_loopback_hosts("localhost"))
        for directory in self._file_view.shared_directories:
            self._copy_visible_files(directory, self._get_skeleton_path(directory))
        for path, target in self._file_view.symlinks.items():
            symlink = self._get_skeleton_path(path)
            symlink.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                symlink.symlink_to(target)
        self._chown_to_guests(self._skeleton)

    def _chown_to_guests(self, directory: Path) -> None:
        if self._owner_id is not None:
            for parent, subdirectories, files in os.walk(directory):
                for name in (".", *subdirectories, *files):
                    os.lchown(os.path.join(parent, name), self._owner_id, self._owner_id)

    def _bind_with_mapped_owner(self, source: str, target: str) -> None:
        """Bind-mount `source` read-only, so that guests have the read access of its owner."""
        if self._owner_id is None:
            linux.bind_mount(source, target, linux.READ_ONLY)
            return
        source_stat = os.stat(source)
        uid_map = f"{source_stat.st_uid} {self._owner_id} 1"
        gid_map = f"{source_stat.st_gid} {self._owner_id} 1"
        id_map_fd = linux.create_user_namespace(partial(linux.write_id_maps, uid_map, gid_map))
        try:
            attributes = linux.READ_ONLY | linux.MOUNT_ATTR_IDMAP
            linux.bind_mount(source, target, attributes, id_map_fd=id_map_fd)
        finally:
            os.close(id_map_fd)

    def _stage_user_files(self, source: str, target: str, may_copy: bool = False) -> None:
        """Mount the user's files at `target`. With `may_copy`, copy them if guests lack access."""
        try:
            self._bind_with_mapped_owner(source, target)
        except OSError:  # This file system does not support id-mapped mounts.
            if may_copy and self._owner_id is not None and _has_private_files(source):
                shutil.copytree(
                    source, target, symlinks=True, copy_function=self._copy_file, dirs_exist_ok=True
                )
                self._chown_to_guests(Path(target))
                source = target
            linux.bind_mount(source, target, linux.READ_ONLY)

    def _stage_user_mount(self, mount: MountSpec) -> None:
        """Stage one of `mounts`. Prefer a bind mount, because an overlay caches its lookups."""
        target = self._add_mount(mount.mount_point)
        if mount.contains_project:
            entries = self._file_view.walk_mount(mount.source)
            with contextlib.suppress(OSError):  # For the same reasons as in `_stage_source`.
                self._mount_masked_overlay(mount.source, mount.mount_point, target, entries, False)
                return
        self._stage_user_files(mount.source, target, may_copy=True)
        empty_directory = self._create_part_directory()
        (unreadable_file := self._create_part_directory() / "file").touch(0)
        for path in mount.hidden_paths:
            staged_path = os.path.join(target, os.path.relpath(path, mount.source))
            cover = empty_directory if os.path.isdir(path) else unreadable_file
            if os.path.exists(staged_path) and not os.path.islink(staged_path):
                linux.bind_mount(str(cover), staged_path, linux.READ_ONLY)

    def _stage_source(self, source: str, is_writable: bool) -> None:
        """Stage the visible files of a source directory, with an overlay or else as a copy."""
        target = self._add_mount(source)
        try:
            entries = self._file_view.walk_source(source)
            self._mount_masked_overlay(source, source, target, entries, is_writable)
        except OSError:
            # `source` contains mounts, is an overlay itself, or does not support id mapping.
            while os.path.ismount(target):
                linux.unmount(target)
            skeleton_path = self._get_skeleton_path(source)
            shutil.copytree(skeleton_path, target, symlinks=True, dirs_exist_ok=True)
            self._copy_visible_files(source, Path(target))
            self._chown_to_guests(Path(target))
            linux.bind_mount(target, target, linux.READ_ONLY)

    def _mount_masked_overlay(
        self,
        source: str,
        mount_point: str,
        target: str,
        entries: Iterable[tuple[os.DirEntry[str], bool]],
        is_writable: bool,
    ) -> None:
        """Mount `source` at `target`, with whiteouts over its hidden entries. Nothing is copied."""
        source_device = os.stat(source).st_dev
        source_layer = self._create_part_directory()
        mask_layer = self._create_part_directory()
        probe_mount_point = self._create_part_directory()
        self._bind_with_mapped_owner(source, str(source_layer))
        try:
            for entry, is_visible in entries:
                if not is_visible:
                    _create_whiteout(mask_layer / os.path.relpath(entry.path, source))
                elif entry.is_dir(follow_symlinks=False) and entry.stat().st_dev != source_device:
                    raise OSError(f"{entry.path} is a mount point, which an overlay would omit")
            for path in self._file_view.private_paths:  # These may be created later.
                if path != source and is_within(path, source):
                    with contextlib.suppress(FileExistsError, NotADirectoryError):  # It is hidden.
                        _create_whiteout(mask_layer / os.path.relpath(path, source))
            self._chown_to_guests(mask_layer)
            skeleton_layer = self._create_part_directory()  # It provides nested mount points.
            skeleton_path = self._get_skeleton_path(mount_point)
            linux.bind_mount(str(skeleton_path), str(skeleton_layer), linux.READ_ONLY)
            os.chdir(self._root / "parts")  # These relative paths need no escaping in the options.
            options = f"lowerdir={skeleton_layer.name}:{mask_layer.name}:{source_layer.name}"
            # With `userxattr`, the overlay refuses the files that `hide_new_file` marks.
            linux.mount("source", target, "overlay", linux.MS_RDONLY, f"{options},userxattr")
            if is_writable:
                # Each sandbox stacks another overlay on this one. Check that the kernel allows it.
                options = f"lowerdir={mask_layer.name}:{os.path.basename(target)}"
                linux.mount("probe", str(probe_mount_point), "overlay", linux.MS_RDONLY, options)
                linux.unmount(str(probe_mount_point))
        finally:
            linux.unmount(str(source_layer))

    def _copy_visible_files(self, source: str, destination: Path) -> None:
        for entry, is_visible in self._file_view.walk_source(source):
            if not is_visible:
                continue
            destination_path = destination / os.path.relpath(entry.path, source)
            if entry.is_dir(follow_symlinks=False):
                destination_path.mkdir(exist_ok=True)
            else:
                self._copy_file(entry.path, str(destination_path))

    def _copy_file(self, source: str, destination: str) -> None:
        with contextlib.suppress(PermissionError, FileExistsError, FileNotFoundError):
            self._copied_bytes += os.lstat(source).st_size
            if self._copied_bytes > MAX_COPIED_BYTES:
                raise CopyLimitExceeded(
                    f"{source} is in a directory that cannot be mounted in guests on this host, "
                    f"and copying it exceeds the limit of {MAX_COPIED_BYTES >> 30} GiB. Use a "
                    "smaller directory."
                )
            shutil.copy2(source, destination, follow_symlinks=False)

    def _stage_devices(self) -> None:
        directory = self._add_mount("/dev")
        gpu_devices = self._gpus.devices if self._gpus else ()
        namespaces.mount_devices(directory, {"shm": "/run/shm"}, gpu_devices)
        linux.bind_mount(directory, directory, linux.MOUNT_ATTR_RDONLY)

    def _stage_gpu_driver(self, gpus: GpuAssets) -> None:
        # These imports would slow down the start of a factory without GPUs.
        from agentenv.backends.gpus import write_driver_directory
        from agentenv_guest.system.gpus import DRIVER_DIRECTORY, SYSFS_PATHS

        def bind_file(source: str, target: Path) -> None:
            target.touch()
            linux.bind_mount(source, str(target), linux.READ_ONLY)

        self._get_skeleton_path(DRIVER_DIRECTORY).mkdir(parents=True)
        directory = self._add_mount(DRIVER_DIRECTORY)
        write_driver_directory(Path(directory), gpus, bind_file)
        linux.bind_mount(directory, directory, linux.READ_ONLY)
        for path in filter(os.path.exists, SYSFS_PATHS):
            self._get_skeleton_path(path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, self._get_skeleton_path(path))
        self._chown_to_guests(self._get_skeleton_path("/agentenv"))
