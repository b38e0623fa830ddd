"""Validates and parses the replies of guests, which are untrusted.

A reply's message is a list of `[index, kind, value]` fields, where `index` refers to the envs of
the request and `kind` is a `ReplyField`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from agentenv.backends.channel import GuestException
from agentenv.vector.results import ResultTable
from agentenv_guest.protocol import frames, packed_info, values
from agentenv_guest.protocol.frames import (
    EMPTY_REPLY_MESSAGE,
    HEADER_SIZES_OFFSET,
    MIN_VIEW_BYTES,
    ProtocolError,
    ReplyField,
)
from agentenv_guest.protocol.packed_info import InfoSchema, PackedInfo

ReplyFields = dict[int, dict[int, Any]]  # By `ReplyField`, then by env id.

_MAX_LAYOUTS = 16


def _parse_final_step(value: Any) -> dict[str, Any]:
    match value:
        case [observation, dict(info)]:
            return {"final_obs": observation, "final_info": info}
    raise ProtocolError("a final step is not an observation and an info dict")


def _validate_info(value: Any) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise ProtocolError("an info is not a dict")
    return value


def _validate_seconds(value: Any) -> float:
    if not (type(value) is float and 0 <= value < math.inf):
        raise ProtocolError("an elapsed time is not a finite, non-negative float")
    return value


# For each kind of field: its key in `ReplyFields`, and the function that parses its value.
_FIELD_PARSERS: dict[int, tuple[int, Any]] = {
    ReplyField.INFO: (ReplyField.INFO, _validate_info),
    ReplyField.PACKED_INFO: (ReplyField.INFO, packed_info.parse_packed_info),
    ReplyField.FINAL: (ReplyField.FINAL, _parse_final_step),
    ReplyField.ERROR: (ReplyField.ERROR, GuestException),
    ReplyField.VARIABLE_LEAVES: (ReplyField.VARIABLE_LEAVES, lambda value: value),
    ReplyField.ELAPSED_SECONDS: (ReplyField.ELAPSED_SECONDS, _validate_seconds),
    ReplyField.VALUE: (ReplyField.VALUE, lambda value: value),
}


def parse_reply_fields(message: bytes, env_ids: Sequence[int]) -> ReplyFields:
    """Parse the reply to a request for `env_ids`. Raise `ProtocolError` if it is malformed."""
    entries = values.decode(message)
    if type(entries) is not list:
        raise ProtocolError("the reply is not a list of fields")
    fields: ReplyFields = defaultdict(dict)
    for entry in entries:
        if type(entry) is not list or len(entry) != 3:
            raise ProtocolError("a reply field is not a list of three items")
        index, kind, value = entry
        if type(index) is not int or type(kind) is not int or kind not in _FIELD_PARSERS:
            raise ProtocolError("a reply field has an invalid index or kind")
        if 0 <= index < len(env_ids):
            key, parse_value = _FIELD_PARSERS[kind]
            fields[key][env_ids[index]] = parse_value(value)
        elif index == -1 and kind == ReplyField.ERROR:  # The entire request failed.
            fields[kind].update(dict.fromkeys(env_ids, GuestException(value)))
        else:
            raise ProtocolError("a reply field refers to an env that is not in the request")
    return fields


class ReplyFastPath:
    """Stores a one-env step reply without parsing it, if its byte layout is already known."""

    def __init__(self, results: ResultTable, mark_ready: Callable[[int], None]) -> None:
        self._results = results
        self._mark_ready = mark_ready
        # By frame size: the constant bytes from the header's sizes up to the first info value,
        # and the schema of the info.
        self._layouts: dict[int, tuple[bytes, InfoSchema | None]] = {}
        self._add_layout(EMPTY_REPLY_MESSAGE, None)

    def _add_layout(self, message: bytes, schema: InfoSchema | None) -> None:
        row_size = self._results.row_size
        prefix = frames.pack_header(0, len(message), row_size) + message
        values_offset = len(prefix) - (schema.dtype.itemsize if schema else 0)
        constant_bytes = prefix[HEADER_SIZES_OFFSET:values_offset]
        self._layouts.setdefault(len(prefix) + row_size, (constant_bytes, schema))

    def learn_layout(self, info: PackedInfo) -> None:
        """Add the layout of a reply whose only field is an info with this schema."""
        if len(self._layouts) < _MAX_LAYOUTS:
            field = [0, ReplyField.PACKED_INFO, [info.schema.encoded, info.values]]
            self._add_layout(frames.pack_message([field]), info.schema)

    def create_handler(self, request_id: int) -> Callable[[int, bytes], bool]:
        """Return a function that stores a reply to `request_id`, or returns False if it cannot."""
        header_prefix = frames.pack_header(request_id, 0, 0)[:HEADER_SIZES_OFFSET]
        layouts, mark_ready = self._layouts, self._mark_ready
        rows, infos, row_size = self._results.rows, self._results.infos, self._results.row_size

        def store_reply(env_id: int, frame: bytes) -> bool:
            if (layout := layouts.get(len(frame))) is None:
                return False
            constant_bytes, schema = layout
            values_offset = HEADER_SIZES_OFFSET + len(constant_bytes)
            if frame[:values_offset] != header_prefix + constant_bytes:
                return False
            if schema:
                infos[env_id] = PackedInfo(schema, frame[values_offset:-row_size])
            row = frame[-row_size:] if row_size < MIN_VIEW_BYTES else memoryview(frame)[-row_size:]
            rows[env_id * row_size : (env_id + 1) * row_size] = row
            mark_ready(env_id)
            return True

        return store_reply
