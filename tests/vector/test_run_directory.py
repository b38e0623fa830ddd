"""Tests of the run directory's contents, `agentenv ps` and `agentenv logs`."""

import json
import os
import subprocess
import sys
import time
from collections import deque
from functools import partial

import anyio
import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics

import agentenv
from agentenv.metrics.counters import EnvironmentMetrics, GuestMetrics
from agentenv.metrics.records import read_engine_descriptions
from support.envs import ControlledEnv, EnvAction
from support.helpers import (
    assert_no_leaks,
    get_local_backend,
    kill_process,
    make_vec,
    start_script,
    wait_until,
)
from support.metrics import read_records

CLI_COMMAND = [sys.executable, "-m", "agentenv"]


def run_cli(*arguments):
    return subprocess.run([*CLI_COMMAND, *map(str, arguments)], capture_output=True, text=True)


def read_episode_fields(run_directory, *keys):
    """Return a tuple of the values of `keys` for each episode record."""
    episodes = read_records(run_directory, "episodes")
    return [tuple(episode[key] for key in keys) for episode in episodes]


def compute_reference_episodes(actions, autoreset_mode):
    """Return the env name, length and return of each episode, as Gymnasium reports them."""

    def create_env():
        return RecordEpisodeStatistics(gymnasium.make("CartPole-v1"), 1000)

    envs = SyncVectorEnv([create_env] * actions.shape[1], autoreset_mode=autoreset_mode)
    envs.reset(seed=7)
    for batch in actions:
        envs.step(batch)
    return sorted(
        (f"env-{env_id}", length, total_reward)
        for env_id, env in enumerate(envs.envs)
        for length, total_reward in zip(env.length_queue, env.return_queue, strict=True)
    )


