"""Adds images from registries, OCI layouts and Docker archives, reading only the missing layers."""

import bz2
import contextlib
import gzip
import hashlib
import json
import logging
import lzma
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from functools import partial
from pathlib import Path
from typing import IO, Any

from agentenv.errors import ImageError
from agentenv.images import layers, store, store_layout, tools
from agentenv.images.store import StoredImage
from agentenv.utils.text import escape_controls

logger = logging.getLogger("agentenv")
_LOOPBACK_REGISTRY_PATTERN = re.compile(r"(localhost|127(\.\d+){3})[:/]")
_DIGEST_PATTERN = re.compile(r"sha256:[0-9a-f]{64}")
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"\xfd7zXZ\0": lzma.open,
    b"BZh": bz2.open,
}
READ_ERRORS = (OSError, EOFError, tarfile.TarError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_COPY_BYTES = 1 << 20
_MAX_JSON_BYTES = 16 << 20
_MAX_INDEX_DEPTH = 4

type OpenFile = Callable[[str], IO[bytes]]  # Opens a file of a layout or archive by relative path.


def _find_decompressor(file: IO[bytes]) -> Callable[[IO[bytes]], Any] | None:
    file.seek(0)
    magic = file.read(8)
    file.seek(0)
    return next((value for key, value in _DECOMPRESSORS.items() if magic.startswith(key)), None)


def is_compressed(file: IO[bytes]) -> bool:
    return _find_decompressor(file) is not None


def decompress_file(source: IO[bytes], destination: Path) -> str:
    """Copy `source`, decompressing it if necessary, and return the digest of the result."""
    if open_decompressed := _find_decompressor(source):
        source = open_decompressed(source)
    digest = hashlib.sha256()
    with destination.open("wb") as file:
        while chunk := source.read(_COPY_BYTES):
            tools.raise_if_cancelled()
            digest.update(chunk)
            file.write(chunk)
    return f"sha256:{digest.hexdigest()}"


@contextlib.contextmanager
def _translate_errors(source: object) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, *READ_ERRORS) as error:
        message = f"the image {source} cannot be imported: {type(error).__name__}: {error}"
        raise ImageError(escape_controls(message)) from None


def _check_digest(digest: str) -> str:
    if not _DIGEST_PATTERN.fullmatch(digest):
        raise ValueError(f"{digest!r:.100} is not a SHA-256 digest")
    return digest


def _get_blob_path(digest: str) -> str:
    return "blobs/" + _check_digest(digest).replace(":", "/")


def _read_json(open_file: OpenFile, path: str) -> Any:
    with open_file(path) as file:
        return json.loads(file.read(_MAX_JSON_BYTES))


def _get_only_image(descriptions: list[dict[str, Any]]) -> dict[str, Any]:
    if len(descriptions) != 1:
        raise ValueError(
            f"it has {len(descriptions)} images for linux/{store.ARCHITECTURE}, expected 1"
        )
    return descriptions[0]


def _is_for_this_host(descriptor: dict[str, Any]) -> bool:
    platform = descriptor.get("platform")
    return not platform or (platform["os"], platform["architecture"]) == (
        "linux",
        store.ARCHITECTURE,
    )


def _read_manifest(open_file: OpenFile) -> dict[str, Any]:
    """Return the manifest in an OCI layout that is for this host's platform."""
    document = _read_json(open_file, "index.json")
    for _ in range(_MAX_INDEX_DEPTH):
        if "manifests" in document:
            # An image with several tags is listed once for each.
            by_digest = {entry["digest"]: entry for entry in document["manifests"]}
            descriptor = _get_only_image(list(filter(_is_for_this_host, by_digest.values())))
            document = _read_json(open_file, _get_blob_path(descriptor["digest"]))
    return dict(document)


def _get_diff_ids(oci_config: dict[str, Any]) -> list[str]:
    return list(map(_check_digest, oci_config["rootfs"].get("diff_ids") or ()))


