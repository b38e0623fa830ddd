"""Moves a task env's state and the archive of its files over a guest's channel, in chunks."""

from dataclasses import replace

from agentenv.backends.channel import Channel
from agentenv.errors import EnvError
from agentenv.recovery.file_archive import FileArchive
from agentenv.recovery.log import Checkpoint
from agentenv.recovery.replies import parse_checkpoint_reply, sanitize_reason
from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import ProtocolError, ReplyField

# Bounds what a guest can make the host store. Metadata adds to the files' data, and `disk_mb` may
# be exceeded briefly.
_MAX_ARCHIVE_BYTES_PER_DISK_BYTE = 3


async def export_checkpoint(
    channel: Channel, include_processes: bool, disk_bytes: int, timeout: float
) -> tuple[Checkpoint, str]:
    """Return a checkpoint that any guest can load and, if it has no state, the reason.

    Raises:
        EnvError: The host cannot store the files.
    """
    await channel.send(["export_state", include_processes], b"", timeout)
    checkpoint, reason = parse_checkpoint_reply(*await channel.receive_reply(timeout))
    if checkpoint.state is None:
        return checkpoint, reason
    files = FileArchive()
    while files.size <= _MAX_ARCHIVE_BYTES_PER_DISK_BYTE * disk_bytes:
        await channel.send(["read_files"], b"", timeout)
        message, chunk = await channel.receive_reply(timeout)
        match frames.unpack_message(message):
            case [[0, ReplyField.VALUE, str(reason)]]:
                return Checkpoint(), sanitize_reason(reason)
            case [[0, ReplyField.VALUE, None]] if not chunk:
                return replace(checkpoint, files=files if files.size else None), ""
            case [[0, ReplyField.VALUE, None]]:
                try:
                    files.append(chunk)
                except OSError as error:
                    raise EnvError(f"the container's files cannot be stored: {error}") from None
            case _:
                raise ProtocolError("a malformed chunk of an archive")
    return Checkpoint(), "the container's files are far larger than disk_mb"


async def send_files(channel: Channel, files: FileArchive, timeout: float) -> None:
    """Send an archive to a guest that is about to load the state that it belongs to."""
    for chunk in files.iter_chunks():
        await channel.request(["write_files"], chunk, timeout)
