"""Writes a VM's memory as incremental snapshots, and loads it from them."""

import contextlib
import mmap
import os
import stat
from functools import partial
from pathlib import Path

import anyio
import anyio.from_thread
import anyio.to_thread

from agentenv.backends import disk_guard
from agentenv.backends.channel import GuestLost
from agentenv.backends.firecracker import block_image, memory_patch
from agentenv.backends.firecracker.block_image import BASE_NAME, BlockImage, remove_directory
from agentenv.backends.firecracker.vmm import SNAPSHOT_DIRECTORY, Vmm
from agentenv.backends.host import Host
from agentenv.errors import BackendError
from agentenv.utils.task_groups import open_task_group

STATE_NAME = "state"
# Each clone has a private copy of its checkpoint's changed pages, up to this size.
MAX_PATCH_BYTES = 64 << 20


class SnapshotStore:
    """The directory on disk for the snapshots of one template and its descendants.

    Attributes:
        write_semaphore: Bounds the number of snapshots that the engine writes at once.
        has_exact_holes: Whether a diff snapshot can be read from this file system.
        can_patch_memory: Whether the VMMs can be traced.
    """

    has_exact_holes = can_patch_memory = False

    def __init__(self, host: Host) -> None:
        self._host = host
        self.write_semaphore = host.limit_enforcer.disk_guard.snapshot_semaphore

    def generate_path(self) -> Path:
        return self._host.volumes_directory / self._host.generate_name()

    async def probe_host(self, vmm: Vmm) -> None:
        """Find out what the host supports, with a `vmm` that has no VM yet."""
        await vmm.wait_for_api()
        self.can_patch_memory = await anyio.to_thread.run_sync(
            memory_patch.can_patch_memory, vmm.process
        )
        self.has_exact_holes = await anyio.to_thread.run_sync(
            block_image.has_exact_holes, self._host.volumes_directory
        )


def _take_output_file(source: Path, target: Path) -> None:
    """Move a file that a VMM wrote out of its reach, and make it this user's."""
    source.rename(target)
    if not stat.S_ISREG(target.lstat().st_mode):
        raise GuestLost(f"replaced its snapshot's {source.name} file with another kind of file")
    os.chown(target, os.geteuid(), os.getegid())


