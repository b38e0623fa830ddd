"""Implements `GuestProvider` on a Ray cluster. Ray discovers nodes and detects their failure."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar, cast

import anyio
import anyio.to_thread
import ray

from agentenv.backends.base import Guest, Template, TemplateSpec
from agentenv.backends.processes import ResourceUsage
from agentenv.cluster.node_client import NodeClient, NodeLost, id_counter
from agentenv.cluster.remote_guests import RemoteGuest
from agentenv.cluster.transport import RayTransport
from agentenv.errors import AgentEnvError, BackendError
from agentenv.images.file_view import FileView
from agentenv.network.proxy import EgressProxy
from agentenv.scenario.policy import NetworkPolicy
from agentenv.scheduler.admission import HostCapacity
from agentenv.scheduler.provider import BackendRequirements, GuestProvider
from agentenv.scheduler.transport import Transport
from agentenv.utils.callback_queue import CallbackQueue
from agentenv.utils.task_groups import open_task_group

logger = logging.getLogger("agentenv")
T = TypeVar("T")
_CLOSE_TIMEOUT = 60.0
_EXTRA_CLONE_ATTEMPTS = 2  # Attempts to start a guest, in addition to one per node.


def _connect_to_ray(address: str) -> None:
    """Connect to the cluster at `address`, unless the trainer is already connected to one."""
    if not ray.is_initialized():
        try:
            ray.init(address, logging_level=logging.WARNING)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise BackendError(
                f"cannot connect to a Ray cluster at {address!r}: {error}\n"
                "Start one with `ray start --head`, or pass its address as `cluster`."
            ) from None


def _list_worker_nodes() -> list[dict[str, Any]]:
    """Return the live nodes with CPUs. By convention, a head node that runs no work has none."""
    if not ray.is_initialized():
        return []
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


class ClusterProvider(GuestProvider):
    """Distributes guests over the nodes of a Ray cluster, in proportion to their memory."""

    def __init__(
        self, file_view: FileView, callback_queue: CallbackQueue, log_level: str | None
    ) -> None:
        self._file_view = file_view
        self._callback_queue = callback_queue
        self._log_level = log_level
        self._started_nodes: list[NodeClient] = []
        self._initialized_nodes: list[NodeClient] = []
        self._discovery_lock = anyio.Lock(fast_acquire=True)
        self._handled_loss_count = 0
        self.prepared_images: dict[BackendRequirements, set[str]] = defaultdict(set)

    def list_live_nodes(self) -> list[NodeClient]:
        return [node for node in self._initialized_nodes if not node.is_lost]

    async def _run_on_nodes(
        self, nodes: list[NodeClient], function: Callable[[NodeClient], Awaitable[T]]
    ) -> list[T]:
        """Run `function` on `nodes` concurrently, and return the results of nodes not lost.

        Raises:
            BackendError: There is no result, or `function` raised this error on a node.
        """
        results: list[T] = []
        failure_reasons = ["it has no node with a CPU"]

        async def run_on_node(node: NodeClient) -> None:
            try:
                results.append(await function(node))
            except NodeLost as error:
                failure_reasons.append(f"node {node.name}: {error.reason}")
            except BackendError as error:
                raise type(error)(f"node {node.name}: {error}") from None

        async with open_task_group(wait=True) as task_group:
            for node in nodes:
                task_group.start_soon(run_on_node, node)
        if not results:
            raise BackendError(f"the cluster cannot run guests: {failure_reasons[-1]}")
        return results

    async def start_missing_actors(self) -> None:
        """Start and initialize an actor on each worker node that has none."""
        live_node_ids = {node.id for node in self.list_live_nodes()}
        new_nodes = [
            NodeClient(node_info, self._callback_queue, self._log_level)
            for node_info in await anyio.to_thread.run_sync(_list_worker_nodes)
            if node_info["NodeID"] not in live_node_ids
        ]
        self._started_nodes += new_nodes

        async def initialize_node(node: NodeClient) -> None:
            await node.initialize_node(self._file_view)
            self._initialized_nodes.append(node)

        await self._run_on_nodes(new_nodes, initialize_node)
        self.cpu_count = sum(node.cpu_count for node in self.list_live_nodes())

    def _count_lost_nodes(self) -> int:
        return sum(node.is_lost for node in self._initialized_nodes)

    async def select_least_loaded_node(self) -> NodeClient:
        async with self._discovery_lock:
            # An actor may have died on a live node, and the cluster may have gained nodes.
            if not self.list_live_nodes() or self._count_lost_nodes() > self._handled_loss_count:
                self._handled_loss_count = self._count_lost_nodes()
                try:
                    await self.start_missing_actors()
                except AgentEnvError as error:
                    logger.debug("%s", error)
        if not (nodes := self.list_live_nodes()):
            raise BackendError("every node of the cluster has been lost")
        return min(
            nodes, key=lambda node: (node.guest_count + 1) / max(node.capacity.available_bytes, 1)
        )

    def get_capacity(self) -> HostCapacity:
        capacities = [node.capacity for node in self.list_live_nodes()]
        return HostCapacity(
            *(
                sum(capacity[index] for capacity in capacities)
                for index in range(len(HostCapacity._fields))
            )
        )

    def create_transport(self) -> Transport:
        return RayTransport()

    async def get_backend_name(self, requirements: BackendRequirements) -> str:
        names = set(
            await self._run_on_nodes(
                self.list_live_nodes(), lambda node: node.get_backend_name(requirements)
            )
        )
        if len(names) > 1:
            raise BackendError(
                f"the nodes select different backends, so set backend to one of {sorted(names)}"
            )
        return names.pop()

    async def create_template(
        self, requirements: BackendRequirements, spec: TemplateSpec
    ) -> Template:
        backend_name = await self.get_backend_name(requirements)
        template = _ClusterTemplate(self, requirements._replace(backend=backend_name), spec)
        template.checkpoint_interval = max(
            await self._run_on_nodes(self.list_live_nodes(), template.ensure_on_node)
        )
        return template

    def get_guest_ceiling(self) -> tuple[int, int]:
        nodes = self._initialized_nodes
        return (
            max(node.capacity.available_bytes for node in nodes),
            max(node.cpu_count for node in nodes),
        )

    async def prepare_image(self, requirements: BackendRequirements, image_id: str) -> None:
        requirements = requirements._replace(backend=await self.get_backend_name(requirements))
        await self._run_on_nodes(
            self.list_live_nodes(), lambda node: node.ensure_images(requirements, {image_id})
        )
        self.prepared_images[requirements].add(image_id)

    async def get_private_bytes(self, guests: Sequence[Guest]) -> list[int]:
        return [await cast(RemoteGuest, guest).get_private_bytes() for guest in guests]

    async def get_usage(self, guests: Sequence[Guest]) -> list[ResourceUsage]:
        channels = [cast(RemoteGuest, guest).channel for guest in guests]
        guest_ids_by_node = defaultdict(list)
        for channel in channels:
            guest_ids_by_node[channel.node].append(channel.guest_id)
        usage_by_guest_id: dict[int, ResourceUsage] = {}
        for node, guest_ids in guest_ids_by_node.items():
            with contextlib.suppress(NodeLost):
                usage_by_guest_id |= await node.call("get_usage", guest_ids)
        return [usage_by_guest_id.get(channel.guest_id, ResourceUsage()) for channel in channels]

    def connect_proxy(self, guest: Guest, proxy: EgressProxy) -> None:
        cast(RemoteGuest, guest).connect_proxy(proxy)

    async def set_network_policies(
        self, guest: Guest, policies: Mapping[bytes, NetworkPolicy]
    ) -> None:
        await cast(RemoteGuest, guest).set_network_policies(policies)

    async def list_refused_hosts(self, guest: Guest) -> list[str]:
        return await cast(RemoteGuest, guest).list_refused_hosts()

    async def close(self) -> None:
        async with open_task_group(wait=True) as task_group:
            for node in self._started_nodes:
                task_group.start_soon(node.close, _CLOSE_TIMEOUT)


class _ClusterTemplate(Template):
    """A template that is replicated on every node."""

    def __init__(
        self, cluster: ClusterProvider, requirements: BackendRequirements, spec: TemplateSpec
    ) -> None:
        self._cluster = cluster
        self._template_id = next(id_counter)
        self._requirements = requirements
        self._spec = spec

    async def ensure_on_node(self, node: NodeClient) -> float:
        # The node may have joined after the images were prepared.
        image_ids = self._cluster.prepared_images[self._requirements]
        await node.ensure_images(self._requirements, image_ids)
        return await node.ensure_template(self._template_id, self._requirements, self._spec)

    async def clone(self, name: str) -> Guest:
        for _ in range(len(self._cluster.list_live_nodes()) + _EXTRA_CLONE_ATTEMPTS):
            node = await self._cluster.select_least_loaded_node()
            with contextlib.suppress(NodeLost):
                await self.ensure_on_node(node)
                return await RemoteGuest.clone_from_template(
                    node, self._template_id, name, self._spec
                )
        raise BackendError(f"{name}: every attempt to start its guest failed with a lost node")

    async def close(self) -> None:
        """Do nothing: each node closes its templates when it shuts down."""


@asynccontextmanager
async def open_cluster(
    address: str, file_view: FileView, log_level: str | None
) -> AsyncIterator[ClusterProvider]:
    """Connect to the Ray cluster at `address`, and yield a provider with an actor on each node."""
    await anyio.to_thread.run_sync(_connect_to_ray, address, abandon_on_cancel=True)
    with contextlib.closing(CallbackQueue()) as callback_queue:
        cluster = ClusterProvider(file_view, callback_queue, log_level)
        # Shielded, because stopping the guests after a cancellation still needs callbacks.
        callback_scope = anyio.CancelScope(shield=True)

        async def run_callbacks() -> None:
            with callback_scope:
                await callback_queue.run_forever()

        async with open_task_group() as task_group:
            task_group.start_soon(run_callbacks)
            try:
                await cluster.start_missing_actors()
                yield cluster
            finally:
                with anyio.CancelScope(shield=True):
                    await cluster.close()
                callback_scope.cancel()
