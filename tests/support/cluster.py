"""Starts a Ray cluster of real nodes on the loopback interface of a private network namespace."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import ray

from support.helpers import wait_until

_RAY_EXECUTABLE = str(Path(sys.executable).with_name("ray"))
_HIDE_DIRECTORIES_SCRIPT = (
    'for path in $HIDDEN; do mount -t tmpfs hidden "$path" || exit; done; exec "$@"'
)
_FAST_HEALTH_CHECK_ENV_VARS = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_failure_threshold": "4",
}

assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray must be kept offline"


class LocalRayCluster:
    address = "127.0.0.1:6379"

    def __init__(self):
        self.nodes = {}

    def add_node(self, name, *, hidden_directories=(), memory_gib=4):
        """Start a node, on which `hidden_directories` appear empty. The first is the head node."""
        role_flags = ["--address", self.address]
        if not self.nodes:
            role_flags = ["--head", "--include-dashboard=false", "--port=6379"]
        first_port = 20000 + 1000 * len(self.nodes)
        node_flags = [
            "--block", "--disable-usage-stats", "--num-cpus=1", "--node-ip-address=127.0.0.1",
            f"--memory={memory_gib << 30}", f"--object-store-memory={256 << 20}",
            f"--min-worker-port={first_port}", f"--max-worker-port={first_port + 999}",
            f'--resources={{"{name}": 1}}',
        ]  # fmt: skip
        (scratch_directory := Path(os.environ["TMPDIR"], name)).mkdir()
        env_vars = {
            "HIDDEN": " ".join(map(str, hidden_directories)),
            "TMPDIR": str(scratch_directory),
        }
        unshare_prefix = ["unshare", "--mount", "sh", "-c", _HIDE_DIRECTORIES_SCRIPT, "sh"]
        self.nodes[name] = subprocess.Popen(
            [*unshare_prefix, _RAY_EXECUTABLE, "start", *role_flags, *node_flags],
            env=os.environ
            | {"PYTHONUNBUFFERED": "1", "RAY_worker_niceness": "0"}
            | _FAST_HEALTH_CHECK_ENV_VARS
            | env_vars,
            cwd="/",
            stdout=subprocess.PIPE,
            text=True,
        )
        assert any("--block" in line for line in self.nodes[name].stdout), f"{name} did not start"

    def get_node_id(self, name):
        return next(node["NodeID"] for node in ray.nodes() if name in node["Resources"])

    def list_processes(self, name):
        root_process = psutil.Process(self.nodes[name].pid)
        return [root_process, *root_process.children(recursive=True)]

    def kill_node(self, name):
        """Simulate a power failure: stop all of the processes before killing any."""
        processes = self.list_processes(name)
        for signal_number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal_number)
        self.nodes[name].communicate()

    def list_live_nodes(self):
        return [name for name, node in self.nodes.items() if node.poll() is None]

    def wait_until_clean(self):
        """Wait until no live node has an AgentENV scratch directory."""
        directories = [Path(os.environ["TMPDIR"], name) for name in self.list_live_nodes()]
        wait_until(lambda: not any(list(directory.glob("agentenv-*")) for directory in directories))


@contextmanager
def open_local_cluster():
    cluster = LocalRayCluster()
    try:
        yield cluster
    finally:
        ray.shutdown()  # Otherwise Ray terminates this process when it loses the head node.
        for name in cluster.list_live_nodes():
            cluster.kill_node(name)
