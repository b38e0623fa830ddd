"""Grades an agent's episode of a Harbor task, step by step.

Whether an episode counts is decided by control runs, and never by the episode's reward.
"""

import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from agentenv_guest.system import file_tree
from agentenv_guest.system.file_tree import TreeEntry
from agentenv_guest.tasks import grading
from agentenv_guest.tasks.base import BrokenTaskError, EpisodeResult
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.harbor import artifacts, controls, rewards, steps
from agentenv_guest.tasks.harbor.controls import ControlRuns
from agentenv_guest.tasks.harbor.steps import HarborStep
from agentenv_guest.tasks.harbor.tampering import Tampering
from agentenv_guest.tasks.harbor.trial import StepRun, Trial

_MAX_REPORTED_PATHS = 100


@dataclass
class EpisodeProgress:
    """The results of the steps so far. Saves contain the field names, so they are fixed."""

    step_rewards: list[dict[str, float]] = field(default_factory=list)
    grader_output: str = ""
    refused_hosts: list[str] = field(default_factory=list)
    ignored_changes: list[str] = field(default_factory=list)
    omitted_files: list[str] = field(default_factory=list)
    verifier_entries: list[TreeEntry] = field(default_factory=list)
    is_finished: bool = False

    @classmethod
    def load(cls, values: dict[str, Any] | None) -> EpisodeProgress:
        return cls(**(values or {}))

    def dump(self) -> dict[str, Any]:
        return vars(self)


def _format_paths(paths: Iterable[str]) -> list[str]:
    valid_paths = {os.fsencode(path).decode(errors="replace") for path in paths}
    return sorted(valid_paths)[:_MAX_REPORTED_PATHS]


def _format_mcp_servers(servers: list[dict[str, Any]]) -> str:
    """Return the text to append to an instruction, as Harbor's terminal agent does."""
    text = "\n\nMCP servers that are available for this task:\n"
    for server in servers:
        if server["transport"] == "stdio":
            address = f"command: {' '.join([server['command'], *server['args']])}"
        else:
            address = f"url: {server['url']}"
        headers = "".join(f", header {name}: {value}" for name, value in server["headers"].items())
        text += f"- {server['name']}: {server['transport']} transport, {address}{headers}\n"
    return text


def _describe_missing_reward(run: StepRun, files: rewards.RewardFiles) -> str:
    """Return why `files` has no valid reward, or "" if it has one."""
    process = run.verifier.process
    try:
        rewards.parse_rewards(files)
    except ValueError as error:
        return "; ".join([process.error or str(error), *process.limit_notes])
    return ""


