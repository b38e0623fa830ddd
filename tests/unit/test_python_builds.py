"""The engine uses only what every build of Python has, conda-forge's and uv's included."""

import ast
import re

import pytest

import agentenv
from agentenv_guest.protocol import frames
from support.helpers import PROJECT_ROOT, run_script

# Absent where Python was built against glibc 2.17. There `os.closerange` closes one at a time.
NONPORTABLE_NAME = re.compile(
    r"os\.(pidfd_\w+|P_PIDFD|PIDFD_\w+|memfd_create|MFD_\w+|closerange|copy_file_range|getrandom"
    r"|statx|RWF_\w+|CLONE_NEWCGROUP|CLONE_NEWTIME|POSIX_SPAWN_CLOSEFROM)"
    r"|signal\.pidfd_send_signal|fcntl\.(F_ADD_SEALS|F_GET_SEALS|F_SEAL_\w+)"
)


def find_nonportable_names(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id=module), attr=name):
                names.append(f"{module}.{name}")
            case ast.ImportFrom(module=module, names=aliases):
                names += [f"{module}.{alias.name}" for alias in aliases]
    return list(filter(NONPORTABLE_NAME.fullmatch, names))


def test_scanner_finds_attributes_and_imports():
    source = "from fcntl import F_SEAL_GROW\nos.closerange(3, 9)\nos.close(3)"
    assert find_nonportable_names(source) == ["fcntl.F_SEAL_GROW", "os.closerange"]


@pytest.mark.parametrize("directory", ["engine", "guest_agent", "bench", "examples", "tests"])
def test_source_uses_no_nonportable_name(directory):
    paths = list((PROJECT_ROOT / directory).rglob("*.py"))
    assert paths
    assert not [(path, name) for path in paths for name in find_nonportable_names(path.read_text())]


@pytest.mark.parametrize("has_close_range", [True, False])
def test_close_fd_range_and_keep_only_fds(has_close_range):
    source = f"""
        import os
        from agentenv_guest.system import linux
        if not {has_close_range}:
            linux._SYS_CLOSE_RANGE = 9999  # The kernel answers ENOSYS.
        def list_fds():
            return [fd for fd in range(3, 300) if os.path.exists(f"/proc/self/fd/{{fd}}")]
        null, zero = os.open("/dev/null", 0), os.open("/dev/zero", 0)
        for fd in (10, 11, 12, 13, 200):
            os.dup2(null, fd)
        linux.close_fd_range(11, 12)
        print(list_fds())
        linux.keep_only_fds({{1: 1, 2: 2, null: zero, zero: null, 20: null}})
        print(list_fds(), os.readlink(f"/proc/self/fd/{{null}}"))
    """
    assert run_script(source) == "[3, 4, 10, 13, 200]\n[3, 4, 20] /dev/zero\n"


def test_template_refuses_a_trainer_with_another_python_version(monkeypatch):
    monkeypatch.setattr(frames, "PREPARE_REQUEST", ["prepare", "3.11"])
    with pytest.raises(agentenv.EnvError, match=r"trainer runs Python 3\.11"):
        agentenv.make("GridWorld-v0", backend="process")
