"""The parts of incremental snapshots that need no VM: layers, memory patches and reconnection."""

import hashlib
import itertools
import mmap
import os
import random
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

from agentenv.backends import processes
from agentenv.backends.channel import Channel, GuestLost
from agentenv.backends.firecracker import agent_connection, block_image, memory_patch
from agentenv.backends.firecracker.block_image import MAX_LAYER_COUNT, BlockImage
from agentenv.errors import BackendError, CapacityError
from agentenv.scheduler import disk_admission
from agentenv_guest.protocol import frames
from support.disk_usage import measure_disk_bytes
from support.tasks import reserve_whole_disk

PAGE_BYTES, PAGE_COUNT = mmap.PAGESIZE, 256
FILE_BYTES = PAGE_BYTES * PAGE_COUNT


@pytest.fixture
def paths(tmp_path):
    """An iterator of unused paths."""
    if not block_image.has_exact_holes(tmp_path):
        pytest.skip("needs a temporary directory whose file system reports holes page by page")
    return (tmp_path / str(index) for index in itertools.count())


def write_pages(path, pages):
    with path.open("r+b" if path.exists() else "wb") as file:
        file.truncate(FILE_BYTES)
        for index, data in pages.items():
            os.pwrite(file.fileno(), data, index * PAGE_BYTES)
    return path


def create_image(paths, *diffs):
    image = BlockImage.create_empty(next(paths), FILE_BYTES, PAGE_BYTES)
    for pages in diffs:
        image = image.move_changes(next(paths), write_pages(next(paths), pages), is_diff=True)
    return image


def assert_contents(image, expected, paths):
    """Check both ways to read `image`."""
    patched = bytearray(image.get_layer_path(0).read_bytes())
    for offset, data in image.iter_patches():
        patched[offset : offset + len(data)] = data
    image.write_file(path := next(paths))
    assert patched == expected and path.read_bytes() == expected
    path.unlink()


def test_chain_of_diffs_is_exact_and_bounded(paths, tmp_path):
    generator, expected = random.Random(0), bytearray(FILE_BYTES)
    image, layer_counts = create_image(paths), set()
    for version in range(80):
        pages = {}
        for index in generator.sample(range(PAGE_COUNT), generator.choice([0, 1, 3, 6, 60])):
            extent = slice(index * PAGE_BYTES, (index + 1) * PAGE_BYTES)
            choices = [bytes(PAGE_BYTES), expected[extent], *[generator.randbytes(PAGE_BYTES)] * 4]
            expected[extent] = pages[index] = generator.choice(choices)
        previous, is_diff = image, version % 10 != 9
        path = write_pages(next(paths), pages if is_diff else {0: expected})
        image = image.move_changes(next(paths), path, is_diff)
        block_image.remove_tree(str(previous.directory))
        assert_contents(image, expected, paths)
        layer_counts.add(len(image.layer_block_counts))
        assert measure_disk_bytes(tmp_path) < 3 * FILE_BYTES
    assert max(layer_counts) == MAX_LAYER_COUNT
    merged = image.merge_layers(next(paths))
    assert not merged.has_patches and merged.get_layer_path(0).read_bytes() == expected


def test_later_versions_do_not_modify_an_image(paths):
    image = create_image(paths, {0: b"a" * PAGE_BYTES}, {1: b"b" * PAGE_BYTES})
    contents = {path: path.read_bytes() for path in image.directory.iterdir()}
    diff_path = write_pages(next(paths), {0: bytes(2 * PAGE_BYTES)})
    zeroed = image.move_changes(next(paths), diff_path, is_diff=True)
    assert_contents(zeroed, bytes(FILE_BYTES), paths)
    assert contents == {path: path.read_bytes() for path in image.directory.iterdir()}


def test_volume_image_stores_only_changed_blocks(paths, tmp_path):
    path = write_pages(next(paths), {0: os.urandom(FILE_BYTES)})
    os.truncate(path, size := FILE_BYTES - PAGE_BYTES)  # The last block is incomplete.
    image = BlockImage.create_empty(next(paths), size, 4 * PAGE_BYTES)
    first, first_contents = image.copy_changes(next(paths), path), path.read_bytes()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"changed", size - 7)
        block_image.linux.punch_hole(file.fileno(), 0, 9 * PAGE_BYTES)
    initial_bytes = measure_disk_bytes(tmp_path)
    second = first.copy_changes(next(paths), path)
    if second.has_patches:  # Otherwise it is a reflink, whose shared blocks `stat` counts twice.
        assert measure_disk_bytes(tmp_path) - initial_bytes <= 10 * PAGE_BYTES
    for image, expected in [(first, first_contents), (second, path.read_bytes())]:
        image.write_file(copy_path := next(paths))
        assert copy_path.read_bytes() == expected


