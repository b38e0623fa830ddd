"""The network policy as a pure function, and the network and mounts of a Gymnasium env."""

import socket
import urllib.error
import urllib.request
from pathlib import Path

import pytest

import agentenv
from agentenv.scenario.policy import NetworkPolicy, canonicalize_host
from agentenv_guest.network import proxy_forwarder
from support.envs import ControlledEnv, try_call
from support.helpers import assert_no_leaks, require_backend
from support.tasks import run_host_server

ALLOWLIST_POLICY = NetworkPolicy.from_options(
    "none", ["Example.com.", "*.cdn.test", "bücher.test", "10.0.0.5:8080", "[::1]:9"]
)
PUBLIC_POLICY = NetworkPolicy.from_options("public", [])


@pytest.mark.parametrize(
    ("host", "is_allowed"),
    [
        ("example.com", True),
        ("EXAMPLE.COM.", True),
        ("a.b.cdn.test", True),
        ("xn--bcher-kva.test", True),
        ("www.example.com", False),
        ("example.com.other.test", False),
        ("notexample.com", False),
        ("cdn.test", False),
        ("notcdn.test", False),
        ("10.0.0.5", False),
    ],
)
def test_allowlist_allows_only_listed_hosts(host, is_allowed):
    assert ALLOWLIST_POLICY.allows_host(canonicalize_host(host), 443) == is_allowed
    assert PUBLIC_POLICY.allows_host(canonicalize_host(host), 443)
    assert not NetworkPolicy().allows_host(host, 443)


@pytest.mark.parametrize(
    "address",
    """127.0.0.1 0.0.0.0 10.0.0.5 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 224.0.0.1
    255.255.255.255 ::1 :: fe80::1 fe80::1%eth0 fd00:ec2::254 fec0::1 ff02::1 ::ffff:127.0.0.1
    ::127.0.0.1 64:ff9b::a9fe:a9fe 2002:7f00:1:: nonsense""".split(),  # noqa: SIM905
)
def test_unlisted_non_public_address_is_denied(address):
    assert not ALLOWLIST_POLICY.allows_address(address, 443)
    assert not PUBLIC_POLICY.allows_address(address, 443)


def test_public_and_listed_addresses_are_allowed():
    assert all(
        PUBLIC_POLICY.allows_address(address, 443) for address in ("93.184.216.34", "2606:4700::1")
    )
    assert ALLOWLIST_POLICY.allows_address("::ffff:10.0.0.5", 8080)
    assert ALLOWLIST_POLICY.allows_address("::1", 9)


@pytest.mark.parametrize("entry", ["https://example.com", "example.com/a", "*", "a b", "", "a.*.b"])
def test_invalid_allowed_domains_entry_is_rejected(entry):
    with pytest.raises(agentenv.ScenarioError, match=r"allowed_domains\.0: expected a host"):
        agentenv.make("CartPole-v1", allowed_domains=[entry])


def fetch_url(url):
    try:
        return urllib.request.urlopen(url).read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def send_to_proxy(data):
    with socket.create_connection(("127.0.0.1", proxy_forwarder.PORT)) as proxy:
        proxy.sendall(data)
        return proxy.recv(12)


def test_gymnasium_env_and_its_forks_have_same_policy_and_mounts(tmp_path):
    require_backend("sandbox")
    (tmp_path / "table").write_text("mounted")
    with run_host_server() as allowed_server, run_host_server() as other_server:
        options = {"allowed_domains": [allowed_server.address], "mounts": {"/data": tmp_path}}
        with assert_no_leaks(), agentenv.make(ControlledEnv, backend="sandbox", **options) as env:
            assert env.call("run_function", fetch_url, allowed_server.url) == "from the host"
            for malformed_request in (
                b"\0\r\n\r\n",
                b"GET / HTTP/1.0\r\n\r\n",
                b"CONNECT [:1 HTTP/1.0\r\n\r\n",
            ):
                assert env.call("run_function", send_to_proxy, malformed_request) == b"HTTP/1.1 400"
            with env.fork(1) as forks:
                assert forks.call("run_function", fetch_url, allowed_server.url) == (
                    "from the host",
                )
                assert forks.call("run_function", try_call, fetch_url, other_server.url) == (
                    "URLError",
                )
                request = f"GET {other_server.url} HTTP/1.0\r\n\r\n".encode()
                assert forks.call("run_function", send_to_proxy, request) == (b"HTTP/1.1 403",)
                assert forks.call("run_function", Path("/data/table").read_text) == ("mounted",)
                assert forks.call("run_function", try_call, Path("/data/new").touch) == ("OSError",)
    with pytest.raises(agentenv.BackendError, match="neither mounts nor network"):
        agentenv.make(ControlledEnv, backend="process", **options)
