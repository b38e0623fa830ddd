"""The forwarder and the proxy, joined by a socket pair: refusals are reported by status code."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from agentenv.network import proxy
from agentenv.network.streams import TrafficMeter
from agentenv.scenario.policy import NetworkPolicy
from agentenv_guest.network import proxy_forwarder
from agentenv_guest.tasks.browser.tabs import describe_http_error


class SingleConnectionListener:
    cancel_scope = contextlib.nullcontext()

    def __init__(self, connection):
        self._connections = [None, connection]

    async def accept(self):
        return self._connections.pop()


def send_request(request, allowed_hosts=()):
    """Return the response that the client receives, and the forwarder's report."""
    policies = {proxy_forwarder.ROLE_AGENT: NetworkPolicy.from_options("none", list(allowed_hosts))}
    server = proxy.EgressProxy("guest", policies, TrafficMeter(lambda: None))
    client, forwarder_client = socket.socketpair()
    forwarder_proxy, proxy_end = socket.socketpair()
    report_reader, report_writer = os.pipe()

    def run_forwarder():
        with forwarder_client, forwarder_proxy, open(report_writer, "wb"):
            forwarder_proxy.sendall(proxy_forwarder.ROLE_AGENT + request)
            proxy_forwarder._copy_bidirectionally(forwarder_client, forwarder_proxy, report_writer)

    with ThreadPoolExecutor(1) as executor, client, open(report_reader, "rb") as reports:
        forwarder_result = executor.submit(run_forwarder)
        anyio.run(server.serve, SingleConnectionListener(proxy_end), backend="trio")
        forwarder_result.result()
        with client.makefile("rb") as response:
            return response.read(), reports.read()


@contextlib.contextmanager
def serve_response(response):
    """Yield a loopback address that answers one request, and a future for that request."""

    def answer_request():
        with listener.accept()[0] as connection:
            request = connection.recv(4096)
            connection.sendall(response)
            return request

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as executor:
        listener.settimeout(30)
        yield f"127.0.0.1:{listener.getsockname()[1]}", executor.submit(answer_request)


def test_refusal_response_bytes_are_stable():
    assert send_request(b"GET http://other.test/ HTTP/1.0\r\n\r\n") == (
        b"HTTP/1.1 403 AgentENV refuses other.test\r\nContent-Type: text/plain\r\n"
        b"Connection: close\r\nContent-Length: 55\r\n\r\n"
        b"other.test is refused, as it is not in allowed_domains\n",
        b"other.test\n",
    )


def test_refusal_report_does_not_depend_on_reason_phrase(monkeypatch):
    monkeypatch.setattr(proxy, "REFUSAL_REASON_PREFIX", "Denied: ")
    response, report = send_request(b"CONNECT other.test:443 HTTP/1.0\r\n\r\n")
    assert response.startswith(b"HTTP/1.1 403 Denied: ") and report == b"other.test\n"


def test_malformed_request_is_not_reported_as_refusal():
    response, report = send_request(b"GET / HTTP/1.0\r\n\r\n")
    assert response.startswith(b"HTTP/1.1 400 Bad Request\r\n") and report == b"\n"


def test_server_response_with_refusal_text_counts_as_traffic():
    response = b"HTTP/1.1 403 AgentENV refuses other.test\r\n\r\n"
    with serve_response(response) as (address, forwarded):
        request = f"GET http://{address}/a HTTP/1.0\r\nProxy-Connection: close\r\nX-Id: 1\r\n\r\n"
        assert send_request(request.encode(), [address]) == (response, b"\n")
    expected = f"GET /a HTTP/1.0\r\nHost: {address}\r\nConnection: close\r\nX-Id: 1\r\n\r\n"
    assert forwarded.result() == expected.encode()


def test_tunnel_does_not_forward_status_header_to_client():
    with serve_response(b"pong") as (address, forwarded):
        result = send_request(f"CONNECT {address} HTTP/1.0\r\n\r\nping".encode(), [address])
    assert result == (b"HTTP/1.1 200 Connected\r\n\r\npong", b"\n")
    assert forwarded.result() == b"ping"


@pytest.mark.parametrize(
    ("request_head", "expected"),
    [
        (b"GET http://other.test/ HTTP/1.0\r\n\r\n", "AgentENV refuses other.test"),
        (b"GET / HTTP/1.0\r\n\r\n", "HTTP 400"),
    ],
)
def test_browser_shows_reason_phrase_only_for_refusal(request_head, expected):
    status_line = send_request(request_head)[0].decode().partition("\r\n")[0]
    _, status, reason = status_line.split(" ", 2)
    assert describe_http_error(int(status), reason) == expected
