"""Defines `Fault`, the structured cause of a guest or env failure.

A fault is passed unchanged from where it is detected to the public API. Control flow depends on
`kind`, `task` and `exit_signal`; the text is only for display.
"""

import signal
from dataclasses import dataclass
from enum import Enum, auto


class FaultKind(Enum):
    """The category of a `Fault`."""

    EXITED = auto()  # The guest's process terminated with a known exit status or signal.
    DIED = auto()  # The guest's process terminated, and its exit status is unknown.
    LIMIT_EXCEEDED = auto()
    UNRESPONSIVE = auto()
    PROTOCOL_VIOLATION = auto()
    NODE_LOST = auto()
    INTERRUPTED = auto()  # An exception in the trainer left the guest's channel unusable.
    RESTART_FAILED = auto()
    RESTORE_FAILED = auto()
    ENV_EXCEPTION = auto()  # Env code raised, and the guest is still running.
    FROM_SAVE = auto()  # Loaded from a save, which stores only the text of a fault.


_MESSAGE_PREFIXES = {
    FaultKind.RESTART_FAILED: "the guest could not be restarted: ",
    FaultKind.RESTORE_FAILED: "the env could not be restored: ",
    FaultKind.ENV_EXCEPTION: "the env raised ",
    FaultKind.FROM_SAVE: "",
}


@dataclass(frozen=True)
class Fault:
    """One failure of a guest or an env.

    Attributes:
        kind: The category of the failure.
        message: The detail. For a guest failure it is a predicate, such as "exited with status 3",
            and `str(fault)` is the whole sentence.
        task: The name of the broken task, if the guest attributes the failure to one.
        exit_signal: The number of the signal that terminated the guest, if any.
    """

    kind: FaultKind
    message: str
    task: str | None = None
    exit_signal: int | None = None

    @classmethod
    def from_exit_code(cls, exit_code: int | None) -> Fault:
        """Create the fault of a guest process that has terminated.

        Args:
            exit_code: The exit status, the negated signal number, or None if it is unknown.
        """
        if exit_code is None:
            return cls(FaultKind.DIED, "died")
        if exit_code >= 0:
            return cls(FaultKind.EXITED, f"exited with status {exit_code}")
        signal_names = {member.value: member.name for member in signal.Signals}
        signal_name = signal_names.get(-exit_code, f"signal {-exit_code}")
        return cls(FaultKind.EXITED, f"was killed by {signal_name}", exit_signal=-exit_code)

    @classmethod
    def from_timeout(cls, timeout_seconds: float) -> Fault:
        """Create the fault of a guest that sent no reply within `timeout_seconds`."""
        return cls(FaultKind.UNRESPONSIVE, f"did not answer within {timeout_seconds:g} s")

    @classmethod
    def from_protocol_error(cls, error: Exception) -> Fault:
        """Create the fault of a guest whose reply was rejected with `error`."""
        return cls(FaultKind.PROTOCOL_VIOLATION, f"sent garbage ({error})")

    @property
    def may_be_external(self) -> bool:
        """Whether the cause may be something other than the guest's current request."""
        is_unexplained = self.kind in (FaultKind.DIED, FaultKind.NODE_LOST, FaultKind.INTERRUPTED)
        return is_unexplained or self.exit_signal == signal.SIGKILL

    @property
    def is_root_cause(self) -> bool:
        """Whether this fault overrides a timeout or protocol violation that was detected first."""
        return self.kind in (FaultKind.LIMIT_EXCEEDED, FaultKind.NODE_LOST)

    def __str__(self) -> str:
        return _MESSAGE_PREFIXES.get(self.kind, "the guest ") + self.message


class DeclaredFault(str):
    """The type of `info["fault"]` in the result of a declared fault.

    An env may set that key too, but a guest can send only a plain `str`. So
    `isinstance(info.get("fault"), DeclaredFault)` is true only for the engine's own faults.
    """

    __slots__ = ()
