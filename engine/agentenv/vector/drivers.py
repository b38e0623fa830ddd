"""Runs a controller's operations, either blocking or in the caller's event loop.

`BlockingDriver` polls in the caller's thread, while an `EngineThread` runs the guest manager under
trio. `AsyncDriver` serves `open_vec`, where the guest manager runs in the caller's event loop.
"""

import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from time import perf_counter
from typing import Any, Self, cast

import anyio
import anyio.lowlevel
import anyio.to_thread
from anyio.abc import TaskGroup

from agentenv.backends.channel import LAST_REPLY_TIMEOUT, wait_for_last_reply
from agentenv.errors import BackendError
from agentenv.scheduler.manager import GuestManager, GuestSet
from agentenv.scheduler.plan import EnvGroup
from agentenv.utils.callback_queue import CallbackQueue
from agentenv.utils.interrupts import atomic, run_atomically
from agentenv.utils.task_groups import open_task_group
from agentenv.vector import saves, snapshots
from agentenv.vector.controller import EnvClosedError, Operation, ResetNeededError, VectorController
from agentenv.vector.env_handle import AwaitableOperation
from agentenv.vector.launch import SavedGuests, open_guest_manager
from agentenv.vector.operations import gather
from agentenv.vector.results import StepBatch

_SPIN_TIMEOUT = 150e-6
_SPIN_BACKOFF_CALLS = 32  # After a spin times out, this many waits do not spin.
_drivers: weakref.WeakSet[BlockingDriver | AsyncDriver] = weakref.WeakSet()


def _disown_drivers() -> None:
    """Close a forked child's copies of the drivers, so that a step need not compare pids."""
    for driver in _drivers:
        driver.disown()


os.register_at_fork(after_in_child=_disown_drivers)


def _create_held_lock() -> threading.Lock:
    """Return a lock to wait on. An interrupted `Event.wait` could block the thread that sets it."""
    lock = threading.Lock()
    lock.acquire()
    return lock


class EngineThread:
    """Runs a guest manager under trio in a background thread.

    The constructor blocks until the guests have started. An env and its forks share one thread.
    """

    def __init__(self, groups: Sequence[EnvGroup], saved_guests: SavedGuests = ()) -> None:
        self._manager_future: Future[GuestManager] = Future()
        self._stop_signal = CallbackQueue()
        self._owner_pid = os.getpid()
        self.failure: BaseException | None = None
        self.active_guest_sets: set[GuestSet] = set()
        self._thread = threading.Thread(
            target=self._run, args=(groups, saved_guests), name="agentenv", daemon=True
        )
        startup_lock = _create_held_lock()
        self._manager_future.add_done_callback(lambda _: startup_lock.release())
        try:
            run_atomically(self._thread.start)
            startup_lock.acquire()
            self.manager = self._manager_future.result()
        except BaseException:
            self.stop()
            raise

    def _run(self, groups: Sequence[EnvGroup], saved_guests: SavedGuests) -> None:
        try:
            anyio.run(self._run_manager, groups, saved_guests, backend="trio")
        except BaseException as error:
            if self._manager_future.done():
                self.failure = error
            else:
                self._manager_future.set_exception(error)
        finally:
            self._stop_signal.close()

    async def _run_manager(self, groups: Sequence[EnvGroup], saved_guests: SavedGuests) -> None:
        stop_requested = anyio.Event()

        async def wait_for_stop_signal(startup_scope: anyio.CancelScope) -> None:
            await anyio.wait_readable(self._stop_signal.fd)
            stop_requested.set()
            if not self._manager_future.done():
                startup_scope.cancel()

        async with open_task_group() as task_group:
            task_group.start_soon(wait_for_stop_signal, task_group.cancel_scope)
            async with open_guest_manager(groups, saved_guests) as manager:
                self._manager_future.set_result(manager)
                await stop_requested.wait()

    def stop(self, wait: bool = True) -> None:
        run_atomically(self._stop_signal.notify)
        if wait and self._thread.ident:
            self._thread.join()

    def release_unreferenced(self, guest_set: GuestSet) -> None:
        """Release the guests of a driver that was garbage-collected, or is still open at exit.

        The collector can run in any thread, including a worker thread that the engine waits for.
        Only the main thread is certain not to be one of those, so only the main thread waits.
        """
        self.release(guest_set, wait=threading.current_thread() is threading.main_thread())

    def release(self, guest_set: GuestSet, wait: bool = True) -> None:
        """Stop the guests of `guest_set`. If it is the last active set, stop the thread too."""
        wait = wait and threading.current_thread() is not self._thread
        if os.getpid() != self._owner_pid:
            return  # The trainer forked this process, and the guests belong to the parent.
        self.active_guest_sets.discard(guest_set)
        if not self.active_guest_sets:
            self.stop(wait)
            return
        close_lock = _create_held_lock()

        async def close_guest_set() -> None:
            await self.manager.close_guest_set(guest_set)
            close_lock.release()

        run_atomically(self.manager.run_soon, close_guest_set)
        while wait and self._thread.is_alive() and not close_lock.acquire(timeout=0.1):
            pass


