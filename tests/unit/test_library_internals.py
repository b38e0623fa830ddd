"""Each test fails if a library changes an internal that the guest depends on."""

import io
import pickle
import pkgutil
import random
import sys
import types

import cloudpickle
import gymnasium
import msgpack
import numpy as np
import pytest
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from agentenv_guest.gym import env_serialization
from agentenv_guest.gym.process_state import ProcessState
from agentenv_guest.protocol import library_internals
from agentenv_guest.protocol.stored_names import unpickle
from support.helpers import assert_same, require_env_package


def make_bypassed_env():
    env = gymnasium.make("CartPole-v1")
    library_internals.install_checker_bypass(env)
    return env


def record_calls(function, *arguments):
    """Return the qualified names of the Python functions that the call runs."""
    names = []

    def record_call(frame, event, argument):
        if event == "call":
            names.append(frame.f_code.co_qualname)

    sys.setprofile(record_call)
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return names


def test_checkers_are_bypassed_only_after_their_checks_complete():
    env, reference = make_bypassed_env(), gymnasium.make("CartPole-v1")
    assert (type(env.env), type(env.env.env)) == (OrderEnforcing, PassiveEnvChecker)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)
    assert_same(env.reset(seed=0), reference.reset(seed=0))
    for _ in range(4):
        if env.env.step == env.unwrapped.step:
            break
        assert_same(env.step(0), reference.step(0))
    skipped_calls = set(record_calls(reference.step, 0)) - set(record_calls(env.step, 0))
    assert skipped_calls == {"OrderEnforcing.step", "Wrapper.step", "PassiveEnvChecker.step"}


def test_state_with_released_module_name_loads_and_steps():
    env = make_bypassed_env()
    env.reset(seed=0)
    state = pickle.dumps(env, protocol=2)  # Protocol 2 has no length prefix on module names.
    released_state = state.replace(
        b"agentenv_guest.protocol.library_internals", b"agentenv_guest.checkers"
    )
    assert released_state != state
    assert_same(unpickle(released_state).step(0), env.step(0))


def test_seed_env_generator_sets_public_generator_and_seed():
    env = gymnasium.make("CartPole-v1")
    library_internals.seed_env_generator(env.unwrapped, 7)
    assert env.np_random_seed == 7
    assert env.np_random.random() == np.random.default_rng(7).random()


def test_space_samples_from_assigned_generator():
    space, generator = gymnasium.spaces.Discrete(1 << 30), np.random.default_rng(7)
    assert library_internals.get_space_generator(space) is None
    library_internals.set_space_generator(space, generator)
    assert library_internals.get_space_generator(space) is space.np_random is generator
    assert space.sample() == gymnasium.spaces.Discrete(1 << 30, seed=7).sample()


def test_unchecked_ext_type_packs_like_checked_ext_type():
    unchecked = library_internals.make_ext_type((3, b"data"))
    assert msgpack.packb(unchecked, strict_types=True) == msgpack.packb(msgpack.ExtType(3, b"data"))


def test_video_recorder_module_name_is_current():
    assert gymnasium.wrappers.RecordVideo.__module__ == library_internals.VIDEO_RECORDER_MODULE


@pytest.mark.parametrize(
    ("env_id", "class_name"),
    [
        ("ale_py:ALE/Pong-v5", library_internals.ATARI_ENV_CLASS),
        ("Hopper-v5", library_internals.MUJOCO_ENV_CLASS),
    ],
)
def test_state_hook_class_name_is_current(env_id, class_name):
    require_env_package(env_id)
    env_class = pkgutil.resolve_name(class_name)
    assert f"{env_class.__module__}.{env_class.__name__}" == class_name
    with gymnasium.make(env_id) as env:
        assert isinstance(env.unwrapped, env_class)


