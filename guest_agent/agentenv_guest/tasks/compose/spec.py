"""The description of a Compose project that the host validates and sends to a guest.

Saves contain these tuples as pickles, so a new field must come last and have a default.
"""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import NamedTuple

from agentenv_guest.tasks.spec import ContainerSpec

STARTED, HEALTHY, COMPLETED = "service_started", "service_healthy", "service_completed_successfully"
COMPLETION_TIMEOUT = 600.0  # For a service that must complete, which has no timeout in Compose.
MAX_CONTROL_SECONDS = 30.0  # How long a control run waits for a service to exit.
MAX_SERVICES = 16  # A guest may hold several copies, and `select` takes only 1,024 descriptors.
# Private, and outside the ranges that Docker and the cloud providers assign first.
SUBNET_PREFIX = "172.30.255."


class HealthProbe(NamedTuple):
    argv: list[str]
    interval: float
    timeout: float
    start_period: float
    retries: int

    def get_max_seconds(self) -> float:
        """Return an upper bound on the time until a service is healthy or unhealthy."""
        return self.start_period + self.retries * (self.interval + 2 * self.timeout) + self.timeout


class VolumeMount(NamedTuple):
    volume_name: str
    target: str
    is_read_only: bool


class ServiceSpec(NamedTuple):
    """One service.

    Attributes:
        container: For the main service, the agent's container may differ from it in its user.
        argv: Empty if there is no program to run.
        dependencies: The condition to wait for, by the name of each service.
    """

    container: ContainerSpec
    argv: list[str]
    dependencies: dict[str, str]
    health_probe: HealthProbe | None
    volume_mounts: list[VolumeMount]


class ComposeSpec(NamedTuple):
    main_name: str
    services: dict[str, ServiceSpec]  # Each comes after its dependencies.


def list_jobs(all_dependencies: Iterable[Mapping[str, str]]) -> set[str]:
    """Return the services that must complete before another one starts."""
    pairs = chain.from_iterable(dependencies.items() for dependencies in all_dependencies)
    return {name for name, condition in pairs if condition == COMPLETED}
