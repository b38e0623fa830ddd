"""The unmodified `e2b` SDK against one server. CI repeats `oldest_e2b` tests with SDK 2.31."""

import asyncio
import contextlib
import datetime
import gzip
import hashlib
import io
import json
import os
import random
import socket
import struct
import subprocess
import sys
import urllib.parse
from pathlib import Path

import psutil
import pytest

from support.e2b_server import API_KEY, run_e2b_server
from support.helpers import TIMEOUT_SCALE, wait_until
from support.tasks import (
    BACKENDS,
    DEBIAN_IMAGE,
    format_reward_script,
    run_host_server,
    skip_missing_dependency,
    write_task,
)

e2b = pytest.importorskip("e2b")

from agentenv.serving.connection_limit import SPARE_CONNECTIONS  # noqa: E402

pytestmark = pytest.mark.harnesses
oldest_e2b = pytest.mark.oldest_e2b
MAX_UPLOAD_MB = 96
MAX_SANDBOXES = 8


@pytest.fixture(scope="module")
def host_server():
    with run_host_server() as server:
        yield server


@pytest.fixture(scope="module", params=BACKENDS)
def module_server(request, tmp_path_factory, host_server):
    arguments = [
        f"--allow-domain={host_server.address}",
        f"--max-upload-mb={MAX_UPLOAD_MB}",
        f"--max-sandboxes={MAX_SANDBOXES}",
        "--max-memory-mb=2048",
        "--image-metadata-key=image",
    ]
    state_directory = tmp_path_factory.mktemp("e2b") / "state"
    with run_e2b_server(state_directory, *arguments, backend=request.param) as server:
        yield server


@pytest.fixture
def server(module_server):
    yield module_server
    for info in e2b.Sandbox.list().next_items():
        e2b.Sandbox.kill(info.sandbox_id)


@pytest.fixture
def sandbox(server):
    return e2b.Sandbox.create()


def run_command(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout.strip()


def get_exit_error(function, *arguments, **options):
    with pytest.raises(e2b.CommandExitException) as error:
        function(*arguments, **options)
    return error.value


def list_sandbox_ids(**options):
    paginator, ids = e2b.Sandbox.list(**options), []
    while paginator.has_next:
        ids += [info.sandbox_id for info in paginator.next_items()]
    return ids


def encode_envelope(message):
    data = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(data)) + data


