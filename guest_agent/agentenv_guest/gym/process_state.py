"""Tracks the state that user code can keep in its process: files, threads and the environment."""

import os
import sys
import threading
import traceback
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from agentenv_guest.gym.code_origin import is_library_module
from agentenv_guest.gym.code_state import IncompleteStateError
from agentenv_guest.runtime.fork_checkpoint import get_private_directory

_PRIVATE_ENV_VARS = ("HOME", "TMPDIR")  # They differ in each clone on the process backend.


class _DiskUsage(NamedTuple):
    file_count: int
    block_count: int = 0


def _get_disk_usage() -> _DiskUsage:
    """Return numbers that grow when the guest creates a file, or first modifies one."""
    if private_directory := get_private_directory():
        return _DiskUsage(sum(len(names) for _, _, names in os.walk(private_directory)))
    usage = os.statvfs("/")  # All of the guest's writable layers share this file system.
    return _DiskUsage(usage.f_files - usage.f_ffree, usage.f_blocks - usage.f_bfree)


def _has_written_files(baseline: _DiskUsage) -> bool:
    if (usage := _get_disk_usage()) == baseline:
        return False
    # A semaphore, such as tqdm's lock, is an unlinked file of one block, and adds its directories.
    semaphore_count = Path("/proc/self/maps").read_bytes().count(b"/shm/sem.")
    return not semaphore_count or usage.block_count - baseline.block_count != semaphore_count


def _get_env_vars() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _PRIVATE_ENV_VARS}


class ProcessState:
    def __init__(self) -> None:
        self._attribute_counts = {
            module: len(vars(module))
            for module in list(sys.modules.values())
            if isinstance(module, ModuleType)
        }
        self._disk_usage: _DiskUsage | None = None
        self._env_vars: dict[str, str] = {}

    def record_baseline(self) -> None:
        """Record the state of a guest that has not yet constructed an env. Idempotent."""
        if self._disk_usage is None:
            self._disk_usage, self._env_vars = _get_disk_usage(), _get_env_vars()

    def get_changed_env_vars(self) -> dict[str, str]:
        return dict(_get_env_vars().items() - self._env_vars.items()) if self._disk_usage else {}

    def check_unchanged(self, used_names: Collection[str]) -> None:
        """Raise IncompleteStateError if user code, which has `used_names`, may have state here."""
        if self._disk_usage is not None and _has_written_files(self._disk_usage):
            raise IncompleteStateError("it has written files")
        for thread_id, top_frame in sys._current_frames().items():
            if thread_id != threading.get_ident():
                for frame, _ in traceback.walk_stack(top_frame):
                    if not is_library_module(frame.f_globals.get("__name__", "")):
                        raise IncompleteStateError(f"a thread runs {frame.f_code.co_qualname}")
        for module, attribute_count in self._attribute_counts.items():
            if len(attributes := vars(module)) > attribute_count:
                for name, value in islice(attributes.items(), attribute_count, None):
                    if name in used_names and not (callable(value) or type(value) is ModuleType):
                        raise IncompleteStateError(f"it has set {module.__name__}.{name}")
