"""Authentication for the server: by token or, without one, of any local client but a browser."""

import base64
import hashlib
import hmac
import ipaddress
import os
import re
import secrets
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from agentenv.errors import ScenarioError

TOKEN_ENV_VAR = "AGENTENV_TOKEN"
NON_LOCAL_REQUEST_MESSAGE = (
    "with --no-token, a request must have a loopback Host and no Origin header"
)
_TOKEN_PATTERN = re.compile(rb"[!-~]{16,1024}")


def read_token(path: Path | None) -> str | None:
    """Return the token from the file at `path` or, with no path, from `AGENTENV_TOKEN` if set."""
    try:
        token = path.read_bytes() if path else os.environb.get(TOKEN_ENV_VAR.encode())
    except OSError as error:
        raise ScenarioError(f"--token-file: cannot read {path}: {error.strerror}.") from None
    if token is not None and not _TOKEN_PATTERN.fullmatch(token := token.strip()):
        raise ScenarioError(
            f"{path or TOKEN_ENV_VAR}: a token is 16 to 1,024 ASCII characters, with no spaces."
        )
    return token.decode() if token else None


def generate_token() -> str:
    return secrets.token_urlsafe(32)


def is_same_token(client_token: bytes, token: str) -> bool:
    # Comparing digests keeps the timing independent even of the token's length.
    digests = hashlib.sha256(client_token).digest(), hashlib.sha256(token.encode()).digest()
    return hmac.compare_digest(*digests)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _parse_authorization(header: str) -> bytes:
    """Return the token in an `Authorization` header, or `b""` if there is none."""
    scheme, _, credentials = header.partition(" ")
    match scheme.lower():
        case "bearer":
            return credentials.strip().encode()
        case "basic":  # With the URL `http://:TOKEN@host`, a client sends it as the password.
            try:
                return base64.b64decode(credentials).partition(b":")[2]
            except ValueError:
                pass
    return b""


def is_local_non_browser_request(headers: Headers) -> bool:
    """Return whether the request has a loopback `Host` and no `Origin`.

    Any web page can open a WebSocket to loopback, or reach it through DNS rebinding.
    """
    try:
        host = urlsplit(f"//{headers.get('host', '')}").hostname
    except ValueError:
        return False
    return "origin" not in headers and is_loopback(host or "")


class AuthMiddleware:
    """ASGI middleware that authenticates every request except `/health`.

    Readiness probes poll `/health` without credentials.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    def _check_credentials(self, headers: Headers) -> Response | None:
        """Return the error response for a rejected request, or None for an accepted one."""
        if self._token is None:
            if is_local_non_browser_request(headers):
                return None
            return JSONResponse({"detail": NON_LOCAL_REQUEST_MESSAGE}, 403)
        client_token = _parse_authorization(headers.get("authorization", ""))
        if is_same_token(client_token, self._token):
            return None
        detail = "send the server's token as `Authorization: Bearer TOKEN`"
        return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_health_check = (scope["type"], scope["path"]) == ("http", "/health")
        error_response = None if is_health_check else self._check_credentials(Headers(scope=scope))
        await (error_response or self._app)(scope, receive, send)