class HarborEpisode:
    def __init__(
        self,
        trial: Trial,
        progress: EpisodeProgress,
        discard_container: Callable[[], Container],
    ) -> None:
        """`discard_container` replaces the env's container with an empty one, and returns that."""
        self._discard_container = discard_container
        self._task = trial.task
        self._trial = trial
        self._controls = ControlRuns(self._trial)
        self.progress = progress

    @property
    def current_step(self) -> HarborStep:
        all_steps = self._trial.steps
        return all_steps[min(len(self.progress.step_rewards), len(all_steps) - 1)]

    def get_agent_user(self) -> str | None:
        return self._trial.get_agent_user(self.current_step)

    def read_instruction(self) -> str:
        instruction = self._trial.read_instruction(self.current_step)
        if servers := self._task.details.get("mcp_servers"):
            return instruction.rstrip() + _format_mcp_servers(servers)
        return instruction

    def start(self) -> str:
        """Prepare the first step and return its instruction, or raise BrokenTaskError."""
        try:
            self._trial.start_services()
            self._trial.prepare_step(self.current_step)
        except OSError as error:
            raise BrokenTaskError(self._task, f"it cannot be started: {error}") from None
        return self.read_instruction()

    def submit_step(self) -> EpisodeResult | None:
        """Grade the current step. Return the episode's result, or None if another step follows.

        Raises:
            BrokenTaskError: The control runs show that the task cannot be graded.
        """
        progress, step = self.progress, self.current_step
        index = len(progress.step_rewards)
        if error := self._grade_step(index):
            return self._finish(error, failed_index=index)
        step_rewards = progress.step_rewards[-1]
        is_below_minimum = any(
            step_rewards.get(key, -math.inf) < minimum for key, minimum in step.min_rewards
        )
        if is_below_minimum or index + 1 == len(self._trial.steps):
            return self._finish()
        try:
            self._trial.prepare_step(self.current_step)
        except OSError as setup_error:
            # A setup may depend on the earlier steps, so only a solution can show it to be broken.
            failed_index = index + 1 if self._controls.has_solution else None
            return self._finish(f"could not be prepared ({setup_error})", failed_index)
        return None

    def _grade_step(self, index: int) -> str:
        """Add the step's results to `progress`. Return why it has no reward, or ""."""
        progress, control_runs = self.progress, self._controls

        def is_legitimate(change: Tampering) -> bool:
            runs = control_runs.get_runs(with_solution=True) if control_runs.has_solution else []
            return any(change.key == key for run in runs for _, key in run.tampering) or any(
                change.path in run.late_paths for run in runs[:index]
            )

        run = self._trial.verify_step(index, is_legitimate)
        process, evidence = run.verifier.process, run.verifier.evidence
        files = evidence.files
        if not steps.is_from_release_1(self._task.details):
            files = evidence.select_authentic_files(
                lambda: control_runs.get_graded_run(index).verifier.evidence
            )
        progress.ignored_changes += run.reverted_paths
        progress.ignored_changes += [
            f"{rewards.VERIFIER_DIRECTORY}/{name}"
            for name, text in evidence.files.items()
            if files.get(name) != text
        ]
        progress.grader_output += process.output
        progress.refused_hosts = sorted({*progress.refused_hosts, *process.refused_hosts})
        progress.omitted_files += run.verifier.omitted_paths
        progress.verifier_entries = run.verifier.entries
        if error := _describe_missing_reward(run, files):
            return error
        if run.late_paths:
            control_paths = control_runs.get_graded_run(index).late_paths
            expected_names = set(map(os.path.basename, control_paths))
            if paths := _format_paths(
                path for path in run.late_paths if os.path.basename(path) not in expected_names
            ):
                progress.ignored_changes += paths
                return f"was not trusted, because {paths[0]} changed while it ran"
        progress.step_rewards.append(rewards.parse_rewards(files))
        return ""

    def _isolate_controls(self) -> None:
        """Free the agent's resources, so that it cannot make a control run fail."""
        container = self._trial.container
        is_kept = not container.is_crowding_others()  # Kept files can be fetched as artifacts.
        try:
            container.kill_processes()
        except OSError:
            is_kept = False
        if not is_kept:
            self._trial.container = self._discard_container()
        self._controls.is_isolated = True

    def _check_gradable(self, failed_index: int | None) -> None:
        """Raise BrokenTaskError if the control runs fail for the reason that this episode did."""
        checks_network = self.progress.refused_hosts and self._controls.has_solution
        if failed_index is None and not checks_network:
            return
        self._isolate_controls()
        failed_runs = [
            run
            for run in (self._controls.get_runs(with_solution=True) if checks_network else [])
            if run.verifier.process.refused_hosts and not controls.has_passed(run)
        ]
        if failed_index is not None and not failed_runs:
            run = self._controls.get_graded_run(failed_index)
            failed_runs = [run] if controls.get_reward(run) is None else []
        for run in failed_runs:
            process = run.verifier.process
            error = _describe_missing_reward(run, run.verifier.evidence.files)
            raise grading.create_grader_error(
                self._task, error, process.refused_hosts, process.output
            )

    def _close_services(self) -> dict[str, int | None]:
        """Return the exit code of each service that has failed during the episode.

        Raises:
            BrokenTaskError: One of them also fails without the agent.
        """
        if (services := self._trial.services) is None:
            return {}
        failed_services = services.list_failed_services()
        services.close_sidecars()
        exit_codes = {service.name: service.exit_code for service in failed_services}
        if failed_services:
            uptime = time.monotonic() - min(service.start_time for service in failed_services)
            self._isolate_controls()
            if failure := controls.find_service_failure(self._trial, list(exit_codes), uptime):
                raise BrokenTaskError(self._task, f"even with no action, {failure}")
        return exit_codes

    def _finish(self, error: str = "", failed_index: int | None = None) -> EpisodeResult:
        failed_services = self._close_services()
        self._check_gradable(failed_index)
        progress, all_steps = self.progress, self._trial.steps
        progress.is_finished = True
        step_rewards = list(progress.step_rewards)
        if error:  # The remaining steps count as 0, or breaking a grader would raise the mean.
            step_rewards += [{}] * (len(all_steps) - len(step_rewards))
        is_final = self._task.details.get("reward_strategy") == "final"
        counted = step_rewards[-1:] if is_final else step_rewards
        all_rewards = {
            key: sum(values.get(key, 0.0) for values in counted) / len(counted)
            for key in dict.fromkeys(key for values in counted for key in values)
        }
        info: dict[str, Any] = {"grader_output": progress.grader_output}
        if not steps.is_from_release_1(self._task.details):
            info["rewards"] = all_rewards
            optional_items = {
                "step_rewards": {
                    step.name: values
                    for step, values in zip(all_steps, step_rewards, strict=False)
                    if step.name
                },
                "ignored_changes": _format_paths(progress.ignored_changes),
                "failed_services": failed_services,
                "omitted_files": _format_paths(progress.omitted_files),
            }
            info |= {key: value for key, value in optional_items.items() if value}
        reward = sum(map(rewards.get_scalar_reward, counted)) / len(counted)
        return grading.build_result(reward, error, progress.refused_hosts, info)

    def get_verifier_tree(self, path: str) -> list[TreeEntry] | None:
        """Return what the last verifier wrote at `path`, or None if that is not one of its paths.

        Raises:
            OSError: The verifier did not write `path`, or the tree is too large for one reply.
        """
        relative_path = os.path.relpath(path, rewards.VERIFIER_DIRECTORY)
        if not self.progress.is_finished or relative_path.split("/")[0] == "..":
            return None
        if not (entries := artifacts.select_subtree(self.progress.verifier_entries, relative_path)):
            raise FileNotFoundError(f"the verifier's files do not include {path}")
        if file_tree.get_tree_size(entries) > file_tree.MAX_BYTES:
            raise OSError(f"{path} holds more than {file_tree.MAX_BYTES >> 20} MiB")
        return entries
