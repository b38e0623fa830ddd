"""A sandbox's changing network policy, and connections from the trainer to its ports."""

import os
import signal
import socket
import textwrap
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import agentenv
from agentenv.errors import ProcessLostError, SandboxClosedError
from support.fake_network import PUBLIC_ADDRESS, FakeNetwork, echo_data, run_tcp_server
from support.helpers import START_TIMEOUT, assert_no_leaks, require_backend, wait_until
from support.tasks import BACKENDS, require_programs

ECHO_SERVER = textwrap.dedent("""
    import socket, socketserver, sys
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            while data := self.request.recv(65536):
                self.request.sendall(data)
            self.request.sendall(b".")
    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
        request_queue_size = 64
    server = Server((sys.argv[1], 8000), Handler)
    print("ready", flush=True)
    server.serve_forever()
""")


@pytest.fixture(scope="module", params=BACKENDS)
def pool(request):
    require_backend(request.param)
    require_programs("python3")
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        assert_no_leaks(),
        agentenv.SandboxPool(backend=request.param, start_timeout=START_TIMEOUT) as pool,
    ):
        FakeNetwork(monkeypatch)
        yield pool


@pytest.fixture(scope="module")
def port():
    with run_tcp_server(echo_data) as port:
        yield port


def can_reach(sandbox, host, port):
    command = f"exec 3<>/dev/tcp/{host}/{port} && echo ping >&3 && head -1 <&3"
    return sandbox.exec(command, timeout=60).stdout == b"ping\n"


def start_relay(sandbox, port, host, uses_proxy=False):
    """Return a process that sends its input over one connection, and prints the replies."""
    connect = f"exec 3<>/dev/tcp/{host}/{port}"
    if uses_proxy:
        connect = (
            "exec 3<>/dev/tcp/127.0.0.1/13128; "
            rf"printf 'CONNECT {host}:{port} HTTP/1.0\r\n\r\n' >&3; read <&3; read <&3"
        )
    relay = sandbox.spawn(f"{connect}; exec 4<&0; cat <&4 >&3 & cat <&3 2>/dev/null; kill $!")
    assert is_connected(relay)
    return relay


def is_connected(relay):
    relay.write("ping")
    return (chunk := relay.read()) is not None and chunk.data == b"ping"


def test_closed_sandbox_is_opened_and_closed_again(pool, port):
    with pool.create() as sandbox:
        reader = sandbox.spawn("cat")
        assert not sandbox.network_policy and not can_reach(sandbox, "db.example.test", port)
        sandbox.set_network(allowed_domains=["db.example.test"])
        assert can_reach(sandbox, "db.example.test", port)
        assert not can_reach(sandbox, "other.example.test", port)
        assert sandbox.get_refused_hosts() == ["other.example.test"]
        assert sandbox.exec("echo $https_proxy").stdout.startswith(b"http://127.0.0.1:")
        reader.close_stdin()  # The new forwarder must not hold this pipe open.
        assert reader.wait().exit_code == 0

        sandbox.set_network("none")
        assert not can_reach(sandbox, "db.example.test", port)
        assert sandbox.get_refused_hosts() == ["db.example.test"]


def test_tightening_closes_only_connections_that_are_no_longer_allowed(pool, port):
    with pool.create(network="public") as sandbox:
        kept = start_relay(sandbox, port, "other.example.test")
        revoked = [
            start_relay(sandbox, port, "db.example.test"),
            start_relay(sandbox, port, "db.example.test", uses_proxy=True),
            start_relay(sandbox, port, PUBLIC_ADDRESS),
        ]
        sandbox.set_network("public", denied_domains=[f"{PUBLIC_ADDRESS}/32"])
        assert [relay.read() for relay in revoked] == [None] * 3
        assert is_connected(kept)


