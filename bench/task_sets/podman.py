"""Podman as the peer for forks: `commit`, then `run` for each copy."""

import contextlib
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from agentenv.images.tools import find_program

IMAGE = "localhost/base"


class Podman:
    """A Podman with overlay storage of its own under `directory`."""

    def __init__(self, directory: Path) -> None:
        self.argv = [find_program("podman"), "--storage-driver=overlay", "--events-backend=none"]
        self.argv += (f"--{name}={directory / name}" for name in ("root", "runroot", "tmpdir"))

    def call(self, *arguments: str) -> str:
        return subprocess.check_output([*self.argv, *arguments], text=True).strip()

    def _run_container(self, *arguments: str) -> str:
        # Podman's default rlimits can exceed the host's hard limits.
        options = ["--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096"]
        options += "--network=none", "--pull=never", "--workdir=/root"
        return self.call("run", *options, *arguments)

    def remove_containers(self) -> None:
        self.call("rm", "--all", "--force", "--time=0")

    def time_fork(self, setup_command: str, first_command: str, copy_count: int) -> float:
        """Return the seconds to commit a running container and run a command in all its copies."""
        container_id = self._run_container("--detach", IMAGE, "sleep", "infinity")
        self.call("exec", container_id, "bash", "-c", setup_command)
        with ThreadPoolExecutor(copy_count) as executor:
            start_time = time.perf_counter()
            image_id = self.call("commit", "--quiet", container_id)
            arguments = image_id, "bash", "-c", first_command
            for run in [
                executor.submit(self._run_container, *arguments) for _ in range(copy_count)
            ]:
                run.result()
            duration = time.perf_counter() - start_time
        self.remove_containers()
        return duration


@contextlib.contextmanager
def open_podman(directory: Path, root_tar: Path) -> Iterator[Podman]:
    """Yield a Podman whose only image is `root_tar`."""
    podman = Podman(directory)
    podman.call("import", "--quiet", str(root_tar), IMAGE)
    try:
        yield podman
    finally:
        podman.remove_containers()
        podman.call("rmi", "--all", "--force")
