"""Writes one engine's records to the run directory, and enforces the size and age limits."""

import contextlib
import json
import logging
import math
import os
import platform
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from agentenv.errors import ScenarioError
from agentenv.metrics.records import (
    DESCRIPTION_FILE,
    FORK_PREFIX,
    FORMAT_VERSION,
    LOGS_DIRECTORY,
    RECORDS_DIRECTORY,
    Record,
    StreamWriter,
    create_timestamped_name,
    encode_records,
    iter_all_segments,
    replace_file,
)
from agentenv.scenario.model import Options

logger = logging.getLogger("agentenv")
_SEGMENTS_PER_SIZE_LIMIT = 32
_PRUNE_INTERVAL = 3600.0
_SECONDS_PER_DAY = 86400.0
_BLOCK_BYTES = 4096  # the minimum disk usage of a file
# A younger engine directory with no segments may belong to an engine that is still starting.
_MIN_EMPTY_DIRECTORY_AGE_SECONDS = 60

# ((environment name, env name), seed, return, length, outcome, optional fields)
EpisodeRow = tuple[tuple[str, str], int | None, float, int, str, dict[str, Any] | None]


def _encode_episodes(batches: Iterable[tuple[float, list[EpisodeRow]]]) -> Iterator[str]:
    """Yield a JSON line for each episode.

    There may be thousands per second, and `json.dumps` takes four times as long as an f-string.
    """
    encode_name = cache(json.dumps)
    for end_time, rows in batches:
        prefix = f'{{"time": {end_time:.3f}, "environment": '
        for (environment, env_name), seed, reward, length, outcome, fields in rows:
            yield (
                f'{prefix}{encode_name(environment)}, "env": {encode_name(env_name)}, '
                f'"seed": {"null" if seed is None else seed}, '
                f'"return": {reward if math.isfinite(reward) else "null"}, "length": {length}, '
                f'"outcome": "{outcome}"{", " + json.dumps(fields)[1:] if fields else "}"}\n'
            )


def _drain_queue(queue: deque[Any]) -> Iterator[Any]:
    """Pop the items that are in `queue` now. Another thread may append more concurrently."""
    return (queue.popleft() for _ in range(len(queue)))


