"""The file format of a run directory, with its readers and writers.

Each engine that uses the run directory has an engine directory, `records/<timestamp>`. That holds
the engine's description, `run.json`, its streams, and a stream in `logs/` for each guest. A stream
is JSON Lines, split into segment files that are numbered from `NAME.000001.jsonl`. The oldest
segments may have been pruned. Files that are not streams are replaced atomically.
"""

import glob
import json
import math
import secrets
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from agentenv.errors import UsageError
from agentenv.utils.atomic_write import write_atomically

FORMAT_VERSION = 1
RECORDS_DIRECTORY = "records"
LOGS_DIRECTORY = "logs"
DESCRIPTION_FILE = "run.json"
EVALUATION_FILE = "evaluation.json"
FORK_PREFIX = "fork-"  # starts the name of each forked guest, whose number is unbounded
_SEGMENT_SUFFIX_GLOB = f".{'[0-9]' * 6}.jsonl"
Record = dict[str, Any]


class StreamWriter:
    """Appends to one stream. There may be one for each env, so it keeps no file open."""

    def __init__(self, directory: Path, name: str, segment_bytes: int) -> None:
        self._directory = directory
        self._name = name
        self._max_segment_bytes = segment_bytes
        self._segment_number = 1
        self._segment_size = 0

    @property
    def segment_path(self) -> Path:
        return self._directory / f"{self._name}.{self._segment_number:06}.jsonl"

    def write(self, lines: Iterable[str]) -> int:
        """Append `lines`, and return the number of bytes written."""
        if not (data := "".join(lines).encode()):
            return 0
        if self._segment_size >= self._max_segment_bytes:
            self._segment_number += 1
            self._segment_size = 0
        # A failed write may leave a partial line, so the segment counts as full until it returns.
        previous_size, self._segment_size = self._segment_size, self._max_segment_bytes
        self._directory.mkdir(parents=True, exist_ok=True)
        with self.segment_path.open("ab") as file:
            written_bytes = file.write(data)
        self._segment_size = previous_size + written_bytes
        return written_bytes


def replace_file(path: Path, content: bytes) -> None:
    """Replace `path` atomically. If it is a symlink, the link is replaced and not followed."""
    with write_atomically(path) as file:
        file.write(content)


def create_timestamped_name() -> str:
    """Return a unique file name. Such names sort by creation time."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def encode_records(records: Iterable[Record]) -> Iterator[str]:
    return (f"{json.dumps(record)}\n" for record in records)


def finite_or_none(number: float) -> float | None:
    """Replace NaN and infinity, which JSON cannot represent, with None."""
    return number if math.isfinite(number) else None


def truncate_middle(text: str, max_length: int) -> str:
    """Keep the head and the tail of a long text, since an error message is usually at its end."""
    if len(text) <= max_length:
        return text
    half_length = max_length // 2
    marker = f"[… {len(text) - 2 * half_length:,} characters left out …]"
    return f"{text[:half_length]}\n{marker}\n{text[-half_length:]}"


def list_segments(directory: Path, stream_name: str) -> list[Path]:
    """Return the segments of one stream, oldest first."""
    return sorted(directory.glob(f"{glob.escape(stream_name)}{_SEGMENT_SUFFIX_GLOB}"))


def iter_all_segments(run_directory: Path) -> Iterator[tuple[str, Path]]:
    """Yield the stream name and the path of every segment, oldest first within each stream."""
    for subdirectory in ("", f"{LOGS_DIRECTORY}/"):
        pattern = f"{RECORDS_DIRECTORY}/*/{subdirectory}*{_SEGMENT_SUFFIX_GLOB}"
        for path in sorted(run_directory.glob(pattern)):
            yield path.name.rsplit(".", 2)[0], path


def parse_records(lines: Iterable[bytes]) -> Iterator[Record]:
    """Yield each line's JSON object. A line truncated by a crash or a full disk is skipped."""
    for line in lines:
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict):
            yield record


def read_stream(directory: Path, stream_name: str) -> Iterator[Record]:
    for path in list_segments(directory, stream_name):
        try:
            with path.open("rb") as file:
                yield from parse_records(file)
        except FileNotFoundError:  # a running engine has just pruned the segment
            continue


def read_engine_descriptions(run_directory: Path) -> dict[Path, Record]:
    """Return the description of each engine by its engine directory, oldest first.

    Raises:
        UsageError: If `run_directory` has no description, or one has an unknown format.
    """
    pattern = f"{RECORDS_DIRECTORY}/*/{DESCRIPTION_FILE}"
    descriptions = {}
    for path in sorted(run_directory.glob(pattern)):
        for description in parse_records([path.read_bytes()]):
            if not isinstance(description.get("format"), int):
                raise UsageError(f"{path} was not written by AgentENV: it has no integer 'format'")
            if description["format"] > FORMAT_VERSION:
                raise UsageError(
                    f"{path} has format {description['format']}, but the latest supported format "
                    f"is {FORMAT_VERSION}: update AgentENV"
                )
            descriptions[path.parent] = description
    if not descriptions:
        raise UsageError(f"{run_directory} is not a run directory: it has no {pattern}")
    return descriptions
