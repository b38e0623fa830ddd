"""Tests of how the image store unpacks layers and regenerates them."""

import io
import json
import os
import random
import stat
import struct
import subprocess
import tarfile

import pytest

from agentenv.errors import ImageError
from agentenv.images import id_mapping, layer_index, layers, sources, store, transfer
from support.helpers import require_backend
from support.images import (
    compute_digest,
    create_layer,
    create_member,
    create_root_layer,
    run_in_image,
    write_oci_layout,
)

# Revision 2 of `security.capability`, with CAP_NET_RAW permitted and effective.
NET_RAW_CAPABILITY = struct.pack("<5I", 0x2000001, 1 << 13, 0, 0, 0)


@pytest.fixture(autouse=True)
def isolate_store(tmp_path, monkeypatch):
    require_backend("sandbox")
    monkeypatch.setenv("AGENTENV_IMAGES", str(tmp_path / "store"))


@pytest.fixture
def import_layers(tmp_path):
    def import_layers(*layer_tars, **options):
        directory = tmp_path / os.urandom(4).hex()
        return sources.import_path(write_oci_layout(directory, layer_tars, **options))

    return import_layers


def create_link(name, target, link_type=tarfile.SYMTYPE):
    return create_member(name, type=link_type, linkname=str(target))


def format_xattrs(xattrs):
    return {
        f"SCHILY.xattr.{name}": value.decode(errors="surrogateescape")
        for name, value in xattrs.items()
    }


def read_tar(layer):
    layer.write_tar(buffer := io.BytesIO())
    return buffer.getvalue()


def test_guest_sees_deletions_opaque_directories_and_links_across_layers(import_layers, tmp_path):
    programs = create_root_layer(tmp_path)
    lower = create_layer(
        *("t/", "t/gone", "t/tree/", "t/tree/a", "t/opaque/", "t/opaque/old", "t/opaque/sub/"),
        *("t/opaque/sub/old", "t/real/", "t/was-file", "t/was-directory/", "t/was-directory/a"),
        create_link("t/alias", "real"),
        create_member("t/source", b"text"),
    )
    upper = create_layer(
        *("t/.wh.gone", "t/.wh.tree", "t/opaque/sub/new", "t/opaque/.wh..wh..opq", "t/alias/new"),
        *("t/was-file/", "t/was-file/.wh.nothing", "t/was-directory"),
        create_link("t/link", "t/source", tarfile.LNKTYPE),
    )
    image = import_layers(programs, lower, upper, create_layer("t/tree/b"))
    command = "cd /t; shopt -s globstar dotglob; echo **; [ link -ef source ] && echo $(<link)"
    assert run_in_image(image.id, command).split() == [
        *("alias", "link", "opaque", "opaque/sub", "opaque/sub/new", "real", "real/new", "source"),
        *("tree", "tree/b", "was-directory", "was-file", "text"),
    ]


def test_implicit_parent_keeps_the_metadata_of_its_lower_directory(import_layers):
    lower = create_layer(create_member("tmp/", mode=0o1777, uid=7, mtime=1000))
    _, layer = import_layers(lower, create_layer("tmp/new/file")).list_layers()
    tree = layer.unpack_tree()
    assert ((tree / "tmp").stat().st_mode & 0o7777, (tree / "tmp").stat().st_mtime) == (
        0o1777,
        1000,
    )
    assert (tree / "tmp/new").stat().st_mode & 0o7777 == 0o755
    assert layer.read_index()["tmp"].uid == 7


def test_xattrs_and_capabilities_are_unpacked_but_not_overlay_attributes(import_layers):
    overlay_xattrs = {
        f"{namespace}.overlay.{name}": b"y"
        for namespace in ("user", "trusted")
        for name in ("opaque", "redirect")
    }
    xattrs = {"user.note": b"\xff\0\n", "security.capability": NET_RAW_CAPABILITY}
    upper = create_layer(
        create_member("bin/", pax_headers=format_xattrs(overlay_xattrs)),
        create_member("bin/ping", b"x", uid=5, mode=0o4755, pax_headers=format_xattrs(xattrs)),
    )
    tree = import_layers(create_layer("bin/old"), upper).list_layers()[1].unpack_tree()
    assert (os.listxattr(tree / "bin"), os.listdir(tree / "bin")) == ([], ["ping"])
    assert os.getxattr(tree / "bin/ping", "user.note") == xattrs["user.note"]
    # The kernel has changed it to revision 3, which holds only under the container's root.
    capability = os.getxattr(tree / "bin/ping", "security.capability")
    assert capability[4:] == NET_RAW_CAPABILITY[4:] + struct.pack(
        "<I", id_mapping.get_root_host_uid()
    )
    assert (tree / "bin/ping").stat().st_mode & stat.S_ISUID


