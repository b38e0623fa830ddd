"""Synthetic envs with almost no computation, which isolate the cost of transferring their data."""

import string
import time
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

_MAX_EPISODE_STEPS = 200


def _create_vector_space(size: int) -> spaces.Box:
    return spaces.Box(-1, 1, (size,), np.float32)


class SmallEnv(gymnasium.Env[Any, Any]):
    """Returns a constant observation of 16 bytes. The base class of the other synthetic envs."""

    def __init__(self) -> None:
        self.observation_space, self.action_space = self.create_spaces()
        self._observation = self.create_observation()
        self._step_count = 0

    def create_spaces(self) -> tuple[Space[Any], Space[Any]]:
        """Return the observation space and the action space."""
        return _create_vector_space(4), spaces.Discrete(2)

    def create_observation(self) -> Any:
        return self.observation_space.sample()

    def create_info(self) -> dict[str, Any]:
        return {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._step_count = int(self.np_random.integers(_MAX_EPISODE_STEPS))
        return self._observation, self.create_info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._step_count += 1
        terminated = self._step_count > _MAX_EPISODE_STEPS
        return self._observation, 1.0, terminated, False, self.create_info()


class ImageEnv(SmallEnv):
    """Returns a full HD image of 6 MB."""

    def create_spaces(self) -> tuple[Space[Any], Space[Any]]:
        return spaces.Box(0, 255, (1080, 1920, 3), np.uint8), spaces.Discrete(2)

    def create_observation(self) -> Any:
        return np.ones((1080, 1920, 3), np.uint8)


class NestedSpaceEnv(SmallEnv):
    """Has a robot's spaces: 26 observation leaves nested three levels deep, and 5 action leaves."""

    def create_spaces(self) -> tuple[Space[Any], Space[Any]]:
        def create_limb_space() -> spaces.Dict:
            joints = spaces.Tuple([_create_vector_space(7) for _ in range(4)])
            return spaces.Dict(joints=joints, touch=spaces.MultiBinary(5), grip=spaces.Discrete(3))

        limb_names = ("left_arm", "right_arm", "left_leg", "right_leg")
        camera = spaces.Box(0, 255, (32, 32, 3), np.uint8)
        body = spaces.Dict({name: create_limb_space() for name in limb_names})
        torques = spaces.Dict({name: _create_vector_space(7) for name in limb_names})
        return (
            spaces.Dict(body=body, camera=camera, goal=_create_vector_space(3)),
            spaces.Dict(torques=torques, mode=spaces.Discrete(4)),
        )


class TextEnv(SmallEnv):
    """Returns 100,000 characters, and accepts actions of up to 500 characters."""

    def create_spaces(self) -> tuple[Space[Any], Space[Any]]:
        return spaces.Text(100_000, charset=string.printable), spaces.Text(500)

    def create_observation(self) -> Any:
        return string.printable * 1000


class LargeInfoEnv(SmallEnv):
    """Returns an info of 60 numbers, arrays and strings, some of them in nested dicts."""

    def create_info(self) -> dict[str, Any]:
        step_count = self._step_count
        return {
            "phase": "approach" if step_count % 7 else "grasp",
            "level": f"level-{step_count // 10}",
            "rewards": {f"term_{index}": step_count / (index + 1) for index in range(20)},
            "contacts": {f"link_{index}": np.full(6, 0.5, np.float32) for index in range(8)},
            "events": ["tick"] * (step_count % 3),
            "mask": np.ones(362, np.bool_),
            **{f"count_{index}": step_count + index for index in range(28)},
        }


class VariableLatencyEnv(SmallEnv):
    """Computes for 0.1 ms in every step, and also sleeps for 10 ms in 5% of the steps."""

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        end_time = time.thread_time() + 0.0001
        while time.thread_time() < end_time:
            pass
        if self.np_random.random() < 0.05:
            time.sleep(0.01)
        return super().step(action)


def get_env_id(env_class: type[SmallEnv]) -> str:
    """Return an id with which `gymnasium.make` imports this module and creates `env_class`."""
    return f"{__name__}:{env_class.__name__}-v0"


_ENV_CLASSES: list[type[SmallEnv]] = [SmallEnv, *SmallEnv.__subclasses__()]
for _name in (env_class.__name__ for env_class in _ENV_CLASSES):
    # The env checker would warn that consecutive steps return the same array.
    gymnasium.register(f"{_name}-v0", f"{__name__}:{_name}", disable_env_checker=True)
