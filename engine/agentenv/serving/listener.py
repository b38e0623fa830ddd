"""Runs an ASGI application under uvicorn, and shuts both down on SIGINT or SIGTERM."""

import contextlib
import signal
import socket
import ssl
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import anyio
import uvicorn
from starlette.types import ASGIApp

from agentenv.errors import BackendError, ScenarioError
from agentenv.serving import auth, connection_limit
from agentenv.utils.task_groups import open_task_group

ServerSummary = dict[str, Any]


@dataclass(frozen=True)
class ListenerSettings:
    """The arguments of `agentenv serve` that apply to every API."""

    host: str
    port: int
    token_file: Path | None
    no_token: bool
    tls_cert: Path | None
    tls_key: Path | None


@dataclass(frozen=True)
class Service:
    """An application that is ready for requests."""

    app: ASGIApp
    max_clients: int
    summary: ServerSummary
    uvicorn_options: dict[str, Any]


# It takes the token, which is None with `--no-token`.
ServiceOpener = Callable[[str | None], contextlib.AbstractAsyncContextManager[Service]]


class _UvicornServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no handlers: uvicorn's would re-raise the signal before the guests terminate."""
        yield


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise BackendError(f"cannot listen on {host}, port {port}: {error.strerror}.") from None
    # Accepted connections inherit it. asyncio does not set it on sockets from `create_server`.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def _check_certificate(settings: ListenerSettings) -> None:
    """Report an unusable certificate before any guest starts."""
    if settings.tls_cert is None:
        if settings.tls_key:
            raise ScenarioError("--tls-key needs --tls-cert.")
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise ScenarioError(
            f"--tls-cert: cannot load a PEM certificate from {settings.tls_cert} and its "
            f"unencrypted key from {settings.tls_key or settings.tls_cert}: {error.strerror}."
        ) from None


async def _serve_until_signal(
    settings: ListenerSettings,
    listener: socket.socket,
    service_context: contextlib.AbstractAsyncContextManager[Service],
    on_ready: Callable[[ServerSummary], None],
) -> None:
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        # The guests close first. That wakes every request that waits for one, so uvicorn can exit.
        async with open_task_group(wait=True) as uvicorn_tasks, open_task_group() as pool_tasks:

            async def cancel_on_signal() -> None:
                await anext(signals)
                pool_tasks.cancel_scope.cancel()

            pool_tasks.start_soon(cancel_on_signal)
            async with service_context as service:
                config = uvicorn.Config(
                    service.app,
                    http=connection_limit.create_http_protocol(service.max_clients),
                    lifespan="off",
                    log_config=None,
                    access_log=False,
                    timeout_graceful_shutdown=5,
                    ssl_certfile=settings.tls_cert,
                    ssl_keyfile=settings.tls_key,
                    **service.uvicorn_options,
                )
                server = _UvicornServer(config)
                uvicorn_tasks.start_soon(server.serve, [listener])
                try:
                    on_ready(service.summary)
                    await anyio.sleep_forever()
                finally:
                    server.should_exit = True


def run_service(
    settings: ListenerSettings,
    open_service: ServiceOpener,
    on_ready: Callable[[ServerSummary], None],
    generate_token: Callable[[], str] = auth.generate_token,
) -> None:
    """Run the service until SIGINT or SIGTERM.

    The summary that `on_ready` receives contains the token only if the server generated it.
    """
    if settings.no_token and settings.token_file:
        raise ScenarioError("--no-token and --token-file cannot be given together.")
    if settings.no_token and not auth.is_loopback(settings.host):
        raise ScenarioError(f"--no-token needs a loopback --host, got {settings.host!r}.")
    _check_certificate(settings)
    user_token = None if settings.no_token else auth.read_token(settings.token_file)
    generated_token = None if settings.no_token or user_token else generate_token()
    with _create_listener(settings.host, settings.port) as listener:
        host, port = listener.getsockname()[:2]
        scheme = "https" if settings.tls_cert else "http"
        listener_summary = {
            "url": f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}",
            "needs_token": not settings.no_token,
            "token": generated_token,
        }
        anyio.run(
            _serve_until_signal,
            settings,
            listener,
            open_service(user_token or generated_token),
            lambda service_summary: on_ready(listener_summary | service_summary),
            backend_options={"use_uvloop": find_spec("uvloop") is not None},
        )
