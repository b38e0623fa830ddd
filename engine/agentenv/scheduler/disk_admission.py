"""Rejects env groups whose microVMs' volumes and checkpoints would not fit on the host's disk."""

import os
import tempfile
from collections.abc import Sequence

from agentenv.errors import CapacityError
from agentenv.scheduler.plan import EnvGroup
from agentenv.utils.disk_directory import find_disk_directory
from agentenv.utils.text import format_mib
from agentenv_guest.system.disk_reserve import get_spare_bytes


def check_disk_space(groups: Sequence[EnvGroup], first_guest_bytes: Sequence[int]) -> None:
    """Raise CapacityError unless each guest can have as much disk space as its group's first."""
    pairs = zip(groups, first_guest_bytes, strict=True)
    required_bytes = sum(group.guest_count * guest_bytes for group, guest_bytes in pairs)
    if not required_bytes:
        return
    directory = find_disk_directory() or tempfile.gettempdir()
    spare_bytes = max(get_spare_bytes(os.statvfs(directory)), 0)
    if required_bytes > spare_bytes:
        guest_count = sum(group.guest_count for group in groups)
        raise CapacityError(
            f"{guest_count:,} microVMs need {format_mib(required_bytes)} for their checkpoints and "
            f"files (as measured on the first), but {directory} has {format_mib(spare_bytes)} to "
            "spare. Run fewer envs, or set AGENTENV_VOLUMES to a directory on a larger disk."
        )
