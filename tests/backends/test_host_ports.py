"""Plain TCP from a guest to an allowed port of the trainer's loopback interface."""

import contextlib
import socket
import socketserver
import threading

import pytest

import agentenv
from support.envs import ControlledEnv, EnvAction, try_call
from support.helpers import TIMEOUT_SCALE, kill_process, require_backend

pytestmark = pytest.mark.timeout(120 * TIMEOUT_SCALE)


@contextlib.contextmanager
def run_simulator():
    """Yield a server that sends a greeting, reads until end of file, and replies in reverse."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"hello ")
            requests.append(self.rfile.read())
            self.wfile.write(requests[-1][::-1])

    requests = []
    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
        try:
            yield server.server_address[1], requests
        finally:
            server.shutdown()
            thread.join()


def send_request(host, port, data):
    with socket.create_connection((host, port)) as connection, connection.makefile("rb") as reader:
        greeting = reader.read(6)
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return greeting + reader.read()


def bind_port(port):
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize(
    ("backend", "host"),
    [
        ("sandbox", "127.0.0.1"),
        ("sandbox", "localhost"),
        pytest.param("firecracker", "localhost", marks=pytest.mark.firecracker),
    ],
)
def test_allowed_loopback_port_is_forwarded(backend, host):
    require_backend(backend)
    data = bytes(range(256)) * 1000
    with run_simulator() as (port, requests), run_simulator() as (other_port, _):

        def create_env():
            assert send_request(host, port, b"ab") == b"hello ba"
            return ControlledEnv()

        options = {"start_timeout": 60 * TIMEOUT_SCALE, "step_timeout": 30 * TIMEOUT_SCALE}
        with agentenv.make(
            create_env,
            backend=backend,
            allowed_domains=[f"{host}:{port}"],
            memory_mb=256,
            **options,
        ) as env:
            env.reset(seed=0)
            with env.fork(1) as forks:
                assert forks.call("run_function", send_request, host, port, b"cd") == (b"hello dc",)
            error_name = env.call("run_function", try_call, send_request, host, other_port, b"")
            assert error_name == "ConnectionRefusedError"
            env.call("run_function", bind_port, other_port)
            env.call("run_function", bind_port, 80)
            assert (
                env.call("run_function", send_request, host, port, data) == b"hello " + data[::-1]
            )

            kill_process(env.status().pid)
            assert "fault" in env.step(EnvAction.NOOP)[-1]
    assert requests.count(data) == 1


@pytest.mark.parametrize(
    "backend", ["sandbox", pytest.param("firecracker", marks=pytest.mark.firecracker)]
)
def test_snapshot_does_not_reset_forwarded_connection(backend):
    def open_connection(port):
        socket.simulator = socket.create_connection(("127.0.0.1", port))
        return socket.simulator.recv(6, socket.MSG_WAITALL)

    def finish_request():
        with socket.simulator as connection:
            connection.sendall(b"ab")
            connection.shutdown(socket.SHUT_WR)
            return connection.recv(2, socket.MSG_WAITALL)

    require_backend(backend)
    options = {"start_timeout": 60 * TIMEOUT_SCALE, "step_timeout": 30 * TIMEOUT_SCALE}
    with (
        run_simulator() as (port, _),
        agentenv.make(
            ControlledEnv,
            backend=backend,
            allowed_domains=[f"localhost:{port}"],
            memory_mb=256,
            **options,
        ) as env,
    ):
        assert env.call("run_function", open_connection, port) == b"hello "
        with contextlib.suppress(agentenv.EnvError):  # Its state may be impossible to capture.
            env.snapshot().close()
        assert env.call("run_function", finish_request) == b"ba"
