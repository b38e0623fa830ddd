"""Builds the two read-only disks of a microVM's root file system.

The runtime image holds the user's Python installation, which seldom changes. The code image holds
the env's source code.
"""

import contextlib
import logging
import os
import re
import sys
import sysconfig
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path

import agentenv_guest
from agentenv.errors import BackendError
from agentenv.images import tools
from agentenv.images.cache import BuildCache, compute_fingerprint
from agentenv.images.file_view import (
    SYSTEM_DIRECTORIES,
    FileView,
    collect_symlinks,
    remove_nested_paths,
)

logger = logging.getLogger("agentenv")
MAX_CODE_BYTES = 4 << 30
_EXCLUDED_STDLIB_PATTERN = re.compile(r"test|idlelib|ensurepip|site-packages|config-.*")
# These are opened by path at run time, so ldd does not report them.
_RUNTIME_DATA_PATHS = ("/etc/ld.so.cache", "/etc/localtime", "/usr/lib/locale/C.utf8")
_LDD_BATCH_SIZE = 200


def _walk_tree(root: str) -> Iterator[str]:
    """Yield `root` and every path under it, except for unused parts of the standard library."""
    yield root
    stdlib = os.path.realpath(sysconfig.get_path("stdlib"))
    for parent, directory_names, file_names in os.walk(root):
        if parent == stdlib:
            directory_names[:] = [
                name for name in directory_names if not _EXCLUDED_STDLIB_PATTERN.fullmatch(name)
            ]
        yield from (os.path.join(parent, name) for name in (*directory_names, *file_names))


def _resolve_with_symlinks(paths: Iterable[str]) -> set[str]:
    """Return the real path of each existing path, and the symlinks that lead to it."""
    existing_paths = [path for path in paths if os.path.exists(path)]
    return {*map(os.path.realpath, existing_paths), *collect_symlinks(existing_paths)}


def _find_shared_libraries(paths: Iterable[str]) -> set[str]:
    """Return the libraries that the interpreter and the shared objects in `paths` link to."""
    binaries = [os.path.realpath(sys.executable)]
    binaries += [path for path in paths if re.search(r"\.so[.\d]*$", path)]
    libraries: set[str] = set()
    for start in range(0, len(binaries), _LDD_BATCH_SIZE):
        output = tools.run_tool("ldd", *binaries[start : start + _LDD_BATCH_SIZE], check=False)
        libraries.update(re.findall(r"(/.*) \(0x", os.fsdecode(output).replace(" => ", "\n")))
    return _resolve_with_symlinks(libraries)


@contextlib.contextmanager
def open_squashfs_writer(image_path: Path, *options: str) -> Iterator[tarfile.TarFile]:
    """Yield a tar stream whose entries mksquashfs writes to `image_path`."""
    # The input is a tar stream, because mksquashfs 4.5.1 (Debian 12) hangs on a list of files.
    # The image is uncompressed, so that guests read pages directly from the host's page cache.
    options += ("-noI", "-noD", "-noF", "-no-duplicates", "-root-mode", "755")
    arguments = ("-", str(image_path), "-tar", *options, "-quiet", "-no-progress")
    with (
        tools.open_tool_stdin("mksquashfs", *arguments) as stream,
        tarfile.open(fileobj=stream, mode="w|", format=tarfile.GNU_FORMAT, bufsize=1 << 16) as tar,
    ):
        yield tar


def build_from_existing_paths(paths: set[str], build: Callable[[set[str]], Path]) -> Path:
    """Return `build(paths)`, and repeat the call without any paths that vanish during it.

    If `build` skipped them instead, it would cache an image under a key that includes them.
    """
    while True:
        try:
            return build(paths)
        except (FileNotFoundError, NotADirectoryError) as error:
            if error.filename not in paths:
                raise
            paths = set(filter(os.path.lexists, paths - {error.filename}))


def _write_image(paths: set[str], image_path: Path) -> None:
    with open_squashfs_writer(image_path, "-all-root") as tar:
        for path in sorted(paths | _find_shared_libraries(paths)):
            tar.add(path, recursive=False)


@cache  # Like the imports that it describes, the result is fixed for the life of the process.
def _list_runtime_paths(library_directories: tuple[str, ...]) -> tuple[set[str], str]:
    """Return the paths in the runtime image, and their fingerprint."""
    roots = (*library_directories, sys.executable, f"{sys.prefix}/pyvenv.cfg", *_RUNTIME_DATA_PATHS)
    paths = _resolve_with_symlinks(roots) | set(collect_symlinks(SYSTEM_DIRECTORIES))
    for directory in [path for path in paths if os.path.isdir(path) and not os.path.islink(path)]:
        paths.update(_walk_tree(directory))
    return paths, compute_fingerprint(paths)


def get_runtime_image(file_view: FileView, build_cache: BuildCache) -> Path:
    paths, key = _list_runtime_paths(tuple(filter(file_view.is_library, file_view.python_path)))

    def build_image(image_path: Path) -> None:
        logger.info("building a guest image of %s; later runs reuse it", sys.prefix)
        _write_image(paths, image_path)

    return build_cache.get_or_build("runtime", key, build_image)


def get_code_image(file_view: FileView, build_cache: BuildCache) -> Path:
    directories = [*file_view.sources, *file_view.shared_directories]
    paths = {*directories, *_walk_tree(os.path.realpath(agentenv_guest.__path__[0]))} - {"/"}
    runtime_symlinks = collect_symlinks([*SYSTEM_DIRECTORIES, sys.executable])
    paths |= file_view.symlinks.keys() - runtime_symlinks.keys()
    total_bytes = 0
    for directory in directories:
        for entry, is_visible in file_view.walk_source(directory):
            if is_visible and (entry.is_symlink() or os.access(entry.path, os.R_OK)):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    total_bytes += entry.stat(follow_symlinks=False).st_size
                    paths.add(entry.path)
                if total_bytes > MAX_CODE_BYTES:
                    raise BackendError(
                        f"the source directories ({', '.join(remove_nested_paths(directories))}) "
                        f"exceed the {MAX_CODE_BYTES >> 30} GiB limit of a guest image. Run from a "
                        'smaller directory, or use backend="sandbox", which copies nothing.'
                    )

    def get_image(existing_paths: set[str]) -> Path:
        key = compute_fingerprint(existing_paths)
        return build_cache.get_or_build("code", key, partial(_write_image, existing_paths))

    return build_from_existing_paths(paths, get_image)
