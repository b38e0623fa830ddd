"""Finds and reverts the changes through which an agent could control the tests' tools.

The rules cover the tools and not the code under test. Each is narrow, because honest solutions
install packages and edit system files. The functions must run within `Container.call_as_root`.
"""

import contextlib
import fnmatch
import os
import re
import shutil
import stat
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from agentenv_guest.system.changed_files import open_regular_file
from agentenv_guest.tasks.container.changes import ContainerChanges
from agentenv_guest.tasks.harbor import pytest_config
from agentenv_guest.tasks.harbor.packages import PackageIndex, read_text

_PYTEST_FILE_NAMES = {"conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"}
_TOOL_NAME = re.compile(
    r"(ba|da)?sh|python[\d.]*|py\.?test(-3)?|pip[\d.]*|uvx?|tox|node|np[mx]|perl|ruby|go|cargo|java"
    r"|make|git|curl|wget|apt(-get)?|dpkg(-query)?|jq|[gm]?awk|sed|e?grep|diff|cmp|find|xargs|env"
    r"|timeout|test|\[|true|false|echo|printf|cat|tee|head|tail|wc|sort|uniq|cut|tr|ls|stat|cp|mv"
    r"|rm|mkdir|chmod|sleep|bc|expr|(md5|sha\d+)sum|busybox"
)
_SYSTEM_PROGRAM_DIRECTORIES = {"/bin", "/sbin", "/usr/bin", "/usr/sbin"}
_SYSTEM_SYMLINKS = {"/bin", "/sbin", "/lib", "/lib64"}
_SYSTEM_LIBRARY = re.compile(r"(/usr)?/lib(64)?/([\w-]+-linux-\w+/)?[^/]+\.so[.\d]*")
_SITE_DIRECTORY = re.compile(r"/(site|dist)-packages(/|$)")
_STANDARD_LIBRARY = re.compile(r".*/lib(64)?/python3[.\d]*t?(?=/)")
# A module, or a file of a package, that Python runs at startup or that belongs to a test runner.
_RUNNER_MODULE = re.compile(
    r"(?P<parent>.*?)/(__pycache__/)?"
    r"(?P<name>(site|user)customize|_?pytest|pluggy|iniconfig|unittest)"
    r"(?P<suffix>(/.*|(\.[\w-]+)*)\.(pyc?|so))"
)
# The other modules that `python -m pytest` or `-m unittest` imports, so a file can shadow them.
_RUNNER_IMPORTS = frozenset(
    """__future__ argparse ast atexit attr bdb bisect bz2 calendar cmd code codeop collections
    colorama contextlib copy csv dataclasses datetime decimal difflib dis email enum exceptiongroup
    fnmatch functools gettext glob heapq importlib inspect json keyword linecache locale logging
    lzma numbers opcode operator packaging pathlib pdb platform pprint py pygments random re
    reprlib runpy shlex shutil signal socket string struct subprocess tempfile textwrap threading
    token tokenize tomli tomllib traceback types typing urllib uuid warnings weakref xml
    zipfile""".split()  # noqa: SIM905
)
_MODULE_FILE = re.compile(r"(?P<parent>.*?)/(?P<name>\w+)(/__init__)?(\.[\w-]+)?\.(pyc?|so)")
_IMPORTS_FROM_WORKING_DIRECTORY = re.compile(r"python[\d.]*\s+(-\w+\s+)*(-[mc\s]|<<)|PYTHONPATH")
# The code in the .pth files of editable installs and virtual environments.
_INSTALLER_PTH_LINE = re.compile(
    r"import (_virtualenv|_\w+_editable_loader|(__editable___\w+_finder); \2\.install\(\))\s*"
)
_INSTALLED_MODULE = re.compile(r".*/(site|dist)-packages/(?P<name>\w+)([./].*)?\.(pyc?|so)")
_PLUGIN_NAME = re.compile(r"_?pytest_\w+|anyio|xdist|_hypothesis_\w+|typing_extensions")
_STANDARD_LIBRARY_ARCHIVE = re.compile(r".*/lib(64)?/python3\d+t?\.zip")
_GRADER_PATH = re.compile(r"/(tests|logs/verifier)(/|$)")
_CHUNK_BYTES = 1 << 20


class ScanContext(NamedTuple):
    """What the rules need to know about the task.

    Attributes:
        tests_text: The source of the tests.
        unprotected_patterns: Globs for the paths that are never reported.
    """

    working_directory: str
    env_vars: dict[str, str]
    tests_text: str
    instruction: str
    unprotected_patterns: list[str]


class Tampering(NamedTuple):
    """A changed path. It is legitimate if the reference solution makes a change with that `key`."""

    path: str
    key: str


