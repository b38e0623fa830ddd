"""Defines the non-blocking byte transport between the host and a set of guests.

A transport identifies each direction of a channel by an opaque integer key. `read`, `write` and
`get_write_key` run once per guest and step. They are attributes, so that an implementation can
supply built-in functions and add no Python frame to the step.
"""

import operator
import os
import select
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Protocol

from agentenv.backends.channel import Channel
from agentenv.backends.processes import get_run_queue_seconds
from agentenv.utils.callback_queue import CallbackQueue
from agentenv_guest.system.pipes import resize_pipe

type ReadyEvents = list[tuple[int, int]]  # (key, epoll event mask)


class TransportClient(Protocol):
    """The interface of the multiplexer that a transport uses."""

    callback_queue: CallbackQueue
    is_lockstep: bool
    tick_seconds: float

    def is_awaiting_reply(self, read_keys: Iterable[int], include_internal: bool) -> bool:
        """Return whether any of the given channels has a pending request.

        Args:
            read_keys: The read keys of registered channels.
            include_internal: Whether the engine's internal requests count.
        """

    def on_write_error(self, read_key: int) -> None:
        """Handle the failure of a buffered write.

        Args:
            read_key: The read key of the broken channel.
        """

    def on_write_interrupted(self, read_key: int) -> None:
        """Handle an exception in `wait` that may have lost or repeated buffered data.

        Args:
            read_key: The read key of the channel that was being written.
        """


class Transport(Protocol):
    """Non-blocking I/O on the channels of a set of guests."""

    # Takes (read key, size hint) and returns b"" at end of stream. Call once per event of `wait`.
    read: Callable[[int, int], bytes]
    # Takes (write key, data) and returns the number of bytes accepted. The key must not be in
    # `blocked_keys`. Both `read` and `write` may raise BlockingIOError or ConnectionError.
    write: Callable[[int, bytes], int]
    get_write_key: Callable[[Channel], int]

    @property
    def blocked_keys(self) -> Container[int]:
        """A live view of the write keys that have buffered data. It is falsy when empty."""

    def bind(self, client: TransportClient) -> int:
        """Set the transport's client.

        Args:
            client: The multiplexer that owns this transport.

        Returns:
            The key under which `wait` reports that `client.callback_queue` has callbacks.
        """

    def fileno(self) -> int:
        """Return a descriptor that is readable when `wait` would not block."""

    def get_cpus(self) -> Sequence[int]:
        """Return the CPUs to which this process can pin the guests."""

    def is_open(self, channel: Channel) -> bool:
        """Return whether `channel` has not been closed."""

    def register(self, channel: Channel) -> int:
        """Start monitoring a channel for input.

        Args:
            channel: An open channel that is not registered.

        Returns:
            The channel's read key.
        """

    def unregister(self, channel: Channel) -> None:
        """Stop monitoring a channel, and discard its unsent data.

        Args:
            channel: A registered channel.
        """

    def write_buffered(self, channel: Channel, data: bytes) -> None:
        """Write data, buffering whatever cannot be sent immediately.

        A failure, during this call or a later `wait`, is reported to `client.on_write_error`.

        Args:
            channel: A registered channel.
            data: The bytes to append to the channel's stream.
        """

    def resize_buffer(self, key: int, size: int) -> None:
        """Give a hint about the frame size in one direction of a channel.

        Args:
            key: A read key or a write key.
            size: The expected frame size, in bytes.
        """

    def flush(self) -> None:
        """Send the written data: immediately or, if called after `wait`, in `end_poll`.

        Writes that no flush follows may be delayed until the next step.
        """

    def wait(self, timeout: float) -> ReadyEvents:
        """Wait for input on the registered channels or the callback queue.

        Args:
            timeout: The maximum wait, in seconds.

        Returns:
            An event for each key that may be readable. The caller must ignore unknown keys.
        """

    def end_poll(self) -> None:
        """Finish a poll. Must be called after the events of each `wait` have been handled."""

    def get_wait_fd(self, channel: Channel) -> int | None:
        """Return a descriptor on which to block until one guest replies.

        Args:
            channel: The guest's channel.

        Returns:
            The descriptor, or None if the next `wait` must not be delayed that long.
        """

    def get_cpu_wait_seconds(self, channel: Channel, pid: int) -> float:
        """Return the total time that a guest has spent in a run queue.

        Args:
            channel: The guest's channel.
            pid: The id of the guest's process.
        """

    def close(self) -> None:
        """Release the transport's resources. The channels remain open."""


