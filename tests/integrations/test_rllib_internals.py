"""Tests each dependency on undocumented RLlib behaviour."""

import gymnasium
import pytest

from agentenv.vector import rllib_internals

pytestmark = pytest.mark.ray


def test_runner_index_and_vector_request_are_read_from_an_env_context():
    context_class = pytest.importorskip("ray.rllib.env.env_context").EnvContext
    assert rllib_internals.get_runner_index(context_class({}, worker_index=0)) == 0
    assert rllib_internals.is_vector_request(context_class({"num_envs": 2}, worker_index=3))
    assert not rllib_internals.is_vector_request(context_class({}, worker_index=3))


def test_other_arguments_are_not_detected_as_an_env_context():
    for argument in ("num_envs", {"config_file": "scenario.toml"}):
        assert rllib_internals.get_runner_index(argument) is None
        assert not rllib_internals.is_vector_request(argument)


def test_rllib_source_contains_runner_env_id():
    module = pytest.importorskip("ray.rllib.env.single_agent_env_runner")
    assert rllib_internals.RUNNER_ENV_ID in module.__loader__.get_source(module.__name__)


def test_runner_env_id_is_removed_from_the_registry():
    gymnasium.register(rllib_internals.RUNNER_ENV_ID, "support.envs:ControlledEnv")
    rllib_internals.unregister_runner_env_id()
    assert rllib_internals.RUNNER_ENV_ID not in gymnasium.registry


def test_adjacent_runners_get_distinct_seeds():
    seeds = set()
    for runner_index in range(3):
        for env_index in range(4):
            env = gymnasium.make("CartPole-v1")
            rllib_internals.decorrelate_reset_seeds(env, runner_index)
            env.reset(seed=runner_index + env_index)
            seeds.add(env.np_random_seed)
    assert len(seeds) == 12
