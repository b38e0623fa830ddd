"""Creates container images from a Dockerfile, a registry, an archive or a directory.

Any thread or process may call these functions. Requests for the same image wait for the first one.
"""

import contextlib
import hashlib
import logging
import os
import re
import tarfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from agentenv.errors import ImageError
from agentenv.images import builder, eviction, oci, store, store_layout, tools
from agentenv.images.cache import compute_fingerprint
from agentenv.images.dockerfile import (
    apply_build_options,
    parse_instructions,
    read_dockerfile,
    replace_bases,
)
from agentenv.images.store import StoredImage
from agentenv.utils.text import escape_controls

logger = logging.getLogger("agentenv")


class BuildRequest(NamedTuple):
    """A build that needs more than a directory with a Dockerfile."""

    context: Path
    dockerfile: Path
    arguments: tuple[tuple[str, str], ...] = ()
    target: str | None = None

    def __str__(self) -> str:
        return str(self.dockerfile)  # An argument may be a secret.

    def read_text(self) -> str:
        text = read_dockerfile(self.dockerfile)
        if self.arguments or self.target:
            return apply_build_options(text, dict(self.arguments), self.target)
        return text


type ImageSource = str | Path | BuildRequest


def _import_archive(path: Path, workspace: Path) -> StoredImage:
    with contextlib.ExitStack() as stack:
        try:
            # An uncompressed image archive is read in place, so stored layers are not copied.
            if oci.is_compressed(file := stack.enter_context(path.open("rb"))):
                oci.decompress_file(file, workspace / "archive")
                file = stack.enter_context((workspace / "archive").open("rb"))
            archive = stack.enter_context(tarfile.open(fileobj=file, mode="r:"))
            members = {os.path.normpath(member.name): member for member in archive}
        except oci.READ_ERRORS as error:
            message = f"{path} is not a complete tar file (plain, gzip, bzip2, xz or zstd): {error}"
            raise ImageError(escape_controls(message)) from None

        def open_member(name: str) -> IO[bytes]:
            if (member_file := archive.extractfile(members[os.path.normpath(name)])) is None:
                raise ValueError(f"{name!r:.200} is not a regular file")
            return member_file

        if "oci-layout" in members:
            return oci.import_oci_layout(open_member, path)
        if "manifest.json" in members and not members.keys() & {"usr", "bin", "etc"}:
            return oci.import_docker_archive(open_member, path)
        file.seek(0)
        diff_id = "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()
        return store.add_layered_image([diff_id], {}, lambda _, tar: oci.decompress_file(file, tar))


def _import_path(path: Path) -> StoredImage:
    logger.info("importing an image from %s", escape_controls(str(path)))
    with store.open_workspace() as workspace:
        if not path.is_dir():
            return _import_archive(path, workspace)
        if (path / "oci-layout").exists():
            return oci.import_oci_layout(lambda name: (path / name).open("rb"), path)
        # In the container's user namespace, an unprivileged user's files are owned by root, which
        # is the owner that they should have in the image.
        run_tool = tools.run_as_container_root if os.geteuid() else tools.run_tool
        options = ("--numeric-owner", "--sort=name", "--one-file-system")
        run_tool("tar", "-cf", f"{workspace}/layer", *options, ".", cwd=path)
        return store.add_image(workspace / "layer", {})


def import_path(path: Path) -> StoredImage:
    """Import an OCI or Docker archive, an OCI layout, or a root file system (directory or tar).

    The image is never evicted.
    """
    image = _import_path(path)
    image.keep()
    return image


def _list_tree(directory: Path) -> list[Path]:
    return sorted(
        Path(parent, name)
        for parent, directory_names, file_names in os.walk(directory)
        for name in directory_names + file_names
    )


def _hash_tree(directory: Path) -> bytes:
    """Return a digest of the relative paths, modes and contents under `directory`."""
    digest = hashlib.sha256()
    for path in _list_tree(directory):
        digest.update(ascii((str(path.relative_to(directory)), path.lstat().st_mode)).encode())
        if path.is_symlink():
            digest.update(os.fsencode(path.readlink()))
        elif path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.digest()


def _derive_name(path: Path) -> str:
    """Return a valid image name component. A Harbor task's `environment` uses the task's name."""
    name = path.parent.name if path.name == "environment" else path.name
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:60]


def _use_stored_image(name: str) -> StoredImage | None:
    """Like `store.find_image`, but this counts as a use, which delays the image's eviction."""
    if image := store.find_image(name):
        with (
            contextlib.suppress(ImageError),
            image.acquire_lock(),
        ):  # It may just have been evicted.
            return image
    return None


