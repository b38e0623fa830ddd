"""Decides which hosts a guest may connect to. This module does no I/O."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Any

IpAddress = IPv4Address | IPv6Address
IpNetwork = IPv4Network | IPv6Network
_HOSTNAME_PATTERN = re.compile(r"([a-z0-9_]([a-z0-9_-]{0,62})\.)*[a-z0-9_][a-z0-9_-]{0,62}")
_HOST_AND_PORT_PATTERN = re.compile(r"(?:\[(.*)\]|([^:]*)):(\d{1,5})", re.ASCII)
# NAT64 and the deprecated IPv4-compatible form embed an IPv4 address in their last 32 bits.
_IPV4_EMBEDDING_NETWORKS = (IPv6Network("64:ff9b::/96"), IPv6Network("::/96"))
_ADDRESS_RANGE_PATTERN = re.compile(r"[0-9a-fA-F:.]+/\d+", re.ASCII)
_MAX_HOSTNAME_LENGTH = 253
_MAX_PORT = 65535
_LOCAL_DOMAINS = (".localhost", ".localdomain", ".local", ".internal", ".home.arpa")


def parse_address(text: str) -> IpAddress | None:
    """Return the IP address in `text`, or None. An IPv4-mapped address is returned as IPv4."""
    with contextlib.suppress(ValueError):
        address = ip_address(text)
        return getattr(address, "ipv4_mapped", None) or address
    return None


def is_loopback(host: str) -> bool:
    address = parse_address(host)
    return address.is_loopback if address else host == "localhost"


def canonicalize_host(host: str) -> str:
    """Return the canonical form of a hostname or IP address, or raise ValueError."""
    if address := parse_address(host.removeprefix("[").removesuffix("]")):
        return str(address)
    hostname = host.removesuffix(".").lower()
    if not hostname.isascii():
        hostname = hostname.encode("idna").decode()
    if len(hostname) > _MAX_HOSTNAME_LENGTH or not _HOSTNAME_PATTERN.fullmatch(hostname):
        raise ValueError("expected a host such as example.com, *.example.com or 10.0.0.5:8080")
    return hostname


def is_public(address: IpAddress) -> bool:
    """Return whether `address` is a globally routable unicast address."""
    if isinstance(address, IPv6Address):
        if any(address in network for network in _IPV4_EMBEDDING_NETWORKS):
            return is_public(IPv4Address(int(address) & 0xFFFFFFFF))
        if address.sixtofour or address.teredo or address.is_site_local or address.is_reserved:
            return False
    return address.is_global and not address.is_multicast


def _contains_range(outer: IpNetwork, inner: IpNetwork) -> bool:
    return inner.network_address in outer and inner.broadcast_address in outer


@dataclass(frozen=True)
class HostRule:
    """One entry of `allowed_domains` or `denied_domains`."""

    host: str  # A hostname, a wildcard such as `*.example.com`, an IP address or a CIDR range.
    port: int | None  # None matches every port.
    addresses: IpNetwork | None = None  # `host` as a range, unless it is a name.

    @classmethod
    def parse(cls, text: str) -> HostRule:
        """Parse `host` or `host:port`, or raise ValueError."""
        host, port = text.strip(), None
        if match := _HOST_AND_PORT_PATTERN.fullmatch(host):
            host, port = match[1] or match[2] or "", int(match[3])
            if port > _MAX_PORT:
                raise ValueError(f"expected a port of at most {_MAX_PORT}, not {port}")
        if _ADDRESS_RANGE_PATTERN.fullmatch(host):
            addresses = ip_network(host, strict=False)
            if addresses.num_addresses > 1:
                return cls(str(addresses), port, addresses)
            host = str(addresses.network_address)
        wildcard = "*." if host.startswith("*.") else ""
        host = wildcard + canonicalize_host(host.removeprefix(wildcard))
        return cls(host, port, ip_network(host) if parse_address(host) else None)

    def __str__(self) -> str:
        if self.port is None:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def matches_host(self, host: str, port: int | None) -> bool:
        """Return whether the rule matches a canonical `host`, on any port if `port` is None."""
        if port is not None and self.port not in (None, port):
            return False
        if address := parse_address(host):
            return self.addresses is not None and address in self.addresses
        return host == self.host or (self.host.startswith("*.") and host.endswith(self.host[1:]))

    def contains(self, other: HostRule) -> bool:
        """Return whether this rule matches every destination that `other` matches."""
        if self.port not in (None, other.port):
            return False
        if other.addresses is None:
            return self.matches_host(other.host, None)
        return self.addresses is not None and _contains_range(self.addresses, other.addresses)

    def allows_private_addresses(self) -> bool:
        """Return whether this rule, in an allowlist, opens addresses that are not public.

        A range that has public addresses opens only those: `128.0.0.0/1` excludes cloud metadata.
        """
        if self.addresses is None:
            return self.host == "localhost"
        if self.addresses.num_addresses == 1:
            return not is_public(self.addresses.network_address)
        return not self.addresses.is_global

    def may_overlap(self, other: HostRule) -> bool:
        """Return whether one connection can match both rules. A name can have any address."""
        if None not in (self.port, other.port) and self.port != other.port:
            return False
        if (self.addresses is None) != (other.addresses is None):
            return True
        first, second = replace(self, port=None), replace(other, port=None)
        return first.contains(second) or second.contains(first)


_ALL_TRAFFIC_RULE = HostRule.parse("0.0.0.0/0")  # As in E2B, it includes names and IPv6.


def _parse_rules(option_name: str, entries: Iterable[str]) -> tuple[HostRule, ...]:
    if isinstance(entries, str):
        raise ValueError(f"{option_name} must be a list of hosts, not the string {entries!r}")
    rules = []
    for entry in entries:
        try:
            if not isinstance(entry, str):
                raise ValueError("expected a string")
            rules.append(HostRule.parse(entry))
        except ValueError as error:
            raise ValueError(f"{option_name} has the invalid entry {entry!r}: {error}") from None
    return tuple(rules)


@dataclass(frozen=True)
class NetworkPolicy:
    """An egress allowlist. It is falsy if it allows no host.

    `denied_rules` are exceptions to `allows_public_hosts`, so `rules` take precedence over them.
    """

    allows_public_hosts: bool = False
    rules: tuple[HostRule, ...] = ()
    denied_rules: tuple[HostRule, ...] = ()

    @classmethod
    def from_options(
        cls, network: str, allowed_domains: Iterable[str], denied_domains: Iterable[str] = ()
    ) -> NetworkPolicy:
        """Return the policy for these options, or raise ValueError."""
        if network not in ("none", "public"):
            raise ValueError(f'network must be "none" or "public", not {network!r}')
        rules = _parse_rules("allowed_domains", allowed_domains)
        denied_rules = _parse_rules("denied_domains", denied_domains)
        if _ALL_TRAFFIC_RULE in rules:
            return cls(True, tuple(rule for rule in rules if rule != _ALL_TRAFFIC_RULE))
        if network == "none" or _ALL_TRAFFIC_RULE in denied_rules:
            return cls(False, rules)
        return cls(True, rules, denied_rules)

    def to_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `from_options`."""
        return {
            "network": "public" if self.allows_public_hosts else "none",
            "allowed_domains": list(map(str, self.rules)),
            "denied_domains": list(map(str, self.denied_rules)),
        }

    def __bool__(self) -> bool:
        return self.allows_public_hosts or bool(self.rules)

    def list_hosts(self) -> list[str]:
        return [rule.host for rule in self.rules]

    def list_loopback_ports(self) -> list[HostRule]:
        """Return the rules that allow one port of the host's loopback interface."""
        return [rule for rule in self.rules if rule.port and is_loopback(rule.host)]

    def _has_matching_rule(self, host: str, port: int | None) -> bool:
        return any(rule.matches_host(host, port) for rule in self.rules)

    def _is_denied(self, host: str, port: int | None) -> bool:
        return any(
            rule.port in (None, port) and rule.matches_host(host, port)
            for rule in self.denied_rules
        )

    def allows_host(self, host: str, port: int | None) -> bool:
        """Return whether `host` may be resolved, for `port` or, if that is None, for some port.

        Call this before the DNS lookup, because the lookup itself sends data out of the guest.
        """
        if self._has_matching_rule(host, port):
            return True
        return self.allows_public_hosts and not self._is_denied(host, port)

    def allows_address(self, resolved_address: str, port: int | None, host: str = "") -> bool:
        """Return whether the guest may connect to an address that the allowed `host` resolved to.

        The owner of a hostname can point it at any address, so a private one needs its own rule.
        """
        address = parse_address(resolved_address)
        if address is None:
            return False
        text = str(address)
        if is_public(address):
            is_listed = self._has_matching_rule(host, port) or self._has_matching_rule(text, port)
            return is_listed or not self._is_denied(text, port)
        if text in ("127.0.0.1", "::1") and self._has_matching_rule("localhost", port):
            return True
        return any(
            rule.matches_host(text, port) and rule.allows_private_addresses() for rule in self.rules
        )

    def allows_unknown_address(self, host: str, port: int | None) -> bool:
        """Return whether the allowed `host` may be reached if only a proxy can resolve it."""
        if self._has_matching_rule(host, port):
            return True
        is_local_name = "." not in host or host.endswith(_LOCAL_DOMAINS)
        return not is_local_name and not any(rule.addresses for rule in self.denied_rules)

    def _contains_rule(self, rule: HostRule) -> bool:
        is_private = rule.allows_private_addresses()
        if any(
            own.contains(rule) and (not is_private or own.allows_private_addresses())
            for own in self.rules
        ):
            return True
        return (
            self.allows_public_hosts
            and not is_private
            and not any(denied.may_overlap(rule) for denied in self.denied_rules)
        )

    def list_excess(self, limit: NetworkPolicy) -> list[str]:
        """Return the entries that allow more than `limit` does, with "public" for that mode.

        If the list is empty, `limit` allows every connection that this policy allows. The check is
        conservative: an entry is listed if only several entries of `limit` together contain it.
        """
        excess = [str(rule) for rule in self.rules if not limit._contains_rule(rule)]
        keeps_denials = all(
            any(own.contains(denied) for own in self.denied_rules) for denied in limit.denied_rules
        )
        if self.allows_public_hosts and not (limit.allows_public_hosts and keeps_denials):
            excess.insert(0, "public")
        return excess
