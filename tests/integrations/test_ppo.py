"""examples/ppo.py: it learns under chaos, masks faults, resumes, and runs under torchrun."""

import json
import subprocess
from contextlib import contextmanager
from itertools import islice

import gymnasium
import numpy as np
import pytest
from click.testing import CliRunner

from bench.learning import GOALS, build_trainer_command
from support.envs import ControlledEnv, EnvAction
from support.helpers import get_local_backend, make_vec, require_backend
from support.ray_namespace import run_offline
from support.tasks import require_programs

pytestmark = pytest.mark.trainers
torch = pytest.importorskip("torch")

from examples import ppo  # noqa: E402


@contextmanager
def start_training(argv):
    """Yield an iterator over the trainer's JSON lines, then kill the trainer with SIGKILL."""
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as trainer:
        try:
            yield map(json.loads, trainer.stdout)
        finally:
            trainer.kill()


def invoke_example(*arguments):
    """Run the example in this process, because a new one takes seconds to import torch."""
    thread_count = torch.get_num_threads()
    try:
        return CliRunner().invoke(ppo.main, arguments, catch_exceptions=False)
    finally:
        torch.set_num_threads(thread_count)


def run_training(argv):
    result = invoke_example(*argv[2:])
    assert result.exit_code == 0, result.stderr
    return [*map(json.loads, result.stdout.splitlines())]


def train_to_goal(goal):
    """Return the last report. The envs' timing selects each batch, so a run can miss its goal."""
    for seed in range(2):
        argv = build_trainer_command(goal, seed, backend=get_local_backend(), journal_mb=0)
        if (last_report := run_training(argv)[-1])["solved"]:
            break
    return last_report


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("name", "metric", "target"),
    [("cartpole", "mean_return", 475), ("gridworld", "success", 0.95)],
)
def test_training_reaches_the_target_despite_declared_faults(name, metric, target):
    last = train_to_goal(GOALS[name])
    assert last["solved"] and last[metric] >= target and last["faults"], last


@pytest.mark.timeout(600)
def test_cnn_learns_the_click_task():
    pytest.importorskip("miniwob")
    require_backend("sandbox")
    require_programs("chromium-headless-shell")
    # `bench learning` has a higher target, and measures baselines that ignore the screenshot.
    assert train_to_goal(GOALS["miniwob"]._replace(target=0.7, max_steps=1500))["solved"]


def make_policy(choose_action, value):
    def policy(observations):
        logits = torch.full((len(observations), len(EnvAction)), -1e9)
        logits[range(len(logits)), [choose_action(int(row[0])) for row in observations]] = 0
        return logits, torch.full((len(observations),), value)

    return policy


@pytest.mark.parametrize(
    ("last_action", "kept_count", "episode_count"),
    [(EnvAction.TERMINATE, 4, 3), (EnvAction.NOOP, 4, 3), (EnvAction.EXIT, 3, 0)],
)
def test_faulted_step_is_dropped_and_its_episode_is_bootstrapped(
    last_action, kept_count, episode_count
):
    """The fourth step terminates, is truncated, or kills the guest."""
    policy = make_policy(
        lambda step_index: last_action if step_index == 3 else EnvAction.NOOP, value=10.0
    )
    with make_vec(
        lambda: gymnasium.wrappers.TimeLimit(ControlledEnv(), 4), 1, journal_mb=0
    ) as envs:
        budget = 3 * kept_count + 1
        steps, episodes, faults = ppo.collect_rollout(
            envs, policy, ppo.start_episodes(envs, 0), budget
        )
    assert episodes == [(4.0, False)] * episode_count and faults == 3 - episode_count
    assert [step.observation[0] for step in steps] == [*reversed(range(kept_count))] * 3 + [0]
    assert {step.reward for step in steps} == {1.0}

    td_error = 1 + ppo.GAMMA * 10 - 10
    expected = [1 - 10 if last_action == EnvAction.TERMINATE else td_error]
    while len(expected) < kept_count:
        expected.append(td_error + ppo.GAMMA * ppo.LAMBDA * expected[-1])
    np.testing.assert_allclose([step.advantage for step in steps], expected * 3 + [td_error])


