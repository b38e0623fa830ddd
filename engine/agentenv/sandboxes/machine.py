"""The task that owns one sandbox's guest, from its start through its restarts to its stop.

Only this task changes the guest. A caller submits an operation and waits for it, so cancelling a
caller, even in asyncio's way that no scope can shield, cannot leave a change half done.
"""

import contextlib
import logging
import pickle
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import anyio
from anyio.abc import ByteStream

from agentenv.backends.base import Guest, Template
from agentenv.backends.channel import GuestException, get_fault
from agentenv.errors import (
    AgentEnvError,
    ProcessLostError,
    SandboxClosedError,
    SandboxError,
    SnapshotError,
)
from agentenv.network.proxy import EgressProxy
from agentenv.network.streams import TrafficMeter
from agentenv.recovery import task_checkpoints
from agentenv.recovery.file_archive import FileArchive
from agentenv.recovery.restorer import GUEST_FAILURES, MIN_EXTRACTED_BYTES_PER_SECOND
from agentenv.sandboxes.job import PROCESS_WINDOW_BYTES
from agentenv.sandboxes.planner import SandboxPlan
from agentenv.sandboxes.session import Session
from agentenv.sandboxes.socket_stream import GuestSocketStream
from agentenv.scheduler.provider import GuestProvider
from agentenv_guest.network.proxy_forwarder import ROLE_AGENT
from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import ProtocolError, ReplyField
from agentenv_guest.protocol.sandbox_jobs import FIRST_JOB_ID
from agentenv_guest.system.overlay_archive import CheckpointError
from agentenv_guest.tasks import RESUME_STATE

logger = logging.getLogger("agentenv")
_MAX_INHERITED_JOB_ID = 1 << 31


class Origin(NamedTuple):
    """What a guest starts from: the template to clone, and the state and files to load."""

    template: Template
    state: bytes
    archive: FileArchive | None = None


@dataclass(eq=False)
class _Operation:
    function: Callable[[], Awaitable[Any]]
    cancel_scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    finished: anyio.Event = field(default_factory=anyio.Event)
    result: Any = None
    error: Exception | None = None


