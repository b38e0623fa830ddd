"""The interface between the guest server and one type of env: Gymnasium envs, or tasks."""

from collections.abc import Callable
from typing import Any, Protocol

from agentenv_guest.runtime.checkpoint_scheduler import CheckpointScheduler, SerializedState
from agentenv_guest.runtime.request_hooks import RequestHooks


class TaskError(Exception):
    """The base class of errors that the host attributes to a task instead of the env."""

    task_name: str


class RowLayout(Protocol):
    """Splits an observation into fixed-size arrays and variable-size values.

    Attributes:
        row_size: The bytes in one env's row: the outcome, the digest and the arrays.
        variable_leaves: The leaves that have no fixed size, and are sent in the reply's message.
        single_array_format: The `(type, dtype, shape)` of an observation whose bytes can be copied
            directly into the row. The type is None unless the observation is one array.
    """

    row_size: int
    variable_leaves: list[Any]
    single_array_format: tuple[Any, Any, Any]

    def pack_arrays(self, observation: Any) -> bytes:
        """Serialize the fixed-size leaves of an observation.

        Args:
            observation: A result of the env's `reset` or `step`.

        Returns:
            The part of the row that follows the digest.

        Raises:
            ValueError: A leaf does not match the shape or dtype of its space.
        """

    def get_variable_values(self, observation: Any) -> list[Any]:
        """Select the variable-size leaves of an observation.

        Args:
            observation: A result of the env's `reset` or `step`.

        Returns:
            One value for each of `variable_leaves`, in the same order.
        """

    def to_value(self, observation: Any) -> Any:
        """Convert a whole observation for sending in the message, as a final observation is.

        Args:
            observation: A result of the env's `step`.

        Returns:
            A value that `EnvAdapter.encode_or_repr` accepts.
        """


