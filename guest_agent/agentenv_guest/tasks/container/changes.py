"""Compares a container's files with its image.

This is the only module through which grading depends on how the two are stored.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from agentenv_guest.system.changed_files import open_regular_file
from agentenv_guest.system.overlay_archive import Change


class ImageFile(NamedTuple):
    """The metadata of a path in the image."""

    mode: int
    owner: tuple[int, int]
    size: int
    link_target: str | None


def _list_entries(root_fd: int, path: str) -> dict[str, os.DirEntry[str]]:
    """Return the entries of the directory `path` by name, or none if there is no such directory."""
    try:
        directory_fd = os.open(f".{path}", os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=root_fd)
    except FileNotFoundError, NotADirectoryError:
        return {}
    try:
        with os.scandir(directory_fd) as entries:
            entries_by_name = {entry.name: entry for entry in entries}
        for entry in entries_by_name.values():
            entry.is_dir(follow_symlinks=False)  # This caches the type while the fd is open.
        return entries_by_name
    finally:
        os.close(directory_fd)


class ContainerChanges:
    """The difference between a container's overlay and its image.

    It compares the two as directory trees, and reads no overlay attribute: where the host's root
    has mounted the overlay, only that user can. An entry is unchanged if it is not in the upper
    layer and has the image's inode number, so only directories with changes are listed.
    """

    def __init__(self, view_fd: int, upper_fd: int, image_fd: int, has_frozen_layers: bool) -> None:
        self._view_fd = view_fd
        self._upper_fd = upper_fd
        self._image_fd = image_fd
        self._has_frozen_layers = has_frozen_layers

    def list_fds(self) -> list[int]:
        return [self._view_fd, self._upper_fd, self._image_fd]

    def iter_changes(self) -> Iterator[Change]:
        """Yield each deleted path, and each written one, which may equal the image's.

        A directory precedes its contents. No path has a symlink among its parents.
        """
        pending = [("", True)]
        while pending:
            path, is_in_image = pending.pop()
            try:
                flags = os.O_DIRECTORY | os.O_NOFOLLOW
                directory_fd = os.open(f".{path}", flags, dir_fd=self._view_fd)
            except FileNotFoundError, NotADirectoryError:  # A running process has removed it.
                continue
            try:
                yield from self._compare_directory(path, directory_fd, is_in_image, pending)
            finally:
                os.close(directory_fd)

    def _compare_directory(
        self, path: str, directory_fd: int, is_in_image: bool, pending: list[tuple[str, bool]]
    ) -> Iterator[Change]:
        """Yield the changes to one directory, and add its changed subdirectories to `pending`."""
        entries = _list_entries(directory_fd, "")
        image_entries = _list_entries(self._image_fd, path) if is_in_image else {}
        upper_entries = _list_entries(self._upper_fd, path) if image_entries else {}
        changed_entries = [
            entry
            for name, entry in entries.items()
            if name in upper_entries
            or name not in image_entries
            or entry.inode() != image_entries[name].inode()
        ]
        deleted_names = image_entries.keys() - entries.keys()
        # A directory that was deleted and created again hides the image's without whiteouts.
        # Reporting that gives a copy the same upper layer, and so the same digest.
        is_replaced = (
            not self._has_frozen_layers
            and len(changed_entries) == len(entries)
            and bool(deleted_names - upper_entries.keys())
        )
        if is_replaced:
            yield Change(path, ".", directory_fd, None)
        yield Change(path or "/", ".", directory_fd, os.fstat(directory_fd))
        for name in sorted(deleted_names):
            yield Change(f"{path}/{name}", name, directory_fd, None)
        for entry in sorted(changed_entries, key=os.DirEntry.inode):
            name = entry.name
            if entry.is_dir(follow_symlinks=False):
                image_entry = None if is_replaced else image_entries.get(name)
                has_image_directory = bool(
                    image_entry and image_entry.is_dir(follow_symlinks=False)
                )
                pending.append((f"{path}/{name}", has_image_directory))
                continue
            with contextlib.suppress(FileNotFoundError):
                file_stat = os.lstat(name, dir_fd=directory_fd)
                yield Change(f"{path}/{name}", name, directory_fd, file_stat)

    def iter_paths(self) -> Iterator[str]:
        """Yield the changed paths, except for directories that still exist."""
        return (change.path for change in self.iter_changes() if change.name != ".")

    def stat_image_file(self, path: str) -> ImageFile | None:
        try:
            file_stat = os.lstat(f".{path}", dir_fd=self._image_fd)
        except OSError:
            return None
        is_symlink = stat.S_ISLNK(file_stat.st_mode)
        link_target = os.readlink(f".{path}", dir_fd=self._image_fd) if is_symlink else None
        owner = file_stat.st_uid, file_stat.st_gid
        return ImageFile(file_stat.st_mode, owner, file_stat.st_size, link_target)

    def open_image_file(self, path: str) -> BinaryIO | None:
        """Open the image's version of `path`, or return None if that is not a regular file."""
        return open_regular_file(f".{path}", self._image_fd)
