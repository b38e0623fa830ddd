"""Every interface gives the same counts for the same episodes, and faults cannot raise a score."""

import itertools
import sys
from collections import Counter

import pytest

import agentenv
from agentenv.evaluation import rollout
from agentenv.evaluation.evaluator import Evaluator
from support.commands import read_report_rows, run_command, write_scenario
from support.envs import ControlledEnv, EnvAction, WallClockEnv
from support.helpers import get_local_backend, kill_process, make_vec
from support.metrics import read_records, scrape_metrics, sum_metric
from support.outcome_envs import FINAL_INFOS, GambleEnv, ScriptedOutcomeEnv, generate_outcome_script
from support.tasks import format_reward_script, require_debian_image, write_task

SCRIPT = generate_outcome_script()
COMPLETED_COUNT = 2 * len(FINAL_INFOS) + 1
SUCCESS_COUNT = 2 * sum(is_win for _, is_win in FINAL_INFOS)
FAULT_COUNT = len(SCRIPT) - COMPLETED_COUNT
TOTAL_RETURN = sum(length for length, ending, _ in SCRIPT if ending not in ("raise", "exit"))
EXPECTED_COUNTS = (COMPLETED_COUNT, SUCCESS_COUNT, FAULT_COUNT, TOTAL_RETURN)
actions = iter(())  # Read by the policies, which the commands import by name.


@pytest.fixture(autouse=True)
def restore_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def set_actions(monkeypatch, values):
    monkeypatch.setitem(globals(), "actions", iter(values))


def get_next_action(observation):
    return next(actions)


def select_next_episode(observation):
    return 0 if observation else next(actions)


def assert_records_and_report_match_script(run_directory):
    records = read_records(run_directory, "episodes")
    outcomes = ["fault" if ending in ("raise", "exit") else ending for _, ending, _ in SCRIPT]
    assert [record["outcome"] for record in records] == outcomes
    assert [record["length"] for record in records] == [length for length, *_ in SCRIPT]
    assert sum(record.get("success", False) for record in records) == SUCCESS_COUNT
    assert read_report_rows(run_directory, "environments")[0][1:5] == [
        str(len(SCRIPT)),
        f"{SUCCESS_COUNT / COMPLETED_COUNT:.1%}",
        str(COMPLETED_COUNT - SUCCESS_COUNT),
        str(FAULT_COUNT),
    ]


@pytest.mark.parametrize("autoreset_mode", ["next-step", "same-step", "disabled"])
def test_metrics_records_and_report_agree(tmp_path, caplog, autoreset_mode):
    options = {"run_dir": tmp_path, "monitoring": {"port": 0}, "log_level": "info"}
    with make_vec(ScriptedOutcomeEnv, 1, autoreset_mode=autoreset_mode, **options) as envs:
        envs.reset()
        for episode_index, (length, _, _) in enumerate(SCRIPT):
            for _ in range(length):
                envs.step([episode_index])
            if autoreset_mode == "next-step":
                envs.step([0])
            elif autoreset_mode == "disabled":
                envs.reset()
        metrics = scrape_metrics(caplog)
    names = ("judged_episodes_total", "successes_total", "faulted_episodes_total", "reward")
    assert tuple(sum_metric(metrics, f"agentenv_{name}") for name in names) == EXPECTED_COUNTS
    assert_records_and_report_match_script(tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [("run", "--episodes", COMPLETED_COUNT), ("eval", "--episodes", len(SCRIPT), "--attempts", 1)],
    ids=["run", "eval"],
)
def test_command_records_and_report_agree(tmp_path, monkeypatch, arguments):
    set_actions(monkeypatch, itertools.count())
    scenario = write_scenario(tmp_path, "support.outcome_envs:ScriptedOutcomeEnv")
    options = ("--policy", f"{__name__}:select_next_episode", "--run-dir", tmp_path / "run")
    status, result = run_command(*arguments, scenario, *options)
    (environment,) = result["environments"]
    assert (status, environment["episodes"], environment["faults"]) == (
        1,
        COMPLETED_COUNT,
        FAULT_COUNT,
    )
    assert environment["success_rate"] == SUCCESS_COUNT / COMPLETED_COUNT
    assert environment["overall_success_rate"] == SUCCESS_COUNT / len(SCRIPT)
    mean_return = environment.get("mean_return") or environment["return"]["mean"]
    assert mean_return == pytest.approx(TOTAL_RETURN / COMPLETED_COUNT)
    assert_records_and_report_match_script(tmp_path / "run")


def evaluate_environment(env, episode_count, **options):
    options = {"num_envs": 1, "backend": get_local_backend()} | options
    return agentenv.evaluate(env, episodes=episode_count, **options)["environments"][0]


@pytest.mark.parametrize("is_deterministic", [True, False])
def test_evaluation_gives_a_policy_no_second_try_after_its_own_fault(monkeypatch, is_deterministic):
    set_actions(monkeypatch, itertools.cycle([1, 2]))  # It raises instead of losing.
    config = {"is_deterministic": is_deterministic}
    result = evaluate_environment(GambleEnv, 4, policy=get_next_action, config=config)
    assert (result["successes"], result["incomplete"]) == (2, 2)
    assert result["overall_success_rate"] == 0.5


