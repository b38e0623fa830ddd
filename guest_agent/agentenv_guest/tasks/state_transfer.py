"""Captures a task env's state with its files, in each of the ways that the host can request.

| Purpose | The files in the state |
|---|---|
| Continuing after a crash between requests | `KeptFiles`: they stay in the volume |
| A fork or snapshot, with a mount server | `FrozenFiles`: layers that all copies share |
| Any other fork or snapshot, and a save | None: an archive follows, in chunks |
| A periodic checkpoint of a few files | That archive, as bytes |
"""

import contextlib
import os
import pickle
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from agentenv_guest.protocol.frames import EMPTY_REPLY_MESSAGE, Reply, ReplyField, make_value_reply
from agentenv_guest.runtime import cancellation
from agentenv_guest.runtime.request_hooks import RequestHandler, RequestHooks
from agentenv_guest.runtime.runner import append_field
from agentenv_guest.system import import_guard
from agentenv_guest.system.overlay_archive import CheckpointError
from agentenv_guest.tasks import RESUME_STATE
from agentenv_guest.tasks.base import CaptureFiles, TaskEnv
from agentenv_guest.tasks.container import archive_stream
from agentenv_guest.tasks.container.archive_stream import ArchiveReader
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.disk_limit import get_check_interval
from agentenv_guest.tasks.container.runtime import ContainerRuntime
from agentenv_guest.tasks.container.writable_layer import FrozenFiles

_DEFAULT_DISK_CHECK_INTERVAL = 0.5  # While there is no container, or the kernel limits it.
_MAX_REQUEST_DELAY = 0.05  # How long a periodic checkpoint may make the next request wait.
_MAX_FROZEN_LAYERS = 48  # The lookup of a missing name visits each one.


class StatefulEnv(Protocol):
    """The part of `TaskEnv` that a transfer uses, which a sandbox also has."""

    @property
    def container(self) -> Container: ...
    def has_cheap_state(self) -> bool: ...
    def has_background_processes(self) -> bool: ...
    def has_running_services(self) -> bool: ...
    def check_restorable(self) -> None: ...
    def get_state(self, capture_files: CaptureFiles, include_processes: bool = True) -> Any: ...
    def set_state(self, state: Any) -> None: ...


def _spool_archive(container: Container) -> None:
    spool = container.runtime.archive_spool
    spool.clear()  # An earlier attempt may have failed.
    with contextlib.closing(ArchiveReader(container)) as reader:
        for chunk in iter(reader.read_chunk, b""):
            spool.append(chunk)


