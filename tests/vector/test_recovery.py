"""Recovery either restores an env's exact state or reports a fault."""

import contextlib
import os
import pickle
import signal
import time
import typing
from functools import partial
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.utils import EzPickle
from gymnasium.vector import SyncVectorEnv

from agentenv.recovery import log
from agentenv.scenario.model import ChaosFaultName
from agentenv_guest.gym import env_serialization, factories, state_hooks, state_pickler
from agentenv_guest.gym.process_state import ProcessState
from support.envs import (
    ControlledEnv,
    EnvAction,
    NativeStateEnv,
    ScriptedInfoEnv,
    ThreadedEnv,
    WallClockEnv,
    try_call,
)
from support.helpers import (
    assert_same,
    assert_same_rollout,
    get_log_segments,
    kill_process,
    make_vec,
    require_env_package,
)


def assert_same_rollout_with_kills(envs, reference, step_count, kill_interval, fixed_actions=None):
    """Compare `envs` with `reference`, and kill one guest every `kill_interval` steps.

    Actions are sampled unless `fixed_actions` is given. Infos are not compared.
    """
    assert_same(envs.reset(seed=0)[0], reference.reset(seed=0)[0])
    reference.action_space.seed(0)
    for step in range(1, step_count + 1):
        if step % kill_interval == 0:
            kill_process(envs.status()[step // kill_interval % envs.num_envs].pid)
        actions = reference.action_space.sample() if fixed_actions is None else fixed_actions
        assert_same(envs.step(actions)[:4], reference.step(actions)[:4], f"step {step}")


def dump_env(env):
    return env_serialization.dump_envs([env], ProcessState())


def get_emulator_ram(env):
    return env.unwrapped.ale.getRAM() if hasattr(env.unwrapped, "ale") else None


def step_until_memory_checkpoint(envs):
    """Step until the recovery log has a memory checkpoint, and return the number of steps."""
    step_count = 0
    while not any(segment.checkpoint.memory_checkpoint for segment in get_log_segments(envs)):
        envs.step([EnvAction.SLEEP])
        step_count += 1
    return step_count


@pytest.mark.parametrize(
    ("env_id", "step_count", "options"),
    [
        ("CartPole-v1", 6000, {}),
        ("CartPole-v1", 3000, {"envs_per_sandbox": 2, "autoreset_mode": "SameStep"}),
        ("minigrid:MiniGrid-DoorKey-5x5-v0", 900, {}),
        ("ale_py:ALE/Pong-v5", 600, {}),
        ("Ant-v5", 900, {}),
    ],
)
def test_real_envs_recover_from_serialized_checkpoint(env_id, step_count, options):
    require_env_package(env_id)
    autoreset_mode = options.get("autoreset_mode", "NextStep")
    reference = SyncVectorEnv([partial(gymnasium.make, env_id)] * 2, autoreset_mode=autoreset_mode)
    with make_vec(env_id, 2, **options) as envs:
        assert_same_rollout_with_kills(envs, reference, step_count, kill_interval=step_count // 5)
        checkpoint = get_log_segments(envs)[-1].checkpoint
        assert checkpoint.state and checkpoint.is_complete
        assert checkpoint.memory_checkpoint is None


@pytest.mark.parametrize("env_id", ["ale_py:ALE/Breakout-v5", "Humanoid-v5"])
def test_builtin_state_hook_preserves_wrapper_and_simulator_state_at_every_step(env_id):
    require_env_package(env_id)
    wrapper_class = gymnasium.wrappers.FrameStackObservation
    pickled_factory = cloudpickle.dumps((lambda: wrapper_class(gymnasium.make(env_id), 2), {}))
    env, restored_envs = factories.create_env(pickled_factory), []
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(16):
        with contextlib.suppress(state_hooks.CheckpointDeferred):
            state = dump_env(env)
            restored_envs += env_serialization.load_envs(state.data, [pickled_factory])
        action = env.action_space.sample()
        expected = env.step(action)
        for restored_env in restored_envs:
            assert_same(restored_env.step(action), expected)
            assert_same(get_emulator_ram(restored_env), get_emulator_ram(env))
    assert state.is_complete and not state.has_user_code and len(restored_envs) >= 8


def test_dump_env_rejects_ezpickle_env_without_state_hook():
    class EzPickleEnv(ControlledEnv, EzPickle):
        def __init__(self):
            ControlledEnv.__init__(self)
            EzPickle.__init__(self)

    with pytest.raises(pickle.PicklingError, match="no get_state"):
        dump_env(gymnasium.wrappers.TimeLimit(EzPickleEnv(), 5))


def test_dump_env_rejects_state_over_size_limit():
    env = ControlledEnv()
    env.large_array = np.zeros(state_pickler.MAX_ENV_BYTES, np.uint8)
    with pytest.raises(pickle.PicklingError, match="over 16 MiB"):
        dump_env(env)


def test_custom_state_hook_recovers_env_that_cannot_be_pickled_or_forked():
    class ThreadedEnvWithStateHook(ThreadedEnv):
        def get_state(self):
            return self._observation, self.np_random

        def set_state(self, state):
            self._observation, self.np_random = state

    reference = SyncVectorEnv([lambda: ControlledEnv(sleep_seconds=0)])
    with make_vec(lambda: ThreadedEnvWithStateHook(sleep_seconds=0.06), 1) as envs:
        assert_same_rollout_with_kills(
            envs, reference, step_count=30, kill_interval=10, fixed_actions=[EnvAction.SLEEP]
        )
        assert get_log_segments(envs)[-1].checkpoint.state


def test_native_state_recovers_from_memory_checkpoint_and_by_replay_without_it():
    with make_vec(lambda: NativeStateEnv(sleep_seconds=0.1), 1) as envs:
        envs.reset(seed=1)
        step_count = step_until_memory_checkpoint(envs)
        for _ in range(9):
            envs.step([EnvAction.NOOP])
            step_count += 1
        reference = SyncVectorEnv([NativeStateEnv])
        reference.reset(seed=1)
        for _ in range(step_count):
            reference.step([EnvAction.NOOP])
        kill_process(envs.status()[0].pid)
        assert_same(envs.step([EnvAction.NOOP]), reference.step([EnvAction.NOOP]))

        memory_checkpoint = get_log_segments(envs)[-1].checkpoint.memory_checkpoint
        kill_process(memory_checkpoint.template.process.pid)
        kill_process(envs.status()[0].pid)
        assert_same(envs.step([EnvAction.NOOP]), reference.step([EnvAction.NOOP]))


def test_picklable_env_recovers_after_guest_checkpoint_and_template_are_killed():
    with make_vec(lambda: ControlledEnv(sleep_seconds=0.1), 1) as envs:
        envs.reset(seed=1)
        step_count = step_until_memory_checkpoint(envs)
        reaper, *other_processes = psutil.Process().children(recursive=True)
        for process in other_processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        observations, *_, info = envs.step([EnvAction.NOOP])
        assert not info and reaper.is_running()
        expected_sample = np.random.default_rng(1).random(step_count + 2)[-1]
        assert observations[0].tolist() == [step_count + 1, expected_sample]


def test_journal_alone_recovers_env_until_it_exceeds_journal_mb():
    def assert_recovers_by_replay():
        reference = SyncVectorEnv([ControlledEnv])
        assert_same_rollout_with_kills(
            envs, reference, step_count=20, kill_interval=10, fixed_actions=[EnvAction.NOOP]
        )

    with make_vec(ThreadedEnv, 1, journal_mb=1) as envs:
        assert_recovers_by_replay()
        envs.call("run_function", len, bytes(1 << 20))
        kill_process(envs.status()[0].pid)
        assert "fault" in envs.step([EnvAction.NOOP])[-1]
        assert_recovers_by_replay()


def test_replay_digests_are_verified_per_env_in_shared_guest():
    with make_vec([WallClockEnv, ControlledEnv], envs_per_sandbox=2) as envs:
        envs.reset(seed=0)
        for kill_count in (1, 2):
            envs.step([EnvAction.NOOP] * 2)
            envs.step([EnvAction.NOOP] * 2)
            kill_process(envs.status()[0].pid)
            observations, *_, info = envs.step([EnvAction.NOOP] * 2)
            assert info["_fault"].tolist() == [True, False]
            assert observations[1, 0] == 3 * kill_count


@pytest.mark.parametrize("action", [EnvAction.SEGFAULT, EnvAction.HANG])
def test_fatal_action_faults_only_its_own_env_in_shared_guest(action):
    with make_vec(ControlledEnv, 3, envs_per_sandbox=3, step_timeout=0.4) as envs:
        envs.reset(seed=0)
        observations, *_, info = envs.step([EnvAction.NOOP, action, EnvAction.NOOP])
        assert info["_fault"].tolist() == [False, True, False]
        assert observations[:, 0].tolist() == [1, 0, 1]
        assert envs.status()[1].restarts == 2


def test_env_that_sends_itself_sigkill_faults_after_bounded_retries_with_backoff():
    def kill_own_process(env, action):
        os.kill(os.getpid(), signal.SIGKILL)

    with make_vec(lambda: ScriptedInfoEnv(kill_own_process), 1) as envs:
        envs.reset()
        start_time = time.monotonic()
        assert "SIGKILL" in envs.step([0])[-1]["fault"][0]
        assert envs.status()[0].restarts == 5
        assert time.monotonic() - start_time > 0.3


def test_recovery_of_stopped_guest_replays_set_attr_and_call():
    with make_vec("CartPole-v1", 1, step_timeout=0.3) as envs:
        reference = gymnasium.make_vec("CartPole-v1", 1, "sync")
        for vector_env in (envs, reference):
            vector_env.reset(seed=0)
            vector_env.set_attr("gravity", 1.0)
            vector_env.call("step", 1)
        os.kill(envs.status()[0].pid, signal.SIGSTOP)
        assert_same(envs.step([0]), reference.step([0]))


def test_killed_guest_faults_when_journal_is_disabled():
    with make_vec(ControlledEnv, 1, journal_mb=0) as envs:
        envs.reset(seed=0)
        kill_process(envs.status()[0].pid)
        assert "fault" in envs.step([EnvAction.NOOP])[-1]


def test_recovery_log_keeps_two_newest_checkpoints():
    segments = log.INITIAL_SEGMENTS
    for index in range(100):
        segments = log.append_requests(segments, b"x" * 10, request_count=10)
        checkpoint = log.Checkpoint.from_state(b"%d" % index, is_complete=True)
        segments = log.append_checkpoint(segments, checkpoint)
    assert [plan.source for plan in log.iter_replay_plans(segments)] == [b"99", b"98"]


@pytest.mark.parametrize("fault_name", typing.get_args(ChaosFaultName))
def test_injected_faults_do_not_change_results(fault_name):
    rate, step_count = (0.01, 8000) if "checkpoint" in fault_name else (0.1, 20)
    chaos = {
        "seed": 1,
        "rate": rate / 5 if fault_name == "damage-checkpoint" else rate,
        "faults": [fault_name],
    }
    options = {"step_timeout": 0.3} if fault_name == "freeze" else {"memory_mb": 64}
    with make_vec("CartPole-v1", 2, chaos=chaos, **options) as envs:
        assert_same_rollout(envs, gymnasium.make_vec("CartPole-v1", 2, "sync"), step_count)
        statuses = envs.status()
    injected_count = sum(status.injected for status in statuses)
    restart_count = sum(status.restarts for status in statuses)
    assert injected_count > 0
    assert restart_count == (0 if fault_name in ("slow", "full-disk") else injected_count)


def test_full_disk_fault_fails_writes_at_same_steps_for_same_seed(tmp_path):
    scenario_path = tmp_path / "chaos.toml"
    scenario_path.write_text(
        '[chaos]\nseed = 3\nrate = 0.2\nfaults = ["full-disk"]\n'
        '[[environments]]\nenv = "support.envs:ScriptedInfoEnv"'
    )

    def write_file(env, action):
        return {"write_result": try_call(Path("output.txt").write_text, "x")}

    def collect_write_results():
        with make_vec(scenario_path, config={"script": write_file}) as envs:
            envs.reset()
            return [envs.step([0])[-1]["write_result"][0] for _ in range(20)]

    write_results = collect_write_results()
    assert set(write_results) == {1, "OSError"}
    assert collect_write_results() == write_results
