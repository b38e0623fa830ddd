"""Tests the vector env's behaviour where Gymnasium's vector envs differ or leave it unspecified."""

import os

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import agentenv
from agentenv import EnvError, ScenarioError, UsageError
from support.envs import ControlledEnv, EnvAction, ScriptedInfoEnv
from support.helpers import assert_same, get_local_backend, make_vec, wait_until

pytestmark = pytest.mark.oldest_gymnasium


@pytest.fixture(scope="module")
def shared_envs():
    with make_vec(ControlledEnv, 4, envs_per_sandbox=1) as envs:
        yield envs


@pytest.fixture
def envs(shared_envs):
    shared_envs.reset(seed=0)
    return shared_envs


def test_public_names_are_exported():
    assert all(getattr(agentenv, name) for name in agentenv.__all__)
    assert {"make", "make_vec", "open_vec", "AgentENV"} <= set(agentenv.__all__)


def test_final_obs_is_preserved_when_env_reuses_its_array():
    with make_vec(ControlledEnv, 1, autoreset_mode="same-step") as envs:
        assert envs.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
        envs.reset(seed=0)
        observations, *_, info = envs.step([EnvAction.TERMINATE])
    assert (observations[0, 0], info["final_obs"][0][0]) == (0, 1)


def test_reset_cancels_pending_autoreset(envs):
    envs.step([EnvAction.TERMINATE] * 4)
    envs.reset()
    assert envs.step([EnvAction.NOOP] * 4)[1].tolist() == [1] * 4


def test_results_are_not_overwritten_by_later_steps(envs):
    first_result = envs.step([EnvAction.NOOP] * 4)
    envs.step([EnvAction.TERMINATE] * 4)
    assert first_result[0][:, 0].tolist() == [1] * 4 and not first_result[2].any()


@pytest.mark.parametrize("envs_per_sandbox", [1, 2])
def test_batched_infos_preserve_mixed_types_and_shapes(envs_per_sandbox):
    def build_info(env, action):
        return {
            "mixed": [0, 0.75][action],
            "ragged": np.arange(action + 1),
            "sometimes": [None, 3][action],
            "object": range(2),
        }

    with make_vec(
        lambda: ScriptedInfoEnv(build_info), 2, envs_per_sandbox=envs_per_sandbox
    ) as envs:
        envs.reset()
        info = envs.step(np.array([0, 1]))[-1]
    assert_same(info["mixed"], np.array([0.0, 0.75]))
    assert [array.tolist() for array in info["ragged"]] == [[0], [0, 1]]
    assert info["sometimes"].tolist() == [None, 3]
    assert info["object"].tolist() == [range(2)] * 2


def test_call_get_attr_and_set_attr(envs):
    envs.set_attr("sleep_seconds", [0.1, 0.2, 0.3, 0.4])
    assert envs.get_attr("sleep_seconds") == (0.1, 0.2, 0.3, 0.4)
    envs.set_attr("sleep_seconds", 0.3)
    assert envs.call("run_function", divmod, 7, 2) == ((3, 1),) * 4
    assert envs.np_random_seed == (0, 1, 2, 3)
    with pytest.raises(AttributeError, match="missing"):
        envs.get_attr("missing")
    with pytest.raises(EnvError, match="cannot leave its guest"):
        envs.call("get_wrapper_attr", "step")
    assert "fault" not in envs.step([EnvAction.NOOP] * 4)[-1]


def test_render_returns_one_frame_per_env():
    with make_vec("GridWorld-v0", 2, config={"render_mode": "rgb_array"}) as envs:
        envs.reset(seed=0)
        assert envs.render_mode == "rgb_array"
        assert [frame.shape for frame in envs.render()] == [(80, 80, 3)] * 2


def test_recv_returns_results_in_completion_order(envs):
    envs.send([EnvAction.SLEEP, EnvAction.NOOP, EnvAction.SLEEP, EnvAction.TERMINATE])
    observations, _, terminated, _, info = envs.recv(batch_size=2)
    assert dict(zip(info["env_id"], terminated, strict=True)) == {1: False, 3: True}
    envs.send([EnvAction.NOOP], [1])
    assert sorted(envs.recv(batch_size=4)[-1]["env_id"]) == [0, 1, 2]
    assert observations.shape == (2, 2)


@pytest.mark.parametrize("envs_per_sandbox", [1, 3])
def test_send_and_recv_match_lockstep_results(envs_per_sandbox):
    reference = gymnasium.make_vec("CartPole-v1", 5, "sync")
    expected = [reference.reset(seed=0)[0]] + [reference.step([1] * 5)[0] for _ in range(30)]
    received = {env_id: [] for env_id in range(5)}
    with make_vec("CartPole-v1", 5, envs_per_sandbox=envs_per_sandbox) as envs:
        envs.async_reset(seed=0)
        while any(len(trajectory) < 31 for trajectory in received.values()):
            observations, *_, info = envs.recv(batch_size=2)
            for env_id, observation in zip(info["env_id"], observations, strict=True):
                received[env_id].append(observation)
            active_ids = [env_id for env_id in info["env_id"] if len(received[env_id]) < 31]
            envs.send(np.ones(len(active_ids), np.int64), active_ids)
    assert_same(np.stack(list(received.values()), axis=1), np.array(expected))


