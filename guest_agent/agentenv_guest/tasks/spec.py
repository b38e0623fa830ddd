"""The description of a task env that the host validates and sends to a guest.

Saves contain these tuples as pickles, so their field order and dict keys cannot change, and a new
field needs a default.
"""

from typing import Any, NamedTuple

# Increased when observations or a new container's files change. A save keeps its revision's
# behavior, because its journal must replay with the same results.
CURRENT_REVISION = 2


class ContainerSpec(NamedTuple):
    image: str  # The image id.
    mounts: dict[str, str]  # Read-only guest directories, by mount point in the container.
    hidden_directories: list[str]  # Directories within `mounts` that must appear empty.
    env_vars: dict[str, str]
    user: str
    working_directory: str
    files: str | None  # A guest directory to copy into the working directory.
    hostname: str | None = None  # None means `agentenv`.
    peer_addresses: dict[str, str] | None = None  # The address of each Compose service, by name.
    max_gpus: int | None = None  # How many of its guest's GPUs the container gets. None is all.


class TaskSpec(NamedTuple):
    name: str
    container: ContainerSpec
    details: dict[str, Any]  # Specific to the env class.


class ContainerLimits(NamedTuple):
    memory_mb: int
    disk_mb: int
    max_processes: int


class TaskEnvSpec(NamedTuple):
    env_id: str
    tasks: list[TaskSpec]  # Empty if the guest gets each task from the host's catalog.
    limits: ContainerLimits
    max_steps: int | None
    allowed_hosts: list[str] | None  # Listed by the agent's policy. None if it allows no traffic.
    grader_allowed_hosts: list[str]
    settings: dict[str, Any]  # Specific to the env class.
    revision: int = 1  # The `CURRENT_REVISION` of the release that created the spec.
