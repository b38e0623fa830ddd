"""Parses requests and formats responses, for both the REST routes and the RPCs."""

import json
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import pydantic
from pydantic.alias_generators import to_camel
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agentenv.serving.e2b.errors import ApiError

ENVD_VERSION = "0.6.4"  # The SDK enables features by this version of E2B's in-guest daemon.
_MAX_REST_BODY_BYTES = 1 << 20
Seconds = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
PositiveCount = Annotated[int, pydantic.Field(ge=1, lt=2**31)]


def _get_wire_name(field_name: str) -> str:
    return to_camel(field_name).replace("memoryMb", "memoryMB").replace("templateId", "templateID")


class Message(pydantic.BaseModel):
    """A JSON object with camel case keys. Unknown keys are ignored, as E2B ignores them."""

    model_config = pydantic.ConfigDict(
        alias_generator=_get_wire_name, validate_by_name=True, val_json_bytes="base64"
    )


class PageQuery(Message):
    limit: Annotated[int, pydantic.Field(ge=1, le=1000)] = 100
    next_token: float | None = None  # The creation time of the previous page's last item.
    order: Literal["asc", "desc"] = "desc"


def _translate_validation_error(error: pydantic.ValidationError) -> ApiError:
    first_error = error.errors()[0]
    location = ".".join(map(str, first_error["loc"])) or "body"
    return ApiError(400, f"invalid {location:.200}: {first_error['msg']}")


def parse_message[T: Message](message_type: type[T], data: bytes) -> T:
    try:
        return message_type.model_validate_json(data or b"{}")
    except pydantic.ValidationError as error:
        raise _translate_validation_error(error) from None


def parse_query[T: Message](message_type: type[T], request: Request) -> T:
    try:
        return message_type.model_validate(dict(request.query_params))
    except pydantic.ValidationError as error:
        raise _translate_validation_error(error) from None


async def limit_size(
    chunks: AsyncIterable[bytes], max_bytes: int, limit_name: str
) -> AsyncIterator[bytes]:
    byte_count = 0
    async for chunk in chunks:
        if (byte_count := byte_count + len(chunk)) > max_bytes:
            raise ApiError(413, f"the request exceeds {limit_name}, {max_bytes:,} bytes")
        yield chunk


async def read_message[T: Message](
    message_type: type[T], request: Request, max_bytes: int = _MAX_REST_BODY_BYTES
) -> T:
    chunks = limit_size(request.stream(), max_bytes, "the maximum size of a message")
    return parse_message(message_type, b"".join([chunk async for chunk in chunks]))


def encode_json(content: object) -> bytes:
    # A file name that is not UTF-8 has surrogates, which a protobuf string cannot hold.
    return json.dumps(content, ensure_ascii=False).encode(errors="replace")


def create_json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode_json(content), status, headers, "application/json")


def create_page_response[T](
    items: Iterable[T],
    query: PageQuery,
    get_creation_time: Callable[[T], float],
    format_item: Callable[[T], dict[str, Any]],
) -> Response:
    """Return one page. Its token stays valid when items are added or removed."""
    sign = 1 if query.order == "asc" else -1
    if (token := query.next_token) is not None:
        items = [item for item in items if sign * get_creation_time(item) > sign * token]
    remaining = sorted(items, key=lambda item: sign * get_creation_time(item))
    page = remaining[: query.limit]
    has_next = len(remaining) > len(page)
    headers = {"X-Next-Token": repr(get_creation_time(page[-1]))} if has_next else None
    return create_json_response(list(map(format_item, page)), headers=headers)


def create_routes(handlers: Mapping[str, Callable[[Request], Awaitable[Response]]]) -> list[Route]:
    """Return a route for each key, which is a method and a path."""
    return [
        Route(key.split()[1], handler, methods=key.split()[:1]) for key, handler in handlers.items()
    ]


def format_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat().replace("+00:00", "Z")
