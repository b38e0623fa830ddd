"""Splits a sandbox's channel into frames without copying the data of large ones. It does no I/O."""

from agentenv_guest.protocol.frames import HEADER, Frame, FrameReader, pack_header

LARGE_DATA_BYTES = 1 << 16
_MIN_PIECE_BYTES = 4096  # At least `MIN_CREDIT_COST`, so that pieces cost as much as their frame.


class JobFrameReader(FrameReader):
    """Returns a large frame in pieces as it arrives. Each piece is a frame with the same message.

    A job's data is a byte stream, so the pieces are equivalent to the whole. A frame's *head* is
    its header and its message.
    """

    __slots__ = ("_head", "_next_head_bytes", "_raw_bytes")

    def __init__(self) -> None:
        super().__init__()
        self._head: tuple[int, bytes] | None = None  # Of the incomplete frame, if that is large.
        self._raw_bytes = 0  # Of that frame, excluding the pieces that have been returned.
        self._next_head_bytes: int | None = None

    def get_read_size(self) -> int | None:
        """Return the size of a read that keeps heads and large data apart, or None for any size.

        A large frame is usually followed by another, whose head has the same size.
        """
        return self.missing_bytes if self._head else self._next_head_bytes

    def get_pending_job_id(self) -> int | None:
        """Return the job whose data is the stream's next `missing_bytes`, if none is buffered."""
        return self._head[0] if self._head and self._raw_bytes == self.missing_bytes else None

    def skip_data(self, byte_count: int) -> None:
        """Record that the caller has consumed `byte_count` bytes of the pending job's data."""
        assert self._head is not None
        self.missing_bytes -= byte_count
        self._raw_bytes = self.missing_bytes
        if self.missing_bytes:
            job_id, message = self._head
            head = pack_header(job_id, len(message), self.missing_bytes) + message
            self._incomplete_frame = bytearray(head)
        else:
            self._head, self._incomplete_frame = None, bytearray()

    def feed(self, data: bytes | bytearray) -> list[Frame]:
        if self._head and self._raw_bytes == self.missing_bytes:
            rest_bytes = self.missing_bytes - len(data)
            if rest_bytes == 0 or min(len(data), rest_bytes) >= _MIN_PIECE_BYTES:
                piece = (*self._head, bytes(data))
                self.skip_data(len(data))
                return [piece]
        completed_frames = super().feed(data)
        if completed_frames:
            _, message, raw = completed_frames[-1]
            self._head = None
            is_large = len(raw) > LARGE_DATA_BYTES
            self._next_head_bytes = HEADER.size + len(message) if is_large else None
        if self._head is None and self.missing_bytes:
            self._parse_head()
        buffered_bytes = self._raw_bytes - self.missing_bytes
        if self._head and min(buffered_bytes, self.missing_bytes) >= _MIN_PIECE_BYTES:
            buffered_data = memoryview(self._incomplete_frame)[-buffered_bytes:]
            completed_frames.append((*self._head, buffered_data))
            self.skip_data(0)
        return completed_frames

    def _parse_head(self) -> None:
        self._next_head_bytes, buffered = None, self._incomplete_frame
        if len(buffered) >= HEADER.size:
            _, job_id, message_bytes, raw_bytes = HEADER.unpack_from(buffered)
            head_bytes = HEADER.size + message_bytes
            if raw_bytes > LARGE_DATA_BYTES and len(buffered) >= head_bytes:
                self._head = job_id, bytes(buffered[HEADER.size : head_bytes])
                self._raw_bytes, self._next_head_bytes = raw_bytes, head_bytes
