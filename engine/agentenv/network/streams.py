"""Copies bytes between async streams, and reports the traffic."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from agentenv_guest.network.connections import CHUNK_BYTES
from agentenv_guest.network.services import CHUNK_HEADER

STREAM_ERRORS = (
    OSError, anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError,
    anyio.IncompleteRead, anyio.DelimiterNotFound,
)  # fmt: skip


class TrafficMeter(NamedTuple):
    """The callbacks that record one guest's network traffic."""

    # Called before data is sent, and before unsolicited data is delivered.
    on_traffic: Callable[[], None]
    on_bytes: Callable[[int, int], None] = lambda sent_bytes, received_bytes: None

    def record_sent(self, size: int) -> None:
        self.on_traffic()
        self.on_bytes(size, 0)

    def record_received(self, size: int) -> None:
        self.on_bytes(0, size)


async def copy_stream(
    source: ByteStream, sink: ByteStream, on_data: Callable[[int], object]
) -> None:
    """Copy `source` to `sink` until either closes or fails, passing each size to `on_data`."""
    with contextlib.suppress(*STREAM_ERRORS):
        async for data in source:
            on_data(len(data))
            await sink.send(data)


async def copy_chunked_connection(
    guest: ByteStream, server: ByteStream, meter: TrafficMeter
) -> None:
    """Copy between `server` and a guest that sends and receives length-prefixed chunks.

    An empty chunk is a half-close. This returns when the guest disconnects or either stream fails.
    """

    async def copy_to_guest() -> None:
        try:
            async for data in server:
                meter.on_traffic()  # A replay would not receive this data again.
                meter.record_received(len(data))
                for offset in range(0, len(data), CHUNK_BYTES):
                    chunk = data[offset : offset + CHUNK_BYTES]
                    await guest.send(CHUNK_HEADER.pack(len(chunk)) + chunk)
            await guest.send(CHUNK_HEADER.pack(0))
        except STREAM_ERRORS:
            task_group.cancel_scope.cancel()

    reader = BufferedByteReceiveStream(guest)
    async with anyio.create_task_group() as task_group:
        task_group.start_soon(copy_to_guest)
        with contextlib.suppress(*STREAM_ERRORS):
            while size := CHUNK_HEADER.unpack(await reader.receive_exactly(CHUNK_HEADER.size))[0]:
                data = await reader.receive_exactly(min(size, CHUNK_BYTES))
                meter.record_sent(len(data))
                await server.send(data)
            with contextlib.suppress(NotImplementedError):  # TLS to a proxy has no half-close.
                await server.send_eof()
            await reader.receive()
        task_group.cancel_scope.cancel()
