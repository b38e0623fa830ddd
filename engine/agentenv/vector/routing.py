"""Maps env ids to guests, and splits a request for any set of envs into one frame per guest."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from agentenv.scheduler.connection import GuestConnection, RequestBatch
from agentenv.scheduler.manager import GuestHandle
from agentenv.scheduler.multiplexer import Multiplexer
from agentenv.vector.concurrency import create_submitter
from agentenv_guest.protocol import frames


@lru_cache(maxsize=64)
def _pack_for_all_slots(request: tuple[Any, ...]) -> bytes:
    """Return the message that applies `request` to every env of a guest."""
    return frames.pack_message([request[0], None, *request[1:]])


class RequestRouter:
    def __init__(self, multiplexer: Multiplexer, guest_handles: Sequence[GuestHandle]) -> None:
        self.multiplexer = multiplexer
        submitter = create_submitter(multiplexer, guest_handles)
        self._submit, self.cancel_requests = submitter.submit, submitter.cancel_requests
        self.guests: list[tuple[GuestConnection, range]] = []  # With the ids of each guest's envs.
        self.guest_handle_by_env: list[GuestHandle] = []
        self._guest_index_by_env: list[int] = []
        for guest_index, handle in enumerate(guest_handles):
            first_id, env_count = len(self.guest_handle_by_env), len(handle.env_indices)
            self.guests.append((handle.connection, range(first_id, first_id + env_count)))
            self.guest_handle_by_env += [handle] * env_count
            self._guest_index_by_env += [guest_index] * env_count
        self.all_env_ids = range(len(self.guest_handle_by_env))
        self.max_step_timeout = max(connection.step_timeout for connection, _ in self.guests)
        self._guest_env_counts = {len(env_ids) for _, env_ids in self.guests}
        # A single env id is stored in a tuple, which is faster to index than a range.
        self._broadcast_targets: list[tuple[GuestConnection, Sequence[int], int, int]] = [
            (connection, ids if len(ids) > 1 else tuple(ids), ids.start, ids.stop)
            for connection, ids in self.guests
        ]
        # The order in which the latest request for all envs was sent.
        self.send_order = [connection for connection, _ in self.guests]

    def get_index_in_group(self, env_id: int) -> int:
        _, guest_env_ids = self.guests[self._guest_index_by_env[env_id]]
        slot = env_id - guest_env_ids.start
        return self.guest_handle_by_env[env_id].env_indices.start + slot

    def send_rows(
        self, batch: RequestBatch, request: tuple[Any, ...], rows: bytes, row_size: int
    ) -> None:
        """Send `request` to all envs, each with its own row. This is `send` with less overhead."""
        message = _pack_for_all_slots(request)
        prefixes = {
            env_count: frames.pack_header(batch.id, len(message), env_count * row_size) + message
            for env_count in self._guest_env_counts
        }
        # The guests that ran last are still in the CPU cache, so they are sent to first.
        self._broadcast_targets.reverse()
        self.send_order.reverse()
        self.multiplexer.affinity_balancer.batch_count += 1
        self._submit(
            batch,
            [
                (connection, ids, prefixes[stop - start] + rows[start * row_size : stop * row_size])
                for connection, ids, start, stop in self._broadcast_targets
            ],
        )

    def send(
        self,
        batch: RequestBatch,
        env_ids: Sequence[int],
        request: tuple[Any, ...],
        build_payload: Callable[[Sequence[int]], bytes],
    ) -> None:
        """Send the message `[request[0], slots, *request[1:]]` to each guest of `env_ids`.

        `build_payload` is called once for each guest, with the indices of its envs in `env_ids`.
        """
        all_slots_message = _pack_for_all_slots(request)
        requests: list[tuple[GuestConnection, Sequence[int], bytes]] = []
        if env_ids is self.all_env_ids:
            for connection, ids, start, stop in self._broadcast_targets:
                frame = frames.pack_frame(
                    batch.id, all_slots_message, build_payload(range(start, stop))
                )
                requests.append((connection, ids, frame))
            self._submit(batch, requests)
            return

        indices_by_guest: dict[int, list[int]] = {}
        for index, env_id in enumerate(env_ids):
            indices_by_guest.setdefault(self._guest_index_by_env[env_id], []).append(index)
        for guest_index, indices in indices_by_guest.items():
            connection, guest_env_ids = self.guests[guest_index]
            target_ids: Sequence[int] = guest_env_ids
            message = all_slots_message
            if len(guest_env_ids) > 1:
                requested_ids = [env_ids[index] for index in indices]
                if requested_ids != list(guest_env_ids):
                    slots = [env_id - guest_env_ids.start for env_id in requested_ids]
                    target_ids = requested_ids
                    message = frames.pack_message([request[0], slots, *request[1:]])
            frame = frames.pack_frame(batch.id, message, build_payload(indices))
            requests.append((connection, target_ids, frame))
        self._submit(batch, requests)
