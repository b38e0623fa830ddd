"""Merges Compose files into a project, and checks the references between its parts."""

import graphlib
import logging
import os
import re
from collections.abc import Mapping, Sequence
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

from agentenv.errors import ScenarioError
from agentenv.images.file_view import is_within
from agentenv.images.sources import BuildRequest, ImageSource
from agentenv.scenario import files as scenario_files
from agentenv.task_envs.compose import document
from agentenv.task_envs.compose.document import DocumentError
from agentenv.task_envs.compose.interpolation import Interpolator
from agentenv.utils.text import escape_controls, format_suggestion
from agentenv_guest.tasks.compose.spec import MAX_SERVICES, STARTED, VolumeMount

logger = logging.getLogger("agentenv")
type _Fields = dict[str, Any]


class ComposeService(NamedTuple):
    """A validated service. A field that is None has the image's value.

    Attributes:
        image_source: None only for a main service, which may get its image from an option.
        env_vars: A value of None removes the image's variable.
        health_check: The keys of `healthcheck` that are set, with durations in seconds.
    """

    image_source: ImageSource | None
    entrypoint: list[str] | None
    command: list[str] | None
    user: str | None
    working_directory: str | None
    env_vars: dict[str, str | None]
    dependencies: dict[str, str]
    health_check: dict[str, Any]
    volume_mounts: list[VolumeMount]


class ComposeProject(NamedTuple):
    """The result of `load_compose`. In `services`, each comes after its dependencies."""

    main_service: str
    services: dict[str, ComposeService]

    def get_main(self) -> ComposeService:
        return self.services[self.main_service]

    def list_sidecar_images(self) -> list[ImageSource]:
        """Return the distinct image sources of all services except the main one."""
        sidecars = (service for name, service in self.services.items() if name != self.main_service)
        return list(dict.fromkeys(filter(None, (service.image_source for service in sidecars))))


def _select_main_service(services: Mapping[str, _Fields], requested_name: str | None) -> str:
    if not services:
        raise DocumentError("services: expected at least one service.")
    marked_names = [name for name, fields in services.items() if fields.get("x-default")]
    names = [requested_name] if requested_name else ["main", "default", *marked_names, *services]
    if (name := next((name for name in names if name in services), None)) is None:
        raise DocumentError(f"services: there is no main service {requested_name!r}.")
    return name


def _check_path(path: Path, key: str, allowed_directories: Sequence[Path] | None) -> Path:
    """Return the real path. A task's files must not make the host read anything else."""
    real_path = os.path.realpath(path)
    if allowed_directories is not None and not any(
        is_within(real_path, os.path.realpath(directory)) for directory in allowed_directories
    ):
        raise DocumentError(f"{key}: {real_path} is outside the task's directory.")
    return Path(real_path)


