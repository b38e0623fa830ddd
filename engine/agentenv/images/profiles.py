"""Defines how the host treats each kind of guest. The plan selects one profile per env group."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class GuestProfile:
    """The properties in which a Gymnasium env's guest differs from a task env's.

    Attributes:
        adapter_name: The adapter that the guest server loads.
        runs_user_code: The guest server itself runs the env's code. It then needs the trainer's
            source directories, registered env ids and `env_vars`.
        runs_containers: The guest server runs a task's programs in containers. It then needs a
            range of user ids, the right to mount, and a channel to the proxy for its graders.
        has_named_tasks: Each episode belongs to a task, which `reset` can select by name.
        supports_fork_checkpoints: A fork of the guest server holds all of the env's state.
        prefers_newest_checkpoint: Recovery tries the shortest replay first, because commands are
            often not deterministic. Otherwise it prefers a replay that verifies its checkpoint.
        host_process_count: The number of host processes that admission reserves for a guest.
        first_reset_bytes: The memory that a guest allocates only at its first reset.
        shares_template: A backend's templates differ only in their limits, so they may be one
            process.
    """

    adapter_name: str
    runs_user_code: bool
    runs_containers: bool
    has_named_tasks: bool
    supports_fork_checkpoints: bool
    prefers_newest_checkpoint: bool
    host_process_count: int
    first_reset_bytes: int
    shares_template: bool = False


GYMNASIUM_PROFILE = GuestProfile(
    adapter_name="gymnasium",
    runs_user_code=True,
    runs_containers=False,
    has_named_tasks=False,
    supports_fork_checkpoints=True,
    prefers_newest_checkpoint=False,
    host_process_count=2,
    first_reset_bytes=0,
)
TASK_PROFILE = GuestProfile(
    adapter_name="tasks",
    runs_user_code=False,
    runs_containers=True,
    has_named_tasks=True,
    supports_fork_checkpoints=False,
    prefers_newest_checkpoint=True,
    host_process_count=4,
    first_reset_bytes=2 << 20,
)
SANDBOX_PROFILE = replace(TASK_PROFILE, adapter_name="sandbox", shares_template=True)
