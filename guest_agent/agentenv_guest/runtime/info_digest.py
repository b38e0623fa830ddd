"""Adds an info to an env's digest, without the timings that no replay can reproduce."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from xxhash import xxh3_64_intdigest

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TIMING_WORDS = frozenset({
    "clock", "duration", "elapsed", "fps", "latency", "ms", "ns", "runtime", "sec", "seconds",
    "secs", "sps", "time", "timer", "times", "timestamp", "timing", "timings", "walltime",
})  # fmt: skip
_TEXTS_WITH_TIMINGS = {"grader_output"}  # Test runners print durations.
_STATISTICS_KEYS = {"r", "l", "t"}  # An episode's return, length and time, as wrappers report them.
_ADDRESS_PREFIX = b" at 0x"  # It is in the default repr of an object.
_ADDRESS = re.compile(_ADDRESS_PREFIX + rb"[0-9a-fA-F]+")


@lru_cache(maxsize=256)
def _find_timing_keys(*keys: Any) -> frozenset[Any]:
    timing_keys = {
        key
        for key in keys
        if isinstance(key, str) and _TIMING_WORDS.intersection(map(str.lower, _WORD.findall(key)))
    } | _TEXTS_WITH_TIMINGS.intersection(keys)
    return frozenset(timing_keys | {"t"} if _STATISTICS_KEYS.issubset(keys) else timing_keys)


def _remove_timings(info: dict[Any, Any]) -> dict[Any, Any]:
    """Return a copy of `info` without its timings, or `info` itself if it has none."""
    if timing_keys := _find_timing_keys(*info):
        info = {key: value for key, value in info.items() if key not in timing_keys}
    for key, value in [item for item in info.items() if isinstance(item[1], dict)]:
        if (remainder := _remove_timings(value)) is not value:
            info = info | {key: remainder}
    return info


def add_info(
    digest: int, info: dict[Any, Any], encoded: bytes | None, encode: Callable[[Any], bytes]
) -> int:
    """Return the updated digest. `encoded` is an existing encoding of `info`, or None."""
    if (remainder := _remove_timings(info)) is not info or encoded is None:
        encoded = encode(remainder)
    if _ADDRESS_PREFIX in encoded:
        encoded = _ADDRESS.sub(b"", encoded)
    return xxh3_64_intdigest(encoded, digest)


def add_packed_info(
    digest: int, info: dict[Any, Any], values: bytes, encode: Callable[[Any], bytes]
) -> int:
    """Like `add_info`, but faster, for an info whose numbers are packed in `values`."""
    if _find_timing_keys(*info):
        return add_info(digest, info, None, encode)
    return xxh3_64_intdigest(values, digest)
