"""Checks the host's configuration without starting a guest."""

import contextlib
import ctypes.util
import os
import platform
import re
import shutil
import tempfile
from pathlib import Path

from agentenv.backends import cgroups
from agentenv.backends.sandbox.backend import DOCKER_OPTIONS
from agentenv.doctor.check_result import CheckResult, extract_fix_commands
from agentenv.errors import BackendError
from agentenv.images import id_mapping
from agentenv.utils import settings
from agentenv.utils.text import format_mib

_MIN_FREE_BYTES = 2 << 30  # A microVM's template and one checkpoint, at the default memory_mb.
_NAMESPACE_TYPES = ("user", "mnt", "pid", "net", "ipc", "uts")
# Each entry is a sysctl, a value that blocks the sandbox, and a value that allows it.
_NAMESPACE_SYSCTLS = (
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    *((f"user.max_{namespace}_namespaces", "0", "65536") for namespace in _NAMESPACE_TYPES),
)
_MIN_LINUX_VERSION = (5, 14)
UPGRADE_LINUX_COMMAND = "sudo apt update && sudo apt full-upgrade && sudo reboot"
# A cgroup that enables controllers for its children cannot contain processes, so the shell first
# moves into a leaf.
_DELEGATE_CGROUP_COMMANDS = (
    "export AGENTENV_CGROUP=/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)",
    'mkdir -p "$AGENTENV_CGROUP/trainer" && echo $$ >"$AGENTENV_CGROUP/trainer/cgroup.procs"',
    'echo +memory +pids >"$AGENTENV_CGROUP/cgroup.subtree_control"',
)
ENABLE_CGROUP_V2_COMMANDS = (
    "echo 'GRUB_CMDLINE_LINUX=\"$GRUB_CMDLINE_LINUX systemd.unified_cgroup_hierarchy=1\"' "
    "| sudo tee /etc/default/grub.d/cgroup2.cfg",
    "sudo update-grub && sudo reboot",
)


def read_tokens(path: Path) -> list[str]:
    """Return the whitespace-separated tokens of a file, or none if it is unreadable."""
    with contextlib.suppress(OSError):
        return path.read_text().split()
    return []


def get_namespace_fix() -> list[str]:
    """Return the commands that fix every detectable reason why the sandbox cannot start."""
    commands = [
        f"sudo sysctl {name}={allowing_value}"
        for name, blocking_value, allowing_value in _NAMESPACE_SYSCTLS
        if read_tokens(Path("/proc/sys", *name.split("."))) == [blocking_value]
    ]
    if not ctypes.util.find_library("seccomp"):
        commands.append("sudo apt install libseccomp2")
    linux_version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if linux_version < _MIN_LINUX_VERSION:
        commands.append(UPGRADE_LINUX_COMMAND)
    if not commands and any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv"))):
        commands.append(f"docker run {DOCKER_OPTIONS} IMAGE")
    return commands


def check_kvm_device() -> CheckResult | None:
    """Return a warning if /dev/kvm cannot be opened. None does not prove that a VM can boot."""
    try:
        os.close(os.open("/dev/kvm", os.O_RDWR))
    except PermissionError as error:
        return CheckResult("kvm", "warn", str(error), ["sudo usermod -aG kvm $USER", "newgrp kvm"])
    except OSError as error:
        detail = f"{error}. Enable virtualization, and start a container with `--device /dev/kvm`."
        return CheckResult("kvm", "warn", detail, [f"sudo modprobe {get_kvm_module()}"])
    return None


def get_kvm_module() -> str:
    if platform.machine() != "x86_64":
        return "kvm"
    return "kvm_amd" if "AuthenticAMD" in read_tokens(Path("/proc/cpuinfo")) else "kvm_intel"


def get_nested_virtualization_fix() -> list[str]:
    module = get_kvm_module()
    return [f"sudo modprobe -r {module} && sudo modprobe {module} nested=1  # on that host"]


def check_users() -> CheckResult:
    if id_mapping.supports_multiple_users():
        return CheckResult("users", "ok", "a task's container can have multiple users")
    detail = "in the sandbox, root is the only user of a task's container, so apt and chown fail"
    return CheckResult("users", "warn", detail, extract_fix_commands(id_mapping.MULTI_USER_FIX))


def check_cgroups() -> CheckResult:
    try:
        if cgroup := cgroups.find_delegated_cgroup():
            return CheckResult("cgroups", "ok", f"guests are limited by cgroups under {cgroup}")
    except BackendError as error:
        return CheckResult("cgroups", "fail", str(error), ["unset AGENTENV_CGROUP"])
    fallback = "so rlimits and a watchdog enforce guest limits"
    if not {"memory", "pids"} <= set(read_tokens(cgroups.ROOT / "cgroup.controllers")):
        detail = f"cgroup v2 lacks the memory and pids controllers on this host, {fallback}"
        return CheckResult("cgroups", "warn", detail, ENABLE_CGROUP_V2_COMMANDS)
    fix = list(_DELEGATE_CGROUP_COMMANDS)
    if os.path.isdir("/run/systemd/system"):
        user_option = "--user " if os.geteuid() else ""
        fix.insert(0, f"systemd-run {user_option}--scope -p Delegate=yes $SHELL")
    detail = f"no cgroup is delegated to this process, {fallback}"
    return CheckResult("cgroups", "warn", detail, fix)


def check_disk() -> CheckResult:
    """Check that the temporary, cache and image directories are writable and have free space."""
    directories = {
        "TMPDIR": Path(tempfile.gettempdir()),
        "AGENTENV_CACHE": settings.get_cache_directory().absolute(),
        "AGENTENV_IMAGES": settings.get_images_directory(),
    }
    details, fix = [], []
    for env_var, directory in directories.items():
        existing_path = next(filter(os.path.exists, (directory, *directory.parents)))
        try:
            with tempfile.TemporaryFile(dir=existing_path, buffering=0) as file:
                file.write(b".")
            free_bytes = shutil.disk_usage(existing_path).free
            details.append(f"{directory} has {format_mib(free_bytes)} free")
        except OSError as error:
            free_bytes = 0
            details.append(f"{directory} is not writable: {error.strerror}")
        if free_bytes < _MIN_FREE_BYTES:
            fix.append(f"export {env_var}=DIRECTORY  # one that you own, with 2 GiB free")
    return CheckResult("disk", "warn" if fix else "ok", "\n".join(details), fix)
