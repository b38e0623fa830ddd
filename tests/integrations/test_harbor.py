"""The Harbor provider, run by the real `harbor` command and through Harbor's classes."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from support import gpus
from support.harnesses import call_offline, import_harness
from support.helpers import assert_no_leaks, kill_process, require_backend
from support.tasks import (
    BACKENDS,
    DEBIAN_IMAGE,
    SCENARIOS_DIRECTORY,
    format_reward_script,
    require_debian_image,
    require_programs,
    run_host_server,
    write_task,
)

import_harness("harbor")

from harbor.models.task.config import EnvironmentConfig, NetworkPolicy  # noqa: E402
from harbor.models.trial.paths import TrialPaths  # noqa: E402

from agentenv import errors  # noqa: E402
from agentenv.harbor import Environment  # noqa: E402

pytestmark = [pytest.mark.harnesses, pytest.mark.timeout(600)]

HARBOR_COMMAND = [Path(sys.executable).with_name("harbor"), "run", "--agent=oracle", "--yes"]
HARBOR_COMMAND += ["--env=agentenv.harbor:Environment"]
PREBUILT = f"[environment]\ndocker_image = '{DEBIAN_IMAGE}'\n"
WAIT_FOR_FILE = "timeout 60 sh -c 'until test -e {}; do sleep 0.1; done'"
ENTRYPOINT_DOCKERFILE = f"""
FROM {DEBIAN_IMAGE}
ENTRYPOINT ["sh", "-c", "touch /started; exec \\"$@\\"", "sh"]
"""
COMPOSE_FILE = f"""
services:
  main:
    depends_on: {{store: {{condition: service_healthy}}}}
    environment: {{GREETING: "${{GREETING}}"}}
    volumes: [data:/data]
  store:
    image: {DEBIAN_IMAGE}
    command: sh -c "echo evidence >/private; touch /data/ready; sleep infinity"
    healthcheck: {{test: test -e /data/ready, interval: 0.1s, retries: 600}}
    volumes: [data:/data]
