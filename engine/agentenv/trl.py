"""Shell, API and browser tasks for the `environment_factory` of TRL's GRPO trainers.

TRL exposes every public method of an environment, except `reset` and `get_reward`, to the model as
a tool. The method's docstring is the tool's description, so editing it changes the prompt. TRL
creates one instance for each concurrent rollout, and never closes them.
"""

import asyncio
import functools
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, ClassVar, Self

from gymnasium.utils.env_checker import data_equivalence

from agentenv.errors import UsageError
from agentenv.scheduler.plan import plan_groups
from agentenv.vector.single_env import AgentENV, make
from agentenv.vector.trl_internals import TrainerRegistry
from agentenv.vector.vector_env import AgentVectorEnv
from agentenv_guest.tasks.shell_actions import parse_shell_action

Row = dict[str, Any]  # The columns of one dataset row.
_CANCELLED_FAULT = "a call was cancelled"


def _get_first_row(batch: dict[str, Any]) -> dict[str, Any]:
    """Return the first env's entries of a batched dict, without Gymnasium's `_key` masks."""
    return {
        key: _get_first_row(column) if isinstance(column, dict) else column[0]
        for key, column in batch.items()
        if not (key.startswith("_") and key[1:] in batch)
    }


class TaskEnvironment:
    """Runs consecutive rollouts in its own guest. Subclasses add the tools.

    `EnvironmentFactory` creates the instances.

    Attributes:
        fault: The declared fault or cancellation that ended the current rollout, or None.
        info: The info of the latest step. At the end of an episode it has `success`.
    """

    _is_graded_on_submit: ClassVar[bool] = True

    def __init__(self, envs: AgentVectorEnv, get_group_seed: Callable[[TaskEnvironment, Row], int]):
        self._envs = envs
        self._get_group_seed = get_group_seed
        # TRL runs all tool calls of a turn concurrently. One thread keeps this rollout's in order.
        self._executor = ThreadPoolExecutor(1)
        self._reward = 0.0
        self._is_done = True
        self._error: Exception | None = None
        self.fault: str | None = None
        self.info: dict[str, Any] = {}

    def _format_observation(self, observation: dict[str, Any]) -> str:
        """Return the tool result that the model sees for a step's `observation`."""
        raise NotImplementedError

    def _format_initial_observation(self, observation: dict[str, Any]) -> str:
        return self._format_observation(observation)

    def reset(self, task: str | None = None, seed: int | None = None, **row: Any) -> str:
        """Start a rollout. TRL passes the columns of a dataset row as keyword arguments.

        Args:
            task: The task's name. By default the seed selects the task.
            seed: The episode's seed. By default each group has its own, which its rollouts share.
            **row: The row's other columns, which the env does not receive.

        Returns:
            The task's instruction, which TRL appends to the prompt.
        """
        self._wait_for_tool_calls()
        group_seed = self._get_group_seed(self, row | {"task": task, "seed": seed})
        observations, _ = self._envs.reset(
            seed=group_seed if seed is None else seed, options={"task": task}
        )
        self._reward = 0.0
        self._is_done = False
        self._error = None
        self.fault = None
        self.info = {}
        return self._format_initial_observation(_get_first_row(observations))

    def _wait_for_tool_calls(self) -> None:
        """Wait for a tool call that was cancelled, whose thread may not have returned yet."""
        self._executor.submit(lambda: None).result()

    def _step(self, action: Any, cancellation: threading.Event) -> str:
        if self._is_done:
            return "[the episode has ended]"
        self._is_done = True
        try:
            batch = self._envs._step_unless_cancelled([action], cancellation)
        except CancelledError, KeyboardInterrupt:
            self.fault = _CANCELLED_FAULT
            raise
        except Exception as error:
            # TRL shows a tool's exception to the model and continues, so `get_reward` re-raises it.
            self._error = error
            raise
        observations, rewards, terminated, truncated, info = batch
        self._reward += float(rewards[0])
        self._is_done = bool(terminated[0] or truncated[0])
        self.info = _get_first_row(info)
        self.fault = self.info.get("fault")
        text = "" if self.fault else self._format_observation(_get_first_row(observations))
        return f"{text}\n[the episode has ended]".lstrip() if self._is_done else text

    async def _run_tool_call(self, action: object) -> str:
        # In the guest, a wrong type would be a fault, which the model could then cause on purpose.
        if not isinstance(action, str):
            raise TypeError(f"expected a string, got {action!r:.100}")
        return await self._step_in_thread(action)

    async def _step_in_thread(self, action: Any) -> str:
        cancellation = threading.Event()
        try:
            return await asyncio.wrap_future(
                self._executor.submit(self._step, action, cancellation)
            )
        finally:
            cancellation.set()

    def get_reward(self) -> float | None:
        """Grade the rollout in its current state.

        Returns:
            The episode's return, or None after a declared fault or a cancelled tool call. TRL does
            not score None.

        Raises:
            AgentEnvError: A step of this rollout raised it, as after `max_restarts` consecutive
                faults.
        """
        self._wait_for_tool_calls()
        if self._is_graded_on_submit:
            self._step("submit", threading.Event())
        if self._error:
            raise self._error
        return None if self.fault else self._reward

    def _close(self) -> None:
        self._envs.close()
        self._executor.shutdown()


