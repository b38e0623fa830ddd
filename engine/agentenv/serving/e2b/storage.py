"""The state directory, which holds what survives a restart of the server.

`templates` and `paused` have a JSON record for each template and paused sandbox, and `snapshots`
has the files that they refer to. A snapshot is written before its record and removed after it.
"""

import contextlib
import fcntl
import secrets
import shutil
from collections.abc import AsyncIterator, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import anyio
import anyio.to_thread
import pydantic

from agentenv.errors import ScenarioError
from agentenv.sandboxes import AsyncSandboxPool, AsyncSnapshot
from agentenv.serving.e2b.errors import ApiError
from agentenv.utils.atomic_write import write_atomically

_MAX_IDLE_SNAPSHOTS = 32


def generate_id() -> str:
    return secrets.token_hex(10)


@contextlib.contextmanager
def lock_state_directory(directory: Path) -> Iterator[None]:
    """Create the directory, and keep other servers from using it."""
    with contextlib.ExitStack() as stack:
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            lock_path = directory / "e2b.lock"
            # The server deletes what it does not recognize in its subdirectories.
            if not lock_path.exists() and any(directory.iterdir()):
                raise ScenarioError(
                    f"--state-dir: {directory} is not empty, and no server made it."
                )
            lock_file = stack.enter_context(lock_path.open("ab"))
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for name in ("templates", "paused", "snapshots", "uploads"):
                (directory / name).mkdir(0o700, exist_ok=True)
        except BlockingIOError:
            message = f"--state-dir: another server uses {directory}. Give each its own directory."
            raise ScenarioError(message) from None
        except OSError as error:
            raise ScenarioError(f"--state-dir: cannot use {directory}: {error.strerror}.") from None
        yield


@contextlib.contextmanager
def translate_storage_errors() -> Iterator[None]:
    """Keep the host's `OSError` from being reported as an error about a file in a sandbox."""
    try:
        yield
    except OSError as error:
        raise ApiError(500, f"the server cannot use its --state-dir: {error.strerror}") from None


class RecordStore[Record: pydantic.BaseModel]:
    def __init__(self, directory: Path, record_type: type[Record]) -> None:
        self._directory = directory
        self._record_type = record_type
        self._lock = anyio.Lock()  # Writes take effect in the order of the calls.

    def read_all(self) -> Iterator[Record]:
        for path in self._directory.glob("[!.]*.json"):
            try:
                yield self._record_type.model_validate_json(path.read_bytes())
            except (OSError, pydantic.ValidationError) as error:
                raise ScenarioError(f"cannot read {path}. Repair or delete it: {error}") from None

    async def write(self, record_id: str, record: Record | None) -> None:
        """Replace the record, or with None remove it."""
        path = self._directory / f"{record_id}.json"
        data = record.model_dump_json().encode() if record else None

        def write_file() -> None:
            if data is None:
                path.unlink(missing_ok=True)
                return
            with write_atomically(path, 0o600, durable=True) as file:
                file.write(data)

        with anyio.CancelScope(shield=True), translate_storage_errors():
            async with self._lock:
                await anyio.to_thread.run_sync(write_file)


@dataclass
class _CachedSnapshot:
    snapshot: AsyncSnapshot | None = None
    load_lock: anyio.Lock = field(default_factory=anyio.Lock)
    user_count: int = 0
    is_removed: bool = False


class SnapshotStore:
    """Saves snapshots, and keeps the most recently used ones loaded."""

    def __init__(self, pool: AsyncSandboxPool, directory: Path) -> None:
        self._pool = pool
        self._directory = directory
        self._cache: dict[str, _CachedSnapshot] = {}  # Least recently used first.

    def remove_unreferenced(self, snapshot_ids: Collection[str]) -> None:
        for path in self._directory.iterdir():
            if path.name not in snapshot_ids:
                shutil.rmtree(path, ignore_errors=True)

    async def add(self, snapshot: AsyncSnapshot) -> str:
        """Save `snapshot`, take ownership of it, and return its id."""
        snapshot_id = generate_id()
        cached = self._cache[snapshot_id] = _CachedSnapshot(snapshot, is_removed=True)
        async with self.open(snapshot_id):
            with translate_storage_errors():
                await snapshot.save(self._directory / snapshot_id)
            cached.is_removed = False
        return snapshot_id

    @contextlib.asynccontextmanager
    async def open(self, snapshot_id: str) -> AsyncIterator[AsyncSnapshot]:
        cached = self._cache.pop(snapshot_id, None) or _CachedSnapshot()
        self._cache[snapshot_id] = cached
        cached.user_count += 1
        try:
            if cached.snapshot is None:
                async with cached.load_lock:
                    if cached.snapshot is None:
                        with translate_storage_errors():
                            directory = self._directory / snapshot_id
                            cached.snapshot = await self._pool.load_snapshot(directory)
            yield cached.snapshot
        finally:
            cached.user_count -= 1
            await self._evict_idle()

    async def remove(self, snapshot_id: str) -> None:
        """Delete the snapshot, as soon as no sandbox is being created from it."""
        self._cache.setdefault(snapshot_id, _CachedSnapshot()).is_removed = True
        await self._evict_idle()

    async def _evict_idle(self) -> None:
        idle_ids = [key for key, cached in self._cache.items() if not cached.user_count]
        evicted = {
            snapshot_id: self._cache.pop(snapshot_id)
            for age, snapshot_id in enumerate(reversed(idle_ids))
            if age >= _MAX_IDLE_SNAPSHOTS or self._cache[snapshot_id].is_removed
        }
        for snapshot_id, cached in evicted.items():
            with anyio.CancelScope(shield=True):
                if cached.snapshot:
                    await cached.snapshot.close()
                if cached.is_removed:
                    directory = self._directory / snapshot_id
                    await anyio.to_thread.run_sync(shutil.rmtree, directory, True)
