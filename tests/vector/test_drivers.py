"""Tests cancellation and closing in both drivers, and that their public interfaces match."""

import inspect
import threading
from concurrent.futures import Future

import anyio
import gymnasium
import psutil
import pytest

import agentenv
from agentenv.scheduler.manager import GuestManager
from agentenv.vector.async_vector_env import AcquiredEnv, AsyncAgentVectorEnv
from agentenv.vector.env_handle import EnvHandle
from agentenv.vector.single_env import AgentENV
from agentenv.vector.vector_env import AgentVectorEnv
from support.envs import ControlledEnv, EnvAction
from support.helpers import (
    TIMEOUT_SCALE,
    assert_no_leaks,
    get_local_backend,
    make_vec,
    run_script,
    wait_until,
)


def get_public_methods(cls):
    return {
        name: list(inspect.signature(method, eval_str=True).parameters.values())
        for name, method in inspect.getmembers(cls, inspect.isfunction)
        if not name.startswith("_")
    }


@pytest.mark.parametrize(
    ("blocking_class", "async_class", "only_blocking", "only_async"),
    [
        (AgentVectorEnv, AsyncAgentVectorEnv, {"close_extras"}, {"aclose", "acquire"}),
        # An acquired env is not a `gymnasium.Env`, so no wrapper can contain it.
        (
            AgentENV,
            AcquiredEnv,
            {"close", "get_wrapper_attr", "has_wrapper_attr", "set_wrapper_attr"},
            set(),
        ),
    ],
)
def test_blocking_and_async_signatures_match(
    blocking_class, async_class, only_blocking, only_async
):
    blocking, asynchronous = get_public_methods(blocking_class), get_public_methods(async_class)
    assert blocking.keys() - asynchronous.keys() == only_blocking
    assert asynchronous.keys() - blocking.keys() == only_async
    for name in blocking.keys() - only_blocking:
        assert asynchronous[name] == blocking[name], name


def test_async_calls_apply_to_selected_env_ids():
    async def main():
        async with agentenv.open_vec(ControlledEnv, 3, backend=get_local_backend()) as envs:
            await envs.reset(seed=10)
            await envs.set_attr("sleep_seconds", [1.0, 2.0], env_ids=[2, 0])
            assert await envs.call_on([2, 1, 0], "sleep_seconds") == (1.0, 0.3, 2.0)
            async with envs.acquire(), envs.acquire() as second_env:
                assert second_env.status().seed == 11

    anyio.run(main)


def record_forks(monkeypatch, on_started):
    """Call `on_started` once a fork's guests run. Return the list that collects their pids."""
    pids, original_start_fork = [], GuestManager.start_fork

    async def start_fork(manager, guest_set):
        await original_start_fork(manager, guest_set)
        pids.extend(handle.supervisor.guest.process.pid for handle in guest_set.guest_handles)
        await on_started()

    monkeypatch.setattr(GuestManager, "start_fork", start_fork)
    return pids


@pytest.mark.parametrize("event_loop", ["trio", "asyncio"])
def test_cancelled_fork_stops_its_guests(monkeypatch, event_loop):
    async def main():
        scope = anyio.CancelScope()

        async def cancel_caller():
            scope.cancel()
            await anyio.sleep(0.05)

        pids = record_forks(monkeypatch, cancel_caller)
        async with agentenv.open_vec(ControlledEnv, 1, backend=get_local_backend()) as envs:
            await envs.reset(seed=0)
            with scope:
                await envs.fork(2)
            assert scope.cancelled_caught
            assert len(pids) == 2
            with anyio.fail_after(10 * TIMEOUT_SCALE):
                while any(map(psutil.pid_exists, pids)):
                    await anyio.sleep(0.01)
            assert (await envs.step([EnvAction.NOOP]))[0][0, 0] == 1

    anyio.run(main, backend=event_loop)


def test_interrupted_fork_stops_its_guests(monkeypatch):
    is_started, is_interrupted = threading.Event(), threading.Event()

    async def wait_for_interrupt():
        is_started.set()
        await anyio.to_thread.run_sync(is_interrupted.wait, 10 * TIMEOUT_SCALE)

    pids = record_forks(monkeypatch, wait_for_interrupt)
    with make_vec(ControlledEnv, 1) as envs:
        envs.reset(seed=0)
        original_poll = envs._controller.multiplexer.poll

        def poll_or_interrupt(timeout):
            if is_started.is_set() and not is_interrupted.is_set():
                raise KeyboardInterrupt
            return original_poll(timeout)

        monkeypatch.setattr(envs._controller.multiplexer, "poll", poll_or_interrupt)
        # The traceback keeps the generator alive, so only the driver can have closed it.
        with pytest.raises(KeyboardInterrupt) as interrupt:
            envs.fork(2)
        is_interrupted.set()
        assert len(pids) == 2
        wait_until(lambda: not any(map(psutil.pid_exists, pids)))
        assert interrupt.traceback
        assert envs.step([EnvAction.NOOP])[0][0, 0] == 1


