"""The interface that every backend implements, which the conformance suite tests.

A `Backend` creates templates, a `Template` is cloned into guests, and a checkpoint of a `Guest` is
another `Template`.
"""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol

from agentenv.backends.artifacts import ArtifactWriter
from agentenv.backends.channel import Channel
from agentenv.backends.egress import EgressListener
from agentenv.backends.host import Host
from agentenv.backends.limits import GuestLimits
from agentenv.backends.output import GuestOutput
from agentenv.backends.processes import Process
from agentenv.faults import Fault
from agentenv.images.assets import GuestAssets
from agentenv.images.file_view import FileView
from agentenv_guest.system.changed_files import TEMP_DIRECTORY


@dataclass(frozen=True)
class TemplateSpec:
    """The configuration of a template and of the guests that are cloned from it.

    Attributes:
        env_vars: The guests' environment variables.
        limits: The resource limits of each guest.
        start_timeout: The timeout in seconds for starting the template, and for cloning it.
        can_checkpoint: Whether guests may be checkpointed, which costs one more file descriptor
            per guest.
        has_egress: Whether guests may connect to the host's proxy.
        kernel_image: The kernel of a microVM, or None for the default.
        rootfs_image: The root file system of a microVM, or None to build one from this Python.
        registry: The trainer's Gymnasium registrations, pickled, by env id.
        warmup_factory: The pickled factory of an env that the template constructs once, so that
            its clones need not repeat the imports.
        seed: Seeds the template's generators, so that a restarted one draws the same numbers.
        module_settings: The trainer's globals of the env's own modules, pickled.
        guest_count: How many clones are certain to be needed.
    """

    env_vars: dict[str, str]
    limits: GuestLimits
    start_timeout: float
    can_checkpoint: bool
    has_egress: bool = False
    kernel_image: Path | None = None
    rootfs_image: Path | None = None
    registry: dict[str, bytes] = field(default_factory=dict)
    warmup_factory: bytes | None = None
    seed: int = 0
    module_settings: bytes = b""
    guest_count: int = 0

    def pack_prepare_payload(self, warmup_factory: bytes | None) -> bytes:
        return pickle.dumps((self.registry, warmup_factory, self.seed, self.module_settings))


class ProcessHandle(Protocol):
    """A process that can be signalled, on this machine or on a cluster node."""

    @property
    def pid(self) -> int:
        """The process id on the machine that runs the process."""

    def kill(self) -> None:
        """Send SIGKILL. Does nothing if the process has exited."""

    def send_signal(self, signal_number: int) -> None:
        """Send a signal. Does nothing if the process has exited.

        Args:
            signal_number: The signal, such as `signal.SIGSTOP`.
        """


class Guest(ABC):
    """One isolated process tree or microVM that runs envs.

    Attributes:
        channel: The byte stream to the guest agent.
        process: The guest agent or the VMM, as its host sees it.
        node_id: The cluster node that runs the guest, or None if it is local.
        output: The tail of the guest's stdout and stderr.
        egress_listener: The source of the guest's proxy connections, if it has egress.
        checkpoints_omit_processes: Whether `create_checkpoint` refuses a task's background
            processes, instead of copying them.
        unmeasured_bytes: The host memory that a new guest will use beyond its private memory.
    """

    channel: Channel
    process: ProcessHandle
    node_id: str | None = None
    output: GuestOutput
    egress_listener: EgressListener | None = None
    checkpoints_omit_processes = False
    unmeasured_bytes = 0

    def list_pids(self) -> list[int]:
        """Return the ids of the guest's processes that are visible to its host. Thread-safe."""
        return [self.process.pid]

    def get_releasable_bytes(self) -> int:
        """Return the most host memory that `reclaim_memory` and `pause` could release."""
        return 0

    def pause_releases_memory(self) -> bool:
        """Return whether a paused guest's memory is on a disk."""
        return False

    async def reclaim_memory(self, is_idle: Callable[[], bool], drops_cache: bool) -> None:  # noqa: B027
        """Return the memory that the guest has freed to the host. This is best effort.

        A request on `channel` is delayed until this returns, and is otherwise unaffected.

        Args:
            is_idle: Polled throughout. The call ends early once it returns False.
            drops_cache: Whether to also return the guest's cache of files.
        """

    @abstractmethod
    async def pause(self) -> None:
        """Suspend the guest until `resume` or `stop` is called.

        Raises:
            CheckpointError: The guest cannot be paused, and keeps running.
            GuestLost: The guest died or timed out.
        """

    @abstractmethod
    async def resume(self) -> None:
        """Continue a paused guest.

        This may replace `process`, `channel`, `output` and `egress_listener`.

        Raises:
            GuestLost: The guest died or timed out.
            BackendError: The backend failed to restore the guest.
        """

    @abstractmethod
    async def create_checkpoint(self) -> Template:
        """Capture the guest's current memory and files. This may replace `channel`.

        Returns:
            A template whose clones continue from that state. The caller must close it.

        Raises:
            CheckpointError: The state cannot be captured. The guest keeps running.
            GuestLost: The guest died or timed out.
        """

    async def keep_volume(self) -> Template | None:
        """Keep a task guest's volume beyond `stop`, which must precede any clone of the result.

        Returns:
            A template whose clones, one at a time, are new guests with that volume. The caller
            must close it. None if the guest has no volume.
        """
        return None

    def estimate_disk_bytes(self) -> int:
        """Return the space that a guest like this one, with a checkpoint, needs on this host."""
        return 0

    def may_have_files(self) -> bool:
        """Return False if `copy_files` is known to have nothing to copy. This check is cheap."""
        return True

    @abstractmethod
    async def copy_files(self, artifact_writer: ArtifactWriter) -> None:
        """Copy the files that changed since the last call, or at first all that were written.

        Args:
            artifact_writer: The destination of the files.
        """

    async def poll_files(self, artifact_writer: ArtifactWriter) -> None:
        """Like `copy_files`, but a recent file may be left for a later call, to save time.

        Args:
            artifact_writer: The destination of the files.
        """
        await self.copy_files(artifact_writer)

    @abstractmethod
    async def stop(self, artifact_writer: ArtifactWriter | None) -> Fault:
        """Kill the guest, copy its changed files and release its resources. Call this once.

        Args:
            artifact_writer: The destination of the files, or None to discard them.

        Returns:
            The cause of the guest's exit, such as its exit status or an exceeded limit.
        """


