"""Tests of `evaluate`, and of the round scheduler that it shares with `agentenv run`."""

import asyncio
import base64
import io
import json
import os
import random
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import agentenv
from agentenv.evaluation import request
from agentenv.evaluation.summary import compute_wilson_interval
from support.envs import ControlledEnv, EnvAction, SpaceSamplingEnv
from support.helpers import assert_no_leaks, get_local_backend, make_vec
from support.tasks import format_reward_script, require_debian_image, write_task


def evaluate(env, policy=None, episodes=None, **options):
    return agentenv.evaluate(env, policy, episodes, **{"backend": get_local_backend()} | options)


def get_only_environment(result):
    (environment,) = result["environments"]
    return environment


def evaluate_environment(*arguments, **options):
    """Evaluate one environment, and return its statistics."""
    return get_only_environment(evaluate(*arguments, **options))


def read_trajectories(result):
    lines = Path(result["trajectories"]).read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def create_policy_factory(get_actions):
    """Return a factory of scripted policies. `get_actions(seed)` lists one attempt's actions."""

    def create_policy(seed):
        actions = iter(get_actions(seed))
        return lambda observation: next(actions)

    return create_policy


def choose_noop(observation):
    return EnvAction.NOOP


def choose_terminate(observation):
    return EnvAction.TERMINATE


def compute_push_left_return(seed):
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=seed)
    total_reward = 1
    while not env.step(0)[2]:
        total_reward += 1
    return total_reward


def test_statistics_match_a_sequential_gymnasium_loop():
    returns = [*map(compute_push_left_return, range(7, 37))]
    with assert_no_leaks():
        result = evaluate_environment("CartPole-v1", lambda _: 0, 30, seed=7, success_return=10)
    success_count = sum(total_reward >= 10 for total_reward in returns)
    assert result["by_episode"]["return"] == result["by_episode"]["steps"] == returns
    assert result["return"]["std"] == pytest.approx(np.std(returns, ddof=1))
    assert 0 < success_count < 30 and result["success_rate"] == success_count / 30
    assert result["failure_modes"] == {"terminated": 30 - success_count}


@pytest.mark.parametrize(
    ("success_count", "trial_count", "expected"),  # from the closed form, with z = 1.96
    [(81, 263, [0.2553, 0.3662]), (0, 20, [0, 0.1611]), (20, 20, [0.8389, 1])],
)
def test_wilson_interval_matches_the_closed_form(success_count, trial_count, expected):
    assert compute_wilson_interval(success_count, trial_count) == pytest.approx(expected, abs=1e-4)


def test_result_is_independent_of_parallelism_and_exact_recoveries(tmp_path):
    class GlobalGeneratorEnv(ControlledEnv):
        def __init__(self):
            super().__init__()
            self.bonus = random.random()

        def step(self, action):
            observation, *_ = super().step(EnvAction.NOOP)
            return observation, self.bonus + action, np.random.random() < 0.2, False, {}

    run_evaluation = partial(evaluate, GlobalGeneratorEnv, None, 24, record=True, run_dir=tmp_path)
    sequential = run_evaluation(num_envs=1)
    parallel = run_evaluation(num_envs=5, envs_per_sandbox=3, chaos={"rate": 0.02})
    assert get_only_environment(sequential) == get_only_environment(parallel)
    assert read_trajectories(sequential) == read_trajectories(parallel)
    assert len(set(get_only_environment(sequential)["by_episode"]["return"])) > 12


def test_fresh_env_restores_the_initial_state_for_each_episode():
    class StepCountRewardEnv(ControlledEnv):
        total_step_count = 0

        def step(self, action):
            self.total_step_count += 1
            return super().step(action)[0], self.total_step_count, True, False, {}

    result = evaluate_environment(StepCountRewardEnv, lambda _: 0, 5, num_envs=2, fresh_env=True)
    assert result["by_episode"]["return"] == [1] * 5


def test_episode_that_faults_on_every_attempt_is_excluded_from_rates():
    def get_actions(seed):
        return [EnvAction.NOOP] * seed + [EnvAction.RAISE if seed == 2 else EnvAction.TERMINATE]

    options = {"policy_factory": create_policy_factory(get_actions), "success_return": 2}
    result = evaluate_environment(ControlledEnv, None, 4, **options)
    assert result["by_episode"]["return"] == [1, 2, None, 4]
    assert (result["episodes"], result["incomplete"], result["success_rate"]) == (3, 1, 2 / 3)
    assert result["failure_modes"] == {"terminated": 1}
    assert [*result["fault_causes"].values()] == [3]


def test_env_error_is_raised_if_the_first_episodes_all_fault():
    with pytest.raises(agentenv.EnvError, match=r"none of the first 20 .* cannot be pickled"):
        evaluate(partial(ControlledEnv, reset_action=EnvAction.RAISE), None, 10**6)


def test_episode_is_truncated_at_max_steps():
    result = evaluate_environment(ControlledEnv, choose_noop, 2, max_steps=9, success_return=10)
    assert result["by_episode"]["steps"] == [9, 9] and result["failure_modes"] == {"max_steps": 2}


def test_async_policy_calls_run_concurrently():
    barrier = asyncio.Barrier(3)

    async def choose_action(observation):
        await asyncio.wait_for(barrier.wait(), 60)
        return EnvAction.TERMINATE

    assert evaluate_environment(ControlledEnv, choose_action, 6, num_envs=3)["episodes"] == 6


