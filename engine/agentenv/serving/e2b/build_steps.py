"""Runs the steps of a template build. All of them run in the build's sandbox."""

import posixpath
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Literal

import anyio
import pydantic

from agentenv.serving.e2b.errors import ApiError
from agentenv.serving.e2b.launcher import LiveSandbox
from agentenv.serving.e2b.messages import Message
from agentenv.serving.e2b.storage import generate_id
from agentenv.utils.task_groups import open_task_group

FilesHash = Annotated[str, pydantic.Field(pattern=r"^[0-9a-f]{1,128}$")]
_MAX_OUTPUT_TAIL_BYTES = 2000
_OUTPUT_TIMEOUT = 1
_GLOB_PATTERN = re.compile(r"[*?\[{]")
# In double quotes, all that is special apart from the expansion of variables.
_SHELL_SPECIAL_PATTERN = re.compile(r'[\\"`]|\$(?=\()')
# The archive has paths that are relative to the build context. As in Docker, a directory's contents
# are merged into the destination, whose own mode and owner do not change.
_COPY_SCRIPT = """
set -e
staging=$1 source=$1/files/$2 destination=$3 owner=$4 mode=$5
trap 'cd / && rm -rf "$staging"' EXIT
mkdir "$staging/files"
tar -xf "$staging/archive" -C "$staging/files"
rm "$staging/archive"
chown -Rh "$owner" "$staging/files"
[ -z "$mode" ] || chmod -R "$mode" "$staging/files"
if [ -d "$source" ] && [ ! -L "$source" ]; then
    [ -d "$destination" ] || { mkdir -p "$destination"; chown "$owner" "$destination"; }
    cd "$source"
    find . -mindepth 1 -maxdepth 1 -exec sh -c 'cp -af "$@" "$0"' "$destination/" {} +
else
    case $destination in */) mkdir -p "$destination" ;; *) mkdir -p "${destination%/*}/" ;; esac
    cp -af "$source" "$destination"
fi
"""


class BuildStep(Message):
    type: Literal["RUN", "COPY", "ENV", "WORKDIR", "USER"]
    args: Annotated[list[str], pydantic.Field(min_length=1)]
    files_hash: FilesHash | None = None

    @pydantic.model_validator(mode="after")
    def _check_arguments(self) -> BuildStep:
        if self.type == "ENV" and len(self.args) % 2:
            raise ValueError("ENV needs pairs of a name and a value")
        if self.type == "COPY" and not (len(self.args) >= 2 and self.files_hash):
            raise ValueError("COPY needs a source, a destination and a filesHash")
        return self


def _get_static_prefix(source: str) -> str:
    """Return the part of a COPY source that comes before its first component with a wildcard."""
    if match := _GLOB_PATTERN.search(source):
        source = posixpath.dirname(source[: match.start()])
    return posixpath.normpath(source)


class StepRunner:
    """Applies steps to `live` and its config."""

    def __init__(
        self, live: LiveSandbox, archives: dict[str, Path], log: Callable[[str], None]
    ) -> None:
        self._live = live
        self._archives = archives
        self._log = log
        self.env_vars: dict[str, str] = {}  # As in E2B, sandboxes do not get these.

    async def _run_command(self, command: str | Sequence[str], user: str | None = None) -> None:
        options = await self._live.get_process_options(user, env_vars=self.env_vars)
        tail = b""
        async with await self._live.sandbox.spawn(command, stdin=False, **options) as process:
            async with open_task_group() as task_group:

                async def limit_wait_for_output() -> None:
                    # A process that the step leaves running may keep the pipes open.
                    await process.wait()
                    task_group.cancel_scope.deadline = anyio.current_time() + _OUTPUT_TIMEOUT

                task_group.start_soon(limit_wait_for_output)
                async for chunk in process:
                    tail = (tail + chunk.data)[-_MAX_OUTPUT_TAIL_BYTES:]
                    self._log(chunk.data.decode(errors="replace"))
            status = await process.wait()
        if status.exit_code:
            limits = "".join(f", having reached {name}" for name in status.reached_limits)
            output = tail.decode(errors="replace").strip()
            raise ApiError(400, f"exit status {status.exit_code}{limits}: {output}")

    async def _expand_variables(self, text: str) -> str:
        if "$" not in text:
            return text
        quoted_text = _SHELL_SPECIAL_PATTERN.sub(r"\\\g<0>", text)
        result = await self._live.sandbox.exec(
            f'printf %s "{quoted_text}"',
            max_output_bytes=1 << 20,
            **await self._live.get_process_options(cwd="/", env_vars=self.env_vars),
        )
        if result.exit_code:
            raise ApiError(400, f"cannot expand the variables in {text!r:.200}")
        return result.stdout.decode(errors="replace")

    async def _resolve_path(self, text: str) -> str:
        path = await self._expand_variables(text)
        user = self._live.config.user
        if not path.startswith("~"):
            path = posixpath.join(await self._live.resolve_path(None, user), path)
        return await self._live.resolve_path(path, user)

    async def _get_owner(self, user: str) -> str:
        """Return an argument of `chown` that also sets the group."""
        if ":" in user:
            return user
        result = await self._live.sandbox.exec(
            ["id", "-g"], user=user, cwd="/", max_output_bytes=20
        )
        return f"{user}:{result.stdout.decode(errors='replace').strip()}"

    async def _copy_files(self, step: BuildStep) -> None:
        source, destination, user, mode = [*step.args, "", ""][:4]
        if (archive := self._archives.get(step.files_hash or "")) is None:
            raise ApiError(400, f"the files of {source!r:.200} were not uploaded")
        staging_directory = f"/.e2b-copy-{generate_id()}"
        await self._live.sandbox.upload(archive, f"{staging_directory}/archive")
        is_directory = destination.endswith("/") or posixpath.basename(destination) == "."
        arguments = [
            staging_directory,
            _get_static_prefix(source),
            await self._resolve_path(destination) + "/" * is_directory,
            await self._get_owner(await self._expand_variables(user) or self._live.config.user),
            await self._expand_variables(mode),
        ]
        await self._run_command(["sh", "-c", _COPY_SCRIPT, "sh", *arguments], "root")

    async def run_step(self, step: BuildStep) -> None:
        config = self._live.config
        match step.type:
            case "RUN":
                await self._run_command(step.args[0], step.args[1] if step.args[1:] else None)
            case "COPY":
                await self._copy_files(step)
            case "ENV":
                values = [await self._expand_variables(value) for value in step.args[1::2]]
                self.env_vars |= zip(step.args[::2], values, strict=True)
            case "USER":
                config.user = await self._expand_variables(step.args[0])
            case "WORKDIR":
                path = await self._resolve_path(step.args[0])
                if await self._live.sandbox.make_directory(path, user="root"):
                    await self._run_command(
                        ["chown", await self._get_owner(config.user), path], "root"
                    )
                config.cwd = path
