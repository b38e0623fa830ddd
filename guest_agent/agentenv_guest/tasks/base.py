"""The base class of the task envs: task selection, step counting, episode results and state."""

import contextlib
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, ClassVar, NamedTuple

from xxhash import xxh3_64_intdigest

from agentenv_guest.protocol import frames
from agentenv_guest.runtime import cancellation
from agentenv_guest.runtime.adapter import TaskError
from agentenv_guest.runtime.cancellation import RequestCancelled
from agentenv_guest.system.overlay_archive import CheckpointError
from agentenv_guest.tasks.catalog_client import CatalogClient, TaskSelection
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.runtime import ContainerRuntime
from agentenv_guest.tasks.container.writable_layer import ContainerFiles
from agentenv_guest.tasks.episode_clock import EpisodeClock
from agentenv_guest.tasks.fields import ObservationField, TextField, serialize_dict_space
from agentenv_guest.tasks.spec import ContainerSpec, TaskEnvSpec, TaskSpec

MAX_ACTION_LENGTH = MAX_TEXT_LENGTH = 1 << 20
Observation = dict[str, Any]
CaptureFiles = Callable[[Container], Any]
StepResult = tuple[Observation, float, bool, bool, dict[str, Any]]
_NO_TASK = TaskSpec("", ContainerSpec("", {}, [], {}, "", "/", None), {})  # Until the first reset.

# The `TaskEnv` attribute for each key of a stored state. Saves contain the keys, so they are fixed.
_STATE_ATTRIBUTES = {
    "set_aside": "set_aside",
    "seed": "seed",
    "next_seed": "next_seed",
    "steps": "step_count",
    "is_over": "is_done",
    "_first_digest": "_initial_observation_digest",
}


class BrokenTaskError(TaskError):
    """The task fails regardless of the agent's actions."""

    def __init__(self, task: TaskSpec, message: str) -> None:
        super().__init__(f"task `{task.name}`: {message}")
        self.task_name = task.name


class EpisodeResult(NamedTuple):
    reward: float
    failure_reason: str = "the grader gave less than 1"  # Reported only if `reward` is below 1.
    info: dict[str, Any] | None = None


