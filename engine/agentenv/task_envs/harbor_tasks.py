"""Loads Harbor task directories, and rejects tasks that use an unsupported feature."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from agentenv.errors import ScenarioError
from agentenv.images.sources import ImageSource
from agentenv.scenario import files
from agentenv.scenario.model import validate_model
from agentenv.task_envs import harbor_compose
from agentenv.task_envs.compose.project import ComposeProject
from agentenv.task_envs.harbor_settings import (
    EnvironmentSection,
    HealthCheckSection,
    StepSection,
    TaskSettings,
)
from agentenv.utils.text import escape_controls
from agentenv_guest.tasks.harbor.steps import (
    Artifact,
    CollectCommand,
    HarborStep,
    HealthCheck,
    Solution,
)

_MAX_INSTRUCTION_BYTES = 1 << 20
_MAX_REPORTED_ERRORS = 20
_DEFAULT_TIMEOUT = 600.0
_UNSUPPORTED_FEATURES = {"tpu": "TPUs"}
_ENV_VAR_REFERENCE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}", re.DOTALL)
_MULTI_USER_COMMAND = re.compile(rb"\b(useradd|adduser|chown|runuser|su|sudo)\b")


class HarborEnvironment(NamedTuple):
    """The definition of the agent's container, or of a separate verifier's.

    Attributes:
        context: The directory that may contain a Dockerfile.
        has_tests: Whether this is a verifier's own image, which contains /tests.
        compose: The project of the context's Compose file, if it has one.
    """

    settings: EnvironmentSection
    context: Path
    has_tests: bool = False
    compose: ComposeProject | None = None

    @property
    def image_source(self) -> ImageSource | None:
        """The image name or build context. As in Harbor, `docker_image` overrides a Dockerfile."""
        if self.compose:
            return self.compose.get_main().image_source
        has_dockerfile = (self.context / "Dockerfile").is_file()
        return self.settings.docker_image or (self.context if has_dockerfile else None)

    @property
    def files(self) -> Path | None:
        """The directory that Harbor would copy to the working directory, if any."""
        is_copied = self.context.is_dir() and not (self.context / "Dockerfile").exists()
        return self.context if is_copied and not (self.has_tests or self.compose) else None


class HarborTask(NamedTuple):
    """A validated task.

    Attributes:
        separate_verifiers: By the index of each step whose tests have their own container.
        solution_error: Why a solution that the task has cannot be run, or "".
    """

    name: str
    directory: Path
    environment: HarborEnvironment
    health_check: HealthCheck | None
    steps: list[HarborStep]
    separate_verifiers: dict[int, HarborEnvironment]
    reward_strategy: str
    solution_error: str

    def get_requested_resources(self) -> dict[str, int]:
        """Return the largest request of the task's containers, or 0, by the name of the option."""
        environments = (self.environment, *self.separate_verifiers.values())
        sections = [environment.settings for environment in environments]
        return {
            "memory_mb": max(section.memory_mb or section.memory or 0 for section in sections),
            "disk_mb": max(section.storage_mb or section.storage or 0 for section in sections),
        }

    def needs_multiple_users(self) -> bool:
        users, scripts = set(), []
        for step in self.steps:
            users |= {step.agent_user, step.grader_user}
            users |= {command.user for command in step.collect_commands}
            scripts += [self.directory / name / "test.sh" for name in step.tests_directories]
            if step.solution:
                scripts.append(self.directory / step.solution.directory / "solve.sh")
        return bool(users - {None, "root", "0"}) or any(
            script.is_file() and _MULTI_USER_COMMAND.search(script.read_bytes())
            for script in scripts
        )


def get_task_name(directory: Path) -> str:
    return os.path.basename(os.path.abspath(directory))


def _check_instruction(path: Path) -> None:
    if (size := path.stat().st_size) > _MAX_INSTRUCTION_BYTES:
        raise files.make_file_error(
            path, f"expected at most {_MAX_INSTRUCTION_BYTES:,} bytes, got {size:,}."
        )
    try:
        path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise files.make_file_error(
            path, f"byte {error.start} is not UTF-8. Save the file as UTF-8."
        ) from None


def _convert_health_check(section: HealthCheckSection | None) -> HealthCheck | None:
    if section is None:
        return None
    return HealthCheck(
        section.command,
        section.interval_sec,
        section.timeout_sec,
        section.start_period_sec,
        section.start_interval_sec,
        section.retries,
    )


