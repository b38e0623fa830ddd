"""Gymnasium integration: registered ids, and its vector wrappers compared with SyncVectorEnv."""

import os
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

import agentenv
from support.helpers import (
    PROJECT_ROOT,
    assert_same,
    assert_same_rollout,
    get_local_backend,
    make_vec,
)

pytestmark = pytest.mark.oldest_gymnasium
ENV_ID = "Isolated-v0"


@pytest.fixture(autouse=True)
def unregister_env_id():
    yield
    gymnasium.registry.pop(ENV_ID, None)


def make_pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=9)


def make_with_reference(factory, mode=AutoresetMode.NEXT_STEP):
    reference = SyncVectorEnv([factory] * 3, autoreset_mode=mode)
    return make_vec(factory, 3, autoreset_mode=mode), reference


WRAPPERS = {
    "ClipAction": (),
    "ClipReward": (-3.0, -1.0),
    "DtypeObservation": (np.float64,),
    "FlattenObservation": (),
    "NormalizeObservation": (),
    "NormalizeReward": (),
    "RescaleAction": (0.0, 1.0),
    "RescaleObservation": (0.0, 1.0),
    "ReshapeObservation": ((3, 1),),
    "TransformAction": (np.negative,),
    "TransformObservation": (np.negative,),
    "TransformReward": (np.negative,),
}


@pytest.mark.filterwarnings("ignore:.*(precision lowered|overflow encountered in cast)")
@pytest.mark.parametrize("name", WRAPPERS)
def test_vector_wrapper_matches_sync_vector_env(name):
    isolated, reference = (
        getattr(wrappers, name)(envs, *WRAPPERS[name])
        for envs in make_with_reference(make_pendulum)
    )
    with closing(isolated):
        assert isolated.observation_space == reference.observation_space
        assert isolated.action_space == reference.action_space
        assert_same_rollout(isolated, reference, 25)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_episode_statistics_and_info_lists_match_sync_vector_env(mode):
    def remove_wall_time(observations, *rest):
        for info in rest[-1]:
            info.get("episode", {}).pop("t", None)
        return observations, *rest

    def make_taxi():
        return gymnasium.make("Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3", 7)

    isolated, reference = (
        wrappers.DictInfoToList(wrappers.RecordEpisodeStatistics(envs))
        for envs in make_with_reference(make_taxi, mode)
    )
    with closing(isolated):
        assert_same(isolated.reset(seed=0), reference.reset(seed=0))
        for actions in np.random.default_rng(0).integers(6, size=(25, 3)):
            results = (remove_wall_time(*envs.step(actions)) for envs in (isolated, reference))
            np.testing.assert_equal(*results)
        assert (
            isolated.env.return_queue == reference.env.return_queue
            and isolated.env.episode_count == 9
        )


@pytest.mark.parametrize("mode", [None, "vector_entry_point", "sync"])
def test_make_vec_returns_isolated_envs_with_identical_data(mode):
    agentenv.register(ENV_ID, "CartPole-v1", backend=get_local_backend())
    with closing(gymnasium.make_vec(ENV_ID, 3, mode)) as envs:
        assert_same_rollout(envs, gymnasium.make_vec("CartPole-v1", 3, "sync"), 40)
        statuses = envs.call("status") if mode == "sync" else envs.status()
        assert len({status.pid for status in statuses} - {os.getpid(), None}) == 3


def test_keywords_override_options_or_are_passed_to_the_env():
    config = {"size": 3, "max_steps": 11}
    agentenv.register(ENV_ID, "GridWorld-v0", backend="firecracker", config=config)
    with gymnasium.make(ENV_ID, backend=get_local_backend(), size=7, render_mode="ansi") as env:
        assert isinstance(env, agentenv.AgentENV) and env.status().backend == get_local_backend()
        assert (env.get_attr("size"), env.get_attr("max_steps")) == (7, 11)
        env.reset()
        assert len(env.render().splitlines()) == 7
    with gymnasium.make_vec(
        ENV_ID, 2, backend=get_local_backend(), max_episode_steps=1, size=50
    ) as envs:
        envs.reset(seed=0)
        assert envs.step([0, 0])[3].all()


def test_registered_id_ignores_the_scenario_seed(monkeypatch, tmp_path):
    monkeypatch.chdir(PROJECT_ROOT)
    agentenv.register(ENV_ID, "scenarios/gridworld.toml", id="large", backend=get_local_backend())
    monkeypatch.chdir(tmp_path)
    with closing(gymnasium.make_vec(ENV_ID, 2, "sync")) as envs:
        envs.reset()
        assert envs.call("call", "size") == (10, 10)
        assert len({status.seed for status in envs.call("status")}) == 2


@pytest.mark.parametrize(
    ("env_id", "env", "options", "cause"),
    [
        ("CartPole-v1", make_pendulum, {}, "choose a new one"),
        ("GridWorld-v0", "scenarios/gridworld.toml", {}, "choose a new one"),
        (ENV_ID, ENV_ID, {}, "choose a new one"),
        (ENV_ID, "CartPole-v1", {"seed": 0}, "same episodes"),
    ],
)
def test_register_rejects_existing_id_and_fixed_seed(env_id, env, options, cause):
    with pytest.raises(agentenv.UsageError, match=cause):
        agentenv.register(env_id, env, **options)


def test_registered_options_do_not_leak_into_other_guests():
    class RegistryEnv(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(1)

        def format_registry(self):
            return repr(gymnasium.registry)

    agentenv.register("WithSecret-v0", "CartPole-v1", env_vars={"KEY": "s3cret"})
    try:
        with agentenv.make(RegistryEnv, backend=get_local_backend()) as env:
            guest_registry = env.call("format_registry")
    finally:
        del gymnasium.registry["WithSecret-v0"]
    assert "CartPole-v1" in guest_registry
    assert "s3cret" not in guest_registry
