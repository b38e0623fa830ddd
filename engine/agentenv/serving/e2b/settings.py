"""The operator's settings, which limit what clients can request."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from agentenv.errors import ScenarioError
from agentenv.scenario.policy import NetworkPolicy
from agentenv.serving.e2b.errors import ApiError
from agentenv.serving.listener import ListenerSettings


@dataclass(frozen=True)
class E2bSettings(ListenerSettings):
    """The arguments of `agentenv serve --api e2b`."""

    backend: str | None
    image: str | None
    image_metadata_key: str | None
    registries: tuple[str, ...]
    network: str
    allowed_domains: tuple[str, ...]
    state_directory: Path | None
    max_sandboxes: int
    spare_sandboxes: int
    memory_mb: int
    max_memory_mb: int
    disk_mb: int
    max_processes: int
    max_upload_mb: int
    start_timeout: int

    @cached_property
    def network_limit(self) -> NetworkPolicy:
        return NetworkPolicy.from_options(self.network, self.allowed_domains)

    def validate(self) -> None:
        try:
            NetworkPolicy.from_options(self.network, self.allowed_domains)
        except ValueError as error:
            raise ScenarioError(f"--allow-domain: {error}.") from None
        if self.memory_mb > self.max_memory_mb:
            raise ScenarioError(
                f"--memory-mb is {self.memory_mb}, above --max-memory-mb, {self.max_memory_mb}."
            )

    def check_memory(self, memory_mb: int | None) -> None:
        if memory_mb and memory_mb > self.max_memory_mb:
            raise ApiError(
                400,
                f"memoryMB is {memory_mb}, above the server's --max-memory-mb, "
                f"{self.max_memory_mb}",
            )
