"""Defines the supervisor, the task that starts, checkpoints, pauses, restarts and stops one guest.

The supervisor takes no part in stepping. While the guest is healthy, its connection owns the
channel and the supervisor sleeps. A `SupervisorRequest` transfers the channel to the supervisor,
and the READY event transfers it back with a `SupervisorResponse`.

    STARTING     The first guest is being created, or restored for a fork or a save.
    RUNNING      The connection owns the channel. The supervisor waits for a request or `close`.
    COPYING      A checkpoint, a snapshot or a restore is in progress.
    PAUSED       The guest was idle, and has been paused. `wake` or `close` resumes it.
    RESTARTING   The guest had a fault, and a replacement is being restored or created.
    STOPPING     `close` was called, and the envs' `close` methods are running.
    STOPPED      Final: the guest was stopped after `close`, or the task was cancelled.
    FAILED       Final: no guest could be started, or `close` cancelled the attempt.

Each non-final state has one handler, which does the state's work and returns a `SupervisorEvent`.
`TRANSITIONS` maps the state and that event to the next state, and only `Supervisor.run` changes the
state. However `run` exits, it stops the guest. A `close` during COPYING gives the operation a short
timeout; if that expires, the guest is stopped without closing its envs.

All methods must be called in the manager's thread. The values of `SupervisorState` are public:
`status()` reports them as `state`.
"""

import contextlib
import logging
from enum import Enum, StrEnum, auto

import anyio

from agentenv.backends.artifact_store import FileOrigin
from agentenv.backends.base import Guest, Template
from agentenv.backends.channel import GuestLost, get_fault
from agentenv.errors import AgentEnvError, EnvError
from agentenv.faults import Fault, FaultKind
from agentenv.recovery import log, snapshot_log
from agentenv.recovery.log import LogSegments, RestorePoint
from agentenv.recovery.messages import (
    LifecycleOperation,
    SupervisorListener,
    SupervisorRequest,
    SupervisorResponse,
)
from agentenv.recovery.restorer import GUEST_FAILURES, GuestRestorer, GuestSpec, get_backoff_seconds
from agentenv.recovery.snapshot_log import REPLAY_MISMATCH_MESSAGE, describe_mismatch
from agentenv_guest.protocol import frames
from agentenv_guest.system.overlay_archive import CheckpointError

logger = logging.getLogger("agentenv")
_BUSY_CLOSE_TIMEOUT = 2.0  # For a guest that is handling a request, and may be hung.
_MAX_FAULTS_PER_REQUEST = 5


