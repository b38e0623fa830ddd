"""Guest connections through the proxy that the host's environment names."""

import base64
import contextlib
import socket
from types import SimpleNamespace
from urllib.parse import quote

import anyio
import pytest

import agentenv
from agentenv.backends.egress import EgressListener
from agentenv.network.proxy import EgressProxy
from agentenv.network.streams import TrafficMeter
from agentenv.scenario.policy import NetworkPolicy
from agentenv_guest.network.proxy_forwarder import ROLE_AGENT, STATUS_HEADER
from support.fake_network import PUBLIC_ADDRESS, FakeNetwork, echo_data, run_tcp_server
from support.helpers import START_TIMEOUT
from support.tasks import run_command

PASSWORD = "s3cr@t/?"
TOKEN = base64.b64encode(f"user:{PASSWORD}".encode())
AUTHORIZATION = b"Proxy-Authorization: Basic %b\r\n" % TOKEN
OK_RESPONSE = b"HTTP/1.1 200 OK\r\n\r\n"


@pytest.fixture
def upstream(monkeypatch, caplog):
    """A proxy that records `requests`, sends `response`, and then echoes if it is a tunnel."""
    state = SimpleNamespace(requests=[], response=OK_RESPONSE, request_end=b"\r\n\r\n")
    state.network = FakeNetwork(monkeypatch)

    def handle_connection(connection):
        request = b""
        while state.request_end not in request and (data := connection.recv(4096)):
            request += data
        connection.sendall(state.response)
        if request.startswith(b"CONNECT"):
            state.requests.append(request)
            echo_data(connection)
        else:
            connection.shutdown(socket.SHUT_WR)
            state.requests.append(request + connection.recv(4096))

    with contextlib.ExitStack() as stack:
        state.port = stack.enter_context(run_tcp_server(handle_connection))
        state.stop = stack.close
        url = f"http://user:{quote(PASSWORD, safe='')}@127.0.0.1:{state.port}"
        monkeypatch.setenv("HTTP_PROXY", url)
        monkeypatch.setenv("HTTPS_PROXY", url)
        yield state
    log_text = " ".join(record.getMessage() for record in caplog.get_records("call"))
    assert "s3cr" not in log_text and TOKEN.decode() not in log_text


def send_request(request, allowed_domains=(), denied_domains=(), until=None):
    """Return what a guest with a public network receives, to end of file or through `until`."""
    policy = NetworkPolicy.from_options("public", allowed_domains, denied_domains)
    proxy = EgressProxy("guest", {ROLE_AGENT: policy}, TrafficMeter(lambda: None))

    async def exchange_request():
        source, sender = socket.socketpair(type=socket.SOCK_SEQPACKET)
        guest, host = socket.socketpair()
        with sender, host:
            socket.send_fds(sender, [b"."], [host.fileno()])
        response = b""
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(proxy.serve, listener := EgressListener(source))
            async with await anyio.abc.UNIXSocketStream.from_socket(guest) as stream:
                await stream.send(ROLE_AGENT + request)
                async for data in stream:
                    response += data
                    if until and response.endswith(until):
                        break
            listener.close()
        return response

    response = anyio.run(exchange_request, backend="trio")
    assert b"s3cr" not in response and TOKEN[:-2] not in response
    return response[STATUS_HEADER.size + response[1] :]


@pytest.mark.parametrize("host", [b"db.example.test", b"only-the-proxy-resolves.test"])
def test_tunnel_is_opened_by_name_with_credentials(upstream, host):
    upstream.response = OK_RESPONSE + b"greeting "
    response = send_request(b"CONNECT %b:443 HTTP/1.0\r\n\r\nping" % host, until=b"ping")
    assert response == b"HTTP/1.1 200 Connected\r\n\r\ngreeting ping"
    assert upstream.requests == [
        b"CONNECT %b:443 HTTP/1.1\r\nHost: %b:443\r\n%b\r\n" % (host, host, AUTHORIZATION)
    ]


def test_http_request_is_forwarded_alone_with_checked_host(upstream):
    upstream.request_end = b"0\r\n\r\n"
    request = (
        b"POST http://denied.test\\@db.example.test/a?b HTTP/1.1\r\nHost: denied.test\r\n"
        b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n4;x=y\r\nbody\r\n0\r\n\r\n"
        b"GET http://denied.test/ HTTP/1.1\r\nHost: denied.test\r\n\r\n"
    )
    assert send_request(request, denied_domains=["denied.test"]) == OK_RESPONSE
    upstream.stop()
    assert upstream.requests == [
        b"POST http://db.example.test/a?b HTTP/1.1\r\nHost: db.example.test\r\n"
        b"Connection: close\r\n%bTransfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n0\r\n\r\n"
        % AUTHORIZATION
    ]