class RunRecorder:
    """The writer of one engine's directory, `RUN/records/<timestamp>`.

    `episodes`, `samples`, `values` and `events` are queues for the streams of the same names. Any
    thread may append to them, and `write_records` drains them.
    """

    def __init__(self, options: Options) -> None:
        assert options.run_dir
        self.run_directory = options.run_dir
        self.episodes: deque[tuple[float, list[EpisodeRow]]] = deque()  # batched by end time
        self.samples: deque[Record] = deque()
        self.values: deque[Record] = deque()
        self.events: deque[Record] = deque()
        self._engine_directory = self.run_directory / RECORDS_DIRECTORY / create_timestamped_name()
        self._max_bytes = options.max_records_mb << 20
        self._max_age_seconds = (options.retention_days or math.inf) * _SECONDS_PER_DAY
        self._segment_bytes = self._max_bytes // _SEGMENTS_PER_SIZE_LIMIT
        self._writers: dict[tuple[str, str], StreamWriter] = {}  # by subdirectory and stream name
        self._bytes_since_prune = 0
        self._last_prune_time = -math.inf
        self._description: Record = {}
        self._logged_warnings: set[str] = set()
        self._write_lock = threading.Lock()

    def write_description(self, environments: list[dict[str, Any]]) -> None:
        """Write `run.json`, with the versions and each environment's resolved options."""
        # Users share run directories, and a value in `config` may be a secret: keep only the keys.
        environments = [
            environment | {"config": sorted(environment["config"])} for environment in environments
        ]
        packages = {"agentenv": "agentenv-engine", "gymnasium": "gymnasium", "numpy": "numpy"}
        versions = {name: version(package) for name, package in packages.items()}
        versions |= {"python": platform.python_version(), "linux": platform.release()}
        description: Record = {"format": FORMAT_VERSION, "started": time.time(), "pid": os.getpid()}
        self.update_description(description | {"versions": versions, "environments": environments})

    def update_description(self, fields: Record) -> None:
        """Add `fields` to `run.json`."""
        self._description |= fields
        content = json.dumps(self._description, indent=2).encode()
        try:
            self._engine_directory.mkdir(parents=True, exist_ok=True)
            replace_file(self._engine_directory / DESCRIPTION_FILE, content)
        except OSError as error:
            raise ScenarioError(
                f"run_dir: cannot write in {self.run_directory}: {error.strerror}."
            ) from None

    def _warn_once(self, message: str, *arguments: object) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            logger.warning(message, *arguments)

    def _append_lines(self, subdirectory: str, stream_name: str, lines: Iterable[str]) -> None:
        key = subdirectory, stream_name
        if key not in self._writers:
            directory = self._engine_directory / subdirectory
            self._writers[key] = StreamWriter(directory, stream_name, self._segment_bytes)
        try:
            if written_bytes := self._writers[key].write(lines):
                self._bytes_since_prune += max(written_bytes, _BLOCK_BYTES)
        except OSError as error:
            self._warn_once(
                "records are being lost: cannot write to run_dir %s: %s",
                self.run_directory,
                error.strerror,
            )

    def write_records(self, logs: list[tuple[str, deque[Record]]]) -> None:
        """Drain the queues and `logs`, which pairs guest names with queues, and prune if due."""
        with self._write_lock:
            self._append_lines("", "episodes", _encode_episodes(_drain_queue(self.episodes)))
            queues = {"samples": self.samples, "values": self.values, "events": self.events}
            for stream_name, queue in queues.items():
                self._append_lines("", stream_name, encode_records(_drain_queue(queue)))
            for guest_name, queue in logs:
                self._append_lines(LOGS_DIRECTORY, guest_name, encode_records(_drain_queue(queue)))
            now = time.monotonic()
            is_prune_overdue = now > self._last_prune_time + _PRUNE_INTERVAL
            if self._bytes_since_prune > self._segment_bytes or is_prune_overdue:
                self._bytes_since_prune = 0
                self._last_prune_time = now
                self._prune_segments()

    def discard_log_writer(self, guest_name: str) -> None:
        with self._write_lock:
            self._writers.pop((LOGS_DIRECTORY, guest_name), None)

    def _prune_segments(self) -> None:
        """Delete expired segments, and then others until the run directory is within its limit.

        The oldest segment of the largest stream is deleted first, so a high-volume stream evicts
        only its own records. The logs of all forks count as one stream.
        """
        segments_by_stream: dict[str, list[tuple[float, Path, int]]] = defaultdict(list)
        for name, path in iter_all_segments(self.run_directory):
            with contextlib.suppress(OSError):
                stat = path.stat()
                if stat.st_mtime < time.time() - self._max_age_seconds:
                    path.unlink()
                else:
                    stream_name = FORK_PREFIX if name.startswith(FORK_PREFIX) else name
                    segment = stat.st_mtime, path, max(stat.st_size, _BLOCK_BYTES)
                    segments_by_stream[stream_name].append(segment)
        # A segment is ranked by the size of its stream once all older segments are deleted.
        ranked_segments = []
        for segments in segments_by_stream.values():
            stream_bytes = 0
            for _, path, size in sorted(segments, reverse=True):
                stream_bytes += size
                ranked_segments.append((stream_bytes, size, path))
        # Two segments are reserved for what is written before the next pruning.
        target_bytes = self._max_bytes - 2 * self._segment_bytes
        excess_bytes = sum(size for _, size, _ in ranked_segments) - target_bytes
        for _, size, path in sorted(ranked_segments, reverse=True):
            if excess_bytes <= 0:
                break
            self._warn_once(
                "run_dir %s has reached max_records_mb, so its oldest records are being deleted",
                self.run_directory,
            )
            with contextlib.suppress(OSError):
                path.unlink()
            excess_bytes -= size
        self._remove_empty_engine_directories()

    def _remove_empty_engine_directories(self) -> None:
        pattern = f"{RECORDS_DIRECTORY}/*/{DESCRIPTION_FILE}"
        for description_path in self.run_directory.glob(pattern):
            with contextlib.suppress(OSError):
                directory = description_path.parent
                age_seconds = time.time() - description_path.stat().st_mtime
                if (
                    directory != self._engine_directory
                    and age_seconds > _MIN_EMPTY_DIRECTORY_AGE_SECONDS
                    and not any(directory.rglob("*.jsonl"))
                ):
                    description_path.unlink()
                    with contextlib.suppress(FileNotFoundError):
                        (directory / LOGS_DIRECTORY).rmdir()
                    directory.rmdir()
