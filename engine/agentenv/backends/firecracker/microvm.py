"""Implements a template as a Firecracker snapshot, and a guest as a microVM restored from one."""

import contextlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import anyio

from agentenv.backends import fork_client, processes
from agentenv.backends.artifacts import ArtifactWriter
from agentenv.backends.base import Guest, Template, TemplateSpec
from agentenv.backends.channel import Channel, GuestLost, get_fault
from agentenv.backends.disk_guard import GuardedFile
from agentenv.backends.egress import EgressListener
from agentenv.backends.firecracker.agent_connection import (
    ATTEMPT_TIMEOUT_FRACTION,
    connect_to_agent,
    connect_to_init,
)
from agentenv.backends.firecracker.balloon import Balloon
from agentenv.backends.firecracker.block_image import BASE_NAME, BlockImage, remove_directory
from agentenv.backends.firecracker.boot import READ_ONLY_DRIVES, boot_vm
from agentenv.backends.firecracker.vm_memory import (
    STATE_NAME,
    MemorySnapshot,
    SnapshotStore,
    VmMemory,
)
from agentenv.backends.firecracker.vmm import VOLUME_DRIVE, FirecrackerBinaries, Vmm, VmmExited
from agentenv.backends.firecracker.volume import Volume
from agentenv.backends.host import Host
from agentenv.backends.task_volume import FilesCheckpoint
from agentenv.errors import BackendError
from agentenv.faults import Fault, FaultKind
from agentenv_guest.microvm_main import PROXY_PORT
from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import ProtocolError
from agentenv_guest.system.overlay_archive import CheckpointError

_DISCONNECTED = Fault(FaultKind.UNRESPONSIVE, "hung up")
_KERNEL_PANIC = Fault(FaultKind.EXITED, "had a kernel panic or shut down")
_EXIT_TIMEOUT = 1.0


def _add_volume(files: Mapping[str, Path], volume: Volume | None) -> Mapping[str, Path]:
    return {**files, VOLUME_DRIVE: volume.path} if volume else files


