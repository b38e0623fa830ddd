"""Mounts a Compose project's named volumes.

A volume's data is the directory at its mount point in the first container that uses it, which is
the main one if possible. So it counts toward disk_mb, is copied with that container's files, and
is seen by the checks of grading. The other containers get a bind mount of that directory.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from functools import partial

from agentenv_guest.system import linux, overlay_archive
from agentenv_guest.system.blocking_io import write_all
from agentenv_guest.tasks.compose.spec import VolumeMount
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.root_filesystem import make_directories

type VolumeUser = tuple[Container, VolumeMount]


@contextlib.contextmanager
def _enter_mount_point(container: Container, mount: VolumeMount) -> Iterator[str]:
    """Enter the container's root, and yield the mount point's path without symlinks.

    With this process's privileges, a link through /proc could lead out of the container.
    """
    with container.runtime.leave_mount_namespace():
        linux.setns(container.root.mount_namespace_fd, os.CLONE_NEWNS)
        yield os.path.realpath(mount.target)


def _copy_entry(name: str, directory_fd: int, file_stat: os.stat_result, path: str) -> None:
    if stat.S_ISDIR(file_stat.st_mode):
        os.makedirs(path, exist_ok=True)
    elif stat.S_ISLNK(file_stat.st_mode):
        os.symlink(os.readlink(name, dir_fd=directory_fd), path)
    elif stat.S_ISREG(file_stat.st_mode):
        with overlay_archive.open_file(name, directory_fd) as source, open(path, "xb") as target:
            for chunk in iter(partial(source.read, 1 << 20), b""):
                write_all(target.fileno(), chunk)
    else:
        return
    os.lchown(path, file_stat.st_uid, file_stat.st_gid)
    if not stat.S_ISLNK(file_stat.st_mode):
        os.chmod(path, stat.S_IMODE(file_stat.st_mode))
    os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns), follow_symlinks=False)


def _populate_if_empty(owner: VolumeUser, other: VolumeUser) -> None:
    """As Docker does, fill an empty volume with what `other`'s image has at its mount point."""
    with _enter_mount_point(*other) as path:
        if not os.path.isdir(path):
            return
        source_fd = os.open(path, os.O_DIRECTORY)
    try:
        with _enter_mount_point(*owner) as volume_path:
            if not os.listdir(volume_path):
                for path, name, fd, file_stat in overlay_archive.walk_tree(source_fd, volume_path):
                    _copy_entry(name, fd, file_stat, path)
    finally:
        os.close(source_fd)


def _mount_volume(users: list[VolumeUser], is_new: bool) -> None:
    owner, *others = users
    owner_container, _ = owner
    with _enter_mount_point(*owner) as path:
        make_directories(path, owner_container.runtime.root_uid)
    for other in others if is_new else ():
        _populate_if_empty(owner, other)
    # The owner comes last, because its own mount may be read-only.
    for container, mount in (*others, owner):
        with _enter_mount_point(*owner) as path:
            tree_fd = linux.clone_tree(path, linux.MOUNT_ATTR_RDONLY * mount.is_read_only)
        with contextlib.ExitStack() as stack, _enter_mount_point(container, mount) as path:
            stack.callback(os.close, tree_fd)
            make_directories(path, container.runtime.root_uid)
            linux.attach_tree(os.dup(tree_fd), path)
        owner_container.disk_limit.add_writer(container.usage)


def mount_volumes(users: list[VolumeUser], is_new: bool) -> None:
    """Mount each volume. The containers run no process, and have no earlier files if `is_new`."""
    for name in dict.fromkeys(mount.volume_name for _, mount in users):
        _mount_volume([user for user in users if user[1].volume_name == name], is_new)
