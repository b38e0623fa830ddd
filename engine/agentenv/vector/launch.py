"""Starts a guest manager on the local host or on a cluster, and shuts it down in order."""

import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing

import anyio
import anyio.lowlevel

from agentenv.cluster.selection import open_provider
from agentenv.errors import BackendError, ScenarioError
from agentenv.images.file_view_builder import build_file_view
from agentenv.metrics.monitor import Monitor
from agentenv.recovery.log import RestorePoint
from agentenv.scheduler import admission
from agentenv.scheduler.manager import GuestManager
from agentenv.scheduler.plan import EnvGroup
from agentenv.scheduler.provider import GuestProvider
from agentenv.utils import log_setup
from agentenv.utils.task_groups import open_task_group

# The seed and the restore point of each guest in a save. Empty if no save is being loaded.
SavedGuests = Sequence[tuple[int, RestorePoint]]


@asynccontextmanager
async def open_guest_manager(
    groups: Sequence[EnvGroup], saved_guests: SavedGuests = ()
) -> AsyncIterator[GuestManager]:
    """Yield a manager once every guest has constructed its envs. Free all resources on exit."""
    if sys.platform != "linux":
        raise BackendError("AgentENV needs Linux: use WSL 2, or a Linux VM or container.")
    log_setup.configure_logging(groups[0].options.log_level)
    async with _open_provider(groups) as provider:
        can_checkpoint_memory = admission.check_before_start(groups, provider.get_capacity())
        admission.raise_open_file_limit(groups)
        monitor = Monitor([group.options for group in groups], provider.get_usage)
        with closing(GuestManager(provider, monitor, can_checkpoint_memory)) as manager:
            try:
                async with monitor.open_outputs(), _run_guests(manager, groups, saved_guests):
                    yield manager
            finally:
                with anyio.CancelScope(shield=True):
                    for template in (*manager.memory_checkpoints, *manager.templates.values()):
                        await template.close()


@asynccontextmanager
async def _open_provider(groups: Sequence[EnvGroup]) -> AsyncIterator[GuestProvider]:
    file_view = build_file_view(
        [directory for group in groups for directory in group.source_directories],
        [group.options.run_dir for group in groups if group.options.run_dir],
    )
    cluster_address, *other_addresses = {group.options.cluster for group in groups}
    if other_addresses:
        raise ScenarioError(
            "cluster: all environments must have the same value, so set it in [global]."
        )
    async with open_provider(cluster_address, file_view, groups[0].options.log_level) as provider:
        yield provider


@asynccontextmanager
async def _run_guests(
    manager: GuestManager, groups: Sequence[EnvGroup], saved_guests: SavedGuests
) -> AsyncIterator[None]:
    failure: Exception | None = None
    async with open_task_group(wait=True) as manager.task_group:
        try:
            async with open_task_group() as background_tasks:
                background_tasks.start_soon(manager.run_callbacks)
                await manager.start(groups, saved_guests)
                background_tasks.start_soon(manager.copy_artifacts_periodically)
                background_tasks.start_soon(manager.govern_memory)
                background_tasks.start_soon(manager.monitor.run)
                yield
        except Exception as error:
            # Raising here would cancel the supervisors before they close their envs.
            failure = error
        await anyio.lowlevel.checkpoint()  # Lets a fork that was just requested add its guest set.
        for guest_set in manager.guest_sets:
            guest_set.close_supervisors()
    if failure:
        raise failure
