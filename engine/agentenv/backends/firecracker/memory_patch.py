"""Writes a checkpoint's changed pages into the memory of a VMM that is loading its base layer.

Firecracker maps one memory file, privately, and offers no way to add a diff. It reads the guest's
memory while it restores devices, so the pages must be there before the load request returns. The
VMM is therefore stopped with ptrace(2) directly after it has mapped the file. The result equals the
original VM: unchanged pages are shared with the base layer, and changed ones are private.
"""

import contextlib
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from agentenv.backends.firecracker.block_image import BASE_NAME
from agentenv.backends.processes import Process
from agentenv_guest.system import linux

_PTRACE_DETACH, _PTRACE_SYSCALL, _PTRACE_SEIZE, _PTRACE_INTERRUPT = 17, 24, 0x4206, 0x4207
_PTRACE_O_TRACESYSGOOD, _PTRACE_O_EXITKILL = 1, 1 << 20
_SYSCALL_STOP_SIGNAL = signal.SIGTRAP | 0x80


class Mapping(NamedTuple):
    file_offset: int
    size: int
    address: int


def _wait_for_stop(pid: int) -> int:
    """Wait until the tracee stops, and return the signal to deliver when it continues, or 0."""
    _, status = os.waitpid(pid, 0)
    if not os.WIFSTOPPED(status):
        raise ProcessLookupError(f"process {pid} exited")
    is_signal = os.WSTOPSIG(status) != _SYSCALL_STOP_SIGNAL and not status >> 16
    return os.WSTOPSIG(status) if is_signal else 0


@contextlib.contextmanager
def _trace_process(process: Process) -> Iterator[Callable[[], None]]:
    """Stop the main thread, and yield a function that runs it to a system call's entry or exit.

    An error in the block kills the process, whose memory may then be incomplete.
    """
    pid, pending_signal = process.pid, 0

    def run_to_system_call() -> None:
        nonlocal pending_signal
        linux.ptrace(_PTRACE_SYSCALL, pid, pending_signal)
        pending_signal = _wait_for_stop(pid)

    linux.ptrace(_PTRACE_SEIZE, pid, _PTRACE_O_TRACESYSGOOD | _PTRACE_O_EXITKILL)
    try:
        linux.ptrace(_PTRACE_INTERRUPT, pid)
        pending_signal = _wait_for_stop(pid)
        yield run_to_system_call
        linux.ptrace(_PTRACE_DETACH, pid, pending_signal)
    except BaseException:
        process.kill()
        with contextlib.suppress(OSError):
            while True:  # The parent can reap the process only after its tracer has.
                _wait_for_stop(pid)
        raise


def can_patch_memory(process: Process) -> bool:
    """Return whether this process may trace `process`, which Yama or seccomp can forbid."""
    try:
        os.close(os.open(f"/proc/{process.pid}/mem", os.O_WRONLY))
        with _trace_process(process):
            return True
    except OSError:
        return False


def parse_mappings(maps: bytes) -> list[Mapping]:
    """Return the private, writable mappings of the base layer in a /proc/PID/maps file."""
    mappings = []
    for line in maps.splitlines():
        addresses, permissions, file_offset, _ = line.split(maxsplit=3)
        if line.endswith(f"/{BASE_NAME}".encode()) and permissions == b"rw-p":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            mappings.append(Mapping(int(file_offset, 16), end - start, start))
    return mappings


def patch_memory(
    process: Process,
    memory_bytes: int,
    patches: Iterable[tuple[int, bytes]],
    on_attached: Callable[[], None],
) -> None:
    """Wait until `process` has mapped `memory_bytes` of the base layer, and write `patches` there.

    Args:
        process: A VMM that has not been asked to load the snapshot yet.
        memory_bytes: The size of the base layer.
        patches: Offsets in the base layer, and the data for each.
        on_attached: Called once the load request may be sent.

    Raises:
        OSError: The process cannot be traced or written to, or has exited.
    """
    pid = process.pid
    with _trace_process(process) as run_to_system_call:
        on_attached()
        mappings: list[Mapping] = []
        while sum(mapping.size for mapping in mappings) < memory_bytes:
            run_to_system_call()
            maps = Path(f"/proc/{pid}/maps").read_bytes()
            mappings = parse_mappings(maps)
            if b"anon_inode:kvm-vcpu" in maps:
                raise OSError(f"process {pid} created a vCPU before it mapped its memory file")
        with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
            for offset, data in patches:
                for file_offset, size, address in mappings:  # A large VM has several regions.
                    start = max(offset, file_offset)
                    end = min(offset + len(data), file_offset + size)
                    if start >= end:
                        continue
                    part = memoryview(data)[start - offset : end - offset]
                    if os.pwrite(memory.fileno(), part, address + start - file_offset) < len(part):
                        raise OSError(f"process {pid} has no memory for offset {start}")
