"""A fake NVIDIA driver installation, and envs that use its device nodes."""

import ctypes
import os
import shutil
import stat
from pathlib import Path

import gymnasium
import msgpack._cmsgpack
from gymnasium.spaces import Discrete

DRIVER_VERSION = "580.65.06"
# Indices differ from minor numbers, as they can on a real host.
GPUS = [("NVIDIA A100-SXM4-40GB", 2), ("NVIDIA H100 80GB HBM3", 0), ("NVIDIA H100 PCIe", 1)]
CONTROL_DEVICES = ["nvidia-uvm", "nvidiactl"]


def write_smi_program(root, gpus=GPUS, mig_mode="Disabled"):
    elements = "".join(
        f"<gpu><product_name>{model}</product_name><uuid>GPU-{minor}</uuid>"
        f"<minor_number>{minor}</minor_number><mig_mode><current_mig>{mig_mode}</current_mig>"
        "</mig_mode><fb_memory_usage><total>40960 MiB</total></fb_memory_usage></gpu>"
        for model, minor in gpus
    )
    report = f"<nvidia_smi_log><driver_version>{DRIVER_VERSION}</driver_version>{elements}"
    program = root / "usr/bin/nvidia-smi"
    program.write_text(f"#!/bin/sh\necho '{report}</nvidia_smi_log>'\n")
    program.chmod(0o755)


def create_driver_root(root):
    """Fill `root` for AGENTENV_NVIDIA_ROOT. Every device has the number of /dev/zero."""
    for name in ("dev", "usr/bin", "usr/lib64"):
        (root / name).mkdir(parents=True)
    for name in (*CONTROL_DEVICES, "nvidia-modeset", *(f"nvidia{minor}" for _, minor in GPUS)):
        os.mknod(root / "dev" / name, stat.S_IFCHR, os.stat("/dev/zero").st_rdev)
        (root / "dev" / name).chmod(0o666)
    libraries = root / "usr/lib64"
    for name in (f"libcuda.so.{DRIVER_VERSION}", "libunrelated.so.1"):
        shutil.copy(msgpack._cmsgpack.__file__, libraries / name)  # It only has to load.
    (libraries / "libcuda.so.1").symlink_to(f"libcuda.so.{DRIVER_VERSION}")
    (libraries / f"libnvidia-32bit.so.{DRIVER_VERSION}").write_bytes(b"\x7fELF\x01")
    write_smi_program(root)
    return root


def list_usable_devices(directory):
    """Return the names of the driver's nodes in `directory` that can be opened."""
    names = []
    for name in (*CONTROL_DEVICES, "nvidia-modeset", "nvidia0", "nvidia1", "nvidia2"):
        try:
            os.close(os.open(Path(directory, name), os.O_RDWR))
            names.append(name)
        except FileNotFoundError, PermissionError:
            pass
    return sorted(names)


class DeviceEnv(gymnasium.Env):
    """Sums its actions, and like CUDA fails in a fork of the process that opened its device."""

    observation_space = Discrete(1 << 30)
    action_space = Discrete(10)

    def __init__(self, opens_in_constructor=True):
        if opens_in_constructor:
            open_device()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        open_device()
        self.total = 0
        return self.total, {}

    def step(self, action):
        open_device()
        self.total += int(action)
        return self.total, 0.0, False, False, {}

    def run(self, function, *arguments):
        return function(*arguments)


class HookedDeviceEnv(DeviceEnv):
    def get_state(self):
        return getattr(self, "total", 0)

    def set_state(self, state):
        self.total = state


def open_device():
    """Keep /dev/nvidiactl open. Its owner is in the environment, which no checkpoint restores."""
    libc = ctypes.CDLL(None)
    libc.getenv.restype = ctypes.c_char_p
    identity = f"{os.getpid()} {os.readlink('/proc/self/ns/net')}".encode()
    if (owner := libc.getenv(b"DEVICE_OWNER")) is None:
        os.open("/dev/nvidiactl", os.O_RDWR)
        libc.setenv(b"DEVICE_OWNER", identity, 1)
    elif owner != identity:
        raise RuntimeError("cannot re-initialize CUDA in a forked subprocess")
