"""Runs template builds, from the request and its uploads to the stored snapshot."""

import asyncio
import secrets
import shutil
import time
from collections.abc import AsyncIterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import pydantic

from agentenv.serving.e2b.background import BackgroundTasks
from agentenv.serving.e2b.build_steps import BuildStep, StepRunner
from agentenv.serving.e2b.errors import ApiError, create_unsupported_error, translate_error
from agentenv.serving.e2b.launcher import LaunchConfig, Launcher, LiveSandbox, StartCommand
from agentenv.serving.e2b.messages import Message, format_time
from agentenv.serving.e2b.settings import E2bSettings
from agentenv.serving.e2b.storage import SnapshotStore, generate_id, translate_storage_errors
from agentenv.serving.e2b.templates import BASE_TEMPLATE, Build, Template, TemplateStore

_SDK_DEFAULT_IMAGE = "e2bdev/base"
_MAX_RUNNING_BUILDS = 8
_MAX_UNFINISHED_BUILDS = 1024
_BUILD_TIMEOUT = 3600  # It applies to the client's uploads, and again to the steps.
_LOG_RETENTION_SECONDS = 600
_MAX_LOGGED_CHARACTERS = 256 << 10
_LOG_ENTRY_OVERHEAD = 100


class BuildDefinition(Message):
    from_image: str | None = None
    from_template: str | None = None
    from_image_registry: Any = None
    steps: list[BuildStep] = pydantic.Field(default_factory=list, max_length=1000)
    start_cmd: str | None = None
    ready_cmd: str | None = None


@dataclass
class BuildLog:
    entries: list[dict[str, str]] = field(default_factory=list)
    step: str = "base"  # `base`, a step's number from 1, or `finalize`.
    _character_count: int = 0

    def add_entry(self, message: str) -> None:
        entry = {"timestamp": format_time(time.time()), "level": "info", "step": self.step}
        self.entries.append(entry | {"message": message})

    def add_output(self, text: str) -> None:
        for line in text.splitlines():
            if self._character_count > _MAX_LOGGED_CHARACTERS:
                return
            self._character_count += len(line) + _LOG_ENTRY_OVERHEAD
            is_last = self._character_count > _MAX_LOGGED_CHARACTERS
            self.add_entry("The rest of the output is omitted." if is_last else line)


@dataclass
class _Job:
    """A build that has not finished."""

    template: Template
    build: Build
    tags: list[str]
    expiry_timer: asyncio.TimerHandle | None = None
    cancel_scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)


