"""Stores each image layer once: as a tar file until it is first unpacked, and then as a tree.

A layer's index holds all of its metadata, including owners that the tree's id mapping cannot
represent. So the tar stream can be regenerated for a microVM, a cluster node or another mapping.
"""

import contextlib
import fcntl
import gzip
import hashlib
import itertools
import json
import shutil
import tarfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from agentenv.errors import ImageError
from agentenv.images import id_mapping, layer_index, store_layout, tools
from agentenv.images.layer_index import DIRECTORY, FILE, WHITEOUT, Entry, Index
from agentenv.utils.text import escape_controls
from agentenv_guest.tasks import UID_COUNT

_BLOCK_BYTES = 4096
_COPY_BYTES = 1 << 20
_OVERFLOW_ID = 65534
_TAR_NAME = "layer.tar"
_INDEX_NAME = "index.json.gz"
# The extraction is safe because the members come from an index. See `layer_index`.
_EXTRACT_OPTIONS = (
    "-xp", "--numeric-owner", "--xattrs", "--xattrs-include=*", "--delay-directory-restore",
    "--warning=no-unknown-keyword", "--warning=no-timestamp",
)  # fmt: skip

type Member = tuple[tarfile.TarInfo, IO[bytes] | None]
type MemberReader = contextlib.closing[Generator[Member]]


def compute_chain_ids(diff_ids: Iterable[str]) -> list[str]:
    """Return the hex digest that identifies each layer together with the layers below it.

    This is the layer id of containers/storage, which lets buildah recognize a stored layer.
    """
    return list(
        itertools.accumulate(
            (diff_id.removeprefix("sha256:") for diff_id in diff_ids),
            lambda parent, digest: hashlib.sha256(f"{parent}+{digest}".encode()).hexdigest(),
        )
    )


@dataclass(frozen=True)
class StoredLayer:
    """A reference to a layer. Its entries depend on the layers below it, and so does its id."""

    id: str

    @property
    def directory(self) -> Path:
        """The layer's directory. Files that are derived from the layer may be added to it."""
        return store_layout.ensure_directory("layers") / self.id

    def acquire_lock(self, flock_operation: int = fcntl.LOCK_SH) -> IO[bytes]:
        """Return a locked file. The layer cannot be removed while that file is open."""
        return store_layout.lock_file(self.directory / _INDEX_NAME, flock_operation)

    def get_size(self) -> int:
        """Return the bytes that the layer takes on disk once it is unpacked."""
        directory = self.directory
        other_paths = (path for path in directory.iterdir() if path.name != _TAR_NAME)
        tree_bytes = int((directory / "size").read_text())
        return tree_bytes + sum(path.lstat().st_blocks * 512 for path in other_paths)

    def read_index(self) -> Index:
        rows = json.loads(gzip.decompress((self.directory / _INDEX_NAME).read_bytes()))
        return {path: Entry(*fields) for path, fields in rows.items()}

    def has_whiteouts(self) -> bool:
        return any(entry.type == WHITEOUT for entry in self.read_index().values())

    def read_members(self) -> MemberReader:
        """Return a context manager for the tar members. Read each file before the next member."""
        return contextlib.closing(self._generate_members(self.read_index()))

    def _generate_members(self, index: Index) -> Generator[Member]:
        first_paths: dict[int, str] = {}
        for path, entry in index.items():
            if entry.type == FILE:
                first_paths.setdefault(entry.offset, path)
        with self._open_contents(first_paths.values()) as open_file:
            for path, entry in index.items():
                tools.raise_if_cancelled()
                member = layer_index.create_member(path, entry)
                if entry.type == FILE and (first_path := first_paths[entry.offset]) != path:
                    member.type, member.linkname, member.size = tarfile.LNKTYPE, first_path, 0
                yield member, open_file(entry) if member.isreg() else None

    @contextlib.contextmanager
    def _open_contents(self, paths: Iterable[str]) -> Iterator[Callable[[Entry], IO[bytes]]]:
        """Yield a function that returns the contents of each of `paths`, in that order."""
        try:
            tar_file = (self.directory / _TAR_NAME).open("rb")
        except FileNotFoundError:
            tar_file = None
        if tar_file:
            with tar_file, tarfile.open(fileobj=tar_file, mode="r:") as archive:
                yield lambda entry: cast(IO[bytes], archive.extractfile(_locate_contents(entry)))
            return
        trees = [store_layout.get_trees_directory() / self.id]
        trees += store_layout.ensure_directory("trees").glob(f"*/{self.id}")
        if (tree := next(filter(Path.exists, trees), None)) is None:
            raise ImageError(f"the files of layer {self.id} were deleted from the image store")
        # Only the container's root can read every file.
        names = b"".join(b"./%b\0" % path.encode(errors="surrogateescape") for path in paths)
        with tools.open_container_root_stdout("xargs", "-0r", "cat", cwd=tree, stdin=names) as pipe:
            yield lambda entry: cast(IO[bytes], _FileSlice(pipe, entry.size))

    def write_tar(self, file: IO[bytes]) -> None:
        with self.read_members() as members:
            write_members(members, file)

    def unpack_tree(self) -> Path:
        """Unpack the layer for the current id mapping, unless it is already, and return it."""
        if not (tree := store_layout.get_trees_directory() / self.id).exists():
            create_tree(tree, self.read_members())
        (self.directory / _TAR_NAME).unlink(missing_ok=True)
        return tree

    def remove(self) -> None:
        """Delete the layer. The caller holds its exclusive lock."""
        # The mutex keeps a new copy of the layer from adopting a tree that is about to be removed.
        with store_layout.hold_mutex(f"layer {self.id}"), store_layout.open_workspace() as parent:
            self.directory.rename(parent / "layer")
            store_layout.remove_trees(self.id)


