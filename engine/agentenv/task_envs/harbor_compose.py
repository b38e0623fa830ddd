"""Reads the Compose file of a Harbor environment, on top of Harbor's own definition of `main`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agentenv.scenario.files import make_file_error
from agentenv.task_envs.compose.project import ComposeProject, load_compose
from agentenv.task_envs.compose.specs import IDLE_COMMAND
from agentenv.task_envs.harbor_settings import EnvironmentSection

COMPOSE_FILE = "docker-compose.yaml"
_IGNORED_FILES = ("docker-compose.yml", "compose.yaml", "compose.yml")
_MAIN_IMAGE_NAME = "hb__main"


def read_project(
    task_directory: Path,
    context: Path,
    section: EnvironmentSection,
    variables: Mapping[str, str],
    extra_files: Sequence[Path] = (),
) -> ComposeProject | None:
    """Return the project in `context`, if there is one, or raise ScenarioError.

    `extra_files` are the user's own overlays, whose directories a build may read too.
    """
    task_files = [context / COMPOSE_FILE] if (context / COMPOSE_FILE).exists() else []
    if not task_files:
        for path in filter(Path.exists, map(context.joinpath, _IGNORED_FILES)):
            raise make_file_error(path, f"Harbor reads only {COMPOSE_FILE}. Rename the file.")
    if not (task_files or extra_files):
        return None
    main_defaults: dict[str, Any] = {"command": IDLE_COMMAND}
    harbor_variables = {"CONTEXT_DIR": str(context), "MAIN_IMAGE_NAME": _MAIN_IMAGE_NAME}
    if section.docker_image:
        main_defaults["image"] = harbor_variables["PREBUILT_IMAGE_NAME"] = section.docker_image
    elif (context / "Dockerfile").is_file():
        main_defaults |= {"build": str(context), "image": _MAIN_IMAGE_NAME}
    return load_compose(
        [*task_files, *extra_files],
        {**section.env, **variables, **harbor_variables},
        main_defaults=main_defaults,
        allowed_directories=[task_directory, context, *(path.parent for path in extra_files)],
        project_directory=context,
    )
