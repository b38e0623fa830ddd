"""State hooks for Atari and MuJoCo envs, which lose their state when they are pickled."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from agentenv_guest.protocol import library_internals
from agentenv_guest.protocol.library_internals import ATARI_ENV_CLASS, MUJOCO_ENV_CLASS
from agentenv_guest.runtime.checkpoint_scheduler import CheckpointDeferred


class StateHook(NamedTuple):
    get_state: Callable[[Any], Any]
    set_state: Callable[[Any, Any], None]


def _get_attributes(env: Any, *excluded_names: str) -> dict[str, Any]:
    return {name: value for name, value in vars(env).items() if name not in excluded_names}


def _get_atari_state(env: Any) -> Any:
    emulator_state = env.ale.cloneState(include_rng=True).serialize()
    # ALE's state omits the previous action, which matters only if the next frame repeats it.
    next_draw = library_internals.predict_ale_draw(emulator_state)
    if next_draw < env.ale.getFloat("repeat_action_probability"):
        raise CheckpointDeferred
    return _get_attributes(env, "ale"), emulator_state


def _set_atari_state(env: Any, state: Any) -> None:
    attributes, emulator_state = state
    vars(env).update(attributes)
    env.ale.restoreState(sys.modules["ale_py"].ALEState(emulator_state))


def _get_mujoco_state(env: Any) -> Any:
    # Keep all of mjData, which includes the model: envs read values that qpos and qvel do not
    # determine.
    return _get_attributes(env, "model", "mujoco_renderer")


def _set_mujoco_state(env: Any, state: Any) -> None:
    vars(env).update(state)
    library_internals.rebind_mujoco_data(env)


_HOOKS = {
    ATARI_ENV_CLASS: StateHook(_get_atari_state, _set_atari_state),
    MUJOCO_ENV_CLASS: StateHook(_get_mujoco_state, _set_mujoco_state),
}


def _find_hook(env: Any) -> StateHook | None:
    class_names = (
        f"{base_class.__module__}.{base_class.__name__}" for base_class in type(env).__mro__
    )
    return next((_HOOKS[name] for name in class_names if name in _HOOKS), None)


def get_state(env: Any) -> Any:
    """Return the state of `env`, or None if it has no built-in hook."""
    return hook.get_state(env) if (hook := _find_hook(env)) else None


def set_state(env: Any, state: Any) -> None:
    """Restore `env` from a result of `get_state`. Saves refer to this function by name."""
    hook = _find_hook(env)
    assert hook is not None
    hook.set_state(env, state)


def reseed_env(env: Any, seed: int) -> None:
    """Reseed the random generators of `env` without ending its episode."""
    unwrapped_env = env.unwrapped
    library_internals.seed_env_generator(unwrapped_env, seed)
    if _find_hook(unwrapped_env) is _HOOKS[ATARI_ENV_CLASS]:
        # ALE applies a seed only when it loads a game, so reload and restore all but the generator.
        emulator_state = unwrapped_env.ale.cloneState(include_rng=False)
        unwrapped_env.seed_game(seed)
        unwrapped_env.load_game()
        unwrapped_env.ale.restoreState(emulator_state)
