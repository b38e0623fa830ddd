"""Tests the randomness of envs that the trainer does not seed, and of those that replace others."""

import multiprocessing
import random

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from support.helpers import assert_same, kill_process, make_vec

NOOP, RAISE = 0, 1


class ManyGeneratorsEnv(gymnasium.Env):
    """Observes one number from each kind of generator, and reports its seed in the info."""

    observation_space = spaces.Box(0, 1, (7,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, seed=None):
        self.inner_space = spaces.Box(0, 1, (), np.float64, seed=seed and seed + 1)
        self.generators = {"numpy": np.random.default_rng(seed), "python": random.Random(seed)}
        if seed is not None:
            super().reset(seed=seed)
            random.seed(seed)
            np.random.seed(seed)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {"seed": repr(seed)}

    def step(self, action):
        if action == RAISE:
            raise ValueError("the action was RAISE")
        return self._observe(), 0.0, False, False, {}

    def _observe(self):
        generators = [self.np_random, random, np.random, np.random.default_rng()]
        values = [generator.random() for generator in (*generators, *self.generators.values())]
        return np.array([*values, self.inner_space.sample()])

    def draw_in_children(self):
        queue = multiprocessing.get_context("fork").SimpleQueue()
        for _ in range(2):
            child = multiprocessing.get_context("fork").Process(
                target=lambda: queue.put(np.random.default_rng().random())
            )
            child.start()
            child.join()
        return queue.get(), queue.get()


def create_seeded_cartpole(seed):
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=seed)
    return env


def test_factory_seed_is_kept_by_unseeded_reset_and_exact_recovery():
    factories = [lambda seed=seed: create_seeded_cartpole(seed) for seed in (42, 43)]
    reference = SyncVectorEnv(factories)
    with make_vec(factories) as envs:
        assert_same(envs.reset(), reference.reset())
        kill_process(envs.status()[0].pid)
        for _ in range(30):
            assert_same(envs.step([0, 1]), reference.step([0, 1]))
        assert envs.status()[0].restarts == 1


def test_factory_seeds_of_all_generators_are_kept():
    python_state, numpy_state = random.getstate(), np.random.get_state()
    expected, _ = ManyGeneratorsEnv(7).reset()
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    with make_vec(lambda: ManyGeneratorsEnv(7), 1) as envs:
        (observation,), info = envs.reset()
    assert info["seed"][0] == "None"
    assert (observation == expected).tolist() == [True] * 3 + [False] + [True] * 3


def test_unseeded_envs_differ_by_env_and_run_and_recover_exactly():
    values = []
    for _ in range(2):
        with make_vec(ManyGeneratorsEnv, 2) as envs:
            observations, info = envs.reset()
            assert info["seed"].tolist() == ["None"] * 2
            values += observations.flat
            envs.step([NOOP] * 2)
            with envs.fork(1) as copies:
                kill_process(envs.status()[0].pid)
                assert_same(envs.step([NOOP] * 2), copies.step([NOOP] * 2))
                assert len(set(copies.call("draw_in_children")[0])) == 2
    assert len(set(values)) == len(values)


def test_unseeded_atari_recovers_exactly():
    pytest.importorskip("ale_py")
    with make_vec("ale_py:ALE/Breakout-v5", 1, config={"obs_type": "ram"}) as envs:
        envs.reset()
        for step in range(60):
            envs.step([step % 4])
        kill_process(envs.status()[0].pid)
        assert "fault" not in envs.step([0])[-1]
        assert envs.status()[0].restarts == 1


@pytest.mark.parametrize("factory_seed", [None, 7])
def test_replacement_env_gets_no_seed_and_plays_new_reproducible_episodes(factory_seed):
    def run_with_faults():
        with make_vec(lambda: ManyGeneratorsEnv(factory_seed), 1, journal_mb=0) as envs:
            first_observation, _ = envs.reset(seed=3)
            observations = []
            for action in (RAISE, NOOP, RAISE):
                if action == NOOP:
                    kill_process(envs.status()[0].pid)
                assert "fault" in envs.step([action])[-1]
                observation, *_, info = envs.step([NOOP])
                assert info["seed"][0] == "None"
                observations.append(observation)
        values = np.concatenate([first_observation, *observations]).ravel()
        assert len(set(values)) == len(values)
        return observations

    assert_same(run_with_faults(), run_with_faults())
