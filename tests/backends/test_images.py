"""Tests of `agentenv image`, with real buildah and skopeo and a registry on loopback."""

import subprocess
import tarfile

import pytest

import agentenv
from agentenv.images import store
from support.helpers import assert_no_leaks, require_backend
from support.images import (
    create_root_directory,
    export_oci_layout,
    run_image_cli,
    run_in_image,
    run_registry,
)
from support.tasks import require_programs, run_command

# The continuation line that starts with "from" must not be parsed as an instruction.
DOCKERFILE = """
FROM base AS first
RUN echo built >/output && rm /marker && : \\
  from nowhere
FROM first
ENV COLOR="deep blue"
WORKDIR /app
USER 1234:56
"""


@pytest.fixture(autouse=True)
def isolate_store(tmp_path, monkeypatch):
    require_backend("sandbox")
    monkeypatch.setenv("AGENTENV_IMAGES", str(tmp_path / "store"))
    with assert_no_leaks():
        yield
    assert not list(tmp_path.glob("store/work/*"))


@pytest.fixture
def rootfs(tmp_path):
    return create_root_directory(tmp_path / "root")


@pytest.fixture
def build_context(tmp_path):
    """A directory whose name has a space, and whose Dockerfile has a BOM and CRLF line endings."""
    (context := tmp_path / "a context").mkdir()
    (context / "Dockerfile").write_bytes(DOCKERFILE.replace("\n", "\r\n").encode("utf-8-sig"))
    return context


@pytest.fixture
def built_image_id(rootfs, build_context):
    """The id of the image that DOCKERFILE builds, which is named `app`."""
    require_programs("buildah")
    run_image_cli("import", rootfs, "--name", "base")
    return run_image_cli("build", build_context, "--name", "app")["id"]


def assert_matches_dockerfile(image):
    output = run_in_image(image, "echo $COLOR $PWD $(id -u):$(id -g) $(</output) /mark*")
    assert output == "deep blue /app 1234:56 built /mark*\n"


def test_directory_and_tar_imports_are_deduplicated_by_content(rootfs, tmp_path):
    first_import = run_image_cli("import", rootfs, "--name", "one")
    assert run_image_cli("import", rootfs, "--name", "two")["id"] == first_import["id"]
    archive = tmp_path / "root.tar.gz"
    tar_options = ["--numeric-owner", "--sort=name", "--owner=0", "--group=0"]
    subprocess.run(["tar", "-czf", archive, *tar_options, "."], cwd=rootfs, check=True)
    assert run_image_cli("import", archive)["names"] == ["one:latest", "two:latest"]
    assert run_in_image("docker.io/library/one", "echo /mark*") == "/marker\n"
    assert run_in_image(rootfs, "echo /mark*") == "/marker\n"


def test_removing_last_name_deletes_image_unless_in_use(rootfs):
    image_id = run_image_cli("import", rootfs, "--name", "one")["id"]
    store.find_image("one").add_name("two")
    assert run_image_cli("rm", "one") == {"removed": []}
    assert "Did you mean 'two" in run_image_cli("rm", "twoo:latest")["error"]
    with agentenv.make("Shell-v0", backend="sandbox", image="two"):
        assert "in use" in run_image_cli("rm", "two")["error"]
    assert run_image_cli("rm", "two") == {"removed": [image_id]}
    assert run_image_cli("list") == {"images": []}
    assert not list(store.get_trees_directory().iterdir())


def test_dockerfile_build_is_cached_and_config_is_applied(built_image_id, build_context):
    assert_matches_dockerfile("app")
    assert run_image_cli("build", build_context)["id"] == built_image_id
    (build_context / "Dockerfile").write_text("FROM base\nRUN echo build error; exit 9")
    assert "build error" in run_image_cli("build", build_context)["error"]
    assert len(run_image_cli("list")["images"]) == 2


def test_put_file_is_owned_by_image_user(built_image_id):
    with agentenv.make("Shell-v0", backend="sandbox", image="app") as env:
        env.reset()
        env.call("put_file", "note", "put")
        output = run_command(env, "echo ' and changed' >>/app/note; echo $(<note)")
        assert output == "put and changed\n"


def test_scenario_with_only_image_defaults_to_shell_env(rootfs, tmp_path):
    (scenario := tmp_path / "scenario.toml").write_text('[[environments]]\nimage = "./root"')
    with agentenv.make(scenario, backend="sandbox") as env:
        env.reset()
        assert run_command(env, "echo /mark*") == "/marker\n"


@pytest.mark.parametrize("transport", ["oci-archive", "docker-archive", "oci"])
def test_import_from_archive(built_image_id, tmp_path, transport):
    require_programs("skopeo")
    source = export_oci_layout(store.find_image("app"), tmp_path / "layout")
    archive = tmp_path / "copy"
    subprocess.run(["skopeo", "copy", "-q", f"oci:{source}", f"{transport}:{archive}"], check=True)
    run_image_cli("rm", built_image_id)
    assert_matches_dockerfile(run_image_cli("import", archive)["id"])


def test_pull_from_registry(built_image_id, tmp_path):
    layout = export_oci_layout(store.find_image("app"), tmp_path / "layout")
    run_image_cli("rm", built_image_id)
    with run_registry(tmp_path / "registry") as registry:
        reference = registry.push(layout, "team/app:1")
        assert_matches_dockerfile(reference)
        assert "manifest unknown" in run_image_cli("import", f"{reference}2")["error"]
    assert_matches_dockerfile(reference)  # The registry has stopped, so this uses the store.


def test_missing_tool_error_names_install_command(tmp_path, monkeypatch):
    (tmp_path / "Dockerfile").write_text("FROM scratch")
    monkeypatch.setenv("PATH", "/nonexistent")
    assert "sudo apt install buildah" in run_image_cli("build", tmp_path)["error"]


def test_invalid_image_sources_are_rejected(tmp_path):
    (tmp_path / "notes.tar").write_text("not a tar")
    assert "not a complete tar file" in run_image_cli("import", tmp_path / "notes.tar")["error"]
    (tmp_path / "Dockerfile").write_text("# Only a comment.\n")
    assert "has no instructions" in run_image_cli("build", tmp_path)["error"]
    assert "no file or directory" in run_image_cli("import", "./nonexistent")["error"]
    with tarfile.open(tmp_path / "empty.tar", "w") as archive:
        archive.add(tmp_path / "notes.tar", "etc/notes")
    with pytest.raises(agentenv.EnvError, match="bash cannot be started in its image"):
        run_in_image(tmp_path / "empty.tar", "true")
    with pytest.raises(agentenv.ScenarioError, match="run on an image"):
        agentenv.make("CartPole-v1", image="base")
