"""Selects and reads the files of a Harbor task that its guest needs."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping

from agentenv.images.file_view import FileView, is_within
from agentenv.scenario.files import make_file_error
from agentenv.task_envs.harbor_tasks import HarborTask
from agentenv_guest.system.file_tree import TreeEntry

_CHUNK_BYTES = 256 << 10


def locate_files(task: HarborTask, set_directories: Iterable[str]) -> dict[str, str]:
    """Return the real path of each file or tree that a guest reads, by its path in the task.

    Build contexts are left out.

    Raises:
        ScenarioError: A symlink leads out of both the task and `set_directories`.
    """
    names = []
    for step in task.steps:
        names += [f"{step.directory}/instruction.md", f"{step.directory}/workdir"]
        names += step.tests_directories
        names += [step.solution.directory] if step.solution else []
    for environment in (task.environment, *task.separate_verifiers.values()):
        if environment.files:
            names.append(os.path.relpath(environment.files, task.directory))
    allowed_directories = [str(task.directory), *set_directories]
    paths = {}
    for name in map(os.path.normpath, names):
        if os.path.exists(path := os.path.realpath(task.directory / name)):
            if not any(is_within(path, directory) for directory in allowed_directories):
                raise make_file_error(
                    task.directory / name, f"it links to {path}, which is outside the task set."
                )
            paths[name] = path
    return paths


def _read_entry(path: str, name: str) -> Iterator[TreeEntry]:
    mode = os.lstat(path).st_mode
    if stat.S_ISDIR(mode):
        yield name, mode, b""
    elif stat.S_ISLNK(mode):
        yield name, mode, os.readlink(os.fsencode(path))
    elif stat.S_ISREG(mode):
        with open(path, "rb") as file:
            yield name, mode, file.read(_CHUNK_BYTES)
            while chunk := file.read(_CHUNK_BYTES):
                yield name, mode, chunk


def iter_entries(paths: Mapping[str, str], file_view: FileView) -> Iterator[TreeEntry]:
    """Yield the visible entries of the result of `locate_files`. A large file has several."""
    for name, root in paths.items():
        yield from _read_entry(root, name)
        for entry, is_visible in file_view.walk_mount(root):
            if is_visible:
                yield from _read_entry(entry.path, name + entry.path.removeprefix(root))
