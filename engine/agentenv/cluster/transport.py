"""Implements `Transport` for guests on Ray nodes, with one call per node and batch of writes."""

import contextlib
import operator
import pickle
import select
from collections import deque
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, cast

from agentenv.backends.channel import Channel
from agentenv.cluster.batch_forwarder import ForwardRequest, ForwardResponse
from agentenv.cluster.node_client import NodeClient, NodeLost, id_counter
from agentenv.cluster.remote_guests import RemoteChannel
from agentenv.scheduler.transport import ReadyEvents, TransportClient
from agentenv.utils.callback_queue import CallbackQueue

_CALLBACK_QUEUE_KEY = -1


@dataclass
class _NodeSession:
    """The state of the calls to one `BatchForwarder` on one node."""

    node: NodeClient
    forwarder_id: int = field(default_factory=id_counter.__next__)
    channels: dict[int, RemoteChannel] = field(default_factory=dict)
    outbox: list[tuple[int, bytes]] = field(default_factory=list)
    needs_flush: bool = False
    calls_in_flight: deque[Future[Any]] = field(default_factory=deque)
    sequence_number: int = 0
    send_time: float = 0.0
    # Stays True if a send or a receive was interrupted, as by Ctrl-C: its bytes may be lost.
    is_interrupted: bool = False

    def is_broken(self) -> bool:
        return self.is_interrupted or self.node.is_lost

    def has_response(self) -> bool:
        return bool(self.calls_in_flight) and self.calls_in_flight[0].done()


