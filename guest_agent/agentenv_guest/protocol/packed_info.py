"""Encodes an info that holds only numbers and arrays, as most do, as a schema and packed values.

The schema repeats from step to step, so each side caches it, and the host can batch many infos
without creating a dict for each.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import ProtocolError
from agentenv_guest.protocol.values import parse_dtype

_MAX_SCHEMA_BYTES = 4096
_PYTHON_NUMBERS = (bool, int, float)
_PYTHON_NUMBER, _NUMPY_SCALAR, _NUMPY_ARRAY = range(3)


class InfoField(NamedTuple):
    key: str
    dtype: np.dtype[Any]
    convert: Callable[[Any], Any]


def _create_converter(kind: int, dtype: np.dtype[Any]) -> Callable[[Any], Any]:
    """Return a function that converts a field from `ndarray.item` to its original type."""
    if kind == _NUMPY_ARRAY:
        return lambda array: array.astype(dtype)
    return type(dtype.type(0).item()) if kind == _PYTHON_NUMBER else dtype.type


class InfoSchema:
    """The keys and value types of an info, and the structured dtype of its packed values."""

    def __init__(self, encoded: bytes) -> None:
        self.encoded = encoded
        self.fields: list[InfoField] = []
        dtype_fields = []
        for key, kind, dtype_name, shape in frames.unpack_message(encoded):
            dtype = parse_dtype(dtype_name)
            if (
                type(key) is not str
                or dtype.kind not in "biuf"
                or bool(shape) != (kind == _NUMPY_ARRAY)
            ):
                raise ValueError(f"{key!r:.40} is not a number or an array of numbers")
            self.fields.append(InfoField(key, dtype, _create_converter(kind, dtype)))
            # A guest may send any byte for a bool, and a numpy bool must be 0 or 1.
            dtype_fields.append((key, np.uint8 if dtype.kind == "b" else dtype, tuple(shape)))
        self.dtype = np.dtype(dtype_fields)
        if self.dtype.names != tuple(field.key for field in self.fields) or not self.dtype.itemsize:
            raise ValueError("the schema has an empty key, or no values")


class PackedInfo(NamedTuple):
    schema: InfoSchema
    values: bytes


@lru_cache(maxsize=256)
def _parse_schema(encoded: bytes) -> InfoSchema:
    if len(encoded) > _MAX_SCHEMA_BYTES:
        raise ValueError(
            f"the schema has {len(encoded)} bytes, over the limit of {_MAX_SCHEMA_BYTES}"
        )
    return InfoSchema(encoded)


def _describe_field(key: Any, value_type: Any) -> list[Any]:
    """Return a schema entry. `value_type` is a scalar type, or an array's `(dtype, shape)`."""
    if type(value_type) is tuple and value_type[1]:
        return [key, _NUMPY_ARRAY, value_type[0].str, value_type[1]]
    if value_type in _PYTHON_NUMBERS or issubclass(value_type, np.number):
        kind = _PYTHON_NUMBER if value_type in _PYTHON_NUMBERS else _NUMPY_SCALAR
        return [key, kind, np.dtype(value_type).str, ()]
    raise TypeError(value_type)


@lru_cache(maxsize=256)
def _find_schema(*keys_then_types: Any) -> InfoSchema | None:
    key_count = len(keys_then_types) // 2
    try:
        fields = map(_describe_field, keys_then_types, keys_then_types[key_count:], strict=False)
        return _parse_schema(frames.pack_message([*fields]))
    except TypeError, ValueError, OverflowError, ProtocolError:
        return None


def pack_info(info: dict[Any, Any]) -> tuple[bytes, bytes] | None:
    """Return the encoded schema and packed values, or None if `info` has an unsupported value."""
    values = tuple(info.values())
    value_types: list[Any] = [
        (value.dtype, value.shape) if type(value) is np.ndarray else type(value) for value in values
    ]
    if schema := _find_schema(*info, *value_types):
        try:
            return schema.encoded, np.array(values, schema.dtype).tobytes()
        except OverflowError:  # an int beyond 64 bits
            pass
    return None


def parse_packed_info(packed: Any) -> PackedInfo:
    """Validate a result of `pack_info` from an untrusted guest. Raise ProtocolError if invalid."""
    try:
        encoded, values = packed
        schema = _parse_schema(encoded)
    except (TypeError, ValueError, OverflowError) as error:
        raise ProtocolError(f"malformed packed info ({error!r:.200})") from None
    if type(values) is not bytes or len(values) != schema.dtype.itemsize:
        raise ProtocolError("the values of a packed info do not match its schema")
    return PackedInfo(schema, values)


def unpack_info(info: PackedInfo | dict[Any, Any]) -> dict[Any, Any]:
    if not isinstance(info, PackedInfo):
        return info
    values = np.frombuffer(info.values, info.schema.dtype).item()
    pairs = zip(info.schema.fields, values, strict=True)
    return {key: convert(value) for (key, _, convert), value in pairs}
