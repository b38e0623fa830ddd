"""The host resources that all of an engine's guests share, and the client of its reaper."""

import contextlib
import itertools
import logging
import os
import secrets
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread
from anyio.abc import TaskGroup

from agentenv.backends import cgroups, processes
from agentenv.backends.fork_client import (
    ForkServerClient,
    ForkServerLost,
    ForkServerTimeout,
    kill_and_wait,
    wait_for_exit,
)
from agentenv.backends.limits import LimitEnforcer
from agentenv.backends.output import OutputDrain
from agentenv.backends.processes import Process
from agentenv.backends.reaper import remove_cgroup, remove_guest_tree, remove_tree
from agentenv.errors import BackendError
from agentenv.images.tools import build_helper_command
from agentenv.utils import lock_files
from agentenv.utils.disk_directory import find_disk_directory
from agentenv.utils.task_groups import open_task_group
from agentenv_guest.system import linux
from agentenv_guest.system.fork_server import HandlerResult

logger = logging.getLogger("agentenv")
REAPER_TIMEOUT = 60.0


def get_helper_env_vars() -> dict[str, str]:
    """Return only the variables that a helper needs to start, so that it inherits no secret."""
    names = ("PATH", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE")
    return {"LANG": "C.UTF-8"} | {name: os.environ[name] for name in names if name in os.environ}


class Host:
    """One engine's reaper, scratch directory, cgroup, limit enforcer and output drain."""

    task_group: TaskGroup  # Set by `open_host`, which cancels it on exit.

    def __init__(self) -> None:
        name = f"agentenv-{secrets.token_hex(6)}"
        parent_cgroup = cgroups.find_delegated_cgroup()
        self.scratch_directory = Path(tempfile.gettempdir(), name).resolve()
        self.cgroup = parent_cgroup / name if parent_cgroup else None
        self.limit_enforcer = LimitEnforcer(self.cgroup)
        self.output_drain = OutputDrain()
        self.reaper = ForkServerClient()
        self._name_counter = itertools.count()
        self._reaper_timed_out = False

    def generate_name(self) -> str:
        """Return a name that is unique within the scratch directory."""
        return f"g{next(self._name_counter)}"

    @cached_property
    def volumes_directory(self) -> Path:
        """The directory for the files that tasks write. Call `create_volumes_directory` first."""
        location = find_disk_directory()
        return location / self.scratch_directory.name if location else self._fallback_directory

    @property
    def _fallback_directory(self) -> Path:
        return self.scratch_directory / "volumes"

    @property
    def has_disk_volumes(self) -> bool:
        """Whether `volumes_directory` is on a local disk, and so can hold overlays' writes."""
        return self.volumes_directory != self._fallback_directory

    async def create_volumes_directory(self) -> None:
        """Create `volumes_directory`, which the reaper removes. Idempotent."""
        with contextlib.suppress(ForkServerLost):  # The next process start reports that.
            await self.call_reaper("create_directory", str(self.volumes_directory))

    async def start_process(
        self,
        argv: list[str],
        fds: Sequence[int],
        env_vars: dict[str, str],
        working_directory: Path | str = "/",
        jail_files: dict[str, str] | None = None,
    ) -> Process:
        """Start a program as a child of the reaper.

        Args:
            argv: The program's path and arguments.
            fds: `fds[0]` becomes its stdout and stderr. The others are numbered from 3.
            env_vars: Its entire environment.
            working_directory: Its working directory.
            jail_files: For Firecracker's jailer: the files to mount in `working_directory`, as
                source paths by name. All but `reaper.WRITABLE_JAIL_FILES` are read-only.

        Raises:
            BackendError: The reaper died or timed out, or could not fork.
        """
        try:
            pid, (pidfd,) = await self.call_reaper(
                "run", argv, env_vars, str(working_directory), jail_files or {}, fds=fds
            )
        except ForkServerLost as error:
            reason = str(error) or "was killed"
            raise BackendError(f"the engine's reaper process {reason}") from None
        # The pidfd has no pid if the program exited immediately and has already been reaped.
        return Process.from_pidfd(pidfd)._replace(pid=pid)

    def owns_process(self, pidfd: int) -> bool:
        """Return whether the process of `pidfd` is a descendant of this engine's reaper."""
        return Process.from_pidfd(os.dup(pidfd)).descends_from(self._reaper_popen.pid)

    async def stop_process(self, process: Process) -> int | None:
        """Kill a process from `start_process`, and return its exit code, or None if unknown."""
        await kill_and_wait(process)
        try:
            exit_code: int | None = (await self.call_reaper("reap", process.pid))[0]
        except ForkServerLost:
            return None
        return exit_code

    async def call_reaper(self, *request: Any, fds: Sequence[int] = ()) -> HandlerResult:
        """Send a request to the reaper and return its reply. Kill the reaper on a timeout."""
        try:
            return await self.reaper.send_request(*request, timeout=REAPER_TIMEOUT, fds=fds)
        except ForkServerTimeout as error:
            await self._kill_reaper(str(error))
            raise

    async def _kill_reaper(self, reason: str) -> None:
        """Kill an unresponsive reaper and its descendants."""
        logger.warning("the engine's reaper process %s, so it is killed", reason)
        self._reaper_timed_out = True
        # While the reaper exists it adopts orphans, so every descendant can still be found.
        self._reaper_process.send_signal(signal.SIGSTOP)
        killed: set[Process] = set()
        while survivors := self._find_reaper_descendants() - killed:
            for process in survivors:
                process.kill()
            killed |= survivors
        self._reaper_process.kill()
        for process in (self._reaper_process, *killed):
            await kill_and_wait(process)

    def _find_reaper_descendants(self) -> set[Process]:
        descendants = processes.ProcessTable().list_tree([self._reaper_process])[1:]
        return {Process(stat.pid, stat.start_time) for stat in descendants}

    async def stop_reaper(self) -> None:
        """Have the reaper clean up and exit. If it times out, clean up in this process."""
        with contextlib.closing(self.reaper), contextlib.suppress(ForkServerLost):
            await self.call_reaper("quit")
        if not await wait_for_exit(self._reaper_process, REAPER_TIMEOUT):
            await self._kill_reaper(f"did not exit within {REAPER_TIMEOUT:g} s")
        self._reaper_popen.poll()
        if self._reaper_timed_out:
            await anyio.to_thread.run_sync(self._remove_scratch_and_cgroup)

    def _remove_scratch_and_cgroup(self) -> None:
        if volumes_directory := vars(self).get("volumes_directory"):
            remove_guest_tree(str(volumes_directory))
        remove_tree(str(self.scratch_directory))
        # After a failure the lock file remains, so that `agentenv doctor` lists what is left.
        with contextlib.suppress(OSError):
            remove_cgroup(str(self.cgroup or ""))
            if not self.scratch_directory.exists():
                lock_files.get_lock_path(self.scratch_directory).unlink()

    def start_reaper(self) -> None:
        with self.reaper.server_socket as server_socket, ExitStack() as stack:
            owner_pidfd = linux.open_pidfd(os.getpid())
            stack.callback(os.close, owner_pidfd)
            fds = (server_socket.fileno(), owner_pidfd)
            arguments = [*map(str, fds), str(self.scratch_directory), str(self.cgroup or "")]
            self._reaper_popen = subprocess.Popen(
                [*build_helper_command("agentenv.backends.reaper"), *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                env=get_helper_env_vars(),
                start_new_session=True,  # Ctrl-C reaches only the trainer, which shuts down.
            )
        self._reaper_process = Process.from_pidfd(linux.open_pidfd(self._reaper_popen.pid))


@asynccontextmanager
async def open_host() -> AsyncIterator[Host]:
    """Yield a started `Host`. On exit, kill its processes and remove its directory and cgroup."""
    host = Host()
    host.start_reaper()
    try:
        try:
            await host.call_reaper("ping")
        except ForkServerLost as error:
            reason = f"it {error}" if str(error) else "see its error above"
            raise BackendError(f"the engine's reaper process did not start: {reason}") from None
        with lock_files.share_lock(host.scratch_directory):
            async with open_task_group() as task_group:
                host.task_group = task_group
                task_group.start_soon(host.output_drain.run)
                yield host
    finally:
        with anyio.CancelScope(shield=True):
            await host.stop_reaper()
        host.output_drain.close()
