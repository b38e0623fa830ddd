"""The sizes, images and tasks that the task set benchmarks share."""

import contextlib
import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from agentenv.images import sources, store

BASE_IMAGE = "bench-base"
LAYER_BYTES = 256 << 10
_BASE_BYTES = 300 << 20


class Sizes(NamedTuple):
    shared_image_count: int = 100
    unbuilt_image_count: int = 500
    memory_mb: int = 1024
    written_mb: int = 5120
    workspace_mb: int = 1024
    file_count: int = 100_000
    kill_count: int = 1000
    episode_count: int = 512
    episode_image_count: int = 50


QUICK_SIZES = Sizes(5, 20, 256, 512, 64, 5000, 24, 16, 3)


class Workspace(NamedTuple):
    """A temporary directory with a private image store, which holds `BASE_IMAGE`."""

    directory: Path
    base_tar: Path

    @property
    def store_directory(self) -> Path:
        return self.directory / "store"

    def create_temporary_directory(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(dir=self.directory)

    def write_tasks(self, count: int) -> Path:
        """Return a new directory of tasks, each with an image that adds a layer to the base."""
        tasks_directory = Path(tempfile.mkdtemp(dir=self.directory))
        for index in range(count):
            files = {
                "task.toml": b"",
                "instruction.md": b"Create /done.\n",
                "tests/test.sh": b"test -e /done; echo $(($? == 0)) >/logs/verifier/reward.txt\n",
                "environment/Dockerfile": f"FROM {BASE_IMAGE}\nCOPY data /data\n".encode(),
                "environment/data": os.urandom(LAYER_BYTES),
            }
            for name, contents in files.items():
                path = tasks_directory / f"task-{index:03}" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(contents)
        return tasks_directory


def _copy_padded_tar(source: Path, destination: Path) -> None:
    shutil.copyfile(source, destination)
    padding = tarfile.TarInfo("./padding")
    padding.size = max(_BASE_BYTES - source.stat().st_size, 0)
    with tarfile.open(destination, "a") as archive, open("/dev/urandom", "rb") as random_file:
        archive.addfile(padding, random_file)


@contextlib.contextmanager
def open_workspace(root_tar: Path | None) -> Iterator[Workspace]:
    """Yield a workspace whose base image is `root_tar`, padded to 300 MiB."""
    if root_tar is None:
        sys.exit("this section needs --root-tar, such as the output of mmdebstrap")
    # Unlike /tmp, /var/tmp is on a disk.
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/var/tmp") as directory:
        workspace = Workspace(Path(directory), Path(directory, "base.tar"))
        _copy_padded_tar(root_tar, workspace.base_tar)
        with mock.patch.dict(os.environ, AGENTENV_IMAGES=str(workspace.store_directory)):
            try:
                sources.import_path(workspace.base_tar).add_name(BASE_IMAGE)
                yield workspace
            finally:
                for image in store.list_images():  # Its files may belong to subordinate ids.
                    store.remove_image(image.id)
