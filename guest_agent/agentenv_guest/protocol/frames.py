"""The wire protocol between the host and a guest, without I/O.

A frame is a header, a msgpack message, and a raw part for arrays and pickles. A reply has the id of
its request.
"""

import struct
import sys
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import msgpack

VERSION = 1
MAGIC = int.from_bytes(b"AEv" + bytes([VERSION]), "little")
HEADER = struct.Struct("<IIII")  # magic, request id, message size, raw size
HEADER_SIZES_OFFSET = 8

# A row is an outcome, a digest of all the env's results so far, and the observation's arrays.
OUTCOME = struct.Struct("=d??6x")  # reward, terminated, truncated
DIGEST = struct.Struct("=Q")
OBSERVATION_OFFSET = OUTCOME.size + DIGEST.size

MAX_MESSAGE_BYTES = 64 << 20
MAX_RAW_BYTES = 1 << 30
# msgpack allocates a list before it reads the items, so a declared length needs its own limit.
MAX_ITEMS = 1 << 20

# Set in a header's raw size if the message and the raw part are in the `SharedReplyBuffer`.
SHARED_BUFFER_FLAG = 1 << 31
SHARED_BUFFER_BODY_OFFSET = 64
LARGE_PAYLOAD_BYTES = 1 << 15

# The host's approximate memory for one journaled request, excluding its raw part.
JOURNAL_ENTRY_BYTES = 96

# Reserved request ids, which the multiplexer never assigns.
PROGRESS_ID = 0  # The guest is still processing a batch; the message is the next env's position.
CONTROL_ID = 1  # A supervisor's request, or the reply to it.
CHECKPOINT_DUE_ID = 2  # Precedes a reply when the replay cost justifies a checkpoint.
FIRST_REQUEST_ID = 3

RawBytes = bytes | memoryview
Frame = tuple[int, bytes, RawBytes]
Reply = tuple[bytes, list[RawBytes]]  # the message, and the buffers of the raw part
MIN_VIEW_BYTES = 1024  # Below this size, a copy is faster than a memoryview.


class ReplyField(IntEnum):
    """A field type. A reply's message is a list of `[env position in the request, type, value]`."""

    INFO = 0
    VARIABLE_LEAVES = 1  # the observation's leaves that have no fixed size
    FINAL = 2  # the last observation and info before a same-step reset
    VALUE = 3  # the return value of a call
    ERROR = 4  # the exception type, the traceback, and the broken task's name or None
    PACKED_INFO = 5  # an info that `packed_info` encoded
    ELAPSED_SECONDS = 6  # the reading of a task env's `EpisodeClock`


class ExtensionType(IntEnum):
    """The msgpack extension types that `values` uses for types that msgpack lacks."""

    SCALAR = 0
    ARRAY = 1
    OBJECT_ARRAY = 2
    TUPLE = 3
    SET = 4
    FROZENSET = 5
    DEQUE = 6
    BIG_INT = 7
    COMPLEX = 8
    GRAPH = 9
    SPACE = 10
    GENERATOR = 11
    SPEC = 12
    STANDARD_VALUE = 13
    NAMED_TUPLE = 14
    OBJECT = 15
    MASKED_ARRAY = 16


EMPTY_REPLY_MESSAGE: bytes = msgpack.packb([])
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
PREPARE_REQUEST = ["prepare", PYTHON_VERSION]
# Stored journals contain this request, so it keeps the name that release 0.1.0 gave it.
SHARED_BUFFER_REQUEST: bytes = msgpack.packb(["shelf"])
CHECKPOINT_REQUEST: bytes = msgpack.packb(["checkpoint"])
CANCEL_REQUEST: bytes = msgpack.packb(["cancel"])


# Ends the value of an ERROR field from a guest that has GPUs.
HAS_GPUS_DETAIL = "has_gpus"


class ProtocolError(Exception):
    """The peer sent data that violates the protocol."""


def pack_header(request_id: int, message_size: int, raw_size: int) -> bytes:
    return HEADER.pack(MAGIC, request_id, message_size, raw_size)


def pack_frame(request_id: int, message: bytes, raw: bytes = b"") -> bytes:
    return pack_header(request_id, len(message), len(raw)) + message + raw


def pack_message(message: Any) -> bytes:
    packed: bytes = msgpack.packb(message, unicode_errors="surrogatepass", buf_size=256)
    return packed