class TaskEnv(ABC):
    """An env with Gymnasium's interface that runs one of several tasks in a container.

    Attributes:
        set_aside: The names of the tasks that the host has excluded after repeated faults.
        episode_boundary_count: The number of episode starts and ends so far.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": []}
    render_mode = None
    action_space = TextField(MAX_ACTION_LENGTH).serialize_space()

    def __init__(
        self,
        env_spec: TaskEnvSpec,
        runtime: ContainerRuntime,
        observation_fields: dict[str, ObservationField],
    ) -> None:
        self.env_spec = env_spec
        self.settings = env_spec.settings
        self.observation_fields = observation_fields
        self.observation_space = serialize_dict_space(observation_fields)
        self._tasks_by_name = {task.name: task for task in env_spec.tasks}
        self._catalog = CatalogClient(runtime.connect_to_host)
        self.set_aside: Collection[str] = ()
        self.task = env_spec.tasks[0] if env_spec.tasks else _NO_TASK
        self.seed = self.next_seed = 0
        self.step_count = 0
        self.is_done = True
        self.clock = EpisodeClock(self.get_episode_timeout)
        self.episode_boundary_count = 0
        self._initial_observation_digest = 0
        self._runtime = runtime
        self._container: Container | None = None

    @abstractmethod
    def start_episode(self) -> Observation:
        """Put the env in the initial state of `self.task` with `self.seed`.

        It is also called to rerun a failed grader, and to restore the start of an episode.

        Returns:
            The initial observation.

        Raises:
            BrokenTaskError: The task cannot be started.
        """

    @abstractmethod
    def apply_action(self, action: Any) -> tuple[Observation, EpisodeResult | None]:
        """Perform one action. A malformed or failed action is reported in the observation.

        Args:
            action: The agent's action, usually a string.

        Returns:
            The observation, and the episode's result if the action terminated the episode.

        Raises:
            TypeError: `action` has an unsupported type.
            BrokenTaskError: The task or its grader is broken.
        """

    def grade_episode(self) -> EpisodeResult:
        """Return the result of an episode that is submitted or has reached `max_steps`."""
        return EpisodeResult(0.0)

    def get_episode_timeout(self) -> float | None:
        timeout: float | None = self.settings.get("episode_timeout")
        return timeout

    def handle_episode_timeout(
        self, observation: Observation
    ) -> tuple[Observation, EpisodeResult | None]:
        """Grade an episode whose time is up, after the action that gave `observation`."""
        return observation, self.grade_episode()

    def stop_programs(self) -> None:
        """Stop the work of a cancelled reset or step. The container's files remain."""
        if container := self._container:
            # Otherwise a script whose child is killed first would run its next command.
            container.usage.send_signal(container.usage.list_pids(), signal.SIGSTOP)
            with contextlib.suppress(OSError):  # The next reset kills any survivor.
                container.kill_processes()

    def _abandon_episode(self) -> tuple[Observation, dict[str, Any]]:
        """End a cancelled request's episode without a result, so that nothing scores it.

        The info is part of the digest, so no request that runs to completion can match this one.
        """
        self.stop_programs()
        self.is_done = True
        self.episode_boundary_count += 1
        fields = self.observation_fields.items()
        return {name: field.create_blank_value() for name, field in fields}, {"cancelled": True}

    @property
    def container(self) -> Container:
        if self._container is None:
            raise RuntimeError("the env has no container before the first reset()")
        return self._container

    def replace_container(self, files: ContainerFiles = None) -> Container:
        """Close the current container and create one for `self.task`, with `files` if given."""
        self.close()
        self._container = Container(self._runtime, self.task.container, self.env_spec, files)
        return self._container

    @property
    def task_names(self) -> list[str]:
        """The tasks from which a seed selects."""
        return list(self._tasks_by_name or self._catalog.get_attribute("task_names"))

    @property
    def unavailable_tasks(self) -> dict[str, str]:
        """The reason why each task that a reset has selected could not be read or built."""
        return {} if self._tasks_by_name else self._catalog.get_attribute("unavailable_tasks")

    def _get_task(self, name: str) -> TaskSpec:
        return self._tasks_by_name.get(name) or self._catalog.select_task(name, 0, (), None).task

    def _select_task(self, name: str | None, expects_next_seed: bool) -> TaskSelection:
        if name is None and not self._tasks_by_name:
            next_seed = self.next_seed if expects_next_seed else None
            return self._catalog.select_task(None, self.seed, self.set_aside, next_seed)
        names = self._tasks_by_name if name is None else [name]
        if not (usable_names := [entry for entry in names if entry not in self.set_aside]):
            raise ValueError(f"{name or 'every task'} has been set aside, after repeated faults")
        return TaskSelection(self._get_task(usable_names[self.seed % len(usable_names)]), [])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        options = options or {}
        if unknown_keys := options.keys() - {"task"}:
            raise ValueError(f"the only reset option is 'task', got {min(unknown_keys)!r}")
        self.seed = self.next_seed if seed is None else seed
        self.next_seed = xxh3_64_intdigest(b"%d" % self.seed) >> 33
        # A caller that seeds a later reset too is unlikely ever to use `next_seed`.
        expects_next_seed = seed is None or not self.episode_boundary_count
        self.step_count = 0
        self.clock.elapsed_seconds = 0.0
        self.is_done = False
        self.episode_boundary_count += 1
        try:
            with cancellation.open_scope(is_cancellable=True):
                self.task, skipped_names = self._select_task(options.get("task"), expects_next_seed)
                observation = self.start_episode()
        except RequestCancelled:
            return self._abandon_episode()
        self._initial_observation_digest = _hash_observation(observation)
        skipped_info = {"skipped_tasks": skipped_names} if skipped_names else {}
        return observation, {"task": self.task.name, **skipped_info, **self.get_reset_info()}

    def get_reset_info(self) -> dict[str, Any]:
        return {}

    def step(self, action: Any) -> StepResult:
        """Step the env. The host may pair `action` with the reading of the episode's clock."""
        match action:
            case (action, float(elapsed_seconds)):
                self.clock.elapsed_seconds = elapsed_seconds
        if self.is_done:
            raise RuntimeError("the episode has ended, so call reset()")
        self.step_count += 1
        try:
            with cancellation.open_scope(is_cancellable=True):
                return self._run_step(action)
        except RequestCancelled:
            observation, info = self._abandon_episode()
            return observation, 0.0, False, False, info

    def _run_step(self, action: Any) -> StepResult:
        self.clock.start(self.clock.elapsed_seconds)
        observation, result = self.apply_action(action)
        reached_limit = ""
        if result is None and self.clock.get_remaining_seconds() <= 0:
            reached_limit = "episode_timeout"
            observation, result = self.handle_episode_timeout(observation)
        if result is None and self.step_count == self.env_spec.max_steps:
            reached_limit, result = "max_steps", self.grade_episode()
        if result is None:
            self.clock.stop()
            return observation, 0.0, False, False, {}
        truncated = bool(reached_limit)
        self.is_done = True
        self.episode_boundary_count += 1
        info = {"task": self.task.name, "success": result.reward >= 1, **(result.info or {})}
        if not info["success"]:
            info["failure_reason"] = reached_limit or result.failure_reason
        return observation, result.reward, not truncated, truncated, info

    def get_filesystem_digest(self, max_seconds: float) -> int:
        """Return a digest of the written files that a replay must reproduce, or 0 for none."""
        return 0

    def has_background_processes(self) -> bool:
        """Return whether a program may write files between requests."""
        return self._container is not None

    def has_running_services(self) -> bool:
        """Return whether an episode depends on the processes of other containers."""
        return not self.is_done and bool(self._container and self._container.service_containers)

    def check_restorable(self) -> None:
        """Raise CheckpointError if the current state could be captured, but not loaded again."""
        return

    def has_cheap_state(self) -> bool:
        """Return whether the task and the seed are enough to restore the current state."""
        return self.is_done or not self.step_count

    def get_episode_state(self, capture_files: CaptureFiles, include_processes: bool) -> Any:
        """Return the subclass's part of the state, or None to restart the episode on restore.

        Running processes cannot be serialized, so this default only covers episode boundaries.

        Args:
            capture_files: Returns the value that stands for a container's files in the state.
            include_processes: If False, background processes are left out instead of refused.

        Raises:
            CheckpointError: The current state cannot be captured.
        """
        if not self.has_cheap_state():
            raise CheckpointError("the container has running processes")
        if not self.is_done and self.container.network.has_traffic():
            raise CheckpointError("the container has used the network")

    def set_episode_state(self, state: Any) -> None:
        """Restore what `get_episode_state` returned."""
        if self.is_done:
            return
        if _hash_observation(self.start_episode()) != self._initial_observation_digest:
            raise RuntimeError("the restarted episode has a different initial observation")

    def get_state(self, capture_files: CaptureFiles, include_processes: bool = True) -> Any:
        values = {key: getattr(self, attribute) for key, attribute in _STATE_ATTRIBUTES.items()}
        return values, self.task.name, self.get_episode_state(capture_files, include_processes)

    def set_state(self, state: Any) -> None:
        values, task_name, episode_state = state
        for key, attribute in _STATE_ATTRIBUTES.items():
            setattr(self, attribute, values[key])
        self.task = self._get_task(task_name) if task_name else _NO_TASK
        self.set_episode_state(episode_state)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self, name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    def render(self) -> None:
        return None

    def close(self) -> None:
        container, self._container = self._container, None
        if container:
            container.close()


def _hash_observation(observation: Observation) -> int:
    return xxh3_64_intdigest(frames.pack_message(observation))


def require_text(action: Any) -> str:
    """Return `action`, or raise TypeError if it is not a str."""
    if not isinstance(action, str):
        raise TypeError(f"an action must be a str, got {action!r:.100}")
    return action
