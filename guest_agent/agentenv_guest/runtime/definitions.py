"""Replaces the bytecode in a cloudpickle stream with this interpreter's code of the same name.

Bytecode is valid only in the Python version that compiled it, so none from the stream is ever
turned into a code object. Everything else is kept: instances, closures, default arguments, class
attributes and globals. Current code comes from the pickled factory that the trainer passed to
`load_vec`, and from the source of importable modules.
"""

import contextlib
import dis
import enum
import gc
import importlib
import io
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_LIBRARY_PACKAGES = sys.stdlib_module_names | {"cloudpickle", "gymnasium", "numpy"}
_CLASS_CONSTRUCTORS = ("_make_skeleton_class", "_make_skeleton_enum")


class MissingDefinitionError(Exception):
    """A saved function has no unique counterpart among the current definitions."""


class _SavedCode(NamedTuple):
    """The arguments of `types.CodeType`, as Python 3.11 and later take them."""

    co_argcount: int
    co_posonlyargcount: int
    co_kwonlyargcount: int
    co_nlocals: int
    co_stacksize: int
    co_flags: int
    co_code: bytes
    co_consts: tuple[Any, ...]
    co_names: tuple[str, ...]
    co_varnames: tuple[str, ...]
    co_filename: str
    co_name: str
    co_qualname: str
    co_firstlineno: int
    co_linetable: bytes
    co_exceptiontable: bytes
    co_freevars: tuple[str, ...]
    co_cellvars: tuple[str, ...]


class _Definition(NamedTuple):
    code: CodeType
    globals: dict[str, Any]


def walk_code[Code: (CodeType, _SavedCode)](code: Code) -> Iterator[Code]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, type(code)):
            yield from walk_code(constant)


def _get_signature(code: CodeType | _SavedCode) -> tuple[Any, ...]:
    """Return what a replacement must share with `code`. It is the same in all Python versions."""
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    names: set[str] = set()
    # All lambdas have the same name, so compare the names that they use.
    if code.co_name == "<lambda>":
        names = {name for nested in walk_code(code) for name in nested.co_names}  # type: ignore[type-var]
    return code.co_name, parameters, code.co_freevars, names


def _has_same_literals(code: CodeType, saved: _SavedCode) -> bool:
    # From Python 3.14, small integers are operands and no longer in co_consts.
    literals = [
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname == "LOAD_SMALL_INT"
    ]
    literals += code.co_consts
    return all(value in literals for value in saved.co_consts if type(value) in (int, float, str))


def _list_module_definitions(module: ModuleType) -> list[_Definition]:
    get_code = getattr(module.__loader__, "get_code", None)
    code = get_code(module.__name__) if get_code else None
    if not code:
        return []
    return [_Definition(nested_code, vars(module)) for nested_code in walk_code(code)]


class _FactoryContents(pickle.Unpickler):
    """Loads a factory pickled by this Python version, and lists the code that it uses."""

    def __init__(self, pickled_factory: bytes) -> None:
        super().__init__(io.BytesIO(pickled_factory))
        self.definitions: list[_Definition] = []
        self.classes: list[type] = []
        self.user_modules: set[ModuleType] = set()
        self.load()

    def find_class(self, module: str, name: str) -> Any:
        resolved = super().find_class(module, name)
        if module.startswith("cloudpickle") and name in ("_make_function", *_CLASS_CONSTRUCTORS):
            return partial(self._record_definition, resolved)
        if module.startswith("agentenv_guest.") and name == "load_recipe":
            return self._add_inner_factory
        if module.partition(".")[0] not in _LIBRARY_PACKAGES:
            self.user_modules.add(sys.modules[module])
        return resolved

    def _add_inner_factory(self, saved_factory: bytes, pickled_factory: bytes) -> None:
        """Use the current factory's definitions. An envelope's saved config has no current code."""
        inner = _FactoryContents(pickled_factory)
        self.definitions += inner.definitions
        self.classes += inner.classes
        self.user_modules |= inner.user_modules

    def _record_definition(self, constructor: Callable[..., Any], *arguments: Any) -> Any:
        value = constructor(*arguments)
        if isinstance(value, FunctionType):
            codes = walk_code(value.__code__)
            self.definitions += [_Definition(code, value.__globals__) for code in codes]
        else:
            self.classes.append(value)
        return value


