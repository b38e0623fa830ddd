"""The `*_async` and `*_wait` methods of Gymnasium's `AsyncVectorEnv`, for the blocking env."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import Any

from agentenv.vector import operations
from agentenv.vector.attributes import VectorAttributes
from agentenv.vector.drivers import BlockingDriver
from agentenv.vector.results import StepBatch
from agentenv.vector.split_calls import SplitCalls, run_until_set


class SplitMethods(VectorAttributes):
    """Starts a reset, step or call with one method, and waits for its result with another.

    An `*_async` method has the arguments of the unsplit method, and a `*_wait` method its result.
    Either may raise its errors. A `*_wait` method also raises:

    - a `UsageError` that is Gymnasium's `NoAsyncCallError`, if no such call is pending;
    - an `AgentEnvError` that is a `multiprocessing.TimeoutError`, after `timeout` seconds. The
      result is then discarded, and a reset must follow a reset or step that timed out. A task env
      stops that reset or step.
    """

    _driver: BlockingDriver
    _split_calls: SplitCalls

    def reset_async(
        self, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> None:
        """Start a `reset`, whose result `reset_wait` returns."""
        operation = self._controller.reset(seed, options)
        self._driver.run_operation(self._split_calls.start_call("reset", operation))

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Wait up to `timeout` seconds for the result of `reset_async`."""
        return self._driver.run_operation(self._split_calls.finish_call("reset", timeout))

    def step_async(self, actions: Any) -> None:
        """Start a `step`, whose result `step_wait` returns."""
        operation = self._controller.step(actions)
        self._driver.run_operation(self._split_calls.start_call("step", operation))

    def step_wait(self, timeout: float | None = None) -> StepBatch:
        """Wait up to `timeout` seconds for the result of `step_async`."""
        return self._driver.run_operation(self._split_calls.finish_call("step", timeout))

    def _step_unless_cancelled(self, actions: Any, cancellation: threading.Event) -> StepBatch:
        """Like `step`. Another thread can set `cancellation`, which raises `CancelledError`."""
        operation = self._controller.step(actions)
        return self._driver.run_operation(
            run_until_set(operation, lambda: True, cancellation, CancelledError())
        )

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start a `call`, whose result `call_wait` returns."""
        operation = operations.call_method(
            self._controller, self._controller.all_env_ids, name, args, kwargs
        )
        self._driver.run_operation(self._split_calls.start_call("call", operation))

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Wait up to `timeout` seconds for the result of `call_async`."""
        return self._driver.run_operation(self._split_calls.finish_call("call", timeout))
