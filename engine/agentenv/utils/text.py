"""Formats text for error messages, logs and the terminal."""

import difflib
import re
from collections.abc import Iterable

# Control characters other than tab and newline, bidirectional overrides, and surrogates.
_CONTROL_PATTERN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_controls(text: str) -> str:
    """Escape control characters, so that a guest's output cannot control the terminal."""
    return _CONTROL_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def indent_output(text: str) -> str:
    """Escape `text` and prefix each line, so that a guest cannot forge a line of the host's log."""
    return "".join(f"\n  | {line}" for line in escape_controls(text).rstrip().split("\n") if text)


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest choice, or "" if none is close to `word`."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), choices_by_lowercase, n=1)
    return f" Did you mean {choices_by_lowercase[matches[0]]!r}?" if matches else ""


def format_mib(byte_count: float) -> str:
    return f"{byte_count / 2**20:,.1f} MiB"
