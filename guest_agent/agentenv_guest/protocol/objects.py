"""Converts objects that are not plain data to plain data, and back.

The host never imports a guest's classes. It recreates a fixed set of standard value types, and
represents an instance of any other class by a `GuestObject`.
"""

import datetime
from collections.abc import Callable
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PosixPath, PurePosixPath
from types import ModuleType
from typing import Any
from uuid import UUID

import numpy as np

from agentenv_guest.protocol.frames import ProtocolError

_MAX_FRACTION_BITS = 1 << 16  # Reducing a fraction takes quadratic time.


class GuestObject:
    """A copy of the attributes of an object in a guest, without the methods of its class.

    It equals an object whose class has the same name and whose attributes are equal, such as the
    trainer's own instance of a dataclass or member of an enum. `vars()` returns the attributes.
    """

    __slots__ = ("__dict__", "__type_name__")

    def __init__(self, type_name: str, attributes: dict[str, Any]) -> None:
        self.__type_name__ = type_name
        vars(self).update(attributes)

    def __eq__(self, other: object) -> bool:
        return describe_object(other) == [self.__type_name__, vars(self)]

    def __hash__(self) -> int:
        # An enum member has the hash of its name.
        name = vars(self).get("name")
        return hash(name if isinstance(name, str) else self.__type_name__)

    def __repr__(self) -> str:
        attributes = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{self.__type_name__}({attributes})"


class GuestNamedTuple(tuple[Any, ...]):
    """A named tuple from a guest. `collections.namedtuple` would evaluate the guest's names."""

    @property
    def _fields(self) -> tuple[str, ...]:
        return tuple(vars(self))

    def _asdict(self) -> dict[str, Any]:
        return dict(vars(self))


def _is_attribute_name(name: Any) -> bool:
    """Exclude special names: numpy would read host memory through `__array_interface__`."""
    return type(name) is str and not name.startswith("__")


def _validate_attributes(attributes: dict[Any, Any]) -> dict[str, Any]:
    if not all(map(_is_attribute_name, attributes)):
        raise ProtocolError("an object has an invalid attribute name")
    return attributes


def describe_object(value: Any) -> list[Any] | None:
    """Return the class name and the attributes of `value`, or None if it has no data attributes."""
    if isinstance(value, GuestObject):
        return [value.__type_name__, vars(value)]
    if isinstance(value, Enum):
        return [type(value).__name__, {"name": value.name, "value": value.value}]
    if callable(value) or isinstance(value, ModuleType | BaseException):
        return None
    try:
        state: Any = object.__getstate__(value)
    except TypeError:  # The class is implemented in C, and has other state than attributes.
        return None
    attributes = {
        name: attribute
        for part in (state if isinstance(state, tuple) else (state,))  # `__dict__` and `__slots__`.
        for name, attribute in (part or {}).items()
        if _is_attribute_name(name)
    }
    return [type(value).__name__, attributes] if attributes else None


def create_object(type_name: str, attributes: dict[Any, Any]) -> GuestObject:
    return GuestObject(type_name, _validate_attributes(attributes))


def create_named_tuple(fields: dict[Any, Any]) -> GuestNamedTuple:
    named_tuple = GuestNamedTuple(fields.values())
    vars(named_tuple).update(_validate_attributes(fields))
    return named_tuple


def _create_fraction(numerator: int, denominator: int) -> Fraction:
    if max(numerator.bit_length(), denominator.bit_length()) > _MAX_FRACTION_BITS:
        raise ProtocolError(f"a fraction has more than {_MAX_FRACTION_BITS} bits")
    return Fraction(numerator, denominator)


def _create_structured_array(ndim: int, fields: dict[str, np.ndarray]) -> np.ndarray:
    (shape,) = {field.shape[:ndim] for field in fields.values()}
    dtype = [(name, field.dtype, field.shape[ndim:]) for name, field in fields.items()]
    array = np.empty(shape, dtype)
    for name, field in fields.items():
        array[name] = field
    return array


def _get_fields(array: Any) -> list[Any]:
    return [array.ndim, {name: np.asarray(array[name]) for name in array.dtype.names}]


def _get_text(value: Any) -> list[Any]:
    return [str(value)]


def _get_bounds(value: range | slice) -> list[Any]:
    return [value.start, value.stop, value.step]


# For each type: a function that returns a value's arguments, and one that recreates the value.
_STANDARD_TYPES: dict[type, tuple[Callable[[Any], list[Any]], Callable[..., Any]]] = {
    PosixPath: (_get_text, PosixPath),
    PurePosixPath: (_get_text, PurePosixPath),
    Decimal: (_get_text, lambda text: Decimal(str(text))),
    UUID: (_get_text, lambda text: UUID(str(text))),
    Fraction: (lambda value: [value.numerator, value.denominator], _create_fraction),
    datetime.datetime: (_get_text, datetime.datetime.fromisoformat),
    datetime.date: (_get_text, datetime.date.fromisoformat),
    datetime.time: (_get_text, datetime.time.fromisoformat),
    datetime.timedelta: (
        lambda value: [value.days, value.seconds, value.microseconds],
        datetime.timedelta,
    ),
    range: (_get_bounds, range),
    slice: (_get_bounds, slice),
    np.ndarray: (_get_fields, _create_structured_array),
    np.void: (_get_fields, lambda ndim, fields: _create_structured_array(ndim, fields)[()]),
}
_CONSTRUCTORS = {type_.__name__: create for type_, (_, create) in _STANDARD_TYPES.items()}


def describe_standard_value(value: Any) -> list[Any] | None:
    """Return the type name and the arguments of a standard value, or None for any other object."""
    # This includes pandas' `Timestamp`, but not its `NaT`, which differs from itself.
    if isinstance(value, datetime.datetime) and value == value:
        return ["datetime", datetime.datetime.isoformat(value)]
    if type(value) not in _STANDARD_TYPES:
        return None
    if isinstance(value, np.ndarray | np.void) and not value.dtype.names:
        return None
    get_arguments, _ = _STANDARD_TYPES[type(value)]
    return [type(value).__name__, *get_arguments(value)]


def create_standard_value(type_name: str, arguments: list[Any]) -> Any:
    return _CONSTRUCTORS[type_name](*arguments)


def convert_array_like(value: Any) -> Any:
    """Return a tensor as an array, and a labeled table as a dict. Return None for other objects."""
    if not hasattr(type(value), "__array__") or isinstance(value, np.generic):
        return None
    if hasattr(value, "keys") and len(set(value.keys())) == len(value.keys()):
        return dict(value)
    # torch refuses to convert a tensor that requires a gradient.
    tensor = value.detach() if hasattr(value, "detach") else value
    if str(getattr(tensor, "dtype", "")) == "torch.bfloat16":  # numpy has no such dtype.
        tensor = tensor.float()
    array = np.asarray(tensor)
    return array.astype(object) if isinstance(value, np.ndarray) else array
