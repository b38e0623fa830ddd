"""The conformance suite that every backend must pass. A backend's tests share its guests."""

import os
import random
import socket
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import agentenv
from agentenv_guest.system.changed_files import MAX_DEPTH
from support.envs import ControlledEnv, EnvAction, try_call
from support.helpers import (
    TIMEOUT_SCALE,
    assert_no_leaks,
    assert_same,
    kill_process,
    require_backend,
)
from support.tasks import BACKENDS

pytestmark = [pytest.mark.smoke, pytest.mark.timeout(120 * TIMEOUT_SCALE)]
STEP_TIMEOUT = max(8, 6 * TIMEOUT_SCALE)  # An emulated microVM is slow to fill its memory.
# The watchdog polls less often on a host with many processes, such as parallel test suites.
WATCHDOG_WAIT_SECONDS = 0.75 * STEP_TIMEOUT
MEMORY_MB, DISK_MB, MAX_PROCESSES = 256, 32, 48
NOOP_ACTIONS = np.array([EnvAction.NOOP] * 2)


@pytest.fixture(scope="module", params=["process", *BACKENDS])
def backend_setup(request, tmp_path_factory):
    """Two guests on one backend, their project and run directories, and a file outside both."""
    require_backend(request.param)
    project_directory = tmp_path_factory.mktemp("project")
    (project_directory / "level.txt").write_text("a level")
    (project_directory / ".env").write_text("a secret")
    (secret_path := tmp_path_factory.mktemp("elsewhere") / "key").write_text("a secret")
    run_directory = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch, assert_no_leaks():
        patch.chdir(project_directory)
        patch.setenv("CLOUD_TOKEN", "a secret")
        patch.setenv("TZ", "Asia/Tokyo")
        with agentenv.make_vec(
            ControlledEnv,
            2,
            backend=request.param,
            memory_mb=MEMORY_MB,
            disk_mb=DISK_MB,
            max_processes=MAX_PROCESSES,
            max_restarts=100,
            step_timeout=STEP_TIMEOUT,
            start_timeout=60 * TIMEOUT_SCALE,
            env_vars={"GREETING": "it's $HOME; `ok`"},
            run_dir=run_directory,
            mounts={} if request.param == "process" else {"/mounted/project": project_directory},
        ) as envs:
            yield SimpleNamespace(
                envs=envs,
                backend=request.param,
                project_directory=project_directory,
                secret_path=secret_path,
                run_directory=run_directory,
            )


@pytest.fixture
def envs(backend_setup):
    backend_setup.envs.reset(seed=0)
    return backend_setup.envs


def call_in_first_guest(envs, function):
    """Call `function` in the first guest only, and return its result."""
    envs.set_attr("pending_function", [function, None])
    return envs.get_attr("pending_function")[0]


def test_results_match_sync_vector_env(envs):
    reference = SyncVectorEnv([ControlledEnv] * 2)
    assert_same(envs.reset(seed=7), reference.reset(seed=7))
    for actions in ([0, 1], [1, 0], [0, 0], [1, 1], [0, 0]):
        assert_same(envs.step(np.array(actions)), reference.step(np.array(actions)))


def test_status_reports_backend_and_live_pids(backend_setup, envs):
    statuses = envs.status()
    states = [(status.state, status.backend) for status in statuses]
    assert states == [("running", backend_setup.backend)] * 2
    assert len({status.pid for status in statuses if os.path.exists(f"/proc/{status.pid}")}) == 2


def test_large_array_round_trips(envs):
    array = np.random.default_rng(0).integers(0, 255, 3 << 20, np.uint8)
    for echoed in envs.call("run_function", lambda value: value[::-1], array):
        assert_same(echoed, array[::-1])


def test_clones_have_distinct_entropy_and_correct_clock(envs):
    envs.step(np.array([EnvAction.EXIT] * 2))
    start_time = time.time()
    first, second = envs.call(
        "run_function", lambda: (os.urandom(8), np.random.default_rng().random(), time.time())
    )
    assert first[0] != second[0] and first[1] != second[1]
    for *_, guest_time in (first, second):
        assert start_time - TIMEOUT_SCALE < guest_time < time.time() + 1