class StateTransfer[Env: StatefulEnv](RequestHooks):
    """Keeps the resume record and the disk limit current, and serves the requests for copies."""

    def __init__(self, get_runtime: Callable[[], ContainerRuntime]) -> None:
        self._get_runtime = get_runtime
        self.is_recovery_enabled = False
        self.request_start_time = 0.0
        self._archive_reader: ArchiveReader | None = None
        self._frozen_state: tuple[bytes, list[str]] | None = None  # Valid until the next request.
        self._is_in_request = self._is_timer_running = False

    @property
    def env(self) -> Env | None:
        env: Env | None = self.list_envs()[0]
        return env

    def _dump_state(self, capture_files: CaptureFiles, include_processes: bool = True) -> bytes:
        states = [self.env.get_state(capture_files, include_processes)] if self.env else []
        return pickle.dumps(states)

    def dump_small_state(self) -> bytes:
        """Return a state that contains its files, or raise CheckpointError."""

        def should_stop(elapsed_seconds: float) -> bool:
            return elapsed_seconds > _MAX_REQUEST_DELAY and cancellation.has_pending_request()

        return self._dump_state(
            lambda container: archive_stream.read_small_archive(container, should_stop)
        )

    def wrap_handler(self, handler: RequestHandler) -> RequestHandler:
        def handle_request(raw: Any) -> Reply:
            self._begin_change()
            try:
                return handler(raw)
            finally:
                self._end_change()

        return handle_request

    def _begin_change(self) -> None:
        runtime = self._get_runtime()
        self.request_start_time, self._is_in_request = time.monotonic(), True
        self._frozen_state = None
        self._close_archive()
        if runtime.resume_record:
            runtime.resume_record.invalidate()
        self._start_disk_timer(runtime)

    def _start_disk_timer(self, runtime: ContainerRuntime) -> None:
        if not self._is_timer_running:
            self._is_timer_running = True
            for disk_limit in runtime.disk_checks:
                disk_limit.resume_counting()
            signal.signal(signal.SIGALRM, self._check_disk_limits)
            self._schedule_disk_check()

    def _schedule_disk_check(self) -> None:
        headrooms = (check.get_headroom_bytes() for check in self._get_runtime().disk_checks)
        intervals = [get_check_interval(size) for size in headrooms if size is not None]
        signal.setitimer(signal.ITIMER_REAL, min(intervals, default=_DEFAULT_DISK_CHECK_INTERVAL))

    def _check_disk_limits(self, *arguments: object) -> None:
        """Runs as a signal handler, because programs also write while this process waits."""
        with contextlib.suppress(OSError):  # A container is being created or closed.
            for disk_limit in list(self._get_runtime().disk_checks):
                disk_limit.check(is_command_running=True)
            if not (self._is_in_request or (self.env and self.env.has_background_processes())):
                self._is_timer_running = False
        if self._is_timer_running:
            self._schedule_disk_check()

    def _end_change(self) -> None:
        self._is_in_request = False
        self._write_resume_record()

    def _write_resume_record(self) -> None:
        record = self._get_runtime().resume_record
        if record and self.is_recovery_enabled and self.env and not self.env.has_cheap_state():
            with contextlib.suppress(CheckpointError, OSError):  # The record stays invalid.
                state = self._dump_state(Container.describe_kept_files)
                record.write_state(self.pack_state(state))

    def has_unverifiable_state(self) -> bool:
        return self.env is not None and self.env.has_running_services()

    def resolve_state(self, state: bytes) -> bytes:
        if state != RESUME_STATE:
            return state
        if (record := self._get_runtime().resume_record) is None:
            raise CheckpointError("the guest has no volume")
        return record.read_state()

    def create_handler(self, request: list[Any]) -> RequestHandler | None:
        match request:
            case ["freeze"]:
                return lambda raw: self._handle_freeze()
            case ["export_state", include_processes]:
                return lambda raw: self._export_state(include_processes)
            case ["read_files"]:
                return lambda raw: self._read_files()
            case ["write_files"]:
                return self._write_files
        return None

    def _handle_freeze(self) -> Reply:
        """Reply with the frozen layers' names and the state, or with the reason for a refusal."""
        try:
            state, layer_names = self._frozen_state or self._freeze_state()
        except (CheckpointError, OSError) as error:
            return make_value_reply(str(error))
        return make_value_reply(layer_names, state)

    def _freeze_state(self) -> tuple[bytes, list[str]]:
        env = self.env
        if env is None or env.has_cheap_state() or not env.container.can_freeze:
            raise CheckpointError("no files to share")
        env.check_restorable()  # The original is about to be restored too.
        if len(env.container.frozen_layers) >= _MAX_FROZEN_LAYERS:
            state = env.get_state(_spool_archive)
            with self._replace_container():
                env.set_state(state)
        packed_state, files = self._freeze_upper_layer(env)
        if files.stale_git_indexes:  # They are now refreshed, so the copies need not repeat that.
            packed_state, files = self._freeze_upper_layer(env)
        self._frozen_state = packed_state, files.frozen_layers
        return self._frozen_state

    def _freeze_upper_layer(self, env: Env) -> tuple[bytes, FrozenFiles]:
        """Move `env` to a new container on its frozen files, and return its state and those."""
        frozen_files: list[FrozenFiles] = []
        with contextlib.ExitStack() as stack:

            def freeze_files(container: Container) -> FrozenFiles:
                stack.enter_context(self._replace_container())
                frozen_files.append(stack.enter_context(container.freeze_files()))
                return frozen_files[0]

            state = env.get_state(freeze_files)
            packed_state = self.pack_state(pickle.dumps([state]))
            env.set_state(state)
        return packed_state, frozen_files[0]

    @contextlib.contextmanager
    def _replace_container(self) -> Iterator[None]:
        """Exit if the block fails: the env is then not intact, and the host must recover it."""
        self._begin_change()
        try:
            yield
        except Exception as error:
            import_guard.print_traceback(error)
            os._exit(1)
        self._end_change()

    def _export_state(self, include_processes: bool) -> Reply:
        """Reply as to a "checkpoint" request. "read_files" requests must follow."""

        def open_archive(container: Container) -> None:
            self._archive_reader = ArchiveReader(container)

        self._close_archive()
        try:
            state = self.pack_state(self._dump_state(open_archive, include_processes))
        except CheckpointError as error:
            return make_value_reply([False, str(error), 0.0])
        return make_value_reply([True, "", 0.0], state)

    def _read_files(self) -> Reply:
        """Reply with the next chunk of the archive, which is empty at its end."""
        chunk = b""
        try:
            chunk = self._archive_reader.read_chunk() if self._archive_reader else b""
        except CheckpointError as error:
            return make_value_reply(str(error))
        finally:
            if not chunk:
                self._close_archive()
        return make_value_reply(None, chunk)

    def _write_files(self, chunk: bytes) -> Reply:
        """Store a chunk of the archive for the state in the "build" request that follows."""
        self._get_runtime().archive_spool.append(bytes(chunk))
        return EMPTY_REPLY_MESSAGE, []

    def _close_archive(self) -> None:
        reader, self._archive_reader = self._archive_reader, None
        if reader:
            reader.close()


class TaskStateTransfer(StateTransfer[TaskEnv]):
    """Also adds the reading of the episode's clock to the reply to each step."""

    def wrap_step_handler(self, handler: RequestHandler) -> RequestHandler:
        def handle_step(raw: Any) -> Reply:
            message, rows = handler(raw)
            env = self.env
            if env and not env.is_done and env.get_episode_timeout():
                # An info would be part of the digest, which a replay has to reproduce.
                field = [0, ReplyField.ELAPSED_SECONDS, env.clock.elapsed_seconds]
                message = append_field(message, field)
            return message, rows

        return handle_step
