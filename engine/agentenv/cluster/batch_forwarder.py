"""Runs on a node: writes a batch of request frames to its guests, and collects their replies.

It only forwards bytes. The trainer's multiplexer validates them, as it does for a local guest.
"""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio

from agentenv.backends.base import Guest
from agentenv.backends.channel import wait_for_last_reply
from agentenv.scheduler.transport import EpollTransport
from agentenv_guest.protocol.frames import FIRST_REQUEST_ID, HEADER, FrameReader, ProtocolError
from agentenv_guest.system.pipes import MAX_PIPE_BYTES

_INITIAL_READ_BYTES = 448
_MAX_RESPONSE_BYTES = 64 << 20
_CPU_WAIT_REPORT_INTERVAL_SECONDS = 1.0


class ForwardRequest(NamedTuple):
    """The frames that one multiplexer sends to one node's guests in one call."""

    sequence_number: int
    frames: list[tuple[int, bytes]]  # (guest id, frame)
    is_lockstep: bool  # Whether the trainer needs all replies before it can use any.
    timeout: float  # The maximum wait for replies, in seconds.


class ForwardResponse(NamedTuple):
    """The data that a node's guests have produced since the previous response."""

    received: dict[int, bytes]  # By guest id. Empty bytes mean end of stream.
    traffic_guest_ids: list[int]  # Guests that have used the network since the last report.
    cpu_wait_seconds: dict[int, float]  # Total run queue time, by guest id.


@dataclass(eq=False, slots=True)
class NodeGuest:
    """A guest on this node, and its forwarding state."""

    guest_id: int
    guest: Guest
    has_network_traffic: bool = False
    # Set from a multiplexer's first request until the next call from the guest's supervisor.
    forwarder: BatchForwarder | None = None
    reader: FrameReader = field(default_factory=FrameReader)
    expected_id_bytes: bytes = b""  # The latest request's id, encoded as in a frame header.
    read_key: int = -1  # In the transport of `forwarder`.

    def record_traffic(self) -> None:
        self.has_network_traffic = True

    def consume_traffic_flag(self) -> bool:
        """Return and clear `has_network_traffic`."""
        had_traffic, self.has_network_traffic = self.has_network_traffic, False
        return had_traffic

    def detach_from_forwarder(self) -> None:
        if self.forwarder:
            self.forwarder.detach_guest(self)


