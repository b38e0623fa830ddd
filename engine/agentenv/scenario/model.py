"""Defines the schema shared by scenario keys and the keyword arguments of `make` and `make_vec`."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from agentenv.errors import ScenarioError
from agentenv.scenario.policy import HostRule, NetworkPolicy
from agentenv.scenario.scalars import get_parsed_value
from agentenv.utils.text import escape_controls, format_suggestion

BackendName = Literal["auto", "firecracker", "sandbox", "process"]
AutoresetModeName = Literal["next-step", "same-step", "disabled"]
LogLevel = Literal["debug", "info", "warning", "error"]
NetworkMode = Literal["none", "public"]
ChaosFaultName = Literal[
    "kill", "kill-mid-step", "kill-mid-reply", "kill-mid-checkpoint", "kill-in-recovery",
    "kill-template", "damage-checkpoint", "freeze", "out-of-memory", "slow", "cut", "corrupt",
    "oversized", "full-disk",
]  # fmt: skip
AlertMetricName = Literal[
    "steps_per_second", "reward", "success_rate", "step_seconds", "reset_seconds",
    "checkpoint_seconds", "restarts_per_minute", "faults_per_minute", "memory_mb",
    "guest_memory_mb",
]  # fmt: skip
AlertSeverity = Literal["info", "warning", "error", "critical"]
# The valid values that an error under each key may suggest.
_CHOICES_BY_KEY = {
    "monitoring": AlertMetricName,
    "backend": BackendName,
    "autoreset_mode": AutoresetModeName,
    "log_level": LogLevel,
    "chaos": ChaosFaultName,
    "network": NetworkMode,
    "grader_network": NetworkMode,
}
_RESERVED_ROOT_DIRECTORIES = ("", "agentenv", "dev", "proc", "sys")
MAX_NAME_LENGTH = 200
_MAX_MOUNT_POINT_LENGTH = 1024
# env_vars reach a guest in one datagram and then through execve, which allows 128 KiB per string.
MAX_ENV_VARS_BYTES = 100_000


def _read_number(value: Any) -> Any:
    value = get_parsed_value(value)
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _normalize_choice(value: Any) -> Any:
    """Convert spellings such as `AutoresetMode.SAME_STEP` and `same_step` to `same-step`."""
    name = value.value if isinstance(value, Enum) else value
    if not isinstance(name, str):
        return value
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[_ ]", "-", name.strip()).lower()


def _validate_env_var_value(value: Any) -> Any:
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        # Other types are ambiguous: true could mean "true", "True" or "1".
        raise ValueError("expected a string (put the value in quotes)")
    if "\0" in value:
        raise ValueError("an environment variable cannot contain a NUL character")
    return value


def _validate_env_var_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError("expected a name of letters, digits and underscores with no leading digit")
    return name


def _validate_env_vars_size(env_vars: dict[str, str]) -> dict[str, str]:
    byte_count = sum(len(os.fsencode(f"{name}={value}")) for name, value in env_vars.items())
    if byte_count > MAX_ENV_VARS_BYTES:
        raise ValueError(f"expected at most {MAX_ENV_VARS_BYTES:,} bytes in total")
    return env_vars


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Make `path` absolute, relative to the base directory in `info.context`.

    The path need not exist, but it is rejected if the OS would reject it: for a NUL character, an
    overlong name or an inaccessible directory.
    """
    absolute_path = Path(info.context or Path.cwd(), os.path.expanduser(path)).absolute()
    try:
        absolute_path.stat()
    except FileNotFoundError, NotADirectoryError:
        pass
    except OSError as error:
        raise ValueError(error.strerror) from None
    return absolute_path


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return path


def _require_directory(path: Path) -> Path:
    if not path.is_dir():
        raise ValueError(f"there is no directory {path}")
    return path


def _reject_non_directory(path: Path) -> Path:
    if path.exists() and not path.is_dir():
        raise ValueError(f"{path} is not a directory")
    return path