def make_value_reply(value: Any, raw: bytes = b"") -> Reply:
    return pack_message([[0, ReplyField.VALUE, value]]), [raw]


def unpack_message(data: bytes, ext_hook: Callable[[int, bytes], Any] = msgpack.ExtType) -> Any:
    max_length = len(data) if len(data) < MAX_ITEMS else MAX_ITEMS
    try:
        return msgpack.unpackb(
            data,
            strict_map_key=False,
            unicode_errors="surrogatepass",
            max_array_len=max_length,
            max_map_len=max_length,
            ext_hook=ext_hook,
        )
    except ProtocolError:
        raise
    except Exception as error:  # `ext_hook` builds arrays and spaces, which raise many types.
        raise ProtocolError(f"malformed message ({error!r:.200})") from error


def check_sizes(message_size: int, raw_size: int) -> None:
    if message_size > MAX_MESSAGE_BYTES:
        raise ProtocolError(
            f"a message of {message_size} bytes is over the limit of {MAX_MESSAGE_BYTES}"
        )
    if raw_size > MAX_RAW_BYTES:
        raise ProtocolError(f"a raw part of {raw_size} bytes is over the limit of {MAX_RAW_BYTES}")


class FrameReader:
    """Splits a byte stream into frames. It buffers at most one incomplete frame."""

    __slots__ = ("_incomplete_frame", "_shared_buffer", "_shared_frame_count", "missing_bytes")

    def __init__(self) -> None:
        self._incomplete_frame = bytearray()
        self.missing_bytes = 0  # needed to complete the buffered frame, or its header
        self.set_shared_buffer(memoryview(b""))

    def set_shared_buffer(self, shared_buffer: memoryview) -> None:
        self._shared_buffer, self._shared_frame_count = shared_buffer, 0

    def release_shared_buffer(self) -> None:
        """Let the guest reuse the shared buffer. This invalidates the frames that were in it."""
        if self._shared_buffer:
            self._shared_buffer[0] = self._shared_frame_count

    def _read_shared_frame(self, message_size: int, raw_size: int) -> tuple[bytes, RawBytes]:
        check_sizes(message_size, raw_size)
        raw_start = SHARED_BUFFER_BODY_OFFSET + message_size
        if (
            raw_start + raw_size > len(self._shared_buffer)
            or self._shared_buffer[0] != self._shared_frame_count
        ):
            raise ProtocolError(
                f"the shared buffer cannot hold a frame of {message_size + raw_size} bytes: "
                "it is too small, or still in use"
            )
        self._shared_frame_count = (self._shared_frame_count + 1) % 256
        message = bytes(self._shared_buffer[SHARED_BUFFER_BODY_OFFSET:raw_start])
        return message, self._shared_buffer[raw_start : raw_start + raw_size]

    def feed(self, data: bytes | bytearray) -> list[Frame]:
        """Return the frames that `data` completes. Raise ProtocolError for an invalid header."""
        if self.missing_bytes:
            self._incomplete_frame += data
            if len(data) < self.missing_bytes:
                self.missing_bytes -= len(data)
                return []
            data, self._incomplete_frame, self.missing_bytes = (
                self._incomplete_frame,
                bytearray(),
                0,
            )

        frames: list[Frame] = []
        start, size = 0, len(data)
        while start < size:
            end = body_start = start + 16
            if body_start <= size:
                magic, request_id, message_size, raw_size = HEADER.unpack_from(data, start)
                if magic != MAGIC:
                    raise ProtocolError(
                        f"expected a frame of protocol version {VERSION}, "
                        f"got {bytes(data[start:body_start])!r}"
                    )
                if message_size + raw_size > MAX_MESSAGE_BYTES:
                    if raw_size & SHARED_BUFFER_FLAG:
                        shared_parts = self._read_shared_frame(
                            message_size, raw_size ^ SHARED_BUFFER_FLAG
                        )
                        frames.append((request_id, *shared_parts))
                        start = body_start
                        continue
                    check_sizes(message_size, raw_size)
                raw_start = body_start + message_size
                end = raw_start + raw_size
                if end <= size:
                    is_small = raw_size < MIN_VIEW_BYTES
                    raw = (
                        bytes(data[raw_start:end]) if is_small else memoryview(data)[raw_start:end]
                    )
                    frames.append((request_id, bytes(data[body_start:raw_start]), raw))
                    start = end
                    continue
            self._incomplete_frame += memoryview(data)[start:]
            self.missing_bytes = end - size
            break
        return frames
