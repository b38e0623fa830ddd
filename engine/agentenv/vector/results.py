"""Stores each env's latest result, and converts results to Gymnasium's batched format.

Replies are copied directly into one preallocated table, which has a fixed-size row for each env.
Infos and variable-size observation leaves, such as text, are stored outside the table.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from itertools import groupby
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from agentenv.errors import EnvError
from agentenv_guest.protocol.frames import OBSERVATION_OFFSET, OUTCOME, ProtocolError, RawBytes
from agentenv_guest.protocol.packed_info import InfoSchema, PackedInfo, unpack_info
from agentenv_guest.protocol.rewards import VECTOR_REWARD_KEY
from agentenv_guest.protocol.rows import ARRAY_SPACES, ObservationLayout
from agentenv_guest.protocol.values import MAX_NESTING

# Observations, rewards, terminations, truncations and infos.
StepBatch = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]
Info = PackedInfo | dict[Any, Any]
InfoColumns = dict[Any, tuple[Any, np.ndarray]]  # The column and the mask of each info key.


def _unflatten_leaves(space: Space[Any], arrays: Iterator[Any], objects: Iterator[Any]) -> Any:
    """Build an observation of `space` from its array leaves and its variable-size `objects`."""
    if isinstance(space, spaces.Dict):
        return {
            key: _unflatten_leaves(subspace, arrays, objects)
            for key, subspace in space.spaces.items()
        }
    if isinstance(space, spaces.Tuple):
        return tuple(_unflatten_leaves(subspace, arrays, objects) for subspace in space.spaces)
    return next(arrays if isinstance(space, ARRAY_SPACES) else objects)


class ResultTable:
    """Each env's latest result. The `take_*` methods also remove the infos that they return."""

    def __init__(self, observation_space: Space[Any], env_count: int) -> None:
        self._space = observation_space
        self._env_count = env_count
        self.layout = ObservationLayout(observation_space)
        self.row_size = self.layout.row_size
        self._table = np.zeros((env_count, self.row_size), np.uint8)
        self.rows = self._table.reshape(-1).data
        # The envs can share one list, because an env's list is replaced and never modified.
        empty_leaves = [None] * len(self.layout.variable_leaves)
        self.variable_leaves: list[list[Any]] = [empty_leaves] * env_count
        self.infos: dict[int, Info] = {}  # Empty infos are omitted.
        # The first vector reward sets this. A `reward_space` alone cannot, as a wrapper such as
        # MO-Gymnasium's `LinearReward` returns scalars for an env that has one.
        self._reward_shape: tuple[int, ...] = ()

        self.rewards = self._view_column(0, np.dtype(np.float64), ())
        self.terminated = self._table[:, 8]
        self._truncated = self._table[:, 9]
        # Both flags as one integer, which is nonzero if the episode has ended.
        self.done_flags = self._view_column(8, np.dtype(np.uint16), ())
        self.digests = self._view_column(OUTCOME.size, np.dtype(np.uint64), ())
        self._array_columns: list[tuple[np.ndarray, Any]] = []  # With the dtype of each leaf.
        offset = OBSERVATION_OFFSET
        for leaf in self.layout.array_leaves:
            dtype = np.dtype(leaf.space.dtype)
            # A guest can send any byte for a bool, but a numpy bool must be 0 or 1.
            storage_dtype = np.dtype(np.uint8) if dtype == np.bool_ else dtype
            column = self._view_column(offset, storage_dtype, leaf.space.shape or ())
            self._array_columns.append((column, dtype))
            offset += column.nbytes // env_count

    def _view_column(self, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray:
        """Return a strided view of the field at byte `offset` of every row."""
        strides = (self.row_size, *np.empty(shape, dtype).strides)
        if 0 in shape:
            return np.empty((self._env_count, *shape), dtype)
        return np.ndarray((self._env_count, *shape), dtype, self._table, offset, strides)

    def check_variable_leaves(self, values: Any) -> None:
        """Raise `ProtocolError` unless `values` from a guest match the observation space."""
        leaves = self.layout.variable_leaves
        if not isinstance(values, list) or len(values) != len(leaves):
            raise ProtocolError(f"expected {len(leaves)} variable-size observation leaves")
        for leaf, value in zip(leaves, values, strict=True):
            if isinstance(leaf.space, spaces.Text) and not isinstance(value, str):
                raise ProtocolError(f"a Text observation has type {type(value).__name__}")

    def write_row(self, env_id: int, data: RawBytes) -> None:
        """Write `data` at the env's row: only an outcome, a full row, or consecutive rows."""
        offset = env_id * self.row_size
        self.rows[offset : offset + len(data)] = data

    def export_entry(self, env_id: int) -> dict[str, Any]:
        """Return the env's result as plain data. Saves store it, so its keys are frozen."""
        return {
            "row": self._table[env_id].tobytes(),
            "loose": deepcopy(self.variable_leaves[env_id]),
            "info": unpack_info(self.infos.get(env_id, {})),
            "reward_shape": self._reward_shape,
        }

    def restore_entry(self, env_id: int, entry: dict[str, Any]) -> None:
        if len(entry["row"]) != self.row_size:
            raise EnvError(f"the observation space of env {env_id} has changed since it was saved")
        self.write_row(env_id, entry["row"])
        self.variable_leaves[env_id] = deepcopy(entry["loose"])
        self._reward_shape = self._reward_shape or tuple(entry.get("reward_shape", ()))
        if entry["info"]:
            self.infos[env_id] = entry["info"]

    def add_to_info(self, env_id: int, items: dict[str, Any]) -> None:
        """Merge `items` into the env's info. Existing keys keep their values."""
        self.infos[env_id] = items | unpack_info(self.infos.get(env_id, {}))

    def get_observation(self, env_id: int) -> Any:
        arrays = (
            int(column[env_id])
            if isinstance(leaf.space, spaces.Discrete)
            else column[env_id, ...].astype(dtype)
            for leaf, (column, dtype) in zip(
                self.layout.array_leaves, self._array_columns, strict=True
            )
        )
        return _unflatten_leaves(self._space, arrays, iter(self.variable_leaves[env_id]))

    def _take_vector_rewards(self, scalars: Any, info: dict[str, Any]) -> Any:
        """Remove the vector rewards from one info or a batch. Return `scalars` if it has none."""
        vectors = []
        for source in (info, info.get("final_info")):
            if type(source) is dict and VECTOR_REWARD_KEY in source:
                source.pop(f"_{VECTOR_REWARD_KEY}", None)
                vectors.append(source.pop(VECTOR_REWARD_KEY))
        if not (vectors or self._reward_shape):
            return scalars
        if not all(type(vector) is np.ndarray and vector.dtype == float for vector in vectors):
            raise EnvError("the envs' rewards are not arrays of one shape")
        batch_shape = np.shape(scalars)
        self._reward_shape = self._reward_shape or vectors[0].shape[len(batch_shape) :]
        # A reset and a declared fault have no vector, and their reward is zero.
        rewards = np.zeros(batch_shape + self._reward_shape)
        for vector in vectors:
            if vector.shape == rewards.shape:
                rewards += vector
        has_vector = rewards.any(axis=tuple(range(len(batch_shape), rewards.ndim)))
        if np.any(scalars, where=~has_vector):
            raise EnvError(f"a reward does not have the shape {self._reward_shape} of the others")
        return rewards

    def take_one(self, env_id: int) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        reward, terminated, truncated = OUTCOME.unpack_from(self.rows, env_id * self.row_size)
        info = unpack_info(self.infos.pop(env_id, {}))
        if info or self._reward_shape:
            reward = self._take_vector_rewards(reward, info)
        return self.get_observation(env_id), reward, terminated, truncated, info

    def get_observations(self, copy: bool = True) -> Any:
        """Return all observations as a batch. Without `copy`, arrays may be views of the table."""
        order: Any = "C" if copy else "K"
        arrays = [column.astype(dtype, order, copy=copy) for column, dtype in self._array_columns]
        return self._batch_observations(arrays, self.variable_leaves)

    def take_all(self, copy_observations: bool) -> StepBatch:
        infos = batch_infos(sorted(self.infos.items()), self._env_count) if self.infos else {}
        self.infos.clear()
        rewards = self.rewards.copy()
        return (
            self.get_observations(copy_observations),
            self._take_vector_rewards(rewards, infos) if infos or self._reward_shape else rewards,
            self.terminated.astype(np.bool_),
            self._truncated.astype(np.bool_),
            infos,
        )

    def take_batch(self, env_ids: Sequence[int], id_array: np.ndarray) -> StepBatch:
        """Return the results of `env_ids`. `id_array` contains the same ids, for indexing."""
        infos = [
            (row, self.infos.pop(env_id))
            for row, env_id in enumerate(env_ids)
            if env_id in self.infos
        ]
        arrays = [
            column[id_array].astype(dtype, copy=False) for column, dtype in self._array_columns
        ]
        batched_infos = batch_infos(infos, len(env_ids))
        return (
            self._batch_observations(arrays, [self.variable_leaves[env_id] for env_id in env_ids]),
            self._take_vector_rewards(self.rewards[id_array], batched_infos),
            self.terminated[id_array].astype(np.bool_),
            self._truncated[id_array].astype(np.bool_),
            batched_infos,
        )

    def _batch_observations(self, arrays: list[np.ndarray], leaves_by_env: list[list[Any]]) -> Any:
        if self.layout.is_single_array:
            return arrays[0]
        return _unflatten_leaves(self._space, iter(arrays), zip(*leaves_by_env, strict=True))


def _is_number_type(value_type: type) -> bool:
    return value_type in (int, float, bool) or issubclass(value_type, np.number)


def _find_common_dtype(values: list[Any]) -> np.dtype[Any] | None:
    """Return a dtype that can represent all `values`.

    Return None if there is no such dtype, or the values are not numbers or arrays of one shape.
    """
    value_types = set(map(type, values))
    if len(value_types) == 1 and _is_number_type(value_type := type(values[0])):
        return np.dtype(value_type)
    scalar_types = value_types - {np.ndarray}
    # Gymnasium does not treat `np.bool_` as a number if it is the first value.
    if type(values[0]) is np.bool_ or not all(map(_is_number_type, scalar_types - {np.bool_})):
        return None
    arrays = [value for value in values if type(value) is np.ndarray]
    if len({array.shape for array in arrays} | {() for _ in scalar_types}) > 1:
        return None
    dtypes: set[np.dtype[Any]] = {*map(np.dtype, scalar_types), *(array.dtype for array in arrays)}
    if len(dtypes) == 1:
        return dtypes.pop()
    kinds = {dtype.kind for dtype in dtypes}
    if len(kinds) > 1 and not kinds <= set("biufc"):
        return None
    common_dtype = np.result_type(*dtypes)
    # numpy promotes int64 with uint64 to float64, which loses precision.
    return None if common_dtype.kind == "f" and "f" not in kinds else common_dtype


def _build_column(key: Any, rows: list[int], values: list[Any], row_count: int, depth: int) -> Any:
    """Return the batched value of one info key, which has `values` in `rows`."""
    if key != "final_obs":  # Gymnasium always batches this key as an object array.
        if type(values[0]) is dict and set(map(type, values)) == {dict} and depth < MAX_NESTING:
            return batch_infos(zip(rows, values, strict=True), row_count, depth + 1)
        with contextlib.suppress(OverflowError, TypeError, ValueError):
            if (dtype := _find_common_dtype(values)) is not None:
                value_array = np.array(values, dtype)
                if len(rows) == row_count:
                    return value_array
                column = np.zeros((row_count, *value_array.shape[1:]), dtype)
                column[rows] = value_array
                return column
    column = np.full(row_count, None, object)
    for row, value in zip(rows, values, strict=True):
        column[row] = value
    return column


def _add_dict_infos(
    columns: InfoColumns, infos: list[tuple[int, dict[Any, Any]]], row_count: int, depth: int
) -> None:
    by_key: dict[Any, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
    # Consecutive infos usually have the same keys, so `zip` can transpose each such group.
    for keys, group in groupby(infos, lambda row_and_info: tuple(row_and_info[1])):
        group_rows, dicts = zip(*group, strict=True)
        group_columns = zip(*map(dict.values, dicts), strict=True)
        for key, group_values in zip(keys, group_columns, strict=True):
            rows, values = by_key[key]
            rows += group_rows
            values += group_values
    for key, (rows, values) in by_key.items():
        mask = np.zeros(row_count, np.bool_)
        mask[slice(None) if len(rows) == row_count else rows] = True
        columns[key] = _build_column(key, rows, values, row_count, depth), mask


def _add_packed_infos(
    columns: InfoColumns, schema: InfoSchema, values_by_row: dict[int, bytes], row_count: int
) -> bool:
    """Add infos of one schema. Return False if a field does not fit its column's dtype or shape."""
    table = np.frombuffer(b"".join(values_by_row.values()), schema.dtype)
    rows = slice(None) if len(values_by_row) == row_count else np.fromiter(values_by_row, np.intp)
    for key, dtype, _ in schema.fields:
        field = table[key]
        shape = (row_count, *field.shape[1:])
        if key not in columns:
            columns[key] = np.zeros(shape, dtype), np.zeros(row_count, np.bool_)
        column, mask = columns[key]
        if (
            key == "final_obs"
            or type(column) is dict
            or (column.dtype, column.shape) != (dtype, shape)
        ):
            return False
        column[rows], mask[rows] = field, True
    return True


def batch_infos(
    infos: Iterable[tuple[int, Info]], row_count: int, depth: int = 0
) -> dict[str, Any]:
    """Convert `(row, info)` pairs, sorted by row, to a column and a `_key` mask for each key.

    The format is Gymnasium's, but a value is not lost if its type differs from the first value's.
    Dicts nested deeper than `MAX_NESTING` are not batched, so that a guest cannot overflow the
    trainer's stack.
    """
    infos = list(infos)
    dict_infos = []
    packed_by_schema: dict[InfoSchema, dict[int, bytes]] = defaultdict(dict)
    for row, info in infos:
        if isinstance(info, dict):
            dict_infos.append((row, info))
        else:
            packed_by_schema[info.schema][row] = info.values
    columns: InfoColumns = {}
    _add_dict_infos(columns, dict_infos, row_count, depth)
    if not all(_add_packed_infos(columns, *item, row_count) for item in packed_by_schema.items()):
        return batch_infos([(row, unpack_info(info)) for row, info in infos], row_count)
    batched = {}
    for key, (column, mask) in columns.items():
        batched[key], batched[f"_{key}"] = column, mask
    return batched
