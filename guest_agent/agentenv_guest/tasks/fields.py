"""Encodes a task env's spaces and observations without numpy or gymnasium.

The wire formats are those of `protocol.spaces` and `protocol.rows`.
"""

import struct
import sys
from typing import Any, NamedTuple

import msgpack

from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import OBSERVATION_OFFSET, ExtensionType

_INT64 = struct.Struct("=q")


def _pack_extension(code: ExtensionType, parts: list[Any]) -> Any:
    return msgpack.ExtType(code, frames.pack_message(parts))


def _pack_space(*arguments: Any) -> Any:
    return _pack_extension(ExtensionType.SPACE, [None, *arguments])


class TextField(NamedTuple):
    max_length: int

    def serialize_space(self) -> Any:
        return _pack_space("AnyText", self.max_length)

    def create_blank_value(self) -> str:
        return ""


class DiscreteField(NamedTuple):
    """An integer in `range(value_count)`."""

    value_count: int

    def serialize_space(self) -> Any:
        dtype = "<i8" if sys.byteorder == "little" else ">i8"
        size, start = (
            _pack_extension(ExtensionType.SCALAR, [dtype, _INT64.pack(value)])
            for value in (self.value_count, 0)
        )
        return _pack_space("Discrete", size, start)

    def create_blank_value(self) -> int:
        return 0


class ImageField(NamedTuple):
    """An image whose value is row-major RGB bytes."""

    width: int
    height: int

    def serialize_space(self) -> Any:
        low, high = (
            _pack_extension(ExtensionType.ARRAY, ["|u1", [], bytes([bound])]) for bound in (0, 255)
        )
        return _pack_space("Box", low, high, [self.height, self.width, 3], False, False)

    def create_blank_value(self) -> bytes:
        return bytes(3 * self.width * self.height)


ObservationField = TextField | DiscreteField | ImageField


def serialize_dict_space(fields: dict[str, ObservationField]) -> Any:
    subspaces = {name: field.serialize_space() for name, field in fields.items()}
    return _pack_space("Dict", subspaces, None)


class FieldLayout:
    """Implements `RowLayout` for a dict observation. Only its text fields have a variable size."""

    single_array_format: tuple[Any, Any, Any] = (None, None, None)

    def __init__(self, fields: dict[str, ObservationField]) -> None:
        self._fields = fields
        self.variable_leaves = [
            (name, field) for name, field in fields.items() if type(field) is TextField
        ]
        self._fixed_names = [name for name, field in fields.items() if type(field) is not TextField]
        self.row_size = OBSERVATION_OFFSET
        for field in fields.values():
            if isinstance(field, ImageField):
                self.row_size += 3 * field.width * field.height
            elif isinstance(field, DiscreteField):
                self.row_size += _INT64.size

    def pack_arrays(self, observation: Any) -> bytes:
        values = [observation[name] for name in self._fixed_names]
        return b"".join([_INT64.pack(value) if type(value) is int else value for value in values])

    def get_variable_values(self, observation: Any) -> list[Any]:
        return [observation[name][: field.max_length] for name, field in self.variable_leaves]

    def to_value(self, observation: Any) -> Any:
        """Return `observation` in the form that is sent in a message instead of a row."""
        return observation | {
            name: _pack_extension(
                ExtensionType.ARRAY, ["|u1", [field.height, field.width, 3], observation[name]]
            )
            for name, field in self._fields.items()
            if isinstance(field, ImageField)
        }