def test_global_rngs_differ_by_guest_and_are_reproducible_by_seed(envs):
    def sample_generators(seed):
        envs.reset(seed=seed)
        return envs.call("run_function", lambda: (random.random(), np.random.random()))

    first, second = sample_generators(1)
    assert len({*first, *second}) == 4
    assert sample_generators(1) == (first, second) != sample_generators(5)


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (EnvAction.EXIT, "exited with status 3"),
        (EnvAction.SEGFAULT, "SIGSEGV"),
        (EnvAction.HANG, "did not answer within"),
        (EnvAction.WRITE_GARBAGE, "garbage"),
    ],
)
def test_fault_is_reported_and_restarts_only_its_guest(envs, action, cause):
    reference = SyncVectorEnv([ControlledEnv] * 2)
    last_observations, _ = reference.reset(seed=0)
    before = envs.status()

    observations, rewards, terminated, truncated, info = envs.step(
        np.array([action, EnvAction.NOOP])
    )
    assert cause in info["fault"][0] and info["_fault"].tolist() == [True, False]
    assert_same(observations, np.array([last_observations[0], reference.step(NOOP_ACTIONS)[0][1]]))
    assert rewards.tolist() == [0, 1]
    assert truncated.tolist() == [True, False]
    assert not terminated.any()

    assert envs.step(NOOP_ACTIONS)[0][:, 0].tolist() == [0, 2]
    after = envs.status()
    assert after[0].restarts > before[0].restarts and after[0].pid != before[0].pid
    assert after[1] == before[1]


def test_killed_guest_is_recovered_exactly(envs):
    reference = SyncVectorEnv([ControlledEnv] * 2)
    reference.reset(seed=0)
    for actions in ([0, 1], [1, 0], [0, 0]):
        before = envs.status()[0]
        kill_process(before.pid)
        assert_same(envs.step(np.array(actions)), reference.step(np.array(actions)))
        after = envs.status()[0]
        assert after.restarts == before.restarts + 1 and "SIGKILL" in after.last_fault


@pytest.mark.cgroup_v2
def test_forks_and_snapshots_have_private_memory_and_files(envs):
    def create_state():
        os.makedirs("logs/old")
        os.symlink("log", "logs/latest")
        os.unlink("level.txt")
        # Neither pickling nor a replay would preserve these attributes.
        os.log_file = open("logs/log", "w", buffering=1)  # noqa: SIM115
        os.log_file.write("initial ")
        os.random_token = os.urandom(8)
        return os.random_token

    def append_to_log(word):
        os.log_file.write(word)
        os.log_file.flush()
        return os.random_token, Path("logs/latest").read_text(), os.path.exists("level.txt")

    token = call_in_first_guest(envs, create_state)
    envs.set_attr("append_to_log", append_to_log)
    with envs.snapshot(0) as snapshot, envs.fork(2, env_ids=0) as group:
        assert_same(group.step(NOOP_ACTIONS)[0], envs.step(NOOP_ACTIONS)[0][[0, 0]])
        group.set_attr(
            "pending_function", [partial(append_to_log, "left"), partial(append_to_log, "right")]
        )
        expected = [(token, f"initial {word}", False) for word in ("left", "right", "again")]
        assert list(group.get_attr("pending_function")) == expected[:2]
        envs.restore(snapshot)
        assert envs.call("append_to_log", "again") == (expected[2],) * 2
    envs.step(np.array([EnvAction.EXIT] * 2))  # The next test gets new guests.


def test_log_contains_escaped_output_of_exited_guest(envs, caplog):
    envs.step(np.array([EnvAction.EXIT, EnvAction.NOOP]))
    assert "exited with status 3" in caplog.text and r"last words \x1b[2J" in caplog.text


def test_large_output_does_not_block_and_is_truncated_in_log(envs, caplog):
    for _ in range(3):
        assert "fault" not in envs.step(np.array([EnvAction.FLOOD_STDOUT] * 2))[-1]
    envs.step(np.array([EnvAction.EXIT, EnvAction.NOOP]))
    assert "last words" in caplog.text and len(caplog.text) < 1 << 16


