"""The manual's examples run, its scenarios and commands are valid, and its links resolve."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import textwrap

import click
import pytest

from agentenv.cli import check, commands
from agentenv.scheduler import plan
from support.helpers import PROJECT_ROOT, require_backend, run_script
from support.language_model import save_tiny_model
from support.ray_namespace import run_offline
from support.tasks import SCENARIOS_DIRECTORY, format_reward_script, write_task

PAGES = [
    PROJECT_ROOT / "README.md",
    PROJECT_ROOT / "CONTRIBUTING.md",
    *sorted((PROJECT_ROOT / "docs").rglob("*.md")),
]

# The definitions that each page's examples assume. Other pages must be complete programs.
IMPORTS = "import agentenv, gymnasium\n"
PAGE_PREAMBLES = {
    "evaluation.md": IMPORTS + "policy = lambda observation: 1",
    "llm-trainers.md": IMPORTS + "env, commands = agentenv.make('Shell-v0'), ['ls'] * 8",
    "multi-agent.md": IMPORTS,
    "network.md": IMPORTS + "make_env = 'GridWorld-v0'",
    "recovery.md": IMPORTS
    + textwrap.dedent("""
        env, envs = agentenv.make("CartPole-v1"), agentenv.make_vec("CartPole-v1", 2)
        env.reset(), envs.reset()
        action, step, policy = 0, 7, lambda observations: [0] * len(observations)
    """),
    "task-sets.md": IMPORTS,
    "tasks.md": IMPORTS,
    "trainers.md": IMPORTS,
    "vector-env.md": IMPORTS + "policy = lambda observations: [0] * len(observations)",
}
# Substitutions that shorten an example, or create the envs that its page assumes.
REPLACEMENTS = {
    "while training:": "for _ in range(3):",
    "envs.async_reset(": "(envs := agentenv.make_vec('CartPole-v1', 16)).async_reset(",
    "episodes=1000": "episodes=20",
    '4096, cluster="auto"': '4, cluster="auto"',
    "/abs/gridworld.toml": str(SCENARIOS_DIRECTORY / "gridworld.toml"),
    "num_envs_per_env_runner=16": "num_envs_per_env_runner=2",
    ".learn(100_000)": ".learn(1)",
    'PPO("MlpPolicy", VecMonitor(envs)': 'PPO("MlpPolicy", VecMonitor(envs), n_steps=2',
}
# A block with one of these keywords needs an extra, and has its own test below.
EXTRA_KEYWORDS = (
    "from e2b import",
    "agentenv.inspect",
    "agentenv.mini_swe_agent",
    "agentenv.pettingzoo",
    "agentenv.sb3",
    "GenericEnvClient",
    "GRPOTrainer",
)
RAY_KEYWORDS = ("cluster=", "PPOConfig")

# `await` may stand outside a function, as in a notebook.
RUNNER = """
import ast, asyncio
for block in {blocks!r}:
    code = compile(block, "<the manual>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if coroutine := eval(code, globals()):
        asyncio.run(coroutine)
"""


def list_code_blocks(page, languages):
    found = re.findall(rf"^ *```(?:{languages})\n(.*?)```", page.read_text(), re.DOTALL | re.M)
    return [*map(textwrap.dedent, found)]


def list_core_python_blocks(page):
    blocks = list_code_blocks(page, "python")
    return [
        block
        for block in blocks
        if not any(keyword in block for keyword in EXTRA_KEYWORDS + RAY_KEYWORDS)
    ]


def list_python_blocks_with(keyword):
    blocks = [
        block for page in PAGES for block in list_code_blocks(page, "python") if keyword in block
    ]
    assert blocks, f"no example has {keyword}"
    return blocks


@pytest.fixture
def project_directory(tmp_path):
    """The project's scenarios, and tasks that need no image."""
    shutil.copytree(
        SCENARIOS_DIRECTORY, tmp_path / "scenarios", ignore=shutil.ignore_patterns("tasks")
    )
    for task_path in ("scenarios/tasks/fix-build", "extra/task-1", "extra/task-2"):
        write_task(tmp_path / task_path, format_reward_script("true"))
    return tmp_path


def build_script(*blocks):
    for old, new in REPLACEMENTS.items():
        blocks = [block.replace(old, new) for block in blocks]
    return RUNNER.format(blocks=blocks)


def run_blocks(directory, *blocks):
    require_backend("sandbox")
    return run_script(build_script(*blocks), cwd=directory)


def run_blocks_with_ray(directory, *blocks):
    require_backend("sandbox")
    return run_offline("-c", build_script(IMPORTS, *blocks), cwd=directory)


@pytest.mark.parametrize(
    "page", [*filter(list_core_python_blocks, PAGES)], ids=lambda page: page.name
)
def test_python_examples_run(page, project_directory):
    run_blocks(project_directory, PAGE_PREAMBLES.get(page.name, ""), *list_core_python_blocks(page))


def test_pettingzoo_examples_run(project_directory):
    pytest.importorskip("mpe2")
    run_blocks(project_directory, IMPORTS, *list_python_blocks_with("agentenv.pettingzoo"))


@pytest.mark.trainers
def test_sb3_example_runs(project_directory):
    pytest.importorskip("stable_baselines3")
    imports = "from stable_baselines3 import PPO, common\nVecMonitor = common.vec_env.VecMonitor"
    run_blocks(project_directory, IMPORTS, imports, *list_python_blocks_with("agentenv.sb3"))


@pytest.mark.trainers
def test_openenv_example_scores_one(project_directory):
    pytest.importorskip("openenv")
    require_backend("sandbox")
    argv = [sys.executable, "-m", "agentenv", "serve", "scenarios/shell.toml", "--port=0", "--json"]
    with subprocess.Popen(argv, cwd=project_directory, stdout=subprocess.PIPE) as server:
        try:
            served = json.loads(server.stdout.readline())
            blocks = list_python_blocks_with("GenericEnvClient")
            blocks = [block.replace("http://127.0.0.1:8000", served["url"]) for block in blocks]
            assert run_blocks(project_directory, f"token = {served['token']!r}", *blocks).endswith(
                "1.0\n"
            )
        finally:
            server.terminate()


@pytest.mark.ray
@pytest.mark.timeout(600)
def test_cluster_example_steps_envs_on_a_ray_node(project_directory):
    pytest.importorskip("ray")
    start_head = textwrap.dedent("""
        import pathlib, ray, subprocess, sys
        options = ["--head", "--include-dashboard=false", "--node-ip-address=127.0.0.1"]
        command = pathlib.Path(sys.executable).with_name("ray")
        subprocess.run([command, "start", *options], check=True)
    """)
    step_envs = textwrap.dedent("""
        envs.reset(seed=0)
        rewards = envs.step(envs.action_space.sample())[1]
        assert ray.is_initialized() and all(status.node for status in envs.status())
        envs.close()
        print("rewards:", rewards.tolist())
    """)
    examples = [block + step_envs for block in list_python_blocks_with("cluster=")]
    output = run_blocks_with_ray(project_directory, start_head, *examples)
    assert output.count(f"rewards: {[1.0] * 4}") == len(examples)


@pytest.mark.ray
@pytest.mark.timeout(600)
def test_rllib_examples_train(project_directory):
    pytest.importorskip("ray.rllib")
    start_ray = textwrap.dedent("""
        import ray
        from ray.rllib.algorithms.ppo import PPOConfig
        from ray.tune.registry import register_env
        ray.init(num_cpus=2, include_dashboard=False)
    """)
    train_once = textwrap.dedent("""
        config.env_runners(num_env_runners=1)
        config.training(train_batch_size_per_learner=64, minibatch_size=64, num_epochs=1)
        algorithm = config.build_algo()
        print("steps:", int(algorithm.train()["env_runners"]["num_env_steps_sampled"]))
        algorithm.stop()
    """)
    examples = [block + train_once for block in list_python_blocks_with("PPOConfig")]
    output = run_blocks_with_ray(project_directory, start_ray, *examples)
    step_counts = [int(count) for count in re.findall(r"steps: (\d+)", output)]
    # A runner with several envs can sample slightly more than the batch size.
    assert len(step_counts) == len(examples) and all(64 <= count < 72 for count in step_counts)


@pytest.mark.trainers
@pytest.mark.timeout(600)
def test_grpo_example_trains_on_rewards_from_guests(project_directory, tmp_path_factory):
    pytest.importorskip("trl")
    definitions = textwrap.dedent(f"""
        import datasets, trl
        model = {save_tiny_model(tmp_path_factory.mktemp("model"))!r}
        rows = datasets.Dataset.from_list([dict(prompt=[dict(role="user", content="")])])
        config = trl.GRPOConfig(
            "output", max_steps=1, logging_steps=1, num_generations=2, use_cpu=True, bf16=False,
            per_device_train_batch_size=2, max_completion_length=64, report_to="none",
        )
        trainers = []

        def GRPOTrainer(*arguments, **options):
            trainers.append(trl.GRPOTrainer(*arguments, args=config, **options))
            return trainers[-1]
    """)
    examples = list_python_blocks_with("GRPOTrainer")
    report = "print([trainer.state.log_history[0]['reward'] for trainer in trainers])"
    output = run_blocks(project_directory, definitions, *examples, report)
    assert output.endswith(f"{[1.0] * len(examples)}\n")


def iterate_scenario_blocks():
    for page in PAGES:
        for suffix in ("toml", "yaml"):
            for number, block in enumerate(list_code_blocks(page, suffix)):
                yield pytest.param(block, suffix, id=f"{page.name}-{suffix}-{number}")


@pytest.mark.parametrize(("block", "suffix"), [*iterate_scenario_blocks()])
def test_documented_scenario_passes_check(block, suffix, project_directory):
    if "environments" not in block:  # Add the agents that a lone table refers to.
        for name in ("keeper", "thief", "writer", "reviewer"):
            block += f'\n[[environments]]\nid = "{name}"\nenv = "GridWorld-v0"'
    (path := project_directory / f"scenarios/example.{suffix}").write_text(block)
    assert check.summarize_scenario(path, plan.plan_unbuilt_groups(path, None, {}), {})["pool"]


def iterate_command_lines():
    for page in PAGES:
        text = "\n".join(list_code_blocks(page, "sh")).replace("\\\n", " ")
        yield from re.findall(r"^(?:\S*/)?agentenv (.*)", text, re.MULTILINE)


@pytest.mark.parametrize("line", sorted(set(iterate_command_lines())), ids=lambda line: line[:40])
def test_documented_command_parses(line, project_directory, monkeypatch):
    monkeypatch.chdir(project_directory)
    for name in ("run", "tools"):
        (project_directory / name).mkdir()
    command, arguments = commands.main, shlex.split(line, comments=True)
    for path in (argument for argument in arguments if argument.startswith("scenarios/")):
        assert (PROJECT_ROOT / path).exists()
    while isinstance(command, click.Group):
        _, command, arguments = command.resolve_command(click.Context(command), arguments)
    assert command.make_context(command.name, arguments).params


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in list_anchors(target), f"{name}#{anchor}"
