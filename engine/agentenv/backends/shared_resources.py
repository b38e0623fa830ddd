"""Reference counting for resources whose cleanup is asynchronous."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass


@dataclass
class SharedResources:
    """Resources that are freed when their last user releases them."""

    cleanup: Callable[[], Awaitable[None]]
    reference_count: int = 0

    async def release_reference(self) -> None:
        self.reference_count -= 1
        if not self.reference_count:
            await self.cleanup()
