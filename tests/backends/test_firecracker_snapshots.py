"""Incremental snapshots of real microVMs: their size, and their exactness."""

import ctypes
import errno
import os
import zlib
from pathlib import Path

import anyio
import pytest

import agentenv
from agentenv.backends import processes
from agentenv.backends.disk_guard import MAX_CONCURRENT_SNAPSHOTS
from agentenv.backends.firecracker import block_image, memory_patch, vm_memory
from agentenv.backends.firecracker.block_image import BlockImage
from agentenv.backends.firecracker.vm_memory import MemorySnapshot, VmMemory
from support.disk_usage import measure_disk_bytes
from support.envs import ControlledEnv
from support.helpers import TIMEOUT_SCALE, assert_no_leaks, require_backend, wait_until

pytestmark = [pytest.mark.firecracker, pytest.mark.timeout(120 * TIMEOUT_SCALE)]
MIB = 1 << 20
OPTIONS = {
    "backend": "firecracker",
    "start_timeout": 60 * TIMEOUT_SCALE,
    "step_timeout": 60 * TIMEOUT_SCALE,
}


@pytest.fixture(autouse=True)
def disable_balloon(monkeypatch):
    """It zeroes free pages without marking them dirty, and these tests compare all pages."""
    monkeypatch.setattr("agentenv.scheduler.memory_governor.RECLAIM_IDLE_SECONDS", float("inf"))


@pytest.fixture(scope="module")
def envs():
    require_backend("firecracker")
    with assert_no_leaks(), agentenv.make_vec(ControlledEnv, 1, memory_mb=256, **OPTIONS) as envs:
        envs.reset(seed=0)
        yield envs


@pytest.fixture
def restored_images(monkeypatch):
    """The memory image of each VM that is restored during the test."""
    images, create_vm_memory = [], MemorySnapshot.create_vm_memory

    async def record_image(snapshot):
        memory = await create_vm_memory(snapshot)
        images.append(memory.image)
        return memory

    monkeypatch.setattr(MemorySnapshot, "create_vm_memory", record_image)
    return images


class GuestBuffer:
    """Memory of a guest's C heap. Only a copy of the whole guest preserves its random contents."""

    def __init__(self, envs, size):
        def allocate():
            malloc = ctypes.CDLL(None).malloc
            malloc.restype = ctypes.c_void_p
            return malloc(size)

        self.envs, self.size = envs, size
        (self.address,) = envs.call("run_function", allocate)
        self.write(0, size)

    def write(self, offset, size, writes_zeros=False):
        address = self.address + offset

        def write_chunks():
            for start in range(address, address + size, chunk_bytes := 1 << 16):
                data = bytes(chunk_bytes) if writes_zeros else os.urandom(chunk_bytes)
                ctypes.memmove(start, data, chunk_bytes)

        self.envs.call("run_function", write_chunks)

    def get_checksums(self, envs):
        address, size = self.address, self.size
        return envs.call(
            "run_function", lambda: zlib.crc32((ctypes.c_char * size).from_address(address))
        )

    def assert_fork_is_exact(self):
        expected = self.get_checksums(self.envs)
        with self.envs.fork(1) as forks:
            assert self.get_checksums(forks) == expected


def count_concurrent_writes(monkeypatch):
    """Return a list that gets the number of snapshots in progress whenever one starts."""
    write_counts, active_memories, write_snapshot = [], set(), VmMemory.write_snapshot

    async def count_and_write(memory, vmm, directory):
        active_memories.add(memory)
        write_counts.append(len(active_memories))
        while max(write_counts) < MAX_CONCURRENT_SNAPSHOTS:
            await anyio.sleep(0.01)
        await write_snapshot(memory, vmm, directory)
        active_memories.remove(memory)

    monkeypatch.setattr(VmMemory, "write_snapshot", count_and_write)
    return write_counts


