"""Runs CUDA and EGL in guests. Select these with `-m gpu`, as root and as an ordinary user."""

import ctypes
import os
import shutil

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import agentenv
from agentenv.doctor.gpu_checks import check_gpus
from support.helpers import kill_process, require_backend
from support.tasks import format_reward_script, run_command, write_task

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no NVIDIA driver"),
]
ADD_KERNEL = b"""
.version 7.0
.target sm_50
.address_size 64
.visible .entry add(.param .u64 address, .param .u32 amount) {
    .reg .u64 %address;
    .reg .u32 %amount;
    ld.param.u64 %address, [address];
    ld.param.u32 %amount, [amount];
    red.global.add.u32 [%address], %amount;
    ret;
}
"""


def call_cuda(name, *arguments):
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments):
        raise RuntimeError(f"{name} returned the CUDA error {status}")


class CudaEnv(gymnasium.Env):
    """Sums its actions in GPU memory, with a kernel that the driver compiles."""

    observation_space = Discrete(1 << 30)
    action_space = Discrete(10)

    def __init__(self):
        context, module, self.kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
        self.address = ctypes.c_uint64()
        call_cuda("cuInit", 0)
        call_cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        call_cuda("cuCtxSetCurrent", context)
        call_cuda("cuModuleLoadData", ctypes.byref(module), ADD_KERNEL)
        call_cuda("cuModuleGetFunction", ctypes.byref(self.kernel), module, b"add")
        call_cuda("cuMemAlloc_v2", ctypes.byref(self.address), ctypes.c_size_t(8 << 30))

    def read_total(self):
        total = ctypes.c_uint32()
        call_cuda("cuMemcpyDtoH_v2", ctypes.byref(total), self.address, ctypes.c_size_t(4))
        return total.value

    def write_total(self, total):
        call_cuda("cuMemsetD32_v2", self.address, total, ctypes.c_size_t(1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.write_total(0)
        return self.read_total(), {}

    def step(self, action):
        amount = ctypes.c_uint32(int(action))
        parameters = (ctypes.c_void_p * 2)(*map(ctypes.addressof, (self.address, amount)))
        call_cuda("cuLaunchKernel", self.kernel, *[1] * 6, 0, None, parameters, None)
        return self.read_total(), 0.0, False, False, {}


class HookedCudaEnv(CudaEnv):
    get_state = CudaEnv.read_total
    set_state = CudaEnv.write_total


class TorchEnv(gymnasium.Env):
    """A recurrent network on the GPU, with noise from torch's global CUDA generator."""

    observation_space = Box(-np.inf, np.inf, (16,))
    action_space = Discrete(10)

    def __init__(self):
        import torch

        self.weights = torch.eye(16, device="cuda").roll(1, 0)
        self.hidden = self.weights.new_zeros(16)

    def reset(self, *, seed=None, options=None):
        import torch

        super().reset(seed=seed)
        if seed is not None:
            torch.manual_seed(seed)
        return self.hidden.normal_().cpu().numpy(), {}

    def step(self, action):
        noise = self.weights.new_empty(16).normal_(float(action))
        self.hidden = (self.weights @ self.hidden).tanh() + noise
        return self.hidden.cpu().numpy(), 0.0, False, False, {}


class HookedTorchEnv(TorchEnv):
    def get_state(self):
        return self.hidden

    def set_state(self, state):
        self.hidden = state


class LazyTorchEnv(gymnasium.Env):
    """Starts CUDA in its first step. Its only state is torch's global CUDA generator."""

    observation_space = Discrete(1 << 30)
    action_space = Discrete(1)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        import torch

        return int(torch.randint(1 << 30, (), device="cuda")), 0.0, False, False, {}

    def get_state(self):
        return 0

    def set_state(self, state):
        pass


@pytest.fixture(params=["sandbox", "process"])
def backend(request):
    require_backend(request.param)
    if request.param == "process" and os.geteuid() == 0:
        pytest.skip("the process backend needs an ordinary user for GPUs")
    return request.param


def test_cuda_env_recovers_exactly_by_replay(backend):
    with agentenv.make_vec(CudaEnv, 2, backend=backend, gpus="all") as envs:
        envs.reset(seed=0)
        for _ in range(300):
            envs.step([1, 2])
        kill_process(envs.status()[0].pid)
        totals, _, _, truncated, info = envs.step([1, 2])
        assert (totals.tolist(), truncated.any(), info) == ([301, 602], False, {})
        assert [status.restarts for status in envs.status()] == [1, 0]


def test_cuda_env_without_journal_is_forked_and_restored_by_hook(backend):
    with agentenv.make(HookedCudaEnv, backend=backend, gpus=[0], journal_mb=0) as env:
        env.reset(seed=0)
        env.step(5)
        with env.snapshot() as snapshot, env.fork(2) as copies:
            assert copies.step([1, 2])[0].tolist() == [6, 7]
            env.step(9)
            env.restore(snapshot)
            assert env.step(3)[0] == 8


def test_cuda_env_without_option_gets_error_that_names_it(backend):
    with pytest.raises(agentenv.EnvError, match="set the option `gpus`"):
        agentenv.make(CudaEnv, backend=backend)


@pytest.mark.parametrize("env_class", [TorchEnv, HookedTorchEnv])
def test_torch_env_matches_unisolated_env_across_kill(backend, env_class):
    pytest.importorskip("torch")
    reference = env_class()  # As in training, this process has a CUDA context too.
    reference.reset(seed=0)
    with agentenv.make(env_class, backend=backend, gpus=[0]) as env:
        env.reset(seed=0)
        for step in range(600):
            if step == 500:
                kill_process(env.status().pid)
            np.testing.assert_array_equal(env.step(step % 10)[0], reference.step(step % 10)[0])
        assert env.status().restarts == 1


def test_fork_by_hook_continues_torch_cuda_generator(backend):
    pytest.importorskip("torch")
    with agentenv.make(LazyTorchEnv, backend=backend, gpus=[0], journal_mb=0) as env:
        env.reset(seed=0)
        env.step(0)
        with env.fork(1) as copies:
            assert copies.step([0])[0][0] == env.step(0)[0]


def test_unseeded_torch_env_recovers_exactly(backend):
    pytest.importorskip("torch")
    with agentenv.make(TorchEnv, backend=backend, gpus=[0]) as env:
        env.reset()
        env.step(1)
        kill_process(env.status().pid)
        assert (env.step(1)[-1], env.status().restarts) == ({}, 1)


def test_torch_env_without_option_gets_error_that_names_it(backend):
    pytest.importorskip("torch")
    with pytest.raises(agentenv.EnvError, match="set the option `gpus`"):
        agentenv.make(TorchEnv, backend=backend)


def test_mujoco_renders_on_gpu_and_recovers(backend):
    pytest.importorskip("mujoco")

    class RendererName(gymnasium.Wrapper):
        def get_renderer_name(self):
            from OpenGL import GL

            return GL.glGetString(GL.GL_RENDERER).decode()

    def create_env():
        env = gymnasium.make("Hopper-v5", render_mode="rgb_array", width=64, height=64)
        return RendererName(gymnasium.wrappers.AddRenderObservation(env))

    options = {"backend": backend, "gpus": [0], "env_vars": {"MUJOCO_GL": "egl"}}
    with agentenv.make_vec(create_env, 2, **options) as envs:
        envs.reset(seed=[0, 0])
        assert "NVIDIA" in envs.call("get_renderer_name")[0]
        for step in range(10):
            if step == 5:
                kill_process(envs.status()[0].pid)
            images, *_, info = envs.step(np.zeros((2, 3), np.float32))
            assert "fault" not in info and images.std() > 10
            np.testing.assert_array_equal(*images)
        assert envs.status()[0].restarts == 1


def test_task_that_requests_gpu_can_use_cuda(tmp_path):
    require_backend("sandbox")
    command = "python3 -c 'import ctypes; exit(ctypes.CDLL(\"libcuda.so.1\").cuInit(0))'"
    write_task(tmp_path / "with", format_reward_script(command), "[environment]\ngpus = 1")
    write_task(tmp_path / "without", format_reward_script(command))
    with agentenv.make(tmp_path, backend="sandbox", gpus="all") as env:
        env.reset(options={"task": "with"})
        assert "GPU 0: " in run_command(env, "nvidia-smi -L")
        assert env.step("submit")[1] == 1
        env.reset(options={"task": "without"})
        run_command(env, "true")
        assert env.step("submit")[1] == 0


def test_doctor_starts_cuda(backend):
    result = check_gpus([backend], 60)
    assert result.status == "ok", result.detail
