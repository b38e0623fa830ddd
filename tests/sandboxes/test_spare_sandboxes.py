"""Sandboxes that a pool starts ahead of demand."""

import pytest

import agentenv
from support.helpers import kill_process, wait_until
from support.sandboxes import run_checked


def list_spares(pool):
    return [machine for machine in list(pool._target._engine.machines) if machine.is_spare]


def wait_for_spares(pool, count):
    """Return the ids of the spares, once `count` of them have started."""

    def have_started():
        spares = list_spares(pool)
        return len(spares) == count and all(machine._started.is_set() for machine in spares)

    wait_until(have_started, timeout=30)
    return {machine.name for machine in list_spares(pool)}


@pytest.fixture(scope="module")
def small_pool(pool_options):
    options = {"spare_sandboxes": 1, "max_parallel_envs": 3, "env": {"A": "pool", "B": "pool"}}
    with agentenv.SandboxPool(**pool_options, **options) as pool:
        yield pool


def test_create_takes_a_spare_and_gives_it_its_own_env(small_pool):
    small_pool.create(env={"C": "first"}).close()
    assert list_spares(small_pool) == []
    small_pool.create(env={"C": "second"}).close()
    spare_ids = wait_for_spares(small_pool, 1)
    assert small_pool.sandbox_count == 0
    with small_pool.create(env={"B": "third"}) as sandbox:
        assert ({sandbox.id}, sandbox.env["B"], small_pool.sandbox_count) == (spare_ids, "third", 1)
        assert run_checked(sandbox, "echo $A $B $C.") == "pool third .\n"
        kill_process(sandbox.host_pid)
        wait_until(lambda: sandbox.restart_count == 1, timeout=30)
        assert run_checked(sandbox, "echo $B") == "third\n"

    spare_ids = wait_for_spares(small_pool, 1)
    with small_pool.create(cwd="/other") as sandbox:
        assert sandbox.id not in spare_ids
        assert run_checked(sandbox, "pwd") == "/other\n"
    (spare,) = list_spares(small_pool)
    kill_process(spare.guest.process.pid)
    wait_until(lambda: spare.restart_count == 1, timeout=30)
    with small_pool.create() as sandbox:
        assert sandbox.restart_count == 0


def test_spare_yields_its_capacity_and_closes_with_its_snapshot(small_pool):
    small_pool.create().close()
    with small_pool.create() as sandbox:
        sandbox.write_file("/file", "text")
        wait_for_spares(small_pool, 1)
        for copy in sandbox.fork(2, include_processes=False):  # These need every slot.
            assert list_spares(small_pool) == []
            copy.close()
        with sandbox.snapshot(include_processes=False) as snapshot:
            for _ in range(2):
                small_pool.create(snapshot=snapshot).close()
            spare_ids = wait_for_spares(small_pool, 1)
            with small_pool.create(snapshot=snapshot) as copy:
                assert ({copy.id}, copy.read_file("/file")) == (spare_ids, b"text")
            wait_for_spares(small_pool, 1)
        wait_for_spares(small_pool, 0)
