"""The capacity of a pipe, which counts toward a per-user quota."""

import contextlib
import fcntl

MIN_PIPE_BYTES = 4096
MAX_PIPE_BYTES = 1 << 20


def resize_pipe(fd: int, size: int) -> None:
    # This fails for a socket, over the quota, or below the size of the unread data. The stream
    # works in each case.
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, min(size, MAX_PIPE_BYTES))
