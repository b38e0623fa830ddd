"""Forked guests and their checkpoints, which the sandbox and process backends share."""

import contextlib
import os
import signal
import socket
import tempfile
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread

from agentenv.backends import processes
from agentenv.backends.artifacts import ArtifactWriter
from agentenv.backends.base import Backend, Guest, Template, TemplateSpec
from agentenv.backends.channel import Channel, GuestLost
from agentenv.backends.egress import EgressListener
from agentenv.backends.fork_client import (
    ForkServerClient,
    ForkServerLost,
    closing_fds,
    kill_and_wait,
)
from agentenv.backends.processes import Process, read_exit_code
from agentenv.backends.reaper import remove_tree
from agentenv.backends.shared_resources import SharedResources
from agentenv.backends.task_volume import StartGuest, TaskVolume
from agentenv.errors import BackendError
from agentenv.faults import Fault, FaultKind
from agentenv_guest.protocol.frames import ProtocolError, ReplyField
from agentenv_guest.system import overlay_archive
from agentenv_guest.system.changed_files import ChangedFiles, read_chunks
from agentenv_guest.system.overlay_archive import CheckpointError

_REAP_TIMEOUT = 5.0
_FREEZE_TIMEOUT = 600.0  # Now and then a guest merges its layers, which copies its files.
_PAUSE_POLL_INTERVAL = 0.005
# A clone of a checkpoint resumes inside the checkpoint request, and sends this reply to it.
_CLONE_READY_REPLY = [[0, ReplyField.VALUE, None]]


@dataclass(kw_only=True)
class TemplateDomain(SharedResources):
    """Isolates one template process, and its guests, from the guests of every other one.

    A domain has no guest yet while its template runs the env's imports and constructor.
    """

    directory: Path | None = None  # The process backend's directory for the domain.
    factory: tuple[ForkServerClient, Process] | None = None  # The sandbox factory in the domain.


@dataclass(kw_only=True)
class CloneGroup(SharedResources):
    """The resources that a guest, its checkpoints and their clones share."""

    domain: TemplateDomain
    directory: Path | None = None

    def __post_init__(self) -> None:
        self.domain.reference_count += 1

    async def release_reference(self) -> None:
        is_last_reference = self.reference_count == 1
        await super().release_reference()
        if is_last_reference:
            await self.domain.release_reference()


@dataclass
class GuestPaths:
    """The directories and shared resources of one forked guest."""

    files_fd: int  # The directory that contains `ForkingBackend.exported_layers`.
    clone_group: CloneGroup
    init_processes: tuple[Process, ...] = ()  # These adopt the guest's orphans.
    directory: Path | None = None  # The guest's private directory on the host.
    volume: TaskVolume | None = None  # The guest holds one reference.


# A new guest's pid in its parent's PID namespace, a pidfd for it, and its paths.
ForkResult = tuple[Any, int, GuestPaths]


