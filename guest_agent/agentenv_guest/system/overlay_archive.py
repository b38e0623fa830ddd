"""Archives and extracts the files that a guest or a container has written.

An archive is a sequence of pickled `(entry type, path, payload)` tuples, which ends with None.
Saves contain archives, so the entry type numbers and the field order of `_FileMetadata` must not
change.
"""

import contextlib
import errno
import mmap
import os
import pickle
import shutil
import stat
from collections.abc import Iterable, Iterator
from typing import IO, Any, BinaryIO, NamedTuple

from agentenv_guest.protocol.stored_names import StoredUnpickler
from agentenv_guest.system.changed_files import open_regular_file

_DIRECTORY, _FILE, _FILE_DATA, _SYMLINK, _DELETED, _HARD_LINK, _SPECIAL = range(7)
_CHUNK_BYTES = 1 << 20
_XATTR_PREFIXES = ("user.", "system.posix_acl_", "security.capability")
_OPAQUE_XATTRS = {"user.overlay.opaque", "trusted.overlay.opaque"}


class CheckpointError(Exception):
    """A checkpoint is not possible. The message names the state that it would lose."""


class _FileMetadata(NamedTuple):
    mode: int
    owner: tuple[int, int]
    times: tuple[int, int]
    size: int
    xattrs: dict[str, bytes] | None = None


class Change(NamedTuple):
    """A written or deleted path. `name` and `directory_fd` reach it without following a symlink."""

    path: str
    name: str
    directory_fd: int
    file_stat: os.stat_result | None  # None for a deletion.


def is_opaque_directory(directory_fd: int) -> bool:
    with contextlib.suppress(OSError):
        xattr_names = _OPAQUE_XATTRS.intersection(os.listxattr(directory_fd))
        return any(os.getxattr(directory_fd, name) == b"y" for name in xattr_names)
    return False


def walk_tree(directory_fd: int, directory: str) -> Iterator[tuple[str, str, int, os.stat_result]]:
    """Yield each entry's path, name, directory descriptor and stat result, in inode order.

    Symlinks are not followed. A directory precedes its contents, and is yielded as "." with its own
    descriptor.
    """
    yield directory, ".", directory_fd, os.fstat(directory_fd)
    for entry in sorted(os.scandir(directory_fd), key=os.DirEntry.inode):
        path = f"{directory}/{entry.name}"
        if not entry.is_dir(follow_symlinks=False):
            yield path, entry.name, directory_fd, entry.stat(follow_symlinks=False)
            continue
        subdirectory_fd = os.open(entry.name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=directory_fd)
        try:
            yield from walk_tree(subdirectory_fd, path)
        finally:
            os.close(subdirectory_fd)


def open_file(name: str, directory_fd: int) -> BinaryIO:
    if (file := open_regular_file(name, directory_fd)) is None:
        raise CheckpointError("an unreadable file")
    return file


def read_data_chunks(file: BinaryIO, size: int) -> Iterator[tuple[int, bytes]]:
    """Yield `(offset, data)` pairs. Skip holes, because a sparse file can have any size."""
    offset, fd = 0, file.fileno()
    try:
        while (offset := os.lseek(fd, offset, os.SEEK_DATA)) < size:
            end = min(os.lseek(fd, offset, os.SEEK_HOLE), offset + _CHUNK_BYTES)
            yield offset, os.pread(fd, end - offset, offset)
            offset = end
    except OSError as error:
        if error.errno != errno.ENXIO:  # ENXIO means that no data follows the offset.
            raise


def _iter_layer_changes(layer_fd: int, mount_point: str) -> Iterator[Change]:
    for path, name, directory_fd, file_stat in walk_tree(layer_fd, mount_point.rstrip("/") + "/."):
        is_whiteout = stat.S_ISCHR(file_stat.st_mode)
        if is_whiteout or (name == "." and is_opaque_directory(directory_fd)):
            yield Change(path, name, directory_fd, None)
        if not is_whiteout:
            yield Change(path, name, directory_fd, file_stat)


def _read_xattrs(path: str) -> dict[str, bytes]:
    """Return the attributes that a container can set: not a security module's labels."""
    try:
        names = os.listxattr(path, follow_symlinks=False)
    except OSError as error:
        if error.errno != errno.ENOTSUP:  # A squashfs layer in which no file has an attribute.
            raise
        return {}
    return {
        name: os.getxattr(path, name, follow_symlinks=False)
        for name in names
        if name.startswith(_XATTR_PREFIXES)
    }


