"""For the same seeds and actions, results equal those of `SyncVectorEnv`."""

import copy
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

import agentenv
from agentenv_guest.envs.gridworld import GridWorld
from support import strategies
from support.envs import SpaceSamplingEnv
from support.helpers import (
    assert_same,
    assert_same_rollout,
    get_local_backend,
    make_vec,
    require_env_package,
)

pytestmark = pytest.mark.oldest_gymnasium

ENV_COUNT = 3
REAL_ENV_IDS = [
    "CartPole-v1",
    "Pendulum-v1",
    "Acrobot-v1",
    "MountainCarContinuous-v0",
    "FrozenLake-v1",
    "Blackjack-v1",
    "CliffWalking-v1",
    "minigrid:MiniGrid-DoorKey-5x5-v0",
    "ale_py:ALE/Breakout-v5",
    "Hopper-v5",
]

seeds = st.integers(0, 2**40)
reset_arguments = st.tuples(
    st.none() | seeds | st.lists(st.none() | seeds, min_size=ENV_COUNT, max_size=ENV_COUNT),
    st.none() | st.lists(st.booleans(), min_size=ENV_COUNT, max_size=ENV_COUNT).filter(any),
)
# An operation is a number of steps, or the `(seed, reset_mask)` of a reset.
operation_sequences = st.lists(st.integers(1, 6) | reset_arguments, min_size=4, max_size=12)


class FloatInfoVectorEnv(SyncVectorEnv):
    """Converts integer info values to float.

    `SyncVectorEnv` takes an info array's dtype from its first value, which truncates FrozenLake's
    probabilities.
    """

    def _add_info(self, infos, info, env_id):
        float_info = {
            key: float(value) if type(value) is int else value for key, value in info.items()
        }
        return super()._add_info(infos, float_info, env_id)


def assert_same_reset(envs, reference, seed, reset_mask):
    def create_options():  # `SyncVectorEnv.reset` removes "reset_mask" from its `options`.
        return {"level": 1} | ({} if reset_mask is None else {"reset_mask": np.array(reset_mask)})

    expected = reference.reset(seed=seed, options=create_options())
    assert_same(envs.reset(seed=seed, options=create_options()), expected)


def convert_arrays_to_lists(info):
    return {
        key: convert_arrays_to_lists(value) if isinstance(value, dict) else value.tolist()
        for key, value in info.items()
    }


def assert_same_except_info_dtypes(actual, expected):
    assert_same(actual[:-1], expected[:-1])
    np.testing.assert_equal(
        convert_arrays_to_lists(actual[-1]), convert_arrays_to_lists(expected[-1])
    )


@settings(max_examples=20)
@given(
    strategies.spaces,
    strategies.spaces,
    st.sampled_from(AutoresetMode),
    st.integers(1, 3),
    operation_sequences,
)
def test_generated_spaces_and_operations_match_sync_vector_env(
    observation_space, action_space, autoreset_mode, envs_per_sandbox, operations
):
    def create_env():
        return SpaceSamplingEnv(copy.deepcopy(observation_space), action_space)

    reference = SyncVectorEnv([create_env] * ENV_COUNT, autoreset_mode=autoreset_mode)
    reference.action_space.seed(0)
    with make_vec(
        create_env, ENV_COUNT, autoreset_mode=autoreset_mode, envs_per_sandbox=envs_per_sandbox
    ) as envs:
        for name in ("observation_space", "action_space", "single_action_space", "metadata"):
            assert getattr(envs, name) == getattr(reference, name)
        assert_same_reset(envs, reference, seed=0, reset_mask=None)
        for operation in operations:
            if isinstance(operation, tuple):
                assert_same_reset(envs, reference, *operation)
                continue
            for _ in range(operation):
                actions = reference.action_space.sample()
                expected = reference.step(actions)
                assert_same(envs.step(actions), expected)
                done_mask = expected[2] | expected[3]
                if autoreset_mode is AutoresetMode.DISABLED and done_mask.any():
                    assert_same_reset(envs, reference, seed=None, reset_mask=done_mask)


@pytest.mark.parametrize("autoreset_mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("env_id", REAL_ENV_IDS)
def test_real_envs_match_sync_vector_env(env_id, autoreset_mode):
    require_env_package(env_id)
    config = {"max_episode_steps": 25}
    factories = [partial(gymnasium.make, env_id, **config)] * ENV_COUNT
    reference = FloatInfoVectorEnv(factories, autoreset_mode=autoreset_mode)
    with make_vec(
        env_id, ENV_COUNT, config=config, autoreset_mode=autoreset_mode, envs_per_sandbox=2
    ) as envs:
        assert_same_except_info_dtypes(envs.reset(seed=0), reference.reset(seed=0))
        reference.action_space.seed(0)
        for _ in range(60):
            actions = reference.action_space.sample()
            assert_same_except_info_dtypes(envs.step(actions), reference.step(actions))


def test_single_env_matches_gymnasium_make():
    reference = gymnasium.make("CartPole-v1")
    with agentenv.make("CartPole-v1", backend=get_local_backend()) as env:
        assert isinstance(env, gymnasium.Env) and env.action_space == reference.action_space
        assert_same(env.reset(seed=4), reference.reset(seed=4))
        for step in range(60):
            action = step % 3 % 2
            result = env.step(action)
            assert_same(result, reference.step(action))
            _, _, terminated, _, _ = result
            if terminated:
                assert_same(env.reset(), reference.reset())


def test_make_vec_works_as_gymnasium_vector_entry_point():
    options = {"env": "CartPole-v1", "backend": get_local_backend()}
    gymnasium.register("Isolated-v0", vector_entry_point="agentenv:make_vec", kwargs=options)
    try:
        envs = gymnasium.make_vec("Isolated-v0", ENV_COUNT)
    finally:
        del gymnasium.registry["Isolated-v0"]
    with envs:
        assert_same_rollout(envs, gymnasium.make_vec("CartPole-v1", ENV_COUNT, "sync"), 40)


def test_grid_world_passes_check_env_and_reports_success_and_failure():
    check_env(GridWorld(), skip_render_check=True)
    with agentenv.make("GridWorld-v0", backend=get_local_backend(), config={"max_steps": 9}) as env:
        (agent_x, agent_y, goal_x, goal_y), info = env.reset(seed=1)
        while not info:
            horizontal_action = 1 if agent_x < goal_x else 3
            vertical_action = 2 if agent_y < goal_y else 0
            action = horizontal_action if agent_x != goal_x else vertical_action
            (agent_x, agent_y, *_), reward, terminated, _, info = env.step(action)
        assert (reward, terminated, info) == (1, True, {"success": True})
        env.reset(seed=1)
        for _ in range(9):
            *_, info = env.step(0)
        assert info == {"success": False, "failure_reason": "max_steps"}


def test_env_that_rebinds_its_step_method_matches_sync_vector_env():
    class RebindingStepEnv(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(100)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.step = partial(self.run_step, 0)
            return 0, {}

        def run_step(self, step_index, action):
            self.step = partial(self.run_step, step_index + 1)
            return step_index, 0.0, False, False, {}

    spec = gymnasium.envs.registration.EnvSpec("RebindingStep-v0", RebindingStepEnv)
    with make_vec(spec, 1) as envs:
        assert_same_rollout(envs, SyncVectorEnv([partial(gymnasium.make, spec)]), 6)
