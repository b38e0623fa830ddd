"""Holds a guest's envs, runs each request on them, and builds the reply."""

import os
import pickle
import struct
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import msgpack
from xxhash import xxh3_64_intdigest

from agentenv_guest.protocol.frames import (
    DIGEST,
    EMPTY_REPLY_MESSAGE,
    HAS_GPUS_DETAIL,
    LARGE_PAYLOAD_BYTES,
    OUTCOME,
    RawBytes,
    Reply,
    ReplyField,
    pack_message,
)
from agentenv_guest.runtime import info_digest
from agentenv_guest.runtime.adapter import EnvAdapter, RowLayout, TaskError
from agentenv_guest.runtime.checkpoint_scheduler import SerializedState
from agentenv_guest.runtime.request_hooks import RequestHandler
from agentenv_guest.system import GPU_DEVICES_VAR
from agentenv_guest.system.file_errors import describe_file_error

_EMPTY_OUTCOME = OUTCOME.pack(0.0, False, False)
_MAX_TRACEBACK_CHARS = 8192
_MAX_ARRAY_HEADER_BYTES = 5
_PACKED_INFO_TYPE = int(ReplyField.PACKED_INFO)
_ENCODED_VARIABLE_LEAVES_TYPE = pack_message(ReplyField.VARIABLE_LEAVES)
_packer = msgpack.Packer(buf_size=256)
_pack_plain = _packer.pack


def pack_error_field(position: int, error: BaseException) -> bytes:
    traceback_text = "".join(traceback.format_exception(error))[-_MAX_TRACEBACK_CHARS:]
    task_name = error.task_name if isinstance(error, TaskError) else None
    payload: list[Any] = [type(error).__name__, traceback_text, task_name]
    if not task_name and (file_error := describe_file_error(error)):
        payload.append(file_error)
    if GPU_DEVICES_VAR in os.environ:
        payload.append(HAS_GPUS_DETAIL)
    return pack_message([position, ReplyField.ERROR, payload])


def join_fields(fields: list[bytes]) -> bytes:
    """Join encoded reply fields into one message."""
    array_header: bytes = _packer.pack_array_header(len(fields))
    return array_header + b"".join(fields)


def append_field(message: bytes, field: list[Any]) -> bytes:
    """Return `message`, a result of `join_fields`, with one more field."""
    unpacker = msgpack.Unpacker(read_size=_MAX_ARRAY_HEADER_BYTES)
    unpacker.feed(message[:_MAX_ARRAY_HEADER_BYTES])
    array_header: bytes = _packer.pack_array_header(unpacker.read_array_header() + 1)
    return b"".join([array_header, memoryview(message)[unpacker.tell() :], pack_message(field)])


class EnvSlot:
    """One env and its digests. After an exception the env is dropped, and recreated on next use."""

    __slots__ = ("digest", "env", "filesystem_digest", "is_episode_over", "pickled_factory")

    def __init__(self, pickled_factory: bytes) -> None:
        self.pickled_factory = pickled_factory
        self.env: Any = None
        self.is_episode_over = False
        self.digest = 0  # Covers every observation, reward, flag and info of the env.
        self.filesystem_digest = 0  # Covers a shell task's files at its latest step.

    def get_or_create_env(self, adapter: EnvAdapter) -> Any:
        if self.env is None:
            self.env = adapter.create_env(self.pickled_factory)
        return self.env

    def drop_env(self) -> None:
        env, self.env = self.env, None
        self.digest = self.filesystem_digest = 0
        try:
            if env is not None:
                env.close()
        except Exception:
            traceback.print_exc()


