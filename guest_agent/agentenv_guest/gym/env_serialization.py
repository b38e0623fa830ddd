"""Serializes the envs of a guest, if that can be shown to capture all of their state.

There are two routes. The first pickles the envs' objects and the state of their code, and fails if
it finds anything that a pickle would miss. The second uses `get_state` and `set_state`, and is
verified when it is loaded. All envs go in one pickle, because they may share objects.

Only a guest ever unpickles the result. Saves refer to `construct_envs`, `new_layer` and
`set_own_state` by name. Only release 0.1.0 wrote the last two, with one env in each pickle.
"""

import os
import threading
from collections.abc import Sequence
from contextvars import ContextVar
from operator import getitem, methodcaller
from typing import Any

from agentenv_guest.gym import custom_hooks, entropy, factories, state_hooks
from agentenv_guest.gym.code_state import Call, IncompleteStateError
from agentenv_guest.gym.custom_hooks import list_layers
from agentenv_guest.gym.process_state import ProcessState
from agentenv_guest.gym.state_pickler import MAX_ENV_BYTES, MAX_EXTRA_BYTES, StatePickler
from agentenv_guest.protocol.library_internals import rebuild_attribute_dict
from agentenv_guest.protocol.stored_names import unpickle
from agentenv_guest.runtime.checkpoint_scheduler import CheckpointDeferred, SerializedState

_pickled_factories: ContextVar[Sequence[bytes]] = ContextVar("pickled_factories")


def create_env(pickled_factory: bytes) -> Any:
    env = factories.create_env(pickled_factory)
    custom_hooks.record_initial_attributes(env)
    return env


def construct_envs(depths: list[int | None]) -> list[Any]:
    """Run each factory for its side effects, before a load overwrites them with the saved state.

    Return each new env's layer at its depth. An env whose depth is None is closed.
    """
    layers = []
    for pickled_factory, depth in zip(_pickled_factories.get(), depths, strict=True):
        env = create_env(pickled_factory)
        layers.append(env.close() if depth is None else list_layers(env)[depth])
    return layers


def new_layer(pickled_factory: bytes, depth: int) -> Any:
    return list_layers(factories.create_env(pickled_factory))[depth]


def set_own_state(layer: Any, state: bytes) -> None:
    layer.set_state(unpickle(state))


def _list_env_packages(envs: Sequence[Any]) -> set[str]:
    layers = (layer for env in envs for layer in list_layers(env))
    return {type(layer).__module__.partition(".")[0] for layer in layers}


def _pickle_envs(
    envs: Sequence[Any], process_state: ProcessState, uses_custom_hooks: bool, max_bytes: int
) -> SerializedState:
    env_packages = _list_env_packages(envs)
    pickler = StatePickler(env_packages, allows_gaps=uses_custom_hooks)
    depths: list[int | None] = [None] * len(envs)
    new_layers = Call(construct_envs, depths)
    restore_calls, slot_values = [], list(envs)
    for index, env in enumerate(envs):
        new_layer_call = getitem, (new_layers, index)
        if env is None:  # The runner needs an instance of a dropped env, for its metadata.
            depths[index], slot_values[index] = 0, Call(getitem, new_layers, index)
        elif uses_custom_hooks and (depth := custom_hooks.find_hooked_depth(env)) is not None:
            depths[index], layer = depth, list_layers(env)[depth]
            _check_outer_wrappers(env, layer, env_packages)
            pickler.reductions[id(layer)] = new_layer_call
            pickler.code_state.add_definition(type(layer), type(layer))
            restore_calls.append((layer, custom_hooks.capture_layer(layer, env_packages)))
        elif (state := state_hooks.get_state(layer := list_layers(env)[-1])) is not None:
            depths[index] = -1
            reduction = *new_layer_call, state, None, None, state_hooks.set_state
            pickler.reductions[id(layer)] = reduction
            slot_values[index] = Call(getitem, (env, type(layer)), 0)  # A subclass is user code.
    set_env_vars = Call(methodcaller("update", process_state.get_changed_env_vars()), os.environ)
    data = pickler.serialize((new_layers, set_env_vars, slot_values, restore_calls), max_bytes)
    if pickler.has_user_code and not uses_custom_hooks:
        process_state.check_unchanged(pickler.code_state.used_names)
    has_user_code = pickler.has_user_code or uses_custom_hooks
    return SerializedState(data, not uses_custom_hooks, has_user_code)


def _check_outer_wrappers(env: Any, hooked_layer: Any, env_packages: set[str]) -> None:
    """Raise an exception unless the wrappers around `hooked_layer` can be captured."""
    if env is not hooked_layer:
        pickler = StatePickler(env_packages)
        pickler.reductions[id(hooked_layer)] = tuple, ()
        pickler.serialize(env, MAX_ENV_BYTES)


def dump_envs(envs: Sequence[Any], process_state: ProcessState) -> SerializedState:
    """Implement `EnvAdapter.dump_state`."""
    live_envs = [env for env in envs if env is not None]
    has_hooks = [custom_hooks.find_hooked_depth(env) is not None for env in live_envs]
    global_rng_state = entropy.get_global_rng_state()
    try:
        # An env may have hooks because pickling all of it is expensive.
        max_bytes = len(envs) * (MAX_EXTRA_BYTES if any(has_hooks) else MAX_ENV_BYTES)
        return _pickle_envs(envs, process_state, False, max_bytes)
    except CheckpointDeferred:
        raise
    except Exception:
        if not any(has_hooks):
            raise
        if not all(has_hooks):
            raise IncompleteStateError("not all envs of the guest have get_state") from None
        return _pickle_envs(envs, process_state, True, len(envs) * MAX_ENV_BYTES)
    finally:
        entropy.set_global_rng_state(global_rng_state)
        _rebuild_attribute_dicts(live_envs)


def load_envs(data: bytes, pickled_factories: Sequence[bytes]) -> list[Any]:
    """Implement `EnvAdapter.load_state`."""
    with _pickled_factories.set(pickled_factories):
        _, _, envs, restore_calls = unpickle(data)
    for layer, captured in restore_calls:
        custom_hooks.restore_layer(layer, captured)
    _rebuild_attribute_dicts(envs)
    return list(envs)


def load_release_1_env(data: bytes, pickled_factory: bytes, is_complete: bool) -> Any:
    """Implement `EnvAdapter.load_release_1_state`."""
    if not is_complete:  # Repeat the constructor's side effects outside the env's own objects.
        factories.create_env(pickled_factory).close()
    return unpickle(data)


def _rebuild_attribute_dicts(envs: Sequence[Any]) -> None:
    """Restore the speed of attribute access, which pickling reduces."""
    if threading.active_count() > 1:
        return  # An attribute that another thread sets during the copy would be lost.
    for env in envs:
        for instance in (*list_layers(env), env.action_space):
            rebuild_attribute_dict(instance)
