"""The parts of Gymnasium's `AsyncVectorEnv` and `Env` interfaces beyond `reset` and `step`."""

import inspect
import multiprocessing
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from test_interrupts import run_with_interrupt

import agentenv
from agentenv import EnvError, UsageError
from agentenv.vector.async_vector_env import AsyncAgentVectorEnv
from agentenv.vector.vector_env import AgentVectorEnv
from support.envs import ControlledEnv, EnvAction, ResetArgumentsEnv
from support.helpers import assert_same, get_local_backend, kill_process, make_vec, wait_until

create_cart_pole = partial(gymnasium.make, "CartPole-v1")


def create_env_with_space(observation_space):
    env = ControlledEnv()
    env.observation_space = observation_space
    return env


def list_factories(*observation_spaces):
    return [partial(create_env_with_space, space) for space in observation_spaces]


def list_public_names(class_):
    return {name for name in dir(class_) if not name.startswith("_")}


@pytest.fixture(scope="module")
def envs():
    with make_vec(lambda: ControlledEnv(sleep_seconds=1), 2) as envs:
        yield envs


def test_constructor_and_methods_have_gymnasiums_parameters():
    reference = gymnasium.vector.AsyncVectorEnv
    assert list_public_names(reference) <= list_public_names(agentenv.AsyncVectorEnv)
    for name in ("__init__", "reset_async", "reset_wait", "step_async", "step_wait", "call_wait"):
        expected, actual = (
            [
                (parameter.name, parameter.default)
                for parameter in inspect.signature(getattr(class_, name)).parameters.values()
            ]
            for class_ in (reference, agentenv.AsyncVectorEnv)
        )
        assert actual[: len(expected)] == expected


def test_split_calls_equal_sync_vector_env():
    factories, mode = [create_cart_pole] * 3, AutoresetMode.SAME_STEP
    reference = SyncVectorEnv(factories, autoreset_mode=mode)
    with agentenv.AsyncVectorEnv(
        factories, False, True, "spawn", False, autoreset_mode=mode, backend=get_local_backend()
    ) as envs:
        envs.reset_async(seed=0)
        assert_same(envs.reset_wait(), reference.reset(seed=0))
        for step_index in range(30):
            envs.step_async(np.ones(3, int))
            if step_index == 15:
                kill_process(envs.status()[1].pid)
            assert_same(envs.step_wait([None, 60][step_index % 2]), reference.step(np.ones(3, int)))
        envs.call_async("spec")
        assert envs.call_wait() == reference.get_attr("spec")
        assert envs.spec is None
        envs.step_async(np.ones(3, int))
        with pytest.warns(UserWarning, match="pending call to `step`"):
            envs.close(terminate=True)
    with pytest.raises(ClosedEnvironmentError):
        envs.step_wait()


def test_step_async_sends_the_actions_before_step_wait(envs):
    envs.reset(seed=0)
    envs.step_async([EnvAction.EXIT, EnvAction.NOOP])
    wait_until(lambda: envs.status()[0].restarts)
    assert envs.step_wait()[3].tolist() == [True, False]


def test_calls_out_of_order_raise_gymnasiums_errors(envs):
    envs.reset(seed=0)
    envs.step_async([EnvAction.NOOP] * 2)
    for call in (
        envs.reset,
        envs.reset_async,
        envs.async_reset,
        envs.recv,
        envs.render,
        envs.snapshot,
        partial(envs.step, [0, 0]),
        partial(envs.send, [0, 0]),
    ):
        with pytest.raises(AlreadyPendingCallError) as error:
            call()
        assert isinstance(error.value, UsageError)
        assert error.value.name == "step"
    with pytest.raises(NoAsyncCallError, match="reset_async"):
        envs.reset_wait()
    with pytest.raises(UsageError, match="timeout must be"):
        envs.step_wait("1")
    assert envs.step_wait()[0][:, 0].tolist() == [1, 1]


def test_timed_out_step_never_supplies_a_later_result(envs):
    expected = envs.reset(seed=0)
    envs.step_async([EnvAction.SLEEP, EnvAction.NOOP])
    with pytest.raises(multiprocessing.TimeoutError, match="step_wait"):
        envs.step_wait(timeout=0.01)
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step([EnvAction.NOOP] * 2)
    envs.reset_async(seed=0)
    assert_same(envs.reset_wait(60), expected)


def test_argument_of_the_wrong_type_raises_type_error_and_usage_error(envs):
    envs.reset(seed=0)
    for call in (partial(envs.step, 0), partial(envs.reset, options={"reset_mask": np.ones(2)})):
        with pytest.raises(TypeError) as error:
            call()
        assert isinstance(error.value, UsageError)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_reset_receives_the_arguments_that_sync_vector_env_passes(mode):
    reference = SyncVectorEnv([ResetArgumentsEnv] * 2, autoreset_mode=mode)
    with make_vec(ResetArgumentsEnv, 2, autoreset_mode=mode) as envs:
        for options in (None, {}, {"level": 1}, {"reset_mask": np.array([False, True])}):
            assert_same(envs.reset(options=options), reference.reset(options=options))
            for _ in range(2):
                assert_same(envs.step([0, 0]), reference.step([0, 0]))


