"""Starts sandboxes from images and stored snapshots, with the user and defaults that E2B has."""

import contextlib
import logging
import posixpath
import re
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import anyio
import pydantic

from agentenv.errors import UnknownUserError
from agentenv.images import sources, store
from agentenv.images.background import run_image_operation
from agentenv.sandboxes import AsyncSandbox, AsyncSandboxPool
from agentenv.serving.e2b.background import BackgroundTasks
from agentenv.serving.e2b.commands import Command, CommandTable
from agentenv.serving.e2b.errors import ApiError
from agentenv.serving.e2b.settings import E2bSettings
from agentenv.serving.e2b.storage import SnapshotStore
from agentenv.serving.e2b.watchers import DirectoryWatcher

logger = logging.getLogger("agentenv")
DEFAULT_USER = "user"
_MAX_PASSWD_BYTES = 1 << 20
_READY_TIMEOUT = 300
_READY_INTERVAL = 0.1
# The SDK gives each Dockerfile with a CMD the ready command `sleep 20`. E2B runs that once for a
# template, and here it would delay every sandbox.
_FIXED_DELAY_PATTERN = re.compile(r"sleep [\d.]+")
# It edits the files directly, because many images have no `useradd`. It fails at `chown` where the
# container has only one user id.
_ADD_USER_SCRIPT = """
grep -qs '^user:' /etc/passwd && exit
id=1000
while grep -qs "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
set -e
mkdir -p /home/user /etc/sudoers.d
chown $id:$id /home/user
echo "user:x:$id:$id::/home/user:/bin/bash" >>/etc/passwd
echo "user:x:$id:" >>/etc/group
[ ! -f /etc/shadow ] || echo 'user:*:::::::' >>/etc/shadow
umask 337
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
"""


class StartCommand(pydantic.BaseModel):
    command: str | None
    ready_command: str | None
    env_vars: dict[str, str]


class LaunchConfig(pydantic.BaseModel):
    """What a template, a snapshot or a paused sandbox needs to start a sandbox."""

    snapshot_id: str = ""
    cpu_count: int
    memory_mb: int
    disk_mb: int
    user: str = "root"
    cwd: str | None = None  # None is the home directory of each command's user.
    start: StartCommand | None = None

    def get_limits(self) -> dict[str, Any]:
        return {"vcpu_count": self.cpu_count, "memory_mb": self.memory_mb, "disk_mb": self.disk_mb}

    def override_limits(self, cpu_count: int | None, memory_mb: int | None) -> LaunchConfig:
        return self.model_copy(
            update={
                "cpu_count": cpu_count or self.cpu_count,
                "memory_mb": memory_mb or self.memory_mb,
            }
        )


def get_default_config(settings: E2bSettings) -> LaunchConfig:
    return LaunchConfig(cpu_count=1, memory_mb=settings.memory_mb, disk_mb=settings.disk_mb)


