"""Shell, API and browser envs, compared with unisolated baselines and with their peers."""

import contextlib
import http.client
import itertools
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import psutil

import agentenv
from agentenv.images import layers, sources, store
from agentenv.images.tools import find_program, open_tool_stdin
from bench.harness.runner import BenchmarkRunner, Comparison
from bench.harness.trial import get_process_tree_pss

_SCENARIO_DIRECTORY = Path(__file__).parent.parent / "scenarios"
_WINDOW_COUNT = 5
_CLICKS = ((16, 62), (140, 100))  # A checkbox, and an empty area.
_SWE_REX_SCRIPT = """
import asyncio, sys, time
from swerex.runtime.abstract import BashAction, CreateBashSessionRequest
from swerex.runtime.local import LocalRuntime
async def main():
    runtime = LocalRuntime()
    await runtime.create_session(CreateBashSessionRequest())
    start_time = time.perf_counter()
    for _ in range(20):
        await runtime.run_in_session(BashAction(command=sys.argv[1]))
    print(1000 * (time.perf_counter() - start_time) / 20)
    await runtime.close()
asyncio.run(main())
"""
TimedCall = Callable[[], object]


def time_calls_ms(runner: BenchmarkRunner, *calls: TimedCall) -> list[float]:
    """Return each call's duration, as the median of its means over alternating windows."""
    window_seconds = runner.seconds / _WINDOW_COUNT / 2
    means: list[list[float]] = [[] for _ in calls]
    for _ in range(runner.rounds * _WINDOW_COUNT):
        for call, call_means in zip(calls, means, strict=True):
            call()
            start_time, call_count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start_time) < window_seconds:
                call()
                call_count += 1
            call_means.append(1000 * elapsed / call_count)
    return [*map(statistics.median, means)]


def start_env(runner: BenchmarkRunner, source: str | Path, **options: Any) -> agentenv.AgentENV:
    env = agentenv.make(source, backend=runner.backend, log_level="warning", **options)
    env.reset(seed=0)
    return env


def run_command(env: agentenv.AgentENV, command: str) -> None:
    observation, *_, info = env.step(command)
    if observation["exit_code"] or info:
        sys.exit(f"{command} failed: {observation} {info}")


def _reset_shell(env: agentenv.AgentENV) -> None:
    """Reset `env` and run one command, so that the time includes the shell's startup."""
    env.reset()
    run_command(env, ":")


def compare_shell_steps(
    runner: BenchmarkRunner, swe_rex_python: str | None
) -> Iterator[Comparison]:
    with start_env(runner, "Shell-v0") as env:
        for command, file_count in (("echo hi", 0), ("ls /", 0), ("echo hi", 10_000)):
            run_command(env, f"for ((n = 0; n < {file_count}; n++)); do echo $n >$n; done")
            run_baseline = partial(
                subprocess.run, ["bash", "-c", command], capture_output=True, check=True
            )
            duration_ms, baseline_ms = time_calls_ms(
                runner, partial(run_command, env, command), run_baseline
            )
            label = f"ms for `{command}`"
            if file_count:
                label += f", {file_count:,} files written"
            yield Comparison(
                label, duration_ms, "subprocess.run", baseline_ms, 1, higher_is_better=False
            )
            if swe_rex_python and not file_count:
                output = subprocess.check_output([swe_rex_python, "-c", _SWE_REX_SCRIPT, command])
                yield Comparison(
                    label,
                    duration_ms,
                    "SWE-ReX",
                    float(output.split()[-1]),
                    1,
                    higher_is_better=False,
                )


def _create_tenfold_image(image: store.StoredImage) -> store.StoredImage:
    with store.open_workspace() as workspace:
        for index in range(10):
            (directory := workspace / "root" / (f"copy-{index}" if index else "")).mkdir()
            with (
                open_tool_stdin("tar", "-x", cwd=directory) as pipe,
                layers.read_merged_members(image.list_layers()) as members,
            ):
                layers.write_members(members, pipe)
        return sources.import_path(workspace / "root")


def compare_shell_resets(runner: BenchmarkRunner, image_name: str | None) -> Iterator[Comparison]:
    command = [find_program("bwrap"), "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc"]
    run_baseline = partial(subprocess.run, [*command, "--dev", "/dev", "true"], check=True)
    with contextlib.ExitStack() as stack:
        images: dict[str, str | None] = {"the host's programs": None}
        if image_name:
            base_image = sources.find_or_pull_image(image_name)
            large_image = _create_tenfold_image(base_image)
            stack.callback(store.remove_image, large_image.id)
            images |= {
                f"{sum(stored.get_layer_sizes().values()) >> 20:,} MiB": stored.id
                for stored in (base_image, large_image)
            }
        for name, image in images.items():
            with start_env(runner, "Shell-v0", image=image) as env:
                duration_ms, baseline_ms = time_calls_ms(
                    runner, partial(_reset_shell, env), run_baseline
                )
            yield Comparison(
                f"ms for a reset, {name}",
                duration_ms,
                "bwrap",
                baseline_ms,
                2,
                higher_is_better=False,
            )


