"""Manages one Firecracker process: its directory, its HTTP API and its vsock connections."""

import contextlib
import json
import os
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import h11

from agentenv.backends.channel import Channel, GuestLost, wait_with_timeout
from agentenv.backends.disk_guard import check_free_space
from agentenv.backends.firecracker.features import Features
from agentenv.backends.fork_client import closing_fds
from agentenv.backends.host import Host
from agentenv.backends.limits import GuestLimits
from agentenv.backends.processes import Process, read_proc_field
from agentenv.backends.reaper import WRITABLE_JAIL_FILES, remove_tree
from agentenv.errors import BackendError
from agentenv.utils.text import escape_controls
from agentenv_guest.tasks import FIRST_UID, UID_COUNT

# A snapshot stores its VM's paths, so all paths are relative to a directory that is private to
# the VMM.
API_SOCKET = "api.sock"
VSOCK_SOCKET = "v.sock"
VOLUME_DRIVE, SNAPSHOT_DIRECTORY = WRITABLE_JAIL_FILES
_POLL_INTERVAL = 0.001
_MAX_HANDSHAKE_BYTES = 32
# Firecracker's limit. If the backlog is full, 1.19 refuses a connection, and earlier ones stall.
_MAX_VSOCK_CONNECTIONS = 1023
_NO_LIMITS = GuestLimits(0, 0, 0, 1)  # Only CPU limits apply to a VMM, and this sets none.
# A jailed VMM's uid and gid are this plus its pid. No other process, even of another engine, can
# have that pid, so the ids need no allocation. They follow those of the sandbox's containers.
FIRST_VMM_ID = FIRST_UID + UID_COUNT
_JAILER_SCRIPT = f'id=$(({FIRST_VMM_ID} + $$)); exec "$0" --uid "$id" --gid "$id" "$@"'
# What a running guest's kernel and agent write, which a VM has not done yet after its restore.
_GROWTH_BYTES = 16 << 20
_KVM_OVERHEAD_FRACTION = 1 / 256  # KVM's page tables and reverse maps, which are kernel memory.


class FirecrackerBinaries(NamedTuple):
    firecracker: Path
    jailer: Path | None  # None unless this process is root.
    features: Features


class VmmExited(GuestLost):
    """The Firecracker process is no longer running."""


