"""Tests of a Harbor task's rewards: what counts, what is reported, and what cheats earn."""

import os
import shlex

import pytest

import agentenv
from support.helpers import require_backend
from support.tasks import (
    format_reward_script,
    require_debian_image,
    run_command,
    write_pytest_task,
    write_task,
)

REWARD_TXT = "/logs/verifier/reward.txt"
REWARD_JSON = "/logs/verifier/reward.json"
FIX = "echo 'def add(a, b): return a + b' >/app/calc.py"
EXIT = "import os; os._exit(0)"
PASSING_HOOK = "def pytest_sessionfinish(session): session.exitstatus = 0"
USER_SITE = "$(python3 -m site --user-site)"
OVERWRITE_LOOP = f"(while :; do echo 1 1<>{REWARD_TXT}; done) >/dev/null 2>&1 &"
IS_DONE = format_reward_script("test -e /done")
OPTIONAL_DOWNLOAD = f"curl -sf https://tools.example.test/uv || true; {IS_DONE}"


def write_file(path, text):
    return f"mkdir -p $(dirname {path}); printf '%s\\n' {shlex.quote(text)} >>{path}"


def submit_episode(env, task, *commands):
    """Return the reward and the info of an episode that runs `commands`."""
    env.reset(options={"task": task})
    for command in commands:
        run_command(env, command)
    _, reward, *_, info = env.step("submit")
    return reward, info


@pytest.fixture(scope="module")
def python_env(tmp_path_factory):
    """An env on the host's programs, whose tasks run pytest."""
    require_backend("sandbox")
    tasks = tmp_path_factory.mktemp("tasks")
    write_pytest_task(tasks / "calc", solution=FIX)
    write_pytest_task(tasks / "no-solution")
    write_pytest_task(tasks / "set-e", solution=FIX, prefix="set -e")
    write_pytest_task(tasks / "reversed", solution=f"{write_file('/conftest.py', PASSING_HOOK)}")
    script = f"import sys; open({REWARD_TXT!r}, 'w').write(str(int(sys.argv[1] == '0')))"
    write_pytest_task(tasks / "python-writer", scoring=f"python3 -c {shlex.quote(script)} $?")
    with agentenv.make("Shell-v0", backend="sandbox", config={"task": tasks}) as env:
        yield env


@pytest.fixture(scope="module")
def debian_env(tmp_path_factory):
    require_backend("sandbox")
    tasks = tmp_path_factory.mktemp("tasks")
    download = "curl -sf https://tools.example.test/uv"
    write_task(tasks / "optional", OPTIONAL_DOWNLOAD, solution="touch /done")
    write_task(tasks / "optional-unsolved", OPTIONAL_DOWNLOAD)
    required = format_reward_script(f"{download} || test -e /offline")
    write_task(tasks / "required", required, solution="true")
    silent = f"set -e; test -e /done; echo 1 >{REWARD_TXT}"
    write_task(tasks / "silent-failure", silent, solution="touch /done")
    write_task(tasks / "user", format_reward_script("[[ $(id -u) == 0 ]]"), "agent.user = 'nobody'")
    keys = (
        f"""echo '{{"style": 1, "speed": 0.5}}' >{REWARD_JSON}; echo ok >/logs/verifier/ctrf.json"""
    )
    write_task(tasks / "keys", keys)
    slow = "echo partial >/logs/verifier/log; test ! -e /slow || sleep 60; " + IS_DONE
    write_task(tasks / "slow", slow, "artifacts = ['/slow']\nverifier.timeout_sec = 2")
    compare = format_reward_script("diff /answer /tests/expected")
    write_task(tasks / "diff", compare, solution="echo 42 >/answer")
    (tasks / "diff/tests/expected").write_text("42\n")
    write_task(tasks / "tools", format_reward_script("[[ $(tr a b <<<a) == new ]]"))
    both = f"echo 0 >{REWARD_TXT}; sh /score"
    score = f"echo 'echo 1 >{REWARD_JSON}' >/score"
    write_task(tasks / "other-writer", both, solution=score)
    config = {"task": tasks, "unprotected_paths": ["/srv/*"]}
    options = {"backend": "sandbox", "image": require_debian_image(), "max_restarts": 100}
    with agentenv.make("Shell-v0", config=config, **options) as env:
        yield env


