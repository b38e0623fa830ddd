"""Checks that any sequence of steps, resets, snapshots, forks and faults matches SyncVectorEnv."""

import contextlib
import copy
import os
import signal

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from support.envs import ControlledEnv, EnvAction
from support.helpers import assert_same, get_log_segments, make_vec

ENV_COUNT = 2
ACTION_BATCHES = st.lists(
    st.sampled_from([EnvAction.NOOP, EnvAction.TERMINATE]), min_size=ENV_COUNT, max_size=ENV_COUNT
)


class RecoveryStateMachine(RuleBasedStateMachine):
    envs = None

    @initialize(
        envs_per_guest=st.sampled_from([1, ENV_COUNT]),
        mode=st.sampled_from([AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]),
        fault_name=st.sampled_from(["kill-mid-reply", "kill-in-recovery", "cut", "corrupt"]),
    )
    def create_envs(self, envs_per_guest, mode, fault_name):
        chaos = {"rate": 0.1, "faults": [fault_name]}
        self.envs = make_vec(
            ControlledEnv,
            ENV_COUNT,
            envs_per_sandbox=envs_per_guest,
            autoreset_mode=mode,
            chaos=chaos,
        )
        # Copying avoids a SyncVectorEnv bug: final_obs aliases an array that the env reuses.
        self.model = SyncVectorEnv(
            [lambda: CopyObservation(ControlledEnv())] * ENV_COUNT, autoreset_mode=mode
        )
        self.snapshots = []
        self.reset_envs(0)

    @rule(seed=st.none() | st.integers(0, 9))
    def reset_envs(self, seed):
        assert_same(self.envs.reset(seed=seed), self.model.reset(seed=seed))

    @rule(batches=st.lists(ACTION_BATCHES, min_size=1, max_size=4))
    def step_envs(self, batches):
        for batch in map(np.array, batches):
            assert_same(self.envs.step(batch), self.model.step(batch))

    @rule()
    def create_snapshot(self):
        self.snapshots.append((self.envs.snapshot(), copy.deepcopy(self.model)))

    @precondition(lambda self: self.snapshots)
    @rule(snapshot_index=st.integers(0, 9))
    def restore_snapshot(self, snapshot_index):
        snapshot, model = self.snapshots[snapshot_index % len(self.snapshots)]
        self.envs.restore(snapshot)
        self.model = copy.deepcopy(model)

    @rule()
    def continue_in_fork(self):
        with self.envs as parent:
            self.envs = parent.fork(1)

    @rule(env_id=st.integers(0, ENV_COUNT - 1), kill_checkpoints=st.booleans())
    def kill_guest(self, env_id, kill_checkpoints):
        for checkpoint, *_ in get_log_segments(self.envs) if kill_checkpoints else ():
            if checkpoint.memory_checkpoint:
                checkpoint.memory_checkpoint.template.process.kill()
        if pid := self.envs.status()[env_id].pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def teardown(self):
        if self.envs:
            self.envs.close()


class CopyObservation(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation.copy()


TestRecoveryStateMachine = RecoveryStateMachine.TestCase
TestRecoveryStateMachine.settings = settings(max_examples=10, stateful_step_count=20)