def test_checkpoint_writes_dirty_pages_and_forks_share_it(restored_images, monkeypatch):
    require_backend("firecracker")
    with agentenv.make_vec(ControlledEnv, 1, memory_mb=1024, **OPTIONS) as envs:
        envs.reset(seed=0)
        buffer, pid = GuestBuffer(envs, 10 * MIB), envs.status()[0].pid
        directory = restored_images[0].directory.parent
        if not block_image.has_exact_holes(directory):
            pytest.skip("needs a volumes directory whose file system reports holes page by page")
        expected = buffer.get_checksums(envs)
        initial_disk_bytes = measure_disk_bytes(directory)
        initial_written_bytes = processes.read_proc_field(pid, "io", "wchar")
        with envs.fork(16) as forks:
            written_bytes = processes.read_proc_field(pid, "io", "wchar") - initial_written_bytes
            assert buffer.get_checksums(forks) == expected * 16
            disk_bytes = measure_disk_bytes(directory) - initial_disk_bytes
            write_counts = count_concurrent_writes(monkeypatch)
            forks.snapshot(range(MAX_CONCURRENT_SNAPSHOTS + 2)).close()
    print(f"template {initial_disk_bytes:,}, written {written_bytes:,}, 16 forks {disk_bytes:,}")
    assert max(write_counts) == MAX_CONCURRENT_SNAPSHOTS
    assert 10 * MIB <= written_bytes <= 40 * MIB
    assert 10 * MIB <= disk_bytes <= written_bytes + 16 * (32 << 10)
    assert initial_disk_bytes < 400 * MIB


def test_chain_equals_memory_of_paused_vmm(envs, monkeypatch, restored_images):
    buffer, write_snapshot = GuestBuffer(envs, 8 * MIB), VmMemory.write_snapshot
    for index in range(3):
        envs.snapshot().close()
        buffer.write(index * MIB, MIB, writes_zeros=index == 1)
    differences = []

    async def write_and_compare(memory, vmm, directory):
        await write_snapshot(memory, vmm, directory)
        memory.image.write_file(path := directory / "merged")
        with path.open("rb") as file, open(f"/proc/{vmm.process.pid}/mem", "rb", 0) as vmm_memory:
            # These mappings omit the pages that a balloon has discarded.
            maps = Path(f"/proc/{vmm.process.pid}/maps").read_bytes().replace(b" (deleted)", b"")
            for file_offset, size, address in memory_patch.parse_mappings(maps):
                for offset in range(0, size, MIB):
                    chunk_bytes = min(MIB, size - offset)
                    actual = os.pread(file.fileno(), chunk_bytes, file_offset + offset)
                    expected = os.pread(vmm_memory.fileno(), chunk_bytes, address + offset)
                    differences.append(actual != expected)

    monkeypatch.setattr(VmMemory, "write_snapshot", write_and_compare)
    with envs.fork(1) as forks:
        assert len(restored_images[-1].layer_block_counts) > 2
        buffer.envs = forks  # A clone's chain continues from that of its checkpoint.
        buffer.write(4 * MIB, MIB, writes_zeros=True)
        buffer.assert_fork_is_exact()
    assert len(differences) > 256 and not any(differences)


def test_paused_vm_resumes_from_its_chain(envs, monkeypatch, restored_images):
    buffer = GuestBuffer(envs, 2 * MIB)
    for writes_zeros in (True, False):
        buffer.write(0, MIB, writes_zeros)
        expected = buffer.get_checksums(envs)
        with monkeypatch.context() as patch:
            patch.setattr(envs._controller.guest_handles[0].connection, "idle_timeout", 0.1)
            wait_until(lambda: envs.status()[0].state == "paused", timeout=60)
        assert buffer.get_checksums(envs) == expected
    assert len(restored_images) == 2 and envs.status()[0].restarts == 0


def test_large_changes_are_merged_once_for_all_clones(envs, monkeypatch, restored_images):
    monkeypatch.setattr(vm_memory, "MAX_PATCH_BYTES", MIB)
    buffer = GuestBuffer(envs, 2 * MIB)
    expected = buffer.get_checksums(envs)
    with envs.fork(2) as forks:
        assert buffer.get_checksums(forks) == expected * 2
        assert not any(image.has_patches for image in restored_images)
        assert len({image.get_layer_path(0).stat().st_ino for image in restored_images}) == 1
    merged_block_count = restored_images[-1].layer_block_counts[0]
    monkeypatch.setattr(vm_memory, "MAX_PATCH_BYTES", 64 * MIB)
    buffer.write(0, MIB)
    buffer.assert_fork_is_exact()  # The original's chain continues from the merged layer.
    base_block_count, _ = restored_images[-1].layer_block_counts
    assert base_block_count == merged_block_count


def test_snapshot_after_failed_one_has_its_pages(envs, monkeypatch):
    buffer, failures = GuestBuffer(envs, 2 * MIB), []

    def fail_to_store(*arguments):
        failures.append(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
        raise failures[-1]

    with monkeypatch.context() as patch:
        patch.setattr(BlockImage, "move_changes", fail_to_store)
        envs.snapshot().close()
    assert failures
    buffer.assert_fork_is_exact()
