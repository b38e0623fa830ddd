"""Makes a template's definitions immortal, so that its clones keep sharing their pages.

Otherwise a clone copies a page whenever it changes the reference count of an object in it. An
immortal object is never finalized, so this covers only definitions and constants, and not the
instances and mutable containers that hold a program's state.
"""

import ctypes
import gc
import types
from collections import deque
from typing import Any

_IMMORTAL_TYPES = {
    *(str, bytes, int, float, tuple, frozenset, property, staticmethod, classmethod),
    *(types.FunctionType, types.BuiltinFunctionType, types.CodeType, types.CellType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.ModuleType),
}


def _is_defined_in_main(definition: Any) -> bool:
    if type(definition) is types.FunctionType:
        return definition.__module__ == "__main__"
    # A metaclass could run code for a normal attribute access.
    return bool(type.__dict__["__dict__"].__get__(definition).get("__module__") == "__main__")


def _find_definitions() -> dict[int, Any]:
    """Return the definitions and constants on the heap, by address."""
    pending = gc.get_objects()
    pending += gc.get_referents(*pending)  # The collector does not list strings and code.
    definitions: dict[int, Any] = {}
    while pending:
        if (address := id(value := pending.pop())) in definitions:
            continue
        value_type = type(value)
        is_class = issubclass(value_type, type)
        if (is_class or value_type is types.FunctionType) and _is_defined_in_main(value):
            continue  # `multiprocessing_support` finds these through the collector.
        if is_class or value_type is types.ModuleType:
            for namespace in gc.get_referents(value):
                if type(namespace) is dict:
                    definitions[id(namespace)] = namespace
                    pending += namespace
        elif value_type is types.CodeType:
            pending += value.co_consts, value.co_names, value.co_name, value.co_qualname
        elif value_type is tuple:
            pending += value
        elif value_type not in _IMMORTAL_TYPES:
            continue
        definitions[address] = value
    return definitions


def make_definitions_immortal() -> None:
    """Apply CPython's private `_Py_SetImmortal`, which also hides each from the collector."""
    # It takes an address: the interpreter would decrement the count of an object on its stack, and
    # each clone would then increment it again.
    set_immortal = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("_Py_SetImmortal", ctypes.pythonapi))
    deque(map(set_immortal, _find_definitions()), maxlen=0)
