"""Handles one client's OpenEnv messages. The caller does the network I/O."""

import uuid
from typing import Any

import anyio.to_thread
import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agentenv.errors import AgentEnvError
from agentenv.faults import DeclaredFault
from agentenv.metrics.episode_stats import sum_reward
from agentenv.serving.codec import to_json
from agentenv.serving.pool import OpenEnvError, SessionEnvPool
from agentenv.utils.text import format_suggestion
from agentenv.vector.async_vector_env import AcquiredEnv

_MAX_REPORTED_ERRORS = 3
_MAX_ERROR_LENGTH = 300


# The reply to a `state` message. `/schema` publishes its title, and would publish a docstring.
class SessionState(BaseModel):
    model_config = ConfigDict(title="State")
    episode_id: str | None
    step_count: int = Field(ge=0)
    done: bool = Field(description="Only a reset can follow.")


class _ResetRequest(BaseModel):
    """The data of a `reset` message. Extra keys are the `options` of the env's reset."""

    model_config = ConfigDict(extra="allow", strict=True)
    seed: int | None = Field(None, ge=0, lt=2**63)
    episode_id: str | None = Field(None, max_length=255)


def _convert_validation_error(error: ValueError) -> OpenEnvError:
    messages = [str(error)]
    if isinstance(error, ValidationError):
        details = error.errors(include_input=False)[:_MAX_REPORTED_ERRORS]
        messages = [f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in details]
    summary = "; ".join(message[:_MAX_ERROR_LENGTH] for message in messages)
    return OpenEnvError("VALIDATION_ERROR", summary)


def _validate_task_options(options: dict[str, Any], task_names: list[str]) -> None:
    """Reject invalid reset options on the host. In the guest they would count as faults."""
    if unknown_keys := options.keys() - {"task"}:
        raise ValueError(f"reset takes seed, episode_id and task, got {min(unknown_keys)!r}")
    if (task := options.get("task")) is not None and task not in task_names:
        name = str(task)[:100]
        raise ValueError(f"there is no task {name!r}.{format_suggestion(name, task_names)}")


class OpenEnvSession:
    """The state of one client's session with a leased env.

    `_done` is true from the start until a reset succeeds, and again after an episode ends or the
    env raises an error. While it is true, steps are rejected.
    """

    def __init__(self, pool: SessionEnvPool, env: AcquiredEnv) -> None:
        self._pool = pool
        self._codec = pool.codec
        self._env = env
        self._episode_id: str | None = None
        self._step_count = 0
        self._done = True

    async def handle_message(self, text: str | bytes) -> str | None:
        """Return the JSON reply to a message, or None if the message is `close`."""
        try:
            message = pydantic_core.from_json(text, allow_inf_nan=False)
        except ValueError as error:
            return to_json(OpenEnvError("INVALID_JSON", f"invalid JSON: {error}").reply)
        try:
            reply = await self._dispatch_message(message)
            return None if reply is None else to_json(reply)
        except OpenEnvError as error:
            return to_json(error.reply)
        except (AgentEnvError, pydantic_core.PydanticSerializationError) as error:
            self._done = True
            return to_json(OpenEnvError("EXECUTION_ERROR", str(error)).reply)

    async def _dispatch_message(self, message: Any) -> dict[str, Any] | None:
        if not (isinstance(message, dict) and isinstance(data := message.get("data", {}), dict)):
            raise OpenEnvError(
                "VALIDATION_ERROR", "a message and its `data` must each be an object"
            )
        match message.get("type"):
            case "step":
                return await self._step(data)
            case "reset":
                return await self._reset(data)
            case "state":
                state = SessionState(
                    episode_id=self._episode_id, step_count=self._step_count, done=self._done
                )
                return {"type": "state", "data": state}
            case "close":
                return None
            case unknown_type:
                raise OpenEnvError(
                    "UNKNOWN_TYPE",
                    f"expected the type reset, step, state or close, got {unknown_type!r:.100}",
                )

    async def _reset(self, data: dict[str, Any]) -> dict[str, Any]:
        try:
            request = _ResetRequest.model_validate(data)
            options = request.model_extra or {}
            if self._pool.task_names is not None:
                _validate_task_options(options, self._pool.task_names)
        except ValueError as error:
            raise _convert_validation_error(error) from None
        seed = request.seed
        if seed is None and self._episode_id is None:
            seed = next(self._pool.default_seeds)
        self._pool.mark_dirty(self._env)
        observation, info = await self._env.reset(seed=seed, options=options or None)
        self._episode_id = request.episode_id or str(uuid.uuid4())
        self._step_count = 0
        self._done = False
        return await self._build_reply(observation, None, info)

    async def _step(self, data: dict[str, Any]) -> dict[str, Any]:
        if self._done:
            if self._episode_id:
                reason = "the episode has ended"
            else:  # OpenEnv's client reconnects silently, which starts a new session.
                reason = "this session is new (a closed or expired session cannot be resumed)"
            raise OpenEnvError("EXECUTION_ERROR", f"{reason}, so reset first")
        try:
            action = self._codec.decode_action(data)
        except ValueError as error:
            raise _convert_validation_error(error) from None
        observation, reward, terminated, truncated, info = await self._env.step(action)
        self._step_count += 1
        self._done = terminated or truncated
        metadata = info | {"terminated": terminated, "truncated": truncated}
        # A fault has no reward, because a client would take 0 for a failure of the task.
        is_fault = isinstance(info.get("fault"), DeclaredFault)
        return await self._build_reply(
            observation, None if is_fault else sum_reward(reward), metadata
        )

    async def _build_reply(
        self, observation: Any, reward: float | None, metadata: Any
    ) -> dict[str, Any]:
        if self._codec.image_keys:  # PNG compression on the event loop would block other sessions.
            fields = await anyio.to_thread.run_sync(self._codec.encode_observation, observation)
        else:
            fields = self._codec.encode_observation(observation)
        data = {"observation": fields, "reward": reward, "done": self._done, "metadata": metadata}
        return {"type": "observation", "data": data}