def test_guest_inherits_only_allowed_env_vars(envs):
    env_vars, _ = envs.call("run_function", lambda: dict(os.environ))
    assert (env_vars["GREETING"], env_vars["TZ"]) == ("it's $HOME; `ok`", "Asia/Tokyo")
    assert "a secret" not in env_vars.values()


def test_guest_reads_project_but_not_dotfiles_or_outside_files(backend_setup, envs):
    def read_in_guest(path):
        return envs.call("run_function", try_call, lambda: Path(path).read_text())[0]

    assert (
        read_in_guest("level.txt")
        == read_in_guest(backend_setup.project_directory / "level.txt")
        == "a level"
    )
    for hidden_path in (
        ".env",
        backend_setup.project_directory / ".env",
        backend_setup.secret_path,
    ):
        assert read_in_guest(hidden_path) in ("FileNotFoundError", "PermissionError")


def test_guest_cannot_read_the_trainers_initial_environment(envs):
    def read_entries(trainer_pid):
        paths = [Path(f"/proc/{pid}/environ") for pid in (trainer_pid, os.getppid(), "self")]
        return [entry for path in paths for entry in try_call(path.read_text).split("\0")]

    # That file has only what was passed to exec, so a variable that a test sets is never in it.
    initial_entries = Path("/proc/self/environ").read_text().split("\0")
    guest_names = call_in_first_guest(envs, lambda: list(os.environ))
    secrets = {entry for entry in initial_entries if entry.split("=")[0] not in ["", *guest_names]}
    assert secrets and secrets <= set(read_entries(os.getpid()))
    assert secrets.isdisjoint(call_in_first_guest(envs, partial(read_entries, os.getpid())))


def test_guest_cannot_modify_host_files(backend_setup, envs):
    library_path = Path(np.__file__).with_name("written-by-a-test")
    for path in (
        backend_setup.project_directory / "level.txt",
        backend_setup.project_directory / "new.txt",
        backend_setup.secret_path,
        library_path,
    ):
        envs.call("run_function", try_call, lambda path=path: path.write_text("changed"))
    envs.call("run_function", try_call, os.unlink, backend_setup.secret_path)
    assert (backend_setup.project_directory / "level.txt").read_text() == "a level"
    assert backend_setup.secret_path.read_text() == "a secret"
    assert not (backend_setup.project_directory / "new.txt").exists() and not library_path.exists()


def test_written_files_are_private_and_copied_to_run_directory(backend_setup, envs):
    def write_video():
        os.makedirs("videos")
        Path("videos/take.txt").write_text("take one")

    call_in_first_guest(envs, write_video)
    assert envs.call("run_function", lambda: os.path.exists("videos/take.txt")) == (True, False)
    envs.step(np.array([EnvAction.EXIT, EnvAction.NOOP]))
    (artifact_path,) = backend_setup.run_directory.glob("files/env-0*/videos/take.txt")
    assert artifact_path.read_text() == "take one"


def test_files_beyond_max_depth_are_logged_and_skipped(backend_setup, envs, caplog):
    def create_deep_tree():
        working_directory = os.getcwd()
        for depth in range(1, 1100):  # This exceeds Python's recursion limit.
            if depth in (MAX_DEPTH, MAX_DEPTH + 1):
                Path(f"depth-{depth}").touch()
            os.mkdir("d")
            os.chdir("d")
        os.chmod("..", 0o500)
        os.chdir(working_directory)

    call_in_first_guest(envs, create_deep_tree)
    envs.step(np.array([EnvAction.EXIT, EnvAction.NOOP]))
    copied_names = [path.name for path in backend_setup.run_directory.rglob("depth-*")]
    assert copied_names == [f"depth-{MAX_DEPTH}"]
    assert f"more than {MAX_DEPTH} deep" in caplog.text


def test_symlinks_to_host_files_are_not_copied(backend_setup, envs):
    def write_files():
        os.mkdir("links")
        os.symlink(secret_path, "links/to-file")
        os.symlink(secret_path.parent, "links/to-directory")
        Path("links/regular").write_text("from the guest")

    secret_path = backend_setup.secret_path
    call_in_first_guest(envs, write_files)
    envs.step(np.array([EnvAction.EXIT, EnvAction.NOOP]))
    (output_directory,) = backend_setup.run_directory.glob("files/env-0*/links")
    assert [path.name for path in output_directory.iterdir()] == ["regular"]
    assert (output_directory / "regular").read_text() == "from the guest"


