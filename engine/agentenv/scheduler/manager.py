"""Creates guests and their templates, and runs each guest's supervisor in one task group."""

import logging
import os
import re
import secrets
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import anyio
import anyio.lowlevel
import anyio.to_thread
from anyio.abc import ByteStream, TaskGroup

from agentenv.backends.artifacts import ArtifactDirectory, ArtifactWriter
from agentenv.backends.base import Guest, Template, TemplateSpec
from agentenv.backends.channel import GuestException, GuestLost
from agentenv.backends.gpus import divide_gpus
from agentenv.images.assets import GuestAssets
from agentenv.metrics.counters import GuestMetrics
from agentenv.metrics.monitor import Monitor
from agentenv.metrics.records import FORK_PREFIX, create_timestamped_name
from agentenv.network.proxy import EgressProxy
from agentenv.network.streams import TrafficMeter
from agentenv.recovery.log import MemoryCheckpoint, RestorePoint
from agentenv.recovery.messages import SupervisorRequest
from agentenv.recovery.restorer import GuestSpec, create_construction_error
from agentenv.recovery.supervisor import Supervisor
from agentenv.scheduler import admission, disk_admission, env_ids
from agentenv.scheduler.connection import GuestConnection
from agentenv.scheduler.env_guest_owner import EnvGuestOwner
from agentenv.scheduler.memory_governor import MemoryGovernor
from agentenv.scheduler.multiplexer import Multiplexer
from agentenv.scheduler.plan import EnvGroup
from agentenv.scheduler.provider import BackendRequirements, GuestProvider
from agentenv.task_envs.catalog import TaskCatalog
from agentenv.task_envs.task_service import TaskClient, TaskService
from agentenv.utils import settings
from agentenv.utils.callback_queue import CallbackQueue
from agentenv.utils.task_groups import sleep_after_work
from agentenv_guest.network.proxy_forwarder import ROLE_AGENT, ROLE_GRADER

logger = logging.getLogger("agentenv")
_CONCURRENT_STARTS_PER_CPU = 8
_ARTIFACT_COPY_INTERVAL_SECONDS = 10.0


@dataclass(frozen=True)
class GuestHandle:
    """The objects that represent one guest, across its restarts."""

    group: EnvGroup
    env_indices: range  # Indices within `group`.
    backend: str
    connection: GuestConnection
    supervisor: Supervisor
    metrics: GuestMetrics
    chaos_stream: str  # Unique within the engine, and the same in each run.


@dataclass(eq=False)
class GuestSet:
    """Guests that share a multiplexer: the initial guests, or the guests of one fork."""

    multiplexer: Multiplexer
    guest_handles: list[GuestHandle] = field(default_factory=list)
    microvm_owners: list[EnvGuestOwner] = field(default_factory=list)  # The local ones.
    is_closing: bool = False
    fork_number: int = 0  # 0 for the initial guests.

    def close_supervisors(self) -> None:
        self.is_closing = True
        for handle in self.guest_handles:
            handle.supervisor.close(is_busy=handle.connection.has_user_request())


@dataclass(frozen=True)
class _SupervisorProxy:
    """A `SupervisorHandle` that forwards a connection's calls to the manager's thread."""

    callback_queue: CallbackQueue
    get_supervisor: Callable[[], Supervisor]  # Lazy: the connection is constructed first.

    def submit_request(self, request: SupervisorRequest) -> None:
        self.callback_queue.post(partial(self.get_supervisor().submit_request, request))

    def wake(self) -> None:
        self.callback_queue.post(self.get_supervisor().wake)


def _create_name_prefixes(groups: Sequence[EnvGroup]) -> list[str]:
    """Return the prefix of each group's guest names, which are also used as file names.

    The prefixes are distinct from each other and from `FORK_PREFIX`.
    """
    prefixes: dict[str, None] = {}
    for index, group in enumerate(groups):
        prefix = re.sub(r"[^\w-]", "_", group.id).encode()[:100].decode(errors="ignore")
        while prefix in prefixes or f"{prefix}-".startswith(FORK_PREFIX):
            prefix = f"{index}_{prefix}"
        prefixes[prefix] = None
    return list(prefixes) if len(groups) > 1 else ["env"]


