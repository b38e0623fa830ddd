"""Tests of layer sharing between pulls and builds, of their concurrency, and of eviction."""

import json
import os
import random
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from agentenv.errors import ImageError
from agentenv.images import dockerfile, eviction, layers, sources, store, store_layout, tools
from agentenv.images.errors import OperationCancelled
from support.helpers import (
    PROJECT_ROOT,
    assert_guests_die_with,
    build_unprivileged_prefix,
    require_backend,
    run_script,
    start_script,
    wait_until,
)
from support.images import (
    create_layer,
    create_member,
    create_root_directory,
    create_root_layer,
    run_image_cli,
    run_in_image,
    run_registry,
    write_oci_layout,
)
from support.tasks import require_programs

MIB = 1 << 20


@pytest.fixture(autouse=True)
def isolate_store(tmp_path, monkeypatch):
    require_backend("sandbox")
    monkeypatch.setenv("AGENTENV_IMAGES", str(tmp_path / "store"))


@pytest.fixture
def base_image(tmp_path):
    require_programs("buildah")
    image = sources.import_path(create_root_directory(tmp_path / "root"))
    image.add_name("base")
    return image


@pytest.fixture
def write_context(tmp_path):
    def write_context(name, text):
        (context := tmp_path / name).mkdir()
        (context / "Dockerfile").write_text(text)
        (context / "name").write_text(name)
        return context

    return write_context


def measure_disk_bytes(path):
    return int(subprocess.check_output(["du", "-sB1", path]).split()[0])


def create_random_layer(name, size=MIB):
    return create_layer(create_member(name, random.Random(name).randbytes(size)))


def resolve_concurrently(image_sources):
    with ThreadPoolExecutor(len(image_sources)) as pool:
        return list(pool.map(sources.resolve_image, image_sources))


def find_sleeping_steps(pid):
    processes = psutil.Process(pid).children(recursive=True)
    return [
        process
        for process in psutil.process_iter(["name"])
        if process in processes and process.info["name"] == "sleep"
    ]


def test_concurrent_builds_share_the_base_and_their_common_steps(
    base_image, write_context, tmp_path
):
    if not store_layout.supports_upper_directories():
        pytest.skip("this needs TMPDIR on ext4, XFS, Btrfs or F2FS")
    text = """
        ARG BASE=base
        FROM ${BASE} AS stage
        RUN read id </proc/sys/kernel/random/uuid; echo $id >/stage-id
        FROM base
        COPY --from=stage /stage-id /
        RUN read id </proc/sys/kernel/random/uuid; echo $id >/id
        COPY name /name
    """
    contexts = [write_context(name, text) for name in ("one", "two")]
    assert sources.find_cached_image(contexts[0]) is None
    first, second, repeated = resolve_concurrently([*contexts, contexts[0]])
    assert first == repeated == sources.find_cached_image(contexts[0])
    assert first.list_layers()[:-1] == second.list_layers()[:-1]
    assert first.list_layers()[-1] != second.list_layers()[-1]
    assert len(layers.list_stored_layers()) == 6
    first.unpack_tree()
    second.unpack_tree()
    assert measure_disk_bytes(tmp_path / "store") < 1.2 * measure_disk_bytes(tmp_path / "root")

    store.remove_image(first.id)
    third = sources.resolve_image(write_context("three", text))
    assert third.list_layers()[:-1] == second.list_layers()[:-1]
    assert (
        sources.build_image(contexts[1], no_cache=True).list_layers()[1] != second.list_layers()[1]
    )


@pytest.mark.parametrize(
    "template",
    [
        "RUN --mount=type=bind,target=/context read name </context/name; echo $name >/copy",
        "ARG VALUE={index}\nENV VALUE=$VALUE",
    ],
    ids=["bind mount", "argument"],
)
def test_step_with_different_input_is_not_reused(base_image, write_context, template):
    images = set()
    for index in range(2):
        context = write_context(
            f"app-{index}", "FROM base\nCOPY constant /\n" + template.format(index=index)
        )
        (context / "constant").touch()
        images.add(sources.resolve_image(context))
    assert len(images) == 2


def test_build_keeps_replaced_directories_and_each_workdir(base_image, write_context):
    text = """
        FROM base
        RUN mkdir -p /data/old /home && chown 7 /home
        RUN rm -r /data && mkdir -p /data/new && [ -O / ]
        WORKDIR /unused
        WORKDIR /home
        USER 7
    """
    command = "echo /data/* /unuse* $PWD; [ -O /home ]"
    assert run_in_image(write_context("app", text), command) == "/data/new /unused /home\n"


def test_image_of_release_1_is_a_base_and_is_not_evicted(write_context, tmp_path):
    require_programs("buildah")
    shutil.copytree(PROJECT_ROOT / "tests/data/release_1/images", tmp_path / "store")
    old_images = set(store.list_images())
    image = sources.resolve_image(write_context("app", "FROM tiny\nCOPY name /etc/name"))
    with layers.read_merged_members(image.list_layers()) as members:
        contents = {header.name: file.read() for header, file in members if file}
    assert (contents["etc/greeting"], contents["etc/name"]) == (b"from the stored image\n", b"app")
    assert run_image_cli("prune")["removed"] == [image.id]
    assert set(store.list_images()) == old_images


