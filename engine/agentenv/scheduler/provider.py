"""Defines `GuestProvider`, which supplies guests to a manager, and its local implementation."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple

import anyio
import anyio.to_thread
from anyio.abc import TaskGroup

from agentenv.backends import cgroups, processes
from agentenv.backends.base import Backend, Guest, Template, TemplateSpec
from agentenv.backends.egress import EgressListener
from agentenv.backends.host import Host, open_host
from agentenv.backends.processes import ResourceUsage
from agentenv.backends.selection import start_backend
from agentenv.errors import BackendError, ImageError
from agentenv.images.assets import GuestAssets
from agentenv.images.file_view import FileView
from agentenv.images.store import StoredImage
from agentenv.network.proxy import EgressProxy
from agentenv.scenario.policy import NetworkPolicy
from agentenv.scheduler import admission
from agentenv.scheduler.admission import HostCapacity
from agentenv.scheduler.transport import EpollTransport, Transport
from agentenv.task_envs.catalog import TaskCatalog
from agentenv.task_envs.image_builder import ImageBuilder
from agentenv.task_envs.task_service import TaskService
from agentenv.utils import settings
from agentenv.utils.shared_jobs import SharedJobs
from agentenv.utils.task_groups import open_task_group, sleep_after_work

_LIMIT_CHECK_INTERVAL_SECONDS = 0.25


class BackendRequirements(NamedTuple):
    """What an env group requires of a backend. Groups with equal requirements share one."""

    backend: str  # The value of the `backend` option.
    assets: GuestAssets
    needs_egress: bool


class GuestProvider(ABC):
    """Runs guests, on this host or on the nodes of a cluster.

    Attributes:
        cpu_count: The number of CPUs available to guests.
    """

    cpu_count: int

    @abstractmethod
    def get_capacity(self) -> HostCapacity:
        """Return the resources available to guests. Thread-safe."""

    @abstractmethod
    def create_transport(self) -> Transport:
        """Return a new transport for this provider's guests. The caller must close it."""

    @abstractmethod
    async def get_backend_name(self, requirements: BackendRequirements) -> str:
        """Select and start a backend, unless one is already running for `requirements`.

        Args:
            requirements: What the backend must support.

        Returns:
            The backend's name.

        Raises:
            BackendError: No backend meets `requirements`.
        """

    @abstractmethod
    async def create_template(
        self, requirements: BackendRequirements, spec: TemplateSpec
    ) -> Template:
        """Create a template from which guests can be cloned.

        Args:
            requirements: What the backend must support.
            spec: The configuration of the template and its clones.

        Returns:
            The template. The caller must close it.

        Raises:
            BackendError: No backend meets `requirements`.
            GuestException: The warm-up env's constructor raised an exception.
            GuestLost: The template died or timed out while starting.
        """

    @abstractmethod
    def get_guest_ceiling(self) -> tuple[int, int]:
        """Return the most memory, in bytes, and the most CPUs that one guest could have."""

    @abstractmethod
    async def prepare_image(self, requirements: BackendRequirements, image_id: str) -> None:
        """Make a stored image usable in the guests of a backend. Idempotent.

        Args:
            requirements: Those of the backend.
            image_id: An image that the caller has locked.

        Raises:
            AgentEnvError: The image cannot be transferred or converted.
        """

    async def create_task_service(
        self, requirements: BackendRequirements, catalog: TaskCatalog
    ) -> TaskService:
        """Return a service that gives guests the tasks of `catalog`, and builds their images.

        Args:
            requirements: Those of the guests' backend.
            catalog: The tasks.

        Returns:
            The service, which runs until the provider is closed.

        Raises:
            BackendError: The provider's guests cannot reach a service in this process.
            ImageError: An image of a task that was started before a save has been removed.
        """
        raise BackendError(
            "this save has tasks whose images are built on demand, which a cluster does not "
            "support. Load it without `cluster`."
        )

    @abstractmethod
    async def get_private_bytes(self, guests: Sequence[Guest]) -> list[int]:
        """Measure the memory that each guest shares with no other, with its `unmeasured_bytes`.

        Args:
            guests: Running guests of this provider.

        Returns:
            One byte count per guest.
        """

    @abstractmethod
    async def get_usage(self, guests: Sequence[Guest]) -> list[ResourceUsage]:
        """Measure the resource usage of each guest.

        Args:
            guests: Guests of this provider.

        Returns:
            One measurement per guest.
        """

    @abstractmethod
    def connect_proxy(self, guest: Guest, proxy: EgressProxy) -> None:
        """Serve a guest's egress connections until its egress listener closes.

        Args:
            guest: A guest of this provider.
            proxy: The proxy that applies the guest's network policies.
        """

    @abstractmethod
    async def set_network_policies(
        self, guest: Guest, policies: Mapping[bytes, NetworkPolicy]
    ) -> None:
        """Call `EgressProxy.set_policies` on the proxy that serves `guest`, if there is one."""

    @abstractmethod
    async def list_refused_hosts(self, guest: Guest) -> list[str]:
        """Call `EgressProxy.list_refused_hosts` on the proxy that serves `guest`, or return []."""


