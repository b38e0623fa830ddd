"""Checks each backend by starting a guest on it, and records the guest's resource usage."""

import os
from collections.abc import Iterator, Sequence

from agentenv.backends.firecracker import release
from agentenv.backends.firecracker.backend import VmBootError
from agentenv.backends.sandbox.backend import SandboxRefused
from agentenv.doctor import host_checks, probes
from agentenv.doctor.check_result import CheckResult, extract_fix_commands
from agentenv.doctor.kvm_tuning import check_kvm_tuning
from agentenv.errors import BackendError
from agentenv.images import kernel, tools
from agentenv.images.errors import BackendUnavailable
from agentenv.utils import settings
from agentenv_guest.system import landlock

_IMAGE_BUILD_TOOLS = ("mksquashfs", "busybox", "xz", "lz4")


class GuestChecks:
    """Runs the checks that start guests. Later checks depend on the results of earlier ones."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._has_firecracker = False
        # The env name, backend and usage of each guest that ran.
        self.measurements: list[tuple[str, str, probes.GuestUsage]] = []

    @property
    def backends(self) -> list[str]:
        """The working backends, strongest isolation first."""
        return [backend for name, backend, _ in self.measurements if name == probes.SMALL_ENV]

    def run(self) -> Iterator[CheckResult]:
        yield self._check_firecracker()
        yield self._check_kernel()
        yield self._check_kvm()
        yield check_kvm_tuning()
        yield self._check_namespaces()
        yield self._check_process_backend()
        yield self._check_task_env("shell", probes.SHELL_ENV, "a command ran")
        yield self._check_task_env("chromium", probes.BROWSER_ENV, " loaded a page")

    def _make_warning(
        self, check: str, error: BackendError, fix: Sequence[str] = ()
    ) -> CheckResult:
        if isinstance(error, probes.ProbeTimeout):
            fix = [f"agentenv doctor --timeout {self._timeout * 4:g}"]
        elif isinstance(error, probes.ProbeOSError):
            fix = host_checks.check_disk().fix
        elif isinstance(error, SandboxRefused):
            fix = host_checks.get_namespace_fix()
        return CheckResult(check, "warn", str(error), fix or extract_fix_commands(error))

    def _classify_backend_error(self, check: str, error: BackendError) -> CheckResult:
        """Fail the check if `auto` would raise `error` instead of choosing a weaker backend."""
        result = self._make_warning(check, error)
        is_expected = isinstance(error, BackendUnavailable | probes.ProbeTimeout)
        return result if is_expected else result._replace(status="fail")

    def _measure_guest(self, env_name: str, backend: str) -> str:
        """Run `env_name` on `backend`, record its usage, and return its browser's name, if any."""
        usage, browser_name = probes.run_probe(
            self._timeout, probes.probe_guest, env_name, backend, self._timeout
        )
        self.measurements.append((env_name, backend, probes.GuestUsage(*usage)))
        return str(browser_name)

    def _check_firecracker(self) -> CheckResult:
        fix = ["unset AGENTENV_FIRECRACKER"] if settings.get_firecracker_path() else []
        fix.append("agentenv install firecracker")
        try:
            program = release.find_firecracker()
            version = release.check_version(program)
            if os.geteuid() == 0:
                release.find_jailer(program)
        except BackendError as error:
            return CheckResult("firecracker", "warn", str(error), fix)
        self._has_firecracker = True
        detail = f"{program} is v{release.format_version(version)}"
        if version < release.MIN_MAINTAINED_VERSION:
            detail += ", which no longer gets security fixes, and has known snapshot bugs"
            return CheckResult("firecracker", "warn", detail, fix)
        detail += f"; only v{release.format_version(release.TESTED_VERSION)} is tested"
        return CheckResult("firecracker", "ok", detail)

    def _check_kernel(self) -> CheckResult:
        errors = []
        for name in _IMAGE_BUILD_TOOLS:
            try:
                tools.find_program(name)
            except BackendError as error:
                errors.append(str(error))
        try:
            kernel_image = kernel.find_kernel()
        except BackendError as error:
            errors.append(str(error))
        if detail := "\n".join(errors):
            return CheckResult("kernel", "warn", detail, extract_fix_commands(detail))
        return CheckResult("kernel", "ok", f"microVMs boot {kernel_image}")

    def _check_kvm(self) -> CheckResult:
        if device_warning := host_checks.check_kvm_device():
            return device_warning
        if not self._has_firecracker:
            return CheckResult("kvm", "skip", "/dev/kvm opens, but the boot test needs Firecracker")
        try:
            probes.run_probe(self._timeout, probes.probe_boot)
        except VmBootError as error:
            detail = f"{error}\nIf this is a VM, enable nested virtualization on its host."
            return CheckResult("kvm", "warn", detail, host_checks.get_nested_virtualization_fix())
        except BackendError as error:
            return self._classify_backend_error("kvm", error)
        try:
            self._measure_guest(probes.SMALL_ENV, "firecracker")
        except BackendError as error:
            warning = self._make_warning("kvm", error)
            return warning._replace(detail=f"a kernel boots, but an env does not run: {error}")
        return CheckResult("kvm", "ok", "a kernel booted, and an env ran in a microVM")

    def _check_namespaces(self) -> CheckResult:
        try:
            self._measure_guest(probes.SMALL_ENV, "sandbox")
        except BackendError as error:
            return self._classify_backend_error("namespaces", error)
        return CheckResult("namespaces", "ok", "an env ran in a sandbox")

    def _check_process_backend(self) -> CheckResult:
        try:
            self._measure_guest(probes.SMALL_ENV, "process")
        except BackendError as error:
            return self._make_warning("process", error)
        if not landlock.get_abi_version():
            detail = "this kernel has no Landlock, so a process guest can access all of your files"
            return CheckResult("process", "warn", detail, [host_checks.UPGRADE_LINUX_COMMAND])
        return CheckResult("process", "ok", "an env ran in a process under Landlock")

    def _check_task_env(self, check: str, env_name: str, success_detail: str) -> CheckResult:
        # Prefer the sandbox, because a microVM would need a disk of all the host's programs.
        backend = next((name for name in ("sandbox", "firecracker") if name in self.backends), None)
        if backend is None:
            return CheckResult(check, "skip", f"{env_name} needs the sandbox or Firecracker")
        try:
            browser_name = self._measure_guest(env_name, backend)
        except BackendError as error:
            package = "chromium-headless-shell" if env_name == probes.BROWSER_ENV else "bash"
            fix = extract_fix_commands(error) or [f"sudo apt install --reinstall {package}"]
            return self._make_warning(check, error, fix)
        return CheckResult(check, "ok", f"{browser_name}{success_detail} on the {backend} backend")