def test_different_observation_spaces_are_batched_in_forks_and_saves(tmp_path):
    factories = list_factories(Box(0, 5, (2,), float), Box(0, 9, (2,), float))
    expected = SyncVectorEnv(factories, observation_mode="different").observation_space
    with make_vec(factories, observation_mode="different") as envs:
        assert envs.observation_space == expected
        envs.reset(seed=0)
        envs.save(tmp_path / "save")
        with envs.fork(2, [1]) as copies:
            assert copies.observation_space == Box(0, 9, (2, 2), float)
            assert copies.single_observation_space == Box(0, 9, (2,), float)
    with agentenv.load_vec(tmp_path / "save") as envs:
        assert envs.observation_space == expected


def test_custom_observation_spaces_replace_those_of_the_envs():
    spaces = Box(-1, 7, (1, 2), float), Box(-1, 7, (2,), float)
    with make_vec(ControlledEnv, observation_mode=spaces) as envs:
        assert (envs.observation_space, envs.single_observation_space) == spaces
    with pytest.raises(EnvError, match="shape or dtype"):
        make_vec(ControlledEnv, observation_mode=(spaces[0], Discrete(2)))


def test_equal_dict_spaces_with_another_key_order_are_rejected():
    items = [("a", Discrete(2)), ("b", Discrete(2))]
    with pytest.raises(EnvError, match="order of keys"):
        make_vec(list_factories(Dict(items), Dict(items[::-1])))


def test_max_concurrency_serializes_steps_and_survives_a_lost_guest():
    class IntervalEnv(ControlledEnv):
        def step(self, action):
            start_time = time.monotonic()
            *result, _ = super().step(action)
            return *result, {"start_time": start_time, "end_time": time.monotonic()}

    with make_vec(lambda: IntervalEnv(0.05), 3, max_concurrency=1) as envs:
        envs.reset(seed=0)
        assert envs.step([EnvAction.NOOP, EnvAction.EXIT, EnvAction.NOOP])[3].tolist() == [0, 1, 0]
        envs.reset(seed=0)
        info = envs.step([EnvAction.SLEEP] * 3)[-1]
    assert all(np.sort(info["end_time"])[:-1] <= np.sort(info["start_time"])[1:])


def test_interrupt_loses_no_permit_of_max_concurrency():
    reference, actions = SyncVectorEnv([create_cart_pole] * 3), np.ones(3, int)
    with make_vec(create_cart_pole, 3, max_concurrency=1) as envs:
        envs.reset(seed=0)
        step = partial(envs.step, actions)
        targets = [
            (code, *position)
            for code, *position in run_with_interrupt(step)
            if code.co_filename.endswith(("concurrency.py", "interrupts.py"))
        ]
        assert targets
        for seed, target in enumerate(targets):
            run_with_interrupt(step, target)
            assert_same(envs.reset(seed=seed), reference.reset(seed=seed), str(target))
            assert_same(step(), reference.step(actions), str(target))


@pytest.mark.parametrize("source", ["FrozenLake-v1", lambda: gymnasium.make("FrozenLake-v1")])
def test_spec_makes_another_isolated_env(source):
    with agentenv.make(source, backend=get_local_backend()) as env:
        assert (env.spec.id, env.spec.max_episode_steps) == ("FrozenLake-v1", 100)
        check_env(env, skip_render_check=True)
        with env.spec.make(render_mode="ansi") as other:
            assert isinstance(other.unwrapped, agentenv.AgentENV)
            other.reset()
            assert "FFF" in other.render()


def test_wrapper_attributes_reach_the_env_in_its_guest():
    with agentenv.make(ControlledEnv, backend=get_local_backend()) as isolated_env:
        env = gymnasium.wrappers.TimeLimit(isolated_env, 5)
        assert env.set_wrapper_attr("sleep_seconds", 7)
        assert env.get_wrapper_attr("sleep_seconds") == isolated_env.get_attr("sleep_seconds") == 7
        assert env.get_wrapper_attr("run_function")(divmod, 7, 2) == (3, 1)
        assert env.has_wrapper_attr("run_function")
        assert not env.has_wrapper_attr("missing")
        with pytest.raises(AttributeError):
            env.get_wrapper_attr("missing")


def test_open_vec_has_every_method_and_property_of_make_vec():
    # `close_extras` is the hook that Gymnasium's `close` calls. The others are set per instance.
    exempt_names = {"close_extras", "metadata", "render_mode"}
    assert (
        list_public_names(AgentVectorEnv) - list_public_names(AsyncAgentVectorEnv) <= exempt_names
    )
