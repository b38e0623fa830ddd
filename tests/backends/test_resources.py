"""Pausing of idle guests, CPU affinity, cgroup limits, the artifact quota and OOM scores."""

import os
import time
from functools import partial

import anyio
import gymnasium
import psutil
import pytest
from gymnasium.vector import SyncVectorEnv

import agentenv
from agentenv.backends import cgroups
from agentenv.backends.artifacts import ArtifactDirectory, ArtifactWriter
from agentenv.scheduler import admission, plan
from support.helpers import (
    TIMEOUT_SCALE,
    assert_no_leaks,
    assert_same,
    assert_same_rollout,
    get_local_backend,
    kill_process,
    make_vec,
    require_backend,
    run_script,
    wait_until,
)
from support.tasks import BACKENDS, require_debian_image, run_command, run_host_server

pytestmark = pytest.mark.timeout(120 * TIMEOUT_SCALE)
LONG_TIMEOUTS = {"step_timeout": 60 * TIMEOUT_SCALE, "start_timeout": 60 * TIMEOUT_SCALE}


def get_states(envs):
    """Return the supervisors' states without an API call, which would poll the multiplexer."""
    return [handle.supervisor.state for handle in envs._controller.guest_handles]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.smoke
def test_idle_shell_is_paused_and_resumes_with_its_state(backend):
    require_backend(backend)
    options = {
        "idle_timeout": 0.3 * TIMEOUT_SCALE,
        "memory_mb": 256,
        "allowed_domains": ["127.0.0.1"],
    }
    with (
        run_host_server() as server,
        assert_no_leaks(),
        agentenv.make(
            "Shell-v0", image=require_debian_image(), backend=backend, **options, **LONG_TIMEOUTS
        ) as env,
    ):
        env.reset()
        run_command(env, "x=$RANDOM$RANDOM; echo $x >/x; sleep 999 & stopped=$!; kill -STOP $!")
        run_command(env, "while :; do echo >>/ticks; sleep 0.05; done &")
        guest = psutil.Process(env.status().pid)
        wait_until(lambda: get_states(env) == ["paused"])
        if backend == "firecracker":
            wait_until(lambda: not guest.is_running(), 30)  # The VMM exits, freeing its memory.
        else:
            process_tree = [guest, *guest.children(recursive=True)]

            def get_statuses():
                return {process.status() for process in process_tree if process.is_running()}

            wait_until(lambda: get_statuses() <= {"stopped", "zombie"})
        assert env.status().state == "paused"
        wait_for_tick = "a=$(wc -l </ticks); until (($(wc -l </ticks) > a)); do :; done"
        run_command(env, f"[[ $x == $(</x) && $(ps -o state= $stopped) == T ]] && {wait_for_tick}")
        run_command(env, f"curl -sf {server.url}")
        assert env.status().restarts == 0
        wait_until(lambda: get_states(env) == ["paused"])


def test_paused_envs_can_be_stepped_forked_saved_killed_and_closed(tmp_path):
    reference = SyncVectorEnv([partial(gymnasium.make, "CartPole-v1")] * 2)
    with assert_no_leaks(), make_vec("CartPole-v1", 2, idle_timeout=0.1) as envs:
        assert_same_rollout(envs, reference, 3)
        wait_until_paused = partial(wait_until, lambda: get_states(envs) == ["paused"] * 2)
        wait_until_paused()
        envs.save(tmp_path / "save")
        assert get_states(envs) == ["paused"] * 2
        with envs.fork(1) as forks, agentenv.load_vec(tmp_path / "save") as loaded:
            pid = envs._controller.guest_handles[0].connection.pid
            wait_until_paused()
            expected = reference.step([0, 1])
            assert_same(forks.step([0, 1]), expected)  # Forks descend from the paused guests.
            assert_same(loaded.step([0, 1]), expected)
        kill_process(pid)
        assert_same(envs.step([0, 1]), expected)
        wait_until_paused()


def test_only_idle_envs_are_paused():
    async def main():
        options = {"backend": get_local_backend(), "idle_timeout": 0.5}
        async with agentenv.open_vec("CartPole-v1", 2, **options) as envs, envs.acquire() as env:
            while envs.status()[1].state != "paused":
                await env.reset()
                await anyio.sleep(0.02)
                assert get_states(envs)[0] == "running"

    anyio.run(main)


