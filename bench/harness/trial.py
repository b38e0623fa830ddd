"""Measures one implementation in a new process: `python trial.py JSON`.

If `seconds` is null, the trial steps until SIGTERM, and prints its step count on each SIGUSR1.

A peer may run this script with its own interpreter, so libraries under test are imported lazily.
"""

import json
import multiprocessing
import os
import resource
import signal
import statistics
import sys
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import IO, Any, NamedTuple

import gymnasium
import psutil

_WINDOW_COUNT = 5
_MIN_ACTION_BATCH_COUNT = 32
ActionStream = Generator[Any]  # The consumer steps each action before it requests the next.


class StartedEnv(NamedTuple):
    """A uniform interface to an implementation that has returned its first observation."""

    step: Callable[[Any], object]
    action_space: gymnasium.Space[Any]
    envs_per_step: int
    close: Callable[[], object]


def _adapt_vector_env(envs: gymnasium.vector.VectorEnv[Any, Any, Any]) -> StartedEnv:
    envs.reset(seed=0)
    return StartedEnv(envs.step, envs.action_space, envs.num_envs, envs.close)


def _adapt_single_env(env: gymnasium.Env[Any, Any]) -> StartedEnv:
    env.reset(seed=0)

    def step(action: Any) -> None:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()

    return StartedEnv(step, env.action_space, 1, env.close)


def _adapt_sb3_env(envs: Any) -> StartedEnv:
    envs.reset()
    action_space = gymnasium.vector.utils.batch_space(envs.action_space, envs.num_envs)
    return StartedEnv(envs.step, action_space, envs.num_envs, envs.close)


def _start_make_vec(env_id: str, env_count: int, **settings: Any) -> StartedEnv:
    import agentenv

    return _adapt_vector_env(agentenv.make_vec(env_id, env_count, log_level="warning", **settings))


def _start_send_recv(env_id: str, env_count: int, **settings: Any) -> StartedEnv:
    """Start envs whose every step receives and sends a batch of half of `env_count`."""
    import agentenv

    envs = agentenv.make_vec(env_id, env_count, log_level="warning", **settings)
    envs.async_reset(seed=0)
    batch_size = env_count // 2

    def step(actions: Any) -> None:
        envs.send(actions, envs.recv(batch_size)[-1]["env_id"])

    action_space = gymnasium.vector.utils.batch_space(envs.single_action_space, batch_size)
    return StartedEnv(step, action_space, batch_size, envs.close)


def _start_make(env_id: str, env_count: int, **settings: Any) -> StartedEnv:
    import agentenv

    return _adapt_single_env(agentenv.make(env_id, log_level="warning", **settings))


def _start_gymnasium(
    vector_class: Callable[..., gymnasium.vector.VectorEnv[Any, Any, Any]],
    env_id: str,
    env_count: int,
    **settings: Any,
) -> StartedEnv:
    factories = [partial(gymnasium.make, env_id)] * env_count
    return _adapt_vector_env(vector_class(factories, **{"copy": False} | settings))


def _start_bare_forks(env_id: str, env_count: int) -> StartedEnv:
    from bench.harness.bare_forks import BareForks

    forks = BareForks(env_id, env_count)
    return StartedEnv(forks.step, gymnasium.spaces.Discrete(1), env_count, forks.close)


def _start_envpool(env_id: str, env_count: int, task_id: str) -> StartedEnv:
    """Start EnvPool's own C++ implementation of the env, which it calls `task_id`."""
    import envpool

    envs = envpool.make_gymnasium(task_id, num_envs=env_count)
    envs.reset()
    action_space = gymnasium.vector.utils.batch_space(envs.action_space, env_count)
    return StartedEnv(envs.step, action_space, env_count, envs.close)


def _start_pufferlib(env_id: str, env_count: int, **settings: Any) -> StartedEnv:
    import pufferlib.emulation
    import pufferlib.vector

    factory = partial(
        pufferlib.emulation.GymnasiumPufferEnv, env_creator=partial(gymnasium.make, env_id)
    )
    envs = pufferlib.vector.make(
        factory, backend="Multiprocessing", num_envs=env_count, overwork=True, **settings
    )
    return _adapt_vector_env(envs)


def _start_agentenv_sb3(env_id: str, env_count: int, **settings: Any) -> StartedEnv:
    from agentenv.sb3 import make_vec_env

    return _adapt_sb3_env(make_vec_env(env_id, env_count, log_level="warning", **settings))


def _start_subproc_vec_env(env_id: str, env_count: int) -> StartedEnv:
    from stable_baselines3.common.vec_env import SubprocVecEnv

    return _adapt_sb3_env(SubprocVecEnv([partial(gymnasium.make, env_id)] * env_count, "fork"))


class _SingleEnvActor:
    def __init__(self, env_id: str) -> None:
        self._env = gymnasium.wrappers.Autoreset(gymnasium.make(env_id))
        self._env.reset()

    def step(self, action: Any) -> Any:
        return self._env.step(action)


def _start_ray_actors(env_id: str, env_count: int, address: str) -> StartedEnv:
    import ray

    ray.init(address)
    actors = [ray.remote(num_cpus=0)(_SingleEnvActor).remote(env_id) for _ in range(env_count)]

    def step(actions: Any) -> Any:
        pairs = zip(actors, actions.tolist(), strict=True)
        return ray.get([actor.step.remote(action) for actor, action in pairs])

    action_space = gymnasium.vector.utils.batch_space(
        gymnasium.make(env_id).action_space, env_count
    )
    step(action_space.sample())
    return StartedEnv(step, action_space, env_count, ray.shutdown)


