"""Connects the network namespaces of a project's containers through a router namespace.

Each container gets a veth pair to the router. Unlike a bridge, a router needs no further kernel
module. Constants are from the kernel's uapi headers.
"""

import os
import socket
import struct
from collections.abc import Mapping
from contextlib import nullcontext

from agentenv_guest.network import netlink
from agentenv_guest.network.netlink import Attributes, Request
from agentenv_guest.system import linux
from agentenv_guest.tasks.compose.service_container import ServiceContainer
from agentenv_guest.tasks.compose.spec import SUBNET_PREFIX
from agentenv_guest.tasks.container.container import Container

_RTM_NEWLINK, _RTM_NEWADDR, _RTM_NEWROUTE = 16, 20, 24
_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_LINKINFO, _IFLA_NET_NS_FD = 1, 3, 18, 28
_IFLA_INFO_KIND, _IFLA_INFO_DATA, _VETH_INFO_PEER = 1, 2, 1
_IFA_ADDRESS, _IFA_LOCAL = 1, 2
_RTA_DST, _RTA_GATEWAY = 1, 5
_RT_TABLE_MAIN, _RTPROT_STATIC, _RTN_UNICAST = 254, 4, 1
_IFF_UP = 1
_ROUTER_ADDRESS = socket.inet_aton(f"{SUBNET_PREFIX}1")
_SUBNET_ROUTE = Request(
    _RTM_NEWROUTE,
    struct.pack("=BB2xBBxB4x", socket.AF_INET, 24, _RT_TABLE_MAIN, _RTPROT_STATIC, _RTN_UNICAST),
    {_RTA_DST: socket.inet_aton(f"{SUBNET_PREFIX}0"), _RTA_GATEWAY: _ROUTER_ADDRESS},
)
# Above the indices of any default devices. The two ends of a pair must differ in their index, or
# the kernel reports the carrier up to a second late.
_ETH0_INDEX = 100


def _pack_link(index: int, flags: int = 0) -> bytes:
    return struct.pack("=4xiII", index, flags, flags)


def _build_veth_request(index: int, address: bytes, peer_namespace_fd: int) -> Request:
    peer_attributes: Attributes = {
        _IFLA_IFNAME: "eth0",
        _IFLA_ADDRESS: b"\x02\x42" + address,
        _IFLA_NET_NS_FD: struct.pack("=I", peer_namespace_fd),
    }
    peer = _pack_link(_ETH0_INDEX) + netlink.pack_attributes(peer_attributes)
    link_info: Attributes = {_IFLA_INFO_KIND: "veth", _IFLA_INFO_DATA: {_VETH_INFO_PEER: peer}}
    return Request(_RTM_NEWLINK, _pack_link(index), {_IFLA_LINKINFO: link_info})


def _build_link_requests(index: int, address: bytes, peer_address: bytes) -> list[Request]:
    """Bring a link up with a point-to-point address, which also adds the route to its peer."""
    address_header = struct.pack("=BB2xI", socket.AF_INET, 32, index)
    return [
        Request(_RTM_NEWLINK, _pack_link(index, _IFF_UP), {}),
        Request(_RTM_NEWADDR, address_header, {_IFA_LOCAL: address, _IFA_ADDRESS: peer_address}),
    ]


def _attach_current_namespace(router_fd: int, address: bytes) -> None:
    index = _ETH0_INDEX + address[-1]
    with open("/proc/self/ns/net", "rb") as namespace:
        linux.setns(router_fd, os.CLONE_NEWNET)
        try:
            requests = [
                _build_veth_request(index, address, namespace.fileno()),
                *_build_link_requests(index, _ROUTER_ADDRESS, address),
            ]
            netlink.send_requests(socket.NETLINK_ROUTE, requests)
        except OSError as error:
            message = f"Compose needs the kernel module veth, for a link that failed: {error}"
            raise OSError(message) from None
        finally:
            linux.setns(namespace.fileno(), os.CLONE_NEWNET)
    requests = [*_build_link_requests(_ETH0_INDEX, address, _ROUTER_ADDRESS), _SUBNET_ROUTE]
    netlink.send_requests(socket.NETLINK_ROUTE, requests)


def connect_containers(main: Container, others: Mapping[str, ServiceContainer]) -> None:
    """Give each container its address in `main.spec.peer_addresses`, until `main` is closed."""
    with main.runtime.preserve_namespaces():
        linux.unshare(os.CLONE_NEWNET)
        linux.write_kernel_file("/proc/sys/net/ipv4/ip_forward", "1")
        router_fd = main.own_fd(os.open("/proc/self/ns/net", os.O_RDONLY))
    for name, address in (main.spec.peer_addresses or {}).items():
        with others[name].enter_namespaces() if name in others else nullcontext():
            _attach_current_namespace(router_fd, socket.inet_aton(address))