class LiveSandbox:
    """A sandbox that has a guest, with the state that E2B's in-guest daemon would hold."""

    def __init__(
        self, sandbox: AsyncSandbox, config: LaunchConfig, background: BackgroundTasks
    ) -> None:
        self.sandbox = sandbox
        self.config = config
        self.background = background
        self.commands = CommandTable(background)
        self.watchers: dict[str, DirectoryWatcher] = {}
        self.request_count = 0
        self._home_directories = {"root": "/root"}

    async def get_home_directory(self, user: str) -> str:
        name = user.partition(":")[0]
        if name not in self._home_directories:
            passwd = b""
            with contextlib.suppress(FileNotFoundError):
                passwd = await self.sandbox.read_file(
                    "/etc/passwd", user="root", max_bytes=_MAX_PASSWD_BYTES
                )
            for fields in (line.split(":") for line in passwd.decode(errors="replace").split("\n")):
                if len(fields) >= 6 and name in (fields[0], fields[2]):
                    self._home_directories[name] = fields[5]
                    break
            else:
                if not name.isdigit():
                    raise UnknownUserError(f"the sandbox has no user {name!r:.100}")
        return self._home_directories.get(name, "/")

    async def resolve_path(self, path: str | None, user: str) -> str:
        """Return an absolute path. As in E2B, a relative one starts at the user's home."""
        if "\0" in (path := path or self.config.cwd or "~"):
            raise ApiError(400, f"the path {path!r:.200} has a null character")
        if not path.startswith("/"):
            relative_path = path[2:] if path == "~" or path.startswith("~/") else path
            path = f"{await self.get_home_directory(user)}/{relative_path}"
        return posixpath.normpath("/" + path.lstrip("/"))

    async def get_process_options(
        self,
        user: str | None = None,
        cwd: str | None = None,
        env_vars: dict[str, str] | None = None,
    ) -> dict[str, Any]:
        """Return the `user`, `cwd` and `env` of a process, with the defaults applied."""
        user = user or self.config.user
        name = user.partition(":")[0]
        return {
            "user": user,
            "cwd": await self.resolve_path(cwd, user),
            "env": {"USER": name, "LOGNAME": name} | (env_vars or {}),
        }

    async def run_start_command(self) -> None:
        """Start the template's start command, and wait until its ready command succeeds."""
        if not (start := self.config.start):
            return
        options = await self.get_process_options(env_vars=start.env_vars)
        process = None
        if start.command:
            process = await self.sandbox.spawn(start.command, stdin=False, **options)
            self.commands.add(Command(process, "start_cmd"))
        if not start.ready_command or _FIXED_DELAY_PATTERN.fullmatch(start.ready_command):
            return
        with anyio.move_on_after(_READY_TIMEOUT):
            while (await self.sandbox.exec(start.ready_command, **options)).exit_code:
                if process and (status := process.exit_status) and status.exit_code:
                    raise ApiError(400, f"the start command exited with status {status.exit_code}")
                await anyio.sleep(_READY_INTERVAL)
            return
        raise ApiError(400, f"the ready command did not succeed within {_READY_TIMEOUT} s")

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self.sandbox.close()

    @contextlib.asynccontextmanager
    async def close_on_error(self) -> AsyncIterator[None]:
        try:
            yield
        except BaseException:
            await self.close()
            raise


class Launcher:
    def __init__(
        self,
        pool: AsyncSandboxPool,
        snapshots: SnapshotStore,
        settings: E2bSettings,
        background: BackgroundTasks,
    ) -> None:
        self._pool = pool
        self._snapshots = snapshots
        self._settings = settings
        self._background = background

    async def resolve_client_image(self, name: str) -> str:
        """Return the store's id for an image that a client named. The name is never a path."""
        registry = store.normalize_name(name).partition("/")[0]
        if registry in self._settings.registries:
            return (await run_image_operation(partial(sources.find_or_pull_image, name))).id
        if image := await run_image_operation(partial(sources.find_cached_image, name)):
            return image.id
        raise ApiError(
            403,
            f"the server's store has no image {name}, and the server may not pull from "
            f"{registry}. Its operator can run `agentenv image import`, or add "
            f"--registry {registry}",
        )

    async def start_from_image(
        self, image_id: str | None, limits: LaunchConfig, **options: Any
    ) -> LiveSandbox:
        """Start a sandbox and add E2B's default user. None is the operator's `--image`."""
        sandbox = await self._pool.create(image_id, **limits.get_limits(), **options)
        config = LaunchConfig(
            cpu_count=limits.cpu_count, memory_mb=limits.memory_mb, disk_mb=limits.disk_mb
        )
        live = LiveSandbox(sandbox, config, self._background)
        async with live.close_on_error():
            result = await sandbox.exec(["sh", "-c", _ADD_USER_SCRIPT], user="root", timeout=60)
        if result.exit_code:
            reason = result.stderr.decode(errors="replace").strip()
            logger.warning(
                "the image's default user is not `user`, as adding it failed: %.200r", reason
            )
        config.user = (
            DEFAULT_USER if sandbox.user == "root" and not result.exit_code else sandbox.user
        )
        config.cwd = None if sandbox.cwd in ("/", "/root") else sandbox.cwd
        return live

    async def start_from_snapshot(self, config: LaunchConfig, **options: Any) -> LiveSandbox:
        """Start a sandbox with the stored files, but not yet its start command."""
        async with self._snapshots.open(config.snapshot_id) as snapshot:
            sandbox = await self._pool.create(snapshot=snapshot, **config.get_limits(), **options)
        return LiveSandbox(sandbox, config.model_copy(), self._background)