@pytest.mark.parametrize("kind", ["tcp", "udp", "path", "abstract"])
def test_guest_cannot_connect_to_host_listeners(backend_setup, envs, kind):
    family = socket.AF_INET if kind in ("tcp", "udp") else socket.AF_UNIX
    socket_type = socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM
    unix_addresses = {"path": "listener.sock", "abstract": f"\0agentenv-test-{os.getpid()}"}

    def send_message(address):
        with socket.socket(family, socket_type) as client:
            client.connect(address)
            client.send(b"hello")

    def receive_message(listener):
        if kind == "udp":
            listener.recv(9)
        else:
            listener.accept()[0].close()

    with socket.socket(family, socket_type) as listener:
        listener.bind(unix_addresses.get(kind, ("127.0.0.1", 0)))
        listener.setblocking(False)
        if kind != "udp":
            listener.listen()
        address = listener.getsockname()
        envs.call("run_function", try_call, send_message, address)
        with pytest.raises(BlockingIOError):
            receive_message(listener)
        send_message(address)
        receive_message(listener)


def test_guest_cannot_send_to_host_socket_through_socketpair(envs):
    def send_message(socket_type, path):
        sender, peer = socket.socketpair(type=socket_type)
        with sender, peer:
            sender.sendto(b"hello", path)

    with (
        tempfile.TemporaryDirectory(dir="/tmp") as directory,  # A socket's path must be short.
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener,
    ):
        listener.bind(path := f"{directory}/listener")
        listener.setblocking(False)
        for socket_type in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            envs.call("run_function", try_call, send_message, socket_type, path)
            with pytest.raises(BlockingIOError):
                listener.recv(9)
            send_message(socket_type, path)
            assert listener.recv(9) == b"hello"


def test_guest_cannot_signal_trainer_or_other_guest(backend_setup, envs):
    from agentenv_guest.system import landlock

    if backend_setup.backend == "process" and landlock.get_abi_version() < 6:
        pytest.skip("signals are confined from Landlock version 6 (Linux 6.12)")
    for pid in (os.getpid(), envs.status()[1].pid):
        error_name = call_in_first_guest(envs, lambda pid=pid: try_call(os.kill, pid, 0))
        assert error_name in ("ProcessLookupError", "PermissionError")


# Each test uses a fixed amount slightly over its limit, so a broken limit cannot harm the host.


@pytest.mark.cgroup_v2
def test_memory_limit_is_enforced(envs):
    def allocate_memory():
        blocks = [b"x" * (16 << 20) for _ in range(MEMORY_MB * 3 // 2 // 16)]
        time.sleep(WATCHDOG_WAIT_SECONDS)
        return len(blocks)

    with pytest.raises(agentenv.EnvError, match=f"out of memory .memory_mb = {MEMORY_MB}"):
        call_in_first_guest(envs, allocate_memory)


@pytest.mark.cgroup_v2
def test_disk_limit_is_enforced(envs):
    def fill_disk():
        try:
            Path("filler").write_bytes(bytes((DISK_MB + 4) << 20))
        finally:
            os.unlink("filler")

    assert call_in_first_guest(envs, lambda: try_call(fill_disk)) == "OSError"


@pytest.mark.cgroup_v2
def test_process_limit_is_enforced(envs):
    def spawn_processes():
        children = []
        try:
            while len(children) < MAX_PROCESSES + 8:
                children.append(subprocess.Popen(["sleep", "600"]))
            time.sleep(WATCHDOG_WAIT_SECONDS)
        finally:
            for child in children:
                child.kill()
                child.wait()

    try:
        assert call_in_first_guest(envs, lambda: try_call(spawn_processes)) == "BlockingIOError"
    except agentenv.EnvError as error:
        assert "too many processes" in str(error)


def test_mount_is_read_only(backend_setup, envs):
    if backend_setup.backend == "process":
        pytest.skip("mounts need a mount namespace")
    level_path = Path("/mounted/project/level.txt")
    assert envs.call("run_function", level_path.read_text) == ("a level",) * 2
    assert envs.call("run_function", try_call, level_path.write_text, "changed") == ("OSError",) * 2
