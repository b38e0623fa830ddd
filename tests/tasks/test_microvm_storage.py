"""The layer drive and the volume of task microVMs. The tests share one template."""

import os
import shutil
from pathlib import Path

import pytest

import agentenv
from agentenv.images import kernel, rootfs, store
from agentenv.images.cache import BuildCache
from agentenv.images.file_view_builder import build_file_view
from agentenv.utils import settings
from support.helpers import (
    TIMEOUT_SCALE,
    assert_no_leaks,
    build_unprivileged_prefix,
    kill_process,
    require_backend,
    run_script,
    wait_until,
)
from support.tasks import (
    add_image_on_base,
    require_debian_image,
    reserve_whole_disk,
    run_command,
    write_task,
)

pytestmark = [pytest.mark.firecracker, pytest.mark.timeout(120 * TIMEOUT_SCALE)]
MEMORY_MB, DISK_MB, TASK_COUNT = 256, 300, 6
OPTIONS = {
    "backend": "firecracker",
    "memory_mb": MEMORY_MB,
    "disk_mb": DISK_MB,
    "start_timeout": 60 * TIMEOUT_SCALE,
}


@pytest.fixture(scope="module")
def shared_env(tmp_path_factory):
    require_backend("firecracker")
    tasks = tmp_path_factory.mktemp("tasks")
    base_image = store.find_image(require_debian_image())
    for index in range(TASK_COUNT):
        files = {"name": str(index), "etc/.wh.debian_version": ""}
        add_image_on_base(base_image, files).add_name(name := f"microvm-layer-{index}")
        write_task(tasks / f"task-{index}", "true", f"environment.docker_image = '{name}'")
    config = {"task": tasks, "command_timeout": 60 * TIMEOUT_SCALE}
    with assert_no_leaks(), agentenv.make("Shell-v0", config=config, **OPTIONS) as env:
        yield env


@pytest.fixture
def env(shared_env):
    shared_env.reset(options={"task": "task-0"})
    return shared_env


def get_volume_mb(env):
    """Return the space that the file behind the VM's writable drive takes on the host."""
    fd_paths = Path(f"/proc/{env.status().pid}/fd").iterdir()
    [path] = [path for path in fd_paths if path.readlink().name.endswith(("volume", ".ext4"))]
    return path.stat().st_blocks * 512 >> 20


def test_running_and_snapshotted_vms_mount_later_images(env):
    with env.snapshot() as snapshot:
        for index in [*range(1, TASK_COUNT), 0]:
            env.reset(options={"task": f"task-{index}"})
            assert run_command(env, "[[ ! -e /etc/debian_version ]] && cat /name") == str(index)
        env.restore(snapshot)
    env.reset(options={"task": "task-3"})
    assert run_command(env, "cat /name") == "3"


def test_disk_timer_does_not_abort_connections_to_host(env, caplog):
    for _ in range(20):  # Each reset asks the host for its task while the timer runs.
        env.reset(options={"task": "task-0"})
    assert "raised an exception" not in caplog.text


def test_disk_exceeds_memory_has_hard_cap_and_is_returned_after_reset(env):
    observation = env.step(f"dd if=/dev/zero of=/fill bs=1M count={2 * DISK_MB}")[0]
    assert observation["exit_code"] and f"disk_mb = {DISK_MB}" in observation["output"]
    assert DISK_MB - 2 <= int(run_command(env, "stat -c %s /fill").split()[0]) >> 20 <= DISK_MB
    run_command(env, "sync")
    assert get_volume_mb(env) > MEMORY_MB
    env.reset(options={"task": "task-0"})
    run_command(env, "head -c 3M /dev/urandom >/kept; md5sum /kept >/sum; sync")
    wait_until(lambda: get_volume_mb(env) < 64, timeout=30)
    run_command(env, "dd if=/kept iflag=nocache count=0; md5sum -c /sum")


def test_copies_of_running_vm_have_private_consistent_volumes(env):
    run_command(env, "head -c 3M /dev/urandom >/a; sync; head -c 1M /dev/urandom >/b; sleep 500 &")
    inspect = "dd if=/a iflag=nocache count=0 status=none; md5sum /a /b; kill -0 $!"
    expected = run_command(env, inspect)
    with env.fork(2) as forks:
        overwrite = "dd if=/dev/zero of=/a bs=1M count=3 conv=notrunc; sync"
        run_command(env, overwrite)
        assert forks.step([overwrite, "true"])[0]["exit_code"].tolist() == [0, 0]
        changed, unchanged = forks.step([inspect, inspect])[0]["output"]
    assert changed != expected == unchanged
    assert run_command(env, inspect) == changed


def test_killed_vm_resumes_from_its_volume(env):
    # Too large for a state checkpoint, and a replay would write other bytes.
    run_command(env, "head -c 50M /dev/urandom >/a; nonce=$RANDOM")
    expected = run_command(
        env, inspect := "head -c 99 /a | md5sum; tail -c 99 /a | md5sum; echo $nonce"
    )
    for _ in range(2):
        kill_process(env.status().pid)
        assert run_command(env, inspect) == expected


def test_vm_that_fills_host_disk_is_killed(tmp_path, monkeypatch):
    require_backend("firecracker")
    config = {"command_timeout": 60 * TIMEOUT_SCALE}
    with agentenv.make("Shell-v0", image=require_debian_image(), config=config, **OPTIONS) as env:
        env.reset()
        reserve_whole_disk(monkeypatch)
        run_command(env, "echo small >/a; sync")
        *_, info = env.step("dd if=/dev/zero of=/fill bs=1M count=200; sync; sleep 500")
        assert "AGENTENV_VOLUMES" in info["fault"]


@pytest.mark.skipif(os.geteuid() != 0, reason="changing the user needs root")
def test_unprivileged_vm_has_layers_and_volume(tmp_path):
    require_backend("firecracker")
    image, home = require_debian_image(), tmp_path / "home"
    ignored = shutil.ignore_patterns("trees", "volumes")
    shutil.copytree(settings.get_images_directory(), home / "images", ignore=ignored)
    runtime_image = rootfs.get_runtime_image(build_file_view(), cache := BuildCache())
    shutil.copyfile(runtime_image, home / "rootfs.img")
    cache.close()
    for path in home.rglob("*"):
        shutil.chown(path, "nobody")
    options = OPTIONS | {
        "image": image,
        "kernel_image": str(kernel.find_kernel()),
        "rootfs_image": str(home / "rootfs.img"),
    }
    source = f"""
        import agentenv
        with agentenv.make("Shell-v0", **{options!r}) as env:
            env.reset()
            env.step("echo written >/a; chown 5 /a; sleep 500 &")
            with env.fork(1) as forks:
                print(forks.step(["cat /a; df -m --output=size /"])[0]["output"][0])
    """
    env_vars = {
        "AGENTENV_CACHE": str(home / "cache"),
        "AGENTENV_IMAGES": str(home / "images"),
        "AGENTENV_TEST_READS": str(kernel.find_kernel().parent.parent),
    }
    output = run_script(source, *build_unprivileged_prefix(home), env=env_vars)
    assert output.split() == ["written", "1M-blocks", str(DISK_MB)]
