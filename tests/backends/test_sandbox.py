"""Isolation that is specific to the sandbox backend, beyond what test_conformance requires."""

import ctypes
import errno
import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

import agentenv
from agentenv_guest.system import linux
from support.envs import ControlledEnv, try_call
from support.helpers import PROJECT_ROOT, build_unprivileged_prefix, require_backend, run_script

requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="changing user needs root")


@pytest.fixture(scope="module")
def env():
    require_backend("sandbox")
    with agentenv.make(ControlledEnv, backend="sandbox") as env:
        yield env


def test_guest_has_private_namespaces(env):
    def get_namespaces():
        kinds = ("user", "mnt", "pid", "net", "ipc", "uts")
        return {os.readlink(f"/proc/self/ns/{kind}") for kind in kinds}

    assert not env.call("run_function", get_namespaces) & get_namespaces()
    assert env.call("run_function", socket.if_nameindex) == [(1, "lo")]
    proc_entries = env.call("run_function", os.listdir, "/proc")
    assert sum(map(str.isdigit, proc_entries)) == 2  # The guest agent and its init process.


def test_guest_is_not_root_and_has_only_setns_capabilities(env):
    assert 0 not in psutil.Process(env.status().pid).uids()
    status = env.call("run_function", lambda: Path("/proc/self/status").read_text()).splitlines()
    assert {f"CapPrm:\t{1 << 21 | 1 << 18:016x}", "NoNewPrivs:\t1"} <= set(status)


def test_guest_and_its_fork_cannot_mount_unshare_or_chroot(env):
    def get_errno(function, *arguments):
        try:
            function(*arguments)
        except OSError as error:
            return error.errno

    def open_tree_attr():
        linux.syscall("open_tree_attr", 467, -100, b"/tmp", 0, None, 0)

    with env.fork(1) as group:
        for call in (env.call, lambda *arguments: group.call(*arguments)[0]):
            assert call("run_function", get_errno, linux.mount, "x", "/tmp", "tmpfs") == errno.EPERM
            assert call("run_function", try_call, os.unshare, os.CLONE_NEWUSER) == "PermissionError"
            assert call("run_function", try_call, open_tree_attr) == "PermissionError"
            assert call("run_function", try_call, os.chroot, "/tmp") == "PermissionError"
            assert call("run_function", socket.if_nameindex) == [(1, "lo")]
        get_net_namespace = partial(os.readlink, "/proc/self/ns/net")
        assert group.call("run_function", get_net_namespace)[0] != env.call(
            "run_function", get_net_namespace
        )


def test_seccomp_denies_other_socket_families_and_ptrace(env):
    def call_ptrace():
        return ctypes.CDLL(None, use_errno=True).ptrace(0, 0, 0, 0), ctypes.get_errno()

    socket_error = env.call(
        "run_function", try_call, socket.socket, socket.AF_ALG, socket.SOCK_SEQPACKET
    )
    assert socket_error == "PermissionError"
    assert env.call("run_function", call_ptrace) == (-1, errno.EPERM)


def test_guest_has_no_shadow_file_or_block_devices(env):
    assert "shadow" not in env.call("run_function", os.listdir, "/etc")
    assert not env.call(
        "run_function", lambda: [path for path in Path("/dev").iterdir() if path.is_block_device()]
    )


def test_oversized_factory_request_is_rejected(monkeypatch):
    require_backend("sandbox")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/nowhere:" * 5000)
    with pytest.raises(agentenv.BackendError, match="the limit is 131,072"):
        agentenv.make(ControlledEnv, backend="sandbox", env_vars={"LARGE": "x" * 90_000})


@requires_root
def test_conformance_suite_passes_for_unprivileged_user(tmp_path):
    require_backend("sandbox")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += [
        "-m",
        "not firecracker",
        "tests/backends/test_conformance.py",
        "tests/backends/test_sandbox.py",
    ]
    env_vars = os.environ | {"AGENTENV_TEST_REQUIRE": "sandbox"}
    subprocess.run(
        [*build_unprivileged_prefix(tmp_path), *command],
        cwd=PROJECT_ROOT,
        env=env_vars,
        check=True,
    )


def test_without_user_namespaces_auto_falls_back_and_explicit_sandbox_raises(tmp_path):
    require_backend("sandbox")
    source = """
        from agentenv_guest.system import linux
        linux.enter_user_namespace(1000)
        # This setting applies only to the new user namespace.
        linux.write_kernel_file("/proc/sys/user/max_user_namespaces", "0")
        linux.set_capabilities(0)
        import agentenv
        with agentenv.make("GridWorld-v0") as env:
            print(env.status().backend)
        try:
            agentenv.make("GridWorld-v0", backend="sandbox")
        except agentenv.BackendError as error:
            print(error)
    """
    output = run_script(source, env={"AGENTENV_FIRECRACKER": str(tmp_path / "none")})
    assert output.startswith("process\nthe sandbox backend cannot run here") and "sysctl" in output
