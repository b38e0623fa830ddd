"""Frames and values round-trip, and malformed bytes raise only ProtocolError."""

import collections
import enum

import gymnasium
import msgpack
import numpy as np
import pytest
from gymnasium.vector.utils import batch_space, iterate
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from agentenv.vector.arguments import encode_action, encode_action_batch
from agentenv.vector.results import batch_infos
from agentenv_guest.protocol import frames, packed_info, values
from agentenv_guest.protocol.actions import create_action_decoder
from agentenv_guest.protocol.frames import FrameReader, ProtocolError
from support import strategies
from support.helpers import assert_same

pytestmark = pytest.mark.oldest_gymnasium

frame_lists = st.lists(st.tuples(st.integers(0, 2**32 - 1), st.binary(), st.binary()), max_size=5)
plain_data = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(min_codepoint=1))
    | st.binary()
    | numpy_strategies.arrays(
        numpy_strategies.floating_dtypes() | numpy_strategies.integer_dtypes(),
        numpy_strategies.array_shapes(),
    )
    | numpy_strategies.from_dtype(np.dtype(np.float32)).map(np.float32),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers(), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(frame_lists, st.integers(1, 80))
def test_frames_round_trip_with_any_chunk_size(sent, chunk_size):
    stream = b"".join(frames.pack_frame(*frame) for frame in sent)
    reader = FrameReader()
    received = []
    for start in range(0, len(stream), chunk_size):
        received += reader.feed(stream[start : start + chunk_size])
    assert [(request_id, message, bytes(raw)) for request_id, message, raw in received] == sent
    assert reader.missing_bytes == 0


@pytest.mark.parametrize(
    ("header", "expected_error"),
    [
        (frames.pack_header(2, frames.MAX_MESSAGE_BYTES + 1, 0), "over the limit"),
        (frames.pack_header(2, 0, frames.MAX_RAW_BYTES + 1), "over the limit"),
        (b"AEv\x02" + bytes(12), "protocol version 1"),
    ],
)
def test_invalid_header_is_rejected_before_body_arrives(header, expected_error):
    with pytest.raises(ProtocolError, match=expected_error):
        FrameReader().feed(header)


@given(plain_data)
def test_plain_data_round_trips(value):
    assert_same(values.decode(values.encode(value)), value)


@given(strategies.spaces)
def test_space_round_trips_with_its_generator(space):
    space.seed(3)
    copy = values.decode(values.encode(space))
    assert copy == space
    assert_same(copy.sample(), space.sample())


def test_subclass_decodes_as_base_type():
    value = collections.OrderedDict(level=enum.IntEnum("Level", "LOW").LOW)
    assert_same(values.decode(values.encode(value)), {"level": 1})


def test_unsupported_object_is_encoded_only_as_repr():
    assert values.decode(values.encode_or_repr({"kind": int})) == {"kind": "<class 'int'>"}
    with pytest.raises(values.UnsupportedValueError, match=r"builtins\.type"):
        values.encode({"kind": int})


def test_object_dtype_is_never_decoded_from_raw_bytes():
    pointers = msgpack.ExtType(frames.ExtensionType.ARRAY, msgpack.packb(["|O8", [1], b"\x41" * 8]))
    with pytest.raises(ProtocolError, match="not allowed"):
        values.decode(msgpack.packb(pointers))


def test_spaces_in_one_message_share_allocation_budget(monkeypatch):
    monkeypatch.setattr("agentenv_guest.protocol.spaces.AllocationBudget._remaining_bytes", 1 << 20)
    image_space = gymnasium.spaces.Box(0, 255, (300, 300), np.uint8)
    assert values.decode(values.encode([image_space] * 2)) == [image_space] * 2
    with pytest.raises(ProtocolError, match="spaces in a message need more"):
        values.decode(values.encode([image_space] * 3))


@settings(max_examples=400)
@given(plain_data | strategies.spaces, st.data())
def test_corrupted_value_decodes_or_raises_protocol_error(value, data):
    if isinstance(value, gymnasium.Space):
        value.seed(0)
    encoded = bytearray(values.encode(value))
    for _ in range(data.draw(st.integers(1, 3))):
        encoded[data.draw(st.integers(0, len(encoded) - 1))] = data.draw(st.integers(0, 255))
    try:
        decoded = values.decode(bytes(encoded))
    except ProtocolError:
        return
    values.encode(decoded)  # This raises unless the result is plain data.


info_values = st.one_of(
    st.booleans(),
    st.integers(-(2**64), 2**64),
    st.floats(),
    st.sampled_from([np.float32(0.1), np.uint8(200), np.bool_(True), None]),
    numpy_strategies.arrays(
        st.sampled_from([np.bool_, np.int16, ">f8"]), st.sampled_from([(), 0, 2, (1, 2)])
    ),
)


@settings(max_examples=300)
@given(st.lists(st.dictionaries(st.sampled_from(["a", "b", "", 1]), info_values), max_size=4))
def test_packed_and_unpacked_infos_give_same_results(infos):
    received = [
        packed_info.parse_packed_info(packed) if (packed := packed_info.pack_info(info)) else info
        for info in infos
    ]
    assert_same([*map(packed_info.unpack_info, received)], infos)
    assert_same(batch_infos(enumerate(received), 4), batch_infos(enumerate(infos), 4))


@given(st.data())
def test_corrupted_info_schema_is_batched_or_rejected(data):
    schema, packed_values = packed_info.pack_info({"x": 1.5, "flags": np.ones(2, bool)})
    corrupted = bytearray(schema)
    corrupted[data.draw(st.integers(0, len(schema) - 1))] = data.draw(st.integers(0, 255))
    try:
        parsed_info = packed_info.parse_packed_info([bytes(corrupted), packed_values])
    except ProtocolError:
        return
    assert packed_info.unpack_info(parsed_info).keys() <= batch_infos([(0, parsed_info)], 1).keys()


@given(strategies.spaces, st.integers(1, 3))
def test_decoded_actions_match_gymnasium_iterate(space, env_count):
    def round_trip_actions(encoded_actions, rows):
        row_format = frames.unpack_message(frames.pack_message(encoded_actions.format))
        return list(
            create_action_decoder(row_format, len(rows))(encoded_actions.build_payload(rows))
        )

    batched_space = batch_space(space, env_count)
    batched_space.seed(0)
    batch = batched_space.sample()
    actions = list(iterate(batched_space, batch))
    rows = range(env_count)[::-1]
    assert_same(
        round_trip_actions(encode_action_batch(batch, env_count, space, batched_space), rows),
        actions[::-1],
    )
    assert_same(round_trip_actions(encode_action(actions[0]), [0]), actions[:1])