def test_policy_is_kept_by_fork_pause_and_restart(pool, port):
    def list_reachable(sandbox):
        names = ("db", "other")
        return [name for name in names if can_reach(sandbox, f"{name}.example.test", port)]

    with pool.create(network="public", denied_domains=["db.example.test"]) as sandbox:
        assert list_reachable(sandbox) == ["other"]
        sandbox.pause()
        sandbox.set_network(allowed_domains=["db.example.test"])
        sandbox.resume()
        with sandbox.fork()[0] as copy:
            assert list_reachable(copy) == ["db"]
            copy.set_network("none")
        process = sandbox.spawn("sleep 1000")
        os.kill(sandbox.host_pid, signal.SIGKILL)
        with pytest.raises(ProcessLostError):
            process.wait()
        assert list_reachable(sandbox) == ["db"]


def test_snapshot_of_closed_sandbox_can_get_network(pool, port):
    with (
        pool.create() as sandbox,
        sandbox.snapshot() as snapshot,
        pool.create(snapshot=snapshot, allowed_domains=["db.example.test"]) as copy,
    ):
        assert can_reach(copy, "db.example.test", port)


def test_invalid_argument_changes_nothing(pool):
    with pool.create(allowed_domains=["a.test"]) as sandbox:
        with pytest.raises(agentenv.ScenarioError, match=r"denied_domains\.0: expected a host"):
            sandbox.set_network("public", denied_domains=["http://b.test"])
        with pytest.raises(agentenv.ScenarioError, match="allowed_domains"):
            sandbox.set_network(allowed_domains="b.test")
        with pytest.raises(agentenv.UsageError, match="port: expected at most 65535"):
            sandbox.forward_port(70000)
        assert sandbox.network_policy.list_hosts() == ["a.test"]
    with pytest.raises(SandboxClosedError):
        sandbox.forward_port(80)


def exchange_data(address, data):
    with socket.create_connection(address, timeout=60) as client, ThreadPoolExecutor(1) as executor:
        reply = executor.submit(client.makefile("rb").read)
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        return reply.result()


def is_listening(address):
    with socket.socket() as client:
        return client.connect_ex(address) == 0


def test_forwarded_port_serves_concurrent_clients_until_closed(pool):
    with pool.create() as sandbox:
        forward, other_forward = sandbox.forward_port(8000), sandbox.forward_port(8000)
        address = forward.host, forward.port
        assert forward.url == f"http://127.0.0.1:{forward.port}"
        assert exchange_data(address, b"") == b""  # Nothing listens yet.
        sandbox.spawn(["/usr/bin/python3", "-Ic", ECHO_SERVER, "127.0.0.1"]).read()
        messages = [os.urandom(size) for size in (4 << 20, *range(15))]
        with ThreadPoolExecutor(len(messages)) as executor:
            replies = executor.map(exchange_data, [address] * len(messages), messages)
            assert list(replies) == [message + b"." for message in messages]
        with pytest.raises(OSError, match="Address already in use"):
            sandbox.forward_port(8000, local_port=forward.port)
        forward.close()
        assert not is_listening(address)
    wait_until(lambda: not is_listening((other_forward.host, other_forward.port)))


def test_async_connection_reaches_ipv6_loopback_of_its_own_sandbox(pool):
    async def check_connections():
        options = {"backend": pool.backend, "start_timeout": START_TIMEOUT}
        async with agentenv.open_sandbox_pool(**options) as async_pool:
            sandbox, other_sandbox = await async_pool.create(), await async_pool.create()
            await (await sandbox.spawn(["/usr/bin/python3", "-Ic", ECHO_SERVER, "::1"])).read()
            with pytest.raises(ConnectionRefusedError, match="port 8000"):
                await other_sandbox.connect_port(8000)
            async with await sandbox.connect_port(8000) as stream:
                await stream.send(b"ping")
                await stream.send_eof()
                assert b"".join([data async for data in stream]) == b"ping."
            await sandbox.forward_port(8000)  # The pool closes it.

    anyio.run(check_connections)
