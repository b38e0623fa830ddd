"""Tests that a bug in every episode raises, and that isolated faults do not."""

import pytest

from agentenv import EnvError
from agentenv.vector import fault_streaks
from support.envs import ControlledEnv, EnvAction
from support.helpers import kill_process, make_vec

AUTORESET_MODES = ["next-step", "same-step", "disabled"]


def run_episode(envs, step_count, last_action):
    """Run `step_count` steps and `last_action`, start the next episode, and return the info."""
    for _ in range(step_count):
        envs.step([EnvAction.NOOP])
    if last_action is None:
        kill_process(envs.status()[0].pid)
    info = envs.step([last_action or EnvAction.NOOP])[-1]
    if envs.autoreset_mode.value == "NextStep":
        envs.step([EnvAction.NOOP])
    elif envs.autoreset_mode.value == "Disabled":
        envs.reset()
    return info


@pytest.mark.parametrize("autoreset_mode", AUTORESET_MODES)
def test_only_consecutive_episodes_with_a_bug_raise(autoreset_mode):
    options = {"autoreset_mode": autoreset_mode, "max_restarts": 3, "journal_mb": 0}
    with make_vec(ControlledEnv, 1, **options) as envs:
        envs.reset(seed=0)
        for _ in range(3):
            assert "fault" in run_episode(envs, 2, EnvAction.RAISE)
            assert "fault" in run_episode(envs, 3, EnvAction.RAISE)
            assert "fault" not in run_episode(envs, 0, EnvAction.TERMINATE)
        for _ in range(3):  # The trainer ends the clean episodes itself.
            run_episode(envs, 2, EnvAction.RAISE)
            envs.step([EnvAction.NOOP])
            envs.reset()
        run_episode(envs, 5, EnvAction.RAISE)
        for _ in range(3):  # External faults neither count nor end the streak.
            assert "SIGKILL" in run_episode(envs, 1, None)["fault"][0]
        run_episode(envs, 9, EnvAction.SEGFAULT)
        with pytest.raises(EnvError, match=r"(?s)3 episodes in a row.*in _perform_action"):
            run_episode(envs, 7, EnvAction.RAISE)
        envs.reset()
        assert "fault" in run_episode(envs, 2, EnvAction.RAISE)


def test_distant_faults_raise_only_if_they_recur_at_the_same_step(monkeypatch):
    monkeypatch.setattr(fault_streaks, "_ISOLATED_FAULT_STEPS", 20)
    with make_vec(ControlledEnv, 1, max_restarts=3) as envs:
        envs.reset(seed=0)
        for step_count in range(20, 30):
            assert "fault" in run_episode(envs, step_count, EnvAction.RAISE)
        run_episode(envs, 29, EnvAction.RAISE)
        with pytest.raises(EnvError, match="3 episodes in a row"):
            run_episode(envs, 29, EnvAction.RAISE)


def test_hang_in_every_episode_raises():
    with make_vec(ControlledEnv, 1, max_restarts=2, step_timeout=0.3, journal_mb=0) as envs:
        envs.reset(seed=0)
        with pytest.raises(EnvError, match=r"2 (episodes|faults) in a row.*did not answer"):
            for _ in range(2):
                run_episode(envs, 2, EnvAction.HANG)
