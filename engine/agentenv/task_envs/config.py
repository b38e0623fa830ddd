"""Pydantic models that validate the `config` option of each task env."""

import os
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from agentenv.scenario.model import (
    Domains,
    EnvVars,
    ExistingDirectory,
    Name,
    PositiveInteger,
    Seconds,
)

_ViewportLength = Annotated[PositiveInteger, Field(ge=16, le=4096)]
_OutputBytes = Annotated[PositiveInteger, Field(ge=64, le=1_000_000)]
_NonEmptyText = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


def _accept_one_directory(value: Any, validate_list: ValidatorFunctionWrapHandler) -> Any:
    if not isinstance(value, str | os.PathLike):
        return validate_list(value)
    try:
        return validate_list([value])
    except pydantic.ValidationError as error:  # Its key would have an index that the user omitted.
        raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None


_TaskDirectories = Annotated[
    list[ExistingDirectory], Field(min_length=1), WrapValidator(_accept_one_directory)
]


class TaskEnvConfig(pydantic.BaseModel, extra="forbid", frozen=True, defer_build=True):
    max_steps: PositiveInteger | None = 100
    episode_timeout: Seconds | None = None  # If it is unset, a Harbor task's own applies.


class ShellConfig(TaskEnvConfig, frozen=True):
    task: _TaskDirectories | None = None
    task_variables: EnvVars = {}
    override_resources: bool = False
    command_timeout: Seconds = 60.0
    max_output: _OutputBytes = 65_536
    unprotected_paths: list[Annotated[str, Field(pattern=r"^[/*]")]] = []


class RestApiTaskConfig(pydantic.BaseModel, extra="forbid", frozen=True, defer_build=True):
    goal: str = ""
    grader: _NonEmptyText


class RestApiConfig(TaskEnvConfig, frozen=True):
    service: _NonEmptyText
    port: Annotated[PositiveInteger, Field(le=65535)] = 8000
    ready: Annotated[str, Field(pattern=r"^/\S*$")] = "/"
    files: ExistingDirectory | None = None
    goal: str = ""
    grader: _NonEmptyText | None = None
    tasks: dict[Name, RestApiTaskConfig] = {}
    ready_timeout: Seconds = 30.0
    request_timeout: Seconds = 30.0
    grader_timeout: Seconds = 60.0
    max_output: _OutputBytes = 65_536


class SuccessConditions(pydantic.BaseModel, extra="forbid", frozen=True, defer_build=True):
    url: _NonEmptyText | None = None
    text: _NonEmptyText | None = None
    selector: _NonEmptyText | None = None
    script: _NonEmptyText | None = None


class BrowserConfig(TaskEnvConfig, frozen=True):
    timeout: Seconds = 30.0
    screenshot: bool = True
    headless: bool = True


class WebBrowserConfig(BrowserConfig, frozen=True):
    start_url: _NonEmptyText | None = None
    site: ExistingDirectory | None = None
    goal: str = ""
    success: SuccessConditions = Field(default_factory=SuccessConditions)
    viewport_size: tuple[_ViewportLength, _ViewportLength] = (1280, 720)
    allowed_domains: Domains = []


class MiniWobConfig(BrowserConfig, frozen=True):
    task: Annotated[
        list[Name],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        Field(min_length=1),
    ]