def measure_shell_memory(runner: BenchmarkRunner, shell_count: int) -> Iterator[Comparison]:
    initial_pss, available = get_process_tree_pss(), psutil.virtual_memory().available
    with agentenv.make_vec(
        "Shell-v0", shell_count, backend=runner.backend, log_level="warning"
    ) as envs:
        envs.reset(seed=0)
        for command in ("ls /", "echo hi >file", "cat file"):
            outputs = envs.step([command] * shell_count)[0]["output"]
        if set(outputs) != {"hi\n"}:
            sys.exit(f"expected 'hi' from every shell, but got {set(outputs)}")
        used_bytes = {
            "PSS": get_process_tree_pss() - initial_pss,
            "all memory": available - psutil.virtual_memory().available,
        }
    for name, size in used_bytes.items():
        yield Comparison(
            f"MiB of {name} per shell, {shell_count:,} shells",
            size / shell_count / 2**20,
            "the target",
            4,
            1,
            higher_is_better=False,
        )


@contextlib.contextmanager
def _start_warehouse_service() -> Iterator[http.client.HTTPConnection]:
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    argv = ["/usr/bin/python3", str(_SCENARIO_DIRECTORY / "warehouse/service.py")]
    # The service's files are on a tmpfs, to match the speed of a container's files.
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as directory,
        subprocess.Popen(argv, cwd=directory, env={"PORT": str(port)}) as service,
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection,
    ):
        try:
            while connection.sock is None and service.poll() is None:
                with contextlib.suppress(ConnectionError):
                    connection.connect()
            yield connection
        finally:
            service.terminate()


def compare_api_steps(runner: BenchmarkRunner) -> Iterator[Comparison]:
    requests = (("GET", "/items", ""), ("POST", "/items/1/restock", '{"units": 1}'))
    scenario = _SCENARIO_DIRECTORY / "rest_api.toml"
    with (
        start_env(runner, scenario, config={"max_steps": None}) as env,
        _start_warehouse_service() as connection,
    ):

        def send_direct_request(method: str, path: str, body: str) -> None:
            connection.request(method, path, body.encode() or None)
            connection.getresponse().read().decode()

        for request in requests:
            step = partial(env.step, " ".join(request))
            if step()[0]["status"] != 200:
                sys.exit(f"{request} failed")
            duration_ms, baseline_ms = time_calls_ms(
                runner, step, partial(send_direct_request, *request)
            )
            yield Comparison(
                f"ms for {request[0]} {request[1]}",
                duration_ms,
                "http.client",
                baseline_ms,
                2,
                higher_is_better=False,
            )


def write_offline_chromium_wrapper(directory: Path, program: str = "chromium") -> str:
    """Write a wrapper that runs `program` with external DNS disabled, and return its path.

    The `miniwob` package has no setting for Chromium's flags.
    """
    flags = '--host-resolver-rules="MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1"'
    script = directory / "chromium"
    script.write_text(
        f'#!/bin/sh\nexec {find_program(program)} {flags} --disable-component-update "$@"\n'
    )
    script.chmod(0o755)
    return str(script)


def _start_miniwob_peer(task: str, screenshot: bool) -> tuple[Any, TimedCall]:
    import miniwob

    gymnasium.register_envs(miniwob)
    env: Any = gymnasium.make(f"miniwob/{task}-v1", disable_env_checker=True).unwrapped
    env.instance.driver.execute_script("core.EPISODE_MAX_TIME = 1e9")
    env.reset(seed=0, options={"record_screenshots": screenshot})
    actions = itertools.cycle(
        env.create_action("CLICK_COORDS", coords=np.array(point)) for point in _CLICKS
    )
    return env, lambda: env.step(next(actions))[2] and sys.exit("the episode has ended")


def compare_miniwob_steps(
    runner: BenchmarkRunner, task: str = "click-checkboxes"
) -> Iterator[Comparison]:
    for screenshot, target_ratio in ((True, 3), (False, 15)):
        config = {"task": task, "screenshot": screenshot, "max_steps": None}
        clicks = itertools.cycle(f"click {x} {y}" for x, y in _CLICKS)
        with tempfile.TemporaryDirectory() as directory:
            os.environ["MINIWOB_CHROME_BINARY"] = write_offline_chromium_wrapper(Path(directory))
            os.environ["MINIWOB_CHROMEDRIVER"] = shutil.which("chromedriver") or ""
            initial_pss = get_process_tree_pss()
            with start_env(runner, "MiniWoB-v0", config=config) as env:

                def step() -> None:
                    if env.step(next(clicks))[2]:  # noqa: B023
                        sys.exit("the episode has ended")

                time_calls_ms(runner, step)
                pss_bytes = get_process_tree_pss() - initial_pss
            initial_pss = get_process_tree_pss()
            peer_env, step_peer = _start_miniwob_peer(task, screenshot)
            with peer_env:
                time_calls_ms(runner, step_peer)
                peer_pss_bytes = get_process_tree_pss() - initial_pss
                with start_env(runner, "MiniWoB-v0", config=config) as env:
                    duration_ms, baseline_ms = time_calls_ms(runner, step, step_peer)
        variant = "with screenshots" if screenshot else "without screenshots"
        yield Comparison(
            f"MiniWoB steps/s {variant}",
            1000 / duration_ms,
            "miniwob",
            1000 / baseline_ms,
            target_ratio,
        )
        yield Comparison(
            f"MiB of PSS {variant}",
            pss_bytes / 2**20,
            "miniwob",
            peer_pss_bytes / 2**20,
            0.6,
            higher_is_better=False,
        )