class ShellEnvironment(TaskEnvironment):
    """A `Shell-v0` task, with the tool `bash`."""

    async def bash(self, command: str) -> str:
        """Runs a command in a bash session that keeps its folder and variables.

        Args:
            command: The command. It has no terminal, and its input is empty.

        Returns:
            What it printed, and its exit code unless that is 0.
        """
        return await self._run_tool_call(command)

    def _format_observation(self, observation: dict[str, Any]) -> str:
        output, exit_code = observation["output"], observation["exit_code"]
        return f"{output}[exit code {exit_code}]" if exit_code else str(output)


class TimedShellEnvironment(ShellEnvironment):
    """A `Shell-v0` task, whose tool `bash` lets the model choose a command's timeout."""

    _max_timeout: float

    async def bash(self, command: str, timeout: float | None = None) -> str:
        """Runs a command in a bash session that keeps its folder and variables.

        Args:
            command: The command. It has no terminal, and its input is empty.
            timeout: The seconds after which the command is stopped.

        Returns:
            What it printed, and its exit code unless that is 0.
        """
        command, timeout = parse_shell_action({"command": command, "timeout": timeout})
        timeout = timeout and min(timeout, self._max_timeout)
        return await self._step_in_thread({"command": command, "timeout": timeout})


class RestApiEnvironment(TaskEnvironment):
    """A `RestAPI-v0` task, with the tool `request`."""

    async def request(self, request: str) -> str:
        """Sends an HTTP request to the service.

        Args:
            request: The method, the path and any body, as in `POST /orders {"item": 3}`.

        Returns:
            The status, the headers and the body.
        """
        return await self._run_tool_call(request)

    def _format_initial_observation(self, observation: dict[str, Any]) -> str:
        return str(observation["body"])

    def _format_observation(self, observation: dict[str, Any]) -> str:
        head = f"{observation['status']}\n{observation['headers']}".rstrip()
        return f"{head}\n\n{observation['body']}"


class BrowserEnvironment(TaskEnvironment):
    """A `WebBrowser-v0` or `MiniWoB-v0` task, with the tool `browse`. It shows only text."""

    _is_graded_on_submit = False

    async def browse(self, action: str) -> str:
        """Acts in the browser. REF is the number in brackets before an element of the page.

        Args:
            action: One of `click REF`, `type REF TEXT`, `select REF TEXT`, `press KEY`,
                `scroll PIXELS`, `goto URL`, `back` and `noop`.

        Returns:
            The page's address and text.
        """
        return await self._run_tool_call(action)

    def _format_initial_observation(self, observation: dict[str, Any]) -> str:
        return f"{observation['goal']}\n\n{self._format_observation(observation)}"

    def _format_observation(self, observation: dict[str, Any]) -> str:
        return f"{observation['url']}\n{observation['text']}"


_CLASS_BY_OBSERVATION_KEY = {
    "exit_code": ShellEnvironment,
    "status": RestApiEnvironment,
    "url": BrowserEnvironment,
}


class _InferredGroups:
    """Numbers the groups of a caller that is not one of TRL's trainers."""

    def __init__(self) -> None:
        self._index = -1
        self._row: Row | None = None
        self._members: set[TaskEnvironment] = set()

    def get_group_index(self, environment: TaskEnvironment, row: Row) -> int:
        """Return the group's index. Another row, or a member's second reset, starts the next."""
        if environment in self._members or not data_equivalence(row, self._row, exact=True):
            self._index += 1
            self._row = row
            self._members.clear()
        self._members.add(environment)
        return self._index


