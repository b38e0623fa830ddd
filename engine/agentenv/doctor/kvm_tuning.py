"""Checks the host settings that Firecracker's documentation advises for fast VM starts."""

import platform
from pathlib import Path

import psutil

from agentenv.backends import cgroups
from agentenv.doctor import host_checks
from agentenv.doctor.check_result import CheckResult

_CHECK_NAME = "kvm-tuning"
NX_HUGE_PAGES_PATH = Path("/sys/module/kvm/parameters/nx_huge_pages")
ITLB_MULTIHIT_PATH = Path("/sys/devices/system/cpu/vulnerabilities/itlb_multihit")


def _get_slow_creation_fix() -> list[str]:
    # `nx_huge_pages=never` affects no other cgroup, but it disables a CPU bug's mitigation.
    if host_checks.read_tokens(ITLB_MULTIHIT_PATH) != ["Not", "affected"]:
        return [f"sudo mount -o remount,favordynmods {cgroups.ROOT}"]
    module = host_checks.get_kvm_module()
    return [
        "echo options kvm nx_huge_pages=never | sudo tee /etc/modprobe.d/kvm-nx-huge-pages.conf",
        f"sudo modprobe -r {module} kvm && sudo modprobe {module}  # while no VM runs",
    ]


def check_kvm_tuning() -> CheckResult:
    if host_checks.check_kvm_device():
        return CheckResult(_CHECK_NAME, "skip", "/dev/kvm cannot be opened")
    mounts = psutil.disk_partitions(all=True)
    # A cgroup v2 host may also mount a named v1 hierarchy, which has no controllers.
    if any(mount.fstype == "cgroup" and "name=" not in mount.opts for mount in mounts):
        detail = "this host uses cgroup v1, under which restoring a microVM is slow"
        return CheckResult(_CHECK_NAME, "warn", detail, host_checks.ENABLE_CGROUP_V2_COMMANDS)
    # On these hosts KVM_CREATE_VM moves a kernel thread into a cgroup, which takes a slow lock.
    if (
        platform.machine() == "x86_64"
        and platform.release().startswith("6.1.")
        and host_checks.read_tokens(NX_HUGE_PAGES_PATH) != ["never"]
        and not any("favordynmods" in mount.opts.split(",") for mount in mounts)
    ):
        detail = "Linux 6.1 creates each VM slowly without kvm.nx_huge_pages=never or favordynmods"
        return CheckResult(_CHECK_NAME, "warn", detail, _get_slow_creation_fix())
    return CheckResult(_CHECK_NAME, "ok", "no known host setting slows the start of microVMs")
