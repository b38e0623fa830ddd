"""Maps a guest's name to the names of its envs. Logs are named by guest, and episodes by env."""

import re
from typing import NamedTuple, Self

_GUEST_NAME_PATTERN = re.compile(r"(?P<prefix>.*?)-(?P<first>\d+)(?:-to-(?P<last>\d+))?")


class EnvRange(NamedTuple):
    """Consecutive envs of one environment: `grid-3` is one, and `grid-4-to-7` is four."""

    prefix: str
    indices: range

    @classmethod
    def parse_name(cls, name: str) -> Self | None:
        if not (match := _GUEST_NAME_PATTERN.fullmatch(name)):
            return None
        first_index, last_index = int(match["first"]), int(match["last"] or match["first"])
        return cls(match["prefix"], range(first_index, last_index + 1))

    def contains_env(self, env_name: str) -> bool:
        prefix, _, index = env_name.rpartition("-")
        return prefix == self.prefix and index.isdecimal() and int(index) in self.indices


def list_env_names(guest_name: str, env_count: int) -> list[str]:
    """Return the name that records give each env of a guest."""
    if env_count == 1:
        return [guest_name]
    env_range = EnvRange.parse_name(guest_name)
    if env_range and len(env_range.indices) == env_count:
        return [f"{env_range.prefix}-{index}" for index in env_range.indices]
    return [f"{guest_name}-{slot}" for slot in range(env_count)]  # a fork's name has no range