class Machine:
    """One sandbox, without the methods of the public API.

    Attributes:
        has_guest: Whether `guest` has started and has not been stopped.
        guest: The current guest. It is set once `wait_until_started` has returned.
        process_names: During an operation, what runs in the guest.
    """

    guest: Guest

    def __init__(
        self,
        name: str,
        plan: SandboxPlan,
        provider: GuestProvider,
        is_microvm: bool,
        post: Callable[[Callable[[], object]], None],
    ) -> None:
        self.name, self.provider, self.is_microvm = name, provider, is_microvm
        self.options, self.image, self.limits, self.spec, _, self.is_spare = plan
        self.session = Session(self.options.start_timeout, post, self._end_idle_pause)
        self.process_names: list[str] = []
        self.restart_count = self._consecutive_restart_count = 0
        self.is_paused = self._is_guest_paused = self.has_guest = False
        self._pauses_while_idle = False
        self._closing_reason: str | None = None
        self._start_error: Exception | None = None
        self._operations: deque[_Operation] = deque()
        self._operation_submitted = anyio.Event()
        self._cancel_scope = anyio.CancelScope()
        self._started, self.stopped = anyio.Event(), anyio.Event()

    @property
    def is_closed(self) -> bool:
        return self._closing_reason is not None

    def create_closed_error(self) -> SandboxClosedError:
        return SandboxClosedError(f"sandbox {self.name} {self._closing_reason}")

    def request_close(self, reason: str = "is closed") -> None:
        """Fail the calls in progress, and have the task stop the guest. Idempotent."""
        if self._closing_reason is None:
            self._closing_reason = reason
            self.session.close(self.create_closed_error)
            self._cancel_scope.cancel()

    async def wait_until_started(self) -> None:
        await self._started.wait()
        if self._start_error or self.is_closed:
            raise self._start_error or self.create_closed_error()

    async def call(self, name: str, *arguments: Any) -> Any:
        """Return the result of a function in the guest's `CALLS`. The result is untrusted."""
        job = await self.session.start_job("call", 0, name, *arguments)
        with contextlib.closing(job):
            return await job.wait_for_result()

    async def open_stream(self, name: str, *arguments: Any) -> ByteStream:
        """Return a stream to the socket that a function in the guest's `STREAMS` returns."""
        job = await self.session.start_job("stream", PROCESS_WINDOW_BYTES, name, *arguments)
        with job.close_on_error():
            await job.wait_for_start()
        return GuestSocketStream(job)

    async def run_operation[T](self, function: Callable[[], Awaitable[T]]) -> T:
        """Run `function` in the machine's task, while jobs wait and the channel is free.

        If the caller is cancelled, so is `function`, and its result is dropped.
        """
        if self.is_closed:
            raise self.create_closed_error()
        self._operations.append(operation := _Operation(function))
        self._end_idle_pause()
        self.session.request_suspension()
        try:
            await operation.finished.wait()
        finally:
            operation.cancel_scope.cancel()
        if operation.error:
            raise operation.error
        result: T = operation.result
        return result

    async def set_paused(self, is_paused: bool) -> None:
        async def set_flag() -> None:
            self.is_paused = is_paused

        if is_paused != self.is_paused or self._operations or self.is_closed:
            await self.run_operation(set_flag)

    def get_idle_guest(self) -> tuple[Guest, float] | None:
        idle_seconds = self.session.get_idle_seconds()
        return None if idle_seconds is None else (self.guest, idle_seconds)

    async def pause_until_next_call(self) -> None:
        """Pause the guest, unless it has a job or a process, which would notice that."""
        if self.session.has_jobs() or self.is_closed:
            return

        async def pause() -> None:
            has_work = self.process_names or self.session.has_jobs() or len(self._operations) > 1
            self._pauses_while_idle = not has_work

        with contextlib.suppress(AgentEnvError):
            await self.run_operation(pause)

    def _end_idle_pause(self) -> None:
        self._pauses_while_idle = False
        self._operation_submitted.set()

    async def stop_programs(self) -> None:
        """During an operation, stop the container's processes until the session runs again.

        This also discards the reply to a request that was cancelled.
        """
        channel, timeout = self.guest.channel, self.options.start_timeout
        with anyio.CancelScope(shield=True):
            await channel.send(["stop_programs"], b"", timeout)
            for _ in range(2):
                message, _ = await channel.receive_reply(timeout)
                if frames.unpack_message(message) == [[0, ReplyField.VALUE, "stopped"]]:
                    return
        raise ProtocolError("an invalid reply to stop_programs")

    async def run(self, origin: Origin, on_start_finished: Callable[[], object]) -> None:
        """Run the sandbox until it is closed. `on_start_finished` ends the use of `origin`."""
        try:
            with self._cancel_scope:
                try:
                    await self._start_guest(origin)
                except GUEST_FAILURES as error:
                    cause = await self._stop_failed_guest(error)
                    raise SandboxError(f"the sandbox did not start: its guest {cause}") from None
                finally:
                    del origin
                    on_start_finished()
                self._started.set()
                await self._serve_with_restarts()
        except Exception as error:
            if self._started.is_set():
                logger.exception("sandbox %s has failed", self.name)
                self.request_close(f"has failed: {error}")
            else:
                self._start_error = error
        finally:
            self.request_close()
            while self._operations:
                self._finish_operation(self.create_closed_error())
            try:
                await self._stop_guest()
            except (AgentEnvError, OSError) as error:  # This must not close the whole pool.
                logger.error("sandbox %s could not be cleaned up: %s", self.name, error)
            self._started.set()

    async def _start_guest(self, origin: Origin) -> None:
        timeout = self.options.start_timeout
        with anyio.CancelScope(shield=True):
            self.guest = await origin.template.clone(self.name)
            self.has_guest = True
        self._connect_network()
        if origin.archive:
            await task_checkpoints.send_files(self.guest.channel, origin.archive, timeout)
            timeout += origin.archive.size / MIN_EXTRACTED_BYTES_PER_SECOND
        payload = pickle.dumps((self.spec, origin.state))
        match await self.guest.channel.request(["open"], payload, timeout):
            case [[0, ReplyField.VALUE, list(descriptions)]]:
                for description in descriptions:
                    self._adopt_process(description)
            case _:
                raise ProtocolError("an invalid reply to open")

    def _adopt_process(self, description: Any) -> None:
        match description:
            case [int(job_id), int(pid), list(argv), bool(has_pty)] if (
                FIRST_JOB_ID <= job_id < _MAX_INHERITED_JOB_ID
            ):
                job = self.session.add_job(job_id, PROCESS_WINDOW_BYTES)
                job.pid = pid
                self.session.processes[job_id] = job, list(map(str, argv)), has_pty
            case _:
                raise ProtocolError("an invalid description of a process")

    def _connect_network(self) -> None:
        policies = {ROLE_AGENT: self.options.get_network_policies()[0]}
        proxy = EgressProxy(f"sandbox {self.name}", policies, TrafficMeter(lambda: None))
        self.provider.connect_proxy(self.guest, proxy)

    async def _serve_with_restarts(self) -> None:
        while not self.is_closed:
            try:
                await self._serve_guest()
            except GUEST_FAILURES as error:
                await self._restart_guest(error)

    async def _serve_guest(self) -> None:
        while True:
            self.process_names = await self.session.run(self.guest.channel, bool(self._operations))
            while self._operations or self.is_paused or self._pauses_while_idle:
                if self._operations:
                    await self._run_next_operation()
                else:
                    self._operation_submitted = anyio.Event()
                    await self._operation_submitted.wait()
            await self._set_guest_paused(False)

    async def _run_next_operation(self) -> None:
        operation, error = self._operations[0], None
        if not operation.cancel_scope.cancel_called:
            await self._set_guest_paused(False)
            try:
                with operation.cancel_scope:
                    operation.result = await operation.function()
            except (AgentEnvError, OSError) as operation_error:
                error = operation_error
            if operation.cancel_scope.cancelled_caught:
                await self.stop_programs()
            try:
                await self._set_guest_paused(self.is_paused or self._pauses_while_idle)
            except CheckpointError as pause_error:
                self.is_paused = self._pauses_while_idle = False
                error = SnapshotError(f"the sandbox cannot be paused: it has {pause_error}")
        self._finish_operation(error)

    def _finish_operation(self, error: Exception | None) -> None:
        operation = self._operations.popleft()
        operation.error = error
        operation.finished.set()

    async def _set_guest_paused(self, is_paused: bool) -> None:
        if is_paused == self._is_guest_paused:
            return
        with anyio.CancelScope(shield=True):
            if is_paused:
                # The programs then stay stopped while the guest runs an operation.
                await self.stop_programs()
                await self.guest.pause()
            else:
                await self.guest.resume()
                self._connect_network()
            self._is_guest_paused = is_paused

    async def _stop_guest(self, must_kill: bool = True) -> str:
        """Stop the guest if there is one, and return the cause of its exit."""
        if not self.has_guest:
            return "was lost"
        self.has_guest = False
        if must_kill and self.is_microvm:  # Otherwise `stop` would wait for the guest's report.
            self.guest.process.kill()
        with anyio.CancelScope(shield=True):
            fault = await self.guest.stop(None)
        return f"{fault.message}.{self.guest.output.format_last_lines()}"

    async def _stop_failed_guest(self, error: Exception) -> str:
        fault = get_fault(error)
        exit_cause = await self._stop_guest(must_kill=fault is not None)
        if isinstance(error, GuestException):
            return f"raised {error.summary}"
        return fault.message if fault else exit_cause

    async def _restart_guest(self, error: Exception) -> None:
        """Start a new guest on the volume of the one that has failed, or close the sandbox."""
        async with contextlib.AsyncExitStack() as stack:
            with anyio.CancelScope(shield=True):
                if volume := await self.guest.keep_volume():
                    stack.push_async_callback(_close_template, volume)
                cause = await self._stop_failed_guest(error)
            logger.warning("sandbox %s: its guest %s", self.name, cause)
            if self.session.has_finished_job:
                self._consecutive_restart_count, self.session.has_finished_job = 0, False
            self._consecutive_restart_count += 1
            if volume is None or self._consecutive_restart_count > self.options.max_restarts:
                detail = "too often (max_restarts)" if volume else "with its files"
                self.request_close(f"was lost {detail}: its guest {cause}")
                return
            message = f"sandbox {self.name} has lost its processes: its guest {cause}"
            self.session.fail_jobs(lambda: ProcessLostError(message))
            while self._operations:
                self._finish_operation(ProcessLostError(message))
            self.is_paused = self._is_guest_paused = self._pauses_while_idle = False
            try:
                await self._start_guest(Origin(volume, RESUME_STATE))
            except GUEST_FAILURES as restart_error:
                restart_cause = await self._stop_failed_guest(restart_error)
                self.request_close(f"was lost: its guest {cause} Its new guest {restart_cause}")
            self.restart_count += 1


async def _close_template(template: Template) -> None:
    with anyio.CancelScope(shield=True):
        await template.close()
