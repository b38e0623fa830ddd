"""The multiplexer's connection to one guest, across that guest's restarts.

A guest's channel has one owner at a time. The multiplexer owns it in the CONNECTED state, and the
guest's supervisor owns it in every other. Requests are accepted in every state: they stay in
`pending` until they are answered or lost, and are sent again on each entry to CONNECTED.

    STARTING     The supervisor has not yet delivered the first guest.
    CONNECTED    Requests are written and replies are read. Only here is `attachment` set.
    SUSPENDED    The supervisor is running a checkpoint, a snapshot or a restore.
    PAUSED       The guest was idle, and has been paused. A request or `wake` resumes it.
    RESUMING     The supervisor has been told to resume a paused guest.
    RECOVERING   The guest had a fault, and the supervisor is replacing it.
    FAILED       The supervisor could not replace it. Every request is reported as lost.

`TRANSITIONS` lists every legal transition, and only `GuestConnection._apply_event` performs one. A
guest can die in any state in which the supervisor owns the channel. The connection then receives
only the outcome, GUEST_READY or RESTART_FAILED. All transitions happen in the thread that polls the
multiplexer; the supervisor's calls reach that thread through the multiplexer's callback queue.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Protocol

from agentenv.backends.channel import Channel
from agentenv.errors import AgentEnvError
from agentenv.faults import Fault
from agentenv.recovery import log
from agentenv.recovery.log import Checkpoint, RecoveryLog, RestorePoint
from agentenv.recovery.messages import LifecycleOperation, SupervisorRequest, SupervisorResponse
from agentenv.scheduler.deadline import RequestDeadline
from agentenv.utils.callback_queue import CallbackQueue
from agentenv.utils.interrupts import atomic, run_atomically
from agentenv_guest.protocol.frames import FIRST_REQUEST_ID, ProtocolError, RawBytes

INITIAL_READ_BYTES = 256
_MAX_FAILED_CHECKPOINTS = 3
_REQUEST_ID_COUNT = 2**32 - FIRST_REQUEST_ID
# Receives (env ids, message, raw bytes). The raw bytes are valid only during the call.
ReplyCallback = Callable[[Sequence[int], bytes, RawBytes], None]
# Receives `SupervisorResponse.outcome`.
OperationCallback = Callable[[RestorePoint | AgentEnvError | None], object]


class ConnectionState(Enum):
    STARTING = auto()
    CONNECTED = auto()
    SUSPENDED = auto()
    PAUSED = auto()
    RESUMING = auto()
    RECOVERING = auto()
    FAILED = auto()


class ConnectionEvent(Enum):
    GUEST_READY = auto()
    FAULT = auto()
    OPERATION_STARTED = auto()
    IDLE_TIMEOUT = auto()
    WAKE = auto()
    RESTART_FAILED = auto()


_SUPERVISOR_OUTCOMES = {
    ConnectionEvent.GUEST_READY: ConnectionState.CONNECTED,
    ConnectionEvent.RESTART_FAILED: ConnectionState.FAILED,
}
TRANSITIONS: dict[ConnectionState, dict[ConnectionEvent, ConnectionState]] = {
    ConnectionState.STARTING: {ConnectionEvent.GUEST_READY: ConnectionState.CONNECTED},
    ConnectionState.CONNECTED: {
        ConnectionEvent.FAULT: ConnectionState.RECOVERING,
        ConnectionEvent.OPERATION_STARTED: ConnectionState.SUSPENDED,
        ConnectionEvent.IDLE_TIMEOUT: ConnectionState.PAUSED,
    },
    ConnectionState.SUSPENDED: _SUPERVISOR_OUTCOMES,
    ConnectionState.PAUSED: {
        ConnectionEvent.WAKE: ConnectionState.RESUMING,
        **_SUPERVISOR_OUTCOMES,
    },
    ConnectionState.RESUMING: _SUPERVISOR_OUTCOMES,
    ConnectionState.RECOVERING: _SUPERVISOR_OUTCOMES,
    ConnectionState.FAILED: {},
}
_STABLE_STATES = (ConnectionState.CONNECTED, ConnectionState.PAUSED, ConnectionState.FAILED)


class RequestBatch:
    """The request id, callbacks and flags shared by all requests of one `submit` call."""

    __slots__ = ("fast_path", "id", "is_internal", "is_step", "on_loss", "on_reply", "timeout")
    _id_counter = itertools.count()

    def __init__(
        self,
        on_reply: ReplyCallback,
        on_loss: Callable[[Sequence[int], Fault], None],
        timeout: float = 0.0,
    ) -> None:
        self.id = FIRST_REQUEST_ID + next(self._id_counter) % _REQUEST_ID_COUNT
        # Must raise ProtocolError, without side effects, if the reply is invalid. If it is
        # interrupted, it is called again with the same reply.
        self.on_reply = on_reply
        self.on_loss = on_loss
        self.timeout = timeout  # Applies if it exceeds the guest's `step_timeout`.
        # Receives (env id, unparsed bytes) for a single-env request. Returns True if it consumed
        # the bytes as the complete reply.
        self.fast_path: Callable[[int, bytes], bool] | None = None
        # For a step, the guest reports an error for each lost env and still steps the others.
        self.is_step = False
        self.is_internal = False  # Issued by the engine, so the trainer does not wait for it.


PendingRequest = tuple[RequestBatch, Sequence[int], bytes]  # (batch, env ids, frame)
type FrameFilter = Callable[[RequestBatch, bytes], bytes]  # Returns the frame to send.


class Attachment:
    """The I/O state of a connection while it is CONNECTED. Only the multiplexer writes it."""

    def __init__(
        self, connection: GuestConnection, channel: Channel, deadline: RequestDeadline
    ) -> None:
        self.connection, self.channel, self.deadline = connection, channel, deadline
        self.pending, self.journal = connection.pending, connection.recovery_log.journal
        self.read_key = -1  # Assigned when the transport registers `channel`.
        self.read_bytes, self.pipe_bytes = INITIAL_READ_BYTES, 0
        # A guest drops its shared buffer at a memory checkpoint, so no buffer outlives an
        # attachment.
        self.shared_buffer_bytes = self.requested_shared_buffer_bytes = 0
        self.is_checkpoint_due = self.needs_memory_checkpoint = False
        self.idle_since: float | None = None
        self.is_desynchronized = False  # An interrupt may have lost bytes in either direction.


class ConnectionOwner(Protocol):
    """The interface of the multiplexer that a connection uses."""

    callback_queue: CallbackQueue

    def create_attachment(
        self, connection: GuestConnection, channel: Channel, pid: int
    ) -> Attachment | None:
        """Create the I/O state for a guest's channel, without starting any I/O.

        Args:
            connection: The connection that is about to enter CONNECTED.
            channel: The channel that the supervisor delivered.
            pid: The id of the guest's process.

        Returns:
            The attachment, or None if the supervisor has already closed `channel`.
        """

    def attach(self, attachment: Attachment) -> None:
        """Start reading a channel, and write the pending requests to it.

        Args:
            attachment: The result of `create_attachment`.
        """


class SupervisorHandle(Protocol):
    """The interface of a guest's supervisor. Both methods are thread-safe and do not block."""

    def submit_request(self, request: SupervisorRequest) -> None:
        """Transfer the guest's channel to the supervisor.

        Args:
            request: The fault to recover from, or the operation to run.
        """

    def wake(self) -> None:
        """Resume the guest if it is paused."""


