"""Captures a sandbox's state, and stores it in a directory.

A checkpoint is the backend's own copy: frozen layers, or a microVM's memory. Its clones share it,
but have its limits. An archive of the changed files works everywhere, and each clone extracts it.
"""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio
import pydantic

from agentenv.backends.base import Template
from agentenv.backends.limits import GuestLimits
from agentenv.errors import EnvError, SnapshotError
from agentenv.images.store import StoredImage
from agentenv.recovery import task_checkpoints
from agentenv.recovery.file_archive import FileArchive
from agentenv.recovery.replies import sanitize_reason
from agentenv.sandboxes.machine import Machine
from agentenv.sandboxes.options import INHERITED_KEYS, SandboxOptions
from agentenv.sandboxes.planner import SandboxImage, list_service_image_ids
from agentenv.task_envs.compose.project import ComposeProject
from agentenv.utils.atomic_write import write_atomically
from agentenv_guest.system.overlay_archive import CheckpointError

_FORMAT_VERSION = 1
_MANIFEST_NAME, _ARCHIVE_NAME = "snapshot.json", "files.archive"


@dataclass(eq=False)
class SnapshotState:
    """It has an archive, a checkpoint, or both.

    Attributes:
        checkpoints: By the limits of their clones. None records that the backend made none.
        reference_count: One for the handle, and one for each sandbox that is starting from it.
    """

    options: SandboxOptions
    image: SandboxImage
    has_processes: bool = False
    archive: FileArchive | None = None
    checkpoints: dict[GuestLimits, Template | None] = field(default_factory=dict)
    reference_count: int = 1
    clone_count: int = 0
    conversion_lock: anyio.Lock = field(default_factory=anyio.Lock)

    async def close(self) -> None:
        self.archive = None
        with anyio.CancelScope(shield=True):
            while self.checkpoints:
                if checkpoint := self.checkpoints.popitem()[1]:
                    await checkpoint.close()


async def create_checkpoint(machine: Machine) -> Template:
    """In an operation of `machine`, return a checkpoint of it, or raise CheckpointError."""
    with anyio.CancelScope(shield=True):
        checkpoint = await machine.guest.create_checkpoint()
    return checkpoint  # noqa: RET504  A type checker assumes that the scope may skip its block.


async def export_archive(machine: Machine) -> FileArchive:
    """In an operation of `machine`, return its files as of one instant, or raise SnapshotError."""
    await machine.stop_programs()
    try:
        checkpoint, reason = await task_checkpoints.export_checkpoint(
            machine.guest.channel, False, machine.limits.disk_bytes, machine.options.start_timeout
        )
    except EnvError as error:
        raise SnapshotError(str(error)) from None
    if checkpoint.files is None:
        raise SnapshotError(f"the sandbox's files cannot be copied: {reason}")
    return checkpoint.files


async def capture_state(machine: Machine, include_processes: bool) -> SnapshotState:
    """In an operation of `machine`, return its state, or raise SnapshotError."""
    names = sanitize_reason(", ".join(machine.process_names))
    state = SnapshotState(machine.options, machine.image, bool(names) and include_processes)
    hint = "include_processes=False copies only its files."
    if state.has_processes and not machine.is_microvm:
        raise SnapshotError(
            f'the sandbox is running {names}, which only backend="firecracker" can copy. {hint}'
        )
    if include_processes or not (names or machine.is_microvm):
        try:
            state.checkpoints[machine.limits] = await create_checkpoint(machine)
        except CheckpointError as error:
            if state.has_processes:
                reason = sanitize_reason(str(error))
                raise SnapshotError(f"the sandbox has {reason}. {hint}") from None
        else:
            return state
    state.archive = await export_archive(machine)
    return state


class _Manifest(pydantic.BaseModel, extra="forbid", defer_build=True):
    version: int
    image: SandboxImage
    options: dict[str, Any]
    archive_sha256: str
    compose: ComposeProject | None = None


def write_snapshot(state: SnapshotState, archive: FileArchive, directory: Path) -> None:
    """Store a snapshot, readable only by this user because `env` may hold secrets. This blocks."""
    for image_id in (state.image.id, *list_service_image_ids(state.options)):
        StoredImage(image_id).keep()
    directory.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with write_atomically(directory / _ARCHIVE_NAME, 0o600, durable=True) as file:
        for chunk in archive.iter_chunks():
            digest.update(chunk)
            file.write(chunk)
    manifest = _Manifest(
        version=_FORMAT_VERSION,
        image=state.image,
        options={key: getattr(state.options, key) for key in INHERITED_KEYS},
        archive_sha256=digest.hexdigest(),
        compose=state.options.compose,
    )
    with write_atomically(directory / _MANIFEST_NAME, 0o600, durable=True) as file:
        file.write(json.dumps(manifest.model_dump(), indent=2).encode())


def read_snapshot(
    directory: Path,
) -> tuple[SandboxImage, dict[str, Any], ComposeProject | None, FileArchive]:
    """Return a stored snapshot's image, options, services and files, or raise SnapshotError."""
    try:
        fields = json.loads((directory / _MANIFEST_NAME).read_bytes())
        if isinstance(fields, dict) and fields.get("version") != _FORMAT_VERSION:
            raise ValueError(f"its version is {fields.get('version')!r}, not {_FORMAT_VERSION}")
        manifest = _Manifest.model_validate(fields)
        archive = FileArchive((directory / _ARCHIVE_NAME).open("rb"))
        digest = hashlib.sha256()
        for chunk in archive.iter_chunks():
            digest.update(chunk)
        if digest.hexdigest() != manifest.archive_sha256:
            raise ValueError(f"{_ARCHIVE_NAME} is truncated or corrupt")
    except (OSError, ValueError) as error:
        raise SnapshotError(f"{directory} does not hold a complete snapshot: {error}") from None
    return manifest.image, manifest.options, manifest.compose, archive
