"""Accepts the connections that a guest opens to the host's proxy."""

import os
import socket
import stat

import anyio

_RETRY_INTERVAL = 0.1


class EgressListener:
    """The source of one guest's proxy connections.

    Args:
        source: A listening socket, or a socket that receives each connection as a file descriptor.
            `close` closes it.
    """

    def __init__(self, source: socket.socket) -> None:
        source.setblocking(False)
        self._source = source
        self.is_served = False
        self.forwarded_connection_count = 0  # The open connections to ports of the host.
        self.cancel_scope = anyio.CancelScope()  # Cancelled by `close`.

    def _accept_fd(self) -> int | None:
        """Return the next connection, or None if the guest sent anything but one socket."""
        if self._source.type == socket.SOCK_STREAM:
            return self._source.accept()[0].detach()
        data, fds, *_ = socket.recv_fds(self._source, 1, 1)
        if len(fds) == 1 and stat.S_ISSOCK(os.fstat(fds[0]).st_mode):
            return fds[0]
        for fd in fds:
            os.close(fd)
        if not data:
            raise EOFError
        return None

    async def accept(self) -> socket.socket | None:
        """Return the next connection, or None once either end has closed the source."""
        while self._source.fileno() >= 0:
            try:
                await anyio.wait_readable(self._source)
                fd = self._accept_fd()
            except EOFError, anyio.ClosedResourceError:
                break
            except OSError:  # For example, this process is out of file descriptors.
                await anyio.sleep(_RETRY_INTERVAL)
                continue
            if fd is not None:
                os.set_inheritable(fd, False)
                return socket.socket(fileno=fd)
        return None

    def close(self) -> None:
        self.cancel_scope.cancel()
        if self._source.fileno() >= 0:
            anyio.notify_closing(self._source)
            self._source.close()
