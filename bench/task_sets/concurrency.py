"""Runs many episodes at once, with think time and cancellations, and looks for leaks."""

import random
from collections.abc import Iterator
from pathlib import Path

import anyio

import agentenv
from agentenv.utils.disk_directory import find_disk_directory
from agentenv.vector.async_vector_env import AsyncAgentVectorEnv
from bench.chaos import list_resources
from bench.harness.runner import BenchmarkRunner, Comparison
from bench.task_sets.workload import Sizes, open_workspace

_COMMANDS = ("ls /", "head -c 1M /dev/urandom >/work", "md5sum /data /work", "touch /done")
_MAX_THINK_SECONDS = 2.0
_CANCELLATION_PERIOD = 4  # One in this many episodes starts with an attempt that is cancelled.


async def _run_episode(envs: AsyncAgentVectorEnv, seed: int, solved_seeds: list[int]) -> None:
    generator = random.Random(seed)
    async with envs.acquire() as env:
        await env.reset(seed=seed)
        if seed % _CANCELLATION_PERIOD == 0:
            with anyio.move_on_after(generator.uniform(0, _MAX_THINK_SECONDS)):
                await env.step("sleep 999 & sleep 999")
            await env.reset(seed=seed)
        for command in _COMMANDS:
            await anyio.sleep(generator.uniform(0, _MAX_THINK_SECONDS))
            observation, *_, info = await env.step(command)
            if observation["exit_code"] or info:
                return
        if (await env.step("submit"))[1] == 1:
            solved_seeds.append(seed)


async def _count_solved_episodes(backend: str, tasks_directory: Path, episode_count: int) -> int:
    solved_seeds: list[int] = []
    config = {"task": tasks_directory}
    async with (
        agentenv.open_vec(
            "Shell-v0", episode_count, backend=backend, log_level="warning", config=config
        ) as envs,
        anyio.create_task_group() as task_group,
    ):
        for seed in range(episode_count):
            task_group.start_soon(_run_episode, envs, seed, solved_seeds)
    return len(solved_seeds)


def _list_held_resources() -> tuple[object, ...]:
    volumes_directory = find_disk_directory()
    return *list_resources(), volumes_directory and set(volumes_directory.iterdir())


def run_concurrent_episodes(
    runner: BenchmarkRunner, sizes: Sizes, root_tar: Path | None
) -> Iterator[Comparison]:
    episode_count, image_count = sizes.episode_count, sizes.episode_image_count
    with open_workspace(root_tar) as workspace:
        tasks_directory = workspace.write_tasks(image_count)
        initial_resources = _list_held_resources()
        solved_count = anyio.run(
            _count_solved_episodes, runner.backend, tasks_directory, episode_count, backend="trio"
        )
        pairs = list(zip(initial_resources, _list_held_resources(), strict=True))
    label = f"concurrent episodes solved, over {image_count} images"
    yield Comparison(label, solved_count, "started", episode_count, 1)
    unchanged_count = sum(before == after for before, after in pairs)
    label = "of processes, descriptors, mounts, files and volumes: not leaked"
    yield Comparison(label, unchanged_count, "checked", len(pairs), 1)
