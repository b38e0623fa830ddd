"""What envs write reaches the run directory: all of it, and once."""

import os
import tempfile
from pathlib import Path

import gymnasium
import pytest

import agentenv
from agentenv.backends.artifact_store import FileOrigin
from agentenv.backends.artifacts import ArtifactDirectory, ArtifactWriter
from agentenv.backends.fork_client import closing_fds
from agentenv_guest.system.changed_files import ChangedFiles
from support.envs import ControlledEnv, EnvAction
from support.file_envs import LoggingEnv, LoggingEnvWithHooks, write_file
from support.helpers import TIMEOUT_SCALE, kill_process, make_vec, require_backend

pytestmark = pytest.mark.timeout(120 * TIMEOUT_SCALE)
BACKENDS = ["process", "sandbox"]
FIRECRACKER = pytest.param("firecracker", marks=pytest.mark.firecracker)


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "project").mkdir()
    monkeypatch.chdir(directory)
    return directory


def read_files(run_directory):
    root = Path(run_directory, "files")
    paths = (path for path in root.rglob("*") if path.is_file())
    return {str(path.relative_to(root)): path.read_bytes() for path in paths}


def read_rows(run_directory):
    """Return the first column of each stored log."""
    return {
        path: [line.split(",")[0] for line in content.decode().split()]
        for path, content in read_files(run_directory).items()
        if path.endswith(".csv")
    }


def list_rows(*ranges):
    return ["row", *(str(number) for numbers in ranges for number in numbers)]


