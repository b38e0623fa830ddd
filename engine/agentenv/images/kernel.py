"""Finds, downloads and unpacks a distribution's kernel and modules for use in microVMs."""

import mmap
import os
import platform
import re
import shutil
import struct
import tempfile
from collections.abc import Iterable
from pathlib import Path

from agentenv.errors import BackendError
from agentenv.images import tools
from agentenv.images.errors import BackendUnavailable
from agentenv.utils import settings

_DECOMPRESSORS_BY_MAGIC = {
    b"\x1f\x8b": "gzip",
    b"\xfd7zXZ": "xz",
    b"\x02\x21\x4c\x18": "lz4",
    b"\x28\xb5\x2f\xfd": "zstd",
}
_DEBIAN_METAPACKAGES = {"x86_64": "linux-image-cloud-amd64", "aarch64": "linux-image-cloud-arm64"}


def _get_download_directory() -> Path:
    return settings.get_cache_directory() / "kernel-package"


def find_kernel() -> Path:
    """Return the downloaded kernel, or else the newest installed one, preferring cloud builds."""
    for directory in (_get_download_directory() / "boot", Path("/boot")):
        kernels = [path for path in directory.glob("vmlinuz-*") if os.access(path, os.R_OK)]
        if kernels:
            return max(kernels, key=lambda path: ("cloud" in path.name, path.stat().st_mtime))
    raise BackendUnavailable(
        "no readable guest kernel was found in /boot: run `agentenv install kernel`, or set "
        "kernel_image"
    )


def download_kernel() -> Path:
    """Extract Debian's cloud kernel into the cache, without root and without installing it."""
    metapackage = _DEBIAN_METAPACKAGES.get(platform.machine(), "")
    dependencies = tools.run_tool("apt-cache", "depends", metapackage, check=False).decode()
    match = re.search(r"Depends: (linux-image-\S+)", dependencies)
    if match is None:
        raise BackendError(
            f"apt cannot find the package {metapackage}. On Debian, run `sudo apt update`. "
            "Elsewhere, copy your distribution's vmlinuz and modules to a readable directory and "
            "set kernel_image."
        )
    settings.get_cache_directory().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=settings.get_cache_directory()) as staging_directory:
        tools.run_tool("apt-get", "download", match[1], cwd=Path(staging_directory))
        (archive,) = Path(staging_directory).glob("*.deb")
        tools.run_tool("dpkg-deb", "--extract", str(archive), f"{staging_directory}/tree")
        shutil.rmtree(_get_download_directory(), ignore_errors=True)
        Path(staging_directory, "tree").rename(_get_download_directory())
    return find_kernel()


def _decompress_data(data: bytes) -> bytes:
    """Decompress `data` according to its magic number. Unrecognized data is returned unchanged."""
    for magic, program in _DECOMPRESSORS_BY_MAGIC.items():
        if data.startswith(magic):
            return tools.run_tool(program, "-d", "-c", input_data=data)
    return data


def unpack_kernel(kernel_image: Path) -> bytes:
    """Return the uncompressed kernel that Firecracker boots: an ELF file, or on Arm an `Image`."""
    data = kernel_image.read_bytes()
    # The offsets come from Documentation/arch/x86/boot.rst in the kernel source.
    if data[0x202:0x206] == b"HdrS":
        offset, length = struct.unpack_from("<II", data, 0x248)
        start = ((data[0x1F1] or 4) + 1) * 512 + offset
        payload = data[start : start + length]
        # The kernel build appends the uncompressed size, except with gzip, whose trailer has it.
        data = payload if payload.startswith(b"\x1f\x8b") else payload[:-4]
    data = _decompress_data(data)
    if not (data.startswith(b"\x7fELF") or data[56:60] == b"ARM\x64"):
        raise BackendError(f"{kernel_image} is not a Linux kernel: expected a vmlinuz or a vmlinux")
    return data


def read_version(unpacked_kernel: Path) -> tuple[int, ...]:
    """Return the major and minor version in the kernel's banner, or () if it has no banner.

    The file name is not used, because it can be arbitrary.
    """
    with (
        unpacked_kernel.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
    ):
        banner = re.search(rb"Linux version (\d+)\.(\d+)", data)
        return tuple(map(int, banner.groups())) if banner else ()


def read_modules(kernel_image: Path, module_names: Iterable[str]) -> list[bytes]:
    """Return the named modules and their dependencies, decompressed and in load order.

    A module that is not found is assumed to be built into the kernel.
    """
    version = kernel_image.name.partition("-")[2]
    root = kernel_image.parent.parent
    candidates = [root / prefix / "modules" / version for prefix in ("lib", "usr/lib")]
    modules_directory = next((path for path in candidates if version and path.is_dir()), None)
    unread_paths = {
        path.name.partition(".")[0].replace("-", "_"): path
        for path in (modules_directory.rglob("*.ko*") if modules_directory else ())
    }
    modules: list[bytes] = []

    def add_module(name: str) -> None:
        if path := unread_paths.pop(name.replace("-", "_"), None):
            module = _decompress_data(path.read_bytes())
            if match := re.search(rb"\0depends=([^\0]*)", module):
                for dependency in match[1].decode().split(","):
                    add_module(dependency)
            modules.append(module)

    for name in module_names:
        add_module(name)
    return modules
