"""Startup from any kind of trainer process, and cleanup after any kind of exit."""

import gc
import os
import select
import signal
import socket
import sys
import tempfile
from pathlib import Path

import anyio
import gymnasium
import psutil
import pytest

import agentenv
from agentenv.backends.host import open_host
from agentenv.backends.processes import Process, read_proc_field
from agentenv_guest.protocol import frames
from support.envs import ControlledEnv, EnvAction
from support.helpers import (
    assert_guests_die_with,
    assert_no_leaks,
    get_local_backend,
    kill_process,
    make_vec,
    require_backend,
    run_script,
    start_script,
    wait_until,
)


def test_close_returns_with_hung_guest_dead_guest_and_unread_results():
    get_local_backend()
    with assert_no_leaks():
        envs = make_vec(ControlledEnv, 3)
        envs.reset()
        envs.send([EnvAction.HANG, EnvAction.NOOP, EnvAction.NOOP])
        kill_process(envs.status()[1].pid)
        envs.close()
        envs.close()


def test_failed_start_and_garbage_collected_env_leak_nothing():
    get_local_backend()
    with assert_no_leaks():
        with pytest.raises(agentenv.EnvError):
            make_vec([ControlledEnv, lambda: 1 / 0])
        make_vec(ControlledEnv, 2).reset()
        gc.collect()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("backend", ["sandbox", "process"])
def test_guests_and_their_daemons_die_with_the_trainer(backend, signal_number, tmp_path):
    require_backend(backend)
    source = f"""
        import agentenv, os, signal, subprocess
        from support.envs import EnvAction, ControlledEnv
        envs = agentenv.make_vec(ControlledEnv, 2, backend={backend!r})
        envs.reset()
        def start_daemon():
            return subprocess.Popen(["sleep", "600"], start_new_session=True).pid
        envs.call("run_function", start_daemon)
        os.kill(envs.status()[0].pid, signal.SIGSTOP)
        envs.send([EnvAction.HANG] * 2)
        print("ready")
        envs.recv()
    """
    with start_script(source, env={"TMPDIR": str(tmp_path)}) as trainer:
        assert trainer.stdout.readline() == "ready\n"
        assert_guests_die_with(trainer, signal_number, tmp_path)


@pytest.mark.skipif(os.geteuid() != 0, reason="a jail needs root")
def test_jailed_process_dies_with_reaper_after_setuid(tmp_path, monkeypatch):
    require_backend("sandbox")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "disk").touch()
    argv = [sys.executable, "-Sc", "import os, time; os.setuid(65533); time.sleep(60)"]

    async def main():
        async with open_host() as host:
            jail_files = {"disk": str(tmp_path / "disk")}
            first, second = [
                await host.start_process(argv, [2], {}, tmp_path, jail_files) for _ in range(2)
            ]
            await host.stop_process(first)
            program = psutil.Process(second.pid)
            wait_until(lambda: program.uids().real == 65533)
            assert second.is_running()
            kill_process(program.ppid())
            wait_until(lambda: not second.is_running())

    anyio.run(main)


def test_exit_code_is_kept_if_process_is_reaped_before_its_pidfd_is_read(monkeypatch):
    from_pidfd = Process.from_pidfd

    async def main():
        async with open_host() as host:

            def from_pidfd_after_reap(pidfd):
                select.select([pidfd], [], [])
                reply_socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with reply_socket, server_socket:  # The reaper reaps after each request.
                    socket.send_fds(
                        host.reaper._socket,
                        [frames.pack_message(["ping"])],
                        [server_socket.fileno()],
                    )
                    wait_until(lambda: read_proc_field("self", f"fdinfo/{pidfd}", "Pid") == -1)
                return from_pidfd(pidfd)

            monkeypatch.setattr(Process, "from_pidfd", from_pidfd_after_reap)
            return await host.stop_process(
                await host.start_process(["/bin/sh", "-c", "exit 7"], [2], {})
            )

    assert anyio.run(main) == 7


def test_killed_template_is_replaced():
    with make_vec(ControlledEnv, 1) as envs:
        expected, _ = envs.reset(seed=0)
        guest = psutil.Process(envs.status()[0].pid)
        kill_process(guest.ppid())
        kill_process(guest.pid)
        assert envs.reset(seed=0)[0].tolist() == expected.tolist()


def test_threaded_script_without_main_guard_can_define_its_env():
    source = f"""
        import agentenv, gymnasium, os, threading, time
        from support.envs import ControlledEnv
        class ScriptEnv(ControlledEnv):
            origin = "main"
        gymnasium.register("Script-v0", "__main__:ScriptEnv")
        threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
        os.register_at_fork(before=lambda: print("the trainer was forked"))
        for env in (ScriptEnv, "Script-v0"):
            print(agentenv.make_vec(env, 2, backend={get_local_backend()!r}).get_attr("origin"))
    """
    assert run_script(source) == "('main', 'main')\n" * 2


def test_env_with_thread_is_not_forked_from_warm_template():
    def create_env():
        import concurrent.futures

        pool = vars(concurrent.futures).setdefault("pool", concurrent.futures.ThreadPoolExecutor(1))
        return ControlledEnv(sleep_seconds=pool.submit(int, "5").result())

    with make_vec(create_env, 2, start_timeout=10) as envs:
        assert envs.get_attr("sleep_seconds") == (5, 5)


@pytest.mark.parametrize("written_once", [False, True])
def test_file_written_by_constructor_exists_in_every_guest(written_once, caplog):
    def create_env():
        if not (written_once and hasattr(os, "has_written")):
            with open("level.txt", "a") as file:
                os.has_written = file.write("a level")
        return ControlledEnv(sleep_seconds=Path("level.txt").read_text())

    with make_vec(create_env, 2, log_level="info") as envs:
        assert envs.get_attr("sleep_seconds") == ("a level",) * 2
    assert ("import the env separately" in caplog.text) == written_once


def test_files_written_on_close_are_copied_to_run_directory(tmp_path):
    class WriteOnCloseWrapper(gymnasium.Wrapper):
        def close(self):
            with open("monitor.csv", "w") as file:
                file.write("episodes")

    make_vec(lambda: WriteOnCloseWrapper(ControlledEnv()), 2, run_dir=tmp_path).close()
    assert {path.parent.name for path in tmp_path.rglob("monitor.csv")} == {"env-0", "env-1"}


def test_open_file_limit_is_raised_or_reported():
    source = f"""
        import agentenv, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 600))
        with agentenv.make_vec("GridWorld-v0", 40, backend={get_local_backend()!r}) as envs:
            print(len(envs.reset()[0]))
        try:
            agentenv.make_vec("GridWorld-v0", 200)
        except agentenv.CapacityError as error:
            print(error)
    """
    output = run_script(source)
    assert output.startswith("40\n200 guests need 1,") and "hard limit is 600" in output


def test_capacity_error_reports_required_and_available_memory():
    with pytest.raises(agentenv.CapacityError, match=r"100,000,000 envs need .* MiB is available"):
        agentenv.make_vec("GridWorld-v0", 10**8)


def test_admission_uses_measured_memory(monkeypatch):
    monkeypatch.setattr("agentenv.scheduler.admission.get_available_memory", lambda: 200 << 20)
    make_vec(ControlledEnv, 8, memory_mb=1024).close()
    with pytest.raises(agentenv.CapacityError, match="as measured"):
        make_vec(lambda: ControlledEnv(sleep_seconds=b"x" * (40 << 20)), 8)
