"""Runs the command of one Compose service, and its health check until that has passed."""

import contextlib
import math
import os
import select
import signal
import time

from agentenv_guest.tasks.compose.spec import COMPLETION_TIMEOUT, HEALTHY, STARTED, ServiceSpec
from agentenv_guest.tasks.container.capture import read_log_tail
from agentenv_guest.tasks.container.children import ContainerProcess
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.idle_detector import POLL_INTERVAL, IdleDetector
from agentenv_guest.tasks.container.process_setup import ProcessSpec

_MIN_PROBE_DELAY, _MAX_PROBE_DELAY = 0.02, 1.0
_PROBE_DELAY_FRACTION = 0.2  # Of the time since the service started.
_MAX_PROBE_OUTPUT_BYTES = 500
_MAX_LOG_BYTES = 64 << 10


class ServiceError(OSError):
    """A service did not start, become healthy or keep running. The message includes its log."""

    def __init__(self, service_name: str, message: str) -> None:
        super().__init__(f"the service `{service_name}` {message}")
        self.service_name = service_name


def _has_exited(process: ContainerProcess) -> bool:
    poller = select.poll()
    poller.register(process.pidfd, select.POLLIN)
    return bool(poller.poll(0))


class Service:
    """A service's state. `update` advances it, and never blocks on the service.

    Docker probes once per `interval`, which would delay every reset. So further probes run in
    between. Only those that Docker would have run count as failures.

    Attributes:
        is_job: Whether it must complete before another service starts.
        exit_code: That of its command, once `update` has seen it exit.
    """

    def __init__(self, name: str, spec: ServiceSpec, container: Container, is_job: bool) -> None:
        self.name, self.spec, self.container, self.is_job = name, spec, container, is_job
        self.is_started = self.is_healthy = False
        self.exit_code: int | None = None
        self.start_time = 0.0
        self._log_fd = container.create_log_file()
        self._process: ContainerProcess | None = None
        self._probe_log_fd = container.create_log_file() if spec.health_probe else -1
        self._probe_process: ContainerProcess | None = None
        self._probe_start_time = self._counted_probe_end_time = 0.0
        self._probe_deadline = math.inf  # When the running probe times out, or the next starts.
        self._failure_count = 0
        self._idle_detector: IdleDetector | None = None  # Set while it stands in for a probe.

    def read_log(self) -> str:
        return read_log_tail(self._log_fd, _MAX_LOG_BYTES)

    def create_error(self, reason: str) -> ServiceError:
        log = read_log_tail(self._log_fd).rstrip()
        message = f"{reason}. " + (f"Its log ends with:\n{log}" if log else "Its log is empty.")
        if refused_hosts := self.container.network.get_refused_hosts():
            message += f"\nIt was refused {', '.join(refused_hosts)}: see allowed_domains."
        return ServiceError(self.name, message)

    def _start_process(self, argv: list[str], log_fd: int) -> ContainerProcess:
        user = self.spec.container.user
        return self.container.start_process(ProcessSpec(argv, {1: log_fd, 2: log_fd}, user))

    def start(self) -> None:
        self.is_started = True
        if self.spec.argv:
            try:
                self._process = self._start_process(self.spec.argv, self._log_fd)
            except OSError as error:
                raise self.create_error(f"cannot run {self.spec.argv[0]!r}: {error}") from None
        self.start_time = self._counted_probe_end_time = time.monotonic()
        if self.spec.health_probe:
            self._probe_deadline = self.start_time + _MIN_PROBE_DELAY
        elif self._process and not self.is_job:
            self._idle_detector = IdleDetector(self.container)
            self._probe_deadline = self.start_time

    def skip(self) -> None:
        """Mark a job as completed without running it."""
        self.is_started = self.is_healthy = True
        self.exit_code = 0

    def stop(self) -> None:
        """Kill the container's processes. Unless it is a completed job, it can start again."""
        is_completed = self.is_job and self.poll_exit_code() == 0
        self.container.kill_processes()
        for process in filter(None, (self._process, self._probe_process)):
            self.container.remove_process(process)
        self._process = self._probe_process = self._idle_detector = None
        if not is_completed:
            self.is_started = self.is_healthy = False
            self.exit_code, self._failure_count, self._probe_deadline = None, 0, math.inf

    def meets_condition(self, condition: str) -> bool:
        if condition == STARTED:
            return self.is_started and not self._idle_detector
        return self.is_healthy if condition == HEALTHY else self.exit_code == 0

    def is_ready(self) -> bool:
        if self.is_job:
            return self.exit_code == 0
        return self.is_healthy if self.spec.health_probe else self.meets_condition(STARTED)

    def list_pidfds(self) -> list[int]:
        """Return the descriptors whose readiness, like `get_deadline`, calls for an `update`."""
        return [process.pidfd for process in (self._process, self._probe_process) if process]

    def get_deadline(self) -> float:
        is_running_job = self.is_job and self._process
        job_deadline = self.start_time + COMPLETION_TIMEOUT if is_running_job else math.inf
        return min(job_deadline, self._probe_deadline)

    def poll_exit_code(self) -> int | None:
        if self._process and _has_exited(self._process):
            process, self._process = self._process, None
            self.exit_code = self.container.remove_process(process)
        return self.exit_code

    def update(self) -> None:
        """Collect what has exited, and start a probe if one is due, or raise ServiceError."""
        exit_code = self.poll_exit_code()
        if exit_code or (exit_code == 0 and self.spec.health_probe and not self.is_healthy):
            raise self.create_error(f"exited with status {exit_code}")
        if (
            self.is_job
            and self._process
            and time.monotonic() > self.start_time + COMPLETION_TIMEOUT
        ):
            raise self.create_error(f"did not complete within {COMPLETION_TIMEOUT:g} s")
        is_due = time.monotonic() >= self._probe_deadline
        if self._probe_process:
            if (has_exited := _has_exited(self._probe_process)) or is_due:
                self._collect_probe(self._probe_process, has_exited)
        elif is_due and self._idle_detector:
            self._probe_deadline = time.monotonic() + POLL_INTERVAL
            if self._idle_detector.poll():
                self._idle_detector, self._probe_deadline = None, math.inf
        elif is_due:
            self._start_probe()

    def _start_probe(self) -> None:
        assert self.spec.health_probe is not None
        os.ftruncate(self._probe_log_fd, 0)
        self._probe_start_time = time.monotonic()
        self._probe_deadline = self._probe_start_time + self.spec.health_probe.timeout
        try:
            self._probe_process = self._start_process(
                self.spec.health_probe.argv, self._probe_log_fd
            )
        except OSError as error:
            self._record_failure(f"cannot be run: {error}")

    def _collect_probe(self, process: ContainerProcess, has_exited: bool) -> None:
        if not has_exited:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        self._probe_process = None
        if (exit_code := self.container.remove_process(process)) == 0:
            self.is_healthy, self._probe_deadline = True, math.inf
            return
        outcome = f"exited with status {exit_code}" if has_exited else "timed out"
        output = read_log_tail(self._probe_log_fd, _MAX_PROBE_OUTPUT_BYTES).strip()
        self._record_failure(f"{outcome} ({output})" if output else outcome)

    def _record_failure(self, outcome: str) -> None:
        probe, now = self.spec.health_probe, time.monotonic()
        assert probe is not None
        start_period_end = self.start_time + probe.start_period
        counted_time = max(self._counted_probe_end_time + probe.interval, start_period_end)
        if self._probe_start_time >= counted_time:
            self._failure_count += 1
            self._counted_probe_end_time, counted_time = now, now + probe.interval
        if self._failure_count >= probe.retries:
            raise self.create_error(f"is unhealthy: its health check {outcome}")
        delay = max(_MIN_PROBE_DELAY, _PROBE_DELAY_FRACTION * (now - self.start_time))
        self._probe_deadline = min(now + min(delay, _MAX_PROBE_DELAY), counted_time)