class LocalProvider(GuestProvider):
    """Runs guests on this host."""

    file_view: FileView

    def __init__(self, host: Host, task_group: TaskGroup, exit_stack: ExitStack) -> None:
        self.host = host
        self.cpu_count = math.ceil(min(settings.count_usable_cpus(), cgroups.get_cpu_quota()))
        self._task_group, self._exit_stack = task_group, exit_stack
        self._backends: dict[BackendRequirements, Backend] = {}
        self._proxies: dict[EgressListener | None, EgressProxy] = {}
        self._image_builder = ImageBuilder(task_group, exit_stack)
        self._image_preparations = SharedJobs[tuple[Backend, str], None](task_group, ImageError)

    def get_capacity(self) -> HostCapacity:
        return admission.get_host_capacity()

    def create_transport(self) -> Transport:
        return EpollTransport()

    async def _get_or_start_backend(self, requirements: BackendRequirements) -> Backend:
        if requirements not in self._backends:
            for image in map(StoredImage, requirements.assets.image_ids):
                self._exit_stack.enter_context(image.acquire_lock())
            self._backends[requirements] = await start_backend(
                requirements.backend,
                self.host,
                self.file_view,
                requirements.assets,
                requirements.needs_egress,
            )
            self._exit_stack.callback(self._backends[requirements].close)
        return self._backends[requirements]

    async def get_backend_name(self, requirements: BackendRequirements) -> str:
        return (await self._get_or_start_backend(requirements)).name

    async def create_template(
        self, requirements: BackendRequirements, spec: TemplateSpec
    ) -> Template:
        self.host.limit_enforcer.validate_limits(spec.limits)
        return await (await self._get_or_start_backend(requirements)).create_template(spec)

    async def create_task_service(
        self, requirements: BackendRequirements, catalog: TaskCatalog
    ) -> TaskService:
        backend = await self._get_or_start_backend(requirements)
        for image in map(StoredImage, catalog.list_image_ids()):
            self._exit_stack.enter_context(image.acquire_lock())
        prepare_image = partial(self.prepare_image, requirements)
        return TaskService(catalog, backend, self._image_builder, prepare_image)

    def get_guest_ceiling(self) -> tuple[int, int]:
        return admission.get_total_memory(), self.cpu_count

    async def prepare_image(self, requirements: BackendRequirements, image_id: str) -> None:
        if image_id not in requirements.assets.image_ids:
            backend = await self._get_or_start_backend(requirements)
            prepare = partial(backend.prepare_image, image_id)
            await self._image_preparations.get_result((backend, image_id), prepare)

    async def get_private_bytes(self, guests: Sequence[Guest]) -> list[int]:
        return [
            admission.get_private_bytes(guest.process.pid) + guest.unmeasured_bytes
            for guest in guests
        ]

    async def get_usage(self, guests: Sequence[Guest]) -> list[ResourceUsage]:
        usages = (processes.measure_usage(guest.list_pids()) for guest in guests)
        return await anyio.to_thread.run_sync(list, usages, abandon_on_cancel=True)

    def connect_proxy(self, guest: Guest, proxy: EgressProxy) -> None:
        if guest.egress_listener and not guest.egress_listener.is_served:
            guest.egress_listener.is_served = True
            self._proxies[guest.egress_listener] = proxy
            self._task_group.start_soon(self._serve_proxy, guest.egress_listener)

    async def _serve_proxy(self, listener: EgressListener) -> None:
        try:
            await self._proxies[listener].serve(listener)
        finally:
            del self._proxies[listener]

    async def set_network_policies(
        self, guest: Guest, policies: Mapping[bytes, NetworkPolicy]
    ) -> None:
        if proxy := self._proxies.get(guest.egress_listener):
            await proxy.set_policies(policies)

    async def list_refused_hosts(self, guest: Guest) -> list[str]:
        proxy = self._proxies.get(guest.egress_listener)
        return proxy.list_refused_hosts() if proxy else []

    def _enforce_limits_once(self) -> float:
        """Run one round of limit checks, and return its CPU time in seconds."""
        start_time = time.thread_time()
        self.host.limit_enforcer.enforce_watched_limits()
        return time.thread_time() - start_time

    async def enforce_limits(self) -> None:
        """Periodically kill guests that exceed a limit that the kernel does not enforce."""
        cpu_seconds = 0.0
        while True:
            await sleep_after_work(cpu_seconds, _LIMIT_CHECK_INTERVAL_SECONDS)
            cpu_seconds = await anyio.to_thread.run_sync(self._enforce_limits_once)


@asynccontextmanager
async def open_local_provider() -> AsyncIterator[LocalProvider]:
    """Yield a `LocalProvider` that is enforcing limits. The caller must set its `file_view`."""
    with ExitStack() as exit_stack:
        async with open_host() as host, open_task_group() as task_group:
            provider = LocalProvider(host, task_group, exit_stack)
            task_group.start_soon(provider.enforce_limits)
            yield provider
