"""Captures the state of a bash process, and restores it in a new one."""

from agentenv_guest.tasks.bash_state.model import (
    COMMAND_FD,
    OUTPUT_FD,
    SCRIPT_FD,
    SCRIPT_PATH,
    STATUS_FD,
    ShellState,
)
from agentenv_guest.tasks.bash_state.tracker import StateTracker

__all__ = [
    "COMMAND_FD",
    "OUTPUT_FD",
    "SCRIPT_FD",
    "SCRIPT_PATH",
    "STATUS_FD",
    "ShellState",
    "StateTracker",
]
