"""Envs that write files."""

import os
import threading
import time
from pathlib import Path

from support.envs import ControlledEnv


class LoggingEnv(ControlledEnv):
    """Writes a header, and then a numbered row per step, as a CSV logger does."""

    def __init__(self, buffering=1, has_timestamps=False):
        super().__init__()
        self.row_count = 0
        self._has_timestamps = has_timestamps
        self._log_file = open("log.csv", "a", buffering=buffering)  # noqa: SIM115
        self._log_file.write("row\n")

    def step(self, action):
        self.row_count += 1
        suffix = f",{time.time()}" if self._has_timestamps else ""
        self._log_file.write(f"{self.row_count}{suffix}\n")
        return super().step(action)


class LoggingEnvWithHooks(LoggingEnv):
    """Its thread prevents a copy of its guest, so it is recovered from `get_state`."""

    def __init__(self, **options):
        super().__init__(**options)
        threading.Thread(target=threading.Event().wait, daemon=True).start()

    def get_state(self):
        return self.row_count, self._observation.copy(), self.np_random.bit_generator.state

    def set_state(self, state):
        self.row_count, self._observation[:], self.np_random.bit_generator.state = state


def write_file(path, content):
    path = Path(os.path.expanduser(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
