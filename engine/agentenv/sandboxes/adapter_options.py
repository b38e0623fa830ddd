"""The options that the adapters for Harbor, Inspect and mini-swe-agent have in common."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, field_validator

from agentenv.scenario.policy import NetworkPolicy

_POOL_OPTIONS = {"backend", "start_timeout", "max_parallel_envs", "memory_budget_mb"}
_PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def split_commas(value: Any) -> Any:
    """Accept a list as one string, which is how a harness's command line passes it."""
    return str(value).split(",") if isinstance(value, str | int) else value


class AdapterOptions(BaseModel, extra="forbid", frozen=True):
    """Options of `open_sandbox_pool` and `create`. None selects their default."""

    backend: Literal["auto", "sandbox", "firecracker"] | None = None
    start_timeout: _PositiveFloat | None = None
    max_parallel_envs: PositiveInt | None = None
    memory_budget_mb: PositiveInt | None = None
    memory_mb: PositiveInt | None = None
    disk_mb: PositiveInt | None = None
    max_processes: PositiveInt | None = None
    vcpu_count: _PositiveFloat | None = None
    network: Literal["none", "public"] | None = None
    allowed_domains: Annotated[tuple[str, ...], BeforeValidator(split_commas)] = ()

    @field_validator("allowed_domains")
    @classmethod
    def _validate_domains(cls, domains: tuple[str, ...]) -> tuple[str, ...]:
        NetworkPolicy.from_options("none", domains)
        return domains

    def get_network_policy(self) -> NetworkPolicy:
        return NetworkPolicy.from_options(self.network or "none", self.allowed_domains)

    def get_pool_options(self) -> dict[str, Any]:
        return self.model_dump(include=_POOL_OPTIONS, exclude_none=True)

    def get_create_options(self) -> dict[str, Any]:
        names = AdapterOptions.model_fields.keys() - _POOL_OPTIONS
        return self.model_dump(mode="json", include=names, exclude_none=True)
