"""Tests of `save` and `load_vec`."""

import resource
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import agentenv
from agentenv import SaveError
from agentenv_guest.envs.gridworld import GridWorld
from support.envs import ControlledEnv, EnvAction, ThreadedEnv, WallClockEnv
from support.helpers import (
    PROJECT_ROOT,
    assert_same,
    get_local_backend,
    make_vec,
    require_env_package,
    start_script,
)

# Three GridWorlds of size 4 in two guests, after reset(seed=7) and 100 steps of `get_actions`.
# It contains two serialized states of each guest, each followed by a journal.
VERSION_1_SAVE_PATH = PROJECT_ROOT / "tests/data/version-1.save"


@pytest.fixture
def save_path(tmp_path):
    return tmp_path / "envs.save"


def get_actions(step):
    return np.array([step % 4, step // 3 % 4, step * step % 7 % 4])


def test_version_1_save_loads_and_resumes():
    reference = SyncVectorEnv([partial(GridWorld, size=4)] * 3)
    reference.reset(seed=7)
    for step in range(100):
        expected_observations, *_ = reference.step(get_actions(step))
    with agentenv.load_vec(VERSION_1_SAVE_PATH, backend=get_local_backend()) as envs:
        assert_same((envs.observations(), envs.extra), (expected_observations, {"step": 100}))
        for step in range(100, 200):
            assert_same(envs.step(get_actions(step)), reference.step(get_actions(step)))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "ale_py:ALE/Pong-v5"])
def test_save_resumes_after_trainer_is_killed(env_id, save_path):
    require_env_package(env_id)
    source = f"""
        import agentenv, os, signal
        envs = agentenv.make_vec({env_id!r}, 2, backend={get_local_backend()!r})
        envs.reset(seed=0)
        for step in range(300):
            envs.step([step % 2, 1])
        envs.save({str(save_path)!r})
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with start_script(source):
        reference = SyncVectorEnv([partial(gymnasium.make, env_id)] * 2)
        reference.reset(seed=0)
        expected_results = [reference.step([step % 2, 1]) for step in range(350)]
    with agentenv.load_vec(save_path, backend="process") as envs:
        for step in range(300, 350):
            assert_same(envs.step([step % 2, 1]), expected_results[step])


def test_save_of_fork_preserves_pending_results_and_replay_only_envs(save_path):
    with (
        make_vec([ThreadedEnv, ControlledEnv, ControlledEnv], envs_per_sandbox=2) as parent,
        parent.fork(2) as envs,
    ):
        envs.reset(seed=0)
        envs.send([EnvAction.TERMINATE], [4])
        envs.save(save_path)
        with agentenv.load_vec(save_path) as loaded_envs:
            assert_same(loaded_envs.recv(), envs.recv())
            assert_same(loaded_envs.step([EnvAction.NOOP] * 6), envs.step([EnvAction.NOOP] * 6))


def test_env_whose_replay_diverges_on_load_reports_fault(save_path):
    with make_vec([WallClockEnv, ControlledEnv]) as envs:
        envs.reset(seed=0)
        envs.step([EnvAction.NOOP] * 2)
        envs.save(save_path)
    with agentenv.load_vec(save_path) as envs:
        assert envs.step([EnvAction.NOOP] * 2)[-1]["_fault"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("corrupt_data", "error_pattern"),
    [
        (lambda data: data[:-1], "truncated or corrupt"),
        (lambda data: data[:9], "truncated or corrupt"),
        (lambda data: b"", "truncated or corrupt"),
        (lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:], "truncated or corrupt"),
        (lambda data: data[:14] + b"\3" + data[15:], "format version 3"),
        (lambda data: b"PK\3\4" + data, "not an AgentENV save"),
    ],
    ids=["last-byte-missing", "partial-signature", "empty", "bit-flip", "newer-version", "zip"],
)
def test_load_rejects_corrupt_or_newer_save(corrupt_data, error_pattern, save_path):
    save_path.write_bytes(corrupt_data(VERSION_1_SAVE_PATH.read_bytes()))
    with pytest.raises(SaveError, match=error_pattern):
        agentenv.load_vec(save_path)


def test_failed_write_preserves_previous_save(save_path):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    with make_vec(ControlledEnv, 1) as envs:
        envs.save(save_path)
        previous_contents = save_path.read_bytes()
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, hard_limit))
        try:
            with pytest.raises(SaveError, match="earlier save is intact"):
                envs.save(save_path, extra=bytes(2 << 20))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert [path.read_bytes() for path in save_path.parent.iterdir()] == [previous_contents]


def test_save_contains_state_when_journal_is_disabled(save_path):
    with make_vec("CartPole-v1", 2, journal_mb=0) as envs:
        envs.reset(seed=0)
        envs.step([0, 1])
        envs.save(save_path)
        with agentenv.load_vec(save_path) as loaded_envs:
            assert_same(loaded_envs.step([1, 1]), envs.step([1, 1]))