class EpollTransport:
    """Implements `Transport` for guests on this host. The keys are file descriptors."""

    def __init__(self) -> None:
        self.read: Callable[[int, int], bytes] = os.read
        self.write: Callable[[int, bytes], int] = os.write
        # Looked up on every write: after a supervisor closes the channel, its fd may be reused.
        self.get_write_key: Callable[[Channel], int] = operator.attrgetter("write_fd")
        self._backlogs: dict[int, tuple[Channel, bytearray]] = {}
        self._epoll = select.epoll()
        self._client: TransportClient | None = None

    @property
    def blocked_keys(self) -> Container[int]:
        return self._backlogs

    def bind(self, client: TransportClient) -> int:
        self._client = client
        self._epoll.register(client.callback_queue.fd, select.EPOLLIN)
        return client.callback_queue.fd

    def fileno(self) -> int:
        return self._epoll.fileno()

    def get_cpus(self) -> Sequence[int]:
        return sorted(os.sched_getaffinity(0))

    def is_open(self, channel: Channel) -> bool:
        return channel.read_fd >= 0

    def register(self, channel: Channel) -> int:
        self._epoll.register(channel.read_fd, select.EPOLLIN)
        return channel.read_fd

    def unregister(self, channel: Channel) -> None:
        self._drop_backlog(channel)
        self._epoll.unregister(channel.read_fd)

    def write_buffered(self, channel: Channel, data: bytes) -> None:
        if channel.write_fd in self._backlogs:
            self._backlogs[channel.write_fd][1].extend(data)
        else:
            self._write_backlog(channel, bytearray(data))

    def _write_backlog(self, channel: Channel, backlog: bytearray) -> None:
        fd = channel.write_fd
        try:
            del backlog[: os.write(fd, backlog)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._drop_backlog(channel)
            if self._client:
                self._client.on_write_error(channel.read_fd)
            return
        if not backlog:
            self._drop_backlog(channel)
        elif fd not in self._backlogs:
            if fd == channel.read_fd:
                self._epoll.modify(fd, select.EPOLLIN | select.EPOLLOUT)
            else:
                self._epoll.register(fd, select.EPOLLOUT)
            self._backlogs[fd] = channel, backlog

    def _drop_backlog(self, channel: Channel) -> None:
        if self._backlogs.pop(fd := channel.write_fd, None) is None:
            return
        if fd == channel.read_fd:
            self._epoll.modify(fd, select.EPOLLIN)
        else:
            self._epoll.unregister(fd)

    def resize_buffer(self, key: int, size: int) -> None:
        resize_pipe(key, size)

    def flush(self) -> None:
        """Do nothing: `write` passes data directly to the kernel."""

    def wait(self, timeout: float) -> ReadyEvents:
        events = self._epoll.poll(timeout)
        if self._backlogs:
            for fd, _ in events:
                if fd in self._backlogs:
                    channel, backlog = self._backlogs[fd]
                    try:
                        self._write_backlog(channel, backlog)
                    except BaseException:
                        if self._client:
                            self._client.on_write_interrupted(channel.read_fd)
                        raise
        return events

    def end_poll(self) -> None:
        """Do nothing: there are no deferred flushes."""

    def get_wait_fd(self, channel: Channel) -> int | None:
        return None if self._backlogs else channel.read_fd

    def get_cpu_wait_seconds(self, channel: Channel, pid: int) -> float:
        return get_run_queue_seconds(pid)

    def close(self) -> None:
        self._epoll.close()
