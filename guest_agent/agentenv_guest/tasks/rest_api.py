"""RestAPI-v0: each action is an HTTP request to a service that runs in the container."""

import contextlib
import os
import time
from typing import Any

from agentenv_guest.tasks import grading
from agentenv_guest.tasks.base import (
    MAX_TEXT_LENGTH,
    BrokenTaskError,
    EpisodeResult,
    Observation,
    TaskEnv,
    require_text,
)
from agentenv_guest.tasks.container.capture import read_log_tail, wait_readable
from agentenv_guest.tasks.container.process_setup import ProcessSpec
from agentenv_guest.tasks.container.runtime import ContainerRuntime
from agentenv_guest.tasks.fields import DiscreteField, TextField
from agentenv_guest.tasks.http_client import HttpRequestError, LoopbackHttpClient
from agentenv_guest.tasks.rest_actions import parse_action
from agentenv_guest.tasks.spec import TaskEnvSpec

# `date` would make every replay differ, and the others describe the connection, not the service.
_HIDDEN_HEADERS = {"date", "connection", "keep-alive", "transfer-encoding", "content-length"}
_READY_POLL_INTERVAL = 0.005
_MAX_LOG_BYTES = 1 << 20


def _make_message_observation(body: str) -> Observation:
    """Return an observation that is not an HTTP response, which status 0 indicates."""
    return {"body": body, "headers": "", "status": 0}


def _parse_last_line_reward(stdout: str) -> float:
    return grading.parse_reward(stdout.strip().rpartition("\n")[2])


class RestApiEnv(TaskEnv):
    def __init__(self, env_spec: TaskEnvSpec, runtime: ContainerRuntime) -> None:
        text = TextField(MAX_TEXT_LENGTH)
        super().__init__(
            env_spec, runtime, {"body": text, "headers": text, "status": DiscreteField(1000)}
        )

    def start_episode(self) -> Observation:
        container = self.replace_container()
        port = self.settings["port"]
        self._log_fd = container.create_log_file()
        self._client = LoopbackHttpClient(port, self.settings["max_output"])
        container.exit_stack.callback(self._client.close)
        self._env_vars = {"PORT": str(port), "TASK": self.task.name, "SEED": str(self.seed)}
        argv = ["sh", "-c", self.settings["service"]]
        fds = {1: self._log_fd, 2: self._log_fd}
        try:
            self._service = container.start_process(ProcessSpec(argv, fds, env_vars=self._env_vars))
        except OSError as error:
            raise BrokenTaskError(self.task, f"its service cannot be started: {error}") from None
        self._wait_until_ready()
        return _make_message_observation(self.task.details["goal"])

    def _wait_until_ready(self) -> None:
        timeout, path = self.settings["ready_timeout"], self.settings["ready"]
        deadline = time.monotonic() + timeout
        reason = f"within {timeout:g} s (ready_timeout)"
        pidfds = [self._service.pidfd]
        ready_request = parse_action({"path": path})
        while (now := time.monotonic()) < deadline:
            with contextlib.suppress(HttpRequestError):
                if self._client.send(ready_request, deadline - now).status < 400:
                    return
            if wait_readable(pidfds, set(), time.monotonic() + _READY_POLL_INTERVAL) is not None:
                pidfds = []  # After exit code 0, keep polling: the service may have daemonized.
                if exit_code := self._service.kill_and_reap():
                    reason = f"but exited with status {exit_code}"
                    break
        log_tail = read_log_tail(self._log_fd)
        raise BrokenTaskError(
            self.task, f"its service did not answer GET {path} {reason}\n{log_tail}"
        )

    def apply_action(self, action: Any) -> tuple[Observation, EpisodeResult | None]:
        if not isinstance(action, dict) and require_text(action).strip() == "submit":
            return _make_message_observation(""), self.grade_episode()
        timeout = min(self.settings["request_timeout"], self.clock.get_remaining_seconds())
        try:
            status, headers, body = self._client.send(parse_action(action), timeout)
        except HttpRequestError as error:
            has_time = self.clock.get_remaining_seconds() > 0
            reason = str(error) if has_time else self.clock.describe_timeout()
            notes = [reason, *self.container.describe_reached_limits(0, "")]
            return _make_message_observation("\n".join(f"[{note}]" for note in notes)), None
        if os.fstat(self._log_fd).st_size > _MAX_LOG_BYTES:
            os.ftruncate(self._log_fd, 0)
        lines = [f"{name}: {value}" for name, value in headers if name not in _HIDDEN_HEADERS]
        return {"body": body, "headers": "\n".join(lines), "status": status}, None

    def grade_episode(self) -> EpisodeResult:
        return grading.grade_with_control(self, self._run_grader)

    def _run_grader(self) -> grading.GraderResult:
        self._client.close()  # The service may handle only one connection at a time.
        argv = ["sh", "-c", self.task.details["grader"]]
        process_spec = ProcessSpec(argv, {}, env_vars=self._env_vars)
        timeout = self.settings["grader_timeout"]
        return grading.run_grader(self, process_spec, timeout, _parse_last_line_reward)
