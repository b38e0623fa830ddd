"""Tests of installing from a wheel and from a git URL. Both use the package index."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from support.helpers import PROJECT_ROOT, get_local_backend

pytestmark = pytest.mark.timeout(600)
PYPROJECT = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())


def run_uv(*arguments):
    uv = pytest.importorskip("uv").find_uv_bin()
    subprocess.run([uv, "--quiet", "--no-python-downloads", *arguments], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("wheel")
    run_uv(
        "build", "--wheel", "--python", sys.executable, "--out-dir", output_directory, PROJECT_ROOT
    )
    (path,) = output_directory.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def git_url():
    """A URL that installs the checkout's HEAD, without uncommitted changes."""
    if not (PROJECT_ROOT / ".git").exists():
        pytest.skip("this needs a git checkout")
    return f"git+{PROJECT_ROOT.resolve().as_uri()}"


@pytest.fixture(scope="module", params=["wheel", "git_url"])
def venv(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param) / "venv"
    run_uv("venv", "--python", sys.executable, directory)
    run_uv("pip", "install", "--python", directory, request.getfixturevalue(request.param))
    return directory


def run_in_venv(venv, program, *arguments):
    env_vars = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    argv = [venv / "bin" / program, *arguments]
    return subprocess.run(argv, cwd=venv.parent, env=env_vars, capture_output=True, text=True)


@pytest.mark.parametrize("package", ["engine/agentenv", "guest_agent/agentenv_guest"])
def test_wheel_contains_every_package_file(wheel, package):
    source = PROJECT_ROOT / package
    expected = {
        str(path.relative_to(source.parent))
        for path in source.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        actual = {name for name in archive.namelist() if name.startswith(f"{source.name}/")}
    assert actual == expected
    assert f"{source.name}/py.typed" in actual


def test_gridworld_scenario_runs_outside_checkout(venv):
    shutil.copy(PROJECT_ROOT / "scenarios/gridworld.toml", venv.parent)
    result = run_in_venv(
        venv, "agentenv", "run", "gridworld.toml", "--backend", get_local_backend()
    )
    assert result.returncode == 0 and "episodes" in result.stdout, result.stderr


def test_example_command_in_help_runs(venv):
    help_text = run_in_venv(venv, "agentenv", "--help").stdout
    example_argv = help_text.partition("To try it: ")[2].splitlines()[0].split()
    result = run_in_venv(venv, *example_argv, "--backend", get_local_backend())
    assert result.returncode == 0 and "200 episodes" in result.stdout, result.stderr


def test_missing_extra_error_lists_packages_to_install(venv):
    traceback = run_in_venv(venv, "python", "-c", "import agentenv; agentenv.rllib").stderr
    packages = " ".join(map(repr, PYPROJECT["project"]["optional-dependencies"]["rllib"]))
    assert f"`pip install {packages}`" in traceback and str(venv) in traceback
