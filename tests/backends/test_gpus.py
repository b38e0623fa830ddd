"""Tests the `gpus` option against a fake driver. `test_real_gpus.py` uses a real one."""

import ctypes
import json
import logging
import os
import subprocess
import sys

import gymnasium
import pytest
from click.testing import CliRunner

import agentenv
from agentenv.backends import selection
from agentenv.cli.commands import main
from agentenv.doctor.gpu_checks import check_gpus
from support import gpus
from support.gpus import CONTROL_DEVICES, DeviceEnv, HookedDeviceEnv, list_usable_devices
from support.helpers import build_unprivileged_prefix, kill_process, require_backend, run_script
from support.tasks import format_reward_script, run_command, write_task

LIST_DEVICES_COMMAND = "cd /dev; for name in nvidia*; do : <>$name && echo $name; done 2>&-; :"


@pytest.fixture
def driver_root(tmp_path_factory, monkeypatch):
    try:
        root = gpus.create_driver_root(tmp_path_factory.mktemp("driver"))
    except PermissionError:
        pytest.skip("creating device nodes needs root")
    require_backend("sandbox")
    root.chmod(0o755)
    monkeypatch.setenv("AGENTENV_NVIDIA_ROOT", str(root))
    return root


def make_gpu_vec(env, num_envs=None, **options):
    return agentenv.make_vec(env, num_envs, **{"backend": "sandbox", "gpus": [1]} | options)


def describe_driver_files():
    ctypes.CDLL("libcuda.so.1")
    with open(os.environ["__EGL_VENDOR_LIBRARY_FILENAMES"]) as file:
        egl_library = json.load(file)["ICD"]["library_path"]
    libraries = sorted(os.listdir(os.environ["LD_LIBRARY_PATH"].split(":")[-1]))
    return libraries, egl_library, subprocess.call("nvidia-smi")


def test_guests_get_gpus_cyclically_and_keep_them(driver_root, caplog, monkeypatch):
    monkeypatch.setattr(selection, "_logged_choices", set())
    with (
        caplog.at_level(logging.INFO, "agentenv"),
        make_gpu_vec(lambda: DeviceEnv(False), 3, gpus=[0, 2], backend="auto") as envs,
    ):
        envs.reset(seed=0)
        kill_process(envs.status()[1].pid)
        assert [set(names) for names in envs.call("run", list_usable_devices, "/dev")] == [
            {name, *CONTROL_DEVICES} for name in ("nvidia2", "nvidia1", "nvidia2")
        ]
        libraries, egl_library, smi_status = envs.call("run", describe_driver_files)[0]
    assert libraries == ["libcuda.so", "libcuda.so.1", f"libcuda.so.{gpus.DRIVER_VERSION}"]
    assert (egl_library, smi_status) == ("libEGL_nvidia.so.0", 0)
    assert "using the sandbox backend, because a microVM cannot have" in caplog.text


def test_ordinary_user_gets_only_selected_gpus_on_both_backends(driver_root, tmp_path):
    source = f"""
        import ctypes, agentenv
        from support.gpus import DeviceEnv, list_usable_devices

        for backend, directory in (("sandbox", "/dev"), ("process", "{driver_root}/dev")):
            options = {{"backend": backend, "gpus": [0, 1], "gpus_per_sandbox": 2}}
            with agentenv.make_vec(lambda: DeviceEnv(False), 1, **options) as envs:
                envs.call("run", lambda: bool(ctypes.CDLL("libcuda.so.1")))
                envs.call("run", lambda: open("/proc/self/comm", "w").close())
                print(*envs.call("run", list_usable_devices, directory)[0])
    """
    env_vars = {"AGENTENV_TEST_READS": str(driver_root)}
    output = run_script(source, *build_unprivileged_prefix(tmp_path), env=env_vars, cwd=tmp_path)
    assert output.splitlines() == ["nvidia-uvm nvidia0 nvidia2 nvidiactl"] * 2


