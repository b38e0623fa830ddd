"""Tests of Harbor's health checks, separate verifiers and multi-step tasks."""

import os

import pytest

import agentenv
from support.helpers import build_unprivileged_prefix, kill_process, require_backend, run_script
from support.tasks import (
    format_reward_script,
    require_programs,
    run_command,
    write_task,
)

STEPS_TOML = """
environment.workdir = "/app"
verifier.env = {COLOR = "red", SHAPE = "round"}
[[steps]]
name = "first"
{gate}
[[steps]]
name = "second"
agent.user = "nobody"
verifier.env.COLOR = "blue"
healthcheck = {command = "test -e ready", interval_sec = 0.05, retries = 200}
[[steps]]
name = "third"
verifier.environment_mode = "separate"
artifacts = ["/tmp/third"]
"""
SEPARATE_TOML = """
artifacts = [{source = "/out", exclude = ["*.tmp"]}, "/collected", "/absent"]
[verifier]
environment_mode = "separate"
collect = [{command = "cp /state /collected"}]
"""


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_steps_task(directory, gate="", strategy="mean"):
    toml = f"multi_step_reward_strategy = '{strategy}'" + STEPS_TOML.replace("{gate}", gate)
    second_test = "test -e /tmp/second -a $COLOR$SHAPE = blueround && test -e /tests/shared"
    files = {
        "task.toml": toml,
        "tests/shared": "",
        "tests/test.sh": format_reward_script("test -e /tmp/first"),
        "steps/second/tests/test.sh": format_reward_script(second_test),
        "steps/second/workdir/setup.sh": "test ! -e /broken || exit 3; echo prepared >/tmp/setup",
        "steps/second/workdir/ready": "",
        "steps/third/tests/test.sh": format_reward_script("test -e /tmp/third -a ! -e /tmp/first"),
    }
    for name in ("first", "second", "third"):
        files[f"steps/{name}/instruction.md"] = f"Do the {name}."
        files[f"steps/{name}/solution/solve.sh"] = f"touch /tmp/{name}"
    write_files(directory, files)


def write_image_context(directory, instructions):
    """Write the Dockerfile of a small image, whose programs come from a mount of /usr."""
    passwd = "root:x:0:0::/:/bin/bash\nnobody:x:65534:65534::/:/bin/bash\n"
    dockerfile = f"FROM scratch\nCOPY root /\n{instructions}"
    write_files(directory, {"Dockerfile": dockerfile, "root/etc/passwd": passwd})
    for name in ("bin", "lib", "lib64"):
        (directory / "root" / name).symlink_to(f"usr/{name}")


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    require_backend("sandbox")
    require_programs("buildah")
    tasks = tmp_path_factory.mktemp("tasks")
    write_steps_task(tasks / "steps")
    write_steps_task(tasks / "gated", gate="min_reward = 1")
    write_steps_task(tasks / "final", strategy="final")
    copied = "[[ $(echo /out/* /logs/artifacts/*) == '/out/answer /logs/artifacts/log' ]]"
    is_isolated = (
        "test ! -e /state && grep -q live /collected && ! grep -qs '50[0]' /proc/*/cmdline"
    )
    write_task(
        tasks / "separate", format_reward_script(f"{copied} && {is_isolated}"), SEPARATE_TOML
    )
    own_test = format_reward_script("test -e /only-in-verifier && diff /answer /tests/expected")
    toml = "artifacts = ['/answer']\nverifier.environment_mode = 'separate'"
    write_task(tasks / "own-image", own_test, toml)
    write_files(tasks / "own-image/tests", {"expected": "42\n"})
    copies = "COPY test.sh expected /tests/\nCOPY expected /only-in-verifier"
    write_image_context(tasks / "own-image/tests", copies)
    health_check = "[environment.healthcheck]\ncommand = 'cat /ready'\ninterval_sec = 0.05\n"
    write_task(tasks / "healthy", "true", f"agent.user = 'nobody'\n{health_check}retries = 200")
    entrypoint = '["sh", "-c", "sleep 0.3; id -un >/user; mv /user /ready; exec $0 \\"$@\\""]'
    write_image_context(tasks / "healthy/environment", f"ENTRYPOINT {entrypoint}")
    config = {"task": tasks, "max_steps": 8}
    with agentenv.make(
        "Shell-v0", backend="sandbox", config=config, mounts={"/usr": "/usr"}
    ) as shell:
        yield shell