class BatchForwarder:
    """Serves the requests of one multiplexer.

    Ray may start calls in any order, so they are processed by sequence number.
    """

    def __init__(self, guests: dict[int, NodeGuest]) -> None:
        self._guests = guests
        self._transport = EpollTransport()
        self._guests_by_key: dict[int, NodeGuest] = {}
        self._pending_guests: dict[NodeGuest, None] = {}  # An ordered set, in write order.
        self._egress_guests: set[NodeGuest] = set()
        self._received: dict[int, bytes] = {}
        # Chunks after a guest's first are joined only once, because a reply may be large.
        self._extra_chunks: dict[int, list[bytes]] = {}
        self._received_bytes = 0
        self._is_mid_frame = False
        self._next_sequence_number = 0
        self._sequence_condition = anyio.Condition()
        self._wait_scope = anyio.CancelScope()
        self._last_cpu_wait_report_time = time.monotonic()

    async def forward_batch(self, request: ForwardRequest) -> ForwardResponse:
        """Write the request's frames and wait for replies.

        Returns early, with the data read so far, when the next request arrives.
        """
        if request.sequence_number == self._next_sequence_number:
            self._wait_scope.cancel()
        async with self._sequence_condition:
            while request.sequence_number != self._next_sequence_number:
                await self._sequence_condition.wait()
            self._next_sequence_number += 1
            self._write_frames(request.frames)
            has_successor = self._sequence_condition.statistics().tasks_waiting
            self._sequence_condition.notify_all()
            with anyio.move_on_after(0 if has_successor else request.timeout) as self._wait_scope:
                await self._collect_replies(request.is_lockstep)
            return self._build_response()

    def _write_frames(self, frames: list[tuple[int, bytes]]) -> None:
        """Write `frames`, ignoring a broken channel: its next read reports the end of stream."""
        guests, pending_guests, transport = self._guests, self._pending_guests, self._transport
        write, blocked_keys = transport.write, transport.blocked_keys
        for guest_id, frame in frames:
            if (node_guest := guests.get(guest_id)) is None:
                continue  # Its supervisor has stopped it.
            if node_guest.forwarder is None:
                self._attach_guest(node_guest)
            pending_guests[node_guest], node_guest.expected_id_bytes = None, frame[4:8]
            channel, written_bytes = node_guest.guest.channel, 0
            if (key := channel.write_fd) not in blocked_keys:
                try:
                    if (written_bytes := write(key, frame)) == len(frame):
                        continue
                except BlockingIOError, ConnectionError:
                    pass
                transport.resize_buffer(key, len(frame))
            transport.write_buffered(channel, frame[written_bytes:])

    def _attach_guest(self, node_guest: NodeGuest) -> None:
        node_guest.read_key = self._transport.register(node_guest.guest.channel)
        node_guest.forwarder = self
        self._guests_by_key[node_guest.read_key] = node_guest
        if node_guest.guest.egress_listener:
            self._egress_guests.add(node_guest)

    def detach_guest(self, node_guest: NodeGuest) -> None:
        node_guest.forwarder = None
        self._transport.unregister(node_guest.guest.channel)
        del self._guests_by_key[node_guest.read_key]
        self._pending_guests.pop(node_guest, None)
        self._egress_guests.discard(node_guest)

    async def _collect_replies(self, is_lockstep: bool) -> None:
        while self._received_bytes < _MAX_RESPONSE_BYTES:
            self._read_available()
            if self._received and not (is_lockstep and self._pending_guests):
                return
            if not (is_lockstep and self._wait_for_last_guest()):
                await anyio.wait_readable(self._transport.fileno())

    def _wait_for_last_guest(self) -> bool:
        """Block briefly on the last guest that was written to. Return whether it replied."""
        if self._is_mid_frame or not self._pending_guests:
            return False
        fd = self._transport.get_wait_fd(next(reversed(self._pending_guests)).guest.channel)
        return fd is not None and wait_for_last_reply(fd)

    def _read_available(self) -> None:
        guests, received, pending_guests = self._guests_by_key, self._received, self._pending_guests
        read, self._is_mid_frame = self._transport.read, False
        for key, _ in self._transport.wait(0):
            if key not in guests:
                continue  # It is a write key.
            node_guest = guests[key]
            try:
                data = read(
                    key, min(node_guest.reader.missing_bytes, MAX_PIPE_BYTES) or _INITIAL_READ_BYTES
                )
            except BlockingIOError:
                continue
            except ConnectionError:
                data = b""
            if node_guest.guest_id not in received:
                received[node_guest.guest_id] = data
            elif data:
                self._extra_chunks.setdefault(node_guest.guest_id, []).append(data)
            else:  # Deliver the data already read. The next response reports the end of stream.
                pending_guests.pop(node_guest, None)
                continue
            self._received_bytes += len(data)
            if not data:
                self.detach_guest(node_guest)
            elif self._completes_reply(node_guest, data):
                pending_guests.pop(node_guest, None)

    def _completes_reply(self, node_guest: NodeGuest, data: bytes) -> bool:
        """Return whether `data` completes the reply to the guest's latest request."""
        if (
            not node_guest.reader.missing_bytes
            and data[4:8] == node_guest.expected_id_bytes
            and len(data) >= HEADER.size
        ):
            _, _, message_size, raw_size = HEADER.unpack_from(data)
            if HEADER.size + message_size + raw_size == len(data):
                return True
        try:
            frames = node_guest.reader.feed(data)
        except ProtocolError:
            return True  # The trainer parses the same bytes, and reports the fault.
        if node_guest.reader.missing_bytes:
            self._is_mid_frame = True
            if len(data) == _INITIAL_READ_BYTES < node_guest.reader.missing_bytes // 8:
                self._transport.resize_buffer(
                    node_guest.read_key, node_guest.reader.missing_bytes + len(data)
                )
        expected_id = max(int.from_bytes(node_guest.expected_id_bytes, "little"), FIRST_REQUEST_ID)
        return any(request_id == expected_id for request_id, *_ in frames)

    def _build_response(self) -> ForwardResponse:
        received, self._received = self._received, {}
        self._received_bytes = 0
        cpu_wait_seconds = {}
        while self._extra_chunks:
            guest_id, chunks = self._extra_chunks.popitem()
            received[guest_id] = b"".join([received[guest_id], *chunks])
        report_due_time = self._last_cpu_wait_report_time + _CPU_WAIT_REPORT_INTERVAL_SECONDS
        if self._pending_guests and (now := time.monotonic()) > report_due_time:
            self._last_cpu_wait_report_time = now
            for node_guest in self._pending_guests:
                channel, pid = node_guest.guest.channel, node_guest.guest.process.pid
                cpu_wait_seconds[node_guest.guest_id] = self._transport.get_cpu_wait_seconds(
                    channel, pid
                )
        traffic_guest_ids = [
            node_guest.guest_id
            for node_guest in self._egress_guests
            if node_guest.consume_traffic_flag()
        ]
        return ForwardResponse(received, traffic_guest_ids, cpu_wait_seconds)

    async def close(self) -> None:
        self._wait_scope.cancel()
        async with self._sequence_condition:
            for node_guest in list(self._guests_by_key.values()):
                self.detach_guest(node_guest)
            self._transport.close()
