"""Address ranges, denied hosts and containment in a network policy. Nothing here does I/O."""

import itertools
import random

import pytest

from agentenv.scenario.policy import NetworkPolicy, parse_address

create_policy = NetworkPolicy.from_options


def is_allowed(policy, host, address, port=443):
    return policy.allows_host(host, port) and policy.allows_address(address, port, host)


def test_range_allows_its_addresses_and_no_name():
    policy = create_policy("none", ["10.1.0.0/16:5432", "8.8.8.0/24", "[fd00::/64]:5432"])
    assert is_allowed(policy, "10.1.2.3", "10.1.2.3", 5432)
    assert is_allowed(policy, "fd00::5", "fd00::5", 5432)
    assert is_allowed(policy, "8.8.8.8", "8.8.8.8")
    assert not is_allowed(policy, "10.1.2.3", "10.1.2.3", 22)
    assert not is_allowed(policy, "10.2.0.1", "10.2.0.1", 5432)
    assert not policy.allows_host("dns.test", None)


@pytest.mark.parametrize("entry", ["0.0.0.0/0", "0.0.0.0/1", "128.0.0.0/1", "::/0", "::/1"])
def test_range_with_public_addresses_opens_no_private_address(entry):
    policy = create_policy("none", [entry])
    for address in ("127.0.0.1", "10.0.0.1", "169.254.169.254", "0.0.0.0", "::1", "fd00::1"):
        assert not policy.allows_address(address, 80)


def test_denied_entries_subtract_from_public_unless_allowed():
    policy = create_policy("public", ["8.8.8.8", "a.test"], ["8.8.0.0/16", "*.bad.test", "c:25"])
    assert is_allowed(policy, "b.test", "1.1.1.1")
    assert not is_allowed(policy, "8.8.4.4", "8.8.4.4")
    assert not is_allowed(policy, "b.test", "::ffff:8.8.4.4")
    assert not policy.allows_host("x.bad.test", None)
    assert is_allowed(policy, "8.8.8.8", "8.8.8.8") and is_allowed(policy, "a.test", "8.8.4.4")
    assert policy.allows_host("c", None) and not policy.allows_host("c", 25)
    assert create_policy(**policy.to_options()) == policy


def test_denying_all_traffic_also_stops_lookups():
    assert create_policy("public", ["a.test"], ["0.0.0.0/0"]) == create_policy("none", ["a.test"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("open", []), "network must be .* not 'open'"),
        (("none", "a.test"), "allowed_domains must be a list"),
        (("none", [5]), "invalid entry 5: expected a string"),
        (("none", ["a.test:70000"]), "port of at most 65535"),
        (("public", [], ["10.0.0.0/40"]), "denied_domains has the invalid entry '10.0.0.0/40'"),
    ],
)
def test_invalid_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        create_policy(*options)


@pytest.mark.parametrize(
    ("limit", "contained", "excess"),
    [
        (
            ("none", ["*.a.test", "b.test:443", "10.0.0.0/8"]),
            ["x.a.test", "*.x.a.test:80", "*.a.test", "b.test:443", "10.1.0.0/16", "10.0.0.1:22"],
            ["a.test", "*.test", "xa.test", "b.test", "*.b.test:443", "10.0.0.0/7"],
        ),
        (
            ("public", []),
            ["*.test", "8.8.8.8", "8.0.0.0/8", "0.0.0.0/0"],
            ["localhost", "127.0.0.1:80", "10.0.0.0/8", "169.254.169.254", "[::1]:80"],
        ),
        (("none", ["0.0.0.0/1"]), ["8.8.8.8"], ["127.0.0.1", "10.0.0.0/8"]),
    ],
)
def test_excess_lists_entries_outside_limit(limit, contained, excess):
    policy = create_policy("none", contained + excess)
    assert policy.list_excess(create_policy(*limit)) == excess


def test_policy_without_excess_allows_nothing_that_its_limit_refuses():
    entries = """a.test *.a.test x.a.test:80 *.test localhost 127.0.0.1:80 10.0.0.0/8 10.0.0.5
        8.0.0.0/6 8.8.8.0/24:80 8.8.8.8 0.0.0.0/0 ::/0 ::1""".split()  # noqa: SIM905
    addresses = ["127.0.0.1", "10.0.0.5", "8.8.8.8", "1.1.1.1", "::1", "2606:4700::1"]
    hosts = ["a.test", "x.a.test", "other.example", "localhost", *addresses]
    connections = [
        (host, address, port)
        for host, address, port in itertools.product(hosts, addresses, (80, 443))
        if host == address or not parse_address(host)
    ]
    generator = random.Random(0)
    allowed_connections = {}
    for _ in range(100):
        lists = (generator.sample(entries, generator.randrange(4)) for _ in range(2))
        policy = create_policy(generator.choice(["none", "public"]), *lists)
        allowed_connections[policy] = {item for item in connections if is_allowed(policy, *item)}
    pairs = itertools.permutations(allowed_connections, 2)
    contained_pairs = [(policy, limit) for policy, limit in pairs if not policy.list_excess(limit)]
    assert len(contained_pairs) > 300
    for policy, limit in contained_pairs:
        assert allowed_connections[policy] <= allowed_connections[limit], (policy, limit)
    assert not any(policy.list_excess(policy) for policy in allowed_connections)
