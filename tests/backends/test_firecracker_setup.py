"""Finding, checking and installing the Firecracker backend's prerequisites. No test boots a VM."""

import hashlib
import http.server
import io
import os
import platform
import tarfile
import threading
from functools import partial
from pathlib import Path

import pytest

import agentenv
from agentenv.backends.firecracker import release
from agentenv.images import kernel

ARCHITECTURE = platform.machine()
SUFFIX = f"{release.VERSION}-{ARCHITECTURE}"


@pytest.fixture(autouse=True)
def hide_firecracker(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENTENV_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("AGENTENV_FIRECRACKER", raising=False)


@pytest.fixture
def archive(tmp_path):
    """An archive with the layout of the official release."""
    path = tmp_path / "site" / release.VERSION / f"firecracker-{SUFFIX}.tgz"
    path.parent.mkdir(parents=True)
    with tarfile.open(path, "w:gz") as tar_file:
        for name in ("firecracker", "jailer"):
            entry = tarfile.TarInfo(f"release-{SUFFIX}/{name}-{SUFFIX}")
            entry.size = len(name)
            tar_file.addfile(entry, io.BytesIO(name.encode()))
    return path


@pytest.fixture
def mirror(archive):
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_release_with_pinned_checksum_is_installed_and_found(archive, mirror, monkeypatch):
    checksum = hashlib.sha256(archive.read_bytes()).hexdigest()
    monkeypatch.setitem(release.ARCHIVE_SHA256, ARCHITECTURE, checksum)
    Path(os.environ["PATH"], "firecracker").touch(0o755)  # The installed one takes precedence.
    release.install_release(mirror)
    firecracker = release.find_firecracker()
    assert firecracker.read_text() == "firecracker"
    assert release.find_jailer(firecracker).read_text() == "jailer"


def test_wrong_checksum_or_failed_download_installs_nothing(mirror, tmp_path):
    with pytest.raises(agentenv.BackendError, match="has SHA-256"):
        release.install_release(mirror)
    with pytest.raises(agentenv.BackendError, match=r"cannot download.*404"):
        release.install_release(f"{mirror}/elsewhere")
    assert not (tmp_path / "cache").exists()


def test_explicit_backend_raises_with_fix_instead_of_falling_back():
    with pytest.raises(agentenv.BackendError, match="agentenv install firecracker"):
        agentenv.make("GridWorld-v0", backend="firecracker")


def test_binary_that_is_not_firecracker_is_rejected(monkeypatch):
    monkeypatch.setenv("AGENTENV_FIRECRACKER", "/bin/true")
    with pytest.raises(agentenv.BackendError, match="not Firecracker"):
        release.check_version(release.find_firecracker())


def test_binary_with_invalid_format_is_rejected(tmp_path):
    (program := tmp_path / "firecracker").touch(0o755)
    with pytest.raises(agentenv.BackendError, match="Exec format error"):
        release.check_version(program)


def test_kernel_with_incompatible_vsock_is_rejected(tmp_path):
    def parse_version(text):
        (image := tmp_path / "vmlinux").write_text(f"Linux version %s\0Linux version {text} (")
        return kernel.read_version(image)

    release.check_guest_kernel((1, 13, 2), parse_version("6.9.12"))
    release.check_guest_kernel((1, 14, 0), parse_version("7.0.1"))
    with pytest.raises(agentenv.BackendError, match=r"1\.13\.2 corrupts .* Linux 6\.17"):
        release.check_guest_kernel((1, 13, 2), parse_version("6.17.0-5-generic"))


def test_invalid_kernel_image_is_rejected(tmp_path):
    (image := tmp_path / "vmlinuz").write_text("404 Not Found")
    with pytest.raises(agentenv.BackendError, match="not a Linux kernel"):
        kernel.unpack_kernel(image)
