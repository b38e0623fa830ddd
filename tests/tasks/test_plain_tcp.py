"""Plain TCP and DNS from a task's container, for programs that ignore the proxy variables."""

import os
import shlex
import textwrap
import threading
from types import SimpleNamespace

import psutil
import pytest

import agentenv
from agentenv_guest.network.connections import reset_on_close
from support.fake_network import (
    OTHER_PUBLIC_ADDRESS,
    PUBLIC_ADDRESS,
    FakeNetwork,
    echo_data,
    run_tcp_server,
)
from support.helpers import (
    assert_no_leaks,
    build_unprivileged_prefix,
    require_backend,
    run_script,
    wait_until,
)
from support.tasks import BACKENDS, format_reward_script, require_programs, run_command, write_task

CLIENT_PRELUDE = """
import socket
def exchange(host, port, data=b"ping"):
    try:
        with socket.create_connection((host, port)) as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            return connection.makefile("rb").read().decode()
    except socket.gaierror as error:
        return "unknown" if error.errno == socket.EAI_NONAME else repr(error)
    except OSError:
        return "reset"
"""


def send_partial_response(connection):
    connection.recv(4)
    connection.sendall(b"partial")
    reset_on_close(connection)
    connection.close()


@pytest.fixture(scope="module", params=BACKENDS)
def testbed(request):
    require_backend(request.param)
    require_programs("python3")
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        assert_no_leaks(),
        run_tcp_server(echo_data) as port,
        run_tcp_server(send_partial_response) as failing_port,
    ):
        network = FakeNetwork(monkeypatch)
        allowed_domains = [
            f"db.example.test:{port}",
            f"db.example.test:{failing_port}",
            "private.example.test",
            "metadata.example.test",
            "loopback.example.test",
            "missing.example.test",
            f"{OTHER_PUBLIC_ADDRESS}/32",
        ]
        with agentenv.make(
            "Shell-v0", backend=request.param, allowed_domains=allowed_domains
        ) as env:
            env.reset()
            yield SimpleNamespace(env=env, network=network, port=port, failing_port=failing_port)


def run_client(testbed, source):
    """Run Python `source` in the container, and return the words that it prints."""
    testbed.network.lookups.clear()
    testbed.network.connections.clear()
    program = f"{CLIENT_PRELUDE}\nport = {testbed.port}\n{textwrap.dedent(source)}"
    return run_command(testbed.env, f"/usr/bin/python3 -Ic {shlex.quote(program)}").split()


# This is first, because its leak check must not run beside the shared engine of the others.
def test_grader_with_busybox_wget_reaches_agent_server(backend, tmp_path):
    require_programs("busybox")
    write_task(tmp_path, format_reward_script("busybox wget -qO- localhost:8080/hostname"))
    with agentenv.make("Shell-v0", backend=backend, config={"task": tmp_path}) as env:
        env.reset()
        run_command(env, "busybox httpd -p 8080 -h /etc")
        assert env.step("submit")[1] == 1


def test_allowed_name_and_address_are_reached_with_half_close(testbed):
    source = f"print(exchange('DB.example.test', port), exchange('{OTHER_PUBLIC_ADDRESS}', port))"
    assert run_client(testbed, source) == ["ping.", "ping."]
    assert testbed.network.connections == [
        (PUBLIC_ADDRESS, testbed.port),
        (OTHER_PUBLIC_ADDRESS, testbed.port),
    ]


def test_refused_name_is_never_resolved_on_host(testbed):
    source = "print(exchange('secret.db.example.test', port), exchange('other.example.test', port))"
    assert run_client(testbed, source) == ["unknown", "unknown"]
    assert testbed.network.lookups == []


def test_allowed_name_is_unknown_if_private_or_missing(testbed):
    source = """
        for name in ("private", "metadata", "loopback", "missing"):
            print(exchange(f"{name}.example.test", port))
    """
    assert run_client(testbed, source) == ["unknown"] * 4
    assert testbed.network.connections == []


def test_unlisted_address_or_port_is_reset(testbed):
    source = f"""
        print(exchange("db.example.test", 22), exchange("{PUBLIC_ADDRESS}", port))
        print(exchange("10.0.0.5", port), exchange("198.19.0.9", port))
    """
    assert run_client(testbed, source) == ["reset"] * 4
    assert testbed.network.connections == []


def test_server_reset_is_not_an_end_of_file(testbed):
    source = f"print(exchange('db.example.test', {testbed.failing_port}))"
    assert run_client(testbed, source) == ["reset"]
    assert len(testbed.network.connections) == 1


def test_connection_ends_when_client_resets_after_half_close(testbed):
    is_finished = threading.Event()

    def hold_connection(connection):
        connection.recv(1)
        is_finished.wait()

    def count_host_connections():
        return sum(item.raddr[1:] == (port,) for item in psutil.Process().net_connections("tcp"))

    with run_tcp_server(hold_connection) as port:
        source = f"""
            import struct, time
            connection = socket.create_connection(("{OTHER_PUBLIC_ADDRESS}", {port}))
            connection.shutdown(socket.SHUT_WR)
            time.sleep(0.2)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.close()
        """
        try:
            run_client(testbed, source)
            wait_until(lambda: testbed.network.connections and not count_host_connections())
        finally:
            is_finished.set()


