"""The disk space of many images, and the wait for the first of them."""

import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from bench.harness.runner import BenchmarkRunner, Comparison
from bench.task_sets.workload import BASE_IMAGE, LAYER_BYTES, Sizes, open_workspace
from bench.tasks import run_command, start_env


def measure_store_size(
    runner: BenchmarkRunner, sizes: Sizes, root_tar: Path | None
) -> Iterator[Comparison]:
    image_count = sizes.shared_image_count
    with open_workspace(root_tar) as workspace:
        config = {"task": workspace.write_tasks(image_count)}
        with start_env(runner, "Shell-v0", config=config) as env:
            for seed in range(image_count):
                env.reset(seed=seed)
                run_command(env, "test -s /data")
        usage = subprocess.check_output(["du", "-s", "--block-size=1", workspace.store_directory])
        content_bytes = workspace.base_tar.stat().st_size + image_count * LAYER_BYTES
    yield Comparison(
        f"MiB on disk for {image_count} images",
        int(usage.split()[0]) / 2**20,
        "the base and the layers",
        content_bytes / 2**20,
        1.2,
        higher_is_better=False,
    )


def compare_first_observation(
    runner: BenchmarkRunner, sizes: Sizes, root_tar: Path | None
) -> Iterator[Comparison]:
    durations: dict[int, list[float]] = {sizes.unbuilt_image_count: [], 1: []}
    with open_workspace(root_tar) as workspace:
        # This leaves the base unpacked and known to the builder, for both sides.
        start_env(runner, "Shell-v0", image=BASE_IMAGE).close()
        start_env(runner, "Shell-v0", config={"task": workspace.write_tasks(1)}).close()
        for _ in range(runner.rounds):
            for task_count, task_durations in durations.items():
                config = {"task": workspace.write_tasks(task_count)}
                start_time = time.perf_counter()
                with start_env(runner, "Shell-v0", config=config):
                    task_durations.append(time.perf_counter() - start_time)
    set_seconds, single_seconds = map(statistics.median, durations.values())
    yield Comparison(
        f"s to the first observation, {sizes.unbuilt_image_count} unbuilt images",
        set_seconds,
        "1 unbuilt image",
        single_seconds,
        2,  # Less than the wait for a second image.
        higher_is_better=False,
    )
