"""A sandbox provider for Inspect: `inspect eval task.py --sandbox agentenv:IMAGE`.

Inspect imports this module through an entry point.
"""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self, overload

from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUserUnsupportedError,
    is_compose_yaml,
    is_dockerfile,
    sandboxenv,
)

from agentenv.errors import ProcessLostError, ScenarioError, UnknownUserError
from agentenv.sandboxes import AsyncSandbox
from agentenv.sandboxes.adapter_options import AdapterOptions
from agentenv.sandboxes.client import ContainerClient
from agentenv.sandboxes.shared_pools import lease_shared_pool
from agentenv.task_envs.compose.project import load_compose

_NOT_FOUND_EXIT_CODE = 127


class SandboxConfig(AdapterOptions, frozen=True):
    """The provider's options: `SandboxEnvironmentSpec("agentenv", SandboxConfig(...))`.

    Attributes:
        image: An image name, an archive, a Dockerfile or its directory, or a Compose file. With
            None, the sandbox has the host's programs.
    """

    image: str | None = None


def _resolve_source(image: str | None, metadata: dict[str, str]) -> dict[str, Any]:
    """Return the arguments of `create` that select the image or the Compose project."""
    if image and is_compose_yaml(image):
        variables = {
            f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value)
            for key, value in metadata.items()
        }
        return {"compose": load_compose(image, variables=os.environ | variables)}
    if image and is_dockerfile(image):
        if Path(image).name != "Dockerfile":
            raise ScenarioError(f"{image}: name it `Dockerfile`, or build it in a Compose file.")
        return {"image": Path(image).parent, "start_entrypoint": True}
    return {"image": image, "start_entrypoint": True}


def _parse_config(
    config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
) -> tuple[SandboxConfig, dict[str, Any]]:
    """Return the provider's options, and the result of `_resolve_source`."""
    match config:
        case SandboxConfig():
            return config, _resolve_source(config.image, metadata)
        case str() | None:
            return SandboxConfig(), _resolve_source(config, metadata)
        case ComposeConfig():
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, "compose.yaml")
                path.write_text(config.model_dump_json(by_alias=True, exclude_none=True))
                return SandboxConfig(), _resolve_source(str(path), metadata)
    raise ScenarioError(f"expected a string or a SandboxConfig, got {type(config).__name__}.")


@sandboxenv(name="agentenv")
class AgentEnvSandboxEnvironment(SandboxEnvironment):  # type: ignore[misc]
    """One container of a sample's sandbox. Its methods implement Inspect's `SandboxEnvironment`."""

    def __init__(
        self,
        sandbox: AsyncSandbox,
        container: ContainerClient,
        exit_stack: contextlib.AsyncExitStack,
    ) -> None:
        super().__init__()
        self.sandbox = sandbox
        self._container = container
        self._exit_stack = exit_stack

    @classmethod
    def config_files(cls) -> list[str]:
        return [
            "compose.yaml",
            "compose.yml",
            "docker-compose.yaml",
            "docker-compose.yml",
            "Dockerfile",
        ]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> SandboxConfig:
        return SandboxConfig.model_validate(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, Self]:
        options, source = _parse_config(config, metadata)
        async with contextlib.AsyncExitStack() as stack:
            pool = await stack.enter_async_context(lease_shared_pool(options.get_pool_options()))
            sandbox = await pool.create(**source, **options.get_create_options())
            await stack.enter_async_context(sandbox)
            exit_stack = stack.pop_all()
        if "compose" not in source:
            return {"default": cls(sandbox, sandbox, exit_stack)}
        # Inspect takes the first entry as the default.
        names = [source["compose"].main_service, *sandbox.service_names]
        return {name: cls(sandbox, sandbox.get_service(name), exit_stack) for name in names}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls)._exit_stack.aclose()

    def _check_guest(self) -> None:
        # Not SandboxUnavailableError, with which Inspect would go on and score the sample.
        if self.sandbox.restart_count:
            raise ProcessLostError("the sample's guest died, and its processes were lost.")

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except UnknownUserError as error:
            raise SandboxUserUnsupportedError(str(error)) from None
        except OSError:
            self._check_guest()  # A lost process may be why a file is missing.
            raise
        self._check_guest()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        try:
            with self._translate_errors():
                result = await self._container.exec(
                    cmd,
                    cwd=cwd,
                    env=env,
                    user=user,
                    stdin=input or b"",
                    timeout=timeout,
                    max_output_bytes=SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
                )
        except FileNotFoundError as error:
            return ExecResult(False, _NOT_FOUND_EXIT_CODE, "", str(error))
        stdout, stderr = (data.decode(errors="replace") for data in (result.stdout, result.stderr))
        if result.timed_out:
            message = f"the command timed out after {timeout} s"
            raise SandboxTimeoutError(message, stdout + stderr, reason="command")
        return ExecResult(result.exit_code == 0, result.exit_code, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with self._translate_errors():
            await self._container.write_file(file, contents, user=user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        max_bytes = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            with self._translate_errors():
                data = await self._container.read_file(file, user=user, max_bytes=max_bytes)
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
            raise OutputLimitExceededError(limit, truncated_output=None) from None
        return data.decode() if text else data
