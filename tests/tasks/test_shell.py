"""Tests of Shell-v0 through each interface, and of Harbor tasks. See also test_containers.py."""

import json
import logging
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

import agentenv
from agentenv.images import host_programs
from agentenv.scenario.model import Options
from agentenv.task_envs import harbor_tasks, plan, spec_builder
from agentenv.vector import save_file
from support.helpers import (
    PROJECT_ROOT,
    assert_no_leaks,
    build_unprivileged_prefix,
    kill_process,
    require_backend,
    run_script,
)
from support.tasks import (
    SCENARIOS_DIRECTORY,
    format_reward_script,
    require_debian_image,
    require_programs,
    run_command,
    skip_missing_dependency,
    write_task,
)

AGENTENV_COMMAND = [sys.executable, "-m", "agentenv"]


@pytest.fixture(autouse=True)
def require_sandbox():
    require_backend("sandbox")


def make_shell(task=None, count=None, config=(), **options):
    """Return a single env, or a vector env if `count` is given."""
    config = dict(config) | ({"task": task} if task else {})
    if count is None:
        return agentenv.make("Shell-v0", backend="sandbox", config=config, **options)
    return agentenv.make_vec("Shell-v0", count, backend="sandbox", config=config, **options)


def test_shell_without_image_has_host_programs_but_no_host_secrets(monkeypatch):
    monkeypatch.setenv("CLOUD_TOKEN", "a secret")
    with assert_no_leaks(), make_shell() as env:
        observation, _ = env.reset()
        assert observation in env.observation_space and "é\n" in env.action_space
        assert "secret" not in run_command(env, "env") and run_command(env, "ls -A ~") == ""
        for command in (
            f"ls {PROJECT_ROOT}",
            "ls /etc/shadow",
            "touch /usr/x",
            "echo >/dev/tcp/127.0.0.1/22",
        ):
            assert env.step(command)[0]["exit_code"], command
        assert run_command(env, "tail -n +3 /proc/net/dev | cut -d: -f1").split() == ["lo"]
        maps = Path(f"/proc/{env.status().pid}/maps").read_text()
        assert "msgpack" in maps and "numpy" not in maps


def test_task_is_selected_by_seed_or_name(tmp_path):
    for name in "abc":
        canary = "<!-- a canary string -->\n\n"
        write_task(
            tmp_path / name, format_reward_script("true"), instruction=f"\ufeff{canary}Do {name}."
        )
    with make_shell(tmp_path, 3) as envs:
        observations, info = envs.reset(seed=1)
        assert observations["output"] == ("Do b.", "Do c.", "Do a.")
        assert info["task"].tolist() == ["b", "c", "a"]
        assert envs.reset(options={"task": "c"})[0]["output"] == ("Do c.",) * 3
        with pytest.raises(agentenv.UsageError, match="there is no task 'd'"):
            envs.reset(options={"task": "d"})


@pytest.mark.parametrize("mode", ["next-step", "same-step"])
def test_max_steps_grades_episode_and_autoreset_creates_clean_container(tmp_path, mode):
    write_task(tmp_path, format_reward_script("test -e /done"))
    with make_shell(tmp_path, 2, {"max_steps": 1}, autoreset_mode=mode) as envs:
        envs.reset(seed=0)
        _, rewards, terminated, truncated, info = envs.step(np.array(["touch /done", "ls"]))
        info = info.get("final_info", info)
        assert rewards.tolist() == [1, 0] and truncated.all() and not terminated.any()
        assert info["success"].tolist() == [True, False]
        assert info["failure_reason"][1] == "max_steps"
        if mode == "next-step":
            assert envs.step(["", ""])[0]["output"] == ("Do it.\n",) * 2
        assert envs.step(["submit"] * 2)[1].tolist() == [0, 0]


def test_slow_command_does_not_block_other_envs():
    with make_shell(count=2) as envs:
        envs.reset()
        with pytest.raises(agentenv.UsageError, match="a list of 2 actions"):
            envs.step("ls")
        envs.send(["sleep 50", "echo quick"])
        observations, *_, info = envs.recv(1)
        assert (observations["output"], info["env_id"].tolist()) == (("quick\n",), [1])


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
def test_shell_is_acquired_and_forked_asynchronously(loop):
    async def main():
        async with (
            agentenv.open_vec("Shell-v0", 2, backend="sandbox") as envs,
            envs.acquire() as env,
        ):
            await env.reset()
            await env.step("x=$RANDOM")
            async with await env.fork(2) as forks:
                outputs = (await forks.step(["echo $x"] * 2))[0]["output"]
            assert outputs == ((await env.step("echo $x"))[0]["output"],) * 2

    anyio.run(main, backend=loop)


