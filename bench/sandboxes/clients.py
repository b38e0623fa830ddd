"""AgentENV's two clients: the Python API, and the `e2b` SDK with a server in a subprocess."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any
from unittest import mock

import anyio
import psutil

import agentenv
from agentenv.sandboxes import AsyncSandbox, AsyncSandboxPool
from bench.sandboxes.workload import MEMORY_MB, Workload
from bench.task_sets.workload import BASE_IMAGE

_SANDBOX_TIMEOUT = 3600
_ABANDONED_TIMEOUT = 2
_FIND_TIMEOUT = 30


class ApiClient:
    """A `Client` that calls a pool in this process."""

    name = "the Python API"

    def __init__(self, pool: AsyncSandboxPool) -> None:
        self._pool = pool
        self.process = psutil.Process()

    async def create(self, is_abandoned: bool = False) -> AsyncSandbox:
        """Create a sandbox. With `is_abandoned`, the caller will drop it without closing it."""
        return await self._pool.create()

    async def run_true(self, sandbox: AsyncSandbox) -> None:
        if (result := await sandbox.exec("true")).exit_code:
            raise RuntimeError(f"`true` did not succeed: {result}")

    async def run_sleep(self, sandbox: AsyncSandbox, started: anyio.Event) -> None:
        """Run a command that does not end. Set `started` once it runs."""
        process = await sandbox.spawn("echo; exec sleep infinity")
        async for _ in process:
            started.set()

    async def get_guest_pid(self, sandbox: AsyncSandbox) -> int:
        return sandbox.host_pid

    async def upload(self, sandbox: AsyncSandbox, source: Path, target: str) -> None:
        await sandbox.upload(source, target)

    async def download(self, sandbox: AsyncSandbox, source: str, target: Path) -> None:
        await sandbox.download(source, target)

    async def abandon(self, sandbox: AsyncSandbox) -> None:
        """Prepare `sandbox` for being dropped. Here, the garbage collector closes it."""

    async def close(self, sandbox: AsyncSandbox) -> None:
        await sandbox.close()


class E2bClient:
    """A `Client` that uses the unmodified asynchronous SDK. See `ApiClient` for the methods."""

    name = "the e2b SDK"

    def __init__(self, server_pid: int) -> None:
        import e2b  # It reads E2B_MAX_CONNECTIONS as it is imported.

        self._sandbox_class = e2b.AsyncSandbox
        self.process = psutil.Process(server_pid)

    async def create(self, is_abandoned: bool = False) -> Any:
        timeout = _ABANDONED_TIMEOUT if is_abandoned else _SANDBOX_TIMEOUT
        return await self._sandbox_class.create(timeout=timeout, allow_internet_access=False)

    async def run_true(self, sandbox: Any) -> None:
        await sandbox.commands.run("true")  # The SDK raises for any other exit code than 0.

    async def run_sleep(self, sandbox: Any, started: anyio.Event) -> None:
        handle = await sandbox.commands.run(
            f"echo; exec -a {sandbox.sandbox_id} sleep infinity",
            background=True,
            timeout=0,
            on_stdout=lambda _: started.set(),
        )
        try:
            await handle.wait()
        finally:
            with anyio.CancelScope(shield=True):
                await handle.disconnect()

    async def get_guest_pid(self, sandbox: Any) -> int:
        """Return the parent of the command of `run_sleep`. The server does not publish pids."""
        with anyio.fail_after(_FIND_TIMEOUT):
            while True:
                for process in self.process.children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        if process.cmdline() == [sandbox.sandbox_id, "infinity"]:
                            return process.ppid()
                await anyio.sleep(0.01)

    async def upload(self, sandbox: Any, source: Path, target: str) -> None:
        with source.open("rb") as file:
            await sandbox.files.write(target, file)

    async def download(self, sandbox: Any, source: str, target: Path) -> None:
        with target.open("wb") as file:
            async for data in await sandbox.files.read(source, format="stream"):
                file.write(data)

    async def abandon(self, sandbox: Any) -> None:
        await sandbox.set_timeout(_ABANDONED_TIMEOUT)

    async def close(self, sandbox: Any) -> None:
        await sandbox.kill()


type AgentEnvClient = ApiClient | E2bClient


def _get_disk_mb(workload: Workload) -> int:
    return workload.sizes.transfer_mb + 1024


@contextlib.asynccontextmanager
async def open_api_client(workload: Workload) -> AsyncIterator[AgentEnvClient]:
    async with agentenv.open_sandbox_pool(
        backend=workload.runner.backend,
        image=BASE_IMAGE,
        memory_mb=MEMORY_MB,
        disk_mb=_get_disk_mb(workload),
        log_level="error",
    ) as pool:
        yield ApiClient(pool)


@contextlib.asynccontextmanager
async def open_e2b_client(workload: Workload) -> AsyncIterator[AgentEnvClient]:
    sizes, token = workload.sizes, f"e2b_{secrets.token_hex(20)}"
    with contextlib.ExitStack() as stack:
        state_directory = stack.enter_context(workload.workspace.create_temporary_directory())
        options = {
            "api": "e2b",
            "port": 0,
            "backend": workload.runner.backend,
            "image": BASE_IMAGE,
            "state-dir": state_directory,
            "max-sandboxes": 2 * sizes.idle_count + sizes.leak_create_count,
            "memory-mb": MEMORY_MB,
            "disk-mb": _get_disk_mb(workload),
            "max-upload-mb": _get_disk_mb(workload),
        }
        argv = [sys.executable, "-m", "agentenv", "serve", "--json"]
        argv += (f"--{name}={value}" for name, value in options.items())
        env_vars = os.environ | {"AGENTENV_TOKEN": token}
        server = stack.enter_context(subprocess.Popen(argv, env=env_vars, stdout=subprocess.PIPE))
        stack.callback(server.terminate)
        if not (server.stdout and (summary := server.stdout.readline())):
            sys.exit("`agentenv serve --api e2b` did not start")
        url = json.loads(summary)["url"]
        sdk_settings = {
            "E2B_API_URL": url,
            "E2B_SANDBOX_URL": url,
            "E2B_API_KEY": token,
            "E2B_MAX_CONNECTIONS": str(2 * sizes.busy_count + 100),  # A command holds one.
            "NO_PROXY": "127.0.0.1",
        }
        stack.enter_context(mock.patch.dict(os.environ, sdk_settings))
        yield E2bClient(server.pid)
