"""Idle microVMs return memory, and are paused when the host is short of it."""

import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import psutil
import pytest

import agentenv
from agentenv.backends import processes
from agentenv.backends.firecracker.balloon import Balloon
from agentenv.backends.host import Host
from agentenv.images.profiles import GYMNASIUM_PROFILE
from agentenv.scheduler import admission, memory_governor
from support.envs import ControlledEnv
from support.guest_memory import (
    get_balloon_bytes,
    hash_stored_bytes,
    store_random_bytes,
    use_and_free_memory,
)
from support.helpers import TIMEOUT_SCALE, require_backend, wait_until
from support.tasks import require_debian_image

pytestmark = [pytest.mark.firecracker, pytest.mark.timeout(120 * TIMEOUT_SCALE)]
OPTIONS = {"backend": "firecracker", "start_timeout": 60 * TIMEOUT_SCALE}


@pytest.fixture(autouse=True)
def shorten_idle_time(monkeypatch):
    monkeypatch.setattr(memory_governor, "RECLAIM_IDLE_SECONDS", 2.0)


@pytest.fixture
def start_memory_shortage(monkeypatch):
    """Return a function that makes the engine read 1 MiB as the host's available memory."""
    monkeypatch.setattr(Host, "has_disk_volumes", True)
    return lambda: monkeypatch.setattr(admission, "get_available_memory", lambda: 1 << 20)


@pytest.fixture(scope="module")
def env():
    require_backend("firecracker")
    options = OPTIONS | {"memory_mb": 1024, "step_timeout": 60 * TIMEOUT_SCALE}
    with agentenv.make_vec(ControlledEnv, 1, **options) as env:
        env.reset(seed=0)
        yield env
        assert env.status()[0].restarts == 0


def run_in_guest(env, function, *arguments):
    return env.call("run_function", function, *arguments)[0]


def list_descendant_pids():
    return set(processes.list_process_tree([os.getpid()]))


def get_anonymous_mib(pid):
    return processes.read_proc_field(pid, "status", "RssAnon") >> 10


def test_idle_guest_returns_freed_memory_and_keeps_its_data(env):
    pid = env.status()[0].pid
    digest = run_in_guest(env, store_random_bytes)
    initial_mib = get_anonymous_mib(pid)
    run_in_guest(env, use_and_free_memory, 500)
    peak_mib = get_anonymous_mib(pid)
    assert peak_mib - initial_mib >= 450
    wait_until(lambda: get_anonymous_mib(pid) <= peak_mib - 400)
    assert run_in_guest(env, hash_stored_bytes) == digest
    thread_limit = admission.count_host_processes(GYMNASIUM_PROFILE, "firecracker", vcpu_count=1)
    assert 3 <= psutil.Process(pid).num_threads() <= thread_limit


@pytest.fixture
def inflate_balloon(env, monkeypatch):
    """Return a function that puts 64 MiB in the balloon, where it stays until the next call."""
    is_requested, is_inflated = threading.Event(), threading.Event()
    reclaim_memory = Balloon.reclaim_memory

    async def reclaim_without_threshold(self, *arguments):
        if is_requested.is_set() and not is_inflated.is_set():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(self, "_min_reclaim_bytes", -math.inf)
                await reclaim_memory(self, *arguments)

    async def inflate_and_hold(self, channel, state, is_idle):
        await self._set_target(64 << 20)
        while is_idle():
            if (await self._request_state(channel, "read_memory")).balloon_bytes == 64 << 20:
                is_inflated.set()
            await anyio.sleep(0.1)

    def request_inflation():
        assert run_in_guest(env, get_balloon_bytes) == 0  # This also resumes a paused guest.
        is_requested.set()
        wait_until(is_inflated.is_set)

    monkeypatch.setattr(Balloon, "reclaim_memory", reclaim_without_threshold)
    monkeypatch.setattr(Balloon, "_inflate_balloon", inflate_and_hold)
    return request_inflation


def test_request_that_interrupts_an_inflation_finds_the_balloon_empty(env, inflate_balloon):
    inflate_balloon()
    assert run_in_guest(env, get_balloon_bytes) == 0


def test_fork_that_interrupts_an_inflation_is_exact(env, inflate_balloon):
    digest = run_in_guest(env, store_random_bytes)
    inflate_balloon()
    with env.fork(1) as fork:
        for guest in (fork, env):
            assert run_in_guest(guest, get_balloon_bytes) == 0
            assert run_in_guest(guest, hash_stored_bytes) == digest


def test_shortage_pauses_an_idle_env_until_its_next_call(env, start_memory_shortage):
    digest = run_in_guest(env, store_random_bytes)
    pid = env.status()[0].pid
    start_memory_shortage()
    wait_until(lambda: not psutil.pid_exists(pid))
    assert env.status()[0].state == "paused"
    assert run_in_guest(env, hash_stored_bytes) == digest


def test_shortage_pauses_only_sandboxes_without_processes_and_queues_new_ones(
    start_memory_shortage, monkeypatch
):
    require_backend("firecracker")
    options = OPTIONS | {"image": require_debian_image(), "memory_mb": 256, "spare_sandboxes": 0}
    with ThreadPoolExecutor(1) as executor, agentenv.SandboxPool(**options) as pool:
        other_pids = list_descendant_pids()
        idle_sandbox, busy_sandbox = pool.create(), pool.create()
        pids = list_descendant_pids() - other_pids
        for sandbox in (idle_sandbox, busy_sandbox):
            assert sandbox.exec("head -c 16M /dev/zero >/dev/shm/data").exit_code == 0
        process = busy_sandbox.spawn(["cat"])
        start_memory_shortage()
        new_sandbox = executor.submit(pool.create)
        wait_until(lambda: len(pids - list_descendant_pids()) == 1)
        assert not new_sandbox.done() and not idle_sandbox.is_paused
        assert idle_sandbox.exec("stat -c %s /dev/shm/data").stdout == b"16777216\n"
        process.write("running")
        assert process.read().data == b"running"
        assert len(pids & list_descendant_pids()) == 1
        monkeypatch.undo()
        assert new_sandbox.result().exec("true").exit_code == 0
