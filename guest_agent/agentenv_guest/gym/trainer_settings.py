"""Applies the trainer's globals and class attributes to the env's own modules.

The settings are a pickled list of `(module name, class name, attribute name, pickled value)`, in
the order of the trainer's imports. The class name is empty for a global.
"""

import contextlib
import importlib
import pickle
from typing import Any

_pending_settings: list[tuple[str, str, str, bytes]] = []


def store_settings(pickled_settings: bytes) -> None:
    """Keep the settings until the first env is constructed, since applying them runs imports."""
    _pending_settings[:] = pickle.loads(pickled_settings) if pickled_settings else []


def _assign(owner: Any, name: str, value: Any) -> None:
    """Set the attribute. A container is updated in place, because other code may refer to it."""
    current_value: Any = vars(owner).get(name)
    if type(current_value) is not type(value):
        setattr(owner, name, value)
    elif isinstance(value, list):
        current_value[:] = value
    elif isinstance(value, dict | set):
        current_value.clear()
        current_value.update(value)
    else:
        setattr(owner, name, value)


def apply_settings() -> None:
    """Apply the stored settings, once in each process."""
    for module_name, class_name, name, pickled_value in _pending_settings:
        # If the env needs a module that is missing here, its own import reports that.
        with contextlib.suppress(ImportError):
            module = importlib.import_module(module_name)
            if owner := vars(module).get(class_name) if class_name else module:
                _assign(owner, name, pickle.loads(pickled_value))
    _pending_settings.clear()
