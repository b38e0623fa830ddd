"""Opens the provider that the `cluster` option selects. Only a cluster imports Ray."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agentenv.errors import require_extra
from agentenv.images.file_view import FileView
from agentenv.scheduler.provider import GuestProvider, open_local_provider


@asynccontextmanager
async def open_provider(
    cluster_address: str | None, file_view: FileView, log_level: str | None
) -> AsyncIterator[GuestProvider]:
    if cluster_address is None:
        async with open_local_provider() as local_provider:
            local_provider.file_view = file_view
            yield local_provider
        return
    with require_extra("ray", "a cluster"):
        from agentenv.cluster.provider import open_cluster
    async with open_cluster(cluster_address, file_view, log_level) as cluster_provider:
        yield cluster_provider
