"""How env failures are attributed, and how they are reported to the trainer."""

import signal
import time

import numpy as np
import pytest

import agentenv
from agentenv import EnvError
from support.envs import ControlledEnv, EnvAction
from support.helpers import assert_same, get_local_backend, kill_process, make_vec, start_script

NOOP_ACTIONS = [EnvAction.NOOP] * 2


@pytest.mark.parametrize("action", [EnvAction.EXIT, EnvAction.RAISE])
def test_fault_in_same_step_mode_resets_env_in_same_step(action):
    with make_vec(ControlledEnv, 2, autoreset_mode="same-step") as envs:
        envs.reset(seed=0)
        last_observation = envs.step(NOOP_ACTIONS)[0][0]
        observations, rewards, terminated, truncated, info = envs.step([action, EnvAction.NOOP])
        assert observations[:, 0].tolist() == [0, 2] and rewards.tolist() == [0, 1]
        assert truncated.tolist() == [True, False] and not terminated.any()
        assert_same(info["final_obs"][0], last_observation)
        assert info["fault"][0] == info["final_info"]["fault"][0] != ""
        assert envs.step(NOOP_ACTIONS)[0][:, 0].tolist() == [1, 3]


def test_fault_with_autoreset_disabled_requires_explicit_reset():
    with make_vec(ControlledEnv, 2, autoreset_mode="disabled") as envs:
        initial_observations, _ = envs.reset(seed=0)
        observations, _, _, truncated, _ = envs.step([EnvAction.EXIT, EnvAction.NOOP])
        assert_same(observations[0], initial_observations[0])
        with pytest.raises(agentenv.UsageError, match="env 0"):
            envs.step(NOOP_ACTIONS)
        envs.reset(options={"reset_mask": truncated})
        assert envs.step(NOOP_ACTIONS)[0][:, 0].tolist() == [1, 2]


def test_episodes_after_faults_have_distinct_reproducible_seeds():
    def collect_first_random_samples():
        """Return the first random number of each of three episodes that faults separate."""
        with make_vec(ControlledEnv, 1) as envs:
            samples = [envs.reset(seed=3)[0][0, 1]]
            for _ in range(2):
                envs.step([EnvAction.EXIT])
                samples.append(envs.step([EnvAction.NOOP])[0][0, 1])
        return samples

    samples = collect_first_random_samples()
    assert len(set(samples)) == 3
    assert collect_first_random_samples() == samples


def test_exception_faults_one_env_in_shared_guest_and_logs_traceback(caplog):
    with make_vec(ControlledEnv, 2, envs_per_sandbox=2) as envs:
        envs.reset(seed=0)
        info = envs.step([EnvAction.NOOP, EnvAction.RAISE])[-1]
        assert info["_fault"].tolist() == [False, True]
        assert "UnpicklableError: this cannot be pickled" in info["fault"][1]
        assert "in _perform_action" in caplog.text
        assert envs.step(NOOP_ACTIONS)[0][:, 0].tolist() == [2, 0]


def test_crash_does_not_affect_other_guests():
    with make_vec(ControlledEnv, 4, envs_per_sandbox=2) as envs:
        envs.reset(seed=0)
        fault_mask = envs.step([EnvAction.EXIT, *[EnvAction.NOOP] * 3])[-1]["_fault"]
        assert fault_mask[0] and not fault_mask[2:].any()
        assert envs.step([EnvAction.NOOP] * 4)[0][[0, 2, 3], 0].tolist() == [0, 2, 2]


def test_step_timeout_applies_per_env_in_shared_guest():
    with make_vec(ControlledEnv, 6, envs_per_sandbox=6, step_timeout=0.8) as envs:
        envs.reset(seed=0)
        assert "fault" not in envs.step([EnvAction.SLEEP] * 6)[-1]


def test_reply_after_timeout_is_not_returned_for_later_step():
    with make_vec(lambda: ControlledEnv(sleep_seconds=1.5), 1, step_timeout=0.3) as envs:
        envs.reset(seed=0)
        assert "did not answer within 0.3 s" in envs.step([EnvAction.SLEEP])[-1]["fault"][0]
        assert [envs.step([EnvAction.NOOP])[0][0, 0] for _ in range(3)] == [0, 1, 2]


def test_hung_env_does_not_block_others_and_each_send_has_one_result():
    with make_vec(ControlledEnv, 2, step_timeout=1) as envs:
        envs.reset(seed=0)
        envs.send([EnvAction.HANG, EnvAction.NOOP])
        healthy_step_count = 0
        while (info := envs.recv(1)[-1])["env_id"][0] == 1:
            healthy_step_count += 1
            envs.send([EnvAction.NOOP], [1])
            time.sleep(0.01)
        assert healthy_step_count > 10
        assert "did not answer" in info["fault"][0]
        assert envs.recv()[-1]["env_id"].tolist() == [1]


