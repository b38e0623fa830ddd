"""Helper processes that hang, crash or are refused, and imports after a change of root."""

import os
import signal
import subprocess
import textwrap
import time

import anyio
import psutil
import pytest

import agentenv
from agentenv.backends import fork_template, host
from agentenv.backends.firecracker import backend as firecracker
from agentenv.backends.sandbox import backend as sandbox
from agentenv.doctor import guest_checks, probes
from agentenv.images import tools
from agentenv.images.errors import BackendUnavailable
from support.envs import ControlledEnv
from support.helpers import (
    TIMEOUT_SCALE,
    assert_no_leaks,
    kill_process,
    require_backend,
    run_script,
    start_script,
    wait_until,
)

pytestmark = pytest.mark.timeout(120 * TIMEOUT_SCALE)
TIMEOUT = 3 * TIMEOUT_SCALE


@pytest.fixture(autouse=True)
def hide_firecracker(monkeypatch):
    monkeypatch.setenv("AGENTENV_FIRECRACKER", "/nowhere")


def inject_source(monkeypatch, module, source, function_name="build_helper_command"):
    """Run `source` before `main` in each helper process that `module` starts."""
    build_command = getattr(tools, function_name)

    def build_patched_command(*arguments):
        *argv, code = build_command(*arguments)
        imports, _, call = code.rpartition("; ")
        return [*argv, f"{imports}\n{textwrap.dedent(source)}\n{call}"]

    monkeypatch.setattr(module, function_name, build_patched_command)


def find_helper(module_name, parent_pid=None):
    """Return the deepest process that runs `module_name`."""
    descendants = psutil.Process(parent_pid).children(recursive=True)
    matches = [child for child in descendants if f"{module_name}.main" in " ".join(child.cmdline())]
    return max(matches, key=lambda process: len(process.parents()))


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_stopped_reaper_times_out_without_leaks(monkeypatch):
    async def main():
        async with host.open_host() as engine_host:
            reaper = find_helper("reaper")  # Its child has the same command line until exec.
            program = await engine_host.start_process(["/bin/sleep", "600"], [2], {})
            monkeypatch.setattr(host, "REAPER_TIMEOUT", 0.5)
            reaper.suspend()
            with pytest.raises(agentenv.BackendError, match=r"reaper .* 'run' within 0\.5 s"):
                await engine_host.start_process(["/bin/true"], [2], {})
            assert not program.is_running()

    with assert_no_leaks():
        anyio.run(main)


def test_close_returns_with_a_stopped_reaper(monkeypatch):
    with assert_no_leaks(), agentenv.make(ControlledEnv, backend="process") as env:
        daemon_pid = env.call(
            "run_function", lambda: subprocess.Popen(["setsid", "sleep", "600"]).pid
        )
        daemon = psutil.Process(daemon_pid)
        monkeypatch.setattr(host, "REAPER_TIMEOUT", 0.5)
        find_helper("reaper").suspend()
    assert has_exited(daemon)


def test_stopped_reaper_does_not_outlive_the_trainer(tmp_path):
    source = (
        "import agentenv; env = agentenv.make('GridWorld-v0', backend='process'); print(); input()"
    )
    with start_script(source, env={"TMPDIR": str(tmp_path)}) as trainer:
        trainer.stdout.readline()
        (reaper := find_helper("reaper", trainer.pid)).suspend()
        wait_until(lambda: reaper.status() == psutil.STATUS_STOPPED)
        kill_process(trainer.pid)
        try:
            wait_until(lambda: has_exited(reaper))
        except AssertionError:
            reaper.resume()
            raise
    assert not list(tmp_path.glob("agentenv-*"))


def test_reaper_that_hangs_at_start_times_out(monkeypatch):
    inject_source(monkeypatch, host, "import time; time.sleep(600)")
    monkeypatch.setattr(host, "REAPER_TIMEOUT", 0.5)
    with assert_no_leaks(), pytest.raises(agentenv.BackendError, match=r"'ping' within 0\.5 s"):
        agentenv.make(ControlledEnv, backend="process")


def test_spinning_reaper_is_terminated_without_the_trainer(monkeypatch):
    source = """
        agentenv.backends.reaper.MAX_CPU_SECONDS = 0.2
        agentenv.backends.reaper.fork_server.redirect_fds = lambda *arguments: sum(range(10**12))
    """
    inject_source(monkeypatch, host, source)
    engine_host = host.Host()
    engine_host.start_reaper()
    try:
        assert engine_host._reaper_popen.wait(20 * TIMEOUT_SCALE) == -signal.SIGPROF
    finally:
        engine_host._reaper_popen.kill()
        engine_host.reaper.close()
        engine_host.output_drain.close()


