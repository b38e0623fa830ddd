"""Serializes Gymnasium spaces as plain data, so that the host never runs a guest's classes."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from agentenv_guest.protocol.frames import MAX_RAW_BYTES, ProtocolError
from agentenv_guest.protocol.library_internals import get_space_generator, set_space_generator

_SAMPLE_LENGTH = 12


class OpaqueSpace(Space[Any]):
    """A placeholder for a custom space. It cannot be sampled, and its values are plain data."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        raise NotImplementedError(f"{self.name} is a custom space, which only its guest can sample")

    def contains(self, x: Any) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpaqueSpace) and other.name == self.name

    def __repr__(self) -> str:
        return f"OpaqueSpace({self.name!r})"


class AnyText(spaces.Text):
    """A text space that contains any character. Gymnasium's `Text` has a fixed character set."""

    def __init__(self, max_length: int) -> None:
        super().__init__(max_length, min_length=0)

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        is_unconstrained = mask is None and probability is None
        return super().sample((_SAMPLE_LENGTH, None) if is_unconstrained else mask, probability)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str) and len(x) <= self.max_length

    def __repr__(self) -> str:
        return f"AnyText({self.max_length})"


def _compact_bound(array: np.ndarray) -> np.ndarray:
    """Return a scalar if all elements are equal. An image's two bounds would be twice its size."""
    raw = array.tobytes()
    if array.size and raw == raw[: array.itemsize] * array.size:
        return array.reshape(-1)[:1].reshape(())
    return array


def _get_space_arguments(space: Space[Any]) -> list[Any]:
    match space:
        case spaces.Box():
            unbounded = [
                _compact_bound(~np.asarray(is_bounded))
                for is_bounded in (space.bounded_below, space.bounded_above)
            ]
            return [
                "Box",
                _compact_bound(space.low),
                _compact_bound(space.high),
                list(space.shape),
                *unbounded,
            ]
        case spaces.Discrete():
            return ["Discrete", space.n, space.start]
        case spaces.MultiDiscrete():
            return ["MultiDiscrete", space.nvec, space.start]
        case spaces.MultiBinary():
            return ["MultiBinary", space.n]
        case AnyText():
            return ["AnyText", space.max_length]
        case spaces.Text():
            return ["Text", space.max_length, space.min_length, "".join(space.character_list)]
        case spaces.Tuple():
            return ["Tuple", *space.spaces]
        case spaces.OneOf():
            return ["OneOf", *space.spaces]
        case spaces.Dict():
            return ["Dict", dict(space.spaces), getattr(space, "sort_keys", None)]
        case spaces.Sequence():
            return ["Sequence", space.feature_space, space.stack]
        case spaces.Graph():
            return ["Graph", space.node_space, space.edge_space]
        case OpaqueSpace():
            return ["Opaque", space.name]
    return ["Opaque", f"{type(space).__module__}.{type(space).__qualname__}"]


def serialize_space(space: Space[Any]) -> list[Any]:
    """Return the generator and arguments of `space`. The value codec serializes its subspaces."""
    return [get_space_generator(space), *_get_space_arguments(space)]


class AllocationBudget:
    """Limits the total memory of one message's spaces, as a few bytes can describe a huge one."""

    _remaining_bytes = MAX_RAW_BYTES

    def reserve_array(self, shape: Any, element_bytes: int) -> None:
        self._remaining_bytes -= abs(math.prod(map(int, shape))) * element_bytes
        if self._remaining_bytes < 0:
            raise ProtocolError(f"the spaces in a message need more than {MAX_RAW_BYTES} bytes")


def _create_space(arguments: list[Any], budget: AllocationBudget) -> Space[Any]:
    match arguments:
        case [
            "Box",
            np.ndarray() as low,
            np.ndarray() as high,
            [*shape],
            unbounded_below,
            unbounded_above,
        ]:
            budget.reserve_array(shape, low.itemsize + high.itemsize + 2)
            box = spaces.Box(np.full(shape, low), np.full(shape, high), dtype=low.dtype.type)
            # An integer Box clips infinite bounds but still samples as an unbounded one.
            box.bounded_below = ~np.full(shape, unbounded_below, bool)
            box.bounded_above = ~np.full(shape, unbounded_above, bool)
            return box
        case ["Discrete", np.integer() as n, np.integer() as start]:
            return spaces.Discrete(n, start=start, dtype=type(n))
        case ["MultiDiscrete", np.ndarray() as nvec, np.ndarray() as start]:
            return spaces.MultiDiscrete(nvec, dtype=nvec.dtype.type, start=start)
        case ["MultiBinary", n]:
            multi_binary = spaces.MultiBinary(n)
            budget.reserve_array(multi_binary.shape, 1)
            return multi_binary
        case ["Text", int(max_length), int(min_length), str(charset)]:
            return spaces.Text(max_length, min_length=min_length, charset=charset)
        case ["AnyText", int(max_length)]:
            return AnyText(max_length)
        case ["Tuple", *subspaces]:
            return spaces.Tuple(subspaces)
        case ["OneOf", *subspaces]:
            return spaces.OneOf(subspaces)
        case ["Dict", dict(subspaces), sort_keys]:
            dict_space = spaces.Dict(list(subspaces.items()))
            if sort_keys is not None:  # Gymnasium 1.2 has no such setting
                vars(dict_space)["sort_keys"] = bool(sort_keys)
            return dict_space
        case ["Sequence", Space() as feature_space, bool(stack)]:
            return spaces.Sequence(feature_space, stack=stack)
        case ["Graph", Space() as node_space, Space() | None as edge_space]:
            return spaces.Graph(node_space, edge_space)
        case ["Opaque", str(name)]:
            return OpaqueSpace(name)
    raise ProtocolError("malformed space")


def deserialize_space(data: list[Any], budget: AllocationBudget) -> Space[Any]:
    generator, *arguments = data
    space = _create_space(arguments, budget)
    if isinstance(generator, np.random.Generator):
        set_space_generator(space, generator)
    return space
