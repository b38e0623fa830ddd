"""Splits an operation into Gymnasium's `*_async` and `*_wait` calls.

The first call runs the operation until it would wait, by when it has sent its requests. The second
resumes it. The results are therefore those of the unsplit call.
"""

import multiprocessing
import numbers
import threading
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple, cast

import gymnasium
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError

from agentenv.errors import AgentEnvError, UsageError
from agentenv.vector.controller import Operation, VectorController


class CallPendingError(AlreadyPendingCallError, UsageError):
    """A method was called between an `*_async` call and its `*_wait` call."""


class NoPendingCallError(NoAsyncCallError, UsageError):
    """A `*_wait` call has no matching `*_async` call."""


class WaitTimeoutError(AgentEnvError, multiprocessing.TimeoutError):
    """The `timeout` of a `*_wait` call expired."""


class _PendingCall(NamedTuple):
    name: str  # "reset", "step" or "call".
    operation: Operation[Any]
    condition: Callable[[], bool]


def run_until_set[T](
    operation: Operation[T], condition: Callable[[], bool], event: threading.Event, error: Exception
) -> Operation[T]:
    """Resume `operation` after `condition`. Once `event` is set, close it and raise `error`."""
    try:
        while True:
            yield lambda: condition() or event.is_set()  # noqa: B023
            if not condition():
                raise error
            condition = next(operation)
    except StopIteration as stop:
        result: T = stop.value
        return result
    finally:
        operation.close()


class SplitCalls:
    """Holds a vector env's suspended operation. Its messages are those of `AsyncVectorEnv`."""

    def __init__(self, controller: VectorController) -> None:
        self._callback_queue = controller.multiplexer.callback_queue
        self.pending: _PendingCall | None = None

    def check_none_pending(self, method_name: str) -> None:
        if self.pending:
            raise CallPendingError(_describe_overlap(method_name, self.pending), self.pending.name)

    def start_call(self, name: str, operation: Operation[Any]) -> Operation[None]:
        self.check_none_pending(f"{name}_async")
        self.pending = _PendingCall(name, operation, next(operation))
        yield from ()

    def finish_call[T](self, name: str, timeout: float | None) -> Operation[T]:
        """Resume the pending operation. A timeout closes it, as a cancellation does."""
        if not (timeout is None or isinstance(timeout, numbers.Real)):
            raise UsageError(f"timeout must be a number of seconds or None, got {timeout!r:.80}")
        if self.pending is None or self.pending.name != name:
            message = f"Calling `{name}_wait` without any prior call to `{name}_async`."
            raise NoPendingCallError(message, name)
        (_, operation, condition), self.pending = self.pending, None
        if timeout is None:
            with closing(operation):
                yield condition
                return cast(T, (yield from operation))

        expired = threading.Event()
        # The callback runs at the end of a poll, so replies that have already arrived are in time.
        timer = threading.Timer(
            min(timeout, threading.TIMEOUT_MAX), self._callback_queue.post, [expired.set]
        )
        timer.daemon = True
        try:
            timer.start()
            message = f"The call to `{name}_wait` has timed out after {timeout} second(s)."
            resumed = run_until_set(operation, condition, expired, WaitTimeoutError(message))
            return cast(T, (yield from resumed))
        finally:
            timer.cancel()
            operation.close()

    def discard_on_close(self) -> None:
        pending, self.pending = self.pending, None
        if pending:
            gymnasium.logger.warn(_describe_overlap("close", pending))


def _describe_overlap(method_name: str, pending: _PendingCall) -> str:
    return (
        f"Calling `{method_name}` while waiting for a pending call to `{pending.name}` to complete."
    )
