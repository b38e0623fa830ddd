"""Steps a locally defined env on every node of a Ray cluster. Run `ray start --head` first."""

from collections import Counter

import gymnasium

import agentenv


def make_short_cartpole() -> gymnasium.Env:
    return gymnasium.make("CartPole-v1", max_episode_steps=50)


with agentenv.make_vec(make_short_cartpole, 32, cluster="auto") as envs:
    envs.reset(seed=0)
    reward = sum(envs.step(envs.action_space.sample())[1].sum() for _ in range(100))
    for node, count in Counter(status.node for status in envs.status()).items():
        print(f"{count} envs on node {node[:8]}")
print(f"total reward {reward:.0f}")
