"""Tests on three Ray nodes, of which only the first has the trainer's code, mounts and images."""

import http.server
import os
import signal
import subprocess
import sys
import threading
import urllib.request
from collections import Counter
from functools import partial
from pathlib import Path

import anyio
import gymnasium
import numpy as np
import psutil
import pytest
import ray
from gymnasium.vector import SyncVectorEnv

import agentenv
from agentenv.cluster.node_client import NodeClient
from agentenv.metrics import records
from support.cluster import open_local_cluster
from support.helpers import (
    PROJECT_ROOT,
    assert_same,
    assert_same_rollout,
    kill_process,
    start_script,
    wait_until,
)

USER_ENVS_SOURCE = """
import os, threading, time
from pathlib import Path
import gymnasium, numpy as np

class WalkEnv(gymnasium.Env):
    def __init__(self, size=1, is_deterministic=True):
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.action_space = gymnasium.spaces.Box(-1, 1, (size,), np.float64)
        self.is_deterministic, self.stride = is_deterministic, float(Path("stride.txt").read_text())

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.random(self.observation_space.shape)
        return self.position, {}

    def step(self, action):
        if action[0] > 1:
            time.sleep(action[0])
        noise = 0 if self.is_deterministic else os.urandom(1)[0]
        self.position = self.position + action * self.stride + noise
        return self.position, self.np_random.random(), False, False, {}

    def write_file(self, name):
        Path(name).write_text("kept")

    def fetch_url(self, url):
        import urllib.request
        return urllib.request.urlopen(url).status
"""


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    (directory / "user_envs.py").write_text(USER_ENVS_SOURCE)
    (directory / "stride.txt").write_text("0.5")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.syspath_prepend(directory)
        yield directory


@pytest.fixture(scope="module")
def hidden_directories(project_directory, tmp_path_factory):
    (image_directory := Path(os.environ["AGENTENV_IMAGES"])).mkdir(parents=True, exist_ok=True)
    return [project_directory, tmp_path_factory.mktemp("tables"), image_directory]


@pytest.fixture(scope="module")
def ray_cluster(hidden_directories):
    with open_local_cluster() as ray_cluster:
        ray_cluster.add_node("first", memory_gib=2)
        ray_cluster.add_node("second", hidden_directories=hidden_directories, memory_gib=2)
        ray_cluster.add_node("third", hidden_directories=hidden_directories, memory_gib=4)
        yield ray_cluster


@pytest.fixture
def make_vec(ray_cluster):
    yield partial(agentenv.make_vec, cluster=ray_cluster.address, backend="sandbox")
    ray_cluster.wait_until_clean()


def create_reference_envs(count, **config):
    from user_envs import WalkEnv

    return SyncVectorEnv([partial(WalkEnv, **config)] * count)


def assert_same_steps(envs, reference, step_count=5):
    for _ in range(step_count):
        actions = reference.action_space.sample()
        assert_same(envs.step(actions), reference.step(actions))


def test_missing_cluster_error_gives_start_command():
    with pytest.raises(agentenv.BackendError, match="ray start --head"):
        agentenv.make_vec("CartPole-v1", 2, cluster="auto")


