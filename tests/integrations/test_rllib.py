"""RLlib's PPO with two env runners of four envs, on a scenario that has a seed."""

import json

import numpy as np
import pytest

import agentenv
from support.helpers import get_local_backend
from support.ray_namespace import run_offline

pytest.importorskip("ray.rllib")
pytestmark = [pytest.mark.ray, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def trials():
    """Ray is slow to start, so all tests share one run."""
    return json.loads(
        run_offline("-m", "support.rllib_training", get_local_backend()).splitlines()[-1]
    )


@pytest.fixture(params=[False, True], ids=["register_env", "vector_entry_point"])
def as_vector(request):
    return request.param


def collect_env_values(runners, name):
    return [value for runner in runners for value in runner[name]]


def test_ppo_learns_despite_declared_faults(trials, as_vector):
    first, *_, last = trials[as_vector]["lengths"]
    assert last < first / 2 and any(collect_env_values(trials[as_vector]["seeded"], "restarts"))


def test_learner_gets_no_fault_transition_and_bootstraps_the_earlier_steps(trials, as_vector):
    trial = trials[as_vector]
    rows = trial["learner_rows"]
    observations = [row["observation"] for row in rows]
    assert trial["fault_count"] > 5 and {row["reward"] for row in rows} == {1}
    assert [1, 1] not in observations and [2, 1] in observations
    assert [1, 0] in observations  # The step that has the env's own "fault" key.
    assert len(rows) == trial["step_count"] - trial["fault_count"]
    targets, expected_targets, advantages, expected_advantages = (
        np.array([row[key] for row in rows])
        for key in ("target", "expected_target", "advantage", "expected_advantage")
    )
    np.testing.assert_allclose(targets, expected_targets, atol=1e-4)
    # RLlib standardizes advantages, which is a linear map.
    assert np.corrcoef(advantages, expected_advantages)[0, 1] == pytest.approx(1, abs=1e-6)
    assert trial["mean_return"] == trial["mean_length"]


def test_each_env_has_a_guest_that_has_not_loaded_ray(trials, as_vector):
    runners = trials[as_vector]["repeated"]
    assert [runner["is_vector_env"] for runner in runners] == [as_vector] * 2
    assert len(set(collect_env_values(runners, "pids"))) == 8
    assert not any(runner["has_loaded_ray"] for runner in runners)


@pytest.mark.parametrize("case", ["seeded", "unseeded"])
def test_env_seeds_are_distinct(trials, as_vector, case):
    assert len(set(collect_env_values(trials[as_vector][case], "seeds")) - {None}) == 8


def test_rllib_seed_determines_env_seeds(trials, as_vector):
    seeded, repeated, unseeded = (
        collect_env_values(trials[as_vector][case], "seeds")
        for case in ("seeded", "repeated", "unseeded")
    )
    assert seeded == repeated and not set(seeded) & set(unseeded)


def test_shared_id_supports_sequential_runners(trials):
    runners = trials[True]["sequential"]
    assert len(set(collect_env_values(runners, "seeds"))) == 8 and not runners[0]["is_vector_env"]


def test_single_env_rejects_num_envs_and_suggests_share():
    with pytest.raises(agentenv.UsageError, match=r"rllib\.share"):
        agentenv.AgentENV({"config_file": "scenarios/gridworld.toml", "num_envs": 4})


@pytest.mark.parametrize("env_id", ["Unknown-v0", "CartPole-v1"])
def test_share_rejects_id_not_from_agentenv_register(env_id):
    with pytest.raises(agentenv.UsageError, match=r"agentenv\.register"):
        agentenv.rllib.share(env_id)
