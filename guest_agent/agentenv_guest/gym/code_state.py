"""Finds the state that user code keeps outside the env's objects.

Pickle stores an importable function or class by name, and so misses the globals that it uses, its
class attributes, its closure and its default arguments. `CodeState` lists these as assignments,
which run when the pickle is loaded. Saves refer to `get_module_globals` and `get_cell` by name.
"""

import dis
import enum
import functools
import importlib
import inspect
import pickle
import sys
from collections.abc import Callable, Collection, Iterator
from operator import getitem, setitem
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from agentenv_guest.gym.code_origin import Origin, get_origin

CachedFunction = type(functools.cache(print))
# The attributes through which each kind of wrapper reaches its functions.
_WRAPPED_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    CachedFunction: ("__wrapped__",),
}
_DYNAMIC_LOOKUP_NAMES = frozenset(
    {"__import__", "eval", "exec", "globals", "import_module", "modules"}
)
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]


class IncompleteStateError(pickle.PicklingError):
    """The envs have state that cannot be serialized. The message says where it is."""


class Call:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> Any:
        return self.function, self.arguments


def get_module_globals(module_name: str) -> dict[str, Any]:
    return vars(importlib.import_module(module_name))


def get_cell(function: FunctionType, name: str) -> CellType:
    assert function.__closure__ is not None
    return function.__closure__[function.__code__.co_freevars.index(name)]


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_constant(defaults: tuple[Any, ...] | dict[str, Any] | None) -> bool:
    values = defaults.values() if isinstance(defaults, dict) else defaults or ()
    return all(value is None or type(value) in (bool, int, float, str) for value in values)