def test_invalid_calls_raise_usage_error_with_details(envs):
    with pytest.raises(UsageError, match="none of envs 0 to 3"):
        envs.recv()
    envs.send([EnvAction.NOOP], [2])
    for invalid_call, message_pattern in [
        (lambda: envs.send([EnvAction.NOOP], [2]), "env 2 has a result"),
        (lambda: envs.step([EnvAction.NOOP] * 4), "env 2 has a result"),
        (lambda: envs.send([EnvAction.NOOP] * 2, [1, 1]), "env_ids contains 1 more than once"),
        (lambda: envs.send([EnvAction.NOOP], [4]), "range 0 to 3, got 4"),
        (lambda: envs.send([EnvAction.NOOP] * 3, [0, 1]), "expected 2 actions"),
        (lambda: envs.recv(0), "batch_size"),
        (lambda: envs.reset(seed=[1, 2]), "expected 4 seeds"),
        (lambda: envs.reset(seed=-1), "at least 0"),
    ]:
        with pytest.raises(UsageError, match=message_pattern):
            invalid_call()
    assert envs.recv()[-1]["env_id"].tolist() == [2]


def test_step_requires_reset_and_closed_env_rejects_calls():
    with make_vec(ControlledEnv, 2, autoreset_mode="disabled") as envs:
        with pytest.raises(gymnasium.error.ResetNeeded):
            envs.step([EnvAction.NOOP] * 2)
        envs.reset()
        envs.step([EnvAction.NOOP, EnvAction.TERMINATE])
        with pytest.raises(gymnasium.error.ResetNeeded, match="env 1 has ended"):
            envs.step([EnvAction.NOOP] * 2)
    with pytest.raises(UsageError, match="closed"):
        envs.reset()


def test_status_seed_reproduces_unseeded_first_reset():
    with make_vec("CartPole-v1", 2) as envs:
        first_observations, _ = envs.reset()
        assert_same(
            envs.reset(seed=[status.seed for status in envs.status()])[0], first_observations
        )


def test_factory_list_creates_one_env_per_factory_and_requires_equal_spaces():
    factories = [lambda: ControlledEnv(sleep_seconds=1), lambda: ControlledEnv(sleep_seconds=2)]
    with make_vec(factories) as envs:
        assert envs.get_attr("sleep_seconds") == (1, 2)
    with pytest.raises(EnvError, match="need the same spaces"):
        make_vec([ControlledEnv, lambda: gymnasium.make("CartPole-v1")])


def test_id_registered_in_trainer_is_available_in_guest():
    gymnasium.register("ControlledEnv-v0", lambda: ControlledEnv(sleep_seconds=7))
    try:
        with agentenv.make(
            lambda: gymnasium.make("ControlledEnv-v0"), backend=get_local_backend()
        ) as env:
            assert env.get_attr("sleep_seconds") == 7
    finally:
        del gymnasium.registry["ControlledEnv-v0"]


@pytest.mark.parametrize(
    ("arguments", "options", "message_pattern"),
    [
        (["CartPol-v1"], {}, "Did you mean 'CartPole-v1'"),
        (["CartPole-v1", 0], {}, "num_envs"),
        (["CartPole-v1"], {"step_timout": 1}, "Did you mean 'step_timeout'"),
        (["CartPole-v1"], {"backend": "sandbx"}, "Did you mean 'sandbox'"),
        (["GridWorld-v0"], {"config": {"siz": 3}}, "Did you mean 'size'"),
        ([ControlledEnv()], {}, "expected an env id"),
    ],
)
def test_invalid_make_vec_arguments_raise_scenario_error(arguments, options, message_pattern):
    with pytest.raises(ScenarioError, match=message_pattern):
        agentenv.make_vec(*arguments, **options)


def test_guests_are_pinned_to_cpus_only_above_batch_rate_threshold(monkeypatch):
    cpus = os.sched_getaffinity(0)
    if not 2 <= len(cpus) <= 16:
        pytest.skip("requires 2 to 16 CPUs")

    def step_and_get_affinities():
        envs.step(np.zeros(envs.num_envs, int))
        return {frozenset(os.sched_getaffinity(status.pid)) for status in envs.status()}

    with make_vec(ControlledEnv, 2 * len(cpus)) as envs:
        envs.reset()
        for threshold, cpu_sets in ((0, [[cpu] for cpu in cpus]), (10**9, [cpus])):
            monkeypatch.setattr("agentenv.scheduler.affinity._QUICK_BATCHES_PER_SECOND", threshold)
            expected = set(map(frozenset, cpu_sets))
            wait_until(lambda expected=expected: step_and_get_affinities() == expected)
