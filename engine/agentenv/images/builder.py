"""Builds a Dockerfile with buildah, on the store's layers and with its cached steps.

buildah runs as the container's root, so that it sees the trees with their right owners. Each image
records the steps that built it. A later build offers buildah the steps of the most similar builds,
and buildah decides which of them match.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from agentenv.errors import ImageError
from agentenv.images import id_mapping, layers, store, store_layout, tools
from agentenv.images.builder_storage import (
    BuilderImage,
    BuilderStorage,
    CopyingStorage,
    OverlayStorage,
)
from agentenv.images.dockerfile import Instruction, parse_instructions, replace_bases
from agentenv.images.store import StoredImage
from agentenv.utils.atomic_write import write_atomically

logger = logging.getLogger("agentenv")
_EMPTY_CONTEXT = "agentenv-empty"
_BIND_MOUNT_PATTERN = re.compile(r"--mount=(?!\S*type=(cache|tmpfs|secret|ssh))")
_LAYER_KEYWORDS = ("RUN", "COPY", "ADD")
_HEREDOC_VERSION = (1, 33)
_MAX_OFFERED_BUILDS = 16
_BASE_CREATION_TIME = "2000-01-01T00:00:00Z"


def _create_base_image(image: StoredImage) -> BuilderImage:
    """Add the history that buildah compares to find cached steps."""
    history = [{"created": _BASE_CREATION_TIME} for _ in image.diff_ids]
    oci_config = image.read_oci_config()
    if health_check := image.config.get("Healthcheck"):
        oci_config["config"]["Healthcheck"] = health_check
    return BuilderImage(
        json.dumps(oci_config | {"created": _BASE_CREATION_TIME, "history": history})
    )


def _format_dockerfile(instructions: Sequence[Instruction], context_digest: bytes) -> str:
    """Return the text for buildah, with added instructions that work around its layer cache."""
    texts = []
    first_stage = next((item.line_number for item in instructions if item.keyword == "FROM"), 0)
    for position, prefix_key in enumerate(_compute_prefix_keys(instructions)):
        instruction = instructions[position]
        texts.append(instruction.comments)
        # Depending on its version, buildah reuses a step although its flags, here-documents,
        # bind mounts or ARG values differ. It does compare labels, which the store then drops.
        has_flags = instruction.keyword != "FROM" and instruction.arguments.startswith("--")
        is_stage_argument = instruction.keyword == "ARG" and instruction.line_number > first_stage
        if has_flags or is_stage_argument or instruction.has_heredoc:
            has_bind_mount = _BIND_MOUNT_PATTERN.search(instruction.arguments)
            suffix = context_digest.hex() if has_bind_mount else ""
            texts.append(f"LABEL agentenv.step={prefix_key}{suffix}\n")
        texts.append(f"{instruction.source}\n")
        # buildah 1.28 commits no layer for a WORKDIR, so only a RUN or a COPY creates it.
        if instruction.keyword == "WORKDIR" and not _is_directory_used(
            instructions[position + 1 :]
        ):
            texts.append(f"COPY --from={_EMPTY_CONTEXT} . ./\n")
    return "".join(texts)


def _is_directory_used(instructions: Sequence[Instruction]) -> bool:
    """Return whether a RUN comes before the working directory next changes."""
    keywords = (instruction.keyword for instruction in instructions)
    return next((word for word in keywords if word in ("RUN", "WORKDIR", "FROM")), None) == "RUN"


def _check_heredoc_support(instructions: Sequence[Instruction], dockerfile: Path) -> None:
    if instruction := next((item for item in instructions if item.has_heredoc), None):
        version = json.loads(tools.run_tool("buildah", "version", "--json"))["version"]
        if tuple(map(int, version.split(".")[:2])) < _HEREDOC_VERSION:
            raise ImageError(
                f"{str(dockerfile)!r}, line {instruction.line_number}: a here-document needs "
                f"buildah {'.'.join(map(str, _HEREDOC_VERSION))} or later, and this host has "
                f"{version}. Upgrade buildah, or move the text to a file and COPY that"
            )


def _compute_prefix_keys(instructions: Sequence[Instruction]) -> list[str]:
    """Return a digest of the first n instructions, for each n."""
    digest = hashlib.sha256()
    keys = []
    for instruction in instructions:
        digest.update(ascii(instruction.source).encode())
        keys.append(digest.hexdigest()[: store_layout.ID_LENGTH])
    return keys


def _rank_earlier_builds(prefix_keys: Sequence[str]) -> dict[StoredImage, int]:
    """Return how many of `prefix_keys` each similar image shares, most similar first."""

    def count_shared_keys(image: StoredImage) -> int:
        with contextlib.suppress(FileNotFoundError):
            return len(set(prefix_keys) & set((image.directory / "build-keys").read_text().split()))
        return 0

    counts = store.read_from_images(count_shared_keys)
    ranked_images = sorted(filter(counts.get, counts), key=counts.__getitem__, reverse=True)
    return {image: counts[image] for image in ranked_images[:_MAX_OFFERED_BUILDS]}


def _load_cached_steps(prefix_keys: list[str], locks: contextlib.ExitStack) -> list[BuilderImage]:
    """Return the steps of similar builds, after waiting for any that shares an unbuilt step."""

    def count_built_keys() -> int:
        return max(_rank_earlier_builds(prefix_keys).values(), default=0)

    for position in range(count_built_keys(), len(prefix_keys)):
        is_built = partial(lambda position: count_built_keys() > position, position)
        if store_layout.try_claim(f"step {prefix_keys[position]}", is_built, locks):
            break
    steps: list[BuilderImage] = []
    for image in _rank_earlier_builds(prefix_keys):
        with contextlib.suppress(ImageError, FileNotFoundError):  # It was just evicted.
            image_steps = json.loads((image.directory / "build-steps.json").read_bytes())
            if all(layers.try_lock_layer(layer, locks) for layer in image.list_referenced_layers()):
                steps += map(BuilderImage, image_steps)
    return steps


def _run_buildah(workspace: Path, context: Path, driver: str, *options: str) -> bytes:
    """Build `workspace/Dockerfile`, write its id to `workspace/result`, and return the log."""
    (workspace / "registries.conf").write_text('unqualified-search-registries = ["docker.io"]\n')
    (workspace / "empty").mkdir()
    buildah_options = [
        "--root", f"{workspace}/storage", "--runroot", f"{workspace}/run",
        "--storage-driver", driver, "--registries-conf", f"{workspace}/registries.conf",
        "build", "--format=docker", "--network=host", *options,
        "--build-context", f"{_EMPTY_CONTEXT}={workspace}/empty",
        "--iidfile", f"{workspace}/result", "--file", f"{workspace}/Dockerfile",
    ]  # fmt: skip
    if shutil.which("runc"):  # crun fails on a host that has both cgroup v1 and v2.
        buildah_options += ["--runtime", "runc"]
    tools.find_program("buildah")
    prefix = [
        *tools.build_container_root_prefix(id_mapping.KEEP_ACCESS_OPTION),
        # The namespaces end with the trainer, and so do all of the build's processes and mounts.
        tools.find_program("unshare"), "--mount", "--pid", "--mount-proc", "--kill-child",
        # This is the environment of `buildah unshare`.
        "env", "_CONTAINERS_USERNS_CONFIGURED=done", f"_CONTAINERS_ROOTLESS_UID={os.geteuid()}",
        f"TMPDIR={workspace}",
    ]  # fmt: skip
    return tools.run_tool(
        "buildah", *buildah_options, str(context),
        cwd=workspace, error_type=ImageError, command_prefix=prefix,
    )  # fmt: skip


def _archive_layer(storage: BuilderStorage, diff_ids: list[str], position: int, path: Path) -> None:
    tools.run_tool(
        "tar", "-cf", str(path), "--numeric-owner", "--xattrs", "--xattrs-include=*", ".",
        cwd=storage.get_directory(diff_ids[: position + 1]),
        error_type=ImageError,
        command_prefix=tools.build_container_root_prefix(id_mapping.KEEP_ACCESS_OPTION),
    )  # fmt: skip


def _record_build(image: StoredImage, steps: list[BuilderImage], prefix_keys: list[str]) -> None:
    stage_layers = {layer.id for step in steps for layer in layers.get_layers(step.diff_ids)}
    texts = {  # In this order, a reader never finds steps whose layers may be removed.
        "stage-layers": " ".join(stage_layers),
        "build-steps.json": json.dumps([step.config_text for step in steps]),
        "build-keys": " ".join(prefix_keys),
    }
    with image.acquire_lock(), store_layout.hold_mutex(f"image {image.id}"):
        if not (image.directory / "build-keys").exists():
            for name, text in texts.items():
                with write_atomically(image.directory / name) as file:
                    file.write(text.encode())


def _add_result(storage: BuilderStorage, result_path: Path) -> StoredImage:
    result_id = result_path.read_text().removeprefix("sha256:")
    [result] = (image for image in storage.read_images() if image.id == result_id)
    config = json.loads(result.config_text).get("config") or {}
    write_tar = partial(_archive_layer, storage, result.diff_ids)
    return store.add_layered_image(result.diff_ids, config, write_tar, is_upper=True)


def build_dockerfile(
    text: str,
    dockerfile: Path,
    context: Path,
    context_digest: bytes,
    bases: dict[str, StoredImage],
    no_cache: bool,
) -> StoredImage:
    """Build `text`, the contents of `dockerfile`. `bases` has its locked base images by name."""
    base_images = {name: _create_base_image(image) for name, image in bases.items()}
    instructions = list(replace_bases(parse_instructions(text), lambda name: base_images[name].id))
    if not instructions:
        raise ImageError(f"{str(dockerfile)!r} has no instructions: expected at least FROM")
    _check_heredoc_support(instructions, dockerfile)
    for base_image in bases.values():
        base_image.list_layers()  # This indexes an image of release 0.1.0.
    with contextlib.ExitStack() as locks, store.open_workspace() as workspace:
        (workspace / "Dockerfile").write_text(
            _format_dockerfile(instructions, context_digest), "utf-8"
        )
        if not store_layout.supports_upper_directories():
            logger.info("the image store is not on a local disk, so this build shares no layers")
            storage: BuilderStorage = CopyingStorage(workspace / "storage")
            storage.add_images(base_images.values())
            _run_buildah(workspace, context, storage.driver, "--layers=false", "--squash")
            return _add_result(storage, workspace / "result")

        prefix_keys = [
            key
            for key, instruction in zip(
                _compute_prefix_keys(instructions), instructions, strict=True
            )
            if instruction.keyword in _LAYER_KEYWORDS
        ]
        cached_steps = [] if no_cache else _load_cached_steps(prefix_keys, locks)
        storage = OverlayStorage(workspace / "storage")
        storage.add_images([*base_images.values(), *cached_steps])
        log = _run_buildah(workspace, context, storage.driver, "--layers", f"--no-cache={no_cache}")
        # The log has the id of each cached step that the build used.
        steps = [
            step
            for step in storage.read_images()
            if step not in cached_steps or step.id.encode() in log
        ]
        for step in steps:
            write_tar = partial(_archive_layer, storage, step.diff_ids)
            layers.add_layers(step.diff_ids, write_tar, locks, is_upper=True)
        image = _add_result(storage, workspace / "result")
        _record_build(image, steps, prefix_keys)
    return image