class ForkingBackend(Backend):
    """A backend whose guests are forks of a template process.

    Attributes:
        exported_layers: The `layers` of each guest's `ChangedFiles`.
    """

    exported_layers: dict[str, str]

    @abstractmethod
    async def create_domain(self, spec: TemplateSpec) -> TemplateDomain:
        """Create the domain for one template process.

        Args:
            spec: The template's configuration.

        Returns:
            The domain, with one reference, which the caller must release.

        Raises:
            BackendError: The domain could not be created.
            GuestLost: A helper process died or timed out.
        """

    @abstractmethod
    async def start_template(
        self, spec: TemplateSpec, domain: TemplateDomain, argv: list[str], fds: list[int]
    ) -> tuple[Process, int]:
        """Start a confined template process.

        Args:
            spec: The template's configuration.
            domain: A new domain.
            argv: The command to execute.
            fds: Its output, its control socket and the two ends of its channel. The caller closes
                them.

        Returns:
            The process, and a file descriptor of the directory that receives all of its writes.
            The caller must close the descriptor.

        Raises:
            BackendError: The process could not be started.
            GuestLost: A helper process died or timed out.
        """

    @abstractmethod
    async def fork_template(
        self,
        spec: TemplateSpec,
        domain: TemplateDomain,
        template: ForkServerClient,
        volume: TaskVolume | None,
        fds: list[int],
    ) -> ForkResult:
        """Fork a guest from a template, in a new clone group.

        Args:
            spec: The template's configuration.
            domain: The template's domain.
            template: The client of the template process.
            volume: The volume of a task guest that has died, or None for a new guest.
            fds: The guest's output, the two ends of its channel and its fd socket. The caller
                closes them.

        Returns:
            The guest's pid, pidfd and paths. The caller owns their file descriptors.

        Raises:
            ForkServerLost: The template died or timed out.
            BackendError: The guest could not be started.
            GuestLost: A helper process died or timed out.
        """

    @abstractmethod
    async def fork_checkpoint(
        self, spec: TemplateSpec, checkpoint: ForkCheckpoint, fds: list[int]
    ) -> ForkResult:
        """Fork a guest from a checkpoint, in the checkpoint's clone group.

        Args:
            spec: The configuration of the checkpointed guest's template.
            checkpoint: The checkpoint to fork.
            fds: As for `fork_template`.

        Returns:
            The guest's pid, pidfd and paths. The caller owns their file descriptors.

        Raises:
            ForkServerLost: The checkpoint's process died or timed out.
            BackendError: The guest could not be started.
            GuestLost: A helper process failed, or the checkpoint sent an invalid pidfd.
        """

    @abstractmethod
    def open_writable_layers(self, paths: GuestPaths) -> AbstractContextManager[dict[str, int]]:
        """Open the directories that hold a guest's writes, for `overlay_archive.write_archive`.

        Args:
            paths: The guest's paths.

        Returns:
            A context manager that yields each directory's file descriptor by its path in the
            guest, and closes the descriptors on exit.

        Raises:
            OSError: A directory could not be opened.
        """


async def start_guest(
    backend: ForkingBackend,
    spec: TemplateSpec,
    name: str,
    parent: ForkServerClient,
    fork: Callable[[list[int]], Awaitable[ForkResult]],
) -> ForkedGuest:
    """Create a guest's pipes and sockets, and pass the guest's ends of them to `fork`."""
    channel, guest_fds = Channel.create_with_pipes()
    output, output_fd = backend.host.output_drain.open_output(name)
    fd_socket, guest_fd_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ExitStack() as on_failure:
        on_failure.callback(channel.close)
        on_failure.callback(fd_socket.close)
        with closing_fds(output_fd, *guest_fds, guest_fd_socket.detach()) as fds:
            guest = ForkedGuest(backend, spec, parent, await fork(fds), fd_socket)
        on_failure.pop_all()
    channel.fd_socket = fd_socket
    guest.channel, guest.output = channel, output
    return guest


