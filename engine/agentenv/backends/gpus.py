"""Finds the host's NVIDIA GPUs and driver files, and divides the GPUs among guests.

The choice of files follows the NVIDIA Container Toolkit: a GPU is /dev/nvidiaMINOR, and the
driver's libraries are those whose names end with its version.
"""

import json
import math
import os
import platform
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from agentenv.errors import BackendError
from agentenv.images.assets import GpuAssets
from agentenv.utils import settings
from agentenv.utils.text import indent_output
from agentenv_guest.system import GPU_DEVICES_VAR
from agentenv_guest.system import gpus as guest_gpus

_QUERY_TIMEOUT = 60.0
_MULTIARCH_DIRECTORY = f"/usr/lib/{platform.machine()}-linux-gnu"
_LIBRARY_DIRECTORIES = (
    _MULTIARCH_DIRECTORY, f"{_MULTIARCH_DIRECTORY}/nvidia/current", "/usr/lib64", "/usr/lib",
    "/usr/local/nvidia/lib64", "/usr/local/nvidia/lib", "/run/opengl-driver/lib",
)  # fmt: skip
_PROGRAM_DIRECTORIES = ("/usr/bin", "/usr/local/nvidia/bin")
_UNVERSIONED_LIBRARY_PREFIX = "libnvidia-nvvm70.so"
_ELF_64_BIT_MAGIC = b"\x7fELF\x02"
_OPTIONAL_DEVICE_NAME = "nvidia-uvm-tools"
# The format is libglvnd's, and the library is found by the dynamic linker.
_EGL_VENDOR = {"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"}}


class DriverNotFound(BackendError):
    """The host has no NVIDIA driver."""


class Gpu(NamedTuple):
    index: int  # type: ignore[assignment]  # As `nvidia-smi` numbers the GPUs.
    model: str
    uuid: str
    minor_number: str
    memory: str
    is_partitioned: bool  # Whether it is in MIG mode.


class NvidiaDriver(NamedTuple):
    version: str
    smi_path: str
    gpus: list[Gpu]

    def select_gpus(self, option: Sequence[int] | Literal["all"]) -> list[Gpu]:
        """Return the GPUs that the `gpus` option names, or raise BackendError."""
        indices = range(len(self.gpus)) if option == "all" else option
        for index in indices:
            if index >= len(self.gpus):
                choices = ", ".join(f"{gpu.index} ({gpu.model})" for gpu in self.gpus)
                raise BackendError(f"gpus: there is no GPU {index}. This host has {choices}.")
            if self.gpus[index].is_partitioned:
                raise BackendError(f"gpus: GPU {index} is in MIG mode, which is not supported.")
        return [self.gpus[index] for index in indices]


def _prefix_driver_root(paths: Sequence[str]) -> list[str]:
    return [str(settings.get_nvidia_root() / path.lstrip("/")) for path in paths]


def query_driver() -> NvidiaDriver:
    """Run `nvidia-smi`, so that this process loads no driver library. It lists at least one GPU.

    Raises:
        BackendError: There is no working driver, or no GPU.
    """
    search_path = [*_prefix_driver_root(_PROGRAM_DIRECTORIES), *os.get_exec_path()]
    if not (smi_path := shutil.which("nvidia-smi", path=os.pathsep.join(search_path))):
        raise DriverNotFound(
            "gpus: nvidia-smi was not found. Install the NVIDIA driver. Under Docker, use "
            "`docker run --gpus all`."
        )
    library_path = os.pathsep.join(_list_library_directories())
    try:
        result = subprocess.run(
            [smi_path, "--query", "--xml-format"],
            capture_output=True,
            errors="replace",
            env=os.environ | {"LD_LIBRARY_PATH": library_path},
            timeout=_QUERY_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BackendError(f"gpus: {smi_path} failed: {error}") from None
    try:
        report = ElementTree.fromstring(result.stdout)
    except ElementTree.ParseError:
        report = ElementTree.Element("empty")
    gpus = [
        Gpu(
            index,
            element.findtext("product_name", ""),
            element.findtext("uuid", ""),
            element.findtext("minor_number", ""),
            element.findtext("fb_memory_usage/total", ""),
            element.findtext("mig_mode/current_mig") == "Enabled",
        )
        for index, element in enumerate(report.findall("gpu"))
    ]
    if not gpus:
        output = indent_output((result.stdout + result.stderr)[-1000:])
        raise BackendError(f"gpus: {smi_path} lists no GPU.{output}")
    return NvidiaDriver(report.findtext("driver_version", ""), smi_path, gpus)


def _list_library_directories() -> list[str]:
    user_directories = filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    return [*user_directories, *_prefix_driver_root(_LIBRARY_DIRECTORIES)]


def _is_64_bit_library(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_ELF_64_BIT_MAGIC)) == _ELF_64_BIT_MAGIC


