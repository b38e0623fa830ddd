"""The ASGI application: OpenEnv's HTTP routes, and one session for each WebSocket connection."""

import asyncio
import contextlib
import logging
from functools import partial
from importlib.metadata import version
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute
from starlette.types import ASGIApp, Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from agentenv.serving import json_rpc
from agentenv.serving.auth import AuthMiddleware
from agentenv.serving.codec import to_json
from agentenv.serving.pool import OpenEnvError, SessionEnvPool
from agentenv.serving.session import OpenEnvSession, SessionState
from agentenv.utils.task_groups import open_task_group

logger = logging.getLogger("agentenv")
_CLOSE_TIMEOUT = 5
_MAX_QUEUED_MESSAGES = 4
_OPENENV_API_VERSION = "1.0.0"  # OpenEnv reads it from the OpenAPI document's `info.version`.


async def _receive_messages(socket: WebSocket, events: asyncio.Queue[Message]) -> None:
    while (event := await socket.receive())["type"] != "websocket.disconnect":
        await events.put(event)
    raise WebSocketDisconnect


async def _run_session(socket: WebSocket, session: OpenEnvSession, lease_seconds: float) -> None:
    """Run a session. The socket is read during a step, so that a disconnect cancels the step."""
    events: asyncio.Queue[Message] = asyncio.Queue(_MAX_QUEUED_MESSAGES)
    async with open_task_group() as task_group:
        task_group.start_soon(_receive_messages, socket, events)
        await _reply_to_messages(socket, events, session, lease_seconds)


async def _reply_to_messages(
    socket: WebSocket, events: asyncio.Queue[Message], session: OpenEnvSession, lease_seconds: float
) -> None:
    """Reply to the client's messages until it sends `close` or exceeds its lease.

    The lease covers only waiting for the client, to read a reply or to send a message.
    """
    reply = None
    while True:
        try:
            async with asyncio.timeout(lease_seconds):
                if reply:
                    await socket.send_text(reply)
                event = await events.get()
        except TimeoutError:
            message = f"the session's lease expired after {lease_seconds:g} s with no message"
            logger.info("%s", message)
            raise OpenEnvError("SESSION_ERROR", message) from None
        reply = await session.handle_message(event.get("text") or event.get("bytes") or "")
        if reply is None:
            return


async def _handle_websocket(pool: SessionEnvPool, lease_seconds: float, socket: WebSocket) -> None:
    with contextlib.suppress(WebSocketDisconnect, TimeoutError):
        await socket.accept()
        error_reply = None
        try:
            if "session_id" in socket.query_params:
                raise OpenEnvError(
                    "SESSION_ERROR", "a session cannot be joined or resumed: omit session_id"
                )
            async with pool.lease_env() as env:
                await _run_session(socket, OpenEnvSession(pool, env), lease_seconds)
        except OpenEnvError as error:
            error_reply = to_json(error.reply)
        async with asyncio.timeout(_CLOSE_TIMEOUT):
            if error_reply:
                await socket.send_text(error_reply)
            await socket.close()


def _create_json_route(path: str, content: dict[str, Any]) -> Route:
    async def handle_request(request: Request) -> JSONResponse:
        return JSONResponse(content)

    return Route(path, handle_request)


def _build_openapi_document(name: str, routes: list[Route]) -> dict[str, Any]:
    operation = {"responses": {"200": {"description": "A JSON object."}}}
    paths = {
        route.path: {method.lower(): operation for method in route.methods or ()}
        for route in routes
    }
    info = {"title": name, "version": _OPENENV_API_VERSION}
    return {"openapi": "3.1.0", "info": info, "paths": paths}


def create_app(
    pool: SessionEnvPool, name: str, env_id: str, token: str | None, lease_seconds: float
) -> ASGIApp:
    """Return the application. With `token=None`, it accepts only local non-browser clients."""
    task_list = f" Its tasks: {', '.join(pool.task_names)}." if pool.task_names else ""
    metadata = {
        "name": name,
        "description": f"{env_id}, with an isolated guest for each session.{task_list}",
        "version": version("agentenv-engine"),
    }
    schemas = pool.codec.schemas | {"state": SessionState.model_json_schema()}
    http_routes = [
        _create_json_route("/health", {"status": "healthy"}),
        _create_json_route("/metadata", metadata),
        _create_json_route("/schema", schemas),
        Route(
            "/mcp",
            json_rpc.handle_mcp_request,
            methods=["POST"],
            max_body_size=json_rpc.MAX_REQUEST_BYTES,
        ),
    ]
    routes = [
        WebSocketRoute("/ws", partial(_handle_websocket, pool, lease_seconds)),
        _create_json_route("/openapi.json", _build_openapi_document(name, http_routes)),
        *http_routes,
    ]
    return AuthMiddleware(Starlette(routes=routes), token)
