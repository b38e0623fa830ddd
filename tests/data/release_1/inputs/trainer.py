"""The trainer that wrote the stored saves, and that loads them.

`python trainer.py save CASE PATH` writes a save. `python trainer.py load CASE PATH` loads it. Both
print, as JSON, the results that follow. This file runs as `__main__`, so cloudpickle stores its
classes and lambdas by value, as bytecode.
"""

import enum
import hashlib
import json
import random
import sys
import time
from collections import namedtuple
from dataclasses import dataclass, field

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

import agentenv
import stored_envs

GLOBAL_GENERATOR = random.Random(5)
Position = namedtuple("Position", ["x", "y"])


class Phase(enum.Enum):
    EARLY = 1
    LATE = 2


@dataclass
class Inventory:
    items: list = field(default_factory=list)
    capacity: int = 3


def draw_offset():
    return GLOBAL_GENERATOR.randrange(100)


class MainEnv(gymnasium.Env):
    """Keeps state in its instance, in its class and in a module global."""

    observation_space = spaces.Box(-np.inf, np.inf, (6,), np.float64)
    action_space = spaces.Discrete(2)
    total_step_count = 0

    def __init__(self, stride=1):
        self.stride, self.bonus = stride, lambda position: 0.0
        self.reset_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reset_count += 1
        self.position, self.phase, self.inventory = Position(0, 0), Phase.EARLY, Inventory()
        return np.zeros(6), {}

    def step(self, action):
        time.sleep(0.004)  # Accumulates enough env time for checkpoints to be taken.
        MainEnv.total_step_count += 1
        x, y = self.position.x + self.stride * int(action), self.position.y + draw_offset()
        self.position, self.phase = Position(x, y), Phase.LATE if x > 20 else Phase.EARLY
        items = [*self.inventory.items, int(self.np_random.integers(100))]
        self.inventory.items = items[-self.inventory.capacity :]
        totals = [sum(item for item in self.inventory.items), MainEnv.total_step_count]
        observation = [x, y, self.phase is Phase.LATE, *totals, self.reset_count]
        return np.array(observation, np.float64), self.bonus(self.position), False, False, {}


def build_lambda_factory(scale):
    return lambda: TransformObservation(
        stored_envs.HookedWalk(), lambda observation: observation * scale, None
    )


def get_discrete_actions(step):
    return np.array([step % 2])


@dataclass
class Case:
    env: object
    steps_before_save: int
    get_actions: object = get_discrete_actions
    options: dict = field(default_factory=dict)
    steps_after_save: int = 20


def create_text_case(env_id, actions, steps_before_save, **options):
    steps_after_save = len(actions) - steps_before_save
    return Case(env_id, steps_before_save, lambda step: [actions[step]], options, steps_after_save)


CASES = {
    "cartpole": Case("CartPole-v1", 0),
    "pong": Case("ale_py:ALE/Pong-v5", 900, lambda step: np.array([step % 6])),
    "hopper": Case("Hopper-v5", 2500, lambda step: np.full((1, 3), step % 5 / 8, np.float32)),
    "hooks": Case(stored_envs.HookedWalk, 600),
    "large_observations": Case(stored_envs.LargeImage, 30),
    "library_lambdas": Case(
        stored_envs.make_wrapped_pendulum,
        60_000,
        lambda step: np.full((1, 1), step % 7 - 3, np.float32),
    ),
    "lambda_factory": Case(build_lambda_factory(3), 1800),
    "main_class": Case(MainEnv, 900, options={"config": {"stride": 2}}),
    "harbor_task": create_text_case(
        "Shell-v0",
        ["cd /tmp; name=stored", "echo $name >/root/answer", "echo $PWD $name; cat ~/*", "submit"],
        2,
        config={"task": "task"},
    ),
    "rest_api": create_text_case(
        "RestAPI-v0",
        ["POST /counter 5", "POST /counter 7", "GET /counter", "submit"],
        2,
        config={"files": "service", "service": "exec python3 service.py", "grader": "cat total"},
    ),
    "browser": create_text_case(
        "WebBrowser-v0",
        ["click 1", "click 1", "noop", "click 1"],
        2,
        config={"site": "site", "screenshot": False, "success": {"text": "count: 3"}},
    ),
}


def to_json(value):
    """Converts a result to JSON data. An array of over 32 elements becomes its SHA-256."""
    if isinstance(value, np.ndarray) and value.size > 32:
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | tuple | list):
        return [to_json(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def collect_results(envs, case):
    steps = range(case.steps_before_save, case.steps_before_save + case.steps_after_save)
    results = [to_json(envs.observations())]
    results += [to_json(envs.step(case.get_actions(step))) for step in steps]
    return [*results, to_json(envs.reset()), [status.restarts for status in envs.status()]]


def save_case(case, path):
    with agentenv.make_vec(case.env, 1, backend="sandbox", **case.options) as envs:
        envs.reset(seed=0)
        for step in range(case.steps_before_save):
            envs.step(case.get_actions(step))
        envs.save(path)
        return collect_results(envs, case)


def load_case(case, path, backend="sandbox", pass_env=""):
    arguments = {"env": case.env, **case.options} if pass_env else {}
    with agentenv.load_vec(path, backend=backend, **arguments) as envs:
        return collect_results(envs, case)


if __name__ == "__main__":
    command, case_name, *arguments = sys.argv[1:]
    print(json.dumps({"save": save_case, "load": load_case}[command](CASES[case_name], *arguments)))
