"""The lifecycle of sandboxes: timeouts, pausing, resuming, forks and snapshots.

A sandbox is running, frozen (paused, with its guest) or stored (paused, with only its files). A
paused sandbox's record and files are in the state directory, so it is stored after a restart.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
import pydantic

from agentenv.errors import SnapshotError
from agentenv.serving.e2b.background import BackgroundTasks
from agentenv.serving.e2b.commands import Command
from agentenv.serving.e2b.errors import ApiError
from agentenv.serving.e2b.launcher import LaunchConfig, Launcher, LiveSandbox
from agentenv.serving.e2b.network_rules import NetworkRules
from agentenv.serving.e2b.settings import E2bSettings
from agentenv.serving.e2b.storage import RecordStore, SnapshotStore, generate_id

_PAUSE_RETRY_SECONDS = 60


def _generate_access_token() -> str:
    return secrets.token_hex(32)


class SandboxRecord(pydantic.BaseModel):
    id: str = pydantic.Field(default_factory=generate_id)
    access_token: str = pydantic.Field(default_factory=_generate_access_token)
    template_id: str
    alias: str | None
    config: LaunchConfig  # While it is paused, `snapshot_id` names its own files.
    metadata: dict[str, str]
    env_vars: dict[str, str]
    network: NetworkRules
    timeout: int  # The last that a client set. An automatic resume applies it again.
    pauses_on_timeout: bool
    keeps_memory_on_timeout: bool
    resumes_on_request: bool
    paused_retention_seconds: int | None
    started_at: float = 0
    end_at: float = 0
    paused_at: float | None = None

    def get_expiry_time(self) -> float | None:
        """Return the time at which a paused sandbox is deleted."""
        if self.paused_at is None or self.paused_retention_seconds is None:
            return None
        return self.paused_at + self.paused_retention_seconds


@dataclass
class SandboxEntry:
    record: SandboxRecord
    live: LiveSandbox | None
    idempotency_key: str | None = None
    lock: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))
    timer: asyncio.TimerHandle | None = None
    last_cpu_sample: tuple[float, float] | None = None  # A time, and the CPU seconds until then.

    def get_running(self) -> LiveSandbox:
        if self.live is None or self.record.paused_at is not None:
            raise ApiError(409, f"sandbox {self.record.id} is paused: connect to it first")
        return self.live


class SandboxRegistry:
    def __init__(
        self,
        records: RecordStore[SandboxRecord],
        snapshots: SnapshotStore,
        launcher: Launcher,
        settings: E2bSettings,
        background: BackgroundTasks,
    ) -> None:
        self._records = records
        self._snapshots = snapshots
        self._launcher = launcher
        self._settings = settings
        self._background = background
        self._starting_count = 0
        self._entries_by_idempotency_key: dict[str, SandboxEntry] = {}
        self.entries = {record.id: SandboxEntry(record, None) for record in records.read_all()}
        for entry in self.entries.values():
            self._restart_timer(entry)

    def get(self, sandbox_id: str) -> SandboxEntry:
        if entry := self.entries.get(sandbox_id):
            return entry
        raise ApiError(404, f"sandbox {sandbox_id!r:.100} was not found")

    @contextlib.asynccontextmanager
    async def _lock_entry(self, entry: SandboxEntry) -> AsyncIterator[None]:
        async with entry.lock:
            self.get(entry.record.id)
            yield

    @contextlib.contextmanager
    def _reserve_slots(self, count: int) -> Iterator[None]:
        used_count = len(self.entries) + self._starting_count
        if used_count + count > self._settings.max_sandboxes:
            raise ApiError(
                429,
                f"the server has {used_count} sandboxes, including paused ones, and {count} more "
                f"would exceed its --max-sandboxes, {self._settings.max_sandboxes}",
            )
        self._starting_count += count
        try:
            yield
        finally:
            self._starting_count -= count

    def _get_deadline(self, entry: SandboxEntry) -> float | None:
        record = entry.record
        return record.end_at if record.paused_at is None else record.get_expiry_time()

    def _restart_timer(self, entry: SandboxEntry) -> None:
        if entry.timer:
            entry.timer.cancel()
        entry.timer = None
        if entry.record.id in self.entries and (deadline := self._get_deadline(entry)) is not None:
            expire = partial(self._expire, entry)
            entry.timer = self._background.start_later(max(0, deadline - time.time()), expire)

    def set_timeout(self, entry: SandboxEntry, timeout: int) -> None:
        entry.record.timeout = timeout
        entry.record.end_at = time.time() + timeout
        self._restart_timer(entry)

    async def _expire(self, entry: SandboxEntry) -> None:
        record = entry.record
        async with entry.lock:
            deadline = self._get_deadline(entry)
            if record.id not in self.entries or deadline is None or deadline > time.time():
                self._restart_timer(entry)
            elif record.paused_at is None and record.pauses_on_timeout:
                record.end_at = time.time() + _PAUSE_RETRY_SECONDS
                await self._pause(entry, record.keeps_memory_on_timeout)
            else:
                await self._remove(entry)

    def _add(self, record: SandboxRecord, live: LiveSandbox) -> SandboxEntry:
        record.config, record.started_at = live.config, time.time()
        entry = self.entries[record.id] = SandboxEntry(record, live)
        self.set_timeout(entry, record.timeout)
        return entry

    def _get_options(self, record: SandboxRecord) -> dict[str, Any]:
        network_options = record.network.resolve_options(self._settings.network_limit)
        return {"env": record.env_vars} | network_options

    async def _start_from_snapshot(
        self, record: SandboxRecord, config: LaunchConfig
    ) -> LiveSandbox:
        live = await self._launcher.start_from_snapshot(config, **self._get_options(record))
        async with live.close_on_error():
            await live.run_start_command()
        return live

    async def create(
        self, record: SandboxRecord, image_name: str | None, idempotency_key: str | None
    ) -> SandboxEntry:
        """Start a sandbox from the record's snapshot, or from `image_name` if that is given."""
        if entry := self._entries_by_idempotency_key.get(idempotency_key or ""):
            return entry
        with self._reserve_slots(1):
            if image_name is None:
                live = await self._start_from_snapshot(record, record.config)
            else:
                options = self._get_options(record)
                image_id = await self._launcher.resolve_client_image(image_name)
                live = await self._launcher.start_from_image(image_id, record.config, **options)
        if entry := self._entries_by_idempotency_key.get(idempotency_key or ""):
            await live.close()
            return entry
        entry = self._add(record, live)
        if idempotency_key:
            entry.idempotency_key = idempotency_key
            self._entries_by_idempotency_key[idempotency_key] = entry
        return entry

    async def _remove_stored_state(self, record: SandboxRecord, snapshot_id: str) -> None:
        await self._records.write(record.id, None)
        await self._snapshots.remove(snapshot_id)

    async def _remove(self, entry: SandboxEntry) -> None:
        del self.entries[entry.record.id]
        self._entries_by_idempotency_key.pop(entry.idempotency_key or "", None)
        self._restart_timer(entry)
        if entry.live:
            await entry.live.close()
        if entry.record.paused_at is not None:
            await self._remove_stored_state(entry.record, entry.record.config.snapshot_id)

    async def kill(self, entry: SandboxEntry) -> None:
        with anyio.CancelScope(shield=True):
            if entry.live:  # This interrupts a fork or snapshot that holds the lock.
                await entry.live.close()
            async with self._lock_entry(entry):
                await self._remove(entry)

    async def _pause(self, entry: SandboxEntry, keeps_memory: bool) -> None:
        live, record = entry.get_running(), entry.record
        if live.sandbox.is_closed:
            await self._remove(entry)
            return
        with anyio.CancelScope(shield=True):
            snapshot_id = None
            try:
                await live.sandbox.pause()
                snapshot = await live.sandbox.snapshot(include_processes=False)
                snapshot_id = record.config.snapshot_id = await self._snapshots.add(snapshot)
                paused_at = time.time()
                times = {"paused_at": paused_at, "end_at": paused_at}
                await self._records.write(record.id, record.model_copy(update=times))
                record.paused_at = record.end_at = paused_at
            except Exception:
                if snapshot_id:
                    await self._snapshots.remove(snapshot_id)
                await live.sandbox.resume()
                raise
            finally:
                self._restart_timer(entry)
            if not keeps_memory:
                entry.live = None
                await live.close()

    async def pause(self, entry: SandboxEntry, keeps_memory: bool) -> None:
        async with self._lock_entry(entry):
            await self._pause(entry, keeps_memory)

    async def connect(
        self,
        entry: SandboxEntry,
        timeout: int,
        keeps_memory: bool = True,
        cpu_count: int | None = None,
        memory_mb: int | None = None,
    ) -> bool:
        """Resume a paused sandbox and return True, or else only extend its timeout."""
        record = entry.record
        async with self._lock_entry(entry):
            if record.paused_at is None:
                if time.time() + timeout > record.end_at:
                    self.set_timeout(entry, timeout)
                return False
            snapshot_id = record.config.snapshot_id
            config = record.config.override_limits(cpu_count, memory_mb)
            if entry.live and keeps_memory and not entry.live.sandbox.is_closed:
                if config != record.config:
                    raise ApiError(400, 'to change memoryMB or cpuCount, resume with "reboot"')
                with anyio.CancelScope(shield=True):
                    await entry.live.sandbox.resume()
            else:
                if frozen := entry.live:
                    entry.live = None
                    await frozen.close()
                entry.live = await self._start_from_snapshot(record, config)
                entry.last_cpu_sample, record.config = None, entry.live.config
            record.paused_at = None
            self.set_timeout(entry, timeout)
            await self._remove_stored_state(record, snapshot_id)
        return True

    async def set_paused_retention(self, entry: SandboxEntry, seconds: int | None) -> None:
        async with self._lock_entry(entry):
            entry.record.paused_retention_seconds = seconds
            self._restart_timer(entry)
            if entry.record.paused_at is not None:
                await self._records.write(entry.record.id, entry.record)

    async def set_network(self, entry: SandboxEntry, rules: NetworkRules) -> None:
        options = rules.resolve_options(self._settings.network_limit)
        async with self._lock_entry(entry):
            with anyio.CancelScope(shield=True):
                await entry.get_running().sandbox.set_network(**options)
            entry.record.network = rules

    async def fork(self, entry: SandboxEntry, count: int, timeout: int) -> list[SandboxEntry]:
        async with self._lock_entry(entry):
            live = entry.get_running()
            with self._reserve_slots(count), _explain_process_error():
                sandboxes = await live.sandbox.fork(count)
        entries = []
        for sandbox in sandboxes:
            copy = LiveSandbox(sandbox, live.config.model_copy(), self._background)
            for process in sandbox.list_processes():
                original = live.commands.commands_by_pid.get(process.pid)
                copy.commands.add(Command(process, original.tag if original else None))
            identity = {"id": generate_id(), "access_token": _generate_access_token()}
            record = entry.record.model_copy(update=identity | {"timeout": timeout})
            entries.append(self._add(record, copy))
        return entries

    async def store_snapshot(self, entry: SandboxEntry, keeps_memory: bool) -> LaunchConfig:
        """Store the sandbox's files. With `keeps_memory`, fail if that would lose a process."""
        async with self._lock_entry(entry):
            live = entry.get_running()
            with _explain_process_error():
                snapshot = await live.sandbox.snapshot(include_processes=keeps_memory)
                if snapshot.has_processes:
                    await snapshot.close()
                    raise SnapshotError("the sandbox has processes, and snapshots store only files")
        config = live.config.model_copy(update={"start": None} if keeps_memory else {})
        config.snapshot_id = await self._snapshots.add(snapshot)
        return config


@contextlib.contextmanager
def _explain_process_error() -> Iterator[None]:
    try:
        yield
    except SnapshotError as error:
        hint = 'In the SDK, create_snapshot(mode="filesystem") copies only the files.'
        raise ApiError(400, f"{str(error).removesuffix('.')}. {hint}") from None
