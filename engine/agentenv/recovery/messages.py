"""Defines the messages that transfer a guest's channel between its connection and its supervisor.

A slot is the index of an env within its guest.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from agentenv.backends.channel import Channel
from agentenv.errors import AgentEnvError
from agentenv.faults import Fault
from agentenv.recovery.log import LogSegments, RestorePoint


class LifecycleOperation(NamedTuple):
    """A checkpoint by default, or the replacement of the guest if `restore_point` is set."""

    restore_point: RestorePoint | None = None
    is_snapshot: bool = False  # Return the checkpoint without adding it to the recovery log.
    is_pause: bool = False  # Pause the guest instead of checkpointing or restoring it.
    # The remaining fields apply to a task guest's snapshot.
    include_processes: bool = True
    is_portable: bool = False  # It is for a save, so it cannot refer to this engine's files.
    must_verify: bool = False  # If it depends on a replay, run one now.


@dataclass
class SupervisorRequest:
    """Transfers the channel from the connection to the supervisor.

    Attributes:
        restore_point: The guest's state as of its latest reply.
        operation: The operation to run, or None to recover from a fault.
        fault: The detected fault. None if the guest only closed its channel, in which case its exit
            status gives the cause.
        pending_request: The oldest unanswered request. It is only compared by identity.
        suspect_slots: The envs to drop if `pending_request` is found to be fatal.
    """

    restore_point: RestorePoint
    operation: LifecycleOperation | None = None
    fault: Fault | None = None
    pending_request: object = None
    suspect_slots: list[int] = field(default_factory=list)


@dataclass
class SupervisorResponse:
    """Transfers the channel from the supervisor to the connection.

    Attributes:
        segments: The new contents of the guest's recovery log.
        fault: The cause of a restart or of an inexact restore, if there was one.
        output: The last lines of the failed guest's output.
        lost_slots: The envs whose state was not restored.
        is_request_fatal: Whether the oldest unanswered request must not be sent again.
        outcome: The result of a lifecycle operation, or None if the guest died during it.
    """

    segments: LogSegments
    fault: Fault | None = None
    output: str = ""
    lost_slots: list[int] = field(default_factory=list)
    is_request_fatal: bool = False
    outcome: RestorePoint | AgentEnvError | None = None


class SupervisorListener(Protocol):
    """The owner of the guest's channel, from `on_guest_ready` until a `SupervisorRequest`."""

    def on_guest_ready(self, channel: Channel, pid: int, response: SupervisorResponse) -> None:
        """Take ownership of the channel of a running guest.

        Args:
            channel: The guest's channel.
            pid: The id of the guest's process.
            response: The result of the start, restart or operation.
        """

    def on_restart_failed(self, fault: Fault) -> None:
        """Handle the permanent failure of the guest.

        Args:
            fault: The error of the last restart attempt.
        """

    def has_network_traffic(self) -> bool:
        """Return whether the guest has used the network since the latest `SupervisorRequest`."""
