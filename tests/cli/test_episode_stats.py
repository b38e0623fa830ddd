"""Tests that `run`, `eval`, records, reports and metrics classify and count episodes alike."""

import sys
from functools import partial

import numpy as np
import pytest

import agentenv
from agentenv.metrics.alerts import AlertEvaluator
from agentenv.metrics.episode_stats import classify_episode
from agentenv.metrics.guest_names import list_env_names
from agentenv.scenario.model import MonitoringConfig
from support.commands import read_report_rows, run_command, write_scenario
from support.envs import ControlledEnv, EnvAction
from support.helpers import get_local_backend, make_vec
from support.metrics import read_records, scrape_metrics, sum_metric
from support.outcome_envs import AlternatingNanEnv, OwnFaultKeyEnv, SparseSuccessEnv
from support.tasks import format_reward_script, require_debian_image, write_task

VERDICT_KEYS = ["success", "is_success"]


@pytest.fixture(autouse=True)
def restore_import_path(monkeypatch):
    """Undo the commands' addition of the working directory to `sys.path`."""
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.mark.parametrize("verdict_key", VERDICT_KEYS)
@pytest.mark.parametrize("command", ["run", "eval"])
def test_commands_count_a_missing_verdict_as_a_failure(tmp_path, command, verdict_key):
    config = f'config = {{verdict_key = "{verdict_key}"}}'
    scenario = write_scenario(tmp_path, "support.outcome_envs:SparseSuccessEnv", config)
    status, result = run_command(command, scenario, "--episodes", 20)
    assert (status, result["environments"][0]["success_rate"]) == (0, 0.1)


@pytest.mark.parametrize("verdict_key", VERDICT_KEYS)
def test_metrics_count_a_missing_verdict_as_a_failure(caplog, verdict_key):
    options = {"autoreset_mode": "same-step", "monitoring": {"port": 0}, "log_level": "info"}
    with make_vec(partial(SparseSuccessEnv, verdict_key), 1, **options) as envs:
        envs.reset()
        for _ in range(20):
            envs.step([0])
        metrics = scrape_metrics(caplog)
    assert sum_metric(metrics, "agentenv_successes_total") == 2
    assert sum_metric(metrics, "agentenv_judged_episodes_total") == 20


def test_report_counts_a_missing_verdict_as_a_failure(tmp_path):
    with make_vec(SparseSuccessEnv, 1, autoreset_mode="same-step", run_dir=tmp_path) as envs:
        envs.reset()
        for _ in range(20):
            envs.step([0])
    assert read_report_rows(tmp_path, "environments")[0][1:5] == ["20", "10.0%", "18", "0"]
    assert read_report_rows(tmp_path, "reasons") == [["env", "(no reason given)", "18"]]


def test_run_counts_an_episode_whose_env_sets_a_fault_key(tmp_path):
    scenario = write_scenario(tmp_path, "support.outcome_envs:OwnFaultKeyEnv")
    _, result = run_command("run", scenario, "--steps", 5, "--run-dir", tmp_path / "run")
    assert (result["episodes"], result["faults"]) == (5, 0)
    outcomes = [record["outcome"] for record in read_records(tmp_path / "run", "episodes")]
    assert outcomes == ["truncated"] * 5


def test_evaluate_counts_an_episode_whose_env_sets_a_fault_key():
    result = agentenv.evaluate(OwnFaultKeyEnv, episodes=3, num_envs=1, backend=get_local_backend())
    (environment,) = result["environments"]
    assert [environment[key] for key in ("episodes", "faults", "success_rate")] == [3, 0, 0]


def test_run_stops_when_every_episode_ends_in_a_fault(tmp_path):
    scenario = write_scenario(tmp_path, "support.outcome_envs:LateExceptionEnv")
    # The step limit ends the command if the fault limit does not.
    status, result = run_command("run", scenario, "--episodes", 1, "--steps", 100)
    assert status == 1
    assert "KeyError" in result["error"]


def test_reward_alert_does_not_count_a_nan_return_as_zero():
    with make_vec(AlternatingNanEnv, 1, autoreset_mode="same-step", monitoring={}) as envs:
        settings = MonitoringConfig(alerts=[{"metric": "reward", "threshold": 2}])
        evaluator = AlertEvaluator(
            settings, envs._controller.manager.monitor.environment_metrics, []
        )
        evaluator.evaluate_alerts(0, 0.0)
        envs.reset()
        for _ in range(4):
            envs.step([0])
        assert [event.value for event in evaluator.evaluate_alerts(4, 1.0)] == [1]


def test_success_return_is_not_recorded_as_the_envs_verdict(tmp_path):
    options = {"run_dir": tmp_path, "backend": get_local_backend(), "max_steps": 2}
    agentenv.evaluate(ControlledEnv, lambda _: EnvAction.NOOP, 1, success_return=9, **options)
    (record,) = read_records(tmp_path, "episodes")
    assert record.get("success") is None


def create_policy_that_raises_for_seed_1(seed):
    return lambda observation: EnvAction.RAISE if seed == 1 else EnvAction.TERMINATE


def test_eval_fails_and_gives_an_overall_rate_if_an_episode_is_incomplete(tmp_path):
    status, result = run_command(
        *("eval", write_scenario(tmp_path, "support.envs:ControlledEnv"), "--episodes", 4),
        *("--policy-factory", f"{__name__}:create_policy_that_raises_for_seed_1"),
        *("--success-return", 1),
    )
    (environment,) = result["environments"]
    assert (status, environment["incomplete"], environment["success_rate"]) == (1, 1, 1)
    assert environment["overall_success_rate"] == 0.75


def submit_immediately(observation):
    return "submit"


def test_eval_fails_and_lists_a_task_that_cannot_be_read(tmp_path):
    write_task(tmp_path / "tasks/easy", format_reward_script("true"))
    write_task(tmp_path / "tasks/unreadable", format_reward_script("true"), toml="not toml")
    options = f'image = "{require_debian_image()}"\nconfig = {{task = "tasks"}}'
    status, result = run_command(
        *("eval", write_scenario(tmp_path, "Shell-v0", options), "--episodes", 2),
        *("--policy", f"{__name__}:submit_immediately"),
    )
    (environment,) = result["environments"]
    assert (status, environment["success_rate"]) == (1, 1)
    assert [*environment["set_aside"]] == ["unreadable"]
    assert environment["overall_success_rate"] == 0.5


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        ({"success": np.array([True])}, True),
        ({"success": False, "is_success": True}, False),
        ({"success": None, "is_success": np.float32(1)}, True),
        ({"success": "false"}, None),
        ({"success": float("nan")}, None),
        ({"success": np.array([True, False])}, None),
    ],
)
def test_only_a_boolean_or_a_number_is_a_verdict(info, expected):
    assert classify_episode(1.0, 1, info, terminated=True).success is expected


@pytest.mark.parametrize(
    ("guest_name", "env_count", "expected"),
    [
        ("grid-2-3", 1, ["grid-2-3"]),
        ("grid-2-9-to-11", 3, ["grid-2-9", "grid-2-10", "grid-2-11"]),
        ("fork-1-0", 2, ["fork-1-0-0", "fork-1-0-1"]),
    ],
)
def test_env_names_follow_the_guest_name(guest_name, env_count, expected):
    assert list_env_names(guest_name, env_count) == expected
