"""The DNS messages and the addresses of a container's resolver. No query leaves the guest.

The resolver asks the host whether a name is allowed and exists, with `ROLE_DNS` and a line, and
gets one `ResponseCode` byte. It answers with an address that stands for the name, so that a later
connection can be checked, and resolved on the host, by name.
"""

import contextlib
import os
import re
import socket
import struct
from binascii import crc32
from enum import IntEnum
from typing import NamedTuple

ROLE_DNS = b"d"
RESOLVER_ADDRESS = "127.0.0.11"
PORT = 53
_CONFIG_PATH = "/etc/resolv.conf"
_HEADER = struct.Struct("!HHHHHH")  # The id, the flags, and the record count of each section.
_QUESTION_SUFFIX = struct.Struct("!HH")  # The type and the class.
_RESPONSE_AND_OPCODE_BITS, _RECURSION_DESIRED = 0xF800, 0x0100
_RESPONSE_FLAGS = 0x8080  # A response, with recursion available.
_TYPE_A, _CLASS_IN = 1, 1
_QUESTION_NAME_POINTER = 0xC000 | _HEADER.size
_TTL_SECONDS = 5
_MAX_LABEL_BYTES, _MAX_NAME_BYTES = 63, 255
_LABEL_PATTERN = re.compile(rb"[\w-]+")
# 198.19.0.0/16 is reserved for benchmarks, so no public host has one of these addresses.
_FIRST_ADDRESS, _ADDRESS_COUNT = 0xC6130001, 0xFFFE


class ResponseCode(IntEnum):
    NO_ERROR = 0
    SERVER_FAILURE = 2
    NAME_ERROR = 3
    REFUSED = 5


class Query(NamedTuple):
    query_id: int
    flags: int
    question: bytes
    hostname: str | None  # None if the name has characters that no hostname has.
    is_address_query: bool

    @classmethod
    def parse(cls, datagram: bytes) -> Query | None:
        """Return the standard query in `datagram`, or None if it is anything else."""
        with contextlib.suppress(IndexError, struct.error):
            query_id, flags, question_count, *_ = _HEADER.unpack_from(datagram)
            labels, offset = [], _HEADER.size
            while 0 < (size := datagram[offset]) <= _MAX_LABEL_BYTES:
                labels.append(datagram[offset + 1 : offset + 1 + size])
                offset += 1 + size
            record_type = _QUESTION_SUFFIX.unpack_from(datagram, offset + 1)
            is_valid_name = size == 0 and offset - _HEADER.size < _MAX_NAME_BYTES
            if is_valid_name and question_count == 1 and not flags & _RESPONSE_AND_OPCODE_BITS:
                question = datagram[_HEADER.size : offset + 1 + _QUESTION_SUFFIX.size]
                is_hostname = all(map(_LABEL_PATTERN.fullmatch, labels))
                hostname = b".".join(labels).decode().lower() if is_hostname else None
                return cls(query_id, flags, question, hostname, record_type == (_TYPE_A, _CLASS_IN))
        return None

    def format_response(self, response_code: int, address: str | None = None) -> bytes:
        flags = _RESPONSE_FLAGS | self.flags & _RECURSION_DESIRED | response_code
        response = _HEADER.pack(self.query_id, flags, 1, bool(address), 0, 0) + self.question
        if address is None:
            return response
        record = struct.pack("!HHHIH", _QUESTION_NAME_POINTER, _TYPE_A, _CLASS_IN, _TTL_SECONDS, 4)
        return response + record + socket.inet_aton(address)


class AddressTable:
    """Gives each hostname an address. It is a hash, so that it is the same in a guest's copies."""

    def __init__(self) -> None:
        self._hostnames: dict[str, str] = {}

    def assign_address(self, hostname: str) -> str | None:
        """Return the address of `hostname`, or None if every address is in use."""
        start_index = crc32(hostname.encode())
        for index in range(start_index, start_index + _ADDRESS_COUNT):
            address = socket.inet_ntoa((_FIRST_ADDRESS + index % _ADDRESS_COUNT).to_bytes(4))
            if self._hostnames.setdefault(address, hostname) == hostname:
                return address
        return None

    def get_host(self, address: str) -> str:
        """Return the hostname that `address` stands for, or else `address`."""
        return self._hostnames.get(address, address)


def write_resolver_config() -> None:
    """Replace /etc/resolv.conf, which can be a dangling symlink. Call it inside the container."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(_CONFIG_PATH)
    with open(_CONFIG_PATH, "xb", buffering=0) as file:
        file.write(f"nameserver {RESOLVER_ADDRESS}\n".encode())
        os.fchmod(file.fileno(), 0o644)
