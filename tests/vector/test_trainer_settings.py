"""Guests get the plain data that the trainer has set in the env's own modules."""

import importlib
import logging
import os
import sys

import pytest

import agentenv
from agentenv.scheduler.plan import plan_groups
from support.helpers import kill_process, make_vec

CONFIG_SOURCE = """
import dataclasses
SIZE = 2
OPTIONS = {"speed": 1}

@dataclasses.dataclass
class Weights:
    bonus: float = 0.0

WEIGHTS = Weights()
"""
ENV_SOURCE = """
import os, tempfile
import gymnasium
import settings_config
from settings_config import OPTIONS, WEIGHTS

SCALE = 1.0
DIFFICULTY = "easy"
TOKEN = os.environ.get("SETTINGS_TOKEN")
HEADERS = {"token": TOKEN}
LEVEL = os.environ.get("SETTINGS_LEVEL", "default")
MODE = os.getenv("SETTINGS_MODE", "default")
PID = os.getpid()
is_initialized, handle = False, None

def set_difficulty(difficulty):
    global DIFFICULTY
    DIFFICULTY = difficulty

def initialize():
    global is_initialized, handle
    if not is_initialized:
        is_initialized, handle = True, tempfile.TemporaryFile()

class SettingsEnv(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(settings_config.SIZE)
    penalty = 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def describe(self, options=OPTIONS):
        initialize()
        return {
            "set": [SCALE, DIFFICULTY, MODE, options["speed"], WEIGHTS.bonus, self.penalty],
            "own": [HEADERS["token"], LEVEL, handle is not None],
            "pid": PID,
        }
"""


@pytest.fixture
def env_module(tmp_path, monkeypatch):
    (tmp_path / "settings_config.py").write_text(CONFIG_SOURCE)
    (tmp_path / "settings_env.py").write_text(ENV_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SETTINGS_TOKEN", "secret")
    config = importlib.import_module("settings_config")
    config.SIZE = 7
    yield importlib.import_module("settings_env")
    del sys.modules["settings_config"], sys.modules["settings_env"]


@pytest.mark.parametrize("by_name", [False, True])
def test_settings_reach_guests_and_saves_but_process_values_do_not(env_module, by_name, tmp_path):
    env_module.SCALE, env_module.MODE, env_module.SettingsEnv.penalty = 10.0, "fast", -1
    env_module.OPTIONS["speed"], env_module.WEIGHTS.bonus = 3, 0.5
    env_module.set_difficulty("hard")
    env_module.initialize()
    env_module.handle.close()

    def assert_settings(envs):
        (description,) = envs.call("describe")
        assert description["set"] == [10.0, "hard", "fast", 3, 0.5, -1]
        assert description["own"] == [None, "passed", True]
        assert description["pid"] != os.getpid() and envs.single_action_space.n == 7

    env = "settings_env:SettingsEnv" if by_name else env_module.SettingsEnv
    with make_vec(env, 1, env_vars={"SETTINGS_LEVEL": "passed"}) as envs:
        envs.reset(seed=0)
        kill_process(envs.status()[0].pid)
        assert_settings(envs)
        envs.save(tmp_path / "save")
    env_module.SCALE = 0.0
    with agentenv.load_vec(tmp_path / "save") as envs:
        assert_settings(envs)
    assert b"secret" not in (tmp_path / "save").read_bytes()


@pytest.mark.parametrize("source", ["imported", "not_imported", "lambda"])
def test_withheld_variable_is_named(env_module, source, monkeypatch, caplog):
    monkeypatch.setenv("SETTINGS_LEVEL", "hard")
    env = "settings_env:SettingsEnv"
    if source == "lambda":
        env = lambda: os.getenv("SETTINGS_TOKEN")  # noqa: E731
    with pytest.MonkeyPatch.context() as patch, caplog.at_level(logging.WARNING, "agentenv"):
        if source == "not_imported":
            patch.delitem(sys.modules, "settings_env")
        plan_groups(env, 1, {"env_vars": {"SETTINGS_LEVEL": "easy"}})
    (message,) = caplog.messages
    assert "SETTINGS_TOKEN" in message and "env_vars" in message
    assert "SETTINGS_LEVEL" not in message and "secret" not in message
