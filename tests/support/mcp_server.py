"""An MCP server that a task runs. Its arguments are a transport and, for HTTP, a port."""

import sys

from mcp.server.mcpserver import MCPServer

server = MCPServer("counter")
amounts = []


@server.tool()
def add(amount: int) -> int:
    """Return the sum of all amounts so far."""
    amounts.append(amount)
    return sum(amounts)


if __name__ == "__main__":
    transport, *ports = sys.argv[1:]
    server.run(transport, **({"host": "0.0.0.0", "port": int(ports[0])} if ports else {}))
