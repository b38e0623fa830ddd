"""Defines the trainer's client for the `NodeActor` on one Ray node."""

import itertools
import logging
import math
import os
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from agentenv.backends.base import TemplateSpec
from agentenv.backends.channel import GuestLost, wait_with_timeout
from agentenv.cluster import file_transfer
from agentenv.cluster.node_actor import NodeActor
from agentenv.images.cache import compute_fingerprint
from agentenv.images.file_view import FileView
from agentenv.images.store import StoredImage, open_workspace
from agentenv.images.transfer import export_image
from agentenv.scheduler.admission import HostCapacity
from agentenv.scheduler.plan import get_host_env_vars
from agentenv.scheduler.provider import BackendRequirements
from agentenv.utils.callback_queue import CallbackQueue

logger = logging.getLogger("agentenv")
id_counter = itertools.count(1)  # Ids of guests, templates and forwarders. `NodeActor` reserves 0.
_MAX_CONCURRENT_CALLS = 100_000  # Each supervisor's blocking read occupies one call.
_GUESTS_WITH_FILES_TTL_SECONDS = 5.0
_DEFAULT_CALL_TIMEOUT = 3600.0  # Long enough to extract an image.
# Ray would otherwise kill the process reaper with the actor, before the reaper has cleaned up.
_ACTOR_ENV_VARS = {"RAY_kill_child_processes_on_worker_exit": "false"}


class NodeLost(GuestLost):
    """A node's actor has died or does not respond, so all of its guests are lost."""

    def __init__(self, reason: object = "") -> None:
        super().__init__()
        self.reason = str(reason).strip().partition("\n")[0]


