"""Values that are not plain data keep their contents, and decoding runs no code of the guest."""

import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import pickle
import types
import uuid

import gymnasium
import msgpack
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

from agentenv_guest.protocol import values
from agentenv_guest.protocol.frames import ExtensionType, ProtocolError

Position = collections.namedtuple("Position", ["index", "height"])
Status = enum.Enum("Status", "WON LOST")


@dataclasses.dataclass(slots=True)
class Report:
    status: Status
    position: Position


class Tensor:
    def __array__(self, dtype=None, copy=None):
        return np.linspace(0, 1, 2000)


class Series:
    __array__ = Tensor.__array__

    def keys(self):
        return ["open", "close"]

    def __getitem__(self, label):
        return len(label)


def round_trip(value):
    """Encode twice, as a save encodes the infos that the host has decoded."""
    return values.decode(values.encode(values.decode(values.encode_or_repr(value))))


@pytest.mark.parametrize(
    "value",
    [
        pathlib.Path("/data/a b"),
        decimal.Decimal("0.10"),
        fractions.Fraction(1, 3),
        uuid.UUID(int=7),
        datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.UTC),
        datetime.date(2020, 1, 2),
        datetime.time(3, 4),
        datetime.timedelta(days=-1, microseconds=1),
        range(1, 9, 2),
        slice(None, 2),
    ],
    ids=repr,
)
def test_standard_value_keeps_its_type(value):
    assert repr(round_trip(value)) == repr(value)


def test_datetime_subclass_becomes_a_datetime():
    class Timestamp(datetime.datetime):
        pass

    assert round_trip(Timestamp(2020, 1, 2)) == datetime.datetime(2020, 1, 2)


def test_object_keeps_its_attributes_and_equals_the_original():
    report = Report(Status.WON, Position(2, 0.5))
    decoded = round_trip(report)
    for replica in (decoded, copy.deepcopy(decoded), pickle.loads(pickle.dumps(decoded))):
        assert (replica.status.name, replica.position.index) == ("WON", 2)
        assert replica == report
    assert decoded != Report(Status.LOST, report.position)
    assert round_trip({Status.LOST: 1})[Status.LOST] == 1
    assert round_trip(types.SimpleNamespace(lives=3)).lives == 3


def test_array_like_values_keep_every_element():
    np.testing.assert_array_equal(round_trip(Tensor()), np.asarray(Tensor()), strict=True)
    assert round_trip(Series()) == {"open": 4, "close": 5}
    assert round_trip(np.ma.array([1, 2], mask=[False, True])).tolist() == [1, None]
    records = np.array([(1, [0.5, 2])] * 3, [("id", "i2"), ("point", "f4", 2)])
    np.testing.assert_array_equal(round_trip(records), records, strict=True)
    assert round_trip(records[0]) == records[0]


def test_densely_cyclic_object_falls_back_to_its_repr():
    class Node:
        pass

    nodes = [Node() for _ in range(20)]
    for node in nodes:
        node.neighbors = nodes
    assert round_trip({"node": nodes[0], "count": 1}) == {"node": repr(nodes[0]), "count": 1}


@pytest.mark.parametrize(
    ("code", "payload"),
    [
        (ExtensionType.OBJECT, ["Pointer", {"__array_interface__": {}}]),
        (ExtensionType.NAMED_TUPLE, {"__array_interface__": {}}),
        (ExtensionType.STANDARD_VALUE, ["eval", "1"]),
    ],
)
def test_special_attribute_or_unknown_type_is_rejected(code, payload):
    with pytest.raises(ProtocolError):
        values.decode(msgpack.packb(msgpack.ExtType(code, msgpack.packb(payload))))


def test_spec_has_an_entry_point_only_from_the_hosts_registry():
    spec = gymnasium.make("CartPole-v1", max_episode_steps=7).spec
    assert round_trip(spec) == spec
    forged = dataclasses.replace(spec, entry_point="guest_module:create")
    assert round_trip(forged).entry_point == spec.entry_point
    for other in (
        EnvSpec("Unknown-v0", "guest_module:create"),
        gymnasium.make(spec, render_mode="human").spec,
    ):
        assert round_trip(other) == dataclasses.replace(
            other, entry_point=None, vector_entry_point=None
        )


def test_observation_bytes_stay_those_of_stored_digests():
    assert values.encode_observation(Position(1, 2)) == values.encode((1, 2))
    path = pathlib.Path("a")
    assert values.encode_observation(path, is_final=True) == values.encode(repr(path))