@functools.cache
def _scan_code(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the names that `code` and its nested code use, and the modules that they import."""
    names, imports = set(code.co_names), set()
    if _IMPORT_NAME in code.co_code[::2]:  # Disassembly is slow.
        instructions = dis.get_instructions(code)
        imports = {item.argval for item in instructions if item.opcode == _IMPORT_NAME}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            nested_names, nested_imports = _scan_code(constant)
            names |= nested_names
            imports |= nested_imports
    return frozenset(names), frozenset(imports)


def _iter_imported_modules(function: FunctionType) -> Iterator[ModuleType]:
    """Yield the loaded modules that the import statements in `function` may refer to."""
    for name in _scan_code(function.__code__)[1]:
        candidates = [name, name.partition(".")[0]]
        package = function.__globals__.get("__package__") or ""
        while package:  # A relative import is resolved against one of the parent packages.
            candidates.append(f"{package}.{name}".rstrip("."))
            package = package.rpartition(".")[0]
        yield from filter(None, map(sys.modules.get, candidates))


def _get_function_name(value: Any) -> str | None:
    """Return the name of a function, or of the function in a wrapper. Otherwise return None."""
    if attributes := _WRAPPED_ATTRIBUTES.get(type(value)):
        return _get_function_name(getattr(value, attributes[0]))
    return value.__name__ if isinstance(value, FunctionType) else None


class CodeState:
    """Collects the assignments for the user code that one pickle refers to.

    A reference is a picklable value that is loaded as a given definition, such as
    `Call(getattr, cls, "step")`. Restoring through references keeps bytecode out of the pickle.

    Attributes:
        cells: The stand-in of each closure cell by its id, so that shared cells stay shared.
        used_names: Every global and attribute name in the visited code.
    """

    def __init__(self, env_packages: Collection[str], report_gap: Callable[[str], None]) -> None:
        """Create an empty collection. `report_gap` receives each reason why it is incomplete."""
        self.cells: dict[int, Any] = {}
        self.used_names: set[str] = set()
        self._env_packages, self._report_gap = env_packages, report_gap
        self._pending: list[Any] = []
        self._visited_ids: set[int] = set()
        self._visited_globals: set[tuple[str, str]] = set()

    def take_pending(self) -> list[Any]:
        """Return the values to pickle next. Pickling them may add more."""
        pending, self._pending = self._pending, []
        return pending

    def add_imports(self, function: FunctionType) -> None:
        """Add what `function` reaches through import statements or dynamic lookups."""
        names = _scan_code(function.__code__)[0]
        self.used_names |= names
        if dynamic_names := names & _DYNAMIC_LOOKUP_NAMES:
            self._report_gap(f"{function.__qualname__} uses `{min(dynamic_names)}`")
        self._pending += _iter_imported_modules(function)

    def add_definition(self, value: Any, reference: Any) -> None:
        """Add the state of a module, class, function or function wrapper."""
        if id(value) in self._visited_ids:
            return
        self._visited_ids.add(id(value))
        if isinstance(value, ModuleType):
            self._add_globals(vars(value), vars(value))
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, FunctionType):
            self._add_function(value, reference)
        elif attributes := _WRAPPED_ATTRIBUTES.get(type(value)):
            if isinstance(value, CachedFunction) and value.cache_info().currsize:
                self._report_gap(f"{_get_function_name(value)} has cached results")
            for name in attributes:
                self.add_definition(getattr(value, name), Call(getattr, reference, name))
        else:  # A wrapper holds another kind of callable, which the pickler must examine.
            self._pending.append(value)

    def _add_globals(self, module_globals: dict[str, Any], names: Collection[str]) -> None:
        module_name = module_globals["__name__"]
        for name in sorted(module_globals.keys() & names):
            if _is_dunder(name) or (module_name, name) in self._visited_globals:
                continue
            self._visited_globals.add((module_name, name))
            value = module_globals[name]
            is_definition = isinstance(value, type | FunctionType) and value.__qualname__ == name
            if is_definition and value.__module__ == module_name:
                self.add_definition(value, value)  # Unnamed in the pickle, so it may be renamed.
            else:
                owner = Call(get_module_globals, module_name)
                self._pending.append(Call(setitem, owner, name, value))

    def _add_class(self, cls: type) -> None:
        self._pending += type(cls), *cls.__bases__
        for name, value in list(vars(cls).items()):
            function_name = _get_function_name(value)
            if function_name == "__annotate__" or name == "_abc_impl":
                continue
            if function_name and (function_name == name or _is_dunder(name)):
                self.add_definition(value, Call(getitem, Call(vars, cls), name))
            elif not (_is_dunder(name) or issubclass(cls, enum.Enum) or self._is_field(value)):
                self._pending.append(Call(setattr, cls, name, value))

    @staticmethod
    def _is_field(value: Any) -> bool:
        """Return whether `value` is the descriptor of a slot or of a named tuple's field."""
        is_builtin = type(value).__module__ in ("builtins", "collections")
        return is_builtin and inspect.isdatadescriptor(value) and not isinstance(value, property)

    def _add_function(self, function: FunctionType, reference: Any) -> None:
        module_name = function.__globals__.get("__name__")
        origin = get_origin(module_name, self._env_packages)
        if origin is Origin.OPAQUE:
            self._report_gap(f"{function.__qualname__} is implemented by {module_name}")
        # A dataclass generates its methods. Their closures differ between Python versions.
        is_user_code = origin is Origin.USER and function.__code__.co_filename != "<string>"
        if is_user_code:
            self.add_imports(function)
            self._add_globals(function.__globals__, _scan_code(function.__code__)[0])
            attributes = {
                name: getattr(function, name) for name in ("__defaults__", "__kwdefaults__")
            }
            for name, value in (attributes | vars(function)).items():
                if name != "__wrapped__" and not (name in attributes and _is_constant(value)):
                    self._pending.append(Call(setattr, reference, name, value))
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if name not in ("__class__", "__classdict__") and cell != CellType():
                self._add_cell(cell, Call(get_cell, reference, name), function, is_user_code)

    def _add_cell(
        self, cell: CellType, reference: Call, function: FunctionType, is_user_code: bool
    ) -> None:
        value = cell.cell_contents
        if _get_function_name(value) == function.__name__:  # `function` is a decorator's result.
            self.add_definition(value, Call(getattr, reference, "cell_contents"))
        elif is_user_code or callable(value):
            if isinstance(self.cells.setdefault(id(cell), reference), CellType):
                self._report_gap(f"{function.__qualname__} shares a variable with a local function")
            self._pending.append(Call(setattr, reference, "cell_contents", value))
