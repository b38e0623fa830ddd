"""The env of the Firecracker benchmark. Guests import this module, so it imports no engine."""

import mmap

from gymnasium.envs.classic_control import CartPoleEnv


class WritingCartPole(CartPoleEnv):
    """A CartPole that can dirty memory, which an incremental snapshot must then write."""

    _memory: mmap.mmap | None = None  # It cannot be pickled, so only a VM snapshot copies it.

    def write_memory(self, byte_count: int) -> None:
        """Write to each page of a mapping of `byte_count`, which must not vary between calls."""
        self._memory = self._memory or mmap.mmap(-1, byte_count, mmap.MAP_PRIVATE)
        self._memory[:: mmap.PAGESIZE] = b"\1" * (byte_count // mmap.PAGESIZE)
