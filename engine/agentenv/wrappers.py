"""Wrappers that give a browser env image observations and discrete actions, for a CNN policy."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from PIL import Image

from agentenv.errors import UsageError


class _PixelConverter:
    """Converts screenshots to resized images, and action indices to browser commands."""

    def __init__(
        self, space: Any, size: tuple[int, int], grid: tuple[int, int], extra_actions: Sequence[str]
    ) -> None:
        if not (isinstance(space, spaces.Dict) and "screenshot" in space.spaces):
            raise UsageError(
                f"expected a browser env with screenshots, got the observation space {space}"
            )
        height, width, _ = space["screenshot"].shape or ()
        columns, rows = grid
        self._size = size
        self._commands = [
            f"click {int((column + 0.5) * width / columns)} {int((row + 0.5) * height / rows)}"
            for row in range(rows)
            for column in range(columns)
        ]
        self._commands += extra_actions
        self.observation_space = spaces.Box(0, 255, (size[1], size[0], 3), np.uint8)
        self.action_space: spaces.Discrete[Any] = spaces.Discrete(len(self._commands))

    def resize_screenshot(self, screenshot: np.ndarray) -> np.ndarray:
        return np.array(Image.fromarray(screenshot).resize(self._size, Image.Resampling.BOX))

    def get_command(self, action: Any) -> str:
        if not 0 <= action < len(self._commands):
            raise UsageError(
                f"expected an action from 0 to {len(self._commands) - 1}, got {action}"
            )
        return self._commands[int(action)]


class Pixels(gymnasium.Wrapper[np.ndarray, Any, Any, str]):
    """Gives a browser env resized screenshots as observations, and a `Discrete` action space.

    The first actions click the centres of the cells of `grid`, in row-major order. The remaining
    actions are `extra_actions`.

    Args:
        env: A browser env with screenshots enabled.
        size: The width and height of an observation, in pixels.
        grid: The number of columns and rows of click targets.
        extra_actions: Additional browser commands, such as `"press Enter"`.

    Raises:
        UsageError: The env's observations have no `screenshot`.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, str],
        size: tuple[int, int] = (84, 84),
        grid: tuple[int, int] = (10, 10),
        extra_actions: Sequence[str] = (),
    ) -> None:
        super().__init__(env)
        self._converter = _PixelConverter(env.observation_space, size, grid, extra_actions)
        self.observation_space = self._converter.observation_space
        self.action_space = self._converter.action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Reset the env, and return the resized screenshot and the info."""
        observation, info = self.env.reset(seed=seed, options=options)
        return self._converter.resize_screenshot(observation["screenshot"]), info

    def step(self, action: Any) -> Any:
        """Run one browser command.

        Args:
            action: An index into the grid cells, followed by `extra_actions`.

        Returns:
            The env's step result, with the resized screenshot as the observation.

        Raises:
            UsageError: `action` is outside the action space.
        """
        observation, *rest = self.env.step(self._converter.get_command(action))
        return self._converter.resize_screenshot(observation["screenshot"]), *rest


class VectorPixels(VectorWrapper):
    """`Pixels` for an env from `agentenv.make_vec`. It also wraps `send` and `recv`.

    Args:
        env: A vector of browser envs with screenshots enabled.
        size: The width and height of an observation, in pixels.
        grid: The number of columns and rows of click targets.
        extra_actions: Additional browser commands, such as `"press Enter"`.

    Raises:
        UsageError: The envs' observations have no `screenshot`.
    """

    env: Any

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        size: tuple[int, int] = (84, 84),
        grid: tuple[int, int] = (10, 10),
        extra_actions: Sequence[str] = (),
    ) -> None:
        super().__init__(env)
        self._converter = _PixelConverter(env.single_observation_space, size, grid, extra_actions)
        self.single_observation_space = self._converter.observation_space
        self.single_action_space = self._converter.action_space
        self.observation_space = batch_space(self._converter.observation_space, env.num_envs)
        self.action_space = batch_space(self._converter.action_space, env.num_envs)

    def _convert_result(self, observations: Any, *rest: Any) -> Any:
        """Convert the observations of a reset or step result, including `info["final_obs"]`."""
        resize = self._converter.resize_screenshot
        final_observations = rest[-1].get("final_obs", ())
        for row, observation in enumerate(final_observations):
            final_observations[row] = observation and resize(observation["screenshot"])
        return np.stack([*map(resize, observations["screenshot"])]), *rest

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Reset the envs, and return the resized screenshots and the info."""
        return self._convert_result(*self.env.reset(seed=seed, options=options))

    def step(self, actions: Any) -> Any:
        """Step each env with its action index, and return the result with resized screenshots."""
        return self._convert_result(*self.env.step([*map(self._converter.get_command, actions)]))

    def async_reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> None:
        """Start a reset without waiting. `recv` returns its results."""
        self.env.async_reset(seed, options)

    def send(self, actions: Any, env_ids: Any = None) -> None:
        """Start a step of the envs in `env_ids`, with one action index each, without waiting."""
        self.env.send([*map(self._converter.get_command, actions)], env_ids)

    def recv(self, batch_size: int | None = None) -> Any:
        """Return the result of the wrapped env's `recv(batch_size)`, with resized screenshots."""
        return self._convert_result(*self.env.recv(batch_size))
