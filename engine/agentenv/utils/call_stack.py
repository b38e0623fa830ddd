"""Finds the trainer that is calling an adapter, where its library passes no reference to it."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def iter_caller_frames() -> Iterator[FrameType]:
    """Yield the frames of the current thread's stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def find_calling_instance(module_name: str, class_name: str) -> Any:
    """Return the innermost `self` on the stack that is an instance of the class, or None.

    The module is not imported: if it is not loaded, its class has no instances.
    """
    if (cls := getattr(sys.modules.get(module_name), class_name, None)) is None:
        return None
    instances = (frame.f_locals.get("self") for frame in iter_caller_frames())
    return next((instance for instance in instances if isinstance(instance, cls)), None)
