"""The layout of the NVIDIA driver's files in a guest, which the host and the guest both use."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

# The mount point of the driver's files, in a sandbox and in a task's container.
DRIVER_DIRECTORY = "/agentenv/gpu"
EGL_VENDOR_FILE = "egl_vendor.json"
# The device nodes that all GPUs share. /dev/nvidia-modeset is needed only to drive a display.
CONTROL_DEVICE_NAMES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")
# The driver's libraries read these. Without `initstate`, they try to load the kernel modules.
SYSFS_PATHS = (
    "/sys/module/nvidia/initstate",
    "/sys/module/nvidia_uvm/initstate",
    "/sys/devices/system/memory/block_size_bytes",
)
FORK_OBSTACLE = "GPU state"
_DEVICE_PATH = re.compile(rb"/dev/nvidia(\d+|ctl|-uvm)$", re.MULTILINE)


def add_driver_env_vars(env_vars: Mapping[str, str], directory: str) -> dict[str, str]:
    """Return `env_vars`, changed so that programs find the driver's files in `directory`."""
    # The libraries come last, so that CUDA's forward compatibility package can override them.
    search_paths = {"LD_LIBRARY_PATH": f"{directory}/lib", "PATH": f"{directory}/bin"}
    return {
        # Without other vendors, EGL fails instead of falling back to software rendering.
        "__EGL_VENDOR_LIBRARY_FILENAMES": f"{directory}/{EGL_VENDOR_FILE}",
        **env_vars,
        **{
            name: ":".join(filter(None, (env_vars.get(name), path)))
            for name, path in search_paths.items()
        },
    }


def has_driver_state() -> bool:
    """Return whether this process has opened or mapped a GPU, as CUDA and EGL do when they start.

    The driver ties that state to the process, so it is unusable in a fork.
    """
    for fd in os.listdir(b"/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # The listing's descriptor is already closed.
            if _DEVICE_PATH.search(os.readlink(b"/proc/self/fd/" + fd)):
                return True
    return bool(_DEVICE_PATH.search(Path("/proc/self/maps").read_bytes()))