def test_save_keeps_large_files_and_shell_state(tmp_path):
    inspect = ["md5sum big; echo $x"]
    with make_shell(count=1) as envs:
        envs.reset()
        envs.step(["head -c 20M /dev/urandom >big; x=$RANDOM"])
        expected = envs.step(inspect)[0]["output"]
        envs.snapshot().close()
        envs.save(tmp_path / "save")
    with agentenv.load_vec(tmp_path / "save") as envs:
        assert envs.step(inspect)[0]["output"] == expected


def test_version_1_shell_save_loads(tmp_path):
    """The save has a checkpoint (file, directory, variable, function) and two journaled steps."""
    if host_programs.list_system_directories() != ["/usr"]:
        skip_missing_dependency("a host with all programs under /usr, like the save's")
    header, *guests = save_file.read_records(PROJECT_ROOT / "tests/data/version-1-shell.save")
    # A container without an image uses the minimal image, whose id depends on the host.
    (group,) = header["groups"]
    image_id = host_programs.get_minimal_image().id
    group["recipes"] = [group["recipes"][0].replace(b"0" * len(image_id), image_id.encode())]
    group["equipment"][1] = [image_id]
    save_file.write_records(tmp_path / "save", [header, *guests])
    with agentenv.load_vec(tmp_path / "save") as envs:
        observations, *_, info = envs.step(["pwd; cat file; f; jobs -p | wc -l"])
    assert (observations["output"], info) == (("/root/notes\nkept\nreplayed\n1 2\n1\n",), {})


def test_fork_fails_if_replay_is_nondeterministic():
    with make_shell() as env:
        env.reset()
        run_command(env, "sleep 500 & echo $RANDOM$RANDOM")
        with pytest.raises(agentenv.EnvError, match="was not copied"):
            env.fork(1)
        assert run_command(env, "jobs -p | wc -l") == "1\n"


def test_fault_injection_does_not_change_results():
    commands = ["echo $((++n)) >>log", "cat log; pwd", "mkdir -p d; cd d", "sleep 99 & echo $!"]
    faults = ["kill", "kill-mid-step", "kill-mid-reply", "kill-in-recovery", "cut"]
    with (
        make_shell(count=2, chaos={"rate": 0.2, "faults": faults}) as envs,
        make_shell(count=2) as reference_envs,
    ):
        envs.reset(seed=0)
        reference_envs.reset(seed=0)
        for step in range(24):
            actions = [commands[step % 3], commands[step % 4]]
            assert envs.step(actions)[0]["output"] == reference_envs.step(actions)[0]["output"]
            time.sleep(0.02)
        assert all(status.restarts for status in envs.status())


def test_broken_task_is_set_aside_or_raises_if_it_is_the_only_task(tmp_path, caplog):
    write_task(tmp_path / "broken", "true")
    write_task(tmp_path / "good", format_reward_script("true"))
    write_task(tmp_path / "unsupported", format_reward_script("true"), "[environment]\ngpus = 1")
    with caplog.at_level(logging.ERROR, "agentenv"), make_shell(tmp_path, max_restarts=2) as env:
        for _ in range(2):
            env.reset(seed=0)
            run_command(env, "true")
            assert "wrote no reward" in env.step("submit")[-1]["fault"]
        assert env.reset(seed=0)[1] == {"task": "good"} and env.get_attr("set_aside") == ["broken"]
        kill_process(env.status().pid)
        assert env.reset(seed=0)[1] == {"task": "good"}
    assert "'broken' is set aside" in caplog.text and "'unsupported' is set aside" in caplog.text
    with make_shell(tmp_path / "broken", max_restarts=2) as env:
        env.reset()
        env.step("submit")
        env.reset()
        run_command(env, "true")
        with pytest.raises(agentenv.EnvError, match="2 faults in a row"):
            env.step("submit")


def test_tests_larger_than_disk_mb_are_a_task_fault(tmp_path):
    task_directory = write_task(tmp_path / "large", format_reward_script("true"))
    (task_directory / "tests/data").write_bytes(bytes(17 << 20))
    with make_shell(tmp_path, disk_mb=16) as env:
        env.reset()
        assert "`large`: its grader could not be copied in" in env.step("submit")[-1]["fault"]


