"""Pydantic models of the tables in a Harbor task's task.toml."""

import re
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat

from agentenv.scenario.model import EnvVars, PositiveInteger, Seconds


def _parse_megabytes(size: Any) -> Any:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([GMK])(i?B)?", str(size).strip(), re.IGNORECASE):
        return int(float(match[1]) * {"G": 1024, "M": 1, "K": 1 / 1024}[match[2].upper()])
    raise ValueError('expected a size such as "2G" or "512M"')


def _validate_step_name(name: str) -> str:
    if name in ("", ".", "..") or re.search(r"[/\\\x00]", name):
        raise ValueError("expected the name of a directory in steps/")
    return name


def _validate_artifact_source(source: str) -> str:
    if not source.strip("/") or ".." in source.split("/") or "\0" in source:
        raise ValueError("expected a path below / without `..`")
    return source


_Megabytes = Annotated[int, BeforeValidator(_parse_megabytes)]
_UserName = Annotated[str, BeforeValidator(str)]
_Delay = Annotated[FiniteFloat, Field(ge=0)]
_Service = Annotated[str | None, AfterValidator(lambda name: None if name == "main" else name)]


class _TomlSection(pydantic.BaseModel, frozen=True, defer_build=True):
    """A table of task.toml. As in Harbor, unknown keys are ignored."""


class HealthCheckSection(_TomlSection, frozen=True):
    command: str
    interval_sec: _Delay = 5.0
    timeout_sec: Seconds = 30.0
    start_period_sec: _Delay = 0.0
    start_interval_sec: _Delay = 5.0
    retries: Annotated[int, Field(ge=0)] = 3


class _ArtifactSection(_TomlSection, frozen=True):
    source: Annotated[str, AfterValidator(_validate_artifact_source)]
    exclude: list[str] = []
    service: _Service = None


class _CollectSection(_TomlSection, frozen=True):
    command: str
    user: _UserName | None = None
    timeout_sec: Seconds = 60.0
    service: _Service = None


class _AgentSection(_TomlSection, frozen=True):
    user: _UserName | None = None
    timeout_sec: Seconds | None = None


class _SolutionSection(_TomlSection, frozen=True):
    env: EnvVars = {}


class McpServerSection(_TomlSection, frozen=True):
    name: str
    transport: Annotated[
        Literal["sse", "streamable-http", "stdio"],
        BeforeValidator(lambda value: "streamable-http" if value == "http" else value),
    ] = "sse"
    url: str | None = None
    command: str | None = None
    args: list[str] = []
    headers: dict[str, str] = {}

    @pydantic.model_validator(mode="after")
    def _check_address(self) -> Self:
        if not getattr(self, key := "command" if self.transport == "stdio" else "url"):
            raise ValueError(f"the transport {self.transport} needs the key `{key}`")
        return self


class EnvironmentSection(_TomlSection, frozen=True):
    env: EnvVars = {}
    docker_image: str | None = None
    workdir: str | None = None
    memory_mb: PositiveInteger | None = None
    storage_mb: PositiveInteger | None = None
    memory: _Megabytes | None = None
    storage: _Megabytes | None = None
    healthcheck: HealthCheckSection | None = None
    gpus: Annotated[int, Field(ge=0)] = 0
    gpu_types: list[str] = []
    mcp_servers: list[McpServerSection] = []
    # These are read only to reject them.
    tpu: Any = None
    os: Any = None


class _VerifierSection(_TomlSection, frozen=True):
    env: EnvVars = {}
    user: _UserName | None = None
    timeout_sec: Seconds | None = None
    environment_mode: Literal["shared", "separate"] | None = None
    environment: EnvironmentSection | None = None
    collect: list[_CollectSection] = []

    @pydantic.model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.environment_mode == "shared" and self.environment:
            raise ValueError('environment_mode = "shared" contradicts the table `environment`')
        return self

    def get_mode(self) -> str | None:
        return self.environment_mode or ("separate" if self.environment else None)


class _PhaseSettings(_TomlSection, frozen=True):
    """The tables that both a task and each of its steps have."""

    agent: _AgentSection = Field(default_factory=_AgentSection)
    verifier: _VerifierSection = Field(default_factory=_VerifierSection)
    artifacts: list[
        Annotated[
            _ArtifactSection,
            BeforeValidator(lambda value: {"source": value} if isinstance(value, str) else value),
        ]
    ] = []


class StepSection(_PhaseSettings, frozen=True):
    name: Annotated[str, AfterValidator(_validate_step_name)]
    healthcheck: HealthCheckSection | None = None
    min_reward: Annotated[
        dict[str, FiniteFloat],
        BeforeValidator(lambda value: value if isinstance(value, dict) else {"reward": value}),
    ] = {}


class TaskSettings(_PhaseSettings, frozen=True):
    solution: _SolutionSection = Field(default_factory=_SolutionSection)
    environment: EnvironmentSection = Field(default_factory=EnvironmentSection)
    steps: list[StepSection] = []
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"

    @pydantic.field_validator("steps")
    @classmethod
    def _check_step_names(cls, steps: list[StepSection]) -> list[StepSection]:
        names = [step.name for step in steps]
        if repeated_names := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two steps are named {repeated_names[0]!r}")
        return steps