def _iter_entries(changes: Iterable[Change], with_xattrs: bool) -> Iterator[tuple[int, str, Any]]:
    paths_by_inode: dict[tuple[int, int], str] = {}
    for path, name, directory_fd, file_stat in changes:
        if file_stat is None:
            yield _DELETED, path, None
            continue
        metadata = _FileMetadata(
            file_stat.st_mode,
            (file_stat.st_uid, file_stat.st_gid),
            (file_stat.st_atime_ns, file_stat.st_mtime_ns),
            file_stat.st_size,
            _read_xattrs(path) if with_xattrs else None,
        )
        inode = file_stat.st_dev, file_stat.st_ino
        if stat.S_ISDIR(file_stat.st_mode):
            yield _DIRECTORY, path, metadata
        elif file_stat.st_nlink > 1 and paths_by_inode.setdefault(inode, path) != path:
            yield _HARD_LINK, path, paths_by_inode[inode]
        elif stat.S_ISLNK(file_stat.st_mode):
            yield _SYMLINK, path, (os.readlink(name, dir_fd=directory_fd), metadata)
        elif stat.S_ISREG(file_stat.st_mode):
            with open_file(name, directory_fd) as file:
                yield _FILE, path, metadata
                for chunk in read_data_chunks(file, file_stat.st_size):
                    yield _FILE_DATA, path, chunk
        else:
            yield _SPECIAL, path, metadata


def write_changes(archive: IO[bytes], changes: Iterable[Change]) -> None:
    """Write an archive of `changes` to this process's root, with their extended attributes."""
    for entry in _iter_entries(changes, with_xattrs=True):
        pickle.dump(entry, archive)
    pickle.dump(None, archive)


def write_archive(archive: IO[bytes], layers: dict[str, int], max_bytes: int) -> None:
    """Write an archive of `layers`, which maps each mount point to its upper layer's descriptor.

    Raise CheckpointError if a file is unreadable, or the archive exceeds `max_bytes`.
    """
    try:
        for mount_point, layer_fd in layers.items():
            for entry in _iter_entries(_iter_layer_changes(layer_fd, mount_point), False):
                pickle.dump(entry, archive)
                if archive.tell() > max_bytes:
                    raise CheckpointError(f"more than {max_bytes >> 20} MiB of written files")
    except RecursionError:
        raise CheckpointError("directories that are nested too deeply") from None
    pickle.dump(None, archive)


def _remove_path(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _extract_entry(entry_type: int, path: str, payload: Any) -> _FileMetadata | None:
    """Apply one archive entry. Return the metadata to set once all entries are applied, if any."""
    if entry_type == _FILE_DATA:
        offset, data = payload
        with open(path, "r+b") as file:
            file.seek(offset)
            file.write(data)
        return None
    if entry_type != _DIRECTORY or os.path.islink(path) or not os.path.isdir(path):
        _remove_path(path)
    if entry_type == _DIRECTORY:
        os.makedirs(path, exist_ok=True)
    elif entry_type == _FILE:
        with open(path, "wb") as file:
            file.truncate(payload.size)
    elif entry_type == _SPECIAL:
        os.mknod(path, payload.mode)
    elif entry_type == _HARD_LINK:
        os.link(payload, path, follow_symlinks=False)
    elif entry_type == _SYMLINK:
        target, payload = payload
        os.symlink(target, path)
    return payload if isinstance(payload, _FileMetadata) else None


def _extract_entries(archive: IO[bytes] | mmap.mmap) -> dict[str, _FileMetadata]:
    """Apply each entry, and return the metadata that remains to be set, children first."""
    metadata_by_path = {}
    while entry := StoredUnpickler(archive).load():
        entry_type, stored_path, payload = entry
        path = os.path.normpath(stored_path)
        if metadata := _extract_entry(entry_type, path, payload):
            metadata_by_path[path] = metadata
    return dict(reversed(metadata_by_path.items()))


def _set_mode_and_times(path: str, metadata: _FileMetadata) -> None:
    os.utime(path, ns=metadata.times, follow_symlinks=False)
    if not stat.S_ISLNK(metadata.mode):
        os.chmod(path, stat.S_IMODE(metadata.mode))


def extract_archive(archive_fd: int) -> None:
    """Apply a result of `write_archive`. Relative paths are under the working directory."""
    with mmap.mmap(archive_fd, 0, access=mmap.ACCESS_READ) as archive:
        metadata_by_path = _extract_entries(archive)
    for path, metadata in metadata_by_path.items():
        with contextlib.suppress(OSError):  # The directory may be a read-only mount point.
            _set_mode_and_times(path, metadata)


def extract_changes(archive: IO[bytes]) -> list[str]:
    """Apply a result of `write_changes` to this process's root, and return the written paths."""
    metadata_by_path = _extract_entries(archive)
    for path, metadata in metadata_by_path.items():
        os.lchown(path, *metadata.owner)  # This comes first, because it removes file capabilities.
        if metadata.xattrs is not None:
            for name in _read_xattrs(path).keys() - metadata.xattrs.keys():
                os.removexattr(path, name, follow_symlinks=False)
            for name, value in metadata.xattrs.items():
                os.setxattr(path, name, value, follow_symlinks=False)
        _set_mode_and_times(path, metadata)
    return list(metadata_by_path)