def test_cuda_filter_allows_only_listening_socket():
    source = """
        import socket
        from agentenv.backends import seccomp

        seccomp.build_filter((), for_cuda=True).load()
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind("")
        listener.listen()
        for operation in (
            lambda: socket.socket(socket.AF_UNIX, listener.type).connect(listener.getsockname()),
            lambda: socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM),
            lambda: socket.socketpair(type=socket.SOCK_DGRAM),
            lambda: socket.socket(socket.AF_INET, socket.SOCK_SEQPACKET),
        ):
            try:
                operation()
            except OSError as error:
                print(type(error).__name__)
    """
    assert run_script(source).split() == ["FileNotFoundError", *["PermissionError"] * 3]


def test_process_backend_refuses_gpus_if_guests_could_change_kernel_settings(driver_root):
    if not os.access("/proc/sys/kernel/core_pattern", os.W_OK):
        pytest.skip("/proc/sys is read-only")
    with pytest.raises(agentenv.BackendError, match="could change /proc/sys"):
        make_gpu_vec("GridWorld-v0", backend="process")


@pytest.mark.parametrize(("env", "journal_mb"), [(DeviceEnv, 16), (HookedDeviceEnv, 0)])
def test_guest_with_gpu_state_is_rebuilt_by_replay_or_hook(driver_root, env, journal_mb):
    with agentenv.make(env, backend="sandbox", gpus="all", journal_mb=journal_mb) as original:
        original.reset(seed=0)
        original.step(5)
        with original.fork(1) as copies:
            assert copies.step([1])[0] == [6]
        if journal_mb:
            kill_process(original.status().pid)
        assert original.step(2) == (7, 0.0, False, False, {})


def test_registered_module_that_opens_gpu_on_import_is_not_cloned(
    driver_root, tmp_path, monkeypatch
):
    (tmp_path / "eager_gpu_env.py").write_text(
        "import os\nfrom support import gpus\n"
        "if os.path.exists('/dev/nvidiactl'): gpus.open_device()\n"
        "def create_env(): return gpus.DeviceEnv()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    spec = gymnasium.envs.registration.EnvSpec(
        "EagerGpu-v0", __import__("eager_gpu_env").create_env
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with make_gpu_vec(spec.id, 1) as envs:
        assert envs.reset(seed=0)[0] == [0]
    del sys.modules["eager_gpu_env"]


def test_error_names_option_only_if_guest_has_no_gpu(driver_root):
    def create_env():
        raise RuntimeError(f"CUDA error, with devices {list_usable_devices('/dev')}")

    with pytest.raises(agentenv.EnvError, match=r"(?s)with devices \[\].*set the option `gpus`"):
        make_gpu_vec(create_env, gpus=[])
    with pytest.raises(agentenv.EnvError, match="nvidia0") as error:
        make_gpu_vec(create_env)
    assert "`gpus`" not in str(error.value)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gpus": 1}, 'gpus: expected "all" or a list'),
        ({"gpus": [0, 0]}, "distinct"),
        ({"gpus": [-1]}, "at least 0"),
        ({"gpus": [True]}, "integers"),
        ({"gpus": "all", "backend": "firecracker"}, "microVM cannot have a GPU"),
        ({"gpus": "all", "cluster": "auto"}, "cluster cannot have a GPU"),
        ({"gpus_per_sandbox": 2}, "gpus: gpus_per_sandbox is 2"),
    ],
)
def test_invalid_gpu_options_are_refused(options, expected):
    with pytest.raises(agentenv.ScenarioError, match=expected):
        agentenv.make_vec("GridWorld-v0", **options)


def test_command_line_gpus_conflict_with_scenario_backend(tmp_path):
    path = tmp_path / "scenario.toml"
    path.write_text('[global]\nbackend = "firecracker"\n[[environments]]\nenv = "GridWorld-v0"')
    for command in ("check", "run", "eval"):
        result = CliRunner().invoke(main, [command, str(path), "--gpus", "0,1"])
        assert result.exit_code == 2
        assert "environments[0].gpus: a Firecracker microVM" in result.output


