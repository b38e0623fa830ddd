"""One isolated env as a `gymnasium.Env`, and `make`, which creates it."""

from functools import partial
from typing import Any

import gymnasium

from agentenv.errors import EnvAttributeError, EnvError, UsageError
from agentenv.scheduler.plan import plan_groups
from agentenv.vector import operations, rllib_internals, snapshots, vector_env
from agentenv.vector.controller import Operation
from agentenv.vector.drivers import BlockingDriver
from agentenv.vector.env_specs import create_isolating_spec
from agentenv.vector.env_state import EnvStatus
from agentenv.vector.snapshots import Snapshot


class AgentENV(gymnasium.Env[Any, Any]):
    """A `gymnasium.Env` that runs in an isolated guest. It has no autoreset.

    The constructor is equivalent to `make`. It also accepts RLlib's `EnvContext` as `env`, so the
    class can be registered as an RLlib env creator.

    It is a context manager that calls `close()` on exit. The guest also stops when the env is
    garbage-collected, or when the interpreter exits. After `close()`, a method that needs the guest
    raises `UsageError`.

    Args:
        env: As for `make`.
        **options: As for `make`.

    Attributes:
        observation_space: The env's observation space.
        action_space: The env's action space.
        metadata: The env's metadata.
        render_mode: The env's render mode.
        spec: The env's `EnvSpec`, or None. Its `make()` returns another isolated env.
        reward_space: The env's reward space. It exists only if the env has one.
    """

    def __init__(self, env: Any, **options: Any) -> None:
        rllib_internals.mask_declared_faults()
        if rllib_internals.is_vector_request(env):
            raise UsageError("AgentENV is a single env: for a vector env, use agentenv.rllib.share")
        if (runner_index := rllib_internals.get_runner_index(env)) is not None:
            # A runner's envs have equal contexts, so they would all use the scenario's seed.
            options["seed"] = None
            rllib_internals.decorrelate_reset_seeds(self, runner_index)
            rllib_internals.unregister_runner_env_id()
        self._driver = BlockingDriver.start(plan_groups(env, 1, options, first_only=True))
        self._controller = self._driver.controller
        env_metadata = self._controller.env_metadata
        self.observation_space, self.action_space, self.metadata, self.render_mode = env_metadata[
            :4
        ]
        self.spec = create_isolating_spec(env_metadata.spec, env, options)
        if env_metadata.reward_space is not None:
            self.reward_space = env_metadata.reward_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start a new episode.

        Args:
            seed: A non-negative integer. An env that has never been seeded uses the `seed` option,
                or else a random seed. `status()` reports that seed.
            options: Passed to the env's `reset`.

        Returns:
            The initial observation and the info.

        Raises:
            UsageError: `seed` is invalid, or `options` cannot be pickled.
            EnvError: The env raised in its first reset, or failed to reset `max_restarts` times.
        """
        operation = operations.reset_env(self._controller, 0, seed, options)
        result = self._driver.run_operation(operation)
        # Wrappers in the trainer's process draw from this object's `np_random`.
        super().reset(seed=None if seed is None else int(seed))
        return result

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Step the env.

        A guest that fails is recovered transparently if possible. If it cannot be, or if env code
        raises, the result has the last valid observation, reward 0, `truncated=True` and the cause
        in `info["fault"]`. The env then needs a reset.

        Args:
            action: An element of `action_space`.

        Returns:
            The observation, the reward, `terminated`, `truncated` and the info.

        Raises:
            UsageError: `action` cannot be pickled. Or the env needs a reset, because it has had
                none, had a fault or was interrupted; this is also a `gymnasium.error.ResetNeeded`.
            EnvError: The env had `max_restarts` consecutive faults.
        """
        return self._driver.run_operation(operations.step_env(self._controller, 0, action))

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the env in its guest, or read the attribute if it is not callable.

        Args:
            name: The name of the method or attribute.
            *args: Positional arguments for the method. They are pickled.
            **kwargs: Keyword arguments for the method. They are pickled.

        Returns:
            The value. An instance of a custom class becomes a `GuestObject`.

        Raises:
            UsageError: The arguments cannot be pickled, or are too large.
            EnvError: The call failed, or its value cannot be returned. If the attribute does not
                exist, the error is also an `AttributeError`.
        """
        operation = operations.call_method(self._controller, [0], name, args, kwargs)
        return self._driver.run_operation(operation)[0]

    def get_attr(self, name: str) -> Any:
        """Read an attribute of the env in its guest. A callable attribute is called.

        Args:
            name: The name of the attribute.

        Returns:
            The value.

        Raises:
            EnvError: As for `call`.
        """
        return self.call(name)

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute of the env in its guest. The value is reapplied after a fault.

        Args:
            name: The name of the attribute.
            value: The new value. It is pickled.

        Raises:
            UsageError: `value` cannot be pickled, or is too large.
            EnvError: Setting the attribute failed.
        """
        self._driver.run_operation(operations.set_attr(self._controller, [0], name, [value]))

    def has_wrapper_attr(self, name: str) -> bool:
        """Return whether this object or the env in its guest has the attribute `name`."""
        try:
            if not hasattr(self, name):
                self._driver.run_operation(self._inspect_attribute(name, reads_value=False))
        except EnvAttributeError:
            return False
        return True

    def get_wrapper_attr(self, name: str) -> Any:
        """Read an attribute of this object, or else of the env in its guest.

        Args:
            name: The name of the attribute.

        Returns:
            The value. For a method of the env, a function that calls it in the guest.

        Raises:
            EnvError: As for `call`.
        """
        if hasattr(self, name):
            return getattr(self, name)
        is_callable, value = self._driver.run_operation(
            self._inspect_attribute(name, reads_value=True)
        )
        return partial(self.call, name) if is_callable else value

    def _inspect_attribute(self, name: str, reads_value: bool) -> Operation[tuple[bool, Any]]:
        request = ("inspect", name, reads_value)
        call = operations.RemoteCall(self._controller.dispatcher, [0], request, lambda _: b"", name)
        match (yield from call.wait_for_values()):
            case [[bool(is_callable), value]]:
                return is_callable, value
        raise EnvError(f"env 0 sent a malformed reply for the attribute {name!r}")

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Set an attribute of this object, or else of the env in its guest, as `set_attr` does.

        Args:
            name: The name of the attribute.
            value: The new value.
            force: Whether to create the attribute on this object if neither has it.

        Returns:
            Whether the attribute was set.
        """
        if not hasattr(self, name) and self.has_wrapper_attr(name):
            self.set_attr(name, value)
            return True
        return super().set_wrapper_attr(name, value, force=force)

    def render(self) -> Any:
        """Render the env.

        Returns:
            The result of the env's `render()`.

        Raises:
            EnvError: As for `call`.
        """
        return self.call("render")

    def snapshot(self, *, include_processes: bool = True) -> Snapshot:
        """Capture the env's current state.

        Args:
            include_processes: If False, a shell is copied without its background processes, which
                always works. Only task envs accept that.

        Returns:
            A snapshot for `restore`. Close it to free its storage.

        Raises:
            UsageError: The previous reset or step was interrupted.
            EnvError: The state could not be captured.
        """
        return self._driver.run_operation(
            snapshots.take_snapshot(self._controller, [0], include_processes)
        )

    def restore(self, snapshot: Snapshot) -> Any:
        """Restore the env from a snapshot.

        Args:
            snapshot: A snapshot of this env, or of one env that is related to it by `fork`.

        Returns:
            The observation at the time of the snapshot.

        Raises:
            UsageError: The snapshot is closed, belongs to an unrelated env or has several envs, or
                the previous reset or step was interrupted.
            EnvError: The state could not be reproduced exactly.
        """
        self._driver.run_operation(snapshots.restore_snapshot(self._controller, snapshot, [0]))
        return self._controller.results.get_observation(0)

    def fork(
        self, count: int, seed: Any = None, *, include_processes: bool = True
    ) -> vector_env.AgentVectorEnv:
        """Start copies of the env, in its current state.

        Args:
            count: The number of copies.
            seed: Reseeds the random number generators of the copies, without a reset. An integer
                gives copy `i` the seed `seed + i`, and a sequence has a seed or None for each copy.
                A task env uses it for its next reset. By default the copies are exact.
            include_processes: As for `snapshot`.

        Returns:
            A vector env of the copies, which continues the current episode. It can outlive this
            env, and is closed separately.

        Raises:
            UsageError: `count` or `seed` is invalid, or the previous reset or step was interrupted.
            CapacityError: The copies do not fit in the host's memory or resource limits.
            EnvError: The state could not be reproduced exactly.
        """
        return vector_env.fork_envs(self._driver, [0], count, seed, include_processes)

    def log(self, **values: Any) -> None:
        """Record trainer metrics, such as a loss, in the run directory for `agentenv report`.

        Args:
            **values: Numbers, or arrays or tensors with one element.

        Raises:
            UsageError: The env has no `run_dir`, or a value is not a number.
        """
        self._controller.log_values(values)

    def status(self) -> EnvStatus:
        """Return the env's current status. This also works after `close()`.

        Returns:
            The state of the guest, its restart count, and the other fields of `EnvStatus`.
        """
        self._driver.poll_events()
        return self._controller.get_statuses()[0]

    def close(self) -> None:
        """Stop the guest, and wait until it has exited. Idempotent."""
        self._driver.close()


def make(env: Any, **options: Any) -> AgentENV:
    """Start one isolated env, and return it as a `gymnasium.Env`.

    Args:
        env: A Gymnasium id, `"module:Id"`, a factory, the path of a scenario file, the `Path` of a
            task directory, or `{"config_file": path}`.
        **options: Scenario options, such as `backend`, `config` and `step_timeout`. They override
            those of a scenario file. `id` selects one environment of a file that has several; the
            default is the first.

    Returns:
        The env, once it has been constructed in its guest. Reset it before the first step.

    Raises:
        ScenarioError: An argument or the scenario file is invalid.
        EnvError: The env's constructor failed.
        ImageError: An image cannot be found, fetched or built.
        BackendError: The backend cannot run on this host.
        CapacityError: The env does not fit in the host's memory or resource limits.
    """
    return AgentENV(env, **options)