class EnvObserver(Protocol):
    """The interface of the vector env that contains the guest's envs."""

    def get_digests(self, env_ids: range) -> list[int | None]:
        """Return the digests that a replay must reproduce.

        Args:
            env_ids: The range passed to `GuestConnection.bind`.

        Returns:
            One digest per env, or None for an env that has no episode.
        """

    def on_interrupt(self) -> None:
        """Record that a reply callback was interrupted and repeated, so results may be wrong."""

    def on_restart(self, env_ids: range, fault: Fault, output: str, lost_env_ids: set[int]) -> None:
        """Record that the guest was restarted, or could not be.

        Args:
            env_ids: The range passed to `GuestConnection.bind`.
            fault: The cause of the restart.
            output: The last lines of the failed guest's output.
            lost_env_ids: The envs whose state was not restored.
        """


class GuestConnection:
    """The state machine, pending requests and recovery log of one guest.

    Other modules only read its attributes, except that the multiplexer's step loop appends to and
    pops from `pending` directly.
    """

    _observer: EnvObserver  # Set by `bind`.

    def __init__(
        self,
        owner: ConnectionOwner,
        supervisor: SupervisorHandle,
        on_checkpoint: Callable[[float], None],
        *,
        step_timeout: float,
        idle_timeout: float | None,
        journal_bytes: int,
    ) -> None:
        """Create a connection. `on_checkpoint` receives each checkpoint's duration in seconds."""
        self.step_timeout, self.idle_timeout = step_timeout, idle_timeout
        self.state = ConnectionState.STARTING
        self.attachment: Attachment | None = None
        self.pid: int | None = None
        self.failure: Fault | None = None  # Set in FAILED.
        self.pending: deque[PendingRequest] = deque()
        self.recovery_log = RecoveryLog(journal_bytes)
        self.env_ids = range(0)
        self.fault_injector: FrameFilter | None = None
        self._owner, self._supervisor, self._on_checkpoint = owner, supervisor, on_checkpoint
        self._on_operation_done: OperationCallback | None = None
        # The request and the env index in the guest's latest progress report.
        self._progress: tuple[PendingRequest, int] | None = None
        self._failed_checkpoint_count = 0  # Consecutive failures.

    def bind(
        self, env_ids: range, observer: EnvObserver, fault_injector: FrameFilter | None = None
    ) -> None:
        """Associate the connection with a vector env. Must be called before the first poll.

        This is separate from `__init__` because a vector env is constructed after its guests start.
        """
        self.env_ids, self._observer, self.fault_injector = env_ids, observer, fault_injector

    def _apply_event(self, event: ConnectionEvent, attachment: Attachment | None = None) -> None:
        if event not in TRANSITIONS[self.state]:
            raise RuntimeError(f"connection event {event.name} is illegal in {self.state.name}")
        self.state, self.attachment = TRANSITIONS[self.state][event], attachment

    def is_idle(self) -> bool:
        if self.pending or (self.attachment and self.attachment.is_desynchronized):
            return False
        return self.state in _STABLE_STATES

    def get_idle_seconds(self) -> float | None:
        """Return None unless the guest is connected and has no request. Thread-safe.

        The time starts at the first such call, so that a step need not read the clock.
        """
        if (attachment := self.attachment) is None or self.pending:
            return None
        now = time.monotonic()
        if (idle_since := attachment.idle_since) is not None:
            return now - idle_since
        attachment.idle_since = now
        if self.pending:  # Another thread has just submitted a request.
            attachment.idle_since = None
        return 0.0

    def has_user_request(self) -> bool:
        return any(not batch.is_internal for batch, *_ in list(self.pending))

    def get_digests(self) -> list[int | None]:
        return self._observer.get_digests(self.env_ids)

    # Called by the multiplexer.

    def wake(self) -> None:
        """Resume the guest if it is paused."""
        if self.state is ConnectionState.PAUSED:
            self._resume()

    @atomic
    def _resume(self) -> None:
        self._apply_event(ConnectionEvent.WAKE)
        self._supervisor.wake()

    def on_request_deferred(self) -> None:
        """Handle a request that was appended to `pending` in a state other than CONNECTED."""
        self.wake()
        if self.failure is not None:
            callback = partial(self._fail_pending_requests, self.failure)
            run_atomically(self._owner.callback_queue.post, callback)

    def complete_reply(self, request: PendingRequest, store_reply: Callable[[], object]) -> None:
        """Finish storing and journaling the reply to `request`, after that was interrupted.

        The journal must match the observer's digests, or the guest cannot be recovered.
        """
        self._observer.on_interrupt()
        if self.pending and self.pending[0] is request:
            store_reply()
            self.pending.popleft()
        journal, frame = self.recovery_log.journal, request[2]
        if not journal or journal[-1] is not frame:
            journal.append(frame)

    def record_progress(self, index: object) -> None:
        """Record that the guest has reached the env at `index` in its oldest request."""
        request = self.pending[0]
        if type(index) is not int or not 0 <= index < len(request[1]):
            raise ProtocolError("a progress report whose env index is outside the request")
        self._progress = request, index

    def begin_checkpoint(self) -> bool:
        """Return whether a checkpoint may start: False after too many consecutive failures.

        The attempt counts as failed until it is recorded.
        """
        if self._failed_checkpoint_count >= _MAX_FAILED_CHECKPOINTS:
            return False
        self._failed_checkpoint_count += 1
        return True

    def record_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.recovery_log.replace_segments(
            log.append_checkpoint(self.recovery_log.get_segments(), checkpoint)
        )
        self._failed_checkpoint_count = 0
        self._on_checkpoint(checkpoint.duration_seconds)

    def record_memory_checkpoint(self, outcome: RestorePoint | AgentEnvError | None) -> None:
        """Record a checkpoint that the supervisor created and already added to the recovery log."""
        if outcome is not None:
            self._failed_checkpoint_count = 0
        if isinstance(outcome, RestorePoint) and outcome.segments:
            self._on_checkpoint(outcome.segments[-1].checkpoint.duration_seconds)

    # The next three methods transfer the channel to the supervisor. The multiplexer must have
    # detached it.

    def start_operation(self, operation: LifecycleOperation, on_done: OperationCallback) -> None:
        self._apply_event(ConnectionEvent.OPERATION_STARTED)
        self._on_operation_done = on_done
        self._transfer_to_supervisor(operation=operation)

    def pause(self) -> None:
        self._apply_event(ConnectionEvent.IDLE_TIMEOUT)
        self._transfer_to_supervisor(operation=LifecycleOperation(is_pause=True))

    def report_fault(self, fault: Fault | None) -> None:
        self._apply_event(ConnectionEvent.FAULT)
        self.pid = None
        self._transfer_to_supervisor(fault=fault)

    def _transfer_to_supervisor(
        self, fault: Fault | None = None, operation: LifecycleOperation | None = None
    ) -> None:
        restore_point = RestorePoint(self.recovery_log.prepare_checkpoint(), self.get_digests())
        request = SupervisorRequest(restore_point, operation, fault)
        if self.pending:
            request.pending_request = self.pending[0]
            batch, env_ids, _ = self.pending[0]
            if self._progress and self._progress[0] is request.pending_request:
                env_ids = [env_ids[self._progress[1]]]
            if batch.is_step:
                request.suspect_slots = [env_id - self.env_ids.start for env_id in env_ids]
        self._supervisor.submit_request(request)

    # `SupervisorListener`: the supervisor calls the next three methods from the manager's thread.

    def has_network_traffic(self) -> bool:
        return self.recovery_log.has_network_traffic

    def on_guest_ready(self, channel: Channel, pid: int, response: SupervisorResponse) -> None:
        self._owner.callback_queue.post(
            partial(self._enter_connected_state, channel, pid, response)
        )

    def on_restart_failed(self, fault: Fault) -> None:
        self._owner.callback_queue.post(partial(self._enter_failed_state, fault))

    def _enter_connected_state(
        self, channel: Channel, pid: int, response: SupervisorResponse
    ) -> None:
        if (attachment := self._owner.create_attachment(self, channel, pid)) is None:
            return
        self.recovery_log.replace_segments(response.segments)
        abandoned_requests = (
            self._handle_restart(response, response.fault) if response.fault else []
        )
        self.pid, self._progress = pid, None
        self._apply_event(ConnectionEvent.GUEST_READY, attachment)
        self._owner.attach(attachment)
        self._finish_operation(response.outcome)
        if response.fault:
            for batch, env_ids, _ in abandoned_requests:
                batch.on_loss(env_ids, response.fault)

    def _handle_restart(self, response: SupervisorResponse, fault: Fault) -> list[PendingRequest]:
        """Notify the observer, then remove and return the requests that cannot be sent again."""
        lost_env_ids = {self.env_ids[slot] for slot in response.lost_slots}
        self._observer.on_restart(self.env_ids, fault, response.output, lost_env_ids)
        requests, abandoned_requests = list(self.pending), []
        self.pending.clear()
        is_sequence_broken = False  # A request that is not a step may depend on the previous one.
        for request in requests:
            batch, env_ids, _ = request
            is_fatal = response.is_request_fatal and request is requests[0]
            if batch.is_step:
                is_abandoned = lost_env_ids.issuperset(env_ids)
            else:
                is_sequence_broken = (
                    is_sequence_broken or is_fatal or not lost_env_ids.isdisjoint(env_ids)
                )
                is_abandoned = is_sequence_broken
            if is_abandoned:
                abandoned_requests.append(request)
            else:
                self.pending.append(request)
        return abandoned_requests

    def _finish_operation(self, outcome: RestorePoint | AgentEnvError | None) -> None:
        on_done, self._on_operation_done = self._on_operation_done, None
        if on_done:
            on_done(outcome)

    def _enter_failed_state(self, fault: Fault) -> None:
        self._apply_event(ConnectionEvent.RESTART_FAILED)
        self.failure = fault
        self._finish_operation(None)
        self._fail_pending_requests(fault)

    def _fail_pending_requests(self, fault: Fault) -> None:
        self._observer.on_restart(self.env_ids, fault, "", set(self.env_ids))
        abandoned_requests = list(self.pending)
        self.pending.clear()
        for batch, env_ids, _ in abandoned_requests:
            batch.on_loss(env_ids, fault)
