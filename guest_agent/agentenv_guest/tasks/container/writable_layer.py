"""Stores and mounts what one container writes: its upper layer, and the frozen layers below it.

A frozen layer is an earlier upper layer that is now immutable, so that forks can share it. Only the
host's mount server freezes layers: in an overlay that a user namespace mounts, a directory of a
lower layer cannot be renamed, so a fork would not behave as its original does.
"""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from agentenv_guest.system import linux, namespaces
from agentenv_guest.tasks import VOLUME_DIRECTORY
from agentenv_guest.tasks.container import image_layers
from agentenv_guest.tasks.container.runtime import LAYER_DIRECTORY, ContainerRuntime
from agentenv_guest.tasks.spec import TaskEnvSpec

# The index of a repository, of a linked work tree or of a submodule.
GIT_INDEX_PATTERN = re.compile(r".*/\.git/((worktrees|modules)/.+/)?index", re.DOTALL)
type DiskUsage = tuple[int, int]  # `DiskLimit.max_used_bytes` and `start_ns`.
type GitIndexes = list[tuple[str, int]]  # The path and the owner's uid of each.


class KeptFiles(NamedTuple):
    """The files of a container whose guest has died, which are still in the volume."""

    directory_name: str
    frozen_layers: list[str]
    disk_usage: DiskUsage | None


class FrozenFiles(NamedTuple):
    """Files that are all in frozen layers."""

    frozen_layers: list[str]  # Lowest first.
    hard_links: list[list[str]]
    stale_git_indexes: GitIndexes
    disk_usage: DiskUsage | None


NO_FILES = FrozenFiles([], [], [], None)  # For a container that an archive then fills.
type ContainerFiles = KeptFiles | FrozenFiles | None  # None starts from the image.


class WritableLayer:
    """A directory in the guest's volume or, if there is none, a tmpfs.

    Attributes:
        directory_name: The name of that directory, or None for a tmpfs.
        frozen_layers: The names of the frozen layers, lowest first.
    """

    def __init__(
        self,
        runtime: ContainerRuntime,
        env_spec: TaskEnvSpec,
        files: ContainerFiles,
        new_name: str | None = None,
    ) -> None:
        """Create an empty upper layer, unless `files` is a `KeptFiles`."""
        self._runtime, self._limits = runtime, env_spec.limits
        # A replay of revision 1 may depend on the order in which a tmpfs lists files.
        self._volume = runtime.volume if env_spec.revision > 1 else None
        self._is_kept = isinstance(files, KeptFiles)
        self.frozen_layers = files.frozen_layers if files else []
        self.directory_name = None
        if self._volume and isinstance(files, KeptFiles):
            self.directory_name = files.directory_name
            self._volume.remove_other_directories(files.directory_name)
        elif self._volume:
            self.directory_name = self._volume.create_directory(
                self._limits.disk_mb << 20, new_name
            )

    @property
    def can_freeze(self) -> bool:
        return self._volume is not None and self._volume.has_mount_server

    def mount_overlay(self, image_id: str, target: str) -> str:
        """Mount the overlay in this mount namespace, and return the parent of its upper layer."""
        runtime, directory = self._runtime, f"{VOLUME_DIRECTORY}/{self.directory_name}"
        if self._volume is None:
            directory = LAYER_DIRECTORY
            # These files count as memory, and a full disk must leave some for programs.
            max_mb = min(self._limits.disk_mb, self._limits.memory_mb // 2)
            namespaces.mount_limited_tmpfs(directory, max_mb << 20)
        if not self._is_kept:
            os.mkdir(upper_directory := f"{directory}/upper")
            os.chown(upper_directory, runtime.root_uid, runtime.root_uid)
            os.chmod(upper_directory, 0o755)
        lower_paths = image_layers.list_layer_directories(image_id)
        if self._volume and self.can_freeze:
            image_names = [os.path.basename(path) for path in lower_paths]
            arguments = self.directory_name, image_names, self.frozen_layers, self._is_kept
            _, (tree_fd,) = self._volume.call_mount_server("mount", *arguments)
            linux.attach_tree(tree_fd, target)
        else:
            is_privileged = runtime.is_microvm and self._volume is not None
            namespaces.mount_layers(target, lower_paths, directory, is_privileged)
        return directory

    def freeze(self) -> list[str]:
        """Freeze the upper layer, which must be unmounted, and return all frozen layers.

        They exist until this layer is removed, and while another container or the host uses them.
        """
        assert self._volume is not None
        layer_name, _ = self._volume.call_mount_server("freeze", self.directory_name)
        return [*self.frozen_layers, layer_name]

    def remove(self) -> None:
        if self._volume and self.directory_name:
            self._volume.remove_directory(self.directory_name)


class LayerContents(NamedTuple):
    """The files of an upper layer that need care when it is mounted again."""

    hard_links: list[list[str]]  # The relative paths of each file that has several.
    git_indexes: GitIndexes
    file_paths: list[str]


def scan_layer(upper_fd: int, root_uid: int) -> LayerContents:
    paths_by_inode, git_indexes, file_paths = defaultdict(list), [], []
    for directory, directory_names, file_names, directory_fd in os.fwalk(dir_fd=upper_fd):
        for name in (*directory_names, *file_names):
            path, file_stat = f"{directory}/{name}", os.lstat(name, dir_fd=directory_fd)
            if stat.S_IFMT(file_stat.st_mode) in (stat.S_IFDIR, stat.S_IFCHR):  # Or a whiteout.
                continue
            file_paths.append(path)
            if file_stat.st_nlink > 1:
                paths_by_inode[file_stat.st_ino].append(path)
            if name == "index" and GIT_INDEX_PATTERN.fullmatch(path):
                git_indexes.append((path[1:], file_stat.st_uid - root_uid))
    hard_links = [paths for paths in paths_by_inode.values() if len(paths) > 1]
    return LayerContents(hard_links, git_indexes, file_paths)


def has_copied_up_file(view_fd: int, upper_fd: int, paths: Sequence[str]) -> bool:
    """Return whether a file has a lower layer's inode number, which it loses once frozen."""
    return any(
        os.lstat(path, dir_fd=view_fd).st_ino != os.lstat(path, dir_fd=upper_fd).st_ino
        for path in paths
    )


def restore_hard_links(view_fd: int, hard_links: Sequence[Sequence[str]]) -> None:
    """Link the paths of each file again, in the upper layer of a container that has no process.

    Otherwise the first write to one path would copy the file up, and separate it from the others.
    """
    parents = {os.path.dirname(path) for _, *paths in hard_links for path in paths}
    parent_stats = {parent: os.lstat(parent, dir_fd=view_fd) for parent in parents}
    for first_path, *other_paths in hard_links:
        for path in other_paths:
            os.unlink(path, dir_fd=view_fd)
            os.link(first_path, path, src_dir_fd=view_fd, dst_dir_fd=view_fd, follow_symlinks=False)
    for parent, file_stat in parent_stats.items():
        os.utime(parent, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns), dir_fd=view_fd)
