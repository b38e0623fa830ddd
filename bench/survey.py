"""Step rates for small and large payloads through each API, and the run time of commands."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from bench.harness.envs import (
    ImageEnv,
    LargeInfoEnv,
    NestedSpaceEnv,
    SmallEnv,
    TextEnv,
    VariableLatencyEnv,
    get_env_id,
)
from bench.harness.runner import (
    STEP_RATE,
    BenchmarkRunner,
    Comparison,
    Implementation,
    configure_async_vector_env,
)

_ENV_COUNTS = {
    SmallEnv: 64,
    ImageEnv: 8,
    NestedSpaceEnv: 64,
    TextEnv: 16,
    LargeInfoEnv: 64,
    VariableLatencyEnv: 32,
}
_TARGET_RATIO = 2
_PACKAGE_COUNT, _FILES_PER_PACKAGE = 1000, 100


def _configure_peer(env_class: type[SmallEnv], env_count: int) -> Implementation:
    peer = configure_async_vector_env(env_count)
    # With shared memory, AsyncVectorEnv returns a constant observation for a Text space.
    return peer._replace(settings=peer.settings[1:]) if env_class is TextEnv else peer


def compare_vector_apis(runner: BenchmarkRunner) -> Iterator[Comparison]:
    """Compare `make_vec`, `send` and `recv`, and `open_vec` with the same peer."""
    for env_class, env_count in _ENV_COUNTS.items():
        engine = runner.configure_agentenv(env_count)
        implementations = {
            "make_vec": engine,
            "send and recv": engine._replace(name="send and recv"),
            "open_vec": runner.configure_agentenv(env_count, library="asyncio")._replace(
                name="open_vec"
            ),
        }
        if env_class is ImageEnv:  # The peer does not copy observations either.
            implementations["make_vec, not copied"] = runner.configure_agentenv(
                env_count, copy_observations=False
            )
        peer_rate, *rates = runner.run_paired(
            get_env_id(env_class), _configure_peer(env_class, env_count), *implementations.values()
        )
        for api_name, rate in zip(implementations, rates, strict=True):
            yield Comparison(
                f"{env_class.__name__} x {env_count}, {api_name}",
                rate,
                "AsyncVectorEnv",
                peer_rate,
                _TARGET_RATIO,
            )


def compare_with_copying(runner: BenchmarkRunner) -> Iterator[Comparison]:
    """Compare at both libraries' defaults, where each step returns a copy of the observations."""
    env_count = _ENV_COUNTS[ImageEnv]
    peer = Implementation("AsyncVectorEnv", env_count, [{"context": "fork", "copy": True}])
    rate, peer_rate = runner.run_paired(
        get_env_id(ImageEnv), runner.configure_agentenv(env_count), peer
    )
    yield Comparison(
        f"ImageEnv x {env_count}, make_vec",
        rate,
        "AsyncVectorEnv, copying",
        peer_rate,
        _TARGET_RATIO,
    )


def compare_single_env(runner: BenchmarkRunner) -> Iterator[Comparison]:
    for env_class in _ENV_COUNTS:
        engine = runner.configure_agentenv(1)._replace(name="make")
        rate, peer_rate = runner.run_paired(
            get_env_id(env_class), engine, _configure_peer(env_class, 1)
        )
        yield Comparison(
            f"{env_class.__name__}, make", rate, "AsyncVectorEnv, 1 env", peer_rate, _TARGET_RATIO
        )


def compare_sb3(runner: BenchmarkRunner) -> Iterator[Comparison]:
    """Compare on the envs that SB3 supports, which excludes nested and text spaces."""
    if not find_spec("stable_baselines3"):
        print("Skipping Stable-Baselines3: it is not installed", file=sys.stderr)
        return
    for env_class in (SmallEnv, ImageEnv, LargeInfoEnv, VariableLatencyEnv):
        env_count = _ENV_COUNTS[env_class]
        engine = runner.configure_agentenv(env_count)._replace(name="AgentENV for SB3")
        rate, peer_rate = runner.run_paired(
            get_env_id(env_class), engine, Implementation("SubprocVecEnv", env_count)
        )
        yield Comparison(
            f"{env_class.__name__} x {env_count}, SB3",
            rate,
            "SubprocVecEnv",
            peer_rate,
            _TARGET_RATIO,
        )


def _time_commands_ms(runner: BenchmarkRunner, *commands: list[str]) -> list[float]:
    def time_command_ms(arguments: list[str]) -> float:
        start_time = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return 1e3 * (time.perf_counter() - start_time)

    rounds = [[*map(time_command_ms, commands)] for _ in range(3 * runner.rounds)]
    return [*map(statistics.median, zip(*rounds, strict=True))]


def _create_packages(directory: Path) -> None:
    for package_index in range(_PACKAGE_COUNT):
        (package := directory / f"package_{package_index}").mkdir()
        for module_index in range(_FILES_PER_PACKAGE):
            (package / f"module_{module_index}.py").touch()


def compare_commands(runner: BenchmarkRunner) -> Iterator[Comparison]:
    help_ms, import_ms, gymnasium_ms = _time_commands_ms(
        runner, ["-m", "agentenv", "--help"], ["-c", "import agentenv"], ["-c", "import gymnasium"]
    )
    yield Comparison(
        "ms for `agentenv --help`",
        help_ms,
        "import gymnasium",
        gymnasium_ms,
        1,
        higher_is_better=False,
    )
    yield Comparison(
        "ms for `import agentenv`",
        import_ms,
        "import gymnasium",
        gymnasium_ms,
        1,
        higher_is_better=False,
    )

    script = f"import agentenv; agentenv.make('CartPole-v1', backend={runner.backend!r}).reset()"
    peer_script = (
        "import gymnasium; "
        "gymnasium.make_vec('CartPole-v1', 1, 'async', vector_kwargs={'context': 'fork'}).reset()"
    )
    with tempfile.TemporaryDirectory() as site_directory:
        _create_packages(Path(site_directory))
        large_path_script = f"import site; site.addsitedir({site_directory!r}); {script}"
        script_ms, large_path_ms, peer_ms = _time_commands_ms(
            runner, *(["-c", source] for source in (script, large_path_script, peer_script))
        )
    yield Comparison(
        "ms for a script that resets one env",
        script_ms,
        "AsyncVectorEnv",
        peer_ms,
        None,
        higher_is_better=False,
    )
    label = f"the same with {_PACKAGE_COUNT * _FILES_PER_PACKAGE:,} more files on its path"
    yield Comparison(label, large_path_ms, "without them", script_ms, None, higher_is_better=False)

    with tempfile.NamedTemporaryFile("w", suffix=".toml") as scenario:
        print(
            '[[environments]]\nid = "a"\nenv = "CartPole-v1"\ncount = 64', file=scenario, flush=True
        )
        arguments = [
            "run",
            scenario.name,
            "--steps=200000",
            f"--backend={runner.backend}",
            "--json",
        ]
        rate = json.loads(subprocess.check_output([sys.executable, "-m", "agentenv", *arguments]))[
            STEP_RATE
        ]
    (library_rate,) = runner.run_paired("CartPole-v1", runner.configure_agentenv(64))
    yield Comparison(
        "steps/s of `agentenv run`, 64 CartPoles", rate, "make_vec", library_rate, None
    )
