"""Tests the invariants of `EnvStateTable` after seeded random sequences of public calls."""

import random
from collections import Counter
from contextlib import suppress

import anyio
import numpy as np
import pytest

import agentenv
from support.envs import ControlledEnv, EnvAction
from support.helpers import get_local_backend, make_vec

ENV_COUNT = 4
ACTIONS = (
    [EnvAction.NOOP] * 4 + [EnvAction.TERMINATE] * 2 + [EnvAction.RAISE] * 2 + [EnvAction.EXIT]
)


class RandomCaller:
    """Makes one random call at a time, whether or not it is valid in the current state."""

    def __init__(self, envs, seed):
        self.envs, self.random = envs, random.Random(seed)
        self.snapshot = None

    def choose_actions(self, env_count):
        return self.random.choices(ACTIONS, k=env_count)

    def choose_env_ids(self):
        return self.random.sample(range(ENV_COUNT), self.random.randint(1, ENV_COUNT))

    async def reset(self):
        await self.envs.reset()

    async def reset_subset(self):
        mask = np.isin(np.arange(ENV_COUNT), self.choose_env_ids())
        action = self.random.choice([EnvAction.NOOP, EnvAction.NOOP, EnvAction.RAISE])
        await self.envs.async_reset(options={"reset_mask": mask, "action": action})

    async def step(self):
        await self.envs.step(self.choose_actions(ENV_COUNT))

    async def send(self):
        env_ids = self.choose_env_ids()
        await self.envs.send(self.choose_actions(len(env_ids)), env_ids)

    async def recv(self):
        await self.envs.recv(self.random.choice([1, 2, None, None]))

    async def set_attr(self):
        await self.envs.set_attr("sleep_seconds", 0.0, self.choose_env_ids())

    async def take_snapshot(self):
        self.snapshot = await self.envs.snapshot()

    async def restore(self):
        await self.envs.restore(self.snapshot or await self.envs.snapshot())

    async def step_acquired(self):
        async with self.envs.acquire() as env:
            await env.reset()
            await env.step(*self.choose_actions(1))

    def choose_call(self):
        frequent_calls = [self.reset, self.step, self.send, self.recv, self.step_acquired]
        rare_calls = [self.reset_subset, self.set_attr, self.take_snapshot, self.restore]
        return self.random.choice(frequent_calls * 3 + rare_calls)


@pytest.mark.parametrize(
    ("seed", "autoreset_mode", "envs_per_sandbox"),
    [(0, "next-step", 1), (1, "same-step", 1), (2, "same-step", 2), (3, "disabled", 2)],
)
def test_invariants_hold_after_random_calls(seed, autoreset_mode, envs_per_sandbox):
    options = {"autoreset_mode": autoreset_mode, "envs_per_sandbox": envs_per_sandbox}
    outcomes = Counter()

    async def run_calls():
        async with agentenv.open_vec(
            ControlledEnv, ENV_COUNT, backend=get_local_backend(), max_restarts=2, **options
        ) as envs:
            caller, history = RandomCaller(envs, seed), []
            for _ in range(120):
                call = caller.choose_call()
                timeout = 0.0003 if caller.random.random() < 0.15 else None
                outcome = "cancelled"
                try:
                    with anyio.move_on_after(timeout):
                        await call()
                        outcome = "returned"
                except (agentenv.UsageError, agentenv.EnvError) as error:
                    outcome = type(error).__name__
                outcomes[outcome] += 1
                history.append((call.__name__, outcome))
                assert envs._controller.states.find_violated_invariants() == [], history
            assert any(status.restarts for status in envs.status())

    anyio.run(run_calls, backend="trio")
    assert outcomes["returned"] >= 20, outcomes


def test_invariant_check_reports_an_env_with_two_answers():
    with make_vec(ControlledEnv, 1) as envs:
        states = envs._controller.states
        states.mark_in_flight([0])
        states.mark_all_ready([0, 0])
        assert states.find_violated_invariants() == ["an env has at most one answer"]


def test_exported_entry_has_the_keys_of_the_save_format():
    with make_vec(ControlledEnv, 1, max_restarts=1) as envs:
        envs.reset(seed=5)
        with suppress(agentenv.EnvError):
            envs.step([EnvAction.RAISE])
        assert envs._controller.states.export_entry(0) == {
            "seed": 5,
            "losses": 1,
            "attributes": {},
            "needs_reset": True,
            "elapsed_seconds": 0.0,
            "was_never_reset": False,
            "is_rebuilt": True,
            "undeclared": None,
            "faults_in_a_row": None,
        }