class NodeClient:
    """Starts a `NodeActor` on one node, and calls its methods by name.

    `capacity` and `cpu_count` are set by `initialize_node`.
    """

    capacity: HostCapacity
    cpu_count: int

    def __init__(
        self, node_info: dict[str, Any], callback_queue: CallbackQueue, log_level: str | None
    ) -> None:
        self.id: str = node_info["NodeID"]
        self.name = f"{node_info['NodeManagerAddress']} ({self.id[:8]})"
        self.guest_count = 0
        self.is_lost = False
        self._memory_bytes: float = node_info["Resources"].get("memory", float("inf"))
        self._callback_queue = callback_queue
        self._actor: Any = ray.remote(NodeActor).options(
            num_cpus=0,
            max_concurrency=_MAX_CONCURRENT_CALLS,
            scheduling_strategy=NodeAffinitySchedulingStrategy(self.id, soft=False),
            runtime_env={"env_vars": _ACTOR_ENV_VARS},
        ).remote(log_level)  # fmt: skip
        self._run_future = self.start_call("run")
        self._waiter_events: set[anyio.Event] = set()
        self._setup_lock = anyio.Lock()
        self._node_requirements: dict[BackendRequirements, BackendRequirements] = {}
        self._checkpoint_intervals: dict[int, float] = {}  # By template id.
        self._prepared_images: dict[BackendRequirements, set[str]] = defaultdict(set)
        self._guests_with_files: set[int] = set()
        self._guests_with_files_expiry = -math.inf

    def start_call(self, method_name: str, *arguments: Any) -> Future[Any]:
        """Start a call of an actor method, and return its future. Thread-safe."""
        future: Future[Any]
        # If Ray is not initialized, a call would reconnect or start a new cluster.
        if ray.is_initialized():
            future = getattr(self._actor, method_name).remote(*arguments).future()
        else:
            reason = "the trainer has shut Ray down"
            self.mark_lost(reason)
            future = Future()
            future.set_exception(NodeLost(reason))
        return future

    def _kill_actor(self) -> None:
        if ray.is_initialized():
            ray.kill(self._actor)

    def get_result(self, future: Future[Any]) -> Any:
        """Block until `future` is done, and return its result or raise the actor's exception."""
        try:
            return future.result()
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            self.mark_lost(error)
            raise NodeLost(error) from None

    async def wait_for_result(self, future: Future[Any]) -> Any:
        """Wait asynchronously for `future`. Raises NodeLost if the node is lost first."""
        if not (future.done() or self.is_lost):
            done_event = anyio.Event()
            self._waiter_events.add(done_event)
            future.add_done_callback(lambda _: self._callback_queue.post(done_event.set))
            try:
                await done_event.wait()
            finally:
                self._waiter_events.remove(done_event)
        if not future.done():
            raise NodeLost
        return self.get_result(future)

    async def call(
        self, method_name: str, *arguments: Any, timeout: float = _DEFAULT_CALL_TIMEOUT
    ) -> Any:
        """Call an actor method. If it exceeds `timeout`, mark the node lost and raise NodeLost."""
        if self.is_lost:
            raise NodeLost
        future = self.start_call(method_name, *arguments)
        try:
            return await wait_with_timeout(timeout, self.wait_for_result, future)
        except GuestLost as error:
            if future.done():
                raise
            self.mark_lost(f"it {error}")
            raise NodeLost(error) from None

    def mark_lost(self, reason: object) -> None:
        """Kill the actor, and fail every call that is waiting for it. Thread-safe."""
        if not self.is_lost:
            self.is_lost = True
            logger.warning("node %s is lost: %s", self.name, NodeLost(reason).reason)
            self._kill_actor()
            self._callback_queue.post(self._wake_waiters)

    def _wake_waiters(self) -> None:
        for done_event in self._waiter_events:
            done_event.set()

    async def initialize_node(self, file_view: FileView) -> None:
        """Check the node's version, read its capacity, and give it the trainer's code."""
        capacity, self.cpu_count = await self.call("handshake", version("agentenv-engine"))
        self.capacity = capacity._replace(
            available_bytes=int(min(capacity.available_bytes, self._memory_bytes))
        )
        code_paths = await anyio.to_thread.run_sync(file_transfer.list_code_paths, file_view)
        path_prefix = await self._transfer_files(code_paths, is_code=True)
        user_paths = [
            os.path.realpath(path)
            for path in file_view.python_path
            if not file_view.is_library(path)
        ]
        import_directories = [
            path_prefix + path for path in dict.fromkeys([*user_paths, *file_view.sources])
        ]
        await self.call(
            "configure_paths",
            path_prefix + file_view.working_directory,
            import_directories,
            file_view.private_paths,
        )

    async def _transfer_files(self, paths: list[str], is_code: bool = False) -> str:
        """Send `paths` unless the node has them, and return their prefix on the node."""
        fingerprint = await anyio.to_thread.run_sync(compute_fingerprint, paths)
        if await self.call("has_files", paths, fingerprint):
            return ""
        if is_code:
            file_transfer.check_code_size(paths)
        name = f"transfer-{next(id_counter)}"

        def send_chunk(chunk: bytes) -> None:
            self.get_result(self.start_call("receive_chunk", name, chunk))

        await anyio.to_thread.run_sync(
            file_transfer.send_archive, paths, send_chunk, abandon_on_cancel=True
        )
        path_prefix: str = await self.call("extract_archive", name)
        return path_prefix

    async def _transfer_tree(self, path: str | Path) -> str:
        """Make a file or directory available on the node, and return its path there."""
        path = os.path.realpath(path)
        tree_paths = await anyio.to_thread.run_sync(file_transfer.list_tree_paths, path)
        return await self._transfer_files(tree_paths) + path

    async def _transfer_image(self, image_id: str) -> None:
        """Add an image to the node's store, sending only the layers that the node lacks."""
        if await self.call("has_image", image_id):
            return
        image = StoredImage(image_id)
        layer_ids = [layer.id for layer in await anyio.to_thread.run_sync(image.list_layers)]
        missing_ids = await self.call("list_missing_layers", layer_ids)
        with open_workspace() as directory:
            await anyio.to_thread.run_sync(export_image, image, missing_ids, directory)
            await self.call("import_image", await self._transfer_tree(directory))

    async def _transfer_assets(self, requirements: BackendRequirements) -> BackendRequirements:
        """Transfer images and mounts, and return `requirements` with the node's paths."""
        if requirements not in self._node_requirements:
            for image_id in requirements.assets.image_ids:
                await self._transfer_image(image_id)
            mounts = [
                (mount_point, await self._transfer_tree(source_path))
                for mount_point, source_path in requirements.assets.mounts
            ]
            assets = requirements.assets._replace(mounts=tuple(mounts))
            self._node_requirements[requirements] = requirements._replace(assets=assets)
        return self._node_requirements[requirements]

    async def get_backend_name(self, requirements: BackendRequirements) -> str:
        async with self._setup_lock:
            name: str = await self.call(
                "get_backend_name", await self._transfer_assets(requirements)
            )
        return name

    async def ensure_images(self, requirements: BackendRequirements, image_ids: set[str]) -> None:
        """Transfer and prepare those of `image_ids` that the node's backend does not have yet."""
        prepared_ids = self._prepared_images[requirements]
        for image_id in image_ids - prepared_ids:
            async with self._setup_lock:
                await self._transfer_image(image_id)
                node_requirements = await self._transfer_assets(requirements)
            await self.call("prepare_image", node_requirements, image_id)
            prepared_ids.add(image_id)

    async def ensure_template(
        self, template_id: int, requirements: BackendRequirements, spec: TemplateSpec
    ) -> float:
        """Create the template unless the node has it, and return its `checkpoint_interval`."""
        if template_id not in self._checkpoint_intervals:
            async with self._setup_lock:
                if template_id not in self._checkpoint_intervals:
                    node_requirements = await self._transfer_assets(requirements)
                    node_spec = await self._create_node_spec(spec)
                    self._checkpoint_intervals[template_id] = await self.call(
                        "create_template", template_id, node_requirements, node_spec
                    )
        return self._checkpoint_intervals[template_id]

    async def _create_node_spec(self, spec: TemplateSpec) -> TemplateSpec:
        kernel, rootfs = [
            path and Path(await self._transfer_tree(path))
            for path in (spec.kernel_image, spec.rootfs_image)
        ]
        # The node substitutes its own values for the variables that depend on the host.
        env_vars = dict(spec.env_vars.items() - get_host_env_vars().items())
        return replace(spec, env_vars=env_vars, kernel_image=kernel, rootfs_image=rootfs)

    async def may_have_files(self, guest_id: int) -> bool:
        """Return whether a guest may have new files. One cached call covers all guests."""
        if anyio.current_time() > self._guests_with_files_expiry:
            self._guests_with_files = await self.call("list_guests_with_files")
            self._guests_with_files_expiry = anyio.current_time() + _GUESTS_WITH_FILES_TTL_SECONDS
        return guest_id in self._guests_with_files

    async def close(self, timeout: float) -> None:
        try:
            await self.call("close", timeout=timeout)
            await wait_with_timeout(timeout, partial(self.wait_for_result, self._run_future))
        except GuestLost:
            pass
        finally:
            self.is_lost = True
            self._kill_actor()
