"""Envs that use `multiprocessing`, on every backend."""

import multiprocessing
import os
import socket
from pathlib import Path

import pytest

import agentenv
from support import multiprocessing_envs, spawn_workers
from support.envs import ControlledEnv, try_call
from support.helpers import TIMEOUT_SCALE, require_backend, run_script

pytestmark = pytest.mark.timeout(120 * TIMEOUT_SCALE)
BACKENDS = ["process", "sandbox", pytest.param("firecracker", marks=pytest.mark.firecracker)]
METHODS = ["use_pool", "use_queue", "use_executor", "use_shared_value"]


@pytest.mark.parametrize("module", ["support.multiprocessing_envs", "__main__"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_env_uses_multiprocessing(backend, module):
    require_backend(backend)
    definitions = "from support.multiprocessing_envs import MultiprocessingEnv"
    if module == "__main__":
        definitions = Path(multiprocessing_envs.__file__).read_text()
    options = {
        "backend": backend,
        "start_timeout": 60 * TIMEOUT_SCALE,
        "step_timeout": 30 * TIMEOUT_SCALE,
    }
    trainer = f"""
import agentenv
print(MultiprocessingEnv.__module__)
with agentenv.make(MultiprocessingEnv, max_restarts=0, **{options!r}) as env:
    for method in {METHODS!r}:
        print(method, env.call(method))
"""
    expected = [module, *(f"{method} True" for method in METHODS)]
    assert run_script(definitions + trainer).splitlines() == expected


@pytest.mark.parametrize("backend", ["process", "sandbox"])
def test_lock_created_at_import_is_not_shared_between_guests(backend):
    def create_env():
        if not hasattr(os, "module_lock"):
            os.module_lock = multiprocessing.Lock()
        return ControlledEnv()

    require_backend(backend)
    with agentenv.make_vec(create_env, 2, backend=backend) as envs:
        acquired = envs.call("run_function", lambda: os.module_lock.acquire(block=False))
        assert acquired == (True, True)


def test_env_can_choose_its_start_method():
    def set_start_method():
        multiprocessing.set_start_method("spawn")
        return multiprocessing.get_start_method()

    with agentenv.make(ControlledEnv, backend="process") as env:
        assert env.call("run_function", set_start_method) == "spawn"


@pytest.mark.parametrize(
    ("backend", "start_method"),
    [("process", "forkserver"), ("process", "spawn"), ("sandbox", "forkserver")],
)
def test_env_uses_start_method_other_than_fork(backend, start_method):
    require_backend(backend)
    with agentenv.make(ControlledEnv, backend=backend, step_timeout=60 * TIMEOUT_SCALE) as env:
        assert env.call("run_function", spawn_workers.run_workers, start_method) == (
            400,
            b"ab",
            [1],
        )


def test_process_backend_forbids_unix_sockets_and_dev_shm():
    with agentenv.make(ControlledEnv, backend="process") as env:
        socket_error = env.call("run_function", try_call, socket.socket, socket.AF_UNIX)
        assert socket_error == "PermissionError"
        assert env.call("run_function", try_call, os.listdir, "/dev/shm") == "PermissionError"
