"""Tests of a shell's files on disk: their limit, and their recovery, forks and saves."""

import contextlib
import logging
import os
import shutil
import subprocess
import time
from functools import partial

import psutil
import pytest

import agentenv
from support.helpers import (
    TIMEOUT_SCALE,
    assert_no_leaks,
    build_unprivileged_prefix,
    kill_process,
    require_backend,
    run_script,
    start_script,
    wait_until,
)
from support.tasks import (
    BACKENDS,
    require_debian_image,
    require_programs,
    run_command,
    run_host_server,
    write_task,
)

pytestmark = pytest.mark.timeout(120 * TIMEOUT_SCALE)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="sharing layers needs root")
# A copy of more than a sixth of memory_mb cannot pass through memory in one piece.
MEMORY_MB, DISK_MB, LARGE_FILE_MB = 192, 300, 40
WRITE_FILES = f"""
    cd /root; head -c {LARGE_FILE_MB}M /dev/urandom >large; date +%N >time; secret=$(mktemp)
    mkdir -p made/sub; echo a >made/sub/file; ln made/sub/file link; ln -s missing symlink
    truncate -s 1G sparse; mkfifo fifo; chown 5:6 time; chmod 4711 time; chmod 750 /
    rm -r /usr/share/lintian /etc/motd; mv /etc/apt /etc/moved; rm -r /etc/skel; mkdir /etc/skel
"""
DESCRIBE_FILES = """
    echo $secret; sha1sum large time; stat -c %a /; ls -A /usr/share
    find /root /etc /tmp ! -type d -printf '%p %y %m %U:%G %s %n %T@ %l\\n' | sort
    find /root /etc -type d -printf '%p %m %T@\\n' | sort
"""
CREATE_REPOSITORY = """
    git init -q /repo; cd /repo; echo a >file; git add file
    git -c user.name=a -c user.email=a@example.test commit -qm first
    echo b >file; git diff >/patch; git checkout -q file; sleep 0.02
"""
SET_XATTRS = """python3 -c '
import os, struct
open("/file", "w").close(); os.setxattr("/file", "user.note", b"kept")
entries = [(1, 6, -1), (2, 4, 7), (4, 4, -1), (16, 4, -1), (32, 0, -1)]
acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
os.setxattr("/file", "system.posix_acl_access", acl)
os.setxattr("/file", "security.capability", struct.pack("<5I", 0x2000001, 1 << 10, 0, 0, 0))
'"""
PRINT_XATTRS = """python3 -c '
import os; print([(name, os.getxattr("/file", name)) for name in sorted(os.listxattr("/file"))])'"""


def make_shell(backend="sandbox", **options):
    require_backend(backend)
    config = {"command_timeout": 30 * TIMEOUT_SCALE}
    options = {"memory_mb": MEMORY_MB, "disk_mb": DISK_MB, "config": config} | options
    return agentenv.make("Shell-v0", backend=backend, start_timeout=60 * TIMEOUT_SCALE, **options)


@pytest.fixture(scope="module", params=BACKENDS)
def debian_shell(request):
    require_backend(request.param)
    image = require_debian_image()
    with assert_no_leaks(), make_shell(request.param, image=image) as env:
        yield env


@pytest.fixture(scope="module")
def host_programs_shell():
    require_programs("git", "python3")
    with make_shell() as env:
        yield env


@pytest.fixture
def env(debian_shell):
    debian_shell.reset()
    return debian_shell


@pytest.fixture
def host_env(host_programs_shell):
    host_programs_shell.reset()
    return host_programs_shell


def run_in_copies(copies, command):
    observations, *_, infos = copies.step([command] * copies.num_envs)
    assert (infos, observations["exit_code"].any()) == ({}, False), observations["output"]
    (output,) = set(observations["output"])
    return output


def save_and_load(env, path):
    with env.fork(1) as copies:
        copies.save(path)
    return agentenv.load_vec(path)


