"""Operations on individual envs: independent resets and steps, and remote calls.

An independent reset or step involves one env, and has no autoreset. `gather` runs several
operations concurrently in one thread. `agentenv.vector.controller` defines what an operation is.
"""

import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from gymnasium.vector import AutoresetMode

from agentenv.errors import EnvAttributeError, EnvError, UsageError
from agentenv.faults import Fault
from agentenv.scheduler.connection import RequestBatch
from agentenv.vector import arguments
from agentenv.vector.arguments import EncodedActions, encode_action, pickle_argument
from agentenv.vector.controller import Operation, ResetNeededError, VectorController
from agentenv.vector.dispatcher import Dispatcher
from agentenv.vector.replies import parse_reply_fields
from agentenv.vector.task_actions import encode_task_actions
from agentenv_guest.protocol.frames import ProtocolError, RawBytes, ReplyField

StepResult = tuple[Any, float, bool, bool, dict[str, Any]]
_NO_AUTORESET = AutoresetMode.DISABLED


def check_can_step_independently(controller: VectorController) -> None:
    """Raise if a call on the whole vector env was interrupted, or has results pending `recv`."""
    if controller.states.is_interrupted:
        raise ResetNeededError(
            "the previous call was interrupted, so call reset() on the vector env first"
        )
    if pending_ids := controller.states.in_flight - controller.states.independent:
        raise UsageError(f"env {min(pending_ids)} has a result that recv() has not yet returned")


def _wait_for_result(controller: VectorController, env_id: int) -> Operation[StepResult]:
    """Wait for the result of one env's request.

    If this is cancelled, so is the request. The env remains in flight, and its next reset or
    restore discards the result.
    """
    states = controller.states
    try:
        yield partial(states.claim_answer, env_id)
    except GeneratorExit:
        controller.cancel_requests([env_id])
        raise
    if error := states.end_independent(env_id):
        raise error
    if controller.episode_recorder:
        controller.episode_recorder.record_result(env_id)
    return controller.results.take_one(env_id)


def discard_cancelled_result(controller: VectorController, env_id: int) -> Operation[None]:
    """If the env's previous call was cancelled, wait until it stops. The env needs a reset."""
    if controller.states.is_interrupted:
        yield from controller.discard_unread_results()
    if env_id in controller.states.in_flight:
        controller.cancel_requests([env_id])  # A reset that was retried after a fault is new.
        controller.states.begin_independent(env_id)
        yield from _wait_for_result(controller, env_id)
        controller.states.require_reset([env_id])


def reset_env(
    controller: VectorController, env_id: int, seed: Any, options: Any
) -> Operation[tuple[Any, dict[str, Any]]]:
    seed = arguments.validate_seed(seed)
    yield from discard_cancelled_result(controller, env_id)
    controller.send_reset([env_id], [seed], options)
    controller.states.begin_independent(env_id)
    observation, *_, info = yield from _wait_for_result(controller, env_id)
    return observation, info


def step_env(controller: VectorController, env_id: int, action: Any) -> Operation[StepResult]:
    dispatcher = controller.dispatcher
    if env_id in controller.states.in_flight or controller.states.is_interrupted:
        raise ResetNeededError(
            "the env's previous call did not finish, so call reset() before step()"
        )
    if env_id in controller.states.needs_reset or dispatcher.awaits_reset_after_fault(env_id):
        raise ResetNeededError("call reset() before the first step, and after a fault")
    encoded_action: EncodedActions
    if checker := controller.task_arguments:
        encoded_action = encode_task_actions(checker, controller.states, [env_id], [action])
    else:
        encoded_action = encode_action(action)
    controller.states.mark_interrupted()
    dispatcher.step([env_id], encoded_action, _NO_AUTORESET)
    controller.states.begin_independent(env_id)
    controller.manager.monitor.step_count += 1
    if controller.episode_recorder:
        controller.episode_recorder.record_send(env_id)
    return (yield from _wait_for_result(controller, env_id))


def record_truncation(controller: VectorController, env_id: int, info: dict[str, Any]) -> None:
    """Record the env's current episode as truncated, with `info` as its final info."""
    if controller.episode_recorder:
        controller.episode_recorder.record_truncation(env_id, info)


def gather[Key, T](operations: Mapping[Key, Operation[T]]) -> Operation[dict[Key, T]]:
    """Run `operations` concurrently, and return their results in the same key order.

    All are started before any is waited for. If one raises, or this operation is cancelled, the
    unfinished ones are closed.
    """
    results: dict[Key, T] = {}
    conditions: dict[Key, Callable[[], bool]] = {}
    runnable_keys = list(operations)

    def find_runnable() -> bool:
        runnable_keys[:] = [key for key, condition in conditions.items() if condition()]
        return bool(runnable_keys)

    try:
        while True:
            for key in runnable_keys:
                try:
                    conditions[key] = next(operations[key])
                except StopIteration as stop:
                    results[key] = stop.value
                    conditions.pop(key, None)
            if not conditions:
                return {key: results[key] for key in operations}
            yield find_runnable
    finally:
        for operation in operations.values():
            operation.close()


