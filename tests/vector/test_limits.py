"""Exceeding a limit of the vector env causes an error or a fault that names the limit."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import agentenv
from support.helpers import make_vec


def apply_repeatedly(function, value, repeat_count):
    for _ in range(repeat_count):
        value = function(value)
    return value


def create_env_class(create_observation_space=lambda: spaces.Discrete(2), create_info=dict):
    """Return an env class that calls both functions in the guest, not in the trainer."""

    class ConstantObservationEnv(gymnasium.Env):
        action_space = spaces.Discrete(2)

        def __init__(self):
            self.observation_space = create_observation_space()

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, 0.0, False, False, create_info()

    return ConstantObservationEnv


def create_deeply_nested_space():
    return apply_repeatedly(lambda space: spaces.Dict(a=space), spaces.Discrete(2), 40)


def get_first_step_info(create_info):
    with make_vec(create_env_class(create_info=create_info), 1) as envs:
        envs.reset()
        return envs.step(np.zeros(1, np.int64))[-1]


@pytest.mark.parametrize(
    ("env", "env_count", "envs_per_sandbox", "error_pattern"),
    [
        ("CartPole-v1", 10**9, 1, "1,000,000,000 envs need"),
        ("CartPole-v1", 10**6, 10**6, "at most 65,536 envs"),
        (create_env_class(lambda: spaces.MultiBinary(2**31)), 1, 1, "more than 1073741824 bytes"),
        (create_env_class(lambda: spaces.MultiBinary(2**29)), 3, 3, "a reply holds at most 1,024"),
        (create_env_class(create_deeply_nested_space), 1, 1, "32 levels deep"),
    ],
)
def test_make_vec_rejects_configuration_over_limit(env, env_count, envs_per_sandbox, error_pattern):
    with pytest.raises(agentenv.AgentEnvError, match=error_pattern):
        make_vec(env, env_count, envs_per_sandbox=envs_per_sandbox)


def test_make_vec_rejects_observations_that_exceed_trainer_memory(monkeypatch):
    monkeypatch.setattr("agentenv.scheduler.admission.get_available_memory", lambda: 1 << 30)
    with pytest.raises(agentenv.CapacityError, match="of memory in the trainer"):
        make_vec(create_env_class(lambda: spaces.MultiBinary(2**29)), 2)


@pytest.mark.parametrize(
    ("create_info", "expected_limit"),
    [(lambda: {"a": "x" * (65 << 20)}, "67108864"), (lambda: {"a": [1] * 2**21}, "1048576")],
)
def test_oversized_info_causes_fault_that_names_limit(create_info, expected_limit):
    assert expected_limit in get_first_step_info(create_info)["fault"][0]


def test_deeply_nested_info_is_not_truncated():
    def get_child(parent):
        return parent["a"]

    depth, batched_depth = 400, 33  # Levels beyond `batched_depth` are one object per env.
    info = get_first_step_info(lambda: apply_repeatedly(lambda child: {"a": child}, "end", depth))
    (unbatched_info,) = apply_repeatedly(get_child, info, batched_depth)
    assert apply_repeatedly(get_child, unbatched_info, depth - batched_depth) == "end"


def test_save_rejects_extra_over_load_limit_and_writes_no_file(tmp_path):
    with make_vec("CartPole-v1", 1) as envs, pytest.raises(agentenv.UsageError, match="1048576"):
        envs.save(tmp_path / "envs.save", extra=[1] * 2**21)
    assert not list(tmp_path.iterdir())
