"""Rewards that are not scalars."""

import gymnasium
import numpy as np
import pytest

import agentenv
from agentenv import EnvError
from support.helpers import assert_same, get_local_backend, kill_process, make_vec


class ArrayRewardEnv(gymnasium.Env):
    """Returns `action * weights`, and ends its episode at action 2."""

    observation_space = action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, weights, has_reward_space=False):
        self.weights = np.array(weights, np.float32)
        if has_reward_space:
            self.reward_space = gymnasium.spaces.Box(-9, 9, self.weights.shape)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, action * self.weights, action == 2, False, {}


def create_multi_objective_env():
    return ArrayRewardEnv([1, -3], has_reward_space=True)


def test_reward_with_one_element_is_a_scalar():
    with make_vec(lambda: ArrayRewardEnv([0.5]), 2) as envs:
        envs.reset(seed=0)
        assert_same(envs.step([1, 2])[1], np.array([0.5, 1.0]))


def test_vector_reward_without_reward_space_is_named_in_the_first_line():
    with make_vec(lambda: ArrayRewardEnv([1, 2]), max_restarts=1) as envs:
        envs.reset(seed=0)
        with pytest.raises(EnvError, match=r"^[^\n]*reward has shape \(2,\).*no reward_space"):
            envs.step([1])


@pytest.mark.parametrize("autoreset_mode", ["next-step", "same-step"])
def test_vector_rewards_are_batched_through_autoresets_faults_and_forks(autoreset_mode):
    with make_vec(create_multi_objective_env, 2, autoreset_mode=autoreset_mode) as envs:
        envs.reset(seed=0)
        _, rewards, *_, info = envs.step([1, 2])
        assert_same(rewards, np.array([[1.0, -3.0], [2.0, -6.0]]))
        assert "reward" not in str(info)
        assert envs.reward_space.shape == (2,)
        kill_process(envs.status()[0].pid)
        with envs.fork(1, [1]) as copies:
            expected = [0.0, 0.0] if autoreset_mode == "next-step" else [1.0, -3.0]
            assert_same(copies.step([1])[1], np.array([expected]))
        envs.send([1], [0])
        assert_same(envs.recv()[1], np.array([[1.0, -3.0]]))


def test_single_env_returns_the_vector_or_a_wrappers_scalar():
    with agentenv.make(create_multi_objective_env, backend=get_local_backend()) as env:
        env.reset(seed=0)
        assert_same(env.step(1)[1:], (np.array([1.0, -3.0]), False, False, {}))
    with make_vec(
        lambda: gymnasium.wrappers.TransformReward(create_multi_objective_env(), np.sum)
    ) as envs:
        envs.reset(seed=0)
        assert_same(envs.step([1])[1], np.array([-2.0]))
