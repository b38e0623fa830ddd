"""Guests cannot read what an engine stores, and an error about a hidden file explains itself."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import agentenv
from agentenv.images.file_view_builder import build_file_view
from support.envs import ControlledEnv, EnvAction
from support.file_envs import write_file
from support.helpers import PROJECT_ROOT, TIMEOUT_SCALE, require_backend

pytestmark = pytest.mark.timeout(120 * TIMEOUT_SCALE)


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "project/checkpoints").mkdir(parents=True)
    (directory / "level").write_text("a level")
    monkeypatch.chdir(directory.parent)
    return directory.parent


def list_readable(paths):
    readable_paths = []
    for path in paths:
        try:
            if Path(path).read_bytes():
                readable_paths.append(path)
        except OSError:
            pass
    return readable_paths


def store_earlier_run(directory):
    old_save_path = min((PROJECT_ROOT / "tests/data").rglob("*.save"))
    shutil.copyfile(old_save_path, directory / "checkpoints/old.bin")
    with agentenv.make(ControlledEnv, backend="process", run_dir=directory / "earlier") as env:
        env.call("run_function", write_file, "output", b"output")


@pytest.mark.parametrize(
    "backend", ["process", "sandbox", pytest.param("firecracker", marks=pytest.mark.firecracker)]
)
def test_stored_files_in_project_are_hidden(backend, project_directory, monkeypatch):
    require_backend(backend)
    monkeypatch.setenv("AGENTENV_IMAGES", str(project_directory / "images"))
    write_file("images/layer", b"an image")
    store_earlier_run(project_directory)
    mounts = {} if backend == "process" else {"/mounted": project_directory}
    options = {"start_timeout": 60 * TIMEOUT_SCALE, "step_timeout": 30 * TIMEOUT_SCALE}
    with agentenv.make_vec(
        ControlledEnv, 1, backend=backend, run_dir="run", mounts=mounts, memory_mb=256, **options
    ) as envs:
        envs.reset(seed=0)
        envs.call("run_function", write_file, "output", b"output")
        envs.step([EnvAction.EXIT])
        for path in ("a.save", "checkpoints/old.bin", "new/b.save"):
            envs.save(path)
        assert Path("run/files/env-0/output").exists()
        host_paths = [path for path in Path().rglob("*") if path.is_file()]
        for root in (project_directory, *mounts):
            guest_paths = [f"{root}/{path}" for path in host_paths]
            (readable_paths,) = envs.call("run_function", list_readable, guest_paths)
            assert readable_paths == [f"{root}/checkpoints/level"]


def test_stored_files_in_mount_are_hidden_and_reported(tmp_path, caplog):
    require_backend("sandbox")
    write_file(level_path := tmp_path / "data/checkpoints/level", b"a level")
    store_earlier_run(data_directory := tmp_path / "data")
    options = {"mounts": {"/data": data_directory}, "run_dir": data_directory / "run"}
    with agentenv.make_vec(ControlledEnv, 1, backend="sandbox", **options) as envs:
        envs.reset(seed=0)
        with pytest.raises(agentenv.SaveError, match=r"data is in `mounts`"):
            envs.save(data_directory / "a.save")
        host_paths = [path for path in data_directory.rglob("*") if path.is_file()]
        assert any(path.match("run/records/*/run.json") for path in host_paths)
        guest_paths = [f"/{path.relative_to(tmp_path)}" for path in host_paths]
        assert envs.call("run_function", list_readable, guest_paths) == (
            [f"/{level_path.relative_to(tmp_path)}"],
        )
    assert "hidden: checkpoints/old.bin, earlier/" in caplog.text


@pytest.mark.parametrize(("backend", "is_logged"), [("sandbox", True), ("process", False)])
def test_save_that_cannot_be_hidden_is_logged(backend, is_logged, monkeypatch, caplog):
    def reject_attribute(*arguments):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    require_backend(backend)
    monkeypatch.setattr(os, "setxattr", reject_attribute)
    with agentenv.make_vec(ControlledEnv, 1, backend=backend) as envs:
        envs.reset(seed=0)
        envs.save("a.save")
    assert ("guests can read" in caplog.text) == is_logged


def test_user_directories_with_engine_names_stay_visible(project_directory):
    for path in ("files/a", "records/b/c.json"):
        write_file(path, b"data")
    entries = build_file_view().walk_source(str(project_directory))
    assert all(is_visible for _, is_visible in entries)


@pytest.mark.parametrize("backend", ["process", "sandbox"])
def test_error_about_hidden_file_names_path_and_mounts(backend, tmp_path, caplog):
    class ReadingEnv(ControlledEnv):
        def reset(self, *, seed=None, options=None):
            if options:
                Path(options["path"]).read_text()
            return super().reset(seed=seed)

        def step(self, action):
            try:
                Path("../data/level").read_text()
            except OSError as error:
                raise RuntimeError("no level") from error

    require_backend(backend)
    write_file(path := tmp_path / "data/level", b"a level")
    hint = f"{path} exists on the host, but guests cannot access it. "
    hint += "To read it, add its directory to `mounts`"
    with pytest.raises(agentenv.EnvError) as error_info:
        agentenv.make(path.read_text, backend=backend)
    assert hint in str(error_info.value)
    with agentenv.make(ReadingEnv, backend=backend, max_restarts=2) as env:
        env.reset(seed=0)
        *_, info = env.step(0)
        assert hint in caplog.text
        assert "on the host" not in info["fault"]  # A policy may pass this text to a guest.
        with pytest.raises(agentenv.EnvError) as error_info:
            env.reset(options={"path": str(path)})
        assert hint in str(error_info.value)
    with pytest.raises(agentenv.EnvError) as error_info:
        agentenv.make(Path("missing").read_text, backend=backend)
    assert "mounts" not in str(error_info.value)
    with pytest.raises(agentenv.EnvError, match="data exists on the host, but not in guests"):
        agentenv.make(Path("../data/new").touch, backend=backend)
