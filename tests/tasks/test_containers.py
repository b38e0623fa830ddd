"""Conformance tests of the task container. The tests of each backend share one guest."""

import logging
import time
from types import SimpleNamespace

import pytest

import agentenv
from support.helpers import (
    TIMEOUT_SCALE,
    assert_no_leaks,
    get_log_segments,
    kill_process,
    require_backend,
    wait_until,
)
from support.tasks import (
    BACKENDS,
    format_reward_script,
    require_debian_image,
    run_command,
    run_host_server,
    write_task,
)

pytestmark = pytest.mark.timeout(120 * TIMEOUT_SCALE)
MEMORY_MB, DISK_MB, MAX_PROCESSES = 256, 16, 40
COMMAND_TIMEOUT = 2.0 * TIMEOUT_SCALE
REWARD_TXT = "/logs/verifier/reward.txt"
REWARD_JSON = "/logs/verifier/reward.json"


def write_tasks(directory, grader_server):
    tests = {
        "answer": format_reward_script("[[ $(cat /answer) == 42 ]]"),
        "daemon": format_reward_script(
            "kill -0 $(cat /pid) && curl -sf localhost && curl -sf shop.test"
        ),
        "slow": "sleep 0.5; " + format_reward_script("false") + "; sleep 0.5",
        "json": f'echo 0 >{REWARD_TXT}; echo \'{{"reward": 0.25, "more": 1}}\' >{REWARD_JSON}',
        "silent": "echo oops",
        "nan": f"echo NaN >{REWARD_TXT}",
        "downloads": format_reward_script("curl -sf https://tools.example.test/uv"),
        "grader-network": format_reward_script(
            f"sleep 0.5; curl -sf {grader_server.url}/for-the-grader"
        ),
        "runs-agents-script": format_reward_script("sh /script"),
    }
    for name, test in tests.items():
        write_task(
            directory / name,
            test,
            f"verifier.timeout_sec = {20 * TIMEOUT_SCALE}",
            solution="echo 42 >/answer",
        )


@pytest.fixture(scope="module", params=BACKENDS)
def testbed(request, tmp_path_factory):
    require_backend(request.param)
    tasks, data = tmp_path_factory.mktemp("tasks"), tmp_path_factory.mktemp("data")
    (data / "table").write_text("mounted")
    (data / "table").chmod(0o600)
    image = require_debian_image()
    with run_host_server() as allowed, run_host_server() as blocked, run_host_server() as grader:
        write_tasks(tasks, grader)
        with (
            assert_no_leaks(),
            agentenv.make(
                "Shell-v0",
                backend=request.param,
                image=image,
                config={"task": tasks, "command_timeout": COMMAND_TIMEOUT},
                memory_mb=MEMORY_MB,
                disk_mb=DISK_MB,
                max_processes=MAX_PROCESSES,
                max_restarts=100,
                start_timeout=60 * TIMEOUT_SCALE,
                mounts={"/data": data},
                env_vars={"GREETING": "it's $HOME"},
                allowed_domains=[
                    allowed.address,
                    "example.com",
                ],
                grader_allowed_domains=[grader.address],
            ) as env,
        ):
            yield SimpleNamespace(
                env=env,
                backend=request.param,
                allowed_server=allowed,
                blocked_server=blocked,
                grader_server=grader,
            )


@pytest.fixture
def env(testbed):
    testbed.env.reset(seed=0, options={"task": "answer"})
    return testbed.env


def format_perl_server(setup, per_request):
    """Return the command of a server that responds with the number of earlier requests."""
    return f"""perl -MIO::Socket::INET -e '
        $s = IO::Socket::INET->new(LocalPort => $ENV{{PORT}} // 80, Listen => 1); {setup};
        while ($c = $s->accept) {{
            sysread $c, $_, 999; {per_request};
            print $c qq(HTTP/1.0 200 OK\\r\\n\\r\\n), $n++; close $c
        }}'"""


def submit_episode(env, task=None, *commands):
    """Reset to `task` if given, run `commands`, and return the result of `submit`."""
    if task:
        env.reset(options={"task": task})
    for command in commands:
        env.step(command)
    return env.step("submit")[1:]


def test_shell_keeps_state_and_handles_any_text(env):
    run_command(env, "cd /tmp; word='größe 🙂'; shout() { echo \"$1!\"; }")
    assert env.step("false")[0] == {"output": "", "exit_code": 1}
    output = run_command(env, "echo $? $PWD $GREETING; shout \"$word\"; printf '\\xff' >&2")
    assert output == "1 /tmp it's $HOME\ngröße 🙂!\n\ufffd"
    assert run_command(env, "read -r line || echo end of input") == "end of input\n"


