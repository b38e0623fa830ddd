"""Multiplexes a sandbox's jobs over its guest's channel.

One task reads the channel and never waits for a consumer, because credit bounds what each job
buffers. A call that waits costs no thread and no timer.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from agentenv.backends.channel import Channel, GuestException, GuestLost
from agentenv.errors import SandboxError
from agentenv.faults import Fault
from agentenv.sandboxes.job import Job
from agentenv.utils.task_groups import open_task_group
from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import CONTROL_ID, ProtocolError, RawBytes, ReplyField
from agentenv_guest.protocol.job_frames import JobFrameReader
from agentenv_guest.protocol.sandbox_jobs import FIRST_JOB_ID, MAX_CHUNK_BYTES, SESSION_ID

HEALTH_CHECKS_PER_TIMEOUT = 4
_MAX_MESSAGE_BYTES = 1 << 16
_MAX_BATCH_BYTES = 1 << 20
_MAX_BATCH_BUFFERS = 1024  # IOV_MAX
_RUN_FRAME = frames.pack_frame(CONTROL_ID, frames.pack_message(["run"]))


class Session:
    """The jobs of one sandbox. They continue across runs, between which the channel is free.

    Args:
        timeout: How long the guest may be unresponsive.
        post: Runs a callback in the event loop. Any thread may call it.
        on_job_waiting: Called when a job cannot start because the session is not running.

    Attributes:
        has_finished_job: Set by each job that succeeds.
    """

    def __init__(
        self,
        timeout: float,
        post: Callable[[Callable[[], object]], None],
        on_job_waiting: Callable[[], None],
    ) -> None:
        self._timeout, self._post, self._on_job_waiting = timeout, post, on_job_waiting
        self._waiting_job_count = 0
        self._idle_since: float | None = None
        self._next_job_id = FIRST_JOB_ID
        self._jobs: dict[int, Job] = {}
        # Processes that have exited with unread output, which is dropped with their last handle.
        self._exited_jobs = weakref.WeakValueDictionary[int, Job]()
        self.processes: dict[int, tuple[Job, list[str], bool]] = {}  # With argv and has_pty.
        self.has_finished_job = False
        self._channel: Channel | None = None  # Set while the guest accepts jobs.
        self._task_group: TaskGroup | None = None  # Set during a run.
        self._outbox: deque[RawBytes] = deque()
        self._held_frames: list[Sequence[RawBytes]] = []  # For the next run.
        self._state_changed = anyio.Event()
        self._should_suspend = False
        self._missed_check_count = 0
        self._closed_error: Callable[[], SandboxError] | None = None

    async def start_job(self, kind: str, window_bytes: int, *arguments: Any) -> Job:
        """Start a job, once the guest runs. The caller must close it unless it finishes."""
        while self._channel is None or self._closed_error:
            if self._closed_error:
                raise self._closed_error()
            self._on_job_waiting()
            self._waiting_job_count += 1
            try:
                await self._state_changed.wait()
            finally:
                self._waiting_job_count -= 1
        job = self.add_job(self._next_job_id, window_bytes)
        try:
            job.send(["start", kind, window_bytes, *arguments])
        except BaseException:
            del self._jobs[job.id]
            raise
        return job

    def add_job(self, job_id: int, window_bytes: int) -> Job:
        self._next_job_id = max(self._next_job_id, job_id + 1)
        job = self._jobs[job_id] = Job(job_id, window_bytes, self._send_job_frame)
        return job

    def has_jobs(self) -> bool:
        return bool(self._jobs or self._exited_jobs or self._waiting_job_count)

    def get_idle_seconds(self) -> float | None:
        """Return the time without a job's frame since the first call, or None while suspended."""
        if self._channel is None:
            return None
        if self._idle_since is None:
            self._idle_since = anyio.current_time()
        return anyio.current_time() - self._idle_since

    def _forget_job(self, job_id: int) -> None:
        self._jobs.pop(job_id, None)
        self._exited_jobs.pop(job_id, None)
        self.processes.pop(job_id, None)

    def _send_job_frame(self, job_id: int, message: list[Any], raw: RawBytes) -> None:
        self._idle_since = None
        if message[0] == "close":
            self._forget_job(job_id)
        self._send_frame(job_id, message, raw)

    def _send_frame(self, frame_id: int, message: list[Any], raw: RawBytes = b"") -> None:
        packed_message = frames.pack_message(message)
        head = frames.pack_header(frame_id, len(packed_message), len(raw)) + packed_message
        frame = (head, raw) if raw else (head,)
        if self._channel:
            self._write(self._channel, frame)
        elif self._closed_error is None:
            self._held_frames.append(frame)

    def _write(self, channel: Channel, buffers: Sequence[RawBytes]) -> None:
        is_flushing = bool(self._outbox)
        self._outbox.extend(buffers)
        if not is_flushing:
            self._remove_written_data(channel.write_nowait(buffers))
            if self._outbox:
                assert self._task_group is not None
                self._task_group.start_soon(self._flush_outbox, channel)

    def _remove_written_data(self, byte_count: int) -> None:
        while byte_count > 0:
            data = self._outbox.popleft()
            if byte_count < len(data):
                self._outbox.appendleft(memoryview(data)[byte_count:])
            byte_count -= len(data)

    async def _flush_outbox(self, channel: Channel) -> None:
        """Write until the outbox is empty. Data stays in it until written, to keep the order."""
        while self._outbox:
            batch: list[RawBytes] = []
            byte_count = 0
            for data in itertools.islice(self._outbox, _MAX_BATCH_BUFFERS):
                batch.append(data)
                if (byte_count := byte_count + len(data)) >= _MAX_BATCH_BYTES:
                    break
            self._remove_written_data(await channel.write_prefix(batch, self._timeout))

    def request_suspension(self) -> None:
        """Have `run` return. Jobs then wait until the next run."""
        self._should_suspend = True
        if self._channel:
            self._send_frame(SESSION_ID, ["suspend"])
            self._channel = None

    async def run(self, channel: Channel, should_suspend: bool) -> list[str]:
        """Serve jobs until a suspension. Return the names of the guest's running processes.

        Raises:
            GuestLost: The guest died or stopped responding.
            GuestException: The guest's server failed.
            ProtocolError: The guest sent an invalid frame.
        """
        self._should_suspend, self._missed_check_count = should_suspend, 0
        try:
            async with open_task_group() as self._task_group:
                self._write(channel, [_RUN_FRAME])
                try:
                    return await self._read_frames(channel)
                finally:
                    self._channel = None
        finally:
            self._task_group = None
            self._outbox.clear()

    async def _read_frames(self, channel: Channel) -> list[str]:
        reader = JobFrameReader()
        while True:
            received_frames = reader.feed(await channel.read(reader.get_read_size()))
            if reader.missing_bytes > MAX_CHUNK_BYTES + _MAX_MESSAGE_BYTES:
                raise ProtocolError(f"a frame of over {reader.missing_bytes} bytes")
            self._missed_check_count = 0
            for frame_id, packed_message, raw in received_frames:
                if len(packed_message) > _MAX_MESSAGE_BYTES:
                    raise ProtocolError(f"a message of {len(packed_message)} bytes")
                message = frames.unpack_message(packed_message)
                if frame_id == CONTROL_ID:
                    return self._parse_suspension_reply(message)
                if frame_id != SESSION_ID:
                    self._handle_job_message(frame_id, message, raw)
                elif message == ["running"]:
                    self._accept_jobs(channel)
            del received_frames

    def _parse_suspension_reply(self, message: Any) -> list[str]:
        match message:
            case [[_, ReplyField.ERROR, error]]:
                raise GuestException(error)
            case [[0, ReplyField.VALUE, list(names)]] if self._should_suspend:
                return [str(name)[:100] for name in names]
        raise ProtocolError("an unexpected reply while jobs were running")

    def _accept_jobs(self, channel: Channel) -> None:
        self._channel, self._idle_since = channel, None
        held_frames, self._held_frames = self._held_frames, []
        for frame in held_frames:
            self._write(channel, frame)
        if self._should_suspend:
            self.request_suspension()
        self._notify_state_change()

    def _notify_state_change(self) -> None:
        self._state_changed.set()
        self._state_changed = anyio.Event()

    def _handle_job_message(self, job_id: int, message: Any, raw: RawBytes) -> None:
        if (job := self._jobs.get(job_id) or self._exited_jobs.get(job_id)) is None:
            return  # The guest sent this before it received "close".
        self._idle_since = None
        job.handle_message(message, raw)
        if job.is_finished:
            self.has_finished_job = True
            self._forget_job(job_id)
        elif job.has_exited and job_id in self.processes:
            self._forget_job(job_id)
            self._exited_jobs[job_id] = job
            weakref.finalize(job, self._post, partial(self._send_frame, job_id, ["close"]))

    def check_health(self) -> None:
        """Make `run` raise GuestLost if the guest has ignored this check for its whole timeout."""
        is_awaited = self._jobs or self._exited_jobs or self._channel is None
        if not (self._task_group and is_awaited):
            return
        self._missed_check_count += 1
        if self._missed_check_count > HEALTH_CHECKS_PER_TIMEOUT:
            self._task_group.start_soon(self._raise_timeout)
        elif self._channel:
            self._send_frame(SESSION_ID, ["ping"])

    async def _raise_timeout(self) -> None:
        raise GuestLost(Fault.from_timeout(self._timeout).message)

    def fail_jobs(self, create_error: Callable[[], SandboxError]) -> None:
        for job in list(itertools.chain(self._jobs.values(), self._exited_jobs.values())):
            job.fail(create_error())
            self._forget_job(job.id)
        self._held_frames.clear()

    def close(self, create_error: Callable[[], SandboxError]) -> None:
        """Fail all jobs, and those that are started later. Only the first call has an effect."""
        if self._closed_error is None:
            self._closed_error, self._channel = create_error, None
            self.fail_jobs(create_error)
            self._notify_state_change()