class Template(ABC):
    """A source of guests: a guest agent that has no env yet, or a checkpoint of a guest.

    Attributes:
        process: The fork server, if the template is a process.
        checkpoint_interval: The seconds of env work between checkpoints of a guest, chosen so that
            the cost of a checkpoint is small in comparison.
        state: If set, a clone has no envs yet, and continues by loading this serialized state.
    """

    process: Process | None = None
    checkpoint_interval: float
    state: bytes | None = None

    @abstractmethod
    async def clone(self, name: str) -> Guest:
        """Start a guest from this template.

        Args:
            name: The guest's name in log messages.

        Returns:
            The running guest. The caller must stop it.

        Raises:
            GuestLost: The template or the new guest died or timed out.
            BackendError: The backend failed to start the guest.
        """

    @abstractmethod
    async def close(self) -> None:
        """Release the template's resources. Its clones keep running."""


class Backend(ABC):
    """An isolation mechanism. All guests of one instance see the same files.

    Args:
        host: The reaper, scratch directory and other resources that an engine's guests share.
        file_view: The host files that guests may read.
        assets: The images and mounts that guests need.
    """

    name: ClassVar[str]

    def __init__(self, host: Host, file_view: FileView, assets: GuestAssets) -> None:
        self.host = host
        self.assets = assets
        runs_user_code = assets.profile.runs_user_code
        self.file_view = file_view if runs_user_code else file_view.restrict_for_tasks()

    def add_temp_directory(self, env_vars: dict[str, str]) -> dict[str, str]:
        """Return `env_vars` with a default TMPDIR, whose files are not copied to the host."""
        runs_user_code = self.assets.profile.runs_user_code
        return {"TMPDIR": TEMP_DIRECTORY} | env_vars if runs_user_code else env_vars

    @abstractmethod
    async def start(self, probe: bool = False) -> None:
        """Check the backend's prerequisites and start its helper processes.

        Args:
            probe: Also test what would otherwise fail only when the first template is created.

        Raises:
            BackendUnavailable: The backend cannot run on this machine. The message gives the fix.
            BackendError: Setup failed for another reason.
        """

    def require_multiple_users(self, task_name: str) -> None:  # noqa: B027
        """Check that containers can have users other than root.

        Args:
            task_name: The task that needs them.

        Raises:
            BackendUnavailable: They cannot. The message gives the fix.
        """

    async def prepare_image(self, image_id: str) -> None:  # noqa: B027
        """Make a stored image usable in this backend's guests, including those that are running.

        The host awaits this before it tells a guest of a task whose image is not in
        `assets.image_ids`. It is idempotent, and calls for different images may be concurrent.

        Args:
            image_id: An image that the caller has locked.

        Raises:
            AgentEnvError: The image cannot be converted to the backend's format.
        """

    @abstractmethod
    async def create_template(self, spec: TemplateSpec) -> Template:
        """Start a template, and construct the env of `spec.warmup_factory` in it.

        Args:
            spec: The configuration of the template and its guests.

        Returns:
            The template. The caller must close it.

        Raises:
            GuestException: The warm-up env's constructor raised.
            GuestLost: The template died or timed out.
            BackendError: The backend failed to start the template.
        """

    @abstractmethod
    def close(self) -> None:
        """Close the backend's handles in this process. The reaper kills its processes."""