def test_paths_resolve_inside_the_layer_and_devices_are_not_created(import_layers, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    layer_tar = create_layer(
        create_link("absolute", outside),
        create_link("relative", "../../../../outside"),
        *("absolute/a", "relative/b", "../../../../outside/c", "/d"),
        create_member("null", type=tarfile.CHRTYPE, devmajor=1, devminor=3),
    )
    tree = import_layers(layer_tar).list_layers()[0].unpack_tree()
    assert not list(outside.iterdir())
    paths = {str(path.relative_to(tree)) for path in tree.rglob("*") if not path.is_dir()}
    assert paths == {f"{str(outside)[1:]}/a", "outside/b", "outside/c", "d"}


@pytest.mark.parametrize(
    ("layer_tar", "expected_message"),
    [
        (
            create_layer(create_link("a", "../../missing", tarfile.LNKTYPE)),
            "not a file of the image",
        ),
        (create_layer(create_link("a", "a"), "a/b"), "symlink loop"),
        (create_layer(create_member("a", pax_headers={"path": "a\0b"})), "contains NUL"),
        (create_layer(create_member("a", bytes(5000)))[:2000], "not a complete tar file"),
    ],
    ids=["hard link", "symlink", "NUL", "truncated"],
)
def test_invalid_layer_is_rejected(import_layers, layer_tar, expected_message):
    with pytest.raises(ImageError, match=expected_message):
        import_layers(layer_tar)
    assert not layers.list_stored_layers()


def test_layer_cannot_claim_the_digest_of_another(import_layers):
    with pytest.raises(ImageError, match=r"layer 1 has the digest .*, expected"):
        import_layers(create_layer("a"), diff_ids=[compute_digest(create_layer("b"))])


def test_tar_is_deleted_once_unpacked_and_regenerated_for_another_store(
    import_layers, tmp_path, monkeypatch
):
    lower = create_layer("old", create_member("big", random.Random(0).randbytes(3 << 20)))
    upper = create_layer(
        ".wh.old",
        create_member("-\udcff\n" + "x" * 150, b"first"),
        create_member("secret", b"second", mode=0, uid=100_000),
        create_link("link", "secret", tarfile.LNKTYPE),
        create_member("secret", b"replaced"),
    )
    base_image, image = import_layers(lower), import_layers(lower, upper)
    expected_tars = list(map(read_tar, image.list_layers()))
    with tarfile.open(fileobj=io.BytesIO(expected_tars[1])) as archive:
        assert (archive.extractfile("link").read(), archive.getmember("link").uid) == (
            b"second",
            100_000,
        )
    image.unpack_tree()
    assert not list(tmp_path.glob("store/layers/*/*.tar"))
    assert list(map(read_tar, image.list_layers())) == expected_tars

    for exported_image in (base_image, image):
        (directory := tmp_path / exported_image.id).mkdir()
        transfer.export_image(exported_image, [exported_image.list_layers()[-1].id], directory)
    monkeypatch.setenv("AGENTENV_IMAGES", str(tmp_path / "node"))
    assert transfer.import_image(tmp_path / base_image.id) == base_image
    assert transfer.import_image(tmp_path / image.id) == image
    assert list(map(read_tar, image.list_layers())) == expected_tars


def test_sparse_file_is_unpacked(tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.seek(1 << 20)
        file.write(b"end")
    subprocess.run(["tar", "-cSf", "root.tar", "sparse"], cwd=tmp_path, check=True)
    tree = sources.import_path(tmp_path / "root.tar").list_layers()[0].unpack_tree()
    assert (tree / "sparse").read_bytes() == bytes(1 << 20) + b"end"


def test_image_id_is_that_of_release_1(tmp_path, request):
    directory = (
        request.config.rootpath / "tests/data/release_1/images/by-id/80f2784363bf98ff535d42ba"
    )
    [layer] = json.loads((directory / "manifest.json").read_text())["layers"]
    image = sources.import_path(directory / layer["digest"].removeprefix("sha256:"))
    assert image == store.StoredImage(directory.name)


@pytest.mark.parametrize("seed", range(3))
def test_merged_indexes_match_sequential_application(seed):
    """Compare with the OCI specification's rules, applied to a flat set of paths."""
    rng = random.Random(seed)

    def remove_children(files, directory):
        return {path: kind for path, kind in files.items() if not path.startswith(f"{directory}/")}

    for _ in range(100):
        indexes, expected = [], {}
        for _ in range(4):
            paths = ["/".join(rng.choices("ab", k=rng.randint(1, 3))) for _ in range(6)]
            deleted_path, opaque_path, *added_paths = paths
            parent, _, name = deleted_path.rpartition("/")
            names = []
            if not parent or expected.get(parent) == layer_index.DIRECTORY:
                names.append(f"{parent}/.wh.{name}")
                expected = remove_children(expected, deleted_path)
                expected.pop(deleted_path, None)
            if expected.get(opaque_path) == layer_index.DIRECTORY and not parent.startswith(
                f"{opaque_path}/"
            ):
                names.append(f"{opaque_path}/.wh..wh..opq")
                expected = remove_children(expected, opaque_path)
            for path in added_paths:
                is_directory = rng.random() < 0.5
                names.append(path + "/" * is_directory)
                expected = expected if is_directory else remove_children(expected, path)
                expected |= {path[:end]: layer_index.DIRECTORY for end in range(1, len(path), 2)}
                expected[path] = layer_index.DIRECTORY if is_directory else layer_index.FILE
            builder = layer_index.IndexBuilder(indexes, copy_up=None, trusts_opaque_xattrs=False)
            for name in names:
                builder.add_member(create_member(name)[0])
            indexes.append(builder.build_index())
            merged = {
                path: entry.type for path, entry in layer_index.merge_indexes(indexes).items()
            }
            assert merged == {".": layer_index.DIRECTORY} | expected, names
