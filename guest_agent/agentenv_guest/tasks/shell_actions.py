"""Parses an action of Shell-v0. The host also uses this, to reject one before it is sent."""

import numbers
import sys
from typing import Any, NamedTuple


class ShellAction(NamedTuple):
    command: str
    timeout: float | None = None  # Replaces `command_timeout`.


def parse_shell_action(action: Any) -> ShellAction:
    """Return the action in built-in types, or raise TypeError with what it must be."""
    match action:
        case str():
            return ShellAction(action)
        case {"command": str(command), **others} if others.keys() <= {"timeout"}:
            timeout: Any = others.get("timeout")
            if timeout is None:
                return ShellAction(str(command))
            is_number = isinstance(timeout, numbers.Real) and not isinstance(timeout, bool)
            if is_number and 0 < timeout <= sys.float_info.max:
                return ShellAction(str(command), float(timeout))
            raise TypeError(f"must have a positive, finite timeout, got {timeout!r:.100}")
    raise TypeError(
        f"must be a str, got {action!r:.100}. The only other form is "
        "{'command': str, 'timeout': seconds}"
    )