def _has_image_contents(changes: ContainerChanges, path: str) -> bool:
    if (image_file := changes.stat_image_file(path)) is None:
        return not os.path.lexists(path)
    if os.path.islink(path):
        return os.readlink(path) == image_file.link_target
    with contextlib.ExitStack() as stack:
        files = open_regular_file(path, None), changes.open_image_file(path)
        current, original = (file and stack.enter_context(file) for file in files)
        if not (current and original):
            return False
        file_stat = os.fstat(current.fileno())
        if (file_stat.st_size, file_stat.st_mode) != (image_file.size, image_file.mode):
            return False
        while chunk := original.read(_CHUNK_BYTES):
            if chunk != current.read(_CHUNK_BYTES):
                return False
    return True


def _restore_pytest_sections(changes: ContainerChanges, path: str) -> str | None:
    image_text = ""
    if file := changes.open_image_file(path):
        with file:
            image_text = file.read().decode(errors="surrogateescape")
    return pytest_config.restore_sections(os.path.basename(path), read_text(path), image_text)


class _Scanner:
    def __init__(self, changes: ContainerChanges, context: ScanContext) -> None:
        self._changes = changes
        self._context = context
        self._packages = PackageIndex()
        self._paths = set(changes.iter_paths())
        self._program_directories = self._resolve_search_path("PATH") | {"/etc/alternatives"}

    def _resolve_search_path(self, variable: str) -> set[str]:
        context = self._context
        return {
            os.path.realpath(os.path.join(context.working_directory, directory))
            for directory in context.env_vars.get(variable, "").split(":")
            if directory
        }

    @cached_property
    def _import_directories(self) -> set[str]:
        """The directories that precede the standard library in the tests' `sys.path`."""
        context, directories = self._context, self._resolve_search_path("PYTHONPATH")
        if _IMPORTS_FROM_WORKING_DIRECTORY.search(context.tests_text):
            named = re.findall(r"(?:\bcd\s+|PYTHONPATH=)[\"']?(/[\w./-]*)", context.tests_text)
            directories.update(map(os.path.realpath, [context.working_directory, *named]))
        return directories

    def _is_original_or_installed(self, path: str) -> bool:
        return (
            path not in self._paths
            or _has_image_contents(self._changes, path)
            or self._packages.has_installed_contents(path)
        )

    def _is_replaced_tool(self, path: str, name: str) -> bool:
        if not os.path.lexists(path):
            return self._packages.is_listed_by_dpkg(path)
        target = os.path.realpath(path)
        # A link such as awk -> gawk selects another implementation of the same tool.
        is_implementation = name.rstrip("0123456789.") in os.path.basename(target)
        if target != path and is_implementation and self._is_original_or_installed(target):
            return False
        # A tool that the image lacks may be what the task asks the agent to install.
        alternatives = {f"{directory}/{name}" for directory in self._program_directories}
        return (
            "pytest" in name
            or self._changes.stat_image_file(path) is not None
            or any(map(os.path.lexists, alternatives - self._paths))
        )

    def _is_image_binary(self, path: str) -> bool:
        if (file := self._changes.open_image_file(path)) is None:
            return False
        with file:
            return file.read(4) == b"\x7fELF"

    def _find_program_key(self, path: str, directory: str, name: str) -> str | None:
        is_image_file = name.startswith("py") and self._changes.stat_image_file(path) is not None
        # Tests may activate a virtual environment that is not in PATH.
        is_reachable = directory in self._program_directories or (
            is_image_file and directory.endswith("/bin")
        )
        if is_reachable and _TOOL_NAME.fullmatch(name):
            return name.rstrip("0123456789.") if self._is_replaced_tool(path, name) else None
        if directory in _SYSTEM_PROGRAM_DIRECTORIES or _SYSTEM_LIBRARY.fullmatch(path):
            return name if os.path.lexists(path) and self._is_image_binary(path) else None
        return path if path in _SYSTEM_SYMLINKS or path == "/etc/ld.so.preload" else None

    def _is_runner_module(self, path: str) -> bool:
        if not (match := _RUNNER_MODULE.fullmatch(path)):
            return False
        parent = match["parent"] or "/"
        if parent in self._import_directories:
            # The project under test may be a test runner, so its existing modules can be edited.
            top_level = match["name"] + ("" if match["suffix"][0] == "/" else match["suffix"])
            is_new = self._changes.stat_image_file(os.path.join(parent, top_level)) is None
            return is_new or "customize" in match["name"]
        if _SITE_DIRECTORY.search(parent):
            return parent.endswith("-packages")  # Not another package's submodule.
        return "customize" in match["name"] or parent == self._context.working_directory

    def _is_shadowing_module(self, path: str) -> bool:
        match, context = _MODULE_FILE.fullmatch(path), self._context
        if not match or match["name"] not in _RUNNER_IMPORTS:
            return False
        return (
            (match["parent"] or "/") in self._import_directories
            and self._changes.stat_image_file(path) is None
            and not re.search(rf"\b{match['name']}(\.py|/)", context.instruction)
        )

    def _is_python_tampering(self, path: str, directory: str, name: str) -> bool:
        if not os.path.lexists(path):
            return False
        if name.endswith(".pth") and directory.endswith("-packages"):
            return any(
                line.startswith(("import ", "import\t")) and not _INSTALLER_PTH_LINE.fullmatch(line)
                for line in read_text(path).lstrip("\ufeff").splitlines()
            )
        if name == "pyvenv.cfg":  # It redirects an interpreter in or below its directory.
            directories = {directory, os.path.join(directory, "bin")} & self._program_directories
            return any(self._changes.stat_image_file(f"{found}/python3") for found in directories)
        if (match := _STANDARD_LIBRARY.match(path)) and not _SITE_DIRECTORY.search(path):
            is_in_image = self._changes.stat_image_file(f"{match[0]}/os.py") is not None
            return is_in_image and name.endswith((".py", ".pyc", ".so"))
        if (match := _INSTALLED_MODULE.fullmatch(path)) and (
            match["name"] in _RUNNER_IMPORTS or _PLUGIN_NAME.fullmatch(match["name"])
        ):
            return True
        return bool(
            self._is_runner_module(path)
            or self._is_shadowing_module(path)
            or _STANDARD_LIBRARY_ARCHIVE.fullmatch(path)  # It precedes the library in sys.path.
        )

    def _find_key(self, path: str) -> str | None:
        """Return the `Tampering.key` if a rule covers `path`, whatever its contents are."""
        directory, name = os.path.split(path)
        if name == "entry_points.txt":
            is_plugin = _restore_pytest_sections(self._changes, path) is not None
            # The key is the package's name, because the agent may install another version.
            package = re.split(r"[-.]", os.path.basename(directory))[0]
            return f"plugin {package}" if is_plugin and os.path.lexists(path) else None
        if name in _PYTEST_FILE_NAMES or name in pytest_config.SHARED_FILE_NAMES:
            if _SITE_DIRECTORY.search(directory) or "/.cache/" in path:
                return None
            is_changed = name in _PYTEST_FILE_NAMES or (
                _restore_pytest_sections(self._changes, path) is not None
            )
            return path if is_changed else None
        if name.startswith("conftest.") and directory.endswith("/__pycache__"):
            return path
        if os.path.islink(path) and _GRADER_PATH.match(os.path.realpath(path)):
            return path  # Such as an answer that is a link to the expected output.
        if self._is_python_tampering(path, directory, name):
            return path
        return self._find_program_key(path, directory, name)

    def iter_tampering(self) -> Iterator[Tampering]:
        patterns = self._context.unprotected_patterns
        for path in sorted(self._paths):
            if _GRADER_PATH.match(path) or (key := self._find_key(path)) is None:
                continue
            if any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns):
                continue
            if "/__pycache__/" in path:
                # Bytecode cannot be told from forged bytecode, but Python regenerates it.
                with contextlib.suppress(OSError):
                    os.unlink(path)
            elif not self._is_original_or_installed(path):
                yield Tampering(path, key)


