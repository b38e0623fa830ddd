"""Tests of `agentenv run`, `eval` and `check`, each run as a subprocess."""

import json
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest
from test_evaluate import compute_push_left_return

from agentenv.vector import save_file
from support.helpers import PROJECT_ROOT, get_local_backend, wait_until

COMMAND = [sys.executable, "-P", "-m", "agentenv"]
POLICIES_SOURCE = """
import itertools
push_left = lambda observation: 0
return_invalid_action = lambda observation: "north"
_actions = itertools.chain([0, 2], itertools.repeat(1))
crash_once = lambda observation: next(_actions)
"""


@pytest.fixture
def cwd(tmp_path):
    """A working directory with policies, test envs and scenario files."""
    (tmp_path / "policies.py").write_text(POLICIES_SOURCE)
    (tmp_path / "local_envs.py").write_text((PROJECT_ROOT / "tests/support/envs.py").read_text())
    for name, env, count in (
        ("cartpole", "CartPole-v1", 3),
        ("controlled", "local_envs:ControlledEnv", 1),
    ):
        (tmp_path / f"{name}.toml").write_text(
            f'[[environments]]\nenv = "{env}"\ncount = {count}\nseed = 5\n'
            f'backend = "{get_local_backend()}"'
        )
    (tmp_path / "queue.toml").write_text(
        f'[global]\nbackend = "{get_local_backend()}"\nseed = 1\nmax_parallel_envs = 2\n'
        + "".join(
            f'[[environments]]\nenv = "GridWorld-v0"\nid = "{name}"\ncount = {count}\n'
            for name, count in (("a", 30), ("b", 1), ("c", 200))
        )
    )
    return tmp_path


def run_cli(cwd, *arguments):
    return subprocess.run([*COMMAND, *arguments], cwd=cwd, capture_output=True, text=True)


def run_cli_json(cwd, *arguments):
    return json.loads(run_cli(cwd, *arguments, "--json").stdout)


def has_finished_round(save_path):
    """Return whether the save records a finished round, or None if there is no save yet."""
    if not save_path.exists():
        return None
    header = next(iter(save_file.read_records(save_path)))
    return bool(header["extra"]["finished"])


def test_run_reports_policy_returns(cwd):
    returns = [compute_push_left_return(seed) for seed in (5, 6, 7)]
    summary = run_cli_json(cwd, "run", "cartpole.toml", "--policy", "policies:push_left")
    assert (summary["episodes"], summary["steps"], summary["faults"]) == (3, sum(returns), 0)
    assert summary["environments"][0]["mean_return"] == pytest.approx(sum(returns) / 3)
    assert summary["backends"] == [get_local_backend()]


def test_faulted_episode_is_counted_separately_and_retried(cwd):
    summary = run_cli_json(cwd, "run", "controlled.toml", "--policy", "policies:crash_once")
    (environment,) = summary["environments"]
    assert (environment["episodes"], environment["mean_return"]) == (1, 1)
    assert environment["restarts"] == 2
    assert environment["fault_causes"] == {"the guest exited with status 3": 1}


def test_run_prints_summary_of_mixed_scenario():
    result = run_cli(PROJECT_ROOT, "run", "scenarios/mixed.yaml", "--backend", get_local_backend())
    assert result.returncode == 0, result.stderr
    for expected in ("mean return", "steps/s", "0 faults", f"Backend: {get_local_backend()}"):
        assert expected in result.stdout


def test_run_and_check_accept_env_id(cwd):
    arguments = ["--envs", "3", "--seed", "5", "--policy", "policies:push_left"]
    summary = run_cli_json(cwd, "run", "CartPole-v1", *arguments, "--backend", get_local_backend())
    assert summary["steps"] == sum(map(compute_push_left_return, (5, 6, 7)))
    assert run_cli_json(cwd, "check", "CartPole-v1")["pool"] == [{"CartPole-v1": 1}]


def test_scenario_in_subdirectory_imports_from_working_directory(cwd):
    (cwd / "nested").mkdir()
    (cwd / "controlled.toml").rename(cwd / "nested/controlled.toml")
    arguments = ["nested/controlled.toml", "--steps=1", "--policy=policies:push_left"]
    result = run_cli(cwd, "run", *arguments)
    assert result.returncode == 0, result.stderr


def test_run_imports_env_from_working_directory(cwd):
    (cwd / "my_env.py").write_text("from agentenv_guest.envs.gridworld import GridWorld as MyEnv")
    summary = run_cli_json(cwd, "run", "my_env:MyEnv", "--backend", get_local_backend())
    assert summary["episodes"] == 1


