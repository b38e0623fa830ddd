"""The volume of a forked task guest, and the checkpoints that keep files on disk."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from agentenv.backends.base import Guest, Template
from agentenv.backends.channel import Channel
from agentenv.backends.shared_resources import SharedResources
from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import ProtocolError, ReplyField
from agentenv_guest.system.overlay_archive import CheckpointError

type ReleaseFiles = Callable[[], Awaitable[None]]
# Starts a guest that has no env yet, from its name and its volume or None for a new one.
type StartGuest = Callable[[str, TaskVolume | None], Awaitable[Guest]]


class FilesCheckpoint(Template):
    """Files on disk. Its clones are new guests, which load `state` to continue with them."""

    def __init__(
        self, start_guest: Callable[[str], Awaitable[Guest]], release_files: ReleaseFiles
    ) -> None:
        self._start_guest, self._release_files = start_guest, release_files

    async def clone(self, name: str) -> Guest:
        return await self._start_guest(name)

    async def close(self) -> None:
        await self._release_files()


@dataclass(kw_only=True)
class TaskVolume(SharedResources):
    """A directory that one guest at a time has mounted.

    Attributes:
        reference_layers: Keeps the named frozen layers until its result is called. None if the
            host cannot freeze layers.
    """

    name: str
    reference_layers: Callable[[list[str]], ReleaseFiles] | None

    def keep(self, start_guest: StartGuest) -> Template:
        """Implement `Guest.keep_volume`."""
        self.reference_count += 1
        return FilesCheckpoint(lambda name: start_guest(name, self), self.release_reference)

    async def freeze_files(
        self, channel: Channel, start_guest: StartGuest, timeout: float
    ) -> Template:
        """Implement `Guest.create_checkpoint`, for a guest whose only process is its shell."""
        if self.reference_layers is None:
            raise CheckpointError("a task container")
        await channel.send(["freeze"], b"", timeout)
        message, state = await channel.receive_reply(timeout)
        match frames.unpack_message(message):
            case [[0, ReplyField.VALUE, str(reason)]]:
                raise CheckpointError(reason)
            case [[0, ReplyField.VALUE, list(layer_names)]] if state:
                try:
                    release_layers = self.reference_layers(layer_names)
                except OSError as error:
                    raise CheckpointError(f"layers that could not be kept ({error})") from None
                checkpoint = FilesCheckpoint(lambda name: start_guest(name, None), release_layers)
                checkpoint.state = bytes(state)
                return checkpoint
        raise ProtocolError("a malformed reply to a freeze request")