class EnvironmentFactory:
    """The `environment_factory` for `GRPOTrainer` and `AsyncGRPOTrainer`, and a context manager.

    Its environments are forks of one env, and share that env's engine, which the first call starts.
    A pickle holds only the arguments, so a copy in another process starts its own engine.

    Args:
        env: A shell, API or browser task env, as for `agentenv.make`.
        max_command_timeout: Gives a shell's `bash` tool a `timeout` parameter, whose value is
            limited to this many seconds.
        **options: The options of `agentenv.make`. `seed` is the first group's seed, 0 by default.

    Raises:
        ScenarioError: `env` or an option is invalid.
        UsageError: `env` is not a shell, API or browser task, or `max_command_timeout` is invalid.
    """

    def __init__(
        self, env: Any, *, max_command_timeout: float | None = None, **options: Any
    ) -> None:
        (group,) = plan_groups(env, 1, dict(options), first_only=True)
        if not group.profile.runs_containers:
            raise UsageError(f"expected a shell, API or browser task, got {env!r:.100}")
        try:
            action = parse_shell_action({"command": "", "timeout": max_command_timeout})
        except TypeError:
            raise UsageError(
                f"max_command_timeout must be positive seconds, got {max_command_timeout!r:.100}"
            ) from None
        self._env, self._options, self._max_command_timeout = env, options, action.timeout
        self._first_seed: int = options.get("seed") or 0
        self._exit_stack = ExitStack()
        self._trainers = TrainerRegistry()
        self._inferred_groups = _InferredGroups()

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._options | {"max_command_timeout": self._max_command_timeout}
        return functools.partial(type(self), **options), (self._env,)

    @functools.cached_property
    def _source_env(self) -> AgentENV:
        return self._exit_stack.enter_context(make(self._env, **self._options))

    def __call__(self) -> TaskEnvironment:
        """Return a new environment with its own guest. Closing the factory closes it."""
        keys = getattr(self._source_env.observation_space, "spaces", ())
        environment_class = next(
            cls for key, cls in _CLASS_BY_OBSERVATION_KEY.items() if key in keys
        )
        if self._max_command_timeout:
            if environment_class is not ShellEnvironment:
                raise UsageError(f"max_command_timeout is for Shell-v0, got {self._env!r:.100}")
            environment_class = TimedShellEnvironment
        trainer_groups = self._trainers.attach_to_caller(environment_class)

        def get_group_seed(environment: TaskEnvironment, row: Row) -> int:
            index = trainer_groups.get_group_index(environment) if trainer_groups else None
            if index is None:
                index = self._inferred_groups.get_group_index(environment, row)
            return self._first_seed + index

        environment = environment_class(self._source_env.fork(1), get_group_seed)
        if isinstance(environment, TimedShellEnvironment) and self._max_command_timeout:
            environment._max_timeout = self._max_command_timeout
        self._exit_stack.callback(environment._close)
        return environment

    def close(self) -> None:
        """Close all environments and terminate their guests."""
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def skipping_faults(reward_function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a TRL reward function so that it returns None for rollouts with a declared fault.

    TRL leaves a rollout unscored only if every reward function returns None for it, so wrap each
    of your `reward_funcs`. `AsyncGRPOTrainer` needs no wrapper, and this one does nothing there.

    Args:
        reward_function: A synchronous or asynchronous reward function.

    Returns:
        A reward function of the same kind, with the same name.
    """

    def mask_faults(rewards: list[Any], environments: list[Any] | None) -> list[Any]:
        if environments is None:
            return rewards
        for environment in environments:
            if isinstance(environment, TaskEnvironment):
                environment.get_reward()  # Grading can fault too, and TRL would call this last.
        faults = (getattr(environment, "fault", None) for environment in environments)
        return [None if fault else reward for reward, fault in zip(rewards, faults, strict=True)]

    def compute_rewards(**columns: Any) -> list[Any]:
        return mask_faults(reward_function(**columns), columns.get("environments"))

    async def compute_rewards_async(**columns: Any) -> list[Any]:
        return mask_faults(await reward_function(**columns), columns.get("environments"))

    is_async = inspect.iscoroutinefunction(reward_function)
    return functools.wraps(reward_function)(compute_rewards_async if is_async else compute_rewards)
