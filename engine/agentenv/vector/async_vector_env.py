"""The vector env for trio and asyncio, and `open_vec`, which creates it.

The guest manager runs in the caller's event loop.
"""

import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, Self

import anyio
import anyio.lowlevel
import anyio.to_thread
import numpy as np
from gymnasium.spaces import Space

from agentenv.errors import ScenarioError, UsageError
from agentenv.scheduler.plan import plan_groups
from agentenv.utils.task_groups import open_task_group
from agentenv.vector import arguments, operations, saves, snapshots
from agentenv.vector.attributes import VectorAttributes, split_observation_mode
from agentenv.vector.controller import Operation, VectorController
from agentenv.vector.drivers import AsyncDriver
from agentenv.vector.env_state import EnvStatus
from agentenv.vector.launch import open_guest_manager
from agentenv.vector.results import StepBatch
from agentenv.vector.snapshots import Snapshot
from agentenv.vector.split_calls import SplitCalls

_CONCURRENT_CALL_MESSAGE = "another task is in reset(), step() or recv() of this vector env"


class AcquiredEnv:
    """One env of an async vector env, which steps independently and has no autoreset.

    `AsyncAgentVectorEnv.acquire` creates instances. Each method has the same arguments, result and
    errors as the method of `AgentENV` with the same name. A coroutine also raises `UsageError` if
    another task is in a call on this object, or if the `acquire` block has exited.

    Attributes:
        env_id: The env's id in the vector env.
        observation_space: The env's observation space.
        action_space: The env's action space.
        metadata: The metadata of the vector env's first env.
        render_mode: The render mode of the vector env's first env.
    """

    def __init__(self, driver: AsyncDriver, env_id: int, observation_space: Space[Any]) -> None:
        self.env_id = env_id
        env_metadata = driver.controller.env_metadata
        self.observation_space, self.action_space = observation_space, env_metadata.action_space
        self.metadata, self.render_mode = env_metadata.metadata, env_metadata.render_mode
        self._driver = driver
        self._controller = driver.controller
        self._is_in_use = self._is_released = False

    async def _run[T](self, operation: Operation[T], awaits_result: bool = False) -> T:
        with self._use_exclusively():
            awaited_env_id = self.env_id if awaits_result else None
            return await self._driver.run_operation(operation, awaited_env_id)

    @contextmanager
    def _use_exclusively(self) -> Iterator[None]:
        if self._is_released:
            raise UsageError(f"env {self.env_id} has been released")
        if self._is_in_use:
            raise UsageError(f"env {self.env_id} is in use by another task")
        self._is_in_use = True
        try:
            yield
        finally:
            self._is_in_use = False

    async def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start a new episode, and return the observation and the info. See `AgentENV.reset`."""
        operation = operations.reset_env(self._controller, self.env_id, seed, options)
        return await self._run(operation, awaits_result=True)

    async def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Step the env. If this is cancelled, the env needs a reset. See `AgentENV.step`."""
        operation = operations.step_env(self._controller, self.env_id, action)
        return await self._run(operation, awaits_result=True)

    async def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the env, or read an attribute. See `AgentENV.call`."""
        operation = operations.call_method(self._controller, [self.env_id], name, args, kwargs)
        return (await self._run(operation))[0]

    async def get_attr(self, name: str) -> Any:
        """Read an attribute of the env. See `AgentENV.get_attr`."""
        return await self.call(name)

    async def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute of the env. See `AgentENV.set_attr`."""
        await self._run(operations.set_attr(self._controller, [self.env_id], name, [value]))

    async def render(self) -> Any:
        """Return the result of the env's `render()`. See `AgentENV.render`."""
        return await self.call("render")

    async def snapshot(self, *, include_processes: bool = True) -> Snapshot:
        """Capture the env's current state. See `AgentENV.snapshot`.

        Raises:
            UsageError: The env shares its guest with other envs (`envs_per_sandbox`). This also
                applies to `restore` and `fork`.
        """
        return await self._run(
            snapshots.take_snapshot(self._controller, [self.env_id], include_processes)
        )

    async def restore(self, snapshot: Snapshot) -> Any:
        """Restore the env from a snapshot, and return its observation. See `AgentENV.restore`."""
        discard = operations.discard_cancelled_result(self._controller, self.env_id)
        await self._run(discard, awaits_result=True)
        await self._run(snapshots.restore_snapshot(self._controller, snapshot, [self.env_id]))
        return self._controller.results.get_observation(self.env_id)

    async def fork(
        self, count: int, seed: Any = None, *, include_processes: bool = True
    ) -> AsyncAgentVectorEnv:
        """Start copies of the env, in its current state. See `AgentENV.fork`.

        Returns:
            An async vector env of the copies. It runs until its `aclose()`, or until `open_vec`
            exits.
        """
        with self._use_exclusively():
            return AsyncAgentVectorEnv(
                await self._driver.fork([self.env_id], count, seed, include_processes)
            )

    def log(self, **values: Any) -> None:
        """Record trainer metrics in the run directory. See `AgentENV.log`."""
        self._controller.log_values(values)

    def status(self) -> EnvStatus:
        """Return the env's current status. See `AgentENV.status`."""
        return self._controller.get_status(self.env_id)