def run_actions(env, task, *actions):
    """Return the reward and the info of the last action, which must end the episode."""
    if task:
        env.reset(options={"task": task})
    *_, (_, reward, terminated, truncated, info) = map(env.step, actions)
    assert terminated or truncated
    return reward, info


def test_reset_waits_for_health_check_of_entrypoint_that_runs_as_image_user(env):
    env.reset(options={"task": "healthy"})
    assert run_command(env, "cat /ready; id -un") == "root\nnobody\n"


def test_separate_verifier_gets_only_the_artifacts(env):
    command = (
        "mkdir /out; touch /out/{answer,a.tmp} /logs/artifacts/log; ln -s /tests/test.sh /out/link;"
        "echo live >/state; sleep 500 &"
    )
    assert run_actions(env, "separate", command, "submit")[0] == 1
    assert env.call("get_file", "/collected") == b"live\n"


@pytest.mark.parametrize(("answer", "expected"), [(42, 1), (41, 0)])
def test_separate_verifier_uses_its_own_image(env, answer, expected):
    command = f"test ! -e /tests/expected && echo {answer} >/answer"
    assert run_actions(env, "own-image", command, "submit")[0] == expected


def test_steps_run_in_order_and_survive_a_fork_and_a_kill(env):
    assert env.reset(options={"task": "steps"})[0]["output"] == "Do the first."
    run_command(env, "touch /tmp/first")
    assert run_command(env, "submit") == "Do the second."
    inspect = "id -un; cat /tmp/setup; ls -A /tests /logs/verifier | wc -w"
    assert run_command(env, inspect) == "nobody\nprepared\n2\n"
    with env.fork(1) as forks:
        for action in ("[[ $(id -un) == nobody ]] && touch /tmp/second", "submit", "submit"):
            rewards = forks.step([action])[1]
        assert rewards[0] == pytest.approx(2 / 3)
    kill_process(env.status().pid)
    assert run_command(env, "submit") == "Do the third."
    reward, info = run_actions(env, None, "touch /tmp/third", "submit")
    assert reward == info["rewards"]["reward"] == pytest.approx(2 / 3)
    assert [values["reward"] for values in info["step_rewards"].values()] == [1, 0, 1]


@pytest.mark.parametrize(
    ("task", "actions", "expected"),
    [
        ("gated", ["submit"], 0),
        ("final", ["touch /tmp/third", "submit", "submit", "submit"], 1),
        ("steps", ["touch /tmp/first", *[":"] * 7], 1 / 3),
        ("steps", ["touch /tmp/first /broken", "submit"], 1 / 3),
    ],
    ids=["min-reward", "final-strategy", "max-steps", "agent-breaks-setup"],
)
def test_reward_of_multi_step_task(env, task, actions, expected):
    reward, info = run_actions(env, task, *actions)
    assert (reward, info["success"]) == (pytest.approx(expected), expected == 1)


def test_failing_health_check_is_a_task_error(tmp_path):
    require_backend("sandbox")
    write_task(tmp_path, "true", "environment.healthcheck = {command = 'ls /no', interval_sec = 0}")
    with (
        agentenv.make("Shell-v0", backend="sandbox", config={"task": tmp_path}) as shell,
        pytest.raises(agentenv.EnvError, match="health check `ls /no` exited with status 2"),
    ):
        shell.reset()


@pytest.mark.skipif(os.geteuid() != 0, reason="changing user needs root")
def test_unprivileged_user_gets_control_runs_and_separate_verifier(tmp_path):
    require_backend("sandbox")
    toml = "artifacts = ['/app']\nverifier.environment_mode = 'separate'"
    test = format_reward_script("test -e /app/conftest.py -a ! -e /app/pytest.ini")
    task = write_task(tmp_path / "task", test, toml, solution="mkdir /app; touch /app/conftest.py")
    source = f"""
        import agentenv
        with agentenv.make("Shell-v0", backend="sandbox", config=dict(task={str(task)!r})) as env:
            env.reset()
            env.step("mkdir /app; touch /app/conftest.py /app/pytest.ini")
            _, reward, *_, info = env.step("submit")
            print(reward, info["ignored_changes"])
    """
    env_vars = {"AGENTENV_IMAGES": str(tmp_path / "images")}
    output = run_script(source, *build_unprivileged_prefix(tmp_path), env=env_vars)
    assert output == "1.0 ['/app/pytest.ini']\n"
