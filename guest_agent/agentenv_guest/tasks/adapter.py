"""The `EnvAdapter` and the checkpoint scheduler for task envs. A guest runs one task env."""

import math
import pickle
import pkgutil
import resource
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from agentenv_guest.network.connections import HostConnector
from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import Reply, make_value_reply
from agentenv_guest.protocol.stored_names import unpickle
from agentenv_guest.runtime.checkpoint_scheduler import (
    WORK_PER_CHECKPOINT,
    CheckpointScheduler,
    DumpState,
    SerializedState,
)
from agentenv_guest.tasks import ENTRY_POINTS
from agentenv_guest.tasks.base import TaskEnv
from agentenv_guest.tasks.container.runtime import ContainerRuntime
from agentenv_guest.tasks.fields import FieldLayout
from agentenv_guest.tasks.spec import TaskEnvSpec
from agentenv_guest.tasks.state_transfer import StateTransfer, TaskStateTransfer

_STATE_CHECKPOINT_DUE = frames.pack_frame(frames.CHECKPOINT_DUE_ID, frames.pack_message(False))
_MEMORY_CHECKPOINT_DUE = frames.pack_frame(frames.CHECKPOINT_DUE_ID, frames.pack_message(True))
_MIN_CHECKPOINT_INTERVAL = 0.05


def _get_cpu_seconds() -> float:
    """Return the CPU time of this process and its exited children, one of which archives files."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.thread_time() + usage.ru_utime + usage.ru_stime


class TaskCheckpointScheduler(CheckpointScheduler):
    """Schedules state checkpoints by wall-clock time instead of by replay cost.

    Few commands are deterministic, so replay is unreliable. An agent that is slow between steps
    can have a checkpoint after every step at no cost.
    """

    timing_weights = (1,)

    def __init__(self, state_transfer: StateTransfer[TaskEnv]) -> None:
        self._state_transfer = state_transfer
        super().__init__()

    @property
    def env(self) -> TaskEnv | None:
        return self._state_transfer.env

    def configure(self, memory_checkpoint_interval: float, journal_bytes: int) -> None:
        self._memory_checkpoint_interval = memory_checkpoint_interval
        self._next_checkpoint_time = 0.0 if journal_bytes else math.inf
        self._replay_seconds = 0.0  # The duration of the requests since the last checkpoint.
        self._episode_boundary_count = 0  # The env's count at the last checkpoint.
        self.is_enabled = self._state_transfer.is_recovery_enabled = bool(journal_bytes)

    def record_request(self, seconds: float, raw_bytes: int, request_count: int = 1) -> bytes:
        self._replay_seconds += request_count * seconds
        if not (self.is_enabled and self.env):
            return b""
        if self._replay_seconds > self._memory_checkpoint_interval:
            return _MEMORY_CHECKPOINT_DUE
        is_at_new_boundary = (
            self.env.has_cheap_state()
            and self.env.episode_boundary_count != self._episode_boundary_count
        )
        if is_at_new_boundary or time.monotonic() > self._next_checkpoint_time:
            return _STATE_CHECKPOINT_DUE
        return b""

    def take_checkpoint(self, dump_state: DumpState) -> Reply:
        start_time = _get_cpu_seconds()
        state, failure_reason = b"", ""
        try:
            state = dump_state().data
        except Exception as error:
            failure_reason = f"{error}"[:200]
        if state or self._replay_seconds > self._memory_checkpoint_interval:
            self._replay_seconds = 0.0
        self._episode_boundary_count = self.env.episode_boundary_count if self.env else 0
        cpu_seconds = _get_cpu_seconds() - start_time
        if self.is_enabled:
            interval = max(WORK_PER_CHECKPOINT * cpu_seconds, _MIN_CHECKPOINT_INTERVAL)
            self._next_checkpoint_time = time.monotonic() + interval
        return make_value_reply([bool(state), failure_reason, cpu_seconds], state)


class TaskAdapter:
    """Implements `EnvAdapter` for `TaskEnv`. The pickled factory is a `TaskEnvSpec`."""

    supports_cancellation = True
    encode = encode_or_repr = staticmethod(frames.pack_message)

    def __init__(self, connect_to_host: HostConnector) -> None:
        self._connect_to_host = connect_to_host
        self.request_hooks: StateTransfer[Any] = TaskStateTransfer(lambda: self._runtime)
        self.checkpoint_scheduler = TaskCheckpointScheduler(self.request_hooks)

    def prepare_template(
        self, specs: dict[str, bytes], sample: bytes | None, seed: int, module_settings: bytes
    ) -> int:
        if sample is not None:
            pkgutil.resolve_name(ENTRY_POINTS[unpickle(sample).env_id])
        return 0

    def after_fork(self) -> None:
        """Do nothing: each container starts its own proxy forwarder."""

    @cached_property
    def _runtime(self) -> ContainerRuntime:
        return ContainerRuntime(self._connect_to_host)

    def create_env(self, pickled_factory: bytes) -> TaskEnv:
        spec: TaskEnvSpec = unpickle(pickled_factory)
        env: TaskEnv = pkgutil.resolve_name(ENTRY_POINTS[spec.env_id])(spec, self._runtime)
        return env

    def create_layout(self, env: TaskEnv) -> FieldLayout:
        return FieldLayout(env.observation_fields)

    def create_action_decoder(self, action_format: Any, count: int) -> Callable[[Any], Any]:
        return pickle.loads if action_format is None else lambda raw: [raw]

    def encode_observation(self, value: Any, is_final: bool = False) -> bytes:
        return frames.pack_message(value)

    def get_optional_metadata(self, env: TaskEnv) -> list[Any]:
        return [None, None]

    def convert_reward(self, env: TaskEnv, reward: Any, info: Any) -> tuple[float, Any]:
        return float(reward), info

    def pack_info(self, info: dict[Any, Any]) -> None:
        return None

    def get_filesystem_digest(self, env: TaskEnv, force: bool) -> int:
        if not self.checkpoint_scheduler.is_enabled:
            return 0
        # The digest serves only a replay, so it may add at most half to a step's duration.
        step_seconds = time.monotonic() - self.request_hooks.request_start_time
        return env.get_filesystem_digest(math.inf if force else step_seconds / 2)

    def reseed_env(self, env: TaskEnv, seed: int) -> None:
        env.next_seed = seed

    def provide_entropy(self, env: TaskEnv, seed: int, is_replacement: bool) -> None:
        self.reseed_env(env, seed)

    def seed_global_rngs(self, seed: int) -> None:
        """Do nothing: a task env uses no global random generator."""

    def get_global_rng_state(self) -> None:
        return None

    def set_global_rng_state(self, state: None) -> None:
        """Do nothing: a task env uses no global random generator."""

    def is_replay_repeatable(self) -> bool:
        return True

    def dump_state(self, envs: list[TaskEnv | None]) -> SerializedState:
        return SerializedState(self.request_hooks.dump_small_state())

    def load_state(self, data: bytes, pickled_factories: list[bytes]) -> list[TaskEnv]:
        env = self.create_env(pickled_factories[0])
        for state in unpickle(data):
            env.set_state(state)
        return [env]

    def load_release_1_state(
        self, data: bytes, pickled_factory: bytes, is_complete: bool
    ) -> TaskEnv:
        env = self.create_env(pickled_factory)
        env.set_state(unpickle(data))
        return env