class ForkedGuest(Guest):
    """A guest that was forked from a template process or from a `ForkCheckpoint`."""

    process: Process
    start_sibling: StartGuest  # Set by the template.

    def __init__(
        self,
        backend: ForkingBackend,
        spec: TemplateSpec,
        parent: ForkServerClient,
        fork_result: ForkResult,
        fd_socket: socket.socket,
    ) -> None:
        self._backend, self._host, self._spec = backend, backend.host, spec
        self._parent, self._fd_socket = parent, fd_socket
        self._child_pid, pidfd, self._paths = fork_result
        self._paths.clone_group.reference_count += 1
        self._changed_files = ChangedFiles(
            self._paths.files_fd, backend.exported_layers, backend.file_view.working_directory
        )
        # A checkpoint may be closed before its clones exit, and then cannot report their statuses.
        is_checkpoint_clone = self._paths.clone_group.reference_count > 1
        self._pidfd = os.dup(pidfd) if is_checkpoint_clone else None
        self.process = Process.from_pidfd(pidfd)
        self._applied_limits = self._host.limit_enforcer.apply_limits(
            self.process, spec.limits, self._paths.init_processes
        )
        self._paused_processes: list[Process] = []
        self.checkpoints_omit_processes = not backend.assets.profile.supports_fork_checkpoints
        fd_socket.setblocking(False)
        if spec.has_egress:
            self.egress_listener = EgressListener(fd_socket.dup())
        if not (backend.assets.profile.supports_fork_checkpoints and spec.can_checkpoint):
            fd_socket.close()

    def list_pids(self) -> list[int]:
        return self._host.limit_enforcer.list_pids(self._applied_limits)

    async def pause(self) -> None:
        """Send SIGSTOP to each process, repeatedly, because one may fork before it stops."""
        visited_pids: set[int] = set()
        while new_pids := [pid for pid in self.list_pids() if pid not in visited_pids]:
            visited_pids.update(new_pids)
            for stat in filter(None, map(processes.read_stat, new_pids)):
                if stat.state not in b"TtZ":  # A process that the guest stopped must stay stopped.
                    process = Process(stat.pid, stat.start_time)
                    self._paused_processes.append(process)
                    process.send_signal(signal.SIGSTOP)
            await anyio.sleep(_PAUSE_POLL_INTERVAL)

    async def resume(self) -> None:
        """Send SIGCONT to children first, so that no parent observes a stopped child."""
        while self._paused_processes:
            self._paused_processes.pop().send_signal(signal.SIGCONT)

    async def keep_volume(self) -> Template | None:
        volume = self._paths.volume
        return volume.keep(self.start_sibling) if volume else None

    async def create_checkpoint(self) -> Template:
        if volume := self._paths.volume:
            return await volume.freeze_files(self.channel, self.start_sibling, _FREEZE_TIMEOUT)
        if not self._backend.assets.profile.supports_fork_checkpoints:
            raise CheckpointError("a task container")
        if not self._spec.can_checkpoint:
            raise CheckpointError("no spare file descriptor under the limit on open files")
        checkpoint = ForkCheckpoint(self._backend, self._spec, self._paths.clone_group)
        async with AsyncExitStack() as on_failure:
            on_failure.push_async_callback(checkpoint.close)
            await checkpoint.start_process(self.channel, self._fd_socket)
            await anyio.to_thread.run_sync(checkpoint.archive_files, self._paths)
            on_failure.pop_all()
        return checkpoint

    def may_have_files(self) -> bool:
        return self._changed_files.has_entries()

    async def copy_files(self, artifact_writer: ArtifactWriter) -> None:
        if self.may_have_files():
            await anyio.to_thread.run_sync(self._copy_changed_files, artifact_writer)

    def _copy_changed_files(self, artifact_writer: ArtifactWriter) -> None:
        for path, source, size in self._changed_files:
            with artifact_writer.receive(path, size) as destination:
                if destination:
                    destination.writelines(read_chunks(source, size))

    async def stop(self, artifact_writer: ArtifactWriter | None) -> Fault:
        if self.process.exists():  # Otherwise its pid may have been reused by another group.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        await kill_and_wait(self.process)
        self.channel.close()
        self._fd_socket.close()
        if self.egress_listener:
            self.egress_listener.close()
        fault = await self._reap_process()
        try:
            if artifact_writer:
                await self.copy_files(artifact_writer)
        finally:
            os.close(self._paths.files_fd)
            if self._paths.directory:
                await anyio.to_thread.run_sync(remove_tree, str(self._paths.directory))
            await self._paths.clone_group.release_reference()
            if self._paths.volume:  # Only now have the processes that write to it exited.
                await self._paths.volume.release_reference()
            self._host.output_drain.close_output(self.output)
            self._host.limit_enforcer.remove_limits(self._applied_limits)
        return fault

    async def _reap_process(self) -> Fault:
        """Have the parent reap the guest's process, and return the cause of its exit."""
        exit_code = None
        with contextlib.suppress(ForkServerLost, BackendError, ProtocolError):
            exit_code, _ = await self._parent.send_request(
                "reap", self._child_pid, timeout=_REAP_TIMEOUT
            )
        if self._pidfd is not None:
            with closing_fds(self._pidfd):
                if exit_code is None:
                    exit_code = read_exit_code(self._pidfd)
        if violation := self._applied_limits.get_violation():
            return Fault(FaultKind.LIMIT_EXCEEDED, violation)
        return Fault.from_exit_code(exit_code if isinstance(exit_code, int) else None)