def test_large_nondeterministic_files_survive_kill_fork_restore_and_save(env, tmp_path):
    run_command(env, WRITE_FILES)
    expected = run_command(env, DESCRIBE_FILES)
    kill_process(env.status().pid)
    assert run_command(env, DESCRIBE_FILES) == expected

    changes = "echo b >>link; cat made/sub/file; perl -e 'rename(q(made), q(renamed)) or die'"
    with env.snapshot() as snapshot:
        assert run_command(env, DESCRIBE_FILES) == expected
        assert run_command(env, changes) == "a\nb\n"
        env.restore(snapshot)
    for create_copies in (partial(env.fork, 2), partial(save_and_load, env, tmp_path / "save")):
        with create_copies() as copies:
            assert run_in_copies(copies, DESCRIBE_FILES) == expected
            assert run_in_copies(copies, changes) == "a\nb\n"
    assert run_command(env, DESCRIBE_FILES) == expected


def test_kill_during_a_step_does_not_keep_its_partial_writes(env):
    run_command(env, "echo first >/log")
    with env.fork(1) as copies:
        copies.step_async(["echo second >>/log; sleep 1; cat /log"])
        time.sleep(0.5)
        kill_process(copies.status()[0].pid)
        observations, *_, infos = copies.step_wait()
        assert (observations["output"], infos) == (("first\nsecond\n",), {})


def test_files_may_exceed_memory_but_not_disk_mb(env):
    run_command(env, f"fallocate -l {DISK_MB - 20}M /first")
    assert f"disk_mb = {DISK_MB}" in env.step("head -c 200M /dev/zero >/second")[0]["output"]
    first_mb, second_mb = map(
        int, run_command_ignoring_notes(env, "du -m /first /second | cut -f1")
    )
    assert first_mb >= DISK_MB - 20
    assert first_mb + second_mb <= 1.1 * DISK_MB + 1
    assert run_command(env, "rm /second") == ""


def run_command_ignoring_notes(env, command):
    return [line for line in env.step(command)[0]["output"].splitlines() if line[0] != "["]


@pytest.mark.parametrize(
    "writer",
    [
        "exec 3>/gone; rm /gone; for n in {1..50}; do head -c 1M /dev/zero >&3; sleep 0.05; done",
        "for n in {1..50}; do head -c 1M /dev/zero >/file$n; sleep 0.05; done",
    ],
    ids=["deleted-file", "short-writers"],
)
def test_background_writer_is_stopped_between_steps(writer):
    with make_shell(disk_mb=4) as env:
        env.reset()
        run_command(env, f"({writer}; touch /finished) &>/dev/null & sleep 0.01")
        guest = psutil.Process(env.status().pid)
        wait_until(lambda: len(guest.children(recursive=True)) <= 2)  # Only init and bash.
        assert run_command_ignoring_notes(env, "[[ -e /finished ]]; echo $?")[-1] == "1"
        assert env.status().restarts == 0


def test_disk_mb_beyond_the_free_space_is_refused():
    free_mb = shutil.disk_usage(os.environ["AGENTENV_IMAGES"]).total >> 20
    with pytest.raises(agentenv.BackendError, match=rf"disk_mb = {free_mb}, .* MiB free"):
        make_shell(disk_mb=free_mb)


def test_host_without_a_local_disk_keeps_files_in_memory_or_refuses(monkeypatch, caplog):
    monkeypatch.setenv("AGENTENV_VOLUMES", "/proc/no-disk")
    with pytest.raises(agentenv.BackendError, match=r"disk_mb = 2000, .*AGENTENV_VOLUMES"):
        make_shell(disk_mb=2000)
    with make_shell() as env:
        assert f"may use only {MEMORY_MB // 2} MiB" in caplog.text
        env.reset()
        expected = run_command(env, "date +%N | tee /time")
        with env.fork(1) as copies:
            assert run_in_copies(copies, "cat /time") == expected