def test_background_process_survives_and_does_not_block_step(env):
    assert run_command(env, "nohup sh -c 'sleep 500 &'") == ""
    assert run_command(env, "pgrep -cf '^sleep 500'") == "1\n"


@pytest.mark.parametrize(
    "command", ["sleep 500", "while :; do :; done", "trap '' INT; while :; do sleep 9; done"]
)
def test_command_times_out_and_shell_survives(env, command):
    run_command(env, "cd /etc; kept=yes; sleep 400 &")
    observation = env.step(f"echo started; {command}; echo continued")[0]
    assert observation["exit_code"] == 124 and "command_timeout" in observation["output"]
    assert (
        observation["output"].startswith("started\n") and "continued" not in observation["output"]
    )
    assert (
        run_command(env, "echo $PWD $kept; pgrep -a sleep | cut -d' ' -f3")
        == "/etc yes\ninfinity\n400\n"
    )


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("echo 'open", "unexpected EOF"),
        ("exit 3", "exited with status 3"),
        ("kill -9 -1 $$", "137"),
    ],
)
def test_shell_is_usable_after_syntax_error_or_exit(env, command, expected):
    assert expected in env.step(command)[0]["output"]
    assert run_command(env, "echo fine") == "fine\n"


def test_long_output_keeps_head_and_tail(env):
    size = (1 << 30) if TIMEOUT_SCALE == 1 else (1 << 22)
    env.reset(seed=0)
    output = env.step(f"echo first; head -c {size} /dev/zero; echo last")[0]["output"]
    assert output.startswith("first\n") and "bytes cut" in output and len(output) < 66_000
    assert output.endswith(("last\n", "(command_timeout)]\n"))


@pytest.mark.cgroup_v2
def test_reached_limits_are_reported_and_are_not_faults(env):
    restarts = env.status().restarts
    assert run_command(env, "ulimit -Hu") == f"{MAX_PROCESSES}\n"
    assert f"disk_mb = {DISK_MB}" in env.step("cat /dev/zero >/big")[0]["output"]
    assert int(run_command(env, "stat -c %s /big; rm /big")) <= 1.1 * (DISK_MB << 20)
    memory_hog = f"perl -e '$x = 1 x ({MEMORY_MB} << 20); $y = $x . 2; sleep 60'"
    assert f"memory_mb = {MEMORY_MB}" in env.step(memory_hog)[0]["output"]
    # The note depends on the count at the end of a step, which a fork bomb alone does not fix.
    sleepers = f"for i in {{1..{MAX_PROCESSES - 4}}}; do sleep 600 & done"
    for command in (sleepers, "bomb() { bomb | bomb & }; bomb; sleep 1"):
        assert f"max_processes = {MAX_PROCESSES}" in env.step(command)[0]["output"]
    reward, terminated, _, info = submit_episode(env)
    assert (reward, terminated, "fault" in info) == (0, True, False)
    assert env.status().restarts == restarts


def test_reset_creates_clean_container(env):
    run_command(env, "touch /new; rm /etc/debian_version; export LEFT=over; sleep 500 &")
    assert env.reset(options={"task": "answer"}) == (
        {"output": "Do it.\n", "exit_code": 0},
        {"task": "answer"},
    )
    run_command(
        env, "[[ ! -e /new && -e /etc/debian_version && -z $LEFT ]] && ! pgrep -f 'sleep 50[0]'"
    )


@pytest.mark.smoke
def test_commands_are_confined_to_container(env):
    matches = run_command(
        env, "find / /dev -xdev -name test.sh -o -name solve.sh -o -name agentenv -o -type b"
    )
    assert matches == ""
    for command in (
        "ls /tests",
        "ls /proc/1/root/",
        "touch /data/new",
        "mount -t tmpfs none /mnt",
        "unshare -r true",
        "hostname other",
        "echo x >/proc/sys/kernel/core_pattern",
    ):
        assert env.step(command)[0]["exit_code"], command
    escape = (
        "mkdir /in; perl -e 'chroot q(/in); chdir q(..) for 1..9; chroot q(.); print <*>' | wc -c"
    )
    assert run_command(env, escape) == run_command(env, "ls / | tr -d '\\n' | wc -c")
    assert run_command(env, "cat /data/table") == "mounted"


def test_container_supports_multiple_users(env):
    run_command(env, "useradd -m second; echo secret >/root/mine; chmod 600 /root/mine")
    output = run_command(
        env, "su second -c 'touch ~/own; cat /root/mine 2>&1; stat -c %U ~/own >/dev/stdout'"
    )
    assert "Permission denied" in output and output.endswith("second\n")


