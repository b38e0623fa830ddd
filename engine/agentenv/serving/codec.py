"""Converts actions and observations to and from JSON.

Each space is translated to a pydantic type, which validates actions and provides the JSON Schema.
"""

from functools import partial
from typing import Annotated, Any, Literal, NotRequired, TypedDict, Union

import numpy as np
import pydantic_core
from gymnasium import spaces
from gymnasium.spaces import Space
from gymnasium.vector.utils import concatenate, create_empty_array
from pydantic import AfterValidator, ConfigDict, Field, StrictBool, TypeAdapter, with_config

from agentenv.utils.png import encode_png_base64

_ARRAY_SPACES = (spaces.Box, spaces.MultiDiscrete, spaces.MultiBinary)
_MIN_IMAGE_SIDE = 32  # A smaller array is a grid of codes, as in MiniGrid.
_PNG_SCHEMA = {"contentEncoding": "base64", "contentMediaType": "image/png"}
# Without it, a list of millions of invalid items would produce an error for each.
_FAIL_FAST = Field(fail_fast=True)
_Timeout = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)]


def _encode_fallback(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else repr(value)


def to_json(message: Any) -> str:
    """Serialize `message`. JSON lacks NaN and infinity, so they become strings for `float`."""
    return pydantic_core.to_json(
        message, inf_nan_mode="strings", bytes_mode="base64", fallback=_encode_fallback
    ).decode()


def _is_image_space(space: Space[Any]) -> bool:
    match space:
        case spaces.Box(shape=(height, width, 3)) if space.dtype == np.uint8:
            return bool(min(height, width) >= _MIN_IMAGE_SIDE)
    return False


def _build_int_type(minimum: Any, maximum: Any) -> Any:
    return Annotated[int, Field(strict=True, ge=int(minimum), le=int(maximum))]


def _build_element_type(space: Any, is_action: bool) -> Any:
    """Return the type of an array space's elements, with the widest bounds of any element."""
    if isinstance(space, spaces.MultiBinary):
        return _build_int_type(0, 1)
    if isinstance(space, spaces.MultiDiscrete):
        return _build_int_type(space.start.min(), (space.start + space.nvec - 1).max())
    if space.dtype.kind == "b":
        return StrictBool
    if space.dtype.kind != "f":
        return _build_int_type(space.low.min(), space.high.max())
    if not is_action:
        return float | Literal["NaN", "Infinity", "-Infinity"]
    # These bounds are only for the schema. They are enforced after rounding to the space's dtype.
    bounds = {"minimum": space.low.min(), "maximum": space.high.max()}
    finite_bounds: dict[str, Any] = {
        key: float(bound) for key, bound in bounds.items() if np.isfinite(bound)
    }
    return Annotated[float, Field(strict=True, json_schema_extra=finite_bounds)]


def _convert_to_array(space: Space[Any], values: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = np.array(values, space.dtype)
    if not np.isfinite(array).all():
        raise ValueError(f"a number overflows {space.dtype}")
    return array


def _stack_values(space: Space[Any], values: list[Any]) -> Any:
    batch: Any = create_empty_array(space, len(values))
    return concatenate(space, values, batch) if values else batch


def _build_stacked_type(space: Space[Any], is_action: bool) -> Any:
    """Return the type of a list of values of `space`, which validation stacks into a batch."""
    row_type = _build_type(space, is_action)
    return Annotated[list[row_type], _FAIL_FAST, AfterValidator(partial(_stack_values, space))]  # type: ignore[valid-type]


def _build_graph_type(space: spaces.Graph, is_action: bool) -> Any:
    edges_type, links_type = None, None
    if space.edge_space is not None:
        link_space = spaces.Box(0, np.iinfo(np.int32).max, (2,), np.int32)
        edges_type = _build_stacked_type(space.edge_space, is_action) | None
        links_type = _build_stacked_type(link_space, is_action) | None
    nodes_type = _build_stacked_type(space.node_space, is_action)
    graph_type = _build_tuple_type(nodes_type, edges_type, links_type)
    return Annotated[graph_type, AfterValidator(spaces.GraphInstance._make)]


def _build_tuple_type(*item_types: Any) -> Any:
    return tuple.__class_getitem__(item_types)


def _build_type(space: Space[Any], is_action: bool) -> Any:
    """Return the pydantic type that converts the JSON form of `space`'s values to the values."""
    value_type: Any
    match space:
        case spaces.Discrete():
            # Convert to the type that `sample` returns, which reaches a guest without pickling.
            value_type = _build_int_type(space.start, int(space.start) + int(space.n) - 1)
            return Annotated[value_type, AfterValidator(type(space.start))]
        case _ if isinstance(space, _ARRAY_SPACES):
            value_type = _build_element_type(space, is_action)
            for size in reversed(space.shape):
                exact_length = Field(min_length=size, max_length=size)
                value_type = Annotated[list[value_type], exact_length, _FAIL_FAST]
            return Annotated[value_type, AfterValidator(partial(_convert_to_array, space))]
        case spaces.Text():
            return Annotated[str, Field(min_length=space.min_length, max_length=space.max_length)]
        case spaces.Dict():
            field_types = {key: _build_type(subspace, is_action) for key, subspace in space.items()}
            return _build_object_type("Fields", field_types)
        case spaces.Tuple():
            return _build_tuple_type(*(_build_type(subspace, is_action) for subspace in space))
        case spaces.Sequence() if space.stack:
            return _build_stacked_type(space.feature_space, is_action)
        case spaces.Sequence():
            item_type = _build_type(space.feature_space, is_action)
            return Annotated[_build_tuple_type(item_type, ...), _FAIL_FAST]
        case spaces.OneOf():
            variants = [
                _build_tuple_type(_build_int_type(index, index), _build_type(subspace, is_action))
                for index, subspace in enumerate(space.spaces)
            ]
            return Union[tuple(variants)]  # noqa: UP007
        case spaces.Graph():
            return _build_graph_type(space, is_action)
    return Any


def _build_object_type(name: str, field_types: dict[Any, Any]) -> Any:
    """Return the type of a JSON object with exactly these fields. It restores non-string keys."""
    json_fields = {str(key): field_type for key, field_type in field_types.items()}
    object_type = with_config(ConfigDict(extra="forbid"))(TypedDict(name, json_fields))  # type: ignore[operator]
    if json_fields.keys() == field_types.keys():
        return object_type
    restore_keys = AfterValidator(lambda values: {key: values[str(key)] for key in field_types})
    return Annotated[object_type, restore_keys]


def _get_field_spaces(space: Space[Any]) -> dict[Any, Space[Any]]:
    return dict(space) if isinstance(space, spaces.Dict) else {"value": space}


class SpaceCodec:
    """Decodes an env's actions from OpenEnv messages, and encodes its observations for them.

    OpenEnv's actions and observations are JSON objects. Their fields are the keys of a `Dict`
    space, or the single field `value` for any other space. With `is_shell`, an action may also have
    a `timeout`.
    """

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], is_shell: bool = False
    ) -> None:
        self._is_shell = is_shell
        self._action_space = action_space
        self._is_dict_action = isinstance(action_space, spaces.Dict)
        action_types = {
            key: _build_type(space, is_action=True)
            for key, space in _get_field_spaces(action_space).items()
        }
        if is_shell:
            action_types["timeout"] = NotRequired[_Timeout | None]
        self._action_has_metadata = "metadata" in action_types
        self._action_adapter = TypeAdapter(_build_object_type("Action", action_types))

        self._is_dict_observation = isinstance(observation_space, spaces.Dict)
        field_spaces = _get_field_spaces(observation_space)
        self.image_keys = [key for key, space in field_spaces.items() if _is_image_space(space)]
        observation_types = {
            key: _build_type(space, is_action=False) for key, space in field_spaces.items()
        }
        png_type = Annotated[str, Field(json_schema_extra={**_PNG_SCHEMA})]
        observation_types |= dict.fromkeys(self.image_keys, png_type)
        observation_adapter = TypeAdapter(_build_object_type("Observation", observation_types))
        self.schemas = {
            "action": self._action_adapter.json_schema(),
            "observation": observation_adapter.json_schema(),
        }

    def decode_action(self, data: dict[str, Any]) -> Any:
        """Return the action in `data`. Raise `ValueError`, possibly pydantic's, if invalid."""
        if not self._action_has_metadata:
            data.pop("metadata", None)  # Every typed OpenEnv action has this field.
        fields = self._action_adapter.validate_python(data)
        action = fields if self._is_dict_action else fields["value"]
        if not self._action_space.contains(action):
            raise ValueError(f"the action is not in {self._action_space}")
        if self._is_shell and fields.get("timeout"):
            return {"command": action, "timeout": fields["timeout"]}
        return action

    def encode_observation(self, observation: Any) -> dict[Any, Any]:
        """Return the fields of `observation` for `to_json`, with images as base64 PNG."""
        fields: dict[Any, Any] = (
            observation if self._is_dict_observation else {"value": observation}
        )
        for key in self.image_keys:
            fields = fields | {key: encode_png_base64(fields[key])}
        return fields