ENV_FACTORIES: dict[str, Callable[..., StartedEnv]] = {
    "AgentENV": _start_make_vec,
    "AsyncVectorEnv": partial(_start_gymnasium, gymnasium.vector.AsyncVectorEnv, context="fork"),
    "SyncVectorEnv": partial(_start_gymnasium, gymnasium.vector.SyncVectorEnv),
    "send and recv": _start_send_recv,
    "make": _start_make,
    "one env in process": lambda env_id, env_count: _adapt_single_env(gymnasium.make(env_id)),
    "bare forks": _start_bare_forks,
    "EnvPool": _start_envpool,
    "PufferLib": _start_pufferlib,
    "AgentENV for SB3": _start_agentenv_sb3,
    "SubprocVecEnv": _start_subproc_vec_env,
    "one actor per env": _start_ray_actors,
}


def _sample_actions(env: StartedEnv) -> Iterator[Any]:
    env.action_space.seed(0)
    batch_count = max(_MIN_ACTION_BATCH_COUNT, 4096 // env.envs_per_step)
    return cycle([env.action_space.sample() for _ in range(batch_count)])


def get_process_tree() -> list[psutil.Process]:
    """Return the current process, followed by its descendants."""
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def get_process_tree_pss() -> int:
    return sum(process.memory_full_info().pss for process in get_process_tree())


def _get_descendant_cpu_seconds() -> float:
    """Sum `schedstat`, because psutil counts clock ticks and a guest may use less than one."""
    paths = (
        path
        for process in get_process_tree()[1:]
        for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    )
    return sum(int(path.read_text().split()[0]) for path in paths) / 1e9


def _generate_timed_actions(
    env: StartedEnv, env_count: int, seconds: float, start_time: float, output: IO[str]
) -> ActionStream:
    """Yield actions for one warm-up window and `seconds` more, then write metrics to `output`."""
    metrics = {"start_seconds": time.perf_counter() - start_time}
    actions, rates, total_elapsed = _sample_actions(env), [], 0.0
    descendant_cpu_start, trainer_cpu_start = _get_descendant_cpu_seconds(), time.process_time()
    for _ in range(1 + _WINDOW_COUNT):
        window_start_time, step_count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - window_start_time) < seconds / _WINDOW_COUNT:
            yield next(actions)
            step_count += env.envs_per_step
        rates.append(step_count / elapsed)
        total_elapsed += elapsed
    trainer_cpu_seconds = time.process_time() - trainer_cpu_start
    descendant_cpu_seconds = _get_descendant_cpu_seconds() - descendant_cpu_start
    metrics["cores"] = (descendant_cpu_seconds + trainer_cpu_seconds) / total_elapsed
    metrics["trainer_cores"] = trainer_cpu_seconds / total_elapsed
    metrics["steps_per_second"] = statistics.median(rates[1:])
    metrics["mib_per_env"] = get_process_tree_pss() / env_count / 2**20
    metrics["trainer_mib"] = psutil.Process().memory_info().rss / 2**20
    json.dump(metrics, output)


def _generate_actions_until_sigterm(env: StartedEnv, output: IO[str]) -> ActionStream:
    step_count, stop_signals = 0, []
    signal.signal(signal.SIGUSR1, lambda *_: print(step_count, file=output, flush=True))
    signal.signal(signal.SIGTERM, lambda signal_number, _: stop_signals.append(signal_number))
    print("ready", file=output, flush=True)
    for action in _sample_actions(env):
        if stop_signals:
            return
        yield action
        step_count += env.envs_per_step


def _run_open_vec(
    generate_actions: Callable[[StartedEnv], ActionStream],
    env_id: str,
    env_count: int,
    library: str,
    **settings: Any,
) -> None:
    import anyio

    import agentenv

    async def main() -> None:
        async with agentenv.open_vec(env_id, env_count, log_level="warning", **settings) as envs:
            await envs.reset(seed=0)
            env = StartedEnv(envs.step, envs.action_space, env_count, lambda: None)
            for action in generate_actions(env):
                await envs.step(action)

    anyio.run(main, backend=library)


def run_trial(
    output: IO[str],
    implementation_name: str,
    env_id: str,
    env_count: int,
    seconds: float | None,
    settings: dict[str, Any],
) -> None:
    # PufferLib uses the default start method, and forkserver workers share no imported pages.
    multiprocessing.set_start_method("fork", force=True)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    start_time = time.perf_counter()

    def generate_actions(env: StartedEnv) -> ActionStream:
        if seconds is None:
            return _generate_actions_until_sigterm(env, output)
        return _generate_timed_actions(env, env_count, seconds, start_time, output)

    if implementation_name == "open_vec":
        _run_open_vec(generate_actions, env_id, env_count, **settings)
        return
    env = ENV_FACTORIES[implementation_name](env_id, env_count, **settings)
    for action in generate_actions(env):
        env.step(action)
    env.close()


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as original_stdout:
        os.dup2(2, 1)  # Some envs print banners, which would corrupt the results.
        run_trial(original_stdout, **json.loads(sys.argv[1]))
