"""The layout of a row: the fixed-size part of one env's result, with its observation's arrays."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from agentenv_guest.protocol.frames import LARGE_PAYLOAD_BYTES, OBSERVATION_OFFSET

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class SpaceLeaf(NamedTuple):
    """A subspace that is not a Dict or Tuple, and the keys that lead to it."""

    path: tuple[Any, ...]
    space: Space[Any]


def iter_leaves(space: Space[Any], path: tuple[Any, ...] = ()) -> Iterator[SpaceLeaf]:
    if isinstance(space, spaces.Dict):
        for key, subspace in space.spaces.items():
            yield from iter_leaves(subspace, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, subspace in enumerate(space.spaces):
            yield from iter_leaves(subspace, (*path, index))
    else:
        yield SpaceLeaf(path, space)


def _get_leaf_value(observation: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        observation = observation[key]
    return observation


class ObservationLayout:
    """The `RowLayout` of a Gymnasium space: array leaves go in the row, others in the message."""

    def __init__(self, space: Space[Any]) -> None:
        leaves = list(iter_leaves(space))
        self.array_leaves = [leaf for leaf in leaves if isinstance(leaf.space, ARRAY_SPACES)]
        self.variable_leaves = [leaf for leaf in leaves if not isinstance(leaf.space, ARRAY_SPACES)]
        self._array_formats: list[tuple[Any, Any, Any]] = [
            (path, space.dtype, space.shape) for path, space in self.array_leaves
        ]
        self.row_size = OBSERVATION_OFFSET + sum(
            dtype.itemsize * math.prod(shape) for _, dtype, shape in self._array_formats
        )
        self.is_single_array = isinstance(space, ARRAY_SPACES)
        self.single_array_format: tuple[Any, Any, Any] = (
            np.ndarray if self.is_single_array else None,
            space.dtype,
            space.shape,
        )

    def pack_arrays(self, observation: Any) -> bytes:
        buffers = []
        for path, dtype, shape in self._array_formats:
            value = _get_leaf_value(observation, path) if path else observation
            if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                value = _cast_to_space(value, path, dtype, shape)
            buffers.append(
                value.tobytes() if value.size < LARGE_PAYLOAD_BYTES else value.ravel().data
            )
        return b"".join(buffers)

    def get_variable_values(self, observation: Any) -> list[Any]:
        return [_get_leaf_value(observation, leaf.path) for leaf in self.variable_leaves]

    def to_value(self, observation: Any) -> Any:
        return observation


def _cast_to_space(value: Any, path: tuple[Any, ...], dtype: Any, shape: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.shape == shape and array.dtype == dtype:
        return array
    # SyncVectorEnv casts by the same rule when it stacks observations.
    if array.shape != shape or not np.can_cast(array.dtype, dtype, "same_kind"):
        subscripts = "".join(f"[{key!r}]" for key in path)
        raise ValueError(
            f"observation{subscripts} has shape {array.shape} and dtype {array.dtype}, "
            f"but its space has shape {shape} and dtype {dtype}"
        )
    return array.astype(dtype)
