"""Decodes the spaces and metadata that guests report, and checks that they can be batched."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv

from agentenv.errors import EnvError
from agentenv.scheduler.manager import GuestHandle
from agentenv.utils.text import escape_controls
from agentenv_guest.protocol import values
from agentenv_guest.protocol.frames import ProtocolError
from agentenv_guest.protocol.rows import iter_leaves


class EnvMetadata(NamedTuple):
    observation_space: Space[Any]
    action_space: Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None
    spec: EnvSpec | None  # Without its arguments and wrappers.
    reward_space: Space[Any] | None


def _decode_metadata(data: bytes) -> EnvMetadata:
    match values.decode(data):
        case [
            Space() as observation_space,
            Space() as action_space,
            dict(metadata),
            str() | None as render_mode,
            EnvSpec() | None as spec,
            Space() | None as reward_space,
        ]:
            return EnvMetadata(
                observation_space, action_space, metadata, render_mode, spec, reward_space
            )
    raise ProtocolError(
        "expected two spaces, metadata as a dict, a render mode, a spec and a reward space"
    )


def _list_encoded_metadata(guest_handle: GuestHandle) -> list[bytes]:
    """Return each env's encoded metadata. A guest omits those that equal the previous env's."""
    data_by_slot = {}
    for field in guest_handle.supervisor.restorer.space_descriptions or [None]:
        match field:
            case [int(slot), _, bytes(data)]:
                data_by_slot[slot] = data
            case _:
                raise ProtocolError("the reply contains no spaces")
    data = b""
    return [data := data_by_slot.get(slot, data) for slot in range(len(guest_handle.env_indices))]


def list_env_metadata(guest_handles: Sequence[GuestHandle]) -> list[EnvMetadata]:
    """Return the metadata of each env. Envs that reported the same bytes share one object."""
    decode = cache(_decode_metadata)
    try:
        return [decode(data) for handle in guest_handles for data in _list_encoded_metadata(handle)]
    except ProtocolError as error:
        raise EnvError(f"an env reported invalid Gymnasium spaces or metadata: {error}") from None


def has_same_layout(space: Space[Any], other_space: Space[Any]) -> bool:
    """Return whether both spaces have the same leaves in the same order, ignoring their bounds."""
    leaves, other_leaves = list(iter_leaves(space)), list(iter_leaves(other_space))
    try:
        return len(leaves) == len(other_leaves) and all(
            leaf.path == other_leaf.path
            and (
                leaf.space == other_leaf.space
                or is_space_dtype_shape_equiv(leaf.space, other_leaf.space)
            )
            for leaf, other_leaf in zip(leaves, other_leaves, strict=True)
        )
    except NotImplementedError:  # Gymnasium cannot compare a custom space.
        return False


def _explain_mismatch(expected: EnvMetadata, actual: EnvMetadata, mode: str) -> str | None:
    """Return why the two envs cannot be in one batch, or None if they can."""
    if actual.action_space != expected.action_space:
        return "The action spaces differ."
    if mode == "same" and actual.observation_space != expected.observation_space:
        return (
            "With observation_mode='same', the sub-environments observation spaces are not "
            "equivalent. If this is intentional, use `observation_mode='different'` instead."
        )
    if not has_same_layout(actual.observation_space, expected.observation_space):
        return "The observation spaces differ in a type, a shape, a dtype or the order of keys."
    return None


def get_common_metadata(guest_handles: Sequence[GuestHandle]) -> EnvMetadata:
    """Return the first env's metadata. Raise `EnvError` if another env's spaces do not match."""
    all_metadata = list_env_metadata(guest_handles)
    expected, first_group = all_metadata[0], guest_handles[0].group
    mode = get_observation_mode(guest_handles)
    envs = ((handle.group, index) for handle in guest_handles for index in handle.env_indices)
    for (group, index), actual in zip(envs, all_metadata, strict=True):
        if actual is not expected and (reason := _explain_mismatch(expected, actual, mode)):
            hint = "" if group is first_group else " Select one environment with `id=`."
            message = (
                "the envs of one vector env need the same spaces, but "
                f"{first_group.id}[0] has {expected.observation_space} and "
                f"{expected.action_space}, while "
                f"{group.id}[{index}] has {actual.observation_space} and "
                f"{actual.action_space}. {reason}{hint}"
            )
            raise EnvError(escape_controls(message))
    return expected


def get_observation_mode(guest_handles: Sequence[GuestHandle]) -> str:
    modes = {handle.group.options.observation_mode for handle in guest_handles}
    return "different" if "different" in modes else "same"
