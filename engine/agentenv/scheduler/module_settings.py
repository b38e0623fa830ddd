"""Selects the plain-data globals and class attributes that guests take from the trainer.

A guest imports the env's modules again, and would otherwise miss what the trainer has set in them.
But a value that a module derives from its process, such as a device name, a temporary directory or
a token, must be the guest's own. It is sent only if some code assigns to it after the import.
`agentenv_guest.gym.trainer_settings` describes the format.
"""

import argparse
import ast
import contextlib
import dataclasses
import dis
import enum
import io
import pickle
import sys
import traceback
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np

from agentenv.scheduler.env_code import OwnModule
from agentenv_guest.gym.code_origin import Origin, get_origin
from agentenv_guest.runtime.definitions import walk_code

_PLAIN_TYPES = (
    argparse.Namespace, Counter, OrderedDict, PurePath, SimpleNamespace, complex, defaultdict,
    deque, enum.Enum, np.dtype, np.generic, np.ndarray, range, slice, tuple,
)  # fmt: skip
# The functions whose results do not depend on the process.
_PURE_FUNCTIONS = {
    "Counter", "Namespace", "OrderedDict", "SimpleNamespace", "arange", "array", "defaultdict",
    "deque", "dict", "float", "frozenset", "full", "int", "len", "linspace", "list", "max", "min",
    "ones", "range", "set", "sorted", "str", "sum", "tuple", "zeros",
}  # fmt: skip
_PROCESS_NAMES = {"__file__", "os", "sys", "environ", "argv"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _PlainDataPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A class or function is stored by name, and a guest cannot import `__main__`.
        is_plain = isinstance(value, _PLAIN_TYPES) or dataclasses.is_dataclass(value)
        if not (is_plain or callable(value)) or getattr(value, "__module__", "") == "__main__":
            raise pickle.PicklingError
        return NotImplemented


def _pickle_plain_data(value: Any) -> bytes | None:
    file = io.BytesIO()
    with contextlib.suppress(Exception):  # The value is not plain data.
        _PlainDataPickler(file).dump(value)
        return file.getvalue()
    return None


def _iter_bound_names(node: ast.AST) -> Iterator[str]:
    for child in ast.walk(node):
        if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id
        elif isinstance(child, ast.alias):
            yield child.asname or child.name


def _is_pure(expression: ast.AST, process_names: set[str], module: Any) -> bool:
    for node in ast.walk(expression):
        if isinstance(node, ast.Name) and node.id in process_names:
            return False
        if isinstance(node, ast.Call):
            name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
            if not (name in _PURE_FUNCTIONS or dataclasses.is_dataclass(vars(module).get(name))):
                return False
    return True


def _analyze_scope(
    body: list[ast.stmt], process_names: set[str], module: Any
) -> tuple[dict[str, Any], set[str]]:
    """Return the names that `body` sets to literals, and those that may depend on the process."""
    literals: dict[str, Any] = {}
    process_names = set(process_names)
    for statement in body:
        if isinstance(statement, _DEFINITIONS):
            continue
        names = set(_iter_bound_names(statement))
        for name in names:
            literals.pop(name, None)
        if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                process_names |= names
            continue
        if not _is_pure(statement, process_names, module):
            process_names |= names
        elif len(names) == 1 and statement.value and not isinstance(statement, ast.AugAssign):
            with contextlib.suppress(ValueError, TypeError):
                literals[names.pop()] = ast.literal_eval(statement.value)
    return literals, process_names


def _scan_functions(tree: ast.Module) -> tuple[set[str], set[str]]:
    """Return the globals that the module's functions assign, and those that they also read."""
    assigned_names, guard_names = set(), set()
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef):
            nodes = list(ast.walk(function))
            names = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
            assigned_names |= names
            guard_names |= names & {
                node.id
                for node in nodes
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
            }
    return assigned_names, guard_names


def _is_modified_by_caller(name: str, value: Any) -> bool:
    """Return whether the user's code on the stack assigns to `name`, or may modify `value`."""
    is_mutable = not isinstance(value, str | bytes | int | float | tuple | PurePath | None)
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module_name = frame.f_globals.get("__name__", "")
        if not module_name.startswith("agentenv.") and get_origin(module_name) is Origin.USER:
            for code in walk_code(frame.f_code):
                opnames = name in code.co_names and {
                    item.opname for item in dis.get_instructions(code) if item.argval == name
                }
                if opnames and (is_mutable or "STORE_ATTR" in opnames):
                    return True
    return False


def _iter_candidates(own_module: OwnModule) -> Iterator[tuple[str, str, Any]]:
    """Yield the class name, name and value of each variable that a new import may not reproduce."""
    module, tree = own_module
    assigned_names, guard_names = _scan_functions(tree)
    literals, process_names = _analyze_scope(tree.body, _PROCESS_NAMES, module)
    scopes: list[tuple[str, Any, dict[str, Any], set[str]]] = [
        ("", module, literals, process_names)
    ]
    scopes += [
        (node.name, cls, *_analyze_scope(node.body, process_names, module))
        for node in tree.body
        if isinstance(node, ast.ClassDef)
        and isinstance(cls := vars(module).get(node.name), type)
        and not issubclass(cls, enum.Enum)
    ]
    imported_names = {
        name
        for node in tree.body
        if isinstance(node, ast.ImportFrom)
        for name in _iter_bound_names(node)
    }
    for class_name, owner, literals, process_names in scopes:
        for name, value in list(vars(owner).items()):
            if name.startswith("__") or callable(value) or type(value) is type(sys):
                continue
            if name in literals and _pickle_plain_data(literals[name]) == _pickle_plain_data(value):
                continue
            if value is True and name in guard_names:
                continue  # It records a set-up that the guest has yet to run.
            is_derived = name in process_names or (not class_name and name in imported_names)
            if not is_derived or name in assigned_names or _is_modified_by_caller(name, value):
                yield class_name, name, value


def pickle_settings(modules: Sequence[OwnModule]) -> bytes:
    """Return the settings of `modules`, which are in import order, or b"" if there are none."""
    settings = [
        (own_module.module.__name__, class_name, name, pickled_value)
        for own_module in modules
        for class_name, name, value in _iter_candidates(own_module)
        if (pickled_value := _pickle_plain_data(value))
    ]
    return pickle.dumps(settings) if settings else b""
