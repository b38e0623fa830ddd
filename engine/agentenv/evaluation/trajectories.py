"""Writes trajectories as JSON Lines, in episode order."""

import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from agentenv.metrics.records import create_timestamped_name, finite_or_none
from agentenv.utils.png import encode_png_base64

logger = logging.getLogger("agentenv")
_MAX_EPISODE_BYTES = 256 << 20  # each env buffers its episode in memory until the episode ends


def _to_json_value(value: Any) -> Any:
    """Convert `value` to strict JSON types. An RGB image becomes `{"png": base64}`."""
    match value:
        case np.ndarray(shape=(_, _, 3)) if value.dtype == np.uint8 and value.size:
            return {"png": encode_png_base64(value)}
        case np.ndarray() if value.dtype.kind in "biu":
            return value.tolist()
        case float() | np.floating():
            return finite_or_none(float(value))
        case None | int() | str():
            return value
        case Mapping():
            return {str(key): _to_json_value(item) for key, item in value.items()}
        case list() | tuple():
            return [*map(_to_json_value, value)]
    return _to_json_value(value.tolist()) if hasattr(type(value), "tolist") else repr(value)


class TrajectoryBuffer:
    """The JSON-encoded steps of one episode, from its reset up to `_MAX_EPISODE_BYTES`."""

    def __init__(self, initial_observation: Any) -> None:
        self.encoded_steps: list[str] = []
        self.omitted_step_count = 0
        self._remaining_bytes = _MAX_EPISODE_BYTES
        self.add_step(None, initial_observation, 0.0)

    def add_step(self, action: Any, observation: Any, reward: float) -> None:
        if self._remaining_bytes <= 0:
            self.omitted_step_count += 1
            return
        # Encoded immediately, because the policy may later modify either array in place.
        step = {"action": action, "observation": observation, "reward": reward}
        encoded_step = json.dumps(_to_json_value(step))
        self.encoded_steps.append(encoded_step)
        self._remaining_bytes -= len(encoded_step)


def _encode_episode(header: dict[str, Any], trajectory: TrajectoryBuffer) -> bytes:
    """Return one line. Its steps are already JSON, and may be too large to decode again."""
    if trajectory.omitted_step_count:
        header = header | {"steps_left_out": trajectory.omitted_step_count}
    steps = ", ".join(trajectory.encoded_steps)
    return f'{json.dumps(_to_json_value(header))[:-1]}, "steps": [{steps}]}}\n'.encode()


class TrajectoryWriter:
    """Writes the trajectory file of one evaluation.

    An episode stays in a temporary spool file until all earlier ones are written, so a slow episode
    does not cause later ones to accumulate in memory.
    """

    def __init__(self, run_directory: Path) -> None:
        self.path = run_directory / "trajectories" / f"{create_timestamped_name()}.jsonl"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._output_file = self.path.open("xb")
        self._spool_file = tempfile.TemporaryFile(dir=self.path.parent)  # noqa: SIM115
        # From an environment id and an episode index to an offset and a size in the spool file.
        self._spool_extents: dict[tuple[str, int], tuple[int, int]] = {}

    @contextlib.contextmanager
    def _close_on_write_error(self) -> Iterator[None]:
        """Stop recording after an OSError. The evaluation continues, as its result is in memory."""
        try:
            yield
        except OSError as error:
            logger.warning("recording has stopped: writing to %s failed: %s", self.path, error)
            self.close()

    def spool_episode(self, header: dict[str, Any], trajectory: TrajectoryBuffer) -> None:
        """Store an episode until `commit_episode` is called for it."""
        if self._output_file.closed:
            return
        line = _encode_episode(header, trajectory)
        with self._close_on_write_error():
            key = header["environment"], header["episode"]
            self._spool_extents[key] = self._spool_file.tell(), len(line)
            self._spool_file.write(line)
            self._spool_file.flush()

    def commit_episode(self, environment_id: str, episode_index: int) -> None:
        """Copy an episode to the output file, if it was spooled."""
        if (environment_id, episode_index) not in self._spool_extents:
            return
        offset, size = self._spool_extents.pop((environment_id, episode_index))
        with self._close_on_write_error():
            self._output_file.write(os.pread(self._spool_file.fileno(), size, offset))
            self._output_file.flush()
            if not self._spool_extents:
                self._spool_file.seek(0)

    def close(self) -> None:
        self._spool_extents.clear()
        for file in (self._spool_file, self._output_file):
            # close() retries a failed write, and closes the descriptor even if that raises.
            with contextlib.suppress(OSError):
                file.close()
