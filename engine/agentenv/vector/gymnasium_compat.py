"""`AsyncVectorEnv`, which has the constructor of Gymnasium's class of the same name."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode

from agentenv.errors import ScenarioError
from agentenv.vector.attributes import CustomSpaces
from agentenv.vector.vector_env import AgentVectorEnv


def _validate_max_concurrency(value: Any) -> int | None:
    """Raise the errors of Gymnasium, which unlike a scenario accepts neither `"2"` nor `2.0`."""
    if value is None:
        return None
    if not isinstance(value, numbers.Integral):
        raise ScenarioError(f"`max_concurrency` must be an integer or None, got {type(value)}.")
    if value < 1:
        raise ScenarioError(f"`max_concurrency` must be a positive or None, got {value}.")
    return int(value)


class AsyncVectorEnv(AgentVectorEnv):
    """A replacement for `gymnasium.vector.AsyncVectorEnv` whose envs run in isolated guests.

    It is the vector env of `make_vec`, with Gymnasium's constructor. Each argument except `options`
    is also an attribute.

    Args:
        env_fns: One factory for each env.
        shared_memory: Has no effect. The engine uses shared memory for large observations.
        copy: The option `copy_observations`.
        context: Has no effect. Guests are not `multiprocessing` processes.
        daemon: Has no effect. Guests can start processes, and always stop with the trainer.
        worker: Must be None. Put custom reset or step logic in a wrapper.
        observation_mode: As for `make_vec`.
        autoreset_mode: A `gymnasium.vector.AutoresetMode`, or its value.
        max_concurrency: The maximum number of guests that handle a request at the same time.
        **options: Other options of `make_vec`, such as `backend`.

    Raises:
        AgentEnvError: As for `make_vec`.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env[Any, Any]]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | CustomSpaces = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        **options: Any,
    ) -> None:
        if worker is not None:
            raise ScenarioError(
                "worker: a custom worker is not supported, as guests do not use Gymnasium's pipe "
                "protocol. Put its reset or step logic in a gymnasium.Wrapper."
            )
        self.env_fns, self.shared_memory, self.copy = env_fns, shared_memory, copy
        self.context, self.daemon, self.worker = context, daemon, worker
        self.max_concurrency = _validate_max_concurrency(max_concurrency)
        gymnasium_options = {
            "copy_observations": copy,
            "observation_mode": observation_mode,
            "autoreset_mode": autoreset_mode,
            "max_concurrency": self.max_concurrency,
        }
        self._start(env_fns, None, gymnasium_options | options)
