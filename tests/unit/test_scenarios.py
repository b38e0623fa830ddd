"""Tests of scenario files, as `make`, `make_vec` and `agentenv check` load them."""

import os

import gymnasium
import pytest

import agentenv
from agentenv import ScenarioError
from agentenv.scenario import files, model
from agentenv.scheduler import plan
from agentenv.teams.plan import load_team_plan
from support.helpers import PROJECT_ROOT, assert_same, get_local_backend, make_vec

TOML = """
[global]
seed = 10
env_vars = { ROLE = "any", TEAM = "red" }

[[environments]]
id = "short"
env = "CartPole-v1"
count = 2
config = { max_episode_steps = 3 }

[[environments]]
id = "long"
env = "CartPole-v1"
seed = 99
memory_mb = 128
env_vars = { ROLE = "scout" }
"""
YAML = """
global:
  seed: 10
  env_vars: {ROLE: any, TEAM: red}
environments:
  - {id: short, env: CartPole-v1, count: 2, config: {max_episode_steps: 3}}
  - id: long
    env: CartPole-v1
    seed: 99
    memory_mb: 128
    env_vars: {ROLE: scout}
"""
ENTRY = '[[environments]]\nenv = "GridWorld-v0"\n'


@pytest.fixture
def write_file(tmp_path):
    def write_text(text, name="scenario.toml", encoding="utf-8"):
        (path := tmp_path / name).write_bytes(text.encode(encoding))
        return path

    return write_text


@pytest.mark.parametrize(
    "path", sorted((PROJECT_ROOT / "scenarios").glob("*.*ml")), ids=os.path.basename
)
def test_bundled_scenario_is_valid(path):
    assert plan.load_scenario_groups(path, {})


def test_toml_and_yaml_load_equally_with_any_line_ending_or_bom(write_file):
    expected = files.load_environments(write_file(TOML))
    assert files.load_environments(write_file(YAML, "scenario.yaml")) == expected
    for text, name in ((TOML, "Windows.TOML"), (YAML, "windows.yml")):
        path = write_file(text.replace("\n", "\r\n"), name, "utf-8-sig")
        assert files.load_environments(path) == expected


def test_seed_config_and_env_vars_are_per_environment(write_file):
    reference = gymnasium.make_vec("CartPole-v1", 3, "sync")
    with make_vec(write_file(TOML)) as envs:
        assert_same(envs.reset(), reference.reset(seed=[10, 11, 99]))
        assert [envs.step([0, 1, 0])[3].tolist() for _ in range(3)][-1] == [True, True, False]
        envs.set_attr("get_env_vars", lambda: (os.environ["ROLE"], os.environ["TEAM"]))
        assert envs.call("get_env_vars") == (("any", "red"), ("any", "red"), ("scout", "red"))


def test_make_selects_first_or_named_environment(write_file):
    path, backend = write_file(TOML), get_local_backend()
    for env, seed in [
        (agentenv.make(path, backend=backend), 10),
        (agentenv.AgentENV({"config_file": str(path), "id": "long", "backend": backend}), 99),
    ]:
        with env:
            assert_same(env.reset(), gymnasium.make("CartPole-v1").reset(seed=seed))
    with pytest.raises(ScenarioError, match="Did you mean 'long'"):
        agentenv.make(path, id="lung")