def test_git_index_and_extended_attributes_are_kept_in_copies(host_env, tmp_path):
    run_command(
        host_env, f"{CREATE_REPOSITORY}\n{SET_XATTRS}; git worktree add -q -b linked /linked"
    )
    expected = run_command(host_env, PRINT_XATTRS)
    assert expected.count("('") == 3
    for create_copies in (host_env.fork, lambda _: save_and_load(host_env, tmp_path / "save")):
        with create_copies(1) as copies:
            run_in_copies(copies, "git -C /linked apply --index /patch")
            assert run_in_copies(copies, f"git apply --index /patch && {PRINT_XATTRS}") == expected
    run_command(host_env, "git apply --index /patch")


def test_git_index_is_kept_after_an_edit_in_place_of_a_shared_file(host_env):
    run_command(host_env, CREATE_REPOSITORY)
    host_env.snapshot().close()
    run_command(host_env, "echo c >file; git add file; git diff-files --exit-code")
    kill_process(host_env.status().pid)
    run_command(host_env, "git diff-files --exit-code")
    with host_env.fork(1) as copies:
        run_in_copies(copies, "git diff-files --exit-code")
    run_command(host_env, "git diff-files --exit-code")


@needs_root
def test_directory_of_the_image_can_be_renamed(env):
    run_command(env, "perl -e 'rename(q(/etc/apt), q(/renamed)) or die $!'; ls /renamed/apt.conf.d")
    assert {"/etc/apt", "/renamed/sources.list"} <= set(env.call("list_changed_files"))


@needs_root
def test_forks_share_one_layer_which_is_removed_with_its_last_user(tmp_path, monkeypatch):
    def measure_volumes_mb():
        with contextlib.suppress(FileNotFoundError):  # A layer is being removed.
            return sum(path.lstat().st_blocks for path in tmp_path.rglob("*")) >> 11

    monkeypatch.setenv("AGENTENV_VOLUMES", str(tmp_path))
    with make_shell() as env:
        env.reset()
        expected = run_command(env, "head -c 8M /dev/urandom >/large; sha1sum /large")
        with env.fork(4) as copies:
            run_command(env, "touch /more")
            with env.fork(1):
                assert measure_volumes_mb() == 8
            env.reset()
            time.sleep(1.2)  # The mount server looks for unused layers each second.
            assert run_in_copies(copies, "sha1sum /large") == expected
        run_command(env, "true")  # The host now reads the new episode's checkpoint.
        wait_until(lambda: measure_volumes_mb() == 0)


@needs_root
def test_long_chain_of_snapshots_is_merged(host_env):
    for index in range(55):
        run_command(host_env, f"echo {index} >>/log")
        host_env.snapshot().close()
    assert run_command(host_env, "cat /log").split() == [str(index) for index in range(55)]
    assert (
        5 < int(run_command(host_env, "head -1 /proc/mounts | grep -o /proc/self/fd | wc -l")) < 20
    )


def test_background_process_is_named_at_once_or_left_out(host_env):
    run_command(host_env, "sleep 999 & name=$(mktemp)")
    for copy_env in (host_env.snapshot, partial(host_env.fork, 1)):
        with pytest.raises(agentenv.EnvError, match=r"sleep.*include_processes=False"):
            copy_env()
    check = "ls $name; grep -lx sleep /proc/[2-9]*/comm /proc/1?*/comm 2>/dev/null | wc -l"
    name, process_count = run_command(host_env, check).split()
    assert process_count == "1"
    with host_env.fork(2, include_processes=False) as copies:
        assert run_in_copies(copies, check).split() == [name, "0"]
    assert run_command(host_env, check).split() == [name, "1"]


def test_include_processes_is_refused_for_other_envs():
    with (
        agentenv.make("GridWorld-v0") as env,
        pytest.raises(agentenv.UsageError, match="task envs"),
    ):
        env.fork(1, include_processes=False)