class RemoteCall:
    """A request that returns one value for each env. The constructor sends it.

    Args:
        dispatcher: The dispatcher of the envs.
        env_ids: The envs that receive the request.
        request: The request's name, followed by its arguments.
        build_payload: Returns the payload for one guest, given the ids of its envs in the request.
        name: Identifies the call in error messages.
        on_success: Called once every env has succeeded, even if the caller was cancelled.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        env_ids: Sequence[int],
        request: tuple[Any, ...],
        build_payload: Callable[[list[int]], bytes],
        name: str,
        on_success: Callable[[], None] | None = None,
    ) -> None:
        self._dispatcher = dispatcher
        self._env_ids = env_ids
        self._request = request
        self._build_payload = build_payload
        self._name = name
        self._on_success = on_success
        self._values: dict[int, Any] = {}
        self._errors: dict[int, EnvError] = {}
        self._send(env_ids, on_loss=self._retry_once)

    def _retry_once(self, env_ids: Sequence[int], fault: Fault) -> None:
        """Resend the request if an instance was lost. Otherwise it has already failed twice."""
        if self._dispatcher.states.rebuilt.isdisjoint(env_ids):
            self._record_failure(env_ids, fault)
        else:
            self._send(env_ids, on_loss=self._record_failure)

    def _send(
        self, env_ids: Sequence[int], on_loss: Callable[[Sequence[int], Fault], None]
    ) -> None:
        def build_payload(indices: Sequence[int]) -> bytes:
            return self._build_payload([env_ids[index] for index in indices])

        self._dispatcher.construct_rebuilt_envs(env_ids, start_episode=True)
        batch = RequestBatch(self._on_reply, on_loss)
        self._dispatcher.router.send(batch, env_ids, self._request, build_payload)

    def _on_reply(self, env_ids: Sequence[int], message: bytes, raw: RawBytes) -> None:
        fields = parse_reply_fields(message, env_ids)
        values, errors = fields[ReplyField.VALUE], fields[ReplyField.ERROR]
        if values.keys() | errors.keys() != set(env_ids):
            raise ProtocolError("the reply has neither a value nor an error for an env")
        for env_id, error in errors.items():
            error_type = EnvAttributeError if error.type_name == "AttributeError" else EnvError
            self._errors[env_id] = error_type(
                f"env {env_id}: {self._name!r} failed: {error.summary}{error}"
            )
        self._values |= dict.fromkeys(errors) | values
        if self._on_success and len(self._values) == len(self._env_ids) and not self._errors:
            self._on_success()

    def _record_failure(self, env_ids: Sequence[int], fault: Fault) -> None:
        for env_id in env_ids:
            message = f"env {env_id}: {self._name!r} failed: {fault}"
            self._errors[env_id] = EnvError(message, fault=fault)
            self._values[env_id] = None

    def wait_for_values(self) -> Operation[tuple[Any, ...]]:
        """Return each env's value, or raise the error of the lowest env id that failed."""
        yield lambda: len(self._values) == len(self._env_ids)
        if self._errors:
            raise self._errors[min(self._errors)]
        return tuple(self._values[env_id] for env_id in self._env_ids)


def call_method(
    controller: VectorController, env_ids: Sequence[int], name: str, args: Any, kwargs: Any
) -> Operation[tuple[Any, ...]]:
    """Call method `name` of each env, or read the attribute if it is not callable."""
    payload = pickle_argument((args, kwargs), f"the arguments of {name!r}")
    call = RemoteCall(controller.dispatcher, env_ids, ("call", name), lambda _: payload, name)
    return (yield from call.wait_for_values())


def set_attr(
    controller: VectorController, env_ids: Sequence[int], name: str, values: Any
) -> Operation[None]:
    """Set attribute `name` of each env. A list or tuple contains one value for each env."""
    if not isinstance(values, list | tuple):
        pickled_values = [pickle_argument(values, repr(name))] * len(env_ids)
    elif len(values) == len(env_ids):
        pickled_values = [pickle_argument(value, repr(name)) for value in values]
    else:
        raise UsageError(f"expected {len(env_ids)} values, one for each env, got {len(values)}")
    changes = {env_id: {name: data} for env_id, data in zip(env_ids, pickled_values, strict=True)}

    def build_payload(guest_env_ids: list[int]) -> bytes:
        return pickle.dumps([changes[env_id] for env_id in guest_env_ids])

    def record_changes() -> None:
        for env_id, change in changes.items():
            controller.states.record_attributes(env_id, change)

    call = RemoteCall(controller.dispatcher, env_ids, ("set",), build_payload, name, record_changes)
    yield from call.wait_for_values()
