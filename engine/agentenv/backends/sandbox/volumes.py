"""Gives each task guest of the sandbox a volume, and runs the mount server."""

import contextlib
import logging
import math
import os
import shutil
import socket
from pathlib import Path

import anyio
import anyio.to_thread

from agentenv.backends.fork_client import closing_fds, wait_for_exit
from agentenv.backends.host import Host, get_helper_env_vars
from agentenv.backends.limits import GuestLimits
from agentenv.backends.reaper import remove_guest_tree
from agentenv.backends.sandbox import mount_server
from agentenv.backends.task_volume import ReleaseFiles, TaskVolume
from agentenv.errors import BackendError
from agentenv.images import id_mapping, store
from agentenv.images.tools import build_helper_command
from agentenv.scenario.model import Options
from agentenv_guest.system import linux
from agentenv_guest.tasks.container.volume import ID_LINK, MOUNT_SERVER_SOCKET

logger = logging.getLogger("agentenv")
_RESTART_DELAY = 0.5


def check_disk_limit(host: Host, limits: GuestLimits) -> None:
    """Raise BackendError if not even one task guest could write `limits.disk_bytes`."""
    disk_mb, fix = limits.disk_bytes >> 20, "Lower disk_mb, or set AGENTENV_VOLUMES to a directory"
    if host.has_disk_volumes:
        if (free_mb := shutil.disk_usage(host.volumes_directory).free >> 20) < disk_mb:
            raise BackendError(
                f"disk_mb = {disk_mb}, but {host.volumes_directory.parent} has only {free_mb} MiB "
                f"free. {fix} on a larger disk."
            )
    elif (max_mb := limits.disk_bytes_within_memory >> 20) < disk_mb:
        message = (
            f"disk_mb = {disk_mb}, but this host has no local disk for tasks, so their files count "
            f"as memory and may use only {max_mb} MiB. {fix} on ext4, XFS, Btrfs or F2FS."
        )
        if disk_mb > Options.model_fields["disk_mb"].default:
            raise BackendError(message)
        logger.warning("%s", message)


class VolumeStore:
    """Creates one backend's volumes and, for root, runs its mount server."""

    def __init__(self, host: Host) -> None:
        self._host, self.directory = host, host.volumes_directory / host.generate_name()
        self.directory.mkdir()
        self.directory.chmod(0o711)  # The factory opens volumes, but cannot list them.
        self._owner_uid = id_mapping.get_root_host_uid()
        self._has_mount_server = os.geteuid() == 0 and linux.is_initial_user_namespace()
        if self._has_mount_server:
            server_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            with closing_fds(os.open(self.directory, os.O_PATH)) as (directory_fd,):
                server_socket.bind(f"/proc/self/fd/{directory_fd}/{MOUNT_SERVER_SOCKET}")
            os.chown(self.directory / MOUNT_SERVER_SOCKET, self._owner_uid, self._owner_uid)
            host.task_group.start_soon(self._run_mount_server, server_socket)

    async def _run_mount_server(self, server_socket: socket.socket) -> None:
        """Start the server, and again whenever it dies. Requests wait in the socket meanwhile."""
        host = self._host
        argv = build_helper_command(mount_server.__name__)
        argv += [str(self.directory), str(store.get_trees_directory())]
        # If the reaper is lost, so are the guests.
        with server_socket, contextlib.suppress(BackendError):
            while True:
                output, output_fd = host.output_drain.open_output("the mount server")
                with closing_fds(output_fd):
                    fds = [output_fd, server_socket.fileno()]
                    process = await host.start_process(argv, fds, get_helper_env_vars())
                await wait_for_exit(process, math.inf)
                await host.stop_process(process)
                host.output_drain.close_output(output)
                logger.warning(
                    "the mount server died, so it is restarted.%s", output.format_last_lines()
                )
                await anyio.sleep(_RESTART_DELAY)

    def _create_directory(self) -> tuple[Path, ReleaseFiles]:
        """Create a directory with a random name. Return it, and the function that removes it."""
        (path := self.directory / os.urandom(12).hex()).mkdir(0o700)

        async def remove_directory() -> None:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(remove_guest_tree, str(path))

        return path, remove_directory

    def create_volume(self) -> TaskVolume:
        """Return a new volume, which has no reference yet."""
        path, remove_directory = self._create_directory()
        if os.geteuid() == 0:
            os.chown(path, self._owner_uid, self._owner_uid)
        if self._has_mount_server:
            os.link(self.directory / MOUNT_SERVER_SOCKET, path / MOUNT_SERVER_SOCKET)
            os.symlink(path.name, path / ID_LINK)
        reference_layers = self._reference_layers if self._has_mount_server else None
        return TaskVolume(remove_directory, name=path.name, reference_layers=reference_layers)

    def _reference_layers(self, layer_names: list[str]) -> ReleaseFiles:
        """Keep frozen layers until the returned function is called, or raise OSError."""
        path, remove_directory = self._create_directory()
        for name in layer_names:
            mount_server.add_reference(self.directory, name, path)
        return remove_directory
