"""Stable-Baselines3's algorithms do not train on the transition of a declared fault."""

import pickle
from contextlib import closing

import numpy as np
import pytest

import agentenv
from support.helpers import get_local_backend
from support.outcome_envs import FaultingCorridorEnv, compute_corridor_advantage

pytestmark = pytest.mark.trainers
sb3 = pytest.importorskip("stable_baselines3")

import torch  # noqa: E402
from stable_baselines3.common.vec_env import VecMonitor  # noqa: E402

STEP_COUNT, ENV_COUNT = 40, 2
FAULT_OBSERVATION = [1, 1]  # The step from this observation raises.


@pytest.fixture(scope="module")
def envs():
    options = {"backend": get_local_backend(), "max_restarts": 1000, "log_level": "error"}
    with closing(agentenv.sb3.make_vec_env(FaultingCorridorEnv, ENV_COUNT, **options)) as envs:
        yield VecMonitor(envs)


def test_ppo_bootstraps_from_the_last_valid_observation_and_omits_the_fault(envs):
    model = sb3.PPO("MlpPolicy", envs, n_steps=STEP_COUNT, batch_size=80, learning_rate=0, seed=0)
    # A rollout that a callback stops must not affect the next.
    model.learn(80, callback=lambda local_vars, _: local_vars["n_steps"] < 30)
    observed_steps = []

    def record_step(local_vars, _):
        observed_steps.append(model._last_obs)
        return True

    model.learn(80, callback=record_step)

    def get_value(*observation):
        return model.policy.predict_values(torch.tensor([observation], dtype=torch.float32)).item()

    expected_rows = np.array(
        [
            [*observation, compute_corridor_advantage(
                observation, get_value, model.gamma, model.gae_lambda, STEP_COUNT - step_index
            )]
            for step_index, observations in enumerate(observed_steps)
            for observation in observations
        ]
    )  # fmt: skip
    is_fault = (expected_rows[:, :2] == FAULT_OBSERVATION).all(axis=1)
    assert is_fault.sum() > 5
    batch = next(model.rollout_buffer.get())
    rows = np.column_stack([batch.observations, batch.advantages])
    is_match = np.isclose(rows[:, None], expected_rows[~is_fault], atol=1e-4).all(axis=2)
    assert is_match.any(axis=0).all() and is_match.any(axis=1).all()
    np.testing.assert_allclose(batch.returns, batch.advantages + batch.old_values, atol=1e-5)


def test_dqn_replay_buffer_has_only_valid_transitions(envs):
    model = sb3.DQN("MlpPolicy", envs, buffer_size=60, learning_starts=1000, seed=0)
    fault_counts = []

    def pickle_buffer(local_vars, _):  # As `CheckpointCallback` does.
        fault_counts.append(model._last_obs.tolist().count(FAULT_OBSERVATION))
        return bool(pickle.dumps(model.replay_buffer))

    model.learn(80, callback=pickle_buffer)
    buffer = model.replay_buffer
    assert sum(fault_counts) > 5 and (buffer.rewards == 1).all()
    np.testing.assert_equal(buffer.next_observations, buffer.observations - [1, 0])
