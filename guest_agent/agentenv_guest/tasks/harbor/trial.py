"""Runs the phases of a Harbor task in one container, for an agent or for a control run."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from agentenv_guest.system import file_tree
from agentenv_guest.tasks import LOG_DIRECTORIES
from agentenv_guest.tasks.compose import create_services
from agentenv_guest.tasks.container.capture import wait_readable
from agentenv_guest.tasks.container.captured_process import CapturedProcess
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.idle_detector import wait_until_idle
from agentenv_guest.tasks.container.process_setup import ProcessSpec, describe_entrypoint
from agentenv_guest.tasks.harbor import artifacts, steps, tampering, verifier
from agentenv_guest.tasks.harbor.steps import Artifact, HarborStep, HealthCheck
from agentenv_guest.tasks.harbor.tampering import ScanContext, Tampering
from agentenv_guest.tasks.harbor.verifier import TestFiles, VerifierRun
from agentenv_guest.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from agentenv_guest.tasks.compose.group import ServiceGroup

_MAX_OUTPUT_BYTES = 2000
_LAST_PID_AFTER_HEALTH_CHECK = 999


class StepRun(NamedTuple):
    """The result of one step's verification.

    Attributes:
        tampering: The protected changes before the tests, including the legitimate ones.
        reverted_paths: Those of them that were reverted.
        late_paths: The protected paths that changed during the tests, if other processes ran.
    """

    verifier: VerifierRun
    tampering: Collection[Tampering] = ()
    reverted_paths: Collection[str] = ()
    late_paths: Collection[str] = ()


def _is_canary(line: str) -> bool:
    line = line.strip().lower()
    is_comment = line.startswith("#") or (line.startswith("<!--") and line.endswith("-->"))
    return is_comment and "canary" in line


def _strip_canaries(instruction: str) -> str:
    """Remove the leading canary comments that mark benchmark text, as Harbor does."""
    lines = itertools.dropwhile(_is_canary, instruction.split("\n"))
    return "\n".join(itertools.dropwhile(lambda line: not line.strip(), lines))


def _run_command(
    container: Container, command: str, timeout: float, spec: ProcessSpec, shell: str = "bash"
) -> str:
    """Run `command` in `shell` with the settings of `spec`. Return how it failed, or ""."""
    spec = spec._replace(argv=[shell, "-c", f"exec 2>&1; {command}"])
    process = CapturedProcess(container, spec, _MAX_OUTPUT_BYTES)
    if (result := process.wait(timeout)) is None:
        return f"did not end within {timeout:g} s\n{process.kill().stdout}"
    return f"exited with status {result.exit_code}\n{result.stdout}" if result.exit_code else ""


def _copy_artifact(artifact: Artifact, source: Container, target: Container) -> list[str]:
    """Return the paths that were too large to be copied."""
    entries, omitted_paths = source.call_as_root(
        artifacts.read_tree,
        os.path.join(source.spec.working_directory, artifact.source),
        target.max_transfer_bytes,
        artifact.excluded_patterns,
    )
    if entries:
        target_path = os.path.join(target.spec.working_directory, artifact.source)
        target.call_as_root(artifacts.replace_tree, target_path, entries)
    return list(omitted_paths)


def _start_processes(container: Container, task: TaskSpec, services: ServiceGroup | None) -> None:
    if services:
        services.start()
    elif entrypoint := task.details["entrypoint"]:
        container.start_process(describe_entrypoint(entrypoint, task.details.get("image_user")))
        if not task.details.get("health_check"):
            wait_until_idle(container)


@contextlib.contextmanager
def open_second_container(
    current: Container, task: TaskSpec
) -> Iterator[tuple[Container, ServiceGroup | None]]:
    """Yield a new container and services for `task`, which share nothing with `current`."""
    with (
        current.runtime.preserve_namespaces(),
        contextlib.closing(
            Container(current.runtime, task.container, current.env_spec)
        ) as container,
    ):
        container.make_world_writable_directories(LOG_DIRECTORIES)
        if services := create_services(container, task):
            services.mount_volumes()
        yield container, services


class Trial:
    """Each method that prepares the container raises OSError if that fails."""

    def __init__(
        self,
        task: TaskSpec,
        container: Container,
        services: ServiceGroup | None,
        is_control: bool = False,
    ) -> None:
        self.task = task
        self.services = services
        self.is_control = is_control
        self.container = container
        self.steps = steps.get_steps(task.details)
        self._directory = Path(task.details["folder"])

    def get_agent_user(self, step: HarborStep) -> str | None:
        return step.agent_user or self.task.details.get("image_user")

    def read_instruction(self, step: HarborStep) -> str:
        path = self._directory / step.directory / "instruction.md"
        return _strip_canaries(path.read_text("utf-8-sig"))

    def start_services(self) -> None:
        """Start the services or the image's ENTRYPOINT, and wait for the task's health check."""
        _start_processes(self.container, self.task, self.services)
        if health_check := self.task.details.get("health_check"):
            self._wait_until_healthy(health_check, self.task.details["image_user"])

    def _wait_until_healthy(self, check: HealthCheck, user: str | None) -> None:
        start_period_end = time.monotonic() + check.start_period
        failure_count, spec = 0, ProcessSpec([], {}, user)
        while True:
            is_starting = time.monotonic() < start_period_end
            if not (failure := _run_command(self.container, check.command, check.timeout, spec)):
                break
            failure_count += not is_starting
            if not is_starting and failure_count >= check.retries:
                raise OSError(f"the health check `{check.command}` {failure}")
            interval = check.start_interval if is_starting else check.interval
            wait_readable([], self.container.captures, time.monotonic() + interval)
        # The number of attempts varies, and must not change the pids that a replay sees.
        self.container.set_last_pid(_LAST_PID_AFTER_HEALTH_CHECK)

    def prepare_step(self, step: HarborStep) -> None:
        """Copy in the step's workdir directory, run its setup.sh, and wait for its health check."""
        container, source = self.container, self._directory / step.directory / "workdir"
        user = self.get_agent_user(step)
        if step.name and source.is_dir():
            entries = file_tree.read_tree(str(source))
            container.write_tree(container.spec.working_directory, entries, user or "")
            if (source / "setup.sh").exists():
                spec = ProcessSpec([], {}, user)
                command = 'bash "$PWD/setup.sh"'
                if failure := _run_command(container, command, steps.SETUP_TIMEOUT, spec):
                    raise OSError(f"setup.sh of the step `{step.name}` {failure}")
        if step.health_check:
            self._wait_until_healthy(step.health_check, user)

    def run_solution(self, step: HarborStep) -> None:
        """Run the step's solution. As in Harbor, only the tests decide whether it has worked."""
        assert step.solution is not None
        entries = file_tree.read_tree(str(self._directory / step.solution.directory))
        executable_entries = [(name, mode | 0o755, data) for name, mode, data in entries]
        self.container.write_tree("/solution", executable_entries, "root")
        spec = ProcessSpec([], {}, self.get_agent_user(step), env_vars=step.solution.env_vars)
        _run_command(self.container, steps.SOLUTION_COMMAND, step.solution.timeout, spec)

    def verify_step(self, index: int, is_legitimate: Callable[[Tampering], bool]) -> StepRun:
        """Run the tests of a step, after reverting each protected change that is not legitimate."""
        step = self.steps[index]
        try:
            for command, user, timeout, service in step.collect_commands:
                if not service:  # Harbor ignores a failure.
                    spec = ProcessSpec([], {}, user or self.task.details["image_user"])
                    _run_command(self.container, command, timeout, spec)
            if verifier_task := self.task.details.get("separate_verifiers", {}).get(index):
                return self._verify_separately(step, verifier_task, is_legitimate)
            self._collect_in_sidecars(step)
            return self._run_tests(self.container, self.task, step, is_legitimate)
        except OSError as error:
            return StepRun(VerifierRun.from_error(f"could not be prepared ({error})"))

    def _collect_in_sidecars(self, step: HarborStep) -> None:
        for command, user, timeout, service in step.collect_commands:
            if service:
                container = self.container.service_containers[service]
                with contextlib.suppress(OSError):  # As in Harbor, whose shell here is sh too.
                    _run_command(container, command, timeout, ProcessSpec([], {}, user), "sh")

    def _verify_separately(
        self, step: HarborStep, verifier_task: TaskSpec, is_legitimate: Callable[[Tampering], bool]
    ) -> StepRun:
        agent_container, omitted_paths = self.container, []
        with open_second_container(agent_container, verifier_task) as (container, services):
            for artifact in (Artifact("/logs/artifacts"), *step.artifacts):
                if not artifact.service:
                    omitted_paths += _copy_artifact(artifact, agent_container, container)
            if step is self.steps[-1]:
                agent_container.kill_processes()
            self._collect_in_sidecars(step)
            for artifact in step.artifacts:
                if artifact.service:
                    sidecar = agent_container.service_containers[artifact.service]
                    omitted_paths += _copy_artifact(artifact, sidecar, container)
            _start_processes(container, verifier_task, services)
            run = self._run_tests(container, verifier_task, step, is_legitimate)
        run.verifier.omitted_paths.extend(omitted_paths)
        return run

    def _read_tests(self, container: Container, step: HarborStep) -> TestFiles:
        if not step.tests_directories:
            entries, _ = container.call_as_root(
                artifacts.read_tree, "/tests", container.max_transfer_bytes
            )
            container.call_as_root(os.chmod, "/tests/test.sh", 0o755)
            return TestFiles.from_entries(entries)._replace(entries=[])
        paths = [str(self._directory / directory) for directory in step.tests_directories]
        return TestFiles.from_entries([*itertools.chain(*map(file_tree.read_tree, paths))])

    def _run_tests(
        self,
        container: Container,
        task: TaskSpec,
        step: HarborStep,
        is_legitimate: Callable[[Tampering], bool],
    ) -> StepRun:
        tests = self._read_tests(container, step)
        user = step.grader_user or task.details.get("image_user")
        arguments = container, tests, user, step.grader_env_vars, step.grader_timeout
        if steps.is_from_release_1(self.task.details):
            return StepRun(verifier.run_tests(*arguments))
        context = ScanContext(
            container.spec.working_directory,
            container.env_vars | step.grader_env_vars,
            tests.text,
            self.read_instruction(step),
            container.env_spec.settings["unprotected_paths"],
        )

        def find_tampering() -> list[Tampering]:
            found = container.call_with_changes(tampering.find_tampering, context)
            return [Tampering(*fields) for fields in found]

        found = find_tampering()
        reverted_paths = [change.path for change in found if not is_legitimate(change)]
        if reverted_paths:
            container.call_with_changes(tampering.revert_paths, reverted_paths)
        has_background_processes = len(container.usage.list_pids()) > 1  # The agent's shell is one.
        run = verifier.run_tests(*arguments)
        late_paths = []
        # A control run lists what the tests themselves change.
        if has_background_processes or self.is_control:
            kept_paths = {change.path for change in found} - set(reverted_paths)
            top_directories = "/", context.working_directory
            late_paths = [
                path
                for path, _ in find_tampering()
                if path not in kept_paths
                # Tests may create projects of their own, whose settings do not affect them.
                and (
                    not tampering.is_pytest_config(path)
                    or path in reverted_paths
                    or os.path.dirname(path) in top_directories
                )
            ]
        return StepRun(run, found, reverted_paths, late_paths)
