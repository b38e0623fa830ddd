"""A pool's options, capacity, cancellation and cleanup, under trio and asyncio."""

import asyncio
import os
import signal
import tempfile
import threading
import time
from pathlib import Path

import anyio
import pytest

import agentenv
from agentenv.sandboxes.job import Job
from agentenv_guest.protocol.frames import ProtocolError
from support.helpers import (
    TIMEOUT_SCALE,
    assert_guests_die_with,
    build_unprivileged_prefix,
    require_backend,
    run_script,
    start_script,
    wait_until,
)
from support.sandboxes import COUNT_SLEEPS


def test_invalid_options_and_impossible_limits_are_refused(pool):
    for error_type, options, message in [
        (agentenv.ScenarioError, {"memory": 1}, "memory_mb"),
        (agentenv.ScenarioError, {"step_timeout": 1}, "unknown option"),
        (agentenv.ScenarioError, {"backend": "sandbox"}, "whole pool"),
        (agentenv.ScenarioError, {"disk_mb": -1}, "disk_mb"),
        (agentenv.CapacityError, {"memory_mb": 1 << 30}, "memory_mb"),
        (agentenv.ImageError, {"image": "0" * 24}, "0" * 24),
    ]:
        with pytest.raises(error_type, match=message):
            pool.create(**options)
    with pytest.raises(agentenv.ScenarioError, match="max_step: unknown option"):
        agentenv.SandboxPool(max_step=1)


def test_dropped_sandbox_is_closed_once_its_processes_are_dropped(pool):
    process = pool.create().spawn("cat")
    process.write("a")
    assert (process.read().data, pool.sandbox_count) == (b"a", 1)
    del process
    wait_until(lambda: pool.sandbox_count == 0)


async def wait_for_sleep_count(sandbox, count):
    while int((await sandbox.exec(COUNT_SLEEPS)).stdout) != count:
        await anyio.sleep(0.01)


@pytest.mark.parametrize("library", ["trio", "asyncio"])
def test_async_pool_waits_for_capacity_and_cancels_work(pool_options, library):
    async def expect_closed_error(function, *arguments):
        with pytest.raises(agentenv.SandboxClosedError):
            await function(*arguments)

    async def create_into(pool, sandboxes):
        sandboxes.append(await pool.create())

    async def run_test():
        async with anyio.create_task_group() as outer_tasks:
            async with agentenv.open_sandbox_pool(**pool_options, max_parallel_envs=1) as pool:
                first, later_sandboxes = await pool.create(), []
                with pytest.raises(agentenv.CapacityError, match="max_parallel_envs"):
                    await first.fork()
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(first.exec, "(setsid sleep 9876 &); sleep 9876; :")
                    tasks.start_soon(pool.create)
                    await wait_for_sleep_count(first, 2)
                    tasks.cancel_scope.cancel()
                assert (await first.exec(COUNT_SLEEPS)).stdout == b"0\n"

                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(create_into, pool, later_sandboxes)
                    tasks.start_soon(expect_closed_error, first.exec, "sleep 9876")
                    await wait_for_sleep_count(first, 1)
                    assert later_sandboxes == []
                    await first.close()
                outer_tasks.start_soon(expect_closed_error, pool.create)
                outer_tasks.start_soon(expect_closed_error, later_sandboxes[0].exec, "sleep 9876")
                await wait_for_sleep_count(later_sandboxes[0], 1)
            await expect_closed_error(pool.create)

    anyio.run(run_test, backend=library)


def test_native_asyncio_cancellation_at_any_point_leaks_nothing(pool_options, tmp_path):
    async def use_pool(pool, sandbox):
        await sandbox.fork(2, include_processes=False)
        await pool.create()
        await sandbox.download("/data", tmp_path)
        await sandbox.fork(2)

    async def run_test():
        async with agentenv.open_sandbox_pool(**pool_options) as pool:
            sandbox = await pool.create()
            await sandbox.write_file("/data/file", bytes(1 << 20))
            for exponent in range(22):
                task = asyncio.create_task(use_pool(pool, sandbox))
                await asyncio.sleep(0.001 * 1.33**exponent)
                task.cancel()
                (outcome,) = await asyncio.gather(task, return_exceptions=True)
                assert isinstance(outcome, asyncio.CancelledError | None), outcome
            del task, outcome
            assert len(await sandbox.read_file("/data/file")) == 1 << 20
            assert sandbox.restart_count == 0
            with anyio.fail_after(50):
                while pool.sandbox_count > 1:
                    await anyio.sleep(0.01)

    asyncio.run(run_test())


def test_interrupt_is_raised_after_its_call_has_ended(pool):
    events = []

    async def wait_for_cancellation():
        try:
            await anyio.sleep(0.1)  # The main thread is then blocked.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await anyio.sleep(10 * TIMEOUT_SCALE)
        finally:
            time.sleep(0.1)
            events.append("ended")

    with pytest.raises(KeyboardInterrupt):
        pool._portal.call(wait_for_cancellation)
    assert events == ["ended"]


def test_interrupt_cancels_a_call_and_guests_die_with_the_trainer(pool_options, tmp_path):
    source = f"""
        import agentenv, os, signal, threading
        sandbox = agentenv.SandboxPool(**{pool_options}).create()

        def interrupt():
            while sandbox.exec({COUNT_SLEEPS!r}).stdout != b"1\\n":
                pass
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        threading.Thread(target=interrupt).start()
        try:
            sandbox.exec("sleep 9876")
        except KeyboardInterrupt:
            print(int(sandbox.exec({COUNT_SLEEPS!r}).stdout))
        sandbox.exec("sleep 9876")
    """
    with start_script(source, env={"TMPDIR": str(tmp_path)}) as trainer:
        assert trainer.stdout.readline() == "0\n"
        assert_guests_die_with(trainer, signal.SIGKILL, tmp_path)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_ordinary_user_forks_and_recovers_and_exits_without_closing():
    require_backend("sandbox")
    source = """
        import agentenv, os
        sandbox = agentenv.SandboxPool(backend="sandbox").create()
        sandbox.write_file("file", "text")
        copies = sandbox.fork(3)
        process = sandbox.spawn("cat", pty=True)
        os.kill(sandbox.host_pid, 9)
        try:
            process.wait()
        except agentenv.ProcessLostError:
            print({member.exec("cat file").stdout for member in (sandbox, *copies)})
        try:
            sandbox.exec("true", user="nobody", cwd="/")
        except agentenv.UnknownUserError as error:
            print("does not map" in str(error))
    """
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, 65534, 65534)
        env_vars = {"AGENTENV_IMAGES": f"{home}/images", "AGENTENV_VOLUMES": f"{home}/volumes"}
        output = run_script(source, *build_unprivileged_prefix(home), env=env_vars, cwd=home)
        assert output == "{b'text'}\nTrue\n"
        assert [*Path(home).glob("agentenv-*"), *Path(home).glob("volumes/agentenv-*")] == []


@pytest.mark.parametrize(
    ("message", "raw"),
    [(["output", 1], bytes(101)), (["output", 3], b"a"), (["credit", 1], b""), ("exit", b"")],
)
def test_invalid_message_of_a_guest_is_rejected(message, raw):
    with pytest.raises(ProtocolError):
        Job(4, 100, print).handle_message(message, raw)
