"""Converts an untrusted OCI layer to an index of entries that overlayfs can use as they are.

In an index, every parent is an explicit directory that precedes its children, so extraction never
follows a symlink. Deletions are whiteouts, and opaque directories are expanded to whiteouts,
because the attribute that marks them depends on who mounts the overlay. This module does no I/O.
"""

import posixpath
import tarfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from agentenv.errors import ImageError

FILE, DIRECTORY, SYMLINK, FIFO, WHITEOUT = "0", "5", "2", "6", "3"  # Their tar type flags.
_XATTR_PREFIX = "SCHILY.xattr."
_KEPT_XATTR_PREFIXES = ("user.", "security.capability", "system.posix_acl_")
_OVERLAY_XATTR_PREFIXES = ("user.overlay.", "user.fuseoverlayfs.", "user.containers.")
_OPAQUE_XATTRS = ("user.overlay.opaque", "trusted.overlay.opaque")
_WHITEOUT_PREFIX = ".wh."
_OPAQUE_MARKER = ".wh..wh..opq"
_MAX_SYMLINK_HOPS = 40


class Entry(NamedTuple):
    """A file's metadata. The fields are stored in this order."""

    type: str
    mode: int = 0o755
    uid: int = 0
    gid: int = 0
    mtime: float = 0
    link_target: str = ""
    xattrs: dict[str, str] | None = None
    size: int = 0
    offset: int = 0  # Of the contents in the layer's tar file. Hard links have the same offset.
    sparse_map: list[tuple[int, int]] | None = None


type Index = dict[str, Entry]  # By relative path. The root is ".".


@dataclass(slots=True)
class _Node:
    entry: Entry
    is_opaque: bool = False
    children: dict[str, _Node] = field(default_factory=dict)


def _join(directory: str, name: str) -> str:
    return name if directory == "." else f"{directory}/{name}"


def merge_indexes(indexes: Iterable[Index]) -> Index:
    """Return the entries that an overlay of `indexes`, lowest first, shows."""
    return dict(_flatten(_build_tree(indexes), None))


def _build_tree(indexes: Iterable[Index]) -> _Node:
    root = _Node(Entry(DIRECTORY))
    for index in indexes:
        directories = {"": root}
        for path, entry in index.items():
            parent_path, _, name = path.rpartition("/")
            siblings = directories[parent_path].children
            if path == ".":
                root.entry = entry
            elif entry.type == WHITEOUT:
                del siblings[name]
            elif entry.type == DIRECTORY:
                directories[path] = siblings.setdefault(name, _Node(entry))
                directories[path].entry = entry
            else:
                siblings[name] = _Node(entry)
    return root


def _flatten(root: _Node, lower_root: _Node | None) -> Iterator[tuple[str, Entry]]:
    """Yield the entries under `root`, with a whiteout for each lower file that it hides."""
    stack = [(".", root, lower_root, False)]
    while stack:
        path, node, lower, is_in_opaque_directory = stack.pop()
        # A whiteout that hides nothing would appear in a listing of its directory.
        if node.entry.type != WHITEOUT or lower:
            yield path, node.entry
        if node.entry.type == DIRECTORY:
            is_opaque = is_in_opaque_directory or node.is_opaque
            lower_children = lower.children if lower else {}
            whiteouts = dict.fromkeys(lower_children if is_opaque else (), _Node(Entry(WHITEOUT)))
            stack += (
                (_join(path, name), child, lower_children.get(name), is_opaque)
                for name, child in sorted((whiteouts | node.children).items(), reverse=True)
            )


def _get_xattrs(member: tarfile.TarInfo) -> dict[str, str]:
    return {
        key.removeprefix(_XATTR_PREFIX): value
        for key, value in member.pax_headers.items()
        if key.startswith(_XATTR_PREFIX)
    }


def _create_entry(member: tarfile.TarInfo) -> Entry:
    xattrs = {
        name: value
        for name, value in _get_xattrs(member).items()
        if name.startswith(_KEPT_XATTR_PREFIXES) and not name.startswith(_OVERLAY_XATTR_PREFIXES)
    }
    entry = Entry(FILE, member.mode & 0o7777, member.uid, member.gid, member.mtime, "", xattrs)
    if member.isdir() or member.issym() or member.isfifo():
        return entry._replace(type=member.type.decode(), link_target=member.linkname)
    sparse_map: list[tuple[int, int]] | None = member.sparse  # type: ignore[assignment]
    return entry._replace(size=member.size, offset=member.offset_data, sparse_map=sparse_map)


def create_member(path: str, entry: Entry) -> tarfile.TarInfo:
    """Return the tar header of `entry`."""
    member = tarfile.TarInfo(path)
    member.type, member.mode, member.size = entry.type.encode(), entry.mode, entry.size
    member.uid, member.gid, member.mtime = entry.uid, entry.gid, entry.mtime
    member.linkname = entry.link_target
    member.pax_headers = {_XATTR_PREFIX + key: value for key, value in (entry.xattrs or {}).items()}
    return member


