"""The REST routes for sandboxes and their snapshots."""

import math
import time
from datetime import datetime
from typing import Annotated, Any
from urllib.parse import parse_qsl, unquote

import pydantic
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agentenv.serving.e2b.errors import create_unsupported_error
from agentenv.serving.e2b.messages import (
    ENVD_VERSION,
    Message,
    PageQuery,
    PositiveCount,
    Seconds,
    create_json_response,
    create_page_response,
    create_routes,
    format_time,
    parse_query,
    read_message,
)
from agentenv.serving.e2b.network_rules import NetworkRules
from agentenv.serving.e2b.registry import SandboxEntry, SandboxRecord, SandboxRegistry
from agentenv.serving.e2b.settings import E2bSettings
from agentenv.serving.e2b.templates import (
    BASE_TEMPLATE,
    DEFAULT_TAG,
    Template,
    TemplateStore,
    parse_reference,
)

_DEFAULT_TIMEOUT = 300
# Without E2B_SANDBOX_URL, the SDK calls a host in this domain, and by default one of E2B's.
_SANDBOX_DOMAIN = "set-e2b-sandbox-url.invalid"


class _TimeoutRequest(Message):
    timeout: Seconds


class _ConnectRequest(Message):
    timeout: Seconds = _DEFAULT_TIMEOUT
    memory: bool = True
    cpu_count: PositiveCount | None = None
    memory_mb: PositiveCount | None = None


class _AutoResume(Message):
    enabled: bool = False


class _CreateRequest(Message):
    template_id: str
    timeout: Seconds = _DEFAULT_TIMEOUT
    cpu_count: PositiveCount | None = None
    memory_mb: PositiveCount | None = None
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: _AutoResume | None = None
    paused_retention_seconds: Seconds | None = None
    allow_internet_access: bool | None = None
    network: NetworkRules | None = None
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    mcp: Any = None
    iam: Any = None
    volume_mounts: Any = None


class _RetentionRequest(Message):
    paused_retention_seconds: Seconds | None


class _ForkRequest(Message):
    timeout: Seconds = _DEFAULT_TIMEOUT
    count: Annotated[int, pydantic.Field(ge=1, le=100)] = 1


class _SnapshotRequest(Message):
    name: str | None = None
    memory: bool = True


class _ListQuery(PageQuery):
    metadata: str = ""
    started_after: datetime | None = None
    template: str | None = None


class _MetricsQuery(Message):
    start: float = 0
    end: float = math.inf


def _format_summary(entry: SandboxEntry) -> dict[str, Any]:
    record = entry.record
    expiry_time = record.get_expiry_time()
    summary = {
        "sandboxID": record.id,
        "templateID": record.template_id,
        "clientID": "agentenv",
        "envdVersion": ENVD_VERSION,
        "state": "running" if record.paused_at is None else "paused",
        "startedAt": format_time(record.started_at),
        "endAt": format_time(record.end_at),
        "expiresAt": expiry_time and format_time(expiry_time),
        "pausedRetentionSeconds": record.paused_retention_seconds,
        "cpuCount": record.config.cpu_count,
        "memoryMB": record.config.memory_mb,
        "diskSizeMB": record.config.disk_mb,
        "metadata": record.metadata,
    }
    return summary | ({"alias": record.alias} if record.alias else {})


def _format_details(entry: SandboxEntry) -> dict[str, Any]:
    record = entry.record
    details = _format_summary(entry) | {
        "envdAccessToken": record.access_token,
        "domain": _SANDBOX_DOMAIN,
        "allowInternetAccess": record.network.allow_internet_access,
        "network": record.network.model_dump(
            by_alias=True, exclude_none=True, exclude={"allow_internet_access"}
        ),
        "lifecycle": {
            "autoResume": record.resumes_on_request,
            "onTimeout": "pause" if record.pauses_on_timeout else "kill",
        },
    }
    if record.paused_at is not None:
        details["pauseMode"] = "full" if entry.live else "filesystem"
    return details