@pytest.mark.parametrize(
    ("host", "denied_domains"),
    [
        ("private.example.test", []),
        ("loopback.example.test", []),
        ("169.254.169.254", []),
        ("unresolved.internal", []),
        ("intranet", []),
        ("db.example.test", [PUBLIC_ADDRESS]),
        ("unresolved.test", [PUBLIC_ADDRESS]),
    ],
)
def test_policy_applies_before_upstream_proxy(upstream, host, denied_domains):
    response = send_request(f"CONNECT {host}:443 HTTP/1.0\r\n\r\n".encode(), [], denied_domains)
    assert response.startswith(b"HTTP/1.1 403 ") and upstream.network.connections == []


@pytest.mark.parametrize(
    ("host", "no_proxy", "direct_address"),
    [
        ("db.example.test", "a.test, .example.test", PUBLIC_ADDRESS),
        ("db.example.test", "*", PUBLIC_ADDRESS),
        (PUBLIC_ADDRESS, "<local>,93.184.0.0/16", PUBLIC_ADDRESS),
        ("private.example.test", "", "10.0.0.5"),
        ("db.example.test", "ample.test,db.example.test:1", None),
    ],
)
def test_no_proxy_and_listed_private_hosts_are_direct(
    upstream, monkeypatch, host, no_proxy, direct_address
):
    monkeypatch.setenv("NO_PROXY", no_proxy)
    with run_tcp_server(echo_data) as port:
        request = f"CONNECT {host}:{port} HTTP/1.0\r\n\r\nping".encode()
        assert send_request(request, ["10.0.0.5"], until=b"ping").endswith(b"ping")
    expected = (direct_address, port) if direct_address else ("127.0.0.1", upstream.port)
    assert upstream.network.connections == [expected]


@pytest.mark.parametrize("start_line", [b"CONNECT a.test:443", b"GET http://a.test/"])
@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (b"HTTP/1.1 407 No\r\n\r\n", b"answered 407: check the credentials"),
        (b"HTTP/1.1 503 No\r\n\r\n<a href=%b>" % quote(AUTHORIZATION).encode(), b"answered 503"),
        (b"nonsense\r\n\r\n", b"no valid HTTP response"),
    ],
)
def test_proxy_failure_is_reported_without_credentials(upstream, start_line, response, expected):
    upstream.response = response
    received = send_request(b"%b HTTP/1.0\r\n\r\n" % start_line)
    assert received.startswith(b"HTTP/1.1 502 ") and expected in received


def test_server_error_is_passed_on(upstream):
    upstream.response = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 404 Not Found\r\n\r\nno such page"
    assert send_request(b"GET http://a.test/ HTTP/1.0\r\n\r\n") == upstream.response


def test_trace_request_never_carries_credentials(upstream):
    response = send_request(b"TRACE http://a.test/ HTTP/1.0\r\n\r\n", until=b"\r\n\r\n")
    assert response == b"TRACE / HTTP/1.0\r\nHost: a.test\r\nConnection: close\r\n\r\n"


@pytest.mark.parametrize("url", ["socks5://user:s3cret@127.0.0.1", "http://user:s3cr/t@127.0.0.1"])
def test_invalid_proxy_url_is_named_without_its_value(upstream, monkeypatch, url):
    monkeypatch.setenv("HTTPS_PROXY", url)
    assert b"HTTPS_PROXY must have the form" in send_request(b"CONNECT a.test:443 HTTP/1.0\r\n\r\n")


def test_shell_reaches_upstream_with_plain_tcp_and_never_sees_it(backend, upstream):
    options = {"allowed_domains": ["unresolved.test"], "start_timeout": START_TIMEOUT}
    with agentenv.make("Shell-v0", backend=backend, **options) as env:
        env.reset()
        command = "exec 3<>/dev/tcp/unresolved.test/5432; echo ping >&3; head -1 <&3"
        assert run_command(env, command) == "ping\n"
        assert "s3cr" not in run_command(env, "env; cat /proc/*/environ 2>&1 | tr -d '\\0'")
    assert upstream.requests[0].startswith(b"CONNECT unresolved.test:5432 ")