def test_suspended_trainer_does_not_time_out():
    source = """
        import anyio, os, signal
        from agentenv.backends import host
        async def main():
            async with host.open_host() as engine_host:
                host.REAPER_TIMEOUT = 3
                os.kill(engine_host._reaper_popen.pid, signal.SIGSTOP)
                print("sending")
                await engine_host.call_reaper("ping")
                print("replied")
        anyio.run(main)
    """
    with start_script(source) as trainer:
        assert trainer.stdout.readline() == "sending\n"
        time.sleep(0.2)
        trainer.send_signal(signal.SIGSTOP)
        time.sleep(3.5)
        trainer.send_signal(signal.SIGCONT)
        time.sleep(0.2)
        find_helper("reaper", trainer.pid).resume()
        assert trainer.communicate()[0] == "replied\n"


def test_factory_that_hangs_in_setup_times_out_without_fallback(monkeypatch):
    require_backend("sandbox")
    inject_source(monkeypatch, sandbox, "import os, signal; os.kill(os.getpid(), signal.SIGSTOP)")
    monkeypatch.setattr(sandbox, "SETUP_TIMEOUT", 0.5)
    with assert_no_leaks(), pytest.raises(agentenv.BackendError, match=r"factory .* within 0\.5 s"):
        agentenv.make(ControlledEnv)


@pytest.mark.parametrize(
    ("backend", "helper"),
    [("sandbox", "factory"), ("sandbox", "template"), ("process", "template")],
)
def test_stopped_fork_server_is_replaced(backend, helper, monkeypatch):
    require_backend(backend)
    monkeypatch.setattr(sandbox, "MIN_REQUEST_TIMEOUT", 0)
    with agentenv.make_vec(ControlledEnv, 1, backend=backend, start_timeout=2 * TIMEOUT) as envs:
        expected = envs.reset(seed=0)[0].tolist()
        guest = psutil.Process(envs.status()[0].pid)
        server = guest.parent() if helper == "template" else find_helper(helper)
        server.suspend()
        kill_process(guest.pid)
        assert envs.reset(seed=0)[0].tolist() == expected
        wait_until(lambda: has_exited(server))


def test_tool_that_hangs_is_killed(monkeypatch):
    monkeypatch.setattr(tools, "TOOL_TIMEOUT", 1.2)
    with assert_no_leaks():
        with pytest.raises(agentenv.BackendError, match=r"sleep did not exit within 1\.2 s"):
            tools.run_tool("sleep", "600")
        with (
            pytest.raises(agentenv.BackendError, match="within"),
            tools.open_tool_stdin("sleep", "600"),
        ):
            pass


EXCEED_COPY_LIMIT = """
    from agentenv.backends.sandbox import staging
    staging.MAX_COPIED_BYTES = 0
    staging.StagingRoot._mount_masked_overlay = lambda *arguments: open("/missing")
"""


def make_failing_source(statement):
    return f"""
        from agentenv_guest.system import linux
        def raise_error(*arguments):
            {statement}
        linux.enter_empty_namespaces = raise_error
    """


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("del agentenv.backends.sandbox.factory.os.umask", "AttributeError"),
        (make_failing_source("1 / 0"), r"(?s)in raise_error\b.*ZeroDivisionError"),
        (make_failing_source("import colorsys"), "cannot import 'colorsys' after a change"),
        (make_failing_source("open('/missing')"), "No such file"),
        (make_failing_source("raise PermissionError(13, 'not a mount')"), "not a mount"),
        (make_failing_source("linux.mount('x', '/missing', 'tmpfs')"), "No such file"),
        ("import ctypes.util; ctypes.util.find_library = {'c': 'libc.so.6'}.get", "so.2 loads"),
        (EXCEED_COPY_LIMIT, r"setup failed: .* Use a smaller directory\.$"),
    ],
    ids=["setup", "request", "import", "ENOENT", "EACCES", "mount", "ldconfig", "copy limit"],
)
def test_unexpected_factory_error_is_raised_without_fallback(source, expected, monkeypatch):
    require_backend("sandbox")
    inject_source(monkeypatch, sandbox, source)
    with pytest.raises(agentenv.BackendError, match=expected) as raised:
        agentenv.make(ControlledEnv)
    assert not isinstance(raised.value, BackendUnavailable)
    assert "apparmor" not in str(raised.value) and "apt install" not in str(raised.value)


MISSING_LIBSECCOMP = """
    import ctypes.util
    ctypes.util.find_library = {"c": "libc.so.6"}.get
    agentenv.backends.seccomp._LIBRARY_NAME = "libmissing.so"
"""


