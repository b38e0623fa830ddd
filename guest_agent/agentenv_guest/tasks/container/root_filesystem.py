"""Creates a container's root filesystem: an overlay on an image, and the mounts on it."""

import contextlib
import os
import socket
from collections.abc import Callable
from typing import NamedTuple

from agentenv_guest.network import services
from agentenv_guest.system import linux, namespaces
from agentenv_guest.tasks.container.runtime import (
    DEV_DIRECTORY,
    ROOT_DIRECTORY,
    SYS_DIRECTORY,
    ContainerRuntime,
)
from agentenv_guest.tasks.container.writable_layer import WritableLayer
from agentenv_guest.tasks.spec import ContainerSpec

_DEVPTS_OPTIONS = "newinstance,ptmxmode=0666,mode=0620,max=64"


class RootFds(NamedTuple):
    view_fd: int  # The overlay alone, without the mounts on it.
    mount_namespace_fd: int
    root_fd: int
    directory_fd: int  # The directory that contains the upper layer.
    upper_fd: int


def make_directories(path: str, owner_uid: int, mode: int = 0o755) -> None:
    """Create `path` with `mode` if it is missing, and its missing parents with mode 755."""
    if not os.path.isdir(path):
        make_directories(os.path.dirname(path), owner_uid)
        os.mkdir(path)
        os.chown(path, owner_uid, owner_uid)
        os.chmod(path, mode)


def _format_extra_hosts(spec: ContainerSpec) -> str:
    peer_entries = (f"{address} {name}\n" for name, address in (spec.peer_addresses or {}).items())
    return services.format_hosts_entries(spec.env_vars) + "".join(peer_entries)


def _append_hosts_entries(owner_uid: int, extra_entries: str) -> None:
    """Add the loopback names to /etc/hosts, which images leave to the container runtime."""
    with contextlib.suppress(OSError), open("/etc/hosts", "ab", buffering=0) as file:
        file.write(f"\n{namespaces.format_loopback_hosts('ip6-localhost')}{extra_entries}".encode())
        os.fchown(file.fileno(), owner_uid, owner_uid)


def _write_hostname(owner_uid: int) -> None:
    with contextlib.suppress(OSError), open("/etc/hostname", "wb", buffering=0) as file:
        file.write(f"{socket.gethostname()}\n".encode())
        os.fchown(file.fileno(), owner_uid, owner_uid)


def _populate_root(owner_uid: int, spec: ContainerSpec, tree_fds: dict[str, int]) -> None:
    """Create the mounts and directories, from inside the root so its symlinks cannot escape.

    `tree_fds` has detached mounts by mount point. Each is removed from it when it is attached.
    """
    for directory, mode in (("/proc", 0o555), ("/dev/shm", 0o1777)):
        make_directories(directory, owner_uid, mode)
    tree_fds["/dev/shm"] = linux.clone_tree("/dev/shm")  # This keeps /dev/shm in the overlay.
    for mount_point in sorted(tree_fds):
        make_directories(mount_point, owner_uid)
        linux.attach_tree(tree_fds.pop(mount_point), mount_point)
    linux.mount("devpts", "/dev/pts", "devpts", linux.MS_NOSUID | linux.MS_NOEXEC, _DEVPTS_OPTIONS)
    for directory in filter(os.path.isdir, spec.hidden_directories):
        linux.mount("hidden", directory, "tmpfs", linux.MS_RDONLY)


def create_root(
    runtime: ContainerRuntime,
    spec: ContainerSpec,
    layer: WritableLayer,
    is_new: bool,
    own_fd: Callable[[int], int],
    revision: int,
    prepare_mounts: Callable[[], dict[str, str]],
) -> RootFds:
    """Build the root in a new mount namespace. `own_fd` takes ownership of each returned fd.

    Unless `is_new`, the files continue an earlier container's, so only mount points are created.
    `prepare_mounts` is called in the new namespace, and returns additions to `spec.mounts`.
    """
    tree_fds: dict[str, int] = {}
    try:
        with runtime.leave_mount_namespace():
            linux.unshare(os.CLONE_NEWNS)
            directory = layer.mount_overlay(spec.image, ROOT_DIRECTORY)
            paths = ("/proc/self/ns/mnt", ROOT_DIRECTORY, directory, f"{directory}/upper")
            view_fd = own_fd(linux.clone_tree(ROOT_DIRECTORY))
            root_fds = RootFds(view_fd, *(own_fd(os.open(path, os.O_RDONLY)) for path in paths))
            mounts = spec.mounts | prepare_mounts()
            tree_fds["/dev"] = linux.clone_tree(DEV_DIRECTORY, linux.MOUNT_ATTR_RDONLY)
            if revision > 1:
                tree_fds["/sys"] = linux.clone_tree(SYS_DIRECTORY, linux.READ_ONLY)
            for mount_point, directory in mounts.items():
                tree_fds[mount_point] = linux.clone_tree(directory, linux.READ_ONLY)
            linux.move_to_root(ROOT_DIRECTORY)
            _populate_root(runtime.root_uid, spec, tree_fds)
            if is_new:
                make_directories(os.path.normpath(spec.working_directory), runtime.root_uid)
                _append_hosts_entries(runtime.root_uid, _format_extra_hosts(spec))
                if revision > 1:
                    _write_hostname(runtime.root_uid)
    finally:
        for tree_fd in tree_fds.values():
            os.close(tree_fd)
    return root_fds
