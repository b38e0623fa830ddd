"""Defines the result of a check, and extracts fix commands from error messages."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

# Runs still work after a `warn`. A check reports `skip` when one of its prerequisites is missing.
CheckStatus = Literal["ok", "warn", "fail", "skip"]


class CheckResult(NamedTuple):
    """The result of one check. The field names are keys of `doctor --json`."""

    check: str
    status: CheckStatus
    detail: str
    fix: Sequence[str] = ()  # Shell commands, to run in order.


def extract_fix_commands(error: object) -> list[str]:
    """Return the commands in backticks in an engine error. Guest output in it is ignored."""
    engine_lines = [line for line in str(error).splitlines() if not line.startswith("  | ")]
    return re.findall(r"`((?:sudo|agentenv|ulimit) [^`]+)`", " ".join(engine_lines))
