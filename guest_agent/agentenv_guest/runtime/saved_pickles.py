"""Loads pickles that another version of Python wrote into a save.

The host never unpickles a save, so it wraps each such pickle in an envelope: a new pickle that
calls one of the `load_*` functions below on the original bytes. Code in the guest needs no special
case, because `pickle.loads` of an envelope returns the migrated value. Saves store envelopes, so
the names of this module and of those functions must not change.
"""

import io
import pickle
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from agentenv_guest.protocol.stored_names import StoredUnpickler, get_current_name
from agentenv_guest.runtime.definitions import DefinitionResolver

# The last opcodes of a pickled `(source, {})`.
_EMPTY_CONFIG_SUFFIX = b"}\x94\x86\x94."


class _Envelope:
    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def has_bytecode(data: bytes) -> bool:
    """Return whether `data` contains a function or class that cloudpickle stored by value."""
    return b"CodeType" in data and b"cloudpickle" in data


def is_envelope(data: bytes) -> bool:
    return __name__.encode() in data[:64]


def wrap_value(data: bytes, pickled_factory: bytes) -> bytes:
    """Return a pickle of the value in `data`, with current code from `pickled_factory`."""
    return pickle.dumps(_Envelope(load_value, data, pickled_factory))


def wrap_request(data: bytes, pickled_factory: bytes) -> bytes:
    """Like `wrap_value`, for the payload of a journaled request."""
    return pickle.dumps(_Envelope(load_request, data, pickled_factory))


def wrap_checkpoint(data: bytes, pickled_factories: list[bytes]) -> bytes:
    """Like `wrap_value`, for the checkpoint of a guest that has one env for each factory."""
    return pickle.dumps(_Envelope(load_checkpoint, data, pickled_factories))


def wrap_factory(saved_factory: bytes, pickled_factory: bytes) -> bytes:
    """Combine the source of `pickled_factory` with the config of `saved_factory`."""
    if saved_factory.endswith(_EMPTY_CONFIG_SUFFIX):
        return pickled_factory
    return pickle.dumps(_Envelope(load_recipe, saved_factory, pickled_factory))


class _SavedUnpickler(StoredUnpickler):
    def __init__(self, data: bytes, pickled_factory: bytes, resolver: DefinitionResolver) -> None:
        super().__init__(io.BytesIO(data))
        self._pickled_factory, self._resolver = pickled_factory, resolver

    def find_class(self, module: str, name: str) -> Any:
        try:
            resolved = super().find_class(module, name)
        except AttributeError, ImportError:
            if module.partition(".")[0] not in sys.stdlib_module_names:
                raise
            return self._resolver.create_class_placeholder(f"{module}.{name}")
        pickled_factory = self._pickled_factory
        if module.startswith("cloudpickle"):
            return self._resolver.get_constructor(name, resolved)
        if module == __name__:  # An envelope from an earlier migration holds an outdated factory.
            return lambda data, _: resolved(data, pickled_factory)
        match get_current_name(module, name):  # The arguments of these two contain nested pickles.
            case "agentenv_guest.gym.env_serialization", "new_layer":
                return lambda _, depth: resolved(pickled_factory, depth)
            case "agentenv_guest.gym.env_serialization", "set_own_state":
                return lambda layer, state: resolved(layer, wrap_value(state, pickled_factory))
        return resolved


def _load_with_current_code(
    data: bytes, pickled_factory: bytes, select: Callable[[Any], Any]
) -> Any:
    resolver = DefinitionResolver(pickled_factory)
    value = select(_SavedUnpickler(data, pickled_factory, resolver).load())
    resolver.check_resolved()
    return value


def _wrap_nested_pickles(pickled_factory: bytes, value: Any) -> Any:
    """Wrap the pickles inside plain containers, such as reset options and attribute values."""
    if type(value) is bytes and value.startswith(pickle.PROTO) and has_bytecode(value):
        pickle.loads(
            wrapped := wrap_value(value, pickled_factory)
        )  # Raises here if code is missing.
        return wrapped
    if type(value) in (list, tuple):
        return type(value)(_wrap_nested_pickles(pickled_factory, item) for item in value)
    if type(value) is dict:
        return {key: _wrap_nested_pickles(pickled_factory, item) for key, item in value.items()}
    return value


def load_value(data: bytes, pickled_factory: bytes) -> Any:
    return _load_with_current_code(data, pickled_factory, lambda value: value)


def load_request(data: bytes, pickled_factory: bytes) -> Any:
    return _load_with_current_code(
        data, pickled_factory, partial(_wrap_nested_pickles, pickled_factory)
    )


def load_recipe(saved_factory: bytes, pickled_factory: bytes) -> tuple[Any, Any]:
    return pickle.loads(pickled_factory)[0], _load_with_current_code(
        saved_factory, pickled_factory, lambda pair: pair[1]
    )


def load_checkpoint(data: bytes, pickled_factories: list[bytes]) -> tuple[Any, ...]:
    # This level holds no code. The envs' state is in nested pickles.
    slots, rng_state, *env_states = pickle.loads(data)
    if env_states:
        # `DefinitionResolver` only reads the definitions in this list. It is never loaded.
        recipes = [_Envelope(load_recipe, b"", item) for item in dict.fromkeys(pickled_factories)]
        return slots, rng_state, wrap_value(env_states[0], pickle.dumps(recipes))
    wrapped_slots = [  # Release 0.1.0 wrote a pickle for each env.
        (state and wrap_value(state, pickled_factory), *rest)
        for (state, *rest), pickled_factory in zip(slots, pickled_factories, strict=True)
    ]
    return wrapped_slots, rng_state
