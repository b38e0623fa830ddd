"""Raises KeyboardInterrupt at chosen instructions of each blocking call, and then resets.

By default a seeded sample of the instructions is tried. AGENTENV_TEST_EXHAUSTIVE=1 tries them all.
"""

import contextlib
import dis
import os
import random
import sys
import threading
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import agentenv
from agentenv.utils.callback_queue import CallbackQueue
from support.helpers import (
    TIMEOUT_SCALE,
    assert_no_leaks,
    assert_same,
    get_local_backend,
    kill_process,
    make_vec,
    wait_until,
)

SOURCE_PREFIXES = tuple(
    str(Path(sys.modules[name].__file__).parent) for name in ("agentenv", "agentenv_guest")
)
TOOL_ID = 4
INSTRUCTION = sys.monitoring.events.INSTRUCTION


class CountingEnv(gymnasium.Env):
    """Has a counter that survives resets, and so shows whether the instance was lost."""

    observation_space = spaces.Box(0, 1, (1,), np.float64)

    def __init__(self, action_size=1, has_text_info=False):
        self.action_space = spaces.Box(0, 1, (action_size,), np.float32)
        self.has_text_info, self.reset_count = has_text_info, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reset_count += 1
        return self.np_random.random(1), {}

    def step(self, action):
        info = {"text": "x"} if self.has_text_info else {"number": 1.0}
        return self.np_random.random(1), float(action.sum()), False, False, info


def run_with_interrupt(function, target=None):
    """Call `function`, and interrupt it at `target`. Return the instructions that it reached.

    An instruction is identified by its code, its offset, and whether it has already run.
    """
    reached, thread_id = {}, threading.get_ident()

    def on_instruction(code, offset):
        if not code.co_filename.startswith(SOURCE_PREFIXES):
            return sys.monitoring.DISABLE
        if dis.opname[code.co_code[offset]] == "NOT_TAKEN":
            return None  # A marker for tools, which no `try` covers and no signal interrupts.
        if threading.get_ident() == thread_id and target not in reached:
            instruction = code, offset, (code, offset, False) in reached
            reached[instruction] = None
            if instruction == target:
                raise KeyboardInterrupt
        return None

    sys.monitoring.use_tool_id(TOOL_ID, "interrupts")
    sys.monitoring.register_callback(TOOL_ID, INSTRUCTION, on_instruction)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            sys.monitoring.set_events(TOOL_ID, INSTRUCTION)
            function()
    finally:
        sys.monitoring.set_events(TOOL_ID, 0)
        sys.monitoring.free_tool_id(TOOL_ID)
    return list(reached)


def sample_instructions(instructions, sample_size):
    if os.environ.get("AGENTENV_TEST_EXHAUSTIVE"):
        return instructions
    return random.Random(0).sample(instructions, sample_size)


def step_after_kill(envs, actions):
    kill_process(envs.status()[0].pid)
    envs.step(actions)


def restore_new_snapshot(envs, actions):
    with envs.snapshot() as snapshot:
        envs.restore(snapshot)


CALLS = {
    "step": lambda envs, actions: envs.step(actions),
    "reset": lambda envs, actions: envs.reset(seed=0),
    "send_recv": lambda envs, actions: (envs.send(actions), envs.recv(1), envs.recv()),
    "call": lambda envs, actions: envs.get_attr("reset_count"),
    "recovery": step_after_kill,
    "restore": restore_new_snapshot,
    "fork": lambda envs, actions: envs.fork(1, [0]).close(),
}


@pytest.mark.parametrize(
    ("call_name", "config", "sample_size"),
    [
        ("step", {}, 80),
        ("step", {"has_text_info": True}, 40),
        ("step", {"action_size": 1 << 15}, 10),
        ("reset", {}, 40),
        ("send_recv", {}, 40),
        ("call", {}, 20),
        ("recovery", {}, 10),
        ("restore", {}, 10),
        ("fork", {}, 10),
    ],
)
def test_reset_after_interrupt_gives_right_results(call_name, config, sample_size):
    factory = partial(CountingEnv, **config)
    reference = gymnasium.vector.SyncVectorEnv([factory] * 2)
    actions = np.ones(reference.action_space.shape, np.float32)
    with make_vec(
        factory, 2, step_timeout=5 * TIMEOUT_SCALE, journal_mb=256, log_level="error"
    ) as envs:
        envs.reset(seed=0)
        envs.step(actions)
        call = partial(CALLS[call_name], envs, actions)
        targets = sample_instructions(run_with_interrupt(call), sample_size)
        for seed, target in enumerate(targets, 2):
            run_with_interrupt(call, target)
            assert_same(envs.reset(seed=seed), reference.reset(seed=seed), str(target))
            assert_same(envs.step(actions), reference.step(actions), str(target))
            assert min(envs.get_attr("reset_count")) >= seed, target
            assert "did not answer" not in str(envs.status()), target
            assert not envs._controller.states.find_violated_invariants(), target
        wait_until(lambda: len(envs._controller.manager.guest_sets) == 1)


def test_single_env_reset_after_interrupt_gives_right_results():
    reference, action = CountingEnv(), np.ones(1, np.float32)
    with agentenv.make(
        CountingEnv, backend=get_local_backend(), step_timeout=5 * TIMEOUT_SCALE, log_level="error"
    ) as env:

        def run_episode():
            env.reset(seed=0)
            env.step(action)

        for seed, target in enumerate(sample_instructions(run_with_interrupt(run_episode), 60), 2):
            run_with_interrupt(run_episode, target)
            assert_same(env.reset(seed=seed), reference.reset(seed=seed), str(target))
            assert_same(env.step(action), reference.step(action), str(target))
            assert env.get_attr("reset_count") >= seed, target
            assert "did not answer" not in str(env.status()), target


def test_close_after_interrupted_close_stops_the_guests():
    get_local_backend()  # Runs the backend probe outside `assert_no_leaks`.
    with assert_no_leaks(), make_vec(CountingEnv, 1) as envs:
        for target in sample_instructions(run_with_interrupt(envs.fork(1).close), 15):
            copies = envs.fork(1)
            run_with_interrupt(copies.close, target)
            copies.close()
            assert len(envs._controller.manager.guest_sets) == 1, target


def test_interrupted_post_does_not_block_other_threads():
    with contextlib.closing(CallbackQueue()) as queue:
        post = partial(queue.post, lambda: None)
        for target in run_with_interrupt(post):
            run_with_interrupt(post, target)
            (thread := threading.Thread(target=post, daemon=True)).start()
            thread.join(5 * TIMEOUT_SCALE)
            assert not thread.is_alive(), target
