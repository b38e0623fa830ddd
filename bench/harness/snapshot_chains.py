"""Observes and damages the chains of diffs from which microVMs are restored."""

import mmap
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from agentenv.backends.firecracker.block_image import BlockImage, list_data_extents
from agentenv.backends.firecracker.vm_memory import VmMemory
from agentenv.backends.firecracker.vmm import Vmm
from agentenv_guest.system import linux
from bench.harness.page_env import PAGE_MARKER


@contextmanager
def count_restores() -> Iterator[Counter[int]]:
    """Yield the number of microVMs that are restored in the block, by their number of diffs."""
    restore_counts: Counter[int] = Counter()
    load_snapshot = VmMemory.load_snapshot

    async def load_and_count(memory: VmMemory, vmm: Vmm) -> None:
        await load_snapshot(memory, vmm)
        restore_counts[len(memory.image.layer_block_counts) - 1] += 1

    with mock.patch.object(VmMemory, "load_snapshot", load_and_count):
        yield restore_counts


@contextmanager
def drop_env_pages_from_first_diff() -> Iterator[None]:
    """Lose the pages of `PageEnv` from the first diff in the block that has any.

    The other pages stay, because a guest whose kernel is damaged may fail only by a timeout.
    """
    move_changes = BlockImage.move_changes
    has_dropped_pages = False

    def drop_and_move(image: BlockImage, directory: Path, path: Path, is_diff: bool) -> BlockImage:
        nonlocal has_dropped_pages
        if is_diff and not has_dropped_pages:
            with path.open("r+b", buffering=0) as file:
                fd = file.fileno()
                for extent in list_data_extents(fd, mmap.PAGESIZE):
                    for offset in range(*extent, mmap.PAGESIZE):
                        if os.pread(fd, len(PAGE_MARKER), offset) == PAGE_MARKER:
                            linux.punch_hole(fd, offset, mmap.PAGESIZE)
                            has_dropped_pages = True
        return move_changes(image, directory, path, is_diff)

    with mock.patch.object(BlockImage, "move_changes", drop_and_move):
        yield
