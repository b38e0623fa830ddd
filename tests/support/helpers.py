"""Helpers and assertions that many test modules share."""

import contextlib
import gc
import os
import re
import select
import subprocess
import sys
import tempfile
import textwrap
import time
from collections import Counter
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import pytest

import agentenv
from agentenv.backends.firecracker import release
from agentenv.utils import settings
from agentenv_guest.system import linux

PROJECT_ROOT = Path(__file__).parents[2]
# Multiplies timeouts, for slow hosts such as emulated machines.
TIMEOUT_SCALE = float(os.environ.get("AGENTENV_TEST_SLOWNESS", "1"))
START_TIMEOUT = 120 * TIMEOUT_SCALE  # The default `start_timeout`, scaled.
REQUIRED_FEATURES = os.environ.get("AGENTENV_TEST_REQUIRE", "").split(",")


@cache
def _get_sandbox_error():
    try:
        agentenv.make("GridWorld-v0", backend="sandbox", start_timeout=60 * TIMEOUT_SCALE).close()
    except agentenv.BackendError as error:
        return str(error)
    return None


@cache
def _get_firecracker_error():
    try:
        release.find_firecracker()
    except agentenv.BackendError as error:
        return str(error)
    return None if os.access("/dev/kvm", os.W_OK) else "/dev/kvm cannot be opened"


def require_backend(backend):
    """Skip the test if `backend` is unavailable, unless AGENTENV_TEST_REQUIRE lists it."""
    if backend in REQUIRED_FEATURES:
        return
    checks = {"sandbox": _get_sandbox_error, "firecracker": _get_firecracker_error}
    if backend in checks and (skip_reason := checks[backend]()):
        pytest.skip(skip_reason)


def get_local_backend():
    """Return the backend for tests of backend-independent behaviour."""
    return "sandbox" if "sandbox" in REQUIRED_FEATURES or not _get_sandbox_error() else "process"


def make_vec(env, num_envs=None, **options):
    return agentenv.make_vec(env, num_envs, **{"backend": get_local_backend()} | options)


def assert_same(actual, expected, label="result"):
    """Assert recursively that the values, types, dtypes and shapes are equal."""
    assert type(actual) is type(expected), f"{label}: {actual!r} is not {expected!r}"
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), label
        for key in expected:
            assert_same(actual[key], expected[key], f"{label}[{key!r}]")
    elif isinstance(expected, tuple | list) or getattr(expected, "dtype", None) == np.object_:
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{label}[{index}]")
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=label, strict=True)


def assert_same_rollout(envs, reference, step_count, seed=0):
    assert_same(envs.reset(seed=seed), reference.reset(seed=seed))
    reference.action_space.seed(seed)
    for step in range(step_count):
        actions = reference.action_space.sample()
        assert_same(envs.step(actions), reference.step(actions), f"step {step}")


def wait_until(condition, timeout=10):
    scaled_timeout = timeout * TIMEOUT_SCALE
    deadline = time.monotonic() + scaled_timeout
    while not condition():
        assert time.monotonic() < deadline, (
            f"the condition was still false after {scaled_timeout:g} s"
        )
        time.sleep(0.01)


def kill_process(pid, signal_number=9):
    """Send the signal, and wait until the process has exited."""
    pidfd = linux.open_pidfd(pid)
    os.kill(pid, signal_number)
    select.select([pidfd], [], [])
    os.close(pidfd)


def _count_open_files():
    """Count open file descriptors by target, so that a failure names the leaked one."""
    counts = Counter()
    for fd in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # The directory listing's own fd is closed.
            counts[re.sub(r":\[\d+\]", "", os.readlink(fd))] += 1
    return counts


def get_held_resources():
    """Return the resources of this process that `assert_no_leaks` compares."""
    return {
        "processes": {child.pid for child in psutil.Process().children(recursive=True)},
        "descriptors": _count_open_files(),
        "mounts": Path("/proc/self/mountinfo").read_text(),
        "files": set(Path(tempfile.gettempdir()).glob("agentenv-*")),
        "volumes": set(settings.list_volume_locations()[0].glob("*")),
        "cgroups": set(Path("/sys/fs/cgroup").glob("agentenv-*")),
    }


@contextmanager
def assert_no_leaks():
    gc.collect()  # Otherwise an earlier test's garbage could be closed inside the block.
    before = get_held_resources()
    yield
    assert get_held_resources() == before


@contextlib.contextmanager
def start_script(source, *prefix, **options):
    """Start Python on `source`, after the command `prefix`, with the test modules importable.

    The process is killed if the block raises, and is otherwise waited for.
    """
    env_vars = os.environ | options.pop("env", {})
    python_path = env_vars.get("PYTHONPATH", "").split(os.pathsep)
    env_vars["PYTHONPATH"] = os.pathsep.join(
        filter(None, [*python_path, str(PROJECT_ROOT / "tests")])
    )
    argv = [*prefix, sys.executable, "-u", "-c", textwrap.dedent(source)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, **pipes, text=True, env=env_vars, **options) as process:
        try:
            yield process
        except BaseException:
            process.kill()
            raise


def build_unprivileged_prefix(home):
    """Return a command prefix that runs the rest of the command as `nobody`. It needs root."""
    env_vars = [f"HOME={home}", f"TMPDIR={home}", f"XDG_STATE_HOME={home}"]
    return ["env", *env_vars, sys.executable, str(PROJECT_ROOT / "tests/support/as_user.py")]


def run_script(source, *prefix, **options):
    with start_script(source, *prefix, **options) as trainer:
        output, _ = trainer.communicate()
    assert trainer.returncode == 0
    return output


def assert_guests_die_with(trainer, signal_number=9, temp_directory=None):
    """Signal `trainer`, and assert that its descendants exit and its temporary files are gone."""
    temp_directory = Path(temp_directory or tempfile.gettempdir())
    descendants = psutil.Process(trainer.pid).children(recursive=True)
    assert len(descendants) >= 2
    trainer.send_signal(signal_number)
    trainer.wait()

    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_exited, descendants)), timeout=1)
    assert not list(temp_directory.glob("agentenv-*"))


def require_env_package(env_id):
    package = env_id.rpartition(":")[0] or ("mujoco" if env_id.endswith("-v5") else "gymnasium")
    pytest.importorskip(package)


def get_log_segments(envs):
    """Return the segments of the first guest's recovery log."""
    envs.status()
    return envs._controller.guest_handles[0].connection.recovery_log.get_segments()