def test_paths_and_modules_resolve_relative_to_scenario_file(write_file):
    write_file("from support.envs import ControlledEnv as SiblingEnv", "sibling.py")
    path = write_file(
        '[[environments]]\nenv = "sibling:SiblingEnv"\nrun_dir = "runs"\nconfig.sleep_seconds = 4'
    )
    assert files.load_environments(path)[0].run_dir == path.parent / "runs"
    with make_vec(path) as envs:
        assert envs.get_attr("sleep_seconds") == (4,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENTRY + "memroy_mb = 64", r"environments\[0\].memroy_mb: .*Did you mean 'memory_mb'"),
        (ENTRY + 'backend = "firecraker"', r"backend: .*Did you mean 'firecracker'"),
        (ENTRY + "config = { sise = 3 }", r"config.sise: .*Did you mean 'size'"),
        (ENTRY + "count = 0", r"count: expected greater than or equal to 1, got 0"),
        (ENTRY + "count = true", r"count: expected a number"),
        (ENTRY + 'kernel_image = "none"', r"kernel_image: there is no file"),
        (ENTRY + "env_vars = { DEBUG = true }", r"env_vars.DEBUG: expected a string"),
        (ENTRY + "count = ", r"Invalid value"),
        (ENTRY + "count =\xa02", r"Line 3 has a no-break space"),
        ((ENTRY + 'id = "a"\n') * 2, r"environments\[1\].id: 'a' is used twice"),
        ("[globals]\n" + ENTRY, r"globals: unknown key. Did you mean 'global'"),
        ("[global]\ncount = 2\n" + ENTRY, r"global.count: this key belongs to one environment"),
        (ENTRY.replace("World", "Wrld"), r"env: unknown id .*Did you mean 'GridWorld-v0'"),
        ("[[environments]]\ncount = 1", r"env: this key is required"),
        ("", r"environments: expected a list"),
        pytest.param("#" * (files.MAX_FILE_BYTES + 1), "at most 1,048,576 bytes", id="huge"),
    ],
)
def test_validation_error_names_file_key_and_suggestion(write_file, text, message):
    with pytest.raises(ScenarioError, match=rf"scenario\.toml: .*{message}"):
        agentenv.make_vec(write_file(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("environments:\n  - env: a\n    env: b", "duplicate key"),
        ("environments:\n\t- env: a", "at line 2"),
        ("a: 1\n---\nb: 2", "expected a single document"),
        ("environments: !!python/object/apply:os.getpid []", "could not determine a constructor"),
    ],
)
def test_invalid_or_unsafe_yaml_is_rejected(write_file, text, message):
    with pytest.raises(ScenarioError, match=message):
        agentenv.make_vec(write_file(text, "scenario.yaml"))


def build_alias_chain(first_value, template):
    """Return YAML in which each value is `template`, with `*` as an alias of the previous value."""
    lines = [
        f"a{index}: &a{index} {template.replace('*', f'*a{index - 1}')}" for index in range(1, 40)
    ]
    return "\n".join([f"a0: &a0 {first_value}", *lines])


LIMIT_VIOLATIONS = {
    "lists.toml": (ENTRY + "config.a = " + "[" * 29 + "]" * 29, "nested at most 32 deep"),
    "unclosed.toml": (ENTRY + "config.a = " + "[" * 100_000, "nested at most 32 deep"),
    "dotted.toml": (ENTRY + "config" + ".a.'b'.\"c\"" * 50 + " no value", "nested at most 32 deep"),
    "cycle.yaml": ("environments: &all [*all]", "nested at most 32 deep"),
    "aliases.yaml": (
        build_alias_chain("x", "[*, *]"),
        "aliases may expand the document to at most 4,194,304",
    ),
    "merges.yaml": (build_alias_chain("{x: 1}", "{<<: [*, *]}"), "aliases may expand the document"),
    "many.toml": (ENTRY * 10_001, "expected at most 10,000, got 10,001"),
    "id.toml": (ENTRY + f'id = "{"x" * 201}"', "id: .*at most 200 characters"),
    "env_var.toml": (ENTRY + f'env_vars.A = "{"x" * 100_000}"', "at most 100,000 bytes in total"),
    "path.toml": (ENTRY + f'run_dir = "{"x" * 5000}"', "run_dir: File name too long"),
    "nul.toml": (ENTRY + r'run_dir = "a\u0000"', "run_dir: .*null"),
    "team.toml": (ENTRY + "count = 4097\n[team]\nsame_seed = true", "at most 4,096 agents"),
}


@pytest.mark.parametrize("name", LIMIT_VIOLATIONS)
def test_limit_violation_error_names_limit(write_file, name):
    text, message = LIMIT_VIOLATIONS[name]
    with pytest.raises(ScenarioError, match=f"{name}: .*{message}"):
        load_team_plan(write_file(text, name), {})


def test_max_config_depth_and_max_env_vars_size_are_accepted(write_file):
    value = "x" * (model.MAX_ENV_VARS_BYTES - len("A="))
    assert files.load_environments(write_file(ENTRY + "config.a = " + "[" * 28 + "]" * 28))
    with make_vec(write_file(ENTRY + f'env_vars.A = "{value}"')) as envs:
        envs.set_attr("get_env_var", lambda: os.environ["A"])
        assert envs.call("get_env_var") == (value,)


def test_yaml_environments_share_keys_through_alias(write_file):
    text = "environments:\n  - &one {env: CartPole-v1, id: a, count: 3}\n  - {<<: *one, id: b}"
    configs = files.load_environments(write_file(text, "scenario.yaml"))
    assert [(config.id, config.count) for config in configs] == [("a", 3), ("b", 3)]