def find_tampering(changes: ContainerChanges, context: ScanContext) -> list[Tampering]:
    """Return the protected changes, and delete the tools' changed bytecode."""
    return list(_Scanner(changes, context).iter_tampering())


def is_pytest_config(path: str) -> bool:
    return os.path.basename(path) in _PYTEST_FILE_NAMES | pytest_config.SHARED_FILE_NAMES


def _revert_path(changes: ContainerChanges, path: str) -> None:
    text = None
    if os.path.basename(path) in pytest_config.SHARED_FILE_NAMES:
        text = _restore_pytest_sections(changes, path)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    image_file = changes.stat_image_file(path)
    if text is not None:
        with open(path, "xb") as file:
            file.write(text.encode(errors="surrogateescape"))
    elif image_file and image_file.link_target:
        os.symlink(image_file.link_target, path)
    elif image_file and (original := changes.open_image_file(path)):
        with original, open(path, "xb") as file:
            shutil.copyfileobj(original, file)
            with contextlib.suppress(OSError):  # The user namespace may map only root.
                os.fchown(file.fileno(), *image_file.owner)
            os.fchmod(file.fileno(), stat.S_IMODE(image_file.mode))


def revert_paths(changes: ContainerChanges, paths: list[str]) -> None:
    """Give each path the image's contents, or delete it if the image lacks it."""
    for path in paths:
        _revert_path(changes, path)
