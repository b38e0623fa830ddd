"""Runs Ray and torchrun in private network namespaces."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

import bench.harness.network_namespace
from support.helpers import PROJECT_ROOT


@contextmanager
def open_offline_namespace():
    """Yield the command prefix and env vars of a loopback-only namespace, or skip the test."""
    with bench.harness.network_namespace.open_offline_namespace() as (command_prefix, env_vars):
        probe = subprocess.run(["env", *command_prefix, "true"], capture_output=True, text=True)
        if probe.returncode:
            pytest.skip(f"a network namespace needs unshare, ip and permission: {probe.stderr}")
        yield command_prefix, env_vars | {"PYTHONPATH": str(PROJECT_ROOT / "tests")}


def run_offline(*arguments, cwd=PROJECT_ROOT):
    """Run Python with `arguments` in the namespace, assert success, and return its stdout."""
    with open_offline_namespace() as (command_prefix, env_vars):
        argv = [*command_prefix, sys.executable, *map(str, arguments)]
        result = subprocess.run(argv, env=env_vars, cwd=cwd, stdout=subprocess.PIPE, text=True)
    print(result.stdout)  # pytest shows this after a failure.
    assert result.returncode == 0
    return result.stdout
