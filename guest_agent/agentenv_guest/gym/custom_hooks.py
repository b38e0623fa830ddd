"""Saves and restores an env through its own `get_state` and `set_state`, and verifies the result.

Methods with these names may have another purpose, or miss an attribute. So a state also records
each attribute that has changed since the constructor, and a load compares the restored env with it.
A layer is the env or one of its wrappers. Saves refer to `restore_layer` by name.
"""

import contextlib
import random
import sys
import weakref
from collections import deque
from collections.abc import Collection
from typing import Any

import gymnasium
import numpy as np
from xxhash import xxh3_64

from agentenv_guest.gym import entropy
from agentenv_guest.gym.code_origin import Origin, get_origin
from agentenv_guest.gym.code_state import IncompleteStateError
from agentenv_guest.gym.state_pickler import can_capture

_MAX_FINGERPRINT_VALUES = 100_000
_ATOM_TYPES = (bool, int, float, complex, str, bytes, bytearray, range, np.generic, type(None))
# The wrapped env is a layer of its own, and the `np_random` setter overwrites the recorded seed.
_IGNORED_ATTRIBUTES = ("env", "_np_random_seed")
_initial_fingerprints: dict[int, dict[str, int]] = {}  # By the id of a layer.


def list_layers(env: Any) -> list[Any]:
    """Return the wrappers of `env`, outermost first, and then the unwrapped env."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    return layers


def find_hooked_depth(env: Any) -> int | None:
    """Return the index of the outermost layer that has both methods, or None."""
    for depth, layer in enumerate(list_layers(env)):
        if hasattr(type(layer), "get_state") and hasattr(type(layer), "set_state"):
            return depth
    return None


def _list_torch_parts(torch: Any, value: Any) -> Collection[Any] | None:
    if isinstance(value, torch.Generator):
        return [value.get_state()]
    if isinstance(value, torch.nn.Module):
        return [*value.parameters(), *value.buffers()]
    if isinstance(value, torch.Tensor):
        with contextlib.suppress(RuntimeError, ValueError):  # It is sparse, or has no data.
            flat_tensor = value.detach().cpu().resolve_conj().reshape(-1).contiguous()
            return [tuple(value.shape), flat_tensor.view(torch.uint8).numpy().tobytes()]
    return None


def _list_parts(value: Any) -> Collection[Any] | None:
    """Return the values that `value` consists of, or None if it cannot be examined."""
    match value:
        case dict():
            return [part for item in value.items() for part in item]
        case list() | tuple() | deque():
            return value
        case set() | frozenset():
            return sorted(map(_compute_fingerprint, value))
        case np.ndarray():
            return value.tolist() if value.dtype.hasobject else [value.shape, value.tobytes()]
        case np.random.Generator():
            return [value.bit_generator.state]
        case np.random.RandomState():
            return value.get_state()
        case random.Random() if not isinstance(value, random.SystemRandom):
            return value.getstate()
    torch = sys.modules.get("torch")
    if torch and (parts := _list_torch_parts(torch, value)) is not None:
        return parts
    if get_origin(type(value).__module__) is Origin.USER and not callable(value):
        return [object.__getstate__(value)]
    return None


def _compute_fingerprint(value: Any) -> int:
    """Hash the contents of `value`, ignoring the objects that cannot be examined."""
    digest, queue = xxh3_64(), deque([value])
    visited = {}  # By id. It keeps temporary values alive, so that their ids stay unique.
    for _ in range(_MAX_FINGERPRINT_VALUES):
        if not queue:
            break
        if isinstance(value := queue.popleft(), _ATOM_TYPES):
            digest.update(value if type(value) is bytes else ascii(value).encode())
        elif type(value) is tuple or id(value) not in visited:
            visited[id(value)] = value
            queue.extend(parts := _list_parts(value) or ())
            digest.update(b"(%d)" % len(parts))
    return digest.intdigest()


def _fingerprint_attributes(layer: Any) -> dict[str, int]:
    return {
        name: _compute_fingerprint(value)
        for name, value in vars(layer).items()
        if name not in _IGNORED_ATTRIBUTES
        and (isinstance(value, _ATOM_TYPES) or _list_parts(value) is not None)
    }


def record_initial_attributes(env: Any) -> None:
    """Record the attributes of a new env. Those that never change, such as a port, may differ."""
    if (depth := find_hooked_depth(env)) is not None:
        for layer in list_layers(env)[depth:]:
            _initial_fingerprints[id(layer)] = _fingerprint_attributes(layer)
            weakref.finalize(layer, _initial_fingerprints.pop, id(layer), None)


def _call_get_state(layer: Any) -> Any:
    """Call `get_state`, and undo its draws and assignments: it may be an observation function."""
    attribute_dicts = [(inner, dict(vars(inner))) for inner in list_layers(layer)]
    with entropy.preserve_generators(layer):
        try:
            return layer.get_state()
        finally:
            for inner, attributes in attribute_dicts:
                vars(inner).update(attributes)


def capture_layer(layer: Any, env_packages: Collection[str]) -> tuple[Any, ...]:
    """Return the argument of `restore_layer` that reproduces `layer`."""
    hook_state = _call_get_state(layer)
    fingerprints, values = {}, {}  # By (depth, attribute name).
    for depth, inner in enumerate(list_layers(layer)):
        initial_fingerprints = _initial_fingerprints.get(id(inner), {})
        for name, fingerprint in _fingerprint_attributes(inner).items():
            if fingerprint != initial_fingerprints.get(name):
                fingerprints[depth, name] = fingerprint
                if can_capture(value := vars(inner)[name], env_packages):
                    values[depth, name] = value
    return hook_state, _compute_fingerprint(hook_state), fingerprints, values


def restore_layer(layer: Any, captured: tuple[Any, ...]) -> None:
    """Call `set_state` on a new layer, and supply the attributes that it did not restore.

    Raises:
        IncompleteStateError: The layer still differs from the one that was captured.
    """
    hook_state, hook_fingerprint, fingerprints, values = captured
    layer.set_state(hook_state)
    layers, class_name = list_layers(layer), type(layer).__name__
    restored_fingerprints = [*map(_fingerprint_attributes, layers)]
    for (depth, name), fingerprint in fingerprints.items():
        if restored_fingerprints[depth].get(name) != fingerprint:
            if (depth, name) not in values:
                raise IncompleteStateError(f"{class_name}.set_state does not restore `{name}`")
            vars(layers[depth])[name] = values[depth, name]
    if _compute_fingerprint(_call_get_state(layer)) != hook_fingerprint:
        raise IncompleteStateError(f"{class_name}.get_state differs after set_state")
