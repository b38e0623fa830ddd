"""Trains Stable-Baselines3's PPO on isolated CartPoles, while their guests are killed at random."""

from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecMonitor

import agentenv

envs = VecMonitor(agentenv.sb3.make_vec_env("CartPole-v1", 8, chaos={"rate": 0.0005}))
model = PPO("MlpPolicy", envs, n_steps=128, batch_size=256, learning_rate=1e-3, seed=0)
model.learn(20_000)
mean_return, _ = evaluate_policy(model, envs, n_eval_episodes=16)
restarts = sum(status.restarts for status in envs.unwrapped.envs.status())
print(f"mean return {mean_return:.0f} after {restarts} restarts")
envs.close()
