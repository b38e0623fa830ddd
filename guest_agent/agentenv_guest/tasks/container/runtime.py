"""The resources that a guest's containers share: /dev, the volume and user namespaces."""

import contextlib
import os
import resource
import signal
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

from agentenv_guest.network.connections import HostConnector
from agentenv_guest.system import import_guard, linux, namespaces
from agentenv_guest.tasks import FIRST_UID, RESERVED_PROCESSES, UID_COUNT, VOLUME_DIRECTORY
from agentenv_guest.tasks.container import image_layers
from agentenv_guest.tasks.container.resume_record import ResumeRecord
from agentenv_guest.tasks.container.volume import ArchiveSpool, Volume

DEV_DIRECTORY = "/agentenv/dev"
SYS_DIRECTORY = "/agentenv/sys"
LAYER_DIRECTORY = "/agentenv/layer"  # The mount point of a container's writable tmpfs.
ROOT_DIRECTORY = "/agentenv/root"  # The mount point of a container's overlay.
GRADER_DIRECTORY = "/agentenv/spare"  # The mount point of a grader's private tmpfs.
_CPU_DIRECTORY = "devices/system/cpu"  # The only part of /sys that a sandbox has.


def mount_dev_directory(extra_devices: Sequence[str] = ()) -> None:
    """Mount the source of a container's /dev on DEV_DIRECTORY."""
    namespaces.mount_devices(DEV_DIRECTORY, {"ptmx": "pts/ptmx"}, extra_devices)
    for name in ("pts", "shm"):
        os.mkdir(f"{DEV_DIRECTORY}/{name}")


class DiskCheck(Protocol):
    """The part of `DiskLimit` that a timer calls."""

    def resume_counting(self) -> None:
        """Ignore the time and the growth since the latest `check`."""

    def get_headroom_bytes(self) -> int | None:
        """Return a lower bound on what may still be written, or None if the kernel limits it."""

    def check(self, is_command_running: bool) -> None:
        """Enforce the limit.

        Args:
            is_command_running: False at the end of a command, when the result must be current.
        """


class ContainerRuntime:
    """Creates the shared resources, and keeps the guest server's own namespaces open.

    Attributes:
        root_uid: The uid of a container's root in the guest server's user namespace. In a microVM
            it is not 0, because the kernel exempts its own root from the limits.
        watchdog_kill_count: The number of kills for memory use that the host's watchdog has
            reported with SIGUSR1.
        volume: None if the backend has no disk for the guest. So is `resume_record`.
        disk_checks: The disk limit of each open container.
    """

    def __init__(self, connect_to_host: HostConnector) -> None:
        self.connect_to_host = connect_to_host
        self.is_microvm = linux.is_initial_user_namespace()
        self.root_uid = FIRST_UID if self.is_microvm else 0
        self.watchdog_kill_count = 0
        signal.signal(signal.SIGUSR1, self._count_watchdog_kill)
        if self.is_microvm:
            # As under a cgroup, a program may reserve more than memory_mb, and is killed if it
            # uses that much. By default the allocation would fail, and no counter would show it.
            linux.write_kernel_file("/proc/sys/vm/overcommit_memory", "1")
        linux.make_mounts_private()
        for directory in (DEV_DIRECTORY, LAYER_DIRECTORY, ROOT_DIRECTORY, GRADER_DIRECTORY):
            os.mkdir(directory)
        mount_dev_directory()
        os.makedirs(f"{SYS_DIRECTORY}/{_CPU_DIRECTORY}")
        if os.path.isdir(f"/sys/{_CPU_DIRECTORY}"):
            linux.bind_mount(f"/sys/{_CPU_DIRECTORY}", f"{SYS_DIRECTORY}/{_CPU_DIRECTORY}")
        self.mount_namespace_fd = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        self.pid_namespace_fd = os.open("/proc/self/ns/pid", os.O_RDONLY)
        self._user_namespace_fds: tuple[int, int] | None = None
        has_volume = os.path.ismount(VOLUME_DIRECTORY)
        self.volume = Volume(self.is_microvm) if has_volume else None
        self.resume_record = ResumeRecord(self.is_microvm) if has_volume else None
        self.archive_spool = ArchiveSpool(has_volume)
        self.disk_checks: set[DiskCheck] = set()
        self._latest_image: tuple[str, int] | None = None

    def open_image(self, image_id: str) -> int:
        """Return a new descriptor of the image's root directory, with its layers merged."""
        if self._latest_image is None or self._latest_image[0] != image_id:
            layer_paths = image_layers.list_layer_directories(image_id)
            if len(layer_paths) == 1:  # An overlay needs two.
                return os.open(layer_paths[0], os.O_DIRECTORY)
            namespaces.mount_layers(ROOT_DIRECTORY, layer_paths, None, is_privileged=False)
            try:
                image_fd = linux.clone_tree(ROOT_DIRECTORY)
            finally:
                linux.unmount(ROOT_DIRECTORY)
            if self._latest_image:
                os.close(self._latest_image[1])
            self._latest_image = image_id, image_fd
        return os.dup(self._latest_image[1])

    def _count_watchdog_kill(self, *arguments: object) -> None:
        self.watchdog_kill_count += 1

    @contextlib.contextmanager
    def leave_mount_namespace(self) -> Iterator[None]:
        """Disable imports while the block enters a container's root, then restore the namespace."""
        with import_guard.imports_disabled():
            try:
                yield
            finally:
                linux.setns(self.mount_namespace_fd, os.CLONE_NEWNS)

    @contextlib.contextmanager
    def preserve_namespaces(self) -> Iterator[None]:
        """Return to the current container's namespaces after a block that creates another one."""
        with contextlib.ExitStack() as stack:
            for name in ("net", "ipc", "uts"):
                namespace_fd = os.open(f"/proc/self/ns/{name}", os.O_RDONLY)
                stack.callback(os.close, namespace_fd)
                stack.callback(linux.setns, namespace_fd, 0)
            yield

    def get_user_namespaces(self, max_processes: int) -> tuple[int, int]:
        """Return fds of the graders' user namespace and the agent's, created on the first call.

        The agent's is nested in the graders', so the agent's processes cannot inspect a grader
        through /proc or ptrace, even with the same uid.
        """

        def enter_nested_namespace() -> None:
            linux.become_user(0, 0)
            # RLIMIT_NPROC at a namespace's creation limits the total over all of its users.
            linux.lower_rlimit(resource.RLIMIT_NPROC, max_processes + RESERVED_PROCESSES // 4)
            linux.prctl(linux.PR_SET_DUMPABLE, 1)
            nested_fd = linux.create_user_namespace(linux.write_identity_maps)
            linux.write_kernel_file("/proc/sys/user/max_user_namespaces", "1")
            linux.setns(nested_fd, os.CLONE_NEWUSER)

        if self._user_namespace_fds is None:
            id_map = f"0 {FIRST_UID} {UID_COUNT}"
            write_shifted_maps = partial(linux.write_id_maps, id_map, id_map)
            agent_fd = linux.create_user_namespace(
                write_shifted_maps if self.is_microvm else linux.write_identity_maps,
                enter_nested_namespace,
            )
            self._user_namespace_fds = linux.open_parent_namespace(agent_fd), agent_fd
        return self._user_namespace_fds