class _Directory(NamedTuple):
    path: str
    upper: _Node
    lower: _Node | None

    def get_lower_child(self, name: str) -> _Node | None:
        return self.lower.children.get(name) if self.lower and not self.upper.is_opaque else None


class IndexBuilder:
    """Applies a layer's tar members on top of the lower layers.

    Args:
        lower_indexes: The indexes of the lower layers, lowest first.
        copy_up: Appends the contents of a lower layer's file to this layer, and returns their
            offset. A hard link needs it, because overlayfs cannot link across layers.
        trusts_opaque_xattrs: Whether the members come from an overlay's upper directory.
    """

    def __init__(
        self,
        lower_indexes: Iterable[Index],
        copy_up: Callable[[str], int],
        trusts_opaque_xattrs: bool,
    ) -> None:
        lower_root = _build_tree(lower_indexes)
        self._root = _Directory(".", _Node(lower_root.entry), lower_root)
        self._copy_up = copy_up
        self._trusts_opaque_xattrs = trusts_opaque_xattrs

    def _resolve_parent(self, path: str) -> tuple[_Directory, str]:
        """Return the directory of `path`, resolved as in a chroot, and the last component.

        A directory that the layer does not list is created with its lower layer's metadata.
        """
        parent_path, name = posixpath.split(posixpath.normpath(f"/{path}"))
        stack = [self._root]
        pending_names = parent_path.split("/")[::-1]
        hop_count = 0
        while pending_names:
            if (component := pending_names.pop()) in ("", ".", ".."):
                if component == ".." and len(stack) > 1:
                    stack.pop()
                continue
            directory = stack[-1]
            lower = directory.get_lower_child(component)
            node = directory.upper.children.get(component) or lower
            if node and node.entry.type == SYMLINK:
                if (hop_count := hop_count + 1) > _MAX_SYMLINK_HOPS:
                    raise ImageError(f"the path {path!r:.200} has a symlink loop")
                if node.entry.link_target.startswith("/"):
                    del stack[1:]
                pending_names += node.entry.link_target.split("/")[::-1]
                continue
            if node is None or node.entry.type != DIRECTORY:
                node = _Node(Entry(DIRECTORY), is_opaque=True)
            elif node is lower:
                node = _Node(node.entry)
            directory.upper.children[component] = node
            stack.append(_Directory(_join(directory.path, component), node, lower))
        return stack[-1], name

    def _resolve_hard_link(self, member: tarfile.TarInfo) -> Entry:
        directory, name = self._resolve_parent(member.linkname)
        node = directory.upper.children.get(name) or directory.get_lower_child(name)
        if node is None or node.entry.type in (DIRECTORY, WHITEOUT):
            raise ImageError(
                f"{member.name!r:.200} is a hard link to {member.linkname!r:.200}, "
                "which is not a file of the image"
            )
        if name not in directory.upper.children and node.entry.type == FILE:
            offset = self._copy_up(_join(directory.path, name))
            node = _Node(node.entry._replace(offset=offset, sparse_map=None))
            directory.upper.children[name] = node
        return node.entry

    def add_member(self, member: tarfile.TarInfo) -> None:
        if "\0" in member.name + member.linkname:
            raise ImageError(f"the path or link target of {member.name!r:.200} contains NUL")
        directory, name = self._resolve_parent(member.name)
        siblings = directory.upper.children
        if directory.path.partition("/")[0] == "dev":
            return  # A container has its own /dev.
        if name == _OPAQUE_MARKER:
            directory.upper.is_opaque = True
        elif name.startswith(_WHITEOUT_PREFIX) or member.ischr() or member.isblk():
            # A whiteout hides only lower files. A device is not created, but hides them too.
            hidden_name = name.removeprefix(_WHITEOUT_PREFIX)
            siblings.setdefault(hidden_name, _Node(Entry(WHITEOUT))).is_opaque = True
        elif member.isdir():
            entry = _create_entry(member)
            node = siblings.setdefault(name, _Node(entry)) if name else directory.upper
            node.is_opaque |= node.entry.type != DIRECTORY or self._has_opaque_xattr(member)
            node.entry = entry
        elif name:
            is_link = member.islnk()
            entry = self._resolve_hard_link(member) if is_link else _create_entry(member)
            siblings[name] = _Node(entry)

    def _has_opaque_xattr(self, member: tarfile.TarInfo) -> bool:
        return self._trusts_opaque_xattrs and "y" in map(_get_xattrs(member).get, _OPAQUE_XATTRS)

    def build_index(self) -> Index:
        return dict(_flatten(self._root.upper, self._root.lower))