class MicroVm(Guest):
    """A guest that runs in a VMM or, while it is paused, exists only as a snapshot."""

    process: processes.Process

    def __init__(
        self,
        origin_snapshot: VmSnapshot,
        volume: Volume | None,
        vmm: Vmm,
        memory: VmMemory,
        channel: Channel,
        egress_listener: EgressListener | None = None,
    ) -> None:
        self._origin_snapshot = origin_snapshot
        self._newest_checkpoint = origin_snapshot  # The next one shares its volume's blocks.
        self._volume = volume
        self._snapshot_lock = anyio.Lock()  # A snapshot would end a trim's freeze early.
        self._limits = origin_snapshot.spec.limits
        self._timeout = origin_snapshot.spec.start_timeout
        # A checkpoint's clone inherits the record of the files that the original has reported.
        self._must_report_all_files = origin_snapshot.is_checkpoint
        self.has_reported_files = False
        self._attach_vmm(vmm, memory, channel, egress_listener)
        self._violation: str | None = None
        self._guarded_files = origin_snapshot.host.limit_enforcer.disk_guard.files
        if volume:
            self._guarded_files[volume.path] = GuardedFile(self._kill_for_violation)

    def _kill_for_violation(self, violation: str) -> None:
        self._violation = violation
        self.process.kill()

    def _attach_vmm(
        self, vmm: Vmm, memory: VmMemory, channel: Channel, egress_listener: EgressListener | None
    ) -> None:
        self._memory = memory
        self._vmm, self.channel, self.egress_listener = vmm, channel, egress_listener
        self.process, self.output = vmm.process, vmm.output
        self._balloon = Balloon(vmm, self._limits.memory_bytes, self._timeout)
        self.unmeasured_bytes = vmm.estimate_unmeasured_bytes(self._limits.memory_bytes)
        self.exit_fault: Fault | None = None  # The agent's exit, as the VM's init reported it.
        self._pause_snapshot: VmSnapshot | None = None

    def list_pids(self) -> list[int]:
        return [] if self._pause_snapshot else [self.process.pid]

    def get_releasable_bytes(self) -> int:
        return self._vmm.get_private_bytes() if self.process.exists() else 0

    def pause_releases_memory(self) -> bool:
        return self._origin_snapshot.host.has_disk_volumes

    async def reclaim_memory(self, is_idle: Callable[[], bool], drops_cache: bool) -> None:
        async with self._snapshot_lock:
            await self._balloon.reclaim_memory(self.channel, is_idle, drops_cache)

    async def pause(self) -> None:
        """Write the VM's memory to a snapshot, and stop its VMM."""
        self._pause_snapshot = await self._create_snapshot(keeps_running=False)
        await self._stop_vmm()

    async def resume(self) -> None:
        if snapshot := self._pause_snapshot:
            self._attach_vmm(*await snapshot.restore_vmm(self.output.name, self._volume))
            await snapshot.close()

    async def _stop_vmm(self) -> int | None:
        self.channel.close()
        if self.egress_listener:
            self.egress_listener.close()
        try:
            return await self._vmm.stop()
        finally:
            await self._memory.close()

    async def create_checkpoint(self) -> VmSnapshot:
        return await self._create_snapshot(keeps_running=True)

    async def _create_snapshot(self, keeps_running: bool) -> VmSnapshot:
        """Snapshot the VM, with its volume if it `keeps_running` and so changes that."""
        if self.egress_listener and self.egress_listener.forwarded_connection_count:
            raise CheckpointError("a connection to the host, which a snapshot would reset")
        await self._trim_volume()
        snapshot = self._origin_snapshot.create_empty_snapshot()
        snapshot.is_checkpoint = True
        async with self._snapshot_lock:
            try:
                async with snapshot.store.write_semaphore:
                    await self._write_snapshot(snapshot, includes_volume=keeps_running)
            except BaseException as error:
                await snapshot.close()
                if not isinstance(error, (BackendError, OSError)):
                    raise
                if self.channel.read_fd < 0:
                    await self._resume_vm()
                raise CheckpointError(f"a snapshot that failed ({error})") from None
            if keeps_running:
                try:
                    await self._resume_vm()
                except GuestLost:
                    await snapshot.close()
                    raise
        return snapshot

    async def _write_snapshot(self, snapshot: VmSnapshot, includes_volume: bool) -> None:
        """Close the channel, pause the VM and write `snapshot`, unless the disk has no room."""
        self._memory.check_free_space(self._vmm)
        self.channel.close()  # Creating a snapshot resets vsock connections.
        await snapshot.pause_and_capture(self._vmm, self._memory)
        if self._volume and includes_volume:
            parent = self._newest_checkpoint.volume_image or snapshot.boot_snapshot.volume_image
            snapshot.volume_image = await self._volume.create_image(parent)
            self._newest_checkpoint = snapshot

    async def _resume_vm(self) -> None:
        with contextlib.suppress(BackendError):  # Reconnecting then fails, which is a fault.
            await self._vmm.call("PATCH", "/vm", state="Resumed")
        self.channel = await connect_to_agent(self._vmm, self._timeout, is_template=False)

    async def keep_volume(self) -> Template | None:
        if self._volume is None or self._violation:  # The host needs the space.
            return None
        boot_snapshot, volume = self._origin_snapshot.boot_snapshot, self._volume.create_link()
        return FilesCheckpoint(
            lambda name: boot_snapshot.start_guest(name, volume.create_link()), volume.remove
        )

    def estimate_disk_bytes(self) -> int:
        volume_bytes = self._volume.get_allocated_bytes() if self._volume else 0
        if not self._origin_snapshot.spec.can_checkpoint:
            return volume_bytes
        return 2 * volume_bytes + self._vmm.get_private_bytes()

    async def _trim_volume(self) -> None:
        """Return the space that the guest has freed to the host. This is best effort."""
        if not (self._volume and self._volume.get_trim_threshold() > 0):
            return
        timeout = self._timeout * ATTEMPT_TIMEOUT_FRACTION
        async with self._snapshot_lock:
            with (
                contextlib.suppress(GuestLost, ProtocolError, OSError),
                contextlib.closing(await connect_to_init(self._vmm, timeout)) as channel,
            ):
                await self._volume.trim(channel, timeout)

    async def poll_files(self, artifact_writer: ArtifactWriter) -> None:
        await self.copy_files(artifact_writer)
        await self._trim_volume()

    async def copy_files(self, artifact_writer: ArtifactWriter) -> None:
        await self.fetch_report(artifact_writer, wait_for_exit=False)

    async def fetch_report(
        self, artifact_writer: ArtifactWriter | None, wait_for_exit: bool
    ) -> None:
        """Fetch the agent's exit status, output and changed files from the VM's init process.

        This is best effort: a timeout, a disconnection or a malformed report is ignored.
        """
        timeout = self._timeout * ATTEMPT_TIMEOUT_FRACTION
        with (
            anyio.move_on_after(self._timeout),
            contextlib.suppress(GuestLost, ProtocolError),
            contextlib.closing(await connect_to_init(self._vmm, timeout)) as channel,
        ):
            await channel.send(["report", wait_for_exit, self._must_report_all_files], b"", timeout)
            await self._read_report(channel, artifact_writer, timeout)
            self._must_report_all_files = False

    async def _read_report(
        self, channel: Channel, artifact_writer: ArtifactWriter | None, timeout: float
    ) -> None:
        destination: IO[bytes] | None = None
        remaining_bytes = 0
        with ExitStack() as current_file:
            while True:
                _, message, raw = await channel.receive(timeout)
                match frames.unpack_message(message):
                    case ["status", int() | None as exit_code, bool(is_out_of_memory)]:
                        self.output.append(bytes(raw))
                        self.exit_fault = self._classify_exit(exit_code, is_out_of_memory)
                    case ["file", str(path), int(size)]:
                        remaining_bytes = size
                        self.has_reported_files = True
                        current_file.close()
                        if artifact_writer:
                            pending_file = artifact_writer.receive(path, size)
                            destination = current_file.enter_context(pending_file)
                    case ["chunk"] if len(raw) <= remaining_bytes:
                        remaining_bytes -= len(raw)
                        if destination:
                            destination.write(raw)
                    case ["end"]:
                        return
                    case _:
                        raise ProtocolError("a malformed report")

    def _classify_exit(self, exit_code: int | None, is_out_of_memory: bool) -> Fault:
        if exit_code is None:
            return _DISCONNECTED
        if exit_code and is_out_of_memory:
            return Fault(FaultKind.LIMIT_EXCEEDED, self._limits.format_oom_message())
        return Fault.from_exit_code(exit_code)

    async def stop(self, artifact_writer: ArtifactWriter | None) -> Fault:
        try:
            fault = await self._stop_vm(artifact_writer)
        finally:
            if self._volume:
                del self._guarded_files[self._volume.path]
                await self._volume.remove()
        return Fault(FaultKind.LIMIT_EXCEEDED, self._violation) if self._violation else fault

    async def _stop_vm(self, artifact_writer: ArtifactWriter | None) -> Fault:
        if self._pause_snapshot:
            await self._pause_snapshot.close()
            return Fault(FaultKind.UNRESPONSIVE, "could not be resumed")
        self.exit_fault = None
        try:
            await self.fetch_report(artifact_writer, wait_for_exit=True)
            if self.exit_fault is None:  # An exiting VMM closes its sockets before it exits.
                await fork_client.wait_for_exit(self.process, _EXIT_TIMEOUT)
        finally:
            vmm_exit_code = await self._stop_vmm()
        if self.exit_fault:
            return self.exit_fault
        # Firecracker exits with 0 when its guest reboots, and a kernel panic causes a reboot.
        return Fault.from_exit_code(vmm_exit_code) if vmm_exit_code else _KERNEL_PANIC


