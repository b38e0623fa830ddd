"""Writes requests to guests and reads their replies, in the caller's thread with no task switch.

In the main thread, a signal handler can raise at any instruction. Code that runs rarely is atomic.
The code that runs on every step cannot afford that, so it cleans up in `except` clauses: a reply
that was being stored is stored completely, and the guest whose channel was in use is marked as
desynchronized. The next poll recovers that guest as it would after a crash.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from time import monotonic

from agentenv.backends.channel import Channel
from agentenv.faults import Fault, FaultKind
from agentenv.recovery.messages import LifecycleOperation
from agentenv.recovery.replies import parse_checkpoint_reply
from agentenv.scheduler.affinity import AffinityBalancer
from agentenv.scheduler.connection import (
    INITIAL_READ_BYTES,
    Attachment,
    GuestConnection,
    OperationCallback,
    ReplyCallback,
    RequestBatch,
    SupervisorHandle,
)
from agentenv.scheduler.deadline import RequestDeadline
from agentenv.scheduler.transport import Transport
from agentenv.utils.callback_queue import CallbackQueue
from agentenv.utils.interrupts import atomic, run_atomically
from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import (
    CHECKPOINT_DUE_ID,
    LARGE_PAYLOAD_BYTES,
    PROGRESS_ID,
    SHARED_BUFFER_BODY_OFFSET,
    ProtocolError,
    RawBytes,
)
from agentenv_guest.system.pipes import MAX_PIPE_BYTES

_MAX_TICK_SECONDS = 0.25
_INTERRUPT_FAULT = Fault(FaultKind.INTERRUPTED, "was in use when the trainer was interrupted")


def _ignore_reply(env_ids: Sequence[int], message: bytes, raw: RawBytes) -> None:
    """Discard the reply to an internal request that has no result."""


def _on_checkpoint_reply(
    connection: GuestConnection,
    read_bytes: int,
    env_ids: Sequence[int],
    message: bytes,
    raw: RawBytes,
) -> None:
    if connection.attachment:
        # Restore the previous read size: a large buffer slows every read of a small reply.
        connection.attachment.read_bytes = read_bytes
    checkpoint, _ = parse_checkpoint_reply(message, raw)
    connection.record_checkpoint(checkpoint)


class Multiplexer:
    """Performs non-blocking I/O for a set of guest connections over one transport.

    `poll` also runs a periodic tick, which enforces request timeouts, idle timeouts and the size
    limit of each recovery log.
    """

    def __init__(self, transport: Transport) -> None:
        """Create a multiplexer that takes ownership of `transport`."""
        self.callback_queue = CallbackQueue()
        self.tick_seconds = _MAX_TICK_SECONDS
        # Held around `submit` and `poll` if several threads call them.
        self.lock = threading.RLock()
        self.affinity_balancer = AffinityBalancer(transport.get_cpus())
        self.is_lockstep = False  # Whether the caller needs all replies before it can use any.
        self._transport, self._blocked_keys = transport, transport.blocked_keys
        self._connections: list[GuestConnection] = []
        self._attachments: dict[int, Attachment] = {}  # By read key.
        self._is_mid_frame = False  # Whether a guest's reply has been only partly read.
        self._needs_resync = False  # Whether any attachment is desynchronized.
        self._last_tick_time = self._next_tick_time = monotonic()
        self._callback_queue_key = transport.bind(self)

    def fileno(self) -> int:
        """Return a descriptor that is readable when `poll` has work other than timeouts."""
        return self._transport.fileno()

    def is_idle(self) -> bool:
        return all(connection.is_idle() for connection in self._connections)

    def create_connection(
        self,
        supervisor: SupervisorHandle,
        on_checkpoint: Callable[[float], None],
        *,
        step_timeout: float,
        idle_timeout: float | None,
        journal_bytes: int,
    ) -> GuestConnection:
        connection = GuestConnection(
            self,
            supervisor,
            on_checkpoint,
            step_timeout=step_timeout,
            idle_timeout=idle_timeout,
            journal_bytes=journal_bytes,
        )
        self._connections.append(connection)
        self.tick_seconds = min(self.tick_seconds, step_timeout / 8)
        return connection

    # Implements `ConnectionOwner`.

    def create_attachment(
        self, connection: GuestConnection, channel: Channel, pid: int
    ) -> Attachment | None:
        if not self._transport.is_open(channel):
            return None
        deadline = RequestDeadline(partial(self._transport.get_cpu_wait_seconds, channel, pid))
        return Attachment(connection, channel, deadline)

    def attach(self, attachment: Attachment) -> None:
        attachment.read_key = self._transport.register(attachment.channel)
        self._attachments[attachment.read_key] = attachment
        if pending_frames := b"".join(frame for *_, frame in attachment.pending):
            self._transport.write_buffered(attachment.channel, pending_frames)
            self._transport.flush()

    # Implements `TransportClient`.

    def is_awaiting_reply(self, read_keys: Iterable[int], include_internal: bool) -> bool:
        return any(
            attachment.pending and (include_internal or attachment.connection.has_user_request())
            for attachment in map(self._attachments.__getitem__, read_keys)
        )

    def on_write_error(self, read_key: int) -> None:
        self._report_fault(self._attachments[read_key], None)

    def on_write_interrupted(self, read_key: int) -> None:
        self._mark_desynchronized(self._attachments.get(read_key))

    # Called by the vector env.

    def submit(
        self, batch: RequestBatch, requests: Iterable[tuple[GuestConnection, Sequence[int], bytes]]
    ) -> None:
        """Write each (connection, env ids, frame) in `requests` without blocking.

        For each request, a later `poll` calls either `batch.on_reply` or `batch.on_loss`.
        """
        transport, blocked_keys = self._transport, self._blocked_keys
        write, get_write_key = transport.write, transport.get_write_key
        connection = None
        try:
            for connection, env_ids, frame in requests:
                try:
                    connection.pending.append((batch, env_ids, frame))
                    if (attachment := connection.attachment) is None:
                        connection.on_request_deferred()
                        continue
                    attachment.idle_since = None
                    key = get_write_key(attachment.channel)
                    if blocked_keys and key in blocked_keys:
                        transport.write_buffered(attachment.channel, frame)
                        continue
                    if connection.fault_injector:
                        frame = connection.fault_injector(batch, frame)
                    if (written_bytes := write(key, frame)) == len(frame):
                        continue
                except BlockingIOError:
                    written_bytes = 0
                except ConnectionError:
                    self._report_fault(connection.attachment, None)
                    continue
                assert attachment is not None
                transport.resize_buffer(key, len(frame))
                transport.write_buffered(attachment.channel, frame[written_bytes:])
            if not batch.is_internal:
                transport.flush()
        except BaseException:
            if connection is not None:
                self._mark_desynchronized(connection.attachment)
                connection.on_request_deferred()
            transport.flush()
            raise

    def cancel_requests(self, connection: GuestConnection) -> None:
        """Have a task guest stop its pending resets and steps. Each still gets a reply."""
        if not connection.has_user_request():
            return
        # The point at which a request stops is not reproducible, so like network traffic it
        # rules out a replay until the next checkpoint.
        connection.recovery_log.record_traffic()
        self._submit_internal_request(connection, frames.CANCEL_REQUEST, _ignore_reply)
        self._transport.flush()

    def get_last_reply_fd(self, connections: list[GuestConnection]) -> int | None:
        """Return the descriptor for `wait_for_last_reply`, or None if that wait is unsafe.

        Removes the trailing `connections` that have no pending request.
        """
        while connections and not connections[-1].pending:
            connections.pop()
        if connections and (attachment := connections[-1].attachment) and not self._is_mid_frame:
            return self._transport.get_wait_fd(attachment.channel)
        return None

    def poll(self, timeout: float) -> bool:
        """Handle I/O events, waiting up to `timeout` seconds. Return whether there were any."""
        transport, attachment = self._transport, None
        try:
            if self._needs_resync:
                self._recover_desynchronized_guests()
            events = transport.wait(timeout)
            attachments, read = self._attachments, transport.read
            has_callbacks = self._is_mid_frame = False
            for key, _ in events:
                if (attachment := attachments.get(key)) is None:
                    has_callbacks = has_callbacks or key == self._callback_queue_key
                    continue
                request = None  # Set while the fast path may have stored the reply to it.
                try:
                    data, pending = read(key, attachment.read_bytes), attachment.pending
                    if pending and not attachment.channel.reader.missing_bytes:
                        batch, env_ids, frame = pending[0]
                        if batch.fast_path and len(env_ids) == 1:
                            request = pending[0]
                            if batch.fast_path(env_ids[0], data):
                                pending.popleft()
                                attachment.journal.append(frame)
                                continue
                            request = None
                    self._parse_replies(attachment, data)
                except ProtocolError as error:
                    self._report_fault(attachment, Fault.from_protocol_error(error))
                except ConnectionError:
                    self._report_fault(attachment, None)
                except BlockingIOError:
                    pass
                except BaseException:
                    if request and batch.fast_path and batch.fast_path(env_ids[0], data):
                        attachment.connection.complete_reply(request, lambda: None)
                    raise
            attachment = None
            # Callbacks run last, because one may attach a new guest that reuses a key in `events`.
            if has_callbacks:
                run_atomically(self.callback_queue.run_pending)
            if (now := monotonic()) >= self._next_tick_time:
                self._run_tick(now)
            return bool(events)
        except BaseException:
            self._mark_desynchronized(attachment)
            raise
        finally:
            transport.end_poll()

    def _mark_desynchronized(self, attachment: Attachment | None) -> None:
        """Defer the guest's recovery to the next poll, so that `close` can still close its envs."""
        if attachment is not None:
            attachment.is_desynchronized = self._needs_resync = True

    @atomic
    def _recover_desynchronized_guests(self) -> None:
        self._needs_resync = False
        for attachment in list(self._attachments.values()):
            if attachment.is_desynchronized:
                self._report_fault(attachment, _INTERRUPT_FAULT)

    def wake(self, connection: GuestConnection) -> None:
        """Resume a paused guest, or restart the idle timeout of a running guest."""
        if connection.attachment:
            connection.attachment.idle_since = None
        connection.wake()

    @atomic
    def run_operation(
        self, connection: GuestConnection, operation: LifecycleOperation, on_done: OperationCallback
    ) -> None:
        """Have an idle guest's supervisor run `operation`. Requests are deferred until it ends."""
        assert connection.attachment is not None
        self.affinity_balancer.unpin_guest(connection)
        self._detach_channel(connection.attachment)
        connection.start_operation(operation, on_done)

    def _parse_replies(self, attachment: Attachment, data: bytes) -> None:
        if not data:
            raise ConnectionResetError
        connection = attachment.connection
        reader = attachment.channel.reader
        pending = attachment.pending
        for request_id, message, raw in reader.feed(data):
            if not pending:
                raise ProtocolError("a reply while no request was pending")
            batch, env_ids, frame = request = pending[0]
            if request_id == batch.id:
                try:
                    batch.on_reply(env_ids, message, raw)
                    pending.popleft()
                    attachment.journal.append(frame)
                except ProtocolError:
                    raise
                except BaseException:
                    store_reply = partial(batch.on_reply, env_ids, message, raw)
                    with contextlib.suppress(ProtocolError):
                        connection.complete_reply(request, store_reply)
                    raise
                size = len(message) + len(raw)
                if size >= LARGE_PAYLOAD_BYTES and not batch.is_internal:
                    attachment.requested_shared_buffer_bytes = size + SHARED_BUFFER_BODY_OFFSET
            elif request_id == CHECKPOINT_DUE_ID:
                attachment.needs_memory_checkpoint = bool(frames.unpack_message(message))
                attachment.is_checkpoint_due = True
            elif request_id == PROGRESS_ID:
                connection.record_progress(frames.unpack_message(message))
                attachment.deadline.record_progress(pending[0], len(env_ids))
            else:
                raise ProtocolError(f"a reply to request {request_id}, expected {batch.id}")
            if connection.attachment is None:
                return  # `on_reply` submitted a request, and that write detected a fault.
        reader.release_shared_buffer()
        if reader.missing_bytes:
            self._is_mid_frame = True
            self._grow_read_buffer(attachment, reader.missing_bytes + len(data))
        elif pending:
            pass
        elif attachment.requested_shared_buffer_bytes > attachment.shared_buffer_bytes:
            self._grow_shared_buffer(attachment)
        elif attachment.is_checkpoint_due:
            self._start_checkpoint(attachment)

    @atomic
    def _grow_shared_buffer(self, attachment: Attachment) -> None:
        # The spare capacity uses no memory until its pages are written.
        attachment.shared_buffer_bytes = 2 * attachment.requested_shared_buffer_bytes
        if attachment.channel.send_shared_buffer(attachment.shared_buffer_bytes):
            attachment.read_bytes = INITIAL_READ_BYTES
            self._submit_internal_request(
                attachment.connection, frames.SHARED_BUFFER_REQUEST, _ignore_reply
            )

    def _submit_internal_request(
        self, connection: GuestConnection, message: bytes, on_reply: ReplyCallback
    ) -> None:
        batch = RequestBatch(on_reply, lambda env_ids, fault: None)
        batch.is_internal = True
        self.submit(batch, [(connection, connection.env_ids, frames.pack_frame(batch.id, message))])

    def _grow_read_buffer(self, attachment: Attachment, frame_bytes: int) -> None:
        """Grow the read size and the pipe, so that `frame_bytes` take one write and one read."""
        required_bytes = min(frame_bytes + INITIAL_READ_BYTES, MAX_PIPE_BYTES)
        attachment.read_bytes = max(attachment.read_bytes, required_bytes)
        if attachment.read_bytes > attachment.pipe_bytes:
            attachment.pipe_bytes = 1 << (attachment.read_bytes - 1).bit_length()
            self._transport.resize_buffer(attachment.read_key, attachment.pipe_bytes)

    def _start_checkpoint(self, attachment: Attachment) -> None:
        connection = attachment.connection
        attachment.is_checkpoint_due = False
        if not connection.begin_checkpoint():
            return  # Checkpointing crashes this guest, so recovery uses the existing journal.
        if attachment.needs_memory_checkpoint:
            self.run_operation(
                connection, LifecycleOperation(), connection.record_memory_checkpoint
            )
            return
        connection.recovery_log.prepare_checkpoint()
        self._submit_internal_request(
            connection,
            frames.CHECKPOINT_REQUEST,
            partial(_on_checkpoint_reply, connection, attachment.read_bytes),
        )

    @atomic
    def _run_tick(self, now: float) -> None:
        self.affinity_balancer.rebalance(self._connections, now - self._last_tick_time)
        # A long gap means that the trainer was suspended or busy, and could not read a reply.
        elapsed_seconds = min(now - self._last_tick_time, 2 * self.tick_seconds)
        self._last_tick_time, self._next_tick_time = now, now + self.tick_seconds
        for connection in self._connections:
            connection.recovery_log.enforce_size_limit()
            if (attachment := connection.attachment) is None:
                continue
            if not connection.pending:
                if connection.idle_timeout:
                    self.pause_if_idle(connection, connection.idle_timeout)
                continue
            if attachment.channel.host_wait_count:
                continue  # The host is building the guest's image, or deflating its balloon.
            batch, env_ids, _ = request = connection.pending[0]
            timeout = max(connection.step_timeout, batch.timeout)
            if attachment.deadline.has_expired(request, len(env_ids), timeout, elapsed_seconds):
                self._report_fault(attachment, Fault.from_timeout(timeout))

    @atomic
    def pause_if_idle(self, connection: GuestConnection, timeout: float) -> None:
        """Pause the guest if it has had no request for `timeout` seconds."""
        if connection.attachment and (connection.get_idle_seconds() or 0.0) >= timeout:
            self.affinity_balancer.unpin_guest(connection)
            self._detach_channel(connection.attachment)
            connection.pause()

    def _detach_channel(self, attachment: Attachment) -> None:
        self._transport.unregister(attachment.channel)
        del self._attachments[attachment.read_key]

    @atomic
    def _report_fault(self, attachment: Attachment | None, fault: Fault | None) -> None:
        if attachment and attachment.connection.attachment is attachment:
            self._detach_channel(attachment)
            attachment.connection.report_fault(fault)

    def close(self) -> None:
        for connection in self._connections:
            # Frees the temporary files of large states.
            connection.recovery_log.replace_segments(())
        self._transport.close()
        self.callback_queue.close()
