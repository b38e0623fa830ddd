"""The E2B server's restarts, TLS and options. Each test starts its own servers."""

import re
import subprocess
import sys

import pytest

from support.commands import run_command
from support.e2b_server import run_e2b_server
from support.helpers import PROJECT_ROOT, run_script
from support.images import (
    create_layer,
    create_member,
    create_root_layer,
    run_registry,
    write_oci_layout,
)
from support.tasks import BACKENDS, DEBIAN_IMAGE, require_programs

e2b = pytest.importorskip("e2b")

pytestmark = pytest.mark.harnesses


@pytest.mark.parametrize("backend", BACKENDS)
def test_templates_snapshots_and_paused_sandboxes_survive_a_crash(tmp_path, backend):
    state_directory = tmp_path / "state"
    with run_e2b_server(state_directory, backend=backend) as server:
        e2b.Template.build(e2b.Template().from_base_image().run_cmd("echo built >file"), "built")
        sandbox = e2b.Sandbox.create("built", envs={"A": "kept"}, metadata={"key": "value"})
        sandbox.commands.run("echo snapshot >>file")
        snapshot_id = sandbox.create_snapshot(name="saved").snapshot_id
        sandbox.commands.run("echo paused >>file")
        sandbox.pause()
        running_id = e2b.Sandbox.create().sandbox_id
        status, output = run_command("serve", "--api=e2b", f"--state-dir={state_directory}")
        assert status == 2 and "another server" in output["error"]
        server.kill()
    with run_e2b_server(state_directory, backend=backend) as server:
        assert not e2b.Sandbox.kill(running_id)
        _, details = server.send_request("GET", f"/sandboxes/{sandbox.sandbox_id}")
        assert (details["pauseMode"], details["metadata"]) == ("filesystem", {"key": "value"})
        resumed = e2b.Sandbox.connect(sandbox.sandbox_id)
        assert resumed.commands.run("cat file; echo $A").stdout == "built\nsnapshot\npaused\nkept\n"
        assert e2b.Sandbox.create(snapshot_id).files.read("file") == "built\nsnapshot\n"
        assert e2b.Sandbox.create("built").files.read("file") == "built\n"
        assert e2b.Sandbox.delete_snapshot(snapshot_id) and e2b.Template.delete("built")
        # Only the files of `base` remain.
        stored_paths = state_directory.glob("*/*")
        assert [path.parent.name for path in stored_paths] == ["snapshots"]


@pytest.mark.oldest_e2b
def test_manual_example_runs(tmp_path):
    page = (PROJECT_ROOT / "docs/guides/e2b.md").read_text()
    examples = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    with run_e2b_server(tmp_path / "state"):
        assert run_script(examples.replace("debian:12", DEBIAN_IMAGE)).split() == ["hello", "built"]


@pytest.mark.oldest_e2b
def test_sdk_connects_over_tls_with_the_generated_key(tmp_path, monkeypatch):
    require_programs("openssl")
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    subprocess.run(
        [
            *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-nodes", "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"),
            *("-addext", "basicConstraints=CA:FALSE", "-out", certificate, "-keyout", key),
        ],
        check=True,
    )
    arguments = [f"--tls-cert={certificate}", f"--tls-key={key}"]
    with run_e2b_server(tmp_path / "state", *arguments, token=None) as server:
        assert server.url.startswith("https://127.0.0.1:")
        # The SDK loads its certificates once, so it needs a new process.
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        script = "import e2b; print(e2b.Sandbox.create().commands.run('echo secure').stdout)"
        assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"secure"


def test_template_is_pulled_from_a_listed_registry(tmp_path):
    with run_registry(tmp_path / "registry") as registry:
        layers = [create_root_layer(tmp_path), create_layer(create_member("marker", b"pulled"))]
        reference = registry.push(write_oci_layout(tmp_path / "layout", layers), "tools")
        with run_e2b_server(tmp_path / "state", f"--registry={registry.address}"):
            e2b.Template.build(e2b.Template().from_image(reference), "pulled")
            assert e2b.Sandbox.create("pulled").files.read("/marker") == "pulled"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["scenario.toml"], "does not take scenario"),
        (["--lease=5"], "does not take --lease"),
        (["--allow-domain=a b"], "--allow-domain"),
        (["--memory-mb=99999"], "--max-memory-mb"),
        (["--tls-cert=missing.pem"], "missing.pem"),
        (["--tls-key=key.pem"], "needs --tls-cert"),
        (["--no-token", "--host=0.0.0.0"], "loopback"),
        (["--state-dir=."], "not empty"),
    ],
)
def test_invalid_options_are_refused_before_the_server_listens(
    tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "unrelated").touch()
    status, output = run_command("serve", "--api=e2b", "--state-dir=state", *arguments)
    assert status == 2 and message in output["error"]