def _validate_image(value: Any, info: ValidationInfo) -> Any:
    """Return a Path if `value` is written as a path or names a file or build context.

    Any other string is an image name, and is returned unchanged.
    """
    if not isinstance(value, str | Path) or not value:
        raise ValueError("expected an image name or a path")
    path = _resolve_path(Path(value), info)
    if isinstance(value, Path) or value[0] in "./~":
        if not path.exists():
            raise ValueError(f"there is no file or directory {path}")
        return path
    return path if path.is_file() or os.path.exists(path / "Dockerfile") else value


def _validate_mount_point(path: str) -> str:
    normalized_path = "/" + os.path.normpath(path).lstrip("/")
    is_reserved = normalized_path.split("/")[1] in _RESERVED_ROOT_DIRECTORIES
    if not path.startswith("/") or "\0" in path or is_reserved:
        raise ValueError("a mount point must be a path such as /data, absolute and not reserved")
    return normalized_path


def _validate_domain(text: str) -> str:
    HostRule.parse(text)
    return text


def _validate_gpus(value: Any) -> Any:
    if isinstance(value, str) and value.strip().lower() == "all":
        return "all"
    # A bare number is refused, because other tools read it as a count and not as an index.
    if not isinstance(value, list | tuple | range):
        raise ValueError('expected "all" or a list of GPU indices, such as [0, 1]')
    indices = [get_parsed_value(item) for item in value]
    if any(isinstance(index, bool) or not isinstance(index, Integral) for index in indices):
        raise ValueError("expected GPU indices that are integers")
    if min(indices, default=0) < 0 or len(set(indices)) < len(indices):
        raise ValueError("expected GPU indices that are distinct and at least 0")
    return list(map(int, indices))


Integer = Annotated[int, BeforeValidator(_read_number)]
PositiveInteger = Annotated[Integer, Field(ge=1, le=2**31)]
FiniteFloat = Annotated[float, BeforeValidator(_read_number), Field(allow_inf_nan=False)]
Seconds = Annotated[FiniteFloat, Field(gt=0)]
ExistingFile = Annotated[Path, AfterValidator(_resolve_path), AfterValidator(_require_file)]
ExistingDirectory = Annotated[
    Path, AfterValidator(_resolve_path), AfterValidator(_require_directory)
]
MountPoint = Annotated[
    str, Field(max_length=_MAX_MOUNT_POINT_LENGTH), AfterValidator(_validate_mount_point)
]
Domains = list[Annotated[str, AfterValidator(_validate_domain)]]
_EnvVarName = Annotated[str, AfterValidator(_validate_env_var_name)]
_EnvVarValue = Annotated[str, BeforeValidator(_validate_env_var_value)]
EnvVars = Annotated[dict[_EnvVarName, _EnvVarValue], AfterValidator(_validate_env_vars_size)]


class ChaosConfig(pydantic.BaseModel, extra="forbid", frozen=True, defer_build=True):
    """The `chaos` option, which configures fault injection."""

    seed: Integer = 0
    rate: Annotated[float, BeforeValidator(_read_number), Field(ge=0, le=1)] = 0.001
    faults: Annotated[
        list[Annotated[ChaosFaultName, BeforeValidator(_normalize_choice)]], Field(min_length=1)
    ] = ["kill"]
    delay: Seconds = 0.1


class AlertConfig(pydantic.BaseModel, extra="forbid", frozen=True, defer_build=True):
    """One entry of `monitoring.alerts`."""

    metric: Annotated[AlertMetricName, BeforeValidator(lambda name: str(name).strip().lower())]
    threshold: FiniteFloat
    duration: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    severity: Annotated[AlertSeverity, BeforeValidator(_normalize_choice)] = "warning"
    when: Annotated[Literal["above", "below"], BeforeValidator(_normalize_choice)] | None = None