class EnvAdapter(Protocol):
    """The operations that differ between types of env."""

    @property
    def supports_cancellation(self) -> bool:
        """Whether the envs wait through `cancellation`, so that the host can stop a request."""

    @property
    def request_hooks(self) -> RequestHooks:
        """The adapter's additions to the server's handling of requests."""

    @property
    def checkpoint_scheduler(self) -> CheckpointScheduler:
        """The scheduler that decides when this guest's checkpoints are due."""

    def prepare_template(
        self,
        specs: dict[str, bytes],
        sample_factory: bytes | None,
        seed: int,
        module_settings: bytes,
    ) -> int:
        """Do the imports, in a template, that each of its clones would otherwise repeat.

        Args:
            specs: The pickled `EnvSpec` of each id in the trainer's Gymnasium registry.
            sample_factory: The pickled factory of an env whose modules to import, or None.
            seed: The seed of the generators that the imports may draw from.
            module_settings: The trainer's globals of the env's own modules, pickled.

        Returns:
            The number of log files that this wrote, which the clones do not need.
        """

    def after_fork(self) -> None:
        """Set up a new guest, or a new clone of a fork checkpoint. It must be idempotent."""

    def create_env(self, pickled_factory: bytes) -> Any:
        """Construct an env.

        Args:
            pickled_factory: The host's description of the env, in this adapter's format.

        Returns:
            An object with the methods and attributes of a Gymnasium env.
        """

    def create_layout(self, env: Any) -> RowLayout:
        """Create the row layout for a guest's observations.

        Args:
            env: A result of `create_env`.

        Returns:
            The layout of the observation space of `env`.
        """

    def create_action_decoder(self, action_format: Any, env_count: int) -> Callable[[Any], Any]:
        """Create the decoder for step requests of one format.

        Args:
            action_format: The format in the request's message. None means a pickled list.
            env_count: The number of envs that the request steps.

        Returns:
            A function from the request's raw part to a sequence of `env_count` actions.
        """

    def encode(self, value: Any) -> bytes:
        """Encode a value for the host.

        Args:
            value: A reply field, or a part of one.

        Returns:
            One msgpack object.

        Raises:
            TypeError: `value` contains an unsupported type.
        """

    def encode_or_repr(self, value: Any) -> bytes:
        """Like `encode`, for a value in which an unsupported object may be replaced by its repr.

        Args:
            value: An info, a final observation or an env's metadata.

        Returns:
            One msgpack object.
        """

    def encode_observation(self, value: Any, is_final: bool = False) -> bytes:
        """Like `encode`, in the format of the digests in saves.

        Args:
            value: The variable-size leaves of an observation, or a final observation.
            is_final: Whether `value` is a final observation. The result is then only hashed.

        Returns:
            One msgpack object.
        """

    def get_optional_metadata(self, env: Any) -> list[Any]:
        """Read the attributes that only a Gymnasium env has.

        Args:
            env: A result of `create_env`.

        Returns:
            The env's spec without its arguments, and its reward space. Each may be None.
        """

    def convert_reward(self, env: Any, reward: Any, info: Any) -> tuple[float, Any]:
        """Convert a reward that is not a scalar, as `protocol.rewards` describes.

        Args:
            env: A result of `create_env`.
            reward: The reward of a step of `env`.
            info: The info of the same step.

        Returns:
            The reward for the row, and the info to send.
        """

    def pack_info(self, info: dict[Any, Any]) -> tuple[bytes, bytes] | None:
        """Encode an info in the format of `protocol.packed_info`.

        Args:
            info: A non-empty info from the env.

        Returns:
            The schema and the values, or None if `encode_or_repr` must be used instead.
        """

    def get_filesystem_digest(self, env: Any, force: bool) -> int:
        """Compute a digest of the env's files, which a replay must reproduce.

        Args:
            env: A result of `create_env`.
            force: Whether to compute it even if that exceeds the digest's time budget.

        Returns:
            A 64-bit digest, or 0 if the env's files are not compared.
        """

    def reseed_env(self, env: Any, seed: int) -> None:
        """Reseed an env without ending its episode.

        Args:
            env: A result of `create_env`.
            seed: The new seed.
        """

    def provide_entropy(self, env: Any, seed: int, is_replacement: bool) -> None:
        """Prepare a new env for a first reset that has no seed.

        Args:
            env: A result of `create_env`.
            seed: The seed for the env's generators.
            is_replacement: Whether `env` replaces a lost env, whose episodes it must not repeat.
                Otherwise the generators that its factory seeded are left unchanged.
        """

    def seed_global_rngs(self, seed: int) -> None:
        """Seed the process-wide random generators that envs may use.

        Args:
            seed: The new seed.
        """

    def get_global_rng_state(self) -> Any:
        """Read the state of the process-wide random generators.

        Returns:
            A picklable value for `set_global_rng_state`.
        """

    def set_global_rng_state(self, state: Any) -> None:
        """Restore the process-wide random generators.

        Args:
            state: A result of `get_global_rng_state`.
        """

    def is_replay_repeatable(self) -> bool:
        """Check, after a replay, for a cause of divergence that the digests may not show.

        Returns:
            False if the envs have used an input that differs in every run.
        """

    def dump_state(self, envs: list[Any]) -> SerializedState:
        """Serialize the state of a guest's envs, without changing them.

        Args:
            envs: Each slot's env, or None if it was dropped.

        Returns:
            The state.

        Raises:
            CheckpointDeferred: The complete state will be available at a later step.
            Exception: The state cannot be captured. The message is reported as the reason.
        """

    def load_state(self, data: bytes, pickled_factories: list[bytes]) -> list[Any]:
        """Create a guest's envs from a serialized state.

        Args:
            data: The `data` of a result of `dump_state`.
            pickled_factories: The factory of each slot.

        Returns:
            Each slot's env. A slot whose env was dropped gets a new one.

        Raises:
            Exception: The envs could not be restored exactly.
        """

    def load_release_1_state(self, data: bytes, pickled_factory: bytes, is_complete: bool) -> Any:
        """Create one env from a save of release 0.1.0, which serialized each env separately.

        Args:
            data: The env's state.
            pickled_factory: The factory that the env was created from.
            is_complete: Whether that release knew the state to be complete.

        Returns:
            The restored env.
        """
