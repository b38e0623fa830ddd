"""The REST routes for templates, their builds and their tags."""

from typing import Annotated, Any

import pydantic
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agentenv.serving.auth import is_same_token
from agentenv.serving.e2b.builder import BuildDefinition, TemplateBuilder
from agentenv.serving.e2b.errors import ApiError
from agentenv.serving.e2b.launcher import get_default_config
from agentenv.serving.e2b.messages import (
    ENVD_VERSION,
    Message,
    PageQuery,
    PositiveCount,
    create_json_response,
    create_page_response,
    create_routes,
    format_time,
    parse_query,
    read_message,
)
from agentenv.serving.e2b.settings import E2bSettings
from agentenv.serving.e2b.templates import (
    BASE_TEMPLATE,
    DEFAULT_TAG,
    Build,
    Template,
    TemplateStore,
    check_name,
    parse_reference,
)

UPLOAD_PATH = "/template-files"


class _BuildRequest(Message):
    name: Annotated[str, pydantic.Field(validation_alias=pydantic.AliasChoices("name", "alias"))]
    tags: list[str] | None = None
    cpu_count: PositiveCount | None = None
    memory_mb: PositiveCount | None = None
    min_free_disk_mb: pydantic.NonNegativeInt = 0


class _StatusQuery(Message):
    logs_offset: pydantic.NonNegativeInt = 0
    limit: PositiveCount = 100


class _AssignTagsRequest(Message):
    target: str
    tags: list[str]


class _RemoveTagsRequest(Message):
    name: str
    tags: list[str]


def _format_build(template: Template, build: Build) -> dict[str, Any]:
    update_time = format_time(build.finished_at or build.created_at)
    return {
        "buildID": build.id,
        "status": build.status,
        "createdAt": format_time(build.created_at),
        "updatedAt": update_time,
        "cpuCount": build.config.cpu_count,
        "memoryMB": build.config.memory_mb,
        "diskSizeMB": build.config.disk_mb,
        "envdVersion": ENVD_VERSION,
        "tags": template.list_tags(build),
    } | ({"finishedAt": update_time} if build.finished_at else {})


def _format_template(template: Template) -> dict[str, Any]:
    """Return the fields of both the listed and the detailed form."""
    default_build = template.builds.get(template.build_ids_by_tag.get(DEFAULT_TAG, ""))
    build = default_build or next(reversed(template.builds.values()))
    names = [template.name] if template.name else []
    fields = _format_build(template, build) | {
        "templateID": template.id,
        "names": names,
        "aliases": names,
        "public": False,
        "isDefault": template.id == BASE_TEMPLATE,
        "createdAt": format_time(template.created_at),
        "createdBy": None,
        "lastSpawnedAt": template.last_spawned_at and format_time(template.last_spawned_at),
        "spawnCount": template.spawn_count,
        "buildCount": len(template.builds),
        "buildStatus": build.status,
    }
    return fields | ({"defaultBuild": _format_build(template, build)} if default_build else {})


