"""Validates the arguments of a vector env's methods, and encodes them for the guests.

Numeric actions are encoded as fixed-size binary rows, one for each env. Other actions are pickled.
"""

import numbers
import operator
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space
from gymnasium.vector.utils import iterate

from agentenv.errors import ArgumentTypeError, UsageError
from agentenv.metrics.records import finite_or_none
from agentenv_guest.protocol.frames import MAX_RAW_BYTES
from agentenv_guest.protocol.rows import ARRAY_SPACES
from agentenv_guest.protocol.spaces import AnyText

ActionFormat = tuple[str, tuple[Any, ...]]  # Defined in `agentenv_guest.protocol.actions`.

_MAX_PICKLE_BYTES = MAX_RAW_BYTES // 2
# These types are pickled without cloudpickle, which takes ten times as long.
_PRIMITIVE_TYPES = {str, int, float, bool}


def pickle_argument(value: Any, description: str) -> bytes:
    """Pickle `value` for a guest. `description` identifies the argument in error messages."""
    try:
        data: bytes = cloudpickle.dumps(value)
    except Exception as error:
        raise UsageError(f"{description} cannot be pickled for a guest: {error}") from error
    if len(data) > _MAX_PICKLE_BYTES:
        raise UsageError(
            f"{description}: the pickle has {len(data)} bytes, "
            f"which is over the limit of {_MAX_PICKLE_BYTES}"
        )
    return data


def validate_seed(seed: Any) -> int | None:
    if seed is None:
        return None
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise UsageError(f"seed must be None or an integer of at least 0, got {seed!r}")
    return operator.index(seed)


def expand_seeds(seed: Any, env_count: int) -> list[int | None]:
    """Return one seed for each env. An integer `seed` gives env `i` the seed `seed + i`."""
    if not isinstance(seed, Sequence | np.ndarray):
        first_seed = validate_seed(seed)
        return [None if first_seed is None else first_seed + index for index in range(env_count)]
    if len(seed) != env_count:
        raise UsageError(f"expected {env_count} seeds, one for each env, got {len(seed)}")
    return [validate_seed(env_seed) for env_seed in seed]


def split_reset_options(options: Any, env_count: int) -> tuple[Sequence[int], Any]:
    """Return the env ids that `options["reset_mask"]` selects, and the remaining options."""
    if options is None or "reset_mask" not in options:
        return range(env_count), options
    options = dict(options)
    mask = options.pop("reset_mask")
    # The types and messages of these errors are Gymnasium's.
    name = "`options['reset_mask']`"
    if not isinstance(mask, np.ndarray):
        raise ArgumentTypeError(f"{name} must be a numpy array, got {type(mask)}")
    if mask.shape != (env_count,):
        raise UsageError(f"{name} must have shape `({env_count},)`, got {mask.shape}")
    if mask.dtype != np.bool_:
        raise ArgumentTypeError(f"{name} must have `dtype=np.bool_`, got {mask.dtype}")
    if not mask.any():
        raise UsageError(
            f"{name} must contain a boolean array with at least one True value, "
            f"got reset_mask={mask}"
        )
    return np.flatnonzero(mask).tolist(), options


def validate_env_ids(env_ids: Any, env_count: int) -> list[int]:
    """Return `env_ids` as a list, after checking that they are distinct and in range."""
    id_array = np.asarray(env_ids)
    if id_array.ndim != 1 or (id_array.size and id_array.dtype.kind not in "iu"):
        raise UsageError(f"env_ids must be a list of integers, got {env_ids!r:.100}")
    id_list: list[int] = id_array.tolist()
    if id_list and not 0 <= min(id_list) <= max(id_list) < env_count:
        invalid_id = next(env_id for env_id in id_list if not 0 <= env_id < env_count)
        raise UsageError(f"env_ids must be in the range 0 to {env_count - 1}, got {invalid_id}")
    if len(set(id_list)) < len(id_list):
        duplicate_id = np.flatnonzero(np.bincount(id_array.astype(np.intp)) > 1)[0]
        raise UsageError(f"env_ids contains {duplicate_id} more than once")
    return id_list


def select_env_ids(env_ids: Any, env_count: int) -> Sequence[int]:
    """Return the non-empty list of ids that `env_ids` specifies, or all ids if it is None."""
    if env_ids is None:
        return range(env_count)
    if not (id_list := validate_env_ids(np.atleast_1d(env_ids), env_count)):
        raise UsageError("env_ids must contain at least one id")
    return id_list


def convert_logged_values(values: dict[str, Any]) -> dict[str, float | None]:
    """Convert the keywords of `log()` to floats, with None for NaN and infinity."""
    floats = {}
    for name, value in values.items():
        try:
            # `+ 0` rejects a string, which `float` would parse.
            floats[name] = float(value.item() if hasattr(value, "item") else value + 0)
        except TypeError, ValueError, RuntimeError, OverflowError:
            raise UsageError(f"log() takes numbers, but {name} is {value!r:.80}") from None
    return {name: finite_or_none(value) for name, value in floats.items()}


