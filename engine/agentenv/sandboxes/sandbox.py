"""The async classes for a sandbox and for a snapshot of one."""

import errno
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import anyio.to_thread

from agentenv.errors import SnapshotError
from agentenv.sandboxes import arguments, networking, services, snapshot_state
from agentenv.sandboxes.arguments import SandboxPath
from agentenv.sandboxes.client import ContainerClient
from agentenv.sandboxes.engine import SnapshotHandle
from agentenv.sandboxes.job import create_reply_error
from agentenv.sandboxes.options import NETWORK_KEYS, validate_options
from agentenv.sandboxes.process import AsyncProcess
from agentenv.scenario.policy import NetworkPolicy


class SandboxUsage(NamedTuple):
    """`cpu_seconds` and `memory_bytes` include the guest's own. `disk_bytes` has been written."""

    cpu_seconds: float
    memory_bytes: int
    disk_bytes: int


class AsyncSnapshot:
    """A sandbox's state, for `pool.create(snapshot=...)`. It is closed when it is dropped."""

    def __init__(self, handle: SnapshotHandle) -> None:
        self._handle = handle

    @property
    def has_processes(self) -> bool:
        """Whether it holds running processes, and not only files."""
        return self._handle.state.has_processes

    async def save(self, directory: SandboxPath) -> None:
        """Store the snapshot in `directory`, for `load_snapshot`, and keep its image in the store.

        Raises:
            SnapshotError: It has processes.
            OSError: `directory` cannot be written.
        """
        path, engine = Path(arguments.check_text("directory", directory)), self._handle.engine
        if self.has_processes:
            raise SnapshotError(
                "a snapshot that has processes cannot be saved. Take it with "
                "include_processes=False."
            )
        with engine.track_call(), self._handle.use_state() as state:
            archive = await engine.ensure_archive(state)
            await anyio.to_thread.run_sync(snapshot_state.write_snapshot, state, archive, path)

    async def close(self) -> None:
        """Free the snapshot's storage. The sandboxes that were created from it keep running."""
        await self._handle.release()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self.close()


