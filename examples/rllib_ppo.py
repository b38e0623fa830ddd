"""Trains RLlib's PPO on isolated grid worlds, with two env runners.

With `--vector`, each runner steps its envs as one batch instead of sequentially.
Ray listens on the machine's address, so run this only on a network that you trust.
"""

import os
import sys
from pathlib import Path

import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.tune.registry import register_env

import agentenv

SCENARIO = Path(__file__).absolute().parent.parent / "scenarios/gridworld.toml"


def build_config(as_vector: bool) -> PPOConfig:
    config = PPOConfig().env_runners(num_env_runners=2, num_envs_per_env_runner=4)
    if as_vector:
        agentenv.register("IsolatedGrid-v0", SCENARIO, id="small")
        agentenv.rllib.share("IsolatedGrid-v0")
        config.environment("IsolatedGrid-v0")
        config.env_runners(gym_env_vectorize_mode="vector_entry_point")
    else:
        register_env("grid", agentenv.AgentENV)
        config.environment("grid", env_config={"config_file": SCENARIO})
    config.training(train_batch_size_per_learner=1024, minibatch_size=256, num_epochs=8, lr=2e-3)
    return config.rl_module(model_config={"fcnet_hiddens": [64, 64]})


if __name__ == "__main__":
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(num_cpus=2, include_dashboard=False)
    algorithm = build_config("--vector" in sys.argv).build_algo()
    for _ in range(8):
        print(f"mean return {algorithm.train()['env_runners']['episode_return_mean']:.2f}")
    algorithm.stop()