class MonitoringConfig(pydantic.BaseModel, extra="forbid", frozen=True, defer_build=True):
    """The `monitoring` option, which configures the metrics endpoint and alerts."""

    port: Annotated[Integer, Field(ge=0, le=65535)] | None = None
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    guest_series: Annotated[Integer, Field(ge=0, le=10_000)] = 128
    interval: Annotated[Seconds, Field(ge=0.05)] = 5.0
    alerts: list[AlertConfig] = []
    on_alert: Annotated[Callable[[Any], object] | None, Field(exclude=True)] = None


class Options(pydantic.BaseModel, extra="forbid", frozen=True, defer_build=True):
    """The options of a group of envs. The field names are public scenario keys."""

    backend: Annotated[BackendName, BeforeValidator(_normalize_choice)] = "auto"
    envs_per_sandbox: PositiveInteger = 1
    autoreset_mode: Annotated[AutoresetModeName, BeforeValidator(_normalize_choice)] = "next-step"
    copy_observations: bool = True
    observation_mode: Literal["same", "different"] = "same"
    max_concurrency: PositiveInteger | None = None
    seed: Annotated[Integer, Field(ge=0)] | None = None
    config: dict[str, Any] = {}
    env_vars: EnvVars = {}
    step_timeout: Seconds = 60.0
    start_timeout: Seconds = 120.0
    max_restarts: Annotated[Integer, Field(ge=0)] = 5
    journal_mb: Annotated[Integer, Field(ge=0, le=512)] = 16
    chaos: ChaosConfig | None = None
    memory_mb: Annotated[PositiveInteger, Field(ge=32)] | None = None
    disk_mb: PositiveInteger = 1024
    max_processes: Annotated[PositiveInteger, Field(le=2**22)] = 1024
    vcpu_count: Annotated[PositiveInteger, Field(le=32)] = 1
    cpu_limit: Annotated[FiniteFloat, Field(ge=0.01, le=4096)] | None = None
    cpus: list[Annotated[Integer, Field(ge=0)]] = []
    gpus: Annotated[list[int] | Literal["all"], BeforeValidator(_validate_gpus)] = []
    gpus_per_sandbox: PositiveInteger = 1
    idle_timeout: Seconds | None = None
    image: Annotated[Any, AfterValidator(_validate_image)] | None = None
    mounts: dict[MountPoint, ExistingDirectory] = {}
    network: Annotated[NetworkMode, BeforeValidator(_normalize_choice)] = "none"
    allowed_domains: Domains = []
    grader_network: Annotated[NetworkMode, BeforeValidator(_normalize_choice)] | None = None
    grader_allowed_domains: Domains | None = None
    kernel_image: ExistingFile | None = None
    rootfs_image: ExistingFile | None = None
    run_dir: (
        Annotated[Path, AfterValidator(_resolve_path), AfterValidator(_reject_non_directory)] | None
    ) = None
    max_records_mb: PositiveInteger = 1024
    retention_days: Annotated[FiniteFloat, Field(gt=0)] | None = None
    monitoring: MonitoringConfig | None = None
    cluster: Annotated[str, Field(pattern=r"^\S+$")] | None = None
    max_parallel_envs: PositiveInteger | None = None
    memory_budget_mb: PositiveInteger | None = None
    log_level: Annotated[LogLevel, BeforeValidator(_normalize_choice)] | None = None
    episodes: PositiveInteger | None = None  # Used by `agentenv run` and `eval`.

    def check_gpu_options(self, error_prefix: str = "") -> None:
        """Raise ScenarioError if `gpus` conflicts with another option, once all are merged."""
        if self.gpus and self.backend == "firecracker":
            problem = 'a Firecracker microVM cannot have a GPU. Use backend="sandbox" or "process".'
        elif self.gpus and self.cluster:
            problem = "guests on a cluster cannot have a GPU. Remove `cluster`."
        elif not self.gpus and self.gpus_per_sandbox > 1:
            problem = f"gpus_per_sandbox is {self.gpus_per_sandbox}, so this key is required."
        else:
            return
        raise ScenarioError(escape_controls(f"{error_prefix}gpus: {problem}"))

    def get_network_policies(self) -> tuple[NetworkPolicy, NetworkPolicy]:
        """Return the agent's policy and the grader's, which defaults to the agent's."""
        agent_policy = NetworkPolicy.from_options(self.network, self.allowed_domains)
        if self.grader_network is None and self.grader_allowed_domains is None:
            return agent_policy, agent_policy
        return agent_policy, NetworkPolicy.from_options(
            self.grader_network or "none", self.grader_allowed_domains or ()
        )

    def get_explicit_fields(self) -> dict[str, Any]:
        """Return the fields that were set explicitly, without the defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}


Name = Annotated[
    str,
    pydantic.StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_NAME_LENGTH),
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
]


class EnvironmentConfig(Options, frozen=True):
    """One entry of a scenario's `environments` list."""

    env: Name
    id: Name = ""
    count: PositiveInteger = 1


