"""Makes the kernel deliver a network namespace's outbound TCP connections to a local listener.

The namespace still has only its loopback interface. This module does the equivalent of:

    ip address add 198.18.0.1/32 dev lo
    ip route add local default dev lo src 198.18.0.1 table 100
    ip rule add priority 40000 ipproto tcp lookup 100
    nft add chain ip agentenv redirect { type filter hook prerouting priority mangle \\; }
    nft add rule ip agentenv redirect ip saddr 198.18.0.1 ip daddr != 198.18.0.1 \\
        ip daddr != 127.0.0.0/8 tproxy to 127.0.0.1:PORT

TPROXY keeps the destination as the accepted socket's own address, and needs no connection tracking,
whose table the host would share. Constants are from the kernel's uapi headers.
"""

import socket
import struct

from agentenv_guest.network import netlink
from agentenv_guest.network.netlink import Attributes, Request

SOURCE_ADDRESS = "198.18.0.1"
_LOOPBACK_INDEX = 1
_ROUTING_TABLE = 100
_RULE_PRIORITY = 40000  # After the main table, so that every other route takes precedence.
_RTM_NEWADDR, _RTM_NEWROUTE, _RTM_NEWRULE = 20, 24, 32
_IFA_LOCAL = 2
_RTA_OIF, _RTA_PREFSRC = 4, 7
_RTPROT_STATIC, _RT_SCOPE_HOST, _RTN_LOCAL = 4, 254, 2
_FRA_PRIORITY, _FRA_IP_PROTO = 6, 22
_FR_ACT_TO_TBL = 1

_NETLINK_NETFILTER = 12
_NFNL_SUBSYS_NFTABLES = 10
_NFNL_MSG_BATCH_BEGIN, _NFNL_MSG_BATCH_END = 16, 17
_NFT_MSG_NEWTABLE, _NFT_MSG_NEWCHAIN, _NFT_MSG_NEWRULE = 0, 3, 6
_NFTA_TABLE_NAME = 1
_NFTA_CHAIN_TABLE, _NFTA_CHAIN_NAME, _NFTA_CHAIN_HOOK = 1, 3, 4
_NFTA_RULE_TABLE, _NFTA_RULE_CHAIN, _NFTA_RULE_EXPRESSIONS = 1, 2, 4
_NFPROTO_IPV4 = 2
_NF_INET_PRE_ROUTING, _NF_IP_PRI_MANGLE = 0, -150
_NFT_REG_1, _NFT_REG_2 = 1, 2
_NFT_PAYLOAD_NETWORK_HEADER = 1
_NFT_CMP_EQ, _NFT_CMP_NEQ = 0, 1
_SOURCE_OFFSET, _DESTINATION_OFFSET = 12, 16  # In the IPv4 header.
_TABLE_NAME, _CHAIN_NAME = "agentenv", "redirect"


def _number_fields(*values: int | bytes | str | Attributes) -> Attributes:
    """Return attributes with the types 1, 2 and so on. nftables has big-endian integers."""
    return {
        attribute_type: struct.pack("!i", value) if isinstance(value, int) else value
        for attribute_type, value in enumerate(values, 1)
    }


def _build_expression(name: str, *fields: int | Attributes) -> Attributes:
    return _number_fields(name, _number_fields(*fields))


def _build_header_match(offset: int, operator: int, value: bytes) -> list[Attributes]:
    return [
        _build_expression("payload", _NFT_REG_1, _NFT_PAYLOAD_NETWORK_HEADER, offset, len(value)),
        _build_expression("cmp", _NFT_REG_1, operator, _number_fields(value)),
    ]


def _add_tproxy_rule(listener_host: str, listener_port: int) -> None:
    source = socket.inet_aton(SOURCE_ADDRESS)
    expressions = [
        *_build_header_match(_SOURCE_OFFSET, _NFT_CMP_EQ, source),
        *_build_header_match(_DESTINATION_OFFSET, _NFT_CMP_NEQ, source),
        *_build_header_match(_DESTINATION_OFFSET, _NFT_CMP_NEQ, bytes([127])),
        _build_expression("immediate", _NFT_REG_1, _number_fields(socket.inet_aton(listener_host))),
        _build_expression("immediate", _NFT_REG_2, _number_fields(listener_port.to_bytes(2))),
        _build_expression("tproxy", _NFPROTO_IPV4, _NFT_REG_1, _NFT_REG_2),
    ]
    objects: dict[int, Attributes] = {
        _NFT_MSG_NEWTABLE: {_NFTA_TABLE_NAME: _TABLE_NAME},
        _NFT_MSG_NEWCHAIN: {
            _NFTA_CHAIN_TABLE: _TABLE_NAME,
            _NFTA_CHAIN_NAME: _CHAIN_NAME,
            _NFTA_CHAIN_HOOK: _number_fields(_NF_INET_PRE_ROUTING, _NF_IP_PRI_MANGLE),
        },
        _NFT_MSG_NEWRULE: {
            _NFTA_RULE_TABLE: _TABLE_NAME,
            _NFTA_RULE_CHAIN: _CHAIN_NAME,
            _NFTA_RULE_EXPRESSIONS: expressions,
        },
    }
    header = struct.pack("!BxH", _NFPROTO_IPV4, _NFNL_SUBSYS_NFTABLES)  # struct nfgenmsg
    requests = [
        Request(_NFNL_SUBSYS_NFTABLES << 8 | message_type, header, attributes)
        for message_type, attributes in objects.items()
    ]
    begin, end = (
        Request(message_type, header, {}, flags=0)
        for message_type in (_NFNL_MSG_BATCH_BEGIN, _NFNL_MSG_BATCH_END)
    )
    netlink.send_requests(_NETLINK_NETFILTER, [begin, *requests, end])


def _add_local_route() -> None:
    source = socket.inet_aton(SOURCE_ADDRESS)
    # The headers are struct ifaddrmsg, struct rtmsg and struct fib_rule_hdr.
    address = Request(
        _RTM_NEWADDR,
        struct.pack("=BB2xI", socket.AF_INET, 32, _LOOPBACK_INDEX),
        {_IFA_LOCAL: source},
    )
    route = Request(
        _RTM_NEWROUTE,
        struct.pack(
            "=B3x4B4x", socket.AF_INET, _ROUTING_TABLE, _RTPROT_STATIC, _RT_SCOPE_HOST, _RTN_LOCAL
        ),
        {_RTA_OIF: struct.pack("=I", _LOOPBACK_INDEX), _RTA_PREFSRC: source},
    )
    rule = Request(
        _RTM_NEWRULE,
        struct.pack("=B3xB2xB4x", socket.AF_INET, _ROUTING_TABLE, _FR_ACT_TO_TBL),
        {
            _FRA_PRIORITY: struct.pack("=I", _RULE_PRIORITY),
            _FRA_IP_PROTO: bytes([socket.IPPROTO_TCP]),
        },
    )
    netlink.send_requests(socket.NETLINK_ROUTE, [address, route, rule])


def redirect_connections(listener: socket.socket) -> None:
    """Deliver TCP connections that have no other route to `listener`, or raise OSError."""
    listener.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
    _add_tproxy_rule(*listener.getsockname())
    _add_local_route()