@pytest.mark.parametrize(
    ("toml", "expected"),
    [
        ("[environment]\ngpus = 1", "GPUs"),
        ("[verifier.environment]\ngpus = 1", "GPUs"),
        ("[[steps]]\nname = 'a'", "steps/a/instruction.md is missing"),
        ("[[steps]]\nname = '../a'", "steps.0.name"),
        ("[[steps]]\nname = 'a'\n[[steps]]\nname = 'a'", "two steps are named 'a'"),
        ("[[verifier.collect]]\ncommand = 'true'\nservice = 'db'", "names the service 'db'"),
        ("artifacts = ['/app/../etc']", "artifacts.0.source"),
        ("[verifier]\nenvironment_mode = 'shared'\nenvironment = {}", "contradicts"),
        ("[environment]\nmemory = 'lots'", "environment.memory"),
        ("[verifier.env]\nKEY = '${HOME}'", "needs the variable HOME"),
        ("[verifier\n", "task.toml"),
        ("environment = 3", "environment"),
    ],
)
def test_unsupported_or_invalid_task_is_rejected_with_reason(tmp_path, toml, expected):
    with pytest.raises(agentenv.ScenarioError, match=expected):
        make_shell(write_task(tmp_path, "true", toml))


def test_solution_env_vars_are_required_only_for_solution(tmp_path):
    toml = "solution.env.KEY = '${KEY}'\nagent.env.IGNORED = '${OTHER}'"
    write_task(tmp_path, "true", toml, solution="")
    assert harbor_tasks.read_tasks([tmp_path], {})[1] == {}
    assert harbor_tasks.read_task(tmp_path, {"KEY": "k"}).steps[0].solution.env_vars["KEY"] == "k"
    assert "needs the variable KEY" in harbor_tasks.read_task(tmp_path, {}).solution_error


def test_symlinked_tasks_in_system_directory_are_hidden_from_each_other(tmp_path, monkeypatch):
    system_directory, tasks_directory = tmp_path / "usr", tmp_path / "tasks"
    tasks_directory.mkdir()
    for name in "ab":
        (tasks_directory / name).symlink_to(write_task(system_directory / name, "true"))
    monkeypatch.setattr(host_programs, "list_system_directories", lambda: [str(system_directory)])
    env_plan, options = plan.plan_task_env(
        "Shell-v0", Options(config={"task": tasks_directory}), None, ""
    )
    limits = SimpleNamespace(memory_bytes=1 << 30, disk_bytes=1 << 29, max_processes=512)
    catalog = spec_builder.build_spec(env_plan, options, limits).catalog
    resolved_task = catalog.resolve_task(catalog.read_task("a", catalog.directories["a"]), {})
    first_task = pickle.loads(resolved_task.pickled_spec)
    assert first_task.container.hidden_directories == [
        str(system_directory / name) for name in "ab"
    ]


def test_quoted_zero_is_not_a_request_for_gpus(tmp_path):
    write_task(tmp_path, "true", "environment.gpus = '0'")
    assert harbor_tasks.read_task(tmp_path, {}).environment.settings.gpus == 0


def test_task_gets_requested_resources_but_no_internet(tmp_path):
    toml = (
        "[environment]\nmemory = '3G'\nstorage = '1.25G'\nallow_internet = true\nenv.A = '${B:-c}'"
    )
    with make_shell(write_task(tmp_path, "true", toml)) as env:
        env.reset()
        assert run_command(env, "fallocate -l 1270M /big; echo $A $https_proxy") == "c\n"
        assert "disk_mb = 1280" in env.step("fallocate -l 20M /more")[0]["output"]


def test_shell_never_runs_on_process_backend(tmp_path):
    with pytest.raises(agentenv.BackendError, match="cannot confine commands"):
        agentenv.make("Shell-v0", backend="process")
    source = """
        from agentenv_guest.system import linux
        linux.enter_user_namespace(1000)
        # This limit applies only to the new user namespace.
        linux.write_kernel_file("/proc/sys/user/max_user_namespaces", "0")
        linux.set_capabilities(0)
        import agentenv
        try:
            agentenv.make("Shell-v0")
        except agentenv.BackendError as error:
            print(error)
    """
    output = run_script(source, env={"AGENTENV_FIRECRACKER": str(tmp_path / "none")})
    assert "the sandbox backend cannot run here" in output and "sysctl" in output


