"""Helpers for image tests: layers, OCI layouts and a registry on loopback."""

import gzip
import hashlib
import io
import json
import re
import shutil
import socket
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import agentenv
from agentenv.images import store
from support.helpers import wait_until
from support.tasks import require_programs, run_command

_MEDIA_TYPE = "application/vnd.oci.image"


def run_image_cli(*arguments):
    command = [sys.executable, "-m", "agentenv", "image", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)


def run_in_image(image, command):
    with agentenv.make("Shell-v0", backend="sandbox", image=image) as env:
        env.reset()
        return run_command(env, command)


def create_root_directory(directory):
    """Create a root file system with only bash, a few programs, their libraries and /marker."""
    programs = [
        shutil.which(name) for name in ("bash", "sh", "rm", "id", "mkdir", "chown", "sleep")
    ]
    ldd_tokens = subprocess.check_output(["ldd", *programs], text=True).split()
    libraries = {token for token in ldd_tokens if token.startswith("/") and not token.endswith(":")}
    for path in {*programs, *libraries}:
        destination = directory / path[1:].replace("usr/bin", "bin")
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, destination)
    (directory / "marker").touch()
    return directory


def create_root_layer(parent):
    return subprocess.check_output(["tar", "-c", "."], cwd=create_root_directory(parent / "root"))


def create_member(name, contents=None, **attributes):
    """Return a tar header and its contents. A name that ends with a slash is a directory."""
    member = tarfile.TarInfo(name)
    member.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
    member.mode, member.size = 0o755, len(contents or b"")
    for key, value in attributes.items():
        setattr(member, key, value)
    return member, contents


def create_layer(*members):
    """Return a tar file of `members`, which are names or results of `create_member`."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for member in members:
            header, contents = create_member(member) if isinstance(member, str) else member
            archive.addfile(header, contents and io.BytesIO(contents))
    return buffer.getvalue()


def compute_digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def write_oci_layout(directory, layer_tars, config=None, diff_ids=None):
    """Write an image of `layer_tars`, lowest first, and return `directory`."""
    (directory / "blobs/sha256").mkdir(parents=True)

    def write_blob(media_type, data):
        digest = compute_digest(data)
        (directory / "blobs" / digest.replace(":", "/")).write_bytes(data)
        return {"mediaType": f"{_MEDIA_TYPE}.{media_type}", "digest": digest, "size": len(data)}

    oci_config = {
        "architecture": store.ARCHITECTURE,
        "os": "linux",
        "config": config or {},
        "rootfs": {"type": "layers", "diff_ids": diff_ids or [*map(compute_digest, layer_tars)]},
    }
    manifest = {
        "schemaVersion": 2,
        "config": write_blob("config.v1+json", json.dumps(oci_config).encode()),
        "layers": [
            write_blob("layer.v1.tar+gzip", gzip.compress(tar, 1, mtime=0)) for tar in layer_tars
        ],
    }
    descriptor = write_blob("manifest.v1+json", json.dumps(manifest).encode())
    (directory / "index.json").write_text(
        json.dumps({"schemaVersion": 2, "manifests": [descriptor]})
    )
    (directory / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return directory


def export_oci_layout(image, directory):
    buffers = []
    for layer in image.list_layers():
        layer.write_tar(buffer := io.BytesIO())
        buffers.append(buffer)
    return write_oci_layout(directory, [buffer.getvalue() for buffer in buffers], image.config)


@dataclass
class Registry:
    address: str
    log_path: Path

    def push(self, layout, name, *options):
        """Upload the image in the OCI layout as `name`, and return its reference."""
        reference = f"{self.address}/{name}"
        arguments = ["--dest-tls-verify=false", f"oci:{layout}", f"docker://{reference}"]
        subprocess.run(["skopeo", "copy", "-q", *options, *arguments], check=True)
        return reference

    def count_downloads(self, layer_tar):
        digest = compute_digest(gzip.compress(layer_tar, 1, mtime=0))
        return len(re.findall(rf'"GET /v2/\S+/blobs/{digest} HTTP', self.log_path.read_text()))


@contextmanager
def run_registry(directory):
    require_programs("skopeo", "docker-registry")
    with socket.create_server(("127.0.0.1", 0)) as listener:  # Only to find a free port.
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    directory.mkdir()
    storage = {"filesystem": {"rootdirectory": str(directory / "data")}}
    config = {"version": 0.1, "http": {"addr": address}, "storage": storage}
    (directory / "config.yml").write_text(json.dumps(config))
    log_path = directory / "log"
    argv = ["docker-registry", "serve", directory / "config.yml"]
    with log_path.open("wb") as log, subprocess.Popen(argv, stdout=log, stderr=log) as process:
        try:
            wait_until(lambda: "listening on" in log_path.read_text())
            yield Registry(address, log_path)
        finally:
            process.terminate()
