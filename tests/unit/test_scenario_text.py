"""A scenario's text fields keep an unquoted scalar's spelling, and other fields get its value."""

import datetime
import json

import pytest

from agentenv import ScenarioError
from agentenv.scenario import files
from agentenv.scheduler import plan

TOML_NUMBERS = ["8000", "-0", "+5", "0x10", "0o22", "0b11", "1_000", "1.10", "1e3", "-inf", "nan"]
YAML_SCALARS = [
    *TOML_NUMBERS,
    *("022", "01234", "089", ".5", ".inf", "12:30", "yes", "no", "true", "False", "null", "~"),
    *("2024-01-02", "2024-13-45", "2024-01-02T03:04:05Z", "="),
]


@pytest.fixture
def write_scenario(tmp_path):
    def write_text(suffix, text):
        (path := tmp_path / f"scenario.{suffix}").write_text(text)
        return path

    return write_text


@pytest.mark.filterwarnings("ignore::ruamel.yaml.error.MantissaNoDotYAML1_1Warning")
@pytest.mark.parametrize("directive", ["", "%YAML 1.1\n---\n"])
def test_yaml_env_vars_keep_their_spelling(write_scenario, directive):
    expected = {f"V{index}": text for index, text in enumerate(YAML_SCALARS)} | {"NULL": "1"}
    lines = "".join(f"    {name}: {text}\n" for name, text in expected.items())
    text = f"{directive}global:\n  env_vars:\n{lines}environments: [{{env: A-v0}}]"
    (environment,) = files.load_environments(write_scenario("yaml", text))
    assert environment.env_vars == expected
    assert {type(text) for item in environment.env_vars.items() for text in item} == {str}


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", " # 0x1, 2\n"])
def test_toml_env_vars_keep_their_spelling(write_scenario, line_ending):
    expected = {f"V{index}": text for index, text in enumerate(TOML_NUMBERS)}
    lines = ["[[environments]]", 'env = "A-v0"', "count = 0x10", 'env_vars.S = "a = 0x10, 1_0]"']
    lines += [f"env_vars.{name} = {text}" for name, text in expected.items()]
    (environment,) = files.load_environments(write_scenario("toml", line_ending.join(lines)))
    assert environment.env_vars == expected | {"S": "a = 0x10, 1_0]"}
    assert environment.count == 16


def test_json_syntax_keeps_its_spelling(write_scenario):
    text = '{"environments": [{"env": "A-v0", "env_vars": {"A": 1.10, "B": 1E3, "C": null}}]}'
    (environment,) = files.load_environments(write_scenario("yaml", text))
    assert environment.env_vars == {"A": "1.10", "B": "1E3", "C": "null"}


def test_names_and_paths_keep_their_spelling_and_an_alias_can_also_be_a_number(write_scenario):
    text = """
    environments: [{env: A-v0, id: &id 007, count: *id, run_dir: 1.10, image: 22.10, seed: null}]
    team: {messages: {007: [010, 1.50]}, shared_reward: true}
    """
    path = write_scenario("yaml", text)
    (environment,) = files.load_environments(path)
    assert (environment.id, environment.count, environment.seed) == ("007", 7, None)
    assert (environment.run_dir.name, environment.image) == ("1.10", "22.10")
    team = files.load_team(path)
    assert team.messages == {"007": ["010", "1.50"]} and team.shared_reward is True


def test_task_config_has_text_in_text_fields_and_numbers_in_the_others(write_scenario):
    text = """
    environments:
    - env: RestAPI-v0
      config: {service: true, max_output: 1e3, max_steps: ~, tasks: {007: {goal: 1.10, grader: a}}}
    """
    (group,) = plan.load_scenario_groups(write_scenario("yaml", text), {})
    description = repr(vars(group.task_env_plan))
    assert all(part in description for part in ("'007'", "'1.10'", "'true'", "'max_output': 1000"))


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("yaml", "environments: [{env: A-v0, config: {a: [0x10, 1.10, true], b: 2024-01-02}}]"),
        ("toml", '[[environments]]\nenv = "A-v0"\nconfig = {a = [0x10,1.10,true], b = 2024-01-02}'),
    ],
)
def test_gymnasium_config_has_typed_values(write_scenario, suffix, text):
    config = files.load_environments(write_scenario(suffix, text))[0].config
    assert json.dumps(config["a"]) == "[16, 1.1, true]"
    assert config["b"] == datetime.date(2024, 1, 2)


def test_gymnasium_config_has_typed_keys_and_nulls(write_scenario):
    text = "global: {config: {env_vars: {1: null}}}\nenvironments: [{env: A-v0}]"
    (environment,) = files.load_environments(write_scenario("yaml", text))
    assert environment.config == {"env_vars": {1: None}}


@pytest.mark.parametrize(
    ("keys", "message"),
    [("env_vars: {A: }", "env_vars.A: expected a string"), ("count: true", "expected a number")],
)
def test_scalar_of_the_wrong_kind_is_rejected(write_scenario, keys, message):
    with pytest.raises(ScenarioError, match=message):
        files.load_environments(write_scenario("yaml", f"environments: [{{env: A-v0, {keys}}}]"))