class AsyncAgentVectorEnv(VectorAttributes):
    """A vector env whose blocking methods are coroutines, for trio and asyncio.

    `open_vec` and `fork` create instances. Each method has the same arguments, result and errors as
    the method of `AgentVectorEnv` with the same name. It is an async context manager that calls
    `aclose()` on exit.

    Use the envs either as a batch, or individually through `acquire`. `reset`, `step`,
    `async_reset`, `recv`, `snapshot`, `restore`, `fork`, `save` and the `*_async` and `*_wait`
    methods raise `UsageError` while an env is acquired, or while another task is in one of them.
    `send` raises it while an env is acquired.

    It has the attributes of `AgentVectorEnv`. `np_random` and `np_random_seed` must be awaited.
    """

    def __init__(self, driver: AsyncDriver) -> None:
        self._driver = driver
        super().__init__(driver.controller)
        self._split_calls = SplitCalls(driver.controller)
        self._free_env_ids = deque(self._controller.all_env_ids)
        self._free_env_semaphore = anyio.Semaphore(self.num_envs)
        self._is_in_batch_call = False

    def _check_none_acquired(self) -> None:
        if len(self._free_env_ids) < self.num_envs:
            env_id = min(set(self._controller.all_env_ids).difference(self._free_env_ids))
            raise UsageError(f"env {env_id} is acquired, so the envs cannot be used as a batch")

    async def _run[T](self, method_name: str, operation: Operation[T]) -> T:
        self._split_calls.check_none_pending(method_name)
        return await self._run_batch_call(operation)

    async def _run_batch_call[T](self, operation: Operation[T]) -> T:
        with self._use_exclusively():
            return await self._driver.run_operation(operation)

    @contextmanager
    def _use_exclusively(self) -> Iterator[None]:
        self._check_none_acquired()
        if self._is_in_batch_call:
            raise UsageError(_CONCURRENT_CALL_MESSAGE)
        self._is_in_batch_call = True
        try:
            yield
        finally:
            self._is_in_batch_call = False

    async def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the envs, and return the observations and infos. See `AgentVectorEnv.reset`."""
        return await self._run("reset", self._controller.reset(seed, options))

    async def step(self, actions: Any) -> StepBatch:
        """Step all envs. If this is cancelled, they need a reset. See `AgentVectorEnv.step`."""
        return await self._run("step", self._controller.step(actions))

    async def reset_async(
        self, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> None:
        """Start a `reset`, whose result `reset_wait` returns. See `AgentVectorEnv.reset_async`."""
        await self._start_call("reset", self._controller.reset(seed, options))

    async def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Wait for the result of `reset_async`. See `AgentVectorEnv.reset_wait`."""
        return await self._run_batch_call(self._split_calls.finish_call("reset", timeout))

    async def step_async(self, actions: Any) -> None:
        """Start a `step`, whose result `step_wait` returns. See `AgentVectorEnv.step_async`."""
        await self._start_call("step", self._controller.step(actions))

    async def step_wait(self, timeout: float | None = None) -> StepBatch:
        """Wait for the result of `step_async`. See `AgentVectorEnv.step_wait`."""
        return await self._run_batch_call(self._split_calls.finish_call("step", timeout))

    async def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start a `call`, whose result `call_wait` returns. See `AgentVectorEnv.call_async`."""
        env_ids = self._controller.all_env_ids
        await self._start_call(
            "call", operations.call_method(self._controller, env_ids, name, args, kwargs)
        )

    async def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Wait for the result of `call_async`. See `AgentVectorEnv.call_wait`."""
        return await self._run_batch_call(self._split_calls.finish_call("call", timeout))

    async def _start_call(self, name: str, operation: Operation[Any]) -> None:
        await self._run_batch_call(self._split_calls.start_call(name, operation))

    async def async_reset(
        self, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> None:
        """Start a reset whose results `recv` returns. See `AgentVectorEnv.async_reset`."""
        await self._run("async_reset", self._controller.async_reset(seed, options))

    async def send(self, actions: Any, env_ids: Any = None) -> None:
        """Start a step whose results `recv` returns. See `AgentVectorEnv.send`.

        It can be called while another task waits in `recv`.
        """
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._driver.check_open()
        self._check_none_acquired()
        self._split_calls.check_none_pending("send")
        self._controller.send(actions, env_ids)
        # A declared fault is ready without any I/O, so a task in `recv` must be woken here.
        self._driver.poll_events()

    async def recv(self, batch_size: int | None = None) -> StepBatch:
        """Wait for pending results. Cancellation loses none of them. See `AgentVectorEnv.recv`."""
        return await self._run("recv", self._controller.recv(batch_size))

    async def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute. See `AgentVectorEnv.call`."""
        return await self.call_on(None, name, *args, **kwargs)

    async def call_on(
        self, env_ids: Any, name: str, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Call a method of the selected envs. See `AgentVectorEnv.call_on`."""
        env_ids = arguments.select_env_ids(env_ids, self.num_envs)
        operation = operations.call_method(self._controller, env_ids, name, args, kwargs)
        self._split_calls.check_none_pending("call")
        return await self._driver.run_operation(operation)

    async def get_attr(self, name: str) -> tuple[Any, ...]:
        """Read an attribute of every env. See `AgentVectorEnv.get_attr`."""
        return await self.call(name)

    async def set_attr(self, name: str, values: Any, env_ids: Any = None) -> None:
        """Set an attribute of the selected envs. See `AgentVectorEnv.set_attr`.

        If this is cancelled after the request was sent, the values are still applied.
        """
        env_ids = arguments.select_env_ids(env_ids, self.num_envs)
        operation = operations.set_attr(self._controller, env_ids, name, values)
        self._split_calls.check_none_pending("set_attr")
        await self._driver.run_operation(operation)

    async def render(self) -> tuple[Any, ...]:
        """Return the result of each env's `render()`. See `AgentVectorEnv.render`."""
        return await self.call("render")

    @property
    def np_random(self) -> Awaitable[tuple[np.random.Generator, ...]]:
        """A copy of each env's random number generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> Awaitable[tuple[int, ...]]:
        """The seed of each env's random number generator."""
        return self.get_attr("np_random_seed")

    @property
    def unwrapped(self) -> Self:
        """This vector env."""
        return self

    @property
    def closed(self) -> bool:
        """Whether the env has been closed, or its `open_vec` block has exited."""
        return not self._driver.is_open

    def observations(self) -> Any:
        """Return each env's latest observation. See `AgentVectorEnv.observations`."""
        self._controller.check_owner_process()
        return self._controller.results.get_observations()

    async def snapshot(self, env_ids: Any = None, *, include_processes: bool = True) -> Snapshot:
        """Capture the current state of the selected envs. See `AgentVectorEnv.snapshot`."""
        env_ids = arguments.select_env_ids(env_ids, self.num_envs)
        return await self._run(
            "snapshot", snapshots.take_snapshot(self._controller, env_ids, include_processes)
        )

    async def restore(self, snapshot: Snapshot, env_ids: Any = None) -> None:
        """Restore the selected envs from a snapshot. See `AgentVectorEnv.restore`.

        If this is cancelled, each guest that was already sent the request is still restored.
        """
        env_ids = arguments.select_env_ids(env_ids, self.num_envs)
        await self._run("restore", snapshots.restore_snapshot(self._controller, snapshot, env_ids))

    async def fork(
        self, count: int, env_ids: Any = None, seed: Any = None, *, include_processes: bool = True
    ) -> AsyncAgentVectorEnv:
        """Start copies of the selected envs, in their current state. See `AgentVectorEnv.fork`.

        If this is cancelled, the copies are stopped.

        Returns:
            An async vector env of the copies. It runs until its `aclose()`, or until `open_vec`
            exits.
        """
        self._split_calls.check_none_pending("fork")
        with self._use_exclusively():
            env_ids = arguments.select_env_ids(env_ids, self.num_envs)
            return AsyncAgentVectorEnv(
                await self._driver.fork(env_ids, count, seed, include_processes)
            )

    async def save(self, path: str | os.PathLike[str], extra: Any = None) -> None:
        """Write the state of all envs to a file, for `load_vec`. See `AgentVectorEnv.save`.

        If this is cancelled, no file is written.
        """
        await self._run("save", saves.write_save([self._controller], path, extra))

    async def aclose(self) -> None:
        """Stop the guests, and wait until they have exited, even if cancelled. Idempotent."""
        await self._driver.stop_guests()
        self._split_calls.discard_on_close()

    async def close(self, **kwargs: Any) -> None:
        """Call `aclose`. See `AgentVectorEnv.close_extras` for the keywords."""
        await self.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def log(self, **values: Any) -> None:
        """Record trainer metrics in the run directory. See `AgentVectorEnv.log`."""
        self._controller.log_values(values)

    def status(self) -> list[EnvStatus]:
        """Return the current status of every env. See `AgentVectorEnv.status`."""
        return self._controller.get_statuses()

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[AcquiredEnv]:
        """Wait for a free env, and reserve it for the duration of an `async with` block.

        Yields:
            The env, in the state in which its previous user left it. Reset it before stepping.

        Raises:
            UsageError: Another task is in a batch call, a batch call was interrupted, or a result
                is pending for `recv`.
        """
        async with self._free_env_semaphore:
            if self._is_in_batch_call:
                raise UsageError(_CONCURRENT_CALL_MESSAGE)
            self._split_calls.check_none_pending("acquire")
            operations.check_can_step_independently(self._controller)
            env_id = self._free_env_ids.popleft()
            env = AcquiredEnv(self._driver, env_id, self._env_observation_spaces[env_id])
            try:
                yield env
            finally:
                env._is_released = True
                self._free_env_ids.append(env.env_id)


@asynccontextmanager
async def open_vec(
    env: Any = None,
    num_envs: int | None = None,
    *,
    load: str | os.PathLike[str] | None = None,
    **options: Any,
) -> AsyncIterator[AsyncAgentVectorEnv]:
    """Start isolated envs in a trio or asyncio program: `async with open_vec(...) as envs`.

    When the block exits, all guests are stopped, including those of forks.

    Args:
        env: As for `make_vec`, or with `load` as for `load_vec`.
        num_envs: As for `make_vec`. It cannot be combined with `load`.
        load: A file that `save` wrote, to resume from as `load_vec` does.
        **options: As for `make_vec`, or with `load` as for `load_vec`.

    Yields:
        The vector env, once every env has been constructed.

    Raises:
        AgentEnvError: The envs cannot be started, as for `make_vec` and `load_vec`.
    """
    options, custom_spaces = split_observation_mode(options)
    run_in_thread = partial(anyio.to_thread.run_sync, abandon_on_cancel=True)
    if load is None:
        groups = await run_in_thread(plan_groups, env, num_envs, options)
        loaded_save, saved_guests = None, []
    elif num_envs is None:
        loaded_save = await run_in_thread(saves.load_save, load, options, env)
        groups, saved_guests = loaded_save.groups, loaded_save.saved_guests
    else:
        raise ScenarioError(f"num_envs is part of a save, so omit it with `load`, got {num_envs!r}")
    async with open_guest_manager(groups, saved_guests) as manager, open_task_group() as task_group:
        controller = VectorController(manager, manager.initial_guest_set)
        if loaded_save:
            loaded_save.restore_host_state([controller])
        envs = AsyncAgentVectorEnv(AsyncDriver(controller, task_group))
        envs.extra = loaded_save.extra if loaded_save else None
        envs._apply_arguments(env, options, custom_spaces)
        yield envs
