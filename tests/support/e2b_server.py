"""Runs `agentenv serve --api e2b`, and points the `e2b` SDK at it."""

import http.client
import json
import os
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from support.helpers import START_TIMEOUT, TIMEOUT_SCALE, require_backend
from support.tasks import require_debian_image

API_KEY = "e2b_" + "5" * 40


class E2bServer(subprocess.Popen):
    def send_request(self, method, path, body=None, headers=None):
        """Return the status and the JSON body. By default the request has the API key."""
        headers = {"X-API-Key": API_KEY} if headers is None else headers
        body = json.dumps(body) if isinstance(body, dict) else body
        address = self.url.removeprefix("http://")
        with closing(http.client.HTTPConnection(address, timeout=60 * TIMEOUT_SCALE)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read() or "null")

    def get_sandbox_headers(self, sandbox):
        _, details = self.send_request("GET", f"/sandboxes/{sandbox.sandbox_id}")
        return {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": details["envdAccessToken"]}


@contextmanager
def run_e2b_server(state_directory, *arguments, backend="sandbox", token=API_KEY):
    """Yield the server, with the SDK's environment variables set. Fail if it logs a traceback."""
    require_backend(backend)
    argv = [sys.executable, "-m", "agentenv", "serve", "--api=e2b", "--port=0", "--json"]
    argv += [f"--backend={backend}", f"--image={require_debian_image()}", "--disk-mb=512"]
    argv += ["--memory-mb=256", f"--start-timeout={START_TIMEOUT:.0f}"]
    argv += [f"--state-dir={state_directory}", *arguments]
    env_vars = {name: value for name, value in os.environ.items() if name != "AGENTENV_TOKEN"}
    env_vars |= {"AGENTENV_TOKEN": token} if token else {}
    log_path = state_directory.with_suffix(".log")
    with (
        log_path.open("w") as log,
        E2bServer(argv, env=env_vars, stdout=subprocess.PIPE, stderr=log) as server,
        pytest.MonkeyPatch.context() as monkeypatch,
    ):
        try:
            line = server.stdout.readline()
            assert line, log_path.read_text()
            server.summary = json.loads(line)
            assert "url" in server.summary, server.summary
            server.url, server.state_directory = server.summary["url"], state_directory
            monkeypatch.setenv("E2B_API_URL", server.url)
            monkeypatch.setenv("E2B_SANDBOX_URL", server.url)
            monkeypatch.setenv("E2B_API_KEY", token or server.summary["token"])
            monkeypatch.setenv("no_proxy", "127.0.0.1")
            monkeypatch.delenv("E2B_DEBUG", raising=False)
            monkeypatch.setattr("e2b.connection_config.REQUEST_TIMEOUT", 60 * TIMEOUT_SCALE)
            yield server
        finally:
            server.terminate()
    log_text = log_path.read_text()
    assert server.returncode in (0, -9), log_text
    assert "Traceback" not in log_text and "ASGI" not in log_text, log_text
