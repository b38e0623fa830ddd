"""Lists and calls the tools of one MCP server, in a session that lasts until an exchange fails."""

import contextlib
import itertools
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from agentenv_guest.tasks.container.container import Container
from agentenv_guest.tasks.container.process_setup import ProcessSpec
from agentenv_guest.tasks.mcp import transports

_INITIALIZE_PARAMETERS = {
    "protocolVersion": "2025-11-25",  # The server answers with an older one if it must.
    "capabilities": {},
    "clientInfo": {"name": "agentenv", "version": "1"},
}
_METHOD_NOT_FOUND = {"code": -32601, "message": "Method not found"}
_VARIABLE_PATTERN = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


class McpError(Exception):
    """The server refused a request, or the exchange failed."""


def _expand_variables(text: str, env_vars: Mapping[str, str]) -> str:
    def get_value(match: re.Match[str]) -> str:
        if (value := env_vars.get(match[1], match[2])) is None:
            raise ValueError(f"a header needs the variable {match[1]}. Set it in env_vars")
        return value

    return _VARIABLE_PATTERN.sub(get_value, text)


class McpClient:
    def __init__(self, server: Mapping[str, Any], container: Container, user: str | None) -> None:
        """`server` is an entry of `mcp_servers`. One that uses stdio runs as `user`."""
        self._server, self._container, self._user = server, container, user
        self._budget = transports.Budget()
        self._request_ids = itertools.count(1)
        self._transport: transports.Transport | None = None
        self._session_stack = container.exit_stack.enter_context(contextlib.ExitStack())

    def _create_transport(self) -> transports.Transport:
        server, container = self._server, self._container
        resources = container, self._budget, self._session_stack
        if server["transport"] == "stdio":
            process_spec = ProcessSpec([server["command"], *server["args"]], {}, self._user)
            return transports.StdioTransport(process_spec, *resources)
        headers = {
            name: _expand_variables(value, container.env_vars)
            for name, value in server["headers"].items()
        }
        if server["transport"] == "sse":
            return transports.SseTransport(server["url"], headers, *resources)
        return transports.StreamableHttpTransport(server["url"], headers, *resources)

    def _send_request(self, method: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
        assert self._transport is not None
        request_id = next(self._request_ids)
        request = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": parameters}
        for message in self._transport.send(request):
            match message:
                case {"id": server_request_id, "method": server_method}:
                    outcome = (
                        {"result": {}} if server_method == "ping" else {"error": _METHOD_NOT_FOUND}
                    )
                    self._transport.send({"jsonrpc": "2.0", "id": server_request_id, **outcome})
                case {"id": reply_id, "result": dict(result)} if reply_id == request_id:
                    return result
                case {"id": reply_id, "error": {"message": text}} if reply_id in (request_id, None):
                    raise McpError(str(text))
        raise OSError("it sent no answer")

    @contextlib.contextmanager
    def _use_session(self, timeout: float) -> Iterator[None]:
        self._budget.reset(time.monotonic() + timeout)
        is_usable = self._transport is not None
        try:
            if self._transport is None:
                self._transport = transport = self._create_transport()
                result = self._send_request("initialize", _INITIALIZE_PARAMETERS)
                if isinstance(transport, transports.StreamableHttpTransport):
                    transport.headers["mcp-protocol-version"] = str(result.get("protocolVersion"))
                transport.send({"jsonrpc": "2.0", "method": "notifications/initialized"})
                is_usable = True
            yield
        except (OSError, ValueError, RecursionError) as error:
            is_usable = False
            raise McpError(f"the MCP server `{self._server['name']}` failed: {error}") from None
        finally:
            if not is_usable:
                self._transport = None
                self._session_stack.close()

    def list_tools(self, timeout: float) -> list[Any]:
        """Return the server's tools, or raise McpError."""
        tools: list[Any] = []
        with self._use_session(timeout):
            page = self._send_request("tools/list", {})
            while cursor := page.get("nextCursor"):
                tools += page.get("tools", ())
                page = self._send_request("tools/list", {"cursor": cursor})
        return [*tools, *page.get("tools", ())]

    def call_tool(self, name: str, arguments: Mapping[str, Any], timeout: float) -> dict[str, Any]:
        """Return the tool's result. Any failure is one too, as the agent may have caused it."""
        try:
            with self._use_session(timeout):
                return self._send_request("tools/call", {"name": name, "arguments": arguments})
        except McpError as error:
            return {"content": [{"type": "text", "text": str(error)}], "isError": True}
