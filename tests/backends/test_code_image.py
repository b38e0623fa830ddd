"""A microVM's disks are built while other programs remove files from the source directories."""

import os
import subprocess
import tarfile

import pytest

from agentenv.images import disks, rootfs
from agentenv.images.assets import GuestAssets
from agentenv.images.cache import BuildCache
from agentenv.images.file_view import FileView
from support.tasks import require_programs


def build_code_image(file_view, cache):
    return rootfs.get_code_image(file_view, cache)


def build_mounts_disk(file_view, cache):
    assets = GuestAssets(mounts=(("/data", file_view.working_directory),))
    return disks.build_disks(assets, file_view, cache)["folders"].path


@pytest.mark.parametrize(
    ("build_image", "owner", "function_name"),
    [
        (build_code_image, os, "access"),
        (build_code_image, rootfs, "compute_fingerprint"),
        (build_code_image, tarfile.TarFile, "gettarinfo"),
        (build_mounts_disk, tarfile.TarFile, "gettarinfo"),
    ],
)
def test_file_that_vanishes_during_a_build_is_omitted_until_it_returns(
    tmp_path, monkeypatch, build_image, owner, function_name
):
    require_programs("mksquashfs", "unsquashfs")
    monkeypatch.setenv("AGENTENV_CACHE", str(tmp_path / "cache"))
    (project := tmp_path / "project").mkdir()
    (project / "kept.txt").write_text("kept")
    (vanishing_path := project / "vanishing.txt").write_text("vanishing")
    moved_path = tmp_path / "moved.txt"
    file_view = FileView(str(project), [], [], [str(project)], [], {}, [])
    original_function = getattr(owner, function_name)

    def call_and_move_file(*arguments, **options):
        """Move the file after a call for that file alone, or before a call for all files."""
        if any(isinstance(argument, set) for argument in arguments) and vanishing_path.exists():
            vanishing_path.rename(moved_path)
        result = original_function(*arguments, **options)
        if str(vanishing_path) in arguments:
            vanishing_path.rename(moved_path)
        return result

    def list_text_files():
        image_path = build_image(file_view, cache := BuildCache())
        cache.close()
        paths = subprocess.check_output(["unsquashfs", "-l", image_path], text=True).split()
        return [os.path.basename(path) for path in paths if path.endswith(".txt")]

    with monkeypatch.context() as patch:
        patch.setattr(owner, function_name, call_and_move_file)
        assert list_text_files() == ["kept.txt"]
    moved_path.rename(vanishing_path)  # This restores the fingerprint of the first listing.
    assert list_text_files() == ["kept.txt", "vanishing.txt"]