class _FileSlice:
    """Reads the next `size` bytes of a stream."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream = stream
        self._remaining_bytes = size

    def read(self, size: int = -1) -> bytes:
        size = self._remaining_bytes if size < 0 else min(size, self._remaining_bytes)
        if len(data := self._stream.read(size)) < size:
            raise ImageError("a layer's unpacked files are unreadable or were modified")
        self._remaining_bytes -= size
        return data


def _locate_contents(entry: Entry) -> tarfile.TarInfo:
    member = tarfile.TarInfo()
    member.offset_data, member.size = entry.offset, entry.size
    member.sparse = entry.sparse_map  # type: ignore[assignment]
    return member


def _limit_owner(member: Member) -> Member:
    """Replace the ids that no container can map."""
    header = member[0]
    header.uid, header.gid = (
        owner_id if 0 <= owner_id < UID_COUNT else _OVERFLOW_ID
        for owner_id in (header.uid, header.gid)
    )
    return member


def write_members(members: Iterable[Member], file: IO[bytes]) -> None:
    """Write a tar stream. Unlike a TarFile, this neither seeks nor keeps the headers."""
    for header, contents in members:
        file.write(header.tobuf(tarfile.PAX_FORMAT, "utf-8"))
        if contents:
            shutil.copyfileobj(contents, file, _COPY_BYTES)
            file.write(bytes(-header.size % tarfile.BLOCKSIZE))
    file.write(bytes(2 * tarfile.BLOCKSIZE))


def create_tree(tree: Path, reader: MemberReader) -> None:
    """Create the directory `tree` atomically, unless another thread or process does so first."""
    with store_layout.hold_mutex(f"tree {tree}"), reader as members:
        if tree.exists():
            return
        owner_option = "--same-owner" if id_mapping.supports_multiple_users() else "--no-same-owner"
        options = (*_EXTRACT_OPTIONS, owner_option)
        prefix = tools.build_container_root_prefix()
        with store_layout.open_staging_directory(tree.parent) as path:
            id_mapping.give_to_container_root(path)
            with tools.open_tool_stdin("tar", *options, cwd=path, command_prefix=prefix) as pipe:
                write_members(map(_limit_owner, members), pipe)
            path.rename(tree)


def list_stored_layers() -> set[StoredLayer]:
    return {StoredLayer(path.name) for path in store_layout.ensure_directory("layers").iterdir()}


def get_layers(diff_ids: Iterable[str]) -> list[StoredLayer]:
    chain_ids = compute_chain_ids(diff_ids)
    return [StoredLayer(chain_id[: store_layout.ID_LENGTH]) for chain_id in chain_ids]


def read_merged_members(layers: Sequence[StoredLayer]) -> MemberReader:
    """Like `StoredLayer.read_members`, for the files that an overlay of `layers` shows."""

    def generate_members() -> Generator[Member]:
        indexes = [layer.read_index() for layer in layers]
        merged_index = layer_index.merge_indexes(indexes)
        for path, entry in merged_index.items():
            if entry.type == DIRECTORY:
                yield layer_index.create_member(path, entry), None
        for layer, index in zip(layers, indexes, strict=True):
            yield from layer._generate_members(
                {
                    path: entry
                    for path, entry in index.items()
                    if entry.type != DIRECTORY and merged_index.get(path) is entry
                }
            )

    return contextlib.closing(generate_members())


def _index_tar(tar_path: Path, lower_layers: Sequence[StoredLayer], is_upper: bool) -> Index:
    lower_indexes = [layer.read_index() for layer in lower_layers]

    def copy_up(path: str) -> int:
        pairs = zip(lower_layers, lower_indexes, strict=True)
        layer, index = [pair for pair in pairs if path in pair[1]][-1]
        with layer._open_contents([path]) as open_file, tar_path.open("ab") as file:
            file.write(bytes(tarfile.BLOCKSIZE))  # Even an empty file needs its own offset.
            offset = file.tell()
            shutil.copyfileobj(open_file(index[path]), file)
        return offset

    builder = layer_index.IndexBuilder(lower_indexes, copy_up, trusts_opaque_xattrs=is_upper)
    try:
        with tarfile.open(tar_path, "r:", encoding="utf-8") as archive:
            members = archive.getmembers()
    except tarfile.TarError as error:
        raise ImageError(escape_controls(f"a layer is not a complete tar file: {error}")) from None
    for member in members:
        builder.add_member(member)
    index = builder.build_index()
    if is_upper and not id_mapping.supports_multiple_users():
        # The build saw root as the owner of every file, so those that it modified keep theirs.
        for path, lower in layer_index.merge_indexes(lower_indexes).items():
            if path in index:
                index[path] = index[path]._replace(uid=lower.uid, gid=lower.gid)
    return index


def _estimate_tree_bytes(index: Index) -> int:
    file_sizes = {entry.offset: entry.size for entry in index.values() if entry.type == FILE}
    block_count = sum(-(-size // _BLOCK_BYTES) for size in file_sizes.values())
    return _BLOCK_BYTES * (block_count + sum(entry.type == DIRECTORY for entry in index.values()))


def _write_metadata(directory: Path, index: Index) -> None:
    (directory / "size").write_text(str(_estimate_tree_bytes(index)))
    (directory / _INDEX_NAME).write_bytes(gzip.compress(json.dumps(index).encode(), 3))


def try_lock_layer(layer: StoredLayer, locks: contextlib.ExitStack) -> bool:
    """Lock `layer` until `locks` closes, and return whether the store has it."""
    try:
        locks.enter_context(layer.acquire_lock())
    except FileNotFoundError:
        return False
    return True


def add_layers(
    diff_ids: Sequence[str],
    write_tar: Callable[[int, Path], object],
    locks: contextlib.ExitStack,
    is_upper: bool = False,
) -> None:
    """Add the layers that the store lacks.

    Args:
        diff_ids: The digests of an image's uncompressed layers, lowest first.
        write_tar: Called with the position of a missing layer and the path for its tar file. No
            other thread or process adds that layer meanwhile.
        locks: Keeps all the layers from removal until it closes.
        is_upper: Whether the tar files are archives of overlayfs upper directories.
    """
    layers = get_layers(diff_ids)
    for position, layer in enumerate(layers):
        if try_lock_layer(layer, locks):
            continue
        with store_layout.hold_mutex(f"layer {layer.id}"), store_layout.open_workspace() as parent:
            if try_lock_layer(layer, locks):
                continue
            (directory := parent / "layer").mkdir()
            write_tar(position, directory / _TAR_NAME)
            index = _index_tar(directory / _TAR_NAME, layers[:position], is_upper)
            _write_metadata(directory, index)
            locks.enter_context(store_layout.lock_file(directory / _INDEX_NAME, fcntl.LOCK_SH))
            store_layout.publish_directory(directory, layer.directory)
