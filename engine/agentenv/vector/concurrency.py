"""Limits the number of guests that handle a request at the same time (`max_concurrency`)."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from agentenv.scheduler.connection import GuestConnection, RequestBatch
from agentenv.scheduler.manager import GuestHandle
from agentenv.scheduler.multiplexer import Multiplexer
from agentenv.utils.interrupts import atomic

Request = tuple[GuestConnection, Sequence[int], bytes]


class _ConcurrencyLimiter:
    """Queues requests, and submits the next one whenever an earlier one is answered or lost.

    The multiplexer is therefore never idle while the queue has a request. The methods that change
    the queue are atomic, so that a `KeyboardInterrupt` cannot break that rule.
    """

    def __init__(self, multiplexer: Multiplexer, max_concurrency: int) -> None:
        self._multiplexer = multiplexer
        self._max_concurrency = max_concurrency
        self._active_requests: set[tuple[int, int]] = set()  # The batch id and the first env id.
        self._queue: deque[tuple[RequestBatch, Request]] = deque()
        self._cancelled_requests: set[tuple[int, GuestConnection]] = set()  # Those still queued.

    @atomic
    def submit(self, batch: RequestBatch, requests: Iterable[Request]) -> None:
        batch.fast_path = None  # It bypasses `on_reply`.
        batch.on_reply = partial(self._run_callback, batch.id, batch.on_reply)
        batch.on_loss = partial(self._run_callback, batch.id, batch.on_loss)
        self._queue.extend((batch, request) for request in requests)
        self._submit_queued()

    @atomic
    def cancel_requests(self, connection: GuestConnection) -> None:
        for batch, (target, _, _) in self._queue:
            if target is connection:
                self._cancelled_requests.add((batch.id, connection))
        self._multiplexer.cancel_requests(connection)

    def _run_callback(
        self, batch_id: int, callback: Callable[..., None], env_ids: Sequence[int], *arguments: Any
    ) -> None:
        callback(env_ids, *arguments)  # If it raises for an invalid reply, the request is resent.
        self._complete_request(batch_id, env_ids[0])

    @atomic
    def _complete_request(self, batch_id: int, first_env_id: int) -> None:
        """Idempotent, because the multiplexer repeats a callback that was interrupted."""
        self._active_requests.discard((batch_id, first_env_id))
        self._submit_queued()

    def _submit_queued(self) -> None:
        while self._queue and len(self._active_requests) < self._max_concurrency:
            batch, request = self._queue.popleft()
            connection, env_ids, _ = request
            self._active_requests.add((batch.id, env_ids[0]))
            self._multiplexer.submit(batch, [request])
            if (batch.id, connection) in self._cancelled_requests:
                self._cancelled_requests.remove((batch.id, connection))
                self._multiplexer.cancel_requests(connection)


def create_submitter(
    multiplexer: Multiplexer, guest_handles: Sequence[GuestHandle]
) -> Multiplexer | _ConcurrencyLimiter:
    """Return `multiplexer`, with the smallest `max_concurrency` of the guests applied."""
    limits = {handle.group.options.max_concurrency for handle in guest_handles}
    if limit := min(filter(None, limits), default=None):
        return _ConcurrencyLimiter(multiplexer, limit)
    return multiplexer
