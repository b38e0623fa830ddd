"""A client for the tools of a task's MCP servers, which the trainer cannot reach itself."""