def test_merge_on_full_disk_is_refused_and_leaves_nothing(paths, monkeypatch):
    image = create_image(paths, {0: b"a" * PAGE_BYTES}, {1: b"b" * PAGE_BYTES})
    reserve_whole_disk(monkeypatch)
    with pytest.raises(BackendError, match="AGENTENV_VOLUMES"):
        image.merge_layers(directory := next(paths))
    assert not directory.exists()


def test_admission_counts_disk_space_of_every_guest(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENTENV_VOLUMES", str(tmp_path))
    disk_admission.check_disk_space([SimpleNamespace(guest_count=1)], [1 << 20])
    with pytest.raises(CapacityError, match=r"1,073,741,824 microVMs need .* AGENTENV_VOLUMES"):
        disk_admission.check_disk_space([SimpleNamespace(guest_count=1 << 30)], [1 << 20])


# Like Firecracker, this maps the file as two regions on request, and reads them immediately.
LOADER_SOURCE = f"""
import hashlib, mmap, sys
print(flush=True)
file, size = open(input(), "rb"), {FILE_BYTES // 2}
regions = [mmap.mmap(file.fileno(), size, mmap.MAP_PRIVATE, offset=offset) for offset in (0, size)]
print(hashlib.sha256(b"".join(regions)).hexdigest())
"""


@pytest.fixture
def loader():
    argv = [sys.executable, "-S", "-c", LOADER_SOURCE]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as popen:
        popen.stdout.readline()
        popen.process = processes.Process(popen.pid, processes.read_stat(popen.pid).start_time)
        if not memory_patch.can_patch_memory(popen.process):
            pytest.skip("needs permission to trace a child process")
        yield popen


def patch_loader(loader, path, patches):
    def request_load():
        loader.stdin.write(f"{path}\n".encode())

    memory_patch.patch_memory(loader.process, FILE_BYTES, patches, request_load)


def test_patches_precede_first_read_and_leave_file_unchanged(loader, paths):
    base_contents, middle_index = os.urandom(FILE_BYTES), PAGE_COUNT // 2
    pages = {1: bytes(PAGE_BYTES), middle_index - 1: os.urandom(2 * PAGE_BYTES)}
    image = create_image(paths, {0: base_contents}, pages)
    expected = write_pages(next(paths), {0: base_contents} | pages).read_bytes()
    patch_loader(loader, image.get_layer_path(0), image.iter_patches())
    assert loader.stdout.read().decode().strip() == hashlib.sha256(expected).hexdigest()
    assert image.get_layer_path(0).read_bytes() == base_contents


def test_process_with_incomplete_patches_never_runs(loader, paths):
    image = create_image(paths, {0: b"a" * PAGE_BYTES}, {1: b"b" * PAGE_BYTES})
    image.get_layer_path(1).unlink()
    with pytest.raises(FileNotFoundError):
        patch_loader(loader, image.get_layer_path(0), image.iter_patches())
    assert loader.stdout.read() == b""


def test_exit_before_mapping_ends_the_wait(loader):
    with pytest.raises(ProcessLookupError):
        patch_loader(loader, Path("/nonexistent"), [])


def test_silent_connections_are_abandoned_after_short_growing_timeouts(monkeypatch):
    monkeypatch.setattr(agent_connection, "FIRST_ATTEMPT_TIMEOUT", 0.01)
    timeouts, peers = [], []

    async def connect_vsock(port, timeout):
        timeouts.append(timeout)
        if len(timeouts) == 1:
            raise GuestLost  # A reset, which is no reason to wait longer.
        host_socket, peer = socket.socketpair()
        peers.append(peer)
        if len(timeouts) > 3:
            peer.sendall(frames.pack_frame(frames.CONTROL_ID, frames.EMPTY_REPLY_MESSAGE))
        host_socket.setblocking(False)
        return Channel(fd := host_socket.detach(), fd)

    vmm = SimpleNamespace(connect_vsock=connect_vsock, check_alive=lambda: None)
    anyio.run(agent_connection.connect_to_agent, vmm, 120, False, backend="trio").close()
    assert timeouts[:4] == [0.01, 0.01, 0.02, 0.04]
    for peer in peers:
        peer.close()