class SupervisorState(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    COPYING = "copying"
    PAUSED = "paused"
    RESTARTING = "restarting"
    STOPPING = "stopping"
    STOPPED = "stopped"
    FAILED = "failed"


class SupervisorEvent(Enum):
    READY = auto()
    START_FAILED = auto()
    FAULT = auto()
    OPERATION_REQUESTED = auto()
    IDLE_TIMEOUT = auto()
    CLOSE = auto()
    ENVS_CLOSED = auto()


TRANSITIONS = {
    SupervisorState.STARTING: {
        SupervisorEvent.READY: SupervisorState.RUNNING,
        SupervisorEvent.START_FAILED: SupervisorState.FAILED,
    },
    SupervisorState.RUNNING: {
        SupervisorEvent.FAULT: SupervisorState.RESTARTING,
        SupervisorEvent.OPERATION_REQUESTED: SupervisorState.COPYING,
        SupervisorEvent.IDLE_TIMEOUT: SupervisorState.PAUSED,
        SupervisorEvent.CLOSE: SupervisorState.STOPPING,
    },
    SupervisorState.PAUSED: {
        SupervisorEvent.READY: SupervisorState.RUNNING,
        SupervisorEvent.FAULT: SupervisorState.RESTARTING,
    },
    SupervisorState.COPYING: {
        SupervisorEvent.READY: SupervisorState.RUNNING,
        SupervisorEvent.FAULT: SupervisorState.RESTARTING,
        SupervisorEvent.CLOSE: SupervisorState.STOPPED,
    },
    SupervisorState.RESTARTING: {
        SupervisorEvent.READY: SupervisorState.RUNNING,
        SupervisorEvent.START_FAILED: SupervisorState.FAILED,
    },
    SupervisorState.STOPPING: {SupervisorEvent.ENVS_CLOSED: SupervisorState.STOPPED},
}


class Supervisor:
    def __init__(
        self,
        spec: GuestSpec,
        listener: SupervisorListener,
        start_semaphore: anyio.Semaphore,
        restore_point: RestorePoint | None = None,
        require_exact_restore: bool = False,
    ) -> None:
        """Create a supervisor in the STARTING state.

        Args:
            spec: The guest's configuration.
            listener: The guest's connection.
            start_semaphore: Limits the number of guests that start or resume concurrently.
            restore_point: The state in which to start the first guest, or None for new envs.
            require_exact_restore: Whether the start fails if an env cannot be restored from
                `restore_point`. Otherwise that env is reported as lost.
        """
        self.state = SupervisorState.STARTING
        self.guest: Guest | None = None
        self.error: AgentEnvError | None = None
        self.spec = spec
        self.restorer = GuestRestorer(spec)
        self.start_finished = anyio.Event()  # Set when the first start succeeds or fails.
        self.finished = anyio.Event()
        self._listener = listener
        self._start_semaphore = start_semaphore
        self._require_exact_restore = require_exact_restore
        self._options = spec.options
        self._wakeup_event = anyio.Event()  # Set by `submit_request` and `close`.
        self._resume_event = anyio.Event()
        self._request = SupervisorRequest(restore_point) if restore_point else None
        # The consecutive faults that occurred while the same request was pending.
        self._request_faults: list[tuple[object, Fault]] = []
        self._close_timeout: float | None = None  # None until `close` is called.
        self._artifact_writer = spec.create_artifact_writer()
        # A fork is restored from a snapshot. Any other first guest is new, or loaded from a save.
        self._first_origin = FileOrigin.SNAPSHOT if require_exact_restore else FileOrigin.SAVE
        if not require_exact_restore:
            self._artifact_writer.store.set_seed(spec.seed, is_loaded=restore_point is not None)
        self._kept_volume: Template | None = None  # A failed task guest's, while it is replaced.
        self._files_lock = anyio.Lock(fast_acquire=True)
        self._start_scope = anyio.CancelScope()
        self._operation_scope = anyio.CancelScope()

    def submit_request(self, request: SupervisorRequest) -> None:
        """Take ownership of the guest's channel, and schedule the handling of `request`."""
        self._request = request
        self._resume_event = anyio.Event()
        self._wakeup_event.set()

    def wake(self) -> None:
        """Resume the guest if it is paused."""
        self._resume_event.set()

    def close(self, is_busy: bool) -> None:
        """Request shutdown without waiting. `is_busy` means that a request is pending."""
        self._close_timeout = (
            _BUSY_CLOSE_TIMEOUT if is_busy else max(self._options.step_timeout, _BUSY_CLOSE_TIMEOUT)
        )
        self._wakeup_event.set()
        self.wake()
        self._start_scope.cancel()
        self._operation_scope.deadline = anyio.current_time() + _BUSY_CLOSE_TIMEOUT

    async def run(self) -> None:
        """Run the state machine until it reaches a final state."""
        state_handlers = {
            SupervisorState.STARTING: self._start_first_guest,
            SupervisorState.RUNNING: self._wait_for_request,
            SupervisorState.COPYING: self._run_operation,
            SupervisorState.PAUSED: self._pause_guest,
            SupervisorState.RESTARTING: self._restart_guest,
            SupervisorState.STOPPING: self._close_envs,
        }
        try:
            while self.state in TRANSITIONS:
                self.state = TRANSITIONS[self.state][await state_handlers[self.state]()]
                self.start_finished.set()
        finally:
            await self._stop_guest()
            if self.state is not SupervisorState.FAILED:
                self.state = SupervisorState.STOPPED
            self._request, self._request_faults = None, []
            self.start_finished.set()
            self.finished.set()

    async def copy_files(self) -> None:
        async with self._files_lock:
            if self.state is SupervisorState.RUNNING and self.guest:
                await self.guest.poll_files(self._artifact_writer)

    async def _copy_files_now(self, guest: Guest) -> None:
        try:
            await guest.copy_files(self._artifact_writer)
        except OSError as error:
            logger.error("%s: its files were not copied: %s", self.spec.name, error)

    async def _flush_files(self, guest: Guest) -> None:
        """Have `guest` write out its buffered files. If it fails, its next request reports that."""
        if self.spec.profile.runs_user_code and guest.may_have_files():
            with contextlib.suppress(*GUEST_FAILURES):
                await guest.channel.request(["flush_files"], b"", self._options.step_timeout)

    async def _adopt_guest(self, guest: Guest, origin: FileOrigin) -> None:
        """Make a restored `guest` current, and record which of its files are not new."""
        self.guest = guest
        self._artifact_writer.reset_quota()
        try:
            await self._flush_files(guest)
        finally:
            with anyio.CancelScope(shield=True), self._artifact_writer.store.inherit_files(origin):
                if self.spec.profile.runs_user_code:
                    await self._copy_files_now(guest)

    def _send_response(self, response: SupervisorResponse) -> SupervisorEvent:
        """Transfer the guest's channel back to the listener."""
        assert self.guest is not None
        self._request = None
        self._listener.on_guest_ready(self.guest.channel, self.guest.process.pid, response)
        return SupervisorEvent.READY

    async def _launch_guest(
        self, response: SupervisorResponse, restore_point: RestorePoint | None
    ) -> SupervisorEvent:
        """Restore a guest from `restore_point` or, if that is None or fails, create a new one.

        Updates the segments and the lost slots in `response`.
        """
        # `close` cancels a start immediately, whereas running envs get time to close.
        with anyio.CancelScope() as self._start_scope:
            if self._close_timeout is None:
                async with self._start_semaphore:
                    if restore_point and await self._try_restore_guest(response, restore_point):
                        return SupervisorEvent.READY
                    return await self._create_new_guest(response)
        return SupervisorEvent.START_FAILED

    async def _try_restore_guest(
        self, response: SupervisorResponse, restore_point: RestorePoint
    ) -> bool:
        restored = await self.restorer.restore_guest(
            restore_point, response.lost_slots, self._kept_volume
        )
        if restored is None:
            return False
        origin = FileOrigin.FULL_RECOVERY if restored.has_files else FileOrigin.PARTIAL_RECOVERY
        is_first_guest = self.state is SupervisorState.STARTING
        await self._adopt_guest(restored.guest, self._first_origin if is_first_guest else origin)
        response.lost_slots = restored.lost_slots
        response.segments = restore_point.segments
        if response.lost_slots:
            # Journal the drop request, so that a later replay drops the same envs.
            drop_frame = frames.pack_frame(0, frames.pack_message(["drop", response.lost_slots]))
            response.segments = log.append_requests(restore_point.segments, drop_frame)
        return True

    async def _create_new_guest(self, response: SupervisorResponse) -> SupervisorEvent:
        try:
            self.guest = await self.restorer.create_guest()
        except AgentEnvError as error:
            self.error = error
            return SupervisorEvent.START_FAILED
        self._artifact_writer.reset_quota()
        self._artifact_writer.store.forget_guest_files()
        response.lost_slots = list(range(len(self.spec.pickled_factories)))
        return SupervisorEvent.READY

    async def _start_first_guest(self) -> SupervisorEvent:
        restore_point = self._request.restore_point if self._request else None
        response = SupervisorResponse(log.INITIAL_SEGMENTS)
        if await self._launch_guest(response, restore_point) is SupervisorEvent.START_FAILED:
            return SupervisorEvent.START_FAILED
        if restore_point and response.lost_slots and self.restorer.load_error:
            self.error = self.restorer.load_error
            return SupervisorEvent.START_FAILED
        if restore_point and response.lost_slots:
            response.fault = Fault(FaultKind.RESTORE_FAILED, REPLAY_MISMATCH_MESSAGE)
            if self._require_exact_restore:
                self.error = EnvError(
                    f"{self.spec.name} was not copied: {describe_mismatch(restore_point)}"
                )
                return SupervisorEvent.START_FAILED
            logger.warning("%s: %s", self.spec.name, response.fault)
        return self._send_response(response)

    async def _wait_for_request(self) -> SupervisorEvent:
        if self._close_timeout is None:
            await self._wakeup_event.wait()
            self._wakeup_event = anyio.Event()
        if self._close_timeout is not None or self._request is None:
            return SupervisorEvent.CLOSE
        if self._request.operation is None:
            return SupervisorEvent.FAULT
        if self._request.operation.is_pause:
            return SupervisorEvent.IDLE_TIMEOUT
        return SupervisorEvent.OPERATION_REQUESTED

    async def _pause_guest(self) -> SupervisorEvent:
        """Pause the guest until `wake`. `close` also resumes it, so that its envs can close."""
        request, guest = self._request, self.guest
        assert request and guest
        try:
            async with self._files_lock:
                await guest.copy_files(self._artifact_writer)
                await guest.pause()
            if self._close_timeout is None:
                await self._resume_event.wait()
            async with self._start_semaphore:
                await guest.resume()
            self.spec.connect(guest)
        except CheckpointError as error:
            logger.warning("%s is not paused, as it has %s", self.spec.name, error)
        except (*GUEST_FAILURES, AgentEnvError, OSError) as error:
            request.fault = get_fault(error)
            return SupervisorEvent.FAULT
        return self._send_response(SupervisorResponse(request.restore_point.segments))

    async def _run_operation(self) -> SupervisorEvent:
        request = self._request
        assert request and request.operation
        with anyio.CancelScope() as self._operation_scope:
            if restore_point := request.operation.restore_point:
                return await self._replace_guest(restore_point, request.restore_point.segments)
            return await self._checkpoint_guest(request, request.operation)
        return SupervisorEvent.CLOSE

    async def _replace_guest(
        self, restore_point: RestorePoint, current_segments: LogSegments
    ) -> SupervisorEvent:
        """Replace the guest with one restored from `restore_point`, only if all digests match."""
        async with self._start_semaphore:
            restored = await self.restorer.restore_guest(restore_point, [])
        if restored and not restored.lost_slots:
            assert self.guest is not None
            try:
                await self._flush_files(self.guest)
            finally:
                await self._stop_guest()
                await self._adopt_guest(restored.guest, FileOrigin.SNAPSHOT)
            return self._send_response(
                SupervisorResponse(restore_point.segments, outcome=restore_point)
            )
        if restored:
            await self.restorer.stop_guest(restored.guest)
        error = EnvError(f"{self.spec.name} was not restored: {describe_mismatch(restore_point)}")
        return self._send_response(SupervisorResponse(current_segments, outcome=error))

    async def _checkpoint_guest(
        self, request: SupervisorRequest, operation: LifecycleOperation
    ) -> SupervisorEvent:
        assert self.guest is not None
        segments, digests, _ = request.restore_point
        is_task_snapshot = operation.is_snapshot and self.spec.profile.runs_containers
        try:
            async with self._files_lock:
                if is_task_snapshot:
                    checkpoint, reason = await self.restorer.create_task_snapshot(
                        self.guest, operation
                    )
                else:
                    checkpoint, reason = await self.restorer.create_checkpoint(self.guest)
                if operation.is_snapshot and self.spec.profile.runs_user_code:
                    await self._copy_files_now(self.guest)  # Its copies will not store them.
        except GUEST_FAILURES as error:
            request.fault = get_fault(error)
            return SupervisorEvent.FAULT
        except EnvError as error:
            return self._send_response(SupervisorResponse(segments, outcome=error))
        segments, snapshot_segments = snapshot_log.extend_log(
            segments, checkpoint, operation, self.spec.profile.runs_containers
        )
        restore_point = RestorePoint(snapshot_segments, digests, reason if is_task_snapshot else "")
        message = snapshot_log.explain_missing_plan(snapshot_segments, operation, reason)
        if operation.must_verify and restore_point.replay_reason and not message:
            async with self._start_semaphore:
                if restored := await self.restorer.restore_guest(restore_point, []):
                    await self.restorer.stop_guest(restored.guest)
                else:
                    message = describe_mismatch(restore_point)
        outcome = (
            EnvError(f"{self.spec.name} has no snapshot: {message}") if message else restore_point
        )
        return self._send_response(SupervisorResponse(segments, outcome=outcome))

    def _record_request_fault(self, pending_request: object, fault: Fault) -> bool:
        """Record a fault, and return whether `pending_request` must be abandoned.

        A request is abandoned once it has caused the same fault twice. Faults that differ, or that
        may be external, are tolerated until there are `_MAX_FAULTS_PER_REQUEST`.
        """
        previous_faults = [
            previous_fault
            for previous_request, previous_fault in self._request_faults
            if pending_request is not None and previous_request is pending_request
        ]
        self._request_faults = [
            (pending_request, recorded) for recorded in (*previous_faults, fault)
        ]
        is_reproducible = fault in previous_faults and not fault.may_be_external
        return is_reproducible or len(self._request_faults) >= _MAX_FAULTS_PER_REQUEST

    async def _restart_guest(self) -> SupervisorEvent:
        assert self.guest is not None
        if self._options.journal_mb and self.spec.profile.runs_containers:
            self._kept_volume = await self.guest.keep_volume()
        try:
            return await self._replace_failed_guest()
        finally:
            volume, self._kept_volume = self._kept_volume, None
            if volume:
                with anyio.CancelScope(shield=True):
                    await volume.close()

    async def _replace_failed_guest(self) -> SupervisorEvent:
        request, guest = self._request, self.guest
        assert request and guest
        exit_fault = await self._stop_guest()
        fault = exit_fault if exit_fault.is_root_cause else request.fault or exit_fault
        response = SupervisorResponse(log.INITIAL_SEGMENTS, fault, guest.output.format_last_lines())
        logger.warning("%s: %s, and is restarted.%s", self.spec.name, fault, response.output)
        if self._record_request_fault(request.pending_request, fault):
            response.is_request_fatal, response.lost_slots = True, request.suspect_slots
        # The guest may have used the network between `request` and its termination.
        if self._listener.has_network_traffic():
            request.restore_point = request.restore_point._replace(segments=())
        can_restore = len(response.lost_slots) < len(self.spec.pickled_factories)
        for failure_count in range(max(self._options.max_restarts, 1)):
            total_failure_count = failure_count + len(self._request_faults) - 1
            if backoff_seconds := get_backoff_seconds(total_failure_count):
                with anyio.move_on_after(backoff_seconds):
                    await self._wakeup_event.wait()
            restore_point = request.restore_point if can_restore else None
            if await self._launch_guest(response, restore_point) is SupervisorEvent.READY:
                return self._send_response(response)
            if self._close_timeout is not None:
                return SupervisorEvent.START_FAILED
            logger.warning("%s", self.error)
        self._listener.on_restart_failed(Fault(FaultKind.RESTART_FAILED, str(self.error)))
        return SupervisorEvent.START_FAILED

    async def _close_envs(self) -> SupervisorEvent:
        """Close the envs and wait for the guest to exit: RecordVideo, for one, writes on close."""
        assert self.guest is not None and self._close_timeout is not None
        with anyio.move_on_after(self._close_timeout), contextlib.suppress(GuestLost):
            await self.guest.channel.send(["close"], b"", self._close_timeout)
            while True:
                await self.guest.channel.read()
        return SupervisorEvent.ENVS_CLOSED

    async def _stop_guest(self) -> Fault:
        guest, self.guest = self.guest, None
        if guest is not None:
            with anyio.CancelScope(shield=True):
                async with self._files_lock:
                    return await self.restorer.stop_guest(guest, self._artifact_writer)
        return Fault.from_exit_code(None)
