"""The environments for TRL, alone and under its GRPOTrainer, and the group-rollout example."""

import asyncio
import pickle
import re
import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import agentenv
from agentenv.trl import EnvironmentFactory, skipping_faults
from agentenv.vector.trl_internals import SyncTrainerGroups
from support.helpers import PROJECT_ROOT, assert_no_leaks, get_local_backend, require_backend
from support.language_model import COMMANDS, save_tiny_model
from support.tasks import SCENARIOS_DIRECTORY, format_reward_script, require_programs, write_task

pytestmark = pytest.mark.trainers
trl = pytest.importorskip("trl")

import torch  # noqa: E402
import transformers  # noqa: E402


@pytest.fixture(autouse=True)
def require_sandbox_and_limit_threads():
    require_backend("sandbox")
    torch.set_num_threads(1)


def make_shell_factory(task, **options):
    return EnvironmentFactory("Shell-v0", backend="sandbox", config={"task": task}, **options)


def run_concurrently(*calls):
    """Run the calls concurrently, as TRL does with the tool calls of one turn."""

    async def gather_calls():
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(gather_calls())


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    return runpy.run_path(str(PROJECT_ROOT / "examples" / name))


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny-model"))


def test_grpo_trains_on_rewards_from_tool_calls_in_guests(monkeypatch, tiny_model):
    trainer = run_example(monkeypatch, "trl_grpo.py", tiny_model)["trainer"]
    assert [tool.__name__ for tool in trainer.tools] == ["bash"]
    completions = list(map(str, trainer._logs["completion"]))
    rewards = list(trainer._logs["rewards"]["ShellEnvironment"])
    assert rewards == [float(COMMANDS[0] in text) for text in completions]
    assert set(rewards) == {0, 1} and any("42" in text for text in completions)
    assert "today.txt" in str(trainer._logs["prompt"][0])
    assert trainer.state.log_history[0]["grad_norm"] > 0


def test_cancelled_tool_call_stops_its_command_and_is_not_scored(tmp_path):
    config = {"task": write_task(tmp_path, format_reward_script("true")), "command_timeout": 1000}
    with EnvironmentFactory("Shell-v0", backend="sandbox", config=config) as factory:
        environment = factory()
        environment.reset()
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(environment.bash("sleep 1000"), 0.3))
        assert (environment.get_reward(), environment.fault) == (None, "a call was cancelled")
        environment.reset()
        assert environment.get_reward() == 1


def test_max_command_timeout_adds_a_limited_timeout_to_the_tool():
    with pytest.raises(agentenv.UsageError, match="max_command_timeout must be positive"):
        EnvironmentFactory("Shell-v0", max_command_timeout=0)
    factory = EnvironmentFactory("Shell-v0", backend="sandbox", max_command_timeout=0.2)
    with pickle.loads(pickle.dumps(factory)) as factory:
        environment = factory()
        schema = transformers.utils.get_json_schema(environment.bash)["function"]["parameters"]
        assert (list(schema["properties"]), schema["required"]) == (
            ["command", "timeout"],
            ["command"],
        )
        environment.reset()
        short, limited, invalid = run_concurrently(
            *(environment.bash("sleep 1000", timeout) for timeout in (0.1, 1000, "soon"))
        )
        assert "after 0.1 s (timeout)" in short and "after 0.2 s (timeout)" in limited
        assert isinstance(invalid, TypeError) and environment.get_reward() == 0


def test_grpo_leaves_a_faulted_rollout_unscored(tmp_path, tiny_model):
    @skipping_faults
    def compute_bonus(completions, **columns):
        return [5.0] * len(completions)

    # Unless /app/reports exists, the grader writes no reward even in a pristine container: a fault.
    task = write_task(
        tmp_path / "task", f"test -e /app/reports && {{ {format_reward_script('true')}; }}"
    )
    sizes = {"num_generations": 8, "per_device_train_batch_size": 8, "max_completion_length": 200}
    runtime_options = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    config = trl.GRPOConfig(tmp_path, max_steps=1, logging_steps=1, **sizes, **runtime_options)
    with make_shell_factory(task, max_restarts=100) as factory:
        trainer = trl.GRPOTrainer(tiny_model, compute_bonus, config, environment_factory=factory)
        trainer.train()
    faults = [bool(rollout.fault) for rollout in trainer.environments]
    assert set(faults) == {True, False}
    assert np.isnan(trainer._logs["rewards"]["compute_bonus"]).tolist() == faults
    assert trainer.state.log_history[0]["reward"] == 6 and not any(trainer._logs["advantages"])


def test_rollouts_are_isolated_and_concurrent_and_keep_their_call_order(tmp_path):
    task = write_task(tmp_path / "task", format_reward_script("test -e /tmp/mine"))
    with assert_no_leaks(), make_shell_factory(task) as factory:
        first, second = factory(), factory()
        assert first.reset(prompt="any column") == second.reset() == "Do it.\n"
        outputs = []

        async def run_and_record(rollout, command):
            outputs.append(await rollout.bash(command))

        run_concurrently(
            run_and_record(first, "sleep 1; echo a | tee /tmp/mine"),
            run_and_record(first, "cat /tmp/mine /tmp/mine"),
            run_and_record(second, "test -e /tmp/mine"),
        )
        assert outputs == ["[exit code 1]", "a\n", "a\na\n"]
        list_result, surrogate_result = run_concurrently(
            second.bash(["ls"]), second.bash("echo \ud800\0")
        )
        assert isinstance(list_result, TypeError) and isinstance(surrogate_result, str)
        assert (
            run_concurrently(first.bash("submit"), first.bash("ls"))
            == ["[the episode has ended]"] * 2
        )
        assert (first.get_reward(), second.get_reward()) == (1, 0) and first.info["success"]
        first.reset()
        assert first.get_reward() == 0


