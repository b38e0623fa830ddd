"""JSON encoding of actions and observations in `agentenv serve`."""

import base64
import io
import json

import numpy as np
import pydantic
import pytest
from gymnasium import spaces
from PIL import Image

from agentenv.serving.codec import SpaceCodec, to_json
from support.helpers import assert_same

jsonschema = pytest.importorskip("jsonschema")

BOX = spaces.Box(np.float32([-0.1, 0]), np.float32([0.1, np.inf]))
SPACES = [
    BOX,
    spaces.Box(0, 1, (), np.float64),
    spaces.Box(-3, 3, (2, 2), np.int8),
    spaces.Box(0, 1, (2,), np.bool_),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([2, 5], start=[1, -1]),
    spaces.MultiBinary([2, 3]),
    spaces.Text(5),
    spaces.Dict(metadata=spaces.Dict({1: BOX}), pair=spaces.Tuple([spaces.Discrete(2), BOX])),
    spaces.Sequence(spaces.Discrete(2)),
    spaces.Sequence(BOX, stack=True),
    spaces.OneOf([spaces.Discrete(2), BOX]),
    spaces.Graph(BOX, spaces.Discrete(2)),
]


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_value_of_every_space_round_trips_through_json(space):
    codec = SpaceCodec(space, space)
    space.seed(0)
    for _ in range(5):
        encoded = json.loads(to_json(codec.encode_observation(value := space.sample())))
        for schema in codec.schemas.values():
            jsonschema.validate(encoded, schema)
        if isinstance(space, spaces.OneOf):
            np.testing.assert_equal(codec.decode_action(encoded), value)
        else:
            assert_same(codec.decode_action(encoded), value)


@pytest.mark.parametrize("value", [[0.2, 0], [0, 1e300], [0, "Infinity"], [0], [0, [1]], None])
def test_action_outside_its_box_is_rejected(value):
    with pytest.raises(ValueError, match=r"value|not in Box"):
        SpaceCodec(BOX, BOX).decode_action({"value": value})


def test_non_finite_numbers_and_images_round_trip():
    space = spaces.Dict(numbers=BOX, image=spaces.Box(0, 255, (32, 40, 3), np.uint8))
    codec, observation = (
        SpaceCodec(space, BOX),
        space.sample() | {"numbers": np.float32([np.nan, np.inf])},
    )
    encoded = json.loads(to_json(codec.encode_observation(observation)), parse_constant=pytest.fail)
    jsonschema.validate(encoded, codec.schemas["observation"])
    assert_same(np.array(encoded["numbers"], np.float32), observation["numbers"])
    image = Image.open(io.BytesIO(base64.b64decode(encoded["image"])))
    assert_same(np.array(image), observation["image"])


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 1, (1000,)),
        spaces.Sequence(spaces.Discrete(2)),
        spaces.Sequence(spaces.Discrete(2), stack=True),
    ],
)
def test_validation_stops_at_the_first_invalid_item(space):
    with pytest.raises(pydantic.ValidationError) as raised:
        SpaceCodec(space, space).decode_action({"value": ["wrong"] * 1000})
    assert raised.value.error_count() == 1
