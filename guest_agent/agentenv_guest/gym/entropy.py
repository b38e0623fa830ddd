"""Supplies replayable entropy to the random generators that an env creates without a seed.

numpy and `random` seed such a generator from the operating system, which a replay cannot repeat.
In a guest they draw from `stream` instead, whose state is part of each checkpoint. This covers
`np_random`, spaces, ALE and numba, and leaves every explicit seed in effect.
"""

import hashlib
import os
import posix
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

import numpy as np

from agentenv_guest.gym import state_hooks
from agentenv_guest.gym.code_origin import Origin, get_origin
from agentenv_guest.protocol import library_internals
from agentenv_guest.system import GPU_DEVICES_VAR

_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
_MAX_VISITED_OBJECTS = 100_000
_MAX_CONTAINER_LENGTH = 1000  # A longer container holds data, not generators.


class _TorchImportHook:
    """A meta path finder that calls `on_import(torch)` as soon as torch has been imported.

    A guest that imports torch itself, as any with CUDA state does, has by then been seeded.
    """

    def __init__(self, on_import: Callable[[ModuleType], None]) -> None:
        self._on_import = on_import

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == "torch" else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        exec_module = spec.loader.exec_module

        def exec_and_notify(module: ModuleType) -> None:
            exec_module(module)
            self._on_import(module)

        spec.loader.exec_module = exec_and_notify  # type: ignore[method-assign]
        return spec


