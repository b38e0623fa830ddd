"""Starts the sandbox pool of the E2B server, and restores what an earlier server stored."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path

from agentenv.errors import ScenarioError
from agentenv.sandboxes import open_sandbox_pool
from agentenv.serving.e2b.app import E2bApp
from agentenv.serving.e2b.background import BackgroundTasks
from agentenv.serving.e2b.builder import TemplateBuilder
from agentenv.serving.e2b.errors import ApiError
from agentenv.serving.e2b.launcher import LaunchConfig, Launcher, get_default_config
from agentenv.serving.e2b.registry import SandboxRecord, SandboxRegistry
from agentenv.serving.e2b.sandbox_routes import SandboxRoutes
from agentenv.serving.e2b.settings import E2bSettings
from agentenv.serving.e2b.storage import RecordStore, SnapshotStore, lock_state_directory
from agentenv.serving.e2b.template_routes import TemplateRoutes
from agentenv.serving.e2b.templates import Template, TemplateStore
from agentenv.serving.listener import ServerSummary, Service, run_service
from agentenv.utils.settings import get_default_e2b_directory
from agentenv.utils.task_groups import open_task_group
from agentenv.utils.text import escape_controls

# Longer than the 300 s for which the SDK keeps an idle connection, so that the SDK closes it.
_KEEP_ALIVE_SECONDS = 600


async def _build_base(
    launcher: Launcher, snapshots: SnapshotStore, settings: E2bSettings
) -> LaunchConfig:
    live = await launcher.start_from_image(None, get_default_config(settings))
    try:
        snapshot = await live.sandbox.snapshot(include_processes=False)
        live.config.snapshot_id = await snapshots.add(snapshot)
    except ApiError as error:
        raise ScenarioError(f"{error}.") from None
    finally:
        await live.close()
    return live.config


@contextlib.asynccontextmanager
async def _open_service(
    settings: E2bSettings, directory: Path, token: str | None
) -> AsyncIterator[Service]:
    pool_options = {
        "backend": settings.backend,
        "image": settings.image,
        "max_processes": settings.max_processes,
        "spare_sandboxes": settings.spare_sandboxes,
        "start_timeout": settings.start_timeout,
    }
    async with open_sandbox_pool(**pool_options) as pool, open_task_group() as task_group:
        background = BackgroundTasks(task_group)
        snapshots = SnapshotStore(pool, directory / "snapshots")
        launcher = Launcher(pool, snapshots, settings, background)
        templates = TemplateStore(RecordStore(directory / "templates", Template), snapshots)
        paused_records = RecordStore(directory / "paused", SandboxRecord)
        registry = SandboxRegistry(paused_records, snapshots, launcher, settings, background)
        paused_ids = {entry.record.config.snapshot_id for entry in registry.entries.values()}
        snapshots.remove_unreferenced(templates.list_snapshot_ids() | paused_ids)
        templates.add_base(await _build_base(launcher, snapshots, settings))
        builder = TemplateBuilder(
            templates, snapshots, launcher, settings, background, directory / "uploads"
        )
        app = E2bApp(
            registry,
            SandboxRoutes(registry, templates, settings),
            TemplateRoutes(templates, builder, settings),
            settings,
            token,
        )
        summary = {
            "api": "e2b",
            "backend": pool.backend,
            "image": settings.image,
            "max_sandboxes": settings.max_sandboxes,
            "state_directory": str(directory),
            "network": settings.network,
            "allowed_domains": settings.allowed_domains,
        }
        uvicorn_options = {
            "ws": "none",
            "proxy_headers": False,
            "server_header": False,
            "timeout_keep_alive": _KEEP_ALIVE_SECONDS,
        }
        yield Service(app, settings.max_sandboxes, summary, uvicorn_options)


def _generate_token() -> str:
    return f"e2b_{secrets.token_hex(32)}"  # Older SDKs accept only keys of this form.


def serve(settings: E2bSettings, on_ready: Callable[[ServerSummary], None]) -> None:
    """Run the server until SIGINT or SIGTERM."""
    settings.validate()
    directory = (settings.state_directory or get_default_e2b_directory()).absolute()
    with lock_state_directory(directory):
        run_service(
            settings, partial(_open_service, settings, directory), on_ready, _generate_token
        )


def format_summary(summary: ServerSummary) -> str:
    url = summary["url"]
    token = summary["token"] or ("YOUR_TOKEN" if summary["needs_token"] else "e2b_0")
    hosts = ["every public host"] * (summary["network"] == "public") + [*summary["allowed_domains"]]
    return escape_controls(
        f"Serving E2B's API at {url}: up to {summary['max_sandboxes']:,} sandboxes on the "
        f"{summary['backend']} backend, which can reach {', '.join(hosts) or 'no network'}.\n"
        f"export E2B_API_URL={url} E2B_SANDBOX_URL={url} E2B_API_KEY={token}\n"
        "Press Ctrl-C to stop."
    )