class GuestManager:
    """Owns the guest sets, templates and memory checkpoints of one engine."""

    task_group: TaskGroup  # Set by the caller before `start`.

    def __init__(self, provider: GuestProvider, monitor: Monitor, can_checkpoint: bool) -> None:
        self.monitor = monitor
        self.owner_pid = os.getpid()
        self.provider = provider
        self._callback_queue = CallbackQueue()
        self.initial_guest_set = GuestSet(Multiplexer(provider.create_transport()))
        self.guest_sets = {self.initial_guest_set}
        self.templates: dict[str, Template] = {}
        self.memory_checkpoints: set[Template] = set()
        self._can_checkpoint = can_checkpoint
        self._artifact_directories: dict[Path | None, ArtifactDirectory] = {}
        self._task_services: dict[TaskCatalog, TaskService] = {}
        self._fork_count = self._gpu_guest_count = 0
        self.template_seed = secrets.randbits(63)
        self._start_semaphore = anyio.Semaphore(
            _CONCURRENT_STARTS_PER_CPU * provider.cpu_count, fast_acquire=True
        )

    def close(self) -> None:
        self._callback_queue.close()
        for guest_set in self.guest_sets:
            guest_set.multiplexer.close()

    def run_soon(self, async_function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Start `async_function` in the manager's task group. Thread-safe."""
        self._callback_queue.post(lambda: self.task_group.start_soon(async_function))

    async def start(
        self, groups: Sequence[EnvGroup], saved_guests: Sequence[tuple[int, RestorePoint]]
    ) -> None:
        """Start the initial guest set.

        Args:
            groups: The envs to start.
            saved_guests: Each guest's seed and restore point from a save, or empty for new guests.
        """
        seeds = groups[0].template_seed, groups[0].options.seed, self.template_seed
        self.template_seed = next(seed for seed in seeds if seed is not None)
        needs_registry = any(group.profile.runs_user_code for group in groups)
        registry = env_ids.pickle_registry() if needs_registry else {}
        handles = self.initial_guest_set.guest_handles
        for group, prefix in zip(groups, _create_name_prefixes(groups), strict=True):
            await self._add_group(group, registry, prefix, saved_guests)
        if self.monitor.recorder:
            backends = {handle.group.id: {"backend": handle.backend} for handle in handles}
            records = [group.to_record() | backends[group.id] for group in groups]
            self.monitor.recorder.write_description(records)
        await self._start_admitted_guests(self.initial_guest_set)

    def create_fork(self, parents: Sequence[tuple[GuestHandle, RestorePoint]]) -> GuestSet:
        """Return a guest set with one guest for each of `parents`. `start_fork` must follow."""
        self._fork_count += 1
        multiplexer = Multiplexer(self.provider.create_transport())
        guest_set = GuestSet(multiplexer, fork_number=self._fork_count)
        self.guest_sets.add(guest_set)
        for index, (parent, restore_point) in enumerate(parents):
            name = f"{FORK_PREFIX}{self._fork_count}-{index}"
            spec = replace(
                parent.supervisor.spec,
                name=name,
                create_artifact_writer=self._create_artifact_writer_factory(parent.group, name),
            )
            child = self._add_guest(
                guest_set, parent.group, parent.env_indices, parent.backend, spec, restore_point
            )
            child.supervisor.restorer.space_descriptions = (
                parent.supervisor.restorer.space_descriptions
            )
        return guest_set

    async def start_fork(self, guest_set: GuestSet) -> None:
        """Start the guests from `create_fork`. If that fails, close them."""
        try:
            await self._start_admitted_guests(guest_set)
        except Exception:
            await self.close_guest_set(guest_set)
            raise

    async def close_guest_set(self, guest_set: GuestSet) -> None:
        """Stop the guests, even if they are still starting. Idempotent."""
        guest_set.close_supervisors()
        for handle in guest_set.guest_handles:
            await handle.supervisor.finished.wait()
        if guest_set in self.guest_sets:
            self.guest_sets.remove(guest_set)
            for handle in guest_set.guest_handles:
                self.monitor.remove_guest(handle.metrics)
            guest_set.multiplexer.close()

    async def _start_admitted_guests(self, guest_set: GuestSet) -> None:
        """Start and measure the first guest of each group. Start the others if they would fit."""
        handles_by_group: dict[int, list[GuestHandle]] = defaultdict(list)
        for handle in guest_set.guest_handles:
            handles_by_group[id(handle.group)].append(handle)
        handle_lists = list(handles_by_group.values())
        other_handles = [handle for handles in handle_lists for handle in handles[1:]]
        try:
            await self._start_guests([handles[0] for handles in handle_lists])
            await self._check_measured_memory(guest_set, handle_lists)
        except Exception:
            guest_set.close_supervisors()  # The others then finish without starting a guest.
            await self._start_guests(other_handles)
            raise
        await self._start_guests(other_handles)

    async def _check_measured_memory(
        self, guest_set: GuestSet, handle_lists: list[list[GuestHandle]]
    ) -> None:
        groups, guests, running_bytes = [], [], []
        for handles in handle_lists:
            group, guest = handles[0].group, handles[0].supervisor.guest
            if guest_set.fork_number:
                group = replace(group, count=len(handles) * group.envs_per_guest)
            if guest and not guest_set.is_closing:
                options = group.options.model_copy(update={"backend": handles[0].backend})
                groups.append(replace(group, options=options))
                guests.append(guest)
                running_bytes.append(self._measure_other_forks(guest_set, handles[0].group))
        first_guest_bytes = await self.provider.get_private_bytes(guests)
        private_bytes = list(map(max, zip(first_guest_bytes, running_bytes, strict=True)))
        capacity = self.provider.get_capacity()
        admission.check_process_count(groups, capacity)  # Only now is `auto` resolved.
        admission.check_measured_memory(groups, private_bytes, capacity)
        disk_admission.check_disk_space(groups, [guest.estimate_disk_bytes() for guest in guests])

    def _measure_other_forks(self, guest_set: GuestSet, group: EnvGroup) -> int:
        """Return the mean memory of `group`'s earlier forks, which have had time to grow."""
        return admission.get_mean_releasable_bytes(
            handle.supervisor.guest
            for other_set in self.guest_sets - {guest_set, self.initial_guest_set}
            for handle in other_set.guest_handles
            if handle.group is group and handle.supervisor.guest
        )

    async def _start_guests(self, handles: list[GuestHandle]) -> None:
        """Start the supervisors concurrently, wait for their guests, and raise the first error."""
        for handle in handles:
            self.task_group.start_soon(handle.supervisor.run)
        for handle in handles:
            if not handle.supervisor.start_finished.is_set():
                await handle.supervisor.start_finished.wait()
            if handle.supervisor.error:
                raise handle.supervisor.error

    async def _get_or_create_template(
        self, group: EnvGroup, requirements: BackendRequirements, registry: dict[str, bytes]
    ) -> Template:
        options = group.options
        spec = TemplateSpec(
            group.get_env_vars(),
            group.get_limits(),
            options.start_timeout,
            self._can_checkpoint,
            group.needs_egress,
            options.kernel_image,
            options.rootfs_image,
            seed=self.template_seed,
            module_settings=group.module_settings,
        )
        cache_key = repr((requirements, group.code, spec))
        if cache_key not in self.templates:
            # Skip the warm-up if the constructor may need the network: a template has none.
            runs_user_code = group.profile.runs_user_code
            warmup_factory = (
                None if runs_user_code and group.needs_egress else group.get_pickled_factory(0)
            )
            spec = replace(
                spec,
                registry=registry if runs_user_code else {},
                warmup_factory=warmup_factory,
                guest_count=group.guest_count,
            )
            try:
                self.templates[cache_key] = await self.provider.create_template(requirements, spec)
            except (GuestException, GuestLost) as error:
                raise create_construction_error(group.id, error) from None
        return self.templates[cache_key]

    def _create_artifact_writer_factory(
        self, group: EnvGroup, name: str
    ) -> Callable[[], ArtifactWriter]:
        run_dir = group.options.run_dir
        if run_dir not in self._artifact_directories:
            default_run_dir = settings.get_default_runs_directory() / create_timestamped_name()
            self._artifact_directories[run_dir] = ArtifactDirectory(run_dir or default_run_dir)
        max_bytes = group.options.disk_mb << 20
        return partial(ArtifactWriter, self._artifact_directories[run_dir], name, max_bytes)

    def _register_memory_checkpoint(self, template: Template) -> MemoryCheckpoint:
        """Return a checkpoint that closes `template` when it is garbage collected."""
        self.memory_checkpoints.add(template)
        checkpoint = MemoryCheckpoint(template)
        weakref.finalize(
            checkpoint, self.run_soon, partial(self._close_memory_checkpoint, template)
        )
        return checkpoint

    async def _close_memory_checkpoint(self, template: Template) -> None:
        self.memory_checkpoints.remove(template)
        await template.close()

    async def _assign_gpus(self, group: EnvGroup) -> list[GuestAssets]:
        """Return the assets that the guests of `group` get, cyclically."""
        if not (options := group.options).gpus:
            return [group.assets]
        gpu_sets = await anyio.to_thread.run_sync(
            divide_gpus, options.gpus, options.gpus_per_sandbox
        )
        # Each group continues where the previous one ended, so small groups are spread too.
        first_index = self._gpu_guest_count
        self._gpu_guest_count += group.guest_count
        return [
            group.assets._replace(gpus=gpu_sets[(first_index + offset) % len(gpu_sets)])
            for offset in range(min(group.guest_count, len(gpu_sets)))
        ]

    async def _add_group(
        self,
        group: EnvGroup,
        registry: dict[str, bytes],
        prefix: str,
        saved_guests: Sequence[tuple[int, RestorePoint]],
    ) -> None:
        options, guest_set = group.options, self.initial_guest_set
        all_requirements = [
            BackendRequirements(options.backend, assets, group.needs_egress)
            for assets in await self._assign_gpus(group)
        ]
        backend = await self.provider.get_backend_name(all_requirements[0])
        if catalog := group.task_catalog:
            service = await self.provider.create_task_service(all_requirements[0], catalog)
            self._task_services[catalog] = service
        templates = [
            await self._get_or_create_template(group, requirements, registry)
            for requirements in all_requirements
        ]
        first_indices = range(0, group.count, group.envs_per_guest)
        for first_index, template in zip(first_indices, cycle(templates)):
            env_indices = range(first_index, min(first_index + group.envs_per_guest, group.count))
            name = f"{prefix}-{first_index}"
            if len(env_indices) > 1:
                name += f"-to-{env_indices[-1]}"
            new_seed = secrets.randbits(63) if options.seed is None else options.seed + first_index
            seed, restore_point = (
                saved_guests[len(guest_set.guest_handles)] if saved_guests else (new_seed, None)
            )
            spec = GuestSpec(
                name=name,
                template=template,
                pickled_factories=[group.get_pickled_factory(index) for index in env_indices],
                seed=seed,
                options=options,
                create_artifact_writer=self._create_artifact_writer_factory(group, name),
                register_memory_checkpoint=self._register_memory_checkpoint,
                profile=group.profile,
            )
            self._add_guest(guest_set, group, env_indices, backend, spec, restore_point)

    def _add_guest(
        self,
        guest_set: GuestSet,
        group: EnvGroup,
        env_indices: range,
        backend: str,
        spec: GuestSpec,
        restore_point: RestorePoint | None,
    ) -> GuestHandle:
        metrics = self.monitor.add_guest(spec.name, group.id)
        # A team's guests are never paused: others may use the services of an idle one.
        may_pause = not group.service_broker
        connection = guest_set.multiplexer.create_connection(
            _SupervisorProxy(self._callback_queue, lambda: supervisor),
            metrics.environment_metrics.checkpoint_latency.add_sample,
            step_timeout=group.options.step_timeout,
            idle_timeout=group.options.idle_timeout if may_pause else None,
            journal_bytes=group.options.journal_mb << 20,
        )
        spec = replace(
            spec, connect=partial(self._connect_output_and_proxy, group, metrics, connection)
        )
        require_exact_restore = guest_set is not self.initial_guest_set
        supervisor: Supervisor = Supervisor(
            spec, connection, self._start_semaphore, restore_point, require_exact_restore
        )
        metrics.get_state_and_guest = lambda: (supervisor.state.value, supervisor.guest)
        if backend == "firecracker" and group.options.cluster is None:
            owner = EnvGuestOwner(guest_set.multiplexer, connection, supervisor, may_pause)
            guest_set.microvm_owners.append(owner)
        if group.options.cpus:
            guest_set.multiplexer.affinity_balancer.disable()
        chaos_stream = str(len(guest_set.guest_handles))
        if guest_set.fork_number:
            chaos_stream += f" of fork {guest_set.fork_number}"
        handle = GuestHandle(
            group, env_indices, backend, connection, supervisor, metrics, chaos_stream
        )
        guest_set.guest_handles.append(handle)
        return handle

    def _connect_output_and_proxy(
        self, group: EnvGroup, metrics: GuestMetrics, connection: GuestConnection, guest: Guest
    ) -> None:
        if self.monitor.recorder and not guest.output.listener:
            metrics.flush_output()
            # Without a start event, a forked guest that has no output creates no log file.
            if not metrics.name.startswith(FORK_PREFIX):
                metrics.log_event("start", pid=guest.process.pid, node=guest.node_id)
            metrics.record_output(guest.output.tail)
            guest.output.listener = metrics.record_output
        if group.needs_egress:
            policies = dict(
                zip((ROLE_AGENT, ROLE_GRADER), group.options.get_network_policies(), strict=True)
            )
            broker = group.service_broker
            services = partial(broker.serve, group.id) if broker else None
            meter = TrafficMeter(
                connection.recovery_log.record_traffic, metrics.record_network_bytes
            )
            catalog = group.task_catalog
            tasks = (
                partial(self._serve_task_request, catalog, connection, guest) if catalog else None
            )
            proxy = EgressProxy(metrics.name, policies, meter, services, tasks)
            self.provider.connect_proxy(guest, proxy)

    async def _serve_task_request(
        self, catalog: TaskCatalog, connection: GuestConnection, guest: Guest, stream: ByteStream
    ) -> None:
        def extend_step_timeout(timeout: float) -> None:
            connection.step_timeout = max(connection.step_timeout, timeout)

        client = TaskClient(guest.channel, extend_step_timeout)
        await self._task_services[catalog].serve(client, stream)

    async def run_callbacks(self) -> None:
        """Run the callbacks that other threads post to the manager, until cancelled."""
        await self._callback_queue.run_forever()

    async def govern_memory(self) -> None:
        """Reclaim the memory of idle microVMs until cancelled. Return at once if there are none."""

        def iter_owners() -> Iterator[EnvGuestOwner]:
            for guest_set in self.guest_sets:
                if not guest_set.is_closing:
                    yield from guest_set.microvm_owners

        if self.initial_guest_set.microvm_owners:
            await MemoryGovernor(iter_owners, self.provider.cpu_count).run()

    async def copy_artifacts_periodically(self) -> None:
        """Copy new files out of every guest at intervals, until cancelled.

        Files are also copied when a guest stops. This covers long runs and a killed trainer.
        """
        cpu_seconds = 0.0
        while True:
            await sleep_after_work(cpu_seconds, _ARTIFACT_COPY_INTERVAL_SECONDS)
            start_time = time.thread_time()
            handles = [
                handle for guest_set in self.guest_sets for handle in guest_set.guest_handles
            ]
            for index, handle in enumerate(handles):
                try:
                    await handle.supervisor.copy_files()
                except OSError as error:
                    logger.error(
                        "%s: its files were not copied: %s", handle.supervisor.spec.name, error
                    )
                if index % 64 == 0:
                    await anyio.lowlevel.checkpoint()
            del handles  # Do not keep closed guests alive during the sleep.
            cpu_seconds = time.thread_time() - start_time
