"""Tests forked children of the trainer, cancellation, admission of forks, and frozen guests."""

import os
import signal
import threading

import anyio
import anyio.to_thread
import psutil
import pytest

import agentenv
from agentenv.scheduler import admission
from support.envs import ControlledEnv, EnvAction
from support.helpers import (
    TIMEOUT_SCALE,
    assert_no_leaks,
    assert_same,
    get_local_backend,
    make_vec,
    run_script,
    wait_until,
)

NOOP_ACTIONS = [EnvAction.NOOP] * 2


class LargeEnv(ControlledEnv):
    """Holds 64 MiB and a pipe, so each copy of it is rebuilt instead of sharing memory."""

    def __init__(self):
        super().__init__()
        self.ballast, self.pipe = bytearray(b"x") * (64 << 20), os.pipe()


class SlowClosingEnv(ControlledEnv):
    def close(self):
        self._perform_action(EnvAction.SLEEP)
        with open("closed.txt", "w") as file:
            file.write("closed")


def test_forked_child_cannot_use_or_close_the_envs_of_its_parent():
    output = run_script(f"""
        import os, sys, warnings
        import agentenv, gymnasium

        warnings.simplefilter("ignore", DeprecationWarning)
        reference = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync")
        envs = agentenv.make_vec("CartPole-v1", 2, backend={get_local_backend()!r})
        envs.reset(seed=0), reference.reset(seed=0)
        snapshot = envs.snapshot()
        calls = [
            envs.reset, envs.recv, envs.status, envs.snapshot, envs.render, envs.log,
            lambda: envs.step([0, 0]), lambda: envs.send([0, 0]), lambda: envs.fork(1),
            lambda: envs.restore(snapshot), lambda: envs.set_attr("gravity", 0),
        ]
        for closes_envs in (True, False):
            if os.fork() == 0:
                for call in calls:
                    try:
                        call()
                    except agentenv.UsageError as error:
                        print("forked child" in str(error))
                if closes_envs:
                    envs.close()
                sys.exit()
            assert os.wait()[1] == 0
        assert (envs.step([0, 1])[0] == reference.step([0, 1])[0]).all()
        envs.restore(snapshot)
        envs.fork(1).close()
        assert [status.restarts for status in envs.status()] == [0, 0]
    """)
    assert output.split() == ["True"] * 22


def test_close_in_anyio_worker_thread_waits_for_files(tmp_path):
    envs = make_vec(SlowClosingEnv, 1, run_dir=tmp_path / "run")
    anyio.run(anyio.to_thread.run_sync, envs.close, backend="trio")
    assert [path.read_text() for path in tmp_path.rglob("closed.txt")] == ["closed"]


@pytest.mark.parametrize("event_loop", ["trio", "asyncio"])
def test_cancelled_calls_leave_no_processes_or_files(event_loop, tmp_path):
    def count_processes():
        return len(psutil.Process().children(recursive=True))

    async def cancel_after(seconds, function, *arguments):
        with anyio.move_on_after(seconds):
            result = await function(*arguments)
            if hasattr(result, "aclose"):
                await result.aclose()

    async def open_and_close():
        async with agentenv.open_vec(ControlledEnv, 2, backend=backend):
            pass

    async def main():
        for seconds in (0.01, 0.2, 0.5):
            await cancel_after(seconds, open_and_close)
        async with agentenv.open_vec(ControlledEnv, 2, backend=backend) as envs:
            expected = await envs.reset(seed=0)
            with await envs.snapshot() as snapshot:
                await envs.restore(snapshot)
                process_count = count_processes()
                for seconds in (0.001, 0.005, 0.02, 0.05):
                    await cancel_after(seconds, envs.fork, 8)
                    await cancel_after(seconds, envs.snapshot)
                    await cancel_after(seconds, envs.restore, snapshot)
                    await cancel_after(seconds, envs.save, tmp_path / "envs.save")
                assert_same(await envs.reset(seed=0), expected)
                with anyio.fail_after(10 * TIMEOUT_SCALE):
                    while count_processes() > process_count:
                        await anyio.sleep(0.05)

    backend = get_local_backend()
    with assert_no_leaks():
        anyio.run(main, backend=event_loop)
    assert {path.name for path in tmp_path.glob("*save*")} <= {"envs.save"}


def test_fork_is_admitted_by_the_measured_memory_of_a_copy(monkeypatch):
    with make_vec(LargeEnv, 1) as envs:
        envs.reset(seed=0)
        monkeypatch.setattr(admission, "get_available_memory", lambda: 200 << 20)
        process_count = len(psutil.Process().children(recursive=True))
        with pytest.raises(agentenv.CapacityError, match=r"5 envs need \(as measured"):
            envs.fork(5)
        wait_until(lambda: len(psutil.Process().children(recursive=True)) == process_count)
        with envs.fork(2) as copies:
            assert copies.step(NOOP_ACTIONS)[0][:, 0].tolist() == [1, 1]


def test_forks_and_teammates_have_independent_reproducible_chaos(tmp_path):
    chaos = {"seed": 1, "rate": 0.5, "faults": ["slow"], "delay": 0.0001}
    entries = (f'[[environments]]\nid = "{name}"\nenv = "CartPole-v1"\n' for name in "ab")
    (team_path := tmp_path / "team.toml").write_text("[team]\n" + "".join(entries))

    def record_injections(envs):
        history = []
        for _ in range(30):
            envs.reset(seed=0)
            statuses = envs.status()
            statuses = statuses.values() if isinstance(statuses, dict) else statuses
            history.append([status.injected for status in statuses])
        return list(zip(*history, strict=True))

    def record_forks():
        envs = make_vec(ControlledEnv, 1, chaos=chaos)
        with envs, envs.fork(1) as first_copy, envs.fork(1) as second_copy:
            return [record_injections(each)[0] for each in (envs, first_copy, second_copy)]

    histories = record_forks()
    assert len(set(histories)) == 3
    assert record_forks() == histories
    options = {"backend": get_local_backend(), "chaos": chaos}
    pytest.importorskip("pettingzoo")
    from agentenv.pettingzoo import parallel_env

    with parallel_env(team_path, **options) as team:
        assert len(set(record_injections(team))) == 2


def test_status_reports_a_frozen_guest():
    with make_vec(ControlledEnv, 2) as envs:
        envs.reset(seed=0)
        os.kill(pid := envs.status()[0].pid, signal.SIGSTOP)
        wait_until(lambda: [status.state for status in envs.status()] == ["frozen", "running"])
        assert envs.status()[0].pid == pid
        os.kill(pid, signal.SIGCONT)
        assert envs.status()[0].state == "running"


def test_close_from_another_thread_ends_a_hung_step():
    envs = make_vec(ControlledEnv, 1)
    envs.reset(seed=0)
    (closer := threading.Timer(0.2, envs.close)).start()
    with pytest.raises(agentenv.UsageError, match="closed"):
        envs.step([EnvAction.HANG])
    closer.join()
