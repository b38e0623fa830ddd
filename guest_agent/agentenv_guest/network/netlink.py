"""Encodes and sends netlink requests. A task guest has neither iproute2 nor a netlink library."""

import os
import socket
import struct
from collections.abc import Sequence
from typing import NamedTuple

NLM_F_ACK = 4
NLM_F_CREATE = 0x400
_NLM_F_REQUEST = 1
_NLA_F_NESTED = 0x8000
_HEADER = struct.Struct("=IHHII")  # struct nlmsghdr
_ERROR_CODE = struct.Struct("=i")  # The start of struct nlmsgerr.

# By attribute type. A list is a nested sequence of attributes that all have the type 1.
type Attributes = dict[int, bytes | str | Attributes | list[Attributes]]


class Request(NamedTuple):
    message_type: int
    header: bytes  # The structure that precedes the attributes.
    attributes: Attributes
    flags: int = NLM_F_ACK | NLM_F_CREATE


def pack_attributes(attributes: Attributes) -> bytes:
    packed = b""
    for attribute_type, value in attributes.items():
        flags = _NLA_F_NESTED if isinstance(value, dict | list) else 0
        if isinstance(value, dict):
            data = pack_attributes(value)
        elif isinstance(value, list):
            data = b"".join(pack_attributes({1: element}) for element in value)
        else:
            data = value.encode() + b"\0" if isinstance(value, str) else value
        packed += struct.pack("=HH", 4 + len(data), attribute_type | flags)
        packed += data + bytes(-len(data) % 4)
    return packed


def send_requests(protocol: int, requests: Sequence[Request]) -> None:
    """Send `requests` in one datagram, and raise OSError for the first that the kernel refuses."""
    datagram = b""
    for request in requests:
        body = request.header + pack_attributes(request.attributes)
        flags = _NLM_F_REQUEST | request.flags
        datagram += _HEADER.pack(_HEADER.size + len(body), request.message_type, flags, 0, 0) + body
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as netlink_socket:
        netlink_socket.send(datagram)  # The kernel has queued every reply when this returns.
        for _ in range(sum(bool(request.flags & NLM_F_ACK) for request in requests)):
            reply = netlink_socket.recv(1 << 13, socket.MSG_DONTWAIT)
            if error_number := -_ERROR_CODE.unpack_from(reply, _HEADER.size)[0]:
                raise OSError(error_number, os.strerror(error_number))
