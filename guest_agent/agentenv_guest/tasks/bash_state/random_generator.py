"""Recovers the state of the generator behind RANDOM, which bash does not reveal, from its output.

Since bash 5.1 it is the Park-Miller generator. A value is 15 bits of the 31-bit state, and a value
that equals the previous one is skipped.
"""

from collections.abc import Callable, Iterator, Sequence

SAMPLE_COUNT = 6
_MULTIPLIER, _MODULUS = 16807, 2**31 - 1
_INVERSE_MULTIPLIER = pow(_MULTIPLIER, -1, _MODULUS)
_VALUE_MASK = 0x7FFF


def _fold_state(state: int) -> int:
    return (state >> 16 ^ state) & _VALUE_MASK


def _truncate_state(state: int) -> int:
    """Return the value with BASH_COMPAT set to 50 or less."""
    return state & _VALUE_MASK


def _generates(state: int, get_value: Callable[[int], int], values: Sequence[int]) -> bool:
    """Return whether `state` has the first of `values`, and is followed by the others."""
    value = get_value(state)
    for expected_value in values:
        if value != expected_value:
            return False
        while value == expected_value:
            state = state * _MULTIPLIER % _MODULUS
            value = get_value(state)
    return True


def _iter_candidates(value: int, likely_state: int) -> Iterator[tuple[int, Callable[[int], int]]]:
    if likely_state:
        yield likely_state, _fold_state
    for high_bits in range(1 << 16):
        yield high_bits << 15 | value ^ high_bits >> 1, _fold_state
    for high_bits in range(1 << 16):
        yield high_bits << 15 | value, _truncate_state


def find_rewind_statement(values: Sequence[int], likely_state: int) -> tuple[bytes, int]:
    """Return shell code after which RANDOM yields `values` again, and the state of the first.

    `likely_state` is tried first. If no state generates `values`, the code is empty.
    """
    for state, get_value in _iter_candidates(values[0], likely_state):
        if 0 < state < _MODULUS and _generates(state, get_value, values):
            seed = state * _INVERSE_MULTIPLIER % _MODULUS
            if values[0]:
                return b"RANDOM=%d" % seed, state
            # An assignment sets the previous value to 0, so a first value of 0 would be skipped.
            return rb"RANDOM=%d;\builtin : $RANDOM" % (seed * _INVERSE_MULTIPLIER % _MODULUS), state
    return b"", 0
