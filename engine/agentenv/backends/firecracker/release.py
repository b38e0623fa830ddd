"""Finds the Firecracker binaries, checks their version, and installs the official release."""

import errno
import hashlib
import http.client
import io
import os
import platform
import re
import shutil
import subprocess
import tarfile
import urllib.request
from pathlib import Path

from agentenv.backends.firecracker.features import Version
from agentenv.errors import BackendError
from agentenv.images import tools
from agentenv.images.errors import BackendUnavailable
from agentenv.utils import settings
from agentenv.utils.atomic_write import write_atomically

VERSION = "v1.19.0"
TESTED_VERSION = (1, 12, 1)  # The version that the test suite has run.
# The oldest that upstream's docs/RELEASE_POLICY.md listed as supported when VERSION was pinned.
MIN_MAINTAINED_VERSION = (1, 17)
RELEASES_URL = "https://github.com/firecracker-microvm/firecracker/releases/download"
ARCHIVE_SHA256 = {
    "x86_64": "400ed33374acad0ab938d0462bfcc4b86a972ea0ae36c8caaab2cf9dc9df5d4a",
    "aarch64": "73ff6d342a3a318c8c233325dbcbc422ee40713ea174d53c190bf76cd2f6d19d",
}
VERSION_TIMEOUT = 30.0
_DOWNLOAD_TIMEOUT = 60.0
_MAX_ARCHIVE_BYTES = 64 << 20
_MIN_VERSION = (1, 12, 0)
_BROKEN_VSOCK_VERSION = (1, 16, 0)
# From Linux 6.17 a vsock packet may span several buffers. Firecracker before 1.14 may deliver one
# of those buffers twice.
_MULTI_BUFFER_KERNEL_VERSION = (6, 17)
_MULTI_BUFFER_FIRECRACKER_VERSION = (1, 14)


def _get_install_directory() -> Path:
    return settings.get_cache_directory() / "bin"


def find_firecracker() -> Path:
    """Return the `firecracker` binary from AGENTENV_FIRECRACKER, the cache directory or PATH."""
    if configured_path := settings.get_firecracker_path():
        if path := shutil.which(configured_path):
            return Path(path).resolve()
        raise BackendUnavailable(
            f"AGENTENV_FIRECRACKER is {configured_path}, which is not an executable file"
        )
    # The installed binary takes precedence, so that installing fixes an unusable one on PATH.
    installed_path = shutil.which("firecracker", path=_get_install_directory())
    if path := installed_path or shutil.which("firecracker"):
        return Path(path).resolve()
    raise BackendUnavailable(
        "firecracker is not on PATH: run `agentenv install firecracker` or set AGENTENV_FIRECRACKER"
    )


def find_jailer(firecracker: Path) -> Path:
    """Return the `jailer` binary. Its version must match, so prefer `firecracker`'s directory."""
    sibling = firecracker.with_name(firecracker.name.replace("firecracker", "jailer"))
    if path := (sibling != firecracker and shutil.which(sibling)) or shutil.which("jailer"):
        return Path(path)
    raise BackendUnavailable(
        f"as root, Firecracker runs under its jailer, but there is none beside {firecracker} or on "
        "PATH: run `agentenv install firecracker`"
    )


def check_version(firecracker: Path) -> Version:
    """Return the version of the binary, or raise BackendUnavailable if it is not supported."""
    try:
        result = tools.run_process([str(firecracker), "--version"], VERSION_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired) as error:
        is_unusable = getattr(error, "errno", None) in (errno.ENOEXEC, errno.ENOENT, errno.EACCES)
        error_type = BackendUnavailable if is_unusable else BackendError
        raise error_type(f"{firecracker} --version failed: {error}") from None
    match = re.search(r"Firecracker v(\d+)\.(\d+)\.(\d+)", result.stdout.decode(errors="replace"))
    version = tuple(map(int, match.groups())) if match else ()
    if version < _MIN_VERSION or version == _BROKEN_VSOCK_VERSION:
        raise BackendUnavailable(
            f"{firecracker} is {match[0] if match else 'not Firecracker'}, but 1.12 or later is "
            "needed, other than 1.16.0, which can lose vsock after a restore: run "
            "`agentenv install firecracker`"
        )
    return version


def format_version(version: Version) -> str:
    return ".".join(map(str, version))


def check_guest_kernel(firecracker_version: Version, kernel_version: Version) -> None:
    """Raise BackendUnavailable if this combination of versions corrupts vsock data."""
    if (
        kernel_version >= _MULTI_BUFFER_KERNEL_VERSION
        and firecracker_version < _MULTI_BUFFER_FIRECRACKER_VERSION
    ):
        raise BackendUnavailable(
            f"Firecracker {format_version(firecracker_version)} corrupts vsock data from a guest "
            f"with Linux {format_version(kernel_version)}. Run `agentenv install firecracker`, "
            "or set kernel_image to a kernel before 6.17."
        )


def install_release(releases_url: str = RELEASES_URL) -> Path:
    """Install `firecracker` and `jailer` in the cache directory, and return the former's path.

    `releases_url` may be a mirror. Nothing is written if the archive's checksum does not match.
    """
    architecture = platform.machine()
    if architecture not in ARCHIVE_SHA256:
        raise BackendError(f"Firecracker has no release for {architecture}")
    suffix = f"{VERSION}-{architecture}"
    url = f"{releases_url.rstrip('/')}/{VERSION}/firecracker-{suffix}.tgz"
    try:
        with urllib.request.urlopen(url, timeout=_DOWNLOAD_TIMEOUT) as response:
            archive_bytes = response.read(_MAX_ARCHIVE_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise BackendError(f"cannot download {url}: {error}") from None
    checksum = hashlib.sha256(archive_bytes).hexdigest()
    if checksum != ARCHIVE_SHA256[architecture]:
        raise BackendError(f"{url} has SHA-256 {checksum}, expected {ARCHIVE_SHA256[architecture]}")

    install_directory = _get_install_directory()
    install_directory.mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=io.BytesIO(archive_bytes)) as archive:
        for name in ("jailer", "firecracker"):
            binary = archive.extractfile(f"release-{suffix}/{name}-{suffix}")
            assert binary is not None
            with write_atomically(install_directory / name) as file:
                file.write(binary.read())
                os.fchmod(file.fileno(), 0o755)
    return install_directory / "firecracker"
