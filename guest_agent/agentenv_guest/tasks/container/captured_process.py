"""Runs a container process, such as a grader, and captures its stdout and stderr."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from agentenv_guest.runtime.cancellation import RequestCancelled
from agentenv_guest.tasks.container.capture import OutputCapture, wait_readable
from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.process_setup import ProcessSpec


class CapturedResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


class CapturedProcess:
    """A process whose output is captured. Its background children outlive a normal exit."""

    def __init__(
        self,
        container: Container,
        process_spec: ProcessSpec,
        max_output_bytes: int,
        pre_exec: Callable[[], object] = lambda: None,
    ) -> None:
        """Start the process, or raise OSError. Descriptors 1 and 2 are replaced."""
        self._container = container
        self._stdout = OutputCapture(max_output_bytes)
        self._stderr = OutputCapture(max_output_bytes)
        container.captures.update((self._stdout, self._stderr))
        fds = {**process_spec.fds, 1: self._stdout.write_fd, 2: self._stderr.write_fd}
        try:
            self._process = container.start_process(process_spec._replace(fds=fds), pre_exec)
        finally:
            self._stdout.close_writer()
            self._stderr.close_writer()

    def wait(self, timeout: float) -> CapturedResult | None:
        """Return the result, or None if the process is still running after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        try:
            ready_fd = wait_readable([self._process.pidfd], self._container.captures, deadline)
        except RequestCancelled:
            self.kill()
            raise
        return None if ready_fd is None else self._collect_result()

    def kill(self) -> CapturedResult:
        """Kill the process group, and return the result."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        return self._collect_result()

    def _collect_result(self) -> CapturedResult:
        exit_code = self._container.remove_process(self._process)
        return CapturedResult(exit_code, self._stdout.take_text(), self._stderr.take_text())