def _find_or_create_image(
    name: str, create_image: Callable[[], StoredImage], replaces: bool = False
) -> StoredImage:
    """Return the image that has the generated `name`, creating it if necessary."""
    with store_layout.hold_mutex(f"name {store.normalize_name(name)}"):
        if not replaces and (image := _use_stored_image(name)):
            return image
        eviction.get_size_limit()  # Reject an invalid setting before the slow work.
        start_time = time.monotonic()
        image = create_image()
        image.add_name(name, is_generated=True)
    logger.info("the image %s is ready after %.1f s", name, time.monotonic() - start_time)
    eviction.enforce_size_limit()
    return image


def _list_base_names(dockerfile_text: str) -> list[str]:
    names: dict[str, str] = {}

    def record_name(name: str) -> str:
        return names.setdefault(name, name)

    list(replace_bases(parse_instructions(dockerfile_text), record_name))
    return list(names)


def _compute_build_name(
    context: Path, context_digest: bytes, dockerfile_text: str, bases: Iterable[StoredImage]
) -> str:
    inputs = ascii((dockerfile_text, [image.id for image in bases], context_digest))
    return f"built/{_derive_name(context)}:{hashlib.sha256(inputs.encode()).hexdigest()[:16]}"


def _compute_import_name(path: Path) -> str:
    fingerprint = compute_fingerprint([path.resolve(), *_list_tree(path)])
    return f"imported/{_derive_name(path)}:{fingerprint[:16]}"


def build_image(
    context: Path, dockerfile: Path | None = None, no_cache: bool = False
) -> StoredImage:
    """Build `dockerfile`, which defaults to the Dockerfile in `context`.

    Unless `no_cache` is set, an earlier build is reused if the context, the Dockerfile and the
    base images are unchanged, and otherwise the steps that earlier builds share with this one are.
    """
    return _run_build(BuildRequest(context, dockerfile or context / "Dockerfile"), no_cache)


def _run_build(request: BuildRequest, no_cache: bool = False) -> StoredImage:
    context, dockerfile = request.context.resolve(), request.dockerfile
    dockerfile_text = request.read_text()
    context_digest = _hash_tree(context)
    with contextlib.ExitStack() as locks:
        bases = {}
        for base_name in _list_base_names(dockerfile_text):
            bases[base_name] = find_or_pull_image(base_name)
            locks.enter_context(bases[base_name].acquire_lock())

        def build() -> StoredImage:
            logger.info("building an image from %s", escape_controls(str(context)))
            return builder.build_dockerfile(
                dockerfile_text, dockerfile, context, context_digest, bases, no_cache
            )

        name = _compute_build_name(context, context_digest, dockerfile_text, bases.values())
        return _find_or_create_image(name, build, replaces=no_cache)


def find_or_pull_image(name: str) -> StoredImage:
    if store.is_image_id(name):  # No registry knows these ids.
        with (image := StoredImage(name)).acquire_lock():
            return image
    return _find_or_create_image(name, partial(oci.pull_image, name))


def _interpret_source(source: ImageSource) -> ImageSource:
    """Replace a Dockerfile, or a directory that has one, with its `BuildRequest`."""
    if isinstance(source, Path):
        if (source / "Dockerfile").is_file():
            return BuildRequest(source, source / "Dockerfile")
        if "Dockerfile" in source.name and source.is_file():
            return BuildRequest(source.parent, source)
    return source


def find_cached_image(source: ImageSource) -> StoredImage | None:
    """Return the result of `resolve_image` if it needs no pull, build or import."""
    source = _interpret_source(source)
    if isinstance(source, str):
        return _use_stored_image(source)
    if isinstance(source, Path):
        return _use_stored_image(_compute_import_name(source))
    dockerfile_text = source.read_text()
    base_names = _list_base_names(dockerfile_text)
    if len(bases := list(filter(None, map(store.find_image, base_names)))) < len(base_names):
        return None
    context = source.context.resolve()
    return _use_stored_image(
        _compute_build_name(context, _hash_tree(context), dockerfile_text, bases)
    )


def resolve_image(source: ImageSource, no_cache: bool = False) -> StoredImage:
    """Return the image for a value of the `image` option, pulling, building or importing it.

    The image may be evicted after a minute, unless the caller locks it. To cancel the call from
    another thread, make it inside `tools.cancel_on`.
    """
    source = _interpret_source(source)
    if isinstance(source, str):
        return find_or_pull_image(source)
    if isinstance(source, BuildRequest):
        return _run_build(source, no_cache)
    return _find_or_create_image(_compute_import_name(source), partial(_import_path, source))
