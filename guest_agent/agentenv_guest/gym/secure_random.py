"""Detects the user code's draws from `os.urandom` and `secrets`, which no replay can repeat.

They stay unpredictable, because they may be keys. `uuid4` is not counted: an id changes an env's
future only through a result, and the digests cover those.
"""

import os
import posix
import sys
import traceback

from agentenv_guest.gym import entropy
from agentenv_guest.gym.code_origin import Origin, get_origin
from agentenv_guest.protocol import library_internals

has_drawn = False  # Since the state from which a replay would start.


def _draw_bytes(size: int, /) -> bytes:
    global has_drawn
    if library_internals.is_numba_seed_request(size, sys._getframe(1)):
        return entropy.stream.draw_bits(8 * size).to_bytes(size)
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if (module_name := frame.f_globals.get("__name__")) not in ("random", "secrets"):
            has_drawn |= get_origin(module_name) is Origin.USER
            break
    return posix.urandom(size)


def install() -> None:
    os.urandom = _draw_bytes
    library_internals.replace_system_random_source(_draw_bytes)
