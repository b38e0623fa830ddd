"""The env constructor that a template runs has no access to guests, and has a guest's limits."""

import os
import time
from pathlib import Path

import psutil
import pytest

import agentenv
from agentenv_guest.system import linux
from support.envs import ControlledEnv, try_call
from support.helpers import TIMEOUT_SCALE, kill_process, require_backend

pytestmark = pytest.mark.timeout(120 * TIMEOUT_SCALE)


def read_notes_of_other_guests():
    """Return each `note` file of another guest that this process can reach."""
    own_directory = Path(os.environ["TMPDIR"]).parent
    paths = [Path(f"/proc/{pid}/cwd/note") for pid in os.listdir("/proc") if pid.isdigit()]
    if own_directory != Path("/run"):
        paths += own_directory.parents[1].glob("*/*/work/note")
    return [text for path in paths if (text := try_call(path.read_text)) == "private"]


def create_inspecting_env():
    """Record what the first constructor call sees. Guests inherit that from their template."""
    if not hasattr(os, "template_view"):
        os.template_view = {
            "pid": os.getpid(),
            "notes": read_notes_of_other_guests(),
            "process_count": sum(map(str.isdigit, os.listdir("/proc"))),
            "unshare": try_call(linux.unshare, os.CLONE_NEWNS),
        }
    return ControlledEnv()


@pytest.mark.parametrize("backend", ["process", "sandbox"])
def test_restarted_template_cannot_access_running_guests(backend):
    require_backend(backend)
    with agentenv.make_vec(create_inspecting_env, 2, backend=backend) as envs:
        envs.set_attr("pending_function", [None, lambda: Path("note").write_text("private")])
        envs.get_attr("pending_function")
        first_guest, second_guest = (psutil.Process(status.pid) for status in envs.status())
        kill_process(first_guest.parent().pid)
        kill_process(first_guest.pid)
        envs.reset(seed=0)
        view, _ = envs.call("run_function", lambda: os.template_view)
        assert envs.status()[1].pid == second_guest.pid
    assert view["notes"] == []
    assert view["unshare"] == "RefusedError"
    if backend == "sandbox":
        assert view["process_count"] == 2  # The template, and the init process of its namespace.


def test_process_guest_cannot_read_another_guests_files():
    with agentenv.make_vec(ControlledEnv, 2, backend="process") as envs:
        envs.call("run_function", lambda: Path("note").write_text("private"))
        note_path, _ = envs.call("run_function", os.path.abspath, "note")
        results = envs.call("run_function", try_call, Path(note_path).read_text)
    assert results == ("private", "PermissionError")


def test_constructor_in_template_is_subject_to_memory_limit():
    def create_env():
        block = b"x" * (192 << 20)
        time.sleep(60)
        return block

    with pytest.raises(agentenv.EnvError, match="out of memory"):
        agentenv.make(create_env, backend="process", memory_mb=128, start_timeout=50)
