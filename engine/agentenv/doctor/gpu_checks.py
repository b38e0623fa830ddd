"""Lists the host's GPUs, and checks that a guest can initialize CUDA on each."""

from collections.abc import Sequence

from agentenv.backends import gpus
from agentenv.doctor import probes
from agentenv.doctor.check_result import CheckResult, extract_fix_commands
from agentenv.errors import BackendError


def check_gpus(working_backends: Sequence[str], timeout: float) -> CheckResult:
    lines: list[str] = []
    try:
        driver = gpus.query_driver()
        lines += (f"{gpu.index}: {gpu.model}, {gpu.memory}" for gpu in driver.gpus)
        if not (backends := [name for name in working_backends if name != "firecracker"]):
            raise BackendError("gpus needs the sandbox or process backend")
        probes.run_probe(timeout, probes.probe_gpus, backends[0], len(driver.gpus), timeout)
    except gpus.DriverNotFound:
        return CheckResult("gpus", "skip", "there is no NVIDIA driver: nvidia-smi was not found")
    except BackendError as error:
        detail = "\n".join([*lines, str(error)])
        return CheckResult("gpus", "warn", detail, extract_fix_commands(error))
    lines.append(f"CUDA started with driver {driver.version} on the {backends[0]} backend")
    return CheckResult("gpus", "ok", "\n".join(lines))
