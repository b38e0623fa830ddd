"""Cancelling a task env's reset or step. If the work goes on, these tests reach their timeout."""

import multiprocessing
import signal
from contextlib import contextmanager

import anyio
import pytest
from gymnasium.error import ResetNeeded

import agentenv
from agentenv.metrics import records
from support.helpers import (
    TIMEOUT_SCALE,
    kill_process,
    wait_until,
)
from support.tasks import (
    format_reward_script,
    is_process_running,
    require_programs,
    run_command,
    run_host_server,
    write_task,
)

pytestmark = pytest.mark.timeout(60 * TIMEOUT_SCALE)
CANCEL_SECONDS = 0.2 * TIMEOUT_SCALE
LONG_SECONDS = 10_000
# It ignores the signals that a terminal would send.
ENDLESS_COMMAND = f"(trap '' INT TERM HUP; sleep {LONG_SECONDS})"
SHELL_CONFIG = {"command_timeout": LONG_SECONDS}


@contextmanager
def expect_keyboard_interrupt():
    """Press Ctrl-C after `CANCEL_SECONDS`. The timer of pytest-timeout is restored afterwards."""
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    previous_timer = signal.setitimer(signal.ITIMER_REAL, CANCEL_SECONDS)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
        signal.setitimer(signal.ITIMER_REAL, *previous_timer)


async def cancel_call(awaitable):
    with anyio.move_on_after(CANCEL_SECONDS) as scope:
        await awaitable
    assert scope.cancelled_caught


def test_ctrl_c_stops_command_and_keeps_its_files(backend):
    with agentenv.make("Shell-v0", backend=backend, config=SHELL_CONFIG) as env:
        env.reset()
        run_command(env, "echo kept >/file")
        with expect_keyboard_interrupt():
            env.step(f"{ENDLESS_COMMAND}; echo late >/file")
        assert env.call("get_file", "/file") == b"kept\n"
        with pytest.raises(ResetNeeded):
            env.step("true")
        assert [pid for pid in range(1, 20) if is_process_running(env, pid)] == [1]
        env.reset()
        assert run_command(env, "echo free") == "free\n" and env.status().restarts == 0


@pytest.mark.parametrize("max_concurrency", [None, 1])
def test_step_wait_timeout_and_reset_after_send_stop_every_command(backend, max_concurrency):
    options = {"config": SHELL_CONFIG, "max_concurrency": max_concurrency}
    with agentenv.make_vec("Shell-v0", 2, backend=backend, **options) as envs:
        envs.reset()
        envs.step_async([ENDLESS_COMMAND] * 2)
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(CANCEL_SECONDS)
        assert envs.get_attr("is_done") == (True, True)
        envs.reset()
        envs.send([ENDLESS_COMMAND, "true"])
        envs.reset()
        assert envs.step(["echo a", "echo b"])[0]["output"] == ("a\n", "b\n")
        assert [status.restarts for status in envs.status()] == [0, 0]


@pytest.mark.parametrize("library", ["trio", "asyncio"])
def test_task_cancellation_stops_only_its_own_step(backend, library):
    async def run_steps():
        async with agentenv.open_vec("Shell-v0", 2, backend=backend, config=SHELL_CONFIG) as envs:
            await envs.reset()
            await envs.send(["sleep 0.3; echo received"], [0])
            with anyio.move_on_after(0.05):
                await envs.recv()
            assert (await envs.recv())[0]["output"] == ("received\n",)
            await cancel_call(envs.step([ENDLESS_COMMAND] * 2))
            await envs.reset()
            async with envs.acquire() as first, envs.acquire() as second:
                await first.step("x=1")
                await second.step("x=2")
                with await first.snapshot() as snapshot:
                    await cancel_call(first.step(ENDLESS_COMMAND))
                    await first.restore(snapshot)
                assert (await first.step("echo $x"))[0]["output"] == "1\n"
                assert (await second.step("echo $x"))[0]["output"] == "2\n"

    anyio.run(run_steps, backend=library)


