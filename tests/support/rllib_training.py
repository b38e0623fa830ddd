"""Trains the RLlib example and prints its results. Run it only through `ray_namespace`."""

import json
import sys
from functools import partial

import psutil
import ray

from examples.rllib_ppo import build_config
from support.rllib_faults import collect_learner_rows


def get_statuses(runner):
    envs = runner.env.unwrapped
    return envs.status() if hasattr(envs, "status") else envs.call("status")


def describe_envs(runner):
    statuses = get_statuses(runner)
    return {
        "is_vector_env": hasattr(runner.env.unwrapped, "status"),
        "seeds": [status.seed for status in statuses],
        "restarts": [status.restarts for status in statuses],
    }


def recreate_envs(runner, is_seeded=True, mode=None):
    """Recreate a runner's envs with other settings. A new runner would take many seconds."""
    runner._seed = runner._seed if is_seeded else None
    runner.config.gym_env_vectorize_mode = mode or runner.config.gym_env_vectorize_mode
    runner.config.env_config["chaos"] = None  # Every guest must stay alive for inspection.
    runner.make_env()
    runner.sample(num_timesteps=1)
    pids = [status.pid for status in get_statuses(runner)]
    mapped_paths = {mapping.path for pid in pids for mapping in psutil.Process(pid).memory_maps()}
    return describe_envs(runner) | {
        "pids": pids,
        "has_loaded_ray": any("_raylet" in path for path in mapped_paths),
    }


def run_trial(as_vector, backend):
    options = {"backend": backend, "chaos": {"rate": 0.003}, "journal_mb": 0}
    algorithm = (
        build_config(as_vector).debugging(seed=7).environment(env_config=options).build_algo()
    )
    run_on_runners = partial(algorithm.env_runner_group.foreach_env_runner, local_env_runner=False)
    results = {
        "lengths": [algorithm.train()["env_runners"]["episode_len_mean"] for _ in range(7)],
        "seeded": run_on_runners(describe_envs),
        "repeated": run_on_runners(recreate_envs),
    }
    mode = algorithm.config.gym_env_vectorize_mode
    if as_vector:
        results["sequential"] = run_on_runners(partial(recreate_envs, mode="sync"))
    results["unseeded"] = run_on_runners(partial(recreate_envs, is_seeded=False, mode=mode))
    algorithm.stop()
    return results


if __name__ == "__main__":
    assert list(psutil.net_if_addrs()) == ["lo"], "Ray must not start on the machine's network"
    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False)
    trials = [
        run_trial(as_vector, sys.argv[1]) | collect_learner_rows(as_vector, sys.argv[1])
        for as_vector in (False, True)
    ]
    print(json.dumps(trials))