def test_interrupt_excludes_episodes_after_the_first_unfinished_one(tmp_path):
    def get_actions(seed):
        if seed == 30:  # only reached if the hung episode does not block the other env
            raise KeyboardInterrupt
        return [EnvAction.HANG] if seed == 3 else [EnvAction.TERMINATE]

    options = {"policy_factory": create_policy_factory(get_actions), "record": True}
    result = evaluate(ControlledEnv, None, 50, num_envs=2, run_dir=tmp_path, **options)
    environment = get_only_environment(result)
    assert result["interrupted"] and (environment["episodes"], environment["faults"]) == (3, 0)
    assert [episode["episode"] for episode in read_trajectories(result)] == [0, 1, 2]
    assert json.loads((tmp_path / "evaluation.json").read_text()) == result


def test_trajectories_are_strict_json_with_images_as_png(tmp_path):
    image_space = spaces.Box(0, 255, (4, 5, 3), np.uint8)
    observation_space = spaces.Dict(image=image_space, position=spaces.Discrete(3))
    create_env = partial(SpaceSamplingEnv, observation_space, spaces.Box(-1, 1, (2,)))
    action = np.array([0.5, np.nan])
    result = evaluate(create_env, lambda _: action, 1, record=True, run_dir=tmp_path)
    (episode,) = read_trajectories(result)
    reset_step, first_step, *_ = episode["steps"]
    image = Image.open(io.BytesIO(base64.b64decode(reset_step["observation"]["image"]["png"])))
    assert np.array_equal(image, create_env().reset(seed=0)[0]["image"])
    assert (reset_step["action"], first_step["action"]) == (None, [0.5, None])
    assert episode["return"] == pytest.approx(sum(step["reward"] for step in episode["steps"]))


def test_trajectory_size_limit_does_not_affect_the_return(tmp_path, monkeypatch):
    monkeypatch.setattr("agentenv.evaluation.trajectories._MAX_EPISODE_BYTES", 1000)
    result = evaluate(ControlledEnv, choose_noop, 1, max_steps=99, record=True, run_dir=tmp_path)
    (episode,) = read_trajectories(result)
    assert 1000 < len(json.dumps(episode["steps"])) < 1200
    assert (len(episode["steps"]) + episode["steps_left_out"], episode["return"]) == (100, 99)


def test_evaluation_returns_its_result_after_write_errors(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: Path("/dev/full").open("r+b"))  # noqa: SIM115
    (tmp_path / "evaluation.json").mkdir()
    result = evaluate(ControlledEnv, choose_terminate, 3, num_envs=1, record=True, run_dir=tmp_path)
    assert get_only_environment(result)["episodes"] == 3 and read_trajectories(result) == []
    assert caplog.text.count("recording has stopped") == 1 and "cannot write" in caplog.text


def test_is_success_key_is_accepted_as_a_verdict():
    class IsSuccessEnv(ControlledEnv):
        def step(self, action):
            return *super().step(action)[:4], {"is_success": np.float32(1)}

    assert evaluate_environment(IsSuccessEnv, choose_terminate, 1)["success_rate"] == 1


def test_statistics_are_per_task_and_a_broken_task_keeps_its_seeds(tmp_path, caplog):
    grader_scripts = {
        "broken": "true",
        "easy": format_reward_script("true"),
        "hard": format_reward_script("false"),
    }
    for name, script in grader_scripts.items():
        write_task(tmp_path / name, script)
    options = {"image": require_debian_image(), "max_restarts": 2, "attempts": 2}
    result = evaluate_environment(tmp_path, lambda _: "submit", 9, num_envs=2, **options)
    assert result["by_episode"]["task"] == [*grader_scripts] * 3
    outcomes = {
        name: (statistics["success_rate"], statistics["incomplete"])
        for name, statistics in result["tasks"].items()
    }
    assert outcomes == {"broken": (None, 3), "easy": (1, 0), "hard": (0, 0)}
    assert result["tasks"]["hard"]["failure_modes"] == {"the grader gave less than 1": 3}
    assert [*result["fault_causes"].values()] == [6] and "set aside" not in caplog.text

    # By default, a task directory gets one episode for each task.
    requests = request.plan_environments(tmp_path, None, {"image": require_debian_image()})
    assert [environment_request.group.options.episodes for environment_request in requests] == [3]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"episodes": 0}, "episodes: expected greater"),
        ({"policy": 3}, "policy: expected callable"),
        ({"record": True}, "needs a run directory"),
        ({"policy": os.getcwd, "policy_factory": os.getcwd}, "not both"),
        ({"policy": lambda _: 7}, "returned 7, which is not in Discrete"),
    ],
)
def test_invalid_argument_raises_a_descriptive_error(options, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        evaluate("CartPole-v1", **options)


def create_20_mib_env():
    return ControlledEnv(sleep_seconds=b"x" * (20 << 20))


def test_memory_budget_reduces_evaluation_envs_and_rejects_a_vector_env():
    with pytest.raises(agentenv.CapacityError, match=r"as measured.* memory_budget_mb is 100"):
        make_vec(create_20_mib_env, 8, memory_budget_mb=100)
    result = evaluate(create_20_mib_env, choose_terminate, 20, num_envs=8, memory_budget_mb=100)
    assert get_only_environment(result)["episodes"] == 20 and 2 <= result["pool"]["env"] <= 4


def test_available_memory_reduces_evaluation_envs(monkeypatch):
    monkeypatch.setattr("agentenv.scheduler.admission.get_available_memory", lambda: 100 << 20)
    result = evaluate(create_20_mib_env, choose_terminate, 20, num_envs=20)
    assert get_only_environment(result)["episodes"] == 20 and 2 <= result["pool"]["env"] <= 5