def test_step_with_the_envs_own_fault_key_is_kept():
    class OwnFaultKeyEnv(ControlledEnv):
        def step(self, action):
            return *super().step(action)[:4], {"fault": "foot fault", "is_success": True}

    policy = make_policy(lambda step_index: EnvAction.TERMINATE, value=0.0)
    with make_vec(OwnFaultKeyEnv, 1) as envs:
        _, episodes, fault_count = ppo.collect_rollout(envs, policy, ppo.start_episodes(envs, 0), 2)
    assert (episodes, fault_count) == ([(1.0, True)] * 2, 0)


def test_injected_faults_are_excluded_from_the_batch():
    with make_vec(ControlledEnv, 4, chaos={"rate": 0.05}, journal_mb=0) as envs:
        policy = make_policy(
            lambda step_index: EnvAction.TERMINATE if step_index == 5 else EnvAction.NOOP, value=0.0
        )
        steps, episodes, faults = ppo.collect_rollout(
            envs, policy, ppo.start_episodes(envs, 0), 300
        )
    assert faults > 5 and set(episodes) == {(6.0, False)}
    assert {step.reward for step in steps} == {1.0}  # Faults and autoresets have reward 0.


def test_slow_env_does_not_block_other_envs():
    class SlowEnv(ControlledEnv):
        def step(self, action):
            return super().step(EnvAction.SLEEP)[0], 5.0, False, False, {}

    with make_vec([ControlledEnv, lambda: SlowEnv(sleep_seconds=1)]) as envs:
        policy = make_policy(lambda step_index: EnvAction.NOOP, value=0.0)
        steps, *_ = ppo.collect_rollout(envs, policy, ppo.start_episodes(envs, 0), 20)
    assert 1 <= sum(step.reward == 5 for step in steps) < 10  # In lockstep it would be 10.


def test_run_resumed_after_sigkill_matches_uninterrupted_run(tmp_path):
    # With one env there is no reply order to vary, so the runs must be identical.
    argv = build_trainer_command(
        GOALS["cartpole"]._replace(chaos_rate=0.005), 0, backend=get_local_backend()
    )
    argv += ["--envs", "1", "--rollout", "256"]
    with start_training([*argv, "--save", tmp_path]) as lines:
        _, *before = islice(lines, 4)
    with start_training([*argv, "--save", tmp_path]) as lines:
        start, *after = islice(lines, 5)
    assert start["from_step"] >= before[-1]["steps"]
    _, *uninterrupted = run_training([*argv, "--steps", str(after[-1]["steps"])])
    assert uninterrupted[:3] == before and uninterrupted[-4:] == after


def test_two_ranks_shard_the_policy_split_the_seeds_and_resume(tmp_path):
    def run_torchrun(*arguments):
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        output = run_offline(*launcher, *argv[1:], "--envs=4", "--save", tmp_path, *arguments)
        lines = [*map(json.loads, output.splitlines())]
        starts = sorted((line for line in lines if "rank" in line), key=lambda line: line["rank"])
        return starts, [line for line in lines if "rank" not in line]

    argv = build_trainer_command(GOALS["gridworld"], 1, backend=get_local_backend())
    starts, before = run_torchrun("--steps=6000")
    assert [start["seeds"] for start in starts] == [[8, 9, 10, 11], [12, 13, 14, 15]]
    total = sum(parameter.numel() for parameter in ppo.Mlp(4, 4).parameters())
    shards = [start["parameters"] for start in starts]
    assert sum(shards) == total and max(shards) < 0.6 * total

    starts, after = run_torchrun()
    assert [start["from_step"] for start in starts] == [before[-1]["steps"]] * 2
    assert after[0]["success"] > before[0]["success"] and after[-1]["solved"]


def test_continuous_action_space_is_rejected():
    options = json.dumps({"backend": get_local_backend()})
    result = invoke_example("Pendulum-v1", "--envs=1", "--options", options)
    assert result.exit_code == 2 and "and a Discrete action space" in result.stderr
