"""The blocking Gymnasium vector env, and `make_vec` and `load_vec`, which create it."""

import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from gymnasium.vector import VectorEnv

from agentenv.scheduler.plan import plan_groups
from agentenv.vector import arguments, operations, rllib_internals, saves, snapshots
from agentenv.vector.attributes import split_observation_mode
from agentenv.vector.controller import Operation
from agentenv.vector.drivers import BlockingDriver
from agentenv.vector.env_state import EnvStatus
from agentenv.vector.results import StepBatch
from agentenv.vector.snapshots import Snapshot
from agentenv.vector.split_calls import SplitCalls
from agentenv.vector.split_methods import SplitMethods


class AgentVectorEnv(SplitMethods, VectorEnv[Any, Any, np.ndarray]):  # type: ignore[override]
    """A `gymnasium.vector.VectorEnv` whose envs run in isolated guests.

    `make_vec`, `load_vec` and `fork` create instances. It is a context manager that calls `close()`
    on exit. The guests also stop when it is garbage-collected, or when the interpreter exits.

    After `close()`, a method that needs the guests raises a `UsageError` that is also Gymnasium's
    `ClosedEnvironmentError`. Between an `*_async` call and its `*_wait` call, it raises one that is
    also an `AlreadyPendingCallError`. If `reset` or `step` is interrupted, for example by
    `KeyboardInterrupt`, call `reset` before the next step.

    Attributes:
        num_envs: The number of envs. Env ids range from 0 to `num_envs - 1`.
        single_observation_space: The observation space of one env.
        single_action_space: The action space of one env.
        observation_space: The batched observation space.
        action_space: The batched action space.
        metadata: The first env's metadata, with `autoreset_mode` added.
        render_mode: The first env's render mode.
        autoreset_mode: The `gymnasium.vector.AutoresetMode` of all envs.
        observation_mode: The argument of the same name.
        spec: If `make_vec` was given an id, the `EnvSpec` of one isolated env. Otherwise None.
        reward_space: The first env's reward space. It exists only if the env has one.
        extra: In an env from `load_vec`, the value that was passed to `save`. Otherwise None.
    """

    closed = True  # until the guests have started, because Gymnasium 1.2 closes in `__del__`

    def __init__(self, driver: BlockingDriver) -> None:
        super().__init__(driver.controller)
        self.closed = False
        self._driver = driver
        self._split_calls = SplitCalls(driver.controller)

    def _start(self, env: Any, num_envs: int | None, options: dict[str, Any]) -> None:
        """Start the guests for the arguments of `make_vec`, and initialize this object."""
        rllib_internals.mask_declared_faults()
        options, custom_spaces = split_observation_mode(options)
        driver = BlockingDriver.start(plan_groups(env, num_envs, options))
        try:
            AgentVectorEnv.__init__(self, driver)
            self._apply_arguments(env, options, custom_spaces)
        except BaseException:
            driver.close()
            raise

    def _run[T](self, method_name: str, operation: Operation[T]) -> T:
        self._split_calls.check_none_pending(method_name)
        return self._driver.run_operation(operation)

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the envs, and wait for all of them.

        A reset of all envs discards any results that `recv` has not returned.

        Args:
            seed: An integer, which gives env `i` the seed `seed + i`, or a sequence with a seed or
                None for each env. An env that has never been seeded uses the `seed` option, or
                else a random seed. `status()` reports that seed.
            options: Passed to each env's `reset`. The key `"reset_mask"` is not passed on: it is a
                bool array of shape `(num_envs,)` that selects the envs to reset.

        Returns:
            The batched observations of all envs, and the batched infos.

        Raises:
            UsageError: An argument is invalid. Or `reset_mask` excludes an env while that env needs
                a reset, or while any result is pending.
            EnvError: An env raised in its first reset, or failed to reset `max_restarts` times.
        """
        return self._run("reset", self._controller.reset(seed, options))

    def step(self, actions: Any) -> StepBatch:
        """Step all envs, and wait for all of them.

        A guest that fails is recovered transparently if possible. If it cannot be, or if env code
        raises, the episode ends with `truncated=True`, reward 0 and the cause in `infos["fault"]`.

        Args:
            actions: A batch with one action for each env, in the format of `action_space`.

        Returns:
            The batched observations, rewards, terminations, truncations and infos. With
            `copy_observations=False`, the next call overwrites the observations.

        Raises:
            UsageError: `actions` is not a batch of `num_envs` actions, a result is pending, or an
                env needs a reset. The last is also a `gymnasium.error.ResetNeeded`.
            EnvError: An env had `max_restarts` consecutive faults.
        """
        if self._split_calls.pending:  # This is `_run`, without its overhead.
            self._split_calls.check_none_pending("step")
        return self._driver.run_operation(self._controller.step(actions))

    def async_reset(
        self, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> None:
        """Start a reset without waiting for it. `recv` returns the results.

        A reset of all envs first waits for any pending results, and discards them.

        Args:
            seed: As for `reset`.
            options: As for `reset`.

        Raises:
            UsageError: An argument is invalid, or `reset_mask` selects only some envs, and one of
                them has a pending result.
        """
        self._run("async_reset", self._controller.async_reset(seed, options))

    def send(self, actions: Any, env_ids: Any = None) -> None:
        """Start a step without waiting for it. `recv` returns exactly one result for each env.

        Args:
            actions: A batch with one action for each of `env_ids`, in the same order.
            env_ids: A sequence of distinct env ids. The default is all envs.

        Raises:
            UsageError: An argument is invalid, or one of the envs has a pending result or needs a
                reset.
        """
        self._driver.check_open()
        self._split_calls.check_none_pending("send")
        self._controller.send(actions, env_ids)

    def recv(self, batch_size: int | None = None) -> StepBatch:
        """Wait for results of `send` and `async_reset`, and return them in order of completion.

        Args:
            batch_size: The number of results to return. Fewer are returned only if fewer are
                pending. The default is all pending results.

        Returns:
            The batched observations, rewards, terminations, truncations and infos.
            `infos["env_id"]` contains the env id of each row.

        Raises:
            UsageError: No result is pending, `batch_size` is invalid, or an earlier call was
                interrupted.
            EnvError: An env failed, as for `step` and `reset`. The other results remain pending.
        """
        return self._run("recv", self._controller.recv(batch_size))

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read the attribute if it is not callable.

        Args:
            name: The name of the method or attribute.
            *args: Positional arguments for the method. They are pickled.
            **kwargs: Keyword arguments for the method. They are pickled.

        Returns:
            Each env's value. An instance of a custom class becomes a `GuestObject`.

        Raises:
            UsageError: The arguments cannot be pickled, or are too large.
            EnvError: The call failed in an env, or its value cannot be returned. If the attribute
                does not exist, the error is also an `AttributeError`.
        """
        return self.call_on(None, name, *args, **kwargs)

    def call_on(self, env_ids: Any, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of the selected envs, as `call` does for all envs.

        Args:
            env_ids: An env id, a sequence of distinct env ids, or None for all envs.
            name: The name of the method or attribute.
            *args: Positional arguments for the method.
            **kwargs: Keyword arguments for the method.

        Returns:
            Each env's value, in the order of `env_ids`.

        Raises:
            UsageError: `env_ids` is invalid, or the arguments cannot be pickled or are too large.
            EnvError: As for `call`.
        """
        env_ids = arguments.select_env_ids(env_ids, self.num_envs)
        operation = operations.call_method(self._controller, env_ids, name, args, kwargs)
        return self._run("call", operation)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Read an attribute of every env. As in Gymnasium, a callable attribute is called.

        Args:
            name: The name of the attribute.

        Returns:
            Each env's value.

        Raises:
            EnvError: As for `call`.
        """
        return self.call(name)

    def set_attr(self, name: str, values: Any, env_ids: Any = None) -> None:
        """Set an attribute of the selected envs. The values are reapplied after a fault.

        Args:
            name: The name of the attribute.
            values: A list or tuple with one value for each selected env. Any other object is the
                value for all of them.
            env_ids: An env id or a sequence of distinct env ids. The default is all envs.

        Raises:
            UsageError: `env_ids` is invalid, or `values` has the wrong length or cannot be pickled.
            EnvError: Setting the attribute failed in an env.
        """
        env_ids = arguments.select_env_ids(env_ids, self.num_envs)
        self._run("set_attr", operations.set_attr(self._controller, env_ids, name, values))

    def render(self) -> tuple[Any, ...]:
        """Render every env.

        Returns:
            The result of each env's `render()`.

        Raises:
            EnvError: As for `call`.
        """
        return self.call("render")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each env's random number generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each env's random number generator."""
        return self.get_attr("np_random_seed")

    def observations(self) -> Any:
        """Return each env's latest observation, to continue after `fork`, `restore` or `load_vec`.

        Returns:
            A new batch, in the format of `observation_space`.
        """
        self._controller.check_owner_process()
        return self._controller.results.get_observations()

    def snapshot(self, env_ids: Any = None, *, include_processes: bool = True) -> Snapshot:
        """Capture the current state of the selected envs.

        Args:
            env_ids: An env id or a sequence of distinct env ids. The default is all envs. Envs that
                share a guest (`envs_per_sandbox`) must be selected together, in order.
            include_processes: If False, a shell is copied without its background processes, which
                always works. Only task envs accept that.

        Returns:
            A snapshot for `restore`. Close it to free its storage.

        Raises:
            UsageError: `env_ids` is invalid, a selected env has a pending result, or an earlier
                call was interrupted.
            EnvError: The state of a guest could not be captured.
        """
        env_ids = arguments.select_env_ids(env_ids, self.num_envs)
        return self._run(
            "snapshot", snapshots.take_snapshot(self._controller, env_ids, include_processes)
        )

    def restore(self, snapshot: Snapshot, env_ids: Any = None) -> None:
        """Restore the selected envs from a snapshot. `observations()` returns their observations.

        Args:
            snapshot: A snapshot of this env, or of an env related to it by `fork`. If it has fewer
                envs than are selected, it is repeated in the same order as in `fork`.
            env_ids: As for `snapshot`.

        Raises:
            UsageError: The snapshot is closed, belongs to an unrelated env, or does not match the
                number or the factories of the selected envs. Or as for `snapshot`.
            EnvError: The state of a guest could not be reproduced exactly.
        """
        env_ids = arguments.select_env_ids(env_ids, self.num_envs)
        self._run("restore", snapshots.restore_snapshot(self._controller, snapshot, env_ids))

    def fork(
        self, count: int, env_ids: Any = None, seed: Any = None, *, include_processes: bool = True
    ) -> AgentVectorEnv:
        """Start copies of the selected envs, in their current state.

        Args:
            count: The number of copies of each env.
            env_ids: As for `snapshot`.
            seed: Reseeds the random number generators of the copies, without a reset. An integer
                gives new env `i` the seed `seed + i`, and a sequence has a seed or None for each
                new env. A task env uses it for its next reset. By default the copies are exact.
            include_processes: As for `snapshot`.

        Returns:
            A new vector env with the selected envs repeated `count` times: `fork(2, [0, 1])` has
            copies of envs 0, 1, 0 and 1. It can outlive this env, and is closed separately.

        Raises:
            UsageError: `count` or `seed` is invalid, or as for `snapshot`.
            CapacityError: The copies do not fit in the host's memory or resource limits.
            EnvError: The state of a guest could not be reproduced exactly.
        """
        env_ids = arguments.select_env_ids(env_ids, self.num_envs)
        self._split_calls.check_none_pending("fork")
        return fork_envs(self._driver, env_ids, count, seed, include_processes)

    def save(self, path: str | os.PathLike[str], extra: Any = None) -> None:
        """Atomically write the state of all envs to a file, for `load_vec`.

        The save includes results that `recv` has not returned, and the options, including
        `env_vars`. Only its owner can read the file.

        Args:
            path: The file to create or replace. Missing parent directories are created.
            extra: Plain data and arrays to store in the same file, such as the trainer's step
                count. `load_vec` returns it as the attribute `extra`.

        Raises:
            UsageError: `extra` is not plain data or arrays, or an earlier call was interrupted.
            SaveError: The file cannot be written. Any earlier save at `path` is intact.
        """
        self._run("save", saves.write_save([self._controller], path, extra))

    def log(self, **values: Any) -> None:
        """Record trainer metrics, such as a loss, in the run directory for `agentenv report`.

        Args:
            **values: Numbers, or arrays or tensors with one element.

        Raises:
            UsageError: The env has no `run_dir`, or a value is not a number.
        """
        self._controller.log_values(values)

    def status(self) -> list[EnvStatus]:
        """Return the current status of every env. This also works after `close()`.

        Returns:
            One `EnvStatus` for each env, in order of env id.
        """
        self._driver.poll_events()
        return self._controller.get_statuses()

    def close_extras(self, **kwargs: Any) -> None:
        """Stop the guests, and wait until they have exited. Gymnasium's `close()` calls this.

        Args:
            **kwargs: `timeout` and `terminate` have no effect. A guest that does not close its
                envs in time is always killed.
        """
        self._driver.close()
        self._split_calls.discard_on_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def fork_envs(
    parent_driver: BlockingDriver,
    env_ids: Sequence[int],
    copy_count: int,
    seed: Any,
    include_processes: bool,
) -> AgentVectorEnv:
    """Return a vector env of `copy_count` copies of `env_ids`, reseeded from `seed`."""
    operation = snapshots.fork_guests(
        parent_driver.controller, env_ids, copy_count, include_processes
    )
    driver = BlockingDriver(parent_driver.engine, parent_driver.run_operation(operation))
    try:
        driver.run_operation(snapshots.reseed_envs(driver.controller, seed))
    except BaseException:
        driver.close()
        raise
    return AgentVectorEnv(driver)


def load_vec(path: str | os.PathLike[str], env: Any = None, **options: Any) -> AgentVectorEnv:
    """Resume a vector env from a file that `save` wrote.

    An env whose state cannot be restored exactly reports a fault at its first step. Loading runs
    the save's pickles inside guests and uses the save's options, so load only files that you trust.

    Args:
        path: The save file.
        env: The id, factory or list of factories that was passed to `make_vec`. The saved state is
            restored into its code. This is required if the factory is a lambda, a closure or a
            class from `__main__`, and another version of Python wrote the save.
        **options: Options of `make_vec`, such as `backend`, that override the saved ones. `config`
            and `id` are accepted only together with `env`. These cannot be overridden:
            `envs_per_sandbox`, `autoreset_mode`, `seed`, `image` and `mounts`, and for a task env
            also `env_vars`, `memory_mb`, `disk_mb`, `max_processes`, `network`,
            `allowed_domains`, `gpus` and `gpus_per_sandbox`.

    Returns:
        A vector env in the saved state. `observations()` returns the latest observations, and
        `extra` is the value that was passed to `save`.

    Raises:
        SaveError: The file is not a complete save, has a newer format, or contains bytecode that
            `env` does not replace.
        UsageError: An option cannot be overridden, or `env` does not match the save.
        AgentEnvError: The guests cannot be started, as for `make_vec`.
    """
    loaded_save = saves.load_save(path, options, env)
    driver = BlockingDriver.start(loaded_save.groups, loaded_save.saved_guests)
    envs = AgentVectorEnv(driver)
    try:
        loaded_save.restore_host_state([driver.controller])
    except BaseException:
        driver.close()
        raise
    envs.extra = loaded_save.extra
    return envs


def make_vec(env: Any, num_envs: int | None = None, **options: Any) -> AgentVectorEnv:
    """Start isolated envs, and return them as one `gymnasium.vector.VectorEnv`.

    Args:
        env: A Gymnasium id, `"module:Id"`, a factory, a list of factories, the path of a scenario
            file, the `Path` of a task directory, or `{"config_file": path}`.
        num_envs: The number of envs. The default is the scenario file's `count`, the length of the
            list of factories, or 1.
        **options: Scenario options, such as `backend`, `config` and `step_timeout`. They override
            those of a scenario file. `id` selects one environment of a file that has several;
            without it, all are started, and they must have the same spaces. As in Gymnasium,
            `observation_mode` may also be a pair of the batched and the single observation space.

    Returns:
        The vector env, once every env has been constructed. Reset it before the first step.

    Raises:
        ScenarioError: An argument or the scenario file is invalid.
        EnvError: An env's constructor failed, or the envs have different spaces.
        ImageError: An image cannot be found, fetched or built.
        BackendError: The backend cannot run on this host.
        CapacityError: The envs do not fit in the host's memory or resource limits.
    """
    envs = AgentVectorEnv.__new__(AgentVectorEnv)
    envs._start(env, num_envs, options)
    return envs