def test_here_document_builds_or_names_the_buildah_version(base_image, write_context):
    context = write_context("app", "FROM base\nRUN <<EOF\necho 'SELECT 1\nFROM users\n' >/q\nEOF\n")
    version = json.loads(subprocess.check_output(["buildah", "version", "--json"]))["version"]
    if int(version.split(".")[1]) >= 33:
        assert run_in_image(context, "echo $(</q)") == "SELECT 1 FROM users\n"
        return
    with pytest.raises(
        ImageError, match=rf"line 2: a here-document needs buildah 1.33 .* {version}"
    ):
        sources.resolve_image(context)


@pytest.mark.parametrize(
    ("text", "expected_bases", "has_heredoc"),
    [
        ("from --platform=x \\\n# comment\n\n  a as b\nFROM B\nFROM scratch", ["a"], False),
        ("# escape=`\nFROM a\nRUN x `\nFROM b\nRUN x \\\nFROM c", ["a", "c"], False),
        ('ARG A="a" B\nARG C=$A:1\nFROM ${C}\nARG B=b\nFROM $B', ["a:1"], False),
        ("FROM a\nRUN echo '<<X' $((1 <<2 )) <<<X\nFROM b\nX", ["a", "b"], False),
        ("FROM a\nCOPY <<-'X' <<Y /\nFROM b\n\tX\nFROM c\nY\nFROM d \\", ["a", "d"], True),
    ],
)
def test_bases_and_here_documents_are_found(text, expected_bases, has_heredoc):
    instructions = list(dockerfile.parse_instructions(text))
    bases = []
    list(dockerfile.replace_bases(instructions, bases.append))
    assert bases == expected_bases
    assert any(instruction.has_heredoc for instruction in instructions) == has_heredoc


def test_cancelled_build_and_its_waiter_stop_and_leave_nothing(base_image, write_context, tmp_path):
    context = write_context("app", "FROM base\nRUN sleep 600")
    cancel_event = threading.Event()

    def build():
        with tools.cancel_on(cancel_event), pytest.raises(OperationCancelled):
            sources.resolve_image(context)

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(build) for _ in range(2)]
        try:
            wait_until(lambda: find_sleeping_steps(os.getpid()), 60)
            [step] = find_sleeping_steps(os.getpid())
        finally:
            cancel_event.set()
    assert [future.result() for future in futures] == [None, None]
    wait_until(lambda: not step.is_running())
    assert not [*tmp_path.glob("store/work/*"), *tmp_path.glob("store/locks/*")]


def test_build_dies_with_a_killed_trainer(base_image, write_context, tmp_path):
    context = write_context("app", "FROM base\nRUN sleep 600")
    source = f"""
        import pathlib
        from agentenv.images import sources
        sources.resolve_image(pathlib.Path({str(context)!r}))
    """
    with start_script(source) as trainer:
        try:
            wait_until(lambda: find_sleeping_steps(trainer.pid), 60)
            assert_guests_die_with(trainer, temp_directory=tmp_path)
        finally:
            trainer.kill()


@pytest.mark.skipif(os.geteuid() != 0, reason="changing user needs root")
@pytest.mark.parametrize("has_subordinate_ids", [False, True])
def test_unprivileged_user_builds_on_layers_with_other_owners(
    tmp_path, write_context, has_subordinate_ids
):
    require_programs("buildah", "newuidmap")
    programs = create_root_layer(tmp_path)
    private_file = create_member("home/secret", b"secret", uid=7, mode=0)
    upper = create_layer(".wh.marker", create_member("home/", uid=7, mode=0o500), private_file)
    write_oci_layout(tmp_path / "layout", [programs, upper])
    write_context("app", "FROM base\nRUN rm /bin/id && mkdir /home/new\nCOPY name /name")
    source = f"""
        import pathlib
        from agentenv.images import layers, sources, store
        from support.images import run_in_image
        directory = pathlib.Path({str(tmp_path)!r})
        sources.import_path(directory / "layout").add_name("base")
        image = sources.resolve_image(directory / "app")
        print(run_in_image(image.id, "echo /mark* /bin/i* /home/* $(</name)"), end="")
        with layers.read_merged_members(image.list_layers()) as members:
            files = {{header.name: (header.uid, file and file.read()) for header, file in members}}
        print(files["home/secret"], files["home"])
        for image in store.list_images():
            store.remove_image(image.id)
        print([*directory.glob("store/trees/*/*"), *directory.glob("store/[lw]*/*")])
    """
    env_vars = {"AGENTENV_TEST_SUBORDINATE_IDS": "nobody:300000:65536" * has_subordinate_ids}
    assert run_script(source, *build_unprivileged_prefix(tmp_path), env=env_vars).splitlines() == [
        "/mark* /bin/i* /home/new /home/secret app",
        "(7, b'secret') (7, None)",
        "[]",
    ]


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting an overlay needs root")
def test_store_on_an_overlay_flattens_its_images(tmp_path, write_context):
    """This is the root file system of a trainer that runs in a container."""
    require_programs("buildah")
    write_oci_layout(tmp_path / "layout", [create_root_layer(tmp_path), create_layer(".wh.marker")])
    write_context("app", "FROM base\nRUN rm /bin/id")
    source = """
        import os, pathlib
        from agentenv.images import sources
        from agentenv_guest.system import linux
        from support.images import run_in_image
        for name in ("lower", "upper", "work", "store"):
            os.mkdir(name)
        linux.mount("overlay", "store", "overlay", 0, "lowerdir=lower,upperdir=upper,workdir=work")
        sources.import_path(pathlib.Path("layout")).add_name("base")
        for image in ("base", pathlib.Path("app")):
            print(run_in_image(image, "echo /mark* /bin/i*"), end="")
    """
    output = run_script(source, "unshare", "--mount", cwd=tmp_path)
    assert output == "/mark* /bin/id\n/mark* /bin/i*\n"