def test_kill_after_a_network_request_is_exact_and_does_not_repeat_it():
    require_programs("curl")
    with run_host_server() as server, make_shell(allowed_domains=[server.address]) as env:
        env.reset()
        run_command(env, f"curl -sf {server.url}/once >/reply")
        kill_process(env.status().pid)
        assert (run_command(env, "cat /reply"), server.requests) == ("from the host", ["/once"])


@needs_root
def test_killed_mount_server_is_restarted(caplog):
    caplog.set_level(logging.WARNING)
    with make_shell() as env:
        env.reset()
        run_command(env, "echo a >/file")
        for process in psutil.Process().children(recursive=True):
            if "mount_server" in " ".join(process.cmdline()):
                kill_process(process.pid)
        with env.fork(1) as copies:
            assert run_in_copies(copies, "cat /file") == "a\n"


def test_volumes_are_removed_when_the_trainer_is_killed(tmp_path):
    require_backend("sandbox")
    source = """
        import agentenv
        env = agentenv.make("Shell-v0", backend="sandbox")
        env.reset()
        env.step("mkdir -m 0 /private; touch /private/file")
        copies = env.fork(1)
        print("ready")
        input()
    """
    with start_script(source, env={"AGENTENV_VOLUMES": str(tmp_path)}) as trainer:
        assert trainer.stdout.readline() == "ready\n"
        assert list(tmp_path.rglob("private"))
        trainer.kill()
    wait_until(lambda: not list(tmp_path.iterdir()))


@pytest.mark.skipif(os.geteuid() != 0, reason="changing user needs root")
def test_ordinary_user_gets_exact_copies_and_leaves_no_files(tmp_path):
    require_backend("sandbox")
    require_programs("git", "python3", "newuidmap")
    check = f"{PRINT_XATTRS}; cat /time; stat -c %u /owned/file"
    changes = "git apply --index /patch; perl -e 'rename(q(/repo), q(/renamed)) or die';"
    source = f"""
        import os, agentenv
        with agentenv.make("Shell-v0", backend="sandbox") as env:
            env.reset()
            env.step({CREATE_REPOSITORY + SET_XATTRS!r})
            env.step("date +%N >/time; mkdir /owned; touch /owned/file; chown -R 9 /owned")
            print(repr(env.step({check!r})[0]["output"]))
            os.kill(env.status().pid, 9)
            with env.fork(1) as copies:
                print(repr(copies.step([{changes + check!r}])[0]["output"][0]))
                os.kill(copies.status()[0].pid, 9)
        print(os.listdir(os.environ["AGENTENV_IMAGES"] + "/volumes"))
    """
    env_vars = {
        "AGENTENV_IMAGES": str(tmp_path / "images"),
        "AGENTENV_TEST_SUBORDINATE_IDS": "nobody:300000:65536",
    }
    output = run_script(source, *build_unprivileged_prefix(tmp_path), env=env_vars)
    original, copy, remaining_files = output.splitlines()
    assert original[:-1].endswith(r"\n9\n"), original
    assert (copy, remaining_files) == (original, "[]")


@needs_root
def test_full_host_disk_is_a_declared_fault_and_is_freed(tmp_path):
    require_backend("sandbox")
    require_programs("mkfs.ext4")
    disk_image, mount_point = tmp_path / "disk", tmp_path / "volumes"
    mount_point.mkdir()
    subprocess.run(["mkfs.ext4", "-q", "-m0", disk_image, "100M"], check=True, capture_output=True)
    source = f"""
        import shutil, subprocess, agentenv
        subprocess.run(["mount", "-o", "loop", "{disk_image}", "{mount_point}"], check=True)
        with agentenv.make_vec("Shell-v0", 2, backend="sandbox", disk_mb=60) as envs:
            envs.reset()
            envs.step(["fallocate -l 50M /file", "true"])
            *_, infos = envs.step(["true", "head -c 55M /dev/zero >/file"])
            print(infos["_fault"].tolist(), "AGENTENV_VOLUMES" in infos["fault"][1])
            print(shutil.disk_usage("{mount_point}").free >> 20)
            envs.reset()  # The first env's timer may have seen the full disk too.
            subprocess.run(["cp", "/dev/zero", "{mount_point}/other"], stderr=subprocess.DEVNULL)
            print(envs.step(["echo a >/new"] * 2)[-1]["_fault"].tolist())
    """
    env_vars = {"AGENTENV_VOLUMES": str(mount_point)}
    faults, free_mb, later_faults = run_script(
        source, "unshare", "--mount", env=env_vars
    ).splitlines()
    assert faults == "[False, True] True"
    assert int(free_mb) > 20
    assert later_faults == "[True, True]"  # A write that fails for others' sake is not the agent's.