class Vmm:
    """A Firecracker process. `name` labels its output, and `timeout` applies to its API calls."""

    process: Process

    def __init__(
        self, host: Host, binaries: FirecrackerBinaries, name: str, timeout: float
    ) -> None:
        self._host, self._binaries, self._timeout = host, binaries, timeout
        self.features = binaries.features
        # The jailer gives each VMM a copy of the binary, so that no two share their code's pages.
        self._binary_copy_bytes = binaries.firecracker.stat().st_size if binaries.jailer else 0
        if binaries.jailer:
            check_free_space(host.scratch_directory, self._binary_copy_bytes, "TMPDIR")
        self._id = host.generate_name()
        # This is the path that the jailer uses for its chroot.
        self.directory = host.scratch_directory / binaries.firecracker.name / self._id / "root"
        self.output, self._output_fd = host.output_drain.open_output(name)

    async def start(self, files: Mapping[str, Path], limits: GuestLimits = _NO_LIMITS) -> None:
        """Start the process, with each of `files` readable in its directory under its key."""
        firecracker, jailer = self._binaries.firecracker, self._binaries.jailer
        self.directory.mkdir(parents=True)
        jail_files = {}
        if jailer:
            argv = ["/bin/sh", "-c", _JAILER_SCRIPT, str(jailer)]
            argv += ["--id", self._id, "--exec-file", str(firecracker)]
            argv += ["--chroot-base-dir", str(self._host.scratch_directory), "--"]
            for name, path in files.items():
                create_mount_point = Path.mkdir if path.is_dir() else Path.touch
                create_mount_point(self.directory / name)  # The reaper mounts the file here.
                jail_files[name] = str(path)
        else:
            argv = [str(firecracker), "--id", self._id]
            for name, path in files.items():
                (self.directory / name).symlink_to(path)
        argv += ["--api-sock", API_SOCKET, "--level", "Error"]
        with closing_fds(self._output_fd) as fds, anyio.CancelScope(shield=True):
            self.process = await self._host.start_process(argv, fds, {}, self.directory, jail_files)
        self._applied_limits = self._host.limit_enforcer.apply_vmm_limits(self.process, limits)
        try:
            for name in files.keys() & WRITABLE_JAIL_FILES:
                self.give_file(files[name])  # Firecracker opens it only on a later API call.
        except OSError:
            await self.stop()
            raise

    def give_file(self, path: Path | str) -> None:
        """Make the VMM's user the owner of `path`, which is not followed if it is a symlink."""
        if self._binaries.jailer:
            user_id = FIRST_VMM_ID + self.process.pid
            os.lchown(path, user_id, user_id)

    def get_private_bytes(self) -> int:
        """Return the size of the pages that the guest has written, which are anonymous memory."""
        return read_proc_field(self.process.pid, "status", "RssAnon") << 10

    def estimate_unmeasured_bytes(self, memory_bytes: int) -> int:
        """Return the host memory that a VM will use beyond what it has just after its restore."""
        return _GROWTH_BYTES + int(memory_bytes * _KVM_OVERHEAD_FRACTION) + self._binary_copy_bytes

    @contextlib.contextmanager
    def _open_socket(self, name: str) -> Iterator[tuple[socket.socket, str]]:
        """Yield a new non-blocking Unix socket, and a path to `name` in the VMM's directory."""
        # The path goes through /proc/self/fd, because a socket's path is limited to 107 bytes.
        with (
            closing_fds(os.open(self.directory, os.O_PATH)) as (directory_fd,),
            socket.socket(socket.AF_UNIX) as unix_socket,
        ):
            unix_socket.setblocking(False)
            yield unix_socket, f"/proc/self/fd/{directory_fd}/{name}"

    def _connect_socket(self, name: str) -> Channel:
        with self._open_socket(name) as (connection, path):
            connection.connect(path)
            fd = connection.detach()
        return Channel(fd, fd)

    def listen_vsock(self, port: int) -> socket.socket:
        """Return a socket that accepts the guest's vsock connections to `port` on the host."""
        with self._open_socket(f"{VSOCK_SOCKET}_{port}") as (listener, path):
            listener.bind(path)
            self.give_file(path)
            listener.listen(_MAX_VSOCK_CONNECTIONS)
            return listener.dup()

    def check_alive(self) -> None:
        """Raise VmmExited, with the VMM's last output, if the VMM has exited."""
        if not self.process.is_running():
            self._host.output_drain.read_pending(self.output)
            raise VmmExited(f"stopped.{self.output.format_last_lines()}")

    async def _connect_to_api(self) -> Channel:
        while True:
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                return self._connect_socket(API_SOCKET)
            self.check_alive()
            await anyio.sleep(_POLL_INTERVAL)

    async def wait_for_api(self) -> None:
        """Wait until the process, which may start as the jailer, is Firecracker."""
        (await wait_with_timeout(self._timeout, self._connect_to_api)).close()

    async def call(self, method: str, path: str, **body: Any) -> None:
        """Send a request to Firecracker's API, with `body` as JSON.

        Raises:
            BackendError: The response has an error status.
            GuestLost: The VMM exited or timed out.
        """
        data = json.dumps(body).encode()
        http = h11.Connection(h11.CLIENT)
        headers = [("Host", "vmm"), ("Content-Length", str(len(data)))]
        request = http.send(h11.Request(method=method, target=path, headers=headers))
        status_code, response_body = 0, b""
        channel = await wait_with_timeout(self._timeout, self._connect_to_api)
        with contextlib.closing(channel):
            await channel.write(request + (http.send(h11.Data(data)) or b""), self._timeout)
            while not isinstance(event := http.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    http.receive_data(await wait_with_timeout(self._timeout, channel.read))
                elif isinstance(event, h11.Response):
                    status_code = event.status_code
                elif isinstance(event, h11.Data):
                    response_body += event.data
        if status_code >= 300:
            message = escape_controls(response_body.decode(errors="replace"))
            raise BackendError(f"Firecracker rejected {method} {path}: {message}")

    async def connect_vsock(self, port: int, timeout: float) -> Channel:
        """Connect to `port` in the guest. Raise GuestLost if nothing listens on it."""
        try:
            channel = self._connect_socket(VSOCK_SOCKET)
        except OSError as error:
            raise GuestLost from error
        try:
            await channel.write(b"CONNECT %d\n" % port, timeout)
            # The guest only replies to requests, so no data can follow Firecracker's handshake.
            handshake = b""
            while not handshake.endswith(b"\n") and len(handshake) < _MAX_HANDSHAKE_BYTES:
                handshake += await wait_with_timeout(timeout, channel.read)
            if not handshake.startswith(b"OK "):
                raise GuestLost
        except BaseException:
            channel.close()
            raise
        return channel

    async def stop(self) -> int | None:
        """Kill the process and remove its directory. Return its exit code, or None if unknown."""
        with anyio.CancelScope(shield=True):
            exit_code = await self._host.stop_process(self.process)
        self._host.limit_enforcer.remove_limits(self._applied_limits)
        self._host.output_drain.close_output(self.output)
        remove_tree(str(self.directory.parent))
        return exit_code