def run_oracle(path):
    """Return the exit code, and each task's rewards with its solution and with no action."""
    process = subprocess.run(
        [*AGENTENV_COMMAND, "check", "--oracle", "--json", path], capture_output=True
    )
    tasks = json.loads(process.stdout)["tasks"]
    rewards = {task["task"]: (task["solution"], task["nothing"]) for task in tasks}
    return process.returncode, rewards


def test_every_example_task_passes_oracle():
    require_debian_image()
    require_programs("buildah")
    names = [path.name for path in (SCENARIOS_DIRECTORY / "tasks").iterdir()]
    assert len(names) >= 6
    assert run_oracle(SCENARIOS_DIRECTORY / "shell.toml") == (0, dict.fromkeys(names, (1, 0)))


def test_oracle_detects_invalid_tasks(tmp_path):
    write_task(tmp_path / "free", format_reward_script("true"), solution="")
    write_task(tmp_path / "unsolved", format_reward_script("false"), solution="")
    write_task(tmp_path / "broken", "true", solution="")
    assert run_oracle(tmp_path) == (1, {"free": (1, 1), "unsolved": (0, 0), "broken": (None, None)})


@pytest.mark.skipif(os.geteuid() != 0, reason="changing user needs root")
@pytest.mark.parametrize("has_subordinate_ids", [False, True])
def test_unprivileged_user_needs_subordinate_ids_for_multi_user_task(tmp_path, has_subordinate_ids):
    require_debian_image()
    require_programs("newuidmap")
    source = f"""
        import agentenv
        from agentenv.images import store
        options = dict(backend="sandbox", image={os.environ["AGENTENV_TEST_DEBIAN"]!r})
        for name in ("sum-orders", "add-user"):
            task = "{SCENARIOS_DIRECTORY}/tasks/" + name
            try:
                with agentenv.make("Shell-v0", config=dict(task=task), **options) as env:
                    env.reset()
                    env.step("(" + open(task + "/solution/solve.sh").read() + ")")
                    with env.fork(1) as forks:
                        print(forks.step(["submit"])[1][0])
            except agentenv.BackendError as error:
                print(error)
        removed = store.remove_image(store.list_images()[0].id)
        print(removed and list(store.get_trees_directory().iterdir()))
    """
    env_vars = {"AGENTENV_IMAGES": str(tmp_path / "images")}
    env_vars["AGENTENV_TEST_READS"] = os.path.dirname(os.environ["AGENTENV_TEST_DEBIAN"])
    env_vars["AGENTENV_TEST_SUBORDINATE_IDS"] = "nobody:300000:65536" * has_subordinate_ids
    single_user_result, multi_user_result, remaining_trees = run_script(
        source, *build_unprivileged_prefix(tmp_path), env=env_vars
    ).splitlines()
    assert (single_user_result, remaining_trees) == ("1.0", "[]")
    if has_subordinate_ids:
        assert multi_user_result == "1.0"
    else:
        assert "needs several users" in multi_user_result


def test_cli_runs_shell_env_with_policy(tmp_path):
    write_task(tmp_path / "task", format_reward_script("test -e /done"))
    (tmp_path / "s.yaml").write_text(
        "environments: [{env: Shell-v0, count: 2, config: {task: task}}]"
    )
    (tmp_path / "my.py").write_text(
        "act = lambda observation: 'touch /done' if observation['output'] else 'submit'"
    )
    command = [
        *AGENTENV_COMMAND,
        "run",
        "s.yaml",
        "--policy",
        "my:act",
        "--backend",
        "sandbox",
        "--json",
    ]
    (summary,) = json.loads(subprocess.check_output(command, cwd=tmp_path))["environments"]
    assert (summary["episodes"], summary["success_rate"], summary["mean_length"]) == (2, 1, 2)


def test_replay_verifies_filesystem_digest_with_many_files():
    with make_shell() as env:
        env.reset()
        run_command(env, "sleep 500 & for n in {1..500}; do echo $n >$n; done")
        kill_process(env.status().pid)
        assert run_command(env, "cat 500; date +%N >250") == "500\n"
        kill_process(env.status().pid)
        assert "fault" in env.step("true")[-1]


def test_short_step_timeout_does_not_make_slow_command_a_fault():
    with make_shell(step_timeout=2) as env:
        env.reset()
        observation, *_, info = env.step("sleep 30")
        assert (observation["exit_code"], info, env.status().restarts) == (124, {}, 0)
