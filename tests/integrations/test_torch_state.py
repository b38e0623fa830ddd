"""The recovery of an env's tensors, and of its draws from torch's global generator."""

import importlib.util

import gymnasium
import pytest
from gymnasium.spaces import Discrete

import agentenv
from agentenv_guest.gym import custom_hooks
from agentenv_guest.gym.code_state import IncompleteStateError
from support.helpers import get_local_backend, kill_process

pytestmark = [
    pytest.mark.trainers,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed"),
]


class LateImportEnv(gymnasium.Env):
    observation_space = Discrete(1 << 30)
    action_space = Discrete(1)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        import torch

        return int(torch.randint(1 << 30, ())), 0.0, False, False, {}


def test_replay_repeats_draws_of_torch_that_is_imported_in_step():
    with agentenv.make(LateImportEnv, backend=get_local_backend()) as env:
        env.reset(seed=0)
        env.step(0)
        kill_process(env.status().pid)
        assert (env.step(0)[-1], env.status().restarts) == ({}, 1)


def test_restore_detects_a_tensor_that_set_state_omits():
    import torch

    class TensorEnv(LateImportEnv):
        def __init__(self):
            self.total = torch.zeros(2, dtype=torch.bfloat16)
            self.unreadable = torch.empty(2, device="meta")

        def get_state(self):
            return None

        def set_state(self, state):
            pass

    original, restored = TensorEnv(), TensorEnv()
    custom_hooks.record_initial_attributes(original)
    original.total += 1
    hook_state, hook_fingerprint, fingerprints, _ = custom_hooks.capture_layer(original, ())
    with pytest.raises(IncompleteStateError, match="total"):
        custom_hooks.restore_layer(restored, (hook_state, hook_fingerprint, fingerprints, {}))
