"""Helpers for task env tests: a Debian image, Harbor task directories and an HTTP server."""

import hashlib
import io
import os
import shutil
import subprocess
import tarfile
import threading
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from agentenv.errors import EnvError
from agentenv.images import sources, store
from support.helpers import PROJECT_ROOT, REQUIRED_FEATURES

SCENARIOS_DIRECTORY = PROJECT_ROOT / "scenarios"
DEBIAN_IMAGE = "debian:bookworm-slim"
BACKENDS = [
    pytest.param("sandbox", marks=pytest.mark.sandbox),
    pytest.param("firecracker", marks=pytest.mark.firecracker),
]


def skip_missing_dependency(dependency):
    """Skip the test, or fail it if AGENTENV_TEST_REQUIRE lists `tasks`."""
    (pytest.fail if "tasks" in REQUIRED_FEATURES else pytest.skip)(f"this needs {dependency}")


def require_programs(*names):
    for name in names:
        if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/bin"):
            skip_missing_dependency(f"the program {name}")


@cache
def require_debian_image():
    """Import an mmdebstrap root as DEBIAN_IMAGE and return that name. Tests use no registry."""
    if not store.find_image(DEBIAN_IMAGE):
        if not (archive := os.environ.get("AGENTENV_TEST_DEBIAN")):
            skip_missing_dependency("AGENTENV_TEST_DEBIAN, a tar file from mmdebstrap: see .ci/run")
        sources.import_path(Path(archive)).add_name(DEBIAN_IMAGE)
    return DEBIAN_IMAGE


def add_image_on_base(base_image, texts_by_path):
    """Store and return an image that adds one layer of text files to `base_image`."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path, text in texts_by_path.items():
            member = tarfile.TarInfo(path)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    layer = archive.getvalue()
    diff_ids = [*base_image.diff_ids, f"sha256:{hashlib.sha256(layer).hexdigest()}"]
    base_image.list_layers()  # This converts an image of the first release.
    return store.add_layered_image(
        diff_ids, base_image.config, lambda _, path: path.write_bytes(layer)
    )


def reserve_whole_disk(monkeypatch):
    """Make the host treat its disk as nearly full when it runs microVMs."""
    monkeypatch.setattr("agentenv_guest.system.disk_reserve._MAX_RESERVED_BYTES", 1 << 60)
    monkeypatch.setattr("agentenv_guest.system.disk_reserve._MAX_RESERVED_FRACTION", 1)


def write_task(directory, test, toml="", instruction="Do it.\n", solution=None):
    """Write a Harbor task whose tests/test.sh runs `test`, and return its directory."""
    (directory / "tests").mkdir(parents=True)
    (directory / "task.toml").write_text(toml)
    (directory / "instruction.md").write_text(instruction)
    (directory / "tests/test.sh").write_text(f"#!/bin/bash\n{test}\n")
    if solution is not None:
        (directory / "solution").mkdir()
        (directory / "solution/solve.sh").write_text(f"#!/bin/bash\n{solution}\n")
    return directory


@cache
def require_system_pytest():
    if subprocess.run(["/usr/bin/python3", "-c", "import pytest"], capture_output=True).returncode:
        skip_missing_dependency("Debian's package python3-pytest")


def write_pytest_task(directory, solution=None, prefix="", scoring=None):
    """Write a task for the host's programs, whose pytest checks `add` in /app/calc.py."""
    require_system_pytest()
    scoring = scoring or "echo $(($? == 0)) >/logs/verifier/reward.txt"
    test = f"{prefix}\npython3 -m pytest -q /tests/test_calc.py\n{scoring}"
    toml = "[environment]\nworkdir = '/app'\nenv = {PATH = '/usr/bin', PYTHONPATH = '/app/lib'}"
    write_task(directory, test, toml, "Fix add() in /app/calc.py.", solution)
    (directory / "tests/test_calc.py").write_text(
        "from calc import add\ndef test_add(): assert add(2, 3) == 5\n"
    )
    (directory / "environment").mkdir()
    (directory / "environment/calc.py").write_text("def add(a, b): return a - b\n")
    return directory


def format_reward_script(condition):
    """Return a test script whose reward is 1 if the command `condition` succeeds, else 0."""
    return f"{condition}; echo $(($? == 0)) >/logs/verifier/reward.txt"


def run_command(env, command):
    """Step `command`, assert that it succeeds without ending the episode, and return its output."""
    observation, _, terminated, truncated, info = env.step(command)
    assert (observation["exit_code"], terminated, truncated, info) == (0, False, False, {}), (
        observation["output"]
    )
    return observation["output"]


def is_process_running(env, pid):
    """Return whether a shell's container has the live process `pid`, without running a step."""
    try:
        return bool(env.call("get_file", f"/proc/{int(pid)}/cmdline"))
    except EnvError:
        return False


class _RecordingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.hosts.append(self.headers["Host"])
        self.server.headers = self.headers
        if self.path == "/hang":
            self.server.closing.wait()
            return
        _, is_redirect, target = self.path.partition("/redirect?")
        body = self.server.pages.get(self.path, "from the host").encode()
        self.send_response(302 if is_redirect else 200)
        self.send_header(*("Location", target) if is_redirect else ("Content-Type", "text/html"))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def run_host_server():
    """Yield an HTTP server on the host's loopback.

    It has `address` and `url`, serves the bodies in `pages`, and records paths in `requests`.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _RecordingHandler) as server:
        server.requests, server.hosts, server.pages = [], [], {}
        server.daemon_threads = False  # Closing the server then joins its handler threads.
        server.closing = threading.Event()
        server.address = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.address}"
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()
