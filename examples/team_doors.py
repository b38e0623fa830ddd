"""Trains two tabular agents to learn a signalling protocol that wins scenarios/doors.toml."""

from pathlib import Path

import numpy as np

import agentenv

SCENARIO = Path(__file__).parent.parent / "scenarios/doors.toml"
rng = np.random.default_rng(0)
symbol_values, door_values, wins = np.zeros((8, 8)), np.zeros((8, 8)), []


def choose_action(values: np.ndarray, epsilon: float) -> int:
    is_random = rng.random() < epsilon
    return int(rng.integers(8) if is_random else np.argmax(values + rng.random(8) * 1e-3))


with agentenv.pettingzoo.parallel_env(SCENARIO) as env:
    for episode in range(4000):
        epsilon = max(0.0, 0.3 * (1 - episode / 3500))
        door = env.reset(seed=episode)[0]["scout"]
        symbol = choose_action(symbol_values[door], epsilon)
        scout_action = {"action": 0, "messages": {"opener": symbol + 1}}  # 0 is no message.
        message = (
            env.step({"scout": scout_action, "opener": 0})[0]["opener"]["messages"]["scout"] - 1
        )
        guess = choose_action(door_values[message], epsilon)
        rewards = env.step({"scout": {"action": 0}, "opener": guess})[1]
        symbol_values[door, symbol] += 0.1 * (rewards["scout"] - symbol_values[door, symbol])
        door_values[message, guess] += 0.1 * (rewards["opener"] - door_values[message, guess])
        wins.append(rewards["opener"])
print(f"won {np.mean(wins[-500:]):.0%} of the last 500 games; guessing wins 12%")
