"""Encodes Python values as msgpack. Decoding never imports or runs the code of a value's class."""

import re
from collections import deque
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgpack
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import GraphInstance, Space

from agentenv_guest.protocol import frames, objects, spaces, specs
from agentenv_guest.protocol.frames import ExtensionType
from agentenv_guest.protocol.library_internals import make_ext_type

MAX_NESTING = 32
_PLAIN_DTYPE = re.compile(r"[<>|][biufcSU][1-9]\d{0,8}|[<>][mM]8(\[\w{1,8}\])?")
_BIT_GENERATORS = {"PCG64", "PCG64DXSM", "Philox", "SFC64"}
# Plain integers, because enum attribute access is slow.
_ARRAY = ExtensionType.ARRAY.value
_SCALAR = ExtensionType.SCALAR.value


class UnsupportedValueError(TypeError):
    """The value cannot be sent to the host, because decoding it would run the guest's code."""


class _Encoding(NamedTuple):
    fallback: Callable[[Any], str]  # Handles a value of an unsupported type.
    converts_objects: bool = True  # Whether the types of `objects` and `specs` are supported.
    keeps_subclasses: bool = True  # Otherwise named tuples and masked arrays lose their type.
    is_inside_object: bool = False


@lru_cache(maxsize=256)
def _get_dtype_name(dtype: np.dtype[Any]) -> str | None:
    return dtype.str if _PLAIN_DTYPE.fullmatch(dtype.str) else None


def _to_extension(value: Any, encoding: _Encoding) -> tuple[ExtensionType, Any] | None:
    match value:
        case np.ndarray() if value.dtype == object:
            return ExtensionType.OBJECT_ARRAY, [list(value.shape), list(value.flat)]
        case GraphInstance():
            return ExtensionType.GRAPH, list(value)
        case tuple() if encoding.keeps_subclasses and hasattr(value, "_asdict"):
            return ExtensionType.NAMED_TUPLE, value._asdict()
        case tuple():
            return ExtensionType.TUPLE, list(value)
        case set():
            return ExtensionType.SET, list(value)
        case frozenset():
            return ExtensionType.FROZENSET, list(value)
        case deque():
            return ExtensionType.DEQUE, [list(value), value.maxlen]
        case int() if type(value) is int:  # msgpack delegates integers beyond 64 bits.
            return ExtensionType.BIG_INT, hex(value)
        case complex():
            return ExtensionType.COMPLEX, [value.real, value.imag]
        case Space():
            return ExtensionType.SPACE, spaces.serialize_space(value)
        case np.random.Generator() if type(value.bit_generator).__name__ in _BIT_GENERATORS:
            return ExtensionType.GENERATOR, value.bit_generator.state
    return None


def _pack_extension(code: ExtensionType, payload: Any, encoding: _Encoding, depth: int) -> Any:
    return make_ext_type((code, _encode(payload, encoding, depth + 1)))


def _convert_object(encoding: _Encoding, depth: int, value: Any) -> Any:
    """Convert a value that is not plain data. Return None if its type is unsupported."""
    if isinstance(value, EnvSpec):
        return _pack_extension(ExtensionType.SPEC, specs.serialize_spec(value), encoding, depth)
    if payload := objects.describe_standard_value(value):
        return _pack_extension(ExtensionType.STANDARD_VALUE, payload, encoding, depth)
    if (converted := objects.convert_array_like(value)) is not None:
        return _convert_value(encoding, depth, converted)
    if payload := objects.describe_object(value):
        return _pack_extension(ExtensionType.OBJECT, payload, encoding, depth)
    return None


def _convert_value(encoding: _Encoding, depth: int, value: Any) -> Any:
    """Convert a value that msgpack cannot pack."""
    # Arrays and numpy scalars are by far the most common, and contain no nested values.
    if isinstance(value, np.ndarray) and (dtype := _get_dtype_name(value.dtype)):
        is_subclass = type(value) is not np.ndarray and encoding.keeps_subclasses
        if is_subclass and isinstance(value, np.ma.MaskedArray):
            payload = [value.data, np.ma.getmaskarray(value)]
            return _pack_extension(ExtensionType.MASKED_ARRAY, payload, encoding, depth)
        return make_ext_type((_ARRAY, frames.pack_message((dtype, value.shape, value.tobytes()))))
    if isinstance(value, np.generic) and (dtype := _get_dtype_name(value.dtype)):
        return make_ext_type((_SCALAR, frames.pack_message((dtype, value.tobytes()))))
    if extension := _to_extension(value, encoding):
        return _pack_extension(*extension, encoding, depth)
    # Subclasses, such as enums and OrderedDict, are converted to their base type.
    match value:
        case str():
            return str.__str__(value)
        case int():
            return int(value)
        case float():
            return float(value)
        case bytes():
            return bytes(value)
        case list():
            return list(value)
        case Mapping():
            return dict(value)
    converted = None
    if encoding.converts_objects:
        try:
            converted = _convert_object(encoding._replace(is_inside_object=True), depth, value)
        except ValueError, TypeError, RuntimeError:
            # Only the outermost object of a reference cycle falls back. Otherwise the encoder
            # would follow every path through the cycle.
            if encoding.is_inside_object:
                raise
    return encoding.fallback(value) if converted is None else converted