def write_lettered_tasks(directory):
    """Write the tasks a to e, whose instructions are their names."""
    for name in "abcde":
        write_task(directory / name, format_reward_script("true"), instruction=name)
    return directory


def test_without_a_trainer_a_new_row_or_a_second_reset_starts_a_group(tmp_path):
    with make_shell_factory(write_lettered_tasks(tmp_path)) as factory:
        rollouts = [factory() for _ in range(4)]
        batches = ["".join(rollout.reset() for rollout in rollouts[:size]) for size in (3, 1, 3)]
        assert batches == ["aaa", "b", "ccc"]
        resets = [rollout.reset(prompt=index // 2) for index, rollout in enumerate(rollouts)]
        assert "".join(resets) == "ddee"
        assert (rollouts[0].reset(task="c"), rollouts[1].reset(seed=1)) == ("c", "b")


def train_and_list_tasks(factory, model, output_directory, max_steps, resume=None):
    """Train on equal rows in groups of 2, and return each batch's concatenated instructions."""
    batches = []

    def record_tasks(prompts, **columns):
        batches.append("".join(prompt[-1]["content"] for prompt in prompts))
        return [0.0] * len(prompts)

    config = trl.GRPOConfig(
        output_directory,
        max_steps=max_steps,
        num_generations=2,
        per_device_train_batch_size=4,
        max_completion_length=1,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    trl.GRPOTrainer(model, record_tasks, config, environment_factory=factory).train(resume)
    return batches


def test_each_grpo_group_has_its_own_task_also_after_a_resume(tmp_path, tiny_model):
    with make_shell_factory(write_lettered_tasks(tmp_path / "tasks")) as factory:
        assert train_and_list_tasks(factory, tiny_model, tmp_path, 2) == ["aabb", "ccdd"]
        assert train_and_list_tasks(factory, tiny_model, tmp_path, 3, resume=True) == ["eeaa"]


def test_group_that_spans_two_ranks_has_one_index():
    """Two ranks have 3 rollouts each, in groups of 2. Real ranks take too long to start."""

    def list_group_indices(rank):
        sizes = {"generation_batch_size": 6, "num_generations": 2, "num_iterations": 1}
        trainer = SimpleNamespace(
            args=SimpleNamespace(gradient_accumulation_steps=1, steps_per_generation=1, **sizes),
            accelerator=SimpleNamespace(process_index=rank, num_processes=2),
            model=SimpleNamespace(training=True),
            state=SimpleNamespace(global_step=0),
            num_generations=2,
        )
        groups, indices = SyncTrainerGroups(trainer), []
        for _ in range(2):
            trainer.environments = list("xyz")
            indices.append([*map(groups.get_group_index, trainer.environments)])
        return indices

    assert list_group_indices(0) == [[0, 0, 1], [3, 3, 4]]
    assert list_group_indices(1) == [[1, 2, 2], [4, 5, 5]]


def test_repeated_faults_raise_from_get_reward(tmp_path):
    with make_shell_factory(write_task(tmp_path / "task", "true"), max_restarts=2) as factory:
        rollout = factory()
        rollout.reset()
        assert rollout.get_reward() is None and "reward" in rollout.fault
        rollout.reset()
        assert isinstance(run_concurrently(rollout.bash("submit"))[0], agentenv.EnvError)
        with pytest.raises(agentenv.EnvError, match="2 faults in a row"):
            rollout.get_reward()


def test_api_task_has_the_request_tool():
    with EnvironmentFactory(SCENARIOS_DIRECTORY / "rest_api.toml", backend="sandbox") as factory:
        rollout = factory()
        assert transformers.utils.get_json_schema(rollout.request)["function"]["name"] == "request"
        assert rollout.reset(task="restock").startswith("Bring every item")
        assert run_concurrently(rollout.request("GET /"))[0].startswith("200\n")
        assert rollout.get_reward() < 1 and rollout.info["grader_output"]


def test_browser_task_has_the_browse_tool():
    require_programs("chromium-headless-shell")
    with EnvironmentFactory(SCENARIOS_DIRECTORY / "login.toml", backend="sandbox") as factory:
        rollout = factory()
        assert transformers.utils.get_json_schema(rollout.browse)["function"]["name"] == "browse"
        assert "opensesame" in rollout.reset() and rollout.get_reward() == 0
        actions = ["type 1 demo", "type 2 opensesame", "select 3 Europe", "click 4"]
        assert "Signed in as demo" in run_concurrently(*map(rollout.browse, actions))[-1]
        assert rollout.get_reward() == 1


def test_non_task_env_is_rejected():
    with assert_no_leaks(), pytest.raises(agentenv.UsageError, match="expected a shell"):
        EnvironmentFactory("CartPole-v1", backend=get_local_backend())


@pytest.mark.timeout(600)  # It may have to download the model.
def test_group_rollout_example_computes_advantages(monkeypatch, capsys):
    run_example(monkeypatch, "group_rollout.py")
    lines = re.findall(r"reward (\S+), advantage (\S+): (.*)", capsys.readouterr().out)
    rewards, advantages = np.array([line[:2] for line in lines], float).T
    assert len(lines) == 6 and rewards.std() > 0
    assert all("mkdir" in commands for reward, _, commands in lines if float(reward))
    np.testing.assert_allclose(advantages, (rewards - rewards.mean()) / rewards.std(), atol=0.01)