def test_predicted_draw_matches_ale_action_repeat():
    require_env_package(env_id := "ale_py:ALE/Breakout-v5")
    right, left, paddle_address = 2, 3, 72
    with gymnasium.make(env_id, frameskip=1, repeat_action_probability=0.5) as env:
        ale = env.unwrapped.ale
        env.reset(seed=0)

        def get_paddle_position(state, previous_action):
            """Return the paddle's position after one frame of `right`, and a few more frames."""
            while True:  # ALE keeps the previous action across a restore.
                repeats = library_internals.predict_ale_draw(ale.cloneState(True).serialize()) < 0.5
                env.step(previous_action)
                if not repeats:
                    break
            ale.restoreState(state)
            for _ in range(4):
                env.step(right)
            return ale.getRAM()[paddle_address]

        predicted_repeats, observed_repeats = [], []
        for seed in range(12):
            env.reset(seed=seed)
            state = ale.cloneState(include_rng=True)
            predicted_repeats.append(library_internals.predict_ale_draw(state.serialize()) < 0.5)
            observed_repeats.append(
                get_paddle_position(state, left) != get_paddle_position(state, right)
            )
    assert predicted_repeats == observed_repeats and set(predicted_repeats) == {False, True}


def test_rebind_mujoco_data_leaves_no_reference_to_old_data():
    require_env_package("Hopper-v5")
    with gymnasium.make("Hopper-v5") as wrapped:
        env = wrapped.unwrapped
        replaced_ids = {id(env.model), id(env.data)}
        renderer_attributes = set(vars(env.mujoco_renderer))
        old_data, env.data = env.data, pickle.loads(pickle.dumps(env.data))
        library_internals.rebind_mujoco_data(env)
        attributes = [*vars(env).values(), *vars(env.mujoco_renderer).values()]
        assert replaced_ids.isdisjoint(map(id, attributes)) and env.model is not old_data.model
        assert set(vars(env.mujoco_renderer)) == renderer_attributes


def test_attribute_dict_is_rebuilt_unless_shared():
    env = gymnasium.make("CartPole-v1").unwrapped
    attributes, dict_id = list(vars(env).items()), id(vars(env))
    library_internals.rebuild_attribute_dict(env)
    assert id(vars(env)) != dict_id and list(vars(env).items()) == attributes
    env.settings = vars(env)
    library_internals.rebuild_attribute_dict(env)
    assert env.settings is vars(env)


def test_dump_env_rebuilds_attribute_dict(monkeypatch):
    env, rebuilt_instances = gymnasium.make("CartPole-v1"), []
    monkeypatch.setattr(env_serialization, "rebuild_attribute_dict", rebuilt_instances.append)
    monkeypatch.setattr("threading.active_count", lambda: 1)  # Other tests may leave threads.
    env_serialization.dump_envs([env], ProcessState())
    assert env.unwrapped in rebuilt_instances


def test_global_generators_are_those_behind_the_module_functions():
    python_generator, numpy_generator, bit_generator = library_internals.list_global_generators()
    assert random.random.__self__ is python_generator
    assert np.random.random.__self__ is numpy_generator
    position = bit_generator.state["state"]["pos"]
    np.random.random()
    assert bit_generator.state["state"]["pos"] != position


def test_replace_function_variables_sets_globals_and_cells():
    offset = 1
    reduction = cloudpickle.Pickler(io.BytesIO()).reducer_override(lambda: offset)
    function_globals, cells = {"__name__": "other"}, (types.CellType(5),)
    constructor, arguments, *_ = library_internals.replace_function_variables(
        reduction, function_globals, cells
    )
    function = constructor(*arguments)
    assert function.__globals__ is function_globals and function() == 5


def test_unseeded_generators_draw_from_the_replaced_entropy_source(monkeypatch):
    for owner, name in [
        (np.random.bit_generator, "randbits"),
        (random.Random, "seed"),
        (random, "seed"),
    ]:
        monkeypatch.setattr(owner, name, getattr(owner, name))  # Restored after the test.
    library_internals.replace_entropy_source(lambda bit_count: 7)
    env = gymnasium.make("CartPole-v1").unwrapped
    assert not library_internals.has_env_generator(env)
    assert env.np_random.random() == np.random.default_rng(7).random()
    assert library_internals.has_env_generator(env)
    random.seed()
    assert random.random() == random.Random().random() == random.Random(7).random()
