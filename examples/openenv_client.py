"""Runs four concurrent episodes with OpenEnv's client, each in its own guest.

export AGENTENV_TOKEN=$(openssl rand -hex 16)
agentenv serve scenarios/gridworld.toml --id small &
python examples/openenv_client.py http://127.0.0.1:8000
"""

import asyncio
import os
import random
import sys

from openenv.core import GenericEnvClient


async def run_episode(url: str, seed: int) -> None:
    headers = {"Authorization": f"Bearer {os.environ['AGENTENV_TOKEN']}"}
    rng = random.Random(seed)
    async with GenericEnvClient(url, headers=headers) as env:
        result = await env.reset(seed=seed)
        while not result.done:
            result = await env.step({"value": rng.randrange(4)})
        step_count = (await env.state())["step_count"]
    outcome = result.metadata.get("fault") or f"success: {result.metadata['success']}"
    print(f"seed {seed}: {step_count} steps, {outcome}")


async def main(url: str) -> None:
    await asyncio.gather(*(run_episode(url, seed) for seed in range(4)))


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"))