def test_cancelled_step_is_not_replayed_by_a_recovery_or_a_load(backend, tmp_path):
    with agentenv.make_vec("Shell-v0", 1, backend=backend, config=SHELL_CONFIG) as envs:
        envs.reset()
        envs.step_async([ENDLESS_COMMAND])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(CANCEL_SECONDS)
        envs.get_attr("is_done")
        kill_process(envs.status()[0].pid)
        envs.reset()
        envs.step_async([ENDLESS_COMMAND])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(CANCEL_SECONDS)
        envs.reset()
        envs.step(["x=kept"])
        envs.save(tmp_path / "save")
        kill_process(envs.status()[0].pid)
        assert envs.step(["echo $x"])[0]["output"] == ("kept\n",)
    assert ENDLESS_COMMAND.encode() not in (tmp_path / "save").read_bytes()
    with agentenv.load_vec(tmp_path / "save") as envs:
        assert envs.step(["echo $x"])[0]["output"] == ("kept\n",)


def test_cancelled_grader_is_not_scored_and_cancelled_reset_is_not_a_fault(backend, tmp_path):
    grader = f"test -e /hang && sleep {LONG_SECONDS}; {format_reward_script('true')}"
    write_task(tmp_path / "tasks/graded", grader, f"verifier.timeout_sec = {LONG_SECONDS}")
    health_check = f"{{command = 'sleep {LONG_SECONDS}', timeout_sec = {LONG_SECONDS}}}"
    write_task(tmp_path / "tasks/unhealthy", "", f"environment.healthcheck = {health_check}")
    options = {"config": {"task": tmp_path / "tasks"}, "run_dir": tmp_path / "run"}
    with agentenv.make("Shell-v0", backend=backend, **options) as env:
        with expect_keyboard_interrupt():
            env.reset(options={"task": "unhealthy"})
        env.reset(options={"task": "graded"})
        run_command(env, "touch /hang")
        with expect_keyboard_interrupt():
            env.step("submit")
        env.reset(options={"task": "graded"})
        assert env.step("submit")[1] == 1 and env.status().restarts == 0
    (directory,) = records.read_engine_descriptions(tmp_path / "run")
    assert [episode["success"] for episode in records.read_stream(directory, "episodes")] == [True]


def test_ctrl_c_stops_rest_request(backend):
    require_programs("/usr/bin/python3")
    handler = f"lambda self: time.sleep({LONG_SECONDS} * (self.path == '/hang')) or get(self)"
    service = (
        "import time, http.server as http; Handler = http.SimpleHTTPRequestHandler;"
        f"get, Handler.do_GET = Handler.do_GET, {handler};"
        "http.HTTPServer(('', 8000), Handler).serve_forever()"
    )
    config = {"service": f'python3 -c "{service}"', "grader": "echo 1"}
    config["request_timeout"] = LONG_SECONDS
    with agentenv.make("RestAPI-v0", backend=backend, config=config) as env:
        env.reset()
        with expect_keyboard_interrupt():
            env.step("GET /hang")
        env.reset()
        assert env.step("GET /")[0]["status"] == 200 and env.status().restarts == 0


def test_ctrl_c_stops_page_load_and_endless_script(backend, tmp_path):
    require_programs("chromium-headless-shell")
    (tmp_path / "index.html").write_text("<button onclick='for (;;);'>spin</button>")
    with run_host_server() as server:
        config = {"site": tmp_path, "timeout": LONG_SECONDS, "screenshot": False}
        config["allowed_domains"] = [server.address]
        with agentenv.make("WebBrowser-v0", backend=backend, config=config) as env:
            for action in (f"goto {server.url}/hang", "click 1"):
                assert '[1] button "spin"' in env.reset()[0]["text"]
                with expect_keyboard_interrupt():
                    env.step(action)
                wait_until(lambda: env.get_attr("is_done"))
            assert '[1] button "spin"' in env.reset()[0]["text"]
            assert env.status().restarts == 0
