"""Starts the envs of the OpenEnv server."""

import contextlib
import math
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from agentenv.errors import ScenarioError
from agentenv.scheduler import plan
from agentenv.serving.app import create_app
from agentenv.serving.listener import ListenerSettings, ServerSummary, Service, run_service
from agentenv.serving.pool import SessionEnvPool
from agentenv.utils.text import escape_controls
from agentenv.vector.async_vector_env import open_vec


@dataclass(frozen=True)
class ServerSettings(ListenerSettings):
    """The arguments of `agentenv serve --api openenv`."""

    scenario: Path
    only: str | None  # `--id`: the environment to serve.
    backend: str | None
    sessions: int | None
    lease: float  # In seconds.
    max_message_mb: int

    def get_overrides(self) -> dict[str, Any]:
        """Return the options that override the scenario's. Sessions never share a guest."""
        return {"envs_per_sandbox": 1} | ({"backend": self.backend} if self.backend else {})


def _load_env_group(settings: ServerSettings) -> plan.EnvGroup:
    path = settings.scenario
    groups = plan.load_scenario_groups(path, settings.get_overrides())
    if settings.only is not None:
        return plan.select_group(groups, settings.only, path)
    if len(groups) > 1:
        ids = ", ".join(repr(group.id) for group in groups)
        raise ScenarioError(f"{path} has several environments, so pick one with --id: {ids}.")
    return groups[0]


@contextlib.asynccontextmanager
async def _open_service(settings: ServerSettings, token: str | None) -> AsyncIterator[Service]:
    group = _load_env_group(settings)
    max_sessions = settings.sessions or group.count
    overrides = settings.get_overrides()
    async with open_vec(settings.scenario, max_sessions, id=group.id, **overrides) as envs:
        async with envs.acquire() as env:
            task_names = await env.get_attr("task_names") if group.profile.has_named_tasks else None
            initial_snapshot = await env.snapshot()
        pool = SessionEnvPool(
            envs, initial_snapshot, task_names, group.options.seed, group.is_shell
        )
        summary = {
            "lease_seconds": settings.lease,
            "id": group.id,
            "sessions": max_sessions,
            "backend": envs.status()[0].backend,
        }
        uvicorn_options = {
            "ws": "websockets-sansio",
            "ws_max_size": settings.max_message_mb << 20,
            "ws_per_message_deflate": False,
            "ws_ping_interval": None,  # A client that is generating may not answer pings.
        }
        with initial_snapshot:
            try:
                app = create_app(pool, group.id, group.code, token, settings.lease)
                yield Service(app, max_sessions, summary, uvicorn_options)
            finally:
                pool.is_closing = True


def serve(settings: ServerSettings, on_ready: Callable[[ServerSummary], None]) -> None:
    """Run the server until SIGINT or SIGTERM."""
    if not 0 < settings.lease < math.inf:
        raise ScenarioError(f"--lease: expected a number of seconds above 0, got {settings.lease}.")
    run_service(settings, partial(_open_service, settings), on_ready)


def format_summary(summary: ServerSummary) -> str:
    token = summary["token"] or ("as configured" if summary["needs_token"] else "not required")
    return escape_controls(
        f"Serving {summary['id']} at {summary['url']}: up to {summary['sessions']:,} sessions on "
        f"the {summary['backend']} backend, with leases of {summary['lease_seconds']:g} s.\n"
        f"Token: {token}\nPress Ctrl-C to stop."
    )
