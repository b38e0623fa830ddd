"""Measures a microVM's memory from inside, so that the host can size its balloon."""

import contextlib
import os
import re
import resource
from pathlib import Path
from typing import NamedTuple

_PF_KTHREAD = 0x00200000  # From the kernel's include/linux/sched.h.


class MemoryState(NamedTuple):
    """A reading of the guest kernel's counters.

    Attributes:
        used_bytes: The memory that is neither free nor in the balloon.
        spare_bytes: The free memory that can be allocated before the kernel starts to reclaim.
        balloon_bytes: The size of the balloon.
        free_block_count: The number of contiguous blocks that the free memory consists of.
    """

    used_bytes: int
    spare_bytes: int
    balloon_bytes: int
    free_block_count: int


def _sum_values(text: str, key: str) -> int:
    return sum(map(int, re.findall(rf"^ *{key} +(\d+)$", text, re.MULTILINE)))


def _count_spare_pages(zone: str) -> int:
    """Return a zone's free pages above its high watermark and its reserve for lower zones."""
    reserves = re.findall(r"\d+", zone.partition("protection:")[2].partition(")")[0])
    reserved_pages = _sum_values(zone, "high") + max(map(int, reserves), default=0)
    return max(_sum_values(zone, "pages free") - reserved_pages, 0)


def has_runnable_thread() -> bool:
    """Return whether a user-space thread of another process is running or waiting for a CPU.

    /proc/loadavg would also count the kernel thread that has just woken the caller.
    """
    for pid in set(filter(str.isdigit, os.listdir("/proc"))) - {str(os.getpid())}:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for thread_id in os.listdir(f"/proc/{pid}/task"):
                stat = Path(f"/proc/{pid}/task/{thread_id}/stat").read_bytes()
                state, *_, flags = stat.rpartition(b")")[2].split()[:7]
                if state == b"R" and not int(flags) & _PF_KTHREAD:
                    return True
    return False


def read_memory_state() -> MemoryState:
    zoneinfo, vmstat, buddyinfo = (
        Path("/proc", name).read_text() for name in ("zoneinfo", "vmstat", "buddyinfo")
    )
    balloon_pages = _sum_values(vmstat, "balloon_inflate") - _sum_values(vmstat, "balloon_deflate")
    # "count:" is the length of a per-CPU list of free pages, which "pages free" omits.
    free_pages = _sum_values(zoneinfo, "pages free") + _sum_values(zoneinfo, "count:")
    used_pages = _sum_values(zoneinfo, "managed") - free_pages - balloon_pages
    page_bytes = resource.getpagesize()
    return MemoryState(
        used_bytes=used_pages * page_bytes,
        spare_bytes=sum(map(_count_spare_pages, zoneinfo.split("Node "))) * page_bytes,
        balloon_bytes=balloon_pages * page_bytes,
        free_block_count=sum(int(word) for word in buddyinfo.split() if word.isdigit()),
    )
