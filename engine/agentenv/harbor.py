"""An environment provider for Harbor: `harbor run --env agentenv.harbor:Environment`.

Pass AgentENV options, such as `backend` and `network`, with `--environment-kwarg`.
"""

import contextlib
from pathlib import Path
from typing import Annotated, Any, Literal

import anyio.to_thread
from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments import definition
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode
from harbor.models.task.config import NetworkPolicy as HarborNetworkPolicy
from pydantic import BeforeValidator, NonNegativeInt

from agentenv.errors import ProcessLostError, ScenarioError, UnknownUserError, UsageError
from agentenv.sandboxes import AsyncSandbox, AsyncSandboxPool
from agentenv.sandboxes.adapter_options import AdapterOptions, split_commas
from agentenv.sandboxes.client import ContainerClient
from agentenv.sandboxes.shared_pools import lease_shared_pool
from agentenv.scenario.model import Options as EngineOptions
from agentenv.scenario.policy import NetworkPolicy
from agentenv.task_envs import gpu_requests, harbor_compose
from agentenv.task_envs.harbor_settings import EnvironmentSection
from agentenv_guest.tasks import LOG_DIRECTORIES

_MIN_TASK_SIZE_MB = 1024
_START_FAILURE_EXIT_CODE = 126  # As from `docker exec`.


class Options(AdapterOptions, EnvironmentOptions, frozen=True):  # type: ignore[misc]
    """The keys of `--environment-kwarg`. A limit given here replaces the task's."""

    gpus: Literal["all"] | Annotated[tuple[NonNegativeInt, ...], BeforeValidator(split_commas)] = ()


async def _run_command(
    container: ContainerClient, command: str, timeout_sec: int | None, **options: Any
) -> ExecResult:
    try:
        result = await container.exec(command, timeout=timeout_sec or None, **options)
    except (OSError, UnknownUserError) as error:
        return ExecResult(stdout="", stderr=str(error), return_code=_START_FAILURE_EXIT_CODE)
    if result.timed_out:
        raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
    return ExecResult(
        stdout=result.stdout.decode(errors="replace"),
        stderr=result.stderr.decode(errors="replace"),
        return_code=result.exit_code,
    )