@dataclass(slots=True)
class RawActions:
    """Numeric actions as binary rows. They keep the caller's dtypes, as in `SyncVectorEnv`."""

    format: ActionFormat
    data: bytes
    row_size: int

    def build_payload(self, rows: Sequence[int]) -> bytes:
        data, row_size = self.data, self.row_size
        return b"".join([data[row * row_size : (row + 1) * row_size] for row in rows])


class ObjectActions(NamedTuple):
    """Actions that have no binary format, and are pickled."""

    items: list[Any]
    extra_seconds: float = 0.0  # The longest `timeout` in the actions, added to `step_timeout`.
    format: None = None

    def build_payload(self, rows: Sequence[int]) -> bytes:
        items = [self.items[row] for row in rows]
        if _PRIMITIVE_TYPES.issuperset(map(type, items)):
            return pickle.dumps(items)
        return pickle_argument(items, "an action")


EncodedActions = RawActions | ObjectActions


def _convert_numpy_string(action: Any) -> Any:
    """Convert `np.str_` to `str`, because a task env's guest cannot import numpy."""
    return action.item() if isinstance(action, np.str_) else action


def _convert_to_arrays(space: Space[Any], batch: Any, row_count: int) -> Any:
    """Return `batch` in the key order of `space`, with each leaf as an array.

    A leaf that is not an array of `row_count` rows becomes None.
    """
    if isinstance(space, ARRAY_SPACES) and hasattr(batch, "__array__"):
        return column if (column := np.asarray(batch)).shape[:1] == (row_count,) else None
    if type(space) is spaces.Dict and type(batch) is dict and batch.keys() == space.keys():
        return {
            key: _convert_to_arrays(subspace, batch[key], row_count)
            for key, subspace in space.items()
        }
    if type(space) is spaces.Tuple and type(batch) is tuple and len(batch) == len(space):
        return tuple(
            _convert_to_arrays(*pair, row_count) for pair in zip(space.spaces, batch, strict=True)
        )
    return None


def _infer_format(value: Any, batch_axes: int, columns: list[Any]) -> ActionFormat | None:
    """Return the binary format of `value`, and append its arrays to `columns`.

    Return None if `value` contains anything other than numbers.
    """
    # A row of a batch is a scalar or has a dimension, so a 0-d array must be pickled.
    if (type(value) is np.ndarray and value.ndim) or isinstance(value, np.number):
        columns.append(value)
        return (value.dtype.str, value.shape[batch_axes:]) if value.dtype.kind in "biuf" else None
    children: Iterable[tuple[Any, Any]]
    if type(value) is dict and all(type(key) is str for key in value):
        children = value.items()
    elif type(value) is tuple:
        children = enumerate(value)
    else:
        return None
    formats = tuple([(key, _infer_format(child, batch_axes, columns)) for key, child in children])
    if formats and all(child_format for _, child_format in formats):
        return type(value).__name__, formats
    return None


def _pack_rows(columns: list[np.ndarray], row_count: int) -> bytes:
    """Interleave `columns` so that each env's values are contiguous."""
    buffers = [column.tobytes() for column in columns]
    if row_count == 1 or len(buffers) == 1:
        return b"".join(buffers)
    return np.hstack(
        [np.ndarray((row_count, len(buffer) // row_count), np.uint8, buffer) for buffer in buffers]
    ).tobytes()


def encode_action_batch(
    actions: Any, env_count: int, single_space: Space[Any], batched_space: Space[Any]
) -> EncodedActions:
    """Encode a batch that has one action of `single_space` for each of `env_count` envs."""
    columns: list[np.ndarray] = []
    if row_format := _infer_format(
        _convert_to_arrays(single_space, actions, env_count), 1, columns
    ):
        data = _pack_rows(columns, env_count)
        return RawActions(row_format, data, len(data) // env_count)
    if isinstance(single_space, AnyText) and isinstance(actions, str):
        raise UsageError(f"expected a list of {env_count} actions, got the str {actions!r:.80}")
    try:
        if isinstance(single_space, AnyText):
            items = [*map(_convert_numpy_string, actions)]
        else:
            items = list(iterate(batched_space, actions))
    except (TypeError, KeyError, IndexError, ValueError) as error:
        error_type = ArgumentTypeError if isinstance(error, TypeError) else UsageError
        raise error_type(
            f"expected a batch of {env_count} actions of {single_space}: {error!r}"
        ) from error
    if len(items) != env_count:
        raise UsageError(f"expected {env_count} actions, one for each env, got {len(items)}")
    return ObjectActions(items)


def encode_action(action: Any) -> EncodedActions:
    """Encode one env's action as a batch of one."""
    columns: list[np.ndarray] = []
    if row_format := _infer_format(action, 0, columns):
        data = _pack_rows(columns, 1)
        return RawActions(row_format, data, len(data))
    return ObjectActions([_convert_numpy_string(action)])