class ForkCheckpoint(Template):
    """A fork of a guest that acts as a fork server, and an archive of that guest's files."""

    process: Process

    def __init__(
        self, backend: ForkingBackend, spec: TemplateSpec, clone_group: CloneGroup
    ) -> None:
        self._backend, self._host, self._spec = backend, backend.host, spec
        self.clone_group = clone_group
        self._client = ForkServerClient()
        self._exit_stack = AsyncExitStack()
        self._exit_stack.push_async_callback(clone_group.release_reference)
        self._exit_stack.callback(self._client.close)
        clone_group.reference_count += 1

    def _validate_pidfd(self, fds: list[int]) -> int:
        """Close `fds`, which must be one pidfd of a guest process, and return a duplicate of it.

        The checkpoint's process, which sent them, runs env code and is therefore untrusted.
        """
        with closing_fds(*fds):
            if len(fds) != 1 or not self._host.owns_process(fds[0]):
                raise GuestLost("did not send the pidfd of a guest process")
            return os.dup(fds[0])

    async def start_process(self, channel: Channel, fd_socket: socket.socket) -> None:
        """Have the guest at the other end of `channel` fork the checkpoint's process."""
        timeout = self._spec.start_timeout
        try:
            with self._client.server_socket as server_socket:
                socket.send_fds(fd_socket, [b"."], [server_socket.fileno()])
            match await channel.request(["fork_checkpoint"], b"", timeout):
                case [[0, ReplyField.VALUE, str(obstacle)]]:
                    raise CheckpointError(obstacle)
            _, fds = await self._client.send_request("hello", timeout=timeout)
        except ForkServerLost, BackendError, OSError:
            raise GuestLost from None
        self.process = Process.from_pidfd(self._validate_pidfd(fds))
        applied_limits = self._host.limit_enforcer.apply_limits(self.process, self._spec.limits)
        self._exit_stack.callback(self._host.limit_enforcer.remove_limits, applied_limits)
        self._exit_stack.push_async_callback(kill_and_wait, self.process)

    def archive_files(self, paths: GuestPaths) -> None:
        """Write the guest's writable layers to an unlinked file, which each clone extracts."""
        try:
            with (
                tempfile.NamedTemporaryFile(dir=self._host.scratch_directory) as archive,
                self._backend.open_writable_layers(paths) as layers,
            ):
                overlay_archive.write_archive(archive, layers, self._spec.limits.disk_bytes)
                self._archive_fd = os.open(archive.name, os.O_RDONLY)
                self._exit_stack.callback(os.close, self._archive_fd)
        except OSError as error:
            raise CheckpointError(f"files that could not be archived ({error})") from None

    async def fork(self, fds: list[int], directory: str) -> tuple[Any, int]:
        """Fork a clone, and return its pid and a pidfd.

        Args:
            fds: The four file descriptors of every guest, then any that the backend adds.
            directory: The clone's private directory, or "" in a sandbox.
        """
        clone_fds = [*fds[:4], self._archive_fd, *fds[4:]]
        child_pid, reply_fds = await self._client.send_request(
            "clone", directory, timeout=self._spec.start_timeout, fds=clone_fds
        )
        return child_pid, self._validate_pidfd(reply_fds)

    async def clone(self, name: str) -> Guest:
        fork = partial(self._backend.fork_checkpoint, self._spec, self)
        try:
            guest = await start_guest(self._backend, self._spec, name, self._client, fork)
        except ForkServerLost:
            raise GuestLost("could not be forked, because its checkpoint was lost") from None
        try:
            if await guest.channel.receive_fields(self._spec.start_timeout) != _CLONE_READY_REPLY:
                raise ProtocolError("an unexpected first reply from a checkpoint's clone")
        except BaseException:
            with anyio.CancelScope(shield=True):
                await guest.stop(None)
            raise
        return guest

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._exit_stack.aclose()
