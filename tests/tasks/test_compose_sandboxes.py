"""Sandboxes of a pool that have Compose services."""

import pytest

import agentenv
from agentenv.images import store
from support.compose import WEB_SERVICE, require_busybox_image
from support.helpers import START_TIMEOUT, kill_process, wait_until
from support.tasks import run_host_server

SERVICES = """
services:
  web:
    <<: *web
    environment: [PAGE=$PAGE]
    volumes: [data:/www/data]
    depends_on: {setup: {condition: service_completed_successfully}}
  setup: {image: BUSYBOX, command: sh -c 'echo once >>/data/setup', volumes: [data:/data]}
  default: {image: BUSYBOX, command: sleep 999, working_dir: /work, environment: [A=1, B=1]}
volumes: {data: }
"""


def write_compose_file(directory, text):
    (path := directory / "compose.yaml").write_text(
        WEB_SERVICE + text.replace("BUSYBOX", require_busybox_image())
    )
    return path


@pytest.fixture
def pool(backend):
    with agentenv.SandboxPool(backend=backend, start_timeout=START_TIMEOUT) as pool:
        yield pool


@pytest.fixture
def project(tmp_path):
    return agentenv.load_compose(write_compose_file(tmp_path, SERVICES), {"PAGE": "page"})


def fetch(client, *urls):
    return client.exec(["wget", "-qO-", *urls]).stdout.decode().split()


def test_commands_and_files_reach_named_service(pool, project, tmp_path):
    sandbox = pool.create(compose=project, env={"B": "2"})
    assert sorted(sandbox.service_names) == ["default", "setup", "web"]
    assert sandbox.exec("echo $A$B $PWD $PAGE").stdout == b"12 /work\n"
    web = sandbox.get_service("web")
    assert web.exec("echo $(hostname) $PAGE $B").stdout == b"web page\n"
    web.write_file("/www/new", "written\n")
    assert fetch(web, "localhost") == ["page"]
    assert fetch(sandbox.get_service("default"), "web/new") == ["written"]
    assert b"response:200" in sandbox.read_service_log("web")
    with pytest.raises(FileNotFoundError):
        sandbox.read_file("/www/new")
    with pytest.raises(KeyError, match="services are"):
        sandbox.get_service("db")
    with run_host_server() as server:
        assert fetch(web, server.url) == []
        sandbox.set_network(allowed_domains=[server.address])
        assert fetch(web, "web", server.url) == ["page", "from", "the", "host"]
        sandbox.set_network("none")
        assert fetch(web, server.url) == []
    sandbox.stop_service("web")
    assert fetch(sandbox, "web") == []
    web.download("/www", tmp_path / "www")
    assert (tmp_path / "www/data/setup").read_text() == "once\n"
    sandbox.start_services()
    assert fetch(sandbox, "web/new", "web/data/setup") == ["written", "once"]

    text = "services: {main: , db: {image: BUSYBOX, command: sh -c 'echo bad flag; exit 2'}}"
    with pytest.raises(agentenv.ServiceError, match=r"status 2.*\n.*bad flag") as error:
        pool.create(require_busybox_image(), compose=write_compose_file(tmp_path, text))
    assert error.value.service_name == "db"
    wait_until(lambda: pool.sandbox_count == 1)


def test_create_waits_until_entrypoint_is_idle(pool):
    command = ["sh", "-c", "for i in $(seq 30000); do :; done; exec httpd -f -h /seed/nested"]
    diff_ids = store.find_image(require_busybox_image()).diff_ids
    image = store.add_layered_image(diff_ids, {"Entrypoint": command}, None)
    assert fetch(pool.create(image.id, start_entrypoint=True), "localhost/file")[-1] == "image"


def test_copies_and_restarts_keep_files_of_all_services(pool, project, tmp_path):
    sandbox = pool.create(compose=project)
    sandbox.get_service("web").write_file("/www/new", "written\n")
    urls, expected = ("web/new", "web/data/setup"), ["written", "once"]
    if pool.backend == "firecracker":
        assert fetch(sandbox.fork()[0], *urls) == expected
    else:
        with pytest.raises(agentenv.SnapshotError, match="httpd"):
            sandbox.fork()
    for copy in sandbox.fork(2, include_processes=False):
        assert fetch(copy, *urls) == expected
        copy.close()
    sandbox.snapshot(include_processes=False).save(tmp_path / "snapshot")
    assert fetch(pool.create(snapshot=pool.load_snapshot(tmp_path / "snapshot")), *urls) == expected

    kill_process(sandbox.host_pid)
    wait_until(lambda: sandbox.restart_count == 1)
    sandbox.start_services()
    assert fetch(sandbox, *urls) == expected