def test_concurrent_pulls_download_each_missing_layer_once(tmp_path):
    imported, shared, *own_layers = map(create_random_layer, ("imported", "shared", "one", "two"))
    sources.import_path(write_oci_layout(tmp_path / "imported", [imported]))
    with run_registry(tmp_path / "registry") as registry:
        references = [
            registry.push(
                write_oci_layout(tmp_path / manifest_format, [imported, shared, own_layer]),
                f"team/app:{manifest_format}",
                f"--format={manifest_format}",
            )
            for manifest_format, own_layer in zip(("oci", "v2s2"), own_layers, strict=True)
        ]
        first, second, repeated = resolve_concurrently([*references, references[0]])
    assert first == repeated != second
    assert list(map(registry.count_downloads, (imported, shared, *own_layers))) == [0, 1, 1, 1]
    sizes = {
        record["id"]: (record["bytes"] // MIB, record["unique_bytes"] // MIB, record["kept"])
        for record in run_image_cli("list")["images"]
    }
    assert sizes[first.id] == sizes[second.id] == (3, 1, False)


def test_archive_import_does_not_read_stored_layers(tmp_path):
    base, upper = create_random_layer("base"), create_layer("upper")
    sources.import_path(write_oci_layout(tmp_path / "base", [base]))
    layout = write_oci_layout(tmp_path / "layout", [base, upper])
    max(layout.glob("blobs/sha256/*"), key=lambda path: path.stat().st_size).unlink()
    assert len(sources.import_path(layout).list_layers()) == 2


def resolve_idle_image(tmp_path, name, idle_seconds):
    """Return an evictable image that adds 1 MiB to a shared base of 1 MiB."""
    layer_tars = [create_random_layer("base"), create_random_layer(name)]
    image = sources.resolve_image(write_oci_layout(tmp_path / name, layer_tars))
    set_idle_time(image, idle_seconds)
    return image


def set_idle_time(image, idle_seconds):
    use_time = image.get_last_use_time() - idle_seconds
    os.utime(image.directory / "version", (use_time, use_time))


def test_least_recently_used_images_are_evicted_above_the_limit(tmp_path, monkeypatch):
    reused, oldest, newest = (
        resolve_idle_image(tmp_path, str(seconds), seconds) for seconds in (900, 800, 700)
    )
    assert sources.resolve_image(tmp_path / "900") == reused
    set_idle_time(reused, 600)
    monkeypatch.setenv("AGENTENV_IMAGES_MAX_GB", str(4.5 / 1024))
    added = resolve_idle_image(tmp_path, "added", 0)
    assert set(store.list_images()) == {reused, newest, added}
    assert len(layers.list_stored_layers()) == 4
    with pytest.raises(ImageError, match=f"{oldest.id} is not in the store .* evicted"):
        sources.resolve_image(oldest.id)

    monkeypatch.setenv("AGENTENV_IMAGES_MAX_GB", "0")
    eviction.enforce_size_limit()
    assert store.list_images() == [added]  # Its caller may be about to lock it.
    monkeypatch.setenv("AGENTENV_IMAGES_MAX_GB", "20G")
    with pytest.raises(ImageError, match="AGENTENV_IMAGES_MAX_GB is '20G'"):
        eviction.enforce_size_limit()


def test_prune_keeps_images_that_are_named_imported_locked_or_saved(tmp_path):
    names = ("unused", "named", "imported", "locked", "saved")
    unused, named, imported, locked, saved = (
        resolve_idle_image(tmp_path, name, 0) for name in names
    )
    unused.unpack_tree()
    named.add_name("mine")
    assert sources.import_path(tmp_path / "imported") == imported
    (save_path := tmp_path / "run.save").touch()
    store.pin_for_save(save_path, [saved.id])
    with locked.acquire_lock():
        result = run_image_cli("prune")
    assert (result["removed"], result["freed_bytes"] // MIB) == ([unused.id], 1)
    assert [path.name for path in store.get_trees_directory().iterdir()] == [
        named.list_layers()[0].id
    ]

    save_path.unlink()
    store.remove_image("mine")
    assert set(eviction.evict_images(0)[0]) == {named, locked, saved}
    assert layers.list_stored_layers() == set(imported.list_layers())
