"""Podman's API service on a private Unix socket, which avoids the start of its command line."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anyio.to_thread

from bench.harness.network_namespace import open_offline_namespace
from bench.sandboxes.workload import MEMORY_MB
from bench.task_sets.podman import IMAGE, Podman
from bench.task_sets.workload import Workspace

_START_TIMEOUT = 30
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, socket_path: Path) -> None:
        super().__init__("podman")
        self._socket_path = socket_path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(str(self._socket_path))


class PodmanClient:
    """A `Client` whose containers have no network and no log, which is Podman's fastest setup."""

    name = "Podman's API"

    def __init__(self, socket_path: Path, cgroup_name: str) -> None:
        self._socket_path = socket_path
        self._local = threading.local()
        self._container_spec = {
            "image": IMAGE,
            "command": ["sleep", "infinity"],
            "netns": {"nsmode": "none"},
            "log_configuration": {"driver": "none"},
            "cgroup_parent": f"/{cgroup_name}",
            "resource_limits": {"memory": {"limit": MEMORY_MB << 20}},
            # Podman's default rlimits can exceed the host's hard limits.
            "r_limits": [
                {"type": name, "soft": limit, "hard": limit}
                for name, limit in (("nofile", 1024), ("nproc", 4096))
            ],
        }

    def request(self, method: str, path: str, body: Any = None) -> bytes:
        """Send a request on this thread's persistent connection, and return the response's body."""
        if not hasattr(self._local, "connection"):
            self._local.connection = _UnixConnection(self._socket_path)
        connection: _UnixConnection = self._local.connection
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, f"/v4.0.0/libpod/{path}", data)
        with connection.getresponse() as response:
            content = response.read()
        if response.status >= 300:
            raise RuntimeError(f"Podman: {method} {path} returned {content!r}")
        return content

    def _start_container(self) -> str:
        response = json.loads(self.request("POST", "containers/create", self._container_spec))
        self.request("POST", f"containers/{response['Id']}/start")
        return str(response["Id"])

    def _exec_true(self, container_id: str) -> None:
        config = {"Cmd": ["true"], "AttachStdout": True, "AttachStderr": True}
        exec_id = json.loads(self.request("POST", f"containers/{container_id}/exec", config))["Id"]
        self.request("POST", f"exec/{exec_id}/start", {})
        status = json.loads(self.request("GET", f"exec/{exec_id}/json"))
        if status["Running"] or status["ExitCode"]:
            raise RuntimeError(f"Podman: `true` did not succeed: {status}")

    def remove_container(self, container_id: str) -> None:
        self.request("DELETE", f"containers/{container_id}?force=true&timeout=0")

    async def create(self) -> str:
        return await anyio.to_thread.run_sync(self._start_container)

    async def run_true(self, sandbox: str) -> None:
        await anyio.to_thread.run_sync(self._exec_true, sandbox)

    async def close(self, sandbox: str) -> None:
        await anyio.to_thread.run_sync(self.remove_container, sandbox)


def _remove_cgroups(name: str) -> None:
    """Remove the cgroup `name` and its descendants, once their processes have exited."""
    deadline = time.monotonic() + _START_TIMEOUT
    for parent in {
        path.resolve() for path in (*_CGROUP_ROOT.glob(f"*/{name}"), _CGROUP_ROOT / name)
    }:
        for directory, _, _ in parent.walk(top_down=False):
            while (directory / "cgroup.procs").read_text() and time.monotonic() < deadline:
                time.sleep(0.05)
            directory.rmdir()


@contextlib.contextmanager
def open_podman_client(workspace: Workspace) -> Iterator[PodmanClient]:
    """Start the service with new storage, whose only image is the workspace's base."""
    cgroup_name = f"bench-podman-{os.getpid()}"
    with contextlib.ExitStack() as stack:
        # Podman leaves a process for five minutes after each exec. The PID namespace ends those.
        prefix, env_vars = stack.enter_context(open_offline_namespace())
        directory = Path(stack.enter_context(workspace.create_temporary_directory()))
        socket_path = directory / "api.sock"
        argv = [*prefix, *Podman(directory).argv, "--cgroup-manager=cgroupfs"]
        argv += "system", "service", "--time=0", f"unix://{socket_path}"
        stack.callback(_remove_cgroups, cgroup_name)
        log = stack.enter_context((directory / "log").open("w"))
        service = stack.enter_context(subprocess.Popen(argv, env=env_vars, stdout=log, stderr=log))
        stack.callback(service.kill)
        deadline = time.monotonic() + _START_TIMEOUT
        while not socket_path.exists():
            if service.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Podman's service did not start: {Path(log.name).read_text()}")
            time.sleep(0.05)
        client = PodmanClient(socket_path, cgroup_name)
        with workspace.base_tar.open("rb") as archive:
            client.request("POST", f"images/import?reference={IMAGE}", archive)
        try:
            yield client
        finally:  # Each container holds a lock in memory that all of the host's Podmans share.
            for container in json.loads(client.request("GET", "containers/json?all=true")):
                client.remove_container(container["Id"])