def _add_image(oci_config: dict[str, Any], open_layer: Callable[[int], IO[bytes]]) -> StoredImage:
    diff_ids = _get_diff_ids(oci_config)

    def write_tar(position: int, path: Path) -> None:
        with open_layer(position) as file:
            digest = decompress_file(file, path)
        # Otherwise one image could replace the files of a layer that others share.
        if digest != diff_ids[position]:
            raise ValueError(
                f"layer {position + 1} has the digest {digest}, expected {diff_ids[position]}"
            )

    # A pulled or imported image must get the id that older saves hold, which omits its HEALTHCHECK.
    config = dict(oci_config.get("config") or {})
    health_check = config.pop("Healthcheck", None)
    image = store.add_layered_image(diff_ids, config, write_tar)
    if health_check:
        image.attach_health_check(health_check)
    return image


def import_oci_layout(open_file: OpenFile, source: Path) -> StoredImage:
    with _translate_errors(source):
        manifest = _read_manifest(open_file)
        oci_config = _read_json(open_file, _get_blob_path(manifest["config"]["digest"]))
        layer_paths = [_get_blob_path(layer["digest"]) for layer in manifest["layers"]]
        return _add_image(oci_config, lambda position: open_file(layer_paths[position]))


def import_docker_archive(open_file: OpenFile, source: Path) -> StoredImage:
    with _translate_errors(source):
        manifest = _get_only_image(_read_json(open_file, "manifest.json"))
        oci_config = _read_json(open_file, manifest["Config"])
        return _add_image(oci_config, lambda position: open_file(manifest["Layers"][position]))


def _run_skopeo(*arguments: str, cwd: Path | None = None) -> bytes:
    prefix = tools.build_parent_death_prefix()
    return tools.run_tool(
        "skopeo", *arguments, cwd=cwd, error_type=ImageError, command_prefix=prefix
    )


def pull_image(reference: str) -> StoredImage:
    """Add the image `reference` from its registry."""
    name = store.normalize_name(reference)
    # As in Docker, a registry on loopback does not need TLS.
    tls_option = f"tls-verify={not _LOOPBACK_REGISTRY_PATTERN.match(name)}".lower()
    inspect = ("inspect", f"--{tls_option}", "--no-tags")
    repository = re.sub(r"(:[^/:@]*)?(@.*)?$", "", name, count=1)
    # skopeo rejects a name that has both a tag and a digest.
    source = f"{repository}@{name.partition('@')[2]}" if "@" in name else name
    logger.info("pulling the image %s", name)
    with (
        _translate_errors(name),
        contextlib.ExitStack() as locks,
        store.open_workspace() as workspace,
    ):
        summary = json.loads(_run_skopeo(*inspect, f"docker://{source}"))
        pinned_source = f"docker://{repository}@{_check_digest(summary['Digest'])}"
        oci_config = json.loads(_run_skopeo(*inspect, "--config", pinned_source))
        blob_paths = [workspace / _get_blob_path(digest) for digest in summary["Layers"]]
        missing_paths = set()
        for layer, path in zip(
            layers.get_layers(_get_diff_ids(oci_config)), blob_paths, strict=True
        ):
            is_stored = partial(layers.try_lock_layer, layer, locks)
            if not is_stored() and store_layout.try_claim(f"pull {layer.id}", is_stored, locks):
                missing_paths.add(path)
        if missing_paths:
            logger.info(
                "downloading %d of the %d layers of %s", len(missing_paths), len(blob_paths), name
            )
            # skopeo skips each blob that the destination has, whatever its contents.
            (workspace / "blobs/sha256").mkdir(parents=True)
            for path in set(blob_paths) - missing_paths:
                path.touch()
            _run_skopeo(
                "copy", "--quiet", f"--src-{tls_option}", "--dest-oci-accept-uncompressed-layers",
                "--remove-signatures", pinned_source, "oci:.", cwd=workspace,
            )  # fmt: skip
        return _add_image(oci_config, lambda position: blob_paths[position].open("rb"))