def _encode(value: Any, encoding: _Encoding, depth: int) -> bytes:
    if depth > MAX_NESTING:
        raise ValueError(f"a value is nested more than {MAX_NESTING} levels deep")
    packer = msgpack.Packer(
        default=partial(_convert_value, encoding, depth),
        strict_types=True,
        unicode_errors="surrogatepass",
        buf_size=256,
    )
    packed: bytes = packer.pack(value)
    return packed


def _raise_unsupported(value: Any) -> str:
    raise UnsupportedValueError(
        f"a value of type {type(value).__module__}.{type(value).__qualname__} cannot leave its "
        "guest. Convert it to plain data, numpy arrays or Gymnasium spaces."
    )


_STRICT = _Encoding(_raise_unsupported)
_LENIENT = _Encoding(repr)
_PLAIN = _Encoding(_raise_unsupported, converts_objects=False)
# Saves contain digests of the bytes that these two produce, so those bytes must not change.
_OBSERVATION = _Encoding(_raise_unsupported, keeps_subclasses=False)
_FINAL_OBSERVATION_DIGEST = _Encoding(repr, converts_objects=False, keeps_subclasses=False)


def encode(value: Any) -> bytes:
    """Encode `value`. Raise UnsupportedValueError if it contains an unsupported type."""
    return _encode(value, _STRICT, 0)


def encode_or_repr(value: Any) -> bytes:
    """Encode `value`, replacing each object of an unsupported type with its repr."""
    return _encode(value, _LENIENT, 0)


def encode_plain(value: Any) -> bytes:
    """Like `encode`, but only plain data, arrays and spaces are supported."""
    return _encode(value, _PLAIN, 0)


def encode_observation(value: Any, is_final: bool = False) -> bytes:
    """Return the bytes of an observation that its digest covers."""
    return _encode(value, _FINAL_OBSERVATION_DIGEST if is_final else _OBSERVATION, 0)


@lru_cache(maxsize=256)
def parse_dtype(name: str) -> np.dtype[Any]:
    if not _PLAIN_DTYPE.fullmatch(name):
        raise frames.ProtocolError(f"dtype {name!r:.40} is not allowed")
    return np.dtype(name)


def _decode_extension(depth: int, budget: spaces.AllocationBudget, code: int, data: bytes) -> Any:
    if code == _ARRAY:
        dtype, shape, raw = frames.unpack_message(data)
        return np.frombuffer(raw, parse_dtype(dtype)).reshape(shape).copy()
    if code == _SCALAR:
        dtype, raw = frames.unpack_message(data)
        (scalar,) = np.frombuffer(raw, parse_dtype(dtype))
        return scalar
    match code, _decode(data, depth + 1, budget):
        case ExtensionType.OBJECT_ARRAY, [list(shape), list(items)]:
            return np.fromiter(items, object, len(items)).reshape(shape)
        case ExtensionType.TUPLE, list(items):
            return tuple(items)
        case ExtensionType.SET, list(items):
            return set(items)
        case ExtensionType.FROZENSET, list(items):
            return frozenset(items)
        case ExtensionType.DEQUE, [list(items), max_length]:
            return deque(items, max_length)
        case ExtensionType.BIG_INT, str(digits):
            return int(digits, 16)
        case ExtensionType.COMPLEX, [float(real), float(imaginary)]:
            return complex(real, imaginary)
        case ExtensionType.GRAPH, [nodes, edges, edge_links]:
            return GraphInstance(nodes, edges, edge_links)
        case ExtensionType.SPACE, list(payload):
            return spaces.deserialize_space(payload, budget)
        case ExtensionType.MASKED_ARRAY, [np.ndarray() as array, np.ndarray() as mask]:
            return np.ma.MaskedArray(array, mask)
        case ExtensionType.SPEC, list(payload):
            return specs.deserialize_spec(payload, encode_or_repr)
        case ExtensionType.STANDARD_VALUE, [str(type_name), *arguments]:
            return objects.create_standard_value(type_name, arguments)
        case ExtensionType.NAMED_TUPLE, dict(fields):
            return objects.create_named_tuple(fields)
        case ExtensionType.OBJECT, [str(type_name), dict(attributes)]:
            return objects.create_object(type_name, attributes)
        case ExtensionType.GENERATOR, {"bit_generator": str(name)} as state if (
            name in _BIT_GENERATORS
        ):
            # numpy uses this field as an index, with no bounds check.
            if not 0 <= state.get("buffer_pos", 0) <= 4:
                raise frames.ProtocolError("malformed generator state")
            bit_generator = getattr(np.random, name)()
            bit_generator.state = state
            return np.random.Generator(bit_generator)
    raise frames.ProtocolError(f"malformed value of extension type {code}")


def _decode(data: bytes, depth: int, budget: spaces.AllocationBudget) -> Any:
    if depth > MAX_NESTING:
        raise frames.ProtocolError(f"a value is nested more than {MAX_NESTING} levels deep")
    return frames.unpack_message(data, ext_hook=partial(_decode_extension, depth, budget))


def decode(data: bytes) -> Any:
    """Decode bytes from an untrusted guest. Raise ProtocolError if they are malformed."""
    return _decode(data, 0, spaces.AllocationBudget())