@pytest.mark.parametrize(
    ("damage", "options", "expected"),
    [
        (lambda root: None, {"gpus": [3]}, r"no GPU 3. This host has 0 \(NVIDIA A100"),
        (lambda root: None, {"gpus_per_sandbox": 2}, "selects only 1"),
        (lambda root: gpus.write_smi_program(root, []), {}, "lists no GPU"),
        (lambda root: gpus.write_smi_program(root, mig_mode="Enabled"), {}, "MIG mode"),
        (lambda root: (root / "dev/nvidia-uvm").unlink(), {}, "nvidia-modprobe"),
        (lambda root: (root / "dev/nvidia0").chmod(0o660), {}, "chmod o\\+rw"),
        (lambda root: (root / "usr/lib64/libcuda.so.1").unlink(), {}, "LD_LIBRARY_PATH"),
    ],
)
def test_gpu_that_cannot_be_given_is_refused(driver_root, damage, options, expected):
    damage(driver_root)
    with pytest.raises(agentenv.BackendError, match=expected):
        make_gpu_vec("GridWorld-v0", **options)


def test_task_container_gets_requested_number_of_gpus(driver_root, tmp_path):
    has_gpu = format_reward_script("test -c /dev/nvidia0")
    write_task(tmp_path / "set/none", has_gpu)
    write_task(tmp_path / "set/one", has_gpu, "[environment]\ngpus = 1\ngpu_types = ['h100']")
    write_task(tmp_path / "set/two", has_gpu, "[environment]\ngpus = 2")
    expected_gpus = {"two": ["nvidia0", "nvidia1"], "none": [], "one": ["nvidia0"]}
    with agentenv.make(tmp_path / "set", backend="sandbox", gpus=[1, 2]) as env:
        for task, names in expected_gpus.items():
            env.reset(options={"task": task})
            output = run_command(env, LIST_DEVICES_COMMAND)
            assert set(output.split()) == ({*names, *CONTROL_DEVICES} if names else set())
            output = run_command(
                env, "nvidia-smi; ls $LD_LIBRARY_PATH/libcuda.so.1 && echo found; :"
            )
            assert ("<gpu>" in output and "found\n" in output) == bool(names)
            assert env.step("submit")[1] == bool(names)
        large_task = write_task(tmp_path / "three", has_gpu, "[environment]\ngpus = 3")
        with pytest.raises(agentenv.UsageError, match="option `gpus` allows 2"):
            env.reset(options={"task": large_task})


@pytest.mark.parametrize(
    ("toml", "options", "expected"),
    [
        ("gpus = 1", {"gpus": []}, "option `gpus` allows 0"),
        ("gpus = 2", {"gpus": "all", "gpus_per_sandbox": 1}, "gpus_per_sandbox is 1"),
        ("gpus = 1\ngpu_types = ['A10']", {"gpus": [0]}, "includes 'NVIDIA A100"),
    ],
)
def test_task_whose_gpu_request_is_not_met_is_refused(
    driver_root, tmp_path, toml, options, expected
):
    with pytest.raises(agentenv.ScenarioError, match=expected):
        make_gpu_vec(write_task(tmp_path, "true", f"[environment]\n{toml}"), **options)


def test_pool_gives_gpus_to_sandboxes_cyclically(driver_root):
    with pytest.raises(agentenv.ScenarioError, match="microVM cannot have a GPU"):
        agentenv.SandboxPool(backend="firecracker", gpus="all")
    with agentenv.SandboxPool(gpus=[1, 2]) as pool:
        sandboxes = [pool.create(), pool.create()]
        sandboxes += sandboxes[1].fork(1)
        results = [
            sandbox.exec(f"nvidia-smi >&2 && {LIST_DEVICES_COMMAND}") for sandbox in sandboxes
        ]
    first, second, fork = ({*result.stdout.decode().split()} for result in results)
    assert (first, second) == ({"nvidia0", *CONTROL_DEVICES}, {"nvidia1", *CONTROL_DEVICES})
    assert fork in (first, second) and all(b"<gpu>" in result.stderr for result in results)


def test_doctor_lists_gpus_and_warns_if_cuda_does_not_start(driver_root):
    gpus.write_smi_program(driver_root, gpus.GPUS[:1])
    result = check_gpus(["sandbox"], 60)
    assert result.status == "warn"
    assert result.detail.startswith("0: NVIDIA A100-SXM4-40GB, 40960 MiB\n")
    assert "undefined symbol: cuInit" in result.detail
