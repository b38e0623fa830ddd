"""Runs a grader, and attributes a grader failure to either the agent or the task."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from agentenv_guest.network.proxy_forwarder import get_proxy_env_vars
from agentenv_guest.tasks.base import BrokenTaskError, EpisodeResult, TaskEnv
from agentenv_guest.tasks.container.captured_process import CapturedProcess
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.process_setup import ProcessSpec, read_local_hosts
from agentenv_guest.tasks.spec import TaskSpec

_MAX_OUTPUT_BYTES = 8 << 10


class GraderProcessResult(NamedTuple):
    error: str  # Why the process has no valid result, worded to follow "the grader".
    exit_code: int
    stdout: str
    output: str  # stdout and stderr.
    refused_hosts: list[str]
    limit_notes: list[str]

    @classmethod
    def from_error(cls, error: str) -> GraderProcessResult:
        return cls(error, 0, "", "", [], [])


class GraderResult(NamedTuple):
    reward: float | None
    error: str  # Why `reward` is None, worded to follow "the grader".
    refused_hosts: list[str]
    output: str


def parse_reward(value: Any) -> float:
    """Return `value` as a finite float, or raise ValueError with a `GraderResult.error`."""
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if math.isfinite(reward := float(value)):
            return reward
    raise ValueError(f"gave the reward {value!r:.60}, which is no finite number")


def run_grader_process(
    container: Container,
    process_spec: ProcessSpec,
    timeout: float,
    pre_exec: Callable[[], object] = lambda: None,
) -> GraderProcessResult:
    """Run a grader once, under the grader's network policy.

    `pre_exec` is passed to `Container.start_process`.
    """
    try:
        forwarder = container.network.start_proxy_forwarder(for_grader=True)
        with contextlib.closing(forwarder):
            forwarder.set_allowed_hosts(container.env_spec.grader_allowed_hosts)
            proxy_env_vars = get_proxy_env_vars(
                forwarder.url,
                container.env_spec.grader_allowed_hosts,
                container.call_as_root(read_local_hosts),
            )
            env_vars = {**proxy_env_vars, **(process_spec.env_vars or {})}
            process_spec = process_spec._replace(env_vars=env_vars, is_grader=True)
            process = CapturedProcess(container, process_spec, _MAX_OUTPUT_BYTES, pre_exec)
            result = process.wait(timeout)
            error = f"did not end within {timeout:g} s" if result is None else ""
            result = result or process.kill()
            refused_hosts = forwarder.get_refused_hosts()
    except OSError as start_error:
        return GraderProcessResult.from_error(f"could not be started ({start_error})")
    output = result.stdout + result.stderr
    limit_notes = container.describe_reached_limits(result.exit_code, output)
    return GraderProcessResult(
        error, result.exit_code, result.stdout, output, refused_hosts, limit_notes
    )


def run_grader(
    env: TaskEnv, process_spec: ProcessSpec, timeout: float, read_reward: Callable[[str], float]
) -> GraderResult:
    """Run a grader in the env's container. `read_reward` parses its stdout or raises ValueError."""
    process = run_grader_process(env.container, process_spec, timeout)
    reward, error = None, process.error
    if not error:
        try:
            reward = read_reward(process.stdout)
        except ValueError as parse_error:
            error = "; ".join([str(parse_error), *process.limit_notes])
    return GraderResult(reward, error, process.refused_hosts, process.output)


def build_result(
    reward: float, error: str, refused_hosts: list[str], info: dict[str, Any]
) -> EpisodeResult:
    """Return the result of an episode that counts. `error` is a grader failure that it caused."""
    result = EpisodeResult(reward, info=info)
    if refused_hosts:
        reason = f"{result.failure_reason}, and was refused {', '.join(refused_hosts)}"
        result = EpisodeResult(reward, reason, info | {"refused_hosts": refused_hosts})
    if error:
        result = result._replace(failure_reason=f"after the agent's actions, the grader {error}")
    return result


def create_grader_error(
    task: TaskSpec, error: str, refused_hosts: list[str], output: str
) -> BrokenTaskError:
    """Return the error for a grader that also fails in a control run."""
    if refused_hosts:
        return BrokenTaskError(
            task,
            f"its grader was refused {', '.join(refused_hosts)}. To allow that, list the "
            'hosts in grader_allowed_domains, or set grader_network = "public"',
        )
    return BrokenTaskError(task, f"its grader {error}\n{output[-2000:]}")


def grade_with_control(env: TaskEnv, grade: Callable[[], GraderResult]) -> EpisodeResult:
    """Grade the episode. If that gives no reward, rerun the grader in a new container as a control.

    If the control run works, the agent broke the grader and the episode fails. An agent must not
    be able to turn a failure into a fault.

    Raises:
        BrokenTaskError: The control run fails too.
    """
    first = grade()
    if first.reward is None:
        env.start_episode()
        if (control := grade()).reward is None:
            raise create_grader_error(
                env.task, control.error, control.refused_hosts, control.output
            )
    info = {"grader_output": first.output}
    return build_result(first.reward or 0.0, first.error, first.refused_hosts, info)
