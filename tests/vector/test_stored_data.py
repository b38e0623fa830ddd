"""Tests loading the saves, run directory and image store that release 1 wrote on Python 3.11."""

import fcntl
import json
import lzma
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import agentenv
from agentenv.images import host_programs
from support.helpers import PROJECT_ROOT, require_backend
from support.tasks import require_programs, skip_missing_dependency

RELEASE_DIRECTORY = PROJECT_ROOT / "tests/data/release_1"
# The saves contain absolute paths under this directory.
WORK_DIRECTORY = Path("/tmp/stored-release-1")


@pytest.fixture(scope="module")
def work_directory():
    require_backend("sandbox")
    lock_fd = os.open(WORK_DIRECTORY.with_suffix(".lock"), os.O_RDONLY | os.O_CREAT, 0o644)
    with open(lock_fd) as lock_file, pytest.MonkeyPatch.context() as patch:
        fcntl.flock(lock_file, fcntl.LOCK_EX)  # Another test run may be using the directory.
        shutil.rmtree(WORK_DIRECTORY, ignore_errors=True)
        shutil.copytree(RELEASE_DIRECTORY / "inputs", WORK_DIRECTORY)
        for name in ("images", "run"):
            shutil.copytree(RELEASE_DIRECTORY / name, WORK_DIRECTORY / name)
        patch.setenv("AGENTENV_IMAGES", str(WORK_DIRECTORY / "images"))
        yield WORK_DIRECTORY
        shutil.rmtree(WORK_DIRECTORY, ignore_errors=True)


pytestmark = [pytest.mark.usefixtures("work_directory"), pytest.mark.timeout(600)]


def run_python(*arguments):
    argv = [sys.executable, *map(str, arguments)]
    return subprocess.run(argv, cwd=WORK_DIRECTORY, capture_output=True, text=True)


def get_json_output(*arguments):
    process = run_python(*arguments)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def read_expected(name):
    return json.loads((RELEASE_DIRECTORY / f"expected/{name}.json").read_text())


def extract_save(name):
    path = WORK_DIRECTORY / f"{name}.save"
    path.write_bytes(lzma.decompress((RELEASE_DIRECTORY / f"saves/{name}.save.xz").read_bytes()))
    return path


def require_programs_under_usr():
    if host_programs.list_system_directories() != ["/usr"]:
        skip_missing_dependency(
            "a host whose programs are all under /usr, as those of the stored image were"
        )


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("cartpole", "gymnasium"),
        ("pong", "ale_py"),
        ("hopper", "mujoco"),
        ("hooks", "gymnasium"),
        ("large_observations", "gymnasium"),
        ("library_lambdas", "gymnasium"),
    ],
)
def test_gymnasium_save_loads_without_its_factory(name, package):
    pytest.importorskip(package)
    assert get_json_output("trainer.py", "load", name, extract_save(name)) == read_expected(name)


@pytest.mark.parametrize(
    ("name", "program"),
    [("harbor_task", "bash"), ("rest_api", "python3"), ("browser", "chromium-headless-shell")],
)
def test_task_save_loads(name, program):
    require_programs_under_usr()
    require_programs(program)
    assert get_json_output("trainer.py", "load", name, extract_save(name)) == read_expected(name)


@pytest.mark.parametrize("name", ["lambda_factory", "main_class"])
def test_save_with_bytecode_requires_its_factory(name):
    with pytest.raises(agentenv.SaveError, match=r"load_vec\(path, env=factory\)"):
        agentenv.load_vec(extract_save(name))


@pytest.mark.parametrize("backend", ["sandbox", "process"])
@pytest.mark.parametrize("name", ["lambda_factory", "main_class", "hooks"])
def test_complete_state_is_restored_into_passed_factory(name, backend):
    results = get_json_output("trainer.py", "load", name, extract_save(name), backend, "pass_env")
    assert results == read_expected(name)


def test_class_moved_from_main_to_module_keeps_state_and_config():
    script = f"""if True:
        import agentenv, json, trainer
        with agentenv.load_vec({str(extract_save("main_class"))!r}, trainer.MainEnv) as envs:
            print(json.dumps(trainer.collect_results(envs, trainer.CASES["main_class"])))
    """
    assert get_json_output("-c", script) == read_expected("main_class")


def test_run_directory_is_reported_and_resumed():
    report = get_json_output("-m", "agentenv", "report", "run", "--json")
    for key in ("episodes", "faults", "charts", "warnings"):
        assert report[key] == read_expected("report")[key]
    options = ["--run-dir", "run", "--resume", "--policy", "stored_envs:choose_action", "--json"]
    summary = get_json_output("-m", "agentenv", "run", "scenario.toml", *options)
    (environment,) = summary["environments"]
    (expected,) = read_expected("resumed_run")["environments"]
    assert {key: environment[key] for key in expected} == expected


def test_image_store_lists_and_runs_its_images():
    listed_images = get_json_output("-m", "agentenv", "image", "list", "--json")["images"]
    for image in read_expected("images")["images"]:
        assert image in [{key: listed[key] for key in image} for listed in listed_images]
    require_programs_under_usr()
    with agentenv.make("Shell-v0", image="tiny", mounts={"/usr": "/usr"}, backend="sandbox") as env:
        env.reset()
        assert env.step("cat /etc/greeting")[0]["output"] == "from the stored image\n"