def test_cancelled_set_attr_is_reapplied_after_instance_loss():
    async def main():
        async with agentenv.open_vec(ControlledEnv, 1, backend=get_local_backend()) as envs:
            await envs.reset(seed=0)
            await envs.send([EnvAction.SLEEP])
            with anyio.move_on_after(0.05) as scope:
                await envs.set_attr("sleep_seconds", 0.125)
            assert scope.cancelled_caught
            await envs.recv()
            assert await envs.get_attr("sleep_seconds") == (0.125,)
            await envs.step([EnvAction.RAISE])
            assert await envs.get_attr("sleep_seconds") == (0.125,)

    anyio.run(main)


@pytest.mark.parametrize("thread_name", ["AnyIO worker thread", "agentenv-trainer"])
def test_close_waits_for_the_guests_in_a_thread_of_any_name(thread_name):
    envs = make_vec(ControlledEnv, 1)
    pid, is_running = envs.status()[0].pid, []

    def close():
        envs.close()
        is_running.append(psutil.pid_exists(pid))

    thread = threading.Thread(target=close, name=thread_name)
    thread.start()
    thread.join()
    assert is_running == [False]


def test_env_garbage_collected_in_engine_worker_thread_is_closed():
    get_local_backend()  # Runs the backend probe outside `assert_no_leaks`
    with assert_no_leaks():
        references = [make_vec(ControlledEnv, 1)]
        engine = references[0]._driver.engine
        can_drop = threading.Event()

        def drop_env():
            can_drop.wait()
            references.clear()

        engine.manager.run_soon(lambda: anyio.to_thread.run_sync(drop_env))
        can_drop.set()
        wait_until(lambda: not engine._thread.is_alive())


def test_closed_env_raises_closed_environment_error():
    envs = make_vec(ControlledEnv, 1)
    envs.close()
    with pytest.raises(gymnasium.error.ClosedEnvironmentError) as raised:
        envs.reset()
    assert isinstance(raised.value, agentenv.UsageError)


def test_coroutines_run_concurrently_and_are_closed_when_one_raises():
    with make_vec(ControlledEnv, 2) as envs:
        driver, step_count, closed = envs._driver, Future(), []
        first_env, second_env = (EnvHandle(driver.controller, env_id) for env_id in range(2))

        async def consume_result():
            return await driver.wait_for_future(step_count), await first_env.call("sleep_seconds")

        async def produce_result():
            await second_env.reset(0)
            with await second_env.snapshot() as snapshot:
                await second_env.step(EnvAction.NOOP)
                await second_env.restore(snapshot)
            step_count.set_result((await second_env.step(EnvAction.NOOP))[0][0])

        results = driver.run_concurrently(
            {"consumer": consume_result(), "producer": produce_result()}
        )
        assert results == {"consumer": (1, 0.3), "producer": None}

        async def wait_forever():
            try:
                await driver.wait_for_future(Future())
            finally:
                closed.append("waiter")

        async def call_missing_method():
            await first_env.call("missing")

        with pytest.raises(agentenv.EnvError, match="missing"):
            driver.run_concurrently({"waiter": wait_forever(), "failing": call_missing_method()})
        assert closed == ["waiter"]
        assert driver.controller.pending_future_count == 0


def test_open_file_limit_is_raised_by_start_and_not_by_admission_check():
    output = run_script("""
        import resource
        import agentenv
        from agentenv.scheduler import admission
        from agentenv.scheduler.plan import plan_groups

        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, hard_limit))
        groups = plan_groups("GridWorld-v0", 1, {})
        admission.check_before_start(groups, admission.get_host_capacity())
        print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        agentenv.make_vec("GridWorld-v0", 1, backend="process").close()
        print(resource.getrlimit(resource.RLIMIT_NOFILE)[0] == hard_limit)
    """)
    assert output.split() == ["128", "True"]
