"""Tests loading saves whose bytecode is from another version of Python."""

import time
from dataclasses import dataclass

import cloudpickle
import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TransformObservation, TransformReward

import agentenv
from agentenv import SaveError, UsageError
from agentenv.recovery.log import Checkpoint
from agentenv.vector import save_file
from agentenv_guest.runtime import saved_pickles
from agentenv_guest.runtime.definitions import MissingDefinitionError
from support.helpers import assert_same, make_vec


def simulate_other_python_version(path):
    """Change a save's Python version, and corrupt its bytecode so that running it crashes."""

    def corrupt_bytecode(data):
        resume_instruction = (lambda: None).__code__.co_code[:2]
        for code in iterate_code(create_factory.__code__):
            data = data.replace(
                code.co_code, resume_instruction + b"\xff" * (len(code.co_code) - 2)
            )
        return data

    header, *guest_records = save_file.read_records(path)
    header["python"] = {"version": "3.99.0", "bytecode": b"none"}
    for group in header["groups"]:
        group["recipes"] = [*map(corrupt_bytecode, group["recipes"])]
    for guest_record in guest_records:
        for segment in guest_record["past"]:
            checkpoint = Checkpoint.from_state(corrupt_bytecode(segment[0]), segment[2])
            segment[:2] = checkpoint.state, checkpoint.checksum
    save_file.write_records(path, [header, *guest_records])


def iterate_code(code):
    for constant in code.co_consts:
        if hasattr(constant, "co_code"):
            yield constant
            yield from iterate_code(constant)


def create_factory(scale):
    @dataclass
    class ResetOptions:
        offset: float

    def make_env(delay=0.0):
        class RewardAccumulator(gymnasium.Wrapper):
            total = 0.0

            def reset(self, *, seed=None, options=None):
                self.total += options["start"].offset if options else 0.0
                return super().reset(seed=seed)

            def step(self, action):
                time.sleep(delay)
                observation, reward, *rest = super().step(action)
                self.total += reward * scale
                return observation, self.total, *rest

        env = RewardAccumulator(gymnasium.make("CartPole-v1"))
        env = TransformObservation(env, lambda value: value * 2, None)
        return TransformReward(env, lambda value: value * 0.5 + len([ResetOptions]))

    return make_env, ResetOptions


def step_envs(envs, step_count):
    return [envs.step(np.full(envs.num_envs, step % 2)) for step in range(step_count)]


@pytest.mark.parametrize("step_count", [3, 900], ids=["journal", "checkpoint"])
def test_state_survives_two_version_changes(step_count, tmp_path):
    path = tmp_path / "save"
    factory, options_class = create_factory(3)
    with make_vec(factory, 2, envs_per_sandbox=2, config={"delay": 0.002}) as reference:
        reference.reset(seed=0, options={"start": options_class(7.0)})
        step_envs(reference, step_count)
        reference.save(path)
        for _ in range(2):
            simulate_other_python_version(path)
            with pytest.raises(SaveError, match=r"bytecode from Python 3\.99\.0"):
                agentenv.load_vec(path)
            with agentenv.load_vec(path, create_factory(3)[0]) as envs:
                assert_same(step_envs(envs, 10), step_envs(reference, 10))
                envs.save(path)
        with agentenv.load_vec(path) as envs:
            assert_same(step_envs(envs, 10), step_envs(reference, 10))


def test_load_fails_if_saved_function_has_no_current_definition(tmp_path):
    with make_vec("CartPole-v1", 1) as envs:
        envs.reset(seed=0)
        envs.set_attr("shaping", eval("lambda reward: reward", {"__name__": "__main__"}))
        envs.save(tmp_path / "save")
    simulate_other_python_version(tmp_path / "save")
    with pytest.raises(SaveError, match=r"__main__\.<lambda>"):
        agentenv.load_vec(tmp_path / "save")


def test_ambiguous_lambda_raises_missing_definition_error():
    factory = eval(
        "lambda: (lambda x: x + 1, lambda x: x - 1, lambda x: x + 500)", {"__name__": "__main__"}
    )
    pickled_factory = cloudpickle.dumps((factory, {}))
    add_one, _, add_500 = factory()
    assert saved_pickles.load_value(cloudpickle.dumps(add_500), pickled_factory)(1) == 501
    with pytest.raises(MissingDefinitionError):
        saved_pickles.load_value(cloudpickle.dumps(add_one), pickled_factory)


def test_factory_count_must_divide_saved_env_count(tmp_path):
    factory = create_factory(1)[0]
    with make_vec(factory, 3) as envs:
        envs.save(tmp_path / "save")
    with pytest.raises(UsageError, match="2 factories, but the save has 3 envs"):
        agentenv.load_vec(tmp_path / "save", [factory] * 2)
