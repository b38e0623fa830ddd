"""Stores the data that restores a guest: checkpoints, and the requests answered after each."""

import contextlib
import mmap
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from agentenv.backends.base import Template
from agentenv.recovery.file_archive import FileArchive
from agentenv_guest.protocol.frames import JOURNAL_ENTRY_BYTES, FrameReader, unpack_message

# Larger states, such as a shell's files, are stored in a temporary file.
_MAX_IN_MEMORY_STATE_BYTES = 16 << 20


@dataclass(eq=False)
class MemoryCheckpoint:
    """A copy of a whole guest's memory and files. It is freed when this object is collected."""

    template: Template


@dataclass(frozen=True)
class Checkpoint:
    """The state of a guest's envs: serialized, as a memory checkpoint, or both.

    Attributes:
        state: The state as serialized by the guest. The host never deserializes it. It is empty for
            newly constructed envs, and None if serialization failed.
        checksum: The hash of `state`, to detect corruption.
        is_complete: Whether `state` is known to contain all of the envs' state. Otherwise it is
            from the envs' own `get_state`, and the guest that loads it may reject it.
        memory_checkpoint: A copy of the whole guest, if one was created.
        duration_seconds: The time that creating the checkpoint took.
        files: A task container's files, if `state` does not contain them.
    """

    state: bytes | mmap.mmap | None = None
    checksum: int = 0
    is_complete: bool = False
    memory_checkpoint: MemoryCheckpoint | None = None
    duration_seconds: float = 0.0
    files: FileArchive | None = None

    @classmethod
    def from_state(cls, state: bytes, is_complete: bool) -> Checkpoint:
        checksum = xxh3_64_intdigest(state)
        if len(state) > _MAX_IN_MEMORY_STATE_BYTES:
            # If the directory is full, the state stays in memory.
            with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
                file.write(state)
                file.flush()
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                return cls(mapping, checksum, is_complete)
        return cls(state, checksum, is_complete)

    def has_intact_state(self) -> bool:
        return self.state is not None and xxh3_64_intdigest(self.state) == self.checksum


class LogSegment(NamedTuple):
    """A checkpoint, and the concatenated request frames that the guest answered after it."""

    checkpoint: Checkpoint
    frames: bytes = b""
    request_count: int = 0


LogSegments = tuple[LogSegment, ...]  # Oldest first.
INITIAL_SEGMENTS: LogSegments = (LogSegment(Checkpoint.from_state(b"", is_complete=True)),)


class RestorePoint(NamedTuple):
    """The data that restores a guest to one point in time, and verifies the result."""

    segments: LogSegments
    digests: list[int | None]  # Expected after the replay. None for an env with no episode.
    replay_reason: str = ""  # Why a snapshot has no checkpoint of its own, if it has none.


class ReplayPlan(NamedTuple):
    """One way to restore a guest: start from `source`, then replay `frames`."""

    source: Template | bytes  # A memory checkpoint's template, or a serialized state.
    frames: bytes
    request_count: int
    is_complete: bool  # If it is, no other plan can succeed after a digest mismatch.
    files: FileArchive | None = None


def append_checkpoint(segments: LogSegments, checkpoint: Checkpoint) -> LogSegments:
    """Return `segments` with a new segment for `checkpoint`, and without obsolete segments.

    The result retains the newest memory checkpoint, the two newest serialized states (one may get
    corrupted), and the newest complete state.
    """
    if checkpoint.memory_checkpoint is None and checkpoint.state is None:
        return segments
    if checkpoint.memory_checkpoint or checkpoint.is_complete:
        segments = drop_memory_checkpoints(segments)
    segments = (*segments, LogSegment(checkpoint))
    state_indices = [
        index for index, segment in enumerate(segments) if segment.checkpoint.has_intact_state()
    ]
    memory_indices = [
        index for index, segment in enumerate(segments) if segment.checkpoint.memory_checkpoint
    ]
    complete_indices = [index for index in state_indices if segments[index].checkpoint.is_complete]
    retained_indices = {*state_indices[-2:], *complete_indices[-1:], *memory_indices}
    groups = pairwise([*sorted(retained_indices), len(segments)])
    return tuple(_merge_segments(segments[start:end]) for start, end in groups)