class EnvRunner:
    def __init__(
        self,
        adapter: EnvAdapter,
        pickled_factories: list[bytes],
        report_progress: Callable[[int], None],
    ) -> None:
        self._adapter = adapter
        self.slots = [EnvSlot(pickled_factory) for pickled_factory in pickled_factories]
        self.progress_interval = 1.0
        # If set, the next batch reports before each env, so that a crash is attributed to one.
        self.reports_every_env = False
        self.verifies_infos = True  # False while a journal from release 0.1.0 is replayed.
        self._report_progress = report_progress
        self._layout: RowLayout

    def select_slots(self, indices: list[int] | None) -> list[EnvSlot]:
        return self.slots if indices is None else [self.slots[index] for index in indices]

    def _iter_slots(self, slots: Sequence[EnvSlot]) -> Iterable[EnvSlot]:
        return slots if len(slots) == 1 else self._iter_with_progress(slots)

    def _iter_with_progress(self, slots: Sequence[EnvSlot]) -> Iterator[EnvSlot]:
        """Yield `slots` and report progress, because the host's timeout applies to each env."""
        clock = time.monotonic
        next_report_time = clock() + self.progress_interval
        reports_every_env, self.reports_every_env = self.reports_every_env, False
        for position, slot in enumerate(slots):
            if reports_every_env or clock() > next_report_time:
                self._report_progress(position)
                next_report_time = clock() + self.progress_interval
            yield slot

    def create_envs(self) -> Reply:
        """Construct every env. Reply with its metadata, unless that equals the previous env's."""
        fields, previous_metadata = [], b""
        for position, slot in enumerate(self._iter_slots(self.slots)):
            env = slot.get_or_create_env(self._adapter)
            attributes = [env.observation_space, env.action_space, env.metadata, env.render_mode]
            metadata = self._adapter.encode_or_repr(
                attributes + self._adapter.get_optional_metadata(env)
            )
            if metadata != previous_metadata:
                fields.append(pack_message([position, ReplyField.VALUE, metadata]))
                previous_metadata = metadata
        self._layout = self._adapter.create_layout(self.slots[0].env)
        return join_fields(fields), []

    def reset(
        self,
        slots: list[EnvSlot],
        seeds: list[int | None],
        options: bytes,
        entropies: Sequence[tuple[int, bool] | None] = (),
    ) -> Reply:
        """Reset each env. `entropies` has the arguments of `provide_entropy` for each new one."""
        rows: list[RawBytes] = []
        fields: list[bytes] = []
        if explicit_seeds := [seed for seed in seeds if seed is not None]:
            self._adapter.seed_global_rngs(explicit_seeds[0])
        for position, slot in enumerate(self._iter_slots(slots)):
            try:
                env = slot.get_or_create_env(self._adapter)
                if entropies and (entropy := entropies[position]):
                    self._adapter.provide_entropy(env, *entropy)
                observation, info = env.reset(seed=seeds[position], options=pickle.loads(options))
                slot.is_episode_over = False
                self._append_fields(position, slot, observation, info, fields)
                arrays = self._layout.pack_arrays(observation)
                slot.digest = xxh3_64_intdigest(arrays, slot.digest)
                rows += _EMPTY_OUTCOME, DIGEST.pack(slot.digest ^ slot.filesystem_digest), arrays
            except BaseException as error:
                rows += _EMPTY_OUTCOME, self._record_failure(position, slot, error, fields)
        return join_fields(fields), rows

    def create_step_handler(
        self, slots: list[EnvSlot], autoreset_mode: str, decode_actions: Callable[[Any], Any]
    ) -> RequestHandler:
        step_generator = self._run_steps(
            slots, autoreset_mode == "NextStep", autoreset_mode == "SameStep", decode_actions
        )
        next(step_generator)
        return step_generator.send

    def _run_steps(
        self,
        slots: list[EnvSlot],
        resets_next_step: bool,
        resets_same_step: bool,
        decode_actions: Callable[[Any], Any],
    ) -> Generator[Reply, Any]:
        """Receive the raw part of each step request, and yield its reply.

        A guest runs with cold CPU caches, so each page that it touches has a cost. A generator
        keeps everything that a step needs in one frame.
        """
        layout, pack_outcome = self._layout, OUTCOME.pack
        update_digest, pack_digest = xxh3_64_intdigest, DIGEST.pack
        has_variable_leaves, (array_type, dtype, shape) = (
            bool(layout.variable_leaves),
            layout.single_array_format,
        )
        single_slot = [(0, slots[0])] if len(slots) == 1 else None
        # Envs in the same guest may render into one array, so only a single env can skip the copy.
        allows_view = single_slot and layout.row_size >= LARGE_PAYLOAD_BYTES
        rows: list[RawBytes] = []
        fields: list[bytes] = []
        while True:
            actions = decode_actions(
                (yield join_fields(fields) if fields else EMPTY_REPLY_MESSAGE, rows)
            )
            rows, fields = [], []
            for position, slot in single_slot or enumerate(self._iter_slots(slots)):
                outcome = _EMPTY_OUTCOME
                try:
                    if slot.is_episode_over and resets_next_step:
                        observation, info = slot.env.reset()
                        slot.is_episode_over = False
                    else:
                        observation, reward, terminated, truncated, info = slot.env.step(
                            actions[position]
                        )
                        try:
                            outcome = pack_outcome(reward, terminated, truncated)
                        except struct.error:
                            total, info = self._adapter.convert_reward(slot.env, reward, info)
                            outcome = pack_outcome(total, terminated, truncated)
                            slot.digest = update_digest(self._adapter.encode(reward), slot.digest)
                        if terminated or truncated:
                            if resets_same_step:
                                self._append_final_field(position, slot, observation, info, fields)
                                observation, info = slot.env.reset()
                            else:
                                slot.is_episode_over = True
                    if info or has_variable_leaves:
                        self._append_fields(position, slot, observation, info, fields)
                    if (
                        type(observation) is array_type
                        and observation.dtype is dtype
                        and observation.shape == shape
                    ):
                        uses_view = allows_view and observation.flags.c_contiguous
                        arrays = observation.data.cast("B") if uses_view else observation.tobytes()
                    else:
                        arrays = layout.pack_arrays(observation)
                    slot.digest = digest = update_digest(
                        arrays, update_digest(outcome, slot.digest)
                    )
                    rows += (
                        outcome,
                        pack_digest(
                            digest ^ slot.filesystem_digest if has_variable_leaves else digest
                        ),
                        arrays,
                    )
                except BaseException as error:
                    rows += outcome, self._record_failure(position, slot, error, fields)

    def _append_final_field(
        self, position: int, slot: EnvSlot, observation: Any, info: Any, fields: list[bytes]
    ) -> None:
        """Encode an episode's last results before the reset, which may mutate the same objects."""
        observation = self._layout.to_value(observation)
        field = [position, int(ReplyField.FINAL), [observation, info]]
        fields.append(self._adapter.encode_or_repr(field))
        encoded_observation = self._adapter.encode_observation(observation, is_final=True)
        slot.digest = xxh3_64_intdigest(encoded_observation, slot.digest)
        if info and self.verifies_infos:
            encode = self._adapter.encode_or_repr
            slot.digest = info_digest.add_info(slot.digest, info, None, encode)

    def _append_fields(
        self, position: int, slot: EnvSlot, observation: Any, info: Any, fields: list[bytes]
    ) -> None:
        """Append the fields for `info` and for the observation's variable-size leaves."""
        if not isinstance(info, dict):
            raise TypeError(f"info must be a dict, got {type(info).__name__}")
        encode = self._adapter.encode_or_repr
        if info and (packed_info := self._adapter.pack_info(info)):
            fields.append(_pack_plain((position, _PACKED_INFO_TYPE, packed_info)))
            if self.verifies_infos:
                slot.digest = info_digest.add_packed_info(slot.digest, info, packed_info[1], encode)
        elif info:
            fields.append(field := encode([position, int(ReplyField.INFO), info]))
            if self.verifies_infos:
                slot.digest = info_digest.add_info(slot.digest, info, field, encode)
        if self._layout.variable_leaves:
            variable_values = self._adapter.encode_observation(
                self._layout.get_variable_values(observation)
            )
            fields.append(
                _packer.pack_array_header(3)
                + _pack_plain(position)
                + _ENCODED_VARIABLE_LEAVES_TYPE
                + variable_values
            )
            slot.digest = xxh3_64_intdigest(variable_values, slot.digest)
            slot.filesystem_digest = self._adapter.get_filesystem_digest(slot.env, False)

    def _record_failure(
        self, position: int, slot: EnvSlot, error: BaseException, fields: list[bytes]
    ) -> bytes:
        """Append an error field, drop the env, and return zeros for its digest and observation."""
        fields.append(pack_error_field(position, error))
        slot.drop_env()
        return bytes(self._layout.row_size - OUTCOME.size)

    def apply_to_envs(self, slots: list[EnvSlot], function: Callable[[Any, int], Any]) -> Reply:
        """Reply with the result or exception of `function(env, position)`. No env is dropped."""
        fields = []
        for position, slot in enumerate(self._iter_slots(slots)):
            try:
                value = function(slot.get_or_create_env(self._adapter), position)
                fields.append(self._adapter.encode([position, int(ReplyField.VALUE), value]))
            except BaseException as error:
                fields.append(pack_error_field(position, error))
        return join_fields(fields), []

    def update_filesystem_digests(self) -> None:
        for slot in self.slots:
            slot.filesystem_digest = (
                self._adapter.get_filesystem_digest(slot.env, True) if slot.env else 0
            )

    def reseed_envs(self, slots: list[EnvSlot], seeds: list[int]) -> Reply:
        self._adapter.seed_global_rngs(seeds[0])
        return self.apply_to_envs(
            slots, lambda env, position: self._adapter.reseed_env(env, seeds[position])
        )

    def dump_state(self) -> SerializedState:
        state = self._adapter.dump_state([slot.env for slot in self.slots])
        return state._replace(data=self.pack_state(state.data))

    def pack_state(self, env_data: bytes) -> bytes:
        """Return the argument of `load_state`, given the adapter's data for the envs."""
        slot_values = [
            (slot.env is not None, slot.is_episode_over, slot.digest, slot.filesystem_digest)
            for slot in self.slots
        ]
        rng_state = self._adapter.get_global_rng_state()
        return pickle.dumps((slot_values, rng_state, env_data))

    def load_state(self, checkpoint: bytes) -> Reply:
        """Restore the envs from a result of `dump_state`, and reply like `create_envs`."""
        match pickle.loads(checkpoint):
            case slot_values, rng_state, data:
                envs = self._adapter.load_state(data, [slot.pickled_factory for slot in self.slots])
            case slot_states, rng_state:
                envs, slot_values = self._load_release_1_envs(slot_states)
        for slot, env, values in zip(self.slots, envs, slot_values, strict=True):
            slot.env = env
            _, slot.is_episode_over, slot.digest, slot.filesystem_digest = values
        reply = self.create_envs()
        for slot, (has_env, *_) in zip(self.slots, slot_values, strict=True):
            if not has_env:
                slot.drop_env()
        self._adapter.set_global_rng_state(rng_state)
        return reply

    def _load_release_1_envs(self, slot_states: list[Any]) -> tuple[list[Any], list[Any]]:
        """Return the envs and the slots' values. The last value may be omitted in a save."""
        envs, slot_values = [], []
        for slot, slot_state in zip(self._iter_slots(self.slots), slot_states, strict=True):
            data, is_complete, *values = slot_state
            load = self._adapter.load_release_1_state
            envs.append(data and load(data, slot.pickled_factory, is_complete))
            slot_values.append((data is not None, *values, 0)[:4])
        return envs, slot_values

    def close(self) -> None:
        for slot in self._iter_slots(self.slots):
            slot.drop_env()
