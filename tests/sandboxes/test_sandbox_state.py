"""Snapshots, forks, pauses and the loss of a guest."""

import os
import signal

import pytest

import agentenv
from agentenv.images import store
from support.helpers import TIMEOUT_SCALE, kill_process, require_backend, wait_until
from support.sandboxes import count_sleeps, read_until, run_checked
from support.tasks import add_image_on_base, require_debian_image


def test_forks_are_independent(sandbox):
    run_checked(sandbox, "echo original >file; ln file link; rm /etc/hostname")
    copies = sandbox.fork(2)
    for index, copy in enumerate(copies):
        run_checked(copy, f"echo {index} >>file; test ! -e /etc/hostname")
    contents = [member.read_file("link") for member in (sandbox, *copies)]
    assert contents == [b"original\n", b"original\n0\n", b"original\n1\n"]


def test_running_processes_are_copied_exactly_or_refused(pool, sandbox):
    process = sandbox.spawn("while read number; do echo $((total += number)); done")
    process.write("1\n")
    read_until(process, b"1\n")
    sandbox.write_file("file", b"1")
    if pool.backend == "firecracker":
        (copy,) = sandbox.fork()
        copy.get_process(process.pid).write("5\n")
        assert read_until(copy.get_process(process.pid), b"\n") == b"6\n"
    else:
        with pytest.raises(agentenv.SnapshotError, match=r"bash \(pid.*include_processes=False"):
            sandbox.fork()
    for copy in sandbox.fork(3, include_processes=False):
        assert (copy.read_file("file"), copy.list_processes()) == (b"1", [])
    process.write("2\n")
    assert read_until(process, b"\n") == b"3\n"


def test_snapshot_is_restored_with_other_options_and_by_a_later_pool(pool, pool_options, tmp_path):
    with pool.create(env={"A": "a", "B": "b"}, disk_mb=100) as sandbox:
        run_checked(sandbox, "head -c 9M /dev/zero >/large")
        snapshot = sandbox.snapshot()
        sandbox.remove("/large")
    with pool.create(snapshot=snapshot, env={"B": "c"}, cwd="/new", disk_mb=50) as copy:
        assert run_checked(copy, "echo $A $B $PWD; wc -c </large") == "a c /new\n9437184\n"
    with pytest.raises(agentenv.AgentEnvError, match=r"disk_mb = 4|space|quota"):
        pool.create(snapshot=snapshot, disk_mb=4)
    snapshot.save(tmp_path)
    snapshot.close()
    with pytest.raises(agentenv.UsageError, match="closed"):
        pool.create(snapshot=snapshot)

    with agentenv.SandboxPool(**pool_options) as later_pool:
        copy = later_pool.create(snapshot=later_pool.load_snapshot(tmp_path))
        assert run_checked(copy, "echo $B $PWD; wc -c </large") == "b /work\n9437184\n"
        (tmp_path / "files.archive").write_bytes(b"truncated")
        with pytest.raises(agentenv.SnapshotError, match="corrupt"):
            later_pool.load_snapshot(tmp_path)


def test_paused_sandbox_does_not_run_even_during_a_snapshot(pool, sandbox):
    process = sandbox.spawn("echo started; while :; do echo >>ticks; sleep 0.01; done")
    read_until(process, b"started")
    wait_until(lambda: sandbox.list_directory("."))
    sandbox.pause()
    snapshots = [sandbox.snapshot(include_processes=False) for _ in range(2)]
    first_size, second_size = (pool.create(snapshot=item).stat("ticks").size for item in snapshots)
    assert (sandbox.is_paused, first_size) == (True, second_size)
    sandbox.resume()
    wait_until(lambda: sandbox.stat("ticks").size > first_size)


def test_lost_guest_keeps_its_files_and_loses_its_processes(sandbox):
    sandbox.write_file("before-fork", b"1")
    sandbox.fork()
    for restart_count in (1, 2):
        sandbox.write_file("file", str(restart_count))
        process = sandbox.spawn("sleep 9876")
        kill_process(sandbox.host_pid)
        with pytest.raises(agentenv.ProcessLostError):
            process.wait()
        assert run_checked(sandbox, "cat before-fork file") == f"1{restart_count}"
        assert (count_sleeps(sandbox), sandbox.restart_count) == (0, restart_count)


def test_unresponsive_guest_is_replaced():
    require_backend("sandbox")
    with agentenv.SandboxPool(backend="sandbox", start_timeout=4 * TIMEOUT_SCALE) as pool:
        sandbox = pool.create()
        process = sandbox.spawn("sleep 9876")
        os.kill(sandbox.host_pid, signal.SIGSTOP)
        with pytest.raises(agentenv.ProcessLostError, match="did not answer"):
            process.wait()
        assert run_checked(sandbox, "echo restarted") == "restarted\n"


def test_each_sandbox_has_its_own_image(pool):
    base_image = store.find_image(require_debian_image())
    image = add_image_on_base(base_image, {"marker": "text"})
    with pool.create(image.id, user="nobody", vcpu_count=0.5) as sandbox, pool.create() as other:
        assert (sandbox.image_id, sandbox.user) == (image.id, "nobody")
        assert run_checked(sandbox, "cat /marker; id -un") == "textnobody\n"
        assert other.exec("test -e /marker").exit_code == 1