def test_evaluation_records_the_fault_that_reaches_max_restarts(tmp_path):
    result = evaluate_environment(GambleEnv, 2, policy=lambda _: 2, run_dir=tmp_path)
    outcomes = Counter(record["outcome"] for record in read_records(tmp_path, "episodes"))
    assert outcomes == {"fault": 6} and result["faults"] == 6


@pytest.mark.parametrize(("env", "expected_seeds"), [(ControlledEnv, [0]), (WallClockEnv, [0, 0])])
def test_killed_episode_continues_if_it_replays_and_otherwise_restarts(env, expected_seeds):
    seeds, guest_pids = [], []

    def create_policy(seed):
        seeds.append(seed)
        script = iter([EnvAction.NOOP] * 3 + [EnvAction.TERMINATE])

        def choose_action(observation):
            if observation[0] == 2 and not guest_pids:
                guest_pids.append(
                    evaluator.round_scheduler._manager.initial_guest_set.guest_handles[
                        0
                    ].connection.pid
                )
                kill_process(guest_pids[0])
            return next(script)

        return choose_action

    options = {"episodes": 1, "num_envs": 1, "journal_mb": 0, "backend": get_local_backend()}
    evaluator = Evaluator(env, policy_factory=create_policy, **options)
    (result,) = evaluator.run()["environments"]
    assert (result["by_episode"]["return"], result["faults"], seeds) == ([4], 1, expected_seeds)


def test_run_lists_the_episodes_that_the_step_limit_leaves_unfinished(tmp_path, monkeypatch):
    set_actions(monkeypatch, itertools.cycle([1, 3]))  # Env 1 stalls instead of losing.
    scenario = write_scenario(tmp_path, "support.outcome_envs:GambleEnv", "count = 2")
    status, result = run_command(
        "run", scenario, "--steps", 6, "--policy", f"{__name__}:get_next_action"
    )
    (environment,) = result["environments"]
    assert (status, environment["episodes"], environment["unfinished"]) == (0, 3, 1)
    assert environment["overall_success_rate"] == 0.75


def test_run_does_not_fail_for_guests_that_are_killed(tmp_path):
    chaos = "journal_mb = 0\nseed = 0\nchaos = {rate = 0.01}"
    status, result = run_command(
        "run", write_scenario(tmp_path, "GridWorld-v0", chaos), "--episodes", 10
    )
    (environment,) = result["environments"]
    assert status == 0 and environment["faults"] and not environment["action_faults"]
    assert environment["overall_success_rate"] < environment["success_rate"]


def test_run_fails_and_lists_unreadable_and_broken_tasks(tmp_path, monkeypatch):
    set_actions(monkeypatch, itertools.repeat("submit"))
    write_task(tmp_path / "tasks/broken", "true")
    write_task(tmp_path / "tasks/easy", format_reward_script("true"))
    write_task(tmp_path / "tasks/unreadable", format_reward_script("true"), toml="not toml")
    options = (
        f'image = "{require_debian_image()}"\nseed = 0\nmax_restarts = 1\nconfig.task = "tasks"'
    )
    status, result = run_command(
        *("run", write_scenario(tmp_path, "Shell-v0", options), "--episodes", 2),
        *("--policy", f"{__name__}:get_next_action"),
    )
    assert (status, sorted(result["environments"][0]["set_aside"])) == (1, ["broken", "unreadable"])


def test_report_attributes_a_graders_fault_to_its_task(tmp_path):
    task = write_task(tmp_path / "broken", "true")
    options = {"image": require_debian_image(), "config": {"task": task}, "backend": "sandbox"}
    with agentenv.make("Shell-v0", run_dir=tmp_path / "run", **options) as env:
        env.reset()
        env.step("submit")
    (record,) = read_records(tmp_path / "run", "episodes")
    assert (record["outcome"], record["task"]) == ("fault", "broken")


def test_run_stops_if_every_episode_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(rollout, "MAX_FAULTED_EPISODES", 2)
    options = "journal_mb = 0\nmax_restarts = 2"
    scenario = write_scenario(tmp_path, "support.outcome_envs:LateKillEnv", options)
    status, result = run_command("run", scenario, "--episodes", 1, "--steps", 100)
    assert status == 1 and "in each of its last 3 episodes" in result["error"]


@pytest.mark.parametrize("command", ["run", "eval"])
def test_return_is_the_sum_of_a_vector_reward(tmp_path, command):
    scenario = write_scenario(tmp_path, "support.outcome_envs:VectorRewardEnv", "count = 2")
    (environment,) = run_command(command, scenario, "--episodes", 2)[1]["environments"]
    assert (environment.get("mean_return") or environment["return"]["mean"]) == 3


@pytest.mark.parametrize("autoreset_mode", ["next-step", "same-step", "disabled"])
def test_metrics_and_report_count_episodes_that_a_reset_abandons(tmp_path, caplog, autoreset_mode):
    pytest.importorskip("matplotlib")
    options = {"run_dir": tmp_path, "monitoring": {"port": 0}, "log_level": "info"}
    with make_vec(GambleEnv, 2, autoreset_mode=autoreset_mode, **options) as envs:
        for _ in range(3):
            envs.reset()
            envs.step([1, 3])  # Env 0 wins, and the trainer gives up on env 1.
        envs.reset()
        envs.reset()
        assert sum_metric(scrape_metrics(caplog), "agentenv_abandoned_episodes_total") == 3
    (warning,) = run_command("report", tmp_path)[1]["warnings"]
    assert "abandoned" in warning and warning.endswith(": 3.")