class Environment(BaseEnvironment):  # type: ignore[misc]
    """A Harbor environment that runs in a sandbox. Concurrent trials share one pool.

    Its methods implement Harbor's `BaseEnvironment`, and `Options` lists its keyword arguments.
    """

    options_model = Options
    options: Options

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._sandbox: AsyncSandbox | None = None
        self._exit_stack = contextlib.AsyncExitStack()
        super().__init__(*args, **kwargs)

    @staticmethod
    def type() -> str:
        return "agentenv"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            network_allowlist_ipv6_cidrs=True,
            dynamic_network_policy=True,
            docker_compose=True,
            gpus=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(fractional_cpus=True)

    def _defer_to_start(self) -> None:
        """Do nothing. Harbor's constructor calls this, and an error there aborts the whole job."""

    _maybe_resolve_task_env = _validate_definition = _validate_resource_mode_support = (
        _defer_to_start
    )
    _validate_tpu_support = _validate_windows_support = _defer_to_start

    def _validate_task(self) -> None:
        super()._maybe_resolve_task_env()
        super()._validate_resource_mode_support()
        super()._validate_tpu_support()
        super()._validate_windows_support()
        if self._host_mounts:
            targets = ", ".join(mount["target"] for mount in self._host_mounts)
            raise ScenarioError(f"AgentENV does not support Harbor's `mounts`, got {targets}.")
        for policy in (self.network_policy, *self._phase_network_policies):
            self._convert_network_policy(policy)

    def _is_undeclared(self, policy: HarborNetworkPolicy) -> bool:
        """Return whether `policy` is public only because that is Harbor's default."""
        declared_keys = self.task_env_config.model_fields_set
        return policy.network_mode == NetworkMode.PUBLIC and "network_mode" not in declared_keys

    def _convert_network_policy(self, policy: HarborNetworkPolicy) -> NetworkPolicy:
        """Return the sandbox's policy, or raise `ScenarioError` if the user allows less."""
        user_policy = self.options.get_network_policy()
        if policy.network_mode == NetworkMode.PUBLIC:
            if self.options.network == "public" or self._is_undeclared(policy):
                return user_policy
            raise ScenarioError(
                "the task needs the public network: pass `--environment-kwarg network=public`."
            )
        task_policy = NetworkPolicy.from_options("none", policy.allowed_hosts)
        if missing_hosts := ",".join(task_policy.list_excess(user_policy)):
            raise ScenarioError(
                "the task needs hosts that are not allowed: "
                f"pass `--environment-kwarg allowed_domains={missing_hosts}`."
            )
        return task_policy

    async def _apply_network_policy(self, network_policy: HarborNetworkPolicy) -> None:
        policy = self._convert_network_policy(network_policy)
        await self._get_sandbox().set_network(**policy.to_options())

    async def _check_refused_hosts(self) -> None:
        """Fail a trial whose task turns out to use the public network that it did not declare."""
        if self.options.network or not self._is_undeclared(self.network_policy):
            return
        if refused_hosts := ", ".join(await self._get_sandbox().get_refused_hosts()):
            raise ScenarioError(
                f"the task has Harbor's default of a public network, and was refused "
                f"{refused_hosts}. Pass `--environment-kwarg network=public`, add the hosts to "
                "`allowed_domains`, or pass `network=none` to accept refusals."
            )

    def _get_sandbox(self) -> AsyncSandbox:
        if self._sandbox is None:
            raise UsageError("the environment is not running: call start() first.")
        return self._sandbox

    def _get_service(self, service: str | None) -> ContainerClient:
        return self._get_sandbox().get_service(service or MAIN_SERVICE_NAME)

    def _get_limits(self) -> dict[str, Any]:
        sizes = {"memory_mb": self._effective_memory_mb, "disk_mb": self._effective_storage_mb}
        limits = {name: max(size, _MIN_TASK_SIZE_MB) for name, size in sizes.items() if size}
        return limits | {"vcpu_count": self._effective_cpus}

    async def _get_gpu_options(self) -> dict[str, Any]:
        """Return the pool options for the GPUs that the task requests."""
        if not (gpu_count := self._effective_gpus):
            return {}
        if not (gpus := self.options.gpus):
            raise ScenarioError("the task needs a GPU: pass `--environment-kwarg gpus=all`.")
        options = EngineOptions.model_validate({"gpus": gpus})
        gpu_types = self.task_env_config.gpu_types
        models = await anyio.to_thread.run_sync(gpu_requests.list_allowed_models, options)
        if model := gpu_requests.find_rejected_model(gpu_types, models):
            raise ScenarioError(f"the task accepts the GPUs {gpu_types}, but `gpus` has {model!r}.")
        return {"gpus": gpus, "gpus_per_sandbox": gpu_count}

    async def _resolve_source(self, pool: AsyncSandboxPool, force_build: bool) -> dict[str, Any]:
        """Return the arguments of `create` that select the task's image or Compose project."""
        directory, image = self.environment_dir.resolve(), self.task_env_config.docker_image
        if (directory / definition.DOCKERFILE_NAME).exists() and (force_build or not image):
            image = await pool.build_image(directory, no_cache=force_build)
        project = harbor_compose.read_project(
            directory.parent,
            directory,
            EnvironmentSection(docker_image=image),
            self._startup_env(),
            extra_files=self.extra_docker_compose_paths,
        )
        return {"compose": project} if project else {"image": image, "start_entrypoint": True}

    async def start(self, force_build: bool) -> None:
        self._validate_task()
        lease = lease_shared_pool(self.options.get_pool_options() | await self._get_gpu_options())
        async with contextlib.AsyncExitStack() as stack:
            pool = await stack.enter_async_context(lease)
            options = self._get_limits() | self.options.get_create_options()
            options |= self._convert_network_policy(self.network_policy).to_options()
            options |= await self._resolve_source(pool, force_build)
            sandbox = await pool.create(env=self._startup_env(), **options)
            self._sandbox = await stack.enter_async_context(sandbox)
            self._exit_stack = stack.pop_all()
        # A sandbox that is created closed records refused hosts only after this.
        await self._apply_network_policy(self.network_policy)
        if workdir := self.task_env_config.workdir:
            await sandbox.make_directory(workdir, user="root")
        await self.ensure_dirs(self._mount_targets(writable_only=True) or LOG_DIRECTORIES)
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        """Close the sandbox. Its files are deleted whatever the value of `delete`."""
        self._sandbox = None
        await self._exit_stack.aclose()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Run a shell command in the main service.

        Raises:
            RuntimeError: The command timed out.
            ProcessLostError: The guest has died since the environment started.
            ScenarioError: The task used a network that the user has not opened.
        """
        sandbox = self._get_sandbox()
        result = await _run_command(
            sandbox,
            command,
            timeout_sec,
            cwd=cwd or self.task_env_config.workdir,
            env=self._merge_env(env),
            user=self._resolve_user(user),
        )
        if sandbox.restart_count:  # Grading without its servers would blame the agent.
            raise ProcessLostError("the trial's guest died, and its processes were lost.")
        await self._check_refused_hosts()
        return result

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._get_sandbox().upload(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._get_sandbox().upload(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._get_sandbox().download(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._get_sandbox().download(source_dir, target_dir)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        container = self._get_service(service)
        return await _run_command(container, command, timeout_sec, cwd=cwd, env=env, user=user)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await self._get_service(service).download(source_path, target_path)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self._get_service(service).download(source_dir, target_dir)

    async def stop_service(self, service: str) -> None:
        await self._get_sandbox().stop_service(service)