class AsyncSandbox(ContainerClient):
    """An isolated container, from `AsyncSandboxPool.create`. It is closed when it is dropped.

    If its guest dies, the calls and processes in progress raise `ProcessLostError`, and it
    continues with its files.
    """

    def __repr__(self) -> str:
        return f"<sandbox {self.id}{' (closed)' * self.is_closed}>"

    @property
    def id(self) -> str:
        return self._machine.name

    @property
    def image_id(self) -> str:
        return self._machine.image.id

    @property
    def user(self) -> str:
        """The default user of its processes and file operations."""
        return self._machine.spec.task.container.user or "root"

    @property
    def cwd(self) -> str:
        """The default working directory."""
        return self._machine.spec.task.container.working_directory.rstrip("/") or "/"

    @property
    def env(self) -> dict[str, str]:
        """The image's environment variables, with those of the `env` option."""
        return dict(self._machine.spec.task.container.env_vars)

    @property
    def memory_mb(self) -> int:
        return self._machine.limits.memory_bytes >> 20

    @property
    def disk_mb(self) -> int:
        return self._machine.options.disk_mb

    @property
    def vcpu_count(self) -> float:
        return self._machine.options.vcpu_count

    @property
    def host_pid(self) -> int:
        """The id of the guest's process or its VMM, on the machine that runs it."""
        return self._machine.guest.process.pid

    @property
    def restart_count(self) -> int:
        """How often its guest has been lost and replaced."""
        return self._machine.restart_count

    @property
    def is_paused(self) -> bool:
        return self._machine.is_paused

    @property
    def is_closed(self) -> bool:
        return self._machine.is_closed

    def list_processes(self) -> list[AsyncProcess]:
        """Return the running processes of `spawn`, including those that a fork has inherited."""
        entries = list(self._machine.session.processes.values())
        return [AsyncProcess(self._handle, *entry) for entry in entries if entry[0].pid is not None]

    def get_process(self, pid: int) -> AsyncProcess:
        """Return one of `list_processes`, or raise ProcessLookupError."""
        for process in self.list_processes():
            if process.pid == pid:
                return process
        raise ProcessLookupError(errno.ESRCH, f"no spawned process has the pid {pid!r}")

    @property
    def service_names(self) -> list[str]:
        """Its Compose services, including the main one. Each comes after its dependencies."""
        project = self._machine.options.compose
        return list(project.services) if project else []

    def _check_service_name(self, name: str) -> str:
        if name not in self.service_names:
            raise KeyError(f"the sandbox's services are {self.service_names}, got {name!r:.100}")
        return name

    def get_service(self, name: str) -> ContainerClient:
        """Return the process and file methods for a Compose service, or raise KeyError."""
        return ContainerClient(self._handle, self._check_service_name(name))

    async def read_service_log(self, name: str) -> bytes:
        """Return the last 64 KiB of the stdout and stderr of a service's command."""
        log = await self._machine.call("read_service_log", self._check_service_name(name))
        if not isinstance(log, str):
            raise create_reply_error("an invalid log")
        return log.encode(errors="replace")

    async def stop_service(self, name: str) -> None:
        """Kill all processes of a service. Its files remain, and new commands can run in it."""
        await self._machine.call("stop_service", self._check_service_name(name))

    async def start_services(self) -> None:
        """Start the services that were stopped or lost with a guest, and wait until they are ready.

        Raises:
            ServiceError: A service did not start or become healthy, or has exited with an error.
        """
        if self.service_names:
            await services.start_services(self._machine)

    async def _take_snapshot(self, include_processes: bool) -> SnapshotHandle:
        engine, machine = self._handle.engine, self._machine

        async def capture_state() -> SnapshotHandle:
            state = await snapshot_state.capture_state(machine, include_processes)
            return SnapshotHandle(engine, state)

        return await machine.run_operation(capture_state)

    async def snapshot(self, *, include_processes: bool = True) -> AsyncSnapshot:
        """Capture the sandbox, which continues unchanged. It may be paused.

        Args:
            include_processes: If False, capture only the files, which is always possible.

        Raises:
            SnapshotError: Processes are running, and the backend is not Firecracker.
        """
        return AsyncSnapshot(await self._take_snapshot(include_processes))

    async def fork(self, count: int = 1, *, include_processes: bool = True) -> list[AsyncSandbox]:
        """Return `count` independent copies, once the pool has capacity for all of them.

        Args:
            count: The number of copies.
            include_processes: If False, copy only the files, which is always possible.

        Raises:
            SnapshotError: Processes are running, and the backend is not Firecracker.
            CapacityError: The copies could never be open together with this sandbox.
        """
        engine, count = self._handle.engine, arguments.check_integer("count", count, 1)
        engine.check_fork_count(self._machine, count)
        async with AsyncSnapshot(handle := await self._take_snapshot(include_processes)):
            options = handle.state.options.model_copy(update={"start_entrypoint": False})
            handles = await engine.create_machines(options, handle.state, count)
            return list(map(AsyncSandbox, handles))

    async def pause(self) -> None:
        """Stop its processes and their timeouts. Process and file calls wait until `resume`.

        A paused microVM is written to disk, and uses no memory.
        """
        await self._machine.set_paused(True)

    async def resume(self) -> None:
        """Continue after `pause`. Idempotent."""
        await self._machine.set_paused(False)

    @property
    def network_policy(self) -> NetworkPolicy:
        return self._machine.options.network_policy

    async def set_network(
        self,
        network: str = "none",
        allowed_domains: Sequence[str] = (),
        denied_domains: Sequence[str] = (),
    ) -> None:
        """Replace the network policy, and close the open connections that it does not allow.

        The arguments are the options of `create`. The sandbox may be paused.

        Raises:
            ScenarioError: An argument is invalid.
        """
        values = dict(
            zip(NETWORK_KEYS, (network or "none", allowed_domains, denied_domains), strict=True)
        )
        await networking.set_network(self._machine, validate_options(values, NETWORK_KEYS))

    async def get_refused_hosts(self) -> list[str]:
        """Return up to 100 hosts that were refused since `set_network` or the guest's start.

        A sandbox that was created without network records them only after `set_network`.
        """
        if self._machine.is_closed:
            raise self._machine.create_closed_error()
        return await self._machine.provider.list_refused_hosts(self._machine.guest)

    async def get_usage(self) -> SandboxUsage:
        """Measure the sandbox's resource usage."""
        if not isinstance(disk_bytes := await self._machine.call("measure_disk_usage"), int):
            raise create_reply_error("an invalid disk usage")
        (usage,) = await self._machine.provider.get_usage([self._machine.guest])
        return SandboxUsage(usage.cpu_seconds, usage.memory_bytes, disk_bytes)

    async def close(self) -> None:
        """Kill its processes and remove its files. Calls in progress raise `SandboxClosedError`."""
        self._machine.request_close()
        await self._machine.stopped.wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self.close()