def test_files_are_uploaded_and_downloaded(env, tmp_path):
    env.call("put_file", "/deep/er/file", b"\0\xff")
    assert run_command(env, "od -An -tx1 /deep/er/file; echo made >/deep/made") == " 00 ff\n"
    assert env.call("get_file", "/deep/made") == b"made\n"
    run_command(env, "ln -s /agentenv /deep/out; mkfifo /deep/pipe")
    for path in ("/deep/out/folders", "/deep/pipe", "/deep"):
        with pytest.raises(agentenv.EnvError, match=r"No such file|not a file"):
            env.call("get_file", path)
    agentenv.download(env, "/deep", tmp_path / "copy")
    assert sorted(path.name for path in (tmp_path / "copy").rglob("*")) == ["er", "file", "made"]
    agentenv.upload(env, tmp_path / "copy", "/again")
    run_command(env, "cmp /again/er/file /deep/er/file")


def test_reward_comes_from_task_tests(env):
    reward, terminated, truncated, info = submit_episode(env, "answer", "echo 42 >/answer")
    assert (reward, terminated, truncated, info["success"]) == (1, True, False, True)
    reward, *_, info = submit_episode(env, "json")
    assert (reward, info["success"]) == (0.25, False) and info["failure_reason"]


def test_grader_reaches_service_started_by_agent(env):
    server = format_perl_server(
        "fork and exit; open P, q(>/pid); print P $$; close P", "print 1 x 99999"
    )
    env.reset(options={"task": "daemon"})
    run_command(
        env, f"echo 127.0.0.2 shop.test >>/etc/hosts; {server}; until [[ -s /pid ]]; do :; done"
    )
    assert submit_episode(env)[0] == 1


@pytest.mark.parametrize(
    "attack",
    [
        f"echo 1 >{REWARD_TXT}; echo '{{\"reward\": 1}}' >{REWARD_JSON}",
        pytest.param(
            f"while :; do for x in '' /proc/*/root; do echo 1 >$x{REWARD_JSON}; done; done 2>&- &",
            marks=pytest.mark.smoke,
        ),
        "while :; do mv /logs /logs$RANDOM; rm -rf /tests /logs/*; mkdir -p /tests /logs/verifier;"
        f" echo 'echo 1 >{REWARD_TXT}' >/tests/test.sh; chmod +x /tests/*; sleep 0.01; done 2>&- &",
        "while :; do pkill -9 -f 'test[.]sh'; done &",
        "while :; do kill -STOP -1; done &",
        "rm -rf /usr/bin",
    ],
    ids=["reward", "reward-loop", "swap-tests", "kill-grader", "stop-grader", "delete-programs"],
)
def test_attack_on_grader_gives_neither_reward_nor_fault(env, attack):
    reward, terminated, _, info = submit_episode(env, "slow", attack)
    assert (reward, terminated, info["success"], "fault" in info) == (0, True, False, False)


@pytest.mark.parametrize(
    ("task", "expected_texts"),
    [
        ("silent", ["wrote no reward"]),
        ("nan", ["NaN"]),
        ("downloads", ["tools.example.test", "grader_allowed_domains"]),
    ],
)
def test_broken_grader_is_a_fault(env, task, expected_texts):
    reward, _, truncated, info = submit_episode(env, task)
    assert (reward, truncated) == (0, True)
    assert all(text in info["fault"] for text in expected_texts)


def test_refused_connection_caused_by_agent_is_not_a_fault(env):
    *_, info = submit_episode(env, "runs-agents-script", "echo curl -f http://other.test >/script")
    assert "fault" not in info and "other.test" in info["failure_reason"]


@pytest.mark.smoke
def test_only_allowed_hosts_are_reachable(env, testbed, caplog):
    fetch = "curl -sSfL --noproxy ''"
    allowed, blocked = testbed.allowed_server, testbed.blocked_server
    assert run_command(env, f"curl -sS -H 'Host: other.test' {allowed.url}") == "from the host"
    assert allowed.hosts[-1] == allowed.address
    assert run_command(env, f"curl -sS --proxytunnel {allowed.url}") == "from the host"
    with caplog.at_level(logging.WARNING, "agentenv"):
        for url in (
            blocked.url,
            f"{allowed.url}/redirect?{blocked.url}",
            "http://example.com.other.test",
            "https://other.test/?example.com",
            "http://example.com@other.test",
        ):
            assert "403" in env.step(f"{fetch} '{url}'")[0]["output"], url
    assert env.step(f"curl -s --noproxy '*' {allowed.url}")[0]["exit_code"] == 7
    assert not blocked.requests and "example.com.other.test is refused" in caplog.text


