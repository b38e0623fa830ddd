"""The subprocesses of the OpenEnv benchmark: the `openenv` server and the load generator."""

import asyncio
import contextlib
import json
import socket
import sys
import time
from typing import Any

import psutil

_WARM_UP_SECONDS = 1.0


def _to_json_value(observation: Any) -> Any:
    return observation if isinstance(observation, str) else observation.tolist()


def run_peer_server(env_id: str, session_count: int, is_async: bool, use_deflate: bool) -> None:
    """Serve `env_id` on loopback with the `openenv` package, and print the URL as JSON."""
    import gymnasium
    import uvicorn
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

    class PeerAction(Action):  # type: ignore[misc]
        value: int | str

    class PeerObservation(Observation):  # type: ignore[misc]
        value: list[float] | str

    class PeerEnv(Environment):  # type: ignore[misc]
        SUPPORTS_CONCURRENT_SESSIONS = True

        def __init__(self) -> None:
            super().__init__()
            self._env = gymnasium.make(env_id)

        def reset(self, seed: int | None = None) -> PeerObservation:
            return PeerObservation(value=_to_json_value(self._env.reset(seed=seed)[0]))

        def step(self, action: PeerAction) -> PeerObservation:
            observation, reward, terminated, truncated, _ = self._env.step(action.value)
            return PeerObservation(
                value=_to_json_value(observation), reward=reward, done=terminated or truncated
            )

        @property
        def state(self) -> Any:
            return State()

    class AsyncPeerEnv(PeerEnv):
        async def reset_async(self, seed: int | None = None) -> PeerObservation:
            return self.reset(seed)

        async def step_async(self, action: PeerAction) -> PeerObservation:
            return self.step(action)

    env_class = AsyncPeerEnv if is_async else PeerEnv
    app = create_fastapi_app(
        env_class, PeerAction, PeerObservation, max_concurrent_envs=session_count
    )
    # asyncio sets TCP_NODELAY only on sockets whose protocol is IPPROTO_TCP.
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen(session_count)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        print(json.dumps({"url": url, "token": None}), flush=True)
        config = uvicorn.Config(app, log_level="warning", ws_per_message_deflate=use_deflate)
        uvicorn.Server(config).run([listener])


def _get_cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


async def generate_load(config: dict[str, Any]) -> dict[str, float]:
    """Run episodes in every session, and return the step rate and the CPU time per step.

    Resets count toward the elapsed time, but not toward the step count.
    """
    from openenv.core.generic_client import GenericEnvClient

    headers = {"Authorization": f"Bearer {config['token']}"} if config["token"] else None
    step_count, is_running = 0, True

    async def run_episodes(client: GenericEnvClient) -> None:
        nonlocal step_count
        while is_running:
            result = await client.step({"value": config["actions"][step_count % 2]})
            step_count += 1
            if result.done:
                await client.reset()

    async with contextlib.AsyncExitStack() as stack, asyncio.TaskGroup() as task_group:
        clients = [
            await stack.enter_async_context(GenericEnvClient(config["url"], headers=headers))
            for _ in range(config["session_count"])
        ]
        for seed, client in enumerate(clients):
            await client.reset(seed=seed)
        server = psutil.Process(config["pid"])
        processes_by_role = {
            "server": [server],
            "guests": server.children(recursive=True),
            "clients": [psutil.Process()],
        }
        for client in clients:
            task_group.create_task(run_episodes(client))
        await asyncio.sleep(_WARM_UP_SECONDS)
        start_cpu_seconds = {
            role: _get_cpu_seconds(processes) for role, processes in processes_by_role.items()
        }
        start_step_count, start_time = step_count, time.perf_counter()
        await asyncio.sleep(config["seconds"])
        measured_steps, elapsed = step_count - start_step_count, time.perf_counter() - start_time
        is_running = False
        metrics = {"steps_per_second": measured_steps / elapsed}
        for role, processes in processes_by_role.items():
            cpu_seconds = _get_cpu_seconds(processes) - start_cpu_seconds[role]
            metrics[f"{role}_cpu_us_per_step"] = 1e6 * cpu_seconds / measured_steps
        return metrics


if __name__ == "__main__":
    if sys.argv[1] == "peer":
        run_peer_server(**json.loads(sys.argv[2]))
    else:  # The config contains a token, so it is passed on stdin instead of in argv.
        print(json.dumps(asyncio.run(generate_load(json.load(sys.stdin)))))