class EntropyStream:
    def __init__(self) -> None:
        self.state: tuple[int, int] | None = None  # The seed, and the number of draws since.
        self._owner_pid: int | None = None
        self.drawn_values: set[int] | None = None  # Recorded only during a template's warm-up.

    def install(self) -> None:
        """Make this process draw from the stream. Its children use the operating system."""
        if self._owner_pid is None:
            library_internals.replace_entropy_source(self.draw_bits)
            sys.meta_path.insert(0, _TorchImportHook(self.seed_torch))
        self._owner_pid = os.getpid()

    def set_seed(self, seed: int) -> None:
        self.state = seed, 0

    def draw_bits(self, bit_count: int) -> int:
        if self.state is None or os.getpid() != self._owner_pid:
            return int.from_bytes(posix.urandom(bit_count // 8 + 1)) % (1 << bit_count)
        seed, draw_count = self.state
        self.state = seed, draw_count + 1
        digest = hashlib.shake_128(b"%d %d" % (seed, draw_count)).digest(bit_count // 8 + 1)
        value = int.from_bytes(digest) % (1 << bit_count)
        if self.drawn_values is not None:
            self.drawn_values.add(value)
        return value

    def seed_torch(self, torch: ModuleType) -> None:
        """Seed torch without a draw, so that saved journals replay with the same later draws."""
        if self.state is not None and os.getpid() == self._owner_pid:
            digest = hashlib.shake_128(b"torch %d %d" % self.state).digest(8)
            torch.manual_seed(int.from_bytes(digest))


stream = EntropyStream()
_module_generators: list[Any] = []  # The unseeded ones that a template's imports created.


@contextmanager
def record_module_generators() -> Iterator[None]:
    """Have each new guest reseed the unseeded generators that the block leaves in user modules.

    Otherwise all clones of the template would draw the same numbers from them.
    """
    stream.drawn_values = set()
    yield
    drawn_values, stream.drawn_values = stream.drawn_values, None
    modules = [
        module for name, module in list(sys.modules.items()) if get_origin(name) is Origin.USER
    ]
    values = [value for module in modules for value in vars(module).values()]
    classes = [value for value in values if isinstance(value, type)]
    values += (value for cls in classes for value in vars(cls).values())
    _module_generators.extend(
        generator
        for generator in _search_generators(values)
        if library_internals.is_unseeded(generator, drawn_values)
    )


def get_global_rng_state() -> Any:
    torch = sys.modules.get("torch")
    state = random.getstate(), np.random.get_state(), torch and torch.get_rng_state(), stream.state
    if torch and GPU_DEVICES_VAR in os.environ and torch.cuda.is_available():
        return *state, torch.cuda.get_rng_state_all()  # Each GPU has a generator of its own.
    return state


def set_global_rng_state(state: Any) -> None:
    python_state, numpy_state, torch_state, *optional_states = state
    stream.state, cuda_states = [*optional_states, None, None][:2]  # A save may omit both.
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    if torch_state is not None:
        sys.modules["torch"].set_rng_state(torch_state)
    if cuda_states:
        cuda = sys.modules["torch"].cuda
        cuda.init()  # Otherwise torch defers the next call, and applies its seed after it.
        cuda.set_rng_state_all(cuda_states)


def seed_global_rngs(seed: int) -> None:
    """Seed `random`, numpy and torch, whose state a template's clones would otherwise share."""
    stream.set_seed(seed)
    random.seed(seed)
    # Derive new seeds, because `random` and numpy produce the same sequence from the same seed.
    np.random.seed(random.getrandbits(32))
    if torch := sys.modules.get("torch"):
        torch.manual_seed(random.getrandbits(63))
    _reseed_generators(_module_generators, seed)
    _module_generators.clear()  # From here on they are env state, which a load replaces.


def seed_unseeded_env(env: Any, seed: int) -> None:
    """Seed `np_random` unless the factory created it, and the generators that are created later."""
    stream.set_seed(seed)
    if not library_internals.has_env_generator(env.unwrapped):
        library_internals.seed_env_generator(env.unwrapped, seed)


def _find_generators(env: Any) -> Iterator[Any]:
    """Yield the generators in the attributes of `env`, at any depth, and in its module."""
    module_globals = getattr(type(env.unwrapped).step, "__globals__", {})
    generators = [value for value in module_globals.values() if type(value) in _GENERATOR_TYPES]
    return _search_generators([*generators, env])


def _search_generators(roots: Iterable[Any]) -> Iterator[Any]:
    queue = deque(roots)
    visited_ids: set[int] = set()
    while queue and len(visited_ids) < _MAX_VISITED_OBJECTS:
        if id(value := queue.popleft()) in visited_ids:
            continue
        visited_ids.add(id(value))
        if isinstance(value, _GENERATOR_TYPES):
            yield value
        elif isinstance(value, dict | list | tuple):
            if len(value) <= _MAX_CONTAINER_LENGTH:
                queue.extend(value.values() if isinstance(value, dict) else value)
        elif not isinstance(value, type | type(os)) and type(value).__dictoffset__:
            queue.extend(getattr(value, "__dict__", {}).values())


@contextmanager
def preserve_generators(env: Any) -> Iterator[None]:
    """Undo the block's draws from the generators of `env`."""
    with ExitStack() as on_exit:
        for generator in _find_generators(env):
            if isinstance(generator, np.random.Generator):
                bit_generator = generator.bit_generator
                on_exit.callback(setattr, bit_generator, "state", bit_generator.state)
            elif isinstance(generator, np.random.RandomState):
                on_exit.callback(generator.set_state, generator.get_state(legacy=False))
            elif not isinstance(generator, random.SystemRandom):
                on_exit.callback(generator.setstate, generator.getstate())
        yield


def reseed_replacement_env(env: Any, seed: int) -> None:
    """Reseed every generator of an env that replaces a lost one, whatever its factory seeded.

    Otherwise it would repeat the episodes of the lost env.
    """
    _reseed_generators(_find_generators(env), seed)
    state_hooks.reseed_env(env, seed)


def _reseed_generators(generators: Iterable[Any], seed: int) -> None:
    for index, generator in enumerate(generators):
        sequence = np.random.SeedSequence(seed, spawn_key=[index])
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(sequence).state
        else:
            generator.seed(int(sequence.generate_state(1)[0]))
