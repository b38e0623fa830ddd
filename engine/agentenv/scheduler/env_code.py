"""Finds the user's own code that an env's factory refers to, without running any of it."""

import ast
import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
from gymnasium.envs.registration import EnvSpec

from agentenv_guest.gym.code_origin import Origin, get_origin, is_installed
from agentenv_guest.runtime.definitions import walk_code

logger = logging.getLogger("agentenv")
_ENVIRONMENT_NAMES = {"environ", "getenv"}


class OwnModule(NamedTuple):
    module: ModuleType
    tree: ast.Module


def _parse_file(path: str) -> ast.Module:
    # The guest reports a file that cannot be imported.
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        return ast.parse(decode_source(Path(path).read_bytes()))
    return ast.Module([], [])


def _iter_imported_names(module: ModuleType, tree: ast.Module) -> Iterator[str]:
    """Yield each name that an import statement in `tree` may load as a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = (module.__package__ or "").rsplit(".", max(node.level - 1, 0))[0]
            name = ".".join(filter(None, [node.level and package, node.module]))  # type: ignore[list-item]
            yield from (f"{name}.{alias.name}" for alias in node.names)


class _RecordingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, module_names: set[str], codes: set[CodeType]) -> None:
        super().__init__(file)
        self._module_names, self._codes = module_names, codes

    def reducer_override(self, value: Any) -> Any:
        reduction = super().reducer_override(value)
        if isinstance(value, ModuleType):
            self._module_names.add(value.__name__)
        elif isinstance(value, EnvSpec) and isinstance(value.entry_point, str):
            self._module_names.add(value.entry_point.partition(":")[0])
        elif isinstance(value, type | FunctionType) and reduction is NotImplemented:
            self._module_names.add(value.__module__)
        elif isinstance(value, FunctionType):
            self._codes.update(walk_code(value.__code__))
        return reduction


class EnvCode:
    """The modules and functions that the factories of one env group refer to."""

    def __init__(self) -> None:
        self._module_names: set[str] = set()
        self._codes: set[CodeType] = set()  # Those of the functions that are pickled by value.
        self._modules: dict[str, OwnModule] = {}

    def pickle_factory(self, source: Any, config: Mapping[str, Any]) -> bytes:
        """Return the pickled factory, and record the code that it refers to."""
        if isinstance(source, str):
            self._module_names.add(source.rpartition(":")[0])
        file = io.BytesIO()
        _RecordingPickler(file, self._module_names, self._codes).dump((source, config))
        return file.getvalue()

    def _add_module(self, name: str) -> None:
        if "." in name:
            self._add_module(name.rpartition(".")[0])
        module = sys.modules.get(name)
        is_engine = name.partition(".")[0] in ("agentenv", "__main__")
        if not module or is_engine or name in self._modules or get_origin(name) is not Origin.USER:
            return
        self._modules[name] = OwnModule(module, _parse_file(vars(module).get("__file__") or ""))
        for imported_name in _iter_imported_names(*self._modules[name]):
            self._add_module(imported_name)

    def list_modules(self) -> list[OwnModule]:
        """Return the user's modules that the env uses, in the order of the trainer's imports."""
        for name in self._module_names:
            self._add_module(name)
        return [self._modules[name] for name in list(sys.modules) if name in self._modules]

    def warn_of_withheld_env_vars(self, guest_env_vars: Mapping[str, str]) -> None:
        """Name the trainer's environment variables that the code reads, and that guests lack."""
        trees = [tree for _, tree in self.list_modules()]
        for name in self._module_names - sys.modules.keys() - {""}:
            spec = PathFinder.find_spec(name, [*sys.path, os.getcwd()])
            if spec and spec.origin and not is_installed(spec.origin):
                trees.append(_parse_file(spec.origin))
        texts: set[Any] = set()
        for nodes in map(list, map(ast.walk, trees)):
            names = {getattr(node, "attr", None) or getattr(node, "id", None) for node in nodes}
            if names & _ENVIRONMENT_NAMES:
                texts.update(node.value for node in nodes if isinstance(node, ast.Constant))
        for code in self._codes:
            if _ENVIRONMENT_NAMES.intersection(code.co_names):
                texts.update(code.co_consts)
        if withheld_names := sorted(texts & (os.environ.keys() - guest_env_vars.keys())):
            logger.warning(
                "the env's code reads the environment variables %s, which guests do not inherit. "
                "To pass them, add them to env_vars.",
                ", ".join(withheld_names),
            )
