"""Classifies a module by where its code may keep state."""

import sys
import sysconfig
from collections.abc import Collection
from enum import Enum, auto
from functools import cache

from agentenv_guest.protocol.library_internals import VIDEO_RECORDER_MODULE

# Packages that keep an env's state in its objects, not in globals, files or native memory.
_LIBRARY_PACKAGES = sys.stdlib_module_names - {
    "_ctypes", "_decimal", "ctypes", "decimal", "locale", "multiprocessing", "signal", "subprocess",
} | {
    "PIL", "agentenv_guest", "ale_py", "cloudpickle", "gymnasium", "matplotlib", "minigrid",
    "mujoco", "networkx", "numpy", "pandas", "pettingzoo", "pygame", "scipy", "tqdm",
    "typing_extensions", "yaml",
}  # fmt: skip
_INSTALLATION_DIRECTORIES = ("/site-packages/", "/dist-packages/", sysconfig.get_path("stdlib"))


class Origin(Enum):
    LIBRARY = auto()  # Its objects hold all of their state.
    USER = auto()  # Python code whose globals, classes and closures can be captured.
    OPAQUE = auto()  # It may keep state that cannot be captured.


@cache
def is_library_module(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package in _LIBRARY_PACKAGES and module_name != VIDEO_RECORDER_MODULE


def is_installed(path: str) -> bool:
    """Return whether the file at `path` belongs to Python or to an installed package."""
    return any(directory in path for directory in _INSTALLATION_DIRECTORIES)


def get_origin(module_name: str | None, env_packages: Collection[str] = ()) -> Origin:
    """Classify a module. The installed `env_packages`, which define the envs, are user code."""
    if module_name is None or is_library_module(module_name):
        return Origin.LIBRARY
    module = sys.modules.get(module_name)
    if module is None or module_name == "__main__":  # cloudpickle sent its code by value.
        return Origin.USER
    path = vars(module).get("__file__") or ""  # A namespace package has none.
    is_python = path.endswith(".py") if path else "__path__" in vars(module)
    is_foreign = is_installed(path) and module_name.partition(".")[0] not in env_packages
    is_user_code = is_python and not is_foreign and module_name != VIDEO_RECORDER_MODULE
    return Origin.USER if is_user_code else Origin.OPAQUE
