"""The frames that a sandbox's channel carries between a `run` request and its reply.

A job is a process, a file operation, a socket or a short call. Each frame has its job's id, so any
number of jobs share the channel. Data flows only against credit, which the receiver returns as it
consumes the data. A slow consumer therefore blocks only its own job, and both ends buffer a bounded
amount.

| From the host | From the guest |
|---|---|
| `["start", kind, window_bytes, *arguments]` | `["started", pid]` |
| `["input"]` and data, `["end_input"]` | `["output", stream]` and data, `["end_output"]` |
| `["credit", byte_count]` for output | `["credit", byte_count]` for input, `["input_closed"]` |
| `["signal", number]`, `["resize", rows, columns]`, `["kill"]` | `["exit", result]` |
| `["close"]`, after which the id is not used | `["error", errno, message, filename]` |

A job is finished after "error", or after both "exit" and "end_output". With `SESSION_ID` the host
sends "ping" and "suspend", and the guest sends "running" and "pong". After "suspend" the guest
replies to `run`, and serves ordinary requests until the next `run`.
"""

import errno
import struct
from typing import Any

from agentenv_guest.protocol import frames

SESSION_ID = frames.FIRST_REQUEST_ID
FIRST_JOB_ID = SESSION_ID + 1
STDOUT, STDERR = 1, 2
MAX_CHUNK_BYTES = 1 << 20
# A frame of output costs at least this much credit, which bounds the number of frames.
MIN_CREDIT_COST = 64
UNKNOWN_USER_ERRNO = -errno.ENOENT  # No system call reports a negative number.

_RECORD_SIZE = struct.Struct("<I")
_MAX_RECORD_BYTES = 1 << 15


def describe_command(command: str | list[str]) -> list[str]:
    """Return the argv that is reported for a shell command, or for an argv."""
    return ["bash", "-c", command] if isinstance(command, str) else command


def pack_record(value: Any) -> bytes:
    """Serialize one of the values that a file operation writes to its output."""
    message = frames.pack_message(value)
    return _RECORD_SIZE.pack(len(message)) + message


class RecordParser:
    """Splits a byte stream into records, each of which raw data may follow. It does no I/O."""

    def __init__(self) -> None:
        self._data = memoryview(b"")

    def __len__(self) -> int:
        return len(self._data)

    def feed(self, data: frames.RawBytes) -> None:
        self._data = memoryview(b"".join((self._data, data)) if self._data else data)

    def take_bytes(self, max_bytes: int) -> memoryview:
        taken, self._data = self._data[:max_bytes], self._data[max_bytes:]
        return taken

    def take_record(self) -> list[Any] | None:
        """Return the next record, or None if it is incomplete. Raise ProtocolError if invalid."""
        if len(self._data) < _RECORD_SIZE.size:
            return None
        (size,) = _RECORD_SIZE.unpack_from(self._data)
        if size > _MAX_RECORD_BYTES:
            raise frames.ProtocolError(f"a record of {size} bytes is over {_MAX_RECORD_BYTES}")
        if len(self._data) < _RECORD_SIZE.size + size:
            return None
        message = self.take_bytes(_RECORD_SIZE.size + size)[_RECORD_SIZE.size :]
        if not isinstance(record := frames.unpack_message(bytes(message)), list):
            raise frames.ProtocolError("a record that is not a list")
        return record
