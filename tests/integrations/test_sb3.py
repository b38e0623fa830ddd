"""The Stable-Baselines3 adapter, compared with that library's DummyVecEnv."""

import re
import subprocess
import sys
from contextlib import closing

import gymnasium
import numpy as np
import pytest

import agentenv
from support.envs import ControlledEnv, EnvAction, ResetArgumentsEnv
from support.helpers import PROJECT_ROOT, get_local_backend

pytestmark = pytest.mark.trainers
vec_env = pytest.importorskip("stable_baselines3.common.vec_env")


def make_with_reference(factory, count=3):
    isolated = agentenv.sb3.make_vec_env(factory, count, backend=get_local_backend())
    return closing(isolated), closing(vec_env.DummyVecEnv([factory] * count))


def make_dict_observation_env():
    return gymnasium.wrappers.TimeAwareObservation(gymnasium.make("CartPole-v1"), flatten=False)


@pytest.mark.parametrize(
    "factory",
    [
        lambda: gymnasium.make("CartPole-v1", max_episode_steps=18),
        lambda: gymnasium.make("Pendulum-v1", max_episode_steps=7),
        lambda: gymnasium.make("Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3", 9),
        make_dict_observation_env,
    ],
    ids=["terminated-and-truncated", "continuous", "infos", "dict"],
)
def test_rollouts_match_dummy_vec_env(factory):
    first, second = make_with_reference(factory)
    with first as isolated, second as reference:
        isolated.seed(5)
        reference.seed(5)
        isolated.action_space.seed(0)
        np.testing.assert_equal(isolated.reset(), to_plain_dict(reference.reset()))
        episode_count = 0
        for _ in range(80):
            actions = np.array([isolated.action_space.sample() for _ in range(3)])
            result, (observations, *rest) = isolated.step(actions), reference.step(actions)
            np.testing.assert_equal(result, (to_plain_dict(observations), *rest))
            np.testing.assert_equal(isolated.reset_infos, reference.reset_infos)
            assert result[1].dtype == rest[0].dtype
            episode_count += result[2].sum()
        assert episode_count > 3


def to_plain_dict(observations):
    return dict(observations) if isinstance(observations, dict) else observations


def test_options_attributes_and_calls_apply_per_env():
    first, second = make_with_reference(lambda: gymnasium.make("CartPole-v1"))
    with first as isolated, second as reference:
        for envs in (isolated, reference):
            envs.seed(1)
            envs.set_options([{"low": 0.1, "high": 0.2}, {}, {"low": -2, "high": -1}])
        np.testing.assert_equal(isolated.reset(), reference.reset())
        isolated.set_attr("gravity", 1.6, indices=[2, 0])
        assert isolated.get_attr("gravity") == [1.6, 9.8, 1.6]
        assert isolated.env_method("get_wrapper_attr", "gravity", indices=1) == [9.8]
        assert isolated.has_attr("step") and not isolated.has_attr("action_masks")
        assert isolated.env_is_wrapped(gymnasium.wrappers.TimeLimit) == [True] * 3
        assert isolated.env_is_wrapped(gymnasium.wrappers.ClipAction, 0) == [False]


def test_env_without_options_receives_none_when_another_has_options():
    envs = agentenv.sb3.make_vec_env(ResetArgumentsEnv, 2, backend=get_local_backend())
    with closing(envs):
        envs.set_options([{"level": 1}, {}])
        envs.reset()
        assert envs.reset_infos[1] == {"arguments": "{'seed': None, 'options': None}"}


def test_declared_fault_is_a_truncation_with_terminal_observation():
    with closing(agentenv.sb3.make_vec_env(ControlledEnv, 2, backend=get_local_backend())) as envs:
        last_observations = envs.reset()
        _, rewards, dones, infos = envs.step(np.array([EnvAction.NOOP, EnvAction.RAISE]))
        assert dones.tolist() == [False, True] and rewards[1] == 0
        assert infos[1]["TimeLimit.truncated"] and "raised" in infos[1]["fault"]
        np.testing.assert_equal(infos[1]["terminal_observation"], last_observations[1])


@pytest.mark.timeout(600)
def test_example_ppo_learns():
    output = subprocess.check_output(
        [sys.executable, PROJECT_ROOT / "examples/sb3_ppo.py"], text=True
    )
    mean_return, restarts = map(int, re.findall(r"\d+", output))
    assert mean_return > 150 and restarts  # A random policy gets about 22.
