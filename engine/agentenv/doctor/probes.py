"""Starts real guests for `agentenv doctor`.

Each probe runs in a subprocess with a timeout, so that a hung probe cannot hang the command.
"""

import contextlib
import ctypes
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import gymnasium

import agentenv
from agentenv.backends import processes
from agentenv.backends.firecracker.backend import FirecrackerBackend, VmBootError
from agentenv.backends.host import open_host
from agentenv.backends.sandbox.backend import SandboxRefused
from agentenv.errors import AgentEnvError, BackendError
from agentenv.faults import Fault
from agentenv.images import tools
from agentenv.images.assets import GuestAssets
from agentenv.images.errors import BackendUnavailable
from agentenv.images.file_view_builder import build_file_view
from agentenv.utils import settings
from agentenv.utils.text import indent_output
from agentenv_guest.system import linux

SMALL_ENV = "GridWorld-v0"
SHELL_ENV = "Shell-v0"
BROWSER_ENV = "WebBrowser-v0"
_EXIT_TIMEOUT = 5.0


class ProbeTimeout(BackendError):
    """A probe was terminated because it produced no result within its timeout."""


class ProbeOSError(BackendError):
    """A probe raised OSError, for example because a disk is full or not writable."""


# These errors have specific fixes, so the parent process re-raises them with their original type.
_PRESERVED_ERROR_TYPES = {
    error_type.__name__: error_type
    for error_type in (BackendUnavailable, ProbeOSError, VmBootError, SandboxRefused)
}


class GuestUsage(NamedTuple):
    """The resource usage of one guest."""

    memory_bytes: int
    thread_count: int  # Each thread consumes a pid.


def _measure_usage(guest_pid: int, admission_bytes: int) -> GuestUsage:
    pids = processes.list_process_tree([guest_pid])
    thread_count = sum(stat.thread_count for stat in map(processes.read_stat, pids) if stat)
    # Memory that a guest's processes share only with each other, as Chromium's do, is not private
    # to any of them, so it is counted through their proportional set sizes.
    proportional_bytes = sum(
        processes.read_proc_field(pid, "smaps_rollup", field) << 10
        for pid in pids[1:]
        for field in ("Pss_Anon", "Pss_Shmem")
    )
    return GuestUsage(max(admission_bytes, proportional_bytes), thread_count)


def probe_boot() -> None:
    """Run the KVM boot probe of `backend="auto"`, and replace its cached result."""

    async def start_backend() -> None:
        async with open_host() as host:
            backend = FirecrackerBackend(host, build_file_view(), GuestAssets())
            await backend.start(probe=True)
            backend.close()

    for cached_result in (settings.get_cache_directory() / "probe").glob("[!.]*"):
        cached_result.unlink(missing_ok=True)
    anyio.run(start_backend, backend="trio")


def probe_guest(env_name: str, backend: str, start_timeout: float) -> tuple[GuestUsage, str]:
    """Reset and step an env. Return its guest's usage, and its browser's name if it has one."""
    config = {"site": Path(__file__).with_name("page")} if env_name == BROWSER_ENV else {}
    with agentenv.make_vec(
        env_name, 1, backend=backend, config=config, start_timeout=start_timeout, max_restarts=0
    ) as envs:
        envs.reset(seed=0)
        actions: dict[str, Any] = {SMALL_ENV: [0], SHELL_ENV: ["true"], BROWSER_ENV: ["noop"]}
        observations, *_, info = envs.step(actions[env_name])
        if (pid := envs.status()[0].pid) is None or "fault" in info:
            raise BackendError(f"the guest of {env_name} failed: {envs.status()[0].last_fault}")
        usage = _measure_usage(pid, envs._driver.measure_guest_memory())
    if env_name != BROWSER_ENV:
        return usage, ""
    page_text = observations["text"][0]
    if not (match := re.search(r"Rendered by Chrome/(\d+)", page_text)):
        raise BackendError(
            f"the test page did not run its script. Its text was:{indent_output(page_text)}"
        )
    return usage, f"Chromium {match[1]}"


def probe_gpus(backend: str, gpu_count: int, start_timeout: float) -> None:
    """Start one guest for each GPU, and initialize CUDA in it."""

    def create_env() -> Any:
        if status := ctypes.CDLL("libcuda.so.1").cuInit(0):
            raise RuntimeError(f"cuInit returned the CUDA error {status}")
        return gymnasium.make(SMALL_ENV)

    agentenv.make_vec(
        create_env, gpu_count, backend=backend, gpus="all", start_timeout=start_timeout
    ).close()


def main() -> None:
    """Run the probe that `sys.argv[1]` describes, and print its result as JSON."""
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    probe_name, arguments = json.loads(sys.argv[1])
    try:
        result = {"value": globals()[probe_name](*arguments)}
    except (AgentEnvError, OSError) as error:
        error_type = ProbeOSError if isinstance(error, OSError) else type(error)
        result = {"error": str(error), "error_type": error_type.__name__}
    print(json.dumps(result))


def _terminate_probe(process: subprocess.Popen[str]) -> None:
    """Send SIGINT, so that the probe removes its partial builds, and then SIGKILL.

    The probe's reaper cleans up everything else.
    """
    for signal_number in (signal.SIGINT, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, signal_number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_EXIT_TIMEOUT)


def run_probe(timeout: float, probe: Callable[..., Any], *arguments: object) -> Any:
    """Call `probe`, a function of this module, in a subprocess and return its result.

    Raises:
        ProbeTimeout: The probe did not finish within `timeout` seconds.
        BackendError: The probe raised an error or crashed.
    """
    command = tools.build_python_command(__name__, [os.path.abspath(entry) for entry in sys.path])
    process = subprocess.Popen(
        [*command, json.dumps([probe.__name__, arguments])],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        start_new_session=True,
    )
    try:
        stdout, stderr = tools.communicate_with_timeout(process, timeout)
    except subprocess.TimeoutExpired:
        raise ProbeTimeout(f"the probe did not finish within {timeout:g} s") from None
    finally:
        _terminate_probe(process)
    if process.returncode:
        exit_message = Fault.from_exit_code(process.returncode).message
        raise BackendError(f"the probe {exit_message}{indent_output(stderr[-2000:])}")
    result = json.loads(stdout.splitlines()[-1])
    if "error" in result:
        raise _PRESERVED_ERROR_TYPES.get(result["error_type"], BackendError)(result["error"])
    return result["value"]
