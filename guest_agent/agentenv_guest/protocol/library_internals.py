"""Every use of another library's undocumented attributes, layouts or module names.

tests/unit/test_library_internals.py has a test for each, which fails if the library changes it.
"""

import random
import re
import sys
from collections.abc import Callable, Container
from functools import partial
from types import FrameType
from typing import Any

import msgpack
import numpy as np
from gymnasium import Env, Space, Wrapper
from gymnasium.utils import seeding
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

# Names instead of classes, because ale-py and MuJoCo are optional.
ATARI_ENV_CLASS = "ale_py.env.AtariEnv"
MUJOCO_ENV_CLASS = "gymnasium.envs.mujoco.mujoco_env.MujocoEnv"
VIDEO_RECORDER_MODULE = "gymnasium.wrappers.rendering"

# ALE writes its std::mt19937 last: a 32-bit length, then 624 words and a position, as text.
_ALE_GENERATOR = re.compile(rb"(..\0\0)(?=(?:\d+ ){624})", re.DOTALL)

# The constructor's validation costs as much as packing a small array.
make_ext_type = msgpack.ExtType._make


def checked_step(wrapper: Any, action: Any) -> Any:
    """Step an `OrderEnforcing` wrapper, and bypass it once its checks are complete.

    Saves refer to this function by name.
    """
    result = OrderEnforcing.step(wrapper, action)
    checker = wrapper.env
    # Gymnasium 1.2 checks only the first step.
    if checker.checked_step and getattr(checker, "checked_data_reuse", True):
        if "step" in vars(checker.env):  # An env that rebinds its own `step` may rebind it again.
            del wrapper.step
        else:
            wrapper.step = checker.env.step
    return result


def install_checker_bypass(env: Any) -> None:
    """Rebind `step` on the checking wrappers that `gymnasium.make` added, on this instance only.

    With hundreds of guests, each runs with cold CPU caches, and the wrappers' three calls cost a
    tenth of a step.
    """
    while isinstance(env, Wrapper):
        if type(env) is OrderEnforcing and type(env.env) is PassiveEnvChecker:
            vars(env).setdefault("step", partial(checked_step, env))
        env = env.env


def seed_env_generator(env: Env[Any, Any], seed: int) -> None:
    """Seed an unwrapped env without a reset. The public setter would set its seed to -1."""
    env._np_random, env._np_random_seed = seeding.np_random(seed)


def has_env_generator(env: Env[Any, Any]) -> bool:
    """Return whether an unwrapped env has created `np_random`. The property would create it."""
    return env._np_random is not None


def replace_entropy_source(draw_bits: Callable[[int], int]) -> None:
    """Make numpy and `random` call `draw_bits(bit_count)` whenever a seed is None."""
    original_seed = random.Random.seed

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        original_seed(self, draw_bits(128) if a is None else a, version)
        vars(self)["_is_unseeded"] = a is None

    vars(np.random.bit_generator)["randbits"] = draw_bits
    random.Random.seed = seed  # type: ignore[method-assign]
    random.seed = vars(random)["_inst"].seed


def is_unseeded(generator: Any, drawn_values: Container[int]) -> bool:
    """Return whether a generator's seed is from `draw_bits`, which returned `drawn_values`."""
    if isinstance(generator, random.Random):
        return bool(vars(generator).get("_is_unseeded"))
    entropy = getattr(generator._bit_generator.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy in drawn_values


def is_numba_seed_request(size: int, caller: FrameType) -> bool:
    """Return whether numba's C code calls `os.urandom`, to seed a thread's Mersenne Twister.

    It does so even just before an explicit seed, and `caller` is then the user's frame.
    """
    is_state_size = size == 624 * 4 and "numba._helperlib" in sys.modules
    return is_state_size and not {"urandom", "_urandom"} & set(caller.f_code.co_names)


def replace_system_random_source(draw_bytes: Callable[[int], bytes]) -> None:
    """Make `random.SystemRandom`, and so `secrets`, call `draw_bytes` instead of `os.urandom`."""
    vars(random)["_urandom"] = draw_bytes


def list_global_generators() -> list[Any]:
    """Return the objects behind the functions of `random` and `numpy.random`."""
    return [vars(random)["_inst"], vars(np.random.mtrand)["_rand"], np.random.get_bit_generator()]


def get_global_generator(index: int) -> Any:
    """Saves refer to this function by name."""
    return list_global_generators()[index]


def replace_function_variables(reduction: Any, function_globals: Any, cells: Any) -> Any:
    """Change cloudpickle's reduction of a function. It keeps its globals if they are None."""
    constructor, (code, copied_globals, name, defaults, _), *rest = reduction
    return constructor, (code, function_globals or copied_globals, name, defaults, cells), *rest


def get_space_generator(space: Space[Any]) -> np.random.Generator | None:
    """Return the generator of `space`, or None if unseeded. The public property would seed it."""
    return space._np_random


def set_space_generator(space: Space[Any], generator: np.random.Generator) -> None:
    space._np_random = generator


def predict_ale_draw(emulator_state: bytes) -> float:
    """Return the number that ALE will next compare with `repeat_action_probability`."""
    *_, length_match = _ALE_GENERATOR.finditer(emulator_state)
    text = emulator_state[length_match.end() :][: int.from_bytes(length_match[1], "little")]
    generator = random.Random(0)
    generator.setstate((3, tuple(map(int, text.split())), None))
    return generator.getrandbits(32) / 2**32


def rebind_mujoco_data(env: Any) -> None:
    """Point the env's model and renderer at `env.data`, after that has been replaced."""
    env.model = env.mujoco_renderer.model = env.data.model
    env.mujoco_renderer.data = env.data


def rebuild_attribute_dict(instance: object) -> None:
    """Give `instance` a new, equal `__dict__`, unless something else refers to the current one.

    After pickling, CPython 3.14 runs 11% more instructions for a CartPole step, until this is done.
    """
    if sys.getrefcount(vars(instance)) == 2:  # the instance's reference, and the argument
        object.__setattr__(instance, "__dict__", dict(vars(instance).items()))
