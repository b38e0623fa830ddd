"""Validates the options of a pool and of its sandboxes, which are mostly those of `make`."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, InstanceOf

from agentenv.errors import ScenarioError
from agentenv.scenario.model import Domains, EnvVars, FiniteFloat, Integer, Options, validate_model
from agentenv.scenario.policy import NetworkPolicy
from agentenv.task_envs.compose.project import ComposeProject
from agentenv.utils.text import escape_controls, format_suggestion

# A sandbox that sets any of these inherits none, so that `network="none"` closes it.
NETWORK_KEYS = ("network", "allowed_domains", "denied_domains")
# The options that a sandbox inherits from its pool or its snapshot.
INHERITED_KEYS = (
    *("memory_mb", "disk_mb", "vcpu_count", "cpu_limit", "cpus", "max_processes"),
    *("env", "user", "cwd", *NETWORK_KEYS),
)
CREATE_KEYS = ("image", "start_entrypoint", *INHERITED_KEYS)
POOL_KEYS = (
    *("backend", "cluster", "mounts", "kernel_image", "rootfs_image", "start_timeout", "log_level"),
    *("max_restarts", "max_parallel_envs", "memory_budget_mb", "gpus", "gpus_per_sandbox"),
    *("env_vars", "spare_sandboxes", *CREATE_KEYS),
)

_Text = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]


def _convert_to_text(value: Any) -> Any:
    return str(value) if type(value) is int or hasattr(value, "__fspath__") else value


class SandboxOptions(Options, frozen=True):
    vcpu_count: Annotated[FiniteFloat, Field(gt=0, le=32)] = 1  # type: ignore[assignment]
    env: EnvVars = {}  # noqa: RUF012
    user: Annotated[_Text, BeforeValidator(_convert_to_text)] | None = None
    cwd: Annotated[_Text, BeforeValidator(_convert_to_text)] | None = None
    start_entrypoint: bool = False
    spare_sandboxes: Annotated[Integer, Field(ge=0)] = 2
    compose: InstanceOf[ComposeProject] | None = None  # Its images are store ids.
    denied_domains: Domains = []  # noqa: RUF012

    @property
    def network_policy(self) -> NetworkPolicy:
        return NetworkPolicy.from_options(self.network, self.allowed_domains, self.denied_domains)

    def get_network_policies(self) -> tuple[NetworkPolicy, NetworkPolicy]:
        return (policy := self.network_policy), policy


def validate_options(values: Mapping[str, Any], valid_keys: Collection[str]) -> SandboxOptions:
    """Return `values` as a model, in which an option that is None is unset.

    Raises:
        ScenarioError: A key is not one of `valid_keys`, or a value is invalid.
    """
    for key in (key for key in values if key not in valid_keys):
        if key in POOL_KEYS and key != "env_vars":
            raise ScenarioError(f"{key}: this option can be set only for the whole pool.")
        hint = format_suggestion(key, valid_keys) or f" The options are {', '.join(valid_keys)}."
        raise ScenarioError(escape_controls(f"{key}: unknown option.{hint}"))
    return validate_model(
        SandboxOptions, {key: value for key, value in values.items() if value is not None}
    )


def apply_overrides(defaults: SandboxOptions, overrides: SandboxOptions) -> SandboxOptions:
    """Return `defaults` with the options that `overrides` sets. `env` is merged by name."""
    update = overrides.get_explicit_fields() | {"env": defaults.env | overrides.env}
    if not update.keys().isdisjoint(NETWORK_KEYS):
        update |= {key: getattr(overrides, key) for key in NETWORK_KEYS}
    return defaults.model_copy(update=update)