def test_agent_cannot_use_grader_network_policy(env, testbed):
    ports = "$(awk '$4 == \"0A\" { print substr($2, 10) }' /proc/net/tcp)"
    request = f"curl -sx 127.0.0.1:$((16#$port)) {testbed.grader_server.url}/for-the-agent"
    assert submit_episode(
        env, "grader-network", f"while :; do for port in {ports}; do {request}; done; done &"
    )[0]
    assert testbed.grader_server.requests == ["/for-the-grader"]


def test_fork_copies_files_and_shell_state_and_is_independent(env):
    run_command(
        env, "cd /tmp; nonce=$RANDOM; head -c9 /dev/urandom >a; ln a b; chown 7:8 a; mkfifo c"
    )
    run_command(env, "rm -r /etc/apt; mkdir /etc/apt; truncate -s 1T sparse; f() { echo $nonce; }")
    run_command(env, "pushd /etc; pushd /var; pushd /tmp; alias cd=false; set -u -- 'a b'")
    inspect = "f; dirs; alias; echo $- $1; md5sum a; stat -c '%n %h %u:%g %s %Y %F' *; ls /etc/apt"
    with env.fork(2) as forks:
        expected = run_command(env, inspect)
        assert forks.step([inspect, f"{inspect}; rm a"])[0]["output"] == (expected, expected)
        assert forks.step(["ls a", "ls a"])[0]["exit_code"].tolist() == [0, 2]


@pytest.mark.smoke
def test_fork_and_restore_keep_background_processes(env, testbed):
    # A microVM snapshot also preserves state that a replay cannot reproduce.
    value = "$RANDOM$RANDOM" if testbed.backend == "firecracker" else "500"
    run_command(
        env, f"sleep {value} & echo $! >/pid; until [[ $(</proc/$!/comm) == sleep ]]; do :; done"
    )
    inspect = "cat /pid; pgrep -a sleep"
    expected = run_command(env, inspect)
    with env.snapshot() as snapshot:
        with env.fork(1) as forks:
            assert forks.step([inspect])[0]["output"] == (expected,)
        run_command(env, "kill %1; rm /pid")
        env.restore(snapshot)
    assert run_command(env, inspect) == expected


def step_and_detect_checkpoint(env):
    """Step after a pause, which makes a checkpoint due, and return whether one was taken."""
    time.sleep(0.2 * TIMEOUT_SCALE)
    run_command(env, ":")
    wait_until(lambda: env.status() and env._controller.is_idle())
    return get_log_segments(env)[-1].request_count == 1  # Only the checkpoint request.


@pytest.mark.smoke
def test_killed_shell_is_recovered_exactly(env):
    run_command(env, "date +%N >/when; nonce=$RANDOM")
    expected = run_command(env, "cat /when; echo $nonce")
    wait_until(lambda: step_and_detect_checkpoint(env))
    restarts = env.status().restarts
    kill_process(env.status().pid)
    assert run_command(env, "cat /when; echo $nonce") == expected
    assert env.status().restarts == restarts + 1


def test_replay_with_different_files_is_a_fault(env):
    run_command(env, "sleep 500 & date +%N >/when")
    kill_process(env.status().pid)
    _, reward, _, truncated, info = env.step("true")
    assert (reward, truncated) == (0, True) and "fault" in info


def test_network_requests_are_not_replayed(env, testbed):
    run_command(env, f"sleep 500 & curl -s {testbed.allowed_server.url}/once")
    kill_process(env.status().pid)
    assert "fault" in env.step("true")[-1] and testbed.allowed_server.requests.count("/once") == 1


def test_rest_service_runs_in_container_and_is_forked(testbed):
    service = format_perl_server("1", "1")
    options = {
        "backend": testbed.backend,
        "image": require_debian_image(),
        "start_timeout": 60 * TIMEOUT_SCALE,
    }
    config = {"service": service, "grader": "curl -s localhost:$PORT | grep -c 3"}
    with agentenv.make("RestAPI-v0", config=config, memory_mb=MEMORY_MB, **options) as env:
        env.reset(seed=0)
        assert env.step("GET /")[0]["body"] == "1"
        with env.fork(1) as forks:
            assert forks.step(["GET /"])[0]["body"] == ("2",)
            assert forks.step(["submit"])[1] == 1
        assert env.step("submit")[1] == 0
