"""Runs each slow job once, for any number of tasks that wait for its result."""

import math
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import cast

import anyio
from anyio.abc import TaskGroup

# A job outlives its last waiter by this long, so that a restarted guest finds it still running.
_ABANDON_TIMEOUT = 3.0


@dataclass
class _Job:
    cancel_scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    finished: anyio.Event = field(default_factory=anyio.Event)
    waiter_count: int = 0
    results: list[object] = field(default_factory=list)  # It has at most one.
    error: Exception | None = None


class SharedJobs[Key: Hashable, Result]:
    """Caches each key's result, or its error if that is a `permanent_error_type`."""

    def __init__(
        self, task_group: TaskGroup, permanent_error_type: type[Exception] | tuple[()] = ()
    ) -> None:
        self._task_group = task_group
        self._permanent_error_type = permanent_error_type
        self._jobs: dict[Key, _Job] = {}
        self._results: dict[Key, Result] = {}

    async def get_result(self, key: Key, compute: Callable[[], Awaitable[Result]]) -> Result:
        """Return the result for `key`. Start `compute` unless a job for `key` is running."""
        while key not in self._results:
            if (job := self._jobs.get(key)) is None:
                job = self._jobs[key] = _Job()
                self._task_group.start_soon(self._run_job, key, job, compute)
            job.waiter_count += 1
            job.cancel_scope.deadline = math.inf
            try:
                await job.finished.wait()
            finally:
                job.waiter_count -= 1
                if not job.waiter_count:
                    job.cancel_scope.deadline = anyio.current_time() + _ABANDON_TIMEOUT
            if job.error:
                raise job.error.with_traceback(None)
            if job.results:  # Another waiter may already have called `forget_result`.
                return cast(Result, job.results[0])
        return self._results[key]

    def forget_result(self, key: Key) -> None:
        """Have the next call for `key` start a job, unless one is running."""
        self._results.pop(key, None)
        if (job := self._jobs.get(key)) and job.finished.is_set():
            del self._jobs[key]

    async def _run_job(self, key: Key, job: _Job, compute: Callable[[], Awaitable[Result]]) -> None:
        try:
            with job.cancel_scope:
                self._results[key] = await compute()
                job.results.append(self._results[key])
        except Exception as error:
            job.error = error
        finally:
            if not isinstance(job.error, self._permanent_error_type):
                del self._jobs[key]
            job.finished.set()
