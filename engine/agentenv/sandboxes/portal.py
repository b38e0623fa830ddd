"""Runs an async pool in a background thread, for callers that block."""

import contextlib
import os
import threading
import weakref
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from agentenv.errors import SandboxClosedError, UsageError
from agentenv.sandboxes.pool import AsyncSandboxPool, open_sandbox_pool
from agentenv.utils.callback_queue import CallbackQueue
from agentenv.utils.interrupts import run_atomically
from agentenv.utils.task_groups import open_task_group

_CANCELLATION_TIMEOUT = 5.0  # The interrupt may have come before the call was posted.


class _Call:
    """One call's outcome. The caller waits on a bare lock, which an interrupt cannot corrupt."""

    def __init__(self) -> None:
        self.completion = threading.Lock()
        self.completion.acquire()
        self.cancel_scope: anyio.CancelScope | None = None
        self.is_cancelled = False
        self.result: Any = None
        self.error: BaseException | None = SandboxClosedError("the pool is closed")

    def cancel(self) -> None:
        self.is_cancelled = True
        if self.cancel_scope:
            self.cancel_scope.cancel()

    def get_result(self) -> Any:
        error, self.error = self.error, None
        if error:
            try:
                raise error
            finally:
                del error  # The traceback's frames would otherwise keep the sandbox alive.
        return self.result


class _PoolThread:
    """The thread and its event loop. The finalizer of the `Portal` stops it."""

    _task_group: TaskGroup

    def __init__(self, options: dict[str, Any]) -> None:
        self._callback_queue = CallbackQueue()
        self._owner_pid = os.getpid()
        self._pending_calls: set[_Call] = set()
        self._is_open = True
        self._startup = _Call()
        self._thread = threading.Thread(
            target=self._run, args=(options,), name="agentenv-sandboxes", daemon=True
        )

    def start(self) -> AsyncSandboxPool:
        self._pending_calls.add(self._startup)
        run_atomically(self._thread.start)
        self._startup.completion.acquire()
        pool: AsyncSandboxPool = self._startup.get_result()
        return pool

    def _run(self, options: dict[str, Any]) -> None:
        try:
            anyio.run(self._serve, options, backend="trio")
        except BaseException as error:
            if self._startup not in self._pending_calls:
                raise
            self._startup.error = error
        finally:
            self._is_open = False
            self._callback_queue.close()
            for call in list(self._pending_calls):
                self._complete(call)

    async def _serve(self, options: dict[str, Any]) -> None:
        self._stop_requested = anyio.Event()
        async with open_task_group() as self._task_group:
            self._task_group.start_soon(self._callback_queue.run_forever)
            async with open_sandbox_pool(**options) as pool:
                self._startup.result, self._startup.error = pool, None
                self._complete(self._startup)
                await self._stop_requested.wait()

    def _complete(self, call: _Call) -> None:
        with contextlib.suppress(KeyError):
            self._pending_calls.remove(call)
            call.completion.release()

    async def _run_call(self, call: _Call, function: Callable[[], Awaitable[Any]]) -> None:
        try:
            with anyio.CancelScope() as call.cancel_scope:
                if not call.is_cancelled:
                    call.result, call.error = await function(), None
        except Exception as error:
            call.error = error
        finally:
            self._complete(call)

    def call(self, function: Callable[[], Awaitable[Any]]) -> Any:
        if os.getpid() != self._owner_pid:
            raise UsageError("a SandboxPool cannot be used in a forked process: create one there")
        call = _Call()
        try:
            self._pending_calls.add(call)
            self._callback_queue.post(
                partial(self._task_group.start_soon, self._run_call, call, function)
            )
            if threading.current_thread() is self._thread:
                return None  # A `__del__` method is closing something, and cannot wait here.
            if self._is_open:
                call.completion.acquire()
        except BaseException:
            self._cancel_and_wait(call)
            raise
        return call.get_result()

    def _cancel_and_wait(self, call: _Call) -> None:
        """Wait until an interrupted call has ended, so that the next call cannot overtake it."""
        self._callback_queue.post(call.cancel)
        if self._is_open and call in self._pending_calls:
            call.completion.acquire(timeout=_CANCELLATION_TIMEOUT)

    def _request_stop(self) -> None:
        self._stop_requested.set()
        if self._startup in self._pending_calls:
            self._task_group.cancel_scope.cancel()

    def stop(self) -> None:
        if os.getpid() == self._owner_pid:
            self._callback_queue.post(self._request_stop)
            if self._thread.is_alive() and threading.current_thread() is not self._thread:
                self._thread.join()


class Portal:
    """Closes its pool when it is closed or dropped, or when the interpreter exits."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._thread = _PoolThread(options)
        weakref.finalize(self, self._thread.stop)
        try:
            self.pool = self._thread.start()
        except BaseException:
            self.close()
            raise

    def call[T](self, function: Callable[[], Awaitable[T]]) -> T:
        """Run `function` in the pool's thread. An interrupt, such as Ctrl-C, cancels it."""
        result: T = self._thread.call(function)
        return result

    def close(self) -> None:
        self._thread.stop()
