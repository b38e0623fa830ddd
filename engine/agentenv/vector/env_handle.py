"""Awaitable calls on one env, for coroutines that `BlockingDriver.run_concurrently` runs."""

from collections.abc import Awaitable
from typing import Any

from agentenv.vector import operations, snapshots
from agentenv.vector.controller import Operation, VectorController
from agentenv.vector.snapshots import Snapshot


class AwaitableOperation[T]:
    """Passes the conditions that an operation yields through `await` to the driver."""

    def __init__(self, operation: Operation[T]) -> None:
        self._operation = operation

    def __await__(self) -> Operation[T]:
        return self._operation


class EnvHandle:
    """Steps one env independently of the others, with no autoreset."""

    def __init__(self, controller: VectorController, env_id: int) -> None:
        self._controller = controller
        self._env_id = env_id

    def reset(self, seed: int | None, options: Any = None) -> Awaitable[tuple[Any, dict[str, Any]]]:
        operation = operations.reset_env(self._controller, self._env_id, seed, options)
        return AwaitableOperation(operation)

    def step(self, action: Any) -> Awaitable[operations.StepResult]:
        return AwaitableOperation(operations.step_env(self._controller, self._env_id, action))

    async def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        operation = operations.call_method(self._controller, [self._env_id], name, args, kwargs)
        return (await AwaitableOperation(operation))[0]

    def snapshot(self) -> Awaitable[Snapshot]:
        return AwaitableOperation(
            snapshots.take_snapshot(self._controller, [self._env_id], include_processes=True)
        )

    def restore(self, snapshot: Snapshot) -> Awaitable[None]:
        operation = snapshots.restore_snapshot(self._controller, snapshot, [self._env_id])
        return AwaitableOperation(operation)
