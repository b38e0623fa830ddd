"""Resolves the images of tasks concurrently, on demand or ahead of it, and logs the progress."""

import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import anyio
from anyio.abc import TaskGroup

from agentenv.errors import AgentEnvError, ImageError
from agentenv.images import sources
from agentenv.images.background import run_image_operation
from agentenv.images.sources import ImageSource
from agentenv.images.store import StoredImage
from agentenv.utils.shared_jobs import SharedJobs
from agentenv.utils.task_groups import open_task_group
from agentenv.utils.text import escape_controls

logger = logging.getLogger("agentenv")
MAX_CONCURRENT_PREFETCHES = 4
_MAX_CONCURRENT_BUILDS = 8  # Prefetches are additional, so that they never delay a reset.
_PROGRESS_INTERVAL = 30.0


async def _resolve_with_retry(source: ImageSource) -> StoredImage:
    """Try twice, so that one transient error does not set a task aside for the whole run."""
    resolve_image = partial(sources.resolve_image, source)
    try:
        return await run_image_operation(resolve_image)
    except ImageError:
        logger.info("the image %s failed, and is tried again", escape_controls(str(source)))
        return await run_image_operation(resolve_image)


class ImageBuilder:
    """Pulls or builds each image once, and keeps it locked until the builder is closed."""

    def __init__(self, task_group: TaskGroup, locks: contextlib.ExitStack) -> None:
        self._task_group = task_group
        self._locks = locks
        self._locked_ids: set[str] = set()
        self._jobs = SharedJobs[ImageSource, StoredImage](task_group, ImageError)
        self._build_slots = anyio.Semaphore(_MAX_CONCURRENT_BUILDS)
        self._prefetch_slots = anyio.Semaphore(MAX_CONCURRENT_PREFETCHES)
        self._running_count = self._built_count = 0

    async def get_image(self, source: ImageSource, is_prefetch: bool = False) -> StoredImage:
        """Return the image for `source`, as `sources.resolve_image` does."""
        return await self._jobs.get_result(source, partial(self._resolve, source, is_prefetch))

    def forget_image(self, source: ImageSource) -> None:
        """Resolve `source` again at its next use. Its current image stays locked."""
        self._jobs.forget_result(source)

    def start_prefetch(self, prefetch: Callable[[], Awaitable[object]]) -> None:
        """Run `prefetch` in the background, after those that were started before it."""

        async def run_prefetch() -> None:
            async with self._prefetch_slots:
                # The error is reported only if the task is selected, so timing does not affect it.
                with contextlib.suppress(AgentEnvError, OSError):
                    await prefetch()

        self._task_group.start_soon(run_prefetch)

    async def _resolve(self, source: ImageSource, is_prefetch: bool) -> StoredImage:
        if (image := await run_image_operation(partial(sources.find_cached_image, source))) is None:
            slot = contextlib.nullcontext() if is_prefetch else self._build_slots
            async with slot, self._report_progress(escape_controls(str(source))):
                image = await _resolve_with_retry(source)
        if image.id not in self._locked_ids:
            self._locks.enter_context(image.acquire_lock())
            self._locked_ids.add(image.id)
        return image

    @contextlib.asynccontextmanager
    async def _report_progress(self, label: str) -> AsyncIterator[None]:
        """Log at intervals while the block runs. `sources` logs the start and the end."""

        async def log_periodically() -> None:
            for seconds in itertools.count(_PROGRESS_INTERVAL, _PROGRESS_INTERVAL):
                await anyio.sleep(_PROGRESS_INTERVAL)
                logger.info(
                    "the image %s is not ready after %d s (%d in progress, %d finished)",
                    *(label, seconds, self._running_count, self._built_count),
                )

        self._running_count += 1
        try:
            async with open_task_group() as task_group:
                task_group.start_soon(log_periodically)
                yield
        finally:
            self._running_count -= 1
        self._built_count += 1


@contextlib.asynccontextmanager
async def open_image_builder() -> AsyncIterator[ImageBuilder]:
    """Yield a builder. On exit, stop its builds and unlock its images."""
    with contextlib.ExitStack() as locks:
        async with open_task_group() as task_group:
            yield ImageBuilder(task_group, locks)
