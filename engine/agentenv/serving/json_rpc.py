"""OpenEnv's `/mcp` route. An env has actions and no MCP tools, so every reply is an error."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse

MAX_REQUEST_BYTES = 1 << 16
_PARSE_ERROR, _INVALID_REQUEST, _METHOD_NOT_FOUND = -32700, -32600, -32601


class _JsonRpcRequest(BaseModel):
    model_config = ConfigDict(strict=True)
    jsonrpc: Literal["2.0"]
    method: str
    id: str | int | None = None


def _build_error_response(code: int, message: str, request_id: Any = None) -> JSONResponse:
    error = {"code": code, "message": message}
    return JSONResponse({"jsonrpc": "2.0", "id": request_id, "error": error})


async def handle_mcp_request(request: Request) -> JSONResponse:
    try:
        call = _JsonRpcRequest.model_validate_json(await request.body())
    except ValidationError as error:
        if error.errors()[0]["type"] == "json_invalid":
            return _build_error_response(_PARSE_ERROR, "the body is not valid JSON")
        return _build_error_response(_INVALID_REQUEST, "expected a JSON-RPC 2.0 request")
    message = f"no method {call.method!r:.100}: this env has no MCP tools, so step it over /ws"
    return _build_error_response(_METHOD_NOT_FOUND, message, call.id)
