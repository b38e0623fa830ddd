"""Injects the `[chaos]` faults that occur inside a guest, while it handles one request."""

import os
import resource
import signal
import time
from collections.abc import Callable

from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import Reply
from agentenv_guest.system.blocking_io import write_all

_ALLOCATION_CHUNK_BYTES = 8 << 20


def _run_with_full_disk(handle_request: Callable[[], Reply]) -> Reply:
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        return handle_request()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def inject_fault(
    fault: str, amount: float, request_id: int, reply_fd: int, handle_request: Callable[[], Reply]
) -> Reply:
    """Handle a request with `fault` injected. Only "slow" and "full-disk" return.

    `amount` is the delay in seconds for "slow", and the memory limit in bytes for "out-of-memory".
    """
    if fault == "slow":
        time.sleep(amount)
        return handle_request()
    if fault == "full-disk":
        return _run_with_full_disk(handle_request)

    message, rows = handle_request()
    reply = frames.pack_frame(request_id, message, b"".join(rows))
    allocations = []
    match fault:
        case "kill-mid-step":
            os.kill(os.getpid(), signal.SIGKILL)
        case "kill-mid-reply" | "kill-mid-checkpoint":
            write_all(reply_fd, reply[: len(reply) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        case "cut":
            os.close(reply_fd)
        case "corrupt":
            write_all(reply_fd, reply[::-1])
        case "oversized":
            write_all(reply_fd, frames.pack_header(request_id, 0, frames.MAX_RAW_BYTES + 1))
        case "out-of-memory":
            # Allocate only slightly more than the limit, so that the host is safe if it is not
            # enforced.
            chunk_count = int(amount) // _ALLOCATION_CHUNK_BYTES + 2
            allocations += [b"x" * _ALLOCATION_CHUNK_BYTES for _ in range(chunk_count)]
    while True:
        signal.pause()
