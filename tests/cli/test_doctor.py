"""Tests of `agentenv doctor`. Each test has private temporary, cache and image directories."""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import agentenv
from agentenv.backends import cgroups
from agentenv.backends.firecracker import release
from agentenv.backends.processes import Process, read_stat
from agentenv.cli.doctor import CHECK_NAMES
from agentenv.doctor import guest_checks, host_checks, probes
from agentenv.doctor.capacity import check_limit, estimate_capacity
from agentenv.doctor.stale_files import find_stale_directories
from agentenv.images import kernel
from agentenv.scheduler import admission, plan
from agentenv.scheduler.admission import HostCapacity
from agentenv.utils import lock_files
from support.helpers import (
    TIMEOUT_SCALE,
    build_unprivileged_prefix,
    kill_process,
    require_backend,
    start_script,
    wait_until,
)
from support.tasks import require_programs

pytestmark = pytest.mark.timeout(120 * TIMEOUT_SCALE)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="this needs root")
PROBE_TIMEOUT_TARGET = "agentenv.backends.firecracker.backend.PROBE_TIMEOUT"
# Starts a daemon in a guest and prints its pid. After a line of input, it steps the env.
TRAINER_SCRIPT = """
    import agentenv, subprocess
    from support.envs import ControlledEnv
    envs = agentenv.make_vec(ControlledEnv, 1, backend="process", start_timeout=600)
    envs.reset()
    start_daemon = lambda: subprocess.Popen(["sleep", "600"], cwd="/", start_new_session=True).pid
    print(*envs.call("run_function", start_daemon))
    input()
    print(len(envs.step([0])))
"""
# Blocks while it holds a cache staging directory, a workspace and a partly unpacked image.
BUILD_SCRIPT = """
    from agentenv.images import cache, store, tools
    def block_on_input(*arguments, **options):
        print("building")
        input()
    tools.open_tool_stdin = block_on_input
    with store.open_workspace() as workspace:
        (workspace / "layer").write_bytes(bytes(1024))
        image = store.add_image(workspace / "layer", {})
        build = lambda path: (path.touch(), image.unpack_tree())
        cache.BuildCache().get_or_build("runtime", "key", build)
"""


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("AGENTENV_IMAGES", str(tmp_path / "images"))
    with contextlib.suppress(agentenv.BackendError):
        (tmp_path / "cache").mkdir()
        (tmp_path / "cache/kernel-package").symlink_to(kernel.find_kernel().parent.parent)
    monkeypatch.setenv("AGENTENV_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def no_firecracker(monkeypatch):
    monkeypatch.setenv("AGENTENV_FIRECRACKER", "/nonexistent")


def run_doctor(*arguments, prefix=()):
    command = [*prefix, sys.executable, "-P", "-m", "agentenv", "doctor", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def run_doctor_json(*arguments, **options):
    """Return the JSON report, with each check result also under its check's name."""
    result = run_doctor("--json", *arguments, **options)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return report | {check["check"]: check for check in report.get("checks", ())}


def install_fake_firecracker(directory, monkeypatch, script):
    for name in ("firecracker", "jailer"):
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)
    monkeypatch.setenv("AGENTENV_FIRECRACKER", str(directory / "firecracker"))


def get_process(pid):
    return Process(pid, read_stat(pid).start_time)


@contextlib.contextmanager
def run_in_background(source, *prefix):
    """Yield a script's process and its first line of output. Kill its process tree on exit."""
    with start_script(source, *prefix) as process:
        first_line = process.stdout.readline()
        descendants = [
            get_process(child.pid) for child in psutil.Process(process.pid).children(recursive=True)
        ]
        try:
            yield process, first_line
        finally:
            process.kill()
            for descendant in descendants:
                descendant.kill()


def find_reaper_pid(trainer):
    children = psutil.Process(trainer.pid).children()
    return next(child.pid for child in children if "backends.reaper" in " ".join(child.cmdline()))


def kill_trainer_and_reaper(trainer):
    """Kill the reaper while the trainer is stopped, so that neither cleans up."""
    os.kill(trainer.pid, signal.SIGSTOP)
    kill_process(find_reaper_pid(trainer))
    kill_process(trainer.pid)


def create_stale_directory(directory, cgroup_path=""):
    with lock_files.lock_directory(directory, cgroup_path):
        directory.mkdir()
    return directory


def test_host_without_firecracker_passes_and_leaks_no_files(tmp_path, no_firecracker):
    require_backend("sandbox")
    require_programs("chromium-headless-shell")
    report = run_doctor_json("--require", "chromium")
    assert report["ok"] and report["backends"] == ["sandbox", "process"]
    assert tuple(check["check"] for check in report["checks"]) == CHECK_NAMES
    assert all(check["fix"] for check in report["checks"] if check["status"] == "warn")
    assert report["firecracker"]["fix"][-1] == "agentenv install firecracker"
    assert report["kvm"]["status"] != "ok" and "loaded a page" in report["chromium"]["detail"]
    gridworld, *_, browser = report["estimates"]
    assert gridworld["envs"] > browser["envs"] > 0 and browser["guest_threads"] > 10
    assert not [*tmp_path.glob("agentenv-*"), *tmp_path.rglob(f"*{lock_files.SUFFIX}")]


def test_reports_disabled_namespaces_low_file_limit_and_failed_required_check(no_firecracker):
    require_backend("sandbox")
    require_programs("unshare")
    # The sysctl affects only the new user namespace.
    script = 'echo 0 >/proc/sys/user/max_user_namespaces; ulimit -n 400; exec "$@"'
    prefix = ["unshare", "-Ur", "sh", "-c", script, "sh"]
    result = run_doctor("--require", "chromium", prefix=prefix)
    assert result.returncode == 1
    assert "$ sudo sysctl user.max_user_namespaces=65536" in result.stdout
    assert "$ sudo prlimit --pid $$ --nofile=" in result.stdout
    assert "Failed: chromium. The strongest backend that works is process." in result.stdout


def test_fails_with_fix_commands_when_no_backend_works(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENTENV_CGROUP", str(tmp_path))
    monkeypatch.setenv("AGENTENV_IMAGES", "/dev/null/images")
    report = run_doctor_json()
    assert not report["ok"] and report["backends"] == report["estimates"] == []
    assert report["cgroups"]["fix"] == ["unset AGENTENV_CGROUP"]
    assert "export AGENTENV_IMAGES=" in report["disk"]["fix"][-1]


@pytest.mark.parametrize(
    ("script", "status", "detail"),
    [
        (f"echo Firecracker {release.VERSION}", "ok", "only v1.12.1 is tested"),
        ("echo Firecracker v1.16.0", "warn", "can lose vsock"),
        ("echo Firecracker v1.16.1", "warn", "no longer gets security fixes"),
        ("exec sleep 600", "warn", "timed out after 0.2 seconds"),
    ],
)
def test_firecracker_version_check(tmp_path, monkeypatch, script, status, detail):
    install_fake_firecracker(tmp_path, monkeypatch, script)
    if "sleep" in script:
        monkeypatch.setattr(release, "VERSION_TIMEOUT", 0.2)
    result = next(guest_checks.GuestChecks(60).run())
    assert result.status == status and detail in result.detail
    assert ("agentenv install firecracker" in result.fix) == (status == "warn")
    assert not psutil.Process().children()


def test_probe_is_terminated_after_timeout():
    with pytest.raises(probes.ProbeTimeout, match=r"did not finish within 0\.01 s"):
        probes.run_probe(0.01, probes.probe_guest, probes.SMALL_ENV, "process", 60)
    assert not psutil.Process().children()


def test_boot_probe_ignores_cached_success(tmp_path, monkeypatch):
    if not ((tmp_path / "cache/kernel-package").exists() and os.access("/dev/kvm", os.W_OK)):
        pytest.skip("this needs /dev/kvm and a guest kernel")
    require_programs("busybox", "mksquashfs")
    script = "echo Firecracker v1.12.1; [ $# = 1 ] || exec sleep 600"
    install_fake_firecracker(tmp_path, monkeypatch, script)
    monkeypatch.setattr(PROBE_TIMEOUT_TARGET, 0.2)
    for _ in range(2):
        with pytest.raises(agentenv.BackendError, match="does not boot a guest"):
            probes.probe_boot()
        (cached_result,) = (tmp_path / "cache/probe").iterdir()
        assert cached_result.read_text()
        cached_result.unlink()
        cached_result.touch()  # An empty file records a successful boot.


@pytest.mark.parametrize(
    ("capacity", "binding_limit"),
    [
        (HostCapacity(1 << 30, 10, 10**5, 10**5), "memory"),
        (HostCapacity(1 << 40, 10, 1024, 10**7), "files"),
        (HostCapacity(1 << 40, 10, 10**7, 300), "processes"),
    ],
)
def test_estimate_equals_max_admitted_env_count(capacity, binding_limit):
    def check_admission(env_count):
        groups = plan.plan_unbuilt_groups("GridWorld-v0", env_count, {})
        admission.check_before_start(groups, capacity)
        admission.check_measured_memory(groups, [4 << 20], capacity)

    estimate = estimate_capacity("GridWorld-v0", "sandbox", probes.GuestUsage(4 << 20, 1), capacity)
    check_admission(estimate.envs)
    with pytest.raises(agentenv.CapacityError, match=estimate.bound_by):
        check_admission(estimate.envs + 1)
    assert estimate.bound_by == binding_limit
    for name in ("files", "processes"):
        assert (check_limit(name, [estimate], capacity).status == "warn") == (name == binding_limit)


def test_threads_count_against_process_limit():
    capacity = HostCapacity(1 << 40, 10, 10**5, 1000)
    assert estimate_capacity("Shell-v0", "sandbox", probes.GuestUsage(1, 100), capacity).envs == 10


def test_clean_removes_crashed_run_and_keeps_live_run(tmp_path, no_firecracker):
    with run_in_background(TRAINER_SCRIPT) as (crashed_trainer, orphan_pid):
        (scratch_directory,) = (path for path in tmp_path.glob("agentenv-*") if path.is_dir())
        orphan = get_process(int(orphan_pid))
        chdir_script = f"import os; os.chdir({str(scratch_directory)!r}); print(); input()"
        with (
            run_in_background(TRAINER_SCRIPT) as (live_trainer, live_daemon_pid),
            run_in_background(chdir_script) as (unrelated_process, _),
        ):
            kill_trainer_and_reaper(crashed_trainer)
            (stale,) = find_stale_directories(remove=False)
            assert stale.path == str(scratch_directory) and orphan.pid in stale.pids
            assert scratch_directory.exists() and orphan.is_running()

            records = run_doctor_json("--clean")["leftovers"]
            assert [record["folder"] for record in records] == [str(scratch_directory)]
            assert not list(tmp_path.glob(f"{scratch_directory.name}*"))
            assert not orphan.is_running()
            assert unrelated_process.poll() is None
            assert get_process(int(live_daemon_pid)).is_running()
            assert live_trainer.communicate("\n")[0] == "5\n"
    assert run_doctor("--clean").stdout == "nothing to remove\n"


def test_run_is_not_stale_while_trainer_is_alive():
    with run_in_background(TRAINER_SCRIPT) as (trainer, _):
        kill_process(find_reaper_pid(trainer))
        assert find_stale_directories(remove=True) == []
        kill_process(trainer.pid)
        assert len(find_stale_directories(remove=True)) == 1


def test_run_in_another_pid_namespace_is_not_stale():
    require_backend("sandbox")
    require_programs("unshare")
    with run_in_background(TRAINER_SCRIPT) as (trainer, _):
        prefix = ["unshare", "-Ur", "--pid", "--fork", "--mount-proc"]
        assert run_doctor_json("--clean", prefix=prefix)["leftovers"] == []
        assert trainer.communicate("\n")[0] == "5\n"


def test_staging_directories_are_removed_after_builder_is_killed(tmp_path):
    with run_in_background(BUILD_SCRIPT) as (builder, _):
        assert find_stale_directories(remove=True) == []
        kill_process(builder.pid)
    paths = [Path(stale.path) for stale in find_stale_directories(remove=False)]
    assert [path.relative_to(tmp_path).parts[1] for path in paths] == ["runtime", "work", "trees"]
    assert not any(stale.error for stale in find_stale_directories(remove=True))
    assert not [entry for path in paths for entry in path.parent.iterdir()]
    assert len(list((tmp_path / "images/by-id").iterdir())) == 1


def test_clean_ignores_similar_names_and_symlinks(tmp_path):
    scratch_paths = (tmp_path / f"agentenv-{index:012}" for index in range(9))
    (unrelated_directory := tmp_path / "unrelated").mkdir()
    (unrelated_directory / "cgroup.procs").touch()
    next(scratch_paths).mkdir()  # It has no lock file.
    create_stale_directory(tmp_path / "agentenv-notes")
    create_stale_directory(symlink := next(scratch_paths)).rmdir()
    symlink.symlink_to(unrelated_directory)
    (with_symlinked_lock := next(scratch_paths)).mkdir()
    lock_files.get_lock_path(with_symlinked_lock).symlink_to(unrelated_directory / "cgroup.procs")
    create_stale_directory(unrelated_directory / ".0123456789ab")
    (tmp_path / "cache/runtime").symlink_to(unrelated_directory)
    if os.geteuid() == 0:  # Another user owns the directory, or its lock file.
        os.chown(create_stale_directory(next(scratch_paths)), 65534, 65534)
        lock_path = lock_files.get_lock_path(create_stale_directory(next(scratch_paths)))
        os.chown(lock_path, 65534, 65534)

    # This lock belongs to a run that has not created its directory yet.
    with lock_files.lock_directory(next(scratch_paths)):
        paths_before = set(tmp_path.rglob("*"))
        stale_path = create_stale_directory(next(scratch_paths), str(unrelated_directory))
        (stale_path / "symlink").symlink_to(unrelated_directory)
        assert find_stale_directories(remove=True) == [(str(stale_path), None, [], None)]
        assert set(tmp_path.rglob("*")) == paths_before


def test_no_lock_file_is_created_without_flock_support(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: os.close(-1))
    directory = create_stale_directory(tmp_path / "agentenv-0123456789ab")
    assert list(tmp_path.glob("agentenv-*")) == [directory]


@needs_root
def test_clean_keeps_directory_that_contains_mount_point(tmp_path):
    require_backend("sandbox")
    require_programs("unshare")
    directory = create_stale_directory(tmp_path / "agentenv-0123456789ab")
    (tmp_path / "cache/mounted-file").touch()
    script = f'mount --bind {tmp_path}/cache {directory} && exec "$@"'
    report = run_doctor_json("--clean", prefix=["unshare", "-m", "sh", "-c", script, "sh"])
    assert not report["ok"] and "is a mount point" in report["leftovers"][0]["problem"]
    assert (tmp_path / "cache/mounted-file").exists()


@needs_root
def test_unprivileged_user_cleans_own_run(tmp_path):
    prefix = build_unprivileged_prefix(tmp_path)
    with run_in_background(TRAINER_SCRIPT, *prefix) as (trainer, orphan_pid):
        orphan = get_process(int(orphan_pid))
        kill_trainer_and_reaper(trainer)
        assert find_stale_directories(remove=True) == []
        assert len(run_doctor_json("--clean", prefix=prefix)["leftovers"]) == 1
        assert not orphan.is_running() and not list(tmp_path.glob("agentenv-*"))


@pytest.mark.firecracker
def test_successful_boot_replaces_cached_failure(tmp_path, monkeypatch):
    require_backend("firecracker")
    monkeypatch.setattr(PROBE_TIMEOUT_TARGET, 0.001)
    with pytest.raises(agentenv.BackendError, match="does not boot"):
        probes.probe_boot()
    monkeypatch.setattr(PROBE_TIMEOUT_TARGET, 20 * TIMEOUT_SCALE)
    probes.probe_boot()
    assert [path.read_text() for path in (tmp_path / "cache/probe").iterdir()] == [""]


@needs_root
@pytest.mark.firecracker
def test_jailed_vmm_exits_with_killed_reaper_and_jail_is_removed():
    require_backend("firecracker")
    source = """
        from agentenv.backends.firecracker import backend
        from agentenv.doctor import probes
        async def block_on_input(vmm, *arguments, **options):
            await vmm.call("PUT", "/machine-config", vcpu_count=1, mem_size_mib=128)
            print(vmm.process.pid)
            input()
        backend.boot_vm, backend.PROBE_TIMEOUT = block_on_input, 600
        probes.probe_boot()
    """
    with run_in_background(source) as (trainer, vmm_pid):
        vmm = get_process(int(vmm_pid))
        kill_trainer_and_reaper(trainer)
        wait_until(lambda: not vmm.is_running())
        (stale,) = find_stale_directories(remove=True)
        assert not stale.error


@pytest.mark.firecracker
@pytest.mark.smoke
def test_clean_removes_cgroup_and_its_processes():
    if cgroups.find_delegated_cgroup() is None:
        pytest.skip("this needs a delegated cgroup v2")
    assert host_checks.check_cgroups().status == "ok"
    # The daemon has no environment variables, so only its cgroup links it to the run.
    with run_in_background(TRAINER_SCRIPT.replace('cwd="/"', "env={}")) as (trainer, orphan_pid):
        orphan = get_process(int(orphan_pid))
        kill_trainer_and_reaper(trainer)
        (stale,) = find_stale_directories(remove=False)
        assert os.path.isdir(stale.cgroup) and orphan.pid in stale.pids
        assert not find_stale_directories(remove=True)[0].error
        assert not os.path.exists(stale.cgroup) and not orphan.is_running()