def test_sigint_before_start_exits_with_130(cwd):
    (cwd / "interrupt.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    result = run_cli(cwd, "run", "cartpole.toml", "--policy", "interrupt:act")
    assert (result.returncode, result.stderr) == (130, "")


def test_step_limit_is_exact(cwd):
    assert run_cli_json(cwd, "run", "cartpole.toml", "--steps", "100")["steps"] == 100


def test_sigint_prints_summary(cwd):
    argv = [*COMMAND, "run", "cartpole.toml", "--steps", str(10**9), "--json"]
    with subprocess.Popen(argv, cwd=cwd, stdout=subprocess.PIPE) as process:
        wait_until(lambda: len(psutil.Process(process.pid).children(recursive=True)) >= 5)
        process.send_signal(signal.SIGINT)
        assert json.load(process.stdout)["interrupted"]
    assert process.returncode == 130


def test_killed_run_resumes_to_same_result(cwd):
    arguments = ["run", "cartpole.toml", "--episodes", "300", "--run-dir"]
    expected = run_cli_json(cwd, *arguments, "reference")["environments"]
    argv = [*COMMAND, *arguments, "killed", "--save-every", "0"]
    with subprocess.Popen(argv, cwd=cwd) as process:
        wait_until((cwd / "killed/run.save").exists)
        process.kill()
    assert "pass --resume" in run_cli_json(cwd, *arguments, "killed")["error"]
    assert run_cli_json(cwd, *arguments, "killed", "--resume")["environments"] == expected


def test_legacy_save_with_per_episode_lists_resumes(cwd):
    arguments = ["run", "cartpole.toml", "--run-dir", "run"]
    run_cli_json(cwd, *arguments)
    header, *guest_records = save_file.read_records(cwd / "run/run.save")
    (record,) = header["extra"]["players"]
    legacy_keys = ("id", "envs", "backend", "wanted_episodes", "steps", "restarts", "faults")
    episode_lists = {"returns": [1.0, 2.0, 6.0], "lengths": [1, 2, 3], "successes": [True, False]}
    record["tally"] = {key: record["tally"][key] for key in legacy_keys} | episode_lists
    header["extra"] = {key: header["extra"][key] for key in ("players", "steps", "seconds")}
    save_file.write_records(cwd / "run/run.save", [header, *guest_records])
    (result,) = run_cli_json(cwd, *arguments, "--resume")["environments"]
    assert (result["episodes"], result["mean_return"], result["success_rate"]) == (3, 3, 1 / 3)


def test_queued_environments_run_in_rounds_and_resume_in_any_round(cwd):
    assert run_cli_json(cwd, "check", "queue.toml")["pool"] == [{"a": 1, "b": 1}, {"c": 2}]
    assert "a pool of at most 2 envs" in run_cli(cwd, "check", "queue.toml").stdout
    expected = run_cli_json(cwd, "run", "queue.toml")["environments"]
    counts = [(environment["envs"], environment["episodes"]) for environment in expected]
    assert counts == [(1, 30), (1, 1), (2, 200)]
    arguments = ["run", "queue.toml", "--run-dir", "killed"]
    save_path = cwd / "killed/run.save"
    for is_after_first_round in (False, True):
        argv = [*COMMAND, *arguments, "--resume", "--save-every", "0.02"]
        with subprocess.Popen(argv, cwd=cwd) as process:
            wait_until(
                lambda target=is_after_first_round: has_finished_round(save_path) is target, 60
            )
            process.kill()
    assert run_cli_json(cwd, *arguments, "--resume")["environments"] == expected


def test_step_limit_is_shared_with_queued_environments(cwd):
    environments = run_cli_json(cwd, "run", "queue.toml", "--steps", "90")["environments"]
    assert sum(environment["steps"] for environment in environments) == 90
    assert environments[2]["steps"] == 30


def test_run_shows_live_metrics_on_terminal(cwd):
    master_fd, slave_fd = pty.openpty()
    argv = [*COMMAND, "run", "queue.toml", "--steps", str(10**9)]
    env_vars = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    output = b""
    with subprocess.Popen(argv, cwd=cwd, stderr=slave_fd, env=env_vars) as process:
        os.close(slave_fd)
        while not (b"MiB" in output and b"%" in output):
            output += os.read(master_fd, 4096)
        process.kill()
    os.close(master_fd)
    for label in (b"mean return", b"success", b"length", b"faults", b"steps/s"):
        assert label in output


def test_eval_result_is_independent_of_pool_size(cwd):
    arguments = ["eval", "queue.toml", "--episodes", "12"]
    queued = run_cli_json(cwd, *arguments)["environments"]
    result = run_cli(cwd, *arguments, "--id", "c", "--envs", "1", "--run-dir", "run", "--record")
    assert json.loads((cwd / "run/evaluation.json").read_text())["environments"] == queued[2:]
    assert [(entry["seed"], entry["episodes"]) for entry in queued] == [(1, 12)] * 3
    assert "{:.1%}-{:.1%}".format(*queued[2]["success_interval"]) in result.stdout
    (trajectory_file,) = (cwd / "run/trajectories").iterdir()
    assert len(trajectory_file.read_text().splitlines()) == 12


def test_check_accepts_valid_scenario(cwd):
    assert "cartpole.toml is valid: 3 envs" in run_cli(cwd, "check", "cartpole.toml").stdout


@pytest.mark.parametrize(
    ("arguments", "exit_status", "message"),
    [
        (["check", "cartpol.toml"], 2, "Did you mean 'cartpole.toml'"),
        (["run", "local_envs.py:ControlledEnv"], 2, "as in local_envs:ControlledEnv"),
        (["run", "Gridworld-v0"], 2, "Did you mean 'GridWorld-v0'"),
        (["run", "cartpole.toml", "--policy", "policies:missing"], 2, "cannot load"),
        (["eval", "cartpole.toml", "--record"], 2, "needs a run directory"),
        (
            ["run", "cartpole.toml", "--policy", "policies:return_invalid_action"],
            1,
            "action space Discrete(2) (the first is 'north')",
        ),
    ],
)
def test_user_error_prints_one_line_without_traceback(cwd, arguments, exit_status, message):
    result = run_cli(cwd, *arguments, "--json")
    assert result.returncode == exit_status and result.stderr.count("\n") == 1
    assert message in result.stderr and message in json.loads(result.stdout)["error"]
