"""Templates and snapshots, which E2B names alike: each has builds, and tags that name them."""

import re
import time
import uuid
from collections.abc import Iterable
from typing import Literal

import pydantic

from agentenv.serving.e2b.errors import ApiError
from agentenv.serving.e2b.launcher import LaunchConfig
from agentenv.serving.e2b.storage import RecordStore, SnapshotStore, generate_id

BASE_TEMPLATE = "base"
DEFAULT_TAG = "default"
_NAME_PATTERN = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_MAX_TEMPLATES = 100_000
_MAX_TAGS = 1000
_MAX_UNTAGGED_BUILDS = 4  # A client may still refer to a replaced build by its id.


class Build(pydantic.BaseModel):
    config: LaunchConfig
    id: str = pydantic.Field(default_factory=lambda: str(uuid.uuid4()))
    status: Literal["waiting", "building", "ready", "error"] = "waiting"
    created_at: float = pydantic.Field(default_factory=time.time)
    finished_at: float | None = None
    error: dict[str, str] | None = None  # The message, and the step that failed.
    source_sandbox_id: str | None = None  # Only a snapshot has one.


class Template(pydantic.BaseModel):
    name: str | None
    id: str = pydantic.Field(default_factory=generate_id)
    created_at: float = pydantic.Field(default_factory=time.time)
    spawn_count: int = 0
    last_spawned_at: float | None = None
    builds: dict[str, Build] = {}  # By id, oldest first.
    build_ids_by_tag: dict[str, str] = {}  # Only ready builds have tags.

    def list_tags(self, build: Build) -> list[str]:
        return [tag for tag, build_id in self.build_ids_by_tag.items() if build_id == build.id]


def check_name(name: str) -> str:
    if not _NAME_PATTERN.fullmatch(name):
        raise ApiError(
            400, f"invalid name or tag {name!r:.200}: expected 1 to 128 letters, digits, _, . or -"
        )
    return name


def parse_reference(reference: str) -> tuple[str, str | None]:
    """Split `name` or `name:tag`."""
    name, colon, tag = reference.partition(":")
    return check_name(name), check_name(tag) if colon else None


class TemplateStore:
    def __init__(self, records: RecordStore[Template], snapshots: SnapshotStore) -> None:
        self._records = records
        self._snapshots = snapshots
        self._templates_by_id: dict[str, Template] = {}
        self._templates_by_name: dict[str, Template] = {}
        for template in records.read_all():
            self._add(template)

    def _add(self, template: Template) -> Template:
        self._templates_by_id[template.id] = template
        if template.name:
            self._templates_by_name[template.name] = template
        return template

    def add_base(self, config: LaunchConfig) -> None:
        """Add the template for `--image`, which is not stored."""
        build = Build(config=config, status="ready", finished_at=time.time())
        template = self._add(Template(name=BASE_TEMPLATE, id=BASE_TEMPLATE))
        template.builds[build.id] = build
        template.build_ids_by_tag[DEFAULT_TAG] = build.id

    def list_templates(self) -> list[Template]:
        return list(self._templates_by_id.values())

    def list_snapshot_ids(self) -> set[str]:
        builds = (build for item in self.list_templates() for build in item.builds.values())
        return {build.config.snapshot_id for build in builds}

    def find(self, name_or_id: str) -> Template | None:
        return self._templates_by_id.get(name_or_id) or self._templates_by_name.get(name_or_id)

    def get(self, name_or_id: str) -> Template:
        if template := self.find(name_or_id):
            return template
        raise ApiError(404, f"template {name_or_id!r:.200} not found")

    def get_ready_build(self, reference: str) -> tuple[Template, Build]:
        """Return the build for `name`, `name:tag` or `name:build_id`."""
        name, colon, tag = reference.partition(":")
        template = self.get(name)
        tag = tag if colon else DEFAULT_TAG
        build = template.builds.get(template.build_ids_by_tag.get(tag, tag))
        if build is None or build.status != "ready":  # Harbor recognizes this text.
            raise ApiError(404, f"tag {tag!r:.200} does not exist for template {name!r}")
        return template, build

    def check_writable(self, template: Template) -> None:
        if template.id == BASE_TEMPLATE:
            raise ApiError(
                403, "the template `base` is the server's --image, and cannot be changed"
            )
        if template.id not in self._templates_by_id:
            raise ApiError(404, f"template {template.name or template.id!r} was deleted")

    def find_or_add(self, name: str | None) -> Template:
        if name and (template := self.find(name)):
            self.check_writable(template)
            return template
        if len(self._templates_by_id) >= _MAX_TEMPLATES:
            raise ApiError(400, f"the server has {_MAX_TEMPLATES:,} templates and snapshots")
        return self._add(Template(name=name))

    async def finish_build(self, template: Template, build: Build, tags: Iterable[str]) -> None:
        """Record a build whose snapshot has been stored, or else remove that snapshot."""
        try:
            self.check_writable(template)
            template.builds[build.id] = build
            build.status, build.finished_at = "ready", time.time()
            await self.assign_tags(template, build, tags)
        except ApiError:
            build.status = "error"
            await self._snapshots.remove(build.config.snapshot_id)
            raise

    async def add_snapshot(
        self, name: str | None, tag: str, config: LaunchConfig, sandbox_id: str
    ) -> Template:
        """Record a snapshot that has been stored, or else remove it."""
        try:
            template = self.find_or_add(name)
        except ApiError:
            await self._snapshots.remove(config.snapshot_id)
            raise
        await self.finish_build(template, Build(config=config, source_sandbox_id=sandbox_id), [tag])
        return template

    async def assign_tags(self, template: Template, build: Build, tags: Iterable[str]) -> None:
        self.check_writable(template)
        build_ids_by_tag = template.build_ids_by_tag | {check_name(tag): build.id for tag in tags}
        if len(build_ids_by_tag) > _MAX_TAGS:
            raise ApiError(400, f"a template has at most {_MAX_TAGS:,} tags")
        template.build_ids_by_tag = build_ids_by_tag
        await self.save(template)

    async def remove_tags(self, template: Template, tags: Iterable[str]) -> None:
        self.check_writable(template)
        for tag in tags:
            template.build_ids_by_tag.pop(tag, None)
        await self.save(template)

    async def save(self, template: Template) -> None:
        """Drop the oldest untagged builds, and store the template's ready ones."""
        tagged_ids = set(template.build_ids_by_tag.values())
        untagged_builds = [
            build
            for build in template.builds.values()
            if build.finished_at and build.id not in tagged_ids
        ]
        untagged_builds.sort(key=lambda build: build.finished_at or 0)
        for build in (dropped_builds := untagged_builds[:-_MAX_UNTAGGED_BUILDS]):
            del template.builds[build.id]
        ready_builds = {
            key: item for key, item in template.builds.items() if item.status == "ready"
        }
        record = template.model_copy(update={"builds": ready_builds}) if ready_builds else None
        await self._records.write(template.id, record)
        await self._remove_snapshots(dropped_builds)

    async def _remove_snapshots(self, builds: Iterable[Build]) -> None:
        for build in builds:
            if build.status == "ready":
                await self._snapshots.remove(build.config.snapshot_id)

    async def remove(self, template: Template) -> None:
        self.check_writable(template)
        del self._templates_by_id[template.id]
        self._templates_by_name.pop(template.name or "", None)
        builds = list(template.builds.values())
        template.builds.clear()
        await self._records.write(template.id, None)
        await self._remove_snapshots(builds)
