"""Behaviour specific to the Firecracker backend. test_conformance covers the common behaviour."""

import os
import shutil
from pathlib import Path

import psutil
import pytest

import agentenv
from agentenv.images import kernel, rootfs
from agentenv.images.cache import BuildCache
from agentenv.images.file_view_builder import build_file_view
from agentenv.utils import settings
from support.envs import ControlledEnv
from support.helpers import (
    TIMEOUT_SCALE,
    assert_guests_die_with,
    build_unprivileged_prefix,
    require_backend,
    start_script,
)

pytestmark = [pytest.mark.firecracker, pytest.mark.smoke, pytest.mark.timeout(120 * TIMEOUT_SCALE)]
OPTIONS = {"memory_mb": 256, "start_timeout": 60 * TIMEOUT_SCALE}


@pytest.fixture(autouse=True)
def require_firecracker():
    require_backend("firecracker")


@pytest.fixture(scope="module")
def envs():
    require_backend("firecracker")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agentenv.backends.firecracker.backend.PROBE_TIMEOUT", 20 * TIMEOUT_SCALE)
        with agentenv.make_vec(ControlledEnv, 2, **OPTIONS) as envs:
            yield envs


def test_auto_selects_firecracker_and_caches_probe_result(envs):
    assert {status.backend for status in envs.status()} == {"firecracker"}
    assert "" in [path.read_text() for path in (settings.get_cache_directory() / "probe").iterdir()]


def test_guests_are_clones_of_one_boot_with_no_network_device(envs):
    def get_identity():
        start_time = Path("/proc/self/stat").read_text().split()[21]
        return os.getpid(), start_time, os.listdir("/sys/class/net")

    first, second = envs.call("run_function", get_identity)
    assert first == second and first[2] == ["lo"]


@pytest.mark.skipif(os.geteuid() != 0, reason="the jailer needs root")
def test_vmm_is_jailed_under_root(envs):
    vmms = [psutil.Process(status.pid) for status in envs.status()]
    [first_id], [second_id] = ({*vmm.uids(), *vmm.gids()} for vmm in vmms)
    assert len({first_id, second_id, 0}) == 3
    assert "usr" not in os.listdir(f"/proc/{vmms[0].pid}/root")


def test_kernel_panic_is_reported(envs):
    with pytest.raises(agentenv.EnvError, match="kernel panic"):
        envs.call("run_function", lambda: Path("/proc/sysrq-trigger").write_text("c"))
    assert envs.reset(seed=0)[0][:, 0].tolist() == [0, 0]


def test_unprivileged_vms_boot_custom_images_and_die_with_trainer(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    custom_rootfs = home / "rootfs.img"
    shutil.copyfile(
        rootfs.get_runtime_image(build_file_view(), cache := BuildCache()), custom_rootfs
    )
    cache.close()
    options = OPTIONS | {
        "kernel_image": str(kernel.find_kernel()),
        "rootfs_image": str(custom_rootfs),
    }
    source = f"""
        import agentenv, os
        envs = agentenv.make_vec("CartPole-v1", 2, backend="firecracker", **{options!r})
        print(envs.reset(seed=0)[0].shape, os.geteuid() != 0)
        input()
    """
    prefix = build_unprivileged_prefix(home) if os.geteuid() == 0 else []
    env_vars = {
        "TMPDIR": str(home),
        "AGENTENV_CACHE": str(home / "cache"),
        "AGENTENV_TEST_READS": str(kernel.find_kernel().parent.parent),
    }
    with start_script(source, *prefix, env=env_vars) as trainer:
        assert trainer.stdout.readline() == "(2, 4) True\n"
        assert not (home / "cache/runtime").exists()
        assert_guests_die_with(trainer, temp_directory=home)