def test_rollout_matches_reference_with_one_call_per_node_and_step(
    make_vec, ray_cluster, monkeypatch
):
    def raise_interrupt(*arguments):
        monkeypatch.undo()
        raise KeyboardInterrupt

    reference = SyncVectorEnv([partial(gymnasium.make, "CartPole-v1")] * 16)
    with make_vec("CartPole-v1", 16, cluster="auto") as envs:
        env_counts_by_node = Counter(status.node for status in envs.status())
        env_counts = [
            env_counts_by_node[ray_cluster.get_node_id(name)] for name in ray_cluster.nodes
        ]
        assert env_counts == [4, 4, 8]  # Proportional to memory.
        assert_same_rollout(envs, reference, 20)
        call_counts = Counter()
        start_call = NodeClient.start_call

        def count_call(node, method, *arguments):
            call_counts[method] += 1
            return start_call(node, method, *arguments)

        monkeypatch.setattr(NodeClient, "start_call", count_call)
        assert_same_steps(envs, reference, 600)  # Enough steps to trigger checkpoints.
        assert 3 * 600 <= call_counts["forward_batch"] < 3 * 630

        # A reset must work after Ctrl-C interrupts the sending of a step.
        monkeypatch.setattr(NodeClient, "start_call", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            envs.step([0] * 16)
        assert_same_rollout(envs, reference, 5)


def test_vector_api_works_with_code_transferred_from_trainer(make_vec, tmp_path):
    size = 300_000  # Each action and each observation is 2.4 MB.
    reference, config = create_reference_envs(4, size=size), {"size": size}
    with make_vec("user_envs:WalkEnv", 4, config=config, run_dir=tmp_path / "run") as envs:
        assert_same_rollout(envs, reference, 2)
        kill_process(envs.status()[1].pid)
        assert_same_steps(envs, reference, 1)
        assert "SIGKILL" in envs.status()[1].last_fault

        actions = reference.action_space.sample()
        with envs.snapshot() as snapshot, envs.fork(2) as forked_envs:
            expected = envs.step(actions)[0]
            assert_same(forked_envs.step(np.tile(actions, (2, 1)))[0], np.tile(expected, (2, 1)))
            envs.restore(snapshot)
        envs.save(tmp_path / "save")

        actions[2, 0] = 1.5  # Env 2 sleeps, so the others reply first.
        envs.send(actions)
        assert sorted(envs.recv(3)[-1]["env_id"]) == [0, 1, 3]
        assert envs.recv()[-1]["env_id"] == [2]
        envs.call("write_file", "note.txt")
    assert len(list(tmp_path.glob("run/files/*/note.txt"))) == 4
    with agentenv.load_vec(tmp_path / "save", cluster=None) as envs:
        assert_same_steps(envs, reference, 1)


def test_auto_backend_falls_back_to_process_on_nodes(make_vec, monkeypatch):
    def disable_isolating_backends(actor):
        from agentenv.backends.sandbox.backend import SandboxBackend, SandboxRefused

        async def refuse_start(backend, probe=False):
            raise SandboxRefused("user namespaces are forbidden")

        os.environ["AGENTENV_FIRECRACKER"] = "/nowhere"
        SandboxBackend.start = refuse_start

    async def initialize_restricted_node(node, file_view):
        await node.call("__ray_call__", disable_isolating_backends)
        await initialize_node(node, file_view)

    initialize_node = NodeClient.initialize_node
    monkeypatch.setattr(NodeClient, "initialize_node", initialize_restricted_node)
    with make_vec("user_envs:WalkEnv", 4, backend="auto") as envs:
        assert {status.backend for status in envs.status()} == {"process"}
        assert_same_rollout(envs, create_reference_envs(4), 2)


def test_open_vec_under_asyncio(ray_cluster):
    """The other tests run the engine under trio."""

    async def main():
        async with agentenv.open_vec("GridWorld-v0", 3, cluster=ray_cluster.address) as envs:
            batch_observations, _ = await envs.reset(seed=5)
            async with envs.acquire() as env:
                assert_same((await env.reset(seed=6))[0], batch_observations[1])

    anyio.run(main, backend="asyncio")
    ray_cluster.wait_until_clean()


def test_constructor_and_capacity_errors_match_local_errors(make_vec):
    with pytest.raises(agentenv.EnvError, match="unexpected keyword argument 'colour'"):
        make_vec("user_envs:WalkEnv", 3, config={"colour": 1})
    with pytest.raises(agentenv.CapacityError, match=r"8,192\.0 MiB is available"):
        make_vec("CartPole-v1", 100_000)


def test_run_recording_idle_timeout_and_step_timeout(make_vec, tmp_path):
    """These share one test, because starting the node actors takes seconds."""
    reference = create_reference_envs(6)
    options = {"run_dir": tmp_path, "idle_timeout": 0.5, "monitoring": {"interval": 0.2}}
    with make_vec("user_envs:WalkEnv", 6, step_timeout=2, **options) as envs:
        assert_same_rollout(envs, reference, 3)
        guest = psutil.Process(envs.status()[0].pid)
        wait_until(lambda: guest.status() == psutil.STATUS_STOPPED)
        assert_same_steps(envs, reference)
        info = envs.step(np.array([[99.0]] + [[0.0]] * 5))[-1]
        assert info["_fault"].tolist() == [True] + [False] * 5
        assert "did not answer" in info["fault"][0]
    (directory,) = records.read_engine_descriptions(tmp_path)
    assert max(sample["memory_bytes"] for sample in records.read_stream(directory, "samples")) > 4e6


def test_image_and_mount_are_transferred_to_every_node(make_vec, hidden_directories):
    if not (image := os.environ.get("AGENTENV_TEST_DEBIAN")):
        pytest.fail("AGENTENV_TEST_DEBIAN must name a tar of Debian's root")
    _, mount_source, _ = hidden_directories
    (mount_source / "table").write_text("seven")
    with make_vec("Shell-v0", 4, image=image, mounts={"/data": mount_source}) as envs:
        assert len({status.node for status in envs.status()}) == 3
        envs.reset()
        # This shares the test's guests, because a task env is slow to start on new nodes.
        envs.step_async([{"command": "sleep 10000", "timeout": 10_000}] * 4)
        with pytest.raises(agentenv.AgentEnvError, match="timed out"):
            envs.step_wait(0.3)
        envs.reset()  # It returns only if the cancellation has reached every node.
        outputs = envs.step(["cat /data/table; ls /usr/bin/tcc"] * 4)[0]["output"]
        assert outputs == ("seven/usr/bin/tcc\n",) * 4


def assert_network_changes_and_port_is_forwarded(sandbox, http_server_url):
    fetch = ["busybox", "wget", "-qO-", f"{http_server_url}stride.txt"]
    sandbox.set_network(allowed_domains=["127.0.0.1"])
    assert sandbox.exec(fetch).stdout == b"0.5"
    sandbox.set_network(allowed_domains=["127.0.0.1:1"])
    assert b"403" in sandbox.exec(fetch).stderr
    assert sandbox.get_refused_hosts() == ["127.0.0.1"]
    sandbox.exec("busybox httpd -p 8080 -h /etc")
    with urllib.request.urlopen(f"{sandbox.forward_port(8080).url}/hostname") as response:
        assert response.read() == b"agentenv\n"


def test_sandboxes_run_fork_and_recover_on_nodes(ray_cluster, http_server_url):
    data = os.urandom(5 << 20)
    with agentenv.SandboxPool(cluster=ray_cluster.address, backend="sandbox") as pool:
        sandboxes = [pool.create(memory_mb=200 + index) for index in range(4)]
        for sandbox in sandboxes:  # Only the first node has the image.
            sandbox.write_file("/data", data)
        (copy,) = sandbox.fork()
        process = sandbox.spawn("cat")
        process.write("text")
        assert process.read() == ("stdout", b"text")
        sandbox.pause()
        (files_copy,) = sandbox.fork(include_processes=False)
        sandbox.resume()
        sandbox._target._machine.guest.process.kill()
        with pytest.raises(agentenv.ProcessLostError):
            process.wait()
        assert all(member.read_file("/data") == data for member in (*sandboxes, copy, files_copy))
        assert len({member._target._machine.guest.node_id for member in sandboxes}) == 3
        assert_network_changes_and_port_is_forwarded(copy, http_server_url)
    ray_cluster.wait_until_clean()


def test_killed_trainer_leaks_no_guests_or_files_on_nodes(ray_cluster):
    source = f"""
        import agentenv
        envs = agentenv.make_vec("GridWorld-v0", 4, cluster={ray_cluster.address!r})
        print(*(status.pid for status in envs.status()))
        input()
    """
    with start_script(source) as trainer:
        guests = [psutil.Process(int(pid)) for pid in trainer.stdout.readline().split()]
        trainer.send_signal(signal.SIGKILL)
    assert len(guests) == 4
    wait_until(lambda: not any(guest.is_running() for guest in guests), 30)
    ray_cluster.wait_until_clean()


def test_ray_cluster_example_uses_every_node(ray_cluster):
    output = subprocess.check_output([sys.executable, PROJECT_ROOT / "examples/ray_cluster.py"])
    assert output.count(b"envs on node") == 3


@pytest.fixture
def http_server_url():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_envs_of_lost_node_are_restored_exactly_or_report_fault(
    make_vec, ray_cluster, http_server_url
):
    reference, killed_node_id = create_reference_envs(8), ray_cluster.get_node_id("third")
    with (
        make_vec("user_envs:WalkEnv", 8) as deterministic_envs,
        make_vec(
            "user_envs:WalkEnv", 4, config={"is_deterministic": False}
        ) as nondeterministic_envs,
        make_vec("user_envs:WalkEnv", 4, allowed_domains=["127.0.0.1"]) as networked_envs,
    ):
        assert_same_rollout(deterministic_envs, reference, 300)
        for envs in (nondeterministic_envs, networked_envs):
            envs.reset(seed=0)
            for _ in range(10):
                envs.step(envs.action_space.sample())
        assert networked_envs.call("fetch_url", http_server_url) == (200,) * 4
        was_on_killed_node = {
            envs: [status.node == killed_node_id for status in envs.status()]
            for envs in (deterministic_envs, nondeterministic_envs, networked_envs)
        }
        assert all(map(any, was_on_killed_node.values()))

        actions = reference.action_space.sample()
        actions[:, 0] = 1.2  # The envs sleep, so the node dies during the step.
        threading.Timer(0.3, ray_cluster.kill_node, ["third"]).start()
        assert_same(deterministic_envs.step(actions), reference.step(actions))
        assert_same_steps(deterministic_envs, reference, 20)
        was_restarted = [status.restarts == 1 for status in deterministic_envs.status()]
        assert was_restarted == was_on_killed_node[deterministic_envs]
        assert killed_node_id not in {status.node for status in deterministic_envs.status()}
        for envs in (nondeterministic_envs, networked_envs):
            *_, truncated, info = envs.step(envs.action_space.sample())
            assert truncated.tolist() == was_on_killed_node[envs]
            assert set(info["fault"][truncated]) == {"the guest was lost with its node"}
            assert "fault" not in envs.step(envs.action_space.sample())[-1]


def test_dead_node_actors_are_restarted_until_ray_shuts_down(make_vec, ray_cluster):
    reference = create_reference_envs(4)
    with make_vec("user_envs:WalkEnv", 4, max_restarts=2) as envs:
        assert_same_rollout(envs, reference, 10)
        for name in ray_cluster.list_live_nodes():
            (actor_process,) = [
                process
                for process in ray_cluster.list_processes(name)
                if "ray::NodeActor" in process.cmdline()[0]
            ]
            actor_process.kill()
        assert_same_steps(envs, reference)
        assert [status.restarts for status in envs.status()] == [1] * 4

        ray.shutdown()  # This also precedes `close` when a trainer exits with an env open.
        assert envs.step(envs.action_space.sample())[3].all()
        with pytest.raises(agentenv.EnvError, match="every node of the cluster has been lost"):
            envs.reset()
    assert not ray.is_initialized()