class _TaskReader:
    """Applies Harbor's defaults and its rules of inheritance from a task to its steps."""

    def __init__(self, directory: Path, env_vars: Mapping[str, str]) -> None:
        self._directory = directory
        self._env_vars = env_vars
        self._toml_path = directory / "task.toml"
        document = files.read_document(self._toml_path)
        self._settings = validate_model(TaskSettings, document, f"{self._toml_path}: ")
        self._solution_error = ""

    def _expand_env_vars(self, env_vars: dict[str, str]) -> dict[str, str]:
        """Resolve each `${NAME}` or `${NAME:-default}` from the `env_vars` option.

        Harbor resolves them from the host's environment, which a task must not read implicitly.
        """
        expanded = dict(env_vars)
        for name, value in env_vars.items():
            if match := _ENV_VAR_REFERENCE.fullmatch(value):
                referenced_name, default = match.groups()
                if (resolved := self._env_vars.get(referenced_name, default)) is None:
                    raise files.make_file_error(
                        self._toml_path,
                        f"the task needs the variable {referenced_name}. Set it in env_vars, "
                        "or in config.task_variables to keep it from the agent.",
                    )
                expanded[name] = resolved
        return expanded

    def _read_environment(
        self, section: EnvironmentSection, context_name: str, has_tests: bool = False
    ) -> HarborEnvironment:
        unsupported = [
            f"{feature} (environment.{key})"
            for key, feature in _UNSUPPORTED_FEATURES.items()
            if getattr(section, key)
        ]
        if str(section.os or "linux").lower() != "linux":
            unsupported.append("an operating system other than Linux (environment.os)")
        if unsupported:
            raise files.make_file_error(
                self._directory,
                f"AgentENV does not support a task with {', or '.join(unsupported)}.",
            )
        section = section.model_copy(update={"env": self._expand_env_vars(section.env)})
        context = self._directory.resolve() / context_name
        compose = harbor_compose.read_project(self._directory, context, section, self._env_vars)
        return HarborEnvironment(section, context, has_tests, compose)

    def _read_separate_verifier(self, step: StepSection) -> HarborEnvironment | None:
        task = self._settings
        if (step.verifier.get_mode() or task.verifier.get_mode()) != "separate":
            return None
        section = step.verifier.environment or task.verifier.environment or task.environment
        candidates = [(step.verifier.environment, f"steps/{step.name}/tests")] if step.name else []
        for candidate, context_name in (*candidates, (task.verifier.environment, "tests")):
            image = candidate.docker_image if candidate else None
            if image or any(
                (self._directory / context_name / name).is_file()
                for name in ("Dockerfile", harbor_compose.COMPOSE_FILE)
            ):
                section = section.model_copy(update={"docker_image": image})
                return self._read_environment(section, context_name, has_tests=True)
        section = section.model_copy(update={"docker_image": task.environment.docker_image})
        return self._read_environment(section, "environment")

    def _require_file(self, *candidates: Path) -> Path:
        """Return the first of the relative paths `candidates` that exists."""
        for candidate in candidates:
            if (self._directory / candidate).is_file():
                return self._directory / candidate
        raise files.make_file_error(
            self._directory, f"the required file {candidates[0]} is missing."
        )

    def _find_tests_directories(self, step_directory: Path) -> tuple[str, ...]:
        script = self._require_file(step_directory / "tests/test.sh", Path("tests/test.sh"))
        if b"\r\n" in script.read_bytes()[:200]:
            raise files.make_file_error(
                script, "bash cannot run a script with CRLF line endings. Convert them to LF."
            )
        names = dict.fromkeys(("tests", str(step_directory / "tests")))
        return tuple(name for name in names if (self._directory / name).is_dir())

    def _find_solution(self, step: StepSection, step_directory: Path) -> Solution | None:
        name = step_directory / "solution"
        if not (self._directory / name).is_dir():
            name = Path("solution")
        if not (self._directory / name / "solve.sh").is_file():
            return None
        try:
            env_vars = self._expand_env_vars(self._settings.solution.env)
        except ScenarioError as error:  # An agent can attempt the task without these variables.
            self._solution_error = str(error)
            return None
        timeout = step.agent.timeout_sec or self._settings.agent.timeout_sec or _DEFAULT_TIMEOUT
        return Solution(str(name), {"DEBIAN_FRONTEND": "noninteractive"} | env_vars, timeout)

    def _read_step(self, step: StepSection, image_has_tests: bool) -> HarborStep:
        task, directory = self._settings, Path("steps", step.name) if step.name else Path()
        _check_instruction(self._require_file(directory / "instruction.md"))
        return HarborStep(
            name=step.name,
            directory=str(directory),
            tests_directories=() if image_has_tests else self._find_tests_directories(directory),
            grader_user=step.verifier.user or task.verifier.user,
            grader_env_vars=self._expand_env_vars(task.verifier.env | step.verifier.env),
            grader_timeout=(
                step.verifier.timeout_sec or task.verifier.timeout_sec or _DEFAULT_TIMEOUT
            ),
            solution=self._find_solution(step, directory),
            agent_user=step.agent.user or task.agent.user,
            health_check=_convert_health_check(step.healthcheck),
            collect_commands=tuple(
                CollectCommand(hook.command, hook.user, hook.timeout_sec, hook.service)
                for hook in (*task.verifier.collect, *step.verifier.collect)
            ),
            artifacts=tuple(
                Artifact(artifact.source, tuple(artifact.exclude), artifact.service)
                for artifact in (*task.artifacts, *step.artifacts)
            ),
            min_rewards=tuple(step.min_reward.items()),
            agent_timeout=step.agent.timeout_sec or task.agent.timeout_sec,
        )

    def _check_service_names(self, step: HarborStep, environment: HarborEnvironment) -> None:
        services = environment.compose.services if environment.compose else {}
        names = [command.service for command in step.collect_commands]
        for name in (*names, *(artifact.service for artifact in step.artifacts)):
            if name and name not in services:
                raise files.make_file_error(
                    self._toml_path,
                    f"an artifact or a collect command names the service {name!r:.80}, which "
                    f"environment/{harbor_compose.COMPOSE_FILE} does not define.",
                )

    def read_task(self) -> HarborTask:
        settings = self._settings
        environment = self._read_environment(settings.environment, "environment")
        steps, separate_verifiers = [], {}
        for index, section in enumerate(settings.steps or [StepSection.model_construct(name="")]):
            if verifier := self._read_separate_verifier(section):
                separate_verifiers[index] = verifier
            steps.append(self._read_step(section, bool(verifier and verifier.has_tests)))
            self._check_service_names(steps[-1], environment)
        return HarborTask(
            name=get_task_name(self._directory),
            directory=self._directory.resolve(),
            environment=environment,
            health_check=_convert_health_check(settings.environment.healthcheck),
            steps=steps,
            separate_verifiers=separate_verifiers,
            reward_strategy=settings.multi_step_reward_strategy,
            solution_error=self._solution_error,
        )


