"""Tests of `snapshot`, `restore` and `fork`."""

import gc
import os
import signal

import anyio
import gymnasium
import numpy as np
import psutil
import pytest

import agentenv
from agentenv import EnvError, UsageError
from support.envs import ControlledEnv, EnvAction, NativeStateEnv, ThreadedEnv, WallClockEnv
from support.helpers import (
    assert_no_leaks,
    assert_same,
    get_local_backend,
    kill_process,
    make_vec,
    require_backend,
    require_env_package,
    wait_until,
)


def make_env(env, **options):
    return agentenv.make(env, **{"backend": get_local_backend()} | options)


def count_descendants():
    return len(psutil.Process().children(recursive=True))


def count_open_fds():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "ale_py:ALE/Pong-v5", "Hopper-v5"])
def test_forks_of_real_envs_match_reference_after_parent_closes(env_id):
    require_env_package(env_id)
    reference = gymnasium.make(env_id)
    reference.reset(seed=0)
    reference.action_space.seed(0)
    actions = [reference.action_space.sample() for _ in range(8)]
    expected_observations = [reference.step(action)[0] for action in actions]
    get_local_backend()  # The first call starts a guest, so it precedes the leak check.
    with assert_no_leaks():
        with make_env(env_id) as env:
            env.reset(seed=0)
            for action in actions[:4]:
                env.step(action)
            forks = env.fork(3)
        with forks:
            assert_same(forks.observations(), np.stack([expected_observations[3]] * 3))
            kill_process(forks.status()[1].pid)
            for action, expected in zip(actions[4:], expected_observations[4:], strict=True):
                assert_same(forks.step(np.stack([action] * 3))[0], np.stack([expected] * 3))


@pytest.mark.parametrize("env", [ControlledEnv, "ale_py:ALE/Pong-v5"])
def test_seeded_forks_have_distinct_reproducible_trajectories(env):
    actions = [EnvAction.NOOP] * 40 if env is ControlledEnv else [2, 3] * 20

    def collect_trajectories(seed):
        with parent.fork(2, seed=seed) as forks:
            assert_same(forks.observations()[0], forks.observations()[1])
            return np.stack([forks.step([action] * 2)[0] for action in actions], axis=1)

    require_env_package(env if isinstance(env, str) else "")
    with make_env(env) as parent:
        parent.reset(seed=0)
        parent.step(0)
        trajectories = collect_trajectories(seed=5)
        assert (trajectories[0] != trajectories[1]).any()
        assert_same(collect_trajectories(seed=5), trajectories)


@pytest.mark.parametrize("backend", ["sandbox", "process"])
def test_chain_of_forks_preserves_native_state_after_parents_close(backend):
    require_backend(backend)
    envs = make_vec(NativeStateEnv, 1, backend=backend)
    envs.reset(seed=1)
    reference = NativeStateEnv()
    reference.reset(seed=1)
    for _ in range(40):
        with envs as parent:
            envs = parent.fork(1)
        assert_same(envs.step([EnvAction.NOOP])[0][0], reference.step(EnvAction.NOOP)[0])
    with envs:
        assert "exited with status 3" in envs.step([EnvAction.EXIT])[-1]["fault"][0]


def test_snapshot_restores_repeatedly_and_releases_resources_on_close():
    with make_env(NativeStateEnv) as env:
        observation, _ = env.reset(seed=0)
        process_count, fd_count = count_descendants(), count_open_fds()
        with env.snapshot():
            assert count_descendants() == process_count + 1
        wait_until(lambda: (count_descendants(), count_open_fds()) == (process_count, fd_count))

        snapshot = env.snapshot()
        expected = [env.step(EnvAction.NOOP) for _ in range(3)]
        for _ in range(3):
            assert_same(env.restore(snapshot), observation)
            assert_same([env.step(EnvAction.NOOP) for _ in range(3)], expected)
        snapshot.close()
        with pytest.raises(UsageError, match="closed"):
            env.restore(snapshot)


def test_vector_fork_and_restore_preserve_shared_guests_and_pending_autoresets():
    actions = [EnvAction.NOOP, EnvAction.TERMINATE, EnvAction.NOOP]
    with make_vec(ControlledEnv, 3, envs_per_sandbox=2) as envs:
        envs.reset(seed=0)
        envs.step(actions)
        with envs.snapshot() as snapshot, envs.fork(2) as forks:
            expected = np.tile(envs.step(actions)[0], (2, 1))
            assert_same(forks.step(actions * 2)[0], expected)
            forks.restore(snapshot)
            assert_same(forks.step(actions * 2)[0], expected)
        with pytest.raises(UsageError, match="copied only together"):
            envs.snapshot(1)


def test_threaded_env_is_forked_by_replay_until_journal_exceeds_journal_mb():
    with make_env(ThreadedEnv, journal_mb=1) as env:
        env.reset(seed=0)
        with env.fork(1) as forks:
            assert_same(forks.step([EnvAction.NOOP])[0][0], env.step(EnvAction.NOOP)[0])
        env.call("run_function", len, bytes(1 << 20))
        with pytest.raises(EnvError, match=r"no snapshot.*threads.*cannot pickle"):
            env.snapshot()


def test_diverging_replay_fails_fork_and_restore_without_changing_env():
    class ThreadedWallClockEnv(ThreadedEnv, WallClockEnv):
        pass

    with make_env(ThreadedWallClockEnv) as env:
        env.reset(seed=0)
        env.step(EnvAction.NOOP)
        for operation in (lambda: env.fork(2), lambda: env.restore(env.snapshot())):
            with pytest.raises(EnvError, match="did not give the same results"):
                operation()
        assert env.step(EnvAction.NOOP)[0][0] == 2


def test_process_backend_forks_do_not_share_absolute_path_stored_by_env():
    def create_env_with_absolute_path():
        env = ControlledEnv()
        env.log_path = os.path.abspath("log.txt")
        return env

    with make_env(create_env_with_absolute_path, backend="process") as env, env.fork(2) as forks:
        assert len({env.get_attr("log_path"), *forks.get_attr("log_path")}) == 3


def test_snapshot_recovers_killed_guest_and_unclosed_fork_does_not_leak():
    get_local_backend()  # The first call starts a guest, so it precedes the leak check.
    with assert_no_leaks(), make_env(ControlledEnv) as env:
        observation, _ = env.reset(seed=0)
        kill_process(env.status().pid)
        assert_same(env.restore(env.snapshot()), observation)
        env.fork(2)
        gc.collect()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio", "asyncio"])
async def test_acquired_env_supports_snapshot_restore_and_fork():
    async with (
        agentenv.open_vec(ControlledEnv, 2, backend=get_local_backend()) as envs,
        envs.acquire() as env,
    ):
        await env.reset(seed=0)
        snapshot = await env.snapshot()
        unclosed_fork = await env.fork(1)
        async with await env.fork(2) as forks:
            expected = await env.step(EnvAction.NOOP)
            assert_same((await forks.step([EnvAction.NOOP] * 2))[0][1], expected[0])
        await env.restore(snapshot)
        assert_same(await env.step(EnvAction.NOOP), expected)
    assert unclosed_fork.status()[0].state == "stopped"


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio", "asyncio"])
async def test_cancelled_snapshot_of_stopped_guest_does_not_block_close():
    with anyio.fail_after(20):
        async with agentenv.open_vec(ControlledEnv, 1, backend=get_local_backend()) as envs:
            await envs.reset()
            os.kill(envs.status()[0].pid, signal.SIGSTOP)
            with anyio.move_on_after(0.1):
                await envs.snapshot()
    assert envs.status()[0].state == "stopped"
