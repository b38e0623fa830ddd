"""Runs envs under injected faults and compares every result with a fault-free reference.

The envs are deterministic, so every recovery must be exact: a declared fault fails the run.
With `--backend firecracker --env memory-pages`, VMs recover from chains of incremental snapshots.
"""

import gc
import importlib.util
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial, reduce
from pathlib import Path
from typing import Any, get_args
from unittest import mock

import gymnasium
import numpy as np
import psutil
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

import agentenv
from agentenv.cli.tables import print_table
from agentenv.scenario.model import ChaosFaultName
from agentenv.vector.vector_env import AgentVectorEnv
from bench.harness import hidden_state, page_env, snapshot_chains

HIDDEN_STATE = "hidden-state"  # Two envs of each kind in `hidden_state`, one with a thread.
MEMORY_PAGES = "memory-pages"
ENV_IDS = (
    "CartPole-v1",
    "minigrid:MiniGrid-DoorKey-8x8-v0",
    "ale_py:ALE/Pong-v5",
    "Hopper-v5",
    HIDDEN_STATE,
)
_KILL_FAULTS = [
    fault
    for fault in get_args(ChaosFaultName)
    if fault.startswith("kill") and "template" not in fault
]
# Faults that cost a timeout, a template restart or much memory have a lower weight.
_OTHER_FAULTS = ["cut", "corrupt", "oversized", "damage-checkpoint", "slow", "full-disk"] * 16
_OTHER_FAULTS += ["freeze", "out-of-memory", "kill-template"]
WEIGHTED_FAULTS = _KILL_FAULTS * (len(_OTHER_FAULTS) // len(_KILL_FAULTS) + 4) + _OTHER_FAULTS
_FAULTS_WITHOUT_RESTART = {"slow", "full-disk"}
_COLUMNS = ("injected", "restarts", "exact", "declared", "diverged")


class _DivergentRewardWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Changes one reward without declaring a fault, to test that the comparison detects it."""

    step_count = 0

    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        self.step_count += 1
        return observation, float(reward) + (self.step_count == 7), *rest


def _find_mismatches(actual: Any, expected: Any) -> np.ndarray:
    """Return a mask of the envs whose entries in two batched values differ."""
    if isinstance(actual, dict):
        return reduce(
            np.logical_or, (_find_mismatches(actual[key], expected[key]) for key in actual)
        )
    actual, expected = np.asarray(actual), np.asarray(expected)
    mismatches: np.ndarray = (actual != expected).reshape(len(actual), -1).any(axis=1)
    return mismatches


def _compare_with_reference(
    envs: AgentVectorEnv, reference: VectorEnv[Any, Any, Any], is_done: Callable[[int], bool]
) -> tuple[int, int, int]:
    """Step both until `is_done(step_count)`. Count declared faults, diverged envs and steps."""
    reference.action_space.seed(0)
    has_diverged = _find_mismatches(envs.reset(seed=0)[0], reference.reset(seed=0)[0])
    has_declared_fault = np.zeros(envs.num_envs, bool)  # These envs are expected to differ.
    declared_count = step_count = 0
    while not is_done(step_count):
        actions = reference.action_space.sample()
        *actual, info = envs.step(actions)
        step_count += 1
        declared_count += int(np.sum(fault_mask := info.get("_fault", False)))
        has_declared_fault |= fault_mask
        for pair in zip(actual, reference.step(actions), strict=False):
            has_diverged |= _find_mismatches(*pair) & ~has_declared_fault
    return declared_count, int(has_diverged.sum()), step_count


def _create_reference(env_id: str, env_count: int) -> SyncVectorEnv:
    return SyncVectorEnv([partial(gymnasium.make, env_id)] * env_count)


def _count_injected_faults(envs: AgentVectorEnv) -> int:
    return sum(status.injected for status in envs.status())


@contextmanager
def _open_envs(
    env_id: str, env_count: int, options: dict[str, Any]
) -> Iterator[tuple[AgentVectorEnv, VectorEnv[Any, Any, Any]]]:
    """Yield the envs that get faults, and their reference."""
    if env_id == MEMORY_PAGES:
        page_factories = [page_env.PageEnv] * env_count
        options = options | page_env.OPTIONS
        with agentenv.make_vec(page_factories, log_level="error", **options) as envs:
            yield envs, SyncVectorEnv(page_factories)
        return
    if env_id != HIDDEN_STATE:
        with agentenv.make_vec(env_id, env_count, log_level="error", **options) as envs:
            yield envs, _create_reference(env_id, env_count)
        return
    with tempfile.TemporaryDirectory() as directory:
        sys.path.append(directory)
        env_names = hidden_state.write_env_modules(Path(directory))
        del env_names["unseeded_module_generator"]  # No reference can repeat it.
        if not importlib.util.find_spec("numba"):
            print("numba is not installed, so its env is left out.", file=sys.stderr)
            del env_names["numba"]
        factories = [
            hidden_state.create_factory(env_name, has_thread=has_thread, step_seconds=0.001)
            for env_name in env_names.values()
            for has_thread in (False, True)
        ]
        # A failed write would be the env's own exception. numba needs the memory.
        faults = [fault for fault in options["chaos"]["faults"] if fault != "full-disk"]
        options = options | {"memory_mb": 512, "chaos": options["chaos"] | {"faults": faults}}
        # These envs keep state in their process, so each reference needs one of its own.
        with mock.patch.object(tempfile, "tempdir", directory):
            reference = AsyncVectorEnv(factories, context="fork", shared_memory=False)
        with closing(reference), agentenv.make_vec(factories, log_level="error", **options) as envs:
            yield envs, reference
        for process in reference.processes:
            process.close()
        sys.path.remove(directory)


def _run_with_faults(
    env_id: str, env_count: int, fault_count: int, options: dict[str, Any]
) -> Counter[str]:
    with _open_envs(env_id, env_count, options) as (envs, reference):
        declared_count, diverged_count, step_count = _compare_with_reference(
            envs, reference, lambda _: _count_injected_faults(envs) >= fault_count
        )
        injected_count = _count_injected_faults(envs)
        restart_count = sum(status.restarts for status in envs.status())
    print(
        f"{env_id}: {step_count} steps, {injected_count} faults, {restart_count} restarts, "
        f"{declared_count} declared, {diverged_count} diverged",
        file=sys.stderr,
    )
    counts = (
        injected_count,
        restart_count,
        restart_count - declared_count,
        declared_count,
        diverged_count,
    )
    return Counter(dict(zip(_COLUMNS, counts, strict=True)))


def list_failures(counts: Counter[str], fault_kinds: Sequence[str]) -> list[str]:
    """Return each reason why one env id's `counts` do not show exact recovery."""
    failures = []
    if counts["diverged"]:
        failures.append(f"{counts['diverged']:,} envs diverged without a declared fault")
    if counts["declared"]:
        failures.append(f"{counts['declared']:,} faults were declared instead of recovered exactly")
    if not counts["restarts"] and not _FAULTS_WITHOUT_RESTART.issuperset(fault_kinds):
        failures.append("no guest restarted, so recovery was not tested")
    return failures


def _detects_injected_divergence(options: dict[str, Any]) -> bool:
    env_id = ENV_IDS[0]
    with agentenv.make_vec(
        lambda: _DivergentRewardWrapper(gymnasium.make(env_id)), 2, **options
    ) as envs:
        reference = _create_reference(env_id, 2)
        _, diverged_count, _ = _compare_with_reference(
            envs, reference, lambda step_count: step_count == 10
        )
    return diverged_count == 2


def _detects_dropped_diff(options: dict[str, Any]) -> bool:
    """Return whether a kill is reported as inexact, after an earlier diff has lost pages."""
    with (
        snapshot_chains.drop_env_pages_from_first_diff(),
        _open_envs(MEMORY_PAGES, 1, options) as (envs, reference),
    ):

        def kill_until_done(step_count: int) -> bool:
            if step_count == 20 and (pid := envs.status()[0].pid):  # After several checkpoints.
                psutil.Process(pid).kill()
            return step_count == 22

        declared_count, diverged_count, _ = _compare_with_reference(
            envs, reference, kill_until_done
        )
    return declared_count + diverged_count > 0


def _check_snapshot_chains(restore_counts: Counter[int], options: dict[str, Any]) -> list[str]:
    """Return each reason why the run does not show that chains of diffs are exact."""
    print(f"Restores by number of diffs: {dict(sorted(restore_counts.items()))}.")
    failures = []
    if max(restore_counts, default=0) < 2:
        failures.append("FAILED: no microVM was restored from a chain of diffs.")
    if _detects_dropped_diff(options):
        print("A dropped diff was detected.")
    else:
        failures.append("FAILED: a dropped diff was missed.")
    return failures


def _describe_peer_after_kill() -> str:
    factories = [partial(gymnasium.make, ENV_IDS[0])] * 2
    envs = AsyncVectorEnv(factories, context="fork")
    envs.reset(seed=0)
    envs.processes[0].kill()
    envs.processes[0].join()
    try:
        envs.step(envs.action_space.sample())
    except (EOFError, OSError) as error:
        return f"raises {type(error).__name__}, and the run ends"
    finally:
        envs.close(terminate=True)
    return "continues"


def list_resources() -> tuple[object, ...]:
    gc.collect()  # A closed AsyncVectorEnv keeps its error queue open until then.
    return (
        psutil.Process().children(recursive=True),
        len(os.listdir("/proc/self/fd")),
        Path("/proc/self/mountinfo").read_text(),
        set(Path(tempfile.gettempdir()).glob("agentenv-*")),
    )


def run(
    env_ids: Sequence[str],
    env_count: int,
    fault_count: int,
    chaos_config: dict[str, Any],
    **options: Any,
) -> bool:
    """Return whether every recovery was exact, and nothing leaked."""
    initial_resources = list_resources()
    with snapshot_chains.count_restores() as restore_counts:
        rows = {
            env_id: _run_with_faults(
                env_id,
                env_count // len(env_ids),
                -(-fault_count // len(env_ids)),
                options | {"chaos": chaos_config},
            )
            for env_id in env_ids
        }
    failures = [
        f"FAILED: {env_id}: {failure}."
        for env_id, counts in rows.items()
        for failure in list_failures(counts, chaos_config["faults"])
    ]
    if MEMORY_PAGES in env_ids and options["backend"] == "firecracker":
        failures += _check_snapshot_chains(restore_counts, options)
    rows["all"] = sum(rows.values(), Counter())
    was_detected, has_leaked = (
        _detects_injected_divergence(options),
        list_resources() != initial_resources,
    )
    table = ([name, *(f"{row[key]:,}" for key in _COLUMNS)] for name, row in rows.items())
    print_table(["env", *_COLUMNS], table)
    print(f"An injected divergence was {'detected' if was_detected else 'MISSED'}.")
    print(f"{'SOMETHING' if has_leaked else 'Nothing'} leaked.")
    print(f"After one kill, AsyncVectorEnv {_describe_peer_after_kill()}.")
    for failure in failures:
        print(failure)
    return was_detected and not has_leaked and not failures
