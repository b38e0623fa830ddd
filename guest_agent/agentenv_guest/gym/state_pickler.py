"""Pickles envs together with the state of their code, and detects what a pickle would miss.

Saves refer to `create_view` and `get_environ` by name.
"""

import ast
import inspect
import io
import itertools
import operator
import os
import sys
from collections.abc import Collection
from types import CellType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle

from agentenv_guest.gym.code_origin import Origin, get_origin
from agentenv_guest.gym.code_state import (
    CachedFunction,
    Call,
    CodeState,
    IncompleteStateError,
    get_module_globals,
)
from agentenv_guest.protocol import library_internals

# The host keeps two states of every guest, and the guest needs the memory to serialize one.
MAX_ENV_BYTES = 16 << 20
MAX_EXTRA_BYTES = 1 << 20  # For data that may be constant, such as globals.
_PICKLE_METHODS = ("__getstate__", "__reduce__", "__reduce_ex__", "__setstate__")


def create_view(
    base: np.ndarray[Any, Any], offset: int, is_writeable: bool, *layout: Any
) -> np.ndarray[Any, Any]:
    shape, dtype, strides = layout
    view = np.ndarray(shape, dtype, base.ravel("K"), offset, strides)
    view.flags.writeable = is_writeable
    return view


def get_environ() -> os._Environ[str]:
    return os.environ


class _SizeLimitedBuffer(io.BytesIO):
    max_bytes = 0

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.max_bytes:
            raise IncompleteStateError(f"the state is over {self.max_bytes >> 20} MiB")
        return super().write(data)


class _PendingCodeState:
    """Marks the position at which the pickler writes the assignments that it has collected."""

    def __init__(self, is_first: bool) -> None:
        self.is_first = is_first


class StatePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Serializes one value, followed by the state of the user code that it refers to.

    Attributes:
        reductions: The result of `reducer_override` for particular objects, by their ids.
        has_user_code: Whether the value refers to code outside the known libraries.
    """

    def __init__(self, env_packages: Collection[str], allows_gaps: bool = False) -> None:
        """Create a pickler.

        Args:
            env_packages: The installed packages that count as user code.
            allows_gaps: Whether to omit what cannot be captured, instead of raising.
        """
        self._buffer = _SizeLimitedBuffer()
        super().__init__(self._buffer, protocol=5)
        self._env_packages, self._allows_gaps = env_packages, allows_gaps
        self.code_state = CodeState(env_packages, self._report_gap)
        self.has_user_code = False
        # A copy of one of these would no longer be the object that the rest of the process uses.
        self.reductions: dict[int, Any] = {id(os.environ): (get_environ, ())} | {
            id(generator): (library_internals.get_global_generator, (index,))
            for index, generator in enumerate(library_internals.list_global_generators())
        }
        self._module_globals: dict[str, Call] = {}
        self._checked_types: set[type] = set()
        self._unordered_set_ids: set[int] = set()
        self._user_code_gap = ""  # A loss that the known libraries do not depend on.

    def serialize(self, value: Any, max_bytes: int) -> bytes:
        """Return a pickle of `value`. Raise an exception that says why, if it is incomplete."""
        self._buffer.max_bytes = max_bytes
        try:
            self.dump(Call(operator.getitem, (value, _PendingCodeState(is_first=True)), 0))
        finally:
            self.clear_memo()  # It refers to attribute dicts, which prevents their rebuild.
        if self.has_user_code and self._user_code_gap:
            self._report_gap(self._user_code_gap)
        return self._buffer.getvalue()

    def _report_gap(self, reason: str) -> None:
        if not self._allows_gaps:
            raise IncompleteStateError(reason)

    def persistent_id(self, value: Any) -> None:
        """Check each set, which `reducer_override` does not receive, and pickle it as usual."""
        if type(value) in (set, frozenset) and id(value) not in self._unordered_set_ids:
            copy = type(value)(tuple(value))  # Unpickling builds it in the same way.
            has_same_table = type(value) is frozenset or copy.__sizeof__() == value.__sizeof__()
            if not (has_same_table and all(map(operator.is_, copy, value, strict=True))):
                self._user_code_gap = "a copy of one of its sets iterates in another order"

    def reducer_override(self, value: Any) -> Any:
        if (reduction := self.reductions.get(id(value))) is not None:
            return reduction
        if isinstance(value, type | ModuleType | CachedFunction) or inspect.isroutine(value):
            return self._reduce_definition(value)
        if type(value) is _PendingCodeState:
            return self._reduce_code_state(value.is_first)
        if type(value) is np.ndarray:
            return self._reduce_array(value)
        if type(value) is itertools.count:  # It has no pickle support since Python 3.14.
            return itertools.count, ast.literal_eval(repr(value)[len("count") : -1] + ",)")
        if isinstance(value, spaces.Text):
            self._unordered_set_ids.add(id(value.character_set))
        if type(value) not in self._checked_types:
            self._checked_types.add(type(value))
            self._check_type(type(value))
        return NotImplemented

    def _check_origin(self, module_name: str | None) -> Origin:
        origin = get_origin(module_name, self._env_packages)
        self.has_user_code |= origin is not Origin.LIBRARY
        if origin is Origin.OPAQUE:
            self._report_gap(f"it uses {module_name}, whose state cannot be captured")
        return origin

    def _check_type(self, cls: type) -> None:
        if issubclass(cls, EzPickle):
            raise IncompleteStateError(f"{cls.__name__} has no get_state and set_state")
        if self._check_origin(cls.__module__) is Origin.USER:
            for name in _PICKLE_METHODS:
                module_name = getattr(getattr(cls, name, None), "__module__", None)
                if get_origin(module_name, self._env_packages) is not Origin.LIBRARY:
                    self._report_gap(f"{cls.__name__}.{name} may omit state")

    def _reduce_definition(self, value: Any) -> Any:
        reduction = super().reducer_override(value)
        is_module = isinstance(value, ModuleType)
        module_name = value.__name__ if is_module else getattr(value, "__module__", None)
        is_user_code = self._check_origin(module_name) is Origin.USER
        if reduction is NotImplemented:  # It is pickled by name.
            if is_user_code and not inspect.ismethod(value):
                self.code_state.add_definition(value, value)
        elif isinstance(value, FunctionType):
            return self._share_function_variables(value, reduction)
        return reduction

    def _share_function_variables(self, function: FunctionType, reduction: Any) -> Any:
        """Make a function that is pickled by value share its globals and cells, as it does now."""
        module_name = function.__globals__.get("__name__")
        module_globals = None
        if get_origin(module_name, self._env_packages) is Origin.USER:
            self.code_state.add_imports(function)
            module = sys.modules.get(module_name or "")
            if module and vars(module) is function.__globals__:
                call = Call(get_module_globals, module.__name__)
                module_globals = self._module_globals.setdefault(module.__name__, call)
        cells = function.__closure__ and tuple(
            self.code_state.cells.setdefault(id(cell), CellType()) for cell in function.__closure__
        )
        return library_internals.replace_function_variables(reduction, module_globals, cells)

    def _reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        """Pickle a view with its base, so that a write to one still changes the other."""
        base = array.base
        if type(base) is np.ndarray and array.size:
            if base.flags.forc and not base.dtype.hasobject:
                offset = array.ctypes.data - base.ctypes.data
                layout = array.shape, array.dtype, array.strides
                return create_view, (base, offset, array.flags.writeable, *layout)
            self._user_code_gap = "one of its arrays is a view that cannot be rebuilt"
        elif type(base).__name__ == "PyCapsule" and "mujoco" in sys.modules:
            self._user_code_gap = "one of its arrays is a view of MuJoCo's memory"
        return NotImplemented

    def _reduce_code_state(self, is_first: bool) -> Any:
        if is_first:
            self._buffer.max_bytes = self._buffer.tell() + MAX_EXTRA_BYTES
        if not (pending := self.code_state.take_pending()):
            return tuple, ()
        if self._allows_gaps:
            pending = [value for value in pending if can_capture(value, self._env_packages)]
        return len, ((pending, _PendingCodeState(is_first=False)),)


def can_capture(value: Any, env_packages: Collection[str]) -> bool:
    """Return whether `value` is small and pickles whole, apart from the state of its code."""
    pickler = StatePickler(env_packages)
    pickler.code_state = CodeState(env_packages, lambda reason: None)
    pickler._buffer.max_bytes = MAX_EXTRA_BYTES
    try:
        pickler.dump(value)
    except Exception:
        return False
    return True
