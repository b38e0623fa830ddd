"""Presents a job that is connected to a socket in the guest as an AnyIO stream."""

import anyio
from anyio.abc import ByteStream

from agentenv.errors import AgentEnvError
from agentenv.sandboxes.job import Job


class GuestSocketStream(ByteStream):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._unread = memoryview(b"")

    def _convert_error(self) -> Exception:
        return anyio.ClosedResourceError() if self._job.is_closed else anyio.BrokenResourceError()

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if not self._unread:
            try:
                chunk = await self._job.read()
            except (AgentEnvError, OSError) as error:
                raise self._convert_error() from error
            if chunk is None:
                raise anyio.EndOfStream
            self._unread = memoryview(chunk[1])
        data, self._unread = self._unread[:max_bytes], self._unread[max_bytes:]
        return bytes(data)

    async def send(self, item: bytes) -> None:
        try:
            await self._job.write(bytes(item))  # The caller may reuse a mutable buffer.
        except (AgentEnvError, OSError) as error:
            raise self._convert_error() from error

    async def send_eof(self) -> None:
        self._job.end_input()

    async def aclose(self) -> None:
        self._job.close()
