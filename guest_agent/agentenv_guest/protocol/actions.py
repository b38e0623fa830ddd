"""Decodes the raw part of a step request into actions.

If the request's format is None, the raw part is a pickled list. Otherwise it has one row for each
env. A row format is an array, `[dtype, shape]`, or a container whose items are concatenated,
`["dict" or "tuple", [[key, format], ...]]`.
"""

import math
import pickle
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from agentenv_guest.protocol.frames import RawBytes

_MAX_CACHED_ACTIONS = 256
_CONTAINER_TYPES = ("dict", "tuple")
_Decoder = Callable[[RawBytes], Any]


def _create_row_decoder(row_format: Any, offset: int) -> tuple[_Decoder, int]:
    """Return a decoder for the value at `offset` in a row, and the offset after that value."""
    kind, parts = row_format
    if kind not in _CONTAINER_TYPES:
        dtype, shape = np.dtype(kind), tuple(parts)
        byte_range = slice(offset, offset + dtype.itemsize * math.prod(shape))
        if not shape:
            return lambda row: np.ndarray((), dtype, row[byte_range])[()], byte_range.stop
        return lambda row: np.ndarray(shape, dtype, bytearray(row[byte_range])), byte_range.stop
    item_decoders = []
    for key, item_format in parts:
        decode, offset = _create_row_decoder(item_format, offset)
        item_decoders.append((key, decode))
    if kind == "dict":
        return lambda row: {key: decode(row) for key, decode in item_decoders}, offset
    return lambda row: tuple([decode(row) for _, decode in item_decoders]), offset


def create_action_decoder(row_format: Any, env_count: int) -> _Decoder:
    """Return a function that decodes a raw part into the actions of `env_count` envs."""
    if row_format is None:
        return pickle.loads
    if row_format[0] in _CONTAINER_TYPES:
        decode, row_size = _create_row_decoder(row_format, 0)
        return lambda raw: [
            decode(raw[index * row_size : (index + 1) * row_size]) for index in range(env_count)
        ]
    dtype, shape = np.dtype(row_format[0]), (env_count, *row_format[1])
    if shape == (1,) and dtype.kind in "iu":
        # Discrete actions are few and immutable, so each is decoded once.
        return lru_cache(_MAX_CACHED_ACTIONS)(lambda raw: tuple(np.frombuffer(raw, dtype)))
    return lambda raw: np.ndarray(shape, dtype, bytearray(raw))