class DefinitionResolver:
    """Provides replacements for cloudpickle's constructors, for loading one stream."""

    def __init__(self, pickled_factory: bytes) -> None:
        self._pickled_factory = pickled_factory
        self._replaced_classes: set[type] = set()
        # The saved name behind each placeholder. Only a reachable placeholder is an error.
        self._placeholders: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()

    @cached_property
    def _factory_contents(self) -> _FactoryContents:
        return _FactoryContents(self._pickled_factory)

    def get_constructor(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function to call in place of `original`, which is `cloudpickle.<name>`."""
        replacements: dict[str, Callable[..., Any]] = {
            "_builtin_type": self._get_builtin_type,
            "_make_function": self._make_function,
            "_function_setstate": self._set_function_state,
            "_make_skeleton_class": self._make_class,
            "_make_skeleton_enum": self._make_enum,
            "_class_setstate": self._set_class_state,
        }
        return partial(replacements[name], original) if name in replacements else original

    def check_resolved(self) -> None:
        """Raise MissingDefinitionError if the loaded value refers to a function with no code.

        Generated methods, such as a dataclass's, differ between versions. They have no
        counterpart, but are garbage by now if their class was replaced.
        """
        if self._placeholders:
            gc.collect()
        for saved_name in self._placeholders.values():
            raise MissingDefinitionError(saved_name)

    def create_class_placeholder(self, saved_name: str) -> type:
        """Return a stand-in for a class that this version's standard library no longer has.

        A saved dataclass refers to private classes of `dataclasses`, some of which 3.15 removed.
        """
        placeholder = type("Placeholder", (), {"__init__": lambda *args: None})
        self._placeholders[placeholder] = saved_name
        return placeholder

    def _get_builtin_type(self, original: Callable[..., Any], name: str) -> Any:
        return _SavedCode if name == "CodeType" else original(name)

    def _find_definition(self, saved: _SavedCode, module_name: str) -> _Definition | None:
        modules = self._factory_contents.user_modules
        if module_name != "__main__":
            modules = set()
            with contextlib.suppress(ImportError, ValueError):
                modules = {importlib.import_module(module_name)}
        signature = _get_signature(saved)
        from_modules = [
            definition for module in modules for definition in _list_module_definitions(module)
        ]
        from_factory = [
            definition
            for definition in self._factory_contents.definitions
            if module_name in ("__main__", definition.globals.get("__name__"))
        ]
        matches = [
            match
            for match in from_factory + from_modules
            if _get_signature(match.code) == signature
        ]
        matches = [
            match for match in matches if match.code.co_qualname == saved.co_qualname
        ] or matches
        if saved.co_name == "<lambda>" or len(matches) > 1:
            matches = [match for match in matches if _has_same_literals(match.code, saved)]
        return matches[0] if len({match.code for match in matches}) == 1 else None

    def _make_function(
        self,
        original: Callable[..., Any],
        saved: _SavedCode,
        saved_globals: dict[str, Any],
        *arguments: Any,
    ) -> Any:
        module_name = saved_globals.get("__name__", "")
        definition = self._find_definition(saved, module_name)
        if definition is None:

            def raise_missing_definition(*args: Any, **kwargs: Any) -> None:
                raise MissingDefinitionError(f"{module_name}.{saved.co_qualname}")

            self._placeholders[raise_missing_definition] = f"{module_name}.{saved.co_qualname}"
            return raise_missing_definition
        if module_name == "__main__":  # The methods of replaced classes share these globals.
            return original(definition.code, definition.globals, *arguments)
        for name, value in definition.globals.items():
            saved_globals.setdefault(name, value)
        return original(definition.code, saved_globals, *arguments)

    def _set_function_state(self, original: Callable[..., Any], function: Any, state: Any) -> None:
        if function in self._placeholders:
            return
        attributes, slots = state
        saved_globals = {
            name: value
            for name, value in slots["__globals__"].items()
            if not (isinstance(value, FunctionType | type) and name in function.__globals__)
        }
        original(function, (attributes, slots | {"__globals__": saved_globals}))

    def _find_class(self, module_name: str, name: str, bases: tuple[Any, ...]) -> type | None:
        candidates = {
            candidate for candidate in self._factory_contents.classes if candidate.__name__ == name
        }
        if module_name == "__main__" and not candidates:  # It may have moved to a module.
            candidates = {vars(module).get(name) for module in self._factory_contents.user_modules}  # type: ignore[misc]
        candidates = {candidate for candidate in candidates if isinstance(candidate, type)}
        candidates -= set(bases)
        if len(candidates) != 1:
            return None  # The saved class is rebuilt, with current code for each method.
        self._replaced_classes |= candidates
        return candidates.pop()

    def _make_class(self, original: Callable[..., Any], *arguments: Any) -> Any:
        _, name, bases, namespace, *_ = arguments
        current_class = self._find_class(namespace.get("__module__", ""), name, bases)
        return original(*arguments) if current_class is None else current_class

    def _make_enum(self, original: Callable[..., Any], *arguments: Any) -> Any:
        bases, name, _, _, module_name, *_ = arguments
        current_class = self._find_class(module_name, name, bases)
        return original(*arguments) if current_class is None else current_class

    def _set_class_state(self, original: Callable[..., Any], cls: type, state: Any) -> None:
        if cls not in self._replaced_classes:
            original(cls, state)
        elif not issubclass(cls, enum.Enum):
            for name, value in state[0].items():
                is_method = hasattr(type(value), "__get__")
                if not (is_method or name.startswith(("__", "_abc_"))):
                    setattr(cls, name, value)
