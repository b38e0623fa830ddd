"""Reads and writes save files.

A file contains a signature, a format version, length-prefixed records, and a SHA-256 checksum of
all preceding bytes. A `FileArchive` among the records is stored as one record for each of its
chunks, and an empty one.
"""

import hashlib
import os
import struct
from collections.abc import Iterable, Iterator
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, BinaryIO

from agentenv.errors import SaveError
from agentenv.recovery.file_archive import FileArchive
from agentenv.utils.atomic_write import write_atomically
from agentenv.utils.private_files import SAVE_SIGNATURE
from agentenv_guest.protocol import values
from agentenv_guest.protocol.frames import ProtocolError

VERSION = 2
_VERSION_FIELD = struct.Struct("<H")
_SIZE_FIELD = struct.Struct("<Q")
_CHECKSUM_BYTES = 32
_HEADER_BYTES = len(SAVE_SIGNATURE) + _VERSION_FIELD.size
_READ_BYTES = 1 << 20


def _encode_chunks(records: Iterable[Any]) -> Iterator[bytes]:
    yield SAVE_SIGNATURE + _VERSION_FIELD.pack(VERSION)
    for record in records:
        parts = chain(record.iter_chunks(), [b""]) if isinstance(record, FileArchive) else [record]
        for encoded_part in map(values.encode, parts):
            yield _SIZE_FIELD.pack(len(encoded_part)) + encoded_part


def write_records(path: Path, records: Iterable[Any]) -> None:
    """Atomically replace `path` with a save of `records` that only its owner can read."""
    checksum = hashlib.sha256()
    try:
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path, 0o600, durable=True) as file:
            for chunk in _encode_chunks(records):
                checksum.update(chunk)
                file.write(chunk)
            file.write(checksum.digest())
    except OSError as error:
        raise SaveError(
            f"cannot write {path}: {error.strerror}. Any earlier save is intact."
        ) from None


def _verify_file(path: Path, file: BinaryIO) -> int:
    """Check the header and the checksum, and return the offset at which the records end."""
    header = file.read(_HEADER_BYTES)
    if not SAVE_SIGNATURE.startswith(header[: len(SAVE_SIGNATURE)]):
        raise SaveError(f"{path} is not an AgentENV save.")
    version = int.from_bytes(header[len(SAVE_SIGNATURE) :], "little")
    if version > VERSION:
        raise SaveError(
            f"{path} has format version {version}, but this AgentENV reads only up to version "
            f"{VERSION}. Upgrade AgentENV."
        )
    checksum = hashlib.sha256(header)
    records_end = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
    for offset in range(_HEADER_BYTES, records_end, _READ_BYTES):
        checksum.update(file.read(min(_READ_BYTES, records_end - offset)))
    if records_end <= _HEADER_BYTES or checksum.digest() != file.read():
        raise SaveError(f"{path} is truncated or corrupt: its checksum does not match.")
    return records_end


def _decode_records(file: BinaryIO, records_end: int) -> Iterator[Any]:
    file.seek(_HEADER_BYTES)
    while file.tell() < records_end:
        (record_size,) = _SIZE_FIELD.unpack(file.read(_SIZE_FIELD.size))
        yield values.decode(file.read(min(record_size, records_end)))


def read_records(path: Path) -> list[Any]:
    """Return the records of the save at `path`. Raise `SaveError` if it is not a valid save."""
    records = []
    try:
        with path.open("rb") as file:
            decoded_records = _decode_records(file, _verify_file(path, file))
            for record in decoded_records:
                if isinstance(record, bytes):
                    records.append(archive := FileArchive())
                    for chunk in chain([record], takewhile(bool, decoded_records)):
                        archive.append(chunk)
                else:
                    records.append(record)
    except OSError as error:
        raise SaveError(f"cannot read {path}: {error.strerror}.") from None
    except ProtocolError as error:
        raise SaveError(f"{path} is malformed: {error}") from None
    return records
