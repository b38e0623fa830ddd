"""Small utilities that import nothing from the rest of `agentenv`."""