def run_steps(envs, step_count):
    for _ in range(step_count):
        assert "fault" not in envs.step([EnvAction.NOOP] * envs.num_envs)[-1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_files_outside_working_directory_are_copied(backend, tmp_path):
    def write_temporary_file():
        os.write(tempfile.mkstemp()[0], b"temporary")

    require_backend(backend)
    expected_paths = {"~/results/a": Path.home() / "results/a", "../logs/b": tmp_path / "logs/b"}
    if backend != "process":  # It has no private view of absolute paths.
        expected_paths |= {path: path for path in ("/tmp/chosen/c", "/results/d")}
    with agentenv.make(ControlledEnv, backend=backend, run_dir="run") as env:
        for path in (*expected_paths, "~/.cache/library/e"):
            env.call("run_function", write_file, path, path.encode())
        env.call("run_function", write_temporary_file)
    assert read_files("run") == {
        f"env-0/_root{host_path}": path.encode() for path, host_path in expected_paths.items()
    }


def test_working_directory_under_an_unexported_directory_is_exported(tmp_path):
    write_file(tmp_path / "layer/run/shm/project/log", b"row")
    with closing_fds(os.open(tmp_path, os.O_RDONLY)) as (root_fd,):
        changed_files = ChangedFiles(root_fd, {"layer": "/"}, "/run/shm/project")
        assert [path for path, _, _ in changed_files] == ["log"]


def test_file_in_another_source_directory_is_copied(tmp_path, monkeypatch):
    require_backend("sandbox")
    monkeypatch.syspath_prepend(tmp_path)
    with agentenv.make(ControlledEnv, backend="sandbox", run_dir="run") as env:
        env.call("run_function", write_file, "../logs/a", b"row")
        with env.fork(1) as forks:
            assert forks.call("run_function", Path("../logs/a").read_bytes) == (b"row",)
    assert read_files("run") == {f"env-0/_root{tmp_path}/logs/a": b"row"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_restores_and_forks_store_each_version_once(backend):
    require_backend(backend)
    level = bytes(1 << 20)
    with agentenv.make_vec(ControlledEnv, 1, backend=backend, run_dir="run") as envs:
        envs.reset(seed=0)
        envs.call("run_function", write_file, "level", level)
        envs.call("run_function", write_file, "note", b"in the snapshot\n")
        with envs.snapshot() as snapshot:
            for _ in range(5):
                envs.call("run_function", write_file, "note", b"in a branch\n")
                envs.call("run_function", write_file, "video", b"\0 in a branch")
                envs.restore(snapshot)
        with envs.fork(2) as forks:
            forks.call("run_function", write_file, "level", level)
    assert read_files("run") == {
        "env-0/level": level,
        "env-0/note": b"in a branch\n",
        "env-0/video": b"\0 in a branch",
        "env-0.2/note": b"in the snapshot\n",
    }


@pytest.mark.parametrize("backend", [*BACKENDS, FIRECRACKER])
def test_log_has_each_row_once_after_kill_restore_and_fork(backend, tmp_path):
    require_backend(backend)
    options = {"start_timeout": 60 * TIMEOUT_SCALE, "step_timeout": 30 * TIMEOUT_SCALE}
    with agentenv.make_vec(
        LoggingEnv,
        1,
        config={"buffering": -1},
        backend=backend,
        run_dir="run",
        memory_mb=256,
        **options,
    ) as envs:
        envs.reset(seed=0)
        envs.call("run_function", write_file, "../outside.csv", b"row\n")
        run_steps(envs, 3)
        kill_process(envs.status()[0].pid)
        run_steps(envs, 2)
        with envs.snapshot() as snapshot:
            run_steps(envs, 2)
            envs.restore(snapshot)
        run_steps(envs, 1)
        kill_process(envs.status()[0].pid)
        run_steps(envs, 2)
        with envs.fork(1) as forks:
            run_steps(forks, 1)
    assert read_rows("run") == {
        "env-0/log.csv": list_rows(range(1, 8), range(6, 9)),
        f"env-0/_root{tmp_path}/outside.csv": ["row"],
        "fork-1-0/log.csv": ["9"],
    }


def test_log_has_each_row_once_after_recovery_from_serialized_state():
    with make_vec(LoggingEnvWithHooks, 1, run_dir="run") as envs:
        envs.reset(seed=0)
        run_steps(envs, 20)
        with envs.snapshot() as snapshot:
            envs.restore(snapshot)
        run_steps(envs, 10)
        kill_process(envs.status()[0].pid)
        run_steps(envs, 2)
    rows = [row for log_rows in read_rows("run").values() for row in log_rows]
    assert rows == list_rows(range(1, 33))


def test_loaded_env_continues_its_own_log():
    for step_count in (2, 12):  # The first run is unrelated, and takes the directory `env-0`.
        with make_vec(LoggingEnv, 1, config={"has_timestamps": True}, run_dir="run") as envs:
            envs.reset(seed=0)
            run_steps(envs, step_count)
            envs.save("a.save")
    for run_directory in ("run", "other"):
        with agentenv.load_vec("a.save", run_dir=run_directory) as envs:
            run_steps(envs, 3)
    assert read_rows("run") == {
        "env-0/log.csv": list_rows(range(1, 3)),
        "env-0.2/log.csv": list_rows(range(1, 16)),
    }
    assert read_rows("other") == {"env-0/log.csv": list_rows(range(1, 16))}


@pytest.mark.parametrize(
    ("before_crash", "after_replay", "expected"),
    [
        (b"h\n1\n2\n3\n", b"h\n3\n", {"env/log": b"h\n1\n2\n3\n4\n"}),
        (b"h\n1\n2\n3\n4\n", b"h\n3\n", {"env/log": b"h\n1\n2\n3\n4\n"}),  # It died in a step.
        (b"h\n1\n2\n", b"h\n2\n3\n", {"env/log": b"h\n1\n2\n3\n4\n"}),  # Row 3 was in a buffer.
        (b"\0\n1\n", b"\0\n3\n", {"env/log": b"\0\n1\n", "env.2/log": b"\0\n3\n4\n"}),
    ],
)
def test_partial_replay_is_aligned_with_stored_log(before_crash, after_replay, expected, tmp_path):
    def send_file(content):
        with writer.receive("log", len(content)) as destination:
            destination.write(content)

    writer = ArtifactWriter(ArtifactDirectory(tmp_path), "env", max_bytes=1 << 20)
    send_file(before_crash)
    with writer.store.inherit_files(FileOrigin.PARTIAL_RECOVERY):
        send_file(after_replay)
    send_file(after_replay + b"4\n")
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("backend", [*BACKENDS, FIRECRACKER])
def test_env_has_a_serialized_state_until_it_writes_a_file(backend, tmp_path, caplog):
    class Counter(gymnasium.Wrapper):
        def write_file(self):
            Path("count.txt").write_text("1")

    require_backend(backend)
    options = {"backend": backend, "journal_mb": 0, "start_timeout": 60 * TIMEOUT_SCALE}
    with agentenv.make_vec(lambda: Counter(gymnasium.make("GridWorld-v0")), 1, **options) as envs:
        envs.reset(seed=0)
        envs.save(tmp_path / "before.save")
        assert "saved without its state" not in caplog.text
        envs.call("write_file")
        envs.save(tmp_path / "after.save")
        assert "it has written files" in caplog.text
