"""An env whose state is in pages of memory, so that only a memory checkpoint can restore it."""

import mmap
import zlib
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

PAGE_MARKER = b"written by PageEnv"
_PAGE_COUNT = 1024
_ACTION_BYTES = 64 << 10
# A checkpoint is due after a quarter of the journal, which is four steps. The journal soon no
# longer reaches back to the reset, so a replay from there cannot hide a faulty checkpoint.
OPTIONS = {"journal_mb": 1}


class PageEnv(gymnasium.Env[Any, Any]):
    """Copies each action to random pages, and zeroes others. It observes a checksum of them all."""

    def __init__(self) -> None:
        self.observation_space = spaces.Discrete(1 << 32)
        self.action_space = spaces.Box(
            0, 255, (_ACTION_BYTES // mmap.PAGESIZE, mmap.PAGESIZE), np.uint8
        )
        self._memory = mmap.mmap(-1, _PAGE_COUNT * mmap.PAGESIZE, mmap.MAP_PRIVATE)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return zlib.crc32(self._memory), {}

    def step(self, action: Any) -> Any:
        pages = np.frombuffer(self._memory, np.uint8).reshape(_PAGE_COUNT, -1)
        indices = self.np_random.choice(_PAGE_COUNT, len(action), replace=False)
        pages[indices] = action
        pages[indices, : len(PAGE_MARKER)] = list(PAGE_MARKER)
        pages[self.np_random.integers(_PAGE_COUNT, size=len(action) // 2)] = 0
        return zlib.crc32(self._memory), 0.0, False, False, {}