@pytest.mark.parametrize("autoreset_mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("interface", ["step", "recv", "load"])
def test_episode_records_match_gymnasium_statistics(tmp_path, autoreset_mode, interface):
    actions = np.random.default_rng(0).integers(2, size=(150, 4))
    options = {"envs_per_sandbox": 3, "env_vars": {"KEY": "s3cret"}}
    envs = make_vec("CartPole-v1", 4, run_dir=tmp_path, autoreset_mode=autoreset_mode, **options)
    envs.reset(seed=7)
    for step, batch in enumerate(actions):
        if interface == "load" and step == 70:
            envs.save(tmp_path / "save")
            envs.close()
            envs = agentenv.load_vec(tmp_path / "save")
        if interface == "recv":
            envs.send(batch)
            envs.recv(1)
            envs.recv()
        else:
            envs.step(batch)
    envs.close()
    episodes = sorted(read_episode_fields(tmp_path, "env", "length", "return"))
    assert episodes == compute_reference_episodes(actions, autoreset_mode)
    env_seeds = read_episode_fields(tmp_path, "env", "seed")
    explicit_seeds = {(env_name, seed) for env_name, seed in env_seeds if seed is not None}
    assert explicit_seeds == {(f"env-{env_id}", 7 + env_id) for env_id in range(4)}
    description, *_ = read_engine_descriptions(tmp_path).values()
    assert description["environments"][0]["backend"] == get_local_backend()
    assert description["versions"]["gymnasium"] == gymnasium.__version__
    assert "s3cret" not in json.dumps(description)


def test_run_directory_stores_config_keys_without_values(tmp_path):
    make_vec(ControlledEnv, 1, run_dir=tmp_path, config={"sleep_seconds": "s3cret"}).close()
    ((engine_directory, description),) = read_engine_descriptions(tmp_path).items()
    assert description["environments"][0]["config"] == ["sleep_seconds"]
    assert not any("s3cret" in path.read_text() for path in engine_directory.rglob("*.json*"))


def test_long_restart_cause_is_truncated_in_the_middle():
    events = deque()
    metrics = GuestMetrics("env-0", "env", EnvironmentMetrics(), events)
    metrics.record_restart(f"head{'x' * 10**6}tail", lost_env_count=1)
    for text in (events[0]["message"], metrics.log_records[0]["text"]):
        assert (text[:4], text[-4:]) == ("head", "tail") and len(text) < 66_000


def test_acquired_envs_and_forks_are_recorded_with_their_outcomes(tmp_path):
    async def main():
        options = {"run_dir": tmp_path, "backend": get_local_backend()}
        async with agentenv.open_vec(ControlledEnv, 1, **options) as envs, envs.acquire() as env:
            await env.reset(seed=1)
            await env.step(EnvAction.NOOP)
            async with await env.fork(1) as forked_envs:
                await forked_envs.step([EnvAction.TERMINATE])
            await env.step(EnvAction.RAISE)
            await env.reset(seed=2)
            await env.step(EnvAction.TERMINATE)
            envs.log(loss=np.float32(0.5), broken=float("nan"))
            with pytest.raises(agentenv.UsageError, match="takes numbers, but loss is '1'"):
                envs.log(loss="1")

    anyio.run(main)
    assert read_episode_fields(tmp_path, "env", "seed", "length", "outcome") == [
        ("fork-1-0", 1, 2, "terminated"),
        ("env-0", 1, 2, "fault"),
        ("env-0", 2, 1, "terminated"),
    ]
    logged_values = [record["values"] for record in read_records(tmp_path, "values")]
    assert logged_values == [{"loss": 0.5, "broken": None}]
    last_sample = read_records(tmp_path, "samples")[-1]
    assert (last_sample["steps"], last_sample["episodes"], last_sample["faults"]) == (4, 2, 1)


def test_crash_log_survives_the_restart_and_is_printed_escaped(tmp_path):
    with make_vec(ControlledEnv, 2, run_dir=tmp_path) as envs:
        envs.reset(seed=0)
        envs.step([EnvAction.NOOP, EnvAction.EXIT])
        wait_until(lambda: "fault" in run_cli("logs", tmp_path, 1).stdout)
        argv = [*CLI_COMMAND, "logs", tmp_path, "env-0", "--follow", "--json"]
        with subprocess.Popen(argv, stdout=subprocess.PIPE) as follower:
            assert json.loads(follower.stdout.readline())["event"] == "start"
            kill_process(envs.status()[0].pid)
            envs.step([EnvAction.NOOP, EnvAction.NOOP])
            followed_records = [json.loads(follower.stdout.readline()) for _ in range(2)]
            follower.kill()
    assert [record["event"] for record in followed_records] == ["start", "restart"]
    output = run_cli("logs", tmp_path, 1).stdout
    assert "fault: the guest exited with status 3" in output
    assert "  | last words \\x1b[2J" in output
    event_kinds = [event["kind"] for event in read_records(tmp_path, "events")]
    assert event_kinds[-2:] == ["fault", "restart"]
    assert "no log of 'env-2'. Did you mean" in run_cli("logs", tmp_path, 2).stderr
    assert "not a run directory" in run_cli("logs", tmp_path / "records", 0).stderr


def test_without_run_dir_no_file_is_written_and_faults_keep_their_cause(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with assert_no_leaks(), make_vec(ControlledEnv, 1) as envs:
        envs.reset()
        assert "status 3" in envs.step([EnvAction.EXIT])[-1]["fault"][0]
        assert "last words" in envs.status()[0].last_fault
        with pytest.raises(agentenv.UsageError, match="give the env a run_dir"):
            envs.log(loss=1)
    assert not list(tmp_path.iterdir())


def test_pruning_evicts_only_the_largest_stream_and_expired_records(tmp_path, monkeypatch):
    monkeypatch.setattr("agentenv.metrics.monitor._WRITE_INTERVAL", 0.01)
    create_envs = partial(make_vec, ControlledEnv, 2, run_dir=tmp_path, max_records_mb=1)
    with create_envs() as envs:
        envs.reset()
        envs.step([EnvAction.TERMINATE, EnvAction.EXIT])
        (engine_directory,) = read_engine_descriptions(tmp_path)
        while not list(engine_directory.glob("logs/env-0.00006?.jsonl")):
            envs.step([EnvAction.FLOOD_STDOUT, EnvAction.NOOP])
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.jsonl")) <= 1 << 20
    assert not (engine_directory / "logs/env-0.000001.jsonl").exists()
    assert "status 3" in run_cli("logs", tmp_path, 1).stdout
    assert len(read_records(tmp_path, "episodes")) == 2

    (user_file := tmp_path / "model.jsonl").touch()
    three_days_ago = time.time() - 3 * 86400
    for path in tmp_path.rglob("*.json*"):
        os.utime(path, (three_days_ago, three_days_ago))
    create_envs(retention_days=4).close()
    assert engine_directory.exists()
    create_envs(retention_days=2).close()
    assert not engine_directory.exists()
    assert len(read_engine_descriptions(tmp_path)) == 2
    assert user_file.exists()


def test_write_error_in_the_run_directory_does_not_stop_stepping(tmp_path, caplog):
    with make_vec(ControlledEnv, 1, run_dir=tmp_path) as envs:
        (engine_directory,) = read_engine_descriptions(tmp_path)
        segment_path = engine_directory / "episodes.000001.jsonl"
        segment_path.symlink_to("/dev/full")
        envs.reset()
        envs.step([EnvAction.TERMINATE])
        wait_until(lambda: "records are being lost" in caplog.text)
        segment_path.unlink()
        envs.step([EnvAction.NOOP])
        envs.step([EnvAction.TERMINATE])
    assert len(read_records(tmp_path, "episodes")) == 1


def test_ps_lists_a_run_until_its_process_exits():
    source = f"""
        import agentenv
        envs = agentenv.make_vec("CartPole-v1", 2, backend={get_local_backend()!r})
        envs.reset()
        envs.step([0, 0])
        print(*(status.pid for status in envs.status()))
        input()
    """
    with start_script(source) as trainer:
        pids = [*map(int, trainer.stdout.readline().split())]
        (run,) = json.loads(run_cli("ps", trainer.pid, "--json").stdout)["runs"]
        assert (run["steps"], [guest["pid"] for guest in run["guests"]]) == (2, pids)
        assert all(guest["memory_bytes"] > 1 << 20 for guest in run["guests"])
        assert all(str(pid) in run_cli("ps", trainer.pid).stdout for pid in pids)
        trainer.kill()
    assert "has no live run" in run_cli("ps", trainer.pid).stdout


def test_episode_at_evaluation_max_steps_is_recorded_as_truncated(tmp_path):
    options = {"run_dir": tmp_path, "backend": get_local_backend(), "max_steps": 3}
    agentenv.evaluate(ControlledEnv, lambda observation: EnvAction.NOOP, episodes=2, **options)
    assert read_episode_fields(tmp_path, "length", "outcome") == [(3, "truncated")] * 2


def test_colliding_environment_ids_get_distinct_log_names(tmp_path):
    environment_ids = ["a b", "a_b", "fork", "語" * 100]
    entries = (
        f'[[environments]]\nid = "{environment_id}"\nenv = "GridWorld-v0"\n'
        for environment_id in environment_ids
    )
    (scenario := tmp_path / "colliding.toml").write_text("".join(entries))
    make_vec(scenario, None, run_dir=tmp_path / "run").close()
    log_names = {path.name.partition(".")[0] for path in tmp_path.glob("run/**/logs/*")}
    assert log_names == {"a_b-0", "1_a_b-0", "2_fork-0", f"{'語' * 33}-0"}


def test_logs_finds_an_env_that_shares_its_guest(tmp_path):
    make_vec(ControlledEnv, 3, run_dir=tmp_path, envs_per_sandbox=3).close()
    assert "start" in run_cli("logs", tmp_path, 2).stdout
    assert "no log of 'env-3'" in run_cli("logs", tmp_path, 3).stderr