class TemplateRoutes:
    def __init__(
        self, templates: TemplateStore, builder: TemplateBuilder, settings: E2bSettings
    ) -> None:
        self._templates = templates
        self._builder = builder
        self._settings = settings

    def list_routes(self) -> list[Route]:
        handlers = {
            "GET /templates/aliases/{id:path}": self._check_alias,
            "POST /v3/templates": self._request_build,
            "GET /templates/{id}/files/{hash}": self._get_upload_url,
            "POST /v2/templates/{id}/builds/{build}": self._start_build,
            "GET /templates/{id}/builds/{build}/status": self._get_build_status,
            "GET /templates/{id}/builds": self._list_builds,
            "POST /templates/tags": self._assign_tags,
            "DELETE /templates/tags": self._remove_tags,
            "GET /templates/{id}/tags": self._list_tags,
            "GET /v2/templates": self._list_templates,
            "GET /v2/templates/{id}": self._get_details,
            "DELETE /templates/{id}": self._remove,
        }
        return create_routes(handlers)

    def _get_template(self, request: Request) -> Template:
        return self._templates.get(request.path_params["id"].partition(":")[0])

    def _get_build(self, request: Request) -> Build:
        build_id = request.path_params["build"]
        if build := self._get_template(request).builds.get(build_id):
            return build
        raise ApiError(404, f"build {build_id!r:.100} not found")

    async def _check_alias(self, request: Request) -> Response:
        """Succeed only if a sandbox can be created, as clients then skip their build."""
        template = self._get_template(request)
        if ":" in (reference := request.path_params["id"]) or not template.build_ids_by_tag:
            self._templates.get_ready_build(reference)
        return create_json_response({"templateID": template.id, "public": False})

    async def _request_build(self, request: Request) -> Response:
        body = await read_message(_BuildRequest, request)
        name, tag = parse_reference(body.name)
        tags = [*filter(None, [tag]), *map(check_name, body.tags or ())] or [DEFAULT_TAG]
        self._settings.check_memory(body.memory_mb)
        limits = get_default_config(self._settings).override_limits(body.cpu_count, body.memory_mb)
        if body.min_free_disk_mb > limits.disk_mb:
            raise ApiError(
                400,
                f"minFreeDiskMb is {body.min_free_disk_mb}, above the server's --disk-mb, "
                f"{limits.disk_mb}",
            )
        template, build = self._builder.request_build(name, tags, limits)
        content = _format_template(template) | {"buildID": build.id, "tags": tags}
        return create_json_response(content, 202)

    async def _get_upload_url(self, request: Request) -> Response:
        template, files_hash = self._get_template(request), request.path_params["hash"]
        if (token := self._builder.get_upload_token(template.id)) is None:
            raise ApiError(400, "the template has no unfinished build")
        url = request.url.replace(path=UPLOAD_PATH, query="")
        url = url.include_query_params(template=template.id, hash=files_hash, token=token)
        is_present = self._builder.has_archive(template.id, files_hash)
        return create_json_response({"present": is_present, "url": str(url)}, 201)

    def check_upload_token(self, request: Request) -> None:
        """Authenticate an upload, which the SDK sends without its API key."""
        token = self._builder.get_upload_token(request.query_params.get("template", ""))
        if not (token and is_same_token(request.query_params.get("token", "").encode(), token)):
            raise ApiError(401, "the upload URL is invalid, or its build has finished")

    async def receive_upload(self, request: Request) -> Response:
        template_id, files_hash = request.query_params["template"], request.query_params.get("hash")
        await self._builder.store_archive(template_id, files_hash or "", request.stream())
        return Response()

    async def _start_build(self, request: Request) -> Response:
        definition = await read_message(BuildDefinition, request)
        self._builder.start_build(self._get_build(request), definition)
        return Response(status_code=202)

    async def _get_build_status(self, request: Request) -> Response:
        query, build = parse_query(_StatusQuery, request), self._get_build(request)
        log = self._builder.logs.get(build.id)
        entries = log.entries[query.logs_offset : query.logs_offset + query.limit] if log else []
        content = {
            "templateID": self._get_template(request).id,
            "buildID": build.id,
            "status": build.status,
            "logs": [entry["message"] for entry in entries],
            "logEntries": entries,
        }
        return create_json_response(content | ({"reason": build.error} if build.error else {}))

    async def _list_builds(self, request: Request) -> Response:
        template = self._get_template(request)
        statuses, tags = (
            set(request.query_params.get(key, "").split(",")) - {""} for key in ("statuses", "tags")
        )
        builds = [
            build
            for build in template.builds.values()
            if (not statuses or build.status in statuses)
            and (not tags or tags.intersection(template.list_tags(build)))
        ]
        return create_page_response(
            builds,
            parse_query(PageQuery, request),
            lambda build: build.created_at,
            lambda build: _format_build(template, build),
        )

    async def _assign_tags(self, request: Request) -> Response:
        body = await read_message(_AssignTagsRequest, request)
        template, build = self._templates.get_ready_build(body.target)
        await self._templates.assign_tags(template, build, body.tags)
        return create_json_response({"buildID": build.id, "tags": body.tags}, 201)

    async def _remove_tags(self, request: Request) -> Response:
        body = await read_message(_RemoveTagsRequest, request)
        await self._templates.remove_tags(self._templates.get(body.name), body.tags)
        return Response(status_code=204)

    async def _list_tags(self, request: Request) -> Response:
        template = self._get_template(request)
        tags = [
            {"tag": tag, "buildID": build.id, "createdAt": format_time(build.created_at)}
            for build in template.builds.values()
            for tag in template.list_tags(build)
        ]
        return create_json_response(tags)

    async def _list_templates(self, request: Request) -> Response:
        templates = [
            template
            for template in self._templates.list_templates()
            if any(not build.source_sandbox_id for build in template.builds.values())
        ]
        query = parse_query(PageQuery, request)
        return create_page_response(
            templates, query, lambda item: item.created_at, _format_template
        )

    async def _get_details(self, request: Request) -> Response:
        return create_json_response(_format_template(self._get_template(request)))

    async def _remove(self, request: Request) -> Response:
        """Delete a template or snapshot, or only `name:tag` if it has other tags."""
        template = self._get_template(request)
        if tag := request.path_params["id"].partition(":")[2]:
            self._templates.get_ready_build(request.path_params["id"])
            if template.build_ids_by_tag.keys() - {tag}:
                await self._templates.remove_tags(template, [tag])
                return Response(status_code=204)
        self._builder.cancel_builds(template)
        await self._templates.remove(template)
        return Response(status_code=204)
