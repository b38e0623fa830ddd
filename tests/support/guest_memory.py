"""Functions that use memory in a guest, which imports this module."""

import hashlib
import mmap
import os

from agentenv_guest.system.vm_memory import read_memory_state

_stored_bytes = bytearray()


def use_and_free_memory(size_mib):
    mmap.mmap(-1, size_mib << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def get_balloon_bytes():
    return read_memory_state().balloon_bytes


def store_random_bytes():
    """Keep 16 MiB of new data in this process, and return its hash."""
    _stored_bytes[:] = os.urandom(1 << 20) * 16
    return hash_stored_bytes()


def hash_stored_bytes():
    return hashlib.md5(_stored_bytes).hexdigest()