def test_container_keeps_its_own_ports_and_has_no_udp_route(testbed):
    source = f"""
        import errno
        with socket.create_server(("", port)) as listener:
            print(exchange("db.example.test", port))
            socket.create_connection(("localhost", port)).sendall(b"local")
            print(listener.accept()[0].recv(5).decode())
        udp_socket = socket.socket(type=socket.SOCK_DGRAM)
        print(errno.errorcode[udp_socket.connect_ex(("{PUBLIC_ADDRESS}", 53))])
    """
    assert run_client(testbed, source) == ["ping.", "local", "ENETUNREACH"]


def test_client_that_ignores_no_proxy_reaches_container_itself(testbed):
    source = r"""
        with open("/etc/hosts", "a") as hosts_file:
            hosts_file.write("127.0.0.1 other Added.test # comment\n")
        with socket.create_server(("127.0.0.1", 80)) as listener:
            listener.settimeout(20)
            for request in (
                b"POST http://localhost?a HTTP/1.1\r\nProxy-Authorization: x\r\n\r\nbody",
                b"CONNECT added.test:80 HTTP/1.1\r\n\r\nping",
            ):
                client = socket.create_connection(("127.0.0.1", 13128))
                client.sendall(request)
                with listener.accept()[0] as connection:
                    print(connection.recv(100).decode())
                    connection.sendall(b"pong")
                print(client.makefile("rb").read().decode())
        print(exchange("127.0.0.1", 13128, b"GET http://[::1]:9/ HTTP/1.0\r\n\r\n").split()[1])
    """
    assert " ".join(run_client(testbed, source)) == (
        "POST /?a HTTP/1.1 Connection: close body pong ping HTTP/1.1 200 Connected pong 502"
    )
    assert testbed.network.lookups == []


def test_resolver_survives_malformed_queries(testbed):
    source = r"""
        header = bytes.fromhex("000101000001000000000000")
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.connect(("127.0.0.11", 53))
            for datagram in (b"", header, header + b"\xc0\x0c\0\1\0\1", header + b"\x05ab"):
                client.send(datagram)
            client.send(header + b"\x03a\n\xff\0\0\1\0\1")
            print(client.recv(512)[3] & 15)
        flags = socket.AI_ADDRCONFIG
        print(socket.getaddrinfo("db.example.test", 0, socket.AF_INET, flags=flags)[0][4][0][:7])
    """
    assert run_client(testbed, source) == ["3", "198.19."]


def test_concurrent_connections_and_large_transfer(testbed):
    source = """
        import os, threading
        address = socket.gethostbyname("db.example.test"), port
        connections = [socket.create_connection(address) for _ in range(100)]
        for index, connection in enumerate(connections):
            connection.sendall(bytes([index]))
        print(b"".join(item.recv(1) for item in connections) == bytes(range(100)))
        data = os.urandom(16 << 20)
        threading.Thread(target=connections[0].sendall, args=(data,)).start()
        print(connections[0].makefile("rb").read(len(data)) == data)
    """
    assert run_client(testbed, source) == ["True", "True"]


def test_next_episode_has_network_and_so_does_its_fork(testbed):
    testbed.env.reset()
    command = f"exec 3<>/dev/tcp/db.example.test/{testbed.port}; echo ping >&3; head -1 <&3"
    with testbed.env.fork(1) as forks:
        assert forks.step([command])[0]["output"] == ("ping\n",)
    assert run_command(testbed.env, command) == "ping\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="changing to another user needs root")
def test_unprivileged_user_has_plain_tcp_and_dns(tmp_path):
    """The trainer's network namespace has a public address on loopback, and no route out."""
    require_backend("sandbox")
    require_programs("ip", "unshare")
    source = f"""
        import socket, agentenv
        with (
            socket.create_server(("{PUBLIC_ADDRESS}", 8000)) as listener,
            agentenv.make("Shell-v0", backend="sandbox", network="public") as env,
        ):
            env.reset()
            env.step("echo ping >/dev/tcp/{PUBLIC_ADDRESS}/8000")
            listener.settimeout(30)
            print(listener.accept()[0].recv(4).decode())
            print(env.step("cat /etc/resolv.conf")[0]["output"])
    """
    setup = f'ip link set lo up && ip address add {PUBLIC_ADDRESS} dev lo && exec "$@"'
    prefix = ["unshare", "--net", "sh", "-c", setup, "sh", *build_unprivileged_prefix(tmp_path)]
    env_vars = {"AGENTENV_IMAGES": str(tmp_path / "images"), "no_proxy": "*"}
    assert run_script(source, *prefix, env=env_vars).split() == ["ping", "nameserver", "127.0.0.11"]