def test_consecutive_faults_raise_at_max_restarts_and_reset_recovers():
    with make_vec(ControlledEnv, 1, max_restarts=2, autoreset_mode="same-step") as envs:
        envs.reset(seed=0)
        for action in (EnvAction.EXIT, EnvAction.TERMINATE, EnvAction.EXIT):
            envs.step([action])
        with pytest.raises(EnvError, match=r"2 faults in a row.*status 3"):
            envs.step([EnvAction.EXIT])
        envs.reset()
        assert envs.step([EnvAction.NOOP])[1][0] == 1


def test_crashing_reset_raises_after_max_restarts_attempts():
    with make_vec(ControlledEnv, 1, max_restarts=3) as envs:
        envs.reset(seed=0)
        with pytest.raises(EnvError, match=r"failed to reset 3 times.*status 3"):
            envs.reset(options={"action": EnvAction.EXIT})
        assert envs.reset(seed=0)[1] == {}


def test_guest_killed_before_reset_recovers_without_fault():
    with make_vec(ControlledEnv, 1) as envs:
        expected = envs.reset(seed=0)
        envs.set_attr("sleep_seconds", 9)
        kill_process(envs.status()[0].pid)
        assert_same(envs.reset(seed=0), expected)
        assert envs.get_attr("sleep_seconds") == (9,)


@pytest.mark.parametrize(
    ("factory", "error_pattern"),
    [
        (lambda: 1 / 0, r"(?s)ZeroDivisionError.*in <lambda>"),
        (lambda: ControlledEnv()._perform_action(EnvAction.SEGFAULT), "SIGSEGV"),
        (lambda: ControlledEnv()._perform_action(EnvAction.HANG), "did not answer within 3 s"),
        (dict, "must return a gymnasium.Env"),
    ],
)
def test_construction_failure_raises_from_make_vec(factory, error_pattern):
    with pytest.raises(EnvError, match=error_pattern):
        make_vec(factory, 2, start_timeout=3)


def test_first_reset_failure_raises_with_guest_traceback():
    envs = make_vec(lambda: ControlledEnv(reset_action=EnvAction.RAISE), 2)
    with envs, pytest.raises(EnvError, match=r"(?s)first reset.*in _perform_action"):
        envs.reset()


def test_wrong_observation_shape_error_reports_actual_and_expected_shapes():
    class WrongShapeEnv(ControlledEnv):
        def reset(self, **arguments):
            return np.zeros(3), {}

    with (
        make_vec(WrongShapeEnv, 1) as envs,
        pytest.raises(EnvError, match=r"shape \(3,\).*shape \(2,\)"),
    ):
        envs.reset()


def test_step_timeout_excludes_time_while_trainer_is_suspended():
    source = f"""
        import agentenv
        from support.envs import ControlledEnv, EnvAction
        with agentenv.make(ControlledEnv, backend={get_local_backend()!r}, step_timeout=0.6) as env:
            env.reset()
            print(env.status().pid)
            print(env.step(EnvAction.SLEEP)[-1])
    """
    with start_script(source) as trainer:
        trainer.stdout.readline()
        trainer.send_signal(signal.SIGSTOP)
        time.sleep(1.5)
        trainer.send_signal(signal.SIGCONT)
        assert (trainer.stdout.read(), trainer.wait()) == ("{}\n", 0)


class FailingResetEnv(ControlledEnv):
    """Raises in the reset with the given number, which a new instance starts to count again."""

    def __init__(self, failing_reset_number):
        super().__init__()
        self.remaining_reset_count = failing_reset_number

    def reset(self, **arguments):
        self.remaining_reset_count -= 1
        assert self.remaining_reset_count
        return super().reset(**arguments)


def play_episodes(envs, episode_count):
    """Return the number of results that report a replaced instance."""
    infos = [envs.reset(seed=0)[1]]
    for _ in range(episode_count):
        infos += [envs.step([action])[-1] for action in (EnvAction.NOOP, EnvAction.TERMINATE)]
        if envs.metadata["autoreset_mode"].value == "Disabled":
            infos.append(envs.reset()[1])
    assert not any("fault" in info for info in infos)
    return sum("reset_fault" in info for info in infos)


@pytest.mark.parametrize("autoreset_mode", ["NextStep", "SameStep", "Disabled"])
def test_exception_in_a_later_reset_is_reported_and_stops_the_run_if_it_always_recurs(
    autoreset_mode,
):
    options = {"autoreset_mode": autoreset_mode, "max_restarts": 3}
    with make_vec(lambda: FailingResetEnv(3), 1, **options) as envs:
        assert play_episodes(envs, 12) == envs.status()[0].restarts >= 5
    with (
        make_vec(lambda: FailingResetEnv(2), 1, **options) as envs,
        pytest.raises(EnvError, match="3 resets in a row"),
    ):
        play_episodes(envs, 12)


def test_reset_reports_an_instance_that_was_lost_while_idle():
    with make_vec(ControlledEnv, 2, journal_mb=0) as envs:
        envs.reset(seed=0)
        kill_process(envs.status()[1].pid)
        assert envs.reset()[1]["_reset_fault"].tolist() == [False, True]
        assert not envs.reset()[1]
