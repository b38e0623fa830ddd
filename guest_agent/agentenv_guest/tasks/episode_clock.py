"""Measures the time that counts toward `episode_timeout`: the duration of the agent's actions.

A replay takes a different time than the original. The host therefore stores the reading after each
step, and sends it back with the next action, which puts it in the journal, in forks and in saves.
"""

import math
import time
from collections.abc import Callable


class EpisodeClock:
    def __init__(self, get_timeout: Callable[[], float | None]) -> None:
        self.get_timeout = get_timeout
        self.elapsed_seconds = 0.0  # As of the end of the latest step.
        self._origin = 0.0  # During a step, the `time.monotonic()` at which the reading was 0.

    def start(self, elapsed_seconds: float) -> None:
        self._origin = time.monotonic() - elapsed_seconds

    def stop(self) -> None:
        self.elapsed_seconds = time.monotonic() - self._origin

    def get_remaining_seconds(self) -> float:
        """Return the time that the running step may still use. It is infinite without a timeout."""
        return self._origin + (self.get_timeout() or math.inf) - time.monotonic()

    def describe_timeout(self) -> str:
        """Return the observation's note for an action that the timeout has stopped."""
        return f"stopped after {self.get_timeout():g} s in total (episode_timeout)"