class VmSnapshot(Template):
    """A VM's state and memory, and its disks.

    Attributes:
        volume_image: The contents of the writable drive, until the snapshot is closed.
        boot_snapshot: The snapshot of the VM that was booted, which has not mounted a volume.
    """

    checkpoint_interval = 30.0
    is_checkpoint = False

    def __init__(
        self, host: Host, binaries: FirecrackerBinaries, spec: TemplateSpec, store: SnapshotStore
    ) -> None:
        self.host, self._binaries, self.spec, self.store = host, binaries, spec, store
        self._directory = store.generate_path()
        self._drives: dict[str, Path] = {}  # The read-only ones.
        self._memory: MemorySnapshot | None = None
        self.volume_image: BlockImage | None = None
        self.boot_snapshot = self

    @property
    def files(self) -> dict[str, Path]:
        """The read-only files of a VMM, by name. A checkpoint's memory file lacks its patches."""
        assert self._memory
        memory_path = self._memory.image.get_layer_path(0)
        return self._drives | {STATE_NAME: self._directory / STATE_NAME, BASE_NAME: memory_path}

    def create_empty_snapshot(self) -> VmSnapshot:
        """Return a new snapshot that has this one's configuration and no files yet."""
        snapshot = VmSnapshot(self.host, self._binaries, self.spec, self.store)
        snapshot.boot_snapshot, snapshot._drives = self.boot_snapshot, self._drives
        return snapshot

    async def boot_and_capture(self, files: Mapping[str, Path], volume: Volume | None) -> bool:
        """Boot a VM from `files` and `volume`, have it import the env's modules, and capture it.

        Returns:
            Whether the warm-up wrote files, which every clone then has.
        """
        limits = self.spec.limits
        self._drives = {name: files[name] for name in READ_ONLY_DRIVES if name in files}
        files = _add_volume(files, volume)
        memory = VmMemory.create_empty(self.store, limits.memory_bytes)
        vmm = await self._start_vmm("a template", files, memory)
        try:
            await self.store.probe_host(vmm)
            await boot_vm(vmm, files, limits.memory_bytes, limits.vcpu_count)
            has_written_files = await self._warm_up(vmm, memory)
            async with self.store.write_semaphore:
                memory.check_free_space(vmm)
                await self.pause_and_capture(vmm, memory)
            return has_written_files
        except VmmExited:
            pass  # Reported below, with the exit status.
        finally:
            exit_code = await vmm.stop()
            await memory.close()
        cause = Fault.from_exit_code(exit_code).message
        raise GuestLost(f"stopped while booting: its VMM {cause}.{vmm.output.format_last_lines()}")

    async def _start_vmm(self, name: str, files: Mapping[str, Path], memory: VmMemory) -> Vmm:
        """Start a VMM with `files` and those of `memory`. Close `memory` if that fails."""
        try:
            vmm = Vmm(self.host, self._binaries, name, self.spec.start_timeout)
            await vmm.start({**files, **memory.get_vmm_files()}, self.spec.limits)
        except BaseException:
            await memory.close()
            raise
        return vmm

    async def pause_and_capture(self, vmm: Vmm, memory: VmMemory) -> None:
        """Pause the VM, and write its state and the changes to its `memory`."""
        self._directory.mkdir()
        await vmm.call("PATCH", "/vm", state="Paused")
        await memory.write_snapshot(vmm, self._directory)
        self._memory = MemorySnapshot(self.store, memory)

    async def _warm_up(self, vmm: Vmm, memory: VmMemory) -> bool:
        spec = self.spec
        channel = await connect_to_agent(vmm, spec.start_timeout, is_template=True)
        with contextlib.closing(channel):
            vm = MicroVm(self, None, vmm, memory, channel)
            try:
                payload = spec.pack_prepare_payload(spec.warmup_factory)
                await channel.request(frames.PREPARE_REQUEST, payload, spec.start_timeout)
            except (GuestLost, ProtocolError) as error:
                await vm.fetch_report(None, wait_for_exit=True)
                fault = get_fault(error) or vm.exit_fault or _DISCONNECTED
                raise GuestLost(f"{fault.message}.{vmm.output.format_last_lines()}") from None
            # Consume the warm-up's files and output, so that no clone reports them as its own.
            await vm.fetch_report(None, wait_for_exit=False)
            return vm.has_reported_files

    async def clone(self, name: str) -> Guest:
        volume = None
        if self.volume_image:
            volume = Volume(self.host)
            await volume.restore_from(self.volume_image)
        return await self.start_guest(name, volume)

    async def start_guest(self, name: str, volume: Volume | None) -> Guest:
        """Like `clone`, with the given `volume`, which the guest then owns."""
        try:
            return MicroVm(self, volume, *await self.restore_vmm(name, volume))
        except BaseException:
            if volume:
                await volume.remove()
            raise

    async def restore_vmm(
        self, name: str, volume: Volume | None
    ) -> tuple[Vmm, VmMemory, Channel, EgressListener | None]:
        """Start a VMM from this snapshot, and connect to its agent."""
        assert self._memory
        memory = await self._memory.create_vm_memory()
        vmm = await self._start_vmm(name, _add_volume(self.files, volume), memory)
        try:
            await memory.load_snapshot(vmm)
            channel = await connect_to_agent(vmm, self.spec.start_timeout, is_template=False)
            egress_listener = None
            if self.spec.has_egress:
                egress_listener = EgressListener(vmm.listen_vsock(PROXY_PORT))
        except BaseException:
            await vmm.stop()
            await memory.close()
            raise
        return vmm, memory, channel, egress_listener

    async def close(self) -> None:
        volume_image, self.volume_image = self.volume_image, None
        if volume_image:
            await remove_directory(volume_image.directory)
        if self._memory:
            await self._memory.close()
        await remove_directory(self._directory)