async def _poll_between_calls(guest_set: GuestSet) -> None:
    """Poll the multiplexer while the trainer makes no calls, so that it detects idle guests."""
    multiplexer = guest_set.multiplexer
    while not guest_set.is_closing:
        if multiplexer.lock.acquire(blocking=False):
            try:
                multiplexer.poll(0)
            finally:
                multiplexer.lock.release()
        await anyio.sleep(multiplexer.tick_seconds)


class BlockingDriver:
    """Runs operations in the caller's thread, which polls the multiplexer itself.

    The guests stop when the driver is closed or garbage-collected, or when the interpreter exits.
    """

    @atomic
    def __init__(self, engine: EngineThread, controller: VectorController) -> None:
        self.engine = engine
        self.controller = controller
        guest_set = controller.guest_set
        engine.active_guest_sets.add(guest_set)
        self._needs_background_polling = any(
            handle.connection.idle_timeout or handle.backend == "firecracker"
            for handle in guest_set.guest_handles
        )
        self._has_spare_cpu = len(guest_set.guest_handles) < engine.manager.provider.cpu_count
        self._calls_until_spin = 0
        self._finalizer = weakref.finalize(self, engine.release_unreferenced, guest_set)
        _drivers.add(self)

    @classmethod
    def start(cls, groups: Sequence[EnvGroup], saved_guests: SavedGuests = ()) -> Self:
        """Start the guests of `groups`, with one controller for all of them."""
        engine = EngineThread(groups, saved_guests)
        try:
            return cls(engine, VectorController(engine.manager, engine.manager.initial_guest_set))
        except BaseException:
            engine.stop()
            raise

    @classmethod
    def start_per_group(
        cls, groups: Sequence[EnvGroup], saved_guests: SavedGuests = ()
    ) -> tuple[Self, list[VectorController]]:
        """Start the guests of `groups`, with one controller for each group.

        The controllers share a multiplexer, so the returned driver runs the operations of all.
        """
        engine = EngineThread(groups, saved_guests)
        try:
            guest_set = engine.manager.initial_guest_set
            handles_by_group = defaultdict(list)
            for handle in guest_set.guest_handles:
                handles_by_group[id(handle.group)].append(handle)
            controllers = [
                VectorController(engine.manager, guest_set, handles_by_group[id(group)])
                for group in groups
            ]
            return cls(engine, controllers[0]), controllers
        except BaseException:
            engine.stop()
            raise

    def close(self) -> None:
        """Stop the guests, and wait until they have exited. Idempotent."""
        if self._finalizer.alive:  # It stays alive if this call is interrupted.
            self.engine.release(self.controller.guest_set)
            self._finalizer.detach()

    def disown(self) -> None:
        self.engine.active_guest_sets.clear()

    def check_open(self) -> None:
        if failure := self.engine.failure:
            raise BackendError(f"the engine has stopped: {failure!r}") from failure
        if self.controller.guest_set not in self.engine.active_guest_sets:
            self.controller.check_owner_process()
            raise EnvClosedError("the env is closed")

    def run_operation[T](self, operation: Operation[T]) -> T:
        """Run `operation` and return its result. Close it if the caller is interrupted."""
        self.check_open()
        controller = self.controller
        multiplexer = controller.multiplexer
        poll, tick_seconds = multiplexer.poll, multiplexer.tick_seconds
        with multiplexer.lock:
            try:
                while True:
                    condition = next(operation)
                    if self._has_spare_cpu:
                        self._spin_until(condition)
                    while not condition():
                        if controller.awaited_connections and (
                            last_fd := multiplexer.get_last_reply_fd(controller.awaited_connections)
                        ):
                            wait_for_last_reply(last_fd)
                        if not poll(tick_seconds):
                            self.check_open()
                            if multiplexer.is_idle() and not (
                                controller.pending_future_count or condition()
                            ):
                                # No pending request or future can make the condition true.
                                controller.states.mark_interrupted()
                                raise ResetNeededError(
                                    "an earlier call was interrupted, so call reset()"
                                )
            except StopIteration as stop:
                result: T = stop.value
                return result
            finally:
                operation.close()
                if self._needs_background_polling:
                    self._start_background_polling()

    def _spin_until(self, condition: Callable[[], bool]) -> None:
        """Busy-poll briefly, because a sleep and wakeup take longer than a fast env's step."""
        if self._calls_until_spin:
            self._calls_until_spin -= 1
            return
        poll, deadline = self.controller.multiplexer.poll, perf_counter() + _SPIN_TIMEOUT
        while not condition():
            if not poll(0) and perf_counter() > deadline:
                self._calls_until_spin = _SPIN_BACKOFF_CALLS
                return

    @atomic
    def _start_background_polling(self) -> None:
        """Start `_poll_between_calls` once, if any guest may be paused when it is idle.

        The constructor cannot do this, because a load must restore the host's state before the
        multiplexer is first polled.
        """
        self._needs_background_polling = False
        self.engine.manager.run_soon(partial(_poll_between_calls, self.controller.guest_set))

    def poll_events(self) -> None:
        """Process the replies and faults that arrived since the last call, without blocking."""
        if self.controller.guest_set in self.engine.active_guest_sets and not self.engine.failure:
            with self.controller.multiplexer.lock:
                self.controller.multiplexer.poll(0)
            if self._needs_background_polling:
                self._start_background_polling()

    # For callers outside this package. Each `controller` is one that `start_per_group` returned.

    def reset(self, controller: VectorController) -> None:
        """Reset all envs of `controller`, and discard the observations."""
        self.run_operation(controller.reset(None, None))

    def async_reset(self, controller: VectorController) -> None:
        self.run_operation(controller.async_reset(None, None))

    def recv(self, controller: VectorController) -> StepBatch:
        """Wait for all pending results of `controller`."""
        return self.run_operation(controller.recv(None))

    def save(
        self, controllers: Sequence[VectorController], path: str | os.PathLike[str], extra: Any
    ) -> None:
        self.run_operation(saves.write_save(controllers, path, extra))

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Poll until `condition` is true. A pending reply must be able to make it true."""

        def wait() -> Operation[None]:
            yield condition

        self.run_operation(wait())

    def measure_guest_memory(self) -> int:
        """Return the private memory of the first guest in bytes, or 0 if it is not running."""
        manager = self.controller.manager
        guest = self.controller.guest_handles[0].supervisor.guest
        byte_counts: Future[list[int]] = Future()

        async def measure_memory() -> None:
            guests = [guest] if guest else []
            byte_counts.set_result(await manager.provider.get_private_bytes(guests))

        manager.run_soon(measure_memory)
        return sum(self.run_operation(self.controller.wait_for_future(byte_counts)))

    def run_concurrently[Key, T](
        self, coroutines: Mapping[Key, Coroutine[Any, Any, T]]
    ) -> dict[Key, T]:
        """Run `coroutines` in this thread, and return their results. If one raises, close all.

        There is no event loop: they may await only `EnvHandle`'s methods and `wait_for_future`.
        """
        operations = {key: coroutine.__await__() for key, coroutine in coroutines.items()}
        try:
            return self.run_operation(gather(cast("dict[Key, Operation[T]]", operations)))
        finally:
            # If the driver is closed, `gather` never starts, and cannot close them.
            for coroutine in coroutines.values():
                coroutine.close()

    def wait_for_future[T](self, future: Future[T]) -> Awaitable[T]:
        """Suspend a coroutine of `run_concurrently` until `future` is done. The others continue."""
        return AwaitableOperation(self.controller.wait_for_future(future))


class AsyncDriver:
    """Runs operations in the caller's event loop.

    One task polls the multiplexer, and wakes a waiting task only when its condition is true.
    """

    def __init__(self, controller: VectorController, task_group: TaskGroup) -> None:
        self.controller = controller
        self.is_open = True
        self._task_group = task_group
        self._polling_scope = anyio.CancelScope()
        self._polling_stopped = anyio.Event()
        self._condition_waiters: dict[anyio.Event, Callable[[], bool]] = {}
        self._env_waiters: dict[int, anyio.Event] = {}
        _drivers.add(self)
        self.poll_events()
        task_group.start_soon(self._run_polling_loop)

    def disown(self) -> None:
        self.is_open = False

    async def _run_polling_loop(self) -> None:
        multiplexer = self.controller.multiplexer
        try:
            with self._polling_scope:
                while True:
                    with anyio.move_on_after(multiplexer.tick_seconds):
                        await anyio.wait_readable(multiplexer.fileno())
                    if fd := multiplexer.get_last_reply_fd(self.controller.awaited_connections):
                        with anyio.move_on_after(LAST_REPLY_TIMEOUT):
                            await anyio.wait_readable(fd)
                    self.poll_events()
        finally:
            self.close()
            self._polling_stopped.set()

    async def fork(
        self, env_ids: Sequence[int], copy_count: int, seed: Any, include_processes: bool
    ) -> AsyncDriver:
        """Return a new driver for `copy_count` copies of `env_ids`, reseeded from `seed`."""
        operation = snapshots.fork_guests(self.controller, env_ids, copy_count, include_processes)
        driver = AsyncDriver(await self.run_operation(operation), self._task_group)
        try:
            await driver.run_operation(snapshots.reseed_envs(driver.controller, seed))
        except BaseException:
            await driver.stop_guests()
            raise
        return driver

    async def stop_guests(self) -> None:
        """Close the driver and stop its guests, even if the caller is cancelled. Idempotent."""
        if self.is_open:
            self.close()
            self._polling_scope.cancel()
            with anyio.CancelScope(shield=True):
                await self._polling_stopped.wait()
                await self.controller.manager.close_guest_set(self.controller.guest_set)

    def poll_events(self) -> None:
        """Process the replies and faults that have arrived, and wake the tasks that can proceed."""
        self.controller.multiplexer.poll(0)
        if self._env_waiters:
            for env_id in self.controller.states.claim_all_answers():
                if env_id in self._env_waiters:
                    self._env_waiters[env_id].set()
        for event, condition in self._condition_waiters.items():
            if condition():
                event.set()

    def close(self) -> None:
        """Reject further operations, and wake the waiting tasks so that they raise."""
        self.is_open = False
        for event in (*self._condition_waiters, *self._env_waiters.values()):
            event.set()

    def check_open(self) -> None:
        if not self.is_open:
            self.controller.check_owner_process()
            raise EnvClosedError("the env is closed")

    async def run_operation[T](self, operation: Operation[T], env_id: int | None = None) -> T:
        """Run `operation` and return its result. Close it if the caller is cancelled.

        Pass `env_id` if the operation waits only for that env's result. Its condition is then not
        evaluated after every poll.
        """
        self.check_open()
        await anyio.lowlevel.checkpoint_if_cancelled()
        try:
            while True:
                condition = next(operation)
                if condition():
                    await anyio.lowlevel.cancel_shielded_checkpoint()
                while not condition():
                    await self._wait(condition, env_id)
                    self.check_open()
        except StopIteration as stop:
            result: T = stop.value
            return result
        finally:
            operation.close()

    async def _wait(self, condition: Callable[[], bool], env_id: int | None) -> None:
        event = anyio.Event()
        if env_id is None:
            self._condition_waiters[event] = condition
        else:
            self._env_waiters[env_id] = event
        try:
            await event.wait()
        finally:
            self._condition_waiters.pop(event, None)
            if env_id is not None:
                del self._env_waiters[env_id]