volumes: {{data: }}
"""
COMPOSE_TOML = f"""
artifacts = [{{source = "/collected", service = "store"}}]
[[verifier.collect]]
service = "store"
command = "cp /private /collected"
{PREBUILT}
env = {{GREETING = "hello"}}
"""
PHASES_TOML = f"""
[agent]
network_mode = "allowlist"
allowed_hosts = ["127.0.0.1"]
[verifier]
network_mode = "no-network"
{PREBUILT}
network_mode = "no-network"
"""
ALLOWLIST = PREBUILT + "network_mode = 'allowlist'\nallowed_hosts = ['{}']"


def write_tasks(directory, server_url):
    def add_task(name, toml, condition="true", solution="", files=None):
        task = write_task(
            directory / name, format_reward_script(condition), toml, solution=solution
        )
        (task / "environment").mkdir()
        for file_name, text in (files or {}).items():
            (task / "environment" / file_name).write_text(text)

    shutil.copytree(SCENARIOS_DIRECTORY / "tasks", directory)
    fetch = f"curl -fsS {server_url}"
    add_task(
        "entrypoint",
        "",
        WAIT_FOR_FILE.format("/started"),
        files={"Dockerfile": ENTRYPOINT_DOCKERFILE},
    )
    add_task(
        "compose",
        COMPOSE_TOML,
        "test -e /data/ready -a ! -e /private -a $GREETING = hello",
        files={"docker-compose.yaml": COMPOSE_FILE},
    )
    add_task("fractional-cpus", PREBUILT + "cpus = 0.5")
    add_task("phases", PHASES_TOML, f"grep host /page && ! {fetch}", f"{fetch} >/page")
    add_task("wildcard", ALLOWLIST.format("a.example.test"))
    add_task("large-logs", PREBUILT, "head -c 50M /dev/urandom >/logs/verifier/large.log")
    add_task("public", PREBUILT + "network_mode = 'public'")
    add_task("legacy-public", PREBUILT + "allow_internet = true")
    add_task("undeclared-public", PREBUILT, "curl -fsS http://unlisted.test")
    add_task("unlisted-host", ALLOWLIST.format("unlisted.test"))
    add_task("gpu", PREBUILT + "gpus = 1")
    add_task("tpu", PREBUILT + "tpu = {type = 'v6e', topology = '2x4'}")
    privileged = "services: {main: {privileged: true}}"
    add_task("compose-key", PREBUILT, files={"docker-compose.yaml": privileged})


def run_harbor(directory, *arguments):
    return subprocess.run(
        [*HARBOR_COMMAND, "--path=tasks", *arguments],
        cwd=directory,
        env=os.environ | {"HOME": str(directory)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    require_backend(request.param)
    require_debian_image()
    return request.param


@pytest.fixture(scope="module")
def trials(backend, tmp_path_factory):
    """The results of one job that has every task, by task name. Each has its `directory` too."""
    require_programs("buildah", "ip")
    directory = tmp_path_factory.mktemp("harbor")

    def run_job():
        with run_host_server() as server:
            write_tasks(directory / "tasks", server.url)
            options = f"backend={backend}", "allowed_domains=127.0.0.1,*.example.test"
            return run_harbor(directory, *(f"--environment-kwarg={option}" for option in options))

    with assert_no_leaks():
        job = call_offline(run_job)
    assert job.returncode == 0, job.stdout
    results = [
        json.loads(path.read_text()) | {"directory": path.parent}
        for path in directory.glob("jobs/*/*/result.json")
    ]
    return {result["task_name"]: result for result in results}


@pytest.mark.parametrize(
    "name",
    [
        *sorted(path.name for path in (SCENARIOS_DIRECTORY / "tasks").iterdir()),
        *("entrypoint", "compose", "fractional-cpus", "phases", "wildcard", "large-logs"),
    ],
)
def test_oracle_solves_task(trials, name):
    assert trials[name]["exception_info"] is None
    assert trials[name]["verifier_result"]["rewards"] == {"reward": 1}


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("public", "--environment-kwarg network=public"),
        ("legacy-public", "--environment-kwarg network=public"),
        ("undeclared-public", "refused unlisted.test. Pass `--environment-kwarg network=public"),
        ("unlisted-host", "allowed_domains=unlisted.test"),
        ("gpu", "--environment-kwarg gpus=all"),
        ("tpu", "TPU"),
        ("compose-key", "privileged"),
    ],
)
def test_unsupported_task_fails_only_its_own_trial(trials, name, expected_text):
    assert trials[name]["verifier_result"] is None
    assert expected_text in trials[name]["exception_info"]["exception_message"]


def test_large_logs_and_a_sidecars_artifact_are_downloaded(trials):
    assert (trials["large-logs"]["directory"] / "verifier/large.log").stat().st_size == 50 << 20
    assert (trials["compose"]["directory"] / "artifacts/collected").read_text() == "evidence\n"


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"netwrok": "public"}, "Unknown option 'netwrok'"),
        ({"network": "pubic"}, "'none' or 'public'"),
        ({"allowed_domains": "a.test,http://b.test"}, "http://b.test"),
    ],
)
def test_invalid_option_fails_harbors_preflight(options, expected_text):
    with pytest.raises(ValueError, match=expected_text):
        Environment.preflight(options)


def create_environment(directory, backend, task_settings=(), **options):
    (directory / "environment").mkdir(exist_ok=True)
    return Environment(
        environment_dir=directory / "environment",
        environment_name="task",
        session_id="trial",
        trial_paths=TrialPaths(directory),
        task_env_config=EnvironmentConfig(docker_image=DEBIAN_IMAGE, **dict(task_settings)),
        backend=backend,
        **options,
    )


def test_concurrent_trials_share_one_engine_and_wait_without_threads(backend, tmp_path):
    environments = [create_environment(tmp_path, backend, memory_mb=256) for _ in range(37)]

    def count_engine_parts():
        return len(psutil.Process().children()), threading.active_count()

    async def run_trials():
        try:
            await environments[0].start(force_build=False)
            child_count, thread_count = count_engine_parts()
            for environment in environments[1:]:
                await environment.start(force_build=False)
            command = "mkfifo /fifo; read </fifo"
            calls = asyncio.gather(*(environment.exec(command) for environment in environments))
            for environment in environments:
                await environment.exec(WAIT_FOR_FILE.format("/fifo"))
            final_child_count, final_thread_count = count_engine_parts()
            assert final_child_count == child_count and final_thread_count < thread_count + 4
            await asyncio.gather(*(environment.exec("echo >/fifo") for environment in environments))
            assert [result.return_code for result in await calls] == [0] * 37
        finally:
            await asyncio.gather(*(environment.stop(delete=True) for environment in environments))

    with assert_no_leaks():
        asyncio.run(run_trials())


def test_exec_reports_failures_and_stops_cancelled_commands(backend, tmp_path):
    environment = create_environment(tmp_path, backend, network="none")

    async def run_trial():
        await environment.start(force_build=False)
        try:
            result = await environment.exec("echo $A; pwd >&2; exit 3", "/tmp", {"A": "é"})
            assert (result.stdout, result.stderr, result.return_code) == ("é\n", "/tmp\n", 3)
            for options in ({"user": "missing"}, {"cwd": "/missing"}):
                result = await environment.exec("true", **options)
                assert result.return_code == 126 and "missing" in result.stderr
            # An explicit `network=none` accepts refusals, but still opens nothing for a phase.
            assert (await environment.exec("curl -f http://unlisted.test")).return_code
            with pytest.raises(errors.ScenarioError, match=r"allowed_domains=a\.test"):
                policy = NetworkPolicy(network_mode="allowlist", allowed_hosts=["a.test"])
                await environment.set_network_policy(policy)
            with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
                await environment.exec("sleep 500", timeout_sec=1)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(environment.exec("sleep 500"), 0.5)
            assert (await environment.exec("pgrep sleep -a | grep -c 500")).stdout == "0\n"
            kill_process(environment._get_sandbox().host_pid)
            for _ in range(2):
                with pytest.raises(errors.ProcessLostError):
                    await environment.exec("true")
        finally:
            await environment.stop(delete=True)

    with assert_no_leaks():
        asyncio.run(run_trial())


@pytest.mark.skipif(os.geteuid() != 0, reason="creating device nodes needs root")
def test_task_gets_only_the_gpus_that_it_requests(tmp_path, monkeypatch):
    require_backend("sandbox")
    require_debian_image()
    monkeypatch.setenv("AGENTENV_NVIDIA_ROOT", str(gpus.create_driver_root(tmp_path / "driver")))

    async def list_gpus(**task_settings):
        environment = create_environment(tmp_path, "sandbox", task_settings, gpus="1,2")
        await environment.start(force_build=False)
        try:
            return (await environment.exec("ls /dev/nvidia[0-9]")).stdout.split()
        finally:
            await environment.stop(delete=True)

    assert asyncio.run(list_gpus()) == []
    assert asyncio.run(list_gpus(gpus=2, gpu_types=["H100"])) == ["/dev/nvidia0", "/dev/nvidia1"]
    with pytest.raises(errors.ScenarioError, match=r"A100.*H100"):
        asyncio.run(list_gpus(gpus=1, gpu_types=["A100"]))


def test_failed_or_cancelled_start_leaks_nothing(backend, tmp_path):
    async def start_trials():
        mounts = [{"type": "bind", "source": str(tmp_path), "target": "/data"}]
        with pytest.raises(errors.ScenarioError, match="`mounts`, got /data"):
            await create_environment(tmp_path, backend, mounts=mounts).start(force_build=False)
        with pytest.raises(errors.CapacityError):
            await create_environment(tmp_path, backend, memory_mb=1 << 30).start(force_build=False)
        environment = create_environment(tmp_path, backend)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(environment.start(force_build=False), 0.01)
        await environment.stop(delete=True)

    with assert_no_leaks():
        asyncio.run(start_trials())
