"""Importable envs that the stored saves name. The module and class names must not change."""

import time

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import ClipAction, TransformReward


class HookedWalk(gymnasium.Env):
    """A random walk whose state is captured by `get_state` and `set_state`."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0.0
        return np.array([self.position]), {}

    def step(self, action):
        time.sleep(0.002)  # Accumulates enough env time for checkpoints to be taken.
        self.position += float(action) + int(self.np_random.integers(10))
        return np.array([self.position]), 1.0, False, False, {}

    def get_state(self):
        return self.position, self.np_random

    def set_state(self, state):
        self.position, self.np_random = state


class LargeImage(gymnasium.Env):
    """Returns 192 KiB observations."""

    observation_space = spaces.Box(0, 255, (256, 256, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        value = self.np_random.integers(200) + action
        return np.full((256, 256, 3), value, np.uint8), float(value), False, False, {}


def make_wrapped_pendulum():
    """Returns an env that holds two lambdas: one from this module and one from Gymnasium."""
    env = ClipAction(gymnasium.make("Pendulum-v1"))
    return TransformReward(env, lambda reward: round(float(reward), 3))


def choose_action(observation):
    """A deterministic GridWorld policy for `agentenv run`."""
    agent_x, agent_y, goal_x, goal_y = observation
    if agent_x != goal_x:
        return 1 if agent_x < goal_x else 3
    return 2 if agent_y < goal_y else 0
