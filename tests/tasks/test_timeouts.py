"""The timeout of one command, and of one episode."""

import time

import anyio
import numpy as np
import pytest

import agentenv
from agentenv.recovery import log
from support.helpers import TIMEOUT_SCALE, kill_process
from support.tasks import (
    format_reward_script,
    require_programs,
    run_command,
    run_host_server,
    write_task,
)

pytestmark = pytest.mark.timeout(60 * TIMEOUT_SCALE)
UNIT = 0.25 * TIMEOUT_SCALE  # Seconds.
GRADER = format_reward_script("test -e /done")


def format_episode_note(timeout):
    return f"[stopped after {timeout:g} s in total (episode_timeout)]"


def test_command_timeout_replaces_the_default_and_extends_step_timeout(backend):
    options = {"step_timeout": 4 * UNIT, "config": {"command_timeout": 2 * UNIT}}
    with agentenv.make("Shell-v0", backend=backend, **options) as env:
        env.reset()
        action = {"command": f"x=kept; sleep {6 * UNIT}; echo done", "timeout": np.int64(1000)}
        with env.fork(1) as forks:
            forks.send([action])
            *_, frame = forks._controller.guest_handles[0].connection.pending[-1]
            assert log.get_extra_step_seconds(frame) == 1000  # A replay gets that time too.
        assert run_command(env, action) == "done\n"
        observation, *_ = env.step({"command": "sleep 1000", "timeout": 0.1})
        assert observation["exit_code"] == 124
        assert observation["output"].endswith("[stopped after 0.1 s (timeout)]\n")
        for timeout in (0, -1, float("nan"), float("inf"), 10**400, True, "5"):
            with pytest.raises(agentenv.UsageError, match="env 0 must have a positive, finite"):
                env.step({"command": "x=lost", "timeout": timeout})
        for action in ({"timeout": 1}, {"command": 1}, {"command": "x=lost", "timout": 1}):
            with pytest.raises(agentenv.UsageError, match="only other form is"):
                env.step(action)
        assert run_command(env, {"command": "echo $x"}) == "kept\n"
        assert env.status().restarts == 0


def test_agent_timeout_counts_only_actions_and_survives_copies(backend, tmp_path):
    task = write_task(tmp_path / "task", GRADER, f"agent.timeout_sec = {6 * UNIT}")
    note = format_episode_note(6 * UNIT)
    # It finishes only if the time of the first command has been forgotten.
    last_command = f"sleep {4 * UNIT}; rm /done"
    with agentenv.make_vec("Shell-v0", 1, backend=backend, config={"task": task}) as envs:
        envs.reset()
        envs.step([f"touch /done; sleep {3 * UNIT}"])
        envs.save(tmp_path / "save")
        with envs.fork(1) as fork, agentenv.load_vec(tmp_path / "save") as loaded:
            kill_process(envs.status()[0].pid)
            time.sleep(3 * UNIT)  # The trainer's own time does not count.
            copies = (envs, fork, loaded)
            for copy in copies:
                assert not copy.step(["true"])[3]
                copy.send([last_command])
            for copy in copies:
                observation, reward, terminated, truncated, info = copy.recv()
                assert observation["output"][0].endswith(f"{note}\n")
                assert (reward, terminated, truncated, info["success"]) == (1, False, True, True)
        envs.step([None])  # The autoreset starts a new clock.
        assert envs.step([last_command])[0]["exit_code"] == 1


def test_each_step_of_a_task_has_its_own_timeout_unless_config_replaces_it(backend, tmp_path):
    task = tmp_path / "task"
    for name in ("first", "second"):
        write_task(task / "steps" / name, GRADER, instruction=f"The {name} step.")
    (task / "task.toml").write_text(
        f"agent.timeout_sec = {UNIT}\n"
        f"steps = [{{name = 'first'}}, {{name = 'second', agent.timeout_sec = {3 * UNIT}}}]"
    )
    with agentenv.make("Shell-v0", backend=backend, config={"task": task}) as env:
        env.reset()
        observation, _, _, truncated, _ = env.step("sleep 1000")
        assert observation["output"].endswith(f"{format_episode_note(UNIT)}\nThe second step.")
        assert not truncated
        run_command(env, "touch /done")
        observation, reward, _, truncated, info = env.step("sleep 1000")
        assert format_episode_note(3 * UNIT) in observation["output"]
        assert (reward, truncated, info["failure_reason"]) == (0.5, True, "episode_timeout")
    config = {"task": task, "episode_timeout": None}
    with agentenv.make("Shell-v0", backend=backend, config=config) as env:
        env.reset()
        assert run_command(env, f"sleep {1.2 * UNIT}") == ""


def test_evaluation_scores_an_episode_whose_time_is_up(backend, tmp_path):
    config = {"task": write_task(tmp_path / "task", GRADER), "episode_timeout": 3 * UNIT}
    action = {"command": "touch /done; sleep 1000", "timeout": 2000}
    result = agentenv.evaluate(
        "Shell-v0", lambda observation: action, episodes=1, backend=backend, config=config
    )
    assert result["environments"][0]["success_rate"] == 1


def test_episode_timeout_stops_a_rest_request_and_grades(backend):
    require_programs("/usr/bin/python3")
    service = "mkfifo hang; python3 -m http.server $PORT"
    config = {"service": service, "grader": "echo 0.5", "episode_timeout": UNIT}
    with agentenv.make("RestAPI-v0", backend=backend, config=config) as env:
        env.reset()
        observation, reward, _, truncated, info = env.step("GET /hang")
        assert observation["body"] == format_episode_note(UNIT)
        assert (reward, truncated, info["failure_reason"]) == (0.5, True, "episode_timeout")


def test_episode_timeout_stops_a_page_load(backend):
    require_programs("chromium-headless-shell")
    with run_host_server() as server:
        config = {"timeout": 1000, "episode_timeout": UNIT, "allowed_domains": [server.address]}
        with agentenv.make("WebBrowser-v0", backend=backend, config=config) as env:
            env.reset()
            _, reward, _, truncated, info = env.step(f"goto {server.url}/hang")
            assert (reward, truncated, info["failure_reason"]) == (0, True, "episode_timeout")


def test_acquired_env_takes_a_timeout_and_transfers_files(backend, tmp_path):
    (tmp_path / "source").write_text("contents")

    async def transfer_file():
        async with agentenv.open_vec("Shell-v0", 1, backend=backend) as envs, envs.acquire() as env:
            await env.reset()
            await agentenv.upload(env, tmp_path / "source", "/file")
            await env.step(
                {"command": "tr a-z A-Z </file >/upper; sleep 1000", "timeout": 3 * UNIT}
            )
            await agentenv.download(env, "/upper", tmp_path / "target")

    anyio.run(transfer_file)
    assert (tmp_path / "target").read_text() == "CONTENTS"
