"""Answers guests' requests for tasks. `agentenv_guest.tasks.catalog_client` has the protocol."""

import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import anyio
import anyio.to_thread
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from agentenv.backends.base import Backend
from agentenv.backends.channel import Channel
from agentenv.errors import AgentEnvError, BackendError, ImageError, ScenarioError
from agentenv.images.store import StoredImage
from agentenv.network.streams import STREAM_ERRORS
from agentenv.task_envs import task_files
from agentenv.task_envs.catalog import ResolvedTask, TaskCatalog
from agentenv.task_envs.image_builder import MAX_CONCURRENT_PREFETCHES, ImageBuilder
from agentenv.utils.task_groups import open_task_group
from agentenv_guest.protocol import frames
from agentenv_guest.tasks.catalog_client import (
    MESSAGE_HEADER,
    TaskUnavailableError,
    pack_catalog_message,
)

_MAX_REQUEST_BYTES = 4 << 20
_REQUEST_TIMEOUT = 30.0
_BATCH_BYTES = 256 << 10


class TaskClient(NamedTuple):
    """The timeouts of the guest that sent a request."""

    channel: Channel
    extend_step_timeout: Callable[[float], None]  # Sets a minimum for the guest's step timeout.


async def _receive_request(guest: ByteStream) -> Any:
    """Return the guest's request, or None if it is malformed."""
    reader = BufferedByteReceiveStream(guest)
    with anyio.fail_after(_REQUEST_TIMEOUT), contextlib.suppress(frames.ProtocolError):
        (size,) = MESSAGE_HEADER.unpack(await reader.receive_exactly(MESSAGE_HEADER.size))
        if size <= _MAX_REQUEST_BYTES:
            return frames.unpack_message(await reader.receive_exactly(size))
    return None


def _pack_batch(entries: Iterator[Any]) -> bytes:
    batch = bytearray()
    while len(batch) < _BATCH_BYTES and (entry := next(entries, None)):
        batch += pack_catalog_message(entry)
    return bytes(batch)


