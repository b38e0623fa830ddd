"""Gives a container some of its guest's GPUs, and the driver's files."""

import os

from agentenv_guest.system import GPU_DEVICES_VAR, gpus, linux
from agentenv_guest.tasks.container import runtime


def add_env_vars(env_vars: dict[str, str]) -> dict[str, str]:
    return gpus.add_driver_env_vars(env_vars, gpus.DRIVER_DIRECTORY)


def mount_gpus(max_gpus: int | None) -> dict[str, str]:
    """Add the GPUs to the sources of /dev and /sys, in the current mount namespace only.

    Returns:
        The guest directories to mount in the container, by mount point.
    """
    gpu_names = os.environ[GPU_DEVICES_VAR].split(",")[:max_gpus]
    device_paths = [f"/dev/{name}" for name in (*gpu_names, *gpus.CONTROL_DEVICE_NAMES)]
    runtime.mount_dev_directory(list(filter(os.path.exists, device_paths)))
    linux.bind_mount("/sys", runtime.SYS_DIRECTORY)  # A sandbox's has only CPU and driver files.
    return {gpus.DRIVER_DIRECTORY: gpus.DRIVER_DIRECTORY}
