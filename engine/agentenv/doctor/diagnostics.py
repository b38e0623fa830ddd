"""Runs every check and collects the results in a report."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from agentenv.doctor import host_checks, stale_files
from agentenv.doctor.capacity import CapacityEstimate, check_limit, estimate_capacity
from agentenv.doctor.check_result import CheckResult
from agentenv.doctor.gpu_checks import check_gpus
from agentenv.doctor.guest_checks import GuestChecks
from agentenv.doctor.stale_files import StaleDirectory
from agentenv.scheduler import admission


class DiagnosticReport(NamedTuple):
    checks: list[CheckResult]
    backends: list[str]  # The working backends, strongest isolation first.
    estimates: list[CapacityEstimate]
    stale_directories: list[StaleDirectory]

    @property
    def ok(self) -> bool:
        return bool(self.backends) and all(result.status != "fail" for result in self.checks)

    def to_record(self) -> dict[str, Any]:
        """Return the object that `doctor --json` prints."""
        return {
            "ok": self.ok,
            "backends": self.backends,
            "checks": [result._asdict() for result in self.checks],
            "estimates": [estimate._asdict() for estimate in self.estimates],
            "leftovers": [stale.to_record() for stale in self.stale_directories],
        }


def _check_stale_directories(stale_directories: list[StaleDirectory]) -> CheckResult:
    if not stale_directories:
        return CheckResult("leftovers", "ok", "there are no stale files from crashed runs")
    detail = "\n".join(map(stale_files.format_stale_directory, stale_directories))
    return CheckResult("leftovers", "warn", detail, ["agentenv doctor --clean"])


def run_diagnostics(
    timeout: float,
    required_checks: Collection[str],
    on_result: Callable[[CheckResult], None] | None,
) -> DiagnosticReport:
    """Run every check, and pass each result to `on_result` as soon as it is known.

    `timeout` applies to each probe. A check in `required_checks` fails unless its status is `ok`.
    """
    results = []

    def add_result(result: CheckResult) -> None:
        if result.check in required_checks and result.status != "ok":
            result = result._replace(status="fail")
        results.append(result)
        if on_result:
            on_result(result)

    guest_checks = GuestChecks(timeout)
    cgroups_result = host_checks.check_cgroups()
    add_result(cgroups_result)
    if cgroups_result.status != "fail":  # Otherwise every guest check would repeat that error.
        for result in guest_checks.run():
            add_result(result)
    add_result(check_gpus(guest_checks.backends, timeout))
    add_result(host_checks.check_users())
    capacity = admission.get_host_capacity()
    estimates = [
        estimate_capacity(env_name, backend, usage, capacity)
        for env_name, backend, usage in guest_checks.measurements
    ]
    for limit_name in ("files", "processes"):
        add_result(check_limit(limit_name, estimates, capacity))
    add_result(host_checks.check_disk())
    stale_directories = stale_files.find_stale_directories(remove=False)
    add_result(_check_stale_directories(stale_directories))
    return DiagnosticReport(results, guest_checks.backends, estimates, stale_directories)