class TaskService:
    """Serves one catalog to the guests of one backend.

    Args:
        catalog: The tasks.
        backend: The backend of the guests.
        image_builder: Resolves the tasks' images.
        prepare_image: Calls `backend.prepare_image`, once for each image.
    """

    def __init__(
        self,
        catalog: TaskCatalog,
        backend: Backend,
        image_builder: ImageBuilder,
        prepare_image: Callable[[str], Awaitable[None]],
    ) -> None:
        self._catalog = catalog
        self._backend = backend
        self._image_builder = image_builder
        self._prepare_image = prepare_image
        self._started_names: set[str] = set()
        self._prefetched_names: set[str] = set()
        self._order_indices = {name: index for index, name in enumerate(catalog.expected_order)}

    async def serve(self, client: TaskClient, guest: ByteStream) -> None:
        """Answer one request. The guest can name only the tasks in the catalog, never a path."""
        try:
            match await _receive_request(guest):
                case ["get", "task_names" | "unavailable_tasks" as name]:
                    await guest.send(pack_catalog_message(["", getattr(self._catalog, name)]))
                case [
                    "select",
                    str() | None as name,
                    str(seed),
                    list(excluded_names),
                    int() | None as next_seed,
                    current_name,
                ]:
                    excluded = set(map(str, excluded_names))
                    start_task = partial(self._start_task, client.channel, guest)
                    name, skipped_names = await self._select_task(
                        name, int(seed, 16), excluded, start_task
                    )
                    await self._send_task(client, guest, name, skipped_names, name != current_name)
                    self._prefetch_next_tasks(name, next_seed, excluded)
        except (TaskUnavailableError, AgentEnvError, OSError) as error:
            await guest.send(pack_catalog_message([str(error) or repr(error), None]))

    async def _send_task(
        self,
        client: TaskClient,
        guest: ByteStream,
        name: str,
        skipped_names: list[str],
        is_new_to_guest: bool,
    ) -> None:
        task = self._catalog.resolved_tasks[name]
        if self._catalog.command_timeout:
            client.extend_step_timeout(task.step_timeout)
        pickled_spec = task.pickled_spec if is_new_to_guest else None
        await guest.send(pack_catalog_message(["", [pickled_spec, skipped_names]]))
        if pickled_spec:
            entries = task_files.iter_entries(task.file_paths, self._backend.file_view)
            while batch := await anyio.to_thread.run_sync(_pack_batch, entries):
                await guest.send(batch)
            await guest.send(pack_catalog_message(["", None]))

    async def _select_task(
        self,
        requested_name: str | None,
        seed: int,
        excluded_names: Collection[str],
        start_task: Callable[[str], Awaitable[None]],
    ) -> tuple[str, list[str]]:
        """Return the name of a task that is ready to run, and those of the tasks it replaces."""
        catalog = self._catalog
        skipped_names: list[str] = []
        if requested_name is None:
            candidates = catalog.iter_candidates(seed, excluded_names)
        elif requested_name in catalog.directories:
            candidates = iter([requested_name])
        else:
            raise TaskUnavailableError(f"there is no task {requested_name!r:.100}")
        for name in candidates:
            if name not in catalog.unavailable_tasks:
                try:
                    await start_task(name)
                    return name, skipped_names
                except (ImageError, ScenarioError) as error:
                    if name in catalog.resolved_tasks:
                        raise  # A replay may have to select it, so it cannot be replaced.
                    catalog.mark_unavailable(name, str(error))
            skipped_names.append(name)
        if not skipped_names:
            raise TaskUnavailableError("every task has been set aside, after repeated faults")
        name = skipped_names[0]
        prefix = "" if requested_name else "no task can be started: "
        reason = catalog.unavailable_tasks[name]
        raise TaskUnavailableError(f"{prefix}the task {name!r} is set aside: {reason}")

    async def _start_task(self, channel: Channel, guest: ByteStream, name: str) -> None:
        """Wait until the task `name` can run, with the timeouts of the guest's `channel` paused."""
        if name in self._started_names:
            return  # A guest cannot pause its timeouts by repeating a request.

        async def raise_on_disconnect() -> None:
            with contextlib.suppress(*STREAM_ERRORS):
                await guest.receive()
            raise anyio.EndOfStream

        with channel.suspend_timeouts():
            async with open_task_group() as task_group:
                task_group.start_soon(raise_on_disconnect)
                task = await self._prepare_task(name, is_prefetch=False)
        self._catalog.resolved_tasks.setdefault(name, task)
        self._started_names.add(name)

    async def _prepare_task(self, name: str, is_prefetch: bool) -> ResolvedTask:
        """Resolve the task `name`, and make its images usable in the guests."""
        catalog = self._catalog
        if (resolved_task := catalog.resolved_tasks.get(name)) is None:
            directory = catalog.directories[name]
            task = await anyio.to_thread.run_sync(catalog.read_task, name, directory)
            images: dict[Any, StoredImage] = {}

            async def resolve_image(source: Any) -> None:
                images[source] = await self._image_builder.get_image(source, is_prefetch)

            async with open_task_group(wait=True) as task_group:
                for source in catalog.list_image_sources(task):
                    task_group.start_soon(resolve_image, source)
            resolved_task = catalog.resolve_task(task, images)
        if resolved_task.needs_multiple_users:
            try:
                self._backend.require_multiple_users(name)
            except BackendError as error:  # Unlike other backend errors, it spares other tasks.
                raise ScenarioError(str(error)) from None
        for image_id in resolved_task.image_ids:
            await self._prepare_image(image_id)
        return resolved_task

    def _prefetch_next_tasks(
        self, name: str, next_seed: int | None, excluded_names: Collection[str]
    ) -> None:
        """Start to prepare what follows the task `name`, which no longer competes for the CPU."""
        catalog = self._catalog
        if (index := self._order_indices.get(name)) is not None:
            names = catalog.expected_order[index + 1 : index + 1 + MAX_CONCURRENT_PREFETCHES]
        elif next_seed is not None:
            candidates = catalog.iter_candidates(next_seed, excluded_names)
            usable_names = (name for name in candidates if name not in catalog.unavailable_tasks)
            names = [next(usable_names, name)]
        else:
            return
        for next_name in names:
            if next_name not in self._prefetched_names and next_name not in catalog.resolved_tasks:
                self._prefetched_names.add(next_name)
                prefetch = partial(self._prepare_task, next_name, is_prefetch=True)
                self._image_builder.start_prefetch(prefetch)
