"""Parses a guest's reply to a request for its state."""

from dataclasses import replace

from agentenv.backends.channel import GuestException
from agentenv.recovery.log import Checkpoint
from agentenv.utils.text import escape_controls
from agentenv_guest.protocol import frames
from agentenv_guest.protocol.frames import ProtocolError, RawBytes, ReplyField

_MAX_REASON_LENGTH = 400


def sanitize_reason(reason: str) -> str:
    """Return a guest's reason for a missing checkpoint, fit for a message."""
    return escape_controls(reason[:_MAX_REASON_LENGTH])


def parse_checkpoint_reply(message: bytes, raw: RawBytes) -> tuple[Checkpoint, str]:
    """Return the checkpoint in a reply and, if it has no serialized state, the reason.

    Raises:
        ProtocolError: The reply is malformed.
    """
    match frames.unpack_message(message):
        case [[0, ReplyField.VALUE, [bool(is_complete), str(reason), float(duration_seconds)]]] if (
            0 <= duration_seconds < 1e6
        ):
            checkpoint = Checkpoint.from_state(bytes(raw), is_complete) if raw else Checkpoint()
            checkpoint = replace(checkpoint, duration_seconds=duration_seconds)
            return checkpoint, sanitize_reason(reason)
        case [[_, ReplyField.ERROR, error]]:
            return Checkpoint(), GuestException(error).summary
    raise ProtocolError("a malformed checkpoint reply")
