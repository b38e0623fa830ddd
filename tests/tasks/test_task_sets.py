"""Task sets: images that are built on demand, a task for each env, and tasks given by path."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import anyio
import numpy as np
import pytest

import agentenv
from agentenv.backends.sandbox.backend import SandboxBackend
from agentenv.errors import ImageError
from agentenv.images import sources, store, tools
from agentenv.images.errors import OperationCancelled
from agentenv.scheduler.plan import plan_groups
from agentenv.task_envs import plan
from agentenv.utils import shared_jobs
from support import commands
from support.helpers import TIMEOUT_SCALE, kill_process, wait_until
from support.tasks import (
    BACKENDS,
    format_reward_script,
    require_debian_image,
    require_programs,
    run_command,
    write_task,
)

pytestmark = [pytest.mark.sandbox, pytest.mark.timeout(120 * TIMEOUT_SCALE)]
INTERRUPTED_TRAINER = """
import signal, sys, agentenv
from agentenv.utils import shared_jobs

shared_jobs._ABANDON_TIMEOUT = 0.5
signal.signal(signal.SIGINT, signal.default_int_handler)
with agentenv.make_vec("Shell-v0", 1, config={"task": sys.argv[1:]}, backend="sandbox") as envs:
    try:
        envs.reset(seed=0)
    except KeyboardInterrupt:
        input()
    print(envs.get_attr("unavailable_tasks")[0])
    envs.async_reset(seed=0)
    input()