class VmMemory:
    """The memory of one VMM, as of its last load or snapshot. It takes ownership of `image`."""

    def __init__(self, store: SnapshotStore, image: BlockImage) -> None:
        self._store, self.image = store, image
        self._output_directory = store.generate_path()
        self._output_directory.mkdir()
        # Whether Firecracker has marked as dirty every page that differs from `image`.
        self._has_dirty_log = True

    @classmethod
    def create_empty(cls, store: SnapshotStore, memory_bytes: int) -> VmMemory:
        image = BlockImage.create_empty(store.generate_path(), memory_bytes, mmap.PAGESIZE)
        return cls(store, image)

    def get_vmm_files(self) -> dict[str, Path]:
        """Return the entries for `Vmm.start`."""
        files = {SNAPSHOT_DIRECTORY: self._output_directory}
        if self.image.layer_block_counts:
            files[BASE_NAME] = self.image.get_layer_path(0)
        return files

    async def load_snapshot(self, vmm: Vmm) -> None:
        """Have a new `vmm` load the file `STATE_NAME` with this memory, and run the VM."""
        async with open_task_group(wait=True) as task_group:
            try:
                if self.image.has_patches:
                    await vmm.wait_for_api()
                    task_group.start_soon(self._patch_memory, vmm, attached := anyio.Event())
                    await attached.wait()
                await vmm.call(
                    "PUT",
                    "/snapshot/load",
                    snapshot_path=STATE_NAME,
                    mem_backend={"backend_type": "File", "backend_path": BASE_NAME},
                    resume_vm=True,
                    **vmm.features.dirty_tracking_fields,
                )
            except BaseException:
                vmm.process.kill()  # This ends the thread of `_patch_memory`.
                raise

    async def _patch_memory(self, vmm: Vmm, attached: anyio.Event) -> None:
        on_attached = partial(anyio.from_thread.run_sync, attached.set)
        with contextlib.closing(self.image.iter_patches()) as patches:
            try:
                await anyio.to_thread.run_sync(
                    memory_patch.patch_memory, vmm.process, self.image.size, patches, on_attached
                )
            except OSError as error:
                # If the VMM has exited, the load request fails with a better message.
                if not (isinstance(error, ProcessLookupError) and attached.is_set()):
                    raise GuestLost(f"could not be restored: {error}") from None

    def _can_write_diff(self, vmm: Vmm) -> bool:
        has_diff_snapshots = vmm.features.has_diff_snapshots(self.image.size)
        return has_diff_snapshots and self._has_dirty_log and self._store.has_exact_holes

    def check_free_space(self, vmm: Vmm) -> None:
        """Raise BackendError unless the disk has room for the next snapshot."""
        is_diff = self._can_write_diff(vmm)
        needed_bytes = vmm.get_private_bytes() if is_diff else self.image.size
        disk_guard.check_free_space(self._output_directory.parent, needed_bytes)

    async def write_snapshot(self, vmm: Vmm, directory: Path) -> None:
        """Write the paused VM's state to `STATE_NAME` in `directory`, and update `image`."""
        is_diff = self._can_write_diff(vmm)
        # Even a request that fails can clear the dirty log, and so can a failure below.
        self._has_dirty_log = False
        try:
            await vmm.call(
                "PUT",
                "/snapshot/create",
                snapshot_type="Diff" if is_diff else "Full",
                snapshot_path=f"{SNAPSHOT_DIRECTORY}/{STATE_NAME}",
                mem_file_path=f"{SNAPSHOT_DIRECTORY}/{BASE_NAME}",
                **vmm.features.skip_sync_fields,
            )
            for name in (STATE_NAME, BASE_NAME):
                _take_output_file(self._output_directory / name, directory / name)
        finally:
            for name in (STATE_NAME, BASE_NAME):
                (self._output_directory / name).unlink(missing_ok=True)
        (directory / STATE_NAME).chmod(0o444)
        if (size := (directory / BASE_NAME).stat().st_size) != self.image.size:
            raise BackendError(f"the memory file has {size} bytes, instead of {self.image.size}")
        previous_image = self.image
        self.image = await anyio.to_thread.run_sync(
            previous_image.move_changes, self._store.generate_path(), directory / BASE_NAME, is_diff
        )
        self._has_dirty_log = True
        await remove_directory(previous_image.directory)

    async def adopt_merged_image(self, image: BlockImage, merged_image: BlockImage) -> None:
        """Base the next snapshot on `merged_image`, if `image` is still this VM's newest."""
        if self.image is image and self._has_dirty_log:
            self.image = merged_image.create_link(self._store.generate_path())
            await remove_directory(image.directory)

    async def close(self) -> None:
        self._has_dirty_log = False
        await remove_directory(self.image.directory)
        await remove_directory(self._output_directory)


class MemorySnapshot:
    """The memory of a snapshot, which is `vm_memory` as it is now."""

    def __init__(self, store: SnapshotStore, vm_memory: VmMemory) -> None:
        self._store = store
        self.image = vm_memory.image.create_link(store.generate_path())
        self._update_original = partial(vm_memory.adopt_merged_image, vm_memory.image)
        self._lock = anyio.Lock(fast_acquire=True)
        self._patched_bytes = 0  # The total over all clones.

    async def create_vm_memory(self) -> VmMemory:
        """Return the memory for a clone. Merge the layers first, if patches would cost too much.

        Merging costs disk space once, and patches cost memory in each clone.
        """
        async with self._lock:
            if self.image.has_patches:
                patch_bytes = await anyio.to_thread.run_sync(lambda: self.image.patch_bytes)
                self._patched_bytes += patch_bytes
                if not self._store.can_patch_memory:
                    await self._merge_layers()
                elif patch_bytes > MAX_PATCH_BYTES or self._patched_bytes > self.image.size:
                    with contextlib.suppress(BackendError):  # Patches need no disk space.
                        await self._merge_layers()
            return VmMemory(self._store, self.image.create_link(self._store.generate_path()))

    async def _merge_layers(self) -> None:
        previous_image = self.image
        async with self._store.write_semaphore:
            try:
                self.image = await anyio.to_thread.run_sync(
                    previous_image.merge_layers, self._store.generate_path()
                )
            except OSError as error:
                raise BackendError(f"cannot merge a snapshot's layers: {error}") from None
        await remove_directory(previous_image.directory)
        # Otherwise each later fork of the original would need another merge.
        await self._update_original(self.image)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            async with self._lock:
                await remove_directory(self.image.directory)
