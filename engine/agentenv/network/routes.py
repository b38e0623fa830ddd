"""Resolves a guest's destination under its policy, and connects to it."""

import contextlib
import math
import socket
from typing import NamedTuple

import anyio
from anyio.abc import ByteStream

from agentenv.network.upstream_proxy import ProxyScheme, UpstreamProxy
from agentenv.scenario.policy import NetworkPolicy, is_loopback, is_public, parse_address

_CONNECT_TIMEOUT = 15.0
_PROXIED_LOOKUP_TIMEOUT = 2.0  # A host behind a proxy may have no DNS server that answers.


class RefusedHostError(Exception):
    """The policy refuses a host. The argument is the subject of the sentence that says why."""


class UnreachableHostError(Exception):
    """An allowed host does not resolve, or accepts no connection."""

    def __init__(self, message: str, is_unknown_name: bool = False) -> None:
        super().__init__(message)
        self.is_unknown_name = is_unknown_name


class Route(NamedTuple):
    """A way to reach `host`.

    Attributes:
        port: None for a DNS query.
        addresses: Those that the connection may use. Empty if only `proxy` can resolve `host`.
    """

    host: str
    port: int | None
    addresses: tuple[str, ...]
    proxy: UpstreamProxy | None = None

    def is_allowed(self, policy: NetworkPolicy) -> bool:
        if not policy.allows_host(self.host, self.port):
            return False
        if not self.addresses:
            return policy.allows_unknown_address(self.host, self.port)
        return all(policy.allows_address(item, self.port, self.host) for item in self.addresses)


def _is_public_address(text: str) -> bool:
    address = parse_address(text)
    return address is not None and is_public(address)


async def _resolve_host(host: str, timeout: float) -> tuple[str, ...]:
    try:
        with anyio.fail_after(timeout):
            address_infos = await anyio.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError as error:
        is_unknown_name = error.errno in (socket.EAI_NONAME, socket.EAI_NODATA)
        raise UnreachableHostError(f"{host}: {error.strerror}", is_unknown_name) from None
    return tuple(str(address_info[4][0]) for address_info in address_infos)


async def find_routes(
    policy: NetworkPolicy, host: str, port: int | None, scheme: ProxyScheme
) -> list[Route]:
    """Return the routes to `host` that `policy` allows, in order of preference.

    A direct route has one checked address, so DNS rebinding cannot bypass the policy. Only public
    hosts are reached through the upstream proxy.

    Raises:
        RefusedHostError, UnreachableHostError, UpstreamProxyError: There is no route.
    """
    if not policy.allows_host(host, port):
        raise RefusedHostError("it is")
    is_private = not _is_public_address(host) if parse_address(host) else is_loopback(host)
    proxy = None if is_private else UpstreamProxy.from_environment(scheme, host, port)
    try:
        addresses = await _resolve_host(host, _PROXIED_LOOKUP_TIMEOUT if proxy else math.inf)
    except UnreachableHostError:
        if proxy is None:
            raise
        addresses = ()
    if proxy and all(map(_is_public_address, addresses)):
        routes = [Route(host, port, addresses, proxy)]
    else:
        routes = [Route(host, port, (address,)) for address in addresses]
    if allowed_routes := [route for route in routes if route.is_allowed(policy)]:
        return allowed_routes
    if all(map(_is_public_address, addresses)):
        raise RefusedHostError("its address is denied or unknown, and it is")
    raise RefusedHostError("its address is not public, and is")


async def connect_route(route: Route, port: int) -> ByteStream | None:
    """Return a connection to the host of `route`, or None if its address accepts none."""
    if route.proxy:
        return await route.proxy.open_tunnel(route.host, port)
    with contextlib.suppress(OSError), anyio.move_on_after(_CONNECT_TIMEOUT):
        return await anyio.connect_tcp(route.addresses[0], port)
    return None