def test_guest_affinity_follows_trainer_or_cpus_option():
    first_cpu, *other_cpus = sorted(os.sched_getaffinity(0))
    if not other_cpus:
        pytest.skip("this needs two CPUs")
    with make_vec("GridWorld-v0", 4, cpus=[other_cpus[0]]) as envs:
        envs.reset()
        for _ in range(3000):  # Without `cpus`, fast batches spread guests across CPUs.
            envs.step([0] * 4)
        affinities = [os.sched_getaffinity(status.pid) for status in envs.status()]
        assert affinities == [{other_cpus[0]}] * 4
    source = f"""
        import os, agentenv
        os.sched_setaffinity(0, [{first_cpu}])
        with agentenv.make("CartPole-v1", backend={get_local_backend()!r}) as env:
            print(os.sched_getaffinity(env.status().pid))
        try:
            agentenv.make("CartPole-v1", backend={get_local_backend()!r}, cpus=[{other_cpus[0]}])
        except agentenv.BackendError as error:
            print(error)
    """
    expected_error = f"cpus: this process may use [{first_cpu}], not {other_cpus[0]}"
    assert run_script(source).splitlines() == [f"{{{first_cpu}}}", expected_error]


def test_cpu_quota_is_read_from_ancestor_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "get_own_cgroups", lambda: {"": "pod/job"})
    (tmp_path / "pod/job").mkdir(parents=True)
    (tmp_path / "pod/job/cpu.max").write_text("max 100000\n")
    assert cgroups.get_cpu_quota() == float("inf")
    (tmp_path / "pod/cpu.max").write_text("150000 100000\n")
    assert cgroups.get_cpu_quota() == 1.5


@pytest.mark.parametrize(
    ("own_cgroups", "files"),
    [
        (
            {"": "pod/job"},
            {
                "pod/job/pids.max": "max",
                "pod/pids.max": "100",
                "pod/memory.max": "9000000",
                "pod/memory.stat": "anon 700000\nfile 5000000\nshmem 300000",
            },
        ),
        (
            {"pids": "pod/job", "blkio,memory": "pod", "": ""},
            {
                "pids/pod/pids.max": "100",
                "memory/pod/memory.limit_in_bytes": "9000000",
                "memory/pod/memory.stat": "rss 1\ntotal_rss 700000\ntotal_shmem 300000",
            },
        ),
    ],
)
def test_admission_respects_cgroup_limits(own_cgroups, files, tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "get_own_cgroups", lambda: own_cgroups)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    capacity = admission.get_host_capacity()
    assert (capacity.available_bytes, capacity.process_limit) == (8_000_000, 100)
    with pytest.raises(agentenv.CapacityError, match=r"pids\.max is 100"):
        admission.check_before_start(
            plan.plan_unbuilt_groups("GridWorld-v0", 51, {}),
            capacity._replace(available_bytes=2**40),
        )


def test_directories_count_toward_artifact_quota(tmp_path):
    writer = ArtifactWriter(ArtifactDirectory(tmp_path), "guest", max_bytes=5 * 4096)
    for path in ("a/b/one", "a/b/one", "c/d/two", "a/b/three"):
        with writer.receive(path, 0):
            pass
    copied_names = {path.name for path in (tmp_path / "files/guest").rglob("*")}
    assert copied_names == {"a", "b", "one", "three"}


def test_guest_oom_score_exceeds_high_trainer_score():
    source = f"""
        import agentenv, pathlib
        pathlib.Path("/proc/self/oom_score_adj").write_text("900")
        with agentenv.make("GridWorld-v0", backend={get_local_backend()!r}) as env:
            print(pathlib.Path(f"/proc/{{env.status().pid}}/oom_score_adj").read_text())
    """
    assert int(run_script(source)) == 1000


class BusyLoopEnv(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def measure_cpu_share(self):
        start_time, start_cpu_time = time.monotonic(), time.process_time()
        while time.monotonic() < start_time + 2:
            pass
        return (time.process_time() - start_cpu_time) / (time.monotonic() - start_time)


@pytest.mark.sandbox
@pytest.mark.cgroup_v2
def test_cpu_limit_is_enforced_by_its_cgroup_or_refused():
    make_env = partial(
        agentenv.make, BusyLoopEnv, backend=get_local_backend(), cpu_limit=0.5, **LONG_TIMEOUTS
    )
    if cgroups.find_delegated_cgroup() is None:
        with pytest.raises(agentenv.BackendError, match="cpu_limit needs a cgroup v2"):
            make_env()
        return
    with make_env() as env:
        assert env.call("measure_cpu_share") < 0.6