class RayTransport:
    """Implements `Transport`. A guest's id is the key for both directions."""

    _client: TransportClient  # Set by `bind`.

    def __init__(self) -> None:
        self._sessions: dict[NodeClient, _NodeSession] = {}
        self._sessions_by_key: dict[int, _NodeSession] = {}
        self._received: dict[int, bytes] = {}
        self._is_polling = False
        self._completions = CallbackQueue()  # Ray's threads notify it when a call finishes.
        self._epoll = select.epoll()
        self._epoll.register(self._completions.fd, select.EPOLLIN)
        # Returns all received data. `pop` takes the size hint as its default, which is never used.
        self.read = cast(Callable[[int, int], bytes], self._received.pop)
        self.write: Callable[[int, bytes], int] = self._enqueue_write
        self.get_write_key: Callable[[Channel], int] = operator.attrgetter("guest_id")

    @property
    def blocked_keys(self) -> Container[int]:
        return ()

    def bind(self, client: TransportClient) -> int:
        self._client = client
        self._epoll.register(client.callback_queue.fd, select.EPOLLIN)
        return _CALLBACK_QUEUE_KEY

    def fileno(self) -> int:
        return self._epoll.fileno()

    def get_cpus(self) -> Sequence[int]:
        return ()

    def is_open(self, channel: Channel) -> bool:
        return not cast(RemoteChannel, channel).is_closed

    def register(self, channel: Channel) -> int:
        remote_channel = cast(RemoteChannel, channel)
        if remote_channel.node not in self._sessions:
            self._sessions[remote_channel.node] = _NodeSession(remote_channel.node)
        session = self._sessions_by_key[remote_channel.guest_id] = self._sessions[
            remote_channel.node
        ]
        session.channels[remote_channel.guest_id] = remote_channel
        return remote_channel.guest_id

    def unregister(self, channel: Channel) -> None:
        key = self.get_write_key(channel)
        session = self._sessions_by_key.pop(key)
        del session.channels[key]
        self._received.pop(key, None)
        if session.outbox:
            session.outbox = [entry for entry in session.outbox if entry[0] != key]
        if session.is_broken() and not session.channels:
            self._close_session(session)

    def _enqueue_write(self, key: int, data: bytes) -> int:
        self._sessions_by_key[key].outbox.append((key, data))
        return len(data)

    def write_buffered(self, channel: Channel, data: bytes) -> None:
        self._enqueue_write(self.get_write_key(channel), data)

    def resize_buffer(self, key: int, size: int) -> None:
        """Do nothing: each node sizes its own pipes."""

    def flush(self) -> None:
        for session in self._sessions.values():
            session.needs_flush = bool(session.outbox)
        if not self._is_polling:
            self._send_due_calls()

    def end_poll(self) -> None:
        self._is_polling = False
        self._send_due_calls()

    def _send_due_calls(self) -> None:
        for session in self._sessions.values():
            # An outbox that needs no flush has only internal requests, which join the next step.
            if session.needs_flush or (
                not session.calls_in_flight
                and self._client.is_awaiting_reply(session.channels, not session.outbox)
            ):
                self._send_batch(session)

    def _send_batch(self, session: _NodeSession) -> None:
        if session.is_interrupted:
            return
        client, completions = self._client, self._completions
        request = ForwardRequest(
            session.sequence_number, session.outbox, client.is_lockstep, client.tick_seconds
        )
        session.is_interrupted = True
        session.sequence_number += 1
        session.outbox, session.needs_flush, session.send_time = [], False, monotonic()
        pickled_request = pickle.dumps((session.forwarder_id, *request))
        future = session.node.start_call("forward_batch", pickled_request)
        session.calls_in_flight.append(future)
        future.add_done_callback(lambda _: completions.notify())
        session.is_interrupted = False

    def wait(self, timeout: float) -> ReadyEvents:
        self._is_polling, client = True, self._client
        for session in self._sessions.values():
            # An empty call on each tick detects the death of a guest that has no request.
            is_due = monotonic() > session.send_time + client.tick_seconds
            if (is_due and not session.calls_in_flight) or (
                session.outbox and not client.is_lockstep
            ):
                self._send_batch(session)
        if self._received:  # Nothing reads the late data of a guest that has been unregistered.
            for key in self._received.keys() - self._sessions_by_key.keys():
                del self._received[key]
        # An interrupted poll leaves data unread, which must precede the next response's.
        has_unread_data = bool(self._received)
        ready_fds = dict(self._epoll.poll(0 if has_unread_data else timeout))
        has_callbacks = client.callback_queue.fd in ready_fds
        if not has_unread_data:
            self._receive_responses()
        events = [(key, select.EPOLLIN) for key in self._received]
        if has_callbacks:
            events.append((_CALLBACK_QUEUE_KEY, select.EPOLLIN))
        return events

    def _receive_responses(self) -> None:
        try:
            self._completions.run_pending()
            for session in list(self._sessions.values()):
                self._receive_response(session)
        except BaseException:
            for session in self._sessions.values():
                session.is_interrupted = True
            raise

    def _receive_response(self, session: _NodeSession) -> None:
        """Process at most one response, the oldest, so that each guest's bytes stay in order."""
        if session.has_response():
            with contextlib.suppress(NodeLost):
                pickled_response = session.node.get_result(session.calls_in_flight.popleft())
                self._store_response(session, ForwardResponse(*pickle.loads(pickled_response)))
            if session.has_response():
                self._completions.notify()
        if not session.is_broken():
            return
        # Report end of stream for every guest. The session closes when the last is unregistered.
        self._received.update(dict.fromkeys(session.channels, b""))
        if not session.channels:
            self._close_session(session)

    def _store_response(self, session: _NodeSession, response: ForwardResponse) -> None:
        for key in session.channels.keys() & response.traffic_guest_ids:
            session.channels[key].on_traffic()
        for key in session.channels.keys() & response.cpu_wait_seconds:
            session.channels[key].cpu_wait_seconds = response.cpu_wait_seconds[key]
        self._received.update(response.received)

    def get_wait_fd(self, channel: Channel) -> int | None:
        return None  # Each node waits for the last of its own guests.

    def get_cpu_wait_seconds(self, channel: Channel, pid: int) -> float:
        return cast(RemoteChannel, channel).cpu_wait_seconds

    def _close_session(self, session: _NodeSession) -> None:
        del self._sessions[session.node]
        if not session.node.is_lost:
            session.node.start_call("close_forwarder", session.forwarder_id)

    def close(self) -> None:
        for session in list(self._sessions.values()):
            self._close_session(session)
        self._epoll.close()
        self._completions.close()
