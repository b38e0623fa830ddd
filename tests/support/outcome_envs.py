"""Envs whose episodes have known outcomes. Guests import this module."""

import os
import random
import secrets
import signal

import gymnasium
import numpy as np
from gymnasium import spaces


class SparseSuccessEnv(gymnasium.Env):
    """Episodes have one step. Only every tenth has an info, with `verdict_key` set to True."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, verdict_key="success"):
        self.verdict_key, self.episode_count = verdict_key, 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.episode_count += 1
        info = {} if self.episode_count % 10 else {self.verdict_key: True}
        return 0, 1.0, True, False, info


class OwnFaultKeyEnv(SparseSuccessEnv):
    """Sets `info["fault"]` itself, which is not a declared fault."""

    def step(self, action):
        return 0, 1.0, False, True, {"fault": "foot fault", "success": False}


class LateExceptionEnv(SparseSuccessEnv):
    """Raises in the second step of each episode."""

    def reset(self, *, seed=None, options=None):
        self.has_stepped = False
        return 0, {}

    def step(self, action):
        if self.has_stepped:
            raise KeyError("score")
        self.has_stepped = True
        return 0, 0.0, False, False, {}


class AlternatingNanEnv(SparseSuccessEnv):
    """Returns alternate between NaN and 1."""

    def step(self, action):
        super().step(action)
        return 0, float("nan") if self.episode_count % 2 else 1.0, True, False, {}


class ScriptedOutcomeEnv(gymnasium.Env):
    """Plays the episode that the action of its first step selects from `script`.

    An entry of `script` is `(length, ending, final_info)`. The ending is `terminated`, `truncated`,
    `raise` or `exit`. Each step has reward 1, and the observation is the number of steps so far.
    """

    observation_space = spaces.Discrete(100)
    action_space = spaces.Discrete(1000)

    def __init__(self, script=None):
        self.script = script or generate_outcome_script()

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return 0, {"success": True}  # The info of a reset is not a verdict.

    def step(self, action):
        if not self.step_count:
            self.entry = self.script[action]
        self.step_count += 1
        length, ending, final_info = self.entry
        if self.step_count < length:
            return self.step_count, 1.0, False, False, {"success": True, "fault": "not final"}
        if ending == "raise":
            raise KeyError("scripted")
        if ending == "exit":
            os._exit(3)
        return self.step_count, 1.0, ending == "terminated", ending == "truncated", final_info


# Numeric infos are sent packed, and the others as dicts. The second item is whether it is a win.
FINAL_INFOS = [
    ({}, False),
    ({"success": True}, True),
    ({"success": False}, False),
    ({"is_success": 1.0}, True),
    ({"is_success": np.bool_(True)}, True),
    ({"success": np.bool_(False), "failure_reason": "fell"}, False),
    ({"success": np.bool_(True), "note": "unpacked"}, True),
    ({"is_success": np.array([1], np.float32)}, True),
    ({"success": "true"}, False),
    ({"fault": "foot fault"}, False),
    ({"fault": 1, "success": True}, True),
    ({"success": True, "final_info": {"success": False}}, True),
]


def generate_outcome_script():
    """Return each of `FINAL_INFOS` with each normal ending, and four faults, in a seeded order."""
    generator = random.Random(0)
    endings = [(ending, info) for info, _ in FINAL_INFOS for ending in ("terminated", "truncated")]
    endings += [("raise", {})] * 3 + [("exit", {})]
    generator.shuffle(endings)
    endings.append(("terminated", {}))  # `run` stops at its last completed episode.
    return [(generator.randint(1, 3), *ending) for ending in endings]


class GambleEnv(gymnasium.Env):
    """A one-step episode. Action 0 loses, 1 wins, 2 raises, and 3 does not end the episode.

    The observation is the parity of the seed, or with `is_deterministic=False` a random number.
    """

    observation_space = spaces.Discrete(2**31)
    action_space = spaces.Discrete(4)

    def __init__(self, is_deterministic=True):
        self.is_deterministic = is_deterministic

    def reset(self, *, seed=None, options=None):
        return (seed or 0) % 2 if self.is_deterministic else secrets.randbits(31), {}

    def step(self, action):
        if action == 2:
            raise KeyError("forfeit")
        return 0, float(action == 1), action != 3, False, {"success": action == 1}


class FaultingCorridorEnv(gymnasium.Env):
    """Each step has reward 1. An episode has 1 to 5 steps, and its last step raises in some.

    The observation is `[remaining steps, whether the last step raises]`. The last step of the other
    episodes is truncated, with the env's own `"fault"` key.
    """

    observation_space = spaces.Box(0, 5, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining_steps = self.np_random.integers(1, 6)
        self.raises = self.np_random.random() < 0.4
        return np.array([self.remaining_steps, self.raises], np.float32), {}

    def step(self, action):
        self.remaining_steps -= 1
        is_last = not self.remaining_steps
        if is_last and self.raises:
            raise KeyError("scripted")
        observation = np.array([self.remaining_steps, self.raises], np.float32)
        return observation, 1.0, False, is_last, {"fault": "foot fault"} if is_last else {}


def compute_corridor_advantage(observation, get_value, gamma, gae_lambda, max_step_count=5):
    """Return the GAE of a step of `FaultingCorridorEnv`, from its episode's later valid steps."""
    remaining_steps, raises = map(int, observation)
    return sum(
        (gamma * gae_lambda) ** offset
        * (
            1
            + gamma * get_value(remaining_steps - offset - 1, raises)
            - get_value(remaining_steps - offset, raises)
        )
        for offset in range(min(remaining_steps - raises, max_step_count))
    )


class LateKillEnv(LateExceptionEnv):
    """Is killed in the second step of each episode, which `step` does not attribute to the env."""

    def step(self, action):
        if self.has_stepped:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class VectorRewardEnv(SparseSuccessEnv):
    """Its one step has the reward `[1, 2]`, and is truncated with the env's own `"fault"` key."""

    reward_space = spaces.Box(0, 9, (2,))

    def step(self, action):
        return 0, np.array([1.0, 2.0]), False, True, {"fault": "foot fault"}
