"""Memory that a forked guest shares with the host, for replies that are slow through a pipe.

The frame's header still goes through the pipe. The buffer's first byte is the number of replies
that the host has released, modulo 256. The guest writes a reply only if that equals its own count.
"""

import mmap
import os

from agentenv_guest.protocol.frames import SHARED_BUFFER_BODY_OFFSET, RawBytes


class SharedReplyBuffer:
    def __init__(self, fd: int) -> None:
        """Map `fd`, which the host has sent, and close it."""
        try:
            self._memory = mmap.mmap(fd, 0)
        finally:
            os.close(fd)
        self._reply_count = 0

    def try_write(self, buffers: list[RawBytes], size: int) -> bool:
        """Write `buffers`, of `size` bytes. Return False if the memory is in use or too small."""
        memory = self._memory
        if memory[0] != self._reply_count or SHARED_BUFFER_BODY_OFFSET + size > len(memory):
            return False
        memory.seek(SHARED_BUFFER_BODY_OFFSET)
        for buffer in buffers:
            memory.write(buffer)
        self._reply_count = (self._reply_count + 1) % 256
        return True
