"""Validates and formats the fields of records, which may be null, huge or supplied by a guest."""

import json
from datetime import UTC, datetime, timedelta
from typing import Any

from agentenv.metrics.records import truncate_middle
from agentenv.utils.text import escape_controls

_MAX_MAGNITUDE = 1e150  # sums and axis limits overflow not far above this
_MAX_TIMESTAMP = 32_503_680_000  # the year 3000
MISSING_VALUE = "\N{EN DASH}"


def parse_number(value: Any) -> float | None:
    """Return `value` if it is a number that is safe to sum and plot, and otherwise None."""
    is_valid = isinstance(value, int | float) and -_MAX_MAGNITUDE < value < _MAX_MAGNITUDE
    return value if is_valid else None


def parse_timestamp(value: Any) -> float | None:
    """Return `value` if it is a plausible Unix timestamp, and otherwise None."""
    return value if isinstance(value, int | float) and 0 <= value < _MAX_TIMESTAMP else None


def _to_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def format_line(value: Any, max_length: int = 160) -> str:
    """Return `value` as one line, with control characters escaped and its end truncated."""
    text = escape_controls(_to_text(value)[: max_length + 1]).replace("\n", " ").replace("\t", " ")
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def format_multiline(value: Any, max_length: int) -> str:
    """Return `value` as text, with control characters escaped and its middle truncated."""
    return escape_controls(truncate_middle(_to_text(value).replace("\r\n", "\n"), max_length))


def format_number(value: Any) -> str:
    if value is None:
        return MISSING_VALUE
    if isinstance(value, bool) or parse_number(value) is None or abs(value) >= 1e15:
        return format_line(value)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage, without ever rounding it to 0% or 100%."""
    if fraction is None:
        return MISSING_VALUE
    return f"{fraction:.0%}" if fraction in (0, 1) else f"{min(max(fraction, 0.001), 0.999):.1%}"


def format_date(timestamp: Any) -> str:
    if parse_timestamp(timestamp) is None:
        return MISSING_VALUE
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC"


def format_duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else str(timedelta(seconds=round(seconds)))
