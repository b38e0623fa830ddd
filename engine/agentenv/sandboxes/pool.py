"""The async pool, from which sandboxes are created."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import anyio.to_thread

from agentenv.errors import ArgumentTypeError, ScenarioError, SnapshotError, UsageError
from agentenv.images import sources
from agentenv.images.background import run_image_operation
from agentenv.images.sources import ImageSource
from agentenv.sandboxes import arguments, services, snapshot_state
from agentenv.sandboxes.arguments import SandboxPath
from agentenv.sandboxes.engine import Engine, SnapshotHandle, open_engine
from agentenv.sandboxes.options import (
    CREATE_KEYS,
    INHERITED_KEYS,
    POOL_KEYS,
    SandboxOptions,
    apply_overrides,
    validate_options,
)
from agentenv.sandboxes.sandbox import AsyncSandbox, AsyncSnapshot
from agentenv.sandboxes.snapshot_state import SnapshotState
from agentenv.task_envs.compose.project import ComposeProject


class AsyncSandboxPool:
    """Creates sandboxes that share one engine. Any task of its event loop may use it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def backend(self) -> str:
        """The backend that runs the sandboxes: "sandbox" or "firecracker"."""
        return self._engine.planner.backend

    @property
    def sandbox_count(self) -> int:
        """The number of sandboxes that hold resources, including those that start or stop.

        Spare sandboxes are not counted.
        """
        return sum(not machine.is_spare for machine in self._engine.machines)

    async def _add_services(self, options: SandboxOptions, compose: Any) -> SandboxOptions:
        async def get_image_id(source: ImageSource) -> str:
            return (await self._engine.planner.resolve_image(source)).id

        with self._engine.track_call():
            project = await services.load_project(compose)
            main = project.get_main()
            if options.image:
                main = main._replace(image_source=options.image)
                project = project._replace(services=project.services | {project.main_service: main})
            project = await services.resolve_images(project, get_image_id)
        update: dict[str, Any] = {"compose": project}
        if image_id := project.get_main().image_source:
            update["image"] = image_id
        return options.model_copy(update=update)

    async def create(
        self,
        image: SandboxPath | None = None,
        *,
        snapshot: AsyncSnapshot | None = None,
        compose: ComposeProject | SandboxPath | None = None,
        **options: Any,
    ) -> AsyncSandbox:
        """Start a sandbox, once the pool has capacity for it.

        Args:
            image: An image's name or id, an archive, or a directory that has a Dockerfile. The
                default is the pool's, or else the host's programs.
            snapshot: The state to start from. Its options replace the pool's as the defaults.
            compose: A Compose file, or a result of `load_compose`. The sandbox is its main service,
                and is returned once all services are ready.
            **options: `memory_mb`, `disk_mb`, `vcpu_count`, `cpu_limit`, `cpus`, `max_processes`,
                `env`, `user`, `cwd`, `start_entrypoint` and the network options. None is unset.

        Raises:
            ScenarioError: An option is unknown or invalid.
            CapacityError: The sandbox could never fit.
            ImageError: The image cannot be pulled or built.
            ServiceError: A service did not start or become healthy.
        """
        engine, overrides = self._engine, validate_options(options | {"image": image}, CREATE_KEYS)
        if compose is not None:
            if snapshot is not None:
                raise ScenarioError("compose: a snapshot has its own services, so pass only one.")
            overrides = await self._add_services(overrides, compose)
        if snapshot is None:
            handles = await engine.create_machines(apply_overrides(engine.options, overrides), None)
            return AsyncSandbox(handles[0])
        if not isinstance(snapshot, AsyncSnapshot):
            raise ArgumentTypeError(f"snapshot: expected a snapshot, got {snapshot!r:.100}")
        if snapshot._handle.engine is not engine:
            raise UsageError(
                "snapshot: it belongs to another pool. Use `save` and `load_snapshot`."
            )
        if image is not None:
            raise ScenarioError("image: a snapshot has its own image, so pass only one of them.")
        with snapshot._handle.use_state() as state:
            defaults = state.options.model_copy(update={"start_entrypoint": False})
            (handle,) = await engine.create_machines(apply_overrides(defaults, overrides), state)
            return AsyncSandbox(handle)

    async def build_image(self, source: SandboxPath, *, no_cache: bool = False) -> str:
        """Pull, import or build an image, and return an id that `create` accepts as `image`.

        Args:
            source: As for the `image` of `create`.
            no_cache: Whether to run every step of a Dockerfile again.

        Raises:
            ImageError: The image cannot be pulled or built.
        """
        image_source = validate_options({"image": source}, CREATE_KEYS).image
        if image_source is None:
            raise ArgumentTypeError("source: expected an image name or a path, got None")
        with self._engine.track_call():
            if no_cache:
                rebuild = partial(sources.resolve_image, image_source, no_cache=True)
                image_source = (await run_image_operation(rebuild)).id
            return (await self._engine.planner.resolve_image(image_source)).id

    async def load_snapshot(self, directory: SandboxPath) -> AsyncSnapshot:
        """Return the snapshot that `save` has stored in `directory`, from any pool or backend.

        Raises:
            SnapshotError: The directory does not hold a complete snapshot.
            ImageError: The snapshot's image is not in this host's store.
        """
        engine, path = self._engine, Path(arguments.check_text("directory", directory))
        with engine.track_call():
            image, values, compose, archive = await anyio.to_thread.run_sync(
                snapshot_state.read_snapshot, path
            )
            try:
                stored_options = validate_options(values, INHERITED_KEYS)
            except ScenarioError as error:
                raise SnapshotError(f"the snapshot in {path} is invalid: {error}") from None
            await engine.planner.resolve_image(image.id)
            update = {key: getattr(stored_options, key) for key in INHERITED_KEYS}
            update["compose"] = compose
            state = SnapshotState(engine.options.model_copy(update=update), image, archive=archive)
            return AsyncSnapshot(SnapshotHandle(engine, state))


@asynccontextmanager
async def open_sandbox_pool(**options: Any) -> AsyncIterator[AsyncSandboxPool]:
    """Yield a pool, under trio or asyncio. On exit, close all of its sandboxes and snapshots.

    Args:
        **options: The options of `make` that apply to a pool, and defaults for those of `create`.

    Raises:
        ScenarioError: An option is unknown or invalid.
        BackendError: The backend cannot run here.
    """
    pool_options = validate_options(options, POOL_KEYS)
    pool_options.check_gpu_options()
    update = {"env": pool_options.env_vars | pool_options.env, "env_vars": {}}
    async with open_engine(pool_options.model_copy(update=update)) as engine:
        yield AsyncSandboxPool(engine)