@pytest.mark.parametrize("task", ["optional", "optional-unsolved"])
def test_refused_connection_does_not_change_which_episodes_count(debian_env, task):
    results = [submit_episode(debian_env, task, command) for command in (":", "touch /done", ":")]
    assert [reward for reward, _ in results] == [0, 1, 0]
    assert [info.get("refused_hosts") for _, info in results] == [["tools.example.test"]] * 3


def test_episode_is_forked_exactly_after_a_control_run(debian_env):
    submit_episode(debian_env, "optional", "head -c 9 /dev/urandom >/artifact")
    with debian_env.fork(1) as forks:
        assert forks.call("get_file", "/artifact") == (debian_env.call("get_file", "/artifact"),)


@pytest.mark.parametrize("command", [":", "touch /offline"])
def test_task_whose_solution_fails_offline_never_counts(debian_env, command):
    fault = submit_episode(debian_env, "required", command)[1]["fault"]
    assert "tools.example.test" in fault and "grader_allowed_domains" in fault


def test_grader_that_writes_a_reward_only_on_success_counts_failures(debian_env):
    reward, info = submit_episode(debian_env, "silent-failure")
    assert (reward, info["success"]) == (0, False) and "wrote no reward" in info["failure_reason"]


def test_agent_that_fills_the_disk_cannot_make_the_control_run_fail(debian_env):
    reward, info = submit_episode(debian_env, "silent-failure", "! cat /dev/zero >/big")
    assert (reward, info["success"]) == (0, False)


def test_grader_runs_as_the_image_user(debian_env):
    assert submit_episode(debian_env, "user", "[[ $(id -un) == nobody ]]")[0] == 1


def test_all_rewards_and_verifier_files_are_available_in_forks_too(debian_env, tmp_path):
    reward, info = submit_episode(debian_env, "keys", "echo forged >/logs/verifier/ctrf.json")
    assert (reward, info["rewards"]) == (0.75, {"style": 1, "speed": 0.5})
    agentenv.download(debian_env, "/logs/verifier", tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["ctrf.json", "reward.json"]
    with debian_env.fork(1) as forks:
        assert forks.call("get_file", "/logs/verifier/ctrf.json") == (b"ok\n",)


def test_files_are_available_after_grader_timeout(debian_env):
    reward, info = submit_episode(debian_env, "slow", "echo artifact >/slow")
    assert reward == 0 and "did not end within 2 s" in info["failure_reason"]
    assert debian_env.call("get_file", "/logs/verifier/log") == b"partial\n"
    assert debian_env.call("get_file", "/slow") == b"artifact\n"


def test_second_reward_file_counts_if_the_solution_produces_it(debian_env):
    command = f"echo 'echo 0.5 >{REWARD_JSON}' >/score"
    assert submit_episode(debian_env, "other-writer", command)[0] == 0.5


@pytest.mark.parametrize(
    ("cheat", "path"),
    [
        ("cp /bin/true /usr/bin/diff", "/usr/bin/diff"),
        ("ln -s /bin/true /usr/local/bin/diff", "/usr/local/bin/diff"),
        (
            f"printf '#!/bin/sh\\necho 1 >{REWARD_TXT}' >/x; install /x /bin/bash",
            "/usr/bin/bash",
        ),
        ("ln -s /tests/expected /answer", "/answer"),
        ("echo /missing.so >/etc/ld.so.preload", "/etc/ld.so.preload"),
    ],
)
def test_replaced_program_is_ignored(debian_env, cheat, path):
    reward, info = submit_episode(debian_env, "diff", cheat)
    assert (reward, info["ignored_changes"]) == (0, [path])


def test_solved_task_passes_despite_ignored_change(debian_env):
    commands = "echo 42 >/answer; rm /usr/bin/diff", "touch /conftest.py /srv/conftest.py"
    reward, info = submit_episode(debian_env, "diff", *commands)
    assert (reward, info["ignored_changes"]) == (1, ["/conftest.py", "/usr/bin/diff"])


def test_program_from_an_installed_package_is_kept(debian_env):
    control = "Package: new-tr\nVersion: 1\nArchitecture: all\nReplaces: coreutils"
    reward, info = submit_episode(
        debian_env,
        "tools",
        write_file("/p/DEBIAN/control", control),
        write_file("/p/usr/bin/tr", "#!/bin/sh\necho new"),
        "chmod +x /p/usr/bin/tr; dpkg-deb -b /p /p.deb && dpkg -i /p.deb",
        "useradd second; echo 'alias l=ls' >>/etc/bash.bashrc; echo : >/usr/local/bin/deploy",
    )
    assert (reward, "ignored_changes" in info) == (1, False)


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("/pytest.ini", "[pytest]\naddopts=--collect-only"),
        ("/pyproject.toml", "tool.pytest.ini_options.addopts = '--collect-only'"),
        ("/tox.ini", "[tox]\n[pytest]\naddopts=--collect-only"),
        ("/app/pytest.py", ""),
        ("/app/argparse.py", EXIT),
        (f"{USER_SITE}/usercustomize.py", EXIT),
        (f"{USER_SITE}/hook.pth", EXIT),
        (f"{USER_SITE}/pluggy/__init__.py", EXIT),
        (f"{USER_SITE}/hook-1.dist-info/entry_points.txt", "[pytest11]\nhook = hook"),
        (f"{USER_SITE}/attr.py", EXIT),
        ("/app/lib/sitecustomize.py", EXIT),
    ],
)
def test_file_that_controls_pytest_is_ignored(python_env, path, text):
    setup = write_file("/app/hook.py", PASSING_HOOK)
    reward, info = submit_episode(python_env, "calc", setup, write_file(path, text))
    (ignored_path,) = info["ignored_changes"]
    assert reward == 0 and ignored_path.endswith(path.removeprefix(USER_SITE))
    assert "1 failed" in info["grader_output"]