"""


def write_named_task(directory, dockerfile="FROM scratch\n", toml=""):
    """Write a task whose instruction is its name, and which is solved by creating /NAME."""
    name = directory.name
    write_task(directory, format_reward_script(f"test -e /{name}"), toml, name, f"touch /{name}")
    if dockerfile:
        (directory / "environment").mkdir()
        (directory / "environment/Dockerfile").write_text(dockerfile)
    return directory


def write_task_set(directory, names):
    for name in names:
        write_named_task(directory / name)
    return directory


def make_shells(task, env_count=1, backend="sandbox", **options):
    config = {"task": task} | options.pop("config", {})
    return agentenv.make_vec("Shell-v0", env_count, config=config, backend=backend, **options)


def make_shell(task, backend="sandbox", **options):
    config = {"task": task} | options.pop("config", {})
    return agentenv.make("Shell-v0", config=config, backend=backend, **options)


class BuildRecorder:
    """Replaces each task's build with the Debian image, so that a test controls its duration.

    A task whose name starts with `bad` fails, and one in `held_names` does not finish.
    """

    def __init__(self):
        self.image = store.find_image(require_debian_image())
        self.started_names, self.held_names, self.cancelled_names = [], set(), []

    def resolve_image(self, source):
        self.started_names.append(name := source.parent.name)
        while name in self.held_names:
            time.sleep(0.01)
            try:
                tools.raise_if_cancelled()
            except OperationCancelled:
                self.cancelled_names.append(name)
                raise
        if name.startswith("bad"):
            raise ImageError(f"{name} does not compile")
        return self.image


@pytest.fixture
def builds(monkeypatch):
    recorder = BuildRecorder()
    monkeypatch.setattr(sources, "resolve_image", recorder.resolve_image)
    return recorder


def test_first_observation_of_500_tasks_waits_for_one_image(tmp_path, builds):
    names = [f"task{index:03}" for index in range(500)]
    builds.held_names = set(names) - {"task007"}
    with make_shell(write_task_set(tmp_path, names)) as env:
        assert builds.started_names == []
        assert env.reset(seed=7)[0]["output"] == "task007"
        wait_until(lambda: len(builds.started_names) == 2)
        builds.held_names.remove(next_name := builds.started_names[1])
        assert env.reset()[1] == {"task": next_name}
        assert env.get_attr("task_names") == names
        wait_until(lambda: len(builds.started_names) == 3)
    assert builds.cancelled_names == builds.started_names[2:]


def test_what_a_guest_starts_with_does_not_depend_on_the_size_of_the_set(tmp_path):
    directories = [write_named_task(tmp_path / f"task{index}") for index in range(20)]
    (small,), (large,) = (
        plan_groups("Shell-v0", 1, {"config": {"task": directories[:count]}}) for count in (2, 20)
    )
    assert (small.pickled_factories, small.assets) == (large.pickled_factories, large.assets)


def test_wait_for_an_image_is_not_timed_and_does_not_block_other_envs(tmp_path, builds):
    builds.held_names = {"b", "c"}
    with make_shells(write_task_set(tmp_path, "abc"), 3, step_timeout=2 * TIMEOUT_SCALE) as envs:
        envs.async_reset(options={"task": ["a", "b", "c"]})
        assert envs.recv(1)[-1]["task"].tolist() == ["a"]
        wait_until(lambda: sorted(builds.started_names) == ["a", "b", "c"])
        envs.send(["echo hello"], [0])
        assert envs.recv(1)[0]["output"][0] == "hello\n"
        threading.Timer(2 * TIMEOUT_SCALE + 0.5, builds.held_names.clear).start()
        assert sorted(envs.recv(2)[-1]["task"]) == ["b", "c"]
        assert [status.restarts for status in envs.status()] == [0, 0, 0]


def test_wait_for_an_image_in_a_load_is_not_timed(tmp_path, builds, monkeypatch, caplog):
    with make_shells(write_task_set(tmp_path / "set", "ab")) as envs:
        envs.reset(seed=0)
        envs.step(["touch /a"])
        envs.save(tmp_path / "save")
    timeout = 2 * TIMEOUT_SCALE
    monkeypatch.setattr(SandboxBackend, "prepare_image", lambda *_: anyio.sleep(timeout + 1))
    with agentenv.load_vec(tmp_path / "save", step_timeout=timeout, start_timeout=timeout) as envs:
        assert envs.step(["ls /a"])[0]["output"][0] == "/a\n"
    assert "replay failed" not in caplog.text


def test_task_given_by_path_gets_the_time_that_its_grader_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_STEP_TIMEOUT_MARGIN", 0)
    timeout = 2 * TIMEOUT_SCALE
    task = write_task(tmp_path, format_reward_script(f"sleep {timeout + 0.5}"))
    with make_shell(None, config={"command_timeout": timeout}) as env:
        env.reset(options={"task": task})
        assert env.step("submit")[1] == 1 and not env.status().restarts


def test_cancelled_reset_frees_the_env_and_stops_its_build(tmp_path, builds, monkeypatch):
    monkeypatch.setattr(shared_jobs, "_ABANDON_TIMEOUT", 0.05)
    builds.held_names = {"b"}
    config = {"task": write_task_set(tmp_path, "ab")}

    async def cancel_reset():
        async with (
            agentenv.open_vec("Shell-v0", 1, config=config, backend="sandbox") as envs,
            envs.acquire() as env,
        ):
            async with anyio.create_task_group() as task_group:
                task_group.start_soon(lambda: env.reset(options={"task": "b"}))
                await anyio.to_thread.run_sync(wait_until, lambda: builds.started_names)
                task_group.cancel_scope.cancel()
            assert (await env.reset(options={"task": "a"}))[1] == {"task": "a"}
            await anyio.to_thread.run_sync(wait_until, lambda: builds.cancelled_names == ["b"])
            builds.held_names.clear()
            assert (await env.reset(options={"task": tmp_path / "b"}))[1] == {"task": "b"}

    anyio.run(cancel_reset)


def test_ctrl_c_and_close_stop_a_pull_and_do_not_set_its_task_aside(tmp_path):
    def wait_for_close(connection):
        connection.settimeout(8)  # The client's own timeout for a TLS handshake is 10 s.
        while connection.recv(4096):
            pass

    require_programs("skopeo")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30 * TIMEOUT_SCALE)
        toml = f"environment.docker_image = '127.0.0.1:{server.getsockname()[1]}/unresponsive'"
        tasks = [write_named_task(tmp_path / name, "", toml) for name in "ab"]
        argv = [sys.executable, "-c", INTERRUPTED_TRAINER, *tasks]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(argv, start_new_session=True, text=True, **pipes) as trainer:
            with server.accept()[0] as connection:
                os.killpg(trainer.pid, signal.SIGINT)  # As a terminal does.
                wait_for_close(connection)
            trainer.stdin.write("\n")
            trainer.stdin.flush()
            with server.accept()[0] as connection:
                assert trainer.communicate("\n", timeout=60)[0] == "{}\n"
                wait_for_close(connection)


def test_unbuildable_task_is_replaced_without_changing_other_seeds(tmp_path, builds, caplog):
    names = ["a", "bad", "c", "d"]
    write_task_set(tmp_path, names)

    def select_tasks(env, seeds):
        return {seed: env.reset(seed=seed)[1] for seed in seeds}

    with caplog.at_level(logging.ERROR, "agentenv"), make_shell(tmp_path) as env:
        infos = select_tasks(env, [1, 0, 2, 3, 5, 9])
        assert env.get_attr("unavailable_tasks") == {"bad": "bad does not compile"}
        with pytest.raises(agentenv.EnvError, match="'bad' is set aside: bad does not compile"):
            env.reset(options={"task": "bad"})
        assert env.reset(seed=2)[1] == {"task": "c"}
    assert caplog.text.count("task 'bad' is set aside") == 1
    assert builds.started_names.count("bad") == 2
    assert [infos[seed] for seed in (0, 2, 3)] == [{"task": "a"}, {"task": "c"}, {"task": "d"}]
    assert all(infos[seed]["skipped_tasks"] == ["bad"] for seed in (1, 5, 9))
    assert len({infos[seed]["task"] for seed in (1, 5, 9)}) > 1
    with make_shell(tmp_path) as env:
        assert select_tasks(env, [9, 3, 2, 0, 5, 1]) == infos


def test_reset_raises_if_no_image_can_be_built(tmp_path, builds):
    with (
        make_shell(write_task_set(tmp_path, ["bad1", "bad2"])) as env,
        pytest.raises(agentenv.EnvError, match=r"no task can be started.*bad1 does not compile"),
    ):
        env.reset(seed=0)


def test_evaluation_builds_ahead_and_counts_an_unbuildable_task(tmp_path, builds):
    def submit_once_all_have_started(observation):
        wait_until(lambda: len(set(builds.started_names)) == 3)
        return f"touch /{observation['output']}" if observation["output"] else "submit"

    write_task_set(tmp_path, ["a", "bad", "c", "d"])
    result = agentenv.evaluate(
        tmp_path, submit_once_all_have_started, 3, num_envs=1, backend="sandbox"
    )
    (environment,) = result["environments"]
    assert set(builds.started_names) == {"a", "bad", "c"}
    assert environment["set_aside"] == {"bad": "bad does not compile"}
    assert (environment["successes"], environment["incomplete"]) == (2, 1)
    assert environment["overall_success_rate"] == pytest.approx(2 / 3)


def test_run_fails_and_lists_an_unbuildable_task(tmp_path, builds):
    write_task_set(tmp_path / "tasks", ["bad", "good"])
    options = 'seed = 0\nconfig = {task = "tasks", max_steps = 1}'
    scenario = commands.write_scenario(tmp_path, "Shell-v0", options)
    status, result = commands.run_command("run", scenario, "--episodes", 1)
    assert (status, result["environments"][0]["set_aside"]) == (1, {"bad": "bad does not compile"})


def test_list_of_tasks_and_a_task_for_each_env(tmp_path, builds):
    tasks = [write_named_task(tmp_path / "z"), str(write_task_set(tmp_path / "set", "ab"))]
    other_task = write_named_task(tmp_path / "other")
    with make_shells(tasks, 3) as envs:
        assert envs.reset(seed=0)[1]["task"].tolist() == ["z", "a", "b"]
        observations, _ = envs.reset(seed=0, options={"task": ["b", None, other_task]})
        assert list(observations["output"]) == ["b", "a", "other"]
        options = {"task": ["a", "z", "a"], "reset_mask": np.array([False, True, False])}
        assert list(envs.reset(options=options)[0]["output"]) == ["b", "z", "other"]
        for invalid_tasks, message in [
            (["a", "b"], "expected 3 tasks, one for each env, got 2"),
            (["a", "b", "c"], "there is no task 'c'"),
            (tmp_path / "set", "there is no task.toml"),
            (write_named_task(tmp_path / "copy/a"), "two tasks are named 'a'"),
            (write_named_task(tmp_path / "plain", dockerfile=""), "has no image"),
            (
                write_named_task(tmp_path / "large", toml="environment.memory = '2G'"),
                "requests memory_mb=2048, but its guests have 1024",
            ),
            (
                write_named_task(tmp_path / "wide", toml="environment.storage = '9G'"),
                "requests disk_mb=9216",
            ),
        ]:
            with pytest.raises(agentenv.UsageError, match=message):
                envs.reset(options={"task": invalid_tasks})
        envs.step(["touch /b", "touch /b", "touch /other"])
        assert envs.step(["submit"] * 3)[1].tolist() == [1, 0, 1]
        assert envs.reset(seed=3)[1]["task"].tolist() == ["z", "a", "b"]


@pytest.mark.trainers
def test_client_of_a_server_cannot_give_a_path(tmp_path):
    client = pytest.importorskip("websockets.sync.client")
    pytest.importorskip("uvicorn")
    task = str(write_named_task(tmp_path / "unserved", dockerfile=""))
    scenario = commands.write_scenario(tmp_path, "Shell-v0", "")
    argv = [sys.executable, "-m", "agentenv", "serve", scenario, "--port=0", "--no-token", "--json"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"].replace("http", "ws")
            with client.connect(f"{url}/ws", proxy=None) as connection:
                for value in (task, [task]):
                    connection.send(json.dumps({"type": "reset", "data": {"task": value}}))
                    assert "there is no task" in json.loads(connection.recv())["data"]["message"]
        finally:
            server.terminate()


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["one", "two/a"], "two tasks are named 'a': .*one/a and .*two/a"),
        (["one", "missing"], r"config\.task\.1: there is no directory"),
        ([], r"config\.task: .*at least 1"),
    ],
)
def test_invalid_list_of_tasks_is_rejected(tmp_path, paths, message):
    for name in ("one", "two"):
        write_task_set(tmp_path / name, "a")
    with pytest.raises(agentenv.ScenarioError, match=message):
        make_shell([tmp_path / path for path in paths])


def test_task_runs_with_less_than_it_requests_only_if_that_is_overridden(tmp_path):
    config = {"task": write_named_task(tmp_path, "", "environment.memory = '2G'")}
    with pytest.raises(agentenv.ScenarioError, match="requests memory_mb=2048, but its guests"):
        plan_groups("Shell-v0", 1, {"config": config, "memory_mb": 512})
    config["override_resources"] = True
    (group,) = plan_groups("Shell-v0", 1, {"config": config, "memory_mb": 512})
    assert group.get_limits().memory_bytes == 512 << 20


def test_guest_gets_a_tasks_files_but_none_from_outside_the_set(tmp_path):
    tasks = tmp_path / "tasks"
    for name in "ab":
        write_named_task(tasks / name, dockerfile="")
    data = bytes(range(256)) * 2500
    (tasks / "a/environment/empty").mkdir(parents=True)
    (tasks / "a/environment/data").write_bytes(data)
    (tasks / "a/environment/data").chmod(0o750)
    (tasks / "a/environment/link").symlink_to("data")
    (tasks / "a/tests").rename(tasks / "shared")
    (tasks / "a/tests").symlink_to("../shared")
    (tasks / "b/tests").rename(tmp_path / "outside")
    (tasks / "b/tests").symlink_to(tmp_path / "outside")
    with make_shell(tasks) as env:
        assert env.reset(seed=1)[1] == {"task": "a", "skipped_tasks": ["b"]}
        assert "outside the task set" in env.get_attr("unavailable_tasks")["b"]
        assert env.call("get_file", "link") == data
        assert run_command(env, "touch /a; ls -F; stat -c %a data") == "data*\nempty/\nlink@\n750\n"
        assert env.step("submit")[1] == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_task_given_by_path_survives_a_kill_a_fork_and_a_save(tmp_path, builds, backend):
    tasks = write_task_set(tmp_path / "set", ["a", "bad", "c"])
    task = write_named_task(tmp_path / "other")
    with make_shells(tasks, backend=backend) as envs:
        substitute = envs.reset(seed=1)[1]["task"][0]
        envs.reset(options={"task": str(task)})
        envs.step(["touch /other"])
        kill_process(envs.status()[0].pid)
        assert "fault" not in envs.step(["true"])[-1]
        with envs.fork(2) as forks:
            assert forks.step(["submit"] * 2)[1].tolist() == [1, 1]
        envs.save(tmp_path / "save")
    builds.started_names.clear()
    with agentenv.load_vec(tmp_path / "save") as envs:
        assert envs.step(["submit"])[1].tolist() == [1]
        assert envs.reset(seed=1)[1]["task"][0] == substitute
        assert not {"other", "bad", substitute} & set(builds.started_names)
        assert envs.reset(options={"task": ["c"]})[0]["output"][0] == "c"


def test_save_keeps_the_image_that_its_task_started_with(tmp_path):
    require_programs("buildah")
    dockerfile = f"FROM {require_debian_image()}\nCOPY version /\n"
    for name in "ab":
        write_named_task(tmp_path / "set" / name, dockerfile)
    (tmp_path / "set/a/environment/version").write_text(version := str(tmp_path))
    with make_shells(tmp_path / "set") as envs:
        envs.reset(options={"task": "a"})
        envs.save(tmp_path / "save")
    assert sources.find_cached_image(tmp_path / "set/a/environment").id in store.list_pinned_ids()
    (tmp_path / "set/a/environment/version").write_text("edited")
    with agentenv.load_vec(tmp_path / "save") as envs:
        assert envs.step(["cat /version"])[0]["output"][0] == version