def _merge_segments(segments: LogSegments) -> LogSegment:
    """Return one segment with the first checkpoint of `segments`, and all of their requests."""
    frames = b"".join(segment.frames for segment in segments)
    request_count = sum(segment.request_count for segment in segments)
    return LogSegment(segments[0].checkpoint, frames, request_count)


def append_requests(segments: LogSegments, frames: bytes, request_count: int = 1) -> LogSegments:
    """Return `segments` with `frames` appended to the last one. An empty log stays empty."""
    if not segments:
        return segments
    last = segments[-1]
    extended = LogSegment(last.checkpoint, last.frames + frames, last.request_count + request_count)
    return (*segments[:-1], extended)


def get_extra_step_seconds(frames: bytes) -> float:
    """Return the most time that a step in `frames` was given beyond `step_timeout`."""
    extra_seconds = 0.0
    for message in {message for _, message, _ in FrameReader().feed(frames)}:
        match unpack_message(message):
            case ["step", _, _, _, float(seconds)]:
                extra_seconds = max(extra_seconds, seconds)
    return extra_seconds


def drop_memory_checkpoints(segments: LogSegments) -> LogSegments:
    return tuple(
        segment._replace(checkpoint=replace(segment.checkpoint, memory_checkpoint=None))
        if segment.checkpoint.memory_checkpoint
        else segment
        for segment in segments
    )


def iter_replay_plans(segments: LogSegments, prefer_newest: bool = False) -> Iterator[ReplayPlan]:
    """Yield every plan that restores the end of `segments`.

    The memory checkpoint comes first, and then the serialized states from newest to oldest. With
    `prefer_newest`, which task guests use, a newer state precedes the memory checkpoint.
    """
    candidates: list[tuple[int, Template | bytes | mmap.mmap]] = []
    for index, (checkpoint, *_) in reversed([*enumerate(segments)]):
        if checkpoint.memory_checkpoint:
            position = len(candidates) if prefer_newest else 0
            candidates.insert(position, (index, checkpoint.memory_checkpoint.template))
        if checkpoint.state is not None and checkpoint.has_intact_state():
            candidates.append((index, checkpoint.state))
    for index, source in candidates:
        checkpoint, frames, request_count = _merge_segments(segments[index:])
        if isinstance(source, Template):
            yield ReplayPlan(source, frames, request_count, is_complete=True)
        else:
            yield ReplayPlan(
                source[:], frames, request_count, checkpoint.is_complete, checkpoint.files
            )


class RecoveryLog:
    """The log segments of a running guest.

    The multiplexer appends each answered request frame to `journal`, and `get_segments` moves those
    frames into the last segment. If `max_bytes` is 0, nothing is stored.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.journal: deque[bytes] = deque(maxlen=None if max_bytes else 0)
        self.replace_segments(INITIAL_SEGMENTS)
        self.has_network_traffic = False

    def replace_segments(self, segments: LogSegments) -> None:
        try:
            self._segments = segments if self._max_bytes else ()
            self.journal.clear()
        except BaseException:  # After Ctrl-C, the segments must not repeat the journal's frames.
            self.replace_segments(segments)
            raise

    def record_traffic(self) -> None:
        """Invalidate the log: external effects must not be replayed. Thread-safe."""
        self.has_network_traffic = True

    def prepare_checkpoint(self) -> LogSegments:
        """Return the segments and clear the traffic flag, so that the next checkpoint is valid."""
        segments = self.get_segments()
        self.has_network_traffic = False
        return segments

    def get_segments(self) -> LogSegments:
        """Merge the journal into the segments, trim them to the size limit, and return them.

        The result is empty if, since the last checkpoint, the journal has exceeded the size limit
        or the guest has used the network.
        """
        if self.has_network_traffic:
            self.replace_segments(())
        segments = append_requests(self._segments, b"".join(self.journal), len(self.journal))
        excess_bytes = sum(len(segment.frames) for segment in segments) - self._max_bytes
        while excess_bytes > 0:
            excess_bytes -= len(segments[0].frames)
            segments = segments[1:]
        self.replace_segments(segments)
        return segments

    def enforce_size_limit(self) -> None:
        """Merge and trim the log once the journal exceeds about a quarter of the size limit."""
        journal = self.journal
        if not journal:
            return
        estimated_bytes = len(journal) * (len(journal[-1]) + JOURNAL_ENTRY_BYTES)
        if estimated_bytes > self._max_bytes // 4:
            self.get_segments()