def _format_snapshot(template: Template, tag: str) -> dict[str, Any]:
    snapshot_id = f"{template.name or template.id}:{tag}"
    return {"snapshotID": snapshot_id, "names": [snapshot_id] if template.name else []}


class SandboxRoutes:
    def __init__(
        self, registry: SandboxRegistry, templates: TemplateStore, settings: E2bSettings
    ) -> None:
        self._registry = registry
        self._templates = templates
        self._settings = settings

    def list_routes(self) -> list[Route]:
        handlers = {
            "POST /v2/sandboxes": self._create,
            "POST /sandboxes": self._create,
            "DELETE /sandboxes/{id}": self._kill,
            "GET /v2/sandboxes": self._list_sandboxes,
            "GET /sandboxes/{id}": self._get_details,
            "GET /sandboxes/{id}/metrics": self._get_metrics,
            "POST /sandboxes/{id}/timeout": self._set_timeout,
            "POST /sandboxes/{id}/pause": self._pause,
            "POST /v2/sandboxes/{id}/connect": self._connect,
            "POST /sandboxes/{id}/connect": self._connect,
            "POST /sandboxes/{id}/resume": self._connect,
            "PUT /sandboxes/{id}/paused-retention": self._set_paused_retention,
            "PUT /sandboxes/{id}/network": self._set_network,
            "POST /sandboxes/{id}/fork": self._fork,
            "POST /sandboxes/{id}/snapshots": self._create_snapshot,
            "GET /snapshots": self._list_snapshots,
        }
        return create_routes(handlers)

    def _get_entry(self, request: Request) -> SandboxEntry:
        return self._registry.get(request.path_params["id"])

    async def _create(self, request: Request) -> Response:
        body = await read_message(_CreateRequest, request)
        if body.mcp or body.iam or body.volume_mounts:
            raise create_unsupported_error("the options mcp, iam and volume_mounts")
        self._settings.check_memory(body.memory_mb)
        template, build = self._templates.get_ready_build(body.template_id)
        network = body.network or NetworkRules()
        network.allow_internet_access = body.allow_internet_access
        record = SandboxRecord(
            template_id=template.id,
            alias=template.name,
            config=build.config.override_limits(body.cpu_count, body.memory_mb),
            metadata=body.metadata or {},
            env_vars=body.env_vars or {},
            network=network,
            timeout=body.timeout,
            pauses_on_timeout=body.auto_pause,
            keeps_memory_on_timeout=body.auto_pause_memory,
            resumes_on_request=bool(body.auto_resume and body.auto_resume.enabled),
            paused_retention_seconds=body.paused_retention_seconds,
        )
        image_name = None
        if template.id == BASE_TEMPLATE and (key := self._settings.image_metadata_key):
            image_name = record.metadata.get(key)
        idempotency_key = request.headers.get("idempotency-key")
        entry = await self._registry.create(record, image_name, idempotency_key)
        template.spawn_count += 1
        template.last_spawned_at = entry.record.started_at
        return create_json_response(_format_details(entry), 201)

    async def _kill(self, request: Request) -> Response:
        await self._registry.kill(self._get_entry(request))
        return Response(status_code=204)

    async def _get_details(self, request: Request) -> Response:
        return create_json_response(_format_details(self._get_entry(request)))

    async def _list_sandboxes(self, request: Request) -> Response:
        query = parse_query(_ListQuery, request)
        pairs = parse_qsl(query.metadata, keep_blank_values=True)
        metadata = {unquote(key): unquote(value) for key, value in pairs}  # The SDK quotes twice.
        states = ",".join(request.query_params.getlist("state")).split(",")
        # Responses have times in microseconds.
        start_time = query.started_after.timestamp() - 1e-6 if query.started_after else 0

        def is_match(record: SandboxRecord) -> bool:
            return (
                metadata.items() <= record.metadata.items()
                and (states == [""] or ("paused" if record.paused_at else "running") in states)
                and query.template in (None, record.template_id, record.alias)
                and record.started_at >= start_time
            )

        entries = [entry for entry in self._registry.entries.values() if is_match(entry.record)]
        return create_page_response(
            entries, query, lambda entry: entry.record.started_at, _format_summary
        )

    async def _get_metrics(self, request: Request) -> Response:
        """Return one sample, whose CPU use is the mean since the previous sample."""
        entry, query = self._get_entry(request), parse_query(_MetricsQuery, request)
        if entry.record.paused_at is not None or not query.start <= int(time.time()) <= query.end:
            return create_json_response([])
        usage = await entry.get_running().sandbox.get_usage()
        now, config = time.time(), entry.record.config
        last_time, last_cpu_seconds = entry.last_cpu_sample or (entry.record.started_at, 0)
        entry.last_cpu_sample = now, usage.cpu_seconds
        busy_cpu_count = max(0, usage.cpu_seconds - last_cpu_seconds) / max(now - last_time, 1e-3)
        sample = {
            "timestamp": format_time(now),
            "timestampUnix": int(now),
            "cpuCount": config.cpu_count,
            "cpuUsedPct": 100 * busy_cpu_count / config.cpu_count,
            "memUsed": usage.memory_bytes,
            "memCache": 0,
            "memTotal": config.memory_mb << 20,
            "diskUsed": usage.disk_bytes,
            "diskTotal": config.disk_mb << 20,
        }
        return create_json_response([sample])

    async def _set_timeout(self, request: Request) -> Response:
        body = await read_message(_TimeoutRequest, request)
        (entry := self._get_entry(request)).get_running()
        self._registry.set_timeout(entry, body.timeout)
        return Response(status_code=204)

    async def _pause(self, request: Request) -> Response:
        body = await read_message(_SnapshotRequest, request)
        await self._registry.pause(self._get_entry(request), body.memory)
        return Response(status_code=204)

    async def _connect(self, request: Request) -> Response:
        body = await read_message(_ConnectRequest, request)
        self._settings.check_memory(body.memory_mb)
        entry = self._get_entry(request)
        was_paused = await self._registry.connect(
            entry, body.timeout, body.memory, body.cpu_count, body.memory_mb
        )
        return create_json_response(_format_details(entry), 201 if was_paused else 200)

    async def _set_paused_retention(self, request: Request) -> Response:
        seconds = (await read_message(_RetentionRequest, request)).paused_retention_seconds
        await self._registry.set_paused_retention(self._get_entry(request), seconds)
        return Response(status_code=204)

    async def _set_network(self, request: Request) -> Response:
        rules = await read_message(NetworkRules, request)
        await self._registry.set_network(self._get_entry(request), rules)
        return Response(status_code=204)

    async def _fork(self, request: Request) -> Response:
        body = await read_message(_ForkRequest, request)
        entries = await self._registry.fork(self._get_entry(request), body.count, body.timeout)
        return create_json_response([{"sandbox": _format_details(entry)} for entry in entries], 201)

    async def _create_snapshot(self, request: Request) -> Response:
        body = await read_message(_SnapshotRequest, request)
        name, tag = parse_reference(body.name) if body.name else (None, None)
        entry = self._get_entry(request)
        config = await self._registry.store_snapshot(entry, body.memory)
        template = await self._templates.add_snapshot(
            name, tag or DEFAULT_TAG, config, entry.record.id
        )
        return create_json_response(_format_snapshot(template, tag or DEFAULT_TAG), 201)

    async def _list_snapshots(self, request: Request) -> Response:
        sandbox_id = request.query_params.get("sandboxID")
        name, _, tag_filter = request.query_params.get("name", "").partition(":")
        snapshots = [
            (template, tag, build)
            for template in self._templates.list_templates()
            for tag, build_id in template.build_ids_by_tag.items()
            if (build := template.builds[build_id]).source_sandbox_id
            and sandbox_id in (None, build.source_sandbox_id)
            and name in ("", template.name, template.id)
            and tag_filter in ("", tag)
        ]
        return create_page_response(
            snapshots,
            parse_query(PageQuery, request),
            lambda snapshot: snapshot[2].created_at,
            lambda snapshot: _format_snapshot(*snapshot[:2]),
        )
