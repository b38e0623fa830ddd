"""Dispatches the host's frames to a sandbox's jobs, and checks the disk while programs run."""

import contextlib
from typing import Any

from agentenv_guest.protocol.frames import RawBytes
from agentenv_guest.protocol.sandbox_jobs import SESSION_ID, describe_command
from agentenv_guest.tasks.container.disk_limit import get_check_interval
from agentenv_guest.tasks.sandbox import calls
from agentenv_guest.tasks.sandbox.event_loop import EventLoop
from agentenv_guest.tasks.sandbox.jobs import FileJob, Job, JobContext, SocketJob, describe_error
from agentenv_guest.tasks.sandbox.process_job import ProcessJob
from agentenv_guest.tasks.sandbox.state import GuestSandbox


class GuestSession:
    def __init__(self, sandbox: GuestSandbox, loop: EventLoop) -> None:
        self._sandbox, self._loop = sandbox, loop
        self._jobs: dict[int, Job] = {}
        self._has_started_job = False

    def run(self) -> bool:
        """Serve jobs until the host suspends the session. Return whether files may have changed."""
        self._sandbox.continue_programs()
        self._has_started_job = self._sandbox.has_background_processes()
        if self._has_started_job:
            self._start_disk_checks()
        self._loop.send(SESSION_ID, ["running"])
        self._loop.run(self._handle_frame, self._splice_input)
        return self._has_started_job

    def adopt_processes(self) -> list[list[Any]]:
        """In a copy of a guest, close the jobs that only the original's caller can use.

        Returns:
            The job id, pid, command and terminal flag of each process that continues.
        """
        descriptions = []
        for job in list(self._jobs.values()):
            if isinstance(job, ProcessJob) and job.process:
                job.reset_streams()
                argv = describe_command(job.request.command)
                descriptions.append([job.id, job.pid, argv, bool(job.request.terminal_size)])
            else:
                job.close()
        return descriptions

    def _handle_frame(self, job_id: int, message: list[Any], raw: RawBytes) -> bool:
        if job_id == SESSION_ID:
            if message == ["suspend"]:
                return False
            self._loop.send(SESSION_ID, ["pong"])
            return True
        job = self._jobs.get(job_id)
        try:
            if job:
                job.handle_message(message, raw)
            elif message[0] == "start":
                self._start_job(job_id, *message[1:])
        except Exception as error:
            self._loop.send(job_id, describe_error(error))
            if job:
                job.close()
        return True

    def _splice_input(self, job_id: int, channel_fd: int, max_bytes: int) -> int:
        job = self._jobs.get(job_id)
        return job.splice_input(channel_fd, max_bytes) if isinstance(job, FileJob) else 0

    def _start_job(self, job_id: int, kind: str, window_bytes: int, *arguments: Any) -> None:
        self._has_started_job = True
        self._start_disk_checks()
        context = JobContext(job_id, window_bytes, self._loop, self._sandbox, self._jobs)
        if kind == "process":
            self._jobs[job_id] = ProcessJob(context, self._stop_disk_checks_if_idle, *arguments)
        elif kind == "file":
            self._jobs[job_id] = FileJob(context, *arguments)
        elif kind == "stream":
            connection = calls.STREAMS[arguments[0]](self._sandbox, *arguments[1:])
            self._jobs[job_id] = SocketJob(context, connection)
        else:
            result = calls.CALLS[arguments[0]](self._sandbox, *arguments[1:])
            self._loop.send(job_id, ["exit", result])
            self._loop.send(job_id, ["end_output"])

    def _start_disk_checks(self) -> None:
        if not self._loop.has_timer(self._check_disk):
            for disk_limit in self._sandbox.runtime.disk_checks:
                disk_limit.resume_counting()
            self._schedule_disk_check()

    def _stop_disk_checks_if_idle(self) -> None:
        """Idle time would otherwise count as run time, and cause a needless scan of the files."""
        if not self._sandbox.has_background_processes():
            self._loop.cancel_timer(self._check_disk)

    def _schedule_disk_check(self) -> None:
        if (headroom_bytes := self._sandbox.container.disk_limit.get_headroom_bytes()) is not None:
            self._loop.set_timer(self._check_disk, get_check_interval(headroom_bytes))

    def _check_disk(self) -> None:
        for disk_limit in list(self._sandbox.runtime.disk_checks):
            with contextlib.suppress(OSError):
                disk_limit.check(is_command_running=True)
        if self._sandbox.has_background_processes():
            self._schedule_disk_check()
