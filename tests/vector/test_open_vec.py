"""Tests `open_vec` in the caller's trio or asyncio event loop."""

import anyio
import gymnasium
import numpy as np
import pytest

import agentenv
from support.envs import ControlledEnv, EnvAction
from support.helpers import assert_same, get_local_backend

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["trio", "asyncio"])
def anyio_backend(request):
    return request.param


def open_vec(env, num_envs, **options):
    return agentenv.open_vec(env, num_envs, backend=get_local_backend(), **options)


async def test_lockstep_equals_sync_vector_env():
    reference = gymnasium.make_vec("CartPole-v1", 3, "sync")
    async with open_vec("CartPole-v1", 3) as envs:
        assert_same(await envs.reset(seed=0), reference.reset(seed=0))
        for _ in range(40):
            assert_same(await envs.step(np.ones(3, int)), reference.step(np.ones(3, int)))
        assert await envs.get_attr("gravity") == (9.8,) * 3


async def test_cancelled_recv_keeps_pending_results():
    async with open_vec(ControlledEnv, 2) as envs:
        await envs.async_reset(seed=0)
        await envs.recv()
        await envs.send([EnvAction.SLEEP, EnvAction.EXIT])
        with anyio.move_on_after(0.05) as scope:
            await envs.recv()
        assert scope.cancelled_caught
        _, rewards, *_, info = await envs.recv()
        assert dict(zip(info["env_id"], rewards, strict=True)) == {0: 1, 1: 0}


async def test_cancelled_step_requires_reset_that_discards_its_result():
    async with open_vec(ControlledEnv, 1) as envs:
        first_result = await envs.reset(seed=0)
        with anyio.move_on_after(0.05):
            await envs.step([EnvAction.SLEEP])
        with pytest.raises(agentenv.UsageError, match="interrupted"):
            await envs.step([EnvAction.NOOP])
        assert_same(await envs.reset(seed=0), first_result)


async def test_acquire_shares_envs_among_more_tasks_than_envs():
    random_values = {}

    async def run_episode(seed):
        async with envs.acquire() as env:
            await env.reset(seed=seed)
            random_values[seed] = [(await env.step(EnvAction.NOOP))[0][1] for _ in range(seed + 1)]
            if seed == 2:
                assert "status 3" in (await env.step(EnvAction.EXIT))[-1]["fault"]

    async with open_vec(ControlledEnv, 2) as envs, anyio.create_task_group() as task_group:
        for seed in range(7):
            task_group.start_soon(run_episode, seed)
    assert random_values == {
        seed: np.random.default_rng(seed).random(seed + 2)[1:].tolist() for seed in range(7)
    }


async def test_exception_in_block_propagates_unwrapped_and_stops_guests():
    with pytest.raises(KeyError):
        async with open_vec(ControlledEnv, 2) as envs:
            raise KeyError
    assert {status.state for status in envs.status()} == {"stopped"}
    with pytest.raises(agentenv.UsageError, match="closed"):
        await envs.reset()


def test_env_released_during_a_call_stays_released():
    async def release_during_call():
        options = {"backend": "process", "config": {"sleep_seconds": 0.3}}
        async with agentenv.open_vec(ControlledEnv, 1, **options) as envs:
            async with anyio.create_task_group() as task_group, envs.acquire() as env:
                await env.reset(seed=0)
                task_group.start_soon(env.step, EnvAction.SLEEP)
                await anyio.wait_all_tasks_blocked()
            with pytest.raises(agentenv.UsageError, match="has been released"):
                await env.step(EnvAction.NOOP)

    anyio.run(release_during_call)


async def test_loaded_save_continues_through_split_calls(tmp_path):
    reference, actions = gymnasium.make_vec("CartPole-v1", 2, "sync"), np.ones(2, int)
    async with open_vec("CartPole-v1", 2) as envs:
        assert envs.spec.id == "CartPole-v1"
        await envs.reset_async(seed=0)
        with pytest.raises(gymnasium.error.AlreadyPendingCallError):
            await envs.step(actions)
        assert_same(await envs.reset_wait(), reference.reset(seed=0))
        await envs.send(actions)
        await envs.save(tmp_path / "save", extra=7)
    async with agentenv.open_vec(load=tmp_path / "save") as envs:
        assert (envs.extra, len((await envs.recv())[0])) == (7, 2)
        assert_same(envs.observations(), reference.step(actions)[0])
        await envs.step_async(actions)
        assert_same(await envs.step_wait(timeout=60), reference.step(actions))
        assert await envs.np_random_seed == (0, 1)
        await envs.close()
        assert envs.closed
