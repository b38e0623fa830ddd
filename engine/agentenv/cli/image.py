"""Implements `agentenv image`: manages the container images that task envs run on."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from agentenv.cli.options import json_option

if TYPE_CHECKING:
    from agentenv.images.store import StoredImage

_name_option = click.option(
    "--name", "--tag", "-t", "name", help="Name to use in the `image` option and in FROM."
)


def _describe_image(image: StoredImage, names: list[str]) -> dict[str, Any]:
    return {"id": image.id, "names": names, "bytes": sum(image.get_layer_sizes().values())}


def _name_and_print_image(image: StoredImage, name: str | None, as_json: bool) -> None:
    if name:
        image.add_name(name)
    names = image.list_names()
    if as_json:
        click.echo(json.dumps(_describe_image(image, names)))
    else:
        click.echo(" ".join([image.id, *names]))


def _prepare_command(name: str | None) -> None:
    """Enable progress logging, and reject an invalid `name` before any slow work starts."""
    from agentenv.images import store
    from agentenv.utils import log_setup

    log_setup.configure_logging(None)
    if name:
        store.normalize_name(name)


@click.group("image")
def manage_images() -> None:
    """Build, import, list, remove and prune images. No Docker daemon is needed."""


@manage_images.command("build")
@click.argument("context", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--file",
    "-f",
    "dockerfile",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Dockerfile to build (default: CONTEXT/Dockerfile).",
)
@click.option("--no-cache", is_flag=True, help="Rebuild even if no input has changed.")
@_name_option
@json_option
def build_image(
    context: Path, dockerfile: Path | None, no_cache: bool, name: str | None, as_json: bool
) -> None:
    """Build an image from a Dockerfile, or from a directory that contains one."""
    from agentenv.images import sources

    _prepare_command(name)
    if context.is_file():
        context, dockerfile = context.parent, context
    image = sources.build_image(context, dockerfile, no_cache=no_cache)
    _name_and_print_image(image, name, as_json)


@manage_images.command("import")
@click.argument("source")
@_name_option
@json_option
def import_image(source: str, name: str | None, as_json: bool) -> None:
    """Import from a registry, an OCI or Docker archive, or a root directory or tar file."""
    from agentenv.errors import ImageError
    from agentenv.images import oci, sources

    _prepare_command(name)
    if Path(source).exists():
        _name_and_print_image(sources.import_path(Path(source)), name, as_json)
    elif source.startswith((".", "/")) or ".tar" in source:
        raise ImageError(f"there is no file or directory {source!r}")
    else:
        reference = source.removeprefix("docker://")
        _name_and_print_image(oci.pull_image(reference), name or reference, as_json)


@manage_images.command("list")
@json_option
def list_images(as_json: bool) -> None:
    """List the images, newest first, with the size of the layers that only each one has."""
    from agentenv.cli.tables import print_table
    from agentenv.images import eviction, store
    from agentenv.utils.text import format_mib

    names = store.get_names_by_id()
    usage = eviction.StoreUsage()
    kept_ids = store.list_pinned_ids()
    kept_ids |= {
        image.id
        for image, is_kept in store.read_from_images(store.StoredImage.is_kept).items()
        if is_kept
    }
    records: list[dict[str, Any]] = [
        {
            "id": image.id,
            "names": names.get(image.id, []),
            "bytes": usage.get_image_size(image).total_bytes,
            "unique_bytes": usage.get_image_size(image).unique_bytes,
            "kept": image.id in kept_ids,
        }
        for image in usage.images
    ]
    if as_json:
        click.echo(json.dumps({"images": records}))
        return
    rows = (
        [
            record["id"],
            ", ".join(record["names"]),
            format_mib(record["bytes"]),
            format_mib(record["unique_bytes"]),
            "yes" if record["kept"] else "no",
        ]
        for record in records
    )
    print_table(("id", "names", "size", "unshared", "kept"), rows)
    limit = format_mib(eviction.get_size_limit())
    click.echo(f"The store has {format_mib(usage.total_bytes)}, and its limit is {limit}.")


@manage_images.command("rm")
@click.argument("names", nargs=-1, required=True)
@json_option
def remove_images(names: tuple[str, ...], as_json: bool) -> None:
    """Remove image names. Removing an image's last name, or its id, deletes the image."""
    from agentenv.images import store

    removed_ids = [image.id for name in names if (image := store.remove_image(name))]
    if as_json:
        click.echo(json.dumps({"removed": removed_ids}))
        return
    for image_id in removed_ids:
        click.echo(f"removed {image_id}")


@manage_images.command("prune")
@json_option
def prune_images(as_json: bool) -> None:
    """Remove the images that were not imported or named, and that no run or save uses."""
    from agentenv.images import eviction
    from agentenv.utils.text import format_mib

    removed_images, freed_bytes = eviction.evict_images(max_bytes=0)
    removed_ids = [image.id for image in removed_images]
    if as_json:
        click.echo(json.dumps({"removed": removed_ids, "freed_bytes": freed_bytes}))
        return
    for image_id in removed_ids:
        click.echo(f"removed {image_id}")
    click.echo(f"freed {format_mib(freed_bytes)}")