def read_task(directory: Path, env_vars: Mapping[str, str]) -> HarborTask:
    """Load and validate one task.

    Args:
        directory: The directory that contains task.toml.
        env_vars: The values for `${NAME}` references.

    Raises:
        ScenarioError: The task is invalid or uses an unsupported feature.
    """
    return _TaskReader(directory, env_vars).read_task()


def _find_task_directories(directory: Path) -> list[Path]:
    """Return `directory` if it is a task, and otherwise its subdirectories that are tasks."""
    if (directory / "task.toml").exists():
        return [directory]
    if not (toml_paths := sorted(directory.glob("[!.]*/task.toml"))):
        raise files.make_file_error(
            directory, "there is no task.toml in this directory or its direct subdirectories."
        )
    return [path.parent for path in toml_paths]


def make_duplicate_error(name: str, first_source: object, second_source: object) -> ScenarioError:
    return ScenarioError(
        escape_controls(
            f"two tasks are named {name!r}: {first_source} and {second_source}. A task is named "
            "after its directory, so rename one, or link to it under another name."
        )
    )


def read_tasks(
    directories: Sequence[Path],
    env_vars: Mapping[str, str],
    check_task: Callable[[HarborTask], None] = lambda task: None,
) -> tuple[list[HarborTask], dict[str, str]]:
    """Return the valid tasks in `directories`, and the error of each invalid one by task name.

    A task is also invalid if `check_task` raises ScenarioError for it.

    Raises:
        ScenarioError: No task is valid, or two tasks have the same name.
    """
    directories_by_name: dict[str, Path] = {}
    for path in chain.from_iterable(map(_find_task_directories, directories)):
        if (name := get_task_name(path)) in directories_by_name:
            raise make_duplicate_error(name, directories_by_name[name], path)
        directories_by_name[name] = path
    tasks, errors = [], {}
    for name, task_directory in directories_by_name.items():
        try:
            check_task(task := read_task(task_directory, env_vars))
            tasks.append(task)
        except ScenarioError as error:
            errors[name] = str(error)
    if not tasks:
        raise ScenarioError("\n".join(list(errors.values())[:_MAX_REPORTED_ERRORS]))
    return tasks, errors