class _ProjectReader:
    def __init__(
        self, merged: _Fields, directory: Path, allowed_directories: Sequence[Path] | None
    ) -> None:
        self._services: dict[str, _Fields] = merged.get("services", {})
        self._volume_names = merged.get("volumes", {}).keys()
        self._directory, self._allowed_directories = directory, allowed_directories

    def _read_build(self, name: str) -> ImageSource:
        build, key = self._services[name]["build"], f"services.{name}.build"
        if re.match(r"\w+://|git@", context_text := build.get("context", ".")):
            raise DocumentError(f"{key}.context: AgentENV does not support a remote context.")
        context = _check_path(self._directory / context_text, key, self._allowed_directories)
        dockerfile = context / build.get("dockerfile", "Dockerfile")
        if not _check_path(dockerfile, key, self._allowed_directories).is_file():
            raise DocumentError(f"{key}: there is no file {dockerfile}.")
        arguments = {
            key: value for key, value in build.get("args", {}).items() if value is not None
        }
        if arguments or "target" in build or dockerfile != context / "Dockerfile":
            return BuildRequest(context, dockerfile, tuple(arguments.items()), build.get("target"))
        return context

    def _read_image_source(self, name: str) -> ImageSource | None:
        image = self._services[name].get("image")
        # `image` names the result of a service's `build`, which another service may use.
        builder_names = [
            other_name
            for other_name, fields in self._services.items()
            if "build" in fields
            and (other_name == name or (image and fields.get("image") == image))
        ]
        if builder_names:
            return self._read_build(name if name in builder_names else builder_names[0])
        return image or None

    def _read_dependencies(self, name: str) -> dict[str, str]:
        dependencies = {}
        for other_name, fields in self._services[name].get("depends_on", {}).items():
            if other_name in self._services:
                dependencies[other_name] = fields.get("condition", STARTED)
            elif fields.get("required", True):
                raise DocumentError(
                    f"services.{name}.depends_on: there is no service {other_name!r:.80}."
                    + format_suggestion(other_name, self._services)
                )
        return dependencies

    def _read_volume_mounts(self, name: str) -> list[VolumeMount]:
        mounts, key = self._services[name].get("volumes", {}), f"services.{name}.volumes"
        for inner_path, outer_path in permutations(mounts, 2):
            if is_within(inner_path, outer_path):
                raise DocumentError(
                    f"{key}: AgentENV does not support a volume ({inner_path}) inside another "
                    f"({outer_path})."
                )
        for mount in mounts.values():
            if mount["source"] and mount["source"] not in self._volume_names:
                raise DocumentError(
                    f"{key}: the top-level key `volumes` has no volume {mount['source']!r:.80}."
                )
        return [  # An anonymous volume gets a name that no other can have.
            VolumeMount(mount["source"] or f"/{name}{target}", target, mount["read_only"])
            for target, mount in mounts.items()
        ]

    def _read_service(self, name: str, is_main: bool) -> ComposeService:
        fields = self._services[name]
        if (image_source := self._read_image_source(name)) is None and not is_main:
            raise DocumentError(f"services.{name}: expected the key `image` or `build`.")
        return ComposeService(
            image_source=image_source,
            entrypoint=fields.get("entrypoint"),
            command=fields.get("command"),
            user=fields.get("user") or None,
            working_directory=fields.get("working_dir"),
            env_vars=fields.get("environment", {}),
            dependencies=self._read_dependencies(name),
            health_check=fields.get("healthcheck", {}),
            volume_mounts=self._read_volume_mounts(name),
        )

    def read_project(self, main_name: str) -> ComposeProject:
        if (service_count := len(self._services)) > MAX_SERVICES:
            raise DocumentError(f"services: expected at most {MAX_SERVICES}, got {service_count}.")
        services = {name: self._read_service(name, name == main_name) for name in self._services}
        graph = {name: service.dependencies for name, service in services.items()}
        try:
            names = list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError as error:
            cycle = " -> ".join(reversed(error.args[1]))
            raise DocumentError(f"depends_on: the services form a cycle, {cycle}.") from None
        return ComposeProject(main_name, {name: services[name] for name in names})


def load_compose(
    files: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    variables: Mapping[str, str] | None = None,
    main_service: str | None = None,
    main_defaults: Mapping[str, Any] | None = None,
    *,
    project_directory: Path | None = None,
    allowed_directories: Sequence[Path] | None = None,
) -> ComposeProject:
    """Read and validate Compose files, without building an image.

    Args:
        files: A file, or several that are merged in order.
        variables: The values for `${NAME}`, which take precedence over those in `.env`. The
            process's environment is not read.
        main_service: The service in which commands run. The default is `main`, `default`, the one
            with `x-default: true`, or the first.
        main_defaults: Keys of the main service that the files may override. They are not
            interpolated. With these, the default of `main_service` is always `main`.
        project_directory: Where relative paths start, and `.env` is. The default is the first
            file's directory.
        allowed_directories: If given, the only directories in which a build may read.

    Raises:
        ScenarioError: A file is invalid, or has a key that AgentENV does not support.
    """
    names = [files] if isinstance(files, str | os.PathLike) else files
    if not (paths := [Path(name).absolute() for name in names]):
        raise ScenarioError("files: expected at least one Compose file.")
    directory = (project_directory or paths[0].parent).absolute()
    interpolator = Interpolator(variables or {})
    merged: _Fields = {}
    path = directory / ".env"
    try:
        if path.is_file():
            env_file = _check_path(path, "the file", allowed_directories)
            interpolator.add_defaults(env_file.read_text("utf-8-sig"))
        path = paths[0]
        if main_defaults is not None:
            main_service = main_service or "main"
            merged = document.read_document({"services": {main_service: {**main_defaults}}}, None)
        for path in paths:
            source = scenario_files.read_source_document(path)
            merged = document.merge_documents(merged, document.read_document(source, interpolator))
        main_name = _select_main_service(merged.get("services", {}), main_service)
        project = _ProjectReader(merged, directory, allowed_directories).read_project(main_name)
    except ScenarioError:
        raise
    except (ValueError, OSError) as error:
        raise scenario_files.make_file_error(path, str(error)) from None
    if unset_names := ", ".join(sorted(interpolator.unset_names)):
        logger.warning(
            escape_controls(f"{path}: these variables are not set, and so are empty: {unset_names}")
        )
    return project
