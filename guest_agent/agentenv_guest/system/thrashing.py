"""Starts a microVM's OOM killer when the VM makes no progress for lack of memory.

The kernel kills only once reclaim frees nothing. Without swap, it can instead evict and reload the
code of the running programs indefinitely.
"""

import os
from pathlib import Path

from agentenv_guest.system import linux

# A stall of 1.5 s within 2 s, in the format of the kernel's Documentation/accounting/psi.rst.
_PRESSURE_TRIGGER = b"some 1500000 2000000\0"
_MIN_AVAILABLE_KIB = 8 << 10


def open_pressure_triggers() -> list[int]:
    """Return the descriptors that have an exceptional condition after a long memory stall.

    There are none if the kernel has no pressure stall information.
    """
    try:
        fd = os.open("/proc/pressure/memory", os.O_RDWR)
        os.write(fd, _PRESSURE_TRIGGER)
    except OSError:
        return []
    return [fd]


def _read_counters(path: str) -> dict[str, int]:
    lines = Path(path).read_text().splitlines()
    return {name.rstrip(":"): int(value) for name, value, *_ in map(str.split, lines)}


def handle_memory_stall() -> None:
    """Have the kernel kill a process, unless the stall came from file I/O or from the balloon."""
    meminfo, vmstat = _read_counters("/proc/meminfo"), _read_counters("/proc/vmstat")
    # After a long stall, the slab objects that remain are in use.
    available_kib = meminfo["MemAvailable"] - meminfo["SReclaimable"]
    is_balloon_empty = vmstat.get("balloon_inflate") == vmstat.get("balloon_deflate")
    if available_kib < _MIN_AVAILABLE_KIB and is_balloon_empty:
        linux.write_kernel_file("/proc/sysrq-trigger", "f")
