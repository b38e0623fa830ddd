"""The ASGI application, which authenticates and routes each request.

REST calls have the server's token. Calls into a sandbox have that sandbox's token, or a signature.
"""

import base64
import hashlib
import hmac
import re
import time
from functools import partial

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Message, Receive, Scope, Send

from agentenv.serving import auth
from agentenv.serving.connection_limit import get_connection
from agentenv.serving.e2b import file_transfer, filesystem_service, port_proxy, process_service
from agentenv.serving.e2b.errors import (
    ApiError,
    create_stopped_error,
    create_unsupported_error,
    translate_error,
)
from agentenv.serving.e2b.launcher import LiveSandbox
from agentenv.serving.e2b.messages import create_json_response
from agentenv.serving.e2b.registry import SandboxEntry, SandboxRegistry
from agentenv.serving.e2b.rpc import handle_rpc
from agentenv.serving.e2b.sandbox_routes import SandboxRoutes
from agentenv.serving.e2b.settings import E2bSettings
from agentenv.serving.e2b.template_routes import UPLOAD_PATH, TemplateRoutes

_RPC_METHODS = process_service.METHODS | filesystem_service.METHODS
_ENVD_PORT = "49983"
_MAX_REQUESTS_PER_SANDBOX = 1024
_MIN_AUTO_RESUME_SECONDS = 60


def _describe_route(request: Request) -> str:
    return f"{request.method} {request.scope['path']:.200}"


def _get_port(request: Request) -> str:
    return request.headers.get("e2b-sandbox-port", _ENVD_PORT)


class E2bApp:
    def __init__(
        self,
        registry: SandboxRegistry,
        sandbox_routes: SandboxRoutes,
        template_routes: TemplateRoutes,
        settings: E2bSettings,
        token: str | None,
    ) -> None:
        self._registry = registry
        self._template_routes = template_routes
        self._routes: list[Route] = sandbox_routes.list_routes() + template_routes.list_routes()
        self._settings = settings
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = get_connection(scope)
        has_started_response = False

        async def send_message(message: Message) -> None:
            nonlocal has_started_response
            has_started_response = True
            await send(message)

        with anyio.CancelScope() as cancel_scope:
            connection.on_disconnect = cancel_scope.cancel
            if connection.is_closed():
                return
            try:
                response = await self._route_request(Request(scope, receive), send_message)
            except Exception as handler_error:
                error = translate_error(handler_error)
                if has_started_response:  # The client must not take a part for the whole.
                    connection.abort()
                    await anyio.sleep_forever()
                headers = {"Retry-After": "1"} if error.status == 429 else None
                response = create_json_response(error.format_for_rest(), error.status, headers)
            if response:
                await response(scope, receive, send)

    async def _route_request(self, request: Request, send: Send) -> Response | None:
        """Return the response, or None if it has been sent."""
        path, connection = request.scope["path"], get_connection(request.scope)
        is_file_request = path == "/files" and _get_port(request) == _ENVD_PORT
        if is_file_request and "signature" in request.query_params:
            entry = self._find_signing_sandbox(request)
        elif sandbox_id := request.headers.get("e2b-sandbox-id"):
            entry = self._authenticate_sandbox_call(request, sandbox_id)
        elif path == "/health":
            return Response(status_code=204)
        elif (request.method, path) == ("PUT", UPLOAD_PATH):
            self._template_routes.check_upload_token(request)
            connection.exempt_from_eviction()
            return await self._template_routes.receive_upload(request)
        else:
            self._check_api_key(request)
            connection.exempt_from_eviction()
            return await self._handle_rest_call(request)
        connection.exempt_from_eviction()
        live = await self._get_running_sandbox(entry)
        if live.request_count >= _MAX_REQUESTS_PER_SANDBOX:
            raise ApiError(429, f"the sandbox has {_MAX_REQUESTS_PER_SANDBOX:,} open requests")
        live.request_count += 1
        try:
            return await self._handle_sandbox_call(live, request, send)
        finally:
            live.request_count -= 1

    def _check_api_key(self, request: Request) -> None:
        if self._token is None:
            if not auth.is_local_non_browser_request(request.headers):
                raise ApiError(403, auth.NON_LOCAL_REQUEST_MESSAGE)
        elif not auth.is_same_token(request.headers.get("x-api-key", "").encode(), self._token):
            raise ApiError(401, "set E2B_API_KEY, or the X-API-Key header, to the server's token")

    def _authenticate_sandbox_call(self, request: Request, sandbox_id: str) -> SandboxEntry:
        if (entry := self._registry.entries.get(sandbox_id)) is None:
            raise create_stopped_error("the sandbox was killed or reached its end of life")
        client_token = request.headers.get("x-access-token", "").encode()
        if not auth.is_same_token(client_token, entry.record.access_token):
            raise ApiError(401, "X-Access-Token is not this sandbox's access token")
        return entry

    def _find_signing_sandbox(self, request: Request) -> SandboxEntry:
        """Return the sandbox whose token signed the URL, which has no sandbox id."""
        parameters = request.query_params
        operation = "read" if request.method == "GET" else "write"
        prefix = f"{parameters.get('path', '')}:{operation}:{parameters.get('username', '')}:"
        expiration = parameters.get("signature_expiration")
        suffix = b"" if expiration is None else f":{expiration}".encode()
        signature = parameters["signature"].encode()
        prefix_hash = hashlib.sha256(prefix.encode())
        for entry in self._registry.entries.values():
            (digest := prefix_hash.copy()).update(entry.record.access_token.encode() + suffix)
            if hmac.compare_digest(b"v1_" + base64.b64encode(digest.digest())[:-1], signature):
                if expiration is not None and not (
                    re.fullmatch("[0-9]{1,18}", expiration) and int(expiration) >= time.time()
                ):
                    raise ApiError(401, "signature is already expired")
                return entry
        raise ApiError(401, "the signature is invalid, or its sandbox was killed")

    async def _get_running_sandbox(self, entry: SandboxEntry) -> LiveSandbox:
        record = entry.record
        if record.paused_at is not None:
            if not record.resumes_on_request:
                raise create_stopped_error("it is paused, until a client connects to it")
            await self._registry.connect(entry, max(record.timeout, _MIN_AUTO_RESUME_SECONDS))
        live = entry.get_running()
        if live.sandbox.is_closed:
            raise create_stopped_error("its guest has stopped")
        return live

    async def _handle_rest_call(self, request: Request) -> Response:
        for route in self._routes:
            match, route_scope = route.matches(request.scope)
            if match is Match.FULL:
                request.scope.update(route_scope)
                response: Response = await route.endpoint(request)
                return response
        raise create_unsupported_error(_describe_route(request))

    async def _handle_sandbox_call(
        self, live: LiveSandbox, request: Request, send: Send
    ) -> Response | None:
        if (port := _get_port(request)) != _ENVD_PORT:
            await port_proxy.forward_request(live.sandbox, port, request, send)
            return None
        match request.method, request.scope["path"]:
            case "POST", path if method := _RPC_METHODS.get(path):
                await handle_rpc(request, send, partial(method, live))
            case "GET", "/files":
                await file_transfer.download_file(live, request, send)
            case "POST", "/files":
                max_bytes = self._settings.max_upload_mb << 20
                return await file_transfer.upload_files(live, request, max_bytes)
            case "GET", "/health":
                return Response(status_code=204)
            case _:
                raise create_unsupported_error(f"{_describe_route(request)} in a sandbox")
        return None
