"""Selects a sample of the recorded trajectories, and renders it within the page's size budget."""

import base64
import io
import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from agentenv.metrics import records
from agentenv.metrics.records import Record
from agentenv.report.fields import format_line, format_multiline, parse_number

_MAX_EPISODES = 24
_MAX_OBSERVATION_FIELDS = 12
_MAX_IMAGE_PIXELS = 4096 * 4096
NamedStrings = list[tuple[str, str]]


class _DetailLevel(NamedTuple):
    max_steps: int
    max_text_length: int
    max_image_size: int  # pixels on the longer side


_DETAIL_LEVELS = (
    _DetailLevel(200, 8000, 800),
    _DetailLevel(100, 3000, 640),
    _DetailLevel(40, 1500, 480),
    _DetailLevel(16, 800, 400),
    _DetailLevel(4, 300, 240),
)


class TrajectoryLocation(NamedTuple):
    path: Path
    offset: int

    def read_episode(self) -> Record:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return next(records.parse_records([file.readline()]))


class FormattedStep(NamedTuple):
    number: int
    preceding_omitted_count: int
    action: str | None
    reward: float | None
    cumulative_reward: float
    texts: NamedStrings
    images: NamedStrings  # base64-encoded WebP


@dataclass
class _TrajectoryCandidates:
    """The candidates with one verdict and one environment."""

    distinct: dict[str, TrajectoryLocation] = field(default_factory=dict)  # by task and reason
    duplicates: list[TrajectoryLocation] = field(default_factory=list)

    def add_candidate(self, location: TrajectoryLocation, episode: Record) -> None:
        key = format_line(episode.get("task")) + format_line(episode.get("failure_reason"))
        if key not in self.distinct and len(self.distinct) < _MAX_EPISODES:
            self.distinct[key] = location
        elif len(self.duplicates) < _MAX_EPISODES:
            self.duplicates.append(location)

    def list_by_priority(self) -> list[TrajectoryLocation]:
        return [*self.distinct.values(), *self.duplicates]


def get_verdict(episode: Record) -> str:
    if episode.get("fault"):
        return "fault"
    if episode.get("success") is None:
        return "ended"
    return "success" if episode["success"] else "failure"


def _iter_trajectories(run_directory: Path) -> Iterator[tuple[TrajectoryLocation, Record]]:
    """Yield each recorded episode that has steps, starting with the newest file."""
    for path in sorted(run_directory.glob("trajectories/*.jsonl"), reverse=True):
        with path.open("rb") as file:
            offset = 0
            for line in file:
                for episode in records.parse_records([line]):
                    if isinstance(episode.get("steps"), list) and episode["steps"]:
                        yield TrajectoryLocation(path, offset), episode
                offset += len(line)


def _select_round_robin(groups: list[list[TrajectoryLocation]]) -> list[TrajectoryLocation]:
    interleaved = itertools.chain.from_iterable(itertools.zip_longest(*groups))
    return [location for location in interleaved if location][:_MAX_EPISODES]


def select_trajectories(run_directory: Path) -> tuple[list[TrajectoryLocation], int]:
    """Return the trajectories to show, and the total number that were recorded.

    Selection is round-robin over verdicts, and over environments within a verdict. An episode with
    a new task or failure reason has priority over a duplicate.
    """
    candidates_by_verdict: dict[str, dict[str, _TrajectoryCandidates]] = {}
    total_count = 0
    for location, episode in _iter_trajectories(run_directory):
        total_count += 1
        by_environment = candidates_by_verdict.setdefault(get_verdict(episode), {})
        name = format_line(episode.get("environment"))
        if name in by_environment or len(by_environment) < _MAX_EPISODES:
            candidates = by_environment.setdefault(name, _TrajectoryCandidates())
            candidates.add_candidate(location, episode)
    selections = []
    for verdict in ("failure", "success", "fault", "ended"):
        by_environment = candidates_by_verdict.get(verdict, {})
        groups = [candidates.list_by_priority() for candidates in by_environment.values()]
        selections.append(_select_round_robin(groups))
    return _select_round_robin(selections), total_count


def _create_thumbnail(png_base64: Any, max_size: int) -> str | None:
    """Return a base64-encoded WebP, or None if the image is invalid or too large.

    The image is always re-encoded, so that no bytes from a guest reach the reader's browser.
    """
    webp = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(base64.b64decode(png_base64)), formats=["PNG"])
        if image.width * image.height > _MAX_IMAGE_PIXELS:
            return None
        thumbnail = image.convert("RGB")
        thumbnail.thumbnail((max_size, max_size))
        thumbnail.save(webp, "WEBP", quality=75, method=2)
    except OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError:
        return None
    return base64.b64encode(webp.getvalue()).decode()


def _is_image(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"png"}


def _format_observation(observation: Any, level: _DetailLevel) -> tuple[NamedStrings, NamedStrings]:
    """Return the observation's text fields and its images."""
    if not isinstance(observation, dict) or _is_image(observation):
        observation = {"observation": observation}
    texts, images = [], []
    for key, value in itertools.islice(observation.items(), _MAX_OBSERVATION_FIELDS):
        name = format_line(key, 60)
        if not _is_image(value):
            texts.append((name, format_multiline(value, level.max_text_length)))
        elif thumbnail := _create_thumbnail(value["png"], level.max_image_size):
            images.append((name, thumbnail))
        else:
            texts.append((name, "[an image that is damaged or too large]"))
    if (omitted_count := len(observation) - _MAX_OBSERVATION_FIELDS) > 0:
        texts.append(("…", f"[{omitted_count:,} fields left out]"))
    return texts, images


def _format_steps(episode: Record, level: _DetailLevel) -> Iterator[FormattedStep]:
    """Yield the first and the last steps, at most `level.max_steps` in total."""
    steps = [step for step in episode["steps"] if isinstance(step, dict)]
    steps_per_end = level.max_steps // 2
    cumulative_reward, omitted_count = 0.0, 0
    for index, step in enumerate(steps):
        reward = parse_number(step.get("reward"))
        cumulative_reward += reward or 0
        if steps_per_end <= index < len(steps) - steps_per_end:
            omitted_count += 1
            continue
        action = step.get("action")
        action_text = None if action is None else format_multiline(action, level.max_text_length)
        texts, images = _format_observation(step.get("observation"), level)
        yield FormattedStep(
            index, omitted_count, action_text, reward, cumulative_reward, texts, images
        )
        omitted_count = 0


def render_within_budget(
    locations: list[TrajectoryLocation],
    budget_bytes: int,
    render_episode: Callable[[Record, list[FormattedStep]], str],
) -> list[str]:
    """Render each episode at the highest detail level that fits an equal share of the budget.

    Unused bytes carry over to the later episodes. The lowest level may use the whole remaining
    budget, and an episode that still does not fit is omitted.
    """
    rendered_episodes = []
    for index, location in enumerate(locations):
        episode = location.read_episode()
        share_bytes = budget_bytes // (len(locations) - index)
        for level in _DETAIL_LEVELS:
            markup = render_episode(episode, list(_format_steps(episode, level)))
            max_bytes = budget_bytes if level is _DETAIL_LEVELS[-1] else share_bytes
            if (size := len(markup.encode())) <= max_bytes:
                rendered_episodes.append(markup)
                budget_bytes -= size
                break
    return rendered_episodes
