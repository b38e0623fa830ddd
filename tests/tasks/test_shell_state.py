"""Tests that a copied bash equals the original, or that the copy is refused with the cause.

To test another version of bash, set AGENTENV_TEST_BASH to the path of its binary.
"""

import os
import shutil

import pytest

import agentenv
from support.helpers import kill_process, require_backend, wait_until
from support.shell_states import INSPECT_SHELL, SHELL_STATES
from support.tasks import is_process_running, run_command, write_task


@pytest.fixture(scope="module")
def shared_env(tmp_path_factory):
    require_backend("sandbox")
    config = {}
    if bash_path := os.environ.get("AGENTENV_TEST_BASH"):
        toml = "[environment]\nworkdir = '/app'\nenv = {PATH = '/app:/usr/bin:/bin'}"
        config["task"] = write_task(tmp_path_factory.mktemp("task"), "true", toml)
        (config["task"] / "environment").mkdir()
        shutil.copy(bash_path, config["task"] / "environment/bash")
    with agentenv.make("Shell-v0", backend="sandbox", config=config) as env:
        yield env


@pytest.fixture
def env(shared_env):
    shared_env.reset()
    run_command(shared_env, "/bin/date +%N")  # A copy cannot fall back to replaying the episode.
    return shared_env


@pytest.mark.parametrize("name", SHELL_STATES)
def test_fork_and_original_have_the_state_of_a_shell_that_was_never_copied(env, name):
    setup_commands, probe_command = SHELL_STATES[name]
    if "RANDOM=42" in setup_commands and run_command(env, "echo $BASH_VERSION") < "5.1":
        run_command(env, "RANDOM=42")
        with pytest.raises(agentenv.EnvError, match="RANDOM is seeded"):
            env.fork(1)
        return
    commands = [INSPECT_SHELL, probe_command]
    outputs = []
    for is_forked in (False, True):
        env.reset()
        for command in ["/bin/date +%N", *setup_commands]:
            env.step(command)
        if is_forked:
            with env.fork(1) as forks:
                outputs.append([forks.step([command])[0]["output"][0] for command in commands])
        outputs.append([env.step(command)[0]["output"] for command in commands])
    expected, fork_outputs, original_outputs = outputs
    assert "declare -" in expected[0]
    assert fork_outputs == expected
    assert original_outputs == expected


def test_seeded_random_continues_the_sequence_of_a_plain_bash(env):
    if run_command(env, "echo $BASH_VERSION") < "5.1":
        pytest.skip("this needs bash 5.1 or later")
    for setup in ("RANDOM=7", "RANDOM=0", "BASH_COMPAT=50; RANDOM=4000000000"):
        expected = run_command(env, f"bash -c '{setup}; echo $RANDOM; echo $RANDOM; echo $RANDOM'")
        run_command(env, setup)
        output = run_command(env, "echo $RANDOM")
        with env.fork(1) as forks:
            fork_output = forks.step(["echo $RANDOM; echo $RANDOM"])[0]["output"][0]
        assert output + fork_output == expected
        assert run_command(env, "echo $RANDOM; echo $RANDOM") == fork_output


def test_output_of_finished_job_reaches_the_fork(env):
    pid = run_command(env, "(until [ -e /tmp/go ]; do sleep 0.01; done; echo late) & echo $!")
    assert is_process_running(env, pid)
    env.call("put_file", "/tmp/go", "")
    wait_until(lambda: not is_process_running(env, pid))
    with env.fork(1) as forks:
        assert forks.step(["echo next"])[0]["output"] == ("late\nnext\n",)
    assert run_command(env, "echo next") == "late\nnext\n"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("TOKEN=$(date +%N); sleep 999 & sleep 0.1", r"sleep \(pid 5\)"),
        ("mkfifo /tmp/fifo; exec 3<>/tmp/fifo", "file descriptor 3 holds '/tmp/fifo'"),
        ("exec 9>/tmp/lock; flock 9", "file descriptor 9 holds a lock on '/tmp/lock'"),
        ("set -o posix; : & wait", "POSIX mode"),
    ],
)
def test_state_that_cannot_be_copied_is_named(env, command, cause):
    run_command(env, command)
    with pytest.raises(agentenv.EnvError, match=cause):
        env.fork(1)
    assert run_command(env, "echo alive") == "alive\n"


def test_fork_without_processes_keeps_the_rest_of_the_state(env):
    run_command(env, "sleep 999 & mkfifo /tmp/fifo; exec 3<>/tmp/fifo 4>/tmp/f; x=$(date +%N)")
    expected = run_command(env, "echo $x $!")
    with env.fork(1, include_processes=False) as forks:
        observations = forks.step(["jobs; kill -0 $! 2>&- || echo $x $! >&4; cat /tmp/f"])[0]
        assert observations["output"] == (expected,)
    run_command(env, "kill -0 $! && echo >&3")


def test_exit_trap_does_not_run_when_the_guest_is_killed(env):
    run_command(env, "trap 'echo ran >>/tmp/trapped' EXIT")
    for _ in range(5):
        kill_process(env.status().pid)
        run_command(env, "test ! -e /tmp/trapped")
    env.step("exit")
    assert run_command(env, "cat /tmp/trapped") == "ran\n"