def merge_options(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `overrides` to `defaults`. `config`, `env_vars` and `monitoring` merge key by key."""
    merged_tables: dict[str, Any] = {}
    for name in ("config", "env_vars", "monitoring"):
        match defaults.get(name), overrides.get(name):
            case Mapping() as default, Mapping() as override:
                merged_tables[name] = {**default, **override}
            case MonitoringConfig() as default, MonitoringConfig() as override:
                explicit_fields = {key: getattr(override, key) for key in override.model_fields_set}
                merged_tables[name] = default.model_copy(update=explicit_fields)
    return {**defaults, **overrides, **merged_tables}


def _list_sibling_keys(model: Any, location: Sequence[Any]) -> list[str]:
    """Return the valid keys of the table that contains the last component of `location`."""
    for component in location[:-1]:
        if field := model.model_fields.get(component):
            field_types = (field.annotation, *get_args(field.annotation))
            model = next((type_ for type_ in field_types if hasattr(type_, "model_fields")), model)
    return list(model.model_fields)


def _format_error(error: Any, model: type[pydantic.BaseModel]) -> str:
    """Return a pydantic error as one line with the key, the value and a suggestion."""
    location = error["loc"]
    key = ".".join(str(part)[:MAX_NAME_LENGTH] for part in location if part != "[key]")
    if error["type"] == "extra_forbidden":
        valid_keys = _list_sibling_keys(model, location)
        fallback_hint = f" The valid keys are {', '.join(valid_keys)}."
        if issubclass(model, Options) and len(location) == 1:
            if key in EnvironmentConfig.model_fields:
                return f"{key}: this key belongs to one environment of a scenario file."
            fallback_hint = " An env's own arguments go in `config`."
        hint = format_suggestion(str(location[-1]), valid_keys) or fallback_hint
        return f"{key}: unknown key.{hint}"
    if error["type"] == "missing":
        return f"{key}: this key is required."
    message = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    choices = get_args(_CHOICES_BY_KEY.get(key.partition(".")[0]))
    hint = format_suggestion(str(error["input"]), choices)
    return f"{key}: {message}, got {error['input']!r:.80}.{hint}"


def validate_model[Model: pydantic.BaseModel](
    model: type[Model],
    fields: Mapping[str, Any],
    error_prefix: str = "",
    base_directory: Path | None = None,
) -> Model:
    """Return an instance of `model`, with relative paths resolved against `base_directory`.

    Raises:
        ScenarioError: `fields` is invalid. The message has one line per error, and each line
            starts with `error_prefix`.
    """
    try:
        return model.model_validate(fields, context=base_directory)
    except pydantic.ValidationError as error:
        lines = [error_prefix + _format_error(details, model) for details in error.errors()]
        raise ScenarioError(escape_controls("\n".join(lines))) from None