def open_raw_request(server, path, headers, body, content_length=None):
    """Send a POST request, and return its socket without reading the response."""
    url = urllib.parse.urlsplit(server.url)
    connection = socket.create_connection((url.hostname, url.port), timeout=30 * TIMEOUT_SCALE)
    headers = headers | {"Host": url.netloc, "Content-Length": content_length or len(body)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    connection.sendall(f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode() + body)
    return connection


def start_raw_command(server, sandbox, command, **headers):
    headers |= server.get_sandbox_headers(sandbox) | {"Content-Type": "application/connect+json"}
    body = encode_envelope({"process": {"cmd": "bash", "args": ["-c", command]}})
    return open_raw_request(server, "/process.Process/Start", headers, body)


def receive_until(connection, marker):
    data = b""
    while marker not in data:
        chunk = connection.recv(4096)
        assert chunk, data
        data += chunk


@oldest_e2b
def test_commands_have_streams_env_vars_users_and_exit_codes(server):
    sandbox = e2b.Sandbox.create(envs={"A": "sandbox", "B": "sandbox"})
    command = "echo $A $B $USER $(id -un) $HOME $PWD"
    expected = "sandbox command user user /home/user /home/user"
    assert run_command(sandbox, command, envs={"B": "command"}) == expected
    assert run_command(sandbox, command, user="root", cwd="/tmp").endswith("root root /root /tmp")
    error = get_exit_error(sandbox.commands.run, "echo ö; echo failed >&2; exit 3")
    assert (error.exit_code, error.stdout, error.stderr) == (3, "ö\n", "failed\n")
    assert len(sandbox.commands.run("head -c 3000000 /dev/zero").stdout) == 3_000_000
    for options in ({"user": "missing"}, {"cwd": "/missing"}):
        with pytest.raises(e2b.InvalidArgumentException, match="missing"):
            sandbox.commands.run("true", **options)


@oldest_e2b
def test_background_command_takes_stdin_and_survives_a_disconnect(sandbox):
    handle = sandbox.commands.run('read line; echo "$$ $line"', background=True, stdin=True)
    handle.disconnect()
    assert [process.pid for process in sandbox.commands.list()] == [handle.pid]
    handles = [sandbox.commands.connect(handle.pid) for _ in range(2)]
    sandbox.commands.send_stdin(handle.pid, "input\n")
    assert [other.wait().stdout for other in handles] == [f"{handle.pid} input\n"] * 2
    assert sandbox.commands.list() == []
    assert not sandbox.commands.kill(handle.pid)


@oldest_e2b
def test_signal_and_timeout_kill_a_command_with_its_children(sandbox):
    handle = sandbox.commands.run("sleep 500; true", background=True)
    assert handle.kill()
    assert get_exit_error(handle.wait).exit_code == -1
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 500; true", timeout=0.5)
    wait_until(lambda: run_command(sandbox, "pgrep -cf ^sleep.500; true") == "0")


def test_streamed_stdin_is_written_in_order(sandbox):
    handle = sandbox.commands.run("cat", background=True, stdin=True)
    sandbox.commands.stream_input(handle.pid, (f"{index}\n" for index in range(200)))
    handle.close_stdin()
    assert handle.wait().stdout.split() == list(map(str, range(200)))


@oldest_e2b
def test_pty_is_a_resizable_terminal(sandbox):
    terminal = sandbox.pty.create(e2b.PtySize(rows=24, cols=80))
    sandbox.pty.resize(terminal.pid, e2b.PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    chunks = []
    terminal.wait(on_pty=chunks.append)
    assert b"30 100" in b"".join(chunks)


def test_silent_command_gets_keepalives(server, sandbox):
    with start_raw_command(
        server, sandbox, "sleep 500", **{"Keepalive-Ping-Interval": 1}
    ) as stream:
        receive_until(stream, b"keepalive")


def test_client_that_does_not_read_blocks_only_its_own_command(server, sandbox):
    command = "for i in $(seq 50); do head -c 1000000 /dev/zero; done; touch finished"
    with start_raw_command(server, sandbox, command) as stream:
        receive_until(stream, b"stdout")
        assert run_command(sandbox, "sleep 1; ls") == ""
    wait_until(lambda: sandbox.files.exists("finished"), timeout=60)


@oldest_e2b
def test_file_operations(sandbox):
    files = sandbox.files
    assert files.write("a/b.txt", "text").path == "/home/user/a/b.txt"
    names = ['ü "quoted";.bin', "empty"]
    files.write_files(
        [{"path": f"a/{names[0]}", "data": b"\r\n--\0"}, {"path": "~/a/empty", "data": ""}]
    )
    assert [bytes(files.read(f"a/{name}", "bytes")) for name in names] == [b"\r\n--\0", b""]
    assert [files.make_dir("a/c/d"), files.make_dir("a/c/d")] == [True, False]
    assert files.rename("a/b.txt", "a/c/b.txt").path == "/home/user/a/c/b.txt"
    assert {entry.name for entry in files.list("a", depth=2)} == {"b.txt", "c", "d", *names}
    info = files.get_info("a/c/b.txt")
    assert (info.size, info.permissions, info.owner) == (4, "-rw-r--r--", "user")
    assert (info.type, info.mode) == (e2b.FileType.FILE, 0o644)
    files.remove("a")
    assert not files.exists("a") and not files.exists("/etc/passwd/child")
    for function in (files.read, files.get_info, files.list, files.watch_dir):
        with pytest.raises(e2b.FileNotFoundException):
            function("a")
    with pytest.raises(e2b.InvalidArgumentException):
        files.read("/etc")
    with pytest.raises(e2b.SandboxException, match="Permission denied"):
        files.write("/etc/denied", "")
    files.write("/etc/allowed", "", user="root")


@oldest_e2b
@pytest.mark.parametrize(
    "options", [{"use_octet_stream": False}, {"use_octet_stream": True, "gzip": True}]
)
def test_upload_spans_many_chunks(sandbox, options):
    data = random.Random(0).randbytes(1 << 20) + bytes(5 << 20)
    sandbox.files.write("data", io.BytesIO(data), **options)
    assert sandbox.files.read("data", "bytes") == data


def test_transfer_does_not_grow_the_server(server, sandbox):
    def get_peak_memory():
        status = Path(f"/proc/{server.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    chunk, chunk_count = random.Random(0).randbytes(1 << 20), MAX_UPLOAD_MB - 1
    peak_before = get_peak_memory()
    sandbox.files.write("large", (chunk for _ in range(chunk_count)))
    digest = hashlib.sha256()
    for data in sandbox.files.read("large", "stream"):
        digest.update(data)
    assert digest.digest() == hashlib.sha256(chunk * chunk_count).digest()
    assert get_peak_memory() - peak_before < 32 << 20


@oldest_e2b
def test_polled_watcher_reports_events_once(sandbox):
    sandbox.files.make_dir("watched/nested")
    watcher = sandbox.files.watch_dir("watched", recursive=True)
    run_command(sandbox, "echo >watched/nested/file; rm watched/nested/file")
    events = [(event.type.value, event.name) for event in watcher.get_new_events()]
    assert events == [(kind, "nested/file") for kind in ("create", "write", "remove")]
    assert watcher.get_new_events() == []
    watcher.stop()


def test_watcher_reports_that_its_buffer_overflowed(sandbox):
    watcher = sandbox.files.watch_dir("/tmp")
    run_command(sandbox, "for i in {1..5500}; do echo >/tmp/$i; done; sleep 1")
    with pytest.raises(e2b.SandboxException, match="unread events"):
        wait_until(lambda: watcher.get_new_events() is None)


@oldest_e2b
def test_async_sdk_runs_concurrent_commands_and_streams_events(server):
    async def use_sandbox():
        sandbox = await e2b.AsyncSandbox.create()
        events = asyncio.Queue()
        watcher = await sandbox.files.watch_dir("~", events.put_nowait)
        waiting_command = await sandbox.commands.run(
            "until [ -e flag ]; do sleep 0.05; done; cat flag", background=True
        )
        results = await asyncio.gather(*(sandbox.commands.run(f"echo {n}") for n in range(8)))
        assert [int(result.stdout) for result in results] == list(range(8))
        await sandbox.files.write("new", "written")
        await sandbox.files.rename("new", "flag")
        assert (
            (await waiting_command.wait()).stdout == await sandbox.files.read("flag") == "written"
        )
        assert (await events.get()).name == "new"
        await watcher.stop()
        assert await sandbox.kill() and not await sandbox.is_running()

    asyncio.run(use_sandbox())


@oldest_e2b
def test_listing_filters_and_pages(server):
    metadata = {"a key&": "50% = half"}
    ids = [e2b.Sandbox.create(metadata=item).sandbox_id for item in (metadata, {}, metadata)]
    assert list_sandbox_ids(limit=2) == ids[::-1]
    assert list_sandbox_ids(query=e2b.SandboxQuery(metadata=metadata)) == [ids[2], ids[0]]
    e2b.Sandbox.pause(ids[1])
    assert list_sandbox_ids(query=e2b.SandboxQuery(state=[e2b.SandboxState.PAUSED])) == [ids[1]]


@oldest_e2b
def test_metrics_have_the_current_usage(sandbox):
    run_command(sandbox, "head -c 8M /dev/urandom >file")
    [sample] = sandbox.get_metrics()
    assert 8 << 20 <= sample.disk_used < sample.disk_total == 512 << 20
    assert sandbox.get_metrics(end=sample.timestamp - datetime.timedelta(minutes=1)) == []


@oldest_e2b
def test_timeout_kills_a_sandbox_and_ends_its_commands(sandbox):
    end_time = sandbox.get_info().end_at
    assert e2b.Sandbox.connect(sandbox.sandbox_id, timeout=10).get_info().end_at == end_time
    handle = sandbox.commands.run("sleep 500", background=True)
    sandbox.set_timeout(1)
    with pytest.raises(e2b.TimeoutException, match="was not found"):
        handle.wait()
    assert not sandbox.is_running() and not sandbox.kill()
    with pytest.raises(e2b.SandboxNotFoundException):
        sandbox.get_info()


@oldest_e2b
def test_pause_keeps_processes(sandbox):
    handle = sandbox.commands.run("read line; echo $line", background=True, stdin=True)
    sandbox.pause()
    assert not sandbox.is_running()
    assert sandbox.get_info().state == e2b.SandboxState.PAUSED
    sandbox.connect().commands.send_stdin(handle.pid, "resumed\n")
    assert handle.wait().stdout == "resumed\n"


def test_timeout_can_pause_a_sandbox_until_the_next_request(server):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    sandbox = e2b.Sandbox.create(lifecycle=lifecycle, envs={"A": "kept"})
    sandbox.set_timeout(0)
    wait_until(lambda: sandbox.get_info().state == e2b.SandboxState.PAUSED)
    assert run_command(sandbox, "echo $A | tee file") == "kept"
    sandbox.commands.run("sleep 500", background=True).disconnect()
    assert sandbox.pause(mode="filesystem") and not sandbox.pause()
    assert (
        run_command(sandbox.connect(), "echo $A; cat file; pgrep -cf ^sleep.500; true")
        == "kept\nkept\n0"
    )


def test_paused_sandbox_is_deleted_after_its_retention(server, sandbox):
    sandbox.pause()
    assert any((server.state_directory / "paused").iterdir())
    sandbox.set_paused_retention(1)
    wait_until(lambda: not any((server.state_directory / "paused").iterdir()))
    assert list_sandbox_ids() == []


def test_forks_are_independent_and_never_lose_processes_silently(server, sandbox):
    sandbox.files.write("file", "original")
    first, second = sandbox.fork(count=2)
    first.files.write("file", "changed")
    assert [item.files.read("file") for item in (sandbox, second)] == ["original"] * 2
    handle = sandbox.commands.run("sleep 500", background=True)
    if server.summary["backend"] == "firecracker":
        assert [process.pid for process in sandbox.fork()[0].commands.list()] == [handle.pid]
    else:
        with pytest.raises(e2b.SandboxException, match=r'is running.*mode="filesystem"'):
            sandbox.fork()
    with pytest.raises(e2b.SandboxException, match='mode="filesystem"'):
        sandbox.create_snapshot()
    snapshot = sandbox.create_snapshot(mode="filesystem")
    assert e2b.Sandbox.create(snapshot.snapshot_id).files.read("file") == "original"


@oldest_e2b
def test_snapshot_outlives_its_sandbox_until_it_is_deleted(server, sandbox):
    stored_before = set((server.state_directory / "snapshots").iterdir())
    sandbox.files.write("file", "saved")
    snapshot_id = sandbox.create_snapshot().snapshot_id
    sandbox.kill()
    assert [item.snapshot_id for item in sandbox.list_snapshots().next_items()] == [snapshot_id]
    copy = e2b.Sandbox.create(snapshot_id)
    assert [e2b.Sandbox.delete_snapshot(snapshot_id) for _ in range(2)] == [True, False]
    assert copy.files.read("file") == "saved"
    assert set((server.state_directory / "snapshots").iterdir()) == stored_before


def can_reach(sandbox, host_server):
    command = f'curl -sf --noproxy "" {host_server.url}; true'
    return run_command(sandbox, command) == "from the host"


@oldest_e2b
def test_network_is_limited_to_what_the_operator_opened(server, sandbox, host_server):
    with run_host_server() as unlisted_server:
        assert can_reach(sandbox, host_server) and not can_reach(sandbox, unlisted_server)
        rules = {"allow_out": [unlisted_server.address], "deny_out": [e2b.ALL_TRAFFIC]}
        with pytest.raises(e2b.SandboxException, match="--allow-domain"):
            e2b.Sandbox.create(network=rules)
        with pytest.raises(e2b.SandboxException, match="--allow-domain"):
            sandbox.update_network(rules)
        assert unlisted_server.requests == []
    sandbox.update_network({"deny_out": [e2b.ALL_TRAFFIC]})
    assert not can_reach(sandbox, host_server)
    closed = e2b.Sandbox.create(allow_internet_access=False)
    assert not can_reach(closed, host_server)
    closed.update_network({"allow_out": [host_server.address], "deny_out": [e2b.ALL_TRAFFIC]})
    assert can_reach(closed, host_server)


def test_http_request_reaches_a_port_without_the_token(server, sandbox):
    headers = server.get_sandbox_headers(sandbox) | {"E2b-Sandbox-Port": "8000"}
    status, error = server.send_request("GET", "/", headers=headers)
    assert status == 502 and "port is not open" in error["message"]
    service = r"""
        $listener = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8000", Listen => 1);
        $| = 1; print "listening\n"; $client = $listener->accept;
        while (<$client>) { print; last if /^body/ }
        print $client "HTTP/1.0 201 Created\r\n\r\n[1]";
    """
    handle = sandbox.commands.run(f"perl -MIO::Socket::INET -e '{service}'", background=True)
    output = iter(handle)
    assert next(output)[0] == "listening\n"
    assert server.send_request("POST", "/a%20b?c", b"body\n", headers) == (201, [1])
    request_text = "".join(stdout for stdout, _, _ in output)
    assert request_text.startswith("POST /a%20b?c HTTP/1.1") and request_text.endswith("body\n")
    assert headers["X-Access-Token"] not in request_text


@oldest_e2b
def test_dockerfile_is_built_in_a_guest(server, tmp_path):
    for name in ("src/.hidden", "src/nested/file", "one.txt", "two.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "Dockerfile").write_text(
        f"FROM {DEBIAN_IMAGE}\nENV PATH=/opt/tools:$PATH\nWORKDIR /app\nCOPY src .\n"
        "COPY *.txt texts/\nCOPY one.txt /renamed\n"
        f"RUN mkdir -p {tmp_path} && echo $PATH >{tmp_path}/built && echo step output\n"
    )
    template = e2b.Template(file_context_path=tmp_path).from_dockerfile(
        str(tmp_path / "Dockerfile")
    )
    name, messages = f"built-{server.summary['backend']}", []
    assert not e2b.Template.exists(name)
    e2b.Template.build(
        template, name, memory_mb=512, on_build_logs=lambda entry: messages.append(entry.message)
    )
    assert e2b.Template.exists(name) and "step output" in messages
    sandbox = e2b.Sandbox.create(name)
    expected_paths = ["./.hidden", "./nested/file", "./texts/one.txt", "./texts/two.txt"]
    assert run_command(sandbox, "find -type f | sort").split() == expected_paths
    assert run_command(sandbox, "stat -c %U /renamed; id -un").split() == ["root", "user"]
    assert sandbox.files.read(f"{tmp_path}/built").startswith("/opt/tools:/")
    assert not (tmp_path / "built").exists()
    assert sandbox.get_info().memory_mb == 512
    assert not any((server.state_directory / "uploads").iterdir())


@oldest_e2b
def test_start_command_is_ready_in_each_sandbox(server):
    template = (
        e2b.Template()
        .from_template("base")
        .set_envs({"A": "$(not run) `nor this` $HOME"})
        .set_start_cmd('sleep 0.2; echo "$A" >>log; sleep 500', e2b.wait_for_file("log"))
    )
    e2b.Template.build(template, "service:v1")
    e2b.Template.assign_tags("service:v1", "stable")
    sandbox = e2b.Sandbox.create("service:stable")
    assert sandbox.files.read("log") == "$(not run) `nor this` /home/user\n"
    assert len(sandbox.commands.list()) == 1
    with pytest.raises(e2b.SandboxException, match="tag 'default' does not exist"):
        e2b.Sandbox.create("service")


@oldest_e2b
def test_failed_build_reports_its_step_and_leaves_no_template(server):
    template = e2b.Template().from_base_image().run_cmd("echo the cause >&2; exit 7")
    with pytest.raises(e2b.BuildException, match="exit status 7: the cause"):
        e2b.Template.build(template, "failed")
    assert not e2b.Template.exists("failed")
    with pytest.raises(e2b.BuildException, match="cannot be changed"):
        e2b.Template.build(template, "base")


def test_client_image_is_never_a_host_path_or_an_unlisted_registry(server, host_server):
    request_count = len(host_server.requests)
    archive = os.environ.get("AGENTENV_TEST_DEBIAN", "/usr")
    for image, message in [
        (archive, "not a valid image name"),
        (f"{host_server.address}/image", "--registry"),
    ]:
        with pytest.raises(e2b.BuildException, match=message):
            e2b.Template.build(e2b.Template().from_image(image), "refused")
        with pytest.raises(e2b.SandboxException, match=message):
            e2b.Sandbox.create(metadata={"image": image})
    assert len(host_server.requests) == request_count
    assert run_command(e2b.Sandbox.create(metadata={"image": DEBIAN_IMAGE}), "id -un") == "user"


def test_each_kind_of_request_needs_its_own_token(server, sandbox):
    headers = server.get_sandbox_headers(sandbox)
    other_token = server.get_sandbox_headers(e2b.Sandbox.create())["X-Access-Token"]
    assert server.send_request("GET", "/health", headers=headers)[0] == 204
    for token in ("", other_token, API_KEY):
        wrong_headers = headers | {"X-Access-Token": token}
        assert server.send_request("GET", "/health", headers=wrong_headers)[0] == 401
    for key_headers in ({}, {"X-API-Key": other_token}):
        assert server.send_request("GET", "/v2/sandboxes", headers=key_headers)[0] == 401
    _, build = server.send_request("POST", "/v3/templates", {"name": "pending"})
    _, upload = server.send_request("GET", f"/templates/{build['templateID']}/files/ab")
    upload_path = upload["url"].removeprefix(server.url)
    assert server.send_request("PUT", f"{upload_path}0", b"", {})[0] == 401
    assert server.send_request("PUT", upload_path, b"", {})[0] == 200
    assert server.send_request("DELETE", "/templates/pending")[0] == 204
    assert server.send_request("PUT", upload_path, b"", {})[0] == 401


@oldest_e2b
def test_signed_url_allows_one_operation_on_one_path(server, sandbox):
    def send_request(method, url, body=None):
        return server.send_request(method, url.removeprefix(server.url), body, {})

    assert send_request("POST", sandbox.upload_url("one"), b"[1]")[0] == 200
    url = sandbox.download_url("one", use_signature_expiration=600)
    assert send_request("GET", url) == (200, [1])
    assert send_request("POST", url, b"")[0] == 401
    assert send_request("GET", url.replace("path=one", "path=two"))[0] == 401
    assert send_request("GET", sandbox.download_url("one", use_signature_expiration=-9))[0] == 401


def test_invalid_and_unsupported_requests_get_errors_in_e2b_format(server, sandbox):
    for method, path, body, status, text in [
        ("GET", "/volumes", None, 501, "does not support GET /volumes"),
        ("POST", "/v2/sandboxes", b"{", 400, "Invalid JSON"),
        ("POST", "/v2/sandboxes", {"templateID": "base", "timeout": -1}, 400, "timeout"),
        ("POST", "/v2/sandboxes", {"templateID": "../x"}, 404, "not found"),
        ("POST", "/v2/sandboxes", {"templateID": "base", "memoryMB": 4096}, 400, "--max-memory-mb"),
        ("POST", "/v2/sandboxes", {"templateID": "base", "envVars": {"A": "\0"}}, 400, "A"),
        ("POST", "/v2/sandboxes", {"templateID": "base", "mcp": {"a": {}}}, 501, "mcp"),
        (
            "POST",
            "/v2/sandboxes",
            {"templateID": "base", "network": {"rules": {"a": []}}},
            501,
            "rules",
        ),
        ("POST", "/v2/sandboxes", bytes(2 << 20), 413, "maximum size"),
        ("POST", "/v3/templates", {"name": "../x"}, 400, "invalid name"),
        ("GET", "/v2/sandboxes?limit=x", None, 400, "limit"),
    ]:
        actual_status, error = server.send_request(method, path, body)
        assert actual_status == error["code"] == status and text in error["message"], error
    gzip_header = {"Content-Encoding": "gzip"}
    multipart_header = {"Content-Type": "multipart/form-data; boundary=b"}
    json_header = {"Content-Type": "application/json"}
    for path, headers, body, code in [
        ("/files?path=a", gzip_header, gzip.compress(bytes((MAX_UPLOAD_MB << 20) + 1), 1), 413),
        ("/files?path=a", gzip_header, gzip.compress(b"data")[:-4], 400),
        ("/files?path=a", multipart_header, b"--b\r\n\r\ntruncated", 400),
        ("/files?path=a%00", {}, b"", 400),
        ("/files?path=a", {"X-Metadata-Key": "value"}, b"", 501),
        ("/process.Process/List", {"Content-Type": "application/proto"}, b"", 501),
        ("/process.Process/SendSignal", json_header, b"[]", "invalid_argument"),
        ("/filesystem.Filesystem/Remove", json_header, b"{}", "invalid_argument"),
    ]:
        _, error = server.send_request(
            "POST", path, body, server.get_sandbox_headers(sandbox) | headers
        )
        assert error["code"] == code, error
    with pytest.raises(e2b.InvalidArgumentException):
        sandbox.commands.run("echo \0")


def test_sandbox_count_is_limited_and_a_retried_create_counts_once(server, sandbox):
    ids = {e2b.Sandbox.create(idempotency_key="k" * 32).sandbox_id for _ in range(2)}
    assert len(ids) == 1
    path = f"/sandboxes/{sandbox.sandbox_id}/fork"
    status, error = server.send_request("POST", path, {"count": MAX_SANDBOXES - 1})
    assert status == 429 and "--max-sandboxes" in error["message"]


def test_idle_connections_evict_each_other_but_no_command(server, sandbox):
    handle = sandbox.commands.run("read line; echo $line", background=True, stdin=True)
    address = ("127.0.0.1", urllib.parse.urlsplit(server.url).port)
    with contextlib.ExitStack() as stack:
        oldest, *_ = (
            stack.enter_context(socket.create_connection(address, timeout=30))
            for _ in range(MAX_SANDBOXES + SPARE_CONNECTIONS + 1)
        )
        with contextlib.suppress(ConnectionResetError):
            assert oldest.recv(1) == b""
        handle.send_stdin("attached\n")
        assert handle.wait().stdout == "attached\n"


@pytest.fixture
def server_without_spares(tmp_path):
    """A spare may start at any time, and would change the counts of resources."""
    with run_e2b_server(tmp_path / "state", "--spare-sandboxes=0") as server:
        yield server


def test_dropped_clients_leak_nothing(server_without_spares):
    server, sandbox = server_without_spares, e2b.Sandbox.create()
    process = psutil.Process(server.pid)

    def get_held_resources():
        other_fd_count = process.num_fds() - len(process.net_connections("tcp"))
        return other_fd_count, len(process.children(recursive=True)), list_sandbox_ids()

    run_command(sandbox, "true")
    headers = server.get_sandbox_headers(sandbox)
    fd_count, process_count, sandbox_ids = get_held_resources()
    create_body = json.dumps({"templateID": "base", "timeout": 1}).encode()
    watch_headers = headers | {"Content-Type": "application/connect+json"}
    for _ in range(70):  # More than a sandbox's limit on watchers.
        path, body = "/filesystem.Filesystem/WatchDir", encode_envelope({"path": "/tmp"})
        with open_raw_request(server, path, watch_headers, body) as stream:
            receive_until(stream, b'"start"')
    for _ in range(5):
        with (
            open_raw_request(server, "/v2/sandboxes", {"X-API-Key": API_KEY}, create_body),
            open_raw_request(server, "/files?path=partial", headers, b"part", 1 << 20),
        ):
            sandbox.is_running()

    def has_released_resources():
        held = get_held_resources()
        return held[0] <= fd_count and held[1] <= process_count and held[2] == sandbox_ids

    wait_until(has_released_resources, timeout=30)


def kill_guest_of(server, argv):
    """Kill the guest that runs `argv`, and return whether there was one."""
    for process in psutil.Process(server.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.cmdline() == argv:
                process.parent().kill()
                return True
    return False


def test_killed_guest_reports_its_commands_as_lost_and_keeps_its_files(server):
    sandbox = e2b.Sandbox.create()
    sandbox.files.write("file", "kept")
    handle = sandbox.commands.run("sleep 500", background=True)
    wait_until(lambda: kill_guest_of(server, ["sleep", "500"]))
    with pytest.raises(e2b.SandboxException, match="lost"):
        handle.wait()
    assert run_command(sandbox, "cat file") == "kept"
    assert sandbox.commands.list() == []


def test_harbor_runs_a_task(server, tmp_path):
    # Harbor 0.32 imports a module that e2b 2.69 has removed.
    if not (sdk_directory := os.environ.get("AGENTENV_TEST_HARBOR_E2B")):
        skip_missing_dependency("AGENTENV_TEST_HARBOR_E2B, a directory with e2b 2.68: see .ci/run")
    test = format_reward_script('[ "$(cat /app/answer)" = copied-built ]')
    solution = 'echo "$(cat input)-$ORIGIN" >answer'
    task = write_task(tmp_path / "task", test, solution=solution)
    (task / "environment").mkdir()
    (task / "environment/input").write_text("copied")
    (task / "environment/Dockerfile").write_text(
        f"FROM {DEBIAN_IMAGE}\nENV ORIGIN=built\nWORKDIR /app\nCOPY input .\n"
    )
    harbor = Path(sys.executable).with_name("harbor")
    argv = [harbor, "run", "--env", "e2b", "--agent", "oracle", "--path", task, "--yes"]
    env_vars = os.environ | {
        "HARBOR_TELEMETRY": "off",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "HOME": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(filter(None, [sdk_directory, os.environ.get("PYTHONPATH")])),
    }
    subprocess.run([*argv, "--jobs-dir", tmp_path / "jobs"], env=env_vars, cwd=tmp_path, check=True)
    [result_path] = tmp_path.glob("jobs/*/*/result.json")
    result = json.loads(result_path.read_text())
    assert (result["exception_info"], result["verifier_result"]["rewards"]) == (None, {"reward": 1})
    assert list_sandbox_ids() == []