@pytest.mark.parametrize(
    ("source", "expected_fix", "unrelated_fix"),
    [
        (MISSING_LIBSECCOMP, "apt install libseccomp2", "apparmor"),
        (make_failing_source("linux.mount('x', '/tmp', 'missingfs')"), "apparmor", "libseccomp"),
    ],
    ids=["libseccomp", "ENODEV"],
)
def test_refusal_gives_its_fix_and_auto_falls_back(
    source, expected_fix, unrelated_fix, monkeypatch
):
    require_backend("sandbox")
    inject_source(monkeypatch, sandbox, source)
    with pytest.raises(sandbox.SandboxRefused, match=expected_fix) as raised:
        agentenv.make(ControlledEnv, backend="sandbox")
    assert unrelated_fix not in str(raised.value)
    with agentenv.make(ControlledEnv) as env:
        assert env.status().backend == "process"


@pytest.fixture
def fake_kvm(monkeypatch, tmp_path):
    """Let the KVM probe run, with a VMM that prints its version and otherwise exits."""
    for name in ("firecracker", "jailer"):
        (tmp_path / name).write_text("#!/bin/sh\necho Firecracker v1.12.1\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("AGENTENV_FIRECRACKER", str(tmp_path / "firecracker"))
    monkeypatch.setenv("AGENTENV_CACHE", str(tmp_path / "cache"))
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, *rest: path == "/dev/kvm" or access(path, *rest))
    monkeypatch.setattr(tools, "find_program", lambda name: name)
    monkeypatch.setattr(firecracker.kernel, "find_kernel", lambda: tmp_path / "jailer")
    monkeypatch.setattr(firecracker.FirecrackerBackend, "_build_boot_files", lambda *arguments: {})
    return tmp_path / "cache/probe"


def test_auto_falls_back_if_the_vmm_does_not_boot(fake_kvm):
    with agentenv.make(ControlledEnv) as env:
        assert env.status().backend != "firecracker"
    assert [path.read_text()[:10] for path in fake_kvm.iterdir()] == ["it stopped"]


def test_unexpected_probe_error_is_not_cached_and_auto_raises(fake_kvm, monkeypatch):
    inject_source(monkeypatch, host, "del agentenv.backends.reaper.fork_server.exec_program")
    with pytest.raises(agentenv.BackendError, match=r"(?s)KVM probe .*AttributeError"):
        agentenv.make(ControlledEnv)
    assert not fake_kvm.exists()


@pytest.mark.parametrize(
    ("error", "status"),
    [(sandbox.SandboxRefused("refused"), "warn"), (agentenv.BackendError("unexpected"), "fail")],
)
def test_doctor_gives_the_namespace_fix_only_for_a_refusal(error, status, monkeypatch):
    def raise_error(*arguments):
        raise error

    monkeypatch.setattr(probes, "run_probe", raise_error)
    monkeypatch.setattr(guest_checks.host_checks, "get_namespace_fix", lambda: ["namespace fix"])
    results = guest_checks.GuestChecks(60).run()
    result = next(result for result in results if result.check == "namespaces")
    assert (result.status, result.fix) == (status, ["namespace fix"] * (status == "warn"))


def test_disabled_imports_load_no_file_and_tracebacks_still_print(tmp_path):
    (tmp_path / "sample_module.py").write_text("print('imported')")
    source = f"""
        import os, sys
        from agentenv_guest.system import fork_server, import_guard
        sys.path.insert(0, {str(tmp_path)!r})
        os.dup2(1, 2)
        with import_guard.imports_disabled():
            os.waitpid(fork_server.fork_child(lambda: __import__("sample_module")), 0)
        import sample_module
    """
    first_line, *_, error_line, last_line = run_script(source).splitlines()
    assert first_line.startswith("Traceback") and last_line == "imported"
    assert error_line.startswith("ImportError: cannot import 'sample_module'")


@pytest.mark.parametrize(
    "function", ["process_setup.drop_privileges", "root_filesystem._populate_root"]
)
def test_imports_are_disabled_inside_a_container(function, monkeypatch):
    require_backend("sandbox")
    source = f"""
        from agentenv_guest.tasks.container import process_setup, root_filesystem
        {function} = lambda *arguments: __import__("colorsys")
    """
    inject_source(monkeypatch, fork_template, source, "build_python_command")
    with (
        pytest.raises(agentenv.EnvError, match="cannot import 'colorsys' after a change"),
        agentenv.make("Shell-v0", backend="sandbox") as env,
    ):
        env.reset()
