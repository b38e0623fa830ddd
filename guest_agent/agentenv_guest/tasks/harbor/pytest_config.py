"""Finds and replaces pytest's sections in files that also configure other tools."""

import re
import tomllib
from typing import Any

SHARED_FILE_NAMES = frozenset({"pyproject.toml", "setup.cfg", "tox.ini", "entry_points.txt"})
_SECTION = re.compile(
    r"^[ \t]*\[[ \t]*(?:tool[.:])?pytest(?:11|\.[\w.]+)?[ \t]*\].*\n?(?:(?!\[).*\n?)*", re.MULTILINE
)
# tomllib may import its number parser on first use, which is not possible within a container.
tomllib.loads("number = 1.5")


def _extract_settings(name: str, text: str) -> Any:
    if name != "pyproject.toml":
        return [section.strip() for section in _SECTION.findall(re.sub(r"\r\n?", "\n", text))]
    try:
        return tomllib.loads(text).get("tool", {}).get("pytest")
    except ValueError, AttributeError, RecursionError:  # pytest rejects such a file.
        return None


def restore_sections(name: str, text: str, image_text: str) -> str | None:
    """Return `text` with the pytest settings of `image_text`, or None if it already has them."""
    expected = _extract_settings(name, image_text)
    if _extract_settings(name, text) == expected:
        return None
    restored = "\n".join([_SECTION.sub("", text), *_SECTION.findall(image_text)])
    # TOML can also set these keys outside a section of their own.
    return restored if _extract_settings(name, restored) == expected else image_text