def test_disk_limit_never_removes_earlier_data():
    with make_shell(image=require_debian_image(), disk_mb=12) as env:
        env.reset()
        count_files = "find /usr -type f -size +0 | wc -l"
        expected = run_command(env, count_files)
        if os.geteuid() == 0:  # This is a rename, which writes nothing.
            assert run_command(env, "mv /usr/share /usr/moved; sleep 1.2") == ""
        run_command(env, "echo kept >/source; head -c 2M /dev/zero >/data; sleep 1.2")
        env.step(
            "fallocate -l 30M /build; echo more >>/source; chmod +x /data; chmod -R g+w /usr/sbin"
        )
        sizes = run_command_ignoring_notes(env, f"stat -c %s /source /data /build; {count_files}")
        assert sizes[:2] == ["10", str(2 << 20)]
        assert int(sizes[2]) < 12 << 20
        assert sizes[3] == expected.strip()


def test_replay_after_a_snapshot_matches_a_loaded_copy(host_env, tmp_path):
    run_command(host_env, "mkdir /made; echo a >/made/file; rm /etc/group")
    with host_env.fork(1) as copies:
        run_in_copies(copies, "echo b >>/made/file")
        time.sleep(0.5)  # The next step is followed by a periodic checkpoint.
        run_in_copies(copies, "true")
        run_in_copies(copies, "sleep 999 &>/dev/null & echo c >>/made/file")
        copies.save(tmp_path / "save")
    with agentenv.load_vec(tmp_path / "save") as loaded:
        assert run_in_copies(loaded, "cat /made/file; kill $!") == "a\nb\nc\n"


@pytest.mark.parametrize("command", ["mv /usr/bin/bash /moved", "ipcmk -M 4096"])
def test_fork_that_cannot_restart_the_shell_leaves_the_original_intact(env, command):
    run_command(env, f"name=$(mktemp); {command}")
    expected = run_command(env, "echo $name; ipcs -m")
    with contextlib.suppress(agentenv.EnvError), env.fork(1) as copies:
        assert run_in_copies(copies, "echo $name; ipcs -m") == expected
    assert run_command(env, "echo $name; ipcs -m") == expected


def test_fork_before_the_first_step_has_the_files_of_the_setup_script(tmp_path):
    write_task(tmp_path, "true", "[[steps]]\nname = 'only'")
    (workdir := tmp_path / "steps/only/workdir").mkdir(parents=True)
    (workdir.parent / "instruction.md").write_text("Do it.")
    (workdir / "setup.sh").write_text("date +%N >/secret")
    with make_shell(config={"task": tmp_path}) as env:
        env.reset()
        with env.fork(1) as copies:
            assert run_in_copies(copies, "cat /secret") == run_command(env, "cat /secret")


def test_reset_removes_a_large_tree(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENTENV_VOLUMES", str(tmp_path))
    with make_shell() as env:
        env.reset()
        run_command(env, "touch file-{1..200}")
        assert len(list(tmp_path.rglob("file-*"))) == 200
        env.reset()
        wait_until(lambda: not list(tmp_path.rglob("file-*")))
