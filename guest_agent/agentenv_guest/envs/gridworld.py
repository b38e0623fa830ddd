"""GridWorld-v0: move to a goal on a square grid.

Saves contain pickled instances, so the class name and the instance attributes must not change.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

_MOVES = ((0, -1), (1, 0), (0, 1), (-1, 0))  # up, right, down, left
_STEP_COST = 0.01
_TILE_PIXELS = 16


class GridWorld(gymnasium.Env[np.ndarray, Any]):
    """A grid with an agent and a goal at random positions.

    The observation is `[agent x, agent y, goal x, goal y]`. The actions 0 to 3 move up, right, down
    and left. The reward is 1 for reaching the goal, and -0.01 for any other step.
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self, size: int = 5, max_steps: int | None = None, render_mode: str | None = None
    ) -> None:
        if not isinstance(size, int) or size < 2:
            raise ValueError(f"size must be an integer of at least 2, got {size!r}")
        if max_steps is not None and (not isinstance(max_steps, int) or max_steps < 1):
            raise ValueError(f"max_steps must be an integer of at least 1, got {max_steps!r}")
        self.size = size
        self.max_steps = max_steps or 4 * size * size
        self.render_mode = render_mode
        self.observation_space = spaces.Box(0, size - 1, (4,), np.float32)
        self.action_space = spaces.Discrete(len(_MOVES))
        self._agent = self._goal = (0, 0)
        self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        agent_index, goal_index = self.np_random.choice(self.size**2, 2, replace=False).tolist()
        self._agent, self._goal = divmod(agent_index, self.size), divmod(goal_index, self.size)
        self._steps = 0
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < len(_MOVES):
            raise ValueError(f"action must be 0, 1, 2 or 3, got {action!r}")
        x, y = self._agent
        dx, dy = _MOVES[action]
        if 0 <= x + dx < self.size and 0 <= y + dy < self.size:
            self._agent = (x + dx, y + dy)
        self._steps += 1
        if self._agent == self._goal:
            return self._get_observation(), 1.0, True, False, {"success": True}
        if self._steps >= self.max_steps:
            info = {"success": False, "failure_reason": "max_steps"}
            return self._get_observation(), -_STEP_COST, False, True, info
        return self._get_observation(), -_STEP_COST, False, False, {}

    def render(self) -> Any:
        tiles = np.zeros((self.size, self.size), np.intp)
        tiles[self._goal[::-1]] = 1
        tiles[self._agent[::-1]] = 2
        if self.render_mode == "ansi":
            return "\n".join("".join(".GA"[tile] for tile in row) for row in tiles)
        if self.render_mode == "rgb_array":
            palette = np.array([(255, 255, 255), (0, 160, 0), (0, 0, 200)], np.uint8)
            return palette[tiles].repeat(_TILE_PIXELS, 0).repeat(_TILE_PIXELS, 1)
        return None

    def _get_observation(self) -> np.ndarray:
        return np.array([*self._agent, *self._goal], np.float32)
