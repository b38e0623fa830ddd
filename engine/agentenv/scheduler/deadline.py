"""Tracks the timeout of a guest's oldest request. It is updated on ticks, never during a step."""

from collections.abc import Callable

# The latest progress report can precede the start of an env's step by an eighth of the timeout.
_PROGRESS_TIMEOUT_FACTOR = 1.125


class RequestDeadline:
    def __init__(self, get_cpu_wait_seconds: Callable[[], float]) -> None:
        """Create a deadline. `get_cpu_wait_seconds` returns the guest's total run queue time."""
        self._get_cpu_wait_seconds = get_cpu_wait_seconds
        self._track_request(None)

    def _track_request(self, request: object) -> None:
        self._request = request
        self._progress_report_count = 0
        self._restart_timer()

    def _restart_timer(self) -> None:
        self._waited_seconds = 0.0
        self._last_cpu_wait_seconds: float | None = None

    def record_progress(self, request: object, env_count: int) -> None:
        """Restart the timer after a progress report, at most `env_count` times per request."""
        if request is self._request:
            self._progress_report_count += 1
            if self._progress_report_count <= env_count:
                self._restart_timer()

    def has_expired(
        self, request: object, env_count: int, timeout: float, elapsed_seconds: float
    ) -> bool:
        """Add the time since the previous tick, and return whether `request` has timed out.

        No time is added on the first tick of a request, which may be newer than the previous tick.
        """
        if request is not self._request:
            self._track_request(request)
            return False
        self._waited_seconds += elapsed_seconds
        allowed_seconds = timeout * (_PROGRESS_TIMEOUT_FACTOR if env_count > 1 else 1)
        # The run queue time is first sampled after a quarter of the timeout, as a baseline.
        has_baseline = self._last_cpu_wait_seconds is not None
        if self._waited_seconds >= (allowed_seconds if has_baseline else allowed_seconds / 4):
            self._subtract_cpu_wait()
        return self._waited_seconds >= allowed_seconds

    def _subtract_cpu_wait(self) -> None:
        """Exclude the time that the guest spent in a run queue, behind other guests."""
        cpu_wait_seconds = self._get_cpu_wait_seconds()
        if self._last_cpu_wait_seconds is not None:
            queued_seconds = max(0.0, cpu_wait_seconds - self._last_cpu_wait_seconds)
            self._waited_seconds = max(0.0, self._waited_seconds - queued_seconds)
        self._last_cpu_wait_seconds = cpu_wait_seconds
