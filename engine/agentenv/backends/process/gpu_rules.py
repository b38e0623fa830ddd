"""The Landlock rules that let a guest of the process backend use its GPUs."""

import os

from agentenv.errors import BackendError
from agentenv.images.assets import GpuAssets
from agentenv_guest.system import gpus, landlock

_KERNEL_SETTING_PATH = "/proc/sys/kernel/core_pattern"


def list_gpu_rules(assets: GpuAssets, driver_directory: str) -> list[tuple[str, int]]:
    """Return the `(path, rights)` rules for the devices, and the files that the driver uses.

    Raises:
        BackendError: The rules would let a guest change the kernel's settings.
    """
    if os.access(_KERNEL_SETTING_PATH, os.W_OK):
        raise BackendError(
            "gpus: CUDA needs write access to /proc, with which a root guest of the process "
            'backend could change /proc/sys. Use backend="sandbox", or run as another user.'
        )
    driver_paths = [driver_directory, *gpus.SYSFS_PATHS, *dict(assets.driver_files).values()]
    return [
        *((path, landlock.READ) for path in dict.fromkeys(driver_paths)),
        *((path, landlock.ALL_RIGHTS) for path in assets.devices),
        # cuInit fails unless it can name its threads in /proc/PID/task. A rule cannot be limited to
        # the directories of processes that do not exist yet.
        ("/proc", landlock.WRITE_FILE | landlock.TRUNCATE),
    ]