class TemplateBuilder:
    def __init__(
        self,
        templates: TemplateStore,
        snapshots: SnapshotStore,
        launcher: Launcher,
        settings: E2bSettings,
        background: BackgroundTasks,
        upload_directory: Path,
    ) -> None:
        self._templates = templates
        self._snapshots = snapshots
        self._launcher = launcher
        self._settings = settings
        self._background = background
        self._upload_directory = upload_directory
        self._jobs: dict[str, _Job] = {}  # By the build's id.
        self._slots = anyio.Semaphore(_MAX_RUNNING_BUILDS)
        # The SDK's uploads name a template and not a build, so its unfinished builds share them.
        self._archives_by_template_id: dict[str, dict[str, Path]] = {}
        self._upload_sizes: dict[Path, int] = {}
        self._upload_tokens: dict[str, str] = {}  # By the template's id.
        self.logs: dict[str, BuildLog] = {}  # By the build's id.
        shutil.rmtree(upload_directory)
        upload_directory.mkdir(0o700)

    def request_build(
        self, name: str, tags: list[str], limits: LaunchConfig
    ) -> tuple[Template, Build]:
        if len(self._jobs) >= _MAX_UNFINISHED_BUILDS:
            raise ApiError(429, f"the server has {_MAX_UNFINISHED_BUILDS:,} unfinished builds")
        template = self._templates.find_or_add(name)
        build = Build(config=limits)
        template.builds[build.id] = build
        job = self._jobs[build.id] = _Job(template, build, tags)
        job.expiry_timer = self._background.start_later(_BUILD_TIMEOUT, partial(self._expire, job))
        self._archives_by_template_id.setdefault(template.id, {})
        self._upload_tokens.setdefault(template.id, secrets.token_hex(32))
        return template, build

    def get_upload_token(self, template_id: str) -> str | None:
        """Return the token for uploads, which exists while the template has an unfinished build."""
        return self._upload_tokens.get(template_id)

    def has_archive(self, template_id: str, files_hash: str) -> bool:
        return files_hash in self._archives_by_template_id.get(template_id, ())

    async def store_archive(
        self, template_id: str, files_hash: str, chunks: AsyncIterable[bytes]
    ) -> None:
        """Store the files of a COPY step. The host never parses them."""
        path = self._upload_directory / generate_id()
        self._upload_sizes[path] = 0
        try:
            with translate_storage_errors():
                async with await anyio.open_file(path, "xb") as file:
                    async for chunk in chunks:
                        self._upload_sizes[path] += len(chunk)
                        if sum(self._upload_sizes.values()) > self._settings.max_upload_mb << 20:
                            raise ApiError(
                                413,
                                "the unfinished builds' files exceed the server's --max-upload-mb",
                            )
                        await file.write(chunk)
            # A build may be reading an earlier upload with this hash, so that one is kept.
            self._archives_by_template_id.get(template_id, {}).setdefault(files_hash, path)
        finally:
            if self._archives_by_template_id.get(template_id, {}).get(files_hash) != path:
                self._remove_upload(path)

    def _remove_upload(self, path: Path) -> None:
        del self._upload_sizes[path]
        path.unlink(missing_ok=True)

    def start_build(self, build: Build, definition: BuildDefinition) -> None:
        if build.status != "waiting":
            raise ApiError(400, f"the build's status is {build.status}, so it cannot be started")
        job = self._jobs[build.id]
        build.status = "building"
        self.logs[build.id] = BuildLog()
        self._background.start(partial(self._run_job, job, definition))

    def cancel_builds(self, template: Template) -> None:
        for job in list(self._jobs.values()):
            if job.template is template:
                job.cancel_scope.cancel()
                if job.build.status == "waiting":
                    self._remove_job(job)

    async def _expire(self, job: _Job) -> None:
        if job.build.status == "waiting":
            self._remove_job(job)
            await self._record_failure(job, "base", f"it was not started within {_BUILD_TIMEOUT} s")

    def _remove_job(self, job: _Job) -> None:
        del self._jobs[job.build.id]
        if job.expiry_timer:
            job.expiry_timer.cancel()
        if not any(other.template is job.template for other in self._jobs.values()):
            del self._upload_tokens[job.template.id]
            for path in self._archives_by_template_id.pop(job.template.id).values():
                self._remove_upload(path)

    async def _record_failure(self, job: _Job, step: str, message: str) -> None:
        job.build.status, job.build.finished_at = "error", time.time()
        job.build.error = {"message": message, "step": step}
        await self._templates.save(job.template)

    async def _run_job(self, job: _Job, definition: BuildDefinition) -> None:
        log = self.logs[job.build.id]

        async def remove_log() -> None:
            del self.logs[job.build.id]

        try:
            with job.cancel_scope:
                async with self._slots:
                    job.cancel_scope.deadline = anyio.current_time() + _BUILD_TIMEOUT
                    job.build.config = await self._build_snapshot(job, definition, log)
            if job.cancel_scope.cancelled_caught:
                raise ApiError(400, f"the build did not finish within {_BUILD_TIMEOUT} s")
            await self._templates.finish_build(job.template, job.build, job.tags)
        except Exception as error:
            await self._record_failure(job, log.step, str(translate_error(error)))
        finally:
            self._remove_job(job)
            self._background.start_later(_LOG_RETENTION_SECONDS, remove_log)

    async def _start_base(self, definition: BuildDefinition, limits: LaunchConfig) -> LiveSandbox:
        options = self._settings.network_limit.to_options()
        if definition.from_image_registry:
            raise create_unsupported_error("a client's registry credentials")
        if definition.from_image and definition.from_image != _SDK_DEFAULT_IMAGE:
            image_id = await self._launcher.resolve_client_image(definition.from_image)
            return await self._launcher.start_from_image(image_id, limits, **options)
        _, base = self._templates.get_ready_build(definition.from_template or BASE_TEMPLATE)
        config = base.config.override_limits(limits.cpu_count, limits.memory_mb)
        config.disk_mb = max(config.disk_mb, limits.disk_mb)
        return await self._launcher.start_from_snapshot(config, **options)

    async def _build_snapshot(
        self, job: _Job, definition: BuildDefinition, log: BuildLog
    ) -> LaunchConfig:
        live = await self._start_base(definition, job.build.config)
        config = live.config
        try:
            runner = StepRunner(
                live, self._archives_by_template_id[job.template.id], log.add_output
            )
            for number, step in enumerate(definition.steps, 1):
                log.step = str(number)
                description = f"{step.type} {' '.join(step.args).strip():.200}"
                log.add_entry(f"[{number}/{len(definition.steps)}] {description}")
                try:
                    await runner.run_step(step)
                except Exception as error:
                    raise ApiError(400, f"{description}: {translate_error(error)}") from None
            log.step = "finalize"
            if definition.start_cmd or definition.ready_cmd:
                config.start = StartCommand(
                    command=definition.start_cmd,
                    ready_command=definition.ready_cmd,
                    env_vars=runner.env_vars,
                )
            await live.get_home_directory(config.user)  # An unknown user fails the build.
            # Each sandbox runs the start command, so the snapshot must not have its effects.
            snapshot = await live.sandbox.snapshot(include_processes=False)
            config.snapshot_id = await self._snapshots.add(snapshot)
            try:
                await live.run_start_command()
            except BaseException:
                await self._snapshots.remove(config.snapshot_id)
                raise
        finally:
            await live.close()
        return config
