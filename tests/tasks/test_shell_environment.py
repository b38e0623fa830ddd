"""Tests of a shell's startup files, system files, limit notes and argument checks."""

import os

import pytest

import agentenv
from support.helpers import require_backend
from support.tasks import format_reward_script, require_debian_image, run_command, write_task


@pytest.fixture(scope="module")
def shared_env():
    require_backend("sandbox")
    options = {"image": require_debian_image(), "env_vars": {"PATH": "/image/bin:/usr/bin"}}
    with agentenv.make("Shell-v0", backend="sandbox", **options) as env:
        yield env


@pytest.fixture
def env(shared_env):
    shared_env.reset()
    return shared_env


@pytest.mark.parametrize("path", ["/etc/profile.d/conda.sh", "/root/.bashrc"])
def test_shell_has_environment_of_login_shell(env, path):
    profile = """[ -z "$PS1" ] && return
        echo banner; alias cat=false; cd /var; conda() { echo active; }
        export PATH=/conda/bin:$PATH:/last; echo read >>/count"""
    env.call("put_file", path, profile)
    inspect = "conda; echo $PATH $PWD; cat /count"
    expected = "active\n/conda/bin:/image/bin:/usr/bin:/last /\nread\n"
    with env.fork(1) as forks:
        assert forks.step([inspect])[0]["output"] == (expected,)
    assert run_command(env, inspect) == expected
    with env.fork(1) as forks:
        assert forks.step([inspect])[0]["output"] == (expected,)


def test_startup_file_that_exits_is_skipped(env):
    env.call("put_file", "/root/.bash_profile", "exit 1")
    output = run_command(env, "echo alive")
    assert output.startswith("alive\n[") and "startup files" in output


def test_container_has_hostname_and_cpu_information(env):
    assert run_command(env, "cat /etc/hostname; hostname") == "agentenv\nagentenv\n"
    assert int(run_command(env, "lscpu -p=cpu | grep -vc '#'")) == os.cpu_count()
    assert env.step("touch /sys/new")[0]["exit_code"]


def test_error_text_does_not_cause_a_limit_note(env):
    text = "MemoryError, No space left, fork: retry, Killed"
    assert env.step(f"echo {text}; false")[0]["output"] == f"{text}\n"


def test_invalid_argument_is_a_usage_error_and_keeps_the_episode(tmp_path):
    require_backend("sandbox")
    write_task(tmp_path / "build", format_reward_script("test -e /done"))
    options = {"backend": "sandbox", "config": {"task": tmp_path}}
    with agentenv.make("Shell-v0", **options) as env:
        env.reset()
        run_command(env, "touch /done")
        with pytest.raises(agentenv.UsageError, match=r"no task 'biuld'.*'build'"):
            env.reset(options={"task": "biuld"})
        with pytest.raises(agentenv.UsageError, match="only reset option is 'task', got 'name'"):
            env.reset(options={"name": "build"})
        with pytest.raises(agentenv.UsageError, match="must be a str, got 3"):
            env.step(3)
        with env.fork(1) as forks:
            for call in (forks.step, forks.send):
                with pytest.raises(agentenv.UsageError, match="must be a str, got b'ls'"):
                    call([b"ls"])
            assert forks.step(["submit"])[1] == 1
            assert forks.step([None])[0]["output"] == ("Do it.\n",)
        assert (env.step("submit")[1], env.status().restarts) == (1, 0)
