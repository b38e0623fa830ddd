"""Serializes Gymnasium's `EnvSpec` as plain data.

`gymnasium.make(spec)` imports and calls a spec's entry point, so a guest must not choose it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from agentenv_guest.protocol.frames import ProtocolError

_DATA_FIELDS = (
    "id",
    "reward_threshold",
    "nondeterministic",
    "max_episode_steps",
    "order_enforce",
    "disable_env_checker",
    "kwargs",
)


def serialize_spec(spec: EnvSpec) -> list[Any]:
    wrappers = [
        [wrapper.name, wrapper.entry_point, wrapper.kwargs] for wrapper in spec.additional_wrappers
    ]
    return [[getattr(spec, name) for name in _DATA_FIELDS], wrappers]


def deserialize_spec(data: list[Any], encode: Callable[[Any], bytes]) -> EnvSpec:
    """Return the spec in `data`. `encode` compares arguments, as arrays have no boolean equality.

    The spec has entry points only if this process has registered its id with the same arguments.
    Making it then runs nothing that the guest chose.
    """
    field_values, wrappers = data
    spec = EnvSpec(
        **dict(zip(_DATA_FIELDS, field_values, strict=True)),
        additional_wrappers=tuple(WrapperSpec(*wrapper) for wrapper in wrappers),
    )
    if not isinstance(spec.kwargs, dict):
        raise ProtocolError("the kwargs of a spec are not a dict")
    registered = gymnasium.registry.get(spec.id)
    if registered is None or wrappers or encode(spec.kwargs) != encode(registered.kwargs):
        return spec
    return replace(
        spec, entry_point=registered.entry_point, vector_entry_point=registered.vector_entry_point
    )
