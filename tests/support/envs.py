"""Test envs with controllable failures. Guests import this module, so keep its imports light."""

import ctypes
import os
import stat
import sys
import threading
import time
from enum import IntEnum

import gymnasium
import numpy as np
from gymnasium import spaces


class EnvAction(IntEnum):
    """What `ControlledEnv` does in a step or a reset."""

    NOOP = 0
    TERMINATE = 1
    EXIT = 2
    SEGFAULT = 3
    HANG = 4
    WRITE_GARBAGE = 5
    RAISE = 6
    FLOOD_STDOUT = 7
    SLEEP = 8


class UnpicklableError(Exception):
    def __init__(self):
        super().__init__("this cannot be pickled")
        self.lock = threading.Lock()


def write_to_channel(data):
    """Write `data` to every open pipe and socket except stdio, as a hostile env could."""
    for fd in range(3, 16):
        try:
            mode = os.fstat(fd).st_mode
            if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
                os.write(fd, data)
        except OSError:
            pass


class ControlledEnv(gymnasium.Env):
    """Performs an `EnvAction` in each step and reset.

    The observation is `[step count in this episode, random number]`, in a reused array.
    """

    observation_space = spaces.Box(0, 1000, (2,), np.float64)
    action_space = spaces.Discrete(len(EnvAction))

    def __init__(self, sleep_seconds=0.3, reset_action=EnvAction.NOOP):
        self.sleep_seconds, self.reset_action = sleep_seconds, reset_action
        self._observation = np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._perform_action((options or {}).get("action", self.reset_action))
        self._observation[:] = 0, self.np_random.random()
        return self._observation, {}

    def step(self, action):
        self._perform_action(action)
        self._observation[:] = self._observation[0] + 1, self.np_random.random()
        return self._observation, 1.0, bool(action == EnvAction.TERMINATE), False, {}

    def _perform_action(self, action):
        match action:
            case EnvAction.EXIT:
                print("last words \x1b[2J", file=sys.stderr)
                os._exit(3)
            case EnvAction.SEGFAULT:
                ctypes.string_at(0)
            case EnvAction.HANG:
                time.sleep(3600)
            case EnvAction.WRITE_GARBAGE:
                write_to_channel(b"\xff" * 64)
            case EnvAction.RAISE:
                raise UnpicklableError
            case EnvAction.FLOOD_STDOUT:
                print("x" * 2**20)
            case EnvAction.SLEEP:
                time.sleep(self.sleep_seconds)

    def run_function(self, function, *arguments):
        return function(*arguments)


class WallClockEnv(ControlledEnv):
    """Observes the wall clock, so a replay cannot reproduce its observations."""

    def step(self, action):
        observation, *rest = super().step(action)
        observation[1] = time.time() % 1
        return observation, *rest


class NativeStateEnv(ControlledEnv):
    """Keeps state that pickle cannot capture, in the C library's random number generator."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            ctypes.CDLL(None).srand(seed)
        return super().reset(seed=seed)

    def step(self, action):
        observation, *rest = super().step(action)
        observation[1] = ctypes.CDLL(None).rand() % 1000
        return observation, *rest


class ThreadedEnv(ControlledEnv):
    """Has a running thread, so it can be neither pickled nor forked."""

    def reset(self, **arguments):
        self.thread = threading.Thread(target=time.sleep, args=(3600,), daemon=True)
        self.thread.start()
        return super().reset(**arguments)


class SpaceSamplingEnv(gymnasium.Env):
    """Observes samples of any space, and echoes the action in its info."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._sample_observation(), {"options": str(options)}

    def step(self, action):
        samples = self.np_random.random(4)
        info = {"action": _format_action(action)}
        if samples[3] < 0.5:
            info |= {"number": float(samples[3]), "nested": {"array": samples, "flag": True}}
        return (
            self._sample_observation(),
            samples[0],
            bool(samples[1] < 0.2),
            bool(samples[2] < 0.2),
            info,
        )

    def _sample_observation(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


def _format_action(action):
    with np.printoptions(floatmode="unique"):
        return repr(action)


class ScriptedInfoEnv(gymnasium.Env):
    """Each step returns `script(env, action)` as its info."""

    observation_space = action_space = spaces.Discrete(100)

    def __init__(self, script):
        self.script = script

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return int(action), 0.0, False, False, self.script(self, action)


class ResetArgumentsEnv(gymnasium.Env):
    """Reports the arguments of each reset in its info. Every step ends the episode."""

    observation_space = action_space = spaces.Discrete(1)

    def reset(self, **arguments):
        return 0, {"arguments": repr(arguments)}

    def step(self, action):
        return 0, 1.0, True, False, {"fault": "an env's own key"}


def try_call(function, *arguments):
    """Return `function(*arguments)`, or the class name of the OSError that it raises."""
    try:
        return function(*arguments)
    except OSError as error:
        return type(error).__name__
