"""The files behind a task microVM's layer drive and volume, checked without booting a VM."""

import io
import os
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from agentenv.backends import disk_guard
from agentenv.backends.firecracker import volume
from agentenv.backends.firecracker.layer_drive import LayerDrive
from agentenv.errors import BackendError
from agentenv.images import disks, store
from agentenv_guest.protocol.frames import ProtocolError
from agentenv_guest.system import layer_drive, volume_drive
from agentenv_guest.tasks import FIRST_UID
from support.tasks import add_image_on_base, require_programs, reserve_whole_disk

MIB = 1 << 20


@pytest.fixture
def drive(tmp_path, monkeypatch):
    require_programs("mksquashfs")
    monkeypatch.setenv("AGENTENV_IMAGES", str(tmp_path / "images"))
    return LayerDrive(tmp_path / "layers")


@pytest.fixture
def base_image(drive):
    with store.open_workspace() as workspace:
        with tarfile.open(workspace / "layer", "w") as tar:
            member = tarfile.TarInfo("data/large")
            member.size = 4 * MIB
            tar.addfile(member, io.BytesIO(b"x" * member.size))
        return store.add_image(workspace / "layer", {})


def find_layers(drive, image_id):
    with drive.path.open("rb") as file:
        return layer_drive.find_layers(file.fileno(), image_id)


def read_layer(drive, extent, option, *paths):
    argv = ["unsquashfs", "-offset", str(extent.offset), option, drive.path, *paths]
    return subprocess.check_output(argv, text=True)


def test_images_share_their_base_layer_on_the_drive(drive, base_image):
    images = [add_image_on_base(base_image, {"name": str(index)}) for index in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(drive.add_image, [image.id for image in images] * 2))
    bases, tops = zip(*(find_layers(drive, image.id) for image in images), strict=True)
    assert len(set(bases)) == 1
    assert [read_layer(drive, top, "-cat", "name") for top in tops] == ["0", "1", "2", "3"]
    assert 4 * MIB < drive.path.stat().st_blocks * 512 < 5 * MIB
    with pytest.raises(FileNotFoundError, match=base_image.id):
        find_layers(drive, base_image.id)


def test_layer_disk_has_whiteouts_long_names_and_shifted_owners(drive, base_image):
    long_name = "é" * 100
    image = add_image_on_base(base_image, {"data/.wh.large": "", long_name: "text"})
    drive.add_image(image.id)
    top = find_layers(drive, image.id)[1]
    [whiteout] = [line for line in read_layer(drive, top, "-lln").splitlines() if "large" in line]
    assert whiteout[0] == "c" and whiteout.split()[1:4] == [f"{FIRST_UID}/{FIRST_UID}", "0,", "0"]
    assert read_layer(drive, top, "-cat", long_name) == "text"


def test_layer_disk_keeps_long_symlinks_hard_links_and_extended_attributes(drive, tmp_path):
    link_target = "../" * 50 + "é"
    attributes_by_name = {
        "file": {"pax_headers": {"SCHILY.xattr.user.note": "a\nb"}, "mtime": -5},
        "hard": {"type": tarfile.LNKTYPE, "linkname": "file"},
        "soft": {"type": tarfile.SYMTYPE, "linkname": link_target},
    }
    with store.open_workspace() as workspace:
        with tarfile.open(workspace / "layer", "w") as tar:
            for name, attributes in attributes_by_name.items():
                member = tarfile.TarInfo(name)
                for attribute, value in attributes.items():
                    setattr(member, attribute, value)
                tar.addfile(member)
        [layer] = store.add_image(workspace / "layer", {}).list_layers()
    tree = tmp_path / "tree"
    subprocess.run(["unsquashfs", "-q", "-d", tree, disks.get_layer_disk(layer)], check=True)
    assert os.readlink(tree / "soft") == link_target
    assert os.getxattr(tree / "hard", "user.note") == b"a\nb"
    assert ((tree / "file").stat().st_nlink, (tree / "file").stat().st_mtime) == (2, 0)


def test_layer_disks_are_removed_with_their_last_image(base_image):
    image = add_image_on_base(base_image, {"name": "top"})
    base_disk, top_disk = map(disks.get_layer_disk, image.list_layers())
    store.remove_image(image.id)
    assert base_disk.exists() and not top_disk.exists()


def test_index_lines_that_span_read_chunks_are_found(drive):
    extents = {
        f"{index:024x}": [layer_drive.LayerExtent("a" * 24, index, 4096)] * 100
        for index in range(60)
    }
    with drive.path.open("r+b") as file:
        file.writelines(layer_drive.format_index_line(*item) for item in extents.items())
    assert {image_id: find_layers(drive, image_id) for image_id in extents} == extents


def run_e2fsprogs(name, *arguments):
    program = os.path.join(os.path.dirname(volume.find_mke2fs()), name)
    return subprocess.run([program, *arguments], check=True, capture_output=True).stdout


@pytest.fixture
def empty_volume(tmp_path):
    host = SimpleNamespace(volumes_directory=tmp_path, generate_name=lambda: "volume")
    empty_volume = volume.Volume(host)
    volume.format_volume_file(empty_volume.path, 10 << 30)
    return empty_volume


def test_deallocating_free_extents_keeps_remaining_files(empty_volume, tmp_path):
    path, contents = empty_volume.path, os.urandom(8 * MIB + 1)
    empty_bytes = empty_volume.get_allocated_bytes()
    assert empty_bytes < 2 * MIB
    (tmp_path / "data").write_bytes(contents)
    for request in [*(f"write {tmp_path}/data {name}" for name in "abc"), "rm a", "rm c"]:
        run_e2fsprogs("debugfs", "-w", "-R", request, path)
    assert empty_volume.get_allocated_bytes() > 24 * MIB
    empty_volume.deallocate_extents(volume_drive.list_free_extents(path))
    assert empty_volume.get_allocated_bytes() < empty_bytes + 9 * MIB
    assert run_e2fsprogs("debugfs", "-R", "cat b", path) == contents


@pytest.mark.parametrize(
    "extents", [[[0, 1]], [[-MIB, MIB]], [[0, 1 << 63]], [[0, MIB]] * 2, ["a"]]
)
def test_malformed_free_extents_are_rejected(empty_volume, extents):
    with pytest.raises(ProtocolError, match="free extents"):
        empty_volume.deallocate_extents(extents)


def test_disk_guard_kills_only_largest_writer_during_shortage(tmp_path, monkeypatch):
    guard, killed_names = disk_guard.DiskGuard(), []

    def grow_files(**sizes_mb):
        for name, size_mb in sizes_mb.items():
            with (tmp_path / name).open("ab") as file:
                os.posix_fallocate(file.fileno(), 0, size_mb * MIB)
        guard.enforce_reserve()

    for name in ("idle", "small", "large"):
        guarded_file = disk_guard.GuardedFile(lambda _, name=name: killed_names.append(name))
        guard.files[tmp_path / name] = guarded_file
    grow_files(idle=1, small=1, large=1)
    grow_files(idle=40)
    reserve_whole_disk(monkeypatch)
    grow_files(idle=41)
    grow_files(idle=42)
    assert killed_names == []
    grow_files(small=20, large=30)
    assert killed_names == ["large"]


def test_layer_is_not_added_to_nearly_full_disk(drive, base_image, monkeypatch):
    with monkeypatch.context() as patch:
        reserve_whole_disk(patch)
        with pytest.raises(BackendError, match=r"no room for 5 MiB more.*AGENTENV_VOLUMES"):
            drive.add_image(base_image.id)
    drive.add_image(base_image.id)
    assert len(find_layers(drive, base_image.id)) == 1
