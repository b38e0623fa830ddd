"""Streams files into and out of a sandbox, for `GET` and `POST /files`."""

import posixpath
import zlib
from collections.abc import AsyncIterator
from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from agentenv.serving.e2b.errors import ApiError, create_unsupported_error
from agentenv.serving.e2b.launcher import LiveSandbox
from agentenv.serving.e2b.messages import create_json_response, limit_size

_CHUNK_BYTES = 256 << 10
_MAX_BATCH_BYTES = 960 << 10  # With one more read of the socket, it usually fits in one frame.
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS
_MAX_FILES_PER_UPLOAD = 100_000


async def download_file(live: LiveSandbox, request: Request, send: Send) -> None:
    user = request.query_params.get("username") or live.config.user
    path = await live.resolve_path(request.query_params.get("path"), user)
    async with await live.sandbox.open_file(path, user=user) as reader:
        # Chunked, because the file may change its size meanwhile.
        headers = [(b"content-type", b"application/octet-stream")]
        chunks = aiter(reader)
        chunk = await anext(chunks, b"")  # Its error can still be sent as a response.
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
        async for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body"})


async def _join_chunks(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Join a long body's chunks, because each wakes two processes in the guest.

    A batch is no larger than the data before it, so the start of a body is not delayed.
    """
    batch: list[bytes] = []
    batch_bytes = yielded_bytes = 0
    async for chunk in chunks:
        batch.append(chunk)
        if (batch_bytes := batch_bytes + len(chunk)) >= min(yielded_bytes, _MAX_BATCH_BYTES):
            yield b"".join(batch)
            batch, batch_bytes, yielded_bytes = [], 0, yielded_bytes + batch_bytes
    yield b"".join(batch)


async def _decompress_gzip(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    decompressor = zlib.decompressobj(_GZIP_WINDOW_BITS)
    try:
        async for chunk in chunks:
            while chunk:
                if decompressor.eof:  # A gzip file may have several members.
                    decompressor = zlib.decompressobj(_GZIP_WINDOW_BITS)
                yield decompressor.decompress(chunk, _CHUNK_BYTES)
                chunk = (
                    decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
                )
    except zlib.error as error:
        raise ApiError(400, f"the body is not valid gzip: {error}") from None
    if not decompressor.eof:
        raise ApiError(400, "the body's gzip stream is incomplete")


async def _parse_multipart(
    chunks: AsyncIterator[bytes], boundary: bytes
) -> AsyncIterator[dict[bytes, bytes] | bytes | None]:
    """For each part, yield the options of its `Content-Disposition`, its data, and then None."""
    events: list[dict[bytes, bytes] | bytes | None] = []
    header_name, header_value = bytearray(), bytearray()
    disposition = b""
    is_complete = False

    def end_header() -> None:
        nonlocal disposition
        if header_name.lower() == b"content-disposition":
            disposition = bytes(header_value)
        header_name.clear()
        header_value.clear()

    def begin_data() -> None:
        nonlocal disposition
        events.append(parse_options_header(disposition)[1])
        disposition = b""

    def end_body() -> None:
        nonlocal is_complete
        is_complete = True

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: header_name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: header_value.extend(data[start:end]),
                "on_header_end": end_header,
                "on_headers_finished": begin_data,
                "on_part_data": lambda data, start, end: events.append(data[start:end]),
                "on_part_end": lambda: events.append(None),
                "on_end": end_body,
            },
        )
        async for chunk in chunks:
            parser.write(chunk)
            for event in events:
                yield event
            events.clear()
    except FormParserError as error:
        raise ApiError(400, f"the body is not valid multipart data: {error}") from None
    if not is_complete:
        raise ApiError(400, "the multipart body is incomplete")


async def _write_file(
    live: LiveSandbox, path: str | None, user: str, chunks: AsyncIterator[bytes]
) -> dict[str, Any]:
    if not path:
        raise ApiError(400, "the upload has no `path` parameter and no file name")
    path = await live.resolve_path(path, user)
    await live.sandbox.write_file(path, (chunk async for chunk in chunks if chunk), user=user)
    return {"name": posixpath.basename(path), "type": "file", "path": path}


async def upload_files(live: LiveSandbox, request: Request, max_bytes: int) -> Response:
    if any(name.startswith("x-metadata-") for name in request.headers):
        raise create_unsupported_error("file metadata")
    user = request.query_params.get("username") or live.config.user
    path = request.query_params.get("path")
    chunks = _join_chunks(request.stream())
    match request.headers.get("content-encoding", "identity").lower():
        case "gzip":
            chunks = _decompress_gzip(chunks)
        case encoding if encoding != "identity":
            raise create_unsupported_error(f"the Content-Encoding {encoding!r:.50}")
    chunks = limit_size(chunks, max_bytes, "the server's --max-upload-mb")
    content_type, options = parse_options_header(request.headers.get("content-type"))
    if content_type != b"multipart/form-data":
        return create_json_response([await _write_file(live, path, user, chunks)])
    events = _parse_multipart(chunks, options.get(b"boundary", b""))

    async def read_part() -> AsyncIterator[bytes]:
        while isinstance(data := await anext(events), bytes):
            yield data

    entries: list[dict[str, Any]] = []
    async for event in events:
        if isinstance(event, dict) and event.get(b"name") == b"file":
            if len(entries) >= _MAX_FILES_PER_UPLOAD:
                raise ApiError(413, f"an upload has at most {_MAX_FILES_PER_UPLOAD:,} files")
            # HTML forms, and therefore HTTP clients, escape a quotation mark in this way.
            file_name = event.get(b"filename", b"").decode(errors="replace").replace("%22", '"')
            entries.append(await _write_file(live, path or file_name, user, read_part()))
    return create_json_response(entries)