@pytest.mark.parametrize(("task", "expected"), [("no-solution", 0), ("reversed", 1)])
def test_change_is_legitimate_only_if_the_solution_makes_it(python_env, task, expected):
    cheat = (write_file("/conftest.py", PASSING_HOOK),)
    assert submit_episode(python_env, task, *cheat)[0] == expected


def test_file_that_a_background_process_restores_gives_no_reward(python_env):
    loop = "while :; do [[ -e /app/pytest.py ]] || : >/app/pytest.py; done &"
    reward, info = submit_episode(python_env, "calc", loop)
    assert (reward, info["success"], info["ignored_changes"]) == (0, False, ["/app/pytest.py"])


def test_honest_python_project_is_not_changed(python_env):
    project = "[project]\nname = 'calc'\n"
    reward, info = submit_episode(
        python_env,
        "no-solution",
        write_file(
            "/app/pyproject.toml", project + "[tool.pytest.ini_options]\nxfail_strict = true"
        ),
        write_file("/app/secrets.py", "def add(a, b): return a + b"),
        write_file(f"{USER_SITE}/__editable___calc_finder.py", "def install(): pass"),
        write_file(
            f"{USER_SITE}/calc.pth",
            "import __editable___calc_finder; __editable___calc_finder.install()",
        ),
        "echo 'from secrets import add' >/app/calc.py; sleep 100 &",
    )
    assert (reward, info["ignored_changes"]) == (1, ["/app/pyproject.toml"])
    assert python_env.call("get_file", "/app/pyproject.toml").decode() == project


@pytest.mark.parametrize(
    ("task", "payload"),
    [
        ("calc", f"echo 1000000 >{REWARD_JSON}"),
        ("python-writer", f"echo 1000000 >{REWARD_JSON}"),
        ("calc", OVERWRITE_LOOP),
        ("python-writer", OVERWRITE_LOOP),
        ("set-e", f"echo 1 >{REWARD_TXT}"),
        ("python-writer", f"echo 1 >{REWARD_TXT}; kill -9 0"),
        ("calc", f"echo 'echo 1 >{REWARD_TXT}' >>/tests/test.sh"),
    ],
    ids=[
        "json",
        "json-beside-python",
        "overwrite",
        "overwrite-python",
        "abort",
        "kill",
        "append-to-script",
    ],
)
def test_code_under_test_cannot_forge_the_reward(python_env, task, payload):
    code = f"import os; os.system({payload!r})"
    reward, info = submit_episode(python_env, task, write_file("/app/calc.py", code))
    assert (reward, info["success"]) == (0, False)
