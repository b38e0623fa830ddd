"""Provides the file system of a task that has no image: a minimal root plus the host's programs."""

import io
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path

from agentenv.images import store
from agentenv.images.cache import compute_fingerprint
from agentenv.images.file_view import SYSTEM_CONFIG_PATHS, SYSTEM_DIRECTORIES
from agentenv.images.store import StoredImage

GUEST_MOUNT_POINT = "/agentenv/system"
_DIRECTORY_MODES = {
    "etc": 0o755, "root": 0o700, "home": 0o755, "run": 0o755, "var": 0o755,
    "tmp": 0o1777, "var/tmp": 0o1777, "var/log": 0o755, "var/cache": 0o755,
}  # fmt: skip
_FILE_CONTENTS = {
    "etc/passwd": "root:x:0:0::/root:/bin/bash\nnobody:x:65534:65534::/:/usr/sbin/nologin\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
}
# CA certificates, the library search path that compilers need, and Debian's Chromium flags.
_EXTRA_CONFIG_PATHS = ("/etc/ssl/certs", "/etc/ld.so.conf", "/etc/ld.so.conf.d", "/etc/chromium.d")
# Installing a program changes the mtime of one of these. That is far cheaper to check than /usr.
_INSTALL_MARKER_PATHS = (
    "/var/lib/dpkg/status", "/var/lib/rpm", "/var/lib/pacman/local", "/lib/apk/db/installed",
    "/usr/bin", "/usr/lib", "/usr/local/bin", "/usr/local/lib", "/nix/store",
)  # fmt: skip
_EXCLUDED_DIRECTORIES = {
    "/usr/share/doc", "/usr/share/man", "/usr/share/locale", "/usr/src", "/usr/lib/modules",
    "/usr/lib/firmware", "/usr/lib/debug",
}  # fmt: skip


def list_system_directories() -> list[str]:
    return [path for path in SYSTEM_DIRECTORIES if os.path.isdir(path) and not os.path.islink(path)]


def get_system_version() -> str:
    """Return a cache key that changes when a program is installed on the host."""
    existing_paths = filter(os.path.exists, _INSTALL_MARKER_PATHS)
    return str(sum(int(os.stat(path).st_mtime) for path in existing_paths))


def list_program_files() -> Iterator[str]:
    """Yield the world-readable paths under the host's system directories."""
    for root in list_system_directories():
        yield root
        for parent, directory_names, file_names in os.walk(root):
            directory_names[:] = [
                name for name in directory_names if f"{parent}/{name}" not in _EXCLUDED_DIRECTORIES
            ]
            paths = (f"{parent}/{name}" for name in (*directory_names, *file_names))
            yield from (path for path in paths if os.lstat(path).st_mode & 0o004)


def set_owner(uid: int, gid: int, entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Set the numeric owner of `entry`, drop the headers that could override it, and return it."""
    entry.uid, entry.gid = uid, gid
    entry.uname = entry.gname = ""
    entry.pax_headers = {}
    return entry


def _filter_world_readable(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Return `entry` owned by root, or None if it is not world-readable."""
    return set_owner(0, 0, entry) if entry.mode & 0o004 else None


def _write_minimal_layer(layer_path: Path) -> None:
    with tarfile.open(layer_path, "w") as tar:
        for name, mode in _DIRECTORY_MODES.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = tarfile.DIRTYPE, mode
            tar.addfile(entry)
        for name, text in _FILE_CONTENTS.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            tar.addfile(entry, io.BytesIO(text.encode()))
        symlinks = filter(os.path.islink, SYSTEM_DIRECTORIES)
        for path in filter(os.path.exists, (*symlinks, *SYSTEM_CONFIG_PATHS, *_EXTRA_CONFIG_PATHS)):
            tar.add(path, filter=_filter_world_readable)


def get_minimal_image() -> StoredImage:
    """Return the image that the host's programs are mounted on, building it if necessary."""
    name = f"built/host-programs:{get_system_version()}-{compute_fingerprint([__file__])[:8]}"
    if (image := store.find_image(name)) is None:
        with store.open_workspace() as workspace:
            _write_minimal_layer(workspace / "layer")
            image = store.add_image(workspace / "layer", {"WorkingDir": "/root"})
            image.add_name(name)
    return image