def _find_libraries(version: str) -> dict[str, str]:
    """Return the real path of each driver library, by each of its names."""
    libraries: dict[str, str] = {}
    for directory in _list_library_directories():
        for path in sorted(Path(directory).glob("lib*.so*")):
            target = Path(os.path.realpath(path))
            is_driver_library = target.name.endswith(f".so.{version}") or target.name.startswith(
                _UNVERSIONED_LIBRARY_PREFIX
            )
            if is_driver_library and target.is_file() and _is_64_bit_library(target):
                libraries.setdefault(path.name, str(target))
    if "libcuda.so.1" not in libraries:
        raise BackendError(
            f"gpus: libcuda.so.1 of driver {version} was not found. Add its directory to "
            "LD_LIBRARY_PATH."
        )
    # Programs such as Triton link against this name, which only development packages provide.
    return {"libcuda.so": libraries["libcuda.so.1"]} | libraries


def _find_device(name: str) -> str:
    path = settings.get_nvidia_root() / "dev" / name
    if not path.is_char_device():
        raise BackendError(
            f"gpus: there is no device {path}. Run `sudo nvidia-modprobe -u -c 0` to create it."
        )
    if not os.access(path, os.R_OK | os.W_OK):
        raise BackendError(f"gpus: this user cannot open {path}. Join the group that owns it.")
    return str(path)


def divide_gpus(option: Sequence[int] | Literal["all"], gpus_per_guest: int) -> list[GpuAssets]:
    """Return the sets of GPUs that consecutive guests get, cyclically.

    Raises:
        BackendError: The host lacks one of the GPUs, or a part of the driver.
    """
    driver = query_driver()
    gpus = driver.select_gpus(option)
    if gpus_per_guest > len(gpus):
        raise BackendError(
            f"gpus_per_sandbox is {gpus_per_guest}, but gpus={option!r} selects only {len(gpus)}."
        )
    files = {f"lib/{name}": path for name, path in _find_libraries(driver.version).items()}
    files["bin/nvidia-smi"] = os.path.realpath(driver.smi_path)
    control_devices = tuple(
        _find_device(name)
        for name in guest_gpus.CONTROL_DEVICE_NAMES
        if name != _OPTIONAL_DEVICE_NAME or (settings.get_nvidia_root() / "dev" / name).exists()
    )
    gpu_sets = [
        [gpus[position % len(gpus)] for position in range(start, start + gpus_per_guest)]
        for start in range(0, math.lcm(len(gpus), gpus_per_guest), gpus_per_guest)
    ]
    return [
        GpuAssets(
            tuple(gpu.uuid for gpu in gpu_set),
            tuple(_find_device(f"nvidia{gpu.minor_number}") for gpu in gpu_set),
            control_devices,
            tuple(files.items()),
        )
        for gpu_set in gpu_sets
    ]


def write_driver_directory(
    directory: Path, assets: GpuAssets, link_file: Callable[[str, Path], None]
) -> None:
    """Fill `directory` with the driver's files, calling `link_file(source, target)` for each."""
    for relative_path, source in assets.driver_files:
        (target := directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        link_file(source, target)
    (directory / guest_gpus.EGL_VENDOR_FILE).write_text(json.dumps(_EGL_VENDOR))


def add_gpu_env_vars(env_vars: dict[str, str], assets: GpuAssets, directory: str) -> dict[str, str]:
    """Return the variables of a guest that has the driver's files in `directory`."""
    device_names = ",".join(map(os.path.basename, assets.gpu_devices))
    return guest_gpus.add_driver_env_vars(env_vars, directory) | {GPU_DEVICES_VAR: device_names}
