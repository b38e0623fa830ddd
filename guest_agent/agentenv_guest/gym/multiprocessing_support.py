"""Make `multiprocessing` and `ProcessPoolExecutor` work for env code on every backend.

A guest differs from an ordinary process in three ways. Its `__main__` is not the trainer's script,
so a child can get that script's objects only through fork. The process backend also forbids the
host's /dev/shm, and the AF_UNIX socket of a fork server, which could also reach a host's service.
"""

import _multiprocessing  # type: ignore[import-not-found]
import _posixshmem  # type: ignore[import-not-found]
import ctypes
import gc
import mmap
import multiprocessing
import multiprocessing.context
import multiprocessing.heap
import multiprocessing.reduction
import multiprocessing.resource_tracker
import multiprocessing.spawn
import os
import pickle
import tempfile
from functools import cache
from types import FunctionType
from typing import Any, Self

_NamedSemLock = _multiprocessing.SemLock


def _get_shared_path(name: str) -> str:
    """Return the file that stands for the POSIX semaphore or shared memory object `name`."""
    return os.path.join(tempfile.gettempdir(), f"shm-{name.lstrip('/')}")


def _open_shared_file(name: str, flags: int, mode: int = 0o600) -> int:
    return os.open(_get_shared_path(name), flags, mode)


def _unlink_shared_file(name: str) -> None:
    os.unlink(_get_shared_path(name))


def _map_named_semaphore(name: str, flags: int) -> mmap.mmap:
    with open(_open_shared_file(name, os.O_RDWR | flags), "r+b") as file:
        file.truncate(mmap.PAGESIZE)
        return mmap.mmap(file.fileno(), mmap.PAGESIZE, trackfd=False)


def _get_address(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class _SemLock(_NamedSemLock):  # type: ignore[misc, valid-type]
    """A semaphore in anonymous shared memory or, if it needs a name, in a temporary file."""

    name: str | None = None

    def __new__(cls, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> Self:
        flags = os.O_CREAT | os.O_EXCL
        memory = mmap.mmap(-1, mmap.PAGESIZE) if unlink else _map_named_semaphore(name, flags)
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.sem_init(ctypes.c_void_p(_get_address(memory)), 1, value):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return cls._wrap_memory(memory, kind, maxvalue, None if unlink else name)

    @classmethod
    def _wrap_memory(cls, memory: mmap.mmap, kind: int, maxvalue: int, name: str | None) -> Self:
        semaphore: Self = super()._rebuild(_get_address(memory), kind, maxvalue, None)
        semaphore._memory, semaphore.name = memory, name
        return semaphore

    @classmethod
    def _rebuild(cls, handle: int, kind: int, maxvalue: int, name: str) -> Self:
        """Open the semaphore `name` in a spawned child."""
        return cls._wrap_memory(_map_named_semaphore(name, 0), kind, maxvalue, name)


class _SpawnedChildSetup:
    """Applies `_replace_forbidden_primitives` in the spawned child that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _replace_forbidden_primitives, ()


@cache
def _replace_forbidden_primitives() -> None:
    """Implement with files and pipes what needs /dev/shm or an AF_UNIX socket."""
    _multiprocessing.SemLock = _SemLock
    _posixshmem.shm_open = _open_shared_file
    _multiprocessing.sem_unlink = _posixshmem.shm_unlink = _unlink_shared_file
    # The tracker would unlink in /dev/shm. These files are removed with the guest's directory.
    multiprocessing.resource_tracker.register = lambda name, rtype: None
    multiprocessing.resource_tracker.unregister = lambda name, rtype: None
    # `Value` and `Array` then use the temporary directory.
    multiprocessing.heap.Arena._dir_candidates = []  # type: ignore[attr-defined]
    # A spawned child differs from a fork server's only in that it starts more slowly.
    spawn_popen = staticmethod(multiprocessing.context.SpawnProcess._Popen)
    multiprocessing.context.ForkServerProcess._Popen = spawn_popen  # type: ignore[method-assign, assignment]
    get_preparation_data = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: (
        get_preparation_data(name) | {"agentenv_setup": _SpawnedChildSetup()}
    )


def _is_defined_in_main(candidate: object) -> bool:
    # Not isinstance, which would read `__class__` of every proxy object on the heap.
    is_definition = issubclass(type(candidate), FunctionType | type)
    return is_definition and getattr(candidate, "__module__", None) == "__main__"


@cache
def _find_main_object(object_id: int, qualified_name: str) -> Any:
    """Return the function or class with id `object_id`, which this process inherited by fork."""
    for _ in range(2):
        for candidate in gc.get_objects():
            is_match = id(candidate) == object_id and _is_defined_in_main(candidate)
            if is_match and candidate.__qualname__ == qualified_name:
                return candidate
        gc.unfreeze()  # The template's objects are not listed while they are frozen.
    raise pickle.UnpicklingError(
        f'__main__.{qualified_name} does not exist in this process. Use the "fork" start method '
        "and define it before the process starts, or move it to an importable module."
    )


def _reduce_main_object(pickler: pickle.Pickler, value: Any) -> Any:
    """Pickle by identity, so that a worker's functions share their globals as in a script."""
    if _is_defined_in_main(value):
        return _find_main_object, (id(value), value.__qualname__)
    return NotImplemented


def configure_multiprocessing() -> None:
    """Patch `multiprocessing` for this guest. Call it once, before any env is constructed."""
    # After `set_start_method`, an env's own call of that function would raise.
    default_context: Any = multiprocessing.context._default_context
    default_context._default_context = multiprocessing.get_context("fork")
    multiprocessing.reduction.ForkingPickler.reducer_override = _reduce_main_object  # type: ignore[method-assign]
    try:
        os.listdir("/dev/shm")
    except PermissionError:  # This is the process backend.
        _replace_forbidden_primitives()
