"""The two envs of doors.toml. With the same seed, both sample the same correct door."""

from typing import Any

import gymnasium
from gymnasium.spaces import Discrete

DOOR_COUNT = 8


class Scout(gymnasium.Env[int, int]):
    """Observes the correct door. Its only action is a no-op."""

    observation_space, action_space = Discrete(DOOR_COUNT), Discrete(1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.door, self.step_count = int(self.np_random.integers(DOOR_COUNT)), 0
        return self.door, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        self.step_count += 1
        return self.door, 0.0, self.step_count == 2, False, {}


class Opener(Scout):
    """Observes only the step count. Its first action is ignored, and its second opens a door."""

    observation_space, action_space = Discrete(3), Discrete(DOOR_COUNT)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        return self.step_count, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        self.step_count += 1
        if self.step_count == 1:
            return self.step_count, 0.0, False, False, {}
        success = bool(action == self.door)
        info = {"success": success} | ({} if success else {"failure_reason": "wrong door"})
        return self.step_count, float(success), True, False, info
